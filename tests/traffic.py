import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """The plain tensors that reach a collective, after every subclass has handled it."""

    def __init__(self):
        super().__init__()
        self.tensors = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented
        if "c10d" in op.namespace and "wait" not in op.name() and "wrap" not in op.name():
            self.tensors += [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        return op(*args, **kwargs or {})

    @property
    def dtypes(self):
        return {tensor.dtype for tensor in self.tensors}

    @property
    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.tensors)
