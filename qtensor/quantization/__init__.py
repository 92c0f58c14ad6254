from .calibration import calibrate
from .config import Int8DynamicConfig, Int8StaticConfig
from .measured import Int8MeasuredConfig
from .parallel import Int8ColwiseParallel, Int8RowwiseParallel, Int8SequenceParallel
from .quantize import quantize_
from .recorder import ScaleRecorder
from .scale_files import load_scales

__all__ = [
    "Int8ColwiseParallel",
    "Int8DynamicConfig",
    "Int8MeasuredConfig",
    "Int8RowwiseParallel",
    "Int8SequenceParallel",
    "Int8StaticConfig",
    "ScaleRecorder",
    "calibrate",
    "load_scales",
    "quantize_",
]
