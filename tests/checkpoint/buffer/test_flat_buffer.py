import copy
import functools
import gc
import io
import itertools
import json
import pickle
import weakref
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from qtensor import AdamW8bit, FlatView, Int8Weight, OptimState8bit, fuse_
from tests.checkpoint.helpers import (
    Lora,
    Net,
    assert_same,
    backward,
    build,
    file_size_limit,
    is_in_buffer,
    memory_bytes,
    save_in_process,
    state_of,
    stock_load,
    train,
)
from tests.optim.helpers import reloaded

SETUPS = {
    "8-bit": build,
    "24-bit master": functools.partial(build, dtype=torch.bfloat16, master_weight_bits=24),
    "32-bit master, amsgrad": functools.partial(build, dtype=torch.bfloat16, master_weight_bits=32, amsgrad=True),
    "int8 base": functools.partial(build, model=Lora),
    "AdamW": functools.partial(build, torch.optim.AdamW),
    "fused AdamW": functools.partial(build, torch.optim.AdamW, fused=True),
    "SGD": functools.partial(build, torch.optim.SGD, momentum=0.9, dampening=0.5),
}


def tensors_of(model, optimizer):
    return [*model.state_dict().values(), *(value for state in optimizer.state.values() for value in state.values())]


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_fused_training_gives_the_same_bits(setup, steps_before):
    plain, fused = setup(), setup()
    train(*plain, range(4))
    train(*fused, range(steps_before))
    buffer = fuse_(*fused)
    train(*fused, range(steps_before, 4))
    if isinstance(fused[1], torch.optim.SGD):  # its state comes with the first step
        buffer.refresh()
    assert all(is_in_buffer(buffer, tensor) for tensor in tensors_of(*fused))
    assert_same(state_of(*fused), state_of(*plain))


def test_identity_ties_gradients_and_hooks_survive():
    model, optimizer = build()
    backward(model, 0)
    params, grads, calls = list(model.parameters()), [param.grad for param in model.parameters()], []
    model.hidden.weight.register_hook(calls.append)
    fuse_(model, optimizer)
    for now, param, grad in zip(model.parameters(), params, grads, strict=True):
        assert now is param and now.grad is grad and type(now) is nn.Parameter
    assert model.head.weight is model.embedding.weight
    backward(model, 1)
    assert len(calls) == 1


@pytest.mark.skipif(torch.__version__ < "2.12", reason="a storage's memory cannot be swapped")
def test_views_from_before_fusing_or_a_rebuild_follow_the_weights():
    model, optimizer = build()
    views, array = [model.hidden.weight.detach()[1]], model.hidden.weight.detach().numpy()
    start = array.copy()
    buffer = fuse_(model, optimizer)
    views.append(model.state_dict()["hidden.weight"][1])
    model.register_buffer("late", torch.zeros(1))
    buffer.refresh()
    train(model, optimizer, [0])
    assert all(torch.equal(view, model.hidden.weight[1]) for view in views)
    assert (array == start).all()


def test_tensors_that_share_memory_still_do():
    whole = torch.arange(24.0).view(4, 6)
    model = nn.ParameterDict({"all": whole, "columns": whole[:, 1:3], "flipped": whole.T})
    model.register_buffer("odd_bytes", whole.view(-1).view(torch.uint8)[5:9])
    buffer = fuse_(model)
    model["all"].data.neg_()
    expected = -torch.arange(24.0).view(4, 6)
    assert torch.equal(model["columns"], expected[:, 1:3]) and torch.equal(model["flipped"], expected.T)
    assert torch.equal(model.odd_bytes, expected.view(-1).view(torch.uint8)[5:9])
    assert buffer.nbytes == 256


