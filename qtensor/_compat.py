"""Every private name of PyTorch, numba or CPython that qtensor uses. tests/test_compat.py checks each one."""

import contextlib
import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch
import torch.distributed.checkpoint.filesystem as dcp_filesystem
import torch.distributed.checkpoint.state_dict as dcp_state_dict
from torch import Tensor, nn
from torch._C._dynamo.guards import TensorGuards as TensorGuards
from torch._ops import OpOverload as OpOverload
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d
from torch.distributed._functional_collectives import AsyncCollectiveTensor as AsyncCollectiveTensor
from torch.distributed.checkpoint._nested_dict import flatten_state_dict as flatten_state_dict
from torch.distributed.checkpoint._traverse import set_element as set_element
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.utils import _python_dispatch, _pytree


class _Missing(type):
    """The type of a placeholder for a private name that is gone. Any use of it raises, except as a base class or a key."""

    def _raise(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"This feature of qtensor needs {cls.__doc__}, which the installed version of that library lacks. "
            "Upgrade qtensor, or install a version that its README lists."
        )

    __call__ = __instancecheck__ = __iter__ = __bool__ = _raise

    def __getattr__(cls, name: str) -> Any:
        return super().__getattribute__(name) if name.startswith("__") else cls._raise()


def private(path: str) -> Any:
    """Look up a private name, given as `module:attribute`. If it is gone, only the code that uses it fails."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return _Missing("Missing", (), {"__doc__": path.replace(":", ".")})


# Tensor subclasses and dispatch.
make_subclass, make_wrapper_subclass = Tensor._make_subclass, Tensor._make_wrapper_subclass
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
disabled_torch_function = torch._C._disabled_torch_function_impl
no_torch_function, no_torch_dispatch = torch._C.DisableTorchFunctionSubclass, torch._C._DisableTorchDispatch
TorchDispatchMode = _python_dispatch.TorchDispatchMode
no_dispatch_modes, disable_dynamo = _python_dispatch._disable_current_modes, torch._disable_dynamo
dispatch_mode_count, is_jit_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
is_autocast_enabled = torch._C._is_any_autocast_enabled
is_functorch_active = torch._C._are_functorch_transforms_active
rebuild_parameter, foreach_add_ = torch._utils._rebuild_parameter, torch._foreach_add_
is_zero_tensor, int_mm = Tensor._is_zerotensor, torch._int_mm
version_of, schema_of = attrgetter("_version"), attrgetter("_schema")
tree_leaves, tree_map_only, PYTREE_LOGGER = _pytree.tree_leaves, _pytree.tree_map_only, _pytree.__name__
EXTENSION_PATH = torch._C.__file__
enable_amx = torch.cpu._init_amx  # asks the operating system, and returns whether this process may use it

# Ops.
TO_COPY, PIN_MEMORY = torch.ops.aten._to_copy.default, torch.ops.aten._pin_memory.default
UNSAFE_VIEW, ALLGATHER_BASE = torch.ops.aten._unsafe_view.default, torch.ops.c10d._allgather_base_.default
GROUPED_MM = torch.ops.aten._grouped_mm.default
functional_collectives = torch.ops._c10d_functional
WRAP_TENSOR_AUTOGRAD = functional_collectives._wrap_tensor_autograd.default
SHARD_DIM_ALLTOALL = torch.ops._dtensor.shard_dim_alltoall.default

# Modules and optimizers.
own_parameters, own_buffers = attrgetter("_parameters"), attrgetter("_buffers")
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")
own_modules, load_post_hooks = attrgetter("_modules"), attrgetter("_load_state_dict_post_hooks")
IncompatibleKeys = nn.modules.module._IncompatibleKeys
STATE_DICT_METADATA = "_metadata"  # the attribute that holds each module's version
check_graph_capture = torch.optim.Optimizer._accelerator_graph_capture_health_check
init_adam_state = torch.optim.Adam._init_group

# torch.distributed.
local_tensor, dtensor_spec = attrgetter("_local_tensor"), attrgetter("_spec")
local_shape_and_offset = compute_local_shape_and_global_offset
group_by_name = distributed_c10d._resolve_process_group
group_by_ranks = distributed_c10d._find_or_create_pg_by_ranks_and_tag
default_store, object_collective_device = distributed_c10d._get_default_store, distributed_c10d._get_object_coll_device
get_fqns, StorageInfo = dcp_state_dict._get_fqns, dcp_filesystem._StorageInfo
DCP_METADATA_GLOBALS = {  # the private ones that a checkpoint's pickled metadata names
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("torch.serialization", "_get_layout"),
}
PATHLIB_MODULES = ("pathlib", "pathlib._local")  # CPython 3.13 pickles paths under the second

NUMBA_WITHOUT_RUNTIME = {"_nrt": False}
INDUCTOR_PASSES = "torch._inductor.fx_passes.post_grad"


def add_inductor_rewrite(passes: Any, op: OpOverload, rewrite: Callable[[torch.fx.Node], None]) -> None:
    """Have Inductor call `rewrite` on each call of an op, from last to first. `passes` is `INDUCTOR_PASSES`."""
    matcher = importlib.import_module("torch._inductor.pattern_matcher")
    register = matcher.register_graph_pattern(matcher.CallFunctionVarArgs(op), pass_dict=passes.pass_patterns[-1])
    register(lambda match, *args, **kwargs: rewrite(match.output_node()))


def environment_reader(name: str) -> Callable[[], object]:
    """A function that gives a variable's raw value. `os.environ.get` raises and catches twice if it is unset."""
    return functools.partial(os.environ._data.get, os.environ.encodekey(name))  # type: ignore[attr-defined]


