"""The quantization parameters of one input, and the `Int8Weight` that they produce."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.dtensor import local, shard_like, wrap_like
from ..integrations.accelerate import add_state_dict_hooks
from ..integrations.torchao import TorchaoConfig
from ..io.resident_memory import return_freed_memory
from ..kernels.hadamard import rotate
from ..models.module_view import is_conv1d
from ..models.offloading import offloading_hook, replace_weight, store_like, stored_value, unshare_offloaded
from ..tensors.base import as_dense
from ..tensors.int8.weight import Int8Weight
from .selection import is_int8, unsupported_reason

_LARGE_WEIGHT = 2**20

_last_results = WeakIdKeyDictionary()  # of `_apply_to`, by float weight


@dataclass(eq=False)
class LayerScales(TorchaoConfig):
    """How a layer's input is quantized. Layers that share an input share one instance.

    If each expert of a stack has its own input, the smoothing is `[experts, in]`, and the scalars are lists.
    """

    smoothing: Tensor | None  # on the CPU
    rotation: int = 1
    input_scale: float | list[float] | None = None  # None for per-token scales
    zero_point: int | list[int] = 0

    @staticmethod
    def stack(experts: Sequence[Any]) -> "LayerScales":
        smoothing, first = torch.stack([each.smoothing for each in experts]), experts[0]
        if first.input_scale is None:
            return LayerScales(smoothing, first.rotation)
        scales, zero_points = [each.input_scale for each in experts], [each.zero_point for each in experts]
        return LayerScales(smoothing, first.rotation, scales, zero_points)

    def of_expert(self, expert: int | None) -> Any:
        """The scales of one expert of a stack, in which each field is a single one."""
        if expert is None or self.smoothing is None or self.smoothing.ndim == 1:
            return self
        static = (field[expert] for field in (self.input_scale, self.zero_point) if isinstance(field, list))
        return LayerScales(self.smoothing[expert], self.rotation, *static)  # type: ignore[arg-type]

    def transform(self, rows: Tensor) -> Tensor:
        """Smooth and rotate an input, as the layer does before it rounds."""
        return rotate(rows.float() if self.smoothing is None else rows * self.smoothing.to(rows.device), self.rotation)

    @torch.inference_mode(False)  # nothing could be loaded into an inference tensor later
    @torch.no_grad()
    def quantize(self, name: str, weight: Tensor, transposed: bool) -> nn.Parameter:
        """Return the int8 parameter. A DTensor is gathered first, so that the result is independent of its sharding."""
        width = weight.shape[-2 if transposed else -1]
        if self.smoothing is not None and self.smoothing.shape[-1] != width:
            raise ValueError(
                f"{name} has {width} input features, but its scales were measured for {self.smoothing.shape[-1]}. "
                "Calibrate this model."
            )
        if self.smoothing is not None and self.smoothing.shape[:-1] not in ((), weight.shape[:-2]):
            raise ValueError(
                f"{name} has shape {list(weight.shape)}, but its scales were measured for {len(self.smoothing)} "
                "experts. Calibrate this model."
            )
        quantized = Int8Weight.from_float(
            full_weight(name, weight),
            input_scale=None if self.input_scale is None else torch.tensor(self.input_scale, device="cpu"),
            zero_point=torch.tensor(self.zero_point, device="cpu"),
            smoothing=self.smoothing,
            rotation=self.rotation,
            transposed=transposed,
        )
        if weight.is_cpu and weight.numel() >= _LARGE_WEIGHT:
            return_freed_memory()  # or the holes that the temporaries leave add up to more than the float model
        if isinstance(weight, DTensor):
            return nn.Parameter(wrap_like(shard_like(quantized, weight).clone(), weight), requires_grad=False)
        return nn.Parameter(quantized, requires_grad=False)

    def _apply_to(self, module: nn.Module) -> None:
        """Quantize one module, for torchao.

        torchao visits the modules of a tied weight one at a time, so they stay tied only if an earlier result is
        reused. The scales, the float weight or that result may have changed since, so it is reused only if a fresh
        result is identical.
        """
        weight = module.weight
        assert isinstance(weight, Tensor)
        if is_int8(weight) or unsupported_reason(module):
            return
        name, transposed = f"A {type(module).__name__}", is_conv1d(module)
        if offloading_hook(module):
            _quantize_attribute(module, "weight", self, name, transposed)
            return
        result = self.quantize(name, weight, transposed)
        if weight not in _last_results or not _are_identical(local(result), local(_last_results[weight])):
            _last_results[weight] = result
        module.weight = _last_results[weight]
        add_state_dict_hooks(module)


@dataclass(eq=False)
class StackScales(TorchaoConfig):
    """The scales of a module's stacked experts, for torchao, which hands its handlers modules."""

    by_attribute: dict[str, tuple[LayerScales, bool]]  # with whether the stack is transposed

    def _apply_to(self, module: nn.Module) -> None:
        for attribute, (scales, transposed) in self.by_attribute.items():
            if not is_int8(getattr(module, attribute)):
                _quantize_attribute(module, attribute, scales, attribute, transposed)


def _quantize_attribute(module: nn.Module, attribute: str, scales: LayerScales, name: str, transposed: bool) -> None:
    unshare_offloaded(module)
    weight = scales.quantize(name, stored_value(module, attribute), transposed)
    replace_weight(module, attribute, store_like([(module, attribute)], weight))
    add_state_dict_hooks(module)


@torch.inference_mode(False)
@torch.no_grad()
def float_parameter(weight: Tensor) -> nn.Parameter:
    """Return an int8 parameter's values as a frozen float one, sharded alike."""
    values = as_dense(weight.full_tensor() if isinstance(weight, DTensor) else weight)
    return nn.Parameter(wrap_like(shard_like(values, weight), weight), requires_grad=False)


def full_weight(name: str, weight: Tensor) -> Tensor:
    """Return a weight detached, and gathered if it is a DTensor. Raise unless it is finite."""
    full = weight.full_tensor().detach() if isinstance(weight, DTensor) else weight.detach()
    if not full.is_meta and not all(bound.isfinite() for bound in full.aminmax()):
        raise ValueError(f"{name} has inf or NaN in its weight, which int8 cannot hold. Fix it, or list it in skip=.")
    return full


def _are_identical(new: Any, old: Any) -> bool:
    """Whether `old` equals the fresh `Int8Weight` `new` in its metadata and in every inner tensor."""
    metadata = attrgetter("shape", "dtype", "device", "requires_grad", "is_static", "_format")
    if not isinstance(old, Int8Weight) or metadata(new) != metadata(old):
        return False
    return new.is_meta or all(torch.equal(inner, old._inner[name]) for name, inner in new._inner.items())
