"""Running an int8 model on an accelerator, which must never make the host wait."""

import contextlib

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from qtensor import Int8DynamicConfig, Int8StaticConfig, quantize_
from tests.accelerator.helpers import BATCHES, PROMPT, logits_of, one_block
from tests.accelerator.usage import measure, no_syncs

CONFIGS = {"dynamic": Int8DynamicConfig(quantize_head=True), "static": Int8StaticConfig(BATCHES)}
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    model = one_block().to("mock")
    quantize_(model, CONFIGS[request.param])
    return model


@pytest.mark.parametrize("context", [contextlib.nullcontext, lambda: torch.autocast("mock")], ids=["plain", "autocast"])
def test_a_decoding_step_neither_waits_nor_copies(model, context):
    prompt = PROMPT.to("mock")
    with torch.inference_mode(), context():
        cache = model(prompt, use_cache=True).past_key_values
        with no_syncs() as usage:
            model(prompt[:, :1], past_key_values=cache)
    assert usage.uploaded == usage.downloaded == 0


def test_generate_waits_and_copies_no_more_than_for_the_float_model(model):
    prompt, mask = PROMPT.to("mock"), (torch.arange(8) >= torch.arange(4)[:, None]).long().to("mock")
    costs = []
    for each in (one_block().to("mock"), model):
        with measure() as usage:
            each.generate(prompt, attention_mask=mask, **GREEDY)
        costs.append((usage.syncs, usage.uploaded, usage.downloaded))
    assert costs[0] == costs[1]


def test_the_step_that_generate_compiles_on_a_gpu_is_one_graph():
    from transformers import CompileConfig

    model, prompt = one_block("qwen3_moe").to("mock"), PROMPT.to("mock")
    quantize_(model, Int8DynamicConfig(rotate=False))
    graphs = []
    config = CompileConfig(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph, mode=None)
    config._compile_all_devices = True
    compiled = model.generate(prompt, cache_implementation="static", compile_config=config, **GREEDY)
    assert len(graphs) == 1 and torch.equal(compiled, model.generate(prompt, **GREEDY))


def test_an_int8_model_runs_under_fsdp2_on_one_device(mesh):
    model = one_block().to("mock")
    quantize_(model, Int8DynamicConfig())
    expected = logits_of(model)
    fully_shard(model.model.layers[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    assert torch.equal(logits_of(model), expected) and torch.equal(logits_of(model), expected)
