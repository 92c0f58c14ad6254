"""Running a model on calibration batches, and watching the inputs of its layers."""

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from tqdm.auto import tqdm

from ..._compat import tree_leaves, tree_map_only
from ...distributed.ranks import on_every_rank
from ...models.module_view import unwrap
from ...models.offloading import execution_device, is_offloaded, stored_value
from ...models.probing import copy_module, evaluating, gathered, watch_calls
from ..selection import LinearLayer

T = TypeVar("T")

RECENT_BATCHES = 2
_POSTPONED_BATCHES = 4  # the most that wait to be run last
_MANY_BATCHES = 6  # from here on two are held out
_TOKEN_MASKS = ("attention_mask", "decoder_attention_mask")  # as in transformers: zero for padding
_PADDING_MASKS = ("src_key_padding_mask", "tgt_key_padding_mask", "key_padding_mask", "padding_mask")  # zero for tokens


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def sequences(self) -> int:
        """The size of dim 0 if all tensors agree on it, so that it can be taken for the batch dimension. Else 0."""
        tensors = [leaf for leaf in tree_leaves(self) if isinstance(leaf, Tensor)]
        if not tensors or any(type(each) is not Tensor or each.is_nested or not each.ndim for each in tensors):
            return 0
        return len(tensors[0]) if tensors[0].ndim > 1 and len(set(map(len, tensors))) == 1 else 0

    def select(self, sequences: slice) -> "Batch":
        return tree_map_only(Tensor, lambda tensor: tensor[sequences], self)


class ModelRunner:
    """Calls a model on batches, and tracks which tokens of the current batch are padding.

    The stages of calibration reach the model, and the other ranks, only through this.

    Args:
        model: The model.
        batches: This rank's batches.
        group: The ranks that calibrate together. None stands for all.
        alone: Whether this rank does without the others.
        replay: Whether to keep a generator's batches for a second pass.
        spread: Whether to reorder the batches, so that the last ones, which are held out, come from all over.
        quiet: Whether to show no progress bar.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        group: ProcessGroup | None = None,
        alone: bool = False,
        replay: bool = False,
        spread: bool = False,
        quiet: bool = False,
    ) -> None:
        self._group, self._alone, self._spread = group, alone, spread
        self.recent: deque[Batch] = deque(maxlen=RECENT_BATCHES)
        self.batch_count = 0
        self.model, self._batches, self._quiet = model, batches, quiet
        self._kept: list[Batch] | None = [] if replay and isinstance(batches, Iterator) else None
        self._masks: list[Tensor] = []
        self._signature = inspect.signature(unwrap(model, any_wrapper=True).forward)  # wrappers hide it

    @property
    def held_out(self) -> list[Batch]:
        """The batches that the result is checked on: the last of two or more, and the last two of six or more."""
        count = 1 if self.batch_count < _MANY_BATCHES else 2
        return list(self.recent)[-count:] if self.batch_count > 1 else []

    def with_batches(self, batches: Iterable[Any]) -> "ModelRunner":
        return ModelRunner(self.model, batches, group=self._group, alone=self._alone, quiet=self._quiet)

    def on_every_rank(self, function: Callable[[], T]) -> list[T]:
        """Call a function on each rank that calibrates, and gather the results."""
        return [function()] if self._alone else on_every_rank(function, self._group)

    def run(self, description: str, on_output: Callable[[Any], None] = lambda _: None) -> None:
        """Make one pass over all batches."""
        total = self.batch_count or (len(self._batches) if isinstance(self._batches, Sized) else None)
        batches = self._kept or self._read()
        self.call(batches if self._quiet else progress(batches, description, total, unit="batch"), on_output)

    def call(
        self, batches: Iterable[Batch], on_output: Callable[[Any], None] = lambda _: None, *, grad: bool = False
    ) -> None:
        """Call the model on these batches, eagerly and in eval mode."""
        device = execution_device(self.model)
        with evaluating(self.model, grad=grad):
            for batch in batches:
                args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
                self._masks = self._find_masks(args, kwargs)
                try:
                    output = self.model(*args, **kwargs)
                except TypeError as error:
                    error.add_note(
                        f"A calibration batch gave the model {len(args)} positional arguments and the keywords "
                        f"{list(kwargs)}. It takes {list(self._signature.parameters)}: make each batch fit those."
                    )
                    raise
                on_output(output)
                del output  # before the next batch runs

    def token_rows(self, x: Tensor) -> Tensor:
        """Return an activation as a `[tokens, channels]` matrix without padding, gathered if it is a DTensor."""
        x = gathered(x)
        if x.is_nested:
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
        rows = x.reshape(-1, x.shape[-1])
        mask = self.token_mask(x.shape[:-1])
        return rows if mask is None else rows[mask.to(x.device)]

    def token_mask(self, tokens: torch.Size) -> Tensor | None:
        """Which of an activation's rows are not padding, given its leading dimensions. None if no mask fits them."""
        masks = [mask for mask in self._masks if tokens in (mask.shape, (mask.numel(),))]
        masks = masks or [mask.T for mask in self._masks if tokens == mask.T.shape]
        # An encoder's and a decoder's masks may have the same shape. Then only what both mark as padding is dropped.
        return torch.stack([mask.flatten() for mask in masks]).any(dim=0) if masks else None

    def _read(self) -> Iterator[Batch]:
        self.batch_count = 0
        batches: Iterator[Batch] = (
            _arguments(item, index, self._signature) for index, item in enumerate(self._batches)
        )
        if not isinstance(self._batches, list | tuple):  # a generator or a loader may refill the same tensors
            batches = (tree_map_only(Tensor, torch.clone, batch) for batch in batches)
        for batch in _spread_last(batches) if self._spread else batches:
            self.batch_count += 1
            self.recent.append(batch)
            if self._kept is not None:
                self._kept.append(batch)
            yield batch

    def _find_masks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        named = dict(zip(self._signature.parameters, args, strict=False)) | kwargs
        if args and isinstance(args[0], Mapping):
            named |= args[0]
        return [
            mask != 0 if name in _TOKEN_MASKS else mask == 0
            for name, mask in named.items()
            if name in _TOKEN_MASKS + _PADDING_MASKS and isinstance(mask, Tensor) and mask.ndim == 2
        ]


