"""Tracing what flows between a model's units, in a `DryRun`.

Blocks are often no plain chain. A decoder reads the encoder's output, T5 passes on a position bias, and Gemma 4 shares
keys and values. So nothing is assumed: every tensor is labelled with the calls that it derives from.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from .._compat import tree_map_only, version_of
from ..models.dry_run import DryRun, dry_run_modes
from ..models.probing import intercept_calls, tensors_in
from .units import NotStreamableError, Unit, capture_result, deliver_result

_TRACED_TOKENS = 8
_VALUE_READS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__bool__, Tensor.__int__, Tensor.__float__}
_VALUE_READS |= {Tensor.__index__, Tensor.equal, torch.equal}


@dataclass
class UnitCall:
    """One call of a unit, or the model's own code around the units.

    Attributes:
        unit: The module's name.
        needs: The numbers of the earlier calls whose results it depends on.
        weights: The names of the parameters that it reads.
    """

    unit: str
    needs: set[int] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)


class UntraceableError(NotStreamableError):
    """The model does not run on the batch."""


class Dataflow(NamedTuple):
    entry: str  # the module that was called
    calls: list[UnitCall]  # in order
    outside: UnitCall  # it needs what the output depends on
    shared_inputs: list[list[str]]  # the weights that multiply each distinct input


@dry_run_modes()
def trace_dataflow(model: nn.Module, units: Sequence[Unit], batch: Mapping[str, Any], entry: str = "") -> Dataflow:
    """Trace a transformers model, which may be on the meta device, on the first tokens of a batch.

    `entry` names the part that takes the batch, if the whole model does not, as CLIP's text tower.

    Raises:
        NotStreamableError: If the units cannot run one after the other from stored results.
    """
    first_tokens = tree_map_only(Tensor, lambda ids: ids[:, :_TRACED_TOKENS], dict(batch))
    dry_run = DryRun(model, (), first_tokens)
    names = {dry_run.module.get_submodule(unit.name): unit.name for unit in units}
    tracer = _Tracer(names, dry_run.parameters)

    def call_model(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return tracer.call_entry(module.get_submodule(entry) if entry else forward, args, kwargs)

    try:
        with intercept_calls(names, tracer.call_unit), intercept_calls([dry_run.module], call_model):
            inputs = dry_run.run({}, {}).inputs
    except NotStreamableError:
        raise
    except Exception as error:  # each model checks its arguments in its own way
        raise UntraceableError(f"it cannot be traced on text ({type(error).__name__}: {error})") from error
    readers = defaultdict(list)
    for name, rows in inputs.items():
        readers[rows.numpy().tobytes()].append(name)
    return Dataflow(entry, tracer.calls, tracer.outside, list(readers.values()))


class _Tracer(TorchFunctionMode):
    def __init__(self, names: Mapping[nn.Module, str], parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.calls: list[UnitCall] = []
        self.outside = self._current = UnitCall("the model's forward")
        self._names = names
        self._weights = {value.untyped_storage(): name for name, value in parameters.items()}
        # The calls whose results a storage derives from, and the call that wrote it if it is not that call's result.
        self._sources: WeakKeyDictionary[UntypedStorage, set[int]] = WeakKeyDictionary()
        self._writers: WeakKeyDictionary[UntypedStorage, UnitCall] = WeakKeyDictionary()

    def call_entry(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self:
            output = forward(*args, **kwargs)
        logits = getattr(output, "logits", None)
        self.outside.needs = self._read(tensors_in(output if logits is None else logits))
        return output

    def call_unit(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._current is not self.outside:
            return forward(*args, **kwargs)
        self._current = call = UnitCall(self._names[module])
        call.needs = self._read(tensors_in((args, kwargs)))  # even those that it reads only in a longer sequence
        result = capture_result(forward, args, kwargs)
        if kind := _opaque_type(result):
            raise NotStreamableError(f"{call.unit} returns a {kind.__name__}, which cannot be stored")
        result = tree_map_only(Tensor, torch.clone, result)  # so that an argument that it passes on is a result too
        for storage in map(_storage, tensors_in(result)):
            self._writers.pop(storage, None)
            self._sources[storage] = {len(self.calls)}
        self.calls.append(call)
        self._current = self.outside
        return deliver_result(result, args, kwargs)

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [tensor for tensor in tensors_in((args, kwargs)) if tensor.numel()]
        versions = list(map(version_of, inputs))
        result = function(*args, **kwargs or {})
        storages = set(map(_storage, inputs))
        outputs = tensors_in(result)
        written = [tensor for tensor in outputs if tensor.numel() and _storage(tensor) not in storages]
        written += [tensor for tensor, version in zip(inputs, versions, strict=True) if version_of(tensor) != version]
        if not (outputs or written or function in _VALUE_READS):  # only a shape, dtype or device was read
            return result
        changed = [self._weights[storage] for storage in map(_storage, written) if storage in self._weights]
        if changed:
            raise NotStreamableError(f"its forward changes {changed[0]}")
        sources = self._read(inputs)
        if self._current is not self.outside:
            self._current.needs |= sources
            if sources or any(storage in self._weights or storage in self._writers for storage in storages):
                self._writers |= dict.fromkeys(map(_storage, written), self._current)
        elif sources and function in _VALUE_READS:
            raise NotStreamableError(f"its forward branches on what {self.calls[max(sources)].unit} returns")
        elif sources:
            self._sources |= dict.fromkeys(map(_storage, written), sources)
        return result

    def _read(self, tensors: Sequence[Tensor]) -> set[int]:
        """Note that the running code reads these tensors, and return the calls that they derive from."""
        sources = set[int]()
        for storage in map(_storage, tensors):
            writer = self._writers.get(storage, self._current)
            if writer is not self._current:
                raise NotStreamableError(
                    f"{self._current.unit} reads a tensor that {writer.unit} writes but does not return"
                )
            if storage in self._weights:
                self._current.weights.add(self._weights[storage])
            sources |= self._sources.get(storage, set())
        return sources


def _opaque_type(value: Any) -> type | None:
    """The type of something in `value` that is neither a tensor, a scalar nor a plain container."""
    if type(value) in (tuple, list, dict):
        return next(filter(None, map(_opaque_type, value.values() if type(value) is dict else value)), None)
    return None if value is None or isinstance(value, Tensor | int | float | str) else type(value)


def _storage(tensor: Tensor) -> UntypedStorage:
    return torch.func.debug_unwrap(tensor).untyped_storage()  # some attention masks are made under `vmap`
