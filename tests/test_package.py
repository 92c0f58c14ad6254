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
LAYERS = ["_compat", "kernels", "io", "backend", "ops", "tensors", "distributed", "optim", "models", "integrations"]
LAYERS += ["attention", "quantization", "checkpoint", "trainer", "formats", "streaming", "cli"]
FILE_ENDS = (".py", "/__init__.py")

USE = """
import sys
import qtensor, torch
print(qtensor.__file__, *{"torchao", "numba", "triton", "transformers", "accelerate"} & set(sys.modules))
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
    return LAYERS.index("trainer" if path.is_relative_to("integrations/trainer") else Path(path.parts[0]).stem)


def test_imports_point_one_way():
    for path, tree in syntax_trees().items():
        for file in imported_files(path, tree) if len(path.parts) > 1 or path.stem in LAYERS else ():
            assert layer_of(file) <= layer_of(path), f"{path} imports {file}"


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
        "qtensor.formats.pretrained.config:QTensorConfig",
        "qtensor.formats.pretrained.quantizer:QTensorQuantizer",
        "qtensor.backend:forget",
        "qtensor.cli:main",
    ],
)
def test_a_path_that_released_files_and_programs_name_still_resolves(path):
    assert callable(pkgutil.resolve_name(path))


def public_callables():
    for name in [*qtensor.__all__, "Int8KVCache", "QTensorConfig", "set_trainer_checkpointer", "set_trainer_optimizer"]:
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
        missing += [name] * (not value.__doc__)
        missing += [f"{name}({each})" for each in arguments if not re.search(rf"\b{each}:", value.__doc__ or "")]
    assert missing == []


def test_every_exported_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in qtensor.__all__ if not (getattr(qtensor, name).__doc__ and f"`{name}" in manual)] == []
