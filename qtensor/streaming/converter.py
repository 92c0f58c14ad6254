"""Converting a quantized checkpoint to a serving format, block by block."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from ..formats.encoder import Encoder
from ..io.safetensors_writer import size_of
from .footprint import RunFootprint, estimate_footprint
from .journal import Journal
from .output import OutputWriter, Piece, ServingOutput
from .schedule import Step, make_schedule
from .streamed_model import StreamedModel
from .units import find_units


class BlockConverter:
    """Plans the export of a checkpoint, without reading its weights. The result is that of `export`."""

    def __init__(self, source: StreamedModel, encoder: Encoder) -> None:
        self._source, self._format = source, ServingOutput(encoder)
        together = ([fold.producer, *fold.readers] for fold in encoder.folds)
        self._schedule = make_schedule(source.meta_model, list(find_units(source.model)), None, {}, together)

    def footprint(self, max_part_size: int) -> RunFootprint:
        """An int8 weight counts with its float size in memory, which leaves room for one copy of its codes."""
        ratio = size_of(self._source.reader.files.specs) / size_of(self._source.meta_model.specs)
        footprint = estimate_footprint(self._source, self._schedule, (), (), int(max_part_size / ratio))
        return footprint._replace(disk=int(footprint.disk * ratio))

    def run(self, journal: Journal, max_part_size: int) -> Path:
        """Do what the journal does not have yet, and return the written folder, which lies in the journal's."""
        writer, meta_model = OutputWriter(self._format, journal, max_part_size), self._source.meta_model
        scales = self._source.reader.attention_scales()

        def convert(step: Step) -> Piece:
            state = meta_model.state(step.writes)
            return writer.write_piece(state | _scales_within(scales, state))

        writer.finish(self._source.for_each_step(self._schedule, journal, "exporting", convert))
        return writer.folder


def _scales_within(scales: Mapping[str, Tensor], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The scales of those attention modules whose weights are in `state`."""
    prefixes = {name: f"{name.rpartition('.')[0]}." for name in scales}
    return {name: scale for name, scale in scales.items() if any(key.startswith(prefixes[name]) for key in state)}
