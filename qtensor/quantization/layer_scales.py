"""The quantization parameters of one input, and the `Int8Weight` that they produce."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ..distributed.dtensor import shard_like, wrap_like
from ..io.resident_memory import return_freed_memory
from ..kernels.hadamard import rotate
from ..tensors.base import as_dense
from ..tensors.int8.convrot import group_size, input_signs
from ..tensors.int8.weight import Int8Weight

_LARGE_WEIGHT = 2**20


@dataclass(eq=False)
class LayerScales:
    """How a layer's input is quantized. Layers that share an input share one instance.

    If each expert of a stack has its own input, the smoothing is `[experts, in]`, and the scalars are lists.
    """

    smoothing: Tensor | None  # on the CPU
    rotation: int = 1
    input_scale: float | list[float] | None = None  # None for per-token scales
    zero_point: int | list[int] = 0

    @staticmethod
    def stack(experts: Sequence[Any]) -> "LayerScales":
        first = experts[0]
        smoothing = torch.stack([each.smoothing for each in experts])
        if first.input_scale is None:
            return LayerScales(smoothing, first.rotation)
        scales = [each.input_scale for each in experts]
        zero_points = [each.zero_point for each in experts]
        return LayerScales(smoothing, first.rotation, scales, zero_points)

    def of_expert(self, expert: int | None) -> Any:
        """The scales of one expert of a stack, in which each field is a single one."""
        if expert is None or self.smoothing is None or self.smoothing.ndim == 1:
            return self
        static = (field[expert] for field in (self.input_scale, self.zero_point) if isinstance(field, list))
        return LayerScales(self.smoothing[expert], self.rotation, *static)  # type: ignore[arg-type]

    def as_convrot(self, width: int) -> "LayerScales":
        """Return these scales with the rotation that ComfyUI's files have for an input of this width."""
        group = group_size(width)
        signs = input_signs(width, group)
        return replace(self, smoothing=signs if self.smoothing is None else self.smoothing * signs, rotation=group)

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


@dataclass(eq=False)
class StackScales:
    """The scales of one module's stacks of experts."""

    by_attribute: dict[str, tuple[LayerScales, bool]]  # with whether the stack is transposed


@torch.inference_mode(False)
@torch.no_grad()
def float_parameter(weight: Tensor) -> nn.Parameter:
    """Return an int8 parameter's values as a frozen float one, sharded alike."""
    values = as_dense(weight.full_tensor() if isinstance(weight, DTensor) else weight)
    return nn.Parameter(wrap_like(shard_like(values, weight), weight), requires_grad=False)


def full_weight(name: str, weight: Tensor) -> Tensor:
    """Return a weight's float values, gathered if it is a DTensor. Raise unless they are finite."""
    full = as_dense((weight.full_tensor() if isinstance(weight, DTensor) else weight).detach())
    if not full.is_meta and not all(bound.isfinite() for bound in full.aminmax()):
        raise ValueError(f"{name} has inf or NaN in its weight, which int8 cannot hold. Fix it, or list it in skip=.")
    return full
