"""Who is calling. Accelerate and safetensors give a tensor subclass no other way to learn what is being done to it."""

import inspect
import itertools
from collections.abc import Iterator
from types import FrameType

import torch

COPIES_TO_TRAIN = ("peft.utils.other.update", "peft.tuners.ln_tuning.layer.update_layer")  # modules_to_save, LN tuning


def callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the frames outside qtensor, innermost first, each with its function's name as `module.function`."""
    frame = inspect.currentframe()
    while frame is not None:
        if not (module := str(frame.f_globals.get("__name__"))).startswith("qtensor."):
            yield f"{module}.{frame.f_code.co_name}", frame
        frame = frame.f_back


def is_called_by(prefix: str) -> bool:
    return any(name.startswith(prefix) for name, _ in itertools.islice(callers(), 1))


def is_counting_bytes() -> bool:
    innermost = () if torch.compiler.is_compiling() else itertools.islice(callers(), 2)  # it sums over a generator
    return any(name == "transformers.modeling_utils.get_memory_footprint" for name, _ in innermost)
