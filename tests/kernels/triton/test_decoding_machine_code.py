"""The machine code of experts that take ids, and of appending to the cache. Run as a module, this prints its facts."""

import json
import re

import pytest
import torch

from qtensor.kernels.attention import Int8States
from tests.kernels.processes import run_python

pytest.importorskip("triton")

WIDE_LOAD, SINGLE_BYTES = r"LDG\S*\.128", r"(LDG|STG)\S*\.[US]8"


def compile_kernels():
    from qtensor.kernels import triton as kernels
    from tests.kernels.triton import machine_code

    def routed(slots, **sizes):
        _, x, _, *weight = machine_code.grouped(1, **sizes)
        return kernels.int8_routed_linear, x, torch.empty(slots, dtype=torch.int64), *weight

    def append(heads, size):
        states = torch.empty(1, 1, heads, size, dtype=torch.bfloat16).transpose(1, 2)
        cache = Int8States(torch.empty(1, heads, 99, size, dtype=torch.int8), torch.empty(heads, size))
        return kernels.append_states, states, states, cache, cache, 5

    suites = {
        "sm90": {"routed": routed(8), "append": append(8, 128)},
        "gfx942": {"routed": routed(1, E=1, N=1, K=1), "append": append(1, 1)},  # Triton specializes each 1
    }
    compiled = {name: machine_code.compile_launches(machine_code.parse_target(name), suites[name]) for name in suites}
    return {name: {case: machine_code.describe(kernel) for case, kernel in compiled[name]} for name in suites}


def count(kernel, pattern):
    return sum(number for instruction, number in kernel["instructions"].items() if re.match(pattern, instruction))


def test_the_kernels_move_whole_vectors_and_spill_nothing():
    facts = json.loads(run_python("-m", "tests.kernels.triton.test_decoding_machine_code"))
    assert facts["sm90"].keys() == facts["gfx942"].keys() == {"routed", "_grouped_quantize_kernel", "append"}
    assert count(facts["sm90"]["routed"], r"IMMA\S*S8\.S8")
    for name, kernel in facts["sm90"].items():
        assert count(kernel, WIDE_LOAD) and not count(kernel, SINGLE_BYTES) and not kernel["spilled"], name


if __name__ == "__main__":
    print(json.dumps(compile_kernels()))
