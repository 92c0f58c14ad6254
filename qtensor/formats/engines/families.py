"""The model families whose layout in vLLM and vllm-ascend is known, which Ascend exports and per-rank shards need.

Each family lists the engine's modules of a decoder block, under the names that checkpoints store. `config_view`
applies that to a config. To add a family, add an entry to `FAMILIES`.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from . import modules as parts
from .modules import EngineModule, Kind, Settings

Block = list[EngineModule]

_PRE_NORMS = ("input_layernorm", "post_attention_layernorm")


@dataclass(frozen=True)
class ModelFamily:
    """How engines lay out one kind of language model.

    Attributes:
        block: Lists the modules of the decoder block with a given index, apart from its norms.
        unsupported_settings: Config keys that transformers' model follows and vLLM's does not.
        norms: The names of the block's norms of the hidden state.
        norm_kind: Their kind, and that of the final norm.
        is_tied_by_default: What a config without `tie_word_embeddings` means.
        has_tied_head: False if the engine's tied model has only the embedding, and no module for the head.
        text_prefix: In a vision-language model, how the stored names of the decoder's tensors begin.
        text_types: The `model_type`s that its decoder may have, if the family allows others too.
        vision_tower: Lists the modules of its encoder, which only shards need.
        is_shardable: False if the engine's tensors are not all listed, or depend on its release or its kernels.
    """

    block: Callable[[Settings, int], Block]
    unsupported_settings: tuple[str, ...] = ()
    norms: tuple[str, ...] = _PRE_NORMS
    norm_kind: Kind = Kind.RMS_NORM
    is_tied_by_default: bool = False
    has_tied_head: bool = True
    text_prefix: str | None = None
    text_types: tuple[str, ...] = ()
    vision_tower: Callable[[Settings], Block] | None = None
    is_shardable: bool = True


def _llama(config: Settings, index: int) -> Block:
    bias = bool(config.get("attention_bias"))
    return parts.attention(config, bias, bias) + parts.gated_mlp(config, bool(config.get("mlp_bias")))


def _mistral(config: Settings, index: int, qkv_bias: bool = False) -> Block:
    return parts.attention(config, qkv_bias) + parts.gated_mlp(config)


def _qwen3(config: Settings, index: int, head_norm: Kind | None = Kind.RMS_NORM) -> Block:
    bias = bool(config.get("attention_bias"))
    return parts.attention(config, bias, bias, head_norm=head_norm) + parts.gated_mlp(config)


def _phi3(config: Settings, index: int) -> Block:
    return parts.attention(config, is_packed=True) + parts.gated_mlp(config, is_packed=True)


def _glm4(config: Settings, index: int) -> Block:
    return parts.attention(config, bool(config.get("attention_bias", True))) + parts.gated_mlp(config, is_packed=True)


def _mixtral(config: Settings, index: int) -> Block:
    count, parent = config.size("num_local_experts"), "block_sparse_moe"
    experts = parts.routed_experts(config, count, config.size("intermediate_size"), parent, ("w1", "w3", "w2"))
    return [*parts.attention(config), parts.replicated(f"{parent}.gate", count, config.hidden), *experts]


def _minimax_m2(config: Settings, index: int) -> Block:
    modules = [module._replace(is_fp32=module.name.endswith(".gate")) for module in _mixtral(config, index)] + [
        parts.sharded_vector(f"self_attn.{name}_norm", own) for name, own in zip("qk", parts.heads(config), strict=True)
    ]
    if config.get("use_routing_bias"):
        modules.append(parts.routing_bias("block_sparse_moe", config.size("num_local_experts"), "block_sparse_moe"))
    return modules


def _qwen_mlp(config: Settings, index: int) -> Block:
    """The experts of a Qwen block, with their router and any shared expert, or else its dense MLP."""
    if index in config.sequence("mlp_only_layers") or (index + 1) % config.size("decoder_sparse_step", 1):
        return parts.gated_mlp(config)
    count = config.size("num_experts", config.get("num_local_experts"))  # transformers writes either
    modules = [
        parts.replicated("mlp.gate", count, config.hidden)._replace(name="mlp.experts.gate"),
        *parts.routed_experts(config, count, config.size("moe_intermediate_size")),
    ]
    width = config.size("shared_expert_intermediate_size", 0, minimum=0)
    if width:
        gate = parts.replicated("mlp.shared_expert_gate", 1, config.hidden)
        modules += [
            *parts.shared_expert(config, "mlp.shared_expert", width),
            gate._replace(name=f"{parts.SHARED_EXPERT}expert_gate"),
        ]
    return modules


def _qwen3_moe(config: Settings, index: int) -> Block:
    bias = bool(config.get("attention_bias"))
    return parts.attention(config, bias, bias, head_norm=Kind.RMS_NORM) + _qwen_mlp(config, index)


def _qwen_hybrid(config: Settings, index: int, *, is_sparse: bool, is_interleaved: bool = False) -> Block:
    """A block of Qwen3-Next or Qwen3.5, most of which have linear attention."""
    types = config.sequence("layer_types")[index : index + 1]
    if types == ["linear_attention"] if types else (index + 1) % config.size("full_attention_interval", 4):
        mixer = parts.gated_delta_net(config, is_interleaved=is_interleaved)
    else:
        mixer = parts.attention(config, head_norm=Kind.FLOAT, is_gated=True)
    return mixer + (_qwen_mlp(config, index) if is_sparse else parts.gated_mlp(config))


def _deepseek_mlp(config: Settings, index: int, *, is_glm: bool) -> Block:
    """The experts of a DeepSeek or GLM block, with their router and shared experts, or else its dense MLP."""
    if index < config.size("first_k_dense_replace", int(is_glm), minimum=0):
        return parts.gated_mlp(config)
    count, width = config.size("n_routed_experts"), config.size("moe_intermediate_size")
    modules, router = parts.routed_experts(config, count, width), parts.replicated("mlp.gate", count, config.hidden)
    if is_glm:
        modules += [router._replace(is_fp32=True), parts.routing_bias("mlp.gate", count, "mlp.experts.routed_experts")]
    else:
        modules.append(router._replace(name="mlp.experts.gate"))
        if config.get("topk_method") == "noaux_tc":
            modules.append(parts.routing_bias("mlp.gate", count, "mlp.experts.gate"))
    shared = config.size("n_shared_experts", 0, minimum=0)
    if shared:
        modules += parts.shared_expert(config, "mlp.shared_experts", shared * width)
    return modules


def _glm4_moe(config: Settings, index: int) -> Block:
    head_norm = Kind.RMS_NORM if config.get("use_qk_norm") else None
    attention = parts.attention(config, bool(config.get("attention_bias")), head_norm=head_norm)
    return attention + _deepseek_mlp(config, index, is_glm=True)


def _deepseek(config: Settings, index: int, is_glm: bool = False) -> Block:
    return parts.latent_attention(config) + _deepseek_mlp(config, index, is_glm=is_glm)


def _sparse_deepseek(config: Settings, index: int) -> Block:
    """A block with DeepSeek's sparse attention. Only the query projection of its indexer may be int8."""
    shape = config.size("index_n_heads") * config.size("index_head_dim"), config.size("q_lora_rank")
    return [*_deepseek(config, index), parts.replicated("self_attn.indexer.wq_b", *shape, kind=Kind.LINEAR)]


