"""Int8 weights in transformers, whoever put them there: the experts' op, resizing, and torchao's quantizer."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor, nn

from ...models.packed_state import add_unpack_hooks
from ...quantization.config import Int8Config
from ...quantization.measured import Int8MeasuredConfig
from ...quantization.selection import is_int8
from ...tensors.int8.expert_ops import fast_grouped_mm, grouped_mm
from ...tensors.int8.weight import Int8Weight
from ..torchao import needs_whole_model
from ..wrapping import wraps

_USE_QTENSOR_CONFIG = "Give from_pretrained quantization_config=qtensor.QTensorConfig(config) instead of TorchAoConfig."

# transformers calls this op where PyTorch's is missing, and under torch.compile unless the dtype is bf16.
Int8Weight.implements("transformers::grouped_mm_fallback")(grouped_mm)


@wrapt.when_imported("transformers.integrations.moe")  # which defines the op
def _differentiate_grouped_mm(_: Any) -> None:
    Int8Weight._fast_paths[torch.ops.transformers.grouped_mm_fallback] = fast_grouped_mm


@wraps("transformers.modeling_utils:PreTrainedModel._get_resized_embeddings")
def _resize_embedding(resize: Callable, model: Any, embedding: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """The original resizes the parameter in place, so that a head that is tied to it follows."""
    weight = getattr(embedding, "weight", None)
    if not isinstance(weight, Int8Weight):
        return resize(model, embedding, *args, **kwargs)
    embedding.weight = nn.Parameter(weight.detach().dequantize(), requires_grad=False)
    try:
        resize(model, embedding, *args, **kwargs)
        weight.data = _with_rows_of(weight, embedding.weight)
    finally:
        embedding.weight = weight
    return embedding


@wraps("transformers.modeling_utils:PreTrainedModel._get_resized_lm_head")
def _resize_head(resize: Callable, model: Any, head: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    """The original makes a new float layer."""
    resized = resize(model, head, *args, **kwargs)
    if resized is not head and isinstance(head.weight, Int8Weight):
        resized.weight = nn.Parameter(_with_rows_of(head.weight, resized.weight), requires_grad=False)
        add_unpack_hooks(resized)
    return resized


@torch.no_grad()
def _with_rows_of(weight: Int8Weight, resized: Tensor) -> Tensor:
    """Return the weight with as many rows as `resized`. Old rows keep their codes, and new ones are quantized alike."""
    old = weight.detach()
    if len(resized) <= len(old):
        return old if len(resized) == len(old) else old[: len(resized)].clone()
    static: Any = {"input_scale": weight.input_scale, "zero_point": weight.zero_point} if weight.is_static else {}
    added = Int8Weight.from_float(resized[len(old) :], smoothing=weight.smoothing, rotation=weight.rotation, **static)
    return torch.cat([old, added])


@wraps("transformers.quantizers.quantizer_torchao:TorchAoHfQuantizer.validate_environment")
def _validate_torchao_config(validate: Callable, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
    config = quantizer.quantization_config.quant_type
    if isinstance(config, Int8MeasuredConfig) or (isinstance(config, Int8Config) and needs_whole_model(config)):
        raise ValueError(f"This {type(config).__name__} needs to see the whole model. {_USE_QTENSOR_CONFIG}")
    if any(isinstance(each, Int8Config) for each in (config, *getattr(config, "fqn_to_config", {}).values())):
        warnings.warn(
            "With TorchAoConfig, qtensor's configs leave experts float, ignore quantize_head, and give a model that "
            f"save_pretrained cannot write. {_USE_QTENSOR_CONFIG}",
            stacklevel=1,
        )
    return validate(quantizer, *args, **kwargs)


@wraps("transformers.quantizers.quantizer_torchao:TorchAoHfQuantizer.get_state_dict_and_metadata")
def _get_torchao_state(get_state: Callable, quantizer: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_int8, model.parameters())):
        raise ValueError(f"torchao's format cannot hold an Int8Weight. {_USE_QTENSOR_CONFIG} Or use qtensor.save.")
    return get_state(quantizer, model, *args, **kwargs)
