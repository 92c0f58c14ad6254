"""A Hugging Face folder of float weights, and the base class of the int8 formats that serving engines read."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..io.folders import CONFIG, DAMAGE_HINT, read_json
from ..io.safetensors_reader import TensorFiles, are_scales, dtype_name
from ..models.hf.model import float32_keys, is_pretrained, unsaved_tensors
from ..ops import FLOAT_DTYPES, MAX_IN_FEATURES
from ..tensors.int8.weight import Int8Weight
from .engines.config_view import DecoderSpec, is_known_decoder
from .reader import FolderReader
from .stored_layout import Source, find_sources, transpose_conv1d

SERVED_DTYPES = {dtype_name(dtype): dtype for dtype in FLOAT_DTYPES}
FLOAT = "float"  # the scheme of a layer that is not quantized


class HFCheckpoint(FolderReader):
    """A Hugging Face checkpoint. The constructor validates its JSON and headers; values are validated when read.

    An int8 format sets the class attributes, and overrides the methods from `read_layer` to `_find_dtype`.
    """

    format = "float"
    dtype: torch.dtype  # to serve in
    _stems: tuple[str, ...] = ("model",)
    _layer_tensors: tuple[str, ...] = ()  # an int8 layer's tensors other than its weight and bias
    _extra_suffixes: tuple[str, ...] = ("rotary_emb.inv_freq",)  # of stored tensors that are in no state dict
    _schemes_with_fused_bias: tuple[str, ...] = ()  # their layers need not store the bias as a tensor of its own

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.config = config = read_json(folder, CONFIG)
        self.files = TensorFiles.find(folder, self._stems)
        self._sources: WeakKeyDictionary[nn.Module, dict[str, Source]] = WeakKeyDictionary()
        self.schemes = self._find_schemes()  # of the int8 layers, by name
        for name in self.schemes:
            key = f"{name}.weight"
            spec = self.files.spec(key)
            if spec.dtype != torch.int8 or len(spec.shape) != 2 or not 0 < spec.shape[1] <= MAX_IN_FEATURES:
                raise self.files.error(key, f"is {spec}, and must be an int8 matrix up to {MAX_IN_FEATURES} wide")
        if is_known_decoder(config):
            self._check_shapes(DecoderSpec(config, folder / CONFIG))
        self.dtype = self._find_dtype()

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
            shapes = {key: self.files.specs[key].shape for key in self.other_keys()}
            for name in self.schemes:
                shape = self.files.specs[f"{name}.weight"].shape
                shapes[f"{name}.weight"] = shape[::-1] if self.is_transposed(name) else shape
                if f"{name}.bias" in self.files.specs:
                    shapes[f"{name}.bias"] = self.files.specs[f"{name}.bias"].shape
            self._sources[model] = {name: each for each in find_sources(model, shapes) for name in each.shapes}
        return self._sources[model]

    def _read(self, key: str) -> tuple[Tensor, Tensor | None]:
        """Read a tensor, and with an int8 weight the bias of its layer."""
        name, _, attribute = key.rpartition(".")
        if name not in self.schemes or attribute not in ("weight", "bias"):
            return self.files.read(key), None
        if attribute == "weight":
            return self.read_layer(name, self.files.read(key))
        bias = self.read_layer(name, self.files.view(f"{name}.weight"))[1]
        assert bias is not None
        return bias, None

    def other_keys(self) -> list[str]:
        """The keys of the model's tensors outside the int8 layers."""
        own = ("weight", "bias", *self._layer_tensors)
        in_layers = {f"{name}.{tensor}" for name in self.schemes for tensor in own}
        return [key for key in self.files.specs if key not in in_layers and not key.endswith(self._extra_suffixes)]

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

    def _find_schemes(self) -> dict[str, str]:
        return {}

    def _find_dtype(self) -> torch.dtype:
        stated = str(self.config.get("dtype") or self.config.get("torch_dtype"))
        if stated in SERVED_DTYPES:
            return SERVED_DTYPES[stated]
        stored = (self.files.specs[key].dtype for key in self.other_keys() if key.endswith(".weight"))
        return next((dtype for dtype in stored if dtype in FLOAT_DTYPES), torch.float32)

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
