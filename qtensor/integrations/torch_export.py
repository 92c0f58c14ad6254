"""Lowering our ops where a program leaves Python. PyTorch has no table of decompositions that only exports read."""

from collections.abc import Callable
from typing import Any

import torch

from ..ops.lowering import LOWERINGS
from .wrapping import wraps


@wraps("torch.export:ExportedProgram.run_decompositions")  # which torch.onnx.export calls too
def _lower_program(
    original: Callable[..., Any], program: Any, decomp_table: Any = None, *args: Any, **kwargs: Any
) -> Any:
    table = dict(torch.export.default_decompositions() if decomp_table is None else decomp_table)
    return original(program, table and LOWERINGS | table, *args, **kwargs)  # an empty table decomposes nothing


@wraps("torch._inductor.compile_fx:select_decomp_table")
def _lower_ahead_of_time(original: Callable[[], Any]) -> Any:
    return LOWERINGS | original() if torch.compiler.is_exporting() else original()
