"""transformers' hub kernels for the mock device. On a GPU `from_pretrained` installs them unasked, from the network."""

from types import MethodType

import torch
from torch.utils._pytree import tree_leaves


def serve_mock_device(hub_kernels):
    """Wrap the `kernelize` of transformers' module, which refuses a device that it does not know."""
    original = getattr(hub_kernels, "_kernels_kernelize", None)  # there if the package `kernels` is

    def kernelize(model, *, device, mode, **options):
        if getattr(device, "type", device) != "mock":
            return original(model, device=device, mode=mode, **options)
        for module in model.modules():
            for layer in (module, *getattr(module, "_kernel_funcs", {}).values()):
                if hasattr(layer, "kernel_layer_name"):
                    layer.forward = MethodType(training if type(mode).TRAINING in mode else inference, layer)
        return model

    hub_kernels._kernels_kernelize = kernelize


def inference(layer, *args, **kwargs):
    return training(layer, *args, **kwargs)


def training(layer, *args, **kwargs):
    """The layer's own arithmetic, for tensors on the device alone."""
    for operand in tree_leaves([args, kwargs, list(layer.parameters(recurse=False))]):
        if isinstance(operand, torch.Tensor) and operand.device.type != "mock":
            raise RuntimeError(f"The hub kernel {layer.kernel_layer_name} got a tensor on {operand.device}")
    return type(layer).forward(layer, *args, **kwargs)
