"""Running a copy of a module without its weights, for experiments on what it computes between its matmuls.

The copy runs in fp32 on the CPU, since the meta device cannot run code that reads values, as routing does. A matmul
with a weight is not computed: its input is recorded, and its output is a random tensor that is the same in every run.
So a run is cheap for a model of any size, and a change to one layer's output reaches no further than the next matmuls.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat import own_modules, own_parameters
from .hf.attention import is_config, plain_config
from .module_view import output_head
from .probing import copy_module, floats_in

_MATMULS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__}
_CHUNK_SIZE = 8
_ROW_STRIDE, _COLUMN_STRIDE = 2, 1  # of a random weight. They tell which of its dimensions a view's dimension is.
_DIMS_BY_STRIDES: dict[Any, tuple[int, int]] = {
    (_ROW_STRIDE, _COLUMN_STRIDE): (-2, -1),
    (_COLUMN_STRIDE, _ROW_STRIDE): (-1, -2),
}


class Trace(NamedTuple):
    """What one dry run computed."""

    inputs: dict[str, Tensor]  # by weight: `[rows, K]`, all that it was multiplied with
    outputs: list[Tensor]  # the module's float results, and the arguments that it may have written to


@contextlib.contextmanager
def dry_run_modes() -> Iterator[None]:
    """Keep the caller's default device, autocast, gradients and compiler out of runs of a weightless copy."""
    no_autocast = torch.autocast("cpu", enabled=False)
    with torch.device("cpu"), no_autocast, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yield


