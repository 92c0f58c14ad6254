"""`from_pretrained` with a `QTensorConfig` gives what `quantize_` gives."""

import gc
import weakref

import pytest
import safetensors.torch
import torch
import transformers

import qtensor
from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, QTensorConfig
from tests.formats.pretrained.helpers import IDS, MODELS, assert_same, int8_names, partly_on_disk, quantized, saved
from tests.tiny_models import VOCABULARY, llama, tokens


@pytest.mark.parametrize(
    ("kind", "options", "dtype"),
    [
        ("llama", {"rotate": False, "skip": ["*.0.mlp"]}, torch.bfloat16),
        ("llama", {"exportable": True}, torch.float32),
        ("tied", {}, torch.float32),
        ("tied", {"quantize_head": True}, torch.float32),
        ("gpt2", {"quantize_head": True}, torch.float32),
        ("t5", {"quantize_head": True}, torch.float16),  # its `wo` stays fp32
        ("marian", {}, torch.float32),
        ("untied", {"quantize_head": True}, torch.float32),
        ("mixtral", {}, torch.float32),
        ("gpt_oss", {}, torch.bfloat16),
        ("deepseek_v3", {}, torch.bfloat16),
        ("qwen3_vl", {}, torch.float32),
    ],
)
def test_loading_saving_and_loading_again_equal_quantize(kind, options, dtype, tmp_path):
    load, config = saved(MODELS[kind](), tmp_path / "float"), Int8DynamicConfig(**options)
    expected = quantized(load(dtype=dtype), config)
    model = load(dtype=dtype, quantization_config=QTensorConfig(config))
    model.save_pretrained(tmp_path / "int8", max_shard_size="60kB")
    again, info = load(tmp_path / "int8", output_loading_info=True)
    assert not any(info.values())
    for each in (model, again, qtensor.from_pretrained(tmp_path / "int8")):
        assert_same(each, expected)
        assert [p.dtype for p in each.parameters()] == [p.dtype for p in expected.parameters()]  # ties included


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("is_measured", [False, True])
def test_calibrated_scales_are_applied_with_those_of_the_cache(kind, is_measured, tmp_path):
    load = saved(MODELS[kind](), tmp_path / "float")
    expected = quantized(load(), Int8StaticConfig(tokens(2), kv_cache=True))
    config = Int8StaticConfig(iter(tokens(2)), kv_cache=True)
    config = qtensor.calibrate(load(), config) if is_measured else config
    model = load(quantization_config=QTensorConfig(config))
    model.save_pretrained(tmp_path / "int8")
    scale = "model.layers.1.self_attn.key_scale"
    for each in (model, load(tmp_path / "int8"), qtensor.from_pretrained(tmp_path / "int8")):
        assert_same(each, expected)
        assert torch.equal(each.get_buffer(scale), expected.get_buffer(scale))
    kept = weakref.ref(config)
    del config
    gc.collect()
    assert kept() is None


def test_one_float_weight_is_held_at_a_time(tmp_path, monkeypatch):
    load, from_float, seen, alive = saved(llama(), tmp_path), Int8Weight.from_float, [], []

    def watch(weight, **options):
        if not weight.is_meta:
            seen.append(weakref.ref(weight.untyped_storage()))
            alive.append(sum(each() is not None for each in seen))
        return from_float(weight, **options)

    monkeypatch.setattr(Int8Weight, "from_float", watch)
    load(quantization_config=QTensorConfig(), dtype=torch.bfloat16)
    assert alive == [1] * 14


@pytest.mark.parametrize(("kind", "batches"), [("tied", None), ("mixtral", None), ("tied", [IDS])])
def test_layers_on_disk_are_int8_and_stay_there(kind, batches, tmp_path):
    load, config = saved(MODELS[kind](), tmp_path / "float"), Int8DynamicConfig(quantize_head=True, calibration=batches)
    expected = quantized(load(), config)
    options = {"device_map": partly_on_disk(expected), "offload_folder": tmp_path / "offload"}
    model = load(quantization_config=QTensorConfig(config), **options)
    assert_same(model, expected)
    model.save_pretrained(tmp_path / "int8")
    again = load(tmp_path / "int8", device_map=options["device_map"])
    assert_same(again, expected)
    assert_same(load(tmp_path / "int8"), expected)
    for each in (model, again):
        assert all(each.get_parameter(name).is_meta != ("layers.0" in name) for name in int8_names(each))


