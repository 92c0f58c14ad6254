"""How much of a LoRA fine-tune's gain is lost when it is merged into an int8 base.

    python -m benchmarks.lora_merge --calibration FILE --evaluation FILE

An adapter of rank 8 on every linear layer of the blocks trains for 32 steps of 256 tokens of the calibration text.
The gain is the fall in loss on 16 × 256 tokens of the other text. "nearest" is a merge without a dither.
"""

import argparse
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import peft
import torch
from torch import Tensor

from qtensor import Int8DynamicConfig, Int8StaticConfig, Int8Weight, quantize_

from . import common
from .common import Row

STEPS, LR = 32, 5e-4


@torch.no_grad()
def loss(model: Any, rows: Tensor) -> float:
    return sum(model(row, labels=row).loss.item() for row in rows.split(1)) / len(rows)


def fine_tune(model: Any, rows: Tensor) -> Any:
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for row in rows.split(1):
        model(row, labels=row).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@torch.no_grad()
def merged_to_nearest(adapted: Any) -> Any:
    model = copy.deepcopy(adapted)
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            old: Any = layer.weight
            scales = {"smoothing": old.smoothing, "input_scale": old.input_scale, "zero_point": old.zero_point}
            old.copy_(Int8Weight.from_float(old + layer.get_delta_weight("default"), **scales))
    return model.unload()


def benchmark(options: argparse.Namespace) -> Iterator[Row]:
    training_text, held_out_text = common.texts(options)
    training = common.token_rows(training_text, STEPS, options.toy)
    held_out, batches = common.token_rows(held_out_text, 16, options.toy), list(training.split(4))
    for name, config in (("dynamic", Int8DynamicConfig()), ("static", Int8StaticConfig(batches))):
        quantize_(model := common.language_model(options.toy), config)
        base = loss(model, held_out)
        adapted = fine_tune(model, training)
        tuned, nearest = loss(adapted, held_out), loss(merged_to_nearest(adapted), held_out)
        with warnings.catch_warnings(action="ignore"):  # of stale input scales
            model = adapted.merge_and_unload()
        results = {"merged": loss(model, held_out)}
        if isinstance(config, Int8StaticConfig):
            quantize_(model, Int8StaticConfig(batches, recalibrate=True))
            results["merged and calibrated again"] = loss(model, held_out)
        for stage, merged in results.items():
            figures = {"nearest": 100 * (nearest - tuned) / (base - tuned), "gain in nats": base - tuned}
            yield Row(
                f"LoRA's gain lost, %, {name} base, {stage}", 100 * (merged - tuned) / (base - tuned), 10, figures
            )


if __name__ == "__main__":
    common.run(benchmark, common.parser(__doc__))
