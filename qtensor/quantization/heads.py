"""Finding a model's task heads by its structure."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..models.hf.model import is_pretrained
from ..models.module_view import is_block_list, output_head


def head_modules(model: nn.Module) -> set[nn.Module]:
    """The output embedding, and every module of a head that stands beside a transformers backbone."""
    heads = [*_task_heads(model, is_inside=False), *_label_layers(model), output_head(model)]
    return {module for head in heads if isinstance(head, nn.Module) for module in head.modules()}


def _task_heads(module: nn.Module, is_inside: bool) -> Iterator[nn.Module]:
    """`is_inside` says that a transformers model encloses the module."""
    children = list(module.children())
    backbones = [child for child in children if any(map(is_pretrained, child.modules()))]
    body: list[object]
    if is_pretrained(module) and module.base_model is not module:
        body = [*backbones, module.base_model]
    elif _names_a_task(module) if is_pretrained(module) else backbones and not is_inside:
        # No `base_model` marks the body, as in T5ForQuestionAnswering or a wrapper with a value head.
        body = [*backbones, *filter(_has_blocks, children)]
    else:
        body = [*children]
    if body:
        yield from (child for child in children if child not in body)
    for backbone in backbones:
        yield from _task_heads(backbone, is_inside or is_pretrained(module))


def _label_layers(model: nn.Module) -> Iterator[nn.Module]:
    """Layers that give one output for each label. RT-DETR and Perceiver keep theirs inside the backbone."""
    task: Any = next((each for each in model.modules() if is_pretrained(each) and _names_a_task(each)), None)
    if task is None or not re.search("Classification|Detection", type(task).__name__):
        return
    labels = task.config.num_labels
    layers = [each for each in task.modules() if isinstance(each, nn.Linear)]
    if all(layer.in_features != labels for layer in layers):  # or it is also a width of the body
        yield from (layer for layer in layers if layer.out_features == labels)


def _names_a_task(model: nn.Module) -> bool:
    return any(re.search("For[A-Z]", cls.__name__) for cls in type(model).__mro__)


def _has_blocks(module: nn.Module) -> bool:
    return any(is_block_list(each, nn.ModuleList) for each in module.modules())
