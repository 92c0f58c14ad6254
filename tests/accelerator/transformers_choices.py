"""Making transformers choose for the mock device what it chooses for an H100."""

from types import MethodType

import torch
import wrapt
from torch.utils._pytree import tree_leaves


def install():
    wrapt.register_post_import_hook(_offer_hub_kernels, "transformers.integrations.hub_kernels")
    wrapt.register_post_import_hook(_rate_expert_matmuls, "transformers.integrations.moe")


def _rate_expert_matmuls(moe):
    """From the bandwidth, `auto` picks `batched_mm` for few tokens. transformers 5.17 has no such table."""
    getattr(moe, "_DEVICE_STRATEGIES", {})["mock"] = lambda device: (3.35e12, True)


def _offer_hub_kernels(hub_kernels):
    """On a GPU, `from_pretrained` fetches and installs kernels unasked. These stand for them."""
    original = getattr(hub_kernels, "_kernels_kernelize", None)  # there if the package `kernels` is

    def kernelize(model, *, device, mode, **options):
        if getattr(device, "type", device) != "mock":
            return original(model, device=device, mode=mode, **options)
        for module in model.modules():
            for layer in (module, *getattr(module, "_kernel_funcs", {}).values()):
                if hasattr(layer, "kernel_layer_name"):
                    layer.forward = MethodType(
                        training_kernel if type(mode).TRAINING in mode else inference_kernel, layer
                    )
        return model

    hub_kernels._kernels_kernelize = kernelize


def inference_kernel(layer, *args, **kwargs):
    return training_kernel(layer, *args, **kwargs)


def training_kernel(layer, *args, **kwargs):
    """The layer's own arithmetic, for tensors on the device alone."""
    for operand in tree_leaves([args, kwargs, list(layer.parameters(recurse=False))]):
        if isinstance(operand, torch.Tensor) and operand.device.type != "mock":
            raise RuntimeError(f"The hub kernel {layer.kernel_layer_name} got a tensor on {operand.device}")
    return type(layer).forward(layer, *args, **kwargs)
