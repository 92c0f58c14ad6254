"""Train in bf16 with Muon8bit for the hidden matrices and AdamW8bit for the rest, with no stored gradients.

    python tutorials/muon.py

Add --toy for a tiny mixture of experts that needs no download.
"""

import argparse
import logging
import pydoc_data.topics
from typing import Any

import torch
import transformers

import qtensor

BATCH, LENGTH = 4, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--toy", action="store_true", help="use a tiny, randomly initialized model")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-4)
    options = parser.parse_args()
    for logger in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of GPU libraries
        logging.getLogger(logger).setLevel(logging.ERROR)
    model, rows = load(options)
    fp32_weights = model.state_dict()
    model.bfloat16()

    # Muon takes the matrices inside the layers, stacks of experts included. With "match_rms_adamw" one rate suits both.
    matrices, others = qtensor.Muon8bit.split_parameters(model)
    shared = {"lr": options.lr, "weight_decay": 0.1, "master_weight_bits": 24}
    optimizers = [
        qtensor.Muon8bit(matrices, adjust_lr_fn="match_rms_adamw", **shared),
        qtensor.AdamW8bit(others, **shared),
    ]
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.steps) for optimizer in optimizers]
    qtensor.load_master_state_dict(model, optimizers, fp32_weights)  # keeps what the cast to bf16 rounded away
    del fp32_weights
    qtensor.step_in_backward(optimizers, max_grad_norm=1.0)

    held_out, rows = rows[-BATCH:], rows[:-BATCH]
    print(f"before: held-out loss {evaluate(model, held_out):.3f}")
    for _ in range(options.steps):  # the usual loop
        batch = rows[torch.randint(len(rows), (BATCH,))]
        model(batch, labels=batch).loss.backward()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()

    state = [tensor for optimizer in optimizers for entry in optimizer.state.values() for tensor in entry.values()]
    size = sum(tensor.nbytes for tensor in [*model.parameters(), *state]) / model.num_parameters()
    print(f"weights, master bits and momenta take {size:.2f} bytes per parameter")
    masters = qtensor.master_state_dict(model, optimizers)
    model.float().load_state_dict(masters)
    print(f"after, with the fp32 master weights: held-out loss {evaluate(model, held_out):.3f}")


@torch.no_grad()
def evaluate(model: Any, batch: torch.Tensor) -> float:
    return model(batch, labels=batch).loss.item()


def load(options: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    text = "\n".join(pydoc_data.topics.topics.values())[:100_000]
    torch.manual_seed(0)
    if options.toy:
        sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_local_experts": 4}
        config = transformers.MixtralConfig(vocab_size=256, num_attention_heads=4, num_key_value_heads=4, **sizes)
        model, ids = transformers.MixtralForCausalLM(config), list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    return model.train(), torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)


if __name__ == "__main__":
    main()
