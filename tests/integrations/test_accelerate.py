import copy
import io
from pathlib import Path

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.hooks import attach_align_device_hook, remove_hook_from_module
from peft import LoraConfig, get_peft_model
from torch import nn

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from qtensor.attention.kv_cache import cache_keyword
from tests.tiny_models import gpt2, llama, mlp, tokens

IDS = tokens(seed=1)[0]
GOLDEN = Path(__file__).parent / "golden" / "accelerate_v1.safetensors"
MODELS = {
    "static": lambda: quantized(llama(), Int8StaticConfig(tokens(1))),
    "tied": lambda: quantized(llama(tie_word_embeddings=True), Int8DynamicConfig(quantize_head=True)),
    "rotated bf16": lambda: quantized(llama().bfloat16(), Int8DynamicConfig(rotate=True)),
    "gpt2": lambda: quantized(gpt2(), Int8DynamicConfig()),
}


def quantized(model, config):
    quantize_(model, config)
    return model


def int8_names(model):
    return [name for name, each in model.named_parameters(remove_duplicate=False) if isinstance(each, Int8Weight)]


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]()


@pytest.fixture
def accelerator():
    yield lambda: accelerate.Accelerator(cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def memory_mapped(model, folder):
    torch.save(model.state_dict(), folder / "state.pt")
    return torch.load(folder / "state.pt", mmap=True, weights_only=True)


def dispatch(model, folder):
    """Offloads as "cpu" does beside a GPU."""
    device_map = {name: "disk" for name, _ in model.named_children()}
    accelerate.dispatch_model(model, device_map, state_dict=memory_mapped(model, folder), offload_index={})


OFFLOADS = {
    "cpu_offload": lambda model, _: accelerate.cpu_offload(model),
    "mmap": lambda model, folder: accelerate.cpu_offload(model, state_dict=memory_mapped(model, folder)),
    "dispatch": dispatch,
    "hooks": lambda model, _: attach_align_device_hook(model, "cpu", offload=True),
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloaded_model_gives_the_same_logits_and_comes_back_int8(model, offload, tmp_path):
    expected, names = logits(model), int8_names(model)
    OFFLOADS[offload](model, tmp_path)
    for _ in range(2):
        assert torch.equal(logits(model), expected)
        assert int8_names(model) == names and model.get_parameter(names[-2]).is_meta
    remove_hook_from_module(model, recurse=True)
    assert torch.equal(logits(model), expected) and int8_names(model) == names
    assert not any(weight.is_meta or weight.requires_grad for weight in map(model.get_parameter, names))


def test_disk_offload_is_refused_with_the_model_intact(model, tmp_path):
    expected = logits(model)
    with pytest.raises(NotImplementedError, match="disk_offload"):
        accelerate.disk_offload(model, tmp_path)
    with pytest.raises(NotImplementedError, match="'disk' in a device_map"):
        accelerate.dispatch_model(model, {model.base_model_prefix: "disk", "lm_head": "cpu"}, offload_dir=tmp_path)
    assert not (tmp_path / "index.json").exists() and not any(each.is_meta for each in model.parameters())
    assert torch.equal(logits(model), expected)


def test_load_refuses_an_offloaded_model_until_its_hooks_are_removed(tmp_path):
    qtensor.save(saved := quantized(llama(initializer_range=0.1), Int8DynamicConfig()), tmp_path)
    model = accelerate.cpu_offload(llama())
    with pytest.raises(ValueError, match="has offloaded this model"):
        qtensor.load(model, tmp_path)
    accelerate.hooks.remove_hook_from_submodules(model)
    qtensor.load(model, tmp_path)
    assert torch.equal(logits(model), logits(saved))


def test_float_layers_may_go_to_disk(tmp_path):
    expected = logits(model := MODELS["static"]())
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    assert model.lm_head.weight.is_meta and torch.equal(logits(model), expected)


def test_offload_folder_of_the_float_model_is_not_taken_for_int8(tmp_path):
    accelerate.disk_offload(mlp(), tmp_path)
    model = accelerate.disk_offload(quantized(mlp(), Int8DynamicConfig()), tmp_path)
    with pytest.raises(TypeError, match="cannot take the place of an Int8Weight"):
        model(torch.ones(1, 48))


def test_int8_weight_can_be_assigned_under_init_empty_weights():
    source = quantized(mlp(), Int8DynamicConfig())
    with accelerate.init_empty_weights():
        empty = mlp()
        empty[0].weight, empty[2].weight = source[0].weight, source[2].weight
    assert isinstance(empty[0].weight, Int8Weight) and empty[0].weight.is_meta
    empty.load_state_dict(source.state_dict(), assign=True)
    assert torch.equal(empty(x := torch.randn(2, 48)), source(x))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_lora_on_an_int8_base_resumes_exactly(safe_serialization, accelerator, tmp_path):
    def start(calibration):
        base = quantized(llama(tie_word_embeddings=True), Int8StaticConfig(calibration))
        model = get_peft_model(base, LoraConfig(target_modules=["q_proj", "down_proj"], lora_dropout=0.1)).train()
        optimizer = qtensor.AdamW8bit([each for each in model.parameters() if each.requires_grad], lr=1e-2)
        return (run := accelerator()), *run.prepare(model, optimizer)

    def train(run, model, optimizer):
        for batch in tokens(2):
            run.backward(model(batch, labels=batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        return logits(model)

    train(*(first := start(tokens(1))))
    first[0].save_state(tmp_path, safe_serialization=safe_serialization)
    expected = train(*first)
    second = start(tokens(1, seed=5))  # its input scales differ until it has loaded
    second[0].load_state(tmp_path)
    assert torch.equal(train(*second), expected) and int8_names(second[1]) == int8_names(first[1])


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_save_model_keeps_the_int8_weights(model, is_offloaded, accelerator, tmp_path):
    expected, blank = logits(model), copy.deepcopy(model)
    for name in int8_names(blank):
        blank.get_parameter(name).codes.zero_()
    accelerator().save_model(accelerate.cpu_offload(model) if is_offloaded else model, tmp_path)
    safetensors.torch.load_model(blank, tmp_path / "model.safetensors")
    assert torch.equal(logits(blank), expected) and int8_names(blank) == int8_names(model)


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_reader_that_cannot_unpack_fails_and_does_not_skip_weights(device_map, accelerator, tmp_path):
    accelerator().save_model(quantized(mlp(), Int8DynamicConfig()), tmp_path)
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        accelerate.load_checkpoint_in_model(mlp(), tmp_path, device_map=device_map)


def test_loaded_model_can_be_saved_and_resumed(accelerator, tmp_path):
    qtensor.save(MODELS["static"](), tmp_path / "model")
    model = (run := accelerator()).prepare(qtensor.from_pretrained(tmp_path / "model"))
    expected = logits(model)
    run.save_state(tmp_path / "state")
    model.get_parameter(int8_names(model)[0]).codes.zero_()
    run.load_state(tmp_path / "state")
    assert torch.equal(logits(model), expected)


def test_other_state_dicts_hold_the_weights_themselves(accelerator):
    model, run, seen = quantized(mlp(), Int8DynamicConfig()), accelerator(), []
    torch.save(model, file := io.BytesIO())
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.ReLU]):
        seen.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True).state_dict())
    for state in (*seen, model.state_dict(), run.get_state_dict(model)):
        assert list(state) == list(mlp().state_dict()) and isinstance(state["0.weight"], Int8Weight)


