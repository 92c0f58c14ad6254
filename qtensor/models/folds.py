"""Finding the layers that can absorb the smoothing of each matmul's input, by experiment in a `DryRun`.

A fold holds if multiplying a producer's output channels multiplies the input channels of some weights alike, and
changes nothing else. Dividing those weights by the same factors then leaves the module's function as it was.

1. A backward pass tells, for all producers at once, which of their channels do nothing but scale an input's channels.
2. Giving each such channel a factor of its own shows which weights read it, and where.
3. Fresh factors, large enough to reach any clamp, prove all folds together. Those that fail are found by bisection.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .dry_run import DryRun, Trace, dry_run_modes
from .module_view import output_head

_TOKENS = range(3, 11)  # past the usual special ones
_SEQUENCES_FOR_ALL_EXPERTS = 128
_NORM_OFFSETS = (0.0, 1.0)
_POWERS = (1, 2)
_TOLERANCE = 1e-4
_BACKWARD_PASSES = 3  # so that no channel passes by chance
_PROOF_EXPONENTS = (-2, 14)


class Fold(NamedTuple):
    """An input, the weights that read it, and the parameter that can scale its channels. Names are of parameters.

    Attributes:
        producer: A norm's weight, or the weight of a linear layer or of experts.
        readers: Every weight that reads the input, with its input dimension: -1 or -2.
        channels: The producer's output channel for each channel of the input. Grouped-query attention repeats them.
        bias: The producer's bias, if it has one.
        offset: What a norm adds to its weight before it multiplies.
        output_dim: The dimension of the producer that has its output channels: -1 or -2.
        power: The input is scaled by this power of the producer's factors: 2 behind a squared ReLU.
    """

    producer: str
    readers: dict[str, int]
    channels: Tensor
    bias: str | None = None
    offset: float = 0.0
    output_dim: int = -1
    power: int = 1


@torch.inference_mode(False)
@dry_run_modes()
def find_folds(module: nn.Module, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None) -> list[Fold]:
    """Find and prove the folds of a model, or of a part of one. No weight is read, and nothing is changed.

    Args:
        module: A module on any device, in any dtype, quantized or not.
        args: Positional arguments to call it with. A few tokens suffice, and are the default for a language model.
        kwargs: Keyword arguments to call it with. They must not hold a KV cache.

    Returns:
        The folds. No weight is a reader in two of them.

    Raises:
        ValueError: If the module cannot run on the CPU with these arguments.
    """
    if args or kwargs:
        search = _Search(module, args, kwargs or {})
    else:
        tokens = _some_tokens(module)
        search = _Search(module, (), {"input_ids": tokens})
        if search.misses_experts():
            search = _Search(module, (), {"input_ids": tokens.repeat(_SEQUENCES_FOR_ALL_EXPERTS, 1)})
    proved = search.proved([fold for fold in search.hypotheses() if not search.may_miss_readers(fold)])
    folds = []
    taken: set[str] = set()
    for fold in sorted(proved, key=lambda fold: -len(fold.channels.unique())):  # the most freedom for smoothing
        if taken.isdisjoint(fold.readers):
            folds.append(fold)
            taken.update(fold.readers)
    return folds


def _some_tokens(model: nn.Module) -> Tensor:
    vocabulary = getattr(getattr(model, "config", None), "vocab_size", None) or _TOKENS.stop
    return torch.tensor([_TOKENS], device="cpu") % vocabulary


class _Search:
    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._dry_run = dry_run = DryRun(module, tuple(args), kwargs)
        self._generator = torch.Generator().manual_seed(0)
        try:
            self._baseline = dry_run.run({}, {})
        except Exception as error:  # each model checks its arguments in its own way
            raise ValueError(
                f"A copy of {type(module).__name__} cannot run on the CPU, so it is unknown what its smoothing can be "
                f"folded into: {error!r}"
            ) from error
        self._weights = {name: dim for name, dim in dry_run.input_dims.items() if name not in dry_run.opaque}
        used = dry_run.input_dims.keys() | dry_run.opaque
        self._unused = [name for name, value in dry_run.parameters.items() if value.ndim > 1 and name not in used]
        head = output_head(module)
        self._head = {f"{name}.weight" for name, layer in module.named_modules() if layer is head}

    def misses_experts(self) -> bool:
        """Whether no token reached some experts that are modules of their own."""
        used = {re.sub(r"\d+", "", name) for name in self._weights}
        return any(re.sub(r"\d+", "", name) in used for name in self._unused)

    def may_miss_readers(self, fold: Fold) -> bool:
        """Whether a weight beside the fold's did not run, and could read the same input, as another modality's may."""
        paths = [name.split(".")[:-1] for name in (fold.producer, *fold.readers)]
        shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
        parent = "".join(f"{parts[0]}." for parts in shared)
        shapes = (self._dry_run.parameters[name].shape for name in self._unused if name.startswith(parent))
        return fold.readers.keys() != self._head and any(len(fold.channels) in shape[-2:] for shape in shapes)

    def hypotheses(self) -> Iterator[Fold]:
        """Yield the folds that one experiment suggests. Each run tries one producer in every block."""
        by_depth: dict[int, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for fold, mask in self._scaling_channels():
            block = _block_of(fold.producer)
            factors = torch.ones(len(mask))
            # No factor is the square of another, so the power is never in doubt.
            factors[mask] = torch.logspace(1.5, 2.9, int(mask.sum()), base=2)
            by_depth[block.count(".")][block].append((fold, factors))
        for blocks in by_depth.values():
            for row in itertools.zip_longest(*blocks.values()):
                trials = [trial for trial in row if trial is not None]
                changed: dict[str, dict[str, Tensor]] = defaultdict(dict)
                for name, x in self._run(trials).inputs.items():
                    if not _agree(x, self._baseline.inputs.get(name)):
                        for block in _blocks_around(name):
                            changed[block][name] = x
                found = (self._explain(fold, factors, changed[_block_of(fold.producer)]) for fold, factors in trials)
                yield from filter(None, found)

    def proved(self, folds: list[Fold]) -> list[Fold]:
        if not folds or self._hold(folds):
            return folds
        half = len(folds) // 2
        return self.proved(folds[:half]) + self.proved(folds[half:]) if half else []

    def _producers(self) -> Iterator[Fold]:
        """Yield a fold without readers for each parameter that might scale an input."""
        parameters = self._dry_run.parameters
        for name, value in parameters.items():
            biases = (name.removesuffix("weight") + "bias", f"{name}_bias")
            fold = Fold(name, {}, torch.arange(0), next((key for key in biases if key in parameters), None))
            if name in self._weights:
                variants = [fold._replace(output_dim=-3 - self._weights[name])]
            else:
                is_norm = value.ndim == 1 and name.endswith("weight")
                variants = [fold._replace(offset=offset) for offset in _NORM_OFFSETS] if is_norm else []
            bias = parameters.get(fold.bias or "")
            yield from (each for each in variants if bias is None or bias.shape[-1:] == (self._width(each),))

    def _scaling_channels(self) -> Iterator[tuple[Fold, Tensor]]:
        """Yield each producer that has some, with a mask of the channels that scale input channels and do no more."""
        trials = [(fold, torch.ones(self._width(fold), requires_grad=True)) for fold in self._producers()]
        with torch.enable_grad():
            trace = self._run(trials)
            inputs = [x for x in trace.inputs.values() if x.requires_grad]
            outputs = [y.reshape(-1, *y.shape[-1:]) for y in trace.outputs if y.requires_grad]
        if not inputs:
            return

        def gradients(tensors: list[Tensor], cotangents: list[Tensor]) -> tuple[Tensor, ...]:
            gains = [gain for _, gain in trials]
            return torch.autograd.grad(tensors, gains, cotangents, retain_graph=True, materialize_grads=True)

        # Along each input channel, the gradient counts the channels that are scaled. Across it, scaling shows nothing.
        masks = [count > 0.5 for count in gradients(inputs, [x / _norms(x).square() for x in inputs])]
        for _ in range(_BACKWARD_PASSES):
            cotangents = [self._noise(x, orthogonal=True) for x in inputs] + [self._noise(y) for y in outputs]
            for mask, other_effects in zip(masks, gradients(inputs + outputs, cotangents), strict=True):
                mask &= other_effects.abs() < _TOLERANCE
        yield from ((fold, mask) for (fold, _), mask in zip(trials, masks, strict=True) if mask.any())

    def _noise(self, x: Tensor, *, orthogonal: bool = False) -> Tensor:
        noise = torch.randn(x.shape, generator=self._generator)
        if orthogonal:
            unit = x / _norms(x)
            noise = noise - unit * (noise * unit).sum(0)
        return noise / _norms(x)

    def _explain(self, fold: Fold, factors: Tensor, changed: dict[str, Tensor]) -> Fold | None:
        """Complete the fold, if every changed input has had each channel multiplied by the same one of `factors`."""
        if not changed or not changed.keys() <= self._weights.keys():
            return None
        producer, *readers = (self._dry_run.parameters[name] for name in (fold.producer, *changed))
        pairs = [(self._baseline.inputs[name], x) for name, x in changed.items()]
        if any(old.shape != new.shape or new.shape[1] != pairs[0][0].shape[1] for old, new in pairs):
            return None
        if producer.ndim > 2 and any(reader.shape[:-2] != producer.shape[:-2] for reader in readers):
            return None
        before, after = (x.double() for x in pairs[0])
        ratios = (before * after).sum(0) / before.square().sum(0)
        ordered, order = factors.double().sort()
        if not ratios.isfinite().all():  # a channel that was always zero proves nothing
            return None
        for power in _POWERS if producer.ndim > 1 else (1,):
            channels = order[torch.bucketize(ratios ** (1 / power), (ordered[1:] + ordered[:-1]) / 2)]
            scaled = factors[channels] ** power
            if (scaled != 1).all() and all(_agree(new / scaled, old) for old, new in pairs):
                input_dims = {name: self._weights[name] for name in changed}
                return fold._replace(readers=input_dims, channels=channels, power=power)
        return None

    def _hold(self, folds: list[Fold]) -> bool:
        trials = []
        expected: dict[str, Tensor] = {}
        for fold in folds:
            factors = torch.ones(self._width(fold))
            exponents = torch.empty(len(factors)).uniform_(*_PROOF_EXPONENTS, generator=self._generator)
            factors[fold.channels] = exponents.exp2()[fold.channels]
            trials.append((fold, factors))
            expected |= {name: expected.get(name, 1) * factors[fold.channels] ** fold.power for name in fold.readers}
        inputs, outputs = self._run(trials)
        if inputs.keys() != self._baseline.inputs.keys():
            return False
        pairs = [(x / expected.get(name, 1), self._baseline.inputs[name]) for name, x in inputs.items()]
        return all(_agree(*pair) for pair in [*pairs, *zip(outputs, self._baseline.outputs, strict=True)])

    def _run(self, trials: Sequence[tuple[Fold, Tensor]]) -> Trace:
        """Run with each fold's producer changed so as to multiply its output channels by the given factors."""
        parameters = dict(self._dry_run.parameters)
        gains: dict[str, Tensor] = {}
        for fold, factors in trials:
            if fold.producer in self._weights:
                gains[fold.producer] = gains.get(fold.producer, 1) * factors
            else:
                parameters[fold.producer] = (parameters[fold.producer] + fold.offset) * factors - fold.offset
            if fold.bias:
                parameters[fold.bias] = parameters[fold.bias] * factors
        return self._dry_run.run(parameters, gains)

    def _width(self, fold: Fold) -> int:
        return self._dry_run.parameters[fold.producer].shape[fold.output_dim]


def _blocks_around(name: str) -> list[str]:
    """The prefixes of a parameter's name that end in an index and hold more than its own layer, after the empty one."""
    parts = name.split(".")[:-2]
    return ["", *(".".join(parts[: end + 1]) + "." for end, part in enumerate(parts) if part.isdigit())]


def _block_of(name: str) -> str:
    return _blocks_around(name)[-1]


def _norms(x: Tensor) -> Tensor:
    return x.norm(dim=0).clamp(min=_TOLERANCE)


def _agree(actual: Tensor, expected: Tensor | None) -> bool:
    if expected is None or actual.shape != expected.shape:
        return False
    sizes = expected.nan_to_num(0, 0, 0).abs().amax(dim=0) if expected.numel() else 0  # so quiet channels count too
    return bool(((actual == expected) | ((actual - expected).abs() <= _TOLERANCE * sizes)).all())
