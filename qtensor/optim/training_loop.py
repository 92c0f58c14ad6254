"""What other libraries' training loops do to gradients. Their files under integrations/ report it here."""

from collections.abc import Callable

from torch.optim import Optimizer

from .._compat import private

current_backward_id = private("torch._C:_current_graph_task_id")  # -1 outside a backward pass

NO_SCALER = (
    "step_in_backward cannot be used with a GradScaler, which must see every gradient before any weight changes. "
    "Train in bf16, which needs none."
)

# Each raises if its library needs all of this optimizer's gradients at once, which `step_in_backward` never has.
loop_checks: list[Callable[[Optimizer], None]] = []

# Each says whether its library will add further micro-batches to this optimizer's gradients.
accumulation_checks: list[Callable[[Optimizer], bool]] = []

# Each gives the norm to which its library would clip this optimizer's gradients, or infinity.
norm_limits: list[Callable[[Optimizer], float]] = []

# Each says whether its library notices that a GradScaler has skipped a step by `step` not being called.
skip_watchers: list[Callable[[Optimizer], bool]] = []
