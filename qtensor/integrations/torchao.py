"""qtensor's configs in `torchao.quantize_`, which hands a handler one module at a time, without its name."""

import warnings
from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..distributed.dtensor import local
from ..models.module_view import is_conv1d
from ..models.offloading import offloading_hook, replace_weight, store_like, stored_value, unshare_offloaded
from ..models.packed_state import add_unpack_hooks
from ..quantization.attention_scales import AttentionScales
from ..quantization.config import Int8Config, Int8DynamicConfig, Int8StaticConfig
from ..quantization.layer_scales import LayerScales, StackScales
from ..quantization.measured import Int8MeasuredConfig
from ..quantization.selection import is_int8, unsupported_reason
from ..tensors.int8.weight import Int8Weight
from .wrapping import for_each_subclass

_WAY_OUT = "Use qtensor.quantize_, or give torchao what qtensor.calibrate(model, config) returns, with filter_fn=None."
_last_results = WeakIdKeyDictionary()  # by float weight


def needs_whole_model(config: Int8Config) -> bool:
    """Whether the config asks for what one layer alone cannot give. A default, as of `exportable`, may go without."""
    return bool(config.skip) or config.recalibrate or config.calibration is not None


def _apply_config(module: Any, config: Int8Config) -> nn.Module:
    if needs_whole_model(config):
        raise ValueError(
            f"torchao.quantize_ cannot apply this {type(config).__name__}, since skip=, calibration= and recalibrate= "
            f"need to see the whole model. {_WAY_OUT}"
        )
    if config._is_random:
        warnings.warn(f"torchao cannot run the model, so exportable=True does not smooth it. {_WAY_OUT}", stacklevel=1)
    if unsupported_reason(module):
        return module
    return _apply_layer_scales(module, config._layer_scales(module.weight.shape[0 if is_conv1d(module) else -1]))


def _apply_layer_scales(module: Any, scales: LayerScales) -> nn.Module:
    """Quantize a linear layer.

    The modules of a tied weight stay tied only if an earlier result is reused. The scales, the float weight or that
    result may have changed since, so it is reused only if a fresh result is identical.
    """
    weight = module.weight
    if is_int8(weight) or unsupported_reason(module):
        return module
    if offloading_hook(module):
        return _apply_stack_scales(module, StackScales({"weight": (scales, is_conv1d(module))}))
    result = scales.quantize(f"A {type(module).__name__}", weight, is_conv1d(module))
    if weight not in _last_results or not _are_identical(local(result), local(_last_results[weight])):
        _last_results[weight] = result
    module.weight = _last_results[weight]
    add_unpack_hooks(module)
    return module


def _are_identical(new: Any, old: Any) -> bool:
    """Whether `old` equals the fresh `Int8Weight` `new` in its metadata and in every inner tensor."""
    metadata = attrgetter("shape", "dtype", "device", "requires_grad", "is_static", "_format")
    if not isinstance(old, Int8Weight) or metadata(new) != metadata(old):
        return False
    return new.is_meta or all(torch.equal(inner, old._inner[name]) for name, inner in new._inner.items())


def _apply_stack_scales(module: nn.Module, stacks: StackScales) -> nn.Module:
    unshare_offloaded(module)
    for name, (scales, transposed) in stacks.by_attribute.items():
        if not is_int8(getattr(module, name)):
            weight = scales.quantize(f"{type(module).__name__}.{name}", stored_value(module, name), transposed)
            replace_weight(module, name, store_like([(module, name)], weight))
    add_unpack_hooks(module)
    return module


def _apply_attention_scales(module: nn.Module, scales: AttentionScales) -> nn.Module:
    scales._apply_to(module)
    return module


_HANDLERS: dict[type, Callable[[Any, Any], nn.Module]] = {
    Int8DynamicConfig: _apply_config,
    Int8StaticConfig: _apply_config,
    LayerScales: _apply_layer_scales,
    StackScales: _apply_stack_scales,
    AttentionScales: _apply_attention_scales,
}


@wrapt.when_imported("torchao.quantization")
def _register(_: ModuleType) -> None:
    try:
        from torchao.core.config import ALLOWED_AO_MODULES, AOBaseConfig
        from torchao.quantization import FqnToConfig
        from torchao.quantization.transform_module import register_quantize_module_handler
    except ImportError:  # a torchao with another interface will refuse the configs, but must still be importable
        return
    for config_class, handler in _HANDLERS.items():
        AOBaseConfig.register(config_class)
        # torchao looks a handler up by the config's exact class.
        for_each_subclass(config_class, lambda each, handler=handler: register_quantize_module_handler(each)(handler))
    FqnToConfig.register(Int8MeasuredConfig)
    ALLOWED_AO_MODULES.add(Int8DynamicConfig.__module__)  # where config_from_dict looks for a class
