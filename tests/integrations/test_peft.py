import copy
import inspect
import warnings

import pytest
import torch
from torch import nn

import qtensor
from qtensor import Int8DynamicConfig, Int8MeasuredConfig, Int8StaticConfig, Int8Weight, quantize_
from qtensor.quantization.layer_scales import LayerScales
from tests.tiny_models import family, gpt2, llama, relative_error, tokens

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TARGETS = {"target_modules": ["q_proj", "down_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4, "encoder_hidden_size": 16}
METHODS = {
    "lora": lambda: peft.LoraConfig(**TARGETS),
    "dora": lambda: peft.LoraConfig(use_dora=True, **TARGETS),
    "ia3": lambda: peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
    "loha": lambda: peft.LoHaConfig(**TARGETS),
    "oft": lambda: peft.OFTConfig(oft_block_size=16, **TARGETS),
    "vera": lambda: peft.VeraConfig(r=8, **TARGETS),
    "prefix": lambda: peft.PrefixTuningConfig(prefix_projection=True, **PROMPT),
    "p-tuning": lambda: peft.PromptEncoderConfig(**PROMPT),
    "saved modules": lambda: peft.LoraConfig(modules_to_save=["up_proj", "lm_head"], **TARGETS),
    "copied layers": lambda: peft.LNTuningConfig(**TARGETS),
    "tokens": lambda: peft.LoraConfig(trainable_token_indices=[1, 2], **TARGETS),
}


def train(model, steps, lr, labels=None):
    ids, optimizer, losses = tokens()[0], torch.optim.AdamW(model.parameters(), lr=lr), []
    for _ in range(steps):
        losses.append(model(input_ids=ids, labels=ids if labels is None else labels).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return [loss.item() for loss in losses]


def trainable(model):
    return {name: type(param) for name, param in model.named_parameters() if param.requires_grad}


def int8_weights(model):
    return [param for param in model.parameters() if isinstance(param, Int8Weight)]


@pytest.mark.parametrize("peft_first", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_each_method_trains_the_parameters_that_it_would_on_a_float_base(method, peft_first):
    expected = trainable(peft.get_peft_model(llama(), METHODS[method]()))
    model = peft.get_peft_model(llama(), METHODS[method]()) if peft_first else llama()
    quantize_(model, Int8StaticConfig([{"input_ids": ids} for ids in tokens(1)]))
    model = model if peft_first else peft.get_peft_model(model, METHODS[method]())
    assert trainable(model) == expected
    assert len(int8_weights(model)) == (
        {"saved modules": 12, "copied layers": 10}.get(method, 14) if peft_first else 14
    )
    losses = train(model, 3, 1e-2)
    assert losses[-1] < losses[0]


def test_inactive_and_disabled_adapters_stay_float():
    model = peft.get_peft_model(llama(), METHODS["lora"]())
    model.add_adapter("other", METHODS["lora"]())
    with model.disable_adapter():
        report = quantize_(model, Int8StaticConfig(tokens(1), quantize_head=True))
    assert len(report.layers) == 15 and list(report.skipped.values()) == ["part of a PEFT adapter"] * 16


@pytest.mark.parametrize("quantize_head", [False, True])
def test_a_classifier_head_moves_as_it_does_on_a_float_base(quantize_head):
    def movement(config):
        torch.manual_seed(0)
        model = transformers.LlamaForSequenceClassification(llama(pad_token_id=0).config)
        if config:
            quantize_(model, config)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
        before = model.score.weight.detach().clone()
        train(model, 5, 2e-5, labels=torch.tensor([0, 1, 1, 0]))
        return (model.score.weight - before).abs().max().item()

    assert movement(Int8DynamicConfig(quantize_head=quantize_head)) == pytest.approx(movement(None), rel=0.05)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_on_an_int8_head_is_saved_and_loads_on_an_int8_or_a_float_base(tied, tmp_path):
    quantize_(base := llama(tie_word_embeddings=tied).bfloat16(), Int8StaticConfig(tokens(1), quantize_head=True))
    config = peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    model.save_pretrained(tmp_path)
    expected = model(tokens()[0]).logits
    assert torch.equal(peft.PeftModel.from_pretrained(base, tmp_path)(tokens()[0]).logits, expected)
    on_float = peft.PeftModel.from_pretrained(llama(tie_word_embeddings=tied).bfloat16(), tmp_path)
    assert relative_error(on_float(tokens()[0]).logits, expected) < 0.1


def test_scales_and_folders_that_hold_int8_adapters_still_apply_and_load(tmp_path):
    model, other = (peft.get_peft_model(llama(), METHODS["lora"]()) for _ in range(2))
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    quantize_(model, Int8MeasuredConfig(dict.fromkeys(names, LayerScales(None)), {}, {}))
    qtensor.save(model, tmp_path / "model")
    qtensor.load(other, tmp_path / "model")
    assert len(int8_weights(model)) == len(int8_weights(other)) == 23


def dequantized(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        for name, param in list(module.named_parameters(recurse=False)):
            if isinstance(param, Int8Weight):
                setattr(module, name, nn.Parameter(param.float().dequantize(), requires_grad=False))
    return model.float()


def flat(model):
    return torch.cat([param.flatten() for param in dequantized(model).parameters()])


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("method", ["lora", "dora", "ia3", "loha", "oft", "conv1d", "bf16"])
def test_a_merge_keeps_an_update_that_is_smaller_than_a_code(method, safe_merge):
    model = gpt2() if method == "conv1d" else llama().to(torch.bfloat16 if method == "bf16" else torch.float32)
    quantize_(model, Int8DynamicConfig())
    before = flat(model)
    model = peft.get_peft_model(model, METHODS.get(method, peft.LoraConfig)())
    train(model, 1, {"ia3": 3e-3, "dora": 2e-4, "loha": 1e-2}.get(method, 4e-4))
    update = flat(dequantized(model).merge_and_unload()) - before
    change = flat(model.merge_and_unload(safe_merge=safe_merge)) - before
    assert 0 < update.abs().max() < 2e-3  # about one code
    assert (change @ update / update.square().sum()).item() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_compiled_layer_unmerges_as_an_eager_one_does(method):
    quantize_(model := llama(), Int8DynamicConfig())
    model = peft.get_peft_model(model, METHODS[method]())
    train(model, 1, 1e-2)
    eager = model.base_model.model.model.layers[0].mlp.down_proj
    eager.merge()
    eager.enable_adapters(False)  # so the next call unmerges
    compiled, x = copy.deepcopy(eager), torch.randn(2, eager.in_features)
    with torch.no_grad():
        assert torch.equal(torch.compile(compiled, backend="aot_eager")(x), eager(x))
    assert not compiled.merged and torch.equal(compiled.weight.codes, eager.weight.codes)


def test_boft_does_not_quantize_its_rotation_as_if_it_were_the_input():
    x = torch.randn(256, 64, generator=torch.Generator().manual_seed(0)) * torch.logspace(0, 1.7, 64)
    quantize_(model := nn.Sequential(nn.Linear(64, 64)), Int8StaticConfig([x]))
    model = peft.get_peft_model(model, peft.BOFTConfig(target_modules=["0"]))
    assert relative_error(model(x), dequantized(model)(x)) < 0.02


def test_the_merge_of_a_float_layer_still_compiles_whole():
    layer = peft.get_peft_model(llama(), METHODS["lora"]()).base_model.model.model.layers[0].mlp.down_proj
    torch.compile(lambda: layer.merge(), backend="eager", fullgraph=True)()
    assert layer.merged


@pytest.mark.parametrize("method", ["dora", "oft"])
@pytest.mark.parametrize("is_new_class", [False, True])
def test_a_layers_own_merge_is_a_merge_even_in_a_class_that_is_defined_later(method, is_new_class):
    quantize_(model := llama(), Int8StaticConfig(tokens(1)))
    model = peft.get_peft_model(model, METHODS[method]())
    train(model, 1, 2e-4)
    layer = model.base_model.model.model.layers[0].mlp.down_proj
    if is_new_class:
        layer.__class__ = type("Custom", (type(layer),), {"merge": inspect.unwrap(type(layer).merge)})
    before, on_floats = layer.weight.dequantize(), dequantized(layer)
    on_floats.merge()
    layer.merge()
    update, change = (on_floats.weight - before).flatten(), (layer.weight - before).flatten()
    assert (change @ update / update.square().sum()).item() == pytest.approx(1, abs=0.1)
    code = layer.weight.scale[:, None] * layer.weight.smoothing
    assert ((change - update).abs() < 1.1 * code.flatten()).all()


@pytest.mark.parametrize("peft_first", [False, True])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_lora_on_int8_experts_trains_and_survives_a_merge(kind, peft_first):
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = peft.get_peft_model(family(kind), config) if peft_first else family(kind)
    quantize_(model, Int8DynamicConfig())
    model = model if peft_first else peft.get_peft_model(model, config)
    train(model, 1, 4e-4)

    def experts(model):
        weights = (param for name, param in sorted(model.named_parameters()) if "experts" in name and param.ndim == 3)
        return torch.cat([weight.dequantize().flatten() for weight in weights])

    before = experts(dequantized(model).unload())
    update = experts(dequantized(model).merge_and_unload()) - before
    change = experts(model := model.merge_and_unload()) - before
    assert sum(weight.ndim == 3 for weight in int8_weights(model)) == 4
    assert (change @ update / update.square().sum()).item() == pytest.approx(1, abs=0.1)


def test_experts_that_have_adapters_are_calibrated_as_they_are_without():
    config = peft.LoraConfig(target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    plain, adapted = family("qwen3_moe"), peft.get_peft_model(family("qwen3_moe"), config)
    for model in (plain, adapted):
        quantize_(model, Int8StaticConfig(tokens(1)))
    [batch] = tokens(1, seed=1)
    with adapted.disable_adapter():
        assert torch.equal(adapted(batch).logits, plain(batch).logits)


def test_merging_and_unmerging_does_not_drift():
    quantize_(model := llama(), Int8DynamicConfig())
    model = peft.get_peft_model(model, METHODS["lora"]())
    train(model, 1, 1e-3)
    rounds = [torch.cat([weight.dequantize().flatten() for weight in int8_weights(model)])]
    with warnings.catch_warnings(action="error"):
        for index in range(20):
            model.base_model.merge_adapter(safe_merge=index % 2)
            model.unmerge_adapter()
            rounds.append(torch.cat([weight.dequantize().flatten() for weight in int8_weights(model)]))
    assert torch.equal(rounds[-1], rounds[2]) and relative_error(rounds[-1], rounds[0]) < 1e-3


@pytest.mark.parametrize("how", ["again", "safe merge", "measured", "reloaded"])
def test_a_static_model_warns_at_a_merge_and_can_be_calibrated_again(how, tmp_path):
    quantize_(model := llama(), Int8StaticConfig(tokens()))
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["up_proj"], lora_alpha=64, init_lora_weights=False)
    )
    with pytest.warns(UserWarning, match=r"stale.*recalibrate=True"):
        model = model.merge_and_unload(safe_merge=how == "safe merge")
    ids = tokens(seed=1)[0]
    expected = (fresh := dequantized(model))(ids).logits
    quantize_(fresh, Int8StaticConfig(tokens()))
    assert relative_error(model(ids).logits, expected) > 0.2
    config = Int8StaticConfig(tokens(), recalibrate=how == "reloaded")
    if how == "reloaded":
        qtensor.save(model, tmp_path / "merged")
        model = qtensor.from_pretrained(tmp_path / "merged")
    report = quantize_(model, qtensor.calibrate(model, config) if how == "measured" else config)
    assert len(report.layers) == 14 and torch.equal(model(ids).logits, fresh(ids).logits)
    assert not quantize_(model, Int8StaticConfig(tokens())).layers


def test_a_recalibration_that_fails_leaves_the_int8_weights():
    quantize_(model := llama(), Int8StaticConfig(tokens(1)))
    before = list(model.parameters())
    with pytest.raises(TypeError, match="tokenized"):
        quantize_(model, Int8StaticConfig(["text"], recalibrate=True))
    assert all(now is old for now, old in zip(model.parameters(), before, strict=True))


@pytest.mark.parametrize("wanted", [True, False])
def test_preparing_for_kbit_training_turns_activation_checkpointing_on(wanted):
    model = llama().bfloat16()
    quantize_(model, Int8DynamicConfig())
    peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=wanted)
    assert model.model.layers[0].gradient_checkpointing == wanted
    model = peft.get_peft_model(model, peft.LoraConfig(**TARGETS)).train()
    first, *_, last = train(model, steps=3, lr=1e-2)
    assert last < first and int8_weights(model)
