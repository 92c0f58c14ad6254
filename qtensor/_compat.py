"""`private`, through which qtensor reaches other libraries' private names, and the names that many files share.

A name that one or two files use is bound in those files. tests/test_compat.py finds and checks them all.
"""

import contextlib
import functools
import importlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


class _Missing(type):
    """The type of a placeholder for a private name that is gone. Any use raises, except as a base class or a key."""

    _path: str

    def _raise(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"This feature of qtensor needs {cls._path}, which the installed version of that library lacks. "
            "Upgrade qtensor, or install a version that its README lists."
        )

    __call__ = __instancecheck__ = __iter__ = __bool__ = _raise

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):  # Python itself probes for these
            raise AttributeError(name)
        cls._raise()


def private(path: str, *, fallback: Any = None) -> Any:
    """Look up a private name, given as `module:attribute`. If it is gone, only the code that uses it fails.

    Args:
        path: The whole path, since reading an attribute of the result counts as a use.
        fallback: A public equivalent, for a name that is used on import, as a decorator is.
    """
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return fallback or _Missing("Missing", (), {"_path": path.replace(":", ".")})


# Tensor subclasses and dispatch.
OpOverload: Any = private("torch._ops:OpOverload")
TensorGuards: Any = private("torch._C._dynamo.guards:TensorGuards")
TorchDispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode")
make_subclass = private("torch:Tensor._make_subclass")
make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass")
disabled_torch_function = private("torch._C:_disabled_torch_function_impl")
no_torch_function = private("torch._C:DisableTorchFunctionSubclass")
no_torch_dispatch = private("torch._C:_DisableTorchDispatch")
no_dispatch_modes = private("torch.utils._python_dispatch:_disable_current_modes")
disable_dynamo = private("torch:_disable_dynamo", fallback=torch.compiler.disable)  # which imports Dynamo at once
dispatch_mode_count = private("torch._C:_len_torch_dispatch_stack")
is_jit_tracing = private("torch._C:_is_tracing")
is_autocast_enabled = private("torch._C:_is_any_autocast_enabled")
is_functorch_active = private("torch._C:_are_functorch_transforms_active")
rebuild_parameter = private("torch._utils:_rebuild_parameter")
is_zero_tensor = private("torch:Tensor._is_zerotensor")
int_mm = private("torch:_int_mm")
tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map_only = private("torch.utils._pytree:tree_map_only")
enable_amx = private("torch.cpu:_init_amx")  # asks the operating system, and returns whether this process may use it
version_of = attrgetter("_version")
schema_of = attrgetter("_schema")
PYTREE_LOGGER = "torch.utils._pytree"
EXTENSION_PATH = private("torch._C:__file__")

# Ops.
TO_COPY = private("torch:ops.aten._to_copy.default")
PIN_MEMORY = private("torch:ops.aten._pin_memory.default")
UNSAFE_VIEW = private("torch:ops.aten._unsafe_view.default")
GROUPED_MM = private("torch:ops.aten._grouped_mm.default")
functional_collectives = private("torch:ops._c10d_functional")

# Modules.
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
own_modules = attrgetter("_modules")
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")
load_post_hooks = attrgetter("_load_state_dict_post_hooks")
IncompatibleKeys = private("torch.nn.modules.module:_IncompatibleKeys")
STATE_DICT_METADATA = "_metadata"  # the attribute that holds each module's version

# torch.distributed.
local_tensor = attrgetter("_local_tensor")
dtensor_spec = attrgetter("_spec")
flatten_state_dict = private("torch.distributed.checkpoint._nested_dict:flatten_state_dict")
set_element = private("torch.distributed.checkpoint._traverse:set_element")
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
    pattern = private("torch._inductor.pattern_matcher:CallFunctionVarArgs")(op)
    register_pattern = private("torch._inductor.pattern_matcher:register_graph_pattern")
    register = register_pattern(pattern, pass_dict=passes.pass_patterns[-1])
    register(lambda match, *args, **kwargs: rewrite(match.output_node()))


def environment_reader(name: str) -> Callable[[], object]:
    """A function that gives a variable's raw value. `os.environ.get` raises and catches twice if it is unset."""
    return functools.partial(private("os:environ._data.get"), os.environ.encodekey(name))


def is_forward_ad_active() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


@contextlib.contextmanager
def no_jit_tracing() -> Iterator[None]:
    state = private("torch._C:_get_tracing_state")()
    set_state = private("torch._C:_set_tracing_state")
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
