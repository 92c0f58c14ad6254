"""A Hugging Face folder of float weights, and the base class of the int8 formats that serving engines read."""

import functools
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..io.folders import CONFIG, DAMAGE_HINT, read_json
from ..io.safetensors_reader import INDEX_SUFFIX, TensorFiles, TensorSpec, are_scales, dtype_name
from ..models.hf.model import float32_keys, is_pretrained, unsaved_tensors
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.base import as_dense
from ..tensors.int8.weight import Int8Weight
from .drafts import DRAFT_FILE, draft_module
from .engines.config_view import DecoderSpec, is_in_table, is_known_decoder
from .foreign_codes import check_no_codes, check_no_fp8
from .pretrained.schema import GUARD_KEY
from .reader import FolderReader
from .stored_layout import Source, expert_number, find_sources, transpose_conv1d

SERVED_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
FLOAT = "float"  # the scheme of a layer that is not quantized

_BASE_MODEL = ("embed_tokens.", "layers.", "norm.")  # how the names begin if the base model saved them


class HFCheckpoint(FolderReader):
    """A Hugging Face checkpoint. The constructor validates its JSON and headers; values are validated when read.

    An int8 format sets the class attributes, and overrides the methods from `read_layer` to `_find_dtype`.
    """

    format = "float"
    dtype: torch.dtype  # to serve in
    _layer_tensors: tuple[str, ...] = ()  # an int8 layer's tensors other than its weight and bias
    _cache_suffixes: tuple[str, ...] = ()  # of the tensors that describe a quantized KV cache
    _schemes_with_fused_bias: tuple[str, ...] = ()  # their layers need not store the bias as a tensor of its own

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config = config = read_json(folder, CONFIG)
        self.files = self._open_files(folder)
        self._sources: WeakKeyDictionary[nn.Module, dict[str, Source]] = WeakKeyDictionary()
        self.schemes = self._find_schemes()  # of the int8 layers, by name
        for name in self.schemes:
            key = f"{name}.weight"
            spec = self.files.spec(key)
            if spec.dtype != torch.int8 or len(spec.shape) != 2 or not 0 < spec.shape[1] <= MAX_IN_FEATURES:
                raise self.files.error(key, f"is {spec}, and must be an int8 matrix up to {MAX_IN_FEATURES} wide")
        check_no_fp8(self.files.specs, folder)
        if is_known_decoder(config):
            self._check_shapes(DecoderSpec(config, folder / CONFIG))
        self.dtype = self._find_dtype()

    @classmethod
    def find_files(cls, folder: Path) -> TensorFiles:
        config = read_json(folder, CONFIG)
        named = str(config.get(GUARD_KEY))  # where it is no guard, it names the weights
        if named.endswith(INDEX_SUFFIX) and Path(named).name == named:
            files = TensorFiles.from_index(folder / named)
        else:
            files = TensorFiles(folder, [named]) if named.endswith(".safetensors") else super().find_files(folder)
        if (folder / DRAFT_FILE).exists():
            files.include(DRAFT_FILE)
        if not cls._layer_tensors and is_in_table(config) and "embed_tokens.weight" in files.specs:
            for key in [key for key in files.specs if key.startswith(_BASE_MODEL)]:
                files.rename(key, f"model.{key}")
        return files

    def read(self, model: nn.Module, names: Collection[str] | None = None) -> dict[str, Tensor]:
        stays_float32 = float32_keys(model, self.dtype) if is_pretrained(model) else lambda _: False
        sources = self.sources_of(model)
        wanted = sources.keys() if names is None else [name for name in names if name in sources]
        state: dict[str, Tensor] = {}
        for source in {id(sources[name]): sources[name] for name in wanted}.values():
            tensors, biases = zip(*map(self._read, source.keys), strict=True)
            own = source.convert(dict(zip(source.keys, tensors, strict=True)))
            if biases[0] is not None and source.conversion is None:  # an int8 format may hold it in another tensor
                own[next(iter(own)).removesuffix("weight") + "bias"] = biases[0]
            for name, tensor in own.items():
                dtype = torch.float32 if stays_float32(name) else self.dtype
                is_plain = tensor.is_floating_point() and not isinstance(tensor, Int8Weight)
                state[name] = cast(name, tensor, dtype) if is_plain else tensor
        transpose_conv1d(model, state)
        _drop_stored_ties(model, state)
        return unsaved_tensors(model) | state | self.attention_scales() if names is None else state

    def can_read_experts(self, model: nn.Module, name: str) -> bool:
        source, count = self.sources_of(model)[name], len(model.get_parameter(name))
        shapes = [self.files.specs[key].shape for key in source.keys]
        is_stacked = all(len(shape) == 3 and shape[0] == count for shape in shapes)
        is_listed = all(len(shape) == 2 for shape in shapes) and {*map(expert_number, source.keys)} == {*range(count)}
        is_one_kind = len({self._layer_of(key) is None for key in source.keys}) == 1  # all int8, or all float
        return len(source.shapes) == 1 and (is_stacked or is_listed) and is_one_kind

    def smoothing_of(self, model: nn.Module, name: str) -> Tensor | None:
        return torch.ones(1) if self._layer_of(self.sources_of(model)[name].keys[0]) else None

    def read_experts(self, model: nn.Module, name: str, experts: range) -> Tensor:
        source = self.sources_of(model)[name]
        if len(self.files.specs[source.keys[0]].shape) == 3:
            tensors = {key: self._read_part(key, slice(experts.start, experts.stop)) for key in source.keys}
        else:
            tensors = {key: self._read(key)[0] for key in source.keys if expert_number(key) in experts}
        stack = source.convert(tensors)[name]
        return stack if isinstance(stack, Int8Weight) else cast(name, stack, self.dtype)

    def stored_names(self, model: nn.Module) -> Collection[str]:
        sources, own = self.sources_of(model), model.state_dict(keep_vars=True)
        stored = {id(own[name]) for name in own.keys() & (sources.keys() | unsaved_tensors(model).keys())}
        for name, tensor in own.items():
            if id(tensor) not in stored and name.removesuffix(".bias") not in self.schemes:
                raise ValueError(f"{self.folder} has no tensor for the model's {name}. {DAMAGE_HINT}")
            if name in sources and sorted(sources[name].shapes[name]) != sorted(tensor.shape):
                problem = (
                    f"makes {name} {list(sources[name].shapes[name])}, where {CONFIG} calls for {list(tensor.shape)}"
                )
                raise self.files.error(sources[name].keys[0], problem)
        return sources

    def extras(self, model: nn.Module) -> dict[str, TensorSpec]:
        own = model.state_dict(keep_vars=True)
        placed = {key for name, source in self.sources_of(model).items() if name in own for key in source.keys}
        in_layers = (f"{name}.{tensor}" for name in self.schemes for tensor in ("weight", "bias"))
        keys = [key for key in (*self.other_keys(), *in_layers) if key in self.files.specs and key not in placed]
        specs = {key: self.files.specs[key] for key in keys}
        return specs | {key: specs[key]._replace(dtype=self.dtype) for key in keys if self._layer_of(key)}

    def view_extra(self, key: str) -> Tensor:
        """An int8 layer's tensors come as floats."""
        return as_dense(self._read(key)[0]).to(self.dtype) if self._layer_of(key) else self.files.view(key)

    def float_dtypes(self, model: nn.Module) -> dict[str, torch.dtype]:
        found = {}
        for name, source in self.sources_of(model).items():
            dtypes = {self.files.specs[key].dtype for key in source.keys}
            if all(dtype.is_floating_point for dtype in dtypes) and not any(map(self._layer_of, source.keys)):
                found[name] = functools.reduce(torch.promote_types, dtypes)
        return found

    def read_uncast(self, model: nn.Module, name: str) -> Tensor:
        source = self.sources_of(model)[name]
        return source.convert({key: self.files.read(key) for key in source.keys})[name]

    def check_convertible(self) -> None:
        stored = [key for key in self.files.specs if key.endswith(self._cache_suffixes)]
        with warnings.catch_warnings(action="ignore"):
            is_lost = stored and not self.attention_scales()
        if is_lost:
            raise ValueError(
                f"{stored[0]} in {self.folder} is for a kind of KV cache that qtensor cannot carry. To do without it, "
                "load the folder with qtensor.from_pretrained, and call qtensor.export."
            )

    def verify(self) -> list[str]:
        for name in self.schemes:
            self.read_layer(name, self.files.view(f"{name}.weight"))
        self.attention_scales()
        for key, spec in self.files.specs.items():
            if spec.dtype in FLOAT_DTYPES and spec.nbytes and self.files.view(key).max().isnan():
                raise self.files.error(key, "holds NaN")
        checks = {"headers": True, "no NaN": True, "shapes": is_known_decoder(self.config), "scales": self.schemes}
        return [name for name, is_made in checks.items() if is_made]

    def scheme_counts(self) -> Mapping[str, int]:
        return Counter(self.schemes.values())

    def is_transposed(self, name: str) -> bool:
        """Whether an int8 layer's tensors show that its weight is stored `[in, out]`."""
        return False

    def sources_of(self, model: nn.Module) -> dict[str, Source]:
        """Where each tensor comes from, by the model's name for it. Only the headers are read."""
        if model not in self._sources:
            specs = {key: self.files.specs[key] for key in self.other_keys()}
            check_no_codes(model, specs, self.folder)
            shapes = {key: spec.shape for key, spec in specs.items()}
            for name in self.schemes:
                shape = self.files.specs[f"{name}.weight"].shape
                shapes[f"{name}.weight"] = shape[::-1] if self.is_transposed(name) else shape
                if f"{name}.bias" in self.files.specs:
                    shapes[f"{name}.bias"] = self.files.specs[f"{name}.bias"].shape
            own = model.state_dict(keep_vars=True)
            sources = {name: each for each in find_sources(model, shapes) for name in each.shapes}
            drafts = {name for name in sources.keys() - own.keys() if draft_module(name, self.config)}
            self._sources[model] = {name: each for name, each in sources.items() if name not in drafts}
        return self._sources[model]

    def _read(self, key: str) -> tuple[Tensor, Tensor | None]:
        """Read a tensor, and with an int8 weight the bias of its layer."""
        name = self._layer_of(key)
        if name is None:
            return self.files.read(key), None
        if key.endswith(".weight"):
            return self.read_layer(name, self.files.read(key))
        bias = self.read_layer(name, self.files.view(f"{name}.weight"))[1]
        assert bias is not None
        return bias, None

    def _read_part(self, key: str, experts: slice) -> Tensor:
        return self.files.view(key)[experts].clone()

    def _layer_of(self, key: str) -> str | None:
        """The int8 layer whose weight or bias this is."""
        name, _, attribute = key.rpartition(".")
        return name if name in self.schemes and attribute in ("weight", "bias") else None

    def other_keys(self) -> list[str]:
        """The keys of the tensors outside the int8 layers and the cache."""
        own = ("weight", "bias", *self._layer_tensors)
        in_layers = {f"{name}.{tensor}" for name in self.schemes for tensor in own}
        return [key for key in self.files.specs if key not in in_layers and not key.endswith(self._cache_suffixes)]

    def read_layer(self, name: str, codes: Tensor) -> tuple[Int8Weight, Tensor | None]:
        """Return an int8 layer's weight and bias."""
        raise NotImplementedError

    def engine_tensors(self, name: str, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the engine's parameters for an int8 layer, other than its weight and bias."""
        raise NotImplementedError

    def engine_attention(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the state dict of the engine's attention module."""
        return {f"_{name}_scale": torch.tensor(1.0) for name in ("q", "k", "v", "prob")}

    def check_shardable(self, dtype: torch.dtype) -> None:
        """Raise if this checkpoint cannot be sharded for serving in `dtype`."""

    def _open_files(self, folder: Path) -> TensorFiles:
        return self.find_files(folder)

    def _find_schemes(self) -> dict[str, str]:
        return {}

    def _find_dtype(self) -> torch.dtype:
        stored = (self.files.specs[key].dtype for key in self.other_keys() if key.endswith(".weight"))
        return stated_dtype(self.config) or next((dtype for dtype in stored if dtype in FLOAT_DTYPES), torch.float32)

    def _out_features(self, name: str) -> int:
        return self.files.specs[f"{name}.weight"].shape[self.is_transposed(name)]

    def _read_vector(self, key: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        self.files.expect(key, dtypes, *shapes)
        return self.files.read(key).flatten()

    def _read_scales(self, key: str, *shapes: Sequence[int]) -> Tensor:
        return self._checked_scales(key, self._read_vector(key, FLOAT_DTYPES, *shapes).float())

    def _checked_scales(self, key: str, scales: Tensor) -> Tensor:
        if not are_scales(scales):
            raise self.files.error(key, "has a scale that is zero, negative, inf or NaN")
        return scales

    def _read_zero_point(self, key: str) -> Tensor:
        value = self._read_vector(key, (torch.int8, torch.int32, *FLOAT_DTYPES), (1,), ())
        if value.item() not in range(-128, 128):
            raise self.files.error(key, f"is {value.item()}, and must be an integer from -128 to 127")
        return value.to(torch.int8)

    def _check_symmetric(self, key: str) -> None:
        if key in self.files.specs and self.files.view(key).any():
            raise ValueError(f"{key} in {self.folder} is not zero. Quantize the model with symmetric weights.")

    def _check_shapes(self, decoder: DecoderSpec) -> None:
        for name, shape, _, has_bias in decoder.layers():
            self.files.expect(f"{name}.weight", (torch.int8,) if name in self.schemes else FLOAT_DTYPES, shape)
            is_required = self.schemes.get(name) not in self._schemes_with_fused_bias
            if has_bias and (is_required or f"{name}.bias" in self.files.specs):
                self.files.expect(f"{name}.bias", FLOAT_DTYPES, shape[:1])


def stated_dtype(config: Mapping[str, Any]) -> torch.dtype | None:
    return SERVED_DTYPES.get(str(config.get("dtype") or config.get("torch_dtype")))


def _drop_stored_ties(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Keep one name of each tied weight, which some writers store twice."""
    first_names: dict[int, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name) if type(state.get(name)) is Tensor else name
        if first != name and torch.equal(state[first], state[name]):
            del state[name]


def cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a tensor, and raise if the result is not finite."""
    if tensor.dtype == dtype:
        return tensor
    result = tensor.to(dtype)
    if result.numel() and not all(bound.isfinite() for bound in result.aminmax()):
        raise ValueError(f"{name} has values that are inf or NaN in {dtype_name(dtype)}. Fix them, or use bfloat16.")
    return result
