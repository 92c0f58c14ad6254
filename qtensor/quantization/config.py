"""The configs that `quantize_` and `calibrate` take."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, ClassVar, Literal

from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ..kernels.hadamard import MAX_ROTATION
from ..models.diffusion import is_diffusers_model
from ..models.hf.loading import QUANT_METHOD
from ..tensors.int8.convrot import GROUP_SIZES, group_size
from .layer_scales import LayerScales

RANDOM: Literal["random"] = "random"
CONVROT: Literal["convrot"] = "convrot"
_ROTATION = 128
_LARGE_GROUP = 64  # with ConvRot's signs, it is more accurate on images than `_ROTATION` without


@dataclass(kw_only=True)
class _Int8Config:
    quant_method: ClassVar[str] = QUANT_METHOD  # so that from_pretrained hands a bare config to our quantizer's check

    skip: Sequence[str] = ()
    quantize_head: bool = False
    quantize_vision: bool = False
    rotate: bool | int | Literal["convrot"] | None = None
    smooth: bool | float = True
    exportable: bool = False
    kv_cache: bool = False
    recalibrate: bool = False
    process_group: ProcessGroup | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.skip = [self.skip] if isinstance(self.skip, str) else list(self.skip)
        if not all(isinstance(glob, str) for glob in self.skip):
            raise TypeError(f"skip={self.skip!r} must list patterns of module names, such as '*.down_proj'.")
        block = 1 if self.rotate in (None, CONVROT) else self.rotate
        if not isinstance(block, int) or not 0 <= block <= MAX_ROTATION or block & (block - 1):
            raise ValueError(
                f"rotate={self.rotate!r} is invalid. Use rotate=True, a power of two up to {MAX_ROTATION}, "
                f"or {CONVROT!r}."
            )
        if self.exportable and self._rotation > 1:
            raise ValueError("Serving engines cannot rotate. Leave out rotate= or exportable=True.")
        if not isinstance(self.smooth, int | float) or not 0 <= self.smooth <= 1:
            raise ValueError(
                f"smooth={self.smooth!r} is not supported. Use smooth=True, smooth=False, or a strength from 0 to 1."
            )

    def _for_model(self: Any, model: nn.Module) -> Any:
        """Return the options as they apply to this model. A diffusers model's engine is ComfyUI, which rotates."""
        config, is_diffusers = self, any(map(is_diffusers_model, model.modules()))
        if is_diffusers and self.exportable:  # ComfyUI has neither smoothing nor static scales
            per_token = {} if self.dynamic_fraction == 1 else {"dynamic_fraction": 1}
            config = replace(self, exportable=False, smooth=False, **per_token)
        if config.rotate is None and config._rotation > 1 and (is_diffusers or _is_vision_in_large_groups(model)):
            return replace(config, rotate=CONVROT)
        return config

    def _layer_scales(self, width: int, solved: LayerScales | None = None) -> LayerScales:
        """Give an input of this width its rotation. Without `solved`, it is unsmoothed and scaled per token."""
        scales = solved or LayerScales(None, self._rotation)
        return scales.as_convrot(width) if self.rotate == CONVROT else scales

    @property
    def _rotation(self: Any) -> int:
        """The block size. With ConvRot, that of a layer whose width it does not divide is smaller."""
        if self.rotate == CONVROT:
            return max(GROUP_SIZES)
        is_per_token = self.dynamic_fraction == 1
        rotate = is_per_token and not self.exportable if self.rotate is None else self.rotate
        return _ROTATION if rotate is True else max(1, int(rotate))

    @property
    def _is_random(self: Any) -> bool:
        """Whether to smooth on random tokens, as asked for or by default."""
        if self.calibration is None:
            return self.exportable and self.smooth is not False
        return _says_random(self.calibration)

    @property
    def _runs_model(self: Any) -> bool:
        return self.calibration is not None or self._is_random