class DryRun:
    """A copy of a module with random parameters that take next to no memory, and the arguments to call it with.

    Attributes:
        module: The copy.
        parameters: The random parameters, by name. A tied one appears under its first name, but a head is untied.
        input_dims: For each weight that has been multiplied, the dimension that was contracted: -1 or -2.
        opaque: The parameters of two or more dimensions whose values were used in some other way.
    """

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.module = _weightless_copy(module)
        self.parameters: dict[str, Tensor] = {}
        self.input_dims: dict[str, int] = {}
        self.opaque: set[str] = set()
        self._arguments = args, kwargs
        self._generator = torch.Generator().manual_seed(0)
        self._products: dict[tuple[Any, ...], Tensor] = {}
        self._first_names: dict[str, str] = {}
        head = output_head(module)
        seen: dict[tuple[int, bool], str] = {}
        for name, _ in self.module.named_parameters():
            path, _, attribute = name.rpartition(".")
            owner = module.get_submodule(path)
            parameter = getattr(owner, attribute)
            self._first_names[name] = seen.setdefault((id(parameter), owner is head), name)
            if self._first_names[name] == name:
                self.parameters[name] = self._random_like(parameter)

    def run(self, parameters: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> Trace:
        """Run with some parameters replaced, and the output channels of some weights multiplied by `gains`."""
        values = {**self.parameters, **parameters}
        state = {name: values[first] for name, first in self._first_names.items()}
        arguments = _on_cpu(self._arguments)
        with _Interceptor(self, gains) as interceptor:
            result = torch.func.functional_call(self.module, state, *arguments, tie_weights=False)
        inputs = {name: torch.cat(rows) for name, rows in interceptor.inputs.items()}
        return Trace(inputs, floats_in((result, arguments)))

    def product(self, name: str, call: int, shape: Sequence[int]) -> Tensor:
        """The random result of a weight's matmul. Every channel takes both signs, so that none dies in a ReLU."""
        key = name, call, *shape
        if key not in self._products:
            self._products[key] = torch.randn(shape, generator=self._generator)
            rows = self._products[key].view(-1, shape[-1])
            rows[1:2] = -rows[:1]
        return self._products[key]

    def _random_like(self, parameter: Tensor) -> Tensor:
        """The rows of a matrix overlap in memory, so that it takes no more than a few vectors."""
        if not parameter.is_floating_point():
            return _on_cpu(parameter)
        shape = tuple(parameter.shape)
        strides = (*[_ROW_STRIDE + 1] * len(shape), _ROW_STRIDE, _COLUMN_STRIDE)[2:]
        length = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        return (0.5 + torch.rand(length, generator=self._generator)).as_strided(shape, strides)


class _Interceptor(TorchFunctionMode):
    """Replaces the matmuls of one run, and notes every other use of a weight."""

    def __init__(self, dry_run: DryRun, gains: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._dry_run, self._gains = dry_run, gains
        self._names = {_address(value): name for name, value in dry_run.parameters.items() if value.ndim > 1}
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = {self._names.get(_address(tensor)) for tensor in floats_in((args, kwargs))} - {None}
        operands = _matmul_operands(function, args, kwargs) if used else None
        if operands:
            x, weight, bias = operands
            name = self._names.get(_address(weight))
            if name and self._is_whole(name, weight):
                product = self._multiply(name, x, weight)
                return product if bias is None else product + bias
        result = function(*args, **kwargs)
        if used and any(_address(tensor) not in self._names for tensor in floats_in(result)):  # more than a view
            self._dry_run.opaque.update(filter(None, used))
        return result

    def _is_whole(self, name: str, weight: Tensor) -> bool:
        """Whether this `[..., K, N]` view has all channels of the weight, and is oriented as its other uses are."""
        dims = _DIMS_BY_STRIDES.get(weight.stride()[-2:])
        if dims is None or weight.shape[-2:] != tuple(self._dry_run.parameters[name].shape[dim] for dim in dims):
            return False
        return self._dry_run.input_dims.setdefault(name, dims[0]) == dims[0]

    def _multiply(self, name: str, x: Tensor, weight: Tensor) -> Tensor:
        self.inputs[name].append(x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True))
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
        product = self._dry_run.product(name, len(self.inputs[name]), (*batch, *x.shape[-2:-1], weight.shape[-1]))
        return product * self._gains.get(name, 1.0)


def _matmul_operands(function: Callable, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, the `[..., K, N]` weight and the bias, if this call is a matmul."""
    if function is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return named["input"], named["weight"].t(), named.get("bias")
    if function is torch.addmm and not kwargs:
        return args[1], args[2], args[0]
    return (args[0], args[1], None) if function in _MATMULS and not kwargs else None


def _weightless_copy(module: nn.Module) -> nn.Module:
    """Copy a module so that it runs on the CPU. Its parameters are empty until a run replaces them."""
    buffers = {id(buffer) for buffer in module.buffers()}
    copy = copy_module(module, lambda tensor: _on_cpu(tensor) if id(tensor) in buffers else torch.empty(0))
    configs: dict[int, Any] = {}
    for each in list(copy.modules()):
        for name, value in vars(each).items():
            if is_config(value):
                vars(each)[name] = configs[id(value)] = configs.get(id(value)) or plain_config(value)
            elif isinstance(value, Tensor):
                vars(each)[name] = _on_cpu(value)
            elif name == "chunk_size":  # Mamba pads its input to a whole chunk, which takes gigabytes
                vars(each)[name] = _CHUNK_SIZE
    for each in reversed(list(copy.modules())):
        base = own_modules(each).get("base_layer")
        if base is not None:  # a PEFT layer runs as it will once it is merged
            own_parameters(each).clear()
            own_modules(each).clear()
            each.base_layer = base
            each.forward = base.forward
    return copy


def _on_cpu(value: Any) -> Any:
    """Copy nested tensors to the CPU, floats as fp32. Those that have no values get ones, or zeros if indices."""
    if isinstance(value, Tensor):
        dtype = torch.float32 if value.is_floating_point() else value.dtype
        if value.is_meta:
            return torch.full(value.shape, dtype in (torch.float32, torch.bool), dtype=dtype)
        return value.detach().to("cpu", dtype, copy=True)
    if isinstance(value, Mapping):
        return {key: _on_cpu(item) for key, item in value.items()}
    return type(value)(map(_on_cpu, value)) if type(value) in (tuple, list) else value


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
