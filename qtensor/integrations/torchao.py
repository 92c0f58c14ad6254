"""Registering qtensor's configs with torchao, which is imported only when the first config is created."""

import functools
import logging
import warnings
from typing import Any, ClassVar, Self

from torch import nn

from ..models.hf.loading import QUANT_METHOD
from ..tensors.callers import callers

_USE_QTENSOR_CONFIG = (
    "Give from_pretrained quantization_config=qtensor.QTensorConfig(config) in place of TorchAoConfig."
)


class TorchaoConfig:
    """A base class that registers each subclass as a torchao config, with `_apply_to` as its handler."""

    version: ClassVar[int] = 1  # torchao's configs all have one
    quant_method: ClassVar[str] = QUANT_METHOD  # so that transformers hands it to our quantizer, which says what to do

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def _apply_to(self, module: nn.Module) -> None:
        """Apply the config to one module. torchao passes neither its name nor the model."""
        raise ValueError(
            f"torchao.quantize_ cannot apply this {type(self).__name__}, which needs to see the whole model. Use "
            "qtensor.quantize_, or give torchao what qtensor.calibrate(model, config) returns, with filter_fn=None."
            + f" {_USE_QTENSOR_CONFIG}"
            * _is_loading_with_transformers()
        )


def _handle(module: nn.Module, config: TorchaoConfig) -> nn.Module:
    config._apply_to(module)
    if _is_loading_with_transformers():
        warnings.warn(
            "With TorchAoConfig, qtensor's configs leave experts float, ignore quantize_head, and give a model that "
            f"save_pretrained cannot write. {_USE_QTENSOR_CONFIG}",
            stacklevel=1,  # one place, so that it is shown once and not for each layer
        )
    return module


def check_not_saving_as_torchao(caller: str) -> None:
    """Raise if this caller of `state_dict` is about to write torchao's format, which has no place for our weights."""
    if caller == "transformers.quantizers.quantizer_torchao.get_state_dict_and_metadata":
        raise ValueError(f"torchao's format cannot hold an Int8Weight. {_USE_QTENSOR_CONFIG} Or use qtensor.save.")


def _is_loading_with_transformers() -> bool:
    return any(name.startswith("transformers.integrations.torchao.") for name, _ in callers())


@functools.cache
def _register(config_class: Any) -> None:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # on import, torchao warns about GPU libraries that we do not use
    try:
        from torchao.core.config import AOBaseConfig
        from torchao.quantization import FqnToConfig
        from torchao.quantization.transform_module import register_quantize_module_handler
    except Exception:  # missing, or built for another torch, so nobody can call it either
        return
    finally:
        logging.disable(disabled)
    (FqnToConfig if hasattr(config_class, "fqn_to_config") else AOBaseConfig).register(config_class)
    register_quantize_module_handler(config_class)(_handle)
