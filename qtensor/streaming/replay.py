"""Running one step of a model through the model's own `forward`.

The calls of earlier steps return their stored results, and the first call of a later step ends the forward. So the
model itself makes each block's masks, rotary tables and other arguments, and only one batch is in memory at a time.
"""

import contextlib
import hashlib
import io
import zipfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .._compat import tree_map_only
from ..io.safetensors_reader import TensorSpec
from ..models.meta_model import placeholder
from ..models.probing import intercept_calls, tensors_in
from .schedule import Schedule, Step
from .units import CallResult, capture_result, deliver_result


class BatchArchive(zipfile.ZipFile):
    """A file that holds one value for each batch."""

    def put(self, batch: str, value: Any) -> None:
        buffer = io.BytesIO()
        torch.save(value, buffer)
        self.writestr(batch, buffer.getbuffer())

    def get(self, batch: str, device: torch.device) -> Any:
        return torch.load(io.BytesIO(self.read(batch)), device, weights_only=True)


def _batch_name(batch: Any) -> str:
    """A name that depends only on the values of a batch's tensors."""
    return hashlib.sha256(repr([tensor.tolist() for tensor in tensors_in(batch)]).encode()).hexdigest()


class _StepEnd(BaseException):
    """Leaves the model's forward. It is no Exception, so that no handler in the model catches it."""


class Replay:
    """Makes calls of a model run one step. The first call on each batch stores the results that later steps need.

    The model then returns None, unless the step is the last.

    Attributes:
        meta_results: The result of each call so far, by its number and its batch's shapes, on the meta device.
    """

    def __init__(
        self, model: nn.Module, schedule: Schedule, path_of: Callable[[int], Path], device: torch.device
    ) -> None:
        self.meta_results: dict[tuple[int, str], CallResult] = {}
        self._model, self._path_of, self._device = model.get_submodule(schedule.entry), path_of, device
        self._names = {model.get_submodule(unit.name): unit.name for unit in schedule.units}
        self._order = [model.get_submodule(name) for name in schedule.calls]
        self._placeholders: dict[TensorSpec, Tensor] = {}
        self._stand_ins: dict[tuple[int, str], CallResult] = {}  # `meta_results`, of placeholders
        self._archives: dict[int, BatchArchive] = {}
        self._calls = range(0)  # of the running step
        self._batch = self._shapes = ""
        self._next = 0  # the number of the next call
        self._is_inside = False
        self._finished: set[str] = set()

    @contextlib.contextmanager
    def running(self, step: Step, stored: Collection[int]) -> Iterator[None]:
        """Run `step` whenever the model is called, and store the results of those of its calls that are in `stored`."""
        modes = dict.fromkeys(step.needs, "r") | {number: "w" for number in step.calls if number in stored}
        with contextlib.ExitStack() as stack:
            self._calls = step.calls
            self._finished.clear()
            self._archives = {
                number: stack.enter_context(BatchArchive(self._path_of(number), mode))  # type: ignore[call-overload]
                for number, mode in modes.items()
            }
            stack.enter_context(intercept_calls(self._names, self._call_unit))
            stack.enter_context(intercept_calls([self._model], self._call_model))
            yield

    def _call_model(self, _: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._batch = _batch_name((args, kwargs))
        self._shapes = repr([tuple(tensor.shape) for tensor in tensors_in((args, kwargs))])
        self._next = 0
        self._is_inside = False
        try:
            output = forward(*args, **kwargs)
        except _StepEnd:
            output = None
        else:
            self._check_order(None)
        self._finished.add(self._batch)
        return output

    def _call_unit(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._is_inside:
            return forward(*args, **kwargs)
        self._check_order(module)
        number = self._next
        self._next += 1
        if number >= self._calls.stop:
            raise _StepEnd
        if number < self._calls.start:
            return deliver_result(self._earlier_result(number), args, kwargs)
        self._check_arguments(module, (args, kwargs))
        self._is_inside = True
        result = capture_result(forward, args, kwargs)
        self._is_inside = False
        if (number, self._shapes) not in self.meta_results:
            on_meta = tree_map_only(Tensor, lambda x: torch.empty_like(x, device="meta"), result)
            self.meta_results[number, self._shapes] = on_meta
        if number in self._archives and self._batch not in self._finished:
            self._archives[number].put(self._batch, result)
        return result[0]

    def _earlier_result(self, number: int) -> CallResult:
        if number in self._archives:
            return self._archives[number].get(self._batch, self._device)
        key = number, self._shapes
        result = self._stand_ins.get(key) or tree_map_only(Tensor, self._placeholder, self.meta_results[key])
        if isinstance(result[0], Tensor):  # the model may change a container
            self._stand_ins[key] = result
        return result

    def _placeholder(self, like: Tensor) -> Tensor:
        spec = TensorSpec.of(like)
        if spec not in self._placeholders:
            self._placeholders[spec] = placeholder(spec.shape, spec.dtype, self._device)
        return self._placeholders[spec]

    def _check_arguments(self, module: nn.Module, arguments: Any) -> None:
        """The trace had a few tokens. With more, a block may be given a result that was not kept."""
        placeholders = {each.untyped_storage() for each in self._placeholders.values()}
        if any(tensor.untyped_storage() in placeholders for tensor in tensors_in(arguments)):
            raise ValueError(f"What {self._names[module]} is given depends on the input's length. Add --in-memory.")

    def _check_order(self, module: nn.Module | None) -> None:
        expected = self._order[self._next] if self._next < len(self._order) else None
        if module is not expected:
            found, traced = (self._names.get(each, "nothing") for each in (module, expected))  # type: ignore[arg-type]
            raise ValueError(
                f"The model's order of blocks depends on its input: it called {found} in place of {traced}. "
                "Add --in-memory."
            )
