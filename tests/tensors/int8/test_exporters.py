import io

import pytest
import torch
from torch import nn

from qtensor import Int8StaticConfig, quantize_
from tests.tiny_models import activations, mlp

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")


def int8_model():
    quantize_(model := mlp().eval(), Int8StaticConfig(activations()))
    return model


@needs_jit
def test_a_traced_model_is_saved_and_loaded_with_its_input_quantizers():
    embedding, head = nn.Embedding(30, 48), nn.Linear(48, 30)
    head.weight, ids = embedding.weight, torch.randint(30, (2, 3, 5))
    model = nn.Sequential(embedding, mlp(), head).eval()
    quantize_(model, Int8StaticConfig([ids[0]], quantize_head=True))
    with torch.no_grad():
        expected = model(ids[1])
        torch.jit.save(torch.jit.trace(model, ids[0]), file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(ids[1]), expected)
        assert torch.equal(model(ids[1]), expected)


@needs_jit
def test_tracing_with_gradients_is_refused_by_name():
    with pytest.raises(NotImplementedError, match=r"Trace it under torch\.no_grad"):
        torch.jit.trace(int8_model(), activations()[0])


@needs_jit
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_the_torchscript_exporter_of_onnx_is_refused_by_name(grad_enabled):
    pytest.importorskip("onnx")
    with torch.set_grad_enabled(grad_enabled), pytest.raises(RuntimeError, match="Pass dynamo=True"):
        torch.onnx.export(int8_model(), (activations()[0],), io.BytesIO(), dynamo=False)


class ByMatmul(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("table", [{}, None], ids=["nothing decomposed", "core aten"])
@pytest.mark.parametrize("grad_enabled", [False, True])
def test_an_exported_program_still_quantizes_its_inputs_after_its_decompositions(table, grad_enabled):
    model, x = int8_model(), activations()[0]
    model[2].__class__ = ByMatmul
    with torch.set_grad_enabled(grad_enabled):
        program = torch.export.export(model, (x,)).run_decompositions(table)
    torch.testing.assert_close(program.module()(x), model(x))
    assert ("qtensor" in str(program.graph)) == (table == {})
