"""Moving smoothing out of the int8 layers and into what produces their input, for engines that have no multiplier."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...tensors.int8.weight import Int8Weight


class Family(NamedTuple):
    norm: str  # the class of its norms, which are known to be `weight × rms_norm(x)`
    has_qkv_bias: bool = False  # whatever its config says
    has_head_norms: bool = False  # on queries and keys
    bias_settings: tuple[str, ...] = ()  # those that its model reads. A config may carry others.
    unserved: tuple[str, ...] = ()  # settings that give transformers' model a tensor that vLLM's lacks


# Decoders with Llama's layout, by their `config.model_type`. These can be folded, exported and sharded.
LLAMA_STYLE = {
    "llama": Family("LlamaRMSNorm", bias_settings=("attention_bias", "mlp_bias")),
    "mistral": Family("MistralRMSNorm"),
    "qwen2": Family("Qwen2RMSNorm", has_qkv_bias=True),
    "qwen3": Family(
        "Qwen3RMSNorm", has_head_norms=True, bias_settings=("attention_bias",), unserved=("attention_bias",)
    ),
}
_NORMS = {family.norm for family in LLAMA_STYLE.values()}

_READERS = {
    "input_layernorm": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "self_attn.v_proj": ("self_attn.o_proj",),
    "post_attention_layernorm": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.up_proj": ("mlp.down_proj",),
}


class _Link(NamedTuple):
    producer: str
    readers: list[str]
    sources: Tensor | None  # for each channel that is read, the producer's channel, if they are not one to one


def channel_groups(model: nn.Module) -> dict[nn.Module, Tensor]:
    """For layers whose input repeats a channel of its producer, as grouped-query attention does: which are the same."""
    groups: dict[nn.Module, Tensor] = {}
    for module in model.modules():
        if _model_type(module) in LLAMA_STYLE and isinstance(getattr(module, "o_proj", None), nn.Module):
            groups |= dict.fromkeys(module.get_submodule("o_proj").modules(), _value_channels(module))
    return groups


@torch.no_grad()
def folded_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The state dict of a model with the same outputs, in which every Int8Weight has a smoothing of 1."""
    state = model.state_dict()
    smoothed = [key.removesuffix(".weight") for key, value in state.items() if _is_smoothed(value)]
    links = {reader: link for link in _links(model) for reader in link.readers}
    for name in smoothed:
        if name not in links:
            raise ValueError(
                f"The smoothing of {name} cannot be folded away: that is known only for the layers of "
                f"{', '.join(LLAMA_STYLE)} decoders, with an untied head. Quantize with smooth=False, or skip it."
            )
        if _is_smoothed(state[f"{name}.weight"]):
            _fold(model, state, links[name])
    return state


def _fold(model: nn.Module, state: dict[str, Any], link: _Link) -> None:
    weights: list[Any] = [state.get(f"{reader}.weight") for reader in link.readers]
    first = weights[0]
    if not all(isinstance(weight, Int8Weight) and torch.equal(weight.smoothing, first.smoothing) for weight in weights):
        raise ValueError(
            f"{', '.join(link.readers)} read one tensor but are not smoothed alike, so their smoothing cannot be "
            "folded away. Quantize all of them in one call, or skip all of them."
        )
    factors = first.smoothing
    if link.sources is not None:
        sources = link.sources.to(factors.device)
        factors = factors.new_ones(int(sources.max()) + 1).scatter(0, sources, factors)
        if not torch.equal(factors[sources], first.smoothing):
            raise ValueError(f"{link.readers[0]} smooths the query heads of one group differently. Calibrate it again.")

    producer = model.get_submodule(link.producer)
    if type(producer) is not nn.Linear and type(producer).__name__ not in _NORMS:
        raise ValueError(
            f"{link.producer} is a {type(producer).__name__}, and it is not known how to fold smoothing into that. "
            "Quantize with smooth=False."
        )
    for key in (f"{link.producer}.weight", f"{link.producer}.bias"):
        if key in state:
            state[key] = _scale_outputs(state[key], factors)
    if link.producer.endswith(".v_proj") and (key := f"{link.producer.removesuffix('v_proj')}value_scale") in state:
        state[key] = state[key] * factors.view(state[key].shape)
    for reader in link.readers:
        weight = state[f"{reader}.weight"]
        state[f"{reader}.weight"] = _with_inner(weight, smoothing=torch.ones_like(weight.smoothing))


def _scale_outputs(tensor: Tensor, factors: Tensor) -> Tensor:
    if isinstance(tensor, Int8Weight):
        return _with_inner(tensor, scale=tensor.scale * factors)
    return (tensor * factors.view(-1, *[1] * (tensor.ndim - 1))).to(tensor.dtype)


def _with_inner(weight: Int8Weight, **inner: Tensor) -> Int8Weight:
    return Int8Weight(weight._inner | inner, weight._format, weight.dtype)


def _is_smoothed(tensor: Tensor) -> bool:
    return isinstance(tensor, Int8Weight) and bool((tensor.smoothing != 1).any())


def _links(model: nn.Module) -> list[_Link]:
    links = []
    for name, module in model.named_modules():
        prefix = f"{name}." if name else ""
        if _model_type(attention := getattr(module, "self_attn", None)) in LLAMA_STYLE:
            for producer, readers in _READERS.items():
                sources = _value_channels(attention) if producer == "self_attn.v_proj" else None
                links.append(_Link(prefix + producer, [prefix + reader for reader in readers], sources))
        elif _model_type(module) in LLAMA_STYLE and hasattr(module, "lm_head"):
            head: Any = module
            if head.lm_head.weight is not head.get_input_embeddings().weight:
                links.append(_Link(f"{prefix}model.norm", [f"{prefix}lm_head"], None))
    return links


def _model_type(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "model_type", None)


def _value_channels(attention: Any) -> Tensor:
    channels = torch.arange(attention.o_proj.in_features)
    heads, within = channels // attention.head_dim, channels % attention.head_dim
    return heads // attention.num_key_value_groups * attention.head_dim + within
