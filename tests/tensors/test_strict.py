"""Hot paths run in strict mode, where dequantizing a whole weight is an error."""

import pytest
import torch
import torch.nn.functional as F

from qtensor import AdamW8bit, Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from qtensor.tensors.strict import strict_mode
from tests.optim.helpers import parameters, train
from tests.tiny_models import gpt2, llama, tokens


@pytest.mark.parametrize(
    "read", [torch.sum, lambda weight: torch.ones(2, 8) @ weight, lambda weight: weight.expand(2, 8, 16).clone()]
)
def test_an_op_that_would_dequantize_a_whole_weight_raises(read):
    weight = Int8Weight.from_float(torch.randn(8, 16))
    with strict_mode(), pytest.raises(RuntimeError, match=r"would dequantize all of Int8Weight\(shape="):
        read(weight)
    assert torch.equal(read(weight), read(weight.dequantize()))


def test_explicit_dequantization_and_single_rows_are_allowed():
    weight = Int8Weight.from_float(torch.randn(8, 16))
    with strict_mode():
        assert weight[3].sum() == weight.dequantize()[3].sum()


@pytest.mark.parametrize("rotation", [1, 32])
def test_an_embedding_reads_only_its_rows(rotation):
    weight = Int8Weight.from_float(torch.randn(50, 70), smoothing=torch.rand(70) + 0.5, rotation=rotation)
    ids = torch.tensor([[3], [49]])
    with strict_mode():
        assert torch.equal(F.embedding(ids, weight), weight.dequantize()[ids])


@pytest.mark.parametrize("make", [lambda: llama(tie_word_embeddings=True), gpt2])
@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_generation_dequantizes_no_weight(make, rotate, mode):
    model, options = make(), {"quantize_head": True, "rotate": rotate}
    quantize_(model, Int8DynamicConfig(**options) if rotate else Int8StaticConfig(tokens(1), **options))
    with strict_mode(), mode():
        assert model.generate(tokens()[0], max_new_tokens=2, min_new_tokens=2, pad_token_id=0).shape == (4, 34)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_optimizer_step_dequantizes_no_state(monkeypatch, backend):
    monkeypatch.setenv("QTENSOR_BACKEND", backend)
    (param,) = parameters((64, 256))
    with strict_mode():
        train(optimizer := AdamW8bit([param]), range(3))
    assert optimizer.state[param]["step"] == 3
