"""The base of every tensor subclass: a table of op handlers, and the fallback for ops that are not in it."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from .._compat import OpOverload, functional_collectives, private, schema_of, tree_leaves, tree_map_only
from . import strict

aten = torch.ops.aten

Handler = TypeVar("Handler", bound=Callable[..., Any])


class TensorSubclass(Tensor):
    """A wrapper around plain tensors that stands for dense values."""

    _handlers: ClassVar[dict[OpOverload | str, Callable[..., Any]]] = {}
    _dequantizes_everything: Any = False  # whether `dense` does, which strict mode forbids

    __torch_function__: Any = private("torch._C:_disabled_torch_function_impl")

    def __init_subclass__(cls) -> None:
        cls._handlers = {}

    @classmethod
    def implements(cls, *ops: OpOverload | str) -> Callable[[Handler], Handler]:
        """Handle ops for this class and its subclasses. A handler may pass a call on by returning NotImplemented.

        An op that may not be defined yet is given by name.
        """

        def register(handler: Handler) -> Handler:
            cls._handlers.update(dict.fromkeys(ops, handler))
            return handler

        return register

    def dense(self) -> Tensor:
        """Return the values as a plain tensor."""
        raise NotImplementedError

    def _apply_view(self, op: OpOverload, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no {op} that shares its memory. Use it on .dense().")

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for owner in cls.__mro__:
            handlers = vars(owner).get("_handlers", {})
            handler = handlers and (handlers.get(op) or handlers.get(op.name()))
            result = handler(*args, **kwargs) if handler else NotImplemented
            if result is not NotImplemented:
                return result
        result = op.decompose(*args, **kwargs)  # inference_mode delivers ops such as linear and reshape undecomposed
        if result is not NotImplemented:
            return result
        if torch.Tag.inplace_view in op.tags or op in (aten.resize_.default, aten.resize_as_.default):
            raise NotImplementedError(
                f"{op} would change the shape or storage of a {cls.__name__} in place. Use the out-of-place op."
            )
        if op.is_view and isinstance(args[0], TensorSubclass):
            return args[0]._apply_view(op, *args[1:], **kwargs)
        return run_on_dense_values(op, args, kwargs)

    # These read the wrapper's own storage, which is empty, without passing through dispatch.

    def tolist(self) -> Any:
        return self.dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense().numpy(force=force)

    def __dlpack__(self, **options: Any) -> Any:
        raise BufferError(f"A {type(self).__name__} has no memory of its own to export. Export its .dense().")


def as_dense(tensor: Tensor) -> Tensor:
    """Return the values of one of our subclasses as a plain tensor, and any other tensor as it is."""
    return tensor.dense() if isinstance(tensor, TensorSubclass) else tensor


def run_on_dense_values(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the op on plain tensors, and copy what it wrote back into the wrappers."""
    wrappers = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, TensorSubclass)}
    for wrapper in wrappers.values():
        strict.check_fallback(op, wrapper)
    values = {key: wrapper.dense() for key, wrapper in wrappers.items()}
    dense_args, dense_kwargs = tree_map_only(TensorSubclass, lambda wrapper: values[id(wrapper)], (args, kwargs))
    result = op(*dense_args, **dense_kwargs)

    # The schemas of torch.distributed's ops do not say what they write to, and the writing may not be over.
    communicates = op.namespace in ("c10d", functional_collectives.name)
    if communicates:
        wait_for(result)
    written = args if op.namespace == "c10d" else _written_arguments(op, args, kwargs)
    for wrapper in tree_leaves(written):
        if isinstance(wrapper, TensorSubclass):
            new = values[id(wrapper)]
            if new.shape != wrapper.shape:
                raise ValueError(
                    f"{op} gives shape {list(new.shape)}, and a {type(wrapper).__name__} of shape "
                    f"{list(wrapper.shape)} cannot be resized. Pass an out= tensor of that shape."
                )
            if not (communicates and torch.equal(new, wrapper.dense())):
                wrapper.copy_(new)
    if not tree_leaves(written):
        return result
    originals = {id(values[key]): wrapper for key, wrapper in wrappers.items()}
    return tree_map_only(Tensor, lambda tensor: originals.get(id(tensor), tensor), result)


def _written_arguments(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    arguments = schema_of(op).arguments
    given = dict(zip((argument.name for argument in arguments), args, strict=False)) | kwargs
    return [given.get(argument.name) for argument in arguments if argument.is_write]


def wait_for(result: Any) -> None:
    """Wait for what a collective op returned. For a synchronous one NCCL returns no `Work`: the stream orders it."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, Tensor):
            functional_collectives.wait_tensor(leaf)
        elif isinstance(leaf, torch.ScriptObject) and (work := torch.distributed.Work.unbox(leaf)) is not None:
            work.wait()
