"""The format's name, and the `quantization_config` arguments of each scheme that qtensor supports."""

FORMAT, STEM = "compressed-tensors", "model"

SYMMETRIC, ASYMMETRIC, DYNAMIC = "static", "static, asymmetric", "dynamic"
INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
INPUTS = {
    SYMMETRIC: INT8 | {"strategy": "tensor"},
    ASYMMETRIC: INT8 | {"strategy": "tensor", "symmetric": False},
    DYNAMIC: INT8 | {"strategy": "token", "dynamic": True},
}
WEIGHTS = {strategy: INT8 | {"strategy": strategy} for strategy in ("channel", "tensor")}
