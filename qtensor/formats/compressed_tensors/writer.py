"""Encoding a quantized model's tensors as compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...models.hf.conversions import converted_keys
from ...models.module_view import output_head
from ...quantization.attention_scales import KEY_SCALE
from ...tensors.int8.weight import Int8Weight
from ..engines.rules import engine_patterns
from ..hf_checkpoint import FLOAT
from ..inventory import Inventory
from ..stored_layout import EXPERT_LAYER, stored_name
from .schema import ASYMMETRIC, DYNAMIC, EXPERTS_FOR_TRANSFORMERS, FORMAT, INPUTS, SYMMETRIC, WEIGHTS


def encode(stored: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors to store and each int8 layer's scheme, given folded tensors under a checkpoint's names."""
    cached = [key for key in stored if key.endswith(f".{KEY_SCALE}")]
    if cached:
        raise ValueError(
            f"compressed-tensors cannot carry {cached[0]}: vLLM takes cache scales to be for FP8, not int8. "
            "Quantize without kv_cache=True, or use the ascend format."
        )
    weights = {key.removesuffix(".weight"): value for key, value in stored.items() if isinstance(value, Int8Weight)}
    static = ASYMMETRIC if any(weight.zero_point for weight in weights.values()) else SYMMETRIC
    tensors, schemes = dict(stored), {}
    for name, weight in weights.items():
        schemes[name] = static if weight.is_static else DYNAMIC
        codes, scale = weight.codes.T if weight.transposed else weight.codes, weight.scale[:, None]
        is_expert = EXPERT_LAYER.fullmatch(name)  # vLLM transposes the scales of GPT-OSS's experts, but not GPT-2's
        tensors |= {
            f"{name}.weight": codes,
            f"{name}.weight_scale": scale.T if weight.transposed and is_expert else scale,
        }
        if weight.input_scale is not None:
            tensors[f"{name}.input_scale"] = weight.input_scale
        if weight.zero_point is not None and static == ASYMMETRIC:
            tensors[f"{name}.input_zero_point"] = weight.zero_point.to(torch.int8)
    return tensors, schemes


def quantization_config(model: Any, schemes: Mapping[str, str], inventory: Inventory) -> dict[str, Any]:
    """Describe a model, given the schemes of all its int8 layers."""
    targets = _targets(model, schemes)
    ignored = targets.pop(FLOAT, []) + _extra_layers(model, inventory)
    groups: dict[str, Any] = {
        f"group_{number}": {"targets": names, "weights": WEIGHTS["channel"], "input_activations": INPUTS[scheme]}
        for number, (scheme, names) in enumerate(targets.items())
    }
    has_experts = any(parameter.ndim == 3 and ".experts." in name for name, parameter in model.named_parameters())
    if has_experts or converted_keys(model):
        groups = {"experts_for_transformers": EXPERTS_FOR_TRANSFORMERS} | groups
    # sentence-transformers calls `forward` directly, and `generate` an encoder, past the hook that would decompress.
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder and not inventory.is_embedder
    loading = {} if is_decoder else {"dequantize": True}
    return {
        "quant_method": FORMAT,
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ignored,
        "kv_cache_scheme": None,
    } | loading


def _extra_layers(model: nn.Module, inventory: Inventory) -> list[str]:
    """The names and patterns of the layers that are copied. A reader that builds them must build them in float."""
    drafts = {key: inventory.draft_module(key) for key in (*inventory.extras, *model.state_dict())}
    others = (key for key, spec in inventory.extras.items() if not drafts[key] and len(spec.shape) == 2)
    targets = [name for key in others for name in _spellings(model, key.removesuffix(".weight"))]
    for draft in sorted(set(filter(None, drafts.values()))):
        targets += _draft_patterns(model, draft)
    return list(dict.fromkeys(targets))


def _draft_patterns(model: nn.Module, draft: str) -> list[str]:
    """Engines match their own names for a draft's modules: vLLM puts them under another parent, SGLang renames them."""
    is_block = draft.rpartition(".")[2].isdigit()
    if not is_block:
        return [f"re:^{re.escape(draft)}.*", *([] if draft == "mtp" else [r"re:(.*\.)?mtp\w*\..*"])]
    block = re.escape(".".join(draft.split(".")[-2:]))
    patterns = [rf"^{re.escape(draft)}\..*", rf"((language_)?model\.)*{block}\..*", r"^model\.decoder\..*"]
    names = [name for name, _ in model.named_modules()]
    return [f"re:{pattern}" for pattern in patterns if not any(re.match(pattern, name) for name in names)]


def _spellings(model: Any, name: str) -> list[str]:
    """A layer's name in the base model and in a model with a head. A folder may be opened as either."""
    prefix = f"{model.base_model_prefix}."
    return [name, prefix + name if model.base_model is model else name.removeprefix(prefix)]


def _targets(model: Any, schemes: Mapping[str, str]) -> dict[str, list[str]]:
    """The names, patterns and classes that select each scheme's layers, and the float ones.

    transformers matches its own modules' names, and vLLM the checkpoint's, so a renamed layer is listed under both.
    """
    experts = {_experts_pattern(name): scheme for name, scheme in schemes.items() if EXPERT_LAYER.fullmatch(name)}
    dense = {name: scheme for name, scheme in schemes.items() if not EXPERT_LAYER.fullmatch(name)}
    by_name, patterns, head = dict[str, str](), dict[str, str](), output_head(model)
    for name, module in model.named_modules():
        weight = getattr(module, "weight", None)
        if name.endswith(".experts"):
            patterns[_experts_pattern(name)] = FLOAT
        elif isinstance(weight, Tensor) and weight.ndim == 2 and not isinstance(module, nn.Embedding):  # routers too
            if EXPERT_LAYER.fullmatch(name):
                continue
            stored = stored_name(model, name)
            scheme = dense.get(stored, FLOAT)
            by_name |= dict.fromkeys([*(_spellings(model, name) if scheme == FLOAT else [name]), stored], scheme)
            if scheme != FLOAT and module is head:  # vLLM's head is not a Linear, and may have another parent
                patterns[rf"re:(.*\.)?{name.rpartition('.')[2]}$"] = scheme
    by_name |= dense
    by_name |= {pattern: scheme for name, scheme in by_name.items() for pattern in engine_patterns(name)}
    if head is None:  # a language model that is built from this folder ties one to the embedding
        by_name.setdefault("lm_head", FLOAT)
    if len(set(dense.values())) == 1:
        by_name = {"Linear": next(iter(dense.values()))} | {name: FLOAT for name in by_name if by_name[name] == FLOAT}
    targets = defaultdict(list)
    for target, scheme in (by_name | patterns | experts).items():
        targets[scheme].append(target)
    return targets


def _experts_pattern(name: str) -> str:
    """Match a block's experts by the block's number, since each engine has its own names for the modules around it."""
    numbered = re.fullmatch(r"(?:.*\.)?(\w+\.\d+)\..*", name.partition(".experts")[0] + ".")
    return rf"re:(.*\.)?{re.escape(numbered[1]) if numbered else ''}\.(.*\.)?experts\."
