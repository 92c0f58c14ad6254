"""One int8 linear layer, from float input to float output, compared with ONNX Runtime's and OpenVINO's.

    python -m benchmarks.linear

All run enough different layers in a row that no weight is in the cache, as in a model. The peers run them all in one
call, so they pay for no Python; ours is called once a layer, as a module. OpenVINO is left out unless it is installed.
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

from qtensor import Int8StaticConfig, quantize_

from . import common
from .common import Row

WEIGHT_BYTES = 200_000_000  # more than a last-level cache

Peer = Callable[[np.ndarray], np.ndarray]  # runs every layer, and returns the first row of the first one's output


def int8_layers(outputs: int, inputs: int, count: int) -> list[nn.Linear]:
    layer = nn.Linear(inputs, outputs, bias=False)
    quantize_(layer, Int8StaticConfig([torch.randn(64, inputs)], smooth=False))
    layers = [nn.Linear(inputs, outputs, bias=False, device="meta") for _ in range(count)]
    for duplicate in layers:
        duplicate.weight = nn.Parameter(layer.weight.clone(), requires_grad=False)
    return layers


def onnx_peer(layers: Sequence[Any]) -> Peer:
    """A session that quantizes, multiplies and rescales for each layer, with our codes. The last two are fused."""
    nodes = []
    constants: dict[str, Any] = {"first": np.int64(0)}
    for n, layer in enumerate(layers):
        weight = layer.weight
        constants |= {
            f"step{n}": weight.input_scale.numpy()[0] * np.float32(1 + n * 1e-4),  # or it would quantize only once
            f"zero{n}": np.uint8(weight.zero_point.item() + 128),
            f"codes{n}": weight.codes.roll(n, 0).T.numpy(),  # or it would keep only one copy
            f"scale{n}": weight.scale.numpy(),
        }
        operands = [f"q{n}", f"codes{n}", f"step{n}", f"scale{n}", f"zero{n}"]
        nodes.append(helper.make_node("QuantizeLinear", ["x", f"step{n}", f"zero{n}"], [f"q{n}"]))
        nodes.append(helper.make_node("MatMulIntegerToFloat", operands, [f"all{n}"], domain="com.microsoft"))
        nodes.append(helper.make_node("Gather", [f"all{n}", "first"], [f"y{n}"]))  # so that both reuse output memory
    inputs, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        for name in ["x", *(f"y{n}" for n in range(len(layers)))]
    )
    initializers = [numpy_helper.from_array(np.array(value), name) for name, value in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", [inputs], outputs, initializers), opset_imports=opsets, ir_version=8
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    settings.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or its threads would spin while ours is timed
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": x})[0]


def openvino_peer(layers: Sequence[Any], rows: int) -> Peer:
    """The same layers as NNCF would leave them, which OpenVINO turns into a quantizer and an int8 matmul."""
    openvino = importlib.import_module("openvino")
    op = openvino.opset13
    x, outputs = op.parameter([rows, layers[0].in_features], np.float32), []
    for n, layer in enumerate(layers):
        weight = layer.weight
        step = weight.input_scale.item() * (1 + n * 1e-4)
        limits = [op.constant(np.float32(step * (code - weight.zero_point.item()))) for code in (-128, 127)]
        quantized = op.fake_quantize(x, *limits, *limits, 256)
        codes = op.convert(op.constant(weight.codes.roll(n, 0).numpy()), np.float32)
        values = op.multiply(codes, op.constant(weight.scale[:, None].numpy()))
        outputs.append(op.gather(op.matmul(quantized, values, False, True), op.constant(0), op.constant(0)))
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(openvino.Model(outputs, [x]), "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def compare(layers: Sequence[nn.Linear], name: str, peer: Peer, rows: int) -> Row:
    x = torch.randn(rows, layers[0].in_features)

    def run_ours() -> None:
        for layer in layers:
            layer(x)

    actions = {"ours": run_ours, "peer": lambda: peer(x.numpy())}
    times = common.median_times(actions, 9 if rows > 16 else 61)
    # Without VNNI its sums saturate at 16 bits, which is faster, and wrong.
    ours, theirs = layers[0](x)[0], torch.tensor(peer(x.numpy()))
    details = {
        "our µs": 1e6 * times["ours"] / len(layers),
        "its error %": 100 * ((theirs - ours).norm() / ours.norm()).item(),
    }
    shape = f"{layers[0].out_features}×{layers[0].in_features}"
    return Row(f"Int8 linear time / {name}'s, {shape}, {rows} rows", times["ours"] / times["peer"], 1.0, details)


def uniform_input(layer: Any, rows: int) -> Row:
    """Time uniformly distributed input, which without VNNI is about the slowest that a model could give."""
    normal = torch.randn(rows, layer.in_features)
    uniform = (torch.rand_like(normal) - 0.5) * 255 * layer.weight.input_scale
    times = common.median_times({"uniform": lambda: layer(uniform), "normal": lambda: layer(normal)}, 21)
    return Row("Our time on uniformly distributed codes / on normal ones", times["uniform"] / times["normal"])


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    for outputs, inputs in [(48, 32)] if options.toy else [(1536, 576), (4096, 4096)]:
        layers = int8_layers(outputs, inputs, 2 if options.toy else WEIGHT_BYTES // (outputs * inputs))
        onnx = onnx_peer(layers)
        for rows in (1, 16, 512):
            yield compare(layers, "ONNX Runtime", onnx, rows)
            if not options.no_peers and importlib.util.find_spec("openvino"):
                yield compare(layers, "OpenVINO", openvino_peer(layers, rows), rows)
    yield uniform_input(layers[0], 512)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
