"""Perplexity on held-out text, and the distance of a quantized model's outputs from the float model's."""

import inspect
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat import tree_map_only
from ..attention.kv_cache import cache_keyword
from ..quantization.attention_scales import KEY_SCALE
from ..quantization.calibration.held_out import HeldOutResult
from ..quantization.calibration.outputs import Outputs
from ..quantization.calibration.runner import ModelRunner
from .dataflow import UntraceableError, trace_dataflow
from .replay import BatchArchive
from .units import NotStreamableError

TextBatch = dict[str, Any]  # a model's keyword arguments, for one sequence

COMPARED_TOKENS = 2048  # the float model's logits are kept for this many, evenly spaced
_ROWS_AT_ONCE = 32  # of logits in fp32
_BROKEN = "The quantized model gives inf or NaN, so it was not kept"
_WIDER_DTYPE = "Try --dtype bfloat16 or float32."


def text_batch(model: Any, sequence: Tensor) -> TextBatch:
    """Make a batch of a `[1, length]` sequence. An encoder reads one half, and its decoder predicts the other."""
    options = without_cache(model)
    if not model.config.is_encoder_decoder:
        return {"input_ids": sequence, **options}
    prompt, target = sequence.chunk(2, dim=1)
    settings = model.generation_config if model.can_generate() else model.config
    starts = (getattr(settings, name, None) for name in ("decoder_start_token_id", "bos_token_id"))
    start = torch.tensor([[next((token for token in starts if token is not None), 0)]])
    return {"input_ids": prompt, "decoder_input_ids": torch.cat([start, target], dim=1), **options}


def without_cache(model: Any) -> dict[str, Any]:
    """The arguments that keep a model from making a KV cache."""
    parameters = inspect.signature(model.forward).parameters.values()
    takes_cache = any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in parameters)
    return {"use_cache": False} if takes_cache else {}


def runs_on_text(model: Any) -> bool:
    """Whether token ids are all that a model needs. No weight is read."""
    if model.main_input_name != "input_ids":
        return False
    if model.can_generate():
        return "input_ids" in inspect.signature(model.forward).parameters
    try:
        trace_dataflow(model, [], text_batch(model, torch.arange(3, 11)[None]))
    except NotStreamableError as error:
        return not isinstance(error, UntraceableError)
    return True


def predicted_ids(batch: TextBatch) -> Tensor:
    return batch["decoder_input_ids" if "decoder_input_ids" in batch else "input_ids"][0]


class HeldOutText:
    """Measures two models on the same batches, one after the other.

    A model that runs one step and returns None is called on all batches too, and gives None.

    Args:
        batches: The text.
        path: A file for the first model's logits.
        device: Where the models run.
        is_random: Whether the tokens are made up. Those have no perplexity, and may overflow where text does not.
    """

    def __init__(
        self, batches: Sequence[TextBatch], path: Path, device: torch.device, *, is_random: bool = False
    ) -> None:
        self._batches, self._path, self._device, self._is_random = batches, path, device, is_random
        self._stride = math.ceil(sum(len(predicted_ids(batch)) for batch in batches) / COMPARED_TOKENS)

    def measure_original(self, model: Any) -> float | None:
        """Return the perplexity, if the model predicts the next token."""
        losses = []
        for number, output in self._outputs(model):
            if model.can_generate() and not self._is_random:
                losses.append(self._loss(number, output.logits[0]))
            with BatchArchive(self._path, "a" if number else "w") as archive:
                archive.put(str(number), self._compared(model, number, output).matrices)
        return _perplexity(losses, "The model gives inf or NaN before it is quantized") if losses else None

    def measure_quantized(self, model: Any) -> tuple[float | None, HeldOutResult] | None:
        """Return that perplexity, and the mean distance from the original's outputs."""
        losses, distances = [], []
        for number, output in self._outputs(model):
            if model.can_generate() and not self._is_random:
                losses.append(self._loss(number, output.logits[0]))
            ours, are_logits = self._compared(model, number, output)
            with BatchArchive(self._path) as archive:
                exact = archive.get(str(number), self._device)
            actual, expected = (Outputs(_in_chunks(matrices), are_logits) for matrices in (ours, exact))
            distances.append(actual.distances(expected))
        if not distances:
            return None
        if not any(map(len, distances)):
            return None, HeldOutResult()
        distance = max(0.0, float(torch.cat(distances).double().mean()))
        if math.isinf(distance):
            raise ValueError(f"{_BROKEN}. {_WIDER_DTYPE}")
        result = HeldOutResult(kl=distance) if are_logits else HeldOutResult(output_error=distance)
        return _perplexity(losses, _BROKEN) if losses else None, result

    def _compared(self, model: Any, number: int, output: Any) -> Outputs:
        if not model.can_generate():
            return Outputs.of(output, ModelRunner(model, ()))
        # Each batch starts at another position, or the first token of a sequence would count too much.
        return Outputs([output.logits[0, number % self._stride :: self._stride].clone()], are_logits=True)

    @torch.no_grad()
    def _outputs(self, model: Any) -> Iterator[tuple[int, Any]]:
        for number, batch in enumerate(self._batches):
            output = model(**tree_map_only(Tensor, lambda ids: ids.to(self._device), batch) | _int8_cache(model))
            if output is not None:
                yield number, output

    def _loss(self, number: int, logits: Tensor) -> float:
        targets = predicted_ids(self._batches[number])[1:].to(logits.device)
        chunks = zip(logits[:-1].split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return sum(float(F.cross_entropy(rows.float(), ids, reduction="sum")) for rows, ids in chunks) / len(targets)


def _in_chunks(matrices: Sequence[Tensor]) -> list[Tensor]:
    return [rows for matrix in matrices for rows in matrix.split(_ROWS_AT_ONCE)]


def _perplexity(losses: Sequence[float], if_not_finite: str) -> float:
    result = float(torch.tensor(losses, dtype=torch.float64).mean().exp())
    if not math.isfinite(result):
        raise ValueError(f"{if_not_finite}. {_WIDER_DTYPE}")
    return result


def _int8_cache(model: Any) -> dict[str, Any]:
    """The arguments that make a model with scales for an int8 KV cache use one."""
    from ..integrations.transformers.kv_cache import Int8KVCache  # it imports transformers

    if not any(name.endswith(f".{KEY_SCALE}") for name, _ in model.named_buffers()):
        return {}
    try:
        return {cache_keyword(model): Int8KVCache(model), "use_cache": True}
    except ValueError as error:  # an engine may still use the scales
        warnings.warn(f"The perplexity is measured without an int8 cache. {error}", stacklevel=1)
        return {}
