import contextlib
import copy
import warnings
import weakref

import pytest
import torch
from torch.autograd import forward_ad

from qtensor.ops.launch_cache import LaunchCache


@pytest.fixture
def planned():
    cache, bound = LaunchCache(), torch.ones(4, 4)
    cache.put("key", "settings", [bound], [torch.ones(4, 4)], "launch")
    return cache, bound


def nested():
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.nested_tensor([torch.ones(4)] * 4)


def freed():
    (tensor := torch.ones(4, 4)).untyped_storage().resize_(0)
    return tensor


OTHER_OPERANDS = {
    "shape": lambda: torch.ones(2, 8),
    "strides": lambda: torch.ones(4, 4).T,
    "dtype": lambda: torch.ones(4, 4, dtype=torch.int32),
    "device": lambda: torch.ones(4, 4, device="meta"),
    "alignment": lambda: torch.ones(17)[1:].view(4, 4),
    "negated": lambda: torch._neg_view(torch.ones(4, 4)),
    "zero tensor": lambda: torch._efficientzerotensor(4, 4),
    "sparse": lambda: torch.ones(4, 4).to_sparse(),
    "compressed sparse": lambda: torch.ones(4, 4).to_sparse_csr(),
    "mkldnn": lambda: torch.ones(4, 4).to_mkldnn(),
    "requires grad": lambda: torch.ones(4, 4, requires_grad=True),
    "nested": nested,
    "freed": freed,
    "no tensor": lambda: None,
}


def test_a_launch_is_repeated_on_a_new_passed_tensor_but_not_on_a_new_bound_one(planned):
    cache, bound = planned
    assert cache.get("key", "settings", [bound], [torch.zeros(4, 4)]) == "launch"
    assert cache.get("key", "settings", [bound.clone()], [torch.zeros(4, 4)]) is None
    assert cache.get("key", "other settings", [bound], [torch.zeros(4, 4)]) is None
    assert cache.get("other key", "settings", [bound], [torch.zeros(4, 4)]) is None
    assert cache.get("key", "settings", [bound], []) is None


def test_a_deep_cache_and_its_copy_keep_the_last_plans():
    cache = copy.deepcopy(LaunchCache(depth=2))
    for rows in (1, 2, 3):
        cache.put("key", None, [], [torch.ones(rows)], rows)
    assert [cache.get("key", None, [], [torch.ones(rows)]) for rows in (1, 2, 3)] == [None, 2, 3]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("make", OTHER_OPERANDS.values(), ids=OTHER_OPERANDS)
def test_an_operand_of_another_kind_ends_the_plan(planned, make):
    cache, bound = planned
    assert cache.get("key", "settings", [bound], [make()]) is None


@contextlib.contextmanager
def one_more_thread():
    torch.set_num_threads(torch.get_num_threads() + 1)
    yield
    torch.set_num_threads(torch.get_num_threads() - 1)


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu"), forward_ad.dual_level, one_more_thread])
def test_another_mode_ends_the_plan(planned, mode):
    (cache, bound), passed = planned, torch.ones(4, 4)
    with mode():
        assert cache.get("key", "settings", [bound], [passed]) is None


def test_a_cache_keeps_no_tensor_alive_and_its_copy_is_empty():
    cache, bound = LaunchCache(), torch.ones(4)
    cache.put("key", None, [bound], [], "launch")
    assert copy.deepcopy(cache).get("key", None, [bound], []) is None
    reference = weakref.ref(bound)
    del bound
    assert reference() is None
