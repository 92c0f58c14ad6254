"""A sharded int8 layer gives the unsharded result, however it got its weight, and only such programs get a hook."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

import qtensor
from qtensor import Int8DynamicConfig, Int8Weight, quantize_
from tests.kernels.processes import run_python
from tests.optim.helpers import reloaded
from tests.tiny_models import relative_error

HOOKS = """
import torch
from torch.nn.modules import module
def hooks(): return sum(len(value) for name, value in vars(module).items() if name.endswith("hooks"))
before = hooks()
import qtensor
print(hooks() - before)
qtensor.quantize_(layer := torch.nn.Linear(8, 8), qtensor.Int8DynamicConfig())
layer(torch.ones(8))
print(hooks() - before)
"""

SHARDED_AFTER_A_LATE_START = """
import os, torch, qtensor, torch.distributed as dist
from torch.distributed.tensor import distribute_module
layer = torch.nn.Linear(8, 8)
layer.weight = torch.nn.Parameter(qtensor.Int8Weight.from_float(layer.weight), requires_grad=False)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
distribute_module(layer, mesh := dist.init_device_mesh("cpu", (1,)))
print(layer.forward.func.__name__)
"""


def test_a_program_without_ranks_gets_no_module_hook():
    assert run_python("-c", HOOKS).split() == ["0", "0"]


def test_a_weight_that_is_older_than_the_process_group_is_routed():
    assert run_python("-c", SHARDED_AFTER_A_LATE_START).split()[-1] == "_sharded_forward"


def float_layer():
    torch.manual_seed(0)
    return nn.Linear(64, 16)


def int8_layer():
    quantize_(layer := float_layer(), Int8DynamicConfig())
    return layer


def sharded(layer):
    return parallelize_module(layer, init_device_mesh("cpu", (2,)), RowwiseParallel())


def assigned(folder):
    layer = float_layer()
    layer.weight = nn.Parameter(Int8Weight.from_float(layer.weight, rotation=128), requires_grad=False)
    return sharded(layer)


def loaded_then_sharded(folder):
    qtensor.save(int8_layer(), folder)
    qtensor.load(layer := float_layer(), folder)
    return sharded(layer)


def sharded_then_assigned(folder):
    layer = sharded(float_layer()).requires_grad_(False)
    layer.load_state_dict(reloaded(sharded(int8_layer()).state_dict()), assign=True)
    return layer


def sharded_then_torchao(folder):
    import torchao

    torchao.quantize_(layer := sharded(float_layer()), Int8DynamicConfig())
    return layer


def copied(folder):
    return copy.deepcopy(sharded(int8_layer()))


def error_of(build, folder):
    layer, x = build(folder / str(dist.get_rank())), torch.randn(4, 64) * torch.logspace(-1, 1, 64)
    with torch.no_grad():
        return relative_error(layer(x.chunk(2, dim=1)[dist.get_rank()]), int8_layer()(x))


@pytest.mark.parametrize("build", [assigned, loaded_then_sharded, sharded_then_assigned, sharded_then_torchao, copied])
def test_per_token_scales_span_all_ranks_however_the_weight_arrived(ranks, tmp_path, build):
    assert max(ranks.run(2, error_of, build, tmp_path)) < 1e-5
