"""A weightless copy of a module, for experiments on what it computes between its matmuls.

The copy runs the module's own code, in fp32 on the CPU. A matmul with a weight is not computed: its input is recorded,
and its output is a random tensor that is the same in every run. So a run is cheap for a model of any size, dtype and
device, and a change to one layer's output reaches no further than the next matmuls.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._compat import own_buffers, own_modules, own_parameters, select_plain_kernels, selects_kernels
from .module_view import output_head

_MATMULS = {torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.mm, Tensor.bmm, Tensor.__matmul__}
_CHUNK_SIZE = 8
_ROW_STRIDE, _COLUMN_STRIDE = 2, 1  # of a stand-in. They tell which dimension of the weight a view's dimension is.


class Trace(NamedTuple):
    """What one run of a replica computed."""

    inputs: dict[str, Tensor]  # by weight: `[rows, K]`, all that it was multiplied with
    outputs: list[Tensor]  # the module's float results, and the arguments that it may have written to


class Replica:
    """A module's structure, with stand-ins for its parameters, and the arguments to call it with.

    Attributes:
        module: The copy.
        parameters: The stand-ins, by name. A tied parameter appears under its first name, but a head is untied.
        input_dims: For each weight that has been multiplied, the dimension that was contracted: -1 or -2.
        opaque: The parameters of two or more dimensions whose values were used in some other way.
    """

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._generator = torch.Generator().manual_seed(0)
        self.module, self._arguments = _copy_structure(module, {}), (args, kwargs)
        head, first_names = output_head(module), dict[Any, str]()
        self._first_names: dict[str, str] = {}
        self.parameters: dict[str, Tensor] = {}
        for name, _ in self.module.named_parameters():
            owner, _, attribute = name.rpartition(".")
            parameter = getattr(layer := module.get_submodule(owner), attribute)
            self._first_names[name] = first_names.setdefault((id(parameter), layer is head), name)
            if self._first_names[name] == name:
                self.parameters[name] = self._stand_in(parameter)
        self.input_dims: dict[str, int] = {}
        self.opaque: set[str] = set()
        self._products: dict[tuple[Any, ...], Tensor] = {}

    def run(self, parameters: Mapping[str, Tensor], gains: Mapping[str, Tensor]) -> Trace:
        """Run with some parameters replaced, and the output channels of some weights multiplied by `gains`."""
        values, arguments = {**self.parameters, **parameters}, _on_cpu(self._arguments)
        state = {name: values[first] for name, first in self._first_names.items()}
        with _Interceptor(self, gains) as interceptor:
            result = torch.func.functional_call(self.module, state, *arguments, tie_weights=False)
        inputs = {name: torch.cat(rows) for name, rows in interceptor.inputs.items()}
        return Trace(inputs, _floats((result, arguments)))

    def product(self, name: str, call: int, shape: Sequence[int]) -> Tensor:
        """The random result of a weight's matmul. Every channel takes both signs, so that none dies in a ReLU."""
        if (key := (name, call, *shape)) not in self._products:
            self._products[key] = torch.randn(shape, generator=self._generator)
            rows = self._products[key].view(-1, shape[-1])
            rows[1:2] = -rows[:1]
        return self._products[key]

    def _stand_in(self, parameter: Tensor) -> Tensor:
        """Random values. The rows of a matrix overlap in memory, so that it takes no more than a few vectors."""
        shape = tuple(parameter.shape)
        if not parameter.is_floating_point():
            return _on_cpu(parameter.detach())
        strides = (*[_ROW_STRIDE + 1] * len(shape), _ROW_STRIDE, _COLUMN_STRIDE)[2:]
        length = 1 + sum(size * stride for size, stride in zip(shape, strides, strict=True))
        return (0.5 + torch.rand(length, generator=self._generator)).as_strided(shape, strides)


