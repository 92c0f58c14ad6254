"""Building and describing transformers models."""

import copy
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...io.folders import CONFIG, read_json

GENERATION_CONFIG = "generation_config.json"
SCHEME_KEYS = ("quantization_config", "compression_config", "expert_dtype")  # the last is DeepSeek-V4's
PUBLISHED_TYPE = "published_model_type"

_IMPLEMENTATIONS = ("attn_implementation", "experts_implementation")
_ROUTING_BIAS = r"\.e_score_correction_bias$"  # its values differ by less than bf16 resolves, and choose the experts


def import_transformers() -> ModuleType:
    try:
        import transformers
    except ImportError as error:
        raise ImportError("This needs transformers. Install it, or qtensor's extra 'hf'.") from error
    return transformers


def is_pretrained(model: object) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(model, modeling.PreTrainedModel)


def write_configs(model: Any, folder: Path) -> None:
    """Write the model's config files and any code of its own. config.json is last: loaders know a folder by it."""
    if model.can_generate():  # its save_pretrained refuses settings that many published models have
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)
    config = without_quantization(copy.deepcopy(model.config))
    config.update(weights_settings(model))
    if published_type(config) != type(config).model_type:  # transformers writes that of the class, which it can open
        config.update({PUBLISHED_TYPE: published_type(config)})
    copy_remote_code(model, folder, config)
    config.to_json_file(folder / CONFIG)


def published_type(config: Any) -> str:
    """The type that engines know a model by. Kimi-K2 has DeepSeek-V3's class, but its own ids for tool calls."""
    is_known = config.model_type in import_transformers().CONFIG_MAPPING
    return str(getattr(config, PUBLISHED_TYPE, (type(config) if is_known else config).model_type))


def weights_settings(model: Any) -> dict[str, Any]:
    """The entries of a config that are taken from the model when it is saved."""
    return {"architectures": [type(model).__name__.removeprefix("FSDP")], "dtype": model.dtype}


def source_folder(config: Any) -> Path | None:
    """The folder that a model was loaded from, if its config.json is still there or in the hub's cache."""
    from transformers.utils import cached_file

    if not config.name_or_path:
        return None
    try:
        revision = getattr(config, "_commit_hash", None)
        path = cached_file(config.name_or_path, CONFIG, revision=revision, local_files_only=True)
    except (OSError, TypeError, ValueError):
        return None
    return Path(path).parent if path else None


def source_config(config: Any) -> dict[str, Any]:
    """The config.json that a model was loaded from, or an empty one."""
    folder = source_folder(config)
    try:
        return dict(json.loads((folder / CONFIG).read_bytes())) if folder else {}
    except (OSError, TypeError, ValueError):
        return {}


def without_quantization(config: Any) -> Any:
    """Remove from a config what describes the weights of the folder that it came from, and return it."""
    drop_quantization_config(config)
    drop_weights_name(config)
    return config


def drop_quantization_config(config: Any) -> None:
    """Remove it from wherever engines look for one."""
    for section in (config, getattr(config, "text_config", None)):
        for key in SCHEME_KEYS:
            getattr(section, "__dict__", {}).pop(key, None)


def drop_weights_name(config: Any) -> None:
    """Forget the file name that the source's config gave for its weights, so that transformers looks for its own."""
    for section in (config, getattr(config, "text_config", None)):
        getattr(section, "__dict__", {}).pop("transformers_weights", None)


def empty_model(folder: Path, dtype: torch.dtype | None, *, kind: Any = None, **options: Any) -> Any:
    """Build a folder's model with its parameters on the meta device, by default with a class of transformers' own.

    `options` choose its implementations, or override attributes of its config.
    """
    transformers = import_transformers()
    kind = kind or model_class(folder, trust_remote_code=False)
    options = {"attn_implementation": None} | options  # the file may name a hub kernel
    model_type = str(read_json(folder, CONFIG).get("model_type"))
    config_class = transformers.CONFIG_MAPPING[model_type] if kind is borrowed_class(model_type) else kind.config_class
    try:
        config, unused = config_class.from_pretrained(folder, return_unused_kwargs=True, **options)
        config = without_quantization(config)
        config.name_or_path = folder
        implementations = {name: options[name] for name in _IMPLEMENTATIONS if options.get(name) is not None}
        model = build_on_meta(kind, config, dtype or config.dtype, **implementations)
    except Exception as error:  # each model checks its config in its own way
        given = "".join(f" with {name}={value!r}" for name, value in options.items() if value is not None)
        raise ValueError(f"{folder / CONFIG} does not describe a {kind.__name__}{given}: {error}") from error
    unknown = [name for name in options if name in unused and name not in _IMPLEMENTATIONS]
    if unknown:
        raise TypeError(
            f"{unknown[0]}= is neither an option of qtensor.from_pretrained nor an attribute of the config. "
            "Use device= to place the model. transformers' own from_pretrained takes a device_map."
        )
    _compute_buffers(model)
    if model.can_generate() and (folder / GENERATION_CONFIG).exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(folder, GENERATION_CONFIG))
    return model.eval()


