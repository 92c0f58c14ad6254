"""Makes our configs torchao's too, without importing torchao until one of them is made."""

import functools
import logging
from typing import Any, ClassVar, Self

from torch import nn


class TorchaoConfig:
    """Becomes a virtual subclass of one of torchao's configs, with `_apply_to` as its handler."""

    _torchao_base: ClassVar[str] = "AOBaseConfig"
    version: ClassVar[int] = 1  # torchao's configs all have one

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        _register(cls)  # type: ignore[arg-type]
        return super().__new__(cls)

    def _apply_to(self, module: nn.Module) -> None:
        """torchao passes one module at a time, and not its name."""
        raise ValueError(
            f"torchao.quantize_ cannot apply this {type(self).__name__}, which needs to see the whole model. Use "
            "qtensor.quantize_, or give torchao what qtensor.calibrate(model, config) returns, with filter_fn=None."
        )


def _handle(module: nn.Module, config: TorchaoConfig) -> nn.Module:
    config._apply_to(module)
    return module


@functools.cache
def _register(config_class: Any) -> None:
    if (torchao := _import_torchao()) is not None:
        torchao[config_class._torchao_base].register(config_class)
        torchao["register"](config_class)(_handle)


@functools.cache
def _import_torchao() -> dict[str, Any] | None:
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))  # it warns of GPU libraries that have nothing to do with us
    try:
        from torchao.core.config import AOBaseConfig
        from torchao.quantization import FqnToConfig
        from torchao.quantization.transform_module import register_quantize_module_handler
    except Exception:  # absent, or built for another torch: then nobody can call it either
        return None
    finally:
        logging.disable(disabled)
    return {"AOBaseConfig": AOBaseConfig, "FqnToConfig": FqnToConfig, "register": register_quantize_module_handler}
