"""Fine-tune with AdamW8bit, save and resume, quantize to int8, and generate, each compared with the float baseline.

python tutorials/quickstart.py [--model NAME_OR_FOLDER] [--text FILE]
"""

import argparse
import copy
import logging
import pydoc_data.topics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from qtensor import AdamW8bit, Int8DynamicConfig, quantize_

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
LENGTH, STEPS, LR = 128, 4, 5e-5
HELD_OUT_ROWS = 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a causal language model's hub name or folder")
    parser.add_argument("--text", type=Path, help="a text file to tune on (default: Python's own manual)")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for logger in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of GPU libraries
        logging.getLogger(logger).setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    text = read_text(options.text)
    model, tokenizer = load_model(options.model)
    held_out, training = split_text(text, tokenizer, model.device)

    print(f"\n1. Fine-tune for {STEPS} steps, from a perplexity of {perplexity(model, held_out):.2f}")
    baseline = copy.deepcopy(model)
    fine_tune("fp32 AdamW", baseline, torch.optim.AdamW(baseline.parameters(), lr=LR, fused=True), training, held_out)
    del baseline
    optimizer = AdamW8bit(model.parameters(), lr=LR)
    fine_tune("AdamW8bit", model, optimizer, training, held_out)

    print("\n2. Save and resume with torch.distributed.checkpoint")
    with tempfile.TemporaryDirectory() as folder:
        weights, state = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=folder)

        resumed = AdamW8bit(model.parameters())
        weights, state = get_state_dict(model, resumed)
        dcp.load({"model": weights, "optim": state}, checkpoint_id=folder)
        set_state_dict(model, resumed, model_state_dict=weights, optim_state_dict=state)
    same = all(
        torch.equal(value, resumed.state[param][key])
        for param, old in optimizer.state.items()
        for key, value in old.items()
    )
    print(f"   The resumed optimizer has {'the same bits' if same else 'DIFFERENT STATE'}.")

    print("\n3. Quantize, with no data, and generate")
    baseline = copy.deepcopy(model)
    print(quantize_(model, Int8DynamicConfig(calibration="random")), end="\n\n")
    for name, each in (("float", baseline), ("int8", model)):
        serve(name, each, tokenizer, held_out)


def fine_tune(
    name: str, model: Any, optimizer: torch.optim.Optimizer, rows: torch.Tensor, held_out: torch.Tensor
) -> None:
    torch.manual_seed(0)
    model.train()
    step_times = []
    for batch in rows.split(1):
        model(batch, labels=batch).loss.backward()
        step_times.append(seconds(optimizer.step))
        optimizer.zero_grad()
    model.eval()
    size = sum(tensor.nbytes for state in optimizer.state.values() for tensor in state.values())
    score = perplexity(model, held_out)
    print(f"   {name:10}  state {size / 1e6:6,.0f} MB   step {1e3 * min(step_times):5.0f} ms   perplexity {score:.2f}")


@torch.no_grad()
def serve(name: str, model: Any, tokenizer: Any, held_out: torch.Tensor) -> None:
    prompt = held_out[:1, :12]
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=24, do_sample=False)
    size, score = sum(parameter.nbytes for parameter in model.parameters()), perplexity(model, held_out)
    forward = min(seconds(lambda: model(held_out[:1])) for _ in range(3))
    speed = f"{LENGTH} tokens in {1e3 * forward:4.0f} ms"
    print(f"   {name:5}  weights {size / 1e6:5,.0f} MB   {speed}   perplexity {score:.2f}")
    print(f"          {tokenizer.decode(output[0])!r}")


@torch.no_grad()
def perplexity(model: Any, rows: torch.Tensor) -> float:
    return torch.stack([model(batch, labels=batch).loss for batch in rows.split(2)]).mean().exp().item()


def seconds(action: Callable[[], object]) -> float:
    synchronize = torch.accelerator.synchronize if torch.accelerator.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    action()
    synchronize()
    return time.perf_counter() - start


def load_model(name: str) -> tuple[Any, Any]:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        if name != DEFAULT_MODEL:
            raise SystemExit(f"--model {name} cannot be loaded as a causal language model: {error}") from None
        print(f"The hub is out of reach, so a tiny untrained model replaces {name}. Its text will be noise.")
        tokenizer = transformers.ByT5Tokenizer()
        sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 4}
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    return model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu").eval(), tokenizer


def read_text(path: Path | None) -> str:
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"--text {path} cannot be read: {error.strerror}. Name a text file.") from None
    encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    return data.decode(encoding, errors="replace").replace("\r\n", "\n")


def split_text(text: str, tokenizer: Any, device: torch.device) -> tuple[torch.Tensor, ...]:
    counts = [HELD_OUT_ROWS, STEPS]
    ids, needed = tokenizer(text[:1_000_000], verbose=False).input_ids, sum(counts) * LENGTH
    if len(ids) < needed:
        raise SystemExit(f"The text has {len(ids):,} tokens, and this needs {needed:,}. Give --text a longer file.")
    rows = torch.tensor(ids[: len(ids) // LENGTH * LENGTH], device=device).view(-1, LENGTH)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[: sum(counts)]].split(counts)


if __name__ == "__main__":
    main()
