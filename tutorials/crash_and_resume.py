"""Crash and resume: kill a training run in the middle of a save, restart it, and get bitwise identical weights.

    python tutorials/crash_and_resume.py [--toy]

`train` is the part to copy. The rest runs it three times: uninterrupted, up to a crash, and from the checkpoint.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from qtensor import AdamW8bit, AsyncCheckpointer, fuse_, resume

STEPS, SAVE_EVERY, CRASH_AT = 40, 10, 30


def train(run: Path, width: int, crash_at: int | None = None) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, width), nn.BatchNorm1d(width), nn.GELU(), nn.Linear(width, 64))
    optimizer = AdamW8bit(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    # 1. Resume, if there is a checkpoint. That fills `state`, and loads the scheduler in it.
    state: dict = {"step": 0, "scheduler": scheduler, "rng": torch.get_rng_state()}
    if resume(run, model, optimizer, extra=state):
        torch.set_rng_state(state["rng"])
        print(f"  Resuming from step {state['step']}.")

    # 2. Put the weights and the optimizer's state in one buffer, so that a snapshot is one copy.
    buffer = fuse_(model, optimizer)

    # 3. Train. Leaving the block waits for the last save, and raises its error if it has one.
    with AsyncCheckpointer(buffer, keep=2) as checkpointer:
        for step in range(state["step"] + 1, STEPS + 1):
            inputs = torch.randn(256, 64)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % SAVE_EVERY == 0:
                state |= {"step": step, "rng": torch.get_rng_state()}
                checkpointer.save(run / f"step-{step}", extra=state)
                print(f"  Step {step}: loss {loss.item():.4f}, saving in the background.", flush=True)
            if step == crash_at:
                os.kill(os.getpid(), signal.SIGKILL)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Kill a training run in the middle of a save, and resume it.")
    parser.add_argument("--toy", action="store_true", help="use a tiny model")
    parser.add_argument("--crash-in", type=Path, help="only train into this folder, up to the crash")
    arguments = parser.parse_args()
    width = 64 if arguments.toy else 16384
    if arguments.crash_in:
        train(arguments.crash_in, width, CRASH_AT)

    with tempfile.TemporaryDirectory() as temporary:
        uninterrupted, crashed = Path(temporary, "uninterrupted"), Path(temporary, "crashed")
        print("An uninterrupted run:")
        expected = train(uninterrupted, width).state_dict()

        print("The same run, in a process that dies:", flush=True)
        command = [sys.executable, __file__, *sys.argv[1:], "--crash-in", str(crashed)]
        process = subprocess.run(command, stdout=subprocess.PIPE, text=True)
        print(process.stdout, end="")
        if process.returncode != -signal.SIGKILL:
            sys.exit("That process failed before it got to the crash.")
        print(f"  It was killed by SIGKILL, and left {sorted(os.listdir(crashed))}.")

        print("The same call again:")
        resumed = train(crashed, width).state_dict()

    if not all(torch.equal(resumed[name], expected[name]) for name in expected):
        sys.exit("The resumed run ended with different weights.")
    print("The resumed run matches the uninterrupted run, bit for bit.")


if __name__ == "__main__":
    main()
