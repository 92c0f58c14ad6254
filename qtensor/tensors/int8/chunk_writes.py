"""Copying an Int8Weight, or a chunk of one, into another. It brings its scales and its rotation along.

A chunk cannot always do that at once, because the rest of the weight may still need the old ones. It is then
requantized, and also kept. When the other chunks have arrived, as they do from a checkpoint that was sharded
differently, all are copied in exactly. Until then, a weight that has chunks of another rotation is mixed, and unusable.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import packing
from .float_writes import Region, requantize
from .format import IN, OUT, WeightFormat, joined_format
from .margins import UNPLACED, Cut
from .weight import Int8Weight


class Chunk(NamedTuple):
    region: Region
    source: Int8Weight  # a base tensor


class _Arrival(NamedTuple):
    region: Region
    kept: Int8Weight | None = None  # None if the weight holds the chunk exactly
    written: Tensor | None = None  # if it is kept, the fingerprint of its region after the last write


def write_chunk(weight: Int8Weight, region: Region, source: Int8Weight) -> None:
    """Copy a base tensor into a region of another."""
    _check_source(weight, source)
    if weight._format.grouped and not source._format.grouped:
        source = _as_one_expert(source)
    shared, new = weight._shared, Chunk(region, source)
    if _size(region) == weight.codes.numel():
        _overwrite(weight, source)
        shared.inexact_edits = source._shared.inexact_edits  # a merge may edit a clone, and copy that back
        return
    if source._shared.inexact_edits is not None:
        shared.inexact_edits = source._shared.inexact_edits
    shared.clipped = None
    shared.chunks = [arrival for arrival in shared.chunks if not _overlap(arrival.region, region)]
    if _replaces_whole_rows(weight, new):
        _copy_inner(weight, new)
        _remember(weight, [_Arrival(region), *shared.chunks])
    else:
        _write_chunks(weight, [*_earlier_chunks(weight), new])


def _check_source(weight: Int8Weight, source: Int8Weight) -> None:
    source._check_unmixed()
    if source.is_static != weight.is_static:
        schemes = ["a static input scale" if each.is_static else "dynamic input scales" for each in (source, weight)]
        raise ValueError(
            f"An Int8Weight with {schemes[0]} cannot be copied into one with {schemes[1]}. "
            "Quantize both models with the same config, or load the state dict with assign=True."
        )


def _as_one_expert(matrix: Int8Weight) -> Int8Weight:
    specs = matrix._format.inner
    inner = {name: tensor[None] if specs[name].axes else tensor for name, tensor in matrix._inner.items()}
    stack = Int8Weight(inner, matrix._format._replace(grouped=True), matrix.dtype)
    stack._shared.inexact_edits = matrix._shared.inexact_edits
    return stack


def _overwrite(weight: Int8Weight, source: Int8Weight) -> None:
    shared = weight._shared
    for name in weight._own_names:
        getattr(weight, name).copy_(getattr(source, name))
    shared.format = source._format._replace(transposed=shared.format.transposed)
    shared.margins = _copy_into(shared.margins, source.margins)
    shared.clipped = _copy_into(shared.clipped, source._shared.clipped)
    shared.chunks = []


def _copy_into(old: Tensor | None, new: Tensor | None) -> Tensor | None:
    """Return a copy of `new`, in the memory of `old` if that fits."""
    if new is None:
        return None
    if old is not None and old.shape == new.shape:
        return old.copy_(new)
    with torch.inference_mode(False):  # so that a later write may update it
        return new.clone(memory_format=torch.contiguous_format)


def _replaces_whole_rows(weight: Int8Weight, chunk: Chunk) -> bool:
    """Whether a chunk can be copied in without a look at the rest of the weight."""
    (*experts, outputs, inputs), source = chunk
    if weight._format.is_cut or source._format.is_cut or any(each.kept is not None for each in weight._shared.chunks):
        return False
    own, given = weight._format, source._format
    if (given.rotation, given.rotated_width, inputs) != (own.rotation, own.rotated_width, _all(weight, IN)):
        return False
    return outputs == _all(weight, OUT) or torch.equal(source.smoothing, weight.smoothing[*experts, :])


def _write_chunks(weight: Int8Weight, chunks: list[Chunk]) -> None:
    """Write the last chunk. The others are in the weight already, though perhaps not exactly."""
    if _continues_unplaced(weight, chunks):
        _write_unplaced(weight, chunks)
        return
    covered = torch.zeros_like(weight.codes, dtype=torch.bool)
    for chunk in chunks:
        covered[chunk.region] = True
    rest = weight.codes.bool().masked_fill_(covered, False)  # the codes that other scales would change
    is_complete = not rest.any()
    exact = _assemble(weight, chunks, covered, rest)
    if exact is not None:
        _overwrite(weight, exact)
        _remember(weight, [_Arrival(chunk.region) for chunk in chunks])
        return
    chunks = [Chunk(region, source._map_inner(torch.clone)) for region, source in chunks]
    rotations = {chunk.source.rotation for chunk in chunks}
    weight._shared.format = weight._format._replace(is_mixed=False)
    if is_complete and len(rotations) == 1 and _smoothings_agree(weight, chunks):
        _requantize_together(weight, chunks)
    elif weight._format.cut != UNPLACED:
        requantize(weight, chunks[-1].region, _values(chunks[-1].source))
    is_mixed = rotations != {weight.rotation} or weight._format.cut == UNPLACED
    weight._shared.format = weight._format._replace(is_mixed=is_mixed)
    _keep(weight, [] if is_complete and not is_mixed and _cover_their_rows(covered) else chunks)


def _assemble(weight: Int8Weight, chunks: list[Chunk], covered: Tensor, rest: Tensor) -> Int8Weight | None:
    """Return a weight with the chunks' own codes and scales, and with the same values elsewhere, if there is one."""
    format = _common_format(weight, chunks, has_rest=bool(rest.any()))
    if format is None or not all(_has_whole_blocks(chunk, covered, format) for chunk in chunks):
        return None
    result = weight._map_inner(torch.clone)
    for chunk in chunks:
        _copy_inner(result, chunk)
    if (rest.any(IN) & (result.scale != weight.scale)).any():
        return None
    if (rest.any(OUT) & (result.smoothing != weight.smoothing)).any():
        return None
    # Column shards that were requantized, each on its own rank, have different scales for one row.
    agree = all(_agrees(result, chunk, "scale") and _agrees(result, chunk, "smoothing") for chunk in chunks)
    return result if agree and fit_margins(result, format, chunks, keep=bool(rest.any())) else None


