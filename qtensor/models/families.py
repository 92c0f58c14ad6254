"""The model families whose smoothing can be folded, and which can be exported and sharded.

This file is data. `module_view` reads it for a live model, and `config_view` for a checkpoint's config.
To add a family, add an entry to `FAMILIES`.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Size = Literal["hidden", "intermediate", "query", "kv", "head", "vocabulary"]


class EngineModule(NamedTuple):
    """One module of a serving engine's model.

    Attributes:
        name: The engine's name for it, relative to the block.
        layers: The transformers layers that it holds, each with the sizes of its weight. Several layers share an
            input, and are concatenated along dim 0.
        bias: Whether the layers have a bias, or the config key that says so.
        shard_dim: The dimension of the weight that tensor parallelism shards, or None if it is replicated.
        producer: The layer whose output channels can absorb the smoothing of this module's input.
    """

    name: str
    layers: dict[str, tuple[Size, ...]]
    bias: bool | str = False
    shard_dim: int | None = None
    producer: str | None = None


@dataclass
class ModelFamily:
    """The structure of a causal language model. Names default to transformers' conventions.

    Attributes:
        norm_class: The class name of its norms, which must compute `weight × rms_norm(x)`.
        block: The modules of one decoder block, in order.
        unsupported_settings: Config keys that give transformers' model a tensor that vLLM's lacks.
    """

    norm_class: str
    block: tuple[EngineModule, ...]
    unsupported_settings: tuple[str, ...] = ()
    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention: str = "self_attn"  # in a block
    key_projection: str = "k_proj"  # this and the next two are in the attention module
    value_projection: str = "v_proj"
    output_projection: str = "o_proj"


def unfused(name: str, *sizes: Size, **options: Any) -> EngineModule:
    """A module that has the same name in the engine and in transformers."""
    return EngineModule(name, {name: sizes}, **options)


def llama_block(
    qkv_bias: bool | str = False, output_bias: bool | str = False, mlp_bias: bool | str = False, qk_norm: bool = False
) -> tuple[EngineModule, ...]:
    """A pre-norm block with grouped-query attention and a gated MLP. Biases are as in `EngineModule`."""
    qkv: dict[str, tuple[Size, ...]] = {
        "self_attn.q_proj": ("query", "hidden"),
        "self_attn.k_proj": ("kv", "hidden"),
        "self_attn.v_proj": ("kv", "hidden"),
    }
    gate_up: dict[str, tuple[Size, ...]] = dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], ("intermediate", "hidden"))
    return (
        unfused("input_layernorm", "hidden"),
        EngineModule("self_attn.qkv_proj", qkv, qkv_bias, shard_dim=0, producer="input_layernorm"),
        *([unfused("self_attn.q_norm", "head"), unfused("self_attn.k_norm", "head")] if qk_norm else []),
        unfused("self_attn.o_proj", "hidden", "query", bias=output_bias, shard_dim=1, producer="self_attn.v_proj"),
        unfused("post_attention_layernorm", "hidden"),
        EngineModule("mlp.gate_up_proj", gate_up, mlp_bias, shard_dim=0, producer="post_attention_layernorm"),
        unfused("mlp.down_proj", "hidden", "intermediate", bias=mlp_bias, shard_dim=1, producer="mlp.up_proj"),
    )


FAMILIES = {  # by `config.model_type`
    "llama": ModelFamily("LlamaRMSNorm", llama_block("attention_bias", "attention_bias", "mlp_bias")),
    "mistral": ModelFamily("MistralRMSNorm", llama_block()),
    "qwen2": ModelFamily("Qwen2RMSNorm", llama_block(qkv_bias=True)),
    "qwen3": ModelFamily(
        "Qwen3RMSNorm", llama_block("attention_bias", "attention_bias", qk_norm=True), ("attention_bias",)
    ),
}


def family_or_default(model_type: object) -> ModelFamily:
    """The family to take module names from. Most models that are not in the table use Llama's names."""
    return FAMILIES.get(str(model_type), FAMILIES["llama"])
