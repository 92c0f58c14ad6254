"""`private`, through which qtensor reaches other libraries' private names, and the names that many files share.

A name that one or two files use is bound in those files. tests/test_compat.py finds and checks them all.
"""

import pkgutil
from operator import attrgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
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
TorchDispatchMode: Any = private("torch.utils._python_dispatch:TorchDispatchMode")
make_subclass = private("torch:Tensor._make_subclass")
make_wrapper_subclass = private("torch:Tensor._make_wrapper_subclass")
no_torch_function = private("torch._C:DisableTorchFunctionSubclass")
no_torch_dispatch = private("torch._C:_DisableTorchDispatch")
disable_dynamo = private("torch:_disable_dynamo", fallback=torch.compiler.disable)  # which imports Dynamo at once
is_jit_tracing = private("torch._C:_is_tracing")
is_autocast_enabled = private("torch._C:_is_any_autocast_enabled")
tree_leaves = private("torch.utils._pytree:tree_leaves")
tree_map_only = private("torch.utils._pytree:tree_map_only")
version_of = attrgetter("_version")
schema_of = attrgetter("_schema")

# Ops.
TO_COPY = private("torch:ops.aten._to_copy.default")
UNSAFE_VIEW = private("torch:ops.aten._unsafe_view.default")
GROUPED_MM = private("torch:ops.aten._grouped_mm.default")
functional_collectives = private("torch:ops._c10d_functional")

# Modules.
own_parameters = attrgetter("_parameters")
own_buffers = attrgetter("_buffers")
own_modules = attrgetter("_modules")
non_persistent_buffers = attrgetter("_non_persistent_buffers_set")

# torch.distributed.
local_tensor = attrgetter("_local_tensor")
dtensor_spec = attrgetter("_spec")
flatten_state_dict = private("torch.distributed.checkpoint._nested_dict:flatten_state_dict")
set_element = private("torch.distributed.checkpoint._traverse:set_element")


def is_forward_ad_active() -> bool:
    """Whether tensors may carry tangents, as under `torch.func.jvp`."""
    return forward_ad._current_level >= 0


def is_exporting() -> bool:
    """Dynamo of PyTorch 2.11 takes `torch.compiler.is_exporting()` for true under `torch.compile` too."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def is_fsdp1(parameter: Tensor) -> bool:
    return getattr(parameter, "_fsdp_flattened", False)
