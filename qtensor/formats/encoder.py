"""Turning a quantized model's tensors into those of a serving format, all at once or a few modules at a time."""

import copy
import functools
import itertools
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..io.checksums import FileRecords
from ..io.folders import CONFIG, write_json
from ..models.engine_layers import ALWAYS_FLOAT, ALWAYS_PER_TOKEN, FLOAT_HEADS
from ..models.folds import Fold, find_folds
from ..models.hf.conversions import converted_keys, keep_tower_prefixes, split_only_when_quantized
from ..models.hf.model import (
    GENERATION_CONFIG,
    PUBLISHED_TYPE,
    borrowed_class,
    build_on_meta,
    copy_remote_code,
    float32_keys,
    published_type,
    without_quantization,
)
from ..models.meta_model import MetaModel
from ..models.module_view import has_tied_head, output_head
from ..quantization.algorithms.folding import fold_smoothing, is_smoothed, per_token, without_smoothing
from ..quantization.heads import head_modules
from ..quantization.layer_scales import LayerScales
from ..tensors.base import TensorSubclass
from ..tensors.int8.weight import Int8Weight
from .ascend import schema as ascend
from .ascend.writer import description as ascend_description
from .ascend.writer import encode as encode_ascend
from .compressed_tensors import schema as compressed_tensors
from .compressed_tensors.writer import encode as encode_compressed_tensors
from .compressed_tensors.writer import quantization_config
from .drafts import without_drafts
from .engines.config_view import DecoderSpec
from .engines.rules import check_fused_layers, input_scheme, without_tiny_scales
from .hf_checkpoint import FLOAT, SERVED_DTYPES, cast
from .inventory import Inventory
from .pretrained.schema import add_guard
from .reader import ATTENTION_SCALES
from .source_config import config_with_source_keys
from .stored_layout import EXPERT_LAYER, group_to_stored, to_stored, transformers_reads
from .weights import check_materialized, check_scales

FORMATS = (compressed_tensors.FORMAT, ascend.FORMAT)

_UNSMOOTHED = (
    "lost smoothing that cannot be folded, and use per-token scales. "
    "Quantizing for export from the start (exportable=True, or the command's --format) is better"
)
_SHARED_INPUT = "lost their smoothing and use per-token scales, since a draft or another head reads the same input"
_PER_TOKEN = "use per-token scales, since engines have no static ones for them"
_CONVERTED = (
    "use per-token scales, since transformers splits or joins them as it loads, and cannot do so to static ones"
)
_DEQUANTIZED = "were written as floats, since engines have no int8 for them"
_UNREADABLE = (
    "are of a kind that transformers cannot load in int8, so it will refuse the folder. "
    "Open it with vLLM or qtensor.from_pretrained"
)
_GUARD = "transformers cannot load this model's int8 weights. Open it with vLLM or qtensor.from_pretrained"
_UNSPLITTABLE = (
    "are floats that transformers has to split, which it fails to do in this format if all of their kind are float. "
    "Quantize them too, or open the folder with vLLM or qtensor.from_pretrained"
)


class Encoded(NamedTuple):
    """Some modules in a serving format. Merge the last two fields of all parts with `|`, for `Encoder.finish`."""

    tensors: dict[str, Tensor]
    labels: dict[str, Any]  # what the format's description needs to know of them, as JSON
    notes: dict[str, list[str]]  # by weight: what the user must be told of it


