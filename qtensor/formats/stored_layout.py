"""Converting between a model's state dict and a checkpoint's, in which each expert's projections are 2-D layers.

transformers knows how its families' tensors are renamed, split and stacked, but only for plain tensors. So an int8
weight goes through its conversion as the numbers of its output channels, which then select its codes and scales.
"""

import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..models.experts import find_stacked_experts
from ..models.hf.conversions import Conversion, from_checkpoint, to_checkpoint, unstacks_when_quantized
from ..models.hf.model import is_pretrained
from ..models.module_view import is_conv1d
from ..tensors.base import as_dense
from ..tensors.int8.weight import Int8Weight

EXPERT_LAYER = re.compile(r"(?P<owner>.*\.experts)\.(?P<index>\d+)\.(?P<layer>\w+)")

_STORED_EXPERT = re.compile(r"(?P<owner>.*)\.(?P<index>\d+)\.(?:(?P<layer>\w+)\.)?(?P<tensor>weight|bias)")
_FUSED, _HALVES = "gate_up_proj", ("gate_proj", "up_proj")
_COLUMNS = 2  # of the numbers. Two show whether a conversion cuts or joins input channels.


def to_stored(model: Any, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Name and split some of a model's tensors as a checkpoint stores them. Int8 weights must have no smoothing."""
    floats = {key: value for key, value in state.items() if not isinstance(value, Int8Weight)}
    for key, value in list(floats.items()):
        experts = model.get_submodule(key.rpartition(".")[0])
        if value.ndim == 3 and unstacks_when_quantized(experts):
            transposed = _is_transposed(find_stacked_experts(experts), experts, key)
            floats |= _split_experts(experts, key, floats.pop(key), transposed)
    channels = _Channels({key: value for key, value in state.items() if isinstance(value, Int8Weight)})
    numbers: dict[str, Tensor] = {}
    for key, own in channels.numbers.items():
        if _stays_stacked(model, key):
            numbers |= _split_experts(model.get_submodule(key.rpartition(".")[0]), key, own, not _is_repeated(own))
        else:
            numbers[key] = own
    weights = {key: channels.select(key, own) for key, own in to_checkpoint(model, numbers).items()}
    return to_checkpoint(model, floats) | weights


def group_to_stored(model: Any, state: Mapping[str, Tensor], experts: range) -> dict[str, Tensor]:
    """As `to_stored`, given int8 stacks that hold only these experts. All else is stored with the first group."""
    stacks = int8_stacks(state)
    stored = {} if experts.start else to_stored(model, {key: state[key] for key in state if key not in stacks})
    for key, weight in to_stored(model, stacks).items():
        match: Any = _STORED_EXPERT.fullmatch(key)
        stored[f"{match['owner']}.{experts[int(match['index'])]}{key[match.end('index') :]}"] = weight
    return stored


def int8_stacks(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: value for key, value in state.items() if isinstance(value, Int8Weight) and value.ndim == 3}


def expert_number(key: str) -> int | None:
    """The number in the name of a tensor that belongs to one expert."""
    match = _STORED_EXPERT.fullmatch(key)
    return int(match["index"]) if match else None


def transformers_reads(model: nn.Module, key: str) -> bool:
    """Whether transformers can load this weight from compressed-tensors if it is int8."""
    module = model.get_submodule(key.rpartition(".")[0])
    return not is_conv1d(module) and (not _stays_stacked(model, key) or unstacks_when_quantized(module))


class Source(NamedTuple):
    """Some of a checkpoint's tensors, and the model's tensors that they make."""

    keys: list[str]
    shapes: dict[str, tuple[int, ...]]  # by the model's names
    conversion: Conversion | None  # None for one tensor that is only renamed

    def convert(self, tensors: dict[str, Any]) -> dict[str, Tensor]:
        if self.conversion is None:
            return dict(zip(self.shapes, tensors.values(), strict=True))
        if not all(isinstance(tensor, Int8Weight) for tensor in tensors.values()):
            return self.conversion({key: as_dense(tensor) for key, tensor in tensors.items()})
        channels = _Channels(tensors)
        return {key: channels.select(key, numbers) for key, numbers in self.conversion(channels.numbers).items()}


def find_sources(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> list[Source]:
    """Match a checkpoint's tensors, given by their shapes, to a model's."""
    groups = list(from_checkpoint(model, list(shapes))) if is_pretrained(model) else [([key], key) for key in shapes]
    renamed = {keys[0]: name for keys, name in groups if isinstance(name, str)}
    sources = []
    for keys, conversion in [*groups, *_expert_stacks(model, renamed)]:
        if not isinstance(conversion, str):
            try:
                results = conversion({key: torch.empty(shapes[key], device="meta") for key in keys})
            except (RuntimeError, ValueError) as error:
                raise ValueError(f"{keys[0]} does not fit the tensors that it is joined with: {error}") from error
            sources.append(Source(keys, {name: tuple(value.shape) for name, value in results.items()}, conversion))
    converted = {key for source in sources for key in source.keys}
    return sources + [Source([key], {name: shapes[key]}, None) for key, name in renamed.items() if key not in converted]


def stored_name(model: Any, name: str) -> str:
    """The name of a 2-D layer in a checkpoint. A layer that is stored in several parts keeps its own."""
    weight = model.get_submodule(name).weight
    try:
        [key] = to_checkpoint(model, {f"{name}.weight": weight})
    except ValueError:
        return name
    return key.removesuffix(".weight")


def transpose_conv1d(model: nn.Module, state: dict[str, Tensor]) -> None:
    """Mend the int8 weights of GPT-2's `[in, out]` layers that were read as `[out, in]`, for want of a sign."""
    for name, module in model.named_modules():
        key = f"{name}.weight"
        weight = state.get(key)
        if is_conv1d(module) and isinstance(weight, Int8Weight) and not weight.transposed:
            codes, scale = weight.codes.T.contiguous(), weight.scale
            if len(scale) != len(codes):
                if (scale != scale[0]).any():
                    raise ValueError(f"{key} has a scale for each input channel, which an int8 matmul cannot apply.")
                scale = scale[:1].repeat(len(codes))
            inputs: dict[str, Any] = {"input_scale": weight.input_scale, "zero_point": weight.zero_point}
            state[key] = Int8Weight.from_codes(codes, scale, transposed=True, dtype=weight.dtype, **inputs)


class _Channels:
    """The output channels of some int8 weights, numbered consecutively.

    Attributes:
        numbers: For each weight, its channels' numbers, laid out as the weight is but with two input channels.
    """

    def __init__(self, weights: Mapping[str, Int8Weight]) -> None:
        self._weights = list(weights.values())
        self._starts = [0, *itertools.accumulate(weight.scale.numel() for weight in self._weights)]
        self.numbers: dict[str, Tensor] = {}
        for (key, weight), start in zip(weights.items(), self._starts, strict=False):
            numbers = torch.arange(start, start + weight.scale.numel(), device="cpu").view(*weight.scale.shape, 1)
            numbers = numbers.expand(*weight.scale.shape, _COLUMNS)
            self.numbers[key] = numbers.mT if weight.transposed else numbers

    def select(self, key: str, numbers: Tensor) -> Int8Weight:
        """Build the weight that has these channels. It shares memory with the original if they are consecutive."""
        transposed = not _is_repeated(numbers)
        if transposed and not _is_repeated(numbers.mT):
            raise ValueError(f"{key} is split or joined along its input channels, which int8 cannot be. Skip it.")
        numbers = (numbers.mT if transposed else numbers)[..., 0]
        first, last = (bisect.bisect(self._starts, int(bound)) - 1 for bound in numbers.aminmax())
        weights, rows = self._weights[first : last + 1], numbers.flatten() - self._starts[first]
        index = slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows

        def gather(of_channels: Callable[[Any], Tensor]) -> Tensor:
            parts = [of_channels(weight).flatten(0, weight.ndim - 2) for weight in weights]
            return (torch.cat(parts) if len(parts) > 1 else parts[0])[index].unflatten(0, numbers.shape)

        def of_input(name: str) -> Tensor:
            return gather(
                lambda weight: getattr(weight, name).view(*weight.scale.shape[:-1], 1).expand_as(weight.scale)
            )

        inputs: dict[str, Any] = {}  # layers that are joined but differ in their input's scale get per-token scales
        if all(weight.is_static for weight in weights):
            found = {name: of_input(name) for name in ("input_scale", "zero_point")}
            if all((values == values[..., :1]).all() for values in found.values()):
                inputs = {name: values[..., 0] for name, values in found.items()}
        codes, scale = gather(lambda weight: weight.codes), gather(lambda weight: weight.scale)
        return Int8Weight.from_codes(codes, scale, transposed=transposed, dtype=weights[0].dtype, **inputs)


def _is_repeated(numbers: Tensor) -> bool:
    return numbers.shape[-1] == _COLUMNS and torch.equal(numbers[..., 0], numbers[..., 1])


def _is_interleaved(experts: nn.Module) -> bool:
    """Whether gate and up channels alternate, as in GPT-OSS."""
    return not getattr(experts, "is_concatenated", True)


def _is_transposed(found: Mapping[tuple[nn.Module, str], Any], experts: nn.Module, key: str) -> bool:
    """Whether a stack is `[experts, in, out]`, given the result of `find_stacked_experts`."""
    stacked = found.get((experts, key.rpartition(".")[2]))
    return isinstance(stacked, tuple) and stacked[0].weights[stacked[1]].transposed


def _stays_stacked(model: nn.Module, key: str) -> bool:
    """Whether this is a stack of experts that the family's float checkpoints store as one tensor."""
    weight = model.get_parameter(key)
    return weight.ndim == 3 and any(part.ndim == 3 for part in to_checkpoint(model, {key: weight}).values())


def _split_experts(experts: nn.Module, key: str, stack: Tensor, transposed: bool) -> dict[str, Tensor]:
    """Split a stack that would stay one tensor, since vLLM reads int8 experts one by one.

    It wants interleaved experts as the model lays them out, and all others as `[out, in]` with gate and up apart.
    """
    owner, _, attribute = key.rpartition(".")
    parts = {"weight" if attribute == "weight" else f"{attribute}.weight": stack}
    if not _is_interleaved(experts):
        names = [f"{half}.weight" for half in _HALVES] if attribute == _FUSED else list(parts)
        parts = dict(zip(names, (stack.mT if transposed else stack).chunk(len(names), dim=1), strict=True))
    return {f"{owner}.{index}.{name}": own for name, part in parts.items() for index, own in enumerate(part)}


def _expert_stacks(model: nn.Module, renamed: dict[str, str]) -> Iterator[tuple[list[str], Conversion]]:
    """Group the experts that are stored one by one although transformers expects them stacked."""
    own = dict(model.named_parameters())
    groups: dict[str, dict[tuple[int, bool], str]] = defaultdict(dict)
    for key, name in renamed.items():
        if name not in own and (match := _STORED_EXPERT.fullmatch(name)):
            owner, layer = match["owner"], match["layer"] or "weight"
            attribute = _FUSED if layer in _HALVES and f"{owner}.{_FUSED}" in own else layer
            target = f"{owner}.{attribute}_bias" if match["tensor"] == "bias" else f"{owner}.{attribute}"
            if target in own:
                groups[target][int(match["index"]), layer == _HALVES[1]] = key
    found = find_stacked_experts(model) if groups else {}
    for target, keys in groups.items():
        experts, count = model.get_submodule(target.rpartition(".")[0]), len(own[target])
        parts = len({half for _, half in keys})
        if len(keys) != count * parts or max(keys)[0] >= count:
            raise ValueError(f"The checkpoint does not have exactly {count} experts for {target}. Check its config.")
        ordered, transposed = [key for _, key in sorted(keys.items())], _is_transposed(found, experts, target)
        yield ordered, partial(_stack, target, parts, _is_interleaved(experts), transposed)


def _stack(key: str, each: int, interleaved: bool, transposed: bool, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stack biases, `[out, in]` weights or the numbers of int8 ones. Each expert has `each` parts, in a row."""
    upright = [part if part.is_floating_point() or _is_repeated(part) else part.T for part in parts.values()]
    halves = torch.stack(upright).unflatten(0, (-1, each))
    joined = (halves.transpose(1, 2) if interleaved else halves).flatten(1, 2)
    return {key: joined.mT.contiguous() if transposed else joined}
