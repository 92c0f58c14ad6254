"""A model on the meta device, which holds some of its weights for a while."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import own_buffers, own_parameters
from ..io.safetensors_reader import TensorSpec
from .hf.loading import locate_tensor


class MetaModel:
    """A model whose state is on the meta device. A tensor's *key* is the first of its names in the state dict.

    Attributes:
        model: The transformers model.
        keys: The key of each name. Tied weights have one key.
        names: The names of each key.
        specs: The dtype and shape of each key.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        state = model.state_dict(keep_vars=True)
        first: dict[int, str] = {}
        self.keys = {name: first.setdefault(id(tensor), name) for name, tensor in state.items()}
        self.specs = {key: TensorSpec.of(state[key]) for key in first.values()}
        self.names: dict[str, list[str]] = defaultdict(list)
        for name, key in self.keys.items():
            self.names[key].append(name)

    def state(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that the model has now for these keys, on the CPU and under all of their names."""
        tensors = {key: getattr(*locate_tensor(self.model, key)).detach().cpu() for key in keys}
        return {name: tensor for key, tensor in tensors.items() for name in self.names[key]}

    @contextlib.contextmanager
    def holding(self, state: Mapping[str, Tensor]) -> Iterator[None]:
        """Put tensors in the model, by name, until the context exits. A name that it lacks becomes a buffer."""
        parameters: dict[int, nn.Parameter] = {}
        with contextlib.ExitStack() as undo:
            for name, tensor in state.items():
                module, attribute = locate_tensor(self.model, name)
                table = own_buffers(module)
                if attribute in own_parameters(module):
                    table = own_parameters(module)
                    tensor = parameters.setdefault(id(tensor), nn.Parameter(tensor, requires_grad=False))
                if attribute in table:
                    undo.callback(table.__setitem__, attribute, table[attribute])
                else:
                    undo.callback(table.pop, attribute)
                table[attribute] = tensor
            yield

    def runnable(self, device: torch.device) -> contextlib.AbstractContextManager[None]:
        """Fill the model with placeholders on `device` that take no memory."""
        computed = self.model.named_non_persistent_buffers(remove_duplicate=False)  # such as rotary frequencies
        state = {name: buffer.to(device) for name, buffer in computed}
        for key, spec in self.specs.items():
            state |= dict.fromkeys(self.names[key], placeholder((), spec.dtype, device).expand(spec.shape))
        return self.holding(state)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A tensor that must not be read. It is NaN, so that a use cannot go unnoticed."""
    return torch.full(shape, math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device)
