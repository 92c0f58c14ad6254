"""How one layer's input is quantized, and the weight that this gives."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.dtensor import local, shard_like, wrap_like
from ..integrations.torchao import TorchaoConfig
from ..kernels.hadamard import rotate
from ..models.modules import is_conv1d
from ..tensors.int8.weight import Int8Weight
from .selection import obstacle

# What torchao's calls made of each float weight, so that a second holder of it gets the same parameter.
_replacements = WeakIdKeyDictionary()


@dataclass(eq=False)
class LayerScales(TorchaoConfig):
    smoothing: Tensor | None  # on the CPU
    rotation: int = 1
    input_scale: float | None = None  # None for a scale per token
    zero_point: int = 0

    def transform(self, rows: Tensor) -> Tensor:
        """What is rounded, in place of the input."""
        return rotate(rows.float() if self.smoothing is None else rows * self.smoothing.to(rows.device), self.rotation)

    @torch.inference_mode(False)  # nothing could be loaded into an inference tensor later
    @torch.no_grad()
    def quantize(self, name: str, weight: Tensor, transposed: bool) -> nn.Parameter:
        """A sharded weight is gathered first, so that the result does not depend on how it is sharded."""
        width = weight.shape[0 if transposed else 1]
        if self.smoothing is not None and len(self.smoothing) != width:
            raise ValueError(
                f"{name} has {width} input features, but its scales were measured for {len(self.smoothing)}. "
                "Calibrate this model."
            )
        quantized = Int8Weight.from_float(
            whole_weight(name, weight),
            input_scale=self.input_scale,
            zero_point=self.zero_point,
            smoothing=self.smoothing,
            rotation=self.rotation,
            transposed=transposed,
        )
        if isinstance(weight, DTensor):
            return nn.Parameter(wrap_like(shard_like(quantized, weight).clone(), weight), requires_grad=False)
        return nn.Parameter(quantized, requires_grad=False)

    def _apply_to(self, module: nn.Module) -> None:
        weight = module.weight
        assert isinstance(weight, Tensor)
        if isinstance(local(weight), Int8Weight) or obstacle(module):
            return
        if weight not in _replacements:
            _replacements[weight] = self.quantize(f"A {type(module).__name__}", weight, is_conv1d(module))
        module.weight = _replacements[weight]


def whole_weight(name: str, weight: Tensor) -> Tensor:
    whole = weight.full_tensor().detach() if isinstance(weight, DTensor) else weight.detach()
    if not whole.is_meta and not all(bound.isfinite() for bound in whole.aminmax()):
        raise ValueError(f"{name} has inf or NaN in its weight, which int8 cannot hold. Mend it, or list it in skip=.")
    return whole
