"""What other libraries' training loops do to gradients. Their files under integrations/ report it here."""

from collections.abc import Callable

from torch.optim import Optimizer

NO_SCALER = "A scaler must see every gradient before any weight changes. Train in bf16, which needs none."

# Each raises if its library needs all of this optimizer's gradients at once, which `step_in_backward` never has.
loop_checks: list[Callable[[Optimizer], None]] = []

# Each says whether its library will add further micro-batches to this optimizer's gradients.
accumulation_checks: list[Callable[[Optimizer], bool]] = []
