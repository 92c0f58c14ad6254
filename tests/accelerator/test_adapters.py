"""Training and merging adapters on an int8 base that is on an accelerator."""

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8Weight, quantize_
from tests.accelerator.helpers import BATCHES, PROMPT, logits_of, one_block
from tests.accelerator.usage import measure, no_syncs
from tests.tiny_models import relative_error

pytestmark = pytest.mark.usefixtures("reference_kernels")


def with_lora(device, *, rotate=True, **options):
    peft = pytest.importorskip("peft")
    base = one_block().to(device)
    quantize_(base, Int8DynamicConfig(rotate=rotate))
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["v_proj", "down_proj"], **options))


def lora_gradients(model):
    return torch.cat([each.grad.cpu().flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("use_dora", [False, True], ids=["LoRA", "DoRA"])
def test_a_forward_and_backward_pass_neither_waits_nor_copies_and_gives_the_cpus_gradients(use_dora):
    on_cpu, on_device = (with_lora(device, init_lora_weights=False, use_dora=use_dora) for device in ("cpu", "mock"))
    on_cpu(PROMPT, labels=PROMPT).loss.backward()
    ids = PROMPT.to("mock")
    with no_syncs() as usage:
        with torch.autocast("mock", torch.float16):
            loss = on_device(ids, labels=ids).loss
        loss.backward()
    assert usage.uploaded == usage.downloaded == 0
    assert relative_error(lora_gradients(on_device), lora_gradients(on_cpu)) < 0.1


def test_a_merge_stays_on_the_device():
    model = with_lora("mock", init_lora_weights=False)
    expected = logits_of(model)
    with measure() as usage:
        merged = model.merge_and_unload()
    assert usage.uploaded == usage.downloaded == 0
    assert isinstance(merged.model.layers[0].mlp.down_proj.weight, Int8Weight)
    assert relative_error(logits_of(merged), expected) < 0.05


def test_trainer_moves_an_int8_base_to_the_device_and_saves_the_adapter_that_it_trained(tmp_path):
    from accelerate.state import AcceleratorState
    from safetensors.torch import load_file
    from transformers import Trainer, TrainingArguments

    model, examples = with_lora("cpu", rotate=False), [{"input_ids": row, "labels": row} for row in BATCHES[0]]
    arguments = TrainingArguments(tmp_path, max_steps=2, save_steps=2, learning_rate=1e-2, report_to=[])
    try:
        trainer = Trainer(model, arguments, train_dataset=examples)
        qtensor.set_trainer_optimizer(trainer)
        qtensor.set_trainer_checkpointer(trainer)
        trainer.train()
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    layer = model.get_submodule("base_model.model.model.layers.0.mlp.down_proj")
    assert isinstance(layer.weight, Int8Weight) and layer.weight.device == torch.device("mock:0")
    saved = load_file(tmp_path / "checkpoint-2" / "adapter_model.safetensors")
    trained = layer.lora_B["default"].weight.cpu()
    assert trained.any() and torch.equal(saved["base_model.model.model.layers.0.mlp.down_proj.lora_B.weight"], trained)
