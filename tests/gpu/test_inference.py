"""Quantizing and generating on a GPU, as users do it. transformers and PEFT choose other code there."""

import copy

import pytest
import torch

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from tests.tiny_models import family, gpt2, llama, relative_error, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.gpu

RECIPES = {
    "dynamic": lambda: Int8DynamicConfig(),
    "rotated": lambda: Int8DynamicConfig(calibration=tokens(), rotate=True, quantize_head=True),
    "exportable": lambda: Int8DynamicConfig(calibration=tokens(), exportable=True),
    "static": lambda: Int8StaticConfig(tokens()),
}
MODELS = {"llama": llama, "gpt2": gpt2, "experts": lambda: family("qwen3_moe")}
GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
WITH_LOGITS = {"output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(autouse=True)
def untuned(monkeypatch):
    monkeypatch.setenv("QTENSOR_AUTOTUNE", "0")


@torch.no_grad()
def logits_of(model, ids):
    return model(ids.to(model.device)).logits.float().cpu()


def decoding_error(model, float_model, prompt, **options):
    """How far the logits of each generated token are from the float model's, given the same tokens."""
    output = model.generate(prompt.cuda(), **GREEDY, **WITH_LOGITS, **options)
    expected = logits_of(float_model, output.sequences)[:, prompt.shape[1] - 1 : -1]
    return relative_error(torch.stack(output.logits, dim=1).cpu(), expected)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_quantized_on_a_gpu_is_as_close_to_float_as_one_quantized_on_the_cpu(kind, recipe):
    ids, on_cpu, on_gpu = tokens(1, seed=1)[0], MODELS[kind](), MODELS[kind]().cuda()
    expected = logits_of(on_cpu, ids)
    quantize_(on_cpu, RECIPES[recipe]())
    quantize_(on_gpu, RECIPES[recipe]())
    cpu_error = relative_error(logits_of(on_cpu, ids), expected)
    assert relative_error(logits_of(on_gpu, ids), expected) < 1.5 * cpu_error
    assert relative_error(logits_of(on_cpu.cuda(), ids), expected) < 1.5 * cpu_error


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_a_model_is_quantized_as_it_loads_and_then_generates_and_saves(kind, dtype, tmp_path):
    float_model, ids = MODELS[kind](), tokens(1, length=8)[0]
    float_model.save_pretrained(tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(tmp_path / "float", quantization_config=qtensor.QTensorConfig(), device_map="cuda", dtype=dtype)
    weight = model.model.layers[0].self_attn.q_proj.weight
    assert isinstance(weight, Int8Weight) and weight.is_cuda
    assert decoding_error(model, float_model, ids) < 0.2
    model.save_pretrained(tmp_path / "int8")
    assert torch.equal(logits_of(load(tmp_path / "int8", device_map="cuda"), ids), logits_of(model, ids))


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_a_decoding_step_never_synchronizes(kind):
    model, ids = MODELS[kind]().to("cuda", torch.bfloat16), tokens(1, length=8)[0].cuda()
    quantize_(model, Int8DynamicConfig(calibration=tokens(), kv_cache=True))
    cache = qtensor.Int8KVCache(model)
    with torch.no_grad():
        model(ids, past_key_values=cache)
        for mode in ("default", "error"):  # the first step compiles
            torch.cuda.set_sync_debug_mode(mode)
            try:
                logits = model(ids[:, :1], past_key_values=cache).logits
            finally:
                torch.cuda.set_sync_debug_mode("default")
    expected = logits_of(MODELS[kind](), torch.cat([ids, ids[:, :1], ids[:, :1]], dim=1))[:, -1:]
    assert relative_error(logits.cpu(), expected) < 0.2


@pytest.mark.parametrize("kind", ["llama", "experts"])
def test_compiled_decoding_replays_as_a_cuda_graph(kind):
    float_model = MODELS[kind]()
    model = copy.deepcopy(float_model).to("cuda", torch.bfloat16)
    quantize_(model, Int8DynamicConfig())
    qtensor.compile_generate_(model)
    counters = torch._dynamo.utils.counters
    counters.clear()
    assert decoding_error(model, float_model, tokens(1, length=8)[0]) < 0.2
    assert counters["stats"]["unique_graphs"] and not counters["graph_break"]
    assert not counters["inductor"]["cudagraph_skips"]


def test_decoding_with_the_int8_cache_follows_the_float_model():
    model = llama().cuda()
    quantize_(model, Int8StaticConfig(tokens(), kv_cache=True, skip=["*"]))
    assert decoding_error(model, llama(), tokens(1, length=8)[0], past_key_values=qtensor.Int8KVCache(model)) < 0.05


def test_an_export_from_a_gpu_loads_on_the_cpu(tmp_path):
    model, ids = llama().cuda(), tokens(1, seed=1)[0]
    quantize_(model, RECIPES["exportable"]())
    qtensor.export(model, tmp_path / "out", format="compressed-tensors")
    assert relative_error(logits_of(qtensor.from_pretrained(tmp_path / "out"), ids), logits_of(llama(), ids)) < 0.05


def test_layers_that_are_offloaded_to_the_cpu_run_on_the_gpu(tmp_path):
    ids, load = tokens(1)[0], transformers.AutoModelForCausalLM.from_pretrained
    llama().save_pretrained(tmp_path)
    devices = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], 0)
    offloaded = load(
        tmp_path, quantization_config=qtensor.QTensorConfig(), device_map=devices | {"model.layers.1": "cpu"}
    )
    resident = load(tmp_path, quantization_config=qtensor.QTensorConfig(), device_map="cuda")
    assert relative_error(logits_of(offloaded, ids), logits_of(resident, ids)) < 0.01


def test_a_lora_trains_on_an_int8_base_and_merges():
    peft = pytest.importorskip("peft")
    base, ids = llama().cuda(), tokens(1)[0].cuda()
    quantize_(base, Int8DynamicConfig(rotate=True))
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = qtensor.AdamW8bit([each for each in model.parameters() if each.requires_grad], lr=1e-2)
    losses = []
    for _ in range(20):
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    merged = model.merge_and_unload()
    assert isinstance(merged.model.layers[0].mlp.up_proj.weight, Int8Weight)
    assert losses[-1] < 0.8 * losses[0] and merged(ids, labels=ids).loss < 0.8 * losses[0]
