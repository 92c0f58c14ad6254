"""A family's description, applied to a config: tensor names and shapes, and how engines fuse and shard them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .families import FAMILIES, EngineModule, Size, unfused


class LayerSpec(NamedTuple):
    """One transformers layer, with the shape of its weight and the name of each size in that shape."""

    name: str
    shape: tuple[int, ...]
    sizes: tuple[Size, ...]
    has_bias: bool


class FusedSpec(NamedTuple):
    """An `EngineModule` with full names and concrete shapes."""

    name: str
    layers: list[LayerSpec]
    shard_dim: int | None

    def check_same_scheme(self, schemes: list[str]) -> None:
        """Raise unless all layers quantize their input alike, since a fused layer has one activation quantizer."""
        if len(set(schemes)) > 1:
            found = "; ".join(f"{layer.name} is {scheme}" for layer, scheme in zip(self.layers, schemes, strict=True))
            raise ValueError(
                f"Engines run {self.name} as one layer, but its parts differ: {found}. "
                "Quantize all of them in one call, or skip all of them."
            )


class DecoderSpec:
    """The tensors that a config describes. `source` names the config in errors."""

    def __init__(self, config: Mapping[str, Any], source: str | Path) -> None:
        if not is_known_decoder(config):
            raise ValueError(
                f"{source} is of type {config.get('model_type')!r} ({config.get('architectures')}). Exports and "
                f"shards cover the causal language models of {', '.join(FAMILIES)}. Use qtensor's own format."
            )

        def size(key: str, default: int | None = None) -> int:
            value = default if config.get(key) is None else config[key]
            if type(value) is not int or value < 1:
                raise ValueError(f"{source} has {key}={value!r}, which is not a positive integer. Correct it.")
            return value

        self.family, self._config, self._source = FAMILIES[config["model_type"]], config, source
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.sizes = {"hidden": size("hidden_size"), "intermediate": size("intermediate_size")}
        self.sizes["vocabulary"], self._block_count = size("vocab_size"), size("num_hidden_layers")
        self.heads = size("num_attention_heads")
        self.kv_heads = size("num_key_value_heads", self.heads)
        self.head_dim = size("head_dim", self.sizes["hidden"] // self.heads)
        self.sizes |= {"head": self.head_dim, "query": self.heads * self.head_dim, "kv": self.kv_heads * self.head_dim}

    def check_servable(self) -> None:
        """Raise unless serving engines have a model with exactly these tensors."""
        for setting in filter(self._config.get, self.family.unsupported_settings):
            raise ValueError(
                f"{self._source} sets {setting}, and vLLM's {self._config['model_type']} model lacks some of the "
                "parameters that this adds. Use qtensor's own format."
            )

    def modules(self) -> Iterator[FusedSpec]:
        """Yield the engine's modules in order. A tied embedding appears once, as the head's layer."""
        family = self.family
        embedding = unfused(family.embedding, "vocabulary", "hidden", shard_dim=0)
        head = unfused(family.head, "vocabulary", "hidden", shard_dim=0)
        if not self.is_tied:
            yield self._resolve(embedding)
        for index in range(self._block_count):
            yield from (self._resolve(module, f"{family.blocks}.{index}.") for module in family.block)
        yield self._resolve(unfused(family.final_norm, "hidden"))
        yield self._resolve(head._replace(layers=embedding.layers) if self.is_tied else head)

    def layers(self) -> Iterator[LayerSpec]:
        """Yield the layers that a checkpoint stores, in order."""
        return (layer for module in self.modules() for layer in module.layers)

    def attention_names(self) -> list[str]:
        return [f"{self.family.blocks}.{index}.{self.family.attention}" for index in range(self._block_count)]

    def _resolve(self, module: EngineModule, prefix: str = "") -> FusedSpec:
        has_bias = bool(self._config.get(module.bias)) if isinstance(module.bias, str) else module.bias
        layers = [
            LayerSpec(prefix + name, tuple(self.sizes[size] for size in sizes), sizes, has_bias)
            for name, sizes in module.layers.items()
        ]
        return FusedSpec(prefix + module.name, layers, module.shard_dim)


def is_known_decoder(config: Mapping[str, Any]) -> bool:
    """Whether the config is that of a causal language model in `FAMILIES`."""
    names = config.get("architectures") or ["ForCausalLM"]
    return str(config.get("model_type")) in FAMILIES and isinstance(names, list) and "ForCausalLM" in str(names[0])
