"""The operands of an int8 cache and of attention over it, which every backend's kernels take."""

from typing import NamedTuple

from torch import Tensor

MAX_HEAD_SIZE = 512
PLANNED_TOKENS = 256  # a plan of attention serves all lengths that round up to the same multiple of this


class Int8States(NamedTuple):
    """Cached keys or values, which stand for `codes × scale[:, None, :]`."""

    codes: Tensor  # int8 [batch, KV heads, tokens, head size]
    scale: Tensor  # fp32 [KV heads, head size]

    def with_dense_rows(self) -> "Int8States":
        return Int8States(dense_rows(self.codes), self.scale.contiguous())


class Softmax(NamedTuple):
    """How dot products become weights: `softmax(softcap × tanh(scale × dot / softcap) + mask)`."""

    scale: float
    softcap: float | None = None
    mask: Tensor | None = None  # [batch, heads, queries, tokens]: floats to add, or whether each token is attended to
    sinks: Tensor | None = None  # fp32 [heads]: the logit of one more token, whose value is zero


def dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()