def is_forward_ad_active() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` at the end of the running backward pass, or now if there is none."""
    if torch._C._current_graph_task_id() < 0:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


@contextlib.contextmanager
def no_jit_tracing() -> Iterator[None]:
    state, set_state = torch._C._get_tracing_state(), torch._C._set_tracing_state  # type: ignore[attr-defined]
    set_state(None)
    try:
        yield
    finally:
        set_state(state)


def numba_internals() -> tuple[Any, tuple[str, str, str]]:
    """numba's code generation helpers, and its target's triple, CPU name and features. Imports numba."""
    target = importlib.import_module("numba.core.registry").cpu_target
    return importlib.import_module("numba.core.cgutils"), target.target_context.codegen().magic_tuple()


def has_native_cpu_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN has bf16 or fp16 matmuls for this CPU."""
    name = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return hasattr(torch.ops.mkldnn, name) and getattr(torch.ops.mkldnn, name)()


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `module` is such a wrapper."""
    return module._modules.get("_orig_mod")


def load_own_state(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict, keys: Any) -> list[str]:
    """Run one module's part of `load_state_dict(assign=True)`. Add to the `IncompatibleKeys`, and return the errors."""
    errors: list[str] = []
    options = metadata | {"assign_to_params_buffers": True}
    module._load_from_state_dict(state, prefix, options, True, keys.missing_keys, keys.unexpected_keys, errors)
    return errors


def accelerate_hook(module: nn.Module) -> Any:
    """The hook that Accelerate has attached to the module, or None."""
    return vars(module).get("_hf_hook")


def selects_kernels(value: Any) -> bool:
    """Whether this is a transformers config, which names the model's attention and experts kernels."""
    return hasattr(value, "_attn_implementation")


def select_plain_kernels(config: Any) -> None:
    """Make a transformers config select PyTorch's own kernels."""
    config._attn_implementation = "sdpa" if config._attn_implementation == "sdpa" else "eager"
    config._experts_implementation = "eager"


def is_fsdp1(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)


def state_dict_hooks(module: Any) -> tuple[dict, dict]:
    """The hooks that run after `state_dict`, and before `load_state_dict`, which a key of one's own sets only once."""
    return module._state_dict_hooks, module._load_state_dict_pre_hooks


def detach_fsdp2_shards(module: Any) -> list[Tensor]:
    """The padded shards that an `FSDPModule` all-gathers from, detached in place so that they keep no base alive."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    params = [param for group in groups if group for param in group.fsdp_params]
    for param in params:
        param._sharded_param_data = param._sharded_param_data.detach()
    return [param._sharded_param_data for param in params]
