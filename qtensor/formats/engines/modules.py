"""The parts that vLLM builds its models from, each described by the checkpoint's tensors that it holds.

Names are relative to a decoder block. Where vLLM reaches a module by several paths, its name here is the
alphabetically first, which is the one that the `sharded_state` loader asks for.
"""

import enum
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

KV_HEADS = "KV heads"  # the one unit that several ranks may share
SHARED_EXPERT = "mlp.experts._shared_experts._layer."


class Settings:
    """A model's config, with checked access to its sizes. `source` names it in errors."""

    def __init__(self, config: Mapping[str, Any], source: str | Path) -> None:
        self.get, self.source = config.get, source
        self.hidden = self.size("hidden_size")

    def size(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = default if self.get(key) is None else self.get(key)
        if type(value) is not int or value < minimum:
            kind = "a positive integer" if minimum else "a count"
            raise ValueError(f"{self.source} has {key}={value!r}, which is not {kind}. Correct it.")
        return value

    def sequence(self, key: str) -> list[Any]:
        value = self.get(key) or []
        if not isinstance(value, list | tuple):
            raise ValueError(f"{self.source} has {key}={value!r}, which is not a list. Correct it.")
        return list(value)


class Section(NamedTuple):
    """A run of rows or columns, made of `units` of `width` each, of which each rank takes an equal share."""

    unit: str
    units: int
    width: int = 1

    @property
    def length(self) -> int:
        return self.units * self.width


class LayerSpec(NamedTuple):
    """One layer of a checkpoint: the shape of its weight, and the sections of the dimension that is sharded."""

    name: str
    shape: tuple[int, ...]
    sections: tuple[Section, ...] = ()
    has_bias: bool = False


class Kind(enum.Enum):
    LINEAR = "a linear layer that may be int8"
    EXPERTS = "a stack of experts' linear layers that may be int8, with scales per token"
    FLOAT = "a module that the engine never quantizes"
    RMS_NORM = "a float module, to which vllm-ascend may add a bias"
    PARAMETER = "a float tensor whose name does not end in .weight"
    ATTENTION = "a module that holds only the KV cache's scales"


class EngineModule(NamedTuple):
    """One module of a serving engine's model.

    Attributes:
        name: The engine's name for it.
        layers: The checkpoint's layers that it concatenates along dim 0. They share an input.
        kind: What it is.
        shard_dim: The dimension of the weight that tensor parallelism shards, or None if it is replicated.
        experts: The length of the leading dimension that a stack has. Its layers are listed expert by expert.
        is_fp32: Whether the engine keeps it in fp32, whatever the model's dtype.
    """

    name: str
    layers: list[LayerSpec]
    kind: Kind = Kind.LINEAR
    shard_dim: int | None = None
    experts: int = 0
    is_fp32: bool = False

    def within(self, prefix: str, engine_prefix: str) -> "EngineModule":
        layers = [layer._replace(name=prefix + layer.name) for layer in self.layers]
        return self._replace(name=engine_prefix + self.name, layers=layers)


def replicated(name: str, *shape: int, kind: Kind = Kind.FLOAT, bias: bool = False) -> EngineModule:
    return EngineModule(name, [LayerSpec(name, shape, (), bias)], kind)


def norms(width: int, *names: str, kind: Kind = Kind.RMS_NORM) -> list[EngineModule]:
    return [replicated(name, width, kind=kind) for name in names]


def sharded_vector(name: str, section: Section, kind: Kind = Kind.FLOAT) -> EngineModule:
    return EngineModule(name, [LayerSpec(name, (section.length,), (section,))], kind, 0)


def column_parallel(
    name: str, outputs: Mapping[str, Sequence[Section]], width: int, bias: bool = False
) -> EngineModule:
    layers = [
        LayerSpec(layer, (sum(section.length for section in sections), width), tuple(sections), bias)
        for layer, sections in outputs.items()
    ]
    return EngineModule(name, layers, shard_dim=0)


def row_parallel(name: str, width: int, inputs: Section, bias: bool = False) -> EngineModule:
    return EngineModule(name, [LayerSpec(name, (width, inputs.length), (inputs,), bias)], shard_dim=1)


def heads(config: Settings) -> tuple[Section, Section]:
    """The query heads and the KV heads."""
    count = config.size("num_attention_heads")
    width = config.size("head_dim", config.hidden // count)
    return Section("attention heads", count, width), Section(KV_HEADS, config.size("num_key_value_heads", count), width)


def attention(
    config: Settings,
    qkv_bias: bool = False,
    output_bias: bool = False,
    *,
    head_norm: Kind | None = None,
    is_packed: bool = False,
    is_gated: bool = False,
) -> list[EngineModule]:
    """Grouped-query attention. A packed checkpoint stores q, k and v as one layer; a gated q has a gate per head."""
    query, kv = heads(config)
    sections = [query._replace(width=2 * query.width) if is_gated else query, kv, kv]
    separate = {f"self_attn.{name}_proj": [section] for name, section in zip("qkv", sections, strict=True)}
    name = "self_attn.qkv_proj"
    return [
        column_parallel(name, {name: sections} if is_packed else separate, config.hidden, qkv_bias),
        *(norms(query.width, "self_attn.q_norm", "self_attn.k_norm", kind=head_norm) if head_norm else []),
        row_parallel("self_attn.o_proj", config.hidden, query, output_bias),
        EngineModule("self_attn.attn", [], Kind.ATTENTION),
    ]


def latent_attention(config: Settings) -> list[EngineModule]:
    """DeepSeek's multi-head latent attention."""
    hidden, kv_rank = config.hidden, config.size("kv_lora_rank")
    rope, nope, value = (config.size(key) for key in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
    head = Section("attention heads", config.size("num_attention_heads"))
    query = [head._replace(width=nope + rope)]
    kv_a = replicated("self_attn.kv_a_proj_with_mqa", kv_rank + rope, hidden, kind=Kind.LINEAR)
    if config.get("q_lora_rank") is None:
        modules = [kv_a, column_parallel("self_attn.mla_attn.q_proj", {"self_attn.q_proj": query}, hidden)]
    else:
        q_rank = config.size("q_lora_rank")
        modules = [
            EngineModule(
                "self_attn.fused_qkv_a_proj", [LayerSpec("self_attn.q_a_proj", (q_rank, hidden)), *kv_a.layers]
            ),
            *(
                norm._replace(name="self_attn.mla_attn.q_a_layernorm")
                for norm in norms(q_rank, "self_attn.q_a_layernorm")
            ),
            column_parallel("self_attn.mla_attn.q_b_proj", {"self_attn.q_b_proj": query}, q_rank),
        ]
    kv_b = column_parallel("self_attn.kv_b_proj", {"self_attn.kv_b_proj": [head._replace(width=nope + value)]}, kv_rank)
    return [
        *modules,
        *norms(kv_rank, "self_attn.kv_a_layernorm"),
        kv_b,
        row_parallel("self_attn.o_proj", hidden, head._replace(width=value))._replace(name="self_attn.mla_attn.o_proj"),
        EngineModule("self_attn.mla_attn.mla_attn", [], Kind.ATTENTION),
    ]


def gated_delta_net(config: Settings, *, is_interleaved: bool) -> list[EngineModule]:
    """Qwen's linear attention. An interleaved checkpoint stores the projections as two layers, key head by key head."""
    key = Section("linear key heads", config.size("linear_num_key_heads"), config.size("linear_key_head_dim"))
    value = Section("linear value heads", config.size("linear_num_value_heads"), config.size("linear_value_head_dim"))
    gate = value._replace(width=1)
    qkvz = {"in_proj_qkv": [key, key, value], "in_proj_z": [value]}
    ba = {"in_proj_b": [gate], "in_proj_a": [gate]}
    if is_interleaved:
        qkvz = {"in_proj_qkvz": [key._replace(width=2 * (key.length + value.length) // key.units)]}
        ba = {"in_proj_ba": [key._replace(width=2 * value.units // key.units)]}
    filters = (2 * key.length + value.length, 1, config.size("linear_conv_kernel_dim"))
    modules = [
        column_parallel("in_proj_qkvz", qkvz, config.hidden),
        column_parallel("in_proj_ba", ba, config.hidden),
        EngineModule("conv1d", [LayerSpec("conv1d", filters, (key, key, value))], Kind.FLOAT, 0),
        sharded_vector("dt_bias", gate, Kind.PARAMETER),
        sharded_vector("A_log", gate, Kind.PARAMETER)._replace(is_fp32=True),
        replicated("norm", value.width),
        row_parallel("out_proj", config.hidden, value),
    ]
    return [module.within("linear_attn.", "linear_attn.") for module in modules]


def gated_mlp(
    config: Settings, bias: bool = False, *, width: int | None = None, is_packed: bool = False, prefix: str = "mlp."
) -> list[EngineModule]:
    channels = Section("MLP channels", width or config.size("intermediate_size"))
    outputs = {"gate_up_proj": [channels] * 2} if is_packed else {"gate_proj": [channels], "up_proj": [channels]}
    modules = [
        column_parallel("gate_up_proj", outputs, config.hidden, bias),
        row_parallel("down_proj", config.hidden, channels, bias),
    ]
    return [module.within(prefix, prefix) for module in modules]


def shared_expert(config: Settings, name: str, width: int) -> list[EngineModule]:
    return [module.within(f"{name}.", SHARED_EXPERT) for module in gated_mlp(config, width=width, prefix="")]


def routed_experts(
    config: Settings,
    count: int,
    width: int,
    parent: str = "mlp",
    names: Sequence[str] = ("gate_proj", "up_proj", "down_proj"),
) -> list[EngineModule]:
    """The experts' two stacks. Every rank holds a slice of every expert. `names` are those of gate, up and down."""
    channels, experts = (Section("expert channels", width),), [f"{parent}.experts.{index}" for index in range(count)]
    gate_up = [
        LayerSpec(f"{expert}.{name}", (width, config.hidden), channels) for expert in experts for name in names[:2]
    ]
    down = [LayerSpec(f"{expert}.{names[2]}", (config.hidden, width), channels) for expert in experts]
    return [
        EngineModule(f"{parent}.experts.routed_experts.w13", gate_up, Kind.EXPERTS, 0, count),
        EngineModule(f"{parent}.experts.routed_experts.w2", down, Kind.EXPERTS, 1, count),
    ]


def routing_bias(name: str, count: int, engine_owner: str) -> EngineModule:
    layer = LayerSpec(f"{name}.e_score_correction_bias", (count,))
    return EngineModule(f"{engine_owner}.e_score_correction_bias", [layer], Kind.PARAMETER, is_fp32=True)


def qwen_vision_tower(config: Settings) -> list[EngineModule]:
    """The vision encoder of Qwen3-VL and Qwen3.5, with names relative to it."""
    hidden, patch, count = config.hidden, config.size("patch_size"), config.size("num_heads")
    head = Section("vision heads", count, hidden // count)

    def mlp(width: int, channels: int, outputs: int) -> list[EngineModule]:
        inner = Section("vision MLP channels", channels)
        return [
            column_parallel("linear_fc1", {"linear_fc1": [inner]}, width, True),
            row_parallel("linear_fc2", outputs, inner, True),
        ]

    block = [
        *(replicated(name, hidden, bias=True) for name in ("norm1", "norm2")),
        column_parallel("attn.qkv", {"attn.qkv": [head] * 3}, hidden, True),
        row_parallel("attn.proj", hidden, head, True),
        *(module.within("mlp.", "mlp.") for module in mlp(hidden, config.size("intermediate_size"), hidden)),
    ]
    merged = hidden * config.size("spatial_merge_size") ** 2
    merger = mlp(merged, merged, config.size("out_hidden_size"))
    parts = {f"blocks.{index}.": block for index in range(config.size("depth"))}
    parts["merger."] = [replicated("norm", hidden, bias=True), *merger]
    for index in range(len(config.sequence("deepstack_visual_indexes"))):
        parts[f"deepstack_merger_list.{index}."] = [replicated("norm", merged, bias=True), *merger]
    kernel = config.size("in_channels", 3), config.size("temporal_patch_size"), patch, patch
    return [
        replicated("patch_embed.proj", hidden, *kernel, bias=True),
        replicated("pos_embed", config.size("num_position_embeddings"), hidden),
        *(module.within(prefix, prefix) for prefix, modules in parts.items() for module in modules),
    ]
