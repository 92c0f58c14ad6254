"""Other libraries' private names: each is bound through `private`, exists, and costs one feature if it is renamed."""

import ast
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.distributed.tensor.parallel import ParallelStyle

from qtensor._compat import private

ROOT = Path(__file__).parent.parent
TREES = {
    str(path.relative_to(ROOT)): ast.parse(path.read_text())
    for folder in ("qtensor", "kernels")
    for path in sorted((ROOT / folder).rglob("*.py"))
}
DOCUMENTED = {"_exit", "_replace", "_asdict", "_fields", "_make"}
VARIABLES = {"forward_ad._current_level"}  # whose values change, so they cannot be bound once
LIBRARIES = {"torch", "dist", "dcp", "nn", "F", "Tensor", "aten", "c10d", "forward_ad", "numba", "os", "sys"}


def nodes():
    return ((file, node) for file, tree in TREES.items() for node in ast.walk(tree))


def private_paths():
    calls = (node for _, node in nodes() if isinstance(node, ast.Call))
    named = (call for call in calls if ast.unparse(call.func) in ("private", "_compat.private"))
    return sorted({ast.literal_eval(call.args[0]) for call in named})


def has_private_part(path):
    return any(part.startswith("_") and not part.endswith("__") and part not in DOCUMENTED for part in path.split("."))


def direct_paths(node):
    """The dotted paths into other libraries that a node imports or reads."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom) and not node.level:
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Attribute) and ast.unparse(node).partition(".")[0] in LIBRARIES:
        return [ast.unparse(node)] if "(" not in ast.unparse(node) else []
    return []


def test_no_private_name_is_reached_directly():
    found = ((file, path) for file, node in nodes() for path in direct_paths(node) if has_private_part(path))
    assert [(file, path) for file, path in found if path not in VARIABLES] == []


@pytest.mark.parametrize("path", private_paths())
def test_a_private_name_exists(path):
    pytest.importorskip(path.replace(":", ".").partition(".")[0])
    assert private(path) == pkgutil.resolve_name(path)


@pytest.mark.parametrize("path", ["torch:_renamed", "torch._renamed:name", "torch:ops.aten._renamed.default"])
@pytest.mark.parametrize(
    "use",
    [lambda name: name(), lambda name: name.attribute, lambda name: isinstance(1, name), list, bool],
    ids=["call", "attribute", "isinstance", "iteration", "truth"],
)
def test_a_missing_name_fails_only_when_it_is_used(path, use):
    missing = private(path)

    class Derived(missing):
        """Defining a subclass is not a use."""

    for name in (missing, Derived):
        with pytest.raises(RuntimeError, match=f"needs {path.replace(':', '.')}, .* Upgrade qtensor"):
            use(name)


WITHOUT_ANY = """
import pkgutil, sys
resolve, removed = pkgutil.resolve_name, set(sys.argv[1:])
pkgutil.resolve_name = lambda path: resolve("torch:_renamed" if path in removed else path)
import qtensor, torch
try:
    qtensor.Int8Weight.from_float(torch.ones(4, 4))
except RuntimeError as error:
    print(error)
"""

WITHOUT_ONE = """
import torch
import torch.distributed.checkpoint.state_dict
del torch.distributed.checkpoint.state_dict._get_fqns
import qtensor
model = torch.nn.Linear(128, 128)
optimizer = qtensor.AdamW8bit(model.parameters())
model(torch.ones(128)).sum().backward()
optimizer.step()
try:
    qtensor.fuse_(model, optimizer)
except RuntimeError as error:
    print(error)
qtensor.quantize_(model, qtensor.Int8DynamicConfig())
print(type(model.weight).__name__, model(torch.ones(128)).isfinite().all().item())
"""


def output_of(program, *arguments):
    return subprocess.check_output([sys.executable, "-c", program, *arguments], text=True, cwd=ROOT).splitlines()


def test_qtensor_imports_with_every_private_name_gone():
    (error,) = output_of(WITHOUT_ANY, *private_paths())
    assert error.startswith("This feature of qtensor needs torch.")


def test_a_renamed_name_costs_only_its_feature(monkeypatch):
    monkeypatch.setenv("QTENSOR_BACKEND", "reference")  # which compiles nothing
    error, quantized = output_of(WITHOUT_ONE)
    assert "needs torch.distributed.checkpoint.state_dict._get_fqns" in error and quantized == "Int8Weight True"


def test_the_private_methods_that_we_define_for_pytorch_are_still_called():
    assert "_apply" in ParallelStyle.__abstractmethods__
    cache = importlib.import_module("torch._functorch._aot_autograd.autograd_cache")
    assert torch.__version__ < "2.12" or "_stable_hash_for_caching" in inspect.getsource(cache)
