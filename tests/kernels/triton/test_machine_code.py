"""The machine code that Triton generates for each GPU architecture. No GPU is needed."""

import json
import re
from typing import NamedTuple

import pytest

from tests.kernels.processes import run_python

triton = pytest.importorskip("triton")


class Card(NamedTuple):
    shared_kib: int  # the most that one program may have, from the vendor's manual
    int8_mma: str  # the instruction for large tiles
    wide_load: str = r"LDG\S*\.128"


CARDS = {
    "sm80": Card(163, r"IMMA\S*S8\.S8"),
    "sm89": Card(99, r"IMMA\S*S8\.S8"),
    "sm90": Card(227, r"IGMMA\S*S8\.S8"),
    "sm100": Card(227, r"IMMA\S*S8\.S8" if triton.__version__.startswith("3.6") else "UTCIMMA"),
    "gfx942": Card(64, r"v_mfma_i32_\w+_i8", r"(global|buffer)_load_dwordx4"),
}


@pytest.fixture(scope="module", params=CARDS)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def facts():
    return json.loads(run_python("-m", "tests.kernels.triton.machine_code", *CARDS))


@pytest.fixture
def kernels(facts, target):
    assert len(facts[target]) == 25
    return facts[target]


def count(kernel, pattern):
    return sum(number for instruction, number in kernel["instructions"].items() if re.match(pattern, instruction))


def test_matmuls_run_on_int8_tensor_cores(target, kernels):
    for size in ("medium", "large", "grouped large", "backward"):
        assert count(kernels[f"matmul {size}"], CARDS[target].int8_mma)
    for size in ("decoding", "batched decoding", "grouped decoding"):  # the newer instructions need 64 rows
        assert count(kernels[f"matmul {size}"], f"{CARDS[target].int8_mma}|{CARDS['sm80'].int8_mma}")


def test_the_fused_layer_runs_on_int8_tensor_cores(target, kernels):
    for name in ("fused 1", "fused 16"):
        assert count(kernels[name], f"{CARDS[target].int8_mma}|{CARDS['sm80'].int8_mma}")


def test_the_fused_layer_looks_for_the_absmax_within_warps_at_27_instructions_an_element(facts):
    loop = facts["sm90"]["fused 16"]["loop"]
    assert len(loop) <= 27 * 32 and not re.search("BAR|STS|LDS", "\n".join(loop))


@pytest.mark.parametrize("name", ["large", "grouped", "backward", "fused"])
def test_a_card_with_slow_int8_multiplies_bf16(facts, name):
    kernel = facts["slow int8"][name]
    assert count(kernel, r"mma\S*bf16" if name == "fused" else r"tcgen05\S*kind::f16")
    assert not count(kernel, r"\S*[si]8")
    assert not kernel["spilled"] and kernel["shared"] <= CARDS["sm100"].shared_kib * 1024


def test_the_backward_tile_of_smaller_rotations_does_not_spill(facts):
    kernel = facts["hopper"]["backward 128"]
    assert count(kernel, CARDS["sm90"].int8_mma) and not kernel["spilled"]
    assert kernel["shared"] <= CARDS["sm90"].shared_kib * 1024


def test_attention_runs_on_fp16_tensor_cores(kernels):
    assert count(kernels["_split_kernel"], r"HG?MMA|UTCHMMA|v_mfma_f32_\w+f16")


def test_operands_reach_the_tensor_cores_without_byte_shuffles(target, kernels):
    large = kernels["matmul large"]
    if target in ("sm80", "sm89"):
        assert count(large, "PRMT") < count(large, "IMMA")
    assert not count(large, r"LD[GS]\S*\.[US]8|\w+_(load|read)_[us](byte|8)")


def test_aligned_input_is_loaded_16_bytes_at_a_time(target, kernels):
    assert [name for name, kernel in kernels.items() if not count(kernel, CARDS[target].wide_load)] == []
    single_bytes = r"(LDG|STG)\S*\.[US]8|(global|buffer)_(load_[us]|store_)byte"
    assert [name for name, kernel in kernels.items() if count(kernel, single_bytes)] == []


def test_no_registers_spill(kernels):
    allowed = {"matmul backward": 8} if triton.__version__.startswith("3.6") else {}  # bytes, with a rotation of 256
    assert {name: each["spilled"] for name, each in kernels.items() if each["spilled"] > allowed.get(name, 0)} == {}


def test_shared_memory_fits_the_card(target, kernels):
    assert 0 < max(kernel["shared"] for kernel in kernels.values()) <= CARDS[target].shared_kib * 1024


def test_the_rare_variants_compile(facts):
    stores = {name for name, kernel in facts["rare"].items() if count(kernel, "(global|buffer)_store")}
    assert stores == {
        "quantize",
        "dequantize",
        "adam",
        "momentum",
        "activations",
        "matmul",
        "grouped",
        "attention",
        "_split_kernel",
        "backward",
        "fused",
        "gate and up",
        "_gemm_kernel",
        "_siblings_kernel",
        "_row_sums_kernel",
        "_grouped_quantize_kernel",
        "_quantize_gradient_kernel",
        "_transpose_kernel",
    }


def test_a_zero_point_takes_no_tensor_core_work(facts):
    assert count(facts["sm90"]["matmul decoding"], "IMMA") == count(facts["hopper"]["decoding, no zero point"], "IMMA")


def test_siblings_are_quantized_by_one_kernel_with_wide_loads(facts):
    kernel = facts["hopper"]["_siblings_kernel"]
    assert count(kernel, CARDS["sm90"].wide_load) and not kernel["spilled"]


def test_two_blocks_of_hoppers_large_tile_fit_on_one_sm(facts):
    for kernel in (facts["sm90"]["matmul large"], facts["sm90"]["matmul grouped large"], facts["hopper"]["async 128"]):
        assert 2 * kernel["shared"] <= CARDS["sm90"].shared_kib * 1024
        assert 2 * kernel["threads"] * kernel["registers"] <= 65_536


@pytest.mark.parametrize("name", ["async 128", "async 256"])
def test_the_asynchronous_loop_never_waits_for_its_latest_wgmma(facts, name):
    kernel = facts["hopper"][name]
    loop = "\n".join(kernel["loop"])
    assert re.search(CARDS["sm90"].int8_mma, loop) and re.search(r"LDGSTS\S*\.128", loop)
    assert re.findall(r"WARPGROUP\.DEPBAR\.LE gsb0, (\w+)", loop) == ["0x1"]  # the number left in flight
    assert count(kernel, r"STG\S*\.128") and not re.search("STL|LDL", loop)
    assert not kernel["spilled"] or triton.__version__.startswith("3.6")  # which spills a little in the epilogue
    assert kernel["shared"] <= CARDS["sm90"].shared_kib * 1024


def test_the_bf16_adam_loop_has_at_most_75_instructions_an_element(facts):
    loop = facts["sm90"]["adam bf16"]["loop"]
    assert sum(bool(re.match(r"STG\S*\.128", instruction)) for instruction in loop) == 1  # eight bf16 parameters
    assert len(loop) <= 75 * 8