def _common_format(weight: Int8Weight, chunks: list[Chunk], *, has_rest: bool) -> WeightFormat | None:
    own, width = weight._format._replace(is_mixed=False), weight.codes.shape[IN]
    parts = [(chunk.region[IN], chunk.source._format) for chunk in chunks]
    if not has_rest:
        return joined_format(parts, width)
    if any(part.rotated_width != own.rotated_width for _, part in parts):
        return None
    return own if all(own.holds(part, columns, width) for columns, part in parts) else None


def _has_whole_blocks(chunk: Chunk, covered: Tensor, format: WeightFormat) -> bool:
    """Whether chunks have arrived for the other channels in this one's blocks, whose values its codes change."""
    (*rows, inputs), source = chunk
    before, after, _ = source._format.cut or (0, 0, 0)
    end = covered.shape[IN] - (format.cut.padding if format.cut else 0)
    return bool(covered[*rows, max(inputs.start - before, 0) : min(inputs.stop + after, end)].all())


def fit_margins(weight: Int8Weight, format: WeightFormat, chunks: Sequence[Chunk], *, keep: bool = False) -> bool:
    """Give a new weight, which has the chunks' codes, a format that holds them, and their outer margins.

    Args:
        weight: A base tensor that has no views yet.
        format: Its new format.
        chunks: The chunks.
        keep: Whether the rows that no chunk covers keep their margins, or are zero.

    Returns:
        Whether each chunk's margins are its neighbours' codes, so that it has kept its values.
    """
    shared, cut = weight._shared, format.cut
    shared.format = format._replace(transposed=shared.format.transposed)
    if not keep:
        shared.margins = None if cut is None else weight.codes.new_zeros((*weight.scale.shape, cut.margin_width))
    cut_chunks: list[Any] = [chunk for chunk in chunks if chunk.source.margins is not None]
    if cut is not None and shared.margins is not None:
        for (*rows, inputs), source in cut_chunks:
            before, _, padding = source._format.cut
            if inputs.start == 0:
                shared.margins[*rows, : cut.before] = source.margins[..., :before]
            if inputs.start < inputs.stop - padding == weight.codes.shape[IN] - cut.padding:
                shared.margins[*rows, cut.before :] = source.margins[..., before:]
    return weight.is_meta or all(source.margins.equal(weight._part(region).margins) for region, source in cut_chunks)


def _smoothings_agree(weight: Int8Weight, chunks: list[Chunk]) -> bool:
    smoothing = weight.smoothing.clone()
    parts = [weight._format.inner.select({"smoothing": smoothing}, chunk.region)["smoothing"] for chunk in chunks]
    for part, chunk in zip(parts, chunks, strict=True):
        part.copy_(chunk.source.smoothing)
    return all(torch.equal(part, chunk.source.smoothing) for part, chunk in zip(parts, chunks, strict=True))


