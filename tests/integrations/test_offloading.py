import pytest
import torch

from qtensor import Int8DynamicConfig, Int8StaticConfig, calibrate, quantize_
from tests.tiny_models import llama, tokens

accelerate = pytest.importorskip("accelerate")

CPU = torch.device("cpu")
RESIDENT = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
OFFLOADS = {
    "cpu": lambda model, folder: accelerate.cpu_offload(model, CPU),
    "disk": lambda model, folder: accelerate.disk_offload(model, folder, CPU),
    "map": lambda model, folder: accelerate.dispatch_model(
        model, RESIDENT | {"model.layers.1": "disk"}, offload_dir=folder
    ),
    "blocks": lambda model, folder: accelerate.cpu_offload(model, CPU, preload_module_classes=["LlamaMLP"]),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_an_offloaded_model_is_refused_and_still_runs(offload, tmp_path):
    model, ids = llama(), tokens()[0]
    expected = model(ids).logits
    configs = Int8DynamicConfig(), Int8StaticConfig([ids]), calibrate(model, Int8StaticConfig([ids]))
    OFFLOADS[offload](model, tmp_path)
    for config in configs:
        with pytest.raises(ValueError, match=r"Accelerate has offloaded.*model\.(layers|embed).*and then offload"):
            quantize_(model, config)
    assert torch.equal(model(ids).logits, expected)


@pytest.mark.parametrize("offload", ["cpu", "disk", "map"])
def test_torchao_quantizes_offloaded_layers_as_it_does_resident_ones(offload, tmp_path):
    torchao = pytest.importorskip("torchao")
    model, resident, ids = llama(), llama(), tokens()[0]
    measured = calibrate(resident, Int8StaticConfig([ids]))
    quantize_(resident, measured)
    OFFLOADS[offload](model, tmp_path)
    torchao.quantize_(model, measured, filter_fn=None)
    assert all(torch.equal(model(ids).logits, resident(ids).logits) for _ in range(2))
