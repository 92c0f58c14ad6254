import json
import re
import shutil
import sys

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import qtensor
from qtensor.cli import main
from qtensor.cli.half_precision import fast_matmuls
from tests.cli.helpers import SEQUENCES, TOKENS
from tests.formats.helpers import edit_json, edit_tensors, logits
from tests.tiny_models import gpt2, llama


@pytest.mark.parametrize("format", ["qtensor", "compressed-tensors", "ascend"])
def test_reports_size_and_held_out_perplexity_of_what_it_wrote(format, model_folder, flags, succeeds, tmp_path):
    printed = succeeds("quantize", model_folder, *flags, "--format", format)
    written = qtensor.from_pretrained(tmp_path / "out")
    original = AutoModelForCausalLM.from_pretrained(model_folder, dtype=written.dtype)
    with fast_matmuls(written.dtype, written.device):  # bf16 rounds as it does in the command
        expected = [model(SEQUENCES[4], labels=SEQUENCES[4]).loss.exp().item() for model in (original, written)]
    perplexities = re.search(r"Perplexity +(\S+) -> (\S+) on 32 held-out", printed).groups()
    assert list(map(float, perplexities)) == pytest.approx(expected, abs=0.01)
    folders = model_folder, tmp_path / "out"
    sizes = [sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 1000 for folder in folders]
    assert "{:.1f} kB -> {:.1f} kB".format(*sizes) in printed
    assert f"The first sample begins: '<s> w{TOKENS[0]} w{TOKENS[1]} " in printed
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("w9").input_ids == [1, 9]


@pytest.mark.parametrize(
    ("options", "config"),
    [
        (
            "--skip *.0.mlp --skip *.1.*.o_proj --smooth 0.6 --symmetric --dynamic-fraction 0.3 --kv-cache",
            qtensor.Int8StaticConfig(
                SEQUENCES[:4],
                skip=["*.0.mlp", "*.1.*.o_proj"],
                smooth=0.6,
                symmetric=True,
                dynamic_fraction=0.3,
                kv_cache=True,
            ),
        ),
        ("", qtensor.Int8DynamicConfig(calibration=SEQUENCES[:4], rotate=True)),
        ("--no-rotate", qtensor.Int8DynamicConfig(calibration=SEQUENCES[:4], rotate=False)),
        ("--static", qtensor.Int8StaticConfig(SEQUENCES[:4], rotate=False)),
        ("--static --smooth false --rotate", qtensor.Int8StaticConfig(SEQUENCES[:4], smooth=False, rotate=True)),
        (
            "--dynamic --smooth false --rotate 16 --quantize-head",
            qtensor.Int8DynamicConfig(rotate=16, quantize_head=True),
        ),
        ("--dynamic --kv-cache", qtensor.Int8DynamicConfig(calibration=SEQUENCES[:4], kv_cache=True)),
    ],
)
def test_flags_give_the_model_that_the_config_does(options, config, model_folder, flags, succeeds, tmp_path):
    succeeds("quantize", model_folder, *flags, *options.split())
    qtensor.quantize_(expected := llama(), config)
    written = qtensor.from_pretrained(tmp_path / "out")
    assert written.state_dict().keys() == expected.state_dict().keys()
    assert torch.equal(logits(written), logits(expected))


def test_hub_name_is_fetched(model_folder, flags, succeeds, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: {"someone/tiny": model_folder}[name])
    succeeds("quantize", "someone/tiny", *flags, "--dtype", "bf16")
    assert qtensor.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


def test_other_family_supports_only_the_qtensor_format(tokenizer, flags, succeeds, fails, tmp_path):
    gpt2().save_pretrained(tmp_path / "gpt2")
    tokenizer.save_pretrained(tmp_path / "gpt2")
    assert "type 'gpt2'" in fails("quantize", tmp_path / "gpt2", *flags, "--format", "ascend")
    assert "Quantized 8 layers" in succeeds("quantize", tmp_path / "gpt2", *flags)
    assert "quantized already" in fails("quantize", tmp_path / "out", *flags, "-o", tmp_path / "twice")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format ascend --rotate", "cannot carry --rotate"),
        ("--format compressed-tensors --kv-cache", "cannot carry --kv-cache"),
        ("--format ascend --dtype float32", "not float32"),
        ("--dynamic --symmetric", "--symmetric is for static scales"),
        ("--dynamic --static", "--static is for static scales"),
        ("--smooth 2", "--smooth 2.0 is not supported"),
        ("--samples 0", "'0' is not a positive whole number"),
        ("--max-part-size big", "'big' is not a size"),
        ("--device nothing", "'nothing' is not available"),
        ("--calibration absent.txt", "absent.txt is not a file"),
    ],
)
def test_bad_options_are_refused_before_the_model_is_loaded(options, message, model_folder, flags, fails, tmp_path):
    assert message in fails("quantize", model_folder, *flags, *options.split())  # a progress bar would be a second line
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_inputs_are_not_overwritten(model_folder, flags, fails, tmp_path):
    for output in (model_folder, tmp_path):
        assert "the input" in fails("quantize", model_folder, *flags, "-o", output, "--overwrite")


