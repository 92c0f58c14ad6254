import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_
from qtensor.ops import dequantized_backward
from qtensor.tensors.strict import strict_mode
from tests.optim.helpers import reloaded
from tests.tensors.machine import BesidePlain
from tests.tiny_models import activations, gpt2, llama, mlp, relative_error, tokens


def static_weight(outputs=24, inputs=40, **options):
    smoothing = torch.rand(inputs) + 0.5
    return Int8Weight.from_float(
        torch.randn(outputs, inputs), input_scale=0.05, zero_point=-7, smoothing=smoothing, **options
    )


class WeightBesidePlain(BesidePlain):
    write_tolerance = 0.02

    def make(self, data):
        shape = data.draw(st.tuples(st.integers(1, 12), st.integers(1, 12)))
        shape = (*data.draw(st.lists(st.integers(1, 4), max_size=1)), *shape)
        transposed, input_scale = data.draw(st.booleans()), data.draw(st.sampled_from([None, 0.1]))
        smoothing = torch.rand(*shape[:-2], shape[-2 if transposed else -1]) + 0.5
        return Int8Weight.from_float(
            torch.randn(shape), input_scale=input_scale, smoothing=smoothing, transposed=transposed
        )


TestBesideAPlainTensor = WeightBesidePlain.TestCase
TestBesideAPlainTensor.settings = settings(max_examples=100, stateful_step_count=15)

MATMULS = {
    "linear": F.linear,
    "keywords": lambda x, weight, bias: F.linear(input=x, weight=weight, bias=bias),
    "with autograd": lambda x, weight, bias: F.linear(x.requires_grad_(), weight, bias),
    "strided input": lambda x, weight, bias: F.linear(
        x.transpose(0, 1).contiguous().transpose(0, 1).requires_grad_(), weight, bias
    ),
    "matmul": lambda x, weight, bias: x @ weight.T + bias,
    "addmm": lambda x, weight, bias: torch.addmm(bias, x.flatten(0, 1), weight.t()).view(2, 5, -1),
    "inference mode": torch.inference_mode()(lambda x, weight, bias: torch.matmul(x, weight.mT) + bias),
    "int8 input": lambda x, weight, bias: F.linear(weight.quantize_input(x), weight, bias),
}


@pytest.mark.parametrize("matmul", MATMULS)
@strict_mode()
def test_every_way_to_multiply_is_integer_arithmetic(matmul):
    weight, x, bias = static_weight(), 3 * torch.randn(2, 5, 40), torch.randn(24)
    centered = ((x * weight.smoothing / 0.05).round() - 7).clamp(-128, 127).long() + 7
    expected = (centered @ weight.codes.long().T) * (0.05 * weight.scale) + bias
    torch.testing.assert_close(MATMULS[matmul](x, weight, bias), expected, rtol=1e-5, atol=1e-5)


@given(st.integers(1, 200), st.sampled_from([2, 32, 64, 128]), st.booleans())
def test_a_rotated_weight_of_any_width_keeps_its_values_and_its_matmul(width, rotation, transposed):
    matrix, x = torch.randn(16, width), torch.randn(8, width)
    weight = Int8Weight.from_float(matrix.T if transposed else matrix, rotation=rotation, transposed=transposed)
    weight = weight.T if transposed else weight
    assert relative_error(weight.dequantize(), matrix) < 0.01
    assert relative_error(F.linear(x, weight), x @ matrix.T) < 0.02


def test_columns_that_cut_a_rotation_keep_their_values_and_join_again():
    weight = static_weight(inputs=96, rotation=32)
    assert torch.equal(weight[:, 32:].clone(), weight.dequantize()[:, 32:])
    halves = [reloaded(half) for half in weight.chunk(2, dim=1)]
    assert torch.equal(halves[0].dequantize(), weight.dequantize()[:, :48])
    assert torch.equal(torch.cat(halves, dim=1).codes, weight.codes)