def test_golden_file_loads_and_a_damaged_one_is_named():
    state, layer = safetensors.torch.load_file(GOLDEN), nn.Linear(3, 2, bias=False)
    quantize_(layer, Int8StaticConfig([torch.ones(4, 3)]))
    layer.load_state_dict(state)
    assert layer.weight.tolist() == [[0.5, 1, 1.5], [8, 10, -12]] and layer.weight.input_scale == 0.25
    with pytest.raises(ValueError, match="weight is damaged"):
        layer.load_state_dict({key: value[:-99] for key, value in state.items()})


def test_the_golden_file_of_weight_2_loads_and_is_what_save_model_writes(accelerator, tmp_path):
    layer = nn.Linear(3, 2, bias=False)
    quantize_(layer, Int8StaticConfig([torch.ones(4, 3)]))
    golden = GOLDEN.with_name("accelerate_v2.safetensors")
    safetensors.torch.load_model(layer, golden)
    assert layer.weight.tolist() == [[0.5, 1, 1.5], [8, 10, -12]] and layer.weight.input_scale == 0.25
    accelerator().save_model(layer, tmp_path)
    written = safetensors.torch.load_file(tmp_path / "model.safetensors")["weight"]
    assert bytes(written[:16].tolist()) == b"qtensor weight 2"
    assert torch.equal(written, safetensors.torch.load_file(golden)["weight"])


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_released_pickle_of_a_module_opens_and_still_loads_packed_weights(weights_only, accelerator, tmp_path):
    with torch.serialization.safe_globals([nn.Linear]):  # the file is ours, so it may be read in either way
        layer = torch.load(GOLDEN.with_name("module_v1.pt"), weights_only=weights_only)
    assert layer.state_dict()["weight"].tolist() == [[0.5, 1, 1.5], [8, 10, -12]]
    accelerator().save_model(layer, tmp_path)
    layer.weight.codes.zero_()
    safetensors.torch.load_model(layer, tmp_path / "model.safetensors")
    assert layer.weight.tolist() == [[0.5, 1, 1.5], [8, 10, -12]]


