"""The tensors of a Llama-style decoder, and how serving engines fuse and split them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..quantization.algorithms.folding import LLAMA_STYLE

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"

Shape = tuple[int, ...]


class Member(NamedTuple):
    """A module as Hugging Face names it."""

    name: str
    shape: Shape  # of its weight
    has_bias: bool = False
    is_kv: bool = False


class Module(NamedTuple):
    """A module of the engine. Its members lie one after the other along dim 0."""

    name: str
    members: list[Member]
    split: int | None  # the dimension of the weight that ranks share out


class Decoder:
    def __init__(self, config: Mapping[str, Any], source: str | Path) -> None:
        _check_family(config, source)

        def size(key: str, default: int | None = None) -> int:
            value = default if config.get(key) is None else config[key]
            if type(value) is not int or value < 1:
                raise ValueError(f"{source} has {key}={value!r}, which is not a positive whole number. Correct it.")
            return value

        self._family, self._config = LLAMA_STYLE[config["model_type"]], config
        self.hidden, self.intermediate = size("hidden_size"), size("intermediate_size")
        self.vocabulary, self.layers = size("vocab_size"), size("num_hidden_layers")
        self.heads = size("num_attention_heads")
        self.kv_heads = size("num_key_value_heads", self.heads)
        self.head_size = size("head_dim", self.hidden // self.heads)
        self.is_tied = bool(config.get("tie_word_embeddings"))

    def modules(self) -> Iterator[Module]:
        table = (self.vocabulary, self.hidden)
        if not self.is_tied:
            yield _alone(EMBEDDING, table, split=0)
        for layer in range(self.layers):
            yield from self._layer(f"model.layers.{layer}")
        yield _alone("model.norm", (self.hidden,))
        yield Module(HEAD, [Member(EMBEDDING if self.is_tied else HEAD, table)], split=0)

    def attention_names(self) -> list[str]:
        return [f"model.layers.{layer}.self_attn" for layer in range(self.layers)]

    def _layer(self, layer: str) -> Iterator[Module]:
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        biases = set(filter(self._config.get, self._family.bias_settings))
        attention_bias, mlp_bias = "attention_bias" in biases, "mlp_bias" in biases
        qkv_bias = attention_bias or self._family.has_qkv_bias
        qkv = [
            Member(f"{attention}.{name}", (rows, self.hidden), qkv_bias, is_kv=name != "q_proj")
            for name, rows in {"q_proj": queries, "k_proj": keys, "v_proj": keys}.items()
        ]
        gate_up = [Member(f"{mlp}.{name}_proj", (self.intermediate, self.hidden), mlp_bias) for name in ("gate", "up")]

        yield _alone(f"{layer}.input_layernorm", (self.hidden,))
        yield Module(f"{attention}.qkv_proj", qkv, split=0)
        if self._family.has_head_norms:
            yield from (_alone(f"{attention}.{name}_norm", (self.head_size,)) for name in "qk")
        yield _alone(f"{attention}.o_proj", (self.hidden, queries), attention_bias, split=1)
        yield _alone(f"{layer}.post_attention_layernorm", (self.hidden,))
        yield Module(f"{mlp}.gate_up_proj", gate_up, split=0)
        yield _alone(f"{mlp}.down_proj", (self.hidden, self.intermediate), mlp_bias, split=1)


def is_decoder(config: Mapping[str, Any]) -> bool:
    names = config.get("architectures") or ["ForCausalLM"]
    return str(config.get("model_type")) in LLAMA_STYLE and isinstance(names, list) and "ForCausalLM" in str(names[0])


def _check_family(config: Mapping[str, Any], source: str | Path) -> None:
    if not is_decoder(config):
        raise ValueError(
            f"{source} is of type {config.get('model_type')!r} ({config.get('architectures')}). The serving formats "
            f"and shards cover the causal language models of {', '.join(LLAMA_STYLE)}. Use qtensor's own format."
        )


def check_servable(config: Mapping[str, Any], source: str | Path) -> None:
    _check_family(config, source)
    for setting in filter(config.get, LLAMA_STYLE[config["model_type"]].unserved):
        raise ValueError(
            f"{source} sets {setting}, and vLLM's {config['model_type']} model has no place for all of the tensors "
            "that this adds. Use qtensor's own format."
        )


def check_alike(module: Module, recipes: list[str]) -> None:
    """`recipes` says how each member's input is quantized. A fused layer has room for one."""
    if len(set(recipes)) > 1:
        found = "; ".join(f"{member.name} is {recipe}" for member, recipe in zip(module.members, recipes, strict=True))
        raise ValueError(
            f"Engines run {module.name} as one layer, but its parts differ: {found}. "
            "Quantize all of them in one call, or skip all of them."
        )


def _alone(name: str, shape: Shape, has_bias: bool = False, split: int | None = None) -> Module:
    return Module(name, [Member(name, shape, has_bias)], split)
