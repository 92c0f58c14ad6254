"""ConvRot's weights rotate 256 channels, and have signs in their smoothing and their scales."""

import torch

from qtensor.kernels.activations import ActivationQuantizer
from tests.kernels import cases
from tests.tiny_models import relative_error


def test_a_layer_with_signs_has_the_outputs_and_gradients_of_its_floats(backend):
    codes, scale, smoothing, floats = cases.signed_weight(40, 512)
    x, grad = torch.randn(5, 512), torch.randn(5, 40)
    output = backend.run("int8_linear", x, ActivationQuantizer(smoothing, 256), codes, scale, None)
    assert relative_error(output, x @ floats.T) < 0.015
    gradient = backend.run("int8_backward", grad, None, codes[None], scale[None], smoothing[None], 256)
    assert relative_error(gradient, grad @ floats) < 0.015
