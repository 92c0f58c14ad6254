"""The package as users get it."""

import ast
import graphlib
import inspect
import itertools
import os
import pkgutil
import re
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import qtensor

ROOT = Path(__file__).parent.parent

# Each list goes from the bottom up. The two wings stand on the core, and the top stands on all of them.
CORE = ["_compat", "kernels", "io", "backend", "ops", "tensors", "distributed", "models"]
TRAINING = ["optim", "checkpoint"]
INFERENCE = ["quantization", "attention", "formats"]
TOP = ["integrations", "streaming", "cli"]

# The libraries that each folder may import, besides PyTorch, numpy and Python's own. The top may import any.
LIBRARIES = {
    "kernels": {"llvmlite", "numba", "torch_npu", "triton"},
    "io": {"filelock", "safetensors"},
    "ops": {"wrapt"},
    "models": {"transformers"},
    "attention": {"filelock", "safetensors"},
    "quantization": {"matplotlib", "safetensors", "tqdm"},
    "formats": {"huggingface_hub", "safetensors", "tqdm"},
}
STACK_AND_HEAP = re.compile(
    r"_getframe|currentframe|_current_frames|getouterframes|\bf_(back|locals|globals)\b|inspect\.stack|"
    r"(extract|walk|format)_stack|get_objects|get_referrers"
)
FILE_ENDS = (".py", "/__init__.py")

USE = """
import sys
import qtensor, torch
print(qtensor.__file__, *{"torchao", "numba", "triton", "transformers", "accelerate", "peft"} & set(sys.modules))
sys.modules["torchao"] = None
model = torch.nn.Linear(128, 128)
optimizer, x = qtensor.AdamW8bit(model.parameters()), torch.randn(2, 128)
model(x).sum().backward()
optimizer.step()
expected = model(x)
qtensor.quantize_(model, qtensor.Int8DynamicConfig())
assert torch.allclose(model(x), expected, atol=0.05) and qtensor.backends()["cpu"] is None
"""


def run(*command, cwd, **variables):
    done = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of the sources as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("qtensor", "kernels"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (["init"], ["add", "."], ["commit", "-m", "Add the sources"]):
        run("git", *identity, *command, cwd=folder)
    return folder


def install(source, folder):
    options = "--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--target", folder
    run(sys.executable, "-m", "pip", "install", *options, source, cwd=folder)
    return {path.relative_to(folder / "qtensor") for path in (folder / "qtensor").rglob("*") if path.is_file()}


def sources():
    kernels = {path.relative_to(ROOT) for path in (ROOT / "kernels").rglob("*.py")}
    return (
        kernels | {path.relative_to(ROOT / "qtensor") for path in (ROOT / "qtensor").rglob("*.py")} | {Path("py.typed")}
    )


def test_a_wheel_built_from_the_sdist_runs_elsewhere_and_imports_quietly(checkout, tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", cwd=checkout)
    (site := tmp_path / "site").mkdir()
    assert install(next(tmp_path.glob("dist/*.whl")), site) == sources()
    done = run(sys.executable, "-c", USE, cwd=tmp_path, PYTHONPATH=str(site))
    assert (done.stdout, done.stderr) == (f"{site / 'qtensor' / '__init__.py'}\n", "")
    assert (
        "reference" in run(sys.executable, site / "bin" / "qtensor", "info", cwd=tmp_path, PYTHONPATH=str(site)).stdout
    )


def test_a_git_url_installs_every_source_file(checkout, tmp_path):
    assert install(f"git+file://{checkout}", tmp_path) == sources()


def syntax_trees():
    return {path: ast.parse((ROOT / "qtensor" / path).read_text()) for path in sources() if path.suffix == ".py"}


def imported_files(path, tree):
    """Yield the files that a file imports, even inside a function or under TYPE_CHECKING."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            module = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = (Path(f"{stem}{end}") for stem in (module / alias.name, module) for end in FILE_ENDS)
                yield next(file for file in candidates if (ROOT / "qtensor" / file).exists())


def layer_of(path):
    return Path(path.parts[0]).stem


def allowed_layers(layer):
    order = next(CORE + wing for wing in (TRAINING, INFERENCE, TRAINING + INFERENCE + TOP) if layer in CORE + wing)
    return order[: order.index(layer) + 1]


def layered_trees():
    return {path: tree for path, tree in syntax_trees().items() if layer_of(path) not in ("__init__", "__main__")}


def test_imports_point_down_and_stay_in_their_wing():
    imports = ((path, file) for path, tree in layered_trees().items() for file in imported_files(path, tree))
    wrong = [f"{path} imports {file}" for path, file in imports if layer_of(file) not in allowed_layers(layer_of(path))]
    assert wrong == []


def imported_libraries(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_each_folder_imports_only_its_own_libraries():
    wrong = []
    for path, tree in layered_trees().items():
        allowed = {"torch", "numpy", *sys.stdlib_module_names, *LIBRARIES.get(layer_of(path), ())}
        if layer_of(path) not in TOP:
            wrong += [f"{path} imports {library}" for library in set(imported_libraries(tree)) - allowed]
    assert wrong == []


def test_nothing_reads_the_call_stack_or_searches_the_heap():
    assert [str(path) for path, tree in syntax_trees().items() if STACK_AND_HEAP.search(ast.unparse(tree))] == []


def test_no_files_import_each_other():
    graphlib.TopologicalSorter(
        {path: set(imported_files(path, tree)) for path, tree in syntax_trees().items()}
    ).prepare()


def test_a_class_name_has_one_meaning():
    nodes = (node for tree in syntax_trees().values() for node in ast.walk(tree))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize(
    "path",
    [
        "qtensor.tensors.pickling:rebuild",
        "qtensor.quantization.measured:rebuild",
        "qtensor.integrations.accelerate:pack",
        "qtensor.integrations.accelerate:unpack",
        "qtensor.models.packed_state:unpack",
        "qtensor.formats.pretrained.config:QTensorConfig",
        "qtensor.formats.pretrained.quantizer:QTensorQuantizer",
        "qtensor.backend:forget",
        "qtensor.cli:main",
    ],
)
def test_a_path_that_released_files_and_programs_name_still_resolves(path):
    assert callable(pkgutil.resolve_name(path))


def public_callables():
    for name in [*qtensor.__all__, *qtensor._NEED_TRANSFORMERS]:
        yield name, (value := getattr(qtensor, name))
        members = (
            vars(base).items() for base in getattr(value, "__mro__", ()) if base.__module__.startswith("qtensor")
        )
        for attribute, _ in itertools.chain.from_iterable(members):
            is_ours = not attribute.startswith(("_", "fsdp_")) and not hasattr(torch.Tensor, attribute)
            if is_ours and attribute != "implements" and inspect.isroutine(member := getattr(value, attribute)):
                yield f"{name}.{attribute}", member


def test_every_public_docstring_describes_its_arguments():
    missing = []
    for name, value in public_callables():
        made_by_methods = inspect.isclass(value) and (issubclass(value, torch.Tensor) or name == "Int8MeasuredConfig")
        arguments = [] if made_by_methods else [each for each in inspect.signature(value).parameters if each != "self"]
        if not value.__doc__:
            missing.append(name)
        missing += [f"{name}({each})" for each in arguments if not re.search(rf"\b{each}:", value.__doc__ or "")]
    assert missing == []


def test_every_exported_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in qtensor.__all__ if not (getattr(qtensor, name).__doc__ and f"`{name}" in manual)] == []
