import sys
import threading

import pytest
import torch
from torch import nn

from qtensor import Int8StaticConfig, calibrate
from qtensor.models.folds import find_folds
from qtensor.models.hf.attention import watch_attention
from qtensor.models.module_view import attention_layers
from qtensor.models.probing import copy_module
from tests.tiny_models import activations, llama, mlp, tokens


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("calls", torch.zeros(()))
        self.step = self.count

    def count(self):
        self.calls += 1

    def forward(self, x):
        self.step()
        return super().forward(x)


def test_running_a_copy_leaves_no_trace_in_the_original():
    original, seen = Counting(), []
    original.register_forward_hook(lambda *_: seen.append(1))
    copy = copy_module(original, lambda tensor: tensor)
    assert torch.equal(copy(torch.zeros(2)), original.bias)
    assert (copy.calls, original.calls, seen) == (1, 0, [])
    assert original.training and not copy.training


def gpu_kernel(self, *args, **kwargs):
    raise RuntimeError("This kernel needs a GPU.")


def test_folds_are_found_beside_hub_kernels_that_need_a_gpu():
    model = llama()
    expected = [(fold.producer, fold.readers) for fold in find_folds(model)]
    functions = [each for module in model.modules() for each in getattr(module, "_kernel_funcs", {}).values()]
    if not functions:
        pytest.skip("needs the kernels package")
    for module in [*functions, model.model.norm]:
        module.forward = gpu_kernel.__get__(module)  # as `kernelize` does
    assert [(fold.producer, fold.readers) for fold in find_folds(model)] == expected
    with pytest.raises(RuntimeError, match="needs a GPU"):
        model.model.layers[0](torch.ones(1, 1, 96), position_embeddings=(torch.ones(1, 1, 16),) * 2)


def test_a_language_model_whose_folds_cannot_be_found_says_so():
    class NeedsItsHook(nn.Module):
        def forward(self, x, mask):
            return x

    model = llama()
    model.model.norm = NeedsItsHook()
    model.model.norm.register_forward_pre_hook(lambda _, args: (*args, None))
    with pytest.warns(UserWarning, match="Smoothing ignores the folds.*copy of LlamaForCausalLM cannot run"):
        calibrate(model, Int8StaticConfig(tokens(1)))
    with pytest.raises(ValueError, match="exportable=True needs to fold the smoothing"):
        calibrate(model, Int8StaticConfig(tokens(1), exportable=True))


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
@torch.no_grad()
def test_watching_attention_changes_no_result_and_no_other_model(implementation):
    model, ids, seen = llama(attn_implementation=implementation), tokens(1)[0], {}
    other = type(model)(model.config)
    mask = torch.ones_like(ids).triu(1)
    expected = model(ids, attention_mask=mask, use_cache=False).logits
    with watch_attention(attention_layers(model), lambda name, *states: seen.update({name: states})):
        other(ids)
        assert not seen and model.config._attn_implementation == implementation
        assert torch.equal(model(ids, attention_mask=mask, use_cache=False).logits, expected)
    assert list(seen) == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert [each.shape[1] for each in seen["model.layers.0.self_attn"]] == [6, 2, 2]
    assert all(layer.config is model.config for layer in attention_layers(model).values())


def eager_attention_forward(module, query, key, value):
    return query, None


class RemoteAttention(torch.nn.Module):
    """It finds its function as models did before `get_interface`, which remote code has copied."""

    def forward(self, states, interface, implementation):
        if implementation == "eager":
            return eager_attention_forward(self, query=states, key=states, value=states)
        return interface[implementation](self, states, states, states, None)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_layer_that_finds_its_attention_function_itself_is_watched_once(implementation):
    from transformers import AttentionInterface

    def functions():
        return eager_attention_forward, AttentionInterface()["sdpa"], AttentionInterface.get_interface

    layer, seen, before = RemoteAttention(), [], functions()
    with watch_attention({"remote": layer}, lambda name, *states: seen.append((name, len(states)))):
        layer(torch.ones(1, 2, 3, 4), AttentionInterface(), implementation)
    assert seen == [("remote", 3)] and functions() == before


def test_a_watch_outlives_one_that_another_thread_began_earlier():
    first, second, seen = llama(), llama(), []
    began, may_end = threading.Event(), threading.Event()

    def watch_first():
        with watch_attention(attention_layers(first), lambda *_: None):
            began.set()
            may_end.wait(30)

    thread = threading.Thread(target=watch_first)
    thread.start()
    assert began.wait(30)
    with watch_attention(attention_layers(second), lambda name, *_: seen.append(name)):
        may_end.set()
        thread.join()
        second(tokens(1)[0])
    assert seen == list(attention_layers(second))


def test_a_plain_module_is_calibrated_without_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert list(calibrate(mlp(), Int8StaticConfig(activations())).fqn_to_config) == ["0", "2"]
