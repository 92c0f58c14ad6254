"""Writing a model as one file, a tensor at a time."""

import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...io.atomic import check_local, replacing
from ...io.safetensors_reader import TensorSpec
from ...io.safetensors_writer import header_bytes
from ...models.diffusion import is_diffusers_model, stays_float32
from ...models.hf.loading import locate_tensor
from ...models.hf.model import has_adapters
from ...models.offloading import stored_value
from ...ops import FLOAT_DTYPES
from ...tensors.base import as_dense
from ...tensors.int8.convrot import GROUP_SIZES, group_size, input_signs, to_convrot
from ...tensors.int8.weight import Int8Weight
from ..hf_checkpoint import cast
from ..weights import check_dense, check_materialized, check_scales
from . import schema
from .names import comfy_names, stored_tensors
from .schema import key_in

_SUFFIXES = (".safetensors", ".sft")  # ComfyUI unpickles any other file
_COMPILED = "_orig_mod."  # in the names under a block that torch.compile has wrapped


class ComfyWriter:
    """Plans a model's file from its shapes alone, so the model may be on the meta device, int8 weights included.

    ComfyUI and SGLang ignore `pre_quant_scale` in an int8 layer, so none is written, and folding it would break the
    model's LoRAs. A weight with other smoothing than ConvRot's signs, or with another rotation, is rounded again.

    Args:
        model: The quantized model.
        dtype: The dtype of the float tensors. Defaults to their own. What diffusers keeps in fp32 stays so.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        _check_exportable(model, dtype)
        self._model, self._dtype = model, dtype
        self._state = {key.replace(_COMPILED, ""): tensor for key, tensor in model.state_dict().items()}
        self._names = comfy_names(model)
        self._stored = stored_tensors(model, self._state, self._names or {})
        groups = {name: self._choose_group(stored.keys) for name, stored in self._stored.items()}
        self._groups = {name: group for name, group in groups.items() if group}
        if not self._groups:
            raise ValueError("The model has no int8 layers to export. Call qtensor.quantize_ first.")
        self._errors: list[float] = []  # the relative error of each weight that is rounded again

    def write(self, path: Path, read: Callable[[str], Tensor] | None = None, *, overwrite: bool = False) -> None:
        """Write the file atomically. `read` gives each entry of the state dict, once. It defaults to the model's."""
        check_output_file(path, overwrite=overwrite)
        unordered = dict(spec for name in self._stored for spec in self._specs(name))
        specs = dict(sorted(unordered.items(), key=lambda item: -item[1].dtype.itemsize))  # which aligns them all
        header = header_bytes(specs, {schema.VERSION_KEY: str(schema.VERSION)})
        starts = itertools.accumulate((spec.nbytes for spec in specs.values()), initial=len(header))
        offsets = dict(zip(specs, starts, strict=False))
        self._errors.clear()
        with replacing(path) as temporary, temporary.open("wb") as file, torch.no_grad():
            file.write(header)
            for name in self._stored:
                for key, tensor in self._encode(name, read or self._read).items():
                    if TensorSpec.of(tensor) != specs[key]:
                        raise ValueError(f"{key} is {TensorSpec.of(tensor)}, and {specs[key]} in the model.")
                    file.seek(offsets[key])
                    file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for note in self._notes():
            warnings.warn(note, stacklevel=3)

    def _read(self, key: str) -> Tensor:
        tensor = self._state[key]
        return stored_value(*locate_tensor(self._model, key)) if tensor.is_meta else tensor

    def _choose_group(self, keys: tuple[str, ...]) -> int | None:
        """The group size of a stored weight, or None if it is float. Readers take int8 only in whole linear layers."""
        weights: list[Any] = [self._state[key] for key in keys]
        if not all(isinstance(weight, Int8Weight) for weight in weights):
            return None
        if not all(isinstance(locate_tensor(self._model, key)[0], nn.Linear) for key in keys):
            return None
        own, width = weights[0].rotation, weights[0].shape[1]
        fits = own in GROUP_SIZES and width % own == 0
        stored: Any = map(self._read, keys)  # an offloaded weight is on the meta device too
        return own if fits and all(each.is_meta or _is_convrot(each, own) for each in stored) else group_size(width)

    def _stored_dtype(self, key: str) -> torch.dtype:
        own = self._state[key].dtype
        is_kept = not own.is_floating_point or (is_diffusers_model(self._model) and stays_float32(self._model, key))
        return own if is_kept else self._dtype or own

    def _specs(self, name: str) -> Iterator[tuple[str, TensorSpec]]:
        keys = self._stored[name].keys
        shapes = [tuple(self._state[key].shape) for key in keys]
        shape = shapes[0] if len(keys) == 1 else (sum(rows for rows, *_ in shapes), *shapes[0][1:])
        if name not in self._groups:
            yield name, TensorSpec(self._stored_dtype(keys[0]), shape)
            return
        layer = name.rpartition(".")[0]
        yield name, TensorSpec(torch.int8, shape)
        yield key_in(layer, schema.SCALE), TensorSpec(torch.float32, (shape[0], 1))
        yield key_in(layer, schema.MARKER), TensorSpec.of(schema.marker_tensor(self._groups[name]))

    def _encode(self, name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        keys, swaps_halves = self._stored[name]
        tensors = [_checked(key, read(key)) for key in keys]

        def join(parts: Any) -> Tensor:
            whole = parts[0] if len(parts) == 1 else torch.cat(parts)
            return whole.roll(len(whole) // 2, 0) if swaps_halves else whole

        if name not in self._groups:
            return {name: cast(name, join([as_dense(each) for each in tensors]), self._stored_dtype(keys[0]))}
        layer, group = name.rpartition(".")[0], self._groups[name]
        codes, scale = map(join, zip(*(self._encode_weight(each, group) for each in tensors), strict=True))
        marker = schema.marker_tensor(group)
        return {name: codes, key_in(layer, schema.SCALE): scale[:, None], key_in(layer, schema.MARKER): marker}

    def _encode_weight(self, weight: Any, group: int) -> tuple[Tensor, Tensor]:
        weight = weight._canonical()
        if _is_convrot(weight, group):
            codes = to_convrot(weight.codes, group)
            codes[weight.scale < 0] *= -1
            if codes.max() <= 127:  # or a −128 has changed its sign
                return codes.to(torch.int8), weight.scale.abs()
        values = weight.float().dequantize()
        again = Int8Weight.from_float(values, smoothing=input_signs(values.shape[1], group), rotation=group)
        self._errors.append(float((again.dequantize().sub_(values).norm() / values.norm()).nan_to_num()))
        return to_convrot(again.codes, group).to(torch.int8), again.scale

    def _notes(self) -> Iterator[str]:
        if self._errors:
            error = math.hypot(*self._errors) / math.sqrt(len(self._errors))
            yield (
                f"ComfyUI has one kind of rotation, no smoothing and no static scales, so {len(self._errors)} weights "
                f"were rounded again. That added {error:.2%} of error to them, and undid any gain from calibration. "
                "Quantize the float model with rotate='convrot' and smooth=False, and the file holds it exactly."
            )
        if self._names is None:
            yield (
                f"qtensor does not know ComfyUI's names for this {type(self._model).__name__}, so the file has "
                "diffusers' names. qtensor.load and from_single_file read it, but ComfyUI may misread it."
            )


def check_output_file(path: Path, *, overwrite: bool) -> None:
    """Raise if `path` should not be written, so that a caller can fail before it starts long work."""
    check_local(path)
    if path.is_dir() or path.suffix not in _SUFFIXES:
        raise ValueError(f"The comfy format is one file, and {path} is not a .safetensors file. Name one.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another name, or replace it with overwrite=True.")


def _check_exportable(model: nn.Module, dtype: torch.dtype | None) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"A file holds one model, not a {type(model).__name__}. Of a pipeline, pass its transformer.")
    if dtype not in (None, *FLOAT_DTYPES):
        raise ValueError(f"dtype={dtype!r} is not supported. Use torch.float32, torch.bfloat16 or torch.float16.")
    if has_adapters(model):
        raise ValueError("The format has no place for adapters. Call fuse_lora() and unload_lora_weights() first.")
    if any(getattr(module, "fused_projections", False) and hasattr(module, "to_q") for module in model.modules()):
        raise ValueError("Fused projections are copies, which no reader expects. Call unfuse_qkv_projections() first.")


def _checked(key: str, tensor: Tensor) -> Tensor:
    check_materialized(key, tensor)
    check_dense(key, tensor)
    check_scales(key, tensor)
    return tensor.detach()


def _is_convrot(weight: Int8Weight, group: int) -> bool:
    """Whether the weight's codes need only be reordered. A static scale can be dropped, since tokens get finer ones."""
    if weight.rotation != group or weight._format.is_cut:
        return False
    return torch.equal(weight.smoothing.cpu(), input_signs(weight.shape[1], group))
