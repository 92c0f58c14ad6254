import errno
import io
import pickle
from fractions import Fraction

import pytest
import torch
import torch.distributed as dist

from qtensor.distributed.ranks import RankFailure, gather_results, on_every_rank


def gather_ranges():
    return on_every_rank(lambda: {"range": torch.arange(1000 * dist.get_rank())}, None)


def test_every_rank_gets_results_of_different_sizes_in_rank_order(ranks):
    for results in ranks.run(2, gather_ranges):
        assert [result["range"].tolist() for result in results] == [[], list(range(1000))]


def test_one_process_needs_no_process_group():
    assert on_every_rank(lambda: 1, None) == [1]
    with pytest.raises(ZeroDivisionError):
        on_every_rank(lambda: 1 / 0, None)


def fail_on_rank_1():
    with pytest.raises((RuntimeError, KeyError)) as caught:
        on_every_rank(lambda: {0: "found"}[dist.get_rank()], None)
    return type(caught.value), str(caught.value)


def test_a_rank_that_fails_raises_its_own_error_and_the_others_name_it(ranks):
    expected = [(RuntimeError, "Calibration failed on rank 1, with KeyError: 1"), (KeyError, "1")]
    assert ranks.run(2, fail_on_rank_1) == expected


def rebuild_first_error(error):
    with pytest.raises(RankFailure) as caught:
        gather_results(["fine", error, ValueError("a later rank's")][dist.get_rank()])
    return caught.value.rank, caught.value.rebuild()


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (OSError(errno.EACCES, "denied"), PermissionError),
        (FileExistsError("a name that is not UTF-8: \udcff"), FileExistsError),
        (io.UnsupportedOperation("not writable"), OSError),
        (RuntimeError("failed"), RuntimeError),
    ],
)
def test_every_rank_can_rebuild_the_lowest_ranks_error(error, expected_type, ranks):
    for rank, rebuilt in ranks.run(3, rebuild_first_error, error):
        assert (rank, type(rebuilt), str(rebuilt)) == (1, expected_type, str(error))
        assert getattr(rebuilt, "errno", None) == getattr(error, "errno", None)


def gather_an_object():
    with pytest.raises(pickle.UnpicklingError, match="Weights only"):
        gather_results(Fraction(1, 3))


def test_other_objects_are_not_unpickled(ranks):
    ranks.run(2, gather_an_object)
