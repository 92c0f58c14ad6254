"""Checking that a checkpoint would capture all of an optimizer's state, if it wraps others."""

from collections.abc import Iterable, Iterator

from torch.optim import Optimizer


def fusable_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the outermost optimizer that does more than forward. Raise if a checkpoint would miss some state."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A {name} is not a torch.optim.Optimizer. Pass the model, and then each optimizer.")
    wrapped = list(dict.fromkeys(_inner_optimizers(optimizer)))
    if len(wrapped) == 1 and _only_forwards(optimizer, wrapped[0]):
        return fusable_optimizer(wrapped[0])
    if wrapped and isinstance(optimizer, Iterable):  # torchtitan's container, whose state_dict() would take a step
        raise TypeError(f"{name} is a container of optimizers. Unpack it: (model, *container).")
    if wrapped and not (_takes_hooks(optimizer) and _saves_inner_state(optimizer)):
        raise TypeError(
            f"{name} wraps {type(wrapped[0]).__name__} and keeps its state apart from that optimizer's, so fuse_ "
            "cannot capture all of it. Use a plain optimizer, with fully_shard if its state must be sharded, or save "
            "this one through its own state_dict()."
        )
    if not _takes_hooks(optimizer):
        raise TypeError(f"{name} takes no step hooks, so its step cannot wait for a snapshot. Pass a plain optimizer.")
    return optimizer


def _only_forwards(wrapper: Optimizer, inner: Optimizer) -> bool:
    return getattr(wrapper, "state", None) is inner.state and wrapper.state_dict().keys() == inner.state_dict().keys()


def _saves_inner_state(wrapper: Optimizer) -> bool:
    """Whether the wrapper has a `state_dict` of its own, in PyTorch's layout, that each rank can call at any time."""
    is_zero = any(cls.__name__ == "ZeroRedundancyOptimizer" for cls in type(wrapper).__mro__)  # importing it warns
    if is_zero or type(wrapper).state_dict is Optimizer.state_dict:
        return False
    return {"state", "param_groups"} <= wrapper.state_dict().keys()


def _takes_hooks(optimizer: Optimizer) -> bool:
    try:
        optimizer.register_step_pre_hook(lambda *_: None).remove()
    except AttributeError:  # it never called Optimizer.__init__
        return False
    return True


def _inner_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Optimizer) and item is not optimizer)
