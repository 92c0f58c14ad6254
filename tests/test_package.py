"""The package as users get it."""

import ast
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qtensor

ROOT = Path(__file__).parent.parent
LAYERS = ["_compat", "kernels", "io", "backend", "ops", "tensors", "distributed", "optim", "models", "integrations"]
LAYERS += ["attention", "quantization", "checkpoint", "formats", "cli"]

USE = """
import sys
import qtensor, torch
print(qtensor.__file__, *[name for name in ("torchao", "numba", "triton", "transformers") if name in sys.modules])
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


def test_imports_point_one_way():
    for path in sources() - {Path("py.typed"), Path("__init__.py"), Path("__main__.py")}:
        for node in ast.walk(ast.parse((ROOT / "qtensor" / path).read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(path.parts):
                for name in [node.module.split(".")[0]] if node.module else [alias.name for alias in node.names]:
                    assert LAYERS.index(name) < LAYERS.index(Path(path.parts[0]).stem), f"{path} imports {name}"


def test_every_exported_name_exists_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in qtensor.__all__ if not (getattr(qtensor, name).__doc__ and f"`{name}" in manual)] == []