def _requantize_together(weight: Int8Weight, chunks: list[Chunk]) -> None:
    """Replace all of the weight with chunks whose codes do not fit together. They still bring their other scales."""
    values = weight.scale.new_zeros(weight.codes.shape)
    for chunk in chunks:
        values[chunk.region] = _values(chunk.source)
        _copy_inner(weight, chunk)
    weight.codes.zero_()
    rotation, width = chunks[0].source.rotation, max(chunk.region[IN].stop for chunk in chunks)
    padding = values.shape[IN] - width
    cut = Cut(0, 0, padding) if padding and rotation > 1 else None
    weight._shared.format = weight._format._replace(rotation=rotation, cut=cut)
    requantize(weight, (*(slice(0, size) for size in values.shape[:IN]), slice(0, width)), values[..., :width])


def _continues_unplaced(weight: Int8Weight, chunks: list[Chunk]) -> bool:
    formats = [chunk.source._format for chunk in chunks]
    return any(format.cut == UNPLACED and format.rotated_width == formats[-1].rotated_width for format in formats)


def _write_unplaced(weight: Int8Weight, chunks: list[Chunk]) -> None:
    """Copy in shards that have no values on their own, on trust that each is put where it was cut from."""
    given = chunks[-1].source._format
    if given.rotation != weight.rotation:
        raise ValueError(
            f"This shard of an Int8Weight was stored without the rest of its rotation blocks, and loads only with "
            f"rotate={given.rotation}. Quantize the model with that, or load the checkpoint whole with assign=True."
        )
    chunks = [chunk for chunk in chunks if chunk.source._format.rotated_width == given.rotated_width]
    chunks = [Chunk(region, source._map_inner(torch.clone)) for region, source in chunks]
    for chunk in chunks:
        _copy_inner(weight, chunk)
    shared = weight._shared
    cut = UNPLACED if shared.was_cut else None
    shared.format = shared.format._replace(rotated_width=given.rotated_width, cut=cut, is_mixed=False)
    shared.margins = None
    _keep(weight, chunks if sum(_size(chunk.region) for chunk in chunks) < weight.codes.numel() else [])


def _earlier_chunks(weight: Int8Weight) -> list[Chunk]:
    """Return the chunks that have arrived, and that nothing has overwritten since."""
    return [
        Chunk(region, weight._part(region) if kept is None else kept)
        for region, kept, written in weight._shared.chunks
        if written is None or torch.equal(written, _fingerprint(weight, region))
    ]


def _remember(weight: Int8Weight, arrivals: list[_Arrival]) -> None:
    is_partial = sum(_size(arrival.region) for arrival in arrivals) < weight.codes.numel()
    weight._shared.chunks = arrivals if is_partial else []


def _keep(weight: Int8Weight, chunks: list[Chunk]) -> None:
    weight._shared.chunks = [_Arrival(region, source, _fingerprint(weight, region)) for region, source in chunks]


def _fingerprint(weight: Int8Weight, region: Region) -> Tensor:
    """Copy a part of the inner tensors as bytes, in which NaN, an unknown input scale, equals itself."""
    return packing.pack(_select(weight, region).values())


def _select(weight: Int8Weight, region: Region) -> dict[str, Tensor]:
    return weight._format.inner.select({name: getattr(weight, name) for name in weight._own_names}, region)


def _copy_inner(weight: Int8Weight, chunk: Chunk) -> None:
    for name, destination in _select(weight, chunk.region).items():
        destination.copy_(getattr(chunk.source, name))


def _agrees(weight: Int8Weight, chunk: Chunk, name: str) -> bool:
    return torch.equal(_select(weight, chunk.region)[name], getattr(chunk.source, name))


def _values(source: Int8Weight) -> Tensor:
    """Return a base tensor's values in fp32, laid out as its codes are."""
    return Int8Weight(source._inner, source._format._replace(transposed=False), torch.float32).dequantize()


def _cover_their_rows(covered: Tensor) -> bool:
    """Whether no later chunk could share a row with those that have arrived. Rows of padding never arrive."""
    return torch.equal(covered.any(IN), covered.all(IN))


def _all(weight: Int8Weight, axis: int) -> slice:
    return slice(0, weight.codes.shape[axis])


def _size(region: Region) -> int:
    return math.prod(each.stop - each.start for each in region)


def _overlap(first: Region, second: Region) -> bool:
    return all(a.start < b.stop and b.start < a.stop for a, b in zip(first, second, strict=True))
