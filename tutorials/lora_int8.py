"""Train a LoRA adapter on an int8 base, merge it, and export the result for vLLM or transformers.

python tutorials/lora_int8.py FOLDER [--model NAME_OR_FOLDER] [--text FILE] [--toy]
"""

import argparse
import pydoc_data.topics
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor

import qtensor

LENGTH, STEPS, LR = 128, 24, 5e-4
HELD_OUT_ROWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder to export to")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a Llama, Mistral or Qwen model")
    parser.add_argument("--text", type=Path, help="a text file to tune on (default: Python's own manual)")
    parser.add_argument("--toy", action="store_true", help="use a tiny random model, with no downloads")
    options = parser.parse_args()
    torch.manual_seed(0)
    text = options.text.read_text(encoding="utf-8") if options.text else "\n".join(pydoc_data.topics.topics.values())
    model, ids = toy_model(text) if options.toy else pretrained_model(options.model, text)
    if len(ids) < (needed := (STEPS + HELD_OUT_ROWS) * LENGTH):
        parser.error(f"the text has {len(ids)} tokens, and {needed} are needed")
    training, held_out = torch.tensor(ids[:needed]).view(-1, LENGTH).split([STEPS, HELD_OUT_ROWS])

    # The head stays float, and the int8 weights are frozen.
    qtensor.quantize_(model, qtensor.Int8DynamicConfig(calibration="random"))
    print(f"1. Int8 base: held-out loss {loss(model, held_out):.3f}")

    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = qtensor.AdamW8bit([param for param in model.parameters() if param.requires_grad], lr=LR)
    model.train()
    for batch in training.split(1):
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"2. With the trained adapter: loss {loss(model, held_out):.3f}")

    # The weights stay int8.
    model = model.merge_and_unload()
    print(f"3. Merged: loss {loss(model, held_out):.3f}")

    # No engine rotates, so this quantizes the layers again, and warns of what that cost.
    qtensor.export(model, options.folder)
    if not options.toy:
        transformers.AutoTokenizer.from_pretrained(options.model).save_pretrained(options.folder)
    print(f"4. Exported, and read back: loss {loss(qtensor.from_pretrained(options.folder), held_out):.3f}")


def pretrained_model(name: str, text: str) -> tuple[Any, list[int]]:
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids


def toy_model(text: str) -> tuple[Any, list[int]]:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)), list(text.encode())


@torch.no_grad()
def loss(model: Any, rows: Tensor) -> float:
    return model.eval()(rows, labels=rows).loss.item()


if __name__ == "__main__":
    main()
