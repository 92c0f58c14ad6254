"""Programs that leave Python, against the kernels that they stand in for."""

import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qtensor import Int8DynamicConfig, Int8Weight, ops, quantize_
from qtensor.ops.lowering import LOWERINGS
from tests.tiny_models import family, llama, relative_error, tokens

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
WIDTH = 300  # blocks of 128, 32, 8 and 4


def frozen(weight, **options):
    smoothing = torch.rand(WIDTH) + 0.5
    return nn.Parameter(Int8Weight.from_float(weight, smoothing=smoothing, **options), requires_grad=False)


class EachOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.rotated = frozen(torch.randn(21, WIDTH), rotation=128)
        # Large codes of one sign, whose products would saturate a 16-bit sum of pairs.
        self.static = frozen(torch.rand(21, WIDTH) + 4, input_scale=0.02, zero_point=37)
        self.experts = frozen(torch.randn(3, 21, WIDTH), input_scale=torch.tensor([0.02, 0.03, 0.04]), zero_point=-9)
        self.bias = nn.Parameter(torch.randn(21))

    def forward(self, x, offsets):
        return (
            F.linear(x, self.rotated, self.bias),
            F.linear(x, self.static),
            F.linear(self.static.quantize_input(x.clamp(-9, 9)), self.static, self.bias),
            torch._grouped_mm(x, self.experts.mT, offsets),
        )


def inputs(rows):
    return torch.randn(rows, WIDTH), torch.tensor([2, 2, rows - 1], dtype=torch.int32)


ANY_ROWS = ({0: torch.export.Dim.DYNAMIC}, None)


def seeded(run, *arguments):
    torch.manual_seed(0)
    return run(*arguments)


@torch.no_grad()
def assert_same_outputs(run, model):
    x, offsets = inputs(9)
    x[3, 5] = torch.inf
    for actual, expected in zip(seeded(run, x, offsets), seeded(model, x, offsets), strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-4, equal_nan=True)


def in_onnx_runtime(model, arguments, path, **options):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    torch.onnx.export(model, arguments, path, verbose=False, **options)
    session = runtime.InferenceSession(path)
    names = [each.name for each in session.get_inputs()]
    return lambda *x: map(torch.tensor, session.run(None, {n: t.numpy() for n, t in zip(names, x, strict=True)}))


def test_onnx_runtime_gives_the_kernels_results(tmp_path):
    model = EachOp().eval()
    assert_same_outputs(in_onnx_runtime(model, inputs(5), tmp_path / "model.onnx", dynamic_shapes=ANY_ROWS), model)


def test_a_float_model_lowers_as_it_does_without_qtensor():
    program = torch.export.export(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.SiLU()), (torch.randn(2, 8),))
    stock = type(program).run_decompositions.__wrapped__
    assert program.run_decompositions().graph_module.code == stock(program).graph_module.code


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


@torch.no_grad()
def test_a_language_model_with_a_tied_head_stays_int8_in_onnx(tmp_path):
    sizes = {"hidden_size": 384, "head_dim": 64, "intermediate_size": 1024, "num_hidden_layers": 1}
    model, ids = Logits(llama(**sizes, tie_word_embeddings=True)).eval(), tokens()[0]
    exact, float_bytes = model(ids), sum(each.nbytes for each in model.parameters())
    quantize_(model.model, Int8DynamicConfig(quantize_head=True))
    (actual,) = in_onnx_runtime(model, (ids,), tmp_path / "model.onnx")(ids)
    assert relative_error(actual, model(ids)) < 0.3 * relative_error(model(ids), exact)
    assert (tmp_path / "model.onnx.data").stat().st_size < 0.4 * float_bytes


@torch.no_grad()
def test_a_mixture_of_experts_lowers_to_stock_ops():
    model, ids = Logits(family("mixtral", num_hidden_layers=1)).eval(), tokens()[0]
    quantize_(model.model, Int8DynamicConfig())
    program = torch.export.export(model, (ids,)).run_decompositions()
    assert "qtensor" not in str(program.graph)
    assert relative_error(program.module()(ids), model(ids)) < 2e-3


class WithNoise(EachOp):
    def forward(self, x, offsets):
        return *super().forward(x, offsets), torch.empty(3).exponential_()


def test_an_aotinductor_package_calls_no_op_of_ours_and_follows_its_settings(tmp_path):
    model = WithNoise().eval()
    program = torch.export.export(model, inputs(5), dynamic_shapes=ANY_ROWS)
    quickly = {
        "aot_inductor.precompile_headers": False,
        "aot_inductor.compile_wrapper_opt_level": "O0",
        "cpp.simdlen": 1,
    }
    path = torch._inductor.aoti_compile_and_package(
        program, package_path=str(tmp_path / "model.pt2"), inductor_configs=quickly | {"fallback_random": True}
    )
    with zipfile.ZipFile(path) as package:
        assert not any(b"qtensor::" in package.read(name) for name in package.namelist())
    assert_same_outputs(torch._inductor.aoti_load_package(path), model)


@pytest.mark.parametrize("vnni", [False, True])
def test_a_lowered_program_gives_the_kernels_results_on_either_kind_of_cpu(vnni, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_vnni": vnni})
    model = EachOp().eval()
    program = torch.export.export(model, inputs(9)).run_decompositions()
    assert ("_int_mm" in str(program.graph)) == vnni
    assert_same_outputs(program.module(), model)


@pytest.mark.parametrize("rows", [1, 16, 40])
def test_off_the_cpu_the_integer_matmul_gets_shapes_that_cuda_takes(rows, monkeypatch):
    def int_mm(left, right):
        assert len(left) > 16 and right.shape[0] % 8 == right.shape[1] % 8 == 0
        return torch._int_mm(left, right)

    monkeypatch.setattr("qtensor.ops.lowering._int_mm", int_mm)
    weight, x = frozen(torch.randn(21, WIDTH)).to("meta"), torch.empty(rows, WIDTH, device="meta")
    assert LOWERINGS[ops.int8_linear](x, *weight._quantizer, weight.codes, weight.scale, None).shape == (rows, 21)


def test_torch_compile_keeps_our_kernels_and_inductors_cache():
    from torch._inductor.utils import run_and_get_code

    weight, counters = frozen(torch.randn(21, WIDTH)), torch._dynamo.utils.counters["inductor"]
    bypasses = counters["fxgraph_cache_bypass"]
    with torch.no_grad():
        _, (code,) = run_and_get_code(torch.compile(lambda x: F.linear(x, weight)), torch.randn(2, WIDTH))
    assert "qtensor.int8_linear" in code and counters["fxgraph_cache_bypass"] == bypasses
