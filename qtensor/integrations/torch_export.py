"""Lowering our ops where a program leaves Python. PyTorch has no table of decompositions that only exports read."""

from collections.abc import Callable
from typing import Any

import torch

from .._compat import private
from ..ops.lowering import LOWERINGS
from .wrapping import wraps


@wraps("torch.export:ExportedProgram.run_decompositions")  # which torch.onnx.export calls too
def _lower_program(
    original: Callable[..., Any], program: Any, decomp_table: Any = None, *args: Any, **kwargs: Any
) -> Any:
    table = dict(torch.export.default_decompositions() if decomp_table is None else decomp_table)
    return original(program, table and LOWERINGS | table, *args, **kwargs)  # an empty table decomposes nothing


@wraps("torch._inductor.compile_fx:compile_fx")
def _lower_ahead_of_time(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # It applies any settings and calls itself. Only then can the table be chosen, since they change it.
    if torch.compiler.is_exporting() and not kwargs.get("config_patches"):
        table = kwargs.get("decompositions") or private("torch._inductor.decomposition:select_decomp_table")()
        kwargs["decompositions"] = LOWERINGS | table
    return original(*args, **kwargs)