def test_an_automatic_device_map_is_planned_with_the_int8_sizes(tmp_path):
    load = saved(llama(num_hidden_layers=4), tmp_path / "float")
    expected = quantized(load(), Int8DynamicConfig())
    expected.save_pretrained(tmp_path / "int8")
    size = expected.get_memory_footprint()
    for folder, options in (("float", {"quantization_config": QTensorConfig()}), ("int8", {})):
        for share, is_offloaded in ((1.5, False), (0.7, True)):
            model = load(tmp_path / folder, device_map="auto", max_memory={"cpu": int(share * size)}, **options)
            assert any(each.is_meta for each in model.parameters()) == is_offloaded
            assert_same(model, expected)


def test_the_memory_footprint_counts_codes_and_scales(tmp_path):
    model = saved(llama(num_hidden_layers=1), tmp_path)(quantization_config=QTensorConfig())
    shapes = [(96, 96), (32, 96), (32, 96), (96, 96), (160, 96), (160, 96), (96, 160)]
    floats = 4 * (2 * VOCABULARY * 96 + 3 * 96)
    assert model.get_memory_footprint(return_buffers=False) == floats + sum(n * k + 4 * (n + k) for n, k in shapes)
    assert model.num_parameters() == llama(num_hidden_layers=1).num_parameters()
    weight = model.model.layers[0].mlp.up_proj.weight
    assert (weight.nelement(), weight.element_size()) == (160 * 96, 4)


@pytest.mark.parametrize("batches", [None, [IDS]])
def test_layers_that_the_checkpoint_lacks_are_left_to_train(batches, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 48}
    transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=VOCABULARY, **sizes)).save_pretrained(tmp_path)
    config = QTensorConfig(Int8DynamicConfig(calibration=batches))
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path, quantization_config=config)
    assert len(int8_names(model)) == 6
    model(IDS).logits.sum().backward()
    assert model.bert.pooler.dense.weight.grad.any() and model.classifier.weight.grad.any()


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    load = saved(llama(), tmp_path)
    with pytest.raises(ValueError, match=r"skip='nowhere' matches no module"):
        load(quantization_config=QTensorConfig(Int8DynamicConfig(skip=["nowhere"])))
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        load(quantization_config=QTensorConfig(), intermediate_size=64)
    state = {key: tensor.clone() for key, tensor in safetensors.torch.load_file(tmp_path / "model.safetensors").items()}
    state["model.layers.1.mlp.up_proj.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(RuntimeError, match="conversion"):
        load(quantization_config=QTensorConfig())
    with pytest.raises(TypeError, match="takes an Int8DynamicConfig"):
        QTensorConfig("int8")
    with pytest.raises(TypeError, match=r"QTensorConfig\(Int8DynamicConfig"):
        load(quantization_config=Int8DynamicConfig())


def test_a_loaded_models_config_loads_its_folder_and_warns_of_a_float_one(tmp_path):
    load = saved(llama(), tmp_path / "float")
    (model := load(quantization_config=QTensorConfig())).save_pretrained(tmp_path / "int8")
    assert_same(load(tmp_path / "int8", config=model.config), model)
    with pytest.warns(UserWarning, match="has no int8 weights"):
        assert int8_names(load(config=model.config)) == []


@pytest.mark.parametrize("config", [None, Int8DynamicConfig(calibration="random", skip=["*.0.mlp"])])
def test_a_float_model_in_our_format_is_quantized_and_an_int8_one_is_kept(config, tmp_path):
    qtensor.save(llama(), tmp_path / "float")
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert int8_names(load(tmp_path / "float")) == []
    model = load(tmp_path / "float", quantization_config=QTensorConfig(config))
    assert_same(model, quantized(llama(), config or Int8DynamicConfig()))
    model.save_pretrained(tmp_path / "int8")
    with pytest.warns(UserWarning, match="int8 already"):
        assert_same(load(tmp_path / "int8", quantization_config=QTensorConfig()), model)


def test_torchao_config_loads_and_points_here(tmp_path):
    load = saved(llama(), tmp_path / "float")
    with pytest.warns(UserWarning, match=r"qtensor\.QTensorConfig"):
        model = load(quantization_config=transformers.TorchAoConfig(Int8DynamicConfig()))
    assert_same(model, quantized(load(), Int8DynamicConfig()))
    with pytest.raises(ValueError, match=r"qtensor\.QTensorConfig"):
        model.save_pretrained(tmp_path / "int8")
