"""The mock device's kernels: PyTorch's CPU kernels on the same memory, under CUDA's rules."""

import functools
from numbers import Number

import torch
from torch import Tensor

from tests.accelerator import usage
from tests.accelerator.runtime import HOST, alias_on

aten = torch.ops.aten
_KEY = "PrivateUse1"
_CPU_KEYS = torch.DispatchKeySet(torch.DispatchKey.CPU)

_GEOMETRY_OPS = {"resize_", "set_", "is_set_to"}  # these and the views read no element
_ALLOCATING_OPS = {"empty", "empty_strided"}
_INDEXING_OPS = {"index", "_index_put_impl_"}
_READING_OPS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"}
_READING_OPS |= {"_unique", "_unique2", "unique_dim", "unique_consecutive"}
# One kernel each on CUDA. The CPU has only their decompositions.
_WHOLE_OPS = ("convolution", "_grouped_mm", "_foreach_")


def register():
    """Give the device a kernel for each that the CPU has. They last as long as the returned library."""
    library = torch.library.Library("aten", "IMPL")
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, overload = name.partition("::")
        if namespace == "aten" and _needs_kernel(overload):
            library.impl(overload, _lazy_kernel(overload), _KEY)
    library.impl("_copy_from", _copy, _KEY)
    library.impl("record_stream", lambda tensor, stream: None, _KEY)
    for key in (_KEY, f"Autograd{_KEY}"):  # `tensor.data = ...` may cross between the CPU and CUDA
        library.impl("_has_compatible_shallow_copy_type", lambda one, other: one.is_meta == other.is_meta, key)
    return library


def _needs_kernel(overload):
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, f"aten::{overload}")
    return has_kernel("CPU") or (overload.startswith(_WHOLE_OPS) and has_kernel("CompositeExplicitAutograd"))


def _lazy_kernel(overload):
    name, _, variant = overload.partition(".")

    @functools.cache
    def kernel():
        op = getattr(getattr(aten, name), variant or "default")
        if op.is_view:
            return functools.partial(op.redispatch, _CPU_KEYS)
        if name in _GEOMETRY_OPS:
            return functools.partial(_change_geometry, op)
        return functools.partial(_run_on_host, name, op)

    def call(*args, **kwargs):
        with torch._C.DisableTorchFunction():
            return kernel()(*args, **kwargs)

    return call


def _change_geometry(op, tensor, *args, **kwargs):
    with torch.accelerator.device_index(tensor.device.index):  # where a storage that grows is allocated
        return op.redispatch(_CPU_KEYS, tensor, *args, **kwargs)


def _run_on_host(name, op, *args, **kwargs):
    arguments = op._schema.arguments
    named = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    written = {argument.name for argument in arguments if argument.is_write}
    device = _common_device(name, named, written)
    if name not in _ALLOCATING_OPS:
        usage.count_op(name)
    if _waits(name, named):
        usage.count_sync(name)

    operands = _HostOperands(device)
    # Python gets a number where C++ passed it as a tensor, and another overload takes that.
    has_number = any(isinstance(named.get(each.name), Number) for each in arguments if str(each.type) == "Tensor")
    compute = _histc if name == "histc" else op.overloadpacket if has_number else op
    result = compute(*operands.lower(args), **{key: operands.lower(value) for key, value in kwargs.items()})
    operands.write_back()
    return operands.lift(result)


def _tensors(value):
    return [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Tensor)]


def _common_device(name, named, written):
    tensors = [(key, tensor) for key, value in named.items() for tensor in _tensors(value)]
    device = named.get("device") or next(tensor.device for _, tensor in tensors if not tensor.is_cpu)
    for key, tensor in tensors:
        is_scalar = tensor.ndim == 0 and key not in written
        may_be_on_host = is_scalar or (name in _INDEXING_OPS and key == "indices")
        if tensor.device != device and not (tensor.is_cpu and may_be_on_host):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} got {key} on {tensor.device}, not {device}"
            )
    return device


def _waits(name, named):
    if name in _INDEXING_OPS:  # a mask is counted first, and the host's indices are uploaded
        return any(index.dtype == torch.bool or index.is_cpu for index in _tensors(named["indices"]))
    return name in _READING_OPS or (name == "repeat_interleave" and named.get("output_size") is None)


def _histc(values, *args, **kwargs):
    """CUDA's takes integers too."""
    return torch.histc(values.double(), *args, **kwargs).to(values.dtype)


class _HostOperands:
    """One call's operands as a CPU kernel takes them, and the way back."""

    def __init__(self, device):
        self._index = torch.accelerator.current_device_index() if device.index is None else device.index
        self._tensors = {}  # by the id of each alias: it, and the device's tensor
        self._generators = []

    def lower(self, value):
        if isinstance(value, Tensor) and not value.is_cpu:
            alias = alias_on(HOST, value)
            self._tensors[id(alias)] = alias, value
            return alias
        if isinstance(value, list | tuple):
            return [self.lower(each) for each in value]
        if isinstance(value, torch.Generator):
            if value.device.type == "cpu":
                raise RuntimeError("Expected a 'mock' device type for generator but found 'cpu'")
            self._generators.append((torch.Generator().set_state(value.get_state()), value))
            return self._generators[-1][0]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    def write_back(self):
        for alias, tensor in self._tensors.values():
            if alias.shape != tensor.shape:  # an `out` that the kernel resized
                alias_on(HOST, tensor.resize_(alias.shape)).copy_(alias.clone())
        for on_host, generator in self._generators:
            generator.set_state(on_host.get_state())

    def lift(self, value):
        if isinstance(value, Tensor):
            return self._tensors[id(value)][1] if id(value) in self._tensors else alias_on(self._index, value)
        return type(value)(map(self.lift, value)) if isinstance(value, list | tuple) else value


def _copy(source, target, non_blocking=False):
    with torch._C.DisableTorchFunction():
        usage.count_op("copy_")
        if isinstance(source, Number):
            source = torch.tensor(source, dtype=target.dtype, device="cpu")
        if source.device != target.device:
            direction = "uploaded" if source.is_cpu else "downloaded" if target.is_cpu else "between_devices"
            usage.count_bytes(direction, target.nbytes)
            if target.numel() and _copy_waits(source, target, non_blocking):
                usage.count_sync(f"a copy from {source.device.type} to {target.device.type}")
        alias_on(HOST, target).copy_(alias_on(HOST, source))
    return target


def _copy_waits(source, target, non_blocking):
    if target.is_cpu:
        return not (non_blocking and target.is_pinned())
    return source.is_cpu and not non_blocking
