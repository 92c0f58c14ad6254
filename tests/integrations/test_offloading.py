import copy

import pytest
import torch

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, calibrate, quantize_
from tests.formats.pretrained.helpers import MODELS, assert_same, int8_names, logits, partly_on_disk, quantized, saved
from tests.tiny_models import llama, tokens

accelerate = pytest.importorskip("accelerate")

CPU = torch.device("cpu")
OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU, offload_buffers=True),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "map": lambda model, folder: accelerate.dispatch_model(model, partly_on_disk(model), offload_dir=folder),
    "transformers": lambda model, folder: saved(model, folder)(device_map=partly_on_disk(model), offload_folder=folder),
}
STATIC = Int8StaticConfig(tokens(2, length=8), quantize_head=True, kv_cache=True, dynamic_fraction=0.3)


@pytest.mark.parametrize(
    ("offload", "kind", "config", "rollback"),
    [
        ("cpu", "gpt_oss", STATIC, True),
        ("disk", "tied", STATIC, False),
        ("map", "tied", Int8DynamicConfig(quantize_head=True), True),
        ("transformers", "mixtral", STATIC, False),
        ("transformers", "tied", Int8DynamicConfig(calibration=tokens(2, length=8), rotate=True), True),
    ],
)
def test_an_offloaded_model_is_quantized_as_a_resident_one(offload, kind, config, rollback, tmp_path):
    expected, model = MODELS[kind](), OFFLOADS[offload](MODELS[kind](), tmp_path)
    logits(model)  # which unties its weights
    places = {name: each.is_meta for name, each in model.named_parameters(remove_duplicate=False)}
    files = set(tmp_path.iterdir())
    assert quantize_(model, config, rollback=rollback) == quantize_(expected, config)
    for _ in range(2):
        assert_same(model, expected)
    assert places == {name: each.is_meta for name, each in model.named_parameters(remove_duplicate=False)}
    assert set(tmp_path.iterdir()) == files


def test_a_weight_on_disk_stays_on_disk(tmp_path):
    quantize_(model := OFFLOADS["disk"](llama(), tmp_path), Int8DynamicConfig())
    address = model.model.layers[0].mlp.up_proj._hf_hook.weights_map["weight"].codes.data_ptr()
    with open("/proc/self/maps") as maps:
        ranges = [line.split()[0].split("-") for line in maps if str(tmp_path) in line]
    assert any(int(start, 16) <= address < int(stop, 16) for start, stop in ranges)


@pytest.mark.parametrize("offload", ["cpu", "disk"])
def test_a_failure_leaves_an_offloaded_model_unchanged(offload, tmp_path, monkeypatch):
    expected = logits(model := OFFLOADS[offload](llama(), tmp_path))
    monkeypatch.setattr("qtensor.quantization.api.evaluate", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        quantize_(model, Int8StaticConfig(tokens(1)))
    assert torch.equal(logits(model), expected) and int8_names(model) == []


def test_a_state_dict_that_two_models_share_is_not_changed():
    model = llama()
    state, expected = model.state_dict(), logits(model)
    first, second = (accelerate.cpu_offload(each, CPU, state_dict=state) for each in (copy.deepcopy(model), model))
    quantize_(first, Int8DynamicConfig())
    assert not any(isinstance(each, Int8Weight) for each in state.values()) and torch.equal(logits(second), expected)
    accelerate.hooks.remove_hook_from_module(first, recurse=True)
    assert_same(first, quantized(llama(), Int8DynamicConfig()))


def test_blocks_that_are_loaded_whole_are_refused_and_still_run():
    expected = logits(model := llama())
    accelerate.cpu_offload(model, CPU, preload_module_classes=["LlamaMLP"])
    for config in (Int8DynamicConfig(), Int8StaticConfig(tokens(1))):
        with pytest.raises(ValueError, match=r"Accelerate has offloaded.*model\.layers.*preload_module_classes"):
            quantize_(model, config)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize(("offload", "kind"), [("cpu", "llama"), ("disk", "llama"), ("map", "mixtral")])
def test_torchao_quantizes_offloaded_layers_as_it_does_resident_ones(offload, kind, tmp_path):
    torchao = pytest.importorskip("torchao")
    measured = calibrate(resident := MODELS[kind](), Int8StaticConfig(tokens(1)))
    torchao.quantize_(model := OFFLOADS[offload](MODELS[kind](), tmp_path), measured, filter_fn=None)
    quantize_(resident, measured)
    for _ in range(2):
        assert_same(model, resident)