def gathered_copy(module: nn.Module) -> nn.Module:
    """Copy a module without hooks, and with its tensors gathered from all ranks, or loaded if they are offloaded."""
    loaded = {
        id(tensor): stored_value(owner, name).to(execution_device(module))
        for owner in module.modules()
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        if is_offloaded(owner, name)
    }
    return copy_module(module, lambda tensor: gathered(loaded.get(id(tensor), tensor)))


def evenly_spaced(rows: Tensor, most: int) -> Tensor:
    return rows[:: max(1, math.ceil(len(rows) / most))]


def progress(items: Iterable[Any], description: str, total: int | None = None, unit: str = "it") -> Iterable[Any]:
    """Show a progress bar, on rank 0 only, and only on a terminal."""
    is_quiet = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
    return tqdm(items, description, total, leave=False, unit=unit, disable=is_quiet or None)


def _spread_last(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield every batch, and last those from about the middle of each half, without knowing their number ahead."""
    waiting: dict[int, Batch] = {}  # those whose index is a multiple of the stride
    stride, count = 1, 0
    for count, batch in enumerate(batches, start=1):
        waiting[count - 1] = batch
        if len(waiting) > _POSTPONED_BATCHES and (count - 1) % stride == 0:
            stride *= 2
        yield from (waiting.pop(index) for index in list(waiting) if index % stride)
    for middle in (count / 4, 3 * count / 4) if count >= _MANY_BATCHES else ():
        nearest = min(waiting, key=lambda index: abs(index - middle))
        waiting[nearest] = waiting.pop(nearest)
    yield from waiting.values()


def _arguments(batch: Any, index: int, signature: inspect.Signature) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping):
        return Batch((dict(batch),), {}) if _takes_whole(signature, batch) else Batch((), dict(batch))
    if isinstance(batch, tuple | list) and not any(isinstance(item, str) for item in batch):
        return Batch(tuple(batch), {})
    if isinstance(batch, Tensor):
        return Batch((batch,), {})
    raise TypeError(
        f"Calibration batch {index} is a {type(batch).__name__}, and must be a tensor, or a tuple or dict of the "
        "model's arguments. Text needs to be tokenized first."
    )


def _takes_whole(signature: inspect.Signature, batch: Mapping[str, Any]) -> bool:
    """Whether a dict is the one argument, as in sentence-transformers: it names no parameter, and one is required."""
    named = [each for each in signature.parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    required = [each for each in named if each.default is each.empty]
    return len(required) == 1 and not any(each.name in batch for each in named)


def watch_inputs(
    layers: Iterable[LinearLayer], callback: Callable[[LinearLayer, Tensor], None]
) -> AbstractContextManager[None]:
    """Within this context, call `callback(layer, input)` before each call of these layers, stacked experts aside."""
    modules = [(module, layer) for layer in layers if not layer.experts for module in layer.modules]
    return watch_calls(modules, lambda layer, args, kwargs: callback(layer, (*args, *kwargs.values())[0]))
