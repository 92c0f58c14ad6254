"""Perplexity on held-out text, and the distance of a quantized model's predictions from the float model's."""

import inspect
import math
import statistics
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
from ..quantization.calibration.outputs import kl_divergences
from .replay import BatchArchive

TextBatch = dict[str, Any]  # a model's keyword arguments, for one sequence

COMPARED_TOKENS = 2048  # the float model's logits are kept for this many, evenly spaced
_ROWS_AT_ONCE = 32  # of logits in fp32


def text_batch(model: Any, sequence: Tensor) -> TextBatch:
    """Make a batch of a `[1, length]` sequence. An encoder reads one half, and its decoder predicts the other."""
    parameters = inspect.signature(model.forward).parameters.values()
    takes_cache = any(each.name == "use_cache" or each.kind is each.VAR_KEYWORD for each in parameters)
    options = {"use_cache": False} if takes_cache else {}
    if not model.config.is_encoder_decoder:
        return {"input_ids": sequence, **options}
    prompt, target = sequence.chunk(2, dim=1)
    starts = (model.generation_config.decoder_start_token_id, model.generation_config.bos_token_id, 0)
    start = torch.tensor([[next(token for token in starts if token is not None)]])
    return {"input_ids": prompt, "decoder_input_ids": torch.cat([start, target], dim=1), **options}


def predicted_ids(batch: TextBatch) -> Tensor:
    return batch["decoder_input_ids" if "decoder_input_ids" in batch else "input_ids"][0]


class HeldOutText:
    """Measures two models on the same batches, one after the other.

    A model that runs one step and returns None is called on all batches too, and gives None.

    Args:
        batches: The text.
        path: A file for the first model's logits.
        device: Where the models run.
    """

    def __init__(self, batches: Sequence[TextBatch], path: Path, device: torch.device) -> None:
        self._batches, self._path, self._device = batches, path, device
        self._stride = math.ceil(sum(len(predicted_ids(batch)) for batch in batches) / COMPARED_TOKENS)

    def measure_original(self, model: Any) -> float | None:
        """Return the perplexity."""
        losses = []
        for number, logits in self._logits(model):
            losses.append(self._loss(number, logits))
            with BatchArchive(self._path, "a" if number else "w") as archive:
                archive.put(str(number), logits[self._compared(number)].clone())
        return _perplexity(losses, "The model gives inf or NaN before it is quantized") if losses else None

    def measure_quantized(self, model: Any) -> tuple[float, float] | None:
        """Return the perplexity, and the mean KL divergence from the original's predictions."""
        losses, divergences = [], []
        for number, logits in self._logits(model):
            losses.append(self._loss(number, logits))
            with BatchArchive(self._path) as archive:
                pair = logits[self._compared(number)], archive.get(str(number), self._device)
            for rows in zip(*(each.split(_ROWS_AT_ONCE) for each in pair), strict=True):
                divergences += kl_divergences(*(each.float() for each in rows)).tolist()
        if not losses:
            return None
        perplexity = _perplexity(losses, "The quantized model gives inf or NaN, so it was not kept")
        return perplexity, max(0.0, statistics.fmean(divergences))

    def _compared(self, number: int) -> slice:
        """Each batch starts at another position, or the first token of a sequence would count too much."""
        return slice(number % self._stride, None, self._stride)

    @torch.no_grad()
    def _logits(self, model: Any) -> Iterator[tuple[int, Tensor]]:
        for number, batch in enumerate(self._batches):
            output = model(**tree_map_only(Tensor, lambda ids: ids.to(self._device), batch) | _int8_cache(model))
            if output is not None:
                yield number, output.logits[0]

    def _loss(self, number: int, logits: Tensor) -> float:
        targets = predicted_ids(self._batches[number])[1:].to(logits.device)
        chunks = zip(logits[:-1].split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True)
        return sum(float(F.cross_entropy(rows.float(), ids, reduction="sum")) for rows, ids in chunks) / len(targets)


def _perplexity(losses: Sequence[float], if_not_finite: str) -> float:
    result = float(torch.tensor(losses, dtype=torch.float64).mean().exp())
    if not math.isfinite(result):
        raise ValueError(f"{if_not_finite}. Try --dtype bfloat16 or float32.")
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
