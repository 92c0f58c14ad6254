"""The command that serves an export in each engine, with the flags that it needs, or the reason that there is none.

The rules follow the source of vLLM 0.36, SGLang 1.0.1 and vllm-ascend 0.35.
"""

import json
import logging
import re
import shlex
from pathlib import Path
from typing import Any

import torch

from ..io.folders import CONFIG, read_json
from ..models.hf.model import GENERATION_CONFIG, import_transformers
from .ascend import schema as ascend
from .detection import reader_class
from .drafts import draft_count, draft_module
from .engines.config_view import HEAD
from .engines.families import FAMILIES
from .hf_checkpoint import FLOAT
from .side_files import has_pooling
from .vllm_shards.shard_folder import ShardFolder

VLLM, BLACKWELL, SGLANG, ASCEND = "vLLM", "vLLM on Blackwell", "SGLang before Blackwell", "vllm-ascend"

_TRITON = ("--linear-backend", "triton")  # vLLM picks its CUTLASS kernel on every GPU, and that has no int8 from SM 100
_POOLING_CLASS = re.compile(r"For\w*(Classification|MaskedLM|RewardModel)$")
_ONLY_ON_ASCEND = "cannot read this format. Export as compressed-tensors."
# SGLang's w8a8_int8 method has no place for input scales, and these families' loaders were read to pass over them.
_SGLANG_IGNORES_SCALES = (
    *("llama", "mistral", "ministral3", "phi3", "qwen2", "qwen2_moe", "qwen3_moe", "qwen3_vl", "glm4_moe"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)

_log = logging.getLogger("qtensor.serving")


class _Export:
    """What an export's config and headers say. Unlike a reader, it asks nothing of the model's shapes."""

    def __init__(self, folder: Path) -> None:
        reader = reader_class(folder)
        self.folder, self.format, self.config = folder, reader.format, read_json(folder, CONFIG)
        self.model_type, specs = self.config["model_type"], reader.find_files(folder).specs
        own = {key: spec for key, spec in specs.items() if not draft_module(key, self.config)}
        self.has_draft = len(own) < len(specs)
        self.is_static = any(key.endswith(".input_scale") for key in own)
        self.has_zero_points = any(key.endswith(".input_zero_point") for key in own)
        head = (spec for key, spec in own.items() if f".{key}".endswith(f".{HEAD}.weight"))
        self.has_int8_head = any(spec.dtype == torch.int8 for spec in head)
        experts = [spec for key, spec in own.items() if ".experts." in key and key.endswith(("weight", "_proj"))]
        self.has_float_experts = any(spec.dtype.is_floating_point for spec in experts)
        self.has_int8_experts = any(spec.dtype == torch.int8 for spec in experts)

    @property
    def pools(self) -> bool:
        """Whether the model gives embeddings or scores. Every export that can generate has a generation config."""
        is_classifier = _POOLING_CLASS.search(self.config["architectures"][0])
        return bool(is_classifier) or has_pooling(self.folder) or not (self.folder / GENERATION_CONFIG).exists()

    @property
    def needs_w8a8_method(self) -> bool:
        """SGLang's default method has no int8 experts, and room for only one of the input scales of q, k and v."""
        return self.is_static or self.has_int8_experts


def export_commands(folder: Path) -> dict[str, str]:
    """Return each engine's command for an export, or why it cannot serve it."""
    export = _Export(folder)
    config = export.config
    if config.get("is_encoder_decoder") and export.model_type != "whisper":
        return {"Engines": "are not known to serve this encoder-decoder model. transformers opens it."}
    vllm = ["vllm", "serve", *_model_arguments(folder, config)]
    if export.pools:
        vllm += ["--runner", "pooling"]
    elif export.has_draft:
        settings = {"method": "mtp", "num_speculative_tokens": draft_count(config) or 1}
        vllm += ["--speculative-config", json.dumps(settings)]
    if export.format == ascend.FORMAT:
        return _for_ascend(vllm, config)
    return {
        VLLM: shlex.join(vllm),
        BLACKWELL: shlex.join([*vllm, *_TRITON]),
        SGLANG: _sglang_obstacle(export) or _sglang_command(export),
        ASCEND: _ascend_obstacle(export) or shlex.join(vllm),
    }


def shard_commands(folder: Path) -> dict[str, str]:
    """Return the same for per-rank shards, which have the tensors of one engine's model."""
    shards, config = ShardFolder(folder), read_json(folder, CONFIG)
    vllm = ["vllm", "serve", _path_argument(folder), "--load-format", "sharded_state"]
    vllm += ["--tensor-parallel-size", str(shards.world_size)]
    if config.get("auto_map") and config["model_type"] not in FAMILIES:
        vllm.append("--trust-remote-code")
    if shards.source_format == ascend.FORMAT:
        return _for_ascend(vllm, config)
    blackwell = {} if shards.source_format == FLOAT else {BLACKWELL: shlex.join([*vllm, *_TRITON])}
    return {VLLM: shlex.join(vllm), **blackwell, "SGLang": "cannot read vLLM's shards. Give it the whole folder."}


def log_commands(folder: Path) -> None:
    """Say how to serve an export. Python prints a log record by default only if it is at least a warning."""
    lines = (f"  {engine}: {command}" for engine, command in export_commands(folder).items())
    condition = "" if any(folder.glob("tokenizer*")) else ", once its tokenizer or processor is saved there"
    _log.warning("To serve %s%s:\n%s", folder, condition, "\n".join(lines))


def _for_ascend(vllm: list[str], config: dict[str, Any]) -> dict[str, str]:
    """Static layers are silently wrong in another dtype than the export's."""
    dtype = config.get("dtype") or config["torch_dtype"]
    return {
        ASCEND: shlex.join([*vllm, "--quantization", "ascend", "--dtype", dtype]),
        "Engines on GPUs": _ONLY_ON_ASCEND,
    }


def _ascend_obstacle(export: _Export) -> str | None:
    if export.model_type == "whisper":
        return "cannot serve Whisper."
    if export.has_zero_points:
        return "cannot serve zero points in this format. Export as ascend, or quantize with symmetric scales."
    return None


def _sglang_obstacle(export: _Export) -> str | None:
    if not export.needs_w8a8_method:
        return None
    if export.is_static and export.model_type not in _SGLANG_IGNORES_SCALES:
        return "is not known to load this family's static scales. Quantize with per-token ones."
    if export.has_int8_head:
        return "cannot serve an int8 head beside experts or static scales. Leave the head float."
    if export.has_float_experts:
        return "cannot serve float experts beside int8 ones or static scales. Quantize all experts."
    return None


def _sglang_command(export: _Export) -> str:
    words = ["python", "-m", "sglang.launch_server", "--model-path", *_model_arguments(export.folder, export.config)]
    if export.needs_w8a8_method:
        words += ["--quantization", "w8a8_int8"]
    if export.pools:
        words.append("--is-embedding")
    elif export.has_draft:
        if export.model_type == "qwen3_next":  # it names the draft's block as it does the model's first
            return f"{shlex.join(words)}  # without the draft, which it would take for int8"
        words += ["--speculative-algorithm", "NEXTN"]
        if export.needs_w8a8_method:  # the draft would inherit that method, which cannot leave experts float
            words += ["--speculative-draft-model-quantization", export.format]
    return shlex.join(words)


def _model_arguments(folder: Path, config: dict[str, Any]) -> list[str]:
    needs_code = config.get("auto_map") and config["model_type"] not in import_transformers().CONFIG_MAPPING
    return [_path_argument(folder), *(["--trust-remote-code"] if needs_code else [])]


def _path_argument(folder: Path) -> str:
    return f"./{folder}" if str(folder).startswith("-") else str(folder)
