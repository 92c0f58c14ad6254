import inspect
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from qtensor.integrations.wrapping import for_each_subclass, wrap

LIBRARIES = """
import accelerate, torchao, transformers.modeling_utils, transformers.quantizers.quantizer_torchao
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, prepare_model_for_kbit_training
from safetensors.torch import load_model, save_model
"""
USE = """
from tests.tiny_models import llama
model = llama()
floats = model.get_memory_footprint()
torchao.quantize_(model, qtensor.Int8DynamicConfig())
assert model.get_memory_footprint() < floats
save_model(model, sys.argv[1] + "/direct.safetensors")
load_model(model, sys.argv[1] + "/direct.safetensors")
accelerate.Accelerator(cpu=True).save_model(model, sys.argv[1])
assert prepare_model_for_kbit_training(model).model.layers[0].gradient_checkpointing
model = get_peft_model(model, LoraConfig(target_modules=["lm_head"], modules_to_save=["up_proj"]))
adapter = get_peft_model_state_dict(model)
assert any("base_layer" in key for key in adapter)
assert not any(isinstance(value, qtensor.Int8Weight) for value in adapter.values())
assert hasattr(model.base_model.model.lm_head.merge, "__wrapped__")
"""


@pytest.mark.parametrize("imports", ["import qtensor" + LIBRARIES, LIBRARIES + "import qtensor"], ids=["first", "last"])
def test_the_wraps_hold_wherever_qtensor_is_imported(imports, tmp_path, pytestconfig):
    command = [sys.executable, "-c", f"import sys\n{imports}{USE}", tmp_path]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "which qtensor wraps" not in done.stderr


@pytest.mark.parametrize("name", ["renamed", "Renamed.encode", "JSONEncoder.renamed"])
def test_a_renamed_function_is_logged_and_does_not_raise(name, caplog):
    wrap(json, name, print)
    assert f"json has no {name}" in caplog.text


def test_a_wrap_in_place_reaches_an_earlier_name_and_keeps_the_signature():
    def scaled(value: int, factor=2, *, offset=1) -> int:
        return value * factor + offset

    signature = inspect.signature(scaled)
    wrap(SimpleNamespace(scaled=scaled), "scaled", lambda call, *args, **kwargs: -call(*args, **kwargs), in_place=True)
    assert (scaled(3), scaled(3, 4, offset=0)) == (-7, -12)
    assert inspect.signature(scaled) == signature


def test_each_subclass_is_visited_once_whenever_it_is_defined():
    base = type("Base", (), {})
    left, right = type("Left", (base,), {}), type("Right", (base,), {})
    both = type("Both", (left, right), {})
    seen = []
    for_each_subclass(base, seen.append)
    later = type("Later", (both,), {})
    assert seen == [base, left, right, both, later]