def model_class(folder: Path, *, trust_remote_code: bool) -> Any:
    """The class that config.json names. The folder's own code is run only if it is trusted."""
    transformers, config = import_transformers(), read_json(folder, CONFIG)
    names, own_code = config.get("architectures"), config.get("auto_map")
    name = str(names[0]) if isinstance(names, list) and names else ""
    own_code = own_code if isinstance(own_code, dict) else {}
    references = [(auto_class, each) for auto_class, each in own_code.items() if str(each).endswith(f".{name}")]
    if references and trust_remote_code:
        return _remote_class(folder, *references[0])
    kind = getattr(transformers, name, None)
    if kind is None and name.endswith("ForCausalLM"):
        kind = borrowed_class(str(config.get("model_type")))
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        way_out = "Pass trust_remote_code=True to run the folder's code, or build" if references else "Build"
        raise ValueError(
            f"{folder / CONFIG} names the architectures {names!r}, which transformers does not have. "
            f"{way_out} the model yourself, and pass it to qtensor.load."
        )
    return kind


def borrowed_class(model_type: str) -> Any:
    """The causal language model of another family that transformers runs this one as, like EXAONE as Llama, or None."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    transformers = import_transformers()
    name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)
    if name is None:
        return None
    kind, config_class = getattr(transformers, name), transformers.CONFIG_MAPPING[model_type]
    is_own = kind.__module__.rpartition(".")[0] == config_class.__module__.rpartition(".")[0]
    return None if is_own else kind


def build_on_meta(kind: Any, config: Any, dtype: torch.dtype, **implementations: Any) -> Any:
    """Build the model that a config describes on the meta device."""
    with torch.device("meta"):
        return kind._from_config(config, dtype=dtype, **implementations)


def float32_keys(model: Any, dtype: torch.dtype) -> Callable[[str], bool]:
    """Tell whether a tensor stays fp32 in a model of `dtype`, as routing biases and what transformers lists do."""
    patterns = [_ROUTING_BIAS, *(glob.replace("*", ".*") for glob in model._get_dtype_plan(dtype))]
    own = model.state_dict(keep_vars=True) if model.dtype == dtype else {}
    built = {key for key, tensor in own.items() if getattr(tensor, "dtype", None) == torch.float32}
    return lambda key: key in built or any(re.search(pattern, key) for pattern in patterns)


def copy_remote_code(model: Any, folder: Path, config: Any) -> None:
    """Copy the source files of a model that was loaded with `trust_remote_code`, and name them in `config`."""
    from transformers.dynamic_module_utils import custom_object_save

    for part in (model, model.config):
        if part._auto_class is not None:
            custom_object_save(part, folder, config)


def unsaved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The entries of the model's state dict that `save_pretrained` leaves out, because the model computes them."""
    keys = getattr(model, "_keys_to_ignore_on_save", None) or ()
    return {key: tensor.clone() for key, tensor in model.state_dict().items() if key in keys and not tensor.is_meta}


def has_adapters(model: Any) -> bool:
    """Whether PEFT has put layers into the model."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return tuners is not None and any(isinstance(module, tuners.BaseTunerLayer) for module in model.modules())


def _remote_class(folder: Path, auto_class: str, reference: str) -> Any:
    """Import a folder's class as an Auto class would, so that it can generate, and is saved with its code."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module
    from transformers.models.auto.auto_factory import add_generation_mixin_to_remote_model

    kind: Any = get_class_from_dynamic_module(reference, folder)
    kind._auto_class = auto_class
    if not kind.config_class.__module__.startswith("transformers."):
        kind.config_class.register_for_auto_class()
    return add_generation_mixin_to_remote_model(kind)


def _compute_buffers(model: Any) -> None:
    """Compute the non-persistent buffers, such as the rotary embedding's frequencies, and what is never saved."""
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device="cpu"))
    for name in model._keys_to_ignore_on_save or ():  # such as sinusoidal position embeddings
        parameter = dict(model.named_parameters()).get(name)
        if parameter is not None:
            owner, _, attribute = name.rpartition(".")
            zeros = torch.zeros_like(parameter, device="cpu")
            setattr(model.get_submodule(owner), attribute, nn.Parameter(zeros, parameter.requires_grad))
    model.initialize_weights()
