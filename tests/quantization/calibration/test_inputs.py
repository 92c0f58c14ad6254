import warnings

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from tests.tiny_models import activations, family, mlp, tokens


@pytest.mark.parametrize("is_static", [False, True])
@pytest.mark.parametrize("name", ["olmo2", "gpt_neox", "deepseek_v3", "gemma3"])
def test_an_exportable_model_exports_as_it_is(tmp_path, name, is_static):
    model, ids = family(name), tokens(seed=1)[0]
    config = (Int8StaticConfig if is_static else Int8DynamicConfig)(calibration=tokens(2), exportable=True)
    with warnings.catch_warnings(action="ignore"):
        report = quantize_(model, config)
    with warnings.catch_warnings(action="error", category=UserWarning):
        qtensor.export(model, tmp_path / "out")
    loaded = qtensor.from_pretrained(tmp_path / "out")
    errors = (loaded(ids).logits - model(ids).logits).norm(dim=-1) / model(ids).logits.norm(dim=-1)
    assert errors.median() < 1e-3
    unfolded = {"olmo2": {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}, "gpt_neox": {"dense_4h_to_h"}}
    assert {each.rpartition(".")[2] for each in report.unfolded} == unfolded.get(name, set())
    assert ("cannot be folded" in str(report)) == (name in unfolded)
    for weight in (model.get_submodule(each).weight for each in report.unfolded):
        assert not weight.is_static and (weight.smoothing == 1).all()


def test_query_heads_that_share_values_share_their_smoothing_in_any_family():
    quantize_(model := family("granite"), Int8StaticConfig(tokens()))
    by_head = model.model.layers[0].self_attn.o_proj.weight.smoothing.view(2, 3, 16)
    assert (by_head == by_head[:, :1]).all() and not torch.equal(by_head[0], by_head[1])


def test_exportable_needs_a_transformers_model():
    with pytest.raises(ValueError, match="exportable=True needs a transformers model"):
        quantize_(mlp(), Int8StaticConfig(activations(), exportable=True))
    with pytest.raises(ValueError, match="engines cannot rotate"):
        Int8DynamicConfig(rotate=True, exportable=True)
