"""Mixtures of experts as users write them, without transformers. A large negative `choose.bias` starves an expert."""

import torch
import torch.nn.functional as F
from torch import nn

EXPERTS, WIDTH = 4, 48


class Stacked(nn.Module):
    """Square experts in 3-D weights, so that only their use shows their orientation."""

    STYLES = ("linear", "matmul", "gather", "einsum", "grouped")

    def __init__(self, style="linear"):
        super().__init__()
        torch.manual_seed(0)
        self.choose, self.style = nn.Linear(WIDTH, EXPERTS), style
        self.up, self.down = (nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH**0.5) for _ in range(2))

    def forward(self, x):
        rows = x.reshape(-1, WIDTH)
        ids = self.choose(rows).argmax(dim=1)
        return self.multiply(F.gelu(self.multiply(rows, self.up, ids)), self.down, ids).view(x.shape)

    def multiply(self, rows, stack, ids):
        if self.style == "gather":
            return (stack[ids] @ rows[:, :, None])[:, :, 0]
        if self.style == "einsum":
            return torch.einsum("eti,eio->eto", rows.expand(EXPERTS, -1, -1), stack)[ids, torch.arange(len(ids))]
        if self.style == "grouped":
            order, ends = ids.argsort(), ids.bincount(minlength=EXPERTS).cumsum(0, dtype=torch.int32)
            return torch._grouped_mm(rows[order], stack.mT, ends)[order.argsort()]
        output = torch.zeros_like(rows)
        for expert in ids.unique().tolist():
            own = rows[ids == expert]
            output[ids == expert] = F.linear(own, stack[expert]) if self.style == "linear" else own @ stack[expert]
        return output


class Listed(nn.Module):
    """A module for each expert, and a shared expert."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.choose = nn.Linear(WIDTH, EXPERTS)
        *experts, self.shared = (
            nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)) for _ in range(EXPERTS + 1)
        )
        self.experts = nn.ModuleList(experts)

    def forward(self, x):
        rows = x.reshape(-1, WIDTH)
        ids, output = self.choose(rows).argmax(dim=1), self.shared(rows)
        for expert in ids.unique().tolist():
            output[ids == expert] += self.experts[expert](rows[ids == expert])
        return output.view(x.shape)