def test_gradients_are_those_of_the_dequantized_weight():
    weight, upstream = static_weight(), 1e-6 * torch.randn(2, 5, 24)
    x, bias = torch.randn(2, 5, 40, requires_grad=True), torch.randn(24, requires_grad=True)
    with dequantized_backward():
        F.linear(x, weight, bias).backward(upstream)
    torch.testing.assert_close(x.grad, upstream @ weight.dequantize(), rtol=1e-4, atol=1e-10)
    torch.testing.assert_close(bias.grad, upstream.sum((0, 1)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_casting_a_model_keeps_its_codes_and_fp32_scales(dtype):
    model, x = mlp(), activations()[0]
    quantize_(model, Int8StaticConfig(activations()))
    expected, before = model(x), copy.deepcopy(model[0].weight)
    model.to(dtype)
    weight = model[0].weight
    assert isinstance(weight, nn.Parameter) and weight.dtype == dtype and not weight.requires_grad
    assert torch.equal(weight.codes, before.codes) and torch.equal(weight.scale, before.scale)
    assert model(x.to(dtype)).dtype == dtype and relative_error(model(x.to(dtype)), expected) < 0.03


def test_a_model_moves_to_meta_and_is_filled_from_a_state_dict():
    model, x = mlp(), activations()[0]
    quantize_(model, Int8StaticConfig(activations()))
    expected, saved = model(x), reloaded(model.state_dict())
    model.to("meta")
    assert model[0].weight.codes.is_meta
    model.to_empty(device="cpu")
    with pytest.raises(RuntimeError, match="has no input scale"):
        model.load_state_dict(mlp().state_dict())
    model.load_state_dict(saved)
    assert torch.equal(model(x), expected)


def test_a_state_dict_loads_into_float_models_and_models_with_other_scales():
    source, other, assigned, plain, x = mlp(), mlp(seed=1), mlp(seed=2), mlp(seed=3), activations()[0]
    quantize_(source, Int8StaticConfig(activations()))
    quantize_(other, Int8StaticConfig(activations(seed=1)))
    other.load_state_dict(source.state_dict())
    assigned.load_state_dict(reloaded(source.state_dict()), assign=True)
    plain.load_state_dict(source.state_dict())
    assert torch.equal(other(x), source(x)) and torch.equal(assigned(x), source(x))
    assert torch.equal(plain[0].weight, source[0].weight.dequantize())


def test_a_zero_point_beyond_int8_is_refused():
    with pytest.raises(ValueError, match="zero_point=200 is not an int8"):
        Int8Weight.from_float(torch.randn(4, 4), input_scale=0.1, zero_point=200)


def test_a_weight_of_another_recipe_is_refused():
    with pytest.raises(ValueError, match="dynamic input scales cannot be copied into one with a static"):
        static_weight().copy_(Int8Weight.from_float(torch.randn(24, 40)))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_autocast_sets_the_output_dtype_and_keeps_int8(needs_grad):
    model, x = mlp(), activations()[0]
    quantize_(model, Int8StaticConfig(activations()))
    with torch.autocast("cpu"), torch.set_grad_enabled(needs_grad):
        output = model(x)
    assert output.dtype == torch.bfloat16
    assert relative_error(output, copy.deepcopy(model).bfloat16()(x.bfloat16())) < 0.02


def test_several_threads_share_one_model():
    model, inputs, outputs = mlp(256, 512), list(torch.randn(4, 64, 256)), {}
    quantize_(model, Int8StaticConfig(inputs))

    @torch.inference_mode()
    def serve(index):
        outputs[index] = [model(inputs[index]) for _ in range(30)]

    threads = [threading.Thread(target=serve, args=(index,)) for index in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(torch.equal(output, model(inputs[index])) for index in range(4) for output in outputs[index])


@pytest.mark.parametrize(
    ("config", "backend"),
    [(lambda: Int8StaticConfig(activations()), "inductor"), (lambda: Int8DynamicConfig(rotate=True), "aot_eager")],
)
def test_one_compiled_graph_serves_any_length(config, backend):
    model = mlp()
    quantize_(model, config())
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    with torch.no_grad(), torch._dynamo.config.patch(error_on_recompile=True):
        for length in (5, 9, 70):
            x = torch.randn(2, length, 48)
            assert torch.equal(compiled(x), model(x))


def test_a_compiled_model_passes_gradients():
    model, x = mlp(), activations()[0].requires_grad_()
    quantize_(model, Int8StaticConfig(activations()))
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(run(x).square().sum(), x) for run in (compiled, model)))


@pytest.mark.parametrize("make", [llama, gpt2])
@strict_mode()
def test_a_transformer_compiles_whole(make):
    model, ids = make(), tokens()[0]
    quantize_(model, Int8StaticConfig(tokens()))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    with torch.no_grad():
        assert relative_error(compiled(ids, use_cache=False).logits, model(ids).logits) < 1e-2


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_gives_the_same_output_in_int8(strict):
    model, x = mlp(), torch.randn(7, 12, 48)
    quantize_(model, Int8StaticConfig(activations()))
    program = torch.export.export(
        model, (activations()[0],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=strict
    )
    assert torch.equal(program.module()(x), model(x))
    lowered = program.run_decompositions({})
    assert "qtensor.int8_linear" in str(lowered.graph) and torch.equal(lowered.module()(x), model(x))


def test_assigning_data_replaces_the_values_and_leaves_earlier_aliases_alone():
    weight = nn.Parameter(static_weight(), requires_grad=False)
    earlier, values = weight.data, weight.dequantize()
    weight.data = floats = torch.randn(24, 40)
    assert weight.is_static and relative_error(weight.dequantize(), floats) < 0.02
    weight.data = Int8Weight.from_float(torch.eye(3))
    assert not weight.is_static and torch.allclose(F.linear(torch.ones(1, 3), weight), torch.ones(1, 3))
    weight.data = earlier
    assert isinstance(weight, nn.Parameter) and torch.equal(weight.dequantize(), values)


def test_a_cast_that_int8_cannot_follow_is_refused():
    model = llama(tie_word_embeddings=True)
    quantize_(model, Int8DynamicConfig(quantize_head=True))
    with pytest.raises(ValueError, match="before quantizing"):
        model.double()


@pytest.mark.parametrize(("tied", "config"), [(True, Int8DynamicConfig), (False, Int8StaticConfig)])
@torch.no_grad()
def test_a_resized_vocabulary_keeps_an_int8_head_and_the_old_logits(tied, config):
    model, ids = llama(tie_word_embeddings=tied), tokens()[0] % 100
    quantize_(model, config(calibration=tokens(1), quantize_head=True))
    expected = model(ids).logits
    for size in (136, 100):
        model.resize_token_embeddings(size)
        head, logits = model.lm_head.weight, model(ids).logits
        assert isinstance(head, Int8Weight) and not head.requires_grad
        assert (head is model.get_input_embeddings().weight) == tied
        assert logits.shape[-1] == size and torch.equal(logits[..., :128], expected[..., :size])
        if size > 128:  # new tokens start at the mean of the old
            assert relative_error(logits[..., -1], expected.mean(dim=-1)) < 0.05
