"""Running a model on calibration batches, and watching the inputs of its layers."""

import contextlib
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from tqdm.auto import tqdm

from ..._compat import tree_leaves, tree_map_only
from ...models.experts import stand_in
from ...models.module_view import unwrap
from ...models.offloading import execution_device, is_offloaded, stored_value
from ..selection import LinearLayer

RECENT_BATCHES = 2
_TOKEN_MASKS = ("attention_mask", "decoder_attention_mask")  # as in transformers: zero for padding
_PADDING_MASKS = ("src_key_padding_mask", "tgt_key_padding_mask", "key_padding_mask", "padding_mask")  # zero for tokens


class Batch(NamedTuple):
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def sequences(self) -> int:
        """The size of dim 0 if all tensors agree on it, so that it can be taken for the batch dimension. Else 0."""
        tensors = [leaf for leaf in tree_leaves(self) if isinstance(leaf, Tensor)]
        sizes = {
            len(tensor) if type(tensor) is Tensor and tensor.ndim and not tensor.is_nested else 0 for tensor in tensors
        }
        return sizes.pop() if len(sizes) == 1 and tensors[0].ndim > 1 else 0

    def select(self, sequences: slice) -> "Batch":
        return tree_map_only(Tensor, lambda tensor: tensor[sequences], self)


class ModelRunner:
    """Calls a model on batches, and tracks which tokens of the current batch are padding.

    The stages of calibration reach the model only through this. With `replay`, it keeps a generator's batches
    for a second pass.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Any], *, replay: bool = False) -> None:
        self.recent: deque[Batch] = deque(maxlen=RECENT_BATCHES)
        self.batch_count = 0
        self.model, self._batches = model, batches
        self._kept: list[Batch] | None = [] if replay and isinstance(batches, Iterator) else None
        self._masks: list[Tensor] = []
        self._callbacks: list[Callable[[], None]] = []

    @property
    def held_out(self) -> list[Batch]:
        """The batches that the result is checked on: the last of two or more, and the last two of six or more."""
        return list(self.recent)[-1 if self.batch_count < 6 else -2 :] if self.batch_count > 1 else []

    @contextlib.contextmanager
    def after_each_batch(self, callback: Callable[[], None]) -> Iterator[None]:
        self._callbacks.append(callback)
        try:
            yield
        finally:
            self._callbacks.remove(callback)

    def run(self, description: str) -> None:
        """Make one pass over all batches, with a progress bar."""
        total = self.batch_count or (len(self._batches) if hasattr(self._batches, "__len__") else None)  # type: ignore[arg-type]
        self.call(progress(self._kept or self._read(), description, total, unit="batch"))

    def call(
        self, batches: Iterable[Batch], on_output: Callable[[Any], None] = lambda output: None, *, grad: bool = False
    ) -> None:
        """Call the model on these batches, eagerly and in eval mode, and then restore each module's mode."""
        device = execution_device(self.model)
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.set_grad_enabled(grad), torch.compiler.set_stance("force_eager"):
                for batch in batches:
                    args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), batch)
                    self._masks = self._find_masks(args, kwargs)
                    on_output(self.model(*args, **kwargs))
                    for callback in self._callbacks:
                        callback()
        finally:
            for module, training in modes.items():
                module.training = training

    def token_rows(self, x: Tensor) -> Tensor:
        """Return an activation as a `[tokens, channels]` matrix without padding, gathered if it is a DTensor."""
        if (x := gathered(x)).is_nested:
            return torch.cat([part.reshape(-1, part.shape[-1]) for part in x.unbind()])
        rows, mask = x.reshape(-1, x.shape[-1]), self.token_mask(x.shape[:-1])
        return rows if mask is None else rows[mask.to(x.device)]

    def token_mask(self, tokens: torch.Size) -> Tensor | None:
        """Which of an activation's rows are not padding, given its leading dimensions. None if no mask fits them."""
        masks = [mask for mask in self._masks if tokens in (mask.shape, (mask.numel(),))]
        masks = masks or [mask.T for mask in self._masks if tokens == mask.T.shape]
        # An encoder's and a decoder's masks may have the same shape. Then only what both mark as padding is dropped.
        return torch.stack([mask.flatten() for mask in masks]).any(dim=0) if masks else None

    def _read(self) -> Iterator[Batch]:
        self.batch_count = 0
        for item in self._batches:
            batch = _arguments(item, self.batch_count)
            if isinstance(self._batches, Iterator):  # a generator may refill the same tensors
                batch = tree_map_only(Tensor, torch.clone, batch)
            self.batch_count += 1
            self.recent.append(batch)
            if self._kept is not None:
                self._kept.append(batch)
            yield batch

    def _find_masks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        forward = unwrap(self.model, any_wrapper=True).forward  # wrappers hide the signature
        named = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
        return [
            mask != 0 if name in _TOKEN_MASKS else mask == 0
            for name, mask in named.items()
            if name in _TOKEN_MASKS + _PADDING_MASKS and isinstance(mask, Tensor) and mask.ndim == 2
        ]


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def whole_stand_in(module: nn.Module) -> nn.Module:
    """Copy a module without hooks, and with its tensors gathered from all ranks, or loaded if they are offloaded."""
    loaded = {
        id(tensor): stored_value(owner, name).to(execution_device(module))
        for owner in module.modules()
        for name, tensor in (*owner.named_parameters(recurse=False), *owner.named_buffers(recurse=False))
        if is_offloaded(owner, name)
    }
    return stand_in(module, lambda tensor: gathered(loaded.get(id(tensor), tensor)))


def evenly_spaced(rows: Tensor, most: int) -> Tensor:
    return rows[:: max(1, -(-len(rows) // most))]


def progress(items: Iterable[Any], description: str, total: int | None = None, unit: str = "it") -> Iterable[Any]:
    """Show a progress bar, on rank 0 only, and only on a terminal."""
    is_quiet = torch.distributed.is_initialized() and torch.distributed.get_rank() > 0
    return tqdm(items, description, total, leave=False, unit=unit, disable=is_quiet or None)


def _arguments(batch: Any, index: int) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, Mapping):
        return Batch((), dict(batch))
    if isinstance(batch, tuple | list) and not any(isinstance(item, str) for item in batch):
        return Batch(tuple(batch), {})
    if isinstance(batch, Tensor):
        return Batch((batch,), {})
    raise TypeError(
        f"Calibration batch {index} is a {type(batch).__name__}, and must be a tensor, or a tuple or dict of the "
        "model's arguments. Text needs to be tokenized first."
    )


@contextlib.contextmanager
def watch_inputs(layers: Iterable[LinearLayer], callback: Callable[[LinearLayer, Tensor], None]) -> Iterator[None]:
    """Call `callback(layer, input)` before each forward call of these layers, stacked experts aside."""

    def hook(layer: LinearLayer, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        callback(layer, args[0] if args else next(iter(kwargs.values())))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            for module in () if layer.experts else layer.modules:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(hook, layer), with_kwargs=True))
        yield
