import pytest
import torch
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

from qtensor import AdamW8bit, HostMirror, fuse_
from tests.checkpoint.helpers import (
    assert_same,
    build,
    copy_threads_blocked,
    is_in_buffer,
    save_in_process,
    saved_state,
    state_of,
    train,
)


@pytest.mark.parametrize("kind", [AdamW8bit, torch.optim.AdamW])
def test_accelerates_optimizer_is_fused_and_its_step_waits_for_copies(kind, tmp_path):
    from accelerate import Accelerator

    model, optimizer = Accelerator(cpu=True).prepare(*build(kind))
    buffer, twin = fuse_(model, optimizer), build(kind)
    mirror, before = HostMirror(buffer.handle()), model.gate.weight.detach().clone()
    with copy_threads_blocked(mirror):
        mirror.copy()
        train(model, optimizer, [0, 1])
    assert torch.equal(mirror.state_dict()["model"]["gate.weight"], before)
    optimizer.load_state_dict(optimizer.state_dict())
    assert is_in_buffer(buffer, optimizer.state[model.hidden.weight]["exp_avg"])
    train(*twin, [0, 1])
    assert_same(saved_state(save_in_process(buffer, tmp_path / "a"), kind), state_of(*twin))


def refuse_wrappers():
    model, inner = build(torch.optim.AdamW)
    address = model.gate.weight.data_ptr()
    zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    for wrapper in (zero, PostLocalSGDOptimizer(inner, PeriodicModelAverager(4))):
        with pytest.raises(TypeError, match=f"{type(wrapper).__name__} wraps AdamW and keeps its state apart"):
            fuse_(model, wrapper)
    assert model.gate.weight.data_ptr() == address and not inner.state


def test_a_wrapper_with_state_of_its_own_is_refused_before_anything_changes(ranks):
    ranks.run(2, refuse_wrappers)


class Sharpness(torch.optim.Optimizer):
    """As the common implementation of SAM, whose state dict lacks the inner optimizer's moments."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.base_optimizer = torch.optim.AdamW(self.param_groups)


def test_a_wrapper_that_would_not_save_the_inner_state_is_refused():
    with pytest.raises(TypeError, match="Sharpness wraps AdamW"):
        fuse_(*build(Sharpness))


def test_two_optimizers_do_not_share_a_key(tmp_path):
    model, _ = build()
    optimizers = [torch.optim.SGD(layer.parameters()) for layer in (model.hidden, model.gate)]
    buffer = fuse_(model, *optimizers)
    for number, optimizer in enumerate(optimizers):
        optimizer.state["step"] = number
    with pytest.raises(ValueError, match="different state under the key 'step'"):
        save_in_process(buffer, tmp_path / "a")
