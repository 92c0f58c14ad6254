"""One of transformers' mixture-of-experts blocks, with its router, in int8 and in bf16.

    python -m benchmarks.moe

The block has 64 experts of 2048 × 768, and each token goes to 8 of them. Every call gets other tokens, so that the
experts' weights come from memory, as in a model. bf16 is timed with both `grouped_mm` and the eager loop, and the
faster is the baseline.
"""

import argparse
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_

from . import common
from .common import Row

TIME_TARGETS = {1: 0.7, 512: 0.8}  # by the number of tokens
BYTES_TARGET = 0.52


def float_block(hidden_size: int, expert_size: int) -> Any:
    sizes = {"hidden_size": hidden_size, "moe_intermediate_size": expert_size}
    config = Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=8, experts_implementation="grouped_mm")
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for parameter in block.to_empty(device="cpu").requires_grad_(False).parameters():
        parameter.normal_(std=0.02)
    return block.eval()


def with_eager_experts(block: Any) -> Any:
    """A block that shares this one's weights, and loops over its experts."""
    twin = copy.deepcopy(block, {id(parameter): parameter for parameter in block.parameters()})
    twin.experts.config._experts_implementation = "eager"
    return twin


def stored_bytes(block: nn.Module) -> int:
    def parts(weight: Any) -> list[Tensor]:
        names = weight.__tensor_flatten__()[0] if isinstance(weight, Int8Weight) else []
        return [getattr(weight, name) for name in names] or [weight]

    return sum(part.nbytes for weight in block.parameters() for part in parts(weight))


def on_each_in_turn(block: nn.Module, inputs: Tensor) -> Callable[[], Tensor]:
    remaining = itertools.cycle(inputs.unbind())
    return lambda: block(next(remaining))


@torch.no_grad()
def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    torch.manual_seed(0)
    hidden_size, expert_size = (64, 32) if options.toy else (2048, 768)
    bf16 = float_block(hidden_size, expert_size)
    baselines = {"grouped_mm": bf16, "eager": with_eager_experts(bf16)}
    calibration = [torch.randn(1, 256, hidden_size, dtype=torch.bfloat16)]
    configs: dict[str, Any] = {"per-token": Int8DynamicConfig(), "static": Int8StaticConfig(calibration)}
    for name, config in configs.items():
        quantize_(ours := copy.deepcopy(bf16), config)
        megabytes = stored_bytes(ours) / 1e6, stored_bytes(bf16) / 1e6
        yield Row.ratio(f"MoE block bytes / bf16's, {name}", *megabytes, "MB", BYTES_TARGET)
        for tokens, target in TIME_TARGETS.items():
            rounds = 2 if options.toy else 201 if tokens == 1 else 15
            inputs = torch.randn(rounds + 1, 1, tokens, hidden_size, dtype=torch.bfloat16)
            blocks = {"ours": ours} | baselines
            actions = {key: on_each_in_turn(block, torch.randn_like(inputs)) for key, block in blocks.items()}
            times = {key: 1000 * seconds for key, seconds in common.median_times(actions, rounds).items()}
            exact = bf16(inputs[0]).float()
            details = {f"{key} ms": time for key, time in times.items()}
            details["error %"] = 100 * ((ours(inputs[0]) - exact).norm() / exact.norm()).item()
            measure = f"MoE block time / bf16's, {name}, {tokens} token{'s' * (tokens > 1)}"
            yield Row(measure, times["ours"] / min(times[key] for key in baselines), target, details)


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
