"""Fine-tune under FSDP2 with AdamW8bit, kill the job, and resume it on another number of ranks.

    torchrun --nproc-per-node 2 tutorials/fsdp2_resume.py runs/demo --kill-after 5
    torchrun --nproc-per-node 3 tutorials/fsdp2_resume.py runs/demo

The first ends in torchrun's report of a SIGKILL. Add --toy to both for a tiny model that needs no download.
Sharding and saving are stock PyTorch. On several nodes, the folder must be on a shared file system.
"""

import argparse
import logging
import os
import pydoc_data.topics
import signal
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from qtensor import AdamW8bit, resume

BATCH, LENGTH = 6, 64  # the global batch, so that 1, 2, 3 or 6 ranks see the same text in a step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where checkpoints are kept")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--toy", action="store_true", help="use a tiny, randomly initialized model")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--save-every", type=int, default=4)
    parser.add_argument("--kill-after", type=int, help="die by SIGKILL after this step")
    options = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("launch this with torchrun, as --help shows")
    for logger in ("torchao", "torch.utils._pytree"):  # transformers imports torchao, which warns of GPU libraries
        logging.getLogger(logger).setLevel(logging.ERROR)

    mesh = init_device_mesh("cuda" if torch.cuda.is_available() else "cpu", (int(os.environ["WORLD_SIZE"]),))
    model, rows = load(options)
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    optimizer = AdamW8bit(model.parameters(), lr=5e-5)

    progress = {"step": 0}
    if resume(options.folder, model, optimizer, extra=progress):
        print_on_rank0(f"resumed step {progress['step']} on {mesh.size()} ranks")

    for step in range(progress["step"] + 1, options.steps + 1):
        chosen = torch.randint(len(rows), (max(BATCH, mesh.size()),), generator=torch.Generator().manual_seed(step))
        batch = rows[chosen[dist.get_rank() :: mesh.size()]].to(mesh.device_type)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        print_on_rank0(f"step {step}: loss {total.item() / mesh.size():.4f}")
        if step % options.save_every == 0:
            weights, state = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optim": state, "step": step}, checkpoint_id=options.folder / f"step-{step}")
            print_on_rank0(f"saved step {step} from {mesh.size()} ranks")
        if step == options.kill_after:
            print_on_rank0("killing every rank on purpose: torchrun reports a failure next. Launch again to resume.")
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


def load(options: argparse.Namespace) -> tuple[Any, torch.Tensor]:
    text = "\n".join(pydoc_data.topics.topics.values())
    torch.manual_seed(0)
    if options.toy:
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
        model, ids = (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes)),
            list(text.encode()),
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        ids = transformers.AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids
    return model.train(), torch.tensor(ids[: len(ids) // LENGTH * LENGTH]).view(-1, LENGTH)


def print_on_rank0(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


if __name__ == "__main__":
    main()
