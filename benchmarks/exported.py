"""An int8 embedder in ONNX Runtime and as an AOTInductor package, against the same model in qtensor.

python -m benchmarks.exported --calibration FILE --evaluation FILE
"""

import argparse
import copy
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn
from torch._inductor import aoti_compile_and_package, aoti_load_package
from transformers import AutoModel

import qtensor

from . import common
from .common import Row

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ANY_SHAPE = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)


class HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor) -> Tensor:
        return self.encoder(ids, use_cache=False).last_hidden_state


def in_onnx_runtime(model: nn.Module, example: Tensor, folder: Path) -> Callable[[Tensor], Tensor]:
    torch.onnx.export(model, (example,), folder / "model.onnx", dynamic_shapes=ANY_SHAPE, verbose=False)
    settings = onnxruntime.SessionOptions()
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # it would slow the next one in turn
    session = onnxruntime.InferenceSession(folder / "model.onnx", settings)
    return lambda ids: torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])


def as_package(model: nn.Module, example: Tensor, folder: Path) -> Callable[[Tensor], Tensor]:
    program = torch.export.export(model, (example,), dynamic_shapes=ANY_SHAPE)
    return aoti_load_package(aoti_compile_and_package(program, package_path=str(folder / "model.pt2")))


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    floats = HiddenStates(common.tiny_llama().model if options.toy else AutoModel.from_pretrained(MODEL)).eval()
    batch, ids = (common.token_rows(text, 8, options.toy, MODEL, length=128) for text in common.texts(options))
    exact, example = floats(ids), batch[:2, :16].clone()
    per_token, static = qtensor.Int8DynamicConfig(), qtensor.Int8StaticConfig([batch])
    cases: list[tuple[str, Any, Any]] = [
        ("ONNX Runtime, per-token", in_onnx_runtime, per_token),
        ("ONNX Runtime, static", in_onnx_runtime, static),
        ("AOTInductor, per-token", as_package, per_token),
    ]
    for name, export, config in cases:
        qtensor.quantize_((model := copy.deepcopy(floats)).encoder, config)
        with tempfile.TemporaryDirectory() as folder:
            runs = {"exported": export(model, example, Path(folder)), "qtensor": model, "fp32": floats}
            errors = [((runs[each](ids) - exact).norm() / exact.norm()).item() for each in ("exported", "qtensor")]
            times = common.median_times({each: functools.partial(run, ids) for each, run in runs.items()}, rounds=5)
        yield Row.ratio(f"{name}: error / qtensor's", errors[0], errors[1], "error", target=1.2)
        peers = {"qtensor": times["qtensor"] / times["fp32"]}
        yield Row(f"{name}: time / fp32 PyTorch's", times["exported"] / times["fp32"], peers=peers)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
