"""Gradients through frozen int8 weights, against those of the float weights that they stand for."""

import contextlib
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401, since it defines an op
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from qtensor import Int8Weight, dequantized_backward
from qtensor.tensors.strict import strict_mode
from tests.tiny_models import relative_error

EXPERTS, TOKENS, OUT, IN = 3, 4, 24, 40
OFFSETS = torch.tensor([7, 7, 12], dtype=torch.int32)
IDS = torch.arange(EXPERTS).repeat(TOKENS)

# The weight's dimensions, whether it is stored transposed, and a product with an input of `[experts, tokens, in]`.
PRODUCTS = {
    "linear": (2, False, lambda x, w: F.linear(x, w)),
    "some rows": (2, False, lambda x, w: F.linear(x, w[8:])),
    "cut columns": (2, False, lambda x, w: F.linear(x[..., 5:30], w[:, 5:30])),
    "Conv1D": (2, True, lambda x, w: torch.addmm(x.new_ones(OUT), x.flatten(0, 1), w)),
    "operator": (2, False, lambda x, w: x @ w.T),
    "mm": (2, True, lambda x, w: torch.mm(x[0], w)),
    "one expert": (3, False, lambda x, w: F.linear(x, w[1])),
    "bmm": (3, True, torch.bmm),
    "cut experts": (3, True, lambda x, w: torch.bmm(x[..., :20], w[:, :20])),
    "matmul": (3, False, lambda x, w: torch.matmul(x, w.mT)),
    "gathered": (3, False, lambda x, w: torch.bmm(w[IDS], x.reshape(-1, IN, 1))),
    "grouped_mm": (3, False, lambda x, w: F.grouped_mm(x.flatten(0, 1), w.mT, offs=OFFSETS)),
    "transformers": (3, True, lambda x, w: torch.ops.transformers.grouped_mm_fallback(x.flatten(0, 1), w, OFFSETS)),
}


def problem(name, static=True, rotation=16):
    """Return a product, its input and its weight."""
    ndim, transposed, product = PRODUCTS[name]
    values = torch.randn(EXPERTS, OUT, IN)[0 if ndim == 2 else ...] * (torch.rand(OUT, 1) + 0.5)
    options = {"input_scale": 0.05 if static else None, "smoothing": torch.rand(IN) + 0.5, "rotation": rotation}
    weight = Int8Weight.from_float(values.mT if transposed else values, transposed=transposed, **options)
    return product, torch.randn(EXPERTS, TOKENS, IN, requires_grad=True), nn.Parameter(weight, requires_grad=False)


def upstream(output):
    """A gradient so small that the layer's own input scale would round it to zero."""
    return 1e-4 * torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)


def gradient(product, x, weight):
    output = product(x, weight)
    return torch.autograd.grad(output, x, upstream(output))[0]


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize(("static", "rotation"), [(True, 1), (False, 16)])
def test_the_backward_pass_is_int8_unless_it_is_told_to_dequantize(name, static, rotation):
    product, x, weight = problem(name, static, rotation)
    expected = gradient(product, x, weight.dequantize())
    with dequantized_backward():
        assert relative_error(gradient(product, x, weight), expected) < 1e-6
    with strict_mode():
        assert 1e-3 < relative_error(gradient(product, x, weight), expected) < 0.015


@pytest.mark.parametrize("name", ["linear", "operator", "transformers"])
def test_a_compiled_product_has_the_eager_gradient_either_way(name):
    product, x, weight = problem(name)
    compiled = torch.compile(product, backend="aot_eager", fullgraph=True)
    for mode in (contextlib.nullcontext, dequantized_backward):
        with mode():
            assert torch.equal(gradient(compiled, x, weight), gradient(product, x, weight))


