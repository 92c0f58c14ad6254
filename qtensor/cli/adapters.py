"""A PEFT adapter's folder, such as a Trainer's checkpoint, which `quantize` merges into its base."""

import argparse
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..formats.detection import open_model
from ..formats.hf_checkpoint import HFCheckpoint
from ..formats.hub import locate
from ..formats.side_files import copy_files, side_files
from ..io.atomic import check_output_folder, staging_folder
from ..io.folders import CONFIG, existing_folder, file_in, read_json
from ..io.safetensors_reader import TensorFiles
from ..io.safetensors_writer import size_of
from ..models.hf.auto import choose_class
from .resources import check_memory

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHTS = "adapter_model.safetensors"
_TOKENIZER = ("tokenizer*", "chat_template*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt")


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).exists() and not (folder / CONFIG).exists()


def adapter_files(folder: Path) -> TensorFiles:
    return TensorFiles(folder, [_WEIGHTS])


@contextlib.contextmanager
def float_model(arguments: argparse.Namespace) -> Iterator[str]:
    """Yield the model to quantize. For an adapter, that is a hidden folder beside the output, with the merged model."""
    adapter = Path(arguments.model).expanduser()
    if not is_adapter(adapter):
        if arguments.base:
            raise ValueError(f"{arguments.model} is not the folder of an adapter. Leave out --base.")
        yield arguments.model
        return
    base_folder = existing_folder(locate(arguments.base or _hub_name_of_base(adapter)))
    reader = open_model(base_folder)
    if type(reader) is not HFCheckpoint:
        raise ValueError(f"{base_folder} is quantized already, or in qtensor's format. Give the float model as --base.")
    size = size_of(reader.files.specs)
    check_output_folder(arguments.output, overwrite=arguments.overwrite, inputs=[base_folder], size=size)
    check_memory(size, torch.device("cpu"), "Merging the adapter", "Use a larger machine.")
    kind = choose_class(base_folder, trust_remote_code=arguments.trust_remote_code)
    with staging_folder(arguments.output, exclusive=False) as folder:
        _merge(kind.from_pretrained(base_folder, dtype=reader.dtype), adapter).save_pretrained(folder)
        copy_files(adapter, [path.name for pattern in _TOKENIZER for path in adapter.glob(pattern)], folder)
        copy_files(base_folder, side_files(base_folder), folder)
        yield str(folder)


def _hub_name_of_base(adapter: Path) -> str:
    """A path in a checkpoint is never followed out of its folder."""
    name = str(read_json(adapter, ADAPTER_CONFIG).get("base_model_name_or_path") or "")
    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1 or Path(name).exists():
        raise ValueError(f"{adapter} is an adapter. Name the model that it was trained on: --base {name or 'MODEL'}")
    return name


def _merge(model: Any, adapter: Path) -> Any:
    try:
        import peft
    except ImportError:
        raise ImportError(f"{adapter} is an adapter, which needs PEFT. Run: pip install peft") from None

    config = peft.PeftConfig.from_pretrained(str(file_in(adapter, ADAPTER_CONFIG).parent))
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(f"{adapter} holds learned prompts, which cannot be merged. Quantize its base instead.")
    _add_tokens(model, adapter_files(adapter))
    adapted = peft.PeftModel(model, config)
    result = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
    if strays := [*result.unexpected_keys, *result.missing_keys]:
        raise ValueError(f"{adapter} does not fit its base: only one of them has {strays[0]}. Check --base.")
    return adapted.merge_and_unload(safe_merge=True)


def _add_tokens(model: Any, files: TensorFiles) -> None:
    """PEFT saves the embeddings whole if the run has resized them."""
    name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    for suffix in ("weight", "base_layer.weight"):
        if spec := files.specs.get(f"base_model.model.{name}.{suffix}"):
            model.resize_token_embeddings(spec.shape[0], mean_resizing=False)