@dataclass(kw_only=True)
class Int8DynamicConfig(_Int8Config):
    """Configuration for int8 weights, and inputs that are scaled per token at run time.

    Args:
        calibration: An iterable of batches, each a tensor, tuple or dict that the model can be called with, or
            "random" for a few hundred seeded token ids, which is the default with `exportable`. They choose the
            smoothing, which makes the result far more accurate. With neither, the model is never run.
        skip: Glob patterns of module names. A matching module stays float, with all of its submodules.
        quantize_head: Whether to include the task's head, and an embedding that is tied to it. In a diffusers
            model, whether to include the layers outside its blocks.
        quantize_vision: Whether to include the vision and audio towers of a language model, and their projectors.
        rotate: Whether to apply a Hadamard rotation to each block of 128 input channels, or the block size.
            It is far more accurate, and the default unless `exportable`. "convrot" is the rotation of ComfyUI's files,
            and the default for diffusers models and most vision transformers.
        smooth: Whether to balance each channel's range between input and weight. A number is SmoothQuant's α.
        exportable: Whether to choose only what serving engines can run, so that `export` changes nothing. For a
            diffusers model, the engine is ComfyUI.
        kv_cache: Whether to also measure the scales that `Int8KVCache` needs. That takes real batches.
        recalibrate: Whether to calibrate the layers that are int8 already, too.
        process_group: The ranks that calibrate together and agree on the scales. Defaults to all ranks.
    """

    calibration: Iterable[Any] | Literal["random"] | None = field(default=None, repr=False)

    # What the stages of calibration read from either config.
    symmetric: ClassVar[bool] = True
    dynamic_fraction: ClassVar[float] = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.calibration is not None and not _says_random(self.calibration):
            _check_batches(self.calibration)
            return
        if self.kv_cache:
            raise ValueError("kv_cache=True needs batches of real data. Pass them as calibration=, or leave it out.")
        if self.smooth is False:
            self.calibration = None  # random tokens would have nothing to choose
        if self._is_random:
            return
        needs_batches = {"smooth": not isinstance(self.smooth, bool), "recalibrate": self.recalibrate}
        for name, is_given in needs_batches.items():
            if is_given:
                raise ValueError(f"{name}={getattr(self, name)!r} needs batches. Pass calibration=, or leave it out.")


@dataclass
class Int8StaticConfig(_Int8Config):
    """Configuration for int8 weights, and one calibrated scale and zero point for each layer's input.

    Args:
        calibration: An iterable of batches, each a tensor, tuple or dict that the model can be called with.
        skip: Glob patterns of module names. A matching module stays float, with all of its submodules.
        quantize_head: Whether to include the task's head, and an embedding that is tied to it. In a diffusers
            model, whether to include the layers outside its blocks.
        quantize_vision: Whether to include the vision and audio towers of a language model, and their projectors.
        rotate: Whether to apply a Hadamard rotation to each block of 128 input channels, or the block size.
            It is more accurate, and the default if `dynamic_fraction` is 1, unless `exportable`. "convrot" is the
            rotation of ComfyUI's files.
        smooth: Whether to balance each channel's range between input and weight. A number is SmoothQuant's α.
        exportable: Whether to choose only what serving engines can run, so that `export` changes nothing. For a
            diffusers model, the engine is ComfyUI.
        kv_cache: Whether to also measure the scales that `Int8KVCache` needs.
        recalibrate: Whether to calibrate the layers that are int8 already, too. Static ones are calibrated again in any
            case if this process has changed one's values, as merging an adapter does.
        process_group: The ranks that calibrate together and agree on the scales. Defaults to all ranks.
        symmetric: Whether to fix the zero point at 0, as some serving engines require.
        dynamic_fraction: The largest fraction of the layers that may get per-token scales. Those that gain most do.
    """

    calibration: Iterable[Any] = field(repr=False)
    _: KW_ONLY
    symmetric: bool = False
    dynamic_fraction: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if _says_random(self.calibration):
            raise ValueError("Static scales need real data. Pass batches, or use Int8DynamicConfig.")
        _check_batches(self.calibration)
        if not isinstance(self.dynamic_fraction, int | float) or not 0 <= self.dynamic_fraction <= 1:
            raise ValueError(f"dynamic_fraction={self.dynamic_fraction!r} is not a fraction of the layers. Use 0 to 1.")


Int8Config = Int8StaticConfig | Int8DynamicConfig


def _is_vision_in_large_groups(model: nn.Module) -> bool:
    """ConvRot's signs spread what all channels have in common, which our rotation alone gathers into one of them."""
    widths = (module.in_features for module in model.modules() if isinstance(module, nn.Linear))
    sees_images = getattr(model, "main_input_name", None) == "pixel_values"
    return sees_images and all(group_size(width) >= _LARGE_GROUP for width in widths)


def _says_random(calibration: Any) -> bool:
    return isinstance(calibration, str) and calibration == RANDOM  # an array would compare by element


def _check_batches(batches: Any) -> None:
    is_one_batch = isinstance(batches, Tensor | str | bytes) or hasattr(batches, "keys")
    if is_one_batch or not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(
            f"calibration must be an iterable of batches, not a {type(batches).__name__}. "
            "Put a single batch in a list, and tokenize text first."
        )
