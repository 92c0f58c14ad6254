"""`quantize_(rollback=False)`."""

import weakref

import pytest
import torch

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, calibrate, quantize_
from tests.formats.pretrained.helpers import assert_same, int8_names
from tests.tiny_models import llama, tokens


@pytest.mark.parametrize("config", [Int8DynamicConfig(), Int8StaticConfig(tokens(2))])
def test_no_weight_is_held_as_float_and_as_int8(config, monkeypatch):
    expected, model, from_float, counts = llama(), llama(), Int8Weight.from_float, []
    report = quantize_(expected, config)
    alive = [weakref.ref(model.get_parameter(name).untyped_storage()) for name in int8_names(expected)]

    def watch(weight, **options):
        result = from_float(weight, **options)
        if not weight.is_meta:
            counts.append(sum(each() is not None for each in alive))
            alive.append(weakref.ref(result.codes.untyped_storage()))
        return result

    monkeypatch.setattr(Int8Weight, "from_float", watch)
    assert quantize_(model, config, rollback=False) == report
    assert set(counts) == {14}
    assert_same(model, expected)


def test_bad_weights_and_scales_are_found_before_any_change():
    model, measured = llama(), calibrate(llama(intermediate_size=64), Int8StaticConfig(tokens(1)))
    with pytest.raises(ValueError, match="scales were measured for 64"):
        quantize_(model, measured, rollback=False)
    model.model.layers[1].mlp.down_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj has inf"):
        quantize_(model, Int8DynamicConfig(), rollback=False)
    assert int8_names(model) == []