def test_a_model_that_overrides_state_dict_is_saved(accelerator, tmp_path):
    class Overriding(nn.Sequential):
        @torch.no_grad()
        def state_dict(self, *args, **kwargs):
            return dict(super().state_dict(*args, **kwargs))

    model = quantized(Overriding(*mlp()), Int8DynamicConfig())
    run = accelerator()
    run.prepare(model)
    run.save_state(tmp_path)
    safetensors.torch.save_model(model, tmp_path / "direct.safetensors")
    x = torch.randn(2, 48)
    for name in ("model.safetensors", "direct.safetensors"):
        other = quantized(Overriding(*mlp(seed=1)), Int8DynamicConfig())
        safetensors.torch.load_model(other, tmp_path / name)
        assert torch.equal(other(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_safetensors_refuses_a_weight_until_a_trace_has_given_it_floats_to_read():
    layer = quantized(torch.nn.Linear(8, 4), Int8DynamicConfig())
    with pytest.raises(RuntimeError, match="no single storage"):
        safetensors.torch.save({"weight": layer.weight})
    with torch.no_grad():
        torch.jit.trace(layer, torch.randn(2, 8))
    assert layer.weight.data_ptr() == layer.weight.untyped_storage().data_ptr()  # or the next line would crash
    saved = safetensors.torch.load(safetensors.torch.save({"weight": layer.weight}))
    assert torch.equal(saved["weight"], layer.weight.dequantize())


def test_a_flipped_bit_in_a_packed_weight_is_caught_or_harmless():
    packed, layer = safetensors.torch.load_file(GOLDEN)["weight"], nn.Linear(3, 2, bias=False)
    quantize_(layer, Int8StaticConfig([torch.ones(4, 3)]))
    for position in range(0, len(packed), 5):
        (damaged := packed.clone())[position] ^= 1 << position % 8
        try:
            layer.load_state_dict({"weight": damaged})
        except (ValueError, RuntimeError) as error:
            assert "weight is damaged" in str(error) or "size mismatch" in str(error)
        else:
            assert layer.weight.tolist() == [[0.5, 1, 1.5], [8, 10, -12]] and layer.weight.input_scale == 0.25


def test_the_int8_cache_finds_scales_that_are_offloaded():
    model = quantized(llama(), Int8StaticConfig(tokens(1), kv_cache=True))
    keyword = cache_keyword(model)
    expected = model(IDS, **{keyword: qtensor.Int8KVCache(model)}).logits
    accelerate.cpu_offload(model, offload_buffers=True)
    assert torch.equal(model(IDS, **{keyword: qtensor.Int8KVCache(model)}).logits, expected)
