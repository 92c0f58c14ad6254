"""Collectives on the mock device: gloo's, on the same memory."""

import warnings

import torch
import torch.distributed as dist

from tests.accelerator.kernels import _KEY, _HostOperands


def register():
    """Let a gloo group take the device's tensors, for as long as the returned library lasts."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # each replaces PyTorch's own
        for name in torch._C._dispatch_get_all_op_names():
            namespace, _, op = name.partition("::")
            if namespace == "c10d":
                library.impl(op, _on_host(getattr(torch.ops.c10d, op)), _KEY)
    return library


def _on_host(op):
    def run(*args, **kwargs):
        operands = _HostOperands(torch.device("mock"))
        result = op(*operands.lower(args), **kwargs)
        work = result[-1] if isinstance(result, tuple) else result
        if work is not None:
            dist.Work.unbox(work).wait()
        return operands.lift(result)

    return run
