"""What the CUDA driver is asked to launch. Triton's own launcher runs over a mock of it, so no GPU is needed."""

import json
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.kernels.processes import run_python

TRITON = find_spec("triton")
pytestmark = pytest.mark.skipif(TRITON is None, reason="needs Triton")

STREAM, N, K = 0x7F00_0000_1230, 48, 1024
NO_SCRATCH = [0, 0]  # two pointers that Triton adds to every kernel


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("driver"), Path(__file__).with_name("libcuda.c")
    headers = Path(TRITON.origin).parent / "backends/nvidia/include"
    options = "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-I", headers
    subprocess.run(["cc", *options, source, "-o", folder / "libcuda.so.1"], check=True)
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    variables = {"TRITON_LIBCUDA_PATH": str(folder), "LD_LIBRARY_PATH": paths}
    return json.loads(run_python("-m", "tests.kernels.triton.driver_calls", **variables))


def summary(case):
    return [(launch["kernel"], launch["grid"], launch["arguments"]) for launch in case["launches"]]


def test_every_launch_is_on_the_current_stream_with_the_block_that_its_kernel_needs(cases):
    assert all(case["launches"] for case in cases.values())
    for launch in (launch for case in cases.values() for launch in case["launches"]):
        assert launch["stream"] == STREAM and launch["block and shared memory"] == launch["needs"]


def test_16_rows_take_one_launch_and_allocate_only_the_output(cases):
    pointers = ["output", "x", "codes", "scale", "smoothing", "input_scale", "zero_point", "bias"]
    assert summary(cases["16 rows"]) == [("_fused_kernel", [8 * 3, 1, 1], [*pointers, 16, N, K, *NO_SCRATCH])]
    assert cases["16 rows"]["allocated bytes"] == [16 * N * 4]


def test_autocast_adds_no_launch_and_no_copy(cases):
    pointers = ["output", "x", "codes", "scale", "smoothing"]
    assert summary(cases["autocast"]) == [("_fused_kernel", [3, 1, 1], [*pointers, 1, N, K, *NO_SCRATCH])]
    assert cases["autocast"]["allocated bytes"] == [N * 2]


def test_17_rows_take_two_launches_that_agree_on_the_workspace(cases):
    scales, scratch, counters, splits = f"workspace+{18 * K}", f"workspace+{18 * K + 80}", 16, 4
    quantizer = ["x", "smoothing", "input_scale", "zero_point", "workspace", scales, scratch, 17, K, 0, counters]
    gemm = ["workspace", "codes", scales, "zero_point", "scale", "bias", "output", scratch, 17, N, K, K, 1, counters]
    assert summary(cases["17 rows"]) == [
        ("_kernel", [18, 1, 1], quantizer + NO_SCRATCH),
        ("_gemm_kernel", [2 * splits, 1, 1], gemm + NO_SCRATCH),
    ]
    workspace, output = cases["17 rows"]["allocated bytes"]
    assert workspace >= 18 * K + 80 + 4 * (counters + splits * 17 * N) and output == 17 * N * 4


def test_tritons_own_call_passes_arguments_alike(cases):
    ((_, grid, (x, smoothing, codes, _, *scalars)),) = summary(cases["unplanned"])
    assert (grid, x, smoothing, codes, scalars) == ([3, 1, 1], "x", "smoothing", "output", [3, K, 0, 0, *NO_SCRATCH])


def test_experts_are_given_their_ids_and_their_codes_in_place(cases):
    launches = [launch["arguments"] for launch in cases["experts"]["launches"]]
    assert len(launches) <= 2 and {"x", "ids"} <= {*launches[0]} and {"codes", "scale", "output"} <= {*launches[-1]}


def test_the_caches_plans_take_its_length_anew(cases):
    append, attend, merge = (launch["arguments"] for launch in cases["attention"]["launches"])
    assert append[:2] == append[3:5] == ["x", f"cache+{5 * 32}"]
    assert attend[:2] == ["x", "cache"] and attend[6:11] == [6, "mask", 16, 0, 0] and "output" in merge


def test_a_planned_step_takes_the_rate_anew(cases):
    ((_, grid, (_, tensors, rate, weight_decay, *_)),) = summary(cases["step"])
    assert (grid, tensors, rate, weight_decay) == ([1, 1, 1], 1, 0.25, 0.125)
