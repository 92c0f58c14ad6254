"""The weights that serving engines run otherwise than the rest, by parameter name."""

import re

# vLLM builds these without its quantization config, and would cast their codes to floats.
_LAYERS = r"(shared_expert_gate|indexer\.wk|indexer\.weights_proj|pooler\.dense)\.weight$"
_DRAFTS = r"mtp\w*\."  # and so it does some layers of a draft, which a model's own code may make a part of the model
ALWAYS_FLOAT = re.compile(rf"(^|\.)({_LAYERS}|{_DRAFTS})")
FLOAT_HEADS = ("gpt_oss", "whisper")  # by model type
# vLLM recovers this weight by running the layer on an identity matrix, which a static input scale would distort.
ALWAYS_PER_TOKEN = re.compile(r"\.kv_b_proj\.weight$")