WRITES = {
    "add_": lambda weight: weight.add_(0.1),
    "copy_": lambda weight: weight.copy_(weight.clone()),
    "floats": lambda weight: weight.copy_(-weight.dequantize()),
    "a view": lambda weight: weight[..., 8:10, :].zero_(),
    "data": lambda weight: weight.data.mul_(2),
    "the codes": lambda weight: weight.codes.neg_(),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("name", ["linear", "some rows", "cut columns", "Conv1D", "one expert", "bmm", "grouped_mm"])
@pytest.mark.parametrize("is_parameter", [True, False])
def test_a_write_between_the_two_passes_raises(name, write, is_parameter):
    product, x, weight = problem(name, static=False)
    weight = weight if is_parameter else weight.detach()
    output = product(x, weight)
    WRITES[write](weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_write_between_the_two_passes_of_a_compiled_layer_raises():
    product, x, weight = problem("linear", static=False)
    output = torch.compile(product, backend="aot_eager", fullgraph=True)(x, weight)
    weight.add_(0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def save_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


@pytest.mark.parametrize("name", ["linear", "gathered", "grouped_mm"])
@pytest.mark.parametrize(
    "options", [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": save_matmuls}]
)
def test_activation_checkpointing_changes_no_gradient(name, options):
    product, x, weight = problem(name)
    output = checkpoint(functools.partial(lambda weight, x: product(x, weight), weight), x, **options)
    output.backward(upstream(output))
    assert torch.equal(x.grad, gradient(product, x, weight))


def test_hooks_see_no_parameter_and_a_temporary_is_freed_by_the_backward_pass():
    _, x, weight = problem("gathered")
    packed = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor) or tensor, lambda each: each):
        F.linear(x, weight[0])
    gathered = weight[IDS]
    output, codes = torch.bmm(gathered, x.reshape(-1, IN, 1)), weakref.ref(gathered.codes.untyped_storage())
    del gathered
    output.sum().backward()
    assert packed == [] and codes() is None


@pytest.mark.parametrize("name", ["linear", "Conv1D", "bmm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_gradients_in_the_inputs_dtype(name, dtype):
    product, x, weight = problem(name)
    with torch.autocast("cpu", dtype):
        assert product(x, weight).dtype == dtype
        grad = gradient(product, x, weight)
    assert grad.dtype == torch.float32 and relative_error(grad, gradient(product, x, weight.dequantize())) < 0.02


def test_a_grad_scaler_sees_an_overflow_behind_a_frozen_layer():
    product, x, weight = problem("linear")
    optimizer, scaler, before = torch.optim.SGD([x], lr=1), torch.amp.GradScaler("cpu", 2.0**17), x.detach().clone()
    with torch.autocast("cpu", torch.float16):
        loss = product(x, weight).float()[0, 0, 0]
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(x, before) and scaler.get_scale() == 2.0**16


@pytest.mark.parametrize("name", sorted(PRODUCTS.keys() - {"transformers"}))  # whose float op has no second derivative
def test_a_gradient_penalty_has_the_float_layers_gradient(name):
    def penalty_gradient(weight):
        output = product(x, weight)
        grad = upstream(output).requires_grad_()
        (x_grad,) = torch.autograd.grad(output, x, grad, create_graph=True)
        return torch.autograd.grad(x_grad.square().sum(), grad)[0]

    product, x, weight = problem(name)
    assert relative_error(penalty_gradient(weight), penalty_gradient(weight.dequantize())) < 1e-5


def test_torch_func_and_batched_gradients_see_the_float_layer():
    def curvature(weight):
        def pulled_back(grad):
            return torch.func.vjp(lambda x: product(x, weight), x)[1](grad)[0].square().sum()

        return torch.func.grad(pulled_back)(torch.full((OUT,), 1e-4))

    product, x, weight = problem("linear")
    x, values = x.detach()[0, 0], weight.dequantize()
    assert relative_error(curvature(weight), curvature(values)) < 1e-5
    assert relative_error(torch.func.jacrev(product)(x, weight), values) < 1e-6
    jacobian = torch.autograd.functional.jacobian(lambda x: product(x, weight), x, vectorize=True)
    assert relative_error(jacobian, values) < 1e-6


def test_a_product_over_the_output_channels_is_no_gradient_and_stays_float():
    weight, x = Int8Weight.from_float(torch.randn(OUT, IN)), torch.randn(5, OUT, requires_grad=True)
    torch.testing.assert_close(x @ weight, x @ weight.dequantize())


def test_a_weight_from_inference_mode_and_an_empty_batch_pass_gradients():
    with torch.inference_mode():
        weight = Int8Weight.from_float(torch.randn(OUT, IN))
    x = torch.randn(5, IN, requires_grad=True)
    assert relative_error(gradient(F.linear, x, weight), gradient(F.linear, x, weight.dequantize())) < 0.015
    assert gradient(F.linear, x[:0], weight).shape == (0, IN)
