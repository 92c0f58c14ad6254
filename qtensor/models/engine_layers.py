"""The weights that serving engines run otherwise than the rest, by parameter name."""

import re

# vLLM builds these without its quantization config, and would cast their codes to floats.
ALWAYS_FLOAT = re.compile(r"(^|\.)(shared_expert_gate|indexer\.wk|indexer\.weights_proj|pooler\.dense)\.weight$")
FLOAT_HEADS = ("gpt_oss",)  # by model type
# vLLM recovers this weight by running the layer on an identity matrix, which a static input scale would distort.
ALWAYS_PER_TOKEN = re.compile(r"\.kv_b_proj\.weight$")