def _with_vision(family: ModelFamily) -> ModelFamily:
    return replace(family, text_prefix="model.language_model.", vision_tower=parts.qwen_vision_tower)


def _with_unlisted_vision(family: ModelFamily, text_prefix: str, *text_types: str) -> ModelFamily:
    return replace(family, text_prefix=text_prefix, text_types=text_types, is_shardable=False)


def _hybrid(**options: Any) -> ModelFamily:
    return ModelFamily(functools.partial(_qwen_hybrid, **options), ("attention_bias",), norm_kind=Kind.FLOAT)


def _gemma(head_norm: Kind | None) -> ModelFamily:
    norms = (*_PRE_NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    block = functools.partial(_qwen3, head_norm=head_norm)
    return ModelFamily(block, norms=norms, norm_kind=Kind.FLOAT, is_tied_by_default=True)


_QWEN2, _GEMMA3 = ModelFamily(functools.partial(_mistral, qkv_bias=True)), _gemma(head_norm=Kind.FLOAT)
_QWEN3, _QWEN3_MOE = ModelFamily(_qwen3, ("attention_bias",)), ModelFamily(_qwen3_moe, ("attention_bias",))
_DEEPSEEK = ModelFamily(_deepseek, ("attention_bias", "mlp_bias", "tie_word_embeddings"))
_SPARSE_DEEPSEEK = replace(_DEEPSEEK, block=_sparse_deepseek, is_shardable=False)

FAMILIES = {  # by `config.model_type`
    "llama": ModelFamily(_llama),
    "mistral": ModelFamily(_mistral),
    "ministral3": ModelFamily(_mistral),
    "mistral3": _with_unlisted_vision(ModelFamily(_mistral), "language_model.model.", "mistral", "ministral3"),
    "granite": ModelFamily(_llama),
    "smollm3": ModelFamily(_llama, is_tied_by_default=True),
    "phi3": ModelFamily(_phi3, is_shardable=False),  # vLLM 0.32 and 0.35 order gate_up_proj's rows differently
    "gemma2": replace(_gemma(head_norm=None), has_tied_head=False),
    "gemma3_text": _GEMMA3,
    "gemma3": _with_unlisted_vision(_GEMMA3, "language_model.model."),
    "glm4": ModelFamily(_glm4, norms=(*_PRE_NORMS, "post_self_attn_layernorm", "post_mlp_layernorm")),
    "qwen2": _QWEN2,
    "qwen2_5_vl": _with_unlisted_vision(_QWEN2, "model."),
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl": _with_vision(_QWEN3),
    "qwen3_vl_moe": _with_vision(_QWEN3_MOE),
    "qwen3_next": _hybrid(is_sparse=True, is_interleaved=True),
    "qwen3_5_text": _hybrid(is_sparse=False),
    "qwen3_5_moe_text": _hybrid(is_sparse=True),
    "qwen3_5": _with_vision(_hybrid(is_sparse=False)),
    "qwen3_5_moe": _with_vision(_hybrid(is_sparse=True)),
    "mixtral": ModelFamily(_mixtral),
    "minimax_m2": ModelFamily(_minimax_m2),
    "glm4_moe": ModelFamily(_glm4_moe),
    "glm4_moe_lite": replace(_DEEPSEEK, block=functools.partial(_deepseek, is_glm=True)),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _SPARSE_DEEPSEEK,
    "glm_moe_dsa": _SPARSE_DEEPSEEK,
}