def test_incomplete_model_is_refused(model_folder, flags, fails, tmp_path):
    assert "does not exist" in fails("quantize", tmp_path / "model", *flags)
    folder = shutil.copytree(model_folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "The tokenizer in" in fails("quantize", folder, *flags)
    edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    assert "has no tensor model.norm.weight" in fails("quantize", folder, *flags)


def with_unknown_activation(folder):
    edit_json(folder / "config.json", lambda config: config.update(hidden_act="nope"))


def with_nan(folder):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (with_unknown_activation, "config.json does not describe .*nope"),
        (with_nan, "NaN before it is quantized"),
        (lambda folder: llama(vocab_size=50).save_pretrained(folder), "gives token 1.., and the model has 50"),
    ],
)
def test_defect_of_the_original_model_is_named(damage, message, model_folder, flags, capsys, tmp_path):
    damage(folder := shutil.copytree(model_folder, tmp_path / "model"))
    assert main(["quantize", str(folder), *map(str, flags)]) == 1
    assert re.search(message, capsys.readouterr().err.splitlines()[-1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "text.txt"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--skip *", "--skip '*' leaves no layer to quantize"),
        ("--skip * --dynamic --format compressed-tensors", "--skip '*' leaves no layer to quantize"),
        ("--skip * --kv-cache --format ascend", "--skip '*' leaves no layer to quantize"),
        ("--skip *.mlp --skip *.self_attn", "--skip '*.mlp' --skip '*.self_attn' leaves no layer to quantize"),
    ],
)
def test_skipping_every_layer_is_refused_and_writes_nothing(options, message, model_folder, flags, capsys, tmp_path):
    assert main(["quantize", str(model_folder), *map(str, flags), *options.split()]) == 1
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["text.txt"]


def test_cache_scales_alone_are_written(model_folder, flags, succeeds, tmp_path):
    succeeds("quantize", model_folder, *flags, "--skip", "*", "--kv-cache")
    qtensor.Int8KVCache(qtensor.from_pretrained(tmp_path / "out"))


def test_redirected_output_has_no_progress_bars_and_no_python(model_folder, flags, capsys):
    assert main(["quantize", str(model_folder), *map(str, flags), "--in-memory"]) == 0
    printed = "".join(capsys.readouterr())
    assert "--quantize-head includes it" in printed and not re.search(r"\r|\w=| \.layers", printed)


def test_progress_bar_on_a_terminal_counts_blocks(model_folder, flags, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["quantize", str(model_folder), *map(str, flags)]) == 0
    assert re.search(r"Quantizing: .* 0/2 \[00:00<.*block", capsys.readouterr().err)


@pytest.mark.parametrize("flag", ["--kv-cache", "--static", "--symmetric"])
def test_calibrated_option_without_text_is_refused(flag, model_folder, fails, tmp_path):
    assert f"{flag} needs text" in fails("quantize", model_folder, "-o", tmp_path, flag)


OWN_CODE = """
import torch, transformers

class FlatConfig(transformers.PreTrainedConfig):
    model_type = "flat"

class FlatForCausalLM(transformers.PreTrainedModel, transformers.GenerationMixin):
    config_class = FlatConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens, self.mix = torch.nn.Embedding(128, 16), torch.nn.Linear(16, 16)
        self.lm_head = torch.nn.Linear(16, 128)
        self.post_init()

    def forward(self, input_ids):
        return transformers.modeling_outputs.CausalLMOutput(logits=self.lm_head(self.mix(self.embed_tokens(input_ids))))
"""


@pytest.mark.usefixtures("own_module_cache")
def test_own_code_runs_only_when_trusted_and_needs_no_blocks(tokenizer, flags, succeeds, fails, tmp_path):
    tokenizer.save_pretrained(folder := tmp_path / "model")
    (folder / "flat.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "flat.FlatConfig", "AutoModelForCausalLM": "flat.FlatForCausalLM"}
    config = {"model_type": "flat", "architectures": ["FlatForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = {"embed_tokens.weight": (128, 16), "mix.weight": (16, 16), "mix.bias": (16,)}
    shapes |= {"lm_head.weight": (128, 16), "lm_head.bias": (128,)}
    save_file({name: torch.randn(shape) / 4 for name, shape in shapes.items()}, folder / "model.safetensors")
    assert "Add --trust-remote-code" in fails("quantize", folder, *flags)
    assert not (tmp_path / "modules").exists()
    assert "since its blocks cannot be found" in succeeds("quantize", folder, *flags, "--trust-remote-code")
    assert qtensor.from_pretrained(tmp_path / "out", trust_remote_code=True).mix.weight.smoothing is not None


def test_token_ids_need_no_tokenizer_and_must_fit_the_model(flags, succeeds, fails, tmp_path):
    llama().save_pretrained(tmp_path / "model")
    command = ["quantize", tmp_path / "model", *flags, "--calibration", tmp_path / "ids.json"]
    (tmp_path / "ids.json").write_text(json.dumps([500] * 99))
    assert "ids.json gives token 500, and the model has 128" in fails(*command)
    (tmp_path / "ids.json").write_text(json.dumps(torch.cat(SEQUENCES).tolist()))
    assert "on 32 held-out tokens" in succeeds(*command)
