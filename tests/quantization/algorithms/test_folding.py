import pytest
import torch

from qtensor import Int8StaticConfig, Int8Weight, quantize_
from qtensor.quantization.algorithms.folding import folded_state_dict
from tests.tiny_models import gpt2, llama, relative_error, tokens


def as_float_model(make, state):
    model = make()
    model.load_state_dict(state)
    return model


@pytest.mark.parametrize(
    ("kind", "options"),
    [("Llama", {"attention_bias": True, "mlp_bias": True}), ("Mistral", {}), ("Qwen2", {}), ("Qwen3", {})],
)
def test_folding_alone_leaves_the_float_output_unchanged(kind, options):
    model, ids = llama(kind, **options), tokens()[0]
    quantize_(model, Int8StaticConfig(tokens(), quantize_head=True))
    folded = folded_state_dict(model)
    assert all((value.smoothing == 1).all() for value in folded.values() if isinstance(value, Int8Weight))
    before, after = (as_float_model(lambda: llama(kind, **options), state) for state in (model.state_dict(), folded))
    assert relative_error(after(ids).logits, before(ids).logits) < 1e-5


class OffsetNorm(torch.nn.RMSNorm):
    def forward(self, x):
        return torch.nn.functional.rms_norm(x, self.normalized_shape, 1 + self.weight)


def test_an_unknown_norm_is_never_folded_into():
    model = llama()
    model.model.layers[1].input_layernorm = OffsetNorm(96)
    quantize_(model, Int8StaticConfig(tokens()))
    with pytest.raises(ValueError, match=r"layers\.1\.input_layernorm is a OffsetNorm"):
        folded_state_dict(model)


@pytest.mark.parametrize(("make", "skip"), [(gpt2, []), (llama, ["*k_proj"])])
def test_what_cannot_be_folded_is_refused(make, skip):
    model = make()
    quantize_(model, Int8StaticConfig(tokens(), skip=skip))
    with pytest.raises(ValueError, match="cannot be folded"):
        folded_state_dict(model)
