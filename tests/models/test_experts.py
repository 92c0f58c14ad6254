import pytest
import torch
import torch.nn.functional as F
from torch import nn

from qtensor import Int8DynamicConfig, Int8Weight, quantize_
from qtensor.quantization.selection import ROUTER, TOWER, select
from qtensor.tensors.strict import strict_mode
from tests.own_experts import Listed, Stacked
from tests.tiny_models import FAMILIES, activations, family, llama, relative_error, tokens


def int8_names(model):
    return {name for name, parameter in model.named_parameters() if isinstance(parameter, Int8Weight)}


def median_error(actual, expected):
    """Rounding sends a few tokens to other experts, and those would dominate a mean."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


@pytest.mark.parametrize("name", [*FAMILIES, "llama4", "qwen2_moe"])
@torch.no_grad()
def test_nearly_all_of_the_decoder_blocks_is_int8(name):
    model, ids = family(name), tokens(1)[0]
    expected = model(ids).logits
    quantize_(model, Int8DynamicConfig())
    blocks = [parameter for name, parameter in model.named_parameters() if ".layers." in name]
    int8 = [parameter for parameter in blocks if isinstance(parameter, Int8Weight)]
    assert sum(map(torch.numel, int8)) >= 0.97 * sum(map(torch.numel, blocks))
    with strict_mode():
        assert 0 < median_error(model(ids).logits, expected) < 0.12


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
@pytest.mark.parametrize(("name", "transposed"), [("mixtral", False), ("gpt_oss", True)])
def test_square_experts_are_oriented_on_meta_in_every_implementation(name, transposed, implementation):
    with torch.device("meta"):
        model = family(name, intermediate_size=96, experts_implementation=implementation)
        stacks = [layer for layer in select(model, (), False, None).layers if layer.experts]
    assert [(layer.attribute, *layer.stack) for layer in stacks] == 2 * [
        ("gate_up_proj", transposed, True),
        ("down_proj", transposed, False),
    ]


def test_llama4s_experts_are_not_taken_for_a_block_where_another_width_fits_by_chance():
    with torch.device("meta"):  # 3 tokens of 2 * 64 channels can be viewed as one of 96 for each of 4 experts
        model = family("llama4", num_hidden_layers=1, intermediate_size=64)
        experts = {layer.experts for layer in select(model, (), False, None).layers if layer.experts}
    assert [each.convention.is_per_token for each in experts] == [False]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("style", Stacked.STYLES)
def test_a_users_own_experts_are_found_and_their_router_stays_float(style, mode):
    with mode():
        model, x = Stacked(style), activations()[0]
        expected = model(x)
        report = quantize_(model, Int8DynamicConfig())
        assert int8_names(model) == {"up", "down"} and report.skipped == {"choose": ROUTER}
        with strict_mode():
            assert 0 < relative_error(model(x), expected) < 0.05


class Odd(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.stack, self.use = nn.Parameter(torch.randn(4, 8, 8)), use

    def forward(self, x):
        return self.use(x, self.stack)


@pytest.mark.parametrize(
    ("use", "reason"),
    [
        (lambda x, stack: x @ stack.mean(dim=0), "aten.mean"),
        (lambda x, stack: F.linear(x @ stack[0], stack[0]), "other dimension"),
        (lambda x, stack: F.linear(x, stack.reshape(-1, 8)), "3-D, and"),
        (lambda x, stack: x["only a dict will do"], "could not be run"),
    ],
)
def test_other_3d_parameters_stay_float_with_a_reason(use, reason):
    report = quantize_(model := Odd(use), Int8DynamicConfig())
    assert not int8_names(model) and reason in report.skipped["stack"]


def dbrx_block():
    from transformers.models.dbrx.modeling_dbrx import DbrxConfig, DbrxFFN

    return DbrxFFN(DbrxConfig(d_model=32, ffn_config={"hidden_size": 32, "ffn_hidden_size": 32}))


@pytest.mark.parametrize(
    ("make", "routers"),
    [
        (lambda: family("llama4", num_hidden_layers=1), ["model.layers.0.feed_forward.router"]),
        (lambda: family("qwen2_moe", num_hidden_layers=1), ["model.layers.0.mlp.shared_expert_gate"]),
        (Listed, ["choose"]),
        (dbrx_block, ["router.layer"]),
        (lambda: nn.ModuleDict({"layers": nn.ModuleList([llama(), llama()]), "out": nn.Linear(8, 2)}), []),
    ],
)
def test_routers_that_are_linear_layers_stay_float(make, routers):
    skipped = select(make(), (), False, None).skipped
    assert [name for name, reason in skipped.items() if reason == ROUTER] == routers


def test_skip_names_one_stack_or_all_and_a_filter_for_linear_layers_still_works():
    model = family("mixtral")
    quantize_(model, Int8DynamicConfig(skip=["*0.mlp.experts", "*.down_proj", "*attn"]))
    assert int8_names(model) == {"model.layers.1.mlp.experts.gate_up_proj"}
    report = quantize_(model := family("mixtral"), Int8DynamicConfig(), lambda module, name: module.in_features > 8)
    assert len(int8_names(model)) == 8 and "in_features" in report.skipped["model.layers.0.mlp.experts.down_proj"]


def test_the_vision_tower_stays_float_unless_it_is_asked_for_or_is_the_model():
    def visual(model):
        return {name for name in int8_names(model) if ".visual." in name}

    report = quantize_(model := family("qwen3_vl"), Int8DynamicConfig())
    assert not visual(model) and report.skipped["model.visual.merger.linear_fc1"] == TOWER
    quantize_(model, Int8DynamicConfig(quantize_vision=True))
    quantize_((other := family("qwen3_vl")).model.visual, Int8DynamicConfig())
    assert visual(model) == visual(other) and len(visual(model)) == 12
