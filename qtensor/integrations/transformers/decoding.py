"""Compiled decoding, through the methods that `generate` asks for its cache and its step."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx import GraphModule
from transformers import DynamicCache, DynamicLayer, GenerationMixin, PreTrainedModel, StaticCache
from transformers.generation import GenerationMode

from ..._compat import private, tree_leaves
from ...tensors.int8.binding import BindingBackend

_inductor_compile = private("torch._inductor.compile_fx:compile_fx")
_safe_softmax = private("torch:_safe_softmax")  # gives zeros where every position is masked, as SDPA does
_compiler_settings = private("torch.compiler.config:patch")
_mark_dynamic = private("torch._dynamo:maybe_mark_dynamic")

_CACHE_NAMES = "cache", "past_key_values", "cache_params"  # the last two before transformers 5.24
_LENGTH_COUNTERS = ".*cumulative_length(_int)?$"  # a sliding window keeps its count as an int
_CPU_OPTIONS = {"size_asserts": False, "alignment_asserts": False}  # Dynamo has checked the inputs


def compile_generate_(model: nn.Module) -> None:
    """Make `model.generate` compile its decoding step, with the fastest settings for the device that it runs on.

    The first call compiles, which takes a minute or more. Prompts stay eager, and any length reuses the same step.
    Pass `disable_compile=True` to `generate` for an eager call.

    Args:
        model: A transformers model that generates, or a wrapper of one, such as PEFT's.
    """
    generates = (
        each for each in model.modules() if isinstance(each, PreTrainedModel) and isinstance(each, GenerationMixin)
    )
    generator = next(generates, None)
    if generator is None:
        raise TypeError(
            f"{type(model).__name__} is not a transformers model that generates, and holds none. "
            "Load it with a class such as AutoModelForCausalLM, or use torch.compile."
        )
    decoding = _CompiledDecoding(generator)
    vars(generator).update(
        _prepare_cache_for_generation=decoding.prepare_cache,
        _valid_auto_compile_criteria=decoding.can_compile,
        get_compiled_call=decoding.get_step,
    )


class _CompiledDecoding:
    def __init__(self, model: Any) -> None:
        self._model = model

    def __reduce__(self) -> Any:  # a copy of the model compiles again
        return _CompiledDecoding, (self._model,)

    def prepare_cache(self, config: Any, inputs: dict[str, Any], mode: Any, *args: Any, **kwargs: Any) -> Any:
        """A CUDA graph needs a static cache. On a CPU it would only make attention read every unused position."""
        model = self._model
        is_stepwise = mode in (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE) and not config.is_assistant
        has_choice = config.cache_implementation is None and not _caches_in(inputs)
        if model.device.type != "cpu" and is_stepwise and has_choice and model._supports_default_dynamic_cache():
            static = StaticCache(model.config, max_cache_len=1)
            if self.can_compile(dict.fromkeys(_CACHE_NAMES, static), config):
                config.cache_implementation = "static"  # in this call's own copy
                # Each size of cache is recorded as a CUDA graph of its own.
                config.max_cache_len = config.max_cache_len or 1 << (config.max_length - 1).bit_length()
        return type(model)._prepare_cache_for_generation(model, config, inputs, mode, *args, **kwargs)

    def can_compile(self, inputs: dict[str, Any], config: Any) -> bool:
        model = self._model
        if model.device.type != "cpu":
            return type(model)._valid_auto_compile_criteria(model, inputs, config)
        is_traceable = any(type(each) is DynamicCache or each.is_compileable for each in _caches_in(inputs)[:1])
        is_offloaded = "disk" in getattr(model, "hf_device_map", {}).values()
        quantizer_allows = getattr(getattr(model, "hf_quantizer", None), "is_compileable", True)
        return is_traceable and quantizer_allows and not is_offloaded and not config.disable_compile

    def get_step(self, compile_config: Any) -> Callable[..., Any]:
        if compile_config is not None:  # the caller's own settings
            return type(self._model).get_compiled_call(self._model, compile_config)
        compiled = self._on_cpu if self._model.device.type == "cpu" else self._on_accelerator

        def step(**inputs: Any) -> Any:
            tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
            is_prompt = tokens is None or tokens.shape[1] != 1  # a chunk of one comes here too
            if is_prompt or _is_at_an_edge(_caches_in(inputs)[0]):
                return self._model(**inputs)
            _mark_lengths(inputs)
            with _compiler_settings(dynamic_sources=_LENGTH_COUNTERS):
                return compiled(self._model, **inputs)

        return step

    @functools.cached_property
    def _on_cpu(self) -> Callable[..., Any]:
        backend = BindingBackend(_compile_for_cpu)
        return torch.compile(_new_caller(), backend=backend, options={"guard_filter_fn": backend.filter_guards})

    @functools.cached_property
    def _on_accelerator(self) -> Callable[..., Any]:
        return torch.compile(_new_caller(), mode="reduce-overhead")


def _new_caller() -> Callable[..., Any]:
    """Dynamo limits the graphs of each code object, so each model gets its own."""

    def decoding_step(model: Any, /, **inputs: Any) -> Any:
        return model(**inputs)

    return types.FunctionType(decoding_step.__code__.replace(), globals())


def _caches_in(inputs: dict[str, Any]) -> list[Any]:
    """The decoder's own cache if it has one, and then any for the encoder's outputs."""
    cache: Any = next((inputs[name] for name in _CACHE_NAMES if inputs.get(name) is not None), None)
    if hasattr(cache, "self_attention_cache"):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [] if cache is None else [cache]


def _is_at_an_edge(cache: Any) -> bool:
    """Whether one position is cached, or a window is about to fill. Each such step would need a graph of its own."""
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):
            length = layer.get_seq_length()
            if length < 2 or (layer.is_sliding and 0 < layer.sliding_window - length <= 2):
                return True
    return False


def _mark_lengths(inputs: dict[str, Any]) -> None:
    """Tell Dynamo which sizes follow the prompt, or it would compile for the first length, and again for the second."""
    layers = (layer for cache in _caches_in(inputs) for layer in cache.layers)
    for states in (getattr(layer, name, None) for layer in layers for name in ("keys", "values")):
        if isinstance(states, Tensor) and states.ndim == 4:
            _mark_dynamic(states, 2)
    for mask in tree_leaves([inputs.get("attention_mask"), inputs.get("decoder_attention_mask")]):
        if isinstance(mask, Tensor):
            _mark_dynamic(mask, mask.ndim - 1)
    if "encoder_outputs" in inputs:
        _mark_dynamic(inputs["encoder_outputs"][0], 1)


def _compile_for_cpu(module: GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    for node in module.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        node.target = _attention
    module.recompile()
    return _inductor_compile(module, example_inputs, config_patches=_CPU_OPTIONS)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """SDPA, for one query as sums of products, which Inductor fuses with their neighbours and the repeat of heads."""
    has_one_query = query.ndim == key.ndim == 4 and query.shape[2] == 1 and key.shape[:3] == value.shape[:3]
    if not has_one_query or dropout_p or is_causal or torch.is_autocast_enabled("cpu"):
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    grouped = query.float().unflatten(1, (key.shape[1], -1))
    scores = (grouped * key[:, :, None]).sum(dim=-1).flatten(1, 2)[:, :, None]
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        scores = scores.where(attn_mask, -torch.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    weights = _safe_softmax(scores, -1).mT.unflatten(1, (key.shape[1], -1))
    return (weights * value[:, :, None]).sum(dim=-2, keepdim=True).flatten(1, 2).to(query.dtype)
