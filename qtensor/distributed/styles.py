"""Parallel styles that quantize a layer's input before it crosses ranks, and so send half of bf16's bytes.

They pass the layer its input without redistributing it. The layer quantizes it, and redistributes the codes. A float
layer redistributes floats, so a plan with these styles can be applied before `quantize_` as well as after.
"""

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import ParallelStyle

from .linear import sharded_linear
from .routing import is_sharded_int8


class _Int8Style(ParallelStyle):
    _weight: Placement
    _bias: Placement
    _input: Placement  # what the matmul needs

    def __init__(self, input_layouts: Placement, output_layouts: Placement, use_local_output: bool) -> None:
        super().__init__()
        self.input_layouts = input_layouts
        self.output_layouts = output_layouts
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not isinstance(module, nn.Linear):
            raise TypeError(
                f"{type(self).__name__} shards an nn.Linear, not a {type(module).__name__}. Name one in the plan."
            )
        distribute_module(module, device_mesh, self._partition, self._prepare_input, self._prepare_output)
        module.forward = functools.partial(_forward, module, self._input)  # type: ignore[method-assign]
        return module

    def _partition(self, name: str, module: nn.Module, mesh: DeviceMesh) -> None:
        for key, parameter in module.named_parameters(recurse=False):
            placement = self._weight if key == "weight" else self._bias
            sharded = distribute_tensor(parameter, mesh, [placement], src_data_rank=self.src_data_rank)
            module.register_parameter(key, nn.Parameter(sharded, requires_grad=parameter.requires_grad))

    def _prepare_input(self, module: Any, inputs: tuple[Tensor, ...], mesh: DeviceMesh) -> Any:
        input = inputs[0]
        return input if isinstance(input, DTensor) else DTensor.from_local(input, mesh, [self.input_layouts])

    def _prepare_output(self, module: nn.Module, output: DTensor, mesh: DeviceMesh) -> Any:
        output = output.redistribute(placements=[self.output_layouts], async_op=True)
        return output.to_local() if self.use_local_output else output


def _forward(module: Any, needed: Placement, input: DTensor) -> Tensor:
    if isinstance(needed, Shard):
        needed = Shard(needed.dim % input.ndim)
    if is_sharded_int8(module.weight):
        return sharded_linear(input, module.weight, module.bias, needed)
    return type(module).forward(module, input.redistribute(placements=[needed]))


class Int8ColwiseParallel(_Int8Style):
    """`ColwiseParallel` for an `nn.Linear`, which all-gathers a sharded input as int8.

    Args:
        input_layouts: The input's placement: `Shard(1)` under sequence parallelism. By default, replicated.
        output_layouts: The output's placement. By default it is sharded on the last dimension.
        use_local_output: Whether to return the local tensor, and not a DTensor.
    """

    _weight = Shard(0)
    _bias = Shard(0)
    _input = Replicate()

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Replicate(), output_layouts or Shard(-1), use_local_output)


class Int8RowwiseParallel(_Int8Style):
    """`RowwiseParallel` for an `nn.Linear`, which reshards an input from tokens to channels by an int8 all-to-all.

    Args:
        input_layouts: The input's placement. By default it is sharded on the last dimension.
        output_layouts: The output's placement. By default, replicated.
        use_local_output: Whether to return the local tensor, and not a DTensor.
    """

    _weight = Shard(1)
    _bias = Replicate()
    _input = Shard(-1)

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        super().__init__(input_layouts or Shard(-1), output_layouts or Replicate(), use_local_output)


class Int8SequenceParallel(_Int8Style):
    """Replicates an `nn.Linear`, and gives each rank a part of the sequence by an int8 all-to-all.

    It suits an attention output projection, whose input is sharded by head.

    Args:
        sequence_dim: The dimension of the input and the output that holds the sequence.
        input_layouts: The input's placement. By default it is sharded on the last dimension.
        use_local_output: Whether to return the local tensor, and not a DTensor.
    """

    _weight = Replicate()
    _bias = Replicate()

    def __init__(
        self, *, sequence_dim: int = 1, input_layouts: Placement | None = None, use_local_output: bool = True
    ) -> None:
        super().__init__(input_layouts or Shard(-1), Shard(sequence_dim), use_local_output)
        self._input = Shard(sequence_dim)
