"""Loading, saving and offloading int8 models: what crosses to the device and back, and what the device holds."""

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8Weight, quantize_
from tests.accelerator.helpers import PROMPT, load, logits_of, nbytes
from tests.accelerator.usage import measure, no_syncs
from tests.formats.helpers import stored
from tests.tiny_models import llama

pytestmark = pytest.mark.usefixtures("reference_kernels")

UNROTATED = Int8DynamicConfig(rotate=False)  # which takes the mock far fewer kernels
ON_FIRST = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], 0)


@pytest.fixture(scope="module")
def float_folder(tmp_path_factory):
    llama().save_pretrained(folder := tmp_path_factory.mktemp("float"))
    return folder


@pytest.fixture(scope="module")
def resident():
    model = llama().to("mock")
    quantize_(model, UNROTATED)
    return model


def load_as_int8(folder, **options):
    return load(folder, quantization_config=qtensor.QTensorConfig(UNROTATED), **options)


def test_quantizing_while_loading_uploads_each_weight_once_and_reserves_room_for_int8_alone(
    float_folder, resident, monkeypatch
):
    from transformers import modeling_utils

    count, reserved = modeling_utils.get_total_byte_count, {}  # what warms up a GPU's caching allocator
    monkeypatch.setattr(modeling_utils, "get_total_byte_count", lambda *args: reserved.update(count(*args)) or {})
    with measure() as usage:
        model = load_as_int8(float_folder, device_map="mock:1")
    assert usage.uploaded == pytest.approx(nbytes(llama()), rel=0.02) and usage.downloaded == 0
    assert usage.peak_memory < 0.8 * nbytes(llama())
    assert reserved == {torch.device("mock:1"): pytest.approx(nbytes(model), rel=0.01)}
    assert torch.equal(logits_of(model), logits_of(resident))


@pytest.mark.parametrize("reader", ["transformers", "qtensor"])
def test_saving_and_loading_copy_the_int8_bytes_once(resident, reader, tmp_path):
    with measure() as saving:
        resident.save_pretrained(tmp_path)
    with measure() as loading:
        if reader == "qtensor":
            model = qtensor.from_pretrained(tmp_path, device="mock:1")
        else:
            model = load(tmp_path, device_map="mock:1")
    assert [saving.downloaded, loading.uploaded] == pytest.approx([nbytes(resident)] * 2, rel=0.02)
    assert saving.uploaded == 0 and loading.downloaded < nbytes(resident) / 50
    assert model.device == torch.device("mock:1") and torch.equal(logits_of(model), logits_of(resident))


@pytest.mark.parametrize("place", [1, "cpu", "disk"])
def test_a_block_that_is_placed_elsewhere_runs_on_a_device_and_travels_as_int8(float_folder, resident, place, tmp_path):
    model = load_as_int8(float_folder, device_map=ON_FIRST | {"model.layers.1": place}, offload_folder=tmp_path)
    prompt = PROMPT.to("mock")
    with measure() as usage, torch.no_grad():
        logits = model(prompt).logits
    assert usage.uploaded == (0 if place == 1 else nbytes(resident.model.layers[1])) and usage.downloaded == 0
    assert torch.equal(logits.cpu(), logits_of(resident))


def test_a_model_is_exported_alike_from_the_cpu_a_device_and_an_offload(float_folder, resident, tmp_path):
    offloaded = load_as_int8(float_folder, device_map=ON_FIRST | {"model.layers.1": "cpu"})
    models = {"cpu": load_as_int8(float_folder), "device": resident, "offloaded": offloaded}
    for name, model in models.items():
        qtensor.export(model, tmp_path / name, format="compressed-tensors")
        torch.testing.assert_close(stored(tmp_path / name), stored(tmp_path / "cpu"), rtol=0, atol=0)


def test_a_pinned_weight_is_prefetched_without_waiting():
    pinned = Int8Weight.from_float(torch.randn(8, 64), input_scale=0.1).pin_memory()
    slot = Int8Weight.from_float(torch.ones(8, 64), input_scale=1.0).to("mock")
    with no_syncs() as usage:
        moved = pinned.to("mock", non_blocking=True)
        slot.copy_(pinned, non_blocking=True)
    assert usage.uploaded == 2 * pinned.nbytes
    assert torch.equal(moved.cpu().dequantize(), pinned.dequantize()) and torch.equal(slot.codes, moved.codes)
