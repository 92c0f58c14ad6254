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

# transformers stacks a checkpoint's experts as it loads them, and computes `weight × weight_scale` for each only if the
# first group that mentions experts has 8-bit float weights. This group says so, and its pattern matches no layer.
# Without it, transformers also loses any float weight that it splits or joins, such as OLMo Hybrid's convolutions.
EXPERTS_FOR_TRANSFORMERS = {
    "targets": ["re:(?!)experts"],
    "weights": WEIGHTS["channel"] | {"type": "float"},
    "input_activations": None,
}
