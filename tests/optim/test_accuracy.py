"""The gradients that break other 8-bit optimizers, with fp32 AdamW as the judge."""

import pytest
import torch
from torch import nn

from qtensor import AdamW8bit, Lion8bit, SGD8bit

LR = 1e-3


def steps_taken(optimizer_class, gradients, keep=slice(None), **options):
    """Each step's change, in units of the rate."""
    param, changes = nn.Parameter(torch.zeros(gradients[0].shape)), []
    optimizer = optimizer_class([param], lr=LR, weight_decay=0, **options)
    for index, param.grad in enumerate(gradients):
        param.data.zero_()
        optimizer.step()
        if index in range(len(gradients))[keep]:
            changes.append(param.detach() / LR)
    return torch.stack(changes)


def both(gradients, keep=slice(None)):
    return steps_taken(AdamW8bit, gradients, keep), steps_taken(torch.optim.AdamW, gradients, keep)


def rms(values):
    return values.square().mean().sqrt()


@pytest.mark.parametrize(("ratio", "limit"), [(10, 1.02), (100, 1.07), (1e3, 1.25), (1e4, 2)])
def test_small_gradients_beside_large_ones_step_as_in_fp32(ratio, limit):
    gradients = torch.randn(500, 16, 256)
    gradients[..., 128:] /= ratio
    ours, theirs = (steps[..., 128:] for steps in both(gradients))
    assert 1 / limit <= rms(ours) / rms(theirs) <= limit
    assert ours.abs().max() <= 4 * theirs.abs().max()


def test_steps_recover_after_half_a_block_drops_100_fold():
    gradients = torch.randn(4500, 16, 256)
    gradients[500:, :, 128:] /= 100
    ours, theirs = (steps[..., 128:] for steps in both(gradients, keep=slice(-100, None)))
    assert 1 / 1.5 <= rms(ours) / rms(theirs) <= 1.5


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_non_finite_gradient_harms_its_own_element_only(poison, amsgrad):
    gradients = torch.randn(20, 16, 256)
    gradients[5, 3, 7] = poison
    ours, theirs = (steps_taken(kind, gradients, amsgrad=amsgrad) for kind in (AdamW8bit, torch.optim.AdamW))
    ours[:, 3, 7] = theirs[:, 3, 7] = 0
    assert rms(ours[:, 3] - theirs[:, 3]) < 0.05 * rms(theirs[:, 3])
    assert ours.isfinite().all()


def test_a_weight_without_gradient_moves_by_decay_alone():
    param = nn.Parameter(torch.ones(16, 256))
    optimizer = AdamW8bit([param], lr=LR, weight_decay=0.1)
    for _ in range(100):
        param.grad = torch.randn(16, 256) * (torch.arange(256) % 2)
        optimizer.step()
    torch.testing.assert_close(param[:, ::2], torch.full((16, 128), (1 - LR * 0.1) ** 100))


def test_a_weight_stops_after_its_gradient_has_gone():
    gradients = torch.randn(400, 16, 256) + 1
    gradients[50:, :, ::2] = 0
    ours, _ = both(gradients, keep=slice(-50, None))
    assert ours[..., ::2].abs().max() < 1e-3


def test_one_gradient_of_1e20_sends_no_weight_away():
    gradients = torch.randn(200, 16, 256)
    gradients[20, 3, 7] = 1e20
    ours, theirs = both(gradients)
    assert ours.isfinite().all() and ours.abs().max() <= 2 * theirs.abs().max()
    assert rms(ours[:, 4:] - theirs[:, 4:]) < 0.05 * rms(theirs)


def test_an_embedding_with_zipf_ids_survives_a_spike_and_a_nan():
    target, start = torch.randn(1000, 64), torch.randn(1000, 64)
    batches = torch.multinomial(1 / torch.arange(1.0, 1001), 400 * 64, replacement=True).view(400, 64)

    def run(optimizer_class):
        table = nn.Parameter(start.clone())
        optimizer = optimizer_class([table], lr=1e-2)
        for step, ids in enumerate(batches):
            table.grad = torch.zeros(1000, 64).index_add_(0, ids, (table.detach() - target)[ids] / 64)
            if step == 50:
                table.grad[2, 5], table.grad[4, 9] = 1e4, torch.nan
            optimizer.step()
        return table.detach()

    ours, theirs = run(AdamW8bit), run(torch.optim.AdamW)
    assert torch.equal(ours.isnan(), theirs.isnan())
    ours, theirs = ours.nan_to_num(), theirs.nan_to_num()
    assert (ours - start).abs().max() <= 1.2 * (theirs - start).abs().max()
    assert rms(ours - target) <= 1.02 * rms(theirs - target)
    for row in (2, 4):
        assert rms((ours - target)[row]) <= 1.5 * rms((theirs - target)[row])


@pytest.mark.parametrize("steady", [0.0, 0.05])
@pytest.mark.parametrize(("optimizer_class", "options"), [(SGD8bit, {"momentum": 0.99}), (Lion8bit, {})])
def test_a_momentum_decays_while_its_weight_and_its_neighbours_stand_still(optimizer_class, options, steady):
    param = nn.Parameter(torch.randn(16, 256))
    optimizer = optimizer_class([param], lr=0, **options)
    param.grad = torch.rand(16, 256)
    param.grad[:, 0] = 1
    for step in range(3000):
        if step == 1500:
            param.grad[:, 1:] = steady
        optimizer.step()
    (momentum,) = (value.dequantize() for value in optimizer.state[param].values())
    largest = 100 if optimizer_class is SGD8bit else 1
    assert momentum[:, 0] == pytest.approx(torch.full((16,), largest), rel=0.01)
    assert momentum[:, 1:].mean() / largest == pytest.approx(steady, rel=0.02, abs=1e-5)


@pytest.mark.parametrize(("ratio", "tolerance"), [(0.5, 0.02), (1.1 * 2**-5, 0.1), (1e-2, 0.12), (1e-6, 0.12)])
def test_a_second_moment_decays_at_fp32s_rate_on_both_slopes(ratio, tolerance):
    param = nn.Parameter(torch.zeros(16, 256))
    optimizer = AdamW8bit([param])
    param.grad = torch.zeros(16, 256)
    param.grad[:, 0] = 1
    optimizer.step()
    moment = optimizer.state[param]["exp_avg_sq"]
    moment.copy_(torch.where(param.grad == 1, 1.0, ratio**2))
    start = moment.dequantize()[:, 1:].mean()
    for _ in range(1000):
        optimizer.step()
    assert (start / moment.dequantize()[:, 1:].mean()).log().item() == pytest.approx(1, abs=tolerance)