def test_odd_tensors_keep_their_values_and_layout():
    odd = {
        "channels_last": torch.randn(4, 3, 2, 2).contiguous(memory_format=torch.channels_last),
        "scalar": torch.tensor(3.0, dtype=torch.float64),
        "empty": torch.empty(0, 5),
        "flags": torch.tensor([True, False, True]),
        "expanded": torch.randn(3, 1).expand(3, 4),
        "complex": torch.randn(3, dtype=torch.complex64),
    }
    model = nn.Module()
    for name, tensor in copy.deepcopy(odd).items():
        model.register_buffer(name, tensor)
    with torch.inference_mode():
        model.register_buffer("inference", torch.ones(3))
    model.register_buffer("view", FlatView.of(torch.ones(8, dtype=torch.uint8), 4, [3], torch.int8))
    views = fuse_(model).views()
    assert model.view.data_ptr() == views["model.view"].data_ptr()
    for name, tensor in (odd | {"inference": torch.ones(3), "view": torch.ones(3, dtype=torch.int8)}).items():
        for found in (getattr(model, name), views[f"model.{name}"]):
            assert torch.equal(found, tensor) and (found.dtype, found.stride()) == (tensor.dtype, tensor.stride())


def test_the_table_is_aligned_and_complete():
    model, optimizer = build(dtype=torch.bfloat16, master_weight_bits=32)
    buffer = fuse_(model, optimizer)
    entries = {entry["name"]: entry for entry in json.loads(json.dumps(buffer.table()))["entries"]}
    assert entries.pop("model.head.weight")["offset"] == entries["model.embedding.weight"]["offset"]
    views = buffer.views()
    for first, second in itertools.pairwise(entries.values()):
        assert 0 <= second["offset"] - first["offset"] - views[first["name"]].nbytes < 256
    assert all(views[name].dense().data_ptr() % 256 == 0 for name in entries)
    assert all(views[name].offset == entry["offset"] for name, entry in entries.items())
    prefix = "optim.state.hidden.weight."
    assert {name.removeprefix(prefix): entry["dtype"] for name, entry in entries.items() if prefix in name} == {
        "step": "float32",
        "exp_avg.codes": "uint8",
        "exp_avg.scale": "float32",
        "exp_avg_sq.codes": "uint8",
        "exp_avg_sq.scale": "float32",
        "master_high": "int8",
        "master_low": "int8",
    }


def test_the_table_keeps_its_format():
    model = nn.Linear(64, 64, dtype=torch.bfloat16)
    table = fuse_(model, AdamW8bit(model.parameters(), master_weight_bits=24)).table()
    assert table == json.loads((Path(__file__).parents[1] / "golden" / "table-v1.json").read_text())


def test_state_keeps_its_classes_and_dense_state_knows_its_offset():
    model, optimizer = build(model=Lora)
    buffer = fuse_(model, optimizer)
    assert isinstance(model.base.weight, Int8Weight)
    assert isinstance(optimizer.state[model.embedding.weight]["exp_avg"], OptimState8bit)
    moment = optimizer.state[model.up.weight]["exp_avg"]
    assert isinstance(moment, FlatView) and len(moment.buffer) == buffer.nbytes
    moment.buffer[moment.offset : moment.offset + 4].view(torch.float32).fill_(7)
    assert moment[0, 0] == 7


def test_the_model_can_be_left_out():
    model, optimizer = build()
    address = model.hidden.weight.data_ptr()
    names = [entry["name"] for entry in fuse_(model, optimizer, include_model=False).table()["entries"]]
    assert model.hidden.weight.data_ptr() == address
    assert names and all(name.startswith("optim.") for name in names)


def test_stock_ways_of_saving_see_only_each_tensors_own_bytes():
    plain, fused = build(), build()
    fuse_(*fused)
    for pair in (plain, fused):
        train(*pair, range(2))
    for ours, theirs in zip(fused, plain, strict=True):
        files = io.BytesIO(), io.BytesIO()
        torch.save(ours.state_dict(), files[0])
        torch.save(theirs.state_dict(), files[1])
        assert files[0].tell() < 1.05 * files[1].tell()
    assert safetensors.torch.save(fused[0].norm.state_dict()) == safetensors.torch.save(plain[0].norm.state_dict())
    twin = copy.deepcopy(fused)
    train(*fused, [2])
    assert_same(state_of(*twin), state_of(*plain))


