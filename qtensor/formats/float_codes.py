"""Weights that are published as FP8 or FP4 codes with scales: recognizing them, and computing their values."""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..io.folders import CONFIG, DAMAGE_HINT, parsing
from ..io.safetensors_reader import TensorSpec, dtype_name
from .compressed_tensors.schema import EXPERTS_FOR_TRANSFORMERS
from .compressed_tensors.schema import FORMAT as COMPRESSED_TENSORS

Block = tuple[int, int]  # the rows and columns that share a scale

_FBGEMM = "fbgemm_fp8"
_METHODS = ("fp8", _FBGEMM, "mxfp8", "mxfp4")
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_BYTES = (torch.int8, torch.uint8)  # each holds two FP4 codes, the even element's in the low half
_SCALE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu, torch.uint8)
_MX_BLOCK = (1, 32)
_CHUNK = 2**18  # values in fp32 at once, which stay in the CPU's cache

_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")  # beside a layer's `weight`
_STACK_SCALES = ("scale_inv", "scale", "scales")  # after the name of a stack of experts
# What else an engine keeps for a layer. Zero points are zero, since only symmetric schemes are accepted.
_UNUSED = ("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "qscale_act", "output_scale")
_UNUSED_OF_WEIGHT = ("weight_zero_point", "weight_shape")
_CACHE_SCALE = re.compile(r"(attn|attention|_proj)\.([qkv]|kv|prob)_(scale|zero_point|fake_quantizer\.qscale_act)$")


class CodedWeight(NamedTuple):
    """A weight whose values are codes times scales."""

    codes: str
    scale: str
    shape: tuple[int, ...]  # of the codes, once each is an element
    block: Block  # the last one of a row or column may be partial
    is_transposed: bool  # the float model has the last two dimensions the other way round

    @property
    def float_shape(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.is_transposed else self.shape

    def dequantize(self, view: Callable[[str], Tensor], dtype: torch.dtype, experts: slice = slice(None)) -> Tensor:
        """Multiply in fp32, a few rows at a time, and round once to `dtype`. `experts` selects from a stack."""
        (*stack, rows, columns), (height, width) = self.shape, self.block
        grid = _grid(self.shape, self.block)
        codes = view(self.codes).reshape(math.prod(stack), rows, -1)
        scales = view(self.scale).reshape(-1, *grid).expand(len(codes), *grid)
        codes, scales = codes[experts], scales[experts]
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
        if (scales < 0).any():
            raise ValueError(f"{self.scale} has a negative scale. {DAMAGE_HINT}")
        result = codes.new_empty((len(codes), *self.float_shape[-2:]), dtype=dtype)
        width = min(width, columns)
        block_rows = torch.arange(rows, device=codes.device) // height
        step = max(1, _CHUNK // columns)
        for expert, matrix in enumerate(result.mT if self.is_transposed else result):
            for start in range(0, rows, step):
                chunk = slice(start, start + step)
                factors = scales[expert, block_rows[chunk], :, None].expand(-1, -1, width).flatten(1)[:, :columns]
                matrix[chunk] = _values(codes[expert, chunk]).mul_(factors)
        if not all(bound.isfinite() for bound in result.aminmax()):
            way_out = "Use bfloat16." if dtype == torch.float16 else DAMAGE_HINT
            raise ValueError(f"{self.codes} times {self.scale} is inf or NaN in {dtype_name(dtype)}. {way_out}")
        return result if stack else result[0]


class CodeScheme(NamedTuple):
    """What a folder's config says of its codes. The tensors' dtypes and shapes tell the rest."""

    method: str
    blocks: frozenset[Block]

    @classmethod
    def parse(cls, settings: Any, folder: Path) -> "CodeScheme":
        """Read a `quantization_config`, and raise unless it is for FP8 or MXFP4 weights."""
        with parsing(folder / CONFIG):
            method = settings.get("quant_method")
            if method not in (*_METHODS, COMPRESSED_TENSORS):
                raise _unknown(folder, f"the quant_method {method!r}")
            blocks = [settings.get("weight_block_size"), _MX_BLOCK if method == "mxfp8" else None]
            if method == COMPRESSED_TENSORS:
                blocks = _compressed_tensors_blocks(settings, folder)
            for block in filter(None, blocks):
                if len(block) != 2 or not all(isinstance(size, int) and size > 0 for size in block):
                    raise TypeError(f"a block's size is {block!r}")
            return cls(method, frozenset((rows, columns) for rows, columns in filter(None, blocks)))

    def find(self, specs: Mapping[str, TensorSpec], folder: Path) -> tuple[dict[str, CodedWeight], set[str]]:
        """Return the weights by their names in a float checkpoint, and the stored tensors that they replace."""
        weights, replaced = {}, set(filter(_CACHE_SCALE.search, specs))
        for key, spec in specs.items():
            name = key.removesuffix("_packed").removesuffix("_blocks")
            prefix = name.removesuffix("weight") if name.endswith("weight") else f"{name}_"
            endings = _SCALES if name.endswith("weight") else _STACK_SCALES
            scale = next((prefix + ending for ending in endings if prefix + ending in specs), None)
            if scale and spec.dtype in _FP8 + _BYTES and len(spec.shape) > 1 and spec.nbytes:
                weights[name] = self._weight(key, scale, specs, folder)
                replaced |= {key, scale, *(prefix + ending for ending in _UNUSED + _UNUSED_OF_WEIGHT)}
        for key, spec in specs.items():
            if spec.dtype in _FP8 and key not in replaced:
                raise ValueError(f"{key} in {folder} is {spec}, and has no scale that qtensor knows. {DAMAGE_HINT}")
        return weights, replaced & specs.keys()

    def _weight(self, codes: str, scale: str, specs: Mapping[str, TensorSpec], folder: Path) -> CodedWeight:
        dtype, shape = specs[codes]
        is_transposed = codes.endswith("_blocks") and len(shape) == 4  # GPT-OSS's [experts, out, blocks, bytes]
        if is_transposed:
            shape = (*shape[:2], shape[2] * shape[3])
        if dtype in _BYTES:
            shape = (*shape[:-1], 2 * shape[-1])
            choices = [_MX_BLOCK]
        else:  # the config's blocks, or else a scale for the matrix or for each output, which a stack may have last
            choices = [*sorted(self.blocks), (shape[-2], shape[-1]), (1, shape[-1])]
            choices += [(shape[-2], 1)] if len(shape) == 3 else []
        grid = specs[scale].shape
        if self.method == _FBGEMM and len(shape) == 3 and grid[2:] == (1,):
            grid = (grid[0], 1, grid[1])  # its stacks are [in, out], even where their scales are [out, 1]
        block = next((each for each in choices if _fits(grid, shape, each)), None)
        if block is None or len(shape) > 3 or specs[scale].dtype not in _SCALE_DTYPES:
            raise ValueError(
                f"{scale} in {folder} is {specs[scale]}, which does not fit {codes}, {specs[codes]}, under the "
                f"{self.method} scheme of {CONFIG}. Correct the block size there, or use the model's float release."
            )
        return CodedWeight(codes, scale, shape, block, is_transposed)


def quantization_settings(config: Mapping[str, Any]) -> Any:
    """The `quantization_config` of a config.json, wherever engines look for one, or None."""
    text = config.get("text_config")
    nested = text.get("quantization_config") if isinstance(text, Mapping) else None
    return config.get("quantization_config") or nested or config.get("compression_config")


def has_int8_weights(settings: Any) -> bool:
    """Whether a `quantization_config` is one of compressed-tensors, with no weights but 8-bit integers."""
    try:
        groups = [group for group in settings["config_groups"].values() if group != EXPERTS_FOR_TRANSFORMERS]
        weights = [{"type": "int", "num_bits": 8} | (group.get("weights") or {}) for group in groups]
        is_int8 = all((each["type"], each["num_bits"]) == ("int", 8) for each in weights)
        return is_int8 and settings["quant_method"] == COMPRESSED_TENSORS
    except (AttributeError, LookupError, TypeError):
        return False


def _compressed_tensors_blocks(settings: Mapping[str, Any], folder: Path) -> list[Any]:
    if settings.get("transform_config"):
        raise _unknown(folder, "a transform_config")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unknown(folder, "a sparsity_config")
    blocks = []
    for name, group in settings["config_groups"].items():
        weights = group.get("weights") or {"type": "float"}  # a group may quantize inputs alone
        kind, bits, size = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
        is_known = kind == "float" and (bits == 8 or (bits, size) == (4, _MX_BLOCK[1]))
        if not is_known or not weights.get("symmetric", True):
            packing = group.get("format") or settings.get("format")
            raise _unknown(folder, f"a {name} with other weights ({bits}-bit {kind}, {packing})")
        blocks.append((1, size) if weights.get("strategy") == "group" else weights.get("block_structure"))
    return blocks


def _unknown(folder: Path, what: str) -> ValueError:
    return ValueError(
        f"{folder / CONFIG} has {what}, which qtensor cannot dequantize: it does so for FP8 and MXFP4. "
        "Use the model's float release, or dequantize it with the tool that wrote it."
    )


def _grid(shape: tuple[int, ...], block: Block) -> Block:
    return math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])


def _fits(scale: tuple[int, ...], shape: tuple[int, ...], block: Block) -> bool:
    """Whether a tensor of this shape holds the scales of such blocks. It may lack dimensions of size 1."""
    stack, (rows, columns) = shape[:-2], _grid(shape, block)
    shapes = [(*stack, rows, columns)]
    if columns == 1 and not (stack and shape[-2] == shape[-1]):  # a square stack's might be those of its columns
        shapes.append((*stack, rows))
    if rows == columns == 1:
        shapes += [stack, (), (1,)]
    return scale in shapes


def _values(codes: Tensor) -> Tensor:
    """A matrix of codes in fp32.

    Moved into place, their bits are an fp16 number that is off by a power of two. On a CPU that is ten times as fast
    as PyTorch's cast from FP8. The sign bit is extended by the shift, and the mask clears its copies.
    """
    bits = codes.view(torch.int8)
    if codes.dtype in _BYTES:
        halves = torch.stack([bits << 4, bits], dim=-1).flatten(1)
        return (halves.short() << 5).bitwise_and_(~0x71FF).view(torch.float16).float().mul_(2**14)
    if codes.dtype == torch.float8_e4m3fn and (bits & 0x7F).amax() < 0x7F:  # which is NaN
        return (bits.short() << 7).bitwise_and_(~0x4000).view(torch.float16).float().mul_(2**8)
    return codes.float()
