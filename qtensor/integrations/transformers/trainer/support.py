"""The settings of `Trainer` that asynchronous checkpoints cannot serve."""

from typing import Any

import torch.distributed as dist
from transformers import Trainer
from transformers.utils import is_sagemaker_mp_enabled, is_torch_xla_available

from ....io.atomic import check_local
from ....optim.base import unwrap_optimizer

_OPAQUE_STATE = ("torchao", "bitsandbytes")  # packages whose optimizers' state would not load back as it was


def check_settings(trainer: Trainer) -> None:
    args = trainer.args
    check_local(args.output_dir)
    refusals = {
        "save_on_each_node: all ranks write one folder, on a shared file system": args.save_on_each_node,
        "push_to_hub, unless hub_strategy='end': Trainer would push each folder before it has its weights": (
            args.push_to_hub and args.hub_strategy != "end"
        ),
        "a trainer that does not span the process group": dist.is_initialized()
        and dist.get_world_size() != args.world_size,
        "DeepSpeed, which keeps the training state itself": trainer.is_deepspeed_enabled,
        "FSDP1, which moves its own memory, unlike FSDP2": (
            trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version != 2
        ),
        "XLA": is_torch_xla_available(),
        "SageMaker's model parallelism": is_sagemaker_mp_enabled(),
    }
    for reason, applies in refusals.items():
        if applies:
            raise ValueError(
                f"Asynchronous checkpoints do not work with {reason}. "
                "Change that, or leave out set_trainer_checkpointer."
            )


def check_optimizer(optimizer: Any) -> None:
    cls = type(unwrap_optimizer(optimizer))
    package = cls.__module__.partition(".")[0]
    if package in _OPAQUE_STATE:
        raise ValueError(
            f"Asynchronous checkpoints cannot restore the state of {package}'s {cls.__name__}. "
            "Call set_trainer_optimizer for 8-bit state, or leave out set_trainer_checkpointer."
        )