@pytest.mark.parametrize("way", ["load_state_dict", "dcp.load"])
@pytest.mark.parametrize("setup", ["8-bit", "24-bit master", "int8 base", "AdamW"])
def test_loading_fills_the_buffer_in_place(setup, way, tmp_path):
    source, fused = SETUPS[setup](), SETUPS[setup](seed=1)
    train(*source, range(2))
    buffer = fuse_(*fused)
    if way == "dcp.load":
        stock_load(save_in_process(fuse_(*source), tmp_path / "a"), *fused)
    else:
        for ours, theirs in zip(fused, source, strict=True):
            ours.load_state_dict(reloaded(theirs.state_dict()))
    assert all(is_in_buffer(buffer, tensor) for tensor in tensors_of(*fused))
    for pair in (source, fused):
        train(*pair, [2])
    assert_same(state_of(*fused), state_of(*source))


def test_a_replaced_tensor_returns_to_its_slot():
    model, optimizer = build()
    buffer = fuse_(model, optimizer)
    address, handle = model.norm.running_mean.data_ptr(), buffer.handle()
    model.norm.running_mean = model.norm.running_mean + 3
    assert buffer.handle().owner == handle.owner
    assert model.norm.running_mean.data_ptr() == address and model.norm.running_mean.eq(3).all()


def test_weights_that_were_swapped_out_are_not_overwritten():
    model, optimizer = build()
    buffer = fuse_(model, optimizer)
    kept, expected = model.hidden.weight.data, model.hidden.weight.detach().clone()
    model.hidden.weight.data = torch.ones(64, 64)
    assert buffer.views()["model.hidden.weight"].eq(1).all()
    assert torch.equal(kept, expected)


def peak_growth_while_fusing():
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))
    optimizer = AdamW8bit(model.parameters())
    optimizer._initialize_state()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = memory_bytes("VmRSS")
    buffer = fuse_(model, optimizer)
    return (memory_bytes("VmHWM") - before) / buffer.nbytes


def test_fusing_never_holds_two_copies(ranks):
    assert ranks.run(1, peak_growth_while_fusing)[0] < 0.3


def test_a_dropped_buffer_goes_at_once_and_training_goes_on():
    plain, fused = build(torch.optim.AdamW), build(torch.optim.AdamW)
    gc.disable()
    try:
        buffer = weakref.ref(fuse_(*fused))
        assert buffer() is None
    finally:
        gc.enable()
    assert not fused[1]._optimizer_step_pre_hooks
    for pair in (plain, fused):
        train(*pair, range(2))
    assert_same(state_of(*fused), state_of(*plain))


def with_sparse_buffer():
    model = Net()
    model.register_buffer("graph", torch.eye(3).to_sparse())
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")), r"model\.1\.weight is on the meta"),
        (lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)), r"model\.1\.weight has no shape yet"),
        (with_sparse_buffer, r"model\.graph is not stored as plain dense memory"),
    ],
)
def test_what_cannot_be_fused_is_named_before_anything_changes(make, message):
    model = make()
    optimizer, first = torch.optim.AdamW(model.parameters()), next(model.parameters())
    address = first.data_ptr()
    with pytest.raises(ValueError, match=message):
        fuse_(model, optimizer)
    assert first.data_ptr() == address and not optimizer.state


def test_wrong_arguments_are_explained():
    model, optimizer = build()
    with pytest.raises(TypeError, match="must be the model"):
        fuse_(optimizer, model)
    with pytest.raises(TypeError, match="list is not a torch"):
        fuse_(model, [optimizer])
    with pytest.raises(ValueError, match="not in the model"):
        fuse_(Net(), optimizer)
    with pytest.raises(ValueError, match=r"embedding\.weight is in two optimizers"):
        fuse_(model, optimizer, AdamW8bit(model.parameters()))
    with pytest.raises(TypeError, match=r"Send buffer\.handle"):
        pickle.dumps(fuse_(model, optimizer))


def test_too_little_shared_memory_leaves_training_as_it_was():
    plain, refused = build(), build()
    with pytest.raises(OSError, match="bytes of shared memory for the flat buffer"), file_size_limit(4096):
        fuse_(*refused)
    for pair in (plain, refused):
        train(*pair, range(2))
    assert_same(state_of(*refused), state_of(*plain))
