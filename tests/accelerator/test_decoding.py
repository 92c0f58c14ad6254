"""A decoding step of experts and of the int8 cache: on one device, with no sync, and with no copy of what is large."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_map_only

import qtensor
from qtensor import backend
from qtensor.attention import cached_states
from qtensor.attention.kv_cache import cache_keyword
from qtensor.kernels import reference
from qtensor.kernels.groups import sorting_linear
from tests.accelerator.runtime import HOST, alias_on
from tests.accelerator.usage import no_syncs
from tests.tiny_models import family, tokens

DEVICE = "mock:1"  # not the current one


@pytest.fixture
def grouped_kernel(monkeypatch):
    """Give the mock a kernel that reads the offsets on the device, as those of GPUs and NPUs do."""

    def on_the_device(*operands):
        assert {each.device for each in operands if isinstance(each, torch.Tensor)} == {torch.device(DEVICE)}
        return alias_on(1, loop(*tree_map_only(torch.Tensor, lambda each: alias_on(HOST, each), operands)))

    loop = reference.int8_grouped_linear
    monkeypatch.setattr(reference, "int8_grouped_linear", on_the_device)
    monkeypatch.setattr(reference, "int8_routed_linear", sorting_linear(on_the_device))
    backend._kernel.cache_clear()
    yield
    backend._kernel.cache_clear()


def experts_of(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3", "llama4"])
@torch.no_grad()
def test_generate_copies_no_expert_and_no_block_of_experts_waits(grouped_kernel, name):
    layers = {"num_hidden_layers": 2 if name == "deepseek_v3" else 1}
    on_host, ids = family(name, **layers), tokens(length=2)[0]
    qtensor.quantize_(on_host, qtensor.Int8DynamicConfig(skip=["*attn"]))
    model, usages = copy.deepcopy(on_host).to(DEVICE), []
    experts = experts_of(model)

    def forward(*arguments, forward=experts.forward, **options):
        with no_syncs() as usage:
            output = forward(*arguments, **options)
        usages.append(usage)
        return output

    experts.forward = forward
    options = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    actual, expected = model.generate(ids.to(DEVICE), **options), on_host.generate(ids, **options)
    torch.testing.assert_close(actual.logits, expected.logits, check_device=False, rtol=0, atol=0.02)
    copied = len(ids) * experts.gate_up_proj.codes[0].nbytes  # by a gather of one expert for each token
    assert len(usages) == 3 and all(usage.peak_memory < copied / 2 and not usage.uploaded for usage in usages[1:])


@torch.no_grad()
def test_compiled_experts_neither_copy_nor_wait(grouped_kernel):
    model = family("gpt_oss", num_hidden_layers=1, experts_implementation="batched_mm")
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(skip=["*attn"]))
    block, x = model.model.layers[0].mlp.to(DEVICE), torch.randn(2, 1, 96).to(DEVICE)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    compiled(x)
    with no_syncs() as usage:
        output, _ = compiled(x)
    assert torch.equal(output, block(x)[0]) and usage.peak_memory < block.experts.gate_up_proj.codes[0].nbytes


@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("mistral", {"sliding_window": 8})])
@torch.no_grad()
def test_a_padded_step_reads_the_cache_where_it_lies(monkeypatch, name, options):
    on_host, ids = family(name, num_hidden_layers=1, **options), tokens(length=12)[0]
    qtensor.quantize_(on_host, qtensor.Int8StaticConfig([ids], kv_cache=True, skip=["*"]))
    model, mask = copy.deepcopy(on_host).to(DEVICE), torch.arange(12) >= torch.arange(4)[:, None]

    def after_the_prompt(model):
        cache = qtensor.Int8KVCache(model)
        inputs, padding, given = ids.to(model.device), mask.to(model.device), {cache_keyword(model): cache}
        model(inputs[:, :10], attention_mask=padding[:, :10], **given)
        model(inputs[:, 10:11], attention_mask=padding[:, :11], **given)
        return cache.layers[0], lambda: model(inputs[:, 11:], attention_mask=padding, **given).logits

    (layer, step), expected = after_the_prompt(model), after_the_prompt(on_host)[1]()
    attention, buffer = model.model.layers[0].self_attn, layer.keys.untyped_storage()
    monkeypatch.setattr(attention, "forward", no_syncs()(attention.forward))
    monkeypatch.delattr(cached_states, "dequantize")
    torch.testing.assert_close(step().cpu(), expected, rtol=0, atol=1e-3)
    assert layer.keys.untyped_storage() is buffer
