"""`quantize` for the folder of a diffusers model or pipeline."""

import argparse
import importlib.util
import shutil
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor
from tqdm.auto import tqdm

from ..formats.comfy import schema as comfy
from ..formats.comfy.writer import ComfyWriter
from ..formats.hub import locate_diffusers, pipeline_index, pipeline_models
from ..formats.weights import OWN_FORMAT
from ..io.atomic import check_output_folder, write_folder
from ..io.folders import CONFIG, file_in, read_json
from ..io.safetensors_writer import size_of
from ..models.diffusion import component_class, is_float_component
from ..quantization.config import Int8DynamicConfig
from ..streaming.components import Component
from . import recipe
from .terminal import in_flags, print_table, printable, readable_size

_NEED_DATA = ("calibration", "static", "symmetric", "dynamic_fraction", "kv_cache", "smooth")
_WEIGHTS = ("*.safetensors", "*.bin", "*.ckpt", "*.pt", "*.pth", "*.msgpack", "*.onnx*", "*.gguf", "*.index*.json")


def find_folder(arguments: argparse.Namespace) -> Path | None:
    """The folder of MODEL, if that is a diffusers model or pipeline."""
    folder = locate_diffusers(arguments.model)
    if folder is None and arguments.format == comfy.FORMAT:
        raise ValueError(f"--format comfy is for diffusers models and pipelines, and {arguments.model} is neither.")
    return folder


def quantize(folder: Path, arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    output, is_comfy = arguments.output, arguments.format == comfy.FORMAT
    is_file = is_comfy and output.suffix == ".safetensors"
    if not is_file:
        check_output_folder(output, overwrite=arguments.overwrite, inputs=[folder])
    components = _plan(folder, arguments)
    if is_file and len(components) > 1:
        raise ValueError(f"{' and '.join(components)} need a file each. Give -o a folder, or --skip all but one.")
    if is_file and any(output.resolve() == path.resolve() for each in components.values() for path in each.files.paths):
        raise ValueError(f"The output {output} is one of the inputs. Choose another name.")

    def write_comfy(name: str, path: Path) -> None:
        writer = ComfyWriter(components[name].model)
        writer.write(path, _with_progress(name, components[name]), overwrite=arguments.overwrite)

    def write(staged: Path) -> None:
        for name, component in components.items():
            if is_comfy:
                write_comfy(name, staged / f"{name or 'model'}.safetensors")
            else:
                (staged / name).mkdir(exist_ok=True)
                component.write(staged / name, arguments.max_part_size, _with_progress(name, component))
        for name in copied:
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            if not (staged / name).exists():
                shutil.copyfile(file_in(folder, name), staged / name)

    copied = [] if is_comfy else list(_side_files(folder, components))
    size = sum(size_of(each.state) for each in components.values())
    size += sum(file_in(folder, name).stat().st_size for name in copied)
    if is_file:
        write_comfy(next(iter(components)), output)
    else:
        write_folder(output, write, overwrite=arguments.overwrite, size=size)

    for name, component in components.items():
        print(f"{printable(name)}:\n" if name else "", in_flags(str(component.report)), sep="")
    before = sum(size_of(each.files.specs) for each in components.values())
    after = sum(size_of(each.state) for each in components.values())
    kept = sorted({name.partition("/")[0] for name in copied if "/" in name} - components.keys())
    rows = {"Wrote": f"{output} ({arguments.format})", "Size": f"{readable_size(before)} -> {readable_size(after)}"}
    print_table(rows | ({"Copied": ", ".join(kept)} if kept else {}))


def _check_flags(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("diffusers") is None:
        raise ImportError(f"{arguments.model} needs diffusers. Run: pip install diffusers")
    if arguments.format not in (OWN_FORMAT, comfy.FORMAT):
        raise ValueError(f"No engine reads a diffusers model as {arguments.format}. Use --format qtensor or comfy.")
    for name in _NEED_DATA:
        if getattr(arguments, name):
            raise ValueError(
                f"{recipe.flag(name)} needs the model to run, and the command only reads a diffusers model. "
                "Leave it out, or calibrate on prompts in Python."
            )
    for name in ("base", "in_memory", "trust_remote_code"):
        if getattr(arguments, name):
            raise ValueError(f"{recipe.flag(name)} does not apply to a diffusers model. Leave it out.")


def _plan(folder: Path, arguments: argparse.Namespace) -> dict[str, Component]:
    """Open the models to quantize, by subfolder. In a pipeline, a module's name begins with that of its model."""
    config = Int8DynamicConfig(
        quantize_head=arguments.quantize_head,
        quantize_vision=arguments.quantize_vision,
        rotate=arguments.rotate,
    )
    components, unmatched = {}, set(arguments.skip)

    def is_selected(name: str) -> bool:
        matches = {glob for glob in arguments.skip if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")}
        unmatched.difference_update(matches)
        return not matches

    for name, kind in _model_classes(folder, only_diffusers=arguments.format == comfy.FORMAT):
        if name and not is_selected(name):
            continue
        component = Component(folder / name, kind, arguments.dtype, arguments.device)
        prefix = f"{name}." if name else ""
        skipped = {each for path, each in component.model.named_modules() if path and not is_selected(prefix + path)}
        component.plan(config, lambda module, _, skipped=skipped: module not in skipped)  # type: ignore[misc]
        if component.report.layers:
            components[name] = component
    if unmatched:
        glob = min(unmatched)
        raise ValueError(
            f"--skip {glob!r} matches no module. A pattern matches whole names: try '*{glob.strip('*')}*'."
        )
    if not components:
        raise ValueError(
            f"{arguments.model} has no layer to quantize. Give a model with linear layers, and skip fewer."
        )
    return components


def _model_classes(folder: Path, *, only_diffusers: bool) -> Iterator[tuple[str, type]]:
    """A pipeline's other parts, such as its VAE or a model with its own code, are copied."""
    models = pipeline_models(folder)
    if not models:
        name = read_json(folder, CONFIG).get("_class_name")
        kind = component_class("diffusers", name)
        if kind is None:
            raise ValueError(f"{folder / CONFIG} names the class {name!r}, which is no model of this diffusers.")
        yield "", kind
        return
    for name, entry in models.items():
        if not isinstance(entry, list) or len(entry) < 2 or (only_diffusers and entry[0] != "diffusers"):
            continue
        kind = component_class(*entry[:2])
        if kind is not None and not is_float_component(name, kind):
            yield name, kind


def _side_files(folder: Path, components: dict[str, Component]) -> Iterator[str]:
    """The files to copy: all of a pipeline's other parts, and elsewhere those that hold no weights."""
    index = pipeline_index(folder)
    parts = [path for path in folder.iterdir() if path.is_dir() and path.name in index]
    for path in sorted([*folder.iterdir(), *(path for part in parts for path in part.rglob("*"))]):
        relative = path.relative_to(folder)
        is_converted = len(relative.parts) == 1 or relative.parts[0] in components
        is_hidden = any(part.startswith(".") for part in relative.parts)
        if not (path.is_dir() or is_hidden or (is_converted and any(map(path.match, _WEIGHTS)))):
            yield relative.as_posix()


def _with_progress(name: str, component: Component) -> Callable[[str], Tensor]:
    bar = tqdm(
        desc=printable(name), total=size_of(component.state), unit="B", unit_scale=True, leave=False, disable=None
    )

    def read(key: str) -> Tensor:
        bar.update(component.state[key].nbytes)
        return component.read(key)

    return read
