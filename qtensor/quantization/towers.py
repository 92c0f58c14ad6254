"""Finding the parts of a multimodal language model that text does not pass through."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from ..models.hf.model import is_pretrained


def tower_modules(model: nn.Module) -> set[nn.Module]:
    """Every module of the vision and audio towers, and of the projectors that join them to a language model."""
    towers = (tower for module in model.modules() if is_pretrained(module) for tower in _towers(module))
    return {module for tower in towers for module in tower.modules()}


def _towers(model: Any) -> Iterator[nn.Module]:
    config = model.config
    language_model = getattr(model, "language_model", None)
    if not isinstance(language_model, nn.Module):
        if config.is_encoder_decoder or not model.can_generate():
            return  # both parts are the model, as in TrOCR or CLIP
        text = config.get_text_config(decoder=True)
        with_text = (each for each in model.modules() if getattr(each, "config", None) is text)
        language_model = model if text is config else max(with_text, key=_size, default=model)
    if language_model is not model:
        yield from _beside(model, language_model, model.get_output_embeddings())
        return
    # One config describes all, so only a tower's own config gives it away.
    configs = {id(getattr(config, name)) for name in ("vision_config", "audio_config") if getattr(config, name, None)}
    for module in model.modules():
        towers = [child for child in module.children() if id(getattr(child, "config", None)) in configs]
        if towers:
            yield from towers if module is model.base_model else [module]


def _beside(module: nn.Module, language_model: nn.Module, head: nn.Module | None) -> Iterator[nn.Module]:
    for child in module.children():
        if child is not language_model and child is not head:
            holds_it = any(each is language_model or each is head for each in child.modules())
            yield from _beside(child, language_model, head) if holds_it else [child]


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
