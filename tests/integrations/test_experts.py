"""transformers' experts in int8, which take their ids where `batched_mm` would copy them."""

import inspect

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.integrations import moe

from qtensor import Int8DynamicConfig, Int8Weight, ops, quantize_
from qtensor.ops.lowering import LOWERINGS
from tests.tiny_models import family, relative_error, tokens

EXPERTS, WIDTH = 4, 32
FLAGS = {"has_gate", "has_bias", "is_transposed", "is_concatenated", "has_post_expert_norm"}
KNOWN = inspect.signature(moe.use_experts_implementation).parameters.keys() - {"experts_class", "experts_interface"}


@pytest.fixture(autouse=True)
def copies(monkeypatch):
    """The number of experts in each gather."""
    counts, index = [], Int8Weight._handlers[torch.ops.aten.index.Tensor]
    monkeypatch.setitem(
        Int8Weight._handlers, torch.ops.aten.index.Tensor, lambda w, ids: counts.append(len(ids[0])) or index(w, ids)
    )
    return counts


def make_experts(dtype=torch.float32, **flags):
    @moe.use_experts_implementation(**flags)
    class Experts(nn.Module):
        num_experts, act_fn = EXPERTS, torch.tanh

        def __init__(self, config):
            super().__init__()

        def _apply_post_expert_norm(self, rows, ids):
            return rows * torch.arange(1, EXPERTS + 1)[ids, None]

    experts = Experts(type("Config", (), {"_experts_implementation": "batched_mm"}))
    up = {"gate_up_proj": 2 * WIDTH} if experts.has_gate else {"up_proj": WIDTH}
    for name, outputs in (up | {"down_proj": WIDTH}).items():
        values = torch.randn(EXPERTS, outputs, WIDTH, dtype=dtype)
        values = values.mT if experts.is_transposed else values
        weight = Int8Weight.from_float(values, rotation=16, transposed=experts.is_transposed)
        setattr(experts, name, nn.Parameter(weight, requires_grad=False))
        setattr(experts, f"{name}_bias", nn.Parameter(torch.randn(EXPERTS, outputs, dtype=dtype)))
    return experts


def routed(count=5, dtype=torch.float32):
    weights, ids = torch.rand(count, EXPERTS).topk(2)
    return torch.randn(count, WIDTH, dtype=dtype), ids, weights


def test_we_know_every_kind_of_experts_that_transformers_has():
    assert KNOWN <= FLAGS


@pytest.mark.parametrize(
    "flags",
    [{}, {"has_gate": False, "has_bias": True}, *({flag: True} for flag in sorted(KNOWN - {"has_gate"}))],
    ids=str,
)
@torch.no_grad()
def test_each_kind_gives_the_bits_of_both_stock_functions_and_copies_no_expert(copies, flags):
    experts, (x, ids, weights) = make_experts(torch.bfloat16, **flags), routed(dtype=torch.bfloat16)
    ids[0, 1], weights[0, 1], experts._is_expert_parallel = EXPERTS, 0, True  # an expert of another rank
    output = experts(x, ids, weights)
    assert not copies
    for stock in (moe.batched_mm_experts_forward, moe.grouped_mm_experts_forward):
        assert torch.equal(output, stock(experts, x, ids, weights))
    assert copies == [10, 10]


@pytest.mark.parametrize("implementation", ["batched_mm", "auto"])
@pytest.mark.parametrize("kind", ["skipped", "adapted"])
@pytest.mark.parametrize(("name", "transposed"), [("gate_up_proj", False), ("down_proj", True)])
@torch.no_grad()
def test_an_int8_stack_beside_a_float_one_is_not_copied(monkeypatch, copies, name, transposed, kind, implementation):
    if implementation not in moe.ALL_EXPERTS_FUNCTIONS:
        pytest.skip(f"this transformers has no {implementation}")
    monkeypatch.setitem(getattr(moe, "_DEVICE_STRATEGIES", {}), "cpu", lambda _: (3.35e12, True))  # as an H100 chooses
    experts, (x, ids, weights) = make_experts(has_bias=True, is_transposed=transposed), routed()
    ids[0, 1], weights[0, 1], experts._is_expert_parallel = EXPERTS, 0, True
    experts.config._experts_implementation = implementation
    if kind == "skipped":
        setattr(experts, name, nn.Parameter(getattr(experts, name).dequantize().contiguous()))
    else:
        parametrize.register_parametrization(experts, name, nn.Tanh())
    output = experts(x, ids, weights)
    assert not copies
    assert relative_error(output, moe.batched_mm_experts_forward(experts, x, ids, weights)) < 1e-3


def test_another_interface_needs_no_grouped_function():
    class OnlyBatched(moe.ExpertsInterface):
        _global_mapping = {"batched_mm": lambda *inputs: "its own"}  # noqa: RUF012

    experts = make_experts(experts_interface=OnlyBatched())
    experts.gate_up_proj = experts.down_proj = None
    assert experts(*routed()) == "its own"


def test_prompts_and_gradients_copy_no_expert_either(copies):
    experts, (x, *routing) = make_experts(has_bias=True), routed(1100)
    with torch.no_grad():
        prompt = experts(x, *routing)
    few = experts(x[:3].requires_grad_(), *(each[:3] for each in routing))
    few.sum().backward()
    assert torch.equal(few, prompt[:3]) and experts.down_proj_bias.grad.any() and not copies


@torch.no_grad()
def test_a_repeated_call_sees_new_ids_new_weights_and_a_freed_one():
    experts, other, inputs = make_experts(), make_experts(), routed()
    experts(*routed())
    experts.down_proj.data, experts.gate_up_proj = other.down_proj.data, other.gate_up_proj
    assert torch.equal(experts(*inputs), moe.grouped_mm_experts_forward(other, *inputs))
    experts.down_proj.scale.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or shrunk"):
        experts(*inputs)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
@torch.no_grad()
def test_a_model_gives_the_same_logits_eagerly_and_in_one_graph(copies, name):
    model, ids = family(name, num_hidden_layers=1, experts_implementation="grouped_mm"), tokens(1, length=1)[0]
    quantize_(model, Int8DynamicConfig(skip=["*attn"]))
    expected = model(ids).logits
    model.set_experts_implementation("batched_mm")
    assert torch.equal(model(ids).logits, expected)
    block, x = model.model.layers[0].mlp, torch.randn(3, 1, 96)
    torch.testing.assert_close(torch.compile(block, backend="aot_eager", fullgraph=True)(x), block(x), rtol=0, atol=0)
    assert not copies


def test_the_op_lowers_to_stock_ones():
    weight, ids = make_experts().down_proj, torch.tensor([3, 0, EXPERTS, 3, -1, 1])
    operands = torch.randn(3, WIDTH), ids, *weight._quantizer, weight.codes, weight.scale
    torch.testing.assert_close(LOWERINGS[ops.int8_routed_linear](*operands), ops.int8_routed_linear(*operands))
