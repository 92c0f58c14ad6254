"""Arguments for the fused steps, as they might be in the middle of training."""

from typing import NamedTuple

import torch

from qtensor.kernels import reference
from qtensor.kernels.adam import AdamOptions
from qtensor.kernels.blocks import MOMENT_QMAPS, matrix_shape
from qtensor.kernels.momentum import MomentumOptions
from qtensor.kernels.optim import StepOperands
from tests.kernels.cases import random_codes

OPTIONS = AdamOptions(torch.tensor(0.01), 0.9, 0.999, 1e-8, 0.1, True, False, True, 256)
LION_OPTIONS = MomentumOptions(torch.tensor(0.01), True, 256, 0.99, 0.01, 0.9, 0.1, True, 0.1, True)


class AdamVariant(NamedTuple):
    param: torch.dtype
    grad: torch.dtype
    quantized: bool = True
    amsgrad: bool = False
    correction_bytes: int = 0


# Each costs seconds to compile, so these few cover every feature between them.
VARIANTS = {
    "fp32": AdamVariant(torch.float32, torch.float32),
    "bf16-amsgrad": AdamVariant(torch.bfloat16, torch.bfloat16, amsgrad=True),
    "bf16-master24": AdamVariant(torch.bfloat16, torch.float32, correction_bytes=1),
    "bf16-master32": AdamVariant(torch.bfloat16, torch.float32, correction_bytes=2),
    "fp16-fp32state": AdamVariant(torch.float16, torch.bfloat16, quantized=False),
    "fp16-master32-fp32state-amsgrad": AdamVariant(torch.float16, torch.float16, False, True, 2),
}


class MockDeviceScalar(torch.Tensor):
    """A scalar that a kernel must read through its address, as it would from a GPU."""

    is_cpu = False


def with_scalars_on_device(tensors, options):
    step, lr = tensors.step.as_subclass(MockDeviceScalar), options.lr.as_subclass(MockDeviceScalar)
    return [tensors._replace(step=step)], options._replace(lr=lr)


def adam_tensors(variant, shape, generator, block_size=256, step=10):
    def normal():
        return torch.randn(shape, generator=generator)

    matrix = matrix_shape(shape)
    moments, scales = [normal(), *(normal() ** 2 + 0.05 for _ in range(1 + variant.amsgrad))], []
    for i, moment in enumerate(moments if variant.quantized else []):
        codes, scale = reference.quantize_blocks(moment.view(matrix), MOMENT_QMAPS[i == 0], i == 0, block_size)
        moments[i] = codes.view(shape)
        scales.append(scale)
    corrections = [random_codes(shape, generator) for _ in range(variant.correction_bytes)]
    param, grad, count = normal().to(variant.param), normal().to(variant.grad), torch.tensor(float(step))
    return StepOperands(param, grad, count, moments, scales, corrections, 3, 0, matrix[1])


def momentum_tensors(variant, shape, generator, block_size=256, moments=1):
    """As the optimizers make them, with a step count only for a 16-bit parameter."""
    tensors = adam_tensors(variant, shape, generator, block_size)
    step = None if variant.param == torch.float32 else tensors.step
    return tensors._replace(step=step, moments=tensors.moments[:moments], scales=tensors.scales[:moments])
