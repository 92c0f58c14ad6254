"""Finding the optimizer that really steps, inside a wrapper such as Accelerate's or Lightning's."""

from collections.abc import Iterator

from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the innermost optimizer. Raise if a wrapper has state that a checkpoint of that one would miss."""
    name = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"A {name} is not a torch.optim.Optimizer. Call fuse_(model, *optimizers).")
    if not (wrapped := list(dict.fromkeys(_inner_optimizers(optimizer)))):
        return optimizer
    inner = wrapped[0]
    shares_state = len(wrapped) == 1 and getattr(optimizer, "state", None) is inner.state
    if not shares_state or optimizer.state_dict().keys() != inner.state_dict().keys():
        raise TypeError(
            f"{name} wraps {type(inner).__name__} and keeps its state apart from that optimizer's, so fuse_ cannot "
            "capture all of it. Use a plain optimizer, with fully_shard if its state must be sharded, or save this one "
            "through its own state_dict()."
        )
    return unwrap_optimizer(inner)


def _inner_optimizers(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        yield from (item for item in items if isinstance(item, Optimizer) and item is not optimizer)