class _Interceptor(TorchFunctionMode):
    """Replaces the matmuls of one run, and notes every other use of a weight."""

    def __init__(self, replica: Replica, gains: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._replica, self._gains = replica, gains
        self._names = {_address(value): name for name, value in replica.parameters.items() if value.ndim > 1}
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        used = {self._names.get(_address(tensor)) for tensor in _floats((args, kwargs))} - {None}
        if used and (operands := _matmul_operands(function, args, kwargs)):
            x, weight, bias = operands
            if (name := self._names.get(_address(weight))) and self._is_whole(name, weight):
                product = self._multiply(name, x, weight)
                return product if bias is None else product + bias
        result = function(*args, **kwargs)
        if used and any(_address(tensor) not in self._names for tensor in _floats(result)):  # more than a view
            self._replica.opaque.update(filter(None, used))
        return result

    def _is_whole(self, name: str, weight: Tensor) -> bool:
        """Whether this `[..., K, N]` view has all channels of the weight, and is oriented as its other uses are."""
        dims = {(_ROW_STRIDE, _COLUMN_STRIDE): (-2, -1), (_COLUMN_STRIDE, _ROW_STRIDE): (-1, -2)}
        if (found := dims.get(weight.stride()[-2:])) is None:  # type: ignore[arg-type]
            return False
        has_all = weight.shape[-2:] == tuple(self._replica.parameters[name].shape[dim] for dim in found)
        return has_all and self._replica.input_dims.setdefault(name, found[0]) == found[0]

    def _multiply(self, name: str, x: Tensor, weight: Tensor) -> Tensor:
        self.inputs[name].append(x.reshape(-1, x.shape[-1]).to(torch.float32, copy=True))
        batch = torch.broadcast_shapes(x.shape[:-2], weight.shape[:-2])
        product = self._replica.product(name, len(self.inputs[name]), (*batch, *x.shape[-2:-1], weight.shape[-1]))
        return product * self._gains.get(name, 1.0)


def _matmul_operands(function: Callable, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """The input, the `[..., K, N]` weight and the bias, if this call is a matmul."""
    if function is F.linear:
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        return named["input"], named["weight"].t(), named.get("bias")
    if function is torch.addmm and not kwargs:
        return args[1], args[2], args[0]
    return (args[0], args[1], None) if function in _MATMULS and not kwargs else None


def _copy_structure(module: nn.Module, configs: dict[int, Any]) -> nn.Module:
    """Copy a module in eval mode, without its hooks. Its parameters are empty until a run replaces them."""
    clone = object.__new__(type(module))
    nn.Module.__init__(clone)
    attributes = {name: value for name, value in vars(module).items() if name not in vars(clone) and name != "forward"}
    for name, value in attributes.items():
        if selects_kernels(value):
            value = configs[id(value)] = configs.get(id(value)) or _plain_config(value)
        elif getattr(value, "__self__", None) is module:
            value = value.__func__.__get__(clone)
        elif name == "chunk_size":  # Mamba pads its input to a whole chunk, which takes gigabytes
            value = _CHUNK_SIZE
        vars(clone)[name] = _on_cpu(value) if isinstance(value, Tensor) else value
    clone.training = False
    if isinstance(base := getattr(module, "base_layer", None), nn.Module):  # a PEFT layer, as it is once merged
        clone.base_layer = _copy_structure(base, configs)
        clone.forward = clone.base_layer.forward
        return clone
    for name, child in own_modules(module).items():
        own_modules(clone)[name] = None if child is None else _copy_structure(child, configs)
    for name, parameter in own_parameters(module).items():
        placeholder = None if parameter is None else nn.Parameter(torch.empty(0))
        own_parameters(clone)[name] = placeholder
    for name, buffer in own_buffers(module).items():
        own_buffers(clone)[name] = _on_cpu(buffer)
    return clone


def _plain_config(config: Any) -> Any:
    """A transformers config that selects PyTorch's own kernels, and no cache."""
    config = copy.deepcopy(config)
    select_plain_kernels(config)
    config.use_cache = False
    return config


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


def _floats(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value] if value.is_floating_point() else []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in _floats(item)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
