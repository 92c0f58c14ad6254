import pytest
import torch

from qtensor import ops


def adam_arguments():
    codes = [torch.full((4, 20), code, dtype=torch.uint8) for code in (140, 90)]
    tensors = (
        [torch.randn(4, 20)],
        [torch.randn(4, 20)],
        [torch.tensor(3.0)],
        codes,
        list(torch.ones(2, 4, 2).clone()),
        [],
    )
    return *tensors, [0, 0, 20], torch.tensor(1e-3), 0.9, 0.999, 1e-8, 0.01, True, False, True, 16


def momentum_arguments():
    params, grads, _, codes, scales, corrections, noise_keys, lr, *_ = adam_arguments()
    options = lr, True, 16, 0.9, 1.0, 0.9, 1.0, False, 0.01, False, False
    return params, grads, [], codes[:1], scales[:1], corrections, noise_keys, *options


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def input_scales():
    return torch.rand(20) + 0.5, 4, torch.tensor([0.1]), torch.tensor([3], dtype=torch.int32)


def grouped_arguments(ends=(2, 2, 4)):
    static = torch.rand(3) / 10, torch.tensor([3, 0, -9], dtype=torch.int32)
    offsets = torch.tensor(ends, dtype=torch.int32)
    return torch.randn(5, 20), offsets, torch.rand(3, 20) + 0.5, 4, *static, int8(3, 6, 20), torch.rand(3, 6)


def backward_arguments():
    _, offsets, smoothing, rotation, _, _, codes, scale = grouped_arguments()
    return torch.randn(5, 6), offsets, codes, scale, smoothing, rotation


def attention_arguments():
    cache = int8(2, 3, 5, 8), torch.rand(3, 8) / 99, int8(2, 3, 5, 4), torch.rand(3, 4)
    return torch.randn(2, 6, 1, 8), *cache, 0.3, 20.0, torch.rand(2, 6, 1, 5) > 0.3, torch.randn(6)


def sibling_arguments():
    smoothing, rotation, *static = input_scales()
    first, second = (int8(6, 20), torch.rand(6), smoothing), (int8(3, 20), torch.rand(3), torch.rand(20))
    return torch.randn(2, 5, 20), [rotation, 1], [*first, *static, None, *second, None, None, torch.rand(3)]


ARGUMENTS = {
    "quantize_blocks": lambda: (torch.randn(4, 20), "power", True, 16),
    "dequantize_blocks": lambda: (int8(4, 20).view(torch.uint8), torch.rand(4, 2), "dynamic", False, 16),
    "adam_step": adam_arguments,
    "momentum_step": momentum_arguments,
    "quantize_activations": lambda: (torch.randn(5, 20), *input_scales()),
    "int8_matmul": lambda: (int8(5, 20), torch.rand(5), None, int8(6, 20), torch.rand(6), torch.rand(6), torch.half),
    "int8_linear": lambda: (torch.randn(2, 5, 20), *input_scales(), int8(6, 20), torch.rand(6), None),
    "int8_linears": sibling_arguments,
    "int8_attention": attention_arguments,
    "int8_grouped_linear": grouped_arguments,
    "int8_routed_linear": lambda: (torch.randn(2, 20), torch.tensor([2, 0, 3, 2]), *grouped_arguments()[2:]),
    "int8_backward": backward_arguments,
    "dequantize_weight": lambda: (int8(6, 20), torch.rand(6), torch.rand(20), 4, torch.bfloat16),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_op_passes_opcheck(name):
    assert set(torch.library.opcheck(getattr(torch.ops.qtensor, name).default, ARGUMENTS[name]()).values()) == {
        "SUCCESS"
    }


@pytest.mark.parametrize("name", ARGUMENTS)
def test_a_tensor_that_is_too_small_never_reaches_a_kernel(name):
    arguments = ARGUMENTS[name]()
    for index, argument in enumerate(arguments[1:], 1):
        tensor = argument[0] if isinstance(argument, list) and argument else argument
        if isinstance(tensor, torch.Tensor) and tensor.ndim:
            cut = [tensor[1:], *argument[1:]] if isinstance(argument, list) else tensor[1:]
            with pytest.raises(ValueError, match="must be"):
                getattr(torch.ops.qtensor, name)(*arguments[:index], cut, *arguments[index + 1 :])


def test_a_matmul_that_could_overflow_int32_is_refused():
    k = ops.MAX_IN_FEATURES + 1
    with pytest.raises(ValueError, match="1 to 65536 input features"):
        ops.int8_matmul(int8(1, k), torch.ones(1), None, int8(1, k), torch.ones(1), None, torch.float32)


@pytest.mark.parametrize("ends", [(2, 1, 4), (-1, 2, 4), (2, 3, 6)], ids=["decreasing", "negative", "past the end"])
def test_bad_offsets_are_refused_where_that_needs_no_sync(ends):
    with pytest.raises(ValueError, match="cumulative ends"):
        ops.int8_grouped_linear(*grouped_arguments(ends))
