"""A model in parts, with a Muon and an AdamW for each, and the stock code that saves and loads such a run."""

from collections import OrderedDict

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)

from qtensor import AdamW8bit, Muon8bit, fuse_
from tests.checkpoint.helpers import values_in

FLAT = StateDictOptions(flatten_optimizer_state_dict=True, strict=False)


class Pipeline:
    """`split` lists the layers of each part. The parts train apart from each other."""

    def __init__(self, split, *, seed=0, wrap=lambda part: part):
        self.parts, self.optimizers = [], []
        for numbers in split:
            layers = OrderedDict()
            for number in numbers:
                torch.manual_seed(10 * seed + number)
                layers[f"layer{number}"] = nn.Linear(64, 64)
            part = wrap(nn.Sequential(layers))
            matrices, vectors = ([param for param in part.parameters() if param.ndim == ndim] for ndim in (2, 1))
            self.parts.append(part)
            self.optimizers.append([Muon8bit(matrices, lr=0.02), AdamW8bit(vectors, lr=0.01)])

    def fuse(self):
        return fuse_(self.parts, *(optimizer for pair in self.optimizers for optimizer in pair))

    def train(self, steps):
        for step in steps:
            inputs = torch.randn(8, 64, generator=torch.Generator().manual_seed(step))
            for part, pair in zip(self.parts, self.optimizers, strict=True):
                part(inputs).square().sum().backward()
                for optimizer in pair:
                    optimizer.step()
                    optimizer.zero_grad()
                    optimizer.param_groups[0]["lr"] *= 0.5
        return self

    def state_dict(self):
        state = {"model": {}, "optim": {}}
        for part, pair in zip(self.parts, self.optimizers, strict=True):
            state["model"] |= get_model_state_dict(part)
            state["optim"] |= get_optimizer_state_dict(part, pair, options=FLAT)
        return state

    def load_state_dict(self, state):
        for part, pair in zip(self.parts, self.optimizers, strict=True):
            set_model_state_dict(part, state["model"], options=FLAT)
            set_optimizer_state_dict(part, pair, state["optim"], options=FLAT)

    def resume(self, folder):
        state = self.state_dict()
        dcp.load(state, checkpoint_id=folder)
        self.load_state_dict(state)
        return self

    def values(self):
        return values_in(self.state_dict())