class Encoder:
    """Encodes one model. The constructor raises if its kind cannot be exported.

    Args:
        model: A transformers model. Its values are not read, so it may be on the meta device.
        format: One of `FORMATS`.
        dtype: The dtype to serve in, or None for the format's default.
        inventory: That of the model's source. By default it is looked for where the model was loaded from.

    Attributes:
        inventory: Its extras belong in the output too.
        stem: What the names of the format's tensor files begin with.
    """

    def __init__(
        self, model: Any, format: str, dtype: torch.dtype | None, *, inventory: Inventory | None = None
    ) -> None:
        if format not in FORMATS:
            raise ValueError(f"format={format!r} is not known. Use {' or '.join(map(repr, FORMATS))}, or qtensor.save.")
        self._model, self._format = model, format
        self._dtype = served_dtype(format, dtype, model.dtype)
        self.inventory = inventory or Inventory.behind(model)
        self._is_cast = self.inventory.is_cast or dtype is not None or self._dtype != model.dtype
        self._config = config = without_quantization(copy.deepcopy(model.config))
        # Engines choose a loader by this name, and a family that borrows another's class keeps its own tensor names.
        if not (config.architectures and type(model) is borrowed_class(config.model_type)):
            config.architectures = [type(model).__name__]
        head = output_head(model)
        if head is not None:
            for section in (config, config.get_text_config()):
                section.tie_word_embeddings = has_tied_head(model)
        self._meta_model = build_on_meta(type(model), copy.deepcopy(config), self._dtype, attn_implementation="eager")
        keep_tower_prefixes(self._meta_model)
        for section in (config, *filter(None, (getattr(config, name, None) for name in config.sub_configs))):
            section.dtype = self._dtype
        self.stem = ascend.STEM if format == ascend.FORMAT else compressed_tensors.STEM
        if format == ascend.FORMAT:
            DecoderSpec(config.to_dict(), "The model").check_servable()
        self._check_structure()
        self._check_extras()
        self._first_names = MetaModel(model).keys
        names = {module: name for name, module in model.named_modules()}
        self._head = None if head is None else names[head]
        self._head_weights = {f"{names[module]}.weight" for module in head_modules(model)}
        # A draft shares the head, and another head reads the same hidden state.
        self._unfoldable = self._head_weights if self.inventory.may_have_draft else set()
        float_layers = [name for module, name in names.items() if isinstance(module, nn.Embedding)]
        self._float_weights = {self._first_names.get(f"{name}.weight") for name in float_layers}
        if config.model_type in FLOAT_HEADS or not model.can_generate():
            self._float_weights |= {self._first_names.get(key) for key in self._head_weights}
        if format == ascend.FORMAT:
            self._float_weights |= {name for name in self._first_names if ascend.ALWAYS_FLOAT.search(name)}
        self._stays_float32 = float32_keys(self._meta_model, self._dtype)
        self._converted, self._split = converted_keys(self._meta_model), split_only_when_quantized(self._meta_model)

    @functools.cached_property
    def folds(self) -> list[Fold]:
        """The model's folds. One is used only if all its tensors are encoded in one call."""
        try:
            folds = find_folds(self._meta_model)
        except ValueError as error:
            if self._model.can_generate() and not self._config.is_encoder_decoder:  # others may need more than text
                warnings.warn(str(error), stacklevel=1)
            return []
        for name in (fold.producer.rpartition(".")[0] for fold in folds):
            found, expected = (type(each.get_submodule(name)) for each in (self._model, self._meta_model))
            if not issubclass(found, expected):
                raise ValueError(
                    f"{name} is a {found.__name__}, where engines will build a {expected.__name__}, so smoothing "
                    "cannot be folded into it. Put the original module back, or quantize with smooth=False."
                )
        return [fold for fold in folds if self._unfoldable.isdisjoint(fold.readers)]

    def check_selection(self, keys: Collection[str]) -> None:
        """Raise, before any work, if the model could not be exported with just these parameters in int8."""
        weights = (key for key, value in self._meta_model.named_parameters() if value.ndim > 1)
        check_fused_layers({key: "int8" if key in keys else FLOAT for key in weights}, self._converted)

    @torch.no_grad()
    def encode(self, state: Mapping[str, Tensor], *, experts: range | None = None) -> Encoded:
        """Encode some of the model's tensors, such as one block's. They are not changed.

        With `experts`, the int8 stacks hold only those, and the other tensors come out with the first group alone.
        """
        unique = {self._first_names.get(key, key): tensor for key, tensor in state.items()}
        notes: dict[str, list[str]] = defaultdict(list)
        servable = self._servable(unique, notes)
        aliases = {key: self._first_names.get(key, key) for key in state if key not in unique}
        servable |= {key: servable[first] for key, first in aliases.items() if key != f"{self._head}.weight"}
        schemes = {key: input_scheme(tensor) for key, tensor in servable.items() if tensor.ndim > 1}
        check_fused_layers(schemes, self._converted)
        model = self._meta_model
        stored = to_stored(model, servable) if experts is None else group_to_stored(model, servable, experts)
        if self._format == ascend.FORMAT:
            return Encoded(*encode_ascend(stored, self._dtype), dict(notes))
        for key, tensor in servable.items():
            if isinstance(tensor, Int8Weight) and not transformers_reads(self._meta_model, key):
                notes[key].append(_UNREADABLE)
            elif not isinstance(tensor, Int8Weight) and key in self._split:
                notes[key].append(_UNSPLITTABLE)
        return Encoded(*encode_compressed_tensors(stored), dict(notes))

    def encode_whole(self, state: Mapping[str, Tensor]) -> Encoded:
        """Encode all of the model's tensors, and add the extras."""
        encoded = self.encode(state)
        encoded.tensors.update(self.inventory.view_extras())
        return encoded

    def finish(
        self, folder: Path, labels: dict[str, Any], notes: Mapping[str, list[str]], files: FileRecords | None = None
    ) -> None:
        """Write the config files, and warn of the notes. config.json is last, since loaders know a folder by it."""
        copy_remote_code(self._model, folder, self._config)
        content = config_with_source_keys(self._config)
        content.pop(PUBLISHED_TYPE, None)
        content["model_type"] = published_type(self._config)
        if not self.inventory.may_have_draft:
            content = without_drafts(content)
        if self._format == ascend.FORMAT:
            write_json(folder / ascend.DESCRIPTION, ascend_description(labels, self.inventory.extras))
        else:
            content["quantization_config"] = quantization_config(self._meta_model, labels, self.inventory)
        if any(_UNREADABLE in own for own in notes.values()):  # it would run with random weights in their place
            add_guard(content, _GUARD)
        if self._model.can_generate():
            self._model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        write_json(folder / CONFIG, content)
        for note in dict.fromkeys(itertools.chain(*notes.values())):
            keys = [key for key in notes if note in notes[key]]
            warnings.warn(f"{len(keys)} of the exported weights, such as {keys[0]}, {note}.", stacklevel=1)

    def _servable(self, state: dict[str, Tensor], notes: dict[str, list[str]]) -> dict[str, Tensor]:
        """Fold and cast the tensors, and change what engines cannot run into the nearest thing that they can."""
        for key, tensor in state.items():
            check_materialized(key, tensor)
            check_scales(key, tensor)
            if not isinstance(tensor, Int8Weight):
                state[key] = tensor.dense() if isinstance(tensor, TensorSubclass) else tensor
            elif key in self._float_weights or ALWAYS_FLOAT.search(key):
                state[key] = self.inventory.unquantized(key, tensor)
                notes[key].append(_DEQUANTIZED)
            elif tensor.rotation > 1:
                state[key] = LayerScales(None).quantize(key, tensor, tensor.transposed)
                notes[key].append(_UNSMOOTHED)
        unfolded = state
        if any(map(is_smoothed, state.values())):
            state = fold_smoothing(state, self.folds, self._dtype)
        for key, tensor in state.items():
            if isinstance(tensor, Int8Weight):
                is_expert = tensor.ndim == 3 or EXPERT_LAYER.fullmatch(key.removesuffix(".weight"))
                if is_smoothed(tensor):
                    tensor = without_smoothing(tensor)
                    notes[key].append(_SHARED_INPUT if key in self._unfoldable else _UNSMOOTHED)
                elif tensor.is_static and (is_expert or ALWAYS_PER_TOKEN.search(key)):
                    tensor = per_token(tensor)
                    notes[key].append(_PER_TOKEN)
                elif tensor.is_static and key in self._converted and self._format == compressed_tensors.FORMAT:
                    tensor = per_token(tensor)
                    notes[key].append(_CONVERTED)
                state[key] = without_tiny_scales(tensor, state.get(key.removesuffix("weight") + "bias"))
            elif tensor.is_floating_point() and not key.endswith(ATTENTION_SCALES):
                state[key] = self._served_float(key, tensor, is_changed=tensor is not unfolded[key])
        return state

    def _served_float(self, key: str, tensor: Tensor, *, is_changed: bool) -> Tensor:
        """Return the source's tensor if that is what this still is, unless the model is cast."""
        is_float32 = self._stays_float32(key)
        may_be_stored = not is_changed and (is_float32 or not self._is_cast)
        stored = self.inventory.as_stored({key: tensor}) if may_be_stored else {}
        if key in stored and not self._is_cast:
            return stored[key]
        return cast(key, stored.get(key, tensor), torch.float32 if is_float32 else self._dtype)

    def _check_extras(self) -> None:
        layers = {key.removesuffix("weight") for key in self._meta_model.state_dict() if key.endswith(".weight")}
        for key in self.inventory.extras:
            if key.removesuffix("bias") in layers:
                raise ValueError(
                    f"The model's folder has {key}, which its config does not call for. transformers ignores it, "
                    "and an engine may add it. Correct the config, or remove the tensor."
                )

    def _check_structure(self) -> None:
        found, expected = (
            {key: value.shape for key, value in each.state_dict().items() if not key.endswith(ATTENTION_SCALES)}
            for each in (self._model, self._meta_model)
        )
        differences = found.items() ^ expected.items()
        if differences:
            raise ValueError(
                f"The model differs from its config at {min(differences)[0]}, so an engine could not rebuild it. "
                "Merge any adapters and update the config, or keep to qtensor's own format."
            )


def served_dtype(format: str, dtype: torch.dtype | None, model_dtype: torch.dtype) -> torch.dtype:
    """Validate the requested dtype, or choose the format's default."""
    if dtype is None:
        dtype = torch.bfloat16 if (format, model_dtype) == (ascend.FORMAT, torch.float32) else model_dtype
    if dtype not in SERVED_DTYPES.values():
        raise ValueError(f"dtype={dtype!r} cannot be served. Use torch.bfloat16, torch.float16 or torch.float32.")
    if format == ascend.FORMAT:
        ascend.check_dtype(dtype)
    return dtype
