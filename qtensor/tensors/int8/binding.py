"""A `torch.compile` backend for decoding, which keeps int8 weights out of the compiled graph.

For each weight that is a graph's input, Dynamo's guards, AOTAutograd and our op each run Python on every call. For one
token of a small model that takes as long as the kernels. Here one check covers all weights, and then a layer's op only
looks up its launch.
"""

import copy
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from ..._compat import version_of
from ...ops.launch_cache import LaunchCache
from ...ops.library import define
from ...ops.planned_linear import plan_int8_linear
from .linear import linear
from .weight import Int8Weight

_operands_of = operator.attrgetter("codes", "scale", "smoothing", "input_scale", "zero_point")
_format_of = operator.attrgetter("_format")


class _RunningGraph(threading.local):
    weights: Sequence[Any] = ()
    operands: Sequence[tuple[Any, ...]] = ()  # of each layer, ending with its bias
    launches: dict[tuple[int, torch.Size], list[Callable[..., Tensor]]]  # by first layer and input shape


_running = _RunningGraph()


@define(
    "bound_linears(Tensor x, int first, int[] widths) -> Tensor[]",
    lambda x, first, widths: [x.new_empty((*x.shape[:-1], width)) for width in widths],
)
def bound_linears(x: Tensor, first: int, widths: list[int]) -> list[Tensor]:
    """Apply consecutive layers of the running graph to one input."""
    x = x.contiguous()
    launches, operands = _running.launches, _running.operands
    key = first, x.shape
    planned: Any = launches.get(key)
    if planned is None:
        layers = range(first, first + len(widths))
        planned = [_plan(x, _running.weights[index], operands[index][-1]) for index in layers]
        if None in planned:
            return [linear(x, _running.weights[index], operands[index][-1]) for index in layers]
        launches[key] = planned
    return [launch(x, *operands[index]) for index, launch in enumerate(planned, first)]


def _plan(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Callable[..., Tensor] | None:
    return None if weight._format.is_cut else plan_int8_linear(x, weight._quantizer, weight.codes, weight.scale, bias)


class _Layer(NamedTuple):
    call: Node
    x: Node
    weight: Node
    bias: Node | None = None


class BindingBackend:
    """Pass an instance as `backend`, and its `filter_guards` as the option `guard_filter_fn`."""

    def __init__(self, compile_graph: Callable[[GraphModule, list[Any]], Callable[..., Any]]) -> None:
        self._compile_graph = compile_graph
        self._left_out: set[int] = set()  # the ids of the weights that the last graph no longer takes

    def __call__(self, module: GraphModule, example_inputs: list[Any], **options: Any) -> Callable[..., Any]:
        module = GraphModule(module, copy.deepcopy(module.graph))  # Dynamo reads its own graph's inputs again later
        inputs = module.graph.find_nodes(op="placeholder")
        positions: dict[Node | None, int] = {node: position for position, node in enumerate(inputs)} | {None: -1}
        layers = _bind_layers(module)
        left_out = {node for layer in layers for node in (layer.weight, layer.bias) if node and not node.users}
        kept = [positions[node] for node in inputs if node not in left_out]
        for node in left_out:
            module.graph.erase_node(node)
        module.recompile()
        compiled = self._compile_graph(module, [example_inputs[position] for position in kept])
        self._left_out = {id(example_inputs[positions[node]]) for node in left_out}
        if not layers:
            return compiled
        weights = [positions[layer.weight] for layer in layers]
        return _with_layers(compiled, kept, weights, [positions[layer.bias] for layer in layers])

    def filter_guards(self, guards: Sequence[Any]) -> list[bool]:
        """Drop the guards on what is inside a bound weight. Those on its type, shape and dtype stay."""
        names = {guard.name for guard in guards if id(guard.value) in self._left_out}
        inside = tuple(f"{name}." for name in names)
        self._left_out = set()
        return [
            not guard.name.startswith(inside)
            and not (guard.name in names and guard.guard_type == "TENSOR_SUBCLASS_METADATA_MATCH")
            for guard in guards
        ]


def _with_layers(
    compiled: Callable[..., Any], kept: list[int], weight_positions: list[int], bias_positions: list[int]
) -> Callable[..., Any]:
    cache = LaunchCache(capacity=1024)  # by the first weight: after a graph break, one graph may serve every block

    def run(*arguments: Any) -> Any:
        argument = (*arguments, None).__getitem__
        weights = [*map(argument, weight_positions)]
        operands = [*map(operator.add, map(_operands_of, weights), zip(map(argument, bias_positions)))]
        bound = [tensor for layer in operands for tensor in layer if tensor is not None]
        key, formats = id(weights[0]), [*map(_format_of, weights)]
        launches = cache.get(key, formats, bound, ())
        if launches is None:
            launches = {}
            cache.put(key, formats, bound, (), launches)
        vars(_running).update(weights=weights, operands=operands, launches=launches)
        try:
            return compiled(*map(argument, kept))
        finally:
            vars(_running).clear()

    return run


def _bind_layers(module: GraphModule) -> list[_Layer]:
    """Replace the layers of each input with one call of `bound_linears`, and return them by index."""
    graph = module.graph
    siblings: dict[Node, list[_Layer]] = {}
    for layer in filter(None, map(_layer_of, graph.nodes)):
        x = _example(layer.x)
        is_never_written = not x.is_inference() and version_of(x) == 0
        siblings.setdefault(layer.x if is_never_written else layer.call, []).append(layer)
    layers: list[_Layer] = []
    for group in siblings.values():
        widths = [_example(layer.call).shape[-1] for layer in group]
        with graph.inserting_before(group[0].call):
            outputs = graph.call_function(bound_linears, (group[0].x, len(layers), widths))
            results = [graph.call_function(operator.getitem, (outputs, index)) for index in range(len(group))]
        for layer, result in zip(group, results, strict=True):
            layer.call.replace_all_uses_with(result)
            graph.erase_node(layer.call)
        layers += group
    return layers


def _layer_of(node: Node) -> _Layer | None:
    """The layer that a node runs, if its weight and bias are the graph's inputs and no cast or gradient is involved."""
    arguments: Any = node.args
    if node.target is F.linear and len(arguments) > 1 and not node.kwargs:
        layer = _Layer(node, *arguments)
    elif node.target is torch.addmm and len(arguments) == 3 and not node.kwargs:  # GPT-2's Conv1D
        layer = _Layer(node, arguments[1], arguments[2], arguments[0])
    else:
        return None
    if any(each is not None and each.op != "placeholder" for each in (layer.weight, layer.bias)):
        return None
    x, weight, output = _example(layer.x), _example(layer.weight), _example(node)
    if not isinstance(weight, Int8Weight) or weight._view is not None or weight._format.grouped:
        return None
    is_plain = x.dtype == output.dtype and not output.requires_grad
    has_plain_bias = layer.bias is None or _example(layer.bias).shape == weight.scale.shape
    return layer if is_plain and has_plain_bias and weight._format.transposed == (node.target is torch.addmm) else None


def _example(node: Node) -> Any:
    return node.meta["example_value"]
