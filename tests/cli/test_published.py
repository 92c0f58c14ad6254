"""A folder that is laid out as Kimi-K2's is: its tokenizer needs its code, and its model's code is too old to run."""

import json

import pytest
from safetensors.torch import save_file

from tests.cli.helpers import assert_same_export
from tests.formats.helpers import edit_json, stored
from tests.formats.test_dequantized import BLOCKS, publish, ragged_blocks
from tests.tiny_models import family

CODE = {
    "modeling_old.py": "from transformers.utils.import_utils import removed_long_ago",
    "tokenization_own.py": "from transformers import PreTrainedTokenizerFast as Base\nclass Own(Base): pass",
}
MODEL = {"model_type": "kimi_k2", "auto_map": {"AutoModelForCausalLM": "modeling_old.DeepseekV3ForCausalLM"}}
TOKENIZER = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}


def part_scales_from_codes(folder):
    tensors = stored(folder)
    (folder / "model.safetensors").unlink()
    homes = {key: f"model-{1 + key.endswith('_scale_inv')}-of-2.safetensors" for key in tensors}
    for name in set(homes.values()):
        save_file({key: tensors[key] for key in tensors if homes[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


@pytest.mark.usefixtures("own_module_cache")
@pytest.mark.filterwarnings("default:The code in", "ignore:.* of the exported weights")
def test_it_is_calibrated_with_its_own_tokenizer_and_transformers_class(tokenizer, flags, succeeds, fails, tmp_path):
    coded, floats = publish(family("deepseek_v3"), tmp_path, BLOCKS, ragged_blocks)
    part_scales_from_codes(coded)
    for folder in (coded, floats):
        tokenizer.save_pretrained(folder)
        edit_json(folder / "config.json", lambda config: config.update(MODEL))
    for name, code in CODE.items():
        (coded / name).write_text(code)
    edit_json(coded / "tokenizer_config.json", lambda config: config.update(TOKENIZER))

    options = [*flags[:-2], "--samples", 1, "--format", "ascend", "-o"]
    succeeds("quantize", coded, "--trust-remote-code", *options, tmp_path / "actual")
    succeeds("quantize", floats, *options, tmp_path / "expected")
    (tmp_path / "expected" / "tokenizer_config.json").unlink()
    assert_same_export(tmp_path / "actual", tmp_path / "expected")

    unknown = {"architectures": ["Other"], "auto_map": {"AutoModelForCausalLM": "modeling_old.Other"}}
    edit_json(coded / "config.json", lambda config: config.update(unknown))
    assert "Install what it needs" in fails("quantize", coded, "--trust-remote-code", *flags)
