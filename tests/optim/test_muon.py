"""Which parameters Muon takes, and that it makes no update of rounding noise."""

import pytest
import torch
from torch import nn

from benchmarks.peers import Lion
from qtensor import Lion8bit, Muon8bit
from tests.optim.helpers import distance
from tests.tiny_models import family


def moved(kind, grads):
    optimizer = kind([param := nn.Parameter(torch.zeros_like(grads[0]))], weight_decay=0)
    for grad in grads:
        param.grad = grad.clone()
        optimizer.step()
    return param.detach()


def low_rank_gradients(case, rows, columns):
    torch.manual_seed(0)
    left, right = torch.randn(rows, 4), torch.randn(4, columns)
    if case == "idle":
        return [left @ right] + [torch.zeros(rows, columns)] * 39
    return [left @ torch.randn(4, 4) @ right for _ in range(40)]


@pytest.mark.parametrize(("case", "tolerance"), [("idle", 0.2), ("steady", 0.5)])
@pytest.mark.parametrize("shape", [(64, 64), (128, 32)])
def test_the_null_space_of_a_low_rank_momentum_gets_no_update(case, tolerance, shape):
    grads = low_rank_gradients(case, *shape)
    ours, theirs = moved(Muon8bit, grads), moved(torch.optim.Muon, grads)
    assert 0.9 < ours.norm() / theirs.norm() < 1.1
    assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_small_singular_values_that_stand_above_the_noise_are_still_lifted():
    torch.manual_seed(0)
    left, right = torch.linalg.qr(torch.randn(64, 64))[0], torch.linalg.qr(torch.randn(128, 64))[0]
    grads = [left * torch.arange(1.0, 65).reciprocal() @ right.T]
    assert distance(*([moved(kind, grads)] for kind in (Muon8bit, torch.optim.Muon)), [torch.zeros(64, 128)]) < 0.08


@pytest.mark.parametrize("shape", [(32, 128), (128, 32)])
@pytest.mark.parametrize("outlier", [(3, ...), (..., 3)], ids=["row", "column"])
def test_a_huge_row_or_column_does_not_make_the_rest_pass_for_noise(shape, outlier):
    torch.manual_seed(0)
    grads = torch.randn(shape) + torch.randn(5, *shape)
    grads[(slice(None), *outlier)] *= 500
    ours, theirs = moved(Muon8bit, grads), moved(torch.optim.Muon, grads)
    assert (ours - theirs).norm() < 0.2 * theirs.norm()


def test_lion_takes_no_sign_of_rounding_noise():
    grads = low_rank_gradients("idle", 64, 64)
    grads[0][:, ::2] = 0
    ours, theirs = moved(Lion8bit, grads), moved(Lion, grads)
    assert not ours[:, ::2].any() and (ours * theirs >= 0).all() and ours.norm() <= theirs.norm()


def names_for_muon(model):
    matrices, others = Muon8bit.split_parameters(model)
    assert dict(matrices + others).keys() == dict(model.named_parameters()).keys()
    return [name for name, _ in matrices]


def test_convolutions_embeddings_and_heads_are_left_to_adamw():
    convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    layers = nn.Embedding(9, 8), nn.Conv1d(8, 8, 3), convolution, nn.Conv2d(8, 8, 3), nn.Linear(8, 8), nn.Linear(8, 9)
    assert names_for_muon(nn.Sequential(*layers)) == ["4.weight"]


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("gpt_oss", {"q_proj", "k_proj", "v_proj", "o_proj", "router", "gate_up_proj", "down_proj"}),
        ("mamba", {"in_proj", "x_proj", "dt_proj", "out_proj"}),
    ],
)
def test_muon_takes_the_matrices_and_experts_of_any_familys_layers(model_type, expected):
    pytest.importorskip("transformers")
    assert {name.removesuffix(".weight").rpartition(".")[2] for name in names_for_muon(family(model_type))} == expected
