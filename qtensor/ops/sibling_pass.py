"""An Inductor pass that runs the layers of one input, such as q, k and v, as one op.

A graph is functional, so two calls on one node are certain to see the same values. Eager calls have no such proof.
"""

import contextlib
import operator
from typing import Any

import wrapt
from torch.fx import Node

from .._compat import private
from ..kernels.activations import MAX_SIBLINGS, ActivationQuantizer, LinearOperands
from .planned_linear import int8_linear, int8_linears

_CONTEXT = ("mutation_region_id", "custom")  # a call may not move across an in-place op, or to another stream


@wrapt.when_imported("torch._inductor.fx_passes.post_grad")  # importing Inductor takes seconds
def _register(passes: Any) -> None:
    """Have Inductor call `merge_siblings` on each call of the op, from last to first."""
    with contextlib.suppress(AttributeError, RuntimeError):  # if these names move, compile without the pass
        pattern = private("torch._inductor.pattern_matcher:CallFunctionVarArgs")(int8_linear)
        register_pattern = private("torch._inductor.pattern_matcher:register_graph_pattern")
        register = register_pattern(pattern, pass_dict=passes.pass_patterns[-1])
        register(lambda match, *args, **kwargs: merge_siblings(match.output_node()))


def merge_siblings(node: Node) -> None:
    """Replace a call of `int8_linear`, and those just before it on the same input, with one of `int8_linears`."""
    x: Any = node.args[0]
    siblings = sorted(user for user in x.users if user <= node and _are_siblings(user, node))[-MAX_SIBLINGS:]
    if len(siblings) < 2 or node not in siblings:
        return
    graph, layers = node.graph, [_layer_of(*each.args[1:]) for each in siblings]
    rotations, tensors = [layer.quantizer.rotation for layer in layers], [t for layer in layers for t in layer.tensors]
    with graph.inserting_before(siblings[0]):
        merged = graph.call_function(int8_linears, (x, rotations, tensors))
        outputs = [graph.call_function(operator.getitem, (merged, index)) for index in range(len(siblings))]
    context = {name: node.meta[name] for name in _CONTEXT if name in node.meta}
    merged.meta.update(context, val=[each.meta["val"] for each in siblings])
    for sibling, output in zip(siblings, outputs, strict=True):
        output.meta.update(context, val=sibling.meta["val"])
        sibling.replace_all_uses_with(output)
        graph.erase_node(sibling)


def _are_siblings(other: Node, node: Node) -> bool:
    if other.target is not int8_linear or other.kwargs or other.args[0] is not node.args[0]:
        return False
    # A weight that the graph computes or gathers might not be ready when the first sibling runs.
    is_ready = all(each.op in ("placeholder", "get_attr") for each in other.args[1:] if isinstance(each, Node))
    return is_ready and all(other.meta.get(name) == node.meta.get(name) for name in _CONTEXT)


def _layer_of(*arguments: Any) -> LinearOperands:
    return LinearOperands(ActivationQuantizer(*arguments[:-3]), *arguments[-3:])
