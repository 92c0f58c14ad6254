"""Triton's GEMM kernels and their launch plans. These need a GPU or TRITON_INTERPRET=1."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import qtensor
from qtensor import Int8Weight, ops
from qtensor.kernels import reference
from qtensor.kernels.activations import ActivationQuantizer
from tests.kernels.test_grouped import assert_groups_are_exact
from tests.kernels.test_matmul import assert_sums_are_exact
from tests.tiny_models import relative_error

kernels = pytest.importorskip("qtensor.kernels.triton")
tiles, matmul, GPUTarget = kernels.tiles, kernels.matmul, kernels.runtime.GPUTarget

pytestmark = pytest.mark.usefixtures("device")

ZERO_POINT = torch.tensor([3], dtype=torch.int32)
STATIC = {"input_scale": 0.03, "zero_point": 7}
MODES = {"static": (torch.tensor([0.03]), ZERO_POINT), "dynamic": (None, None)}
H100 = GPUTarget("cuda", 90, 32)


def own_tiles(table):
    return {*table[:4], *table.others, table.large_grouped or table.large}


def assert_candidate_is_exact(backend, candidate, size, zero_point=ZERO_POINT):
    with mock.patch.object(matmul, "choose_candidate", return_value=candidate):
        assert_sums_are_exact(backend, size, zero_point, torch.Generator())


def reference_output(x, weight):
    weight = weight.cpu()
    return reference.int8_linear(x.cpu(), weight._quantizer, weight.codes, weight.scale, None)


@contextlib.contextmanager
def recorded_launches(device):
    """Collect the name of each Triton kernel that runs."""
    names = []
    if device == "cuda":
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield names
            torch.cuda.synchronize()
        names += [event.name for event in profile.events() if event.name.endswith("_kernel")]
        return
    kind = type(kernels.gemm._gemm_kernel)
    run = kind.run
    with mock.patch.object(kind, "run", lambda self, *a, **k: names.append(self.fn.__name__) or run(self, *a, **k)):
        yield names


@pytest.mark.parametrize("tile", sorted(set().union(*map(own_tiles, tiles.TABLES.values()))), ids=str)
def test_every_tile_gives_exact_sums(backend, device, tile):
    if device == "cuda" and tile not in own_tiles(tiles.tiles_for(kernels.runtime.target_of(torch.device(device)))):
        pytest.skip("this tile is for another card")
    N, K = tile.block_n + 5, 2 * tile.block_k + 16
    assert_candidate_is_exact(backend, tile, (tile.block_m + 3, N, K))
    with mock.patch.object(kernels.grouped, "choose_grouped_tile", return_value=tile):
        assert_groups_are_exact(backend, [tile.block_m], 0, N=5, K=K)


@pytest.mark.parametrize("zero_point", [None, ZERO_POINT], ids=["symmetric", "asymmetric"])
@pytest.mark.parametrize("M", [1, 16, 64])
def test_every_split_of_k_gives_exact_sums(backend, M, zero_point):
    for split in (2, 8):
        assert_candidate_is_exact(backend, tiles.Tile(64, 32, 64, 4, 2, split_k=split), (M, 40, 1024), zero_point)


def test_a_split_matmul_can_run_again_on_the_same_scratch(device):
    codes = torch.randint(-128, 128, (40, 512), dtype=torch.int8, device=device)
    x = kernels.matmul.Int8Input(torch.ones_like(codes[:2]), torch.ones(2, device=device))
    tile, scale = tiles.Tile(16, 32, 128, 4, 2, split_k=4), torch.ones(40, device=device)
    call = matmul.prepare_matmul(x, codes, scale, None, torch.float32, tile)
    call()
    x.codes.neg_()
    assert torch.equal(call(), -codes.sum(dim=1).expand(2, -1))


def test_the_vendors_gemm_gives_exact_sums(backend):
    assert_candidate_is_exact(backend, matmul.VENDOR, (70, 272, 48))


@pytest.mark.parametrize("tile", tiles.ASYNC_TILES, ids=str)
def test_the_asynchronous_gemm_gives_exact_sums(backend, device, tile):
    if device != "cuda" or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    for size in [(65, 16, 128), (300, 272, 256), (2048, 2048, 4096)]:
        assert_candidate_is_exact(backend, tile, size)


def test_k_is_split_until_the_card_is_full():
    assert [tiles.rank_tiles(H100, 1, n, 4096)[0].split_k for n in (256, 1024, 4096)] == [8, 4, 1]
    assert {tile.split_k for tile in tiles.rank_tiles(H100, 1, 256, 4096 + 256)} == {1}


@pytest.mark.parametrize("mode", [STATIC, {}], ids=["static", "dynamic"])
@pytest.mark.parametrize(("M", "launches"), [(1, 1), (16, 1), (17, 2), (64, 2), (70, 2)])
def test_a_planned_layer_takes_few_launches_and_gives_the_references_bits(device, mode, M, launches):
    weight = Int8Weight.from_float(torch.randn(40, 1024, device=device), **mode)
    first, second = (torch.randn(M, 1024, device=device) for _ in range(2))
    F.linear(first, weight)
    with (
        recorded_launches(device) as names,
        mock.patch.object(kernels.linear, "_can_plan", side_effect=AssertionError),
    ):
        output = F.linear(second, weight)
    assert len([name for name in names if name != "_row_sums_kernel" or M <= 64]) == launches
    assert torch.equal(output.cpu(), reference_output(second, weight))


def random_layer(N, K, rotation, mode):
    codes = torch.randint(-128, 128, (N, K), dtype=torch.int8)
    return ActivationQuantizer(torch.randn(K), rotation, *mode), codes, torch.rand(N) / 100, torch.randn(N)


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
@pytest.mark.parametrize("tile", tiles.FUSED_TILES, ids=str)
def test_every_fused_tile_gives_the_references_bits(backend, tile, mode):
    M, N, K = tile.block_m + 2, tile.block_n + 5, 4 * tile.block_k + 256 + 77
    x = torch.randn(M, K, dtype=torch.bfloat16) * 2.0 ** torch.arange(M)[:, None].bfloat16()
    x[0, -1], x[1, -1] = 300, torch.inf
    arguments = x, *random_layer(N, K, 256, mode)
    with (
        mock.patch.object(kernels.fused_gemm, "choose_fused_tile", return_value=tile),
        mock.patch.object(kernels.linear, "_bind_fused_layer", kernels.fused_gemm.bind_fused_layer),
    ):
        output = backend.run("int8_linear", *arguments)
    assert_close(output, reference.int8_linear(*arguments), rtol=0, atol=0, equal_nan=True)


def test_a_fused_tile_fills_the_card_and_repeats_the_quantizer_little():
    for m, n in itertools.product((1, 2, 3, 8, 16), (1024, 4096, 14336)):
        tile = tiles.choose_fused_tile(H100, m, n, 4096)
        assert tiles.count_tiles(tile, m, n) >= 64 and tile.block_n >= 8 * tile.block_m and tile.block_m < 2 * m


@pytest.mark.parametrize(("M", "launches"), [(2, 1), (17, 2)])
def test_autocast_is_planned_for_each_dtype(device, M, launches):
    weight, x = Int8Weight.from_float(torch.randn(8, 96, device=device), rotation=32), torch.randn(M, 96, device=device)

    def check_each_dtype():
        for dtype in (torch.bfloat16, torch.float16, None):
            with torch.autocast(device, dtype, enabled=dtype is not None):
                output = F.linear(x, weight)
            assert_close(output.cpu(), reference_output(x.to(dtype), weight), rtol=0, atol=0)

    check_each_dtype()
    with recorded_launches(device) as names, mock.patch.object(kernels.linear, "_can_plan", side_effect=AssertionError):
        check_each_dtype()
    assert len([name for name in names if name.startswith("_")]) == 3 * launches


@pytest.fixture
def on_sm103(device, monkeypatch):
    if device == "cuda":
        pytest.skip("a GPU is what it is")
    current_target = mock.Mock(return_value=GPUTarget("cuda", 103, 32))
    monkeypatch.setattr(kernels.gemm_steps, "current_target", current_target)
    yield
    assert current_target.called


def test_a_card_with_slow_int8_gives_the_same_bits_while_sums_fit_in_fp32(backend, on_sm103):
    for M in (2, 17, 70):
        arguments = torch.randn(M, 300), *random_layer(20, 300, 32, MODES["static"])
        assert torch.equal(backend.run("int8_linear", *arguments), reference.int8_linear(*arguments))
    assert_groups_are_exact(backend, [3, 0, 20], 2)
    _, codes, scale, _ = random_layer(300, 40, 1, ())
    arguments = torch.randn(3, 300), None, codes[None], scale[None], torch.ones(1, 40), 8
    assert relative_error(backend.run("int8_backward", *arguments), reference.int8_backward(*arguments)) < 1e-5


def test_a_card_with_slow_int8_is_never_tuned():
    pointers = (kernels.runtime.Pointer(torch.int8),) * 7
    with mock.patch.object(matmul, "target_of", return_value=GPUTarget("cuda", 103, 32)):
        for M in (20, 4096):
            gemm = kernels.gemm.Gemm(M, 1024, 4096, None, pointers, (4096, 4096, 1))
            (candidate,) = matmul.list_candidates.__wrapped__(gemm)
            assert isinstance(candidate, tiles.Tile)


def test_an_old_triton_warns_on_sm100(monkeypatch):
    monkeypatch.setattr(tiles, "TRITON_VERSION", (3, 7))
    with pytest.warns(RuntimeWarning, match="Install Triton 3.8"):
        tiles.tiles_for(GPUTarget("cuda", 100, 32))


def test_all_experts_take_two_launches(backend, device):
    with recorded_launches(device) as names:
        assert_groups_are_exact(backend, [3, 0, 1, 20], 2)
    assert sorted(names) == ["_grouped_gemm_kernel", "_grouped_quantize_kernel"]


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.copy_(Int8Weight.from_float(-weight.dequantize(), **STATIC)),
        lambda weight: weight.data.add_(1),
        lambda weight: weight[2:4].zero_(),
        lambda weight: weight.codes.neg_(),
        lambda weight: weight.codes.data.neg_(),
    ],
    ids=["copy", "add to data", "a view", "the codes", "unseen by autograd"],
)
def test_row_sums_follow_a_write(device, write):
    weight, x = Int8Weight.from_float(torch.randn(8, 16, device=device), **STATIC), torch.randn(65, 16, device=device)
    before = F.linear(x, weight)
    write(weight)
    after = F.linear(x, weight)
    assert torch.equal(after.cpu(), reference_output(x, weight)) and not torch.equal(after, before)


@pytest.mark.parametrize(
    ("mode", "launches", "tolerance"),
    [
        (contextlib.nullcontext, ["_quantize_gradient_kernel", "_transpose_kernel", "_backward_gemm_kernel"], 0.02),
        (ops.dequantized_backward, ["_dequantize_weight_kernel"], 1e-5),
    ],
)
def test_a_backward_pass_runs_in_its_own_kernels(device, mode, launches, tolerance):
    weight = Int8Weight.from_float(torch.randn(8, 64, device=device), rotation=32)
    x = torch.randn(2, 64, device=device, requires_grad=True)
    output = F.linear(x, weight)
    with recorded_launches(device) as names, mode():
        output.sum().backward()
    assert names == launches
    values = qtensor.kernels.hadamard.rotate(weight.codes * weight.scale[:, None], 32)
    assert relative_error(x.grad, values.sum(dim=0).expand(2, -1)) < tolerance
