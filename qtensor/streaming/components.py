"""Quantizing a diffusers model, or a pipeline's text encoder, one tensor at a time. The model is never run."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.hf_checkpoint import HFCheckpoint, cast
from ..formats.pretrained.schema import DIFFUSERS_STEM, SETTINGS_KEY, STEM, WeightNames
from ..formats.pretrained.writer import split_ties, weight_names, write_description, write_named
from ..io.folders import CONFIG, DAMAGE_HINT, read_json
from ..io.safetensors_reader import TensorFiles
from ..models.diffusion import check_no_scales, stays_float32
from ..models.hf.loading import locate_tensor, planned_dtypes
from ..models.hf.model import empty_model
from ..ops import FLOAT_DTYPES
from ..quantization.api import quantize_
from ..quantization.calibration.pipeline import calibrate
from ..quantization.config import Int8Config
from ..quantization.selection import FilterFn
from ..tensors.int8.weight import Int8Weight


class Component:
    """A model folder's float weights, and its model on the meta device, in the dtypes to write.

    Args:
        folder: The folder.
        kind: The model's class, from diffusers or transformers.
        dtype: The dtype to write floats in. Defaults to the stored ones.
        device: Where each weight is quantized.
    """

    def __init__(self, folder: Path, kind: Any, dtype: torch.dtype | None, device: torch.device) -> None:
        config = read_json(folder, CONFIG)
        if config.get(SETTINGS_KEY):
            raise ValueError(f"{folder} is quantized already. Give the float model.")
        self.folder, self._device = folder, device
        is_diffusers = hasattr(kind, "load_config")
        self.variant, self.files = _find_weights(folder, DIFFUSERS_STEM if is_diffusers else STEM)
        check_no_scales(self.files.specs, folder)
        if is_diffusers:
            self.model, self._read_float = _open_diffusers(kind, config, self.files, dtype)
        else:
            self.model, self._read_float = _open_transformers(kind, self.files, dtype)

    def plan(self, config: Int8Config, filter_fn: FilterFn) -> None:
        """Give the model its int8 weights, still without values. This sets `report` and `state`."""
        self._measured = calibrate(self.model, config, filter_fn)
        self.report = quantize_(self.model, self._measured)
        state = self.model.state_dict(keep_vars=True)
        self.state = {key: tensor if tensor.is_meta else tensor.to("meta") for key, tensor in state.items()}

    def read(self, key: str) -> Tensor:
        """Return an entry of `state` with its values."""
        planned, tensor = self.state[key], self._read_float(key)
        if not isinstance(planned, Int8Weight):
            return tensor
        name = key if key in self._measured._layers else key.removesuffix(".weight")
        return self._measured._layers[name].quantize(name, tensor.to(self._device), planned.transposed)

    def write(self, folder: Path, max_part_size: int, read: Callable[[str], Tensor]) -> None:
        """Write qtensor's format. `read` stands for the method."""
        tensors, ties = split_ties(self.model, self.state)
        files = write_named(folder, weight_names(self.model, self.variant), tensors, max_part_size, read)
        write_description(self.model, folder, files, ties, [CONFIG])


def _find_weights(folder: Path, stem: str) -> tuple[str | None, TensorFiles]:
    """Open the plain weights, or else the folder's only variant."""
    variants = {WeightNames.of_file(path.name).variant for path in folder.glob(f"{stem}[.-]*safetensors")}
    if None in variants or not variants:
        return None, TensorFiles.find(folder, [stem])
    if len(variants) > 1:
        listed = " and ".join(sorted(map(str, variants)))
        raise ValueError(f"{folder} has the variants {listed}, and no plain weights. Move all but one away.")
    names = WeightNames(stem, variants.pop())
    index = folder / names.index_file
    files = TensorFiles.from_index(index) if index.exists() else TensorFiles(folder, [f"{names.prefix}.safetensors"])
    return names.variant, files


def _open_diffusers(
    kind: Any, config: dict[str, Any], files: TensorFiles, dtype: torch.dtype | None
) -> tuple[nn.Module, Callable[[str], Tensor]]:
    from accelerate import init_empty_weights  # type: ignore[import-untyped]

    try:
        with init_empty_weights():
            model = kind.from_config(config).eval()
    except Exception as error:  # each model checks its config in its own way
        raise ValueError(f"{files.folder / CONFIG} does not describe a {kind.__name__}: {error}") from error
    stored_keys = model._fix_state_dict_keys_on_load({key: key for key in files.specs})
    dtypes = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        spec = files.spec(stored_keys.get(key, key))
        if spec.shape != tensor.shape or spec.dtype.is_floating_point != tensor.is_floating_point():
            raise files.error(stored_keys[key], f"is {spec}, where {CONFIG} calls for {list(tensor.shape)} floats")
        dtypes[key] = spec.dtype
        if spec.dtype.is_floating_point:
            stored = spec.dtype if spec.dtype in FLOAT_DTYPES else _usual_dtype(files)
            dtypes[key] = torch.float32 if stays_float32(model, key) else dtype or stored
    _set_dtypes(model, dtypes)
    return model, lambda key: cast(key, files.read(stored_keys[key]), dtypes[key])


class _EncoderCheckpoint(HFCheckpoint):
    """A transformers model whose files have been chosen."""

    def __init__(self, files: TensorFiles) -> None:
        self.files = files
        super().__init__(files.folder)

    def _open_files(self, folder: Path) -> TensorFiles:
        return self.files


def _open_transformers(
    kind: Any, files: TensorFiles, dtype: torch.dtype | None
) -> tuple[nn.Module, Callable[[str], Tensor]]:
    checkpoint = _EncoderCheckpoint(files)
    checkpoint.dtype = dtype or _usual_dtype(files)  # the config states one dtype for all variants
    model = empty_model(files.folder, checkpoint.dtype, kind=kind)
    stored, own = checkpoint.stored_names(model), model.state_dict(keep_vars=True)
    by_tensor = {id(own[key]): key for key in own if key in stored}
    sources = {key: key if key in stored else by_tensor.get(id(own[key])) for key in own}
    dtypes = planned_dtypes(model)
    _set_dtypes(model, dtypes)

    def read(key: str) -> Tensor:
        source = sources[key]
        tensor = own[key].detach() if source is None else checkpoint.read(model, [source])[source]  # or it is computed
        return cast(key, tensor, dtypes[key])

    return model, read


def _set_dtypes(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    for key, dtype in dtypes.items():
        tensor = getattr(*locate_tensor(model, key))
        tensor.data = tensor.data.to(dtype)


def _usual_dtype(files: TensorFiles) -> torch.dtype:
    """The dtype of most of the bytes, or bf16 if that is FP8."""
    sizes = Counter[torch.dtype]()
    for spec in files.specs.values():
        sizes[spec.dtype] += spec.nbytes
    if not sizes:
        raise ValueError(f"{files.folder} holds no tensors. {DAMAGE_HINT}")
    [(dtype, _)] = sizes.most_common(1)
    return dtype if dtype in FLOAT_DTYPES else torch.bfloat16
