"""A model whose weights stay in its folder, and passes over it that hold one step's weights at a time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..formats.detection import open_model
from ..formats.inventory import Inventory
from ..formats.reader import FolderReader
from ..io.folders import CONFIG, DAMAGE_HINT
from ..io.resident_memory import return_freed_memory
from ..io.safetensors_reader import TensorSpec
from ..models.expert_groups import LazyStack
from ..models.hf.loading import locate_tensor
from ..models.hf.model import empty_model, unsaved_tensors
from ..models.meta_model import MetaModel, placeholder
from ..tensors.int8.weight import Int8Weight
from .journal import Journal
from .large_experts import ExpertRunner
from .progress import BlockProgress
from .replay import Replay
from .schedule import Schedule, Step

T = TypeVar("T")


class StreamedModel:
    """A transformers model on the meta device, and its folder.

    The constructor raises if that lacks a tensor, or has one that cannot be carried. `is_cast` is for the `inventory`.
    """

    def __init__(self, model: Any, reader: FolderReader, device: torch.device, *, is_cast: bool = False) -> None:
        self.model, self.reader, self.device = model, reader, device
        self._stored = set(reader.stored_names(model))
        self._computed = {name: each for name, each in unsaved_tensors(model).items() if name not in self._stored}
        self._untie()
        self.meta_model = MetaModel(model)
        reader.check_convertible()
        self.inventory = Inventory(model, reader, is_cast=is_cast)
        self._cache_scales = reader.attention_scales()
        self._experts: ExpertRunner | None = None  # of the running step

    def state(self, keys: Collection[str]) -> dict[str, Tensor]:
        """The tensors that the model holds now for these keys, with the folder's cache scales of their modules."""
        state = self.meta_model.state(keys)
        for name, scale in self._cache_scales.items():
            if any(key.startswith(f"{name.rpartition('.')[0]}.") for key in keys):
                state[name] = scale
        return state

    def open_written(self, folder: Path) -> "StreamedModel":
        """Open a model folder that was made from this one."""
        reader = open_model(folder)
        return StreamedModel(empty_model(folder, reader.dtype, kind=type(self.model)), reader, self.device)

    def for_each_step(self, schedule: Schedule, journal: Journal, task: str, work: Callable[[Step], T]) -> list[T]:
        """Call `work` on each step that the journal has no result for, and return the results of all.

        During the call the model holds that step's weights, and calling the model runs that step.

        Args:
            schedule: The steps.
            journal: It keeps the results, which `torch.load(weights_only=True)` must accept, and the activations.
            task: What this pass does, for the progress bar and for the journal's names.
            work: It must call the model on every batch that a later step will be given.
        """

        def path_of(call: int) -> Path:
            return journal.folder / f"{task}-call-{call}.zip"

        def run(number: int, step: Step) -> tuple[T, dict[Any, Any]]:
            needed = schedule.needed_after(number)
            with self._holding(step, schedule.entry, journal.folder), replay.running(step, needed):
                result = work(step)
            journal.discard(map(path_of, step.needs - needed))
            return result, {key: value for key, value in replay.meta_results.items() if key[0] in step.calls}

        replay = Replay(self.model, schedule, path_of, self.device)
        results = []
        is_done = [journal.is_done(f"{task}-{number}") for number in range(len(schedule.steps))]
        blocks = [done for step, done in zip(schedule.steps, is_done, strict=True) if step.is_block]
        with contextlib.ExitStack() as stack:
            if schedule.calls and not all(is_done):
                stack.enter_context(self.loaded(schedule.resident))
            progress = stack.enter_context(BlockProgress(task.capitalize(), sum(blocks), len(blocks)))
            for number, step in enumerate(schedule.steps):
                result, meta_results = journal.run(f"{task}-{number}", functools.partial(run, number, step))
                results.append(result)
                replay.meta_results |= meta_results
                if step.is_block and not is_done[number]:
                    progress.advance()
        return results

    def prefetch(self, run: Callable[[], object]) -> None:
        """Get ready for the calls of the model that `run` makes, if the running step's experts are read in groups."""
        if self._experts:
            self._experts.prefetch(run)

    @contextlib.contextmanager
    def _holding(self, step: Step, entry: str, scratch: Path) -> Iterator[None]:
        grouping = step.grouping
        if grouping is None:
            with self.meta_model.holding(self.read(step.reads)):
                yield
            return
        state = self.read(key for key in step.reads if key not in grouping.stacks)
        for key in grouping.stacks:
            dtype, shape = self.meta_model.specs[key]
            like = placeholder((), dtype, self.device).expand(shape)
            state[key] = LazyStack(like, grouping.groups, functools.partial(self._read_experts, key))
        self._experts = ExpertRunner(
            self.model.get_submodule(entry), self.model.get_submodule(grouping.module), scratch
        )
        with self.meta_model.holding(state), self._experts.running():
            yield
        self._experts = None

    def _read_experts(self, key: str, group: range) -> Tensor:
        return_freed_memory()
        dtype, (_, *matrix) = self.meta_model.specs[key]
        expected = torch.empty(len(group), *matrix, dtype=dtype, device="meta")
        with self.meta_model.holding({key: expected}):  # transformers transposes a stack whose shape is not the model's
            tensor = self.reader.read_experts(self.model, key, group)
        self._check(key, tensor, TensorSpec.of(expected))
        return tensor.to(self.device)

    @contextlib.contextmanager
    def loaded(self, keys: Iterable[str] | None = None) -> Iterator[None]:
        """Make the model runnable on the device, with these of its tensors, by default all."""
        scales = {name: scale.to(self.device) for name, scale in self._cache_scales.items()}
        state = self.read(self.meta_model.specs if keys is None else keys) | scales
        with self.meta_model.runnable(self.device), self.meta_model.holding(state):
            yield

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Read tensors onto the device, under all of their names."""
        chosen = {key: next(filter(self._stored.__contains__, self.meta_model.names[key]), key) for key in keys}
        names = [name for name in chosen.values() if name not in self._computed]
        stored = self._computed | self.reader.read(self.model, names)
        state: dict[str, Tensor] = {}
        for key, name in chosen.items():
            tensor = stored.pop(name)
            self._check(key, tensor, self.meta_model.specs[key])
            state |= dict.fromkeys(self.meta_model.names[key], tensor.to(self.device))
        return state

    def _check(self, key: str, tensor: Tensor, expected: TensorSpec) -> None:
        folder = self.reader.folder
        if tensor.shape != expected.shape:
            raise ValueError(
                f"{key} in {folder} is {TensorSpec.of(tensor)}, where {CONFIG} calls for {expected}. {DAMAGE_HINT}"
            )
        is_float = tensor.is_floating_point() and not isinstance(tensor, Int8Weight)
        if is_float and tensor.numel() and tensor.amax().isnan():
            raise ValueError(f"{key} in {folder} has NaN before it is quantized. {DAMAGE_HINT}")

    def _untie(self) -> None:
        """Untie weights that the config ties but the folder stores with different values, as transformers does."""
        for names in MetaModel(self.model).names.values():
            stored = [name for name in names if name in self._stored]
            if len(stored) < 2:
                continue
            (_, first), *others = self.reader.read(self.model, stored).items()
            for name, tensor in others:
                if type(tensor) is not Tensor or type(first) is not Tensor or not tensor.equal(first):
                    untied = nn.Parameter(torch.empty_like(self.model.get_parameter(name)))
                    setattr(*locate_tensor(self.model, name), untied)
