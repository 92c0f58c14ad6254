"""Experts that are too large to hold are worked through in groups, with the results that the whole block gives."""

import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import save_file

from qtensor.cli import main
from qtensor.quantization.calibration import experts
from qtensor.streaming import large_experts
from qtensor.streaming.output import OutputWriter
from qtensor.streaming.streamed_model import StreamedModel
from tests.cli.helpers import assert_same_export
from tests.formats.helpers import contents
from tests.formats.test_dequantized import BLOCKS, publish, ragged_blocks
from tests.tiny_models import family

pytestmark = pytest.mark.filterwarnings("ignore:.* of the exported weights")

CT = "compressed-tensors"
LISTED = """
from torch import nn
import transformers

class ListedConfig(transformers.PreTrainedConfig):
    model_type = "listed"

class ListedForCausalLM(transformers.PreTrainedModel):
    config_class = ListedConfig

    def __init__(self, config):
        super().__init__(config)
        self.layers = nn.ModuleList([nn.Module()])
        self.layers[0].experts = nn.ModuleList(nn.Sequential(nn.Linear(96, 96), nn.Linear(96, 96)) for _ in range(4))
        self.post_init()
"""


@pytest.fixture(scope="module")
def sources(tokenizer, tmp_path_factory):
    models = {
        "FP8": (family("deepseek_v3", first_k_dense_replace=0, n_routed_experts=4), BLOCKS, ragged_blocks),
        "MXFP4": (family("gpt_oss", num_hidden_layers=1).bfloat16(), {"quant_method": "mxfp4"}),
    }
    folders = {name: publish(model, tmp_path_factory.mktemp(name), *rest)[0] for name, (model, *rest) in models.items()}
    for name in ("qwen2_moe", "llama4"):
        folders[name] = tmp_path_factory.mktemp(name)
        model = family(name, num_hidden_layers=1, num_experts=4, intermediate_size=32)
        model.save_pretrained(folders[name], save_original_format=False)
    for folder in folders.values():
        tokenizer.save_pretrained(folder)
    return folders


@pytest.fixture
def in_groups(monkeypatch):
    """Make all experts count as large from now on. Return a list of the groups that are read, and the floats alive."""

    def start():
        monkeypatch.setattr(large_experts, "LARGEST_WHOLE", 0)
        monkeypatch.setattr(large_experts, "GROUP_SIZE", 100_000)
        for module in (large_experts, experts):
            monkeypatch.setattr(module, "TOKENS_AT_ONCE", 200)
        read_whole, read_experts, reads, storages = StreamedModel.read, StreamedModel._read_experts, [], []

        def without_stacks(self, keys):
            state = read_whole(self, keys)
            assert all(tensor.ndim < 3 for tensor in state.values())
            return state

        def watched(self, key, group):
            reads.append((key, group, sum(storage() is not None for storage in storages)))
            stack = read_experts(self, key, group)
            storages.append(weakref.ref(getattr(stack, "codes", stack).untyped_storage()))
            return stack

        monkeypatch.setattr(StreamedModel, "read", without_stacks)
        monkeypatch.setattr(StreamedModel, "_read_experts", watched)
        return reads

    gc.disable()  # a group in a reference cycle could stay for long
    yield start
    gc.enable()


@pytest.mark.parametrize(
    ("source", "has_text", "options"),
    [
        ("FP8", True, ["--static"]),
        ("FP8", False, ["--format", "ascend", "--smooth", "false"]),
        ("llama4", False, ["--format", CT]),
        ("MXFP4", True, ["--format", CT]),
        ("MXFP4", False, ["--smooth", "false"]),
    ],
)
def test_output_and_report_are_those_of_whole_blocks(
    source, has_text, options, sources, in_groups, flags, succeeds, tmp_path
):
    arguments = ["quantize", sources[source], *([*flags, "--samples", 2] if has_text else flags[-2:]), *options]
    report = succeeds(*arguments)
    (tmp_path / "out").rename(tmp_path / "whole")
    reads = in_groups()
    assert succeeds(*arguments) == report
    assert_same_export(tmp_path / "out", tmp_path / "whole")
    assert len({group for _, group, _ in reads}) > 1
    assert max(alive for *_, alive in reads) <= 1  # the group's other stack


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("qwen2_moe", ["--smooth", "false"]),
        ("qwen2_moe", ["--no-rotate"]),
        ("MXFP4", ["--smooth", "false", "--format", CT]),
    ],
)
def test_int8_folder_is_exported_as_from_whole_blocks(source, options, sources, in_groups, succeeds, tmp_path):
    succeeds("quantize", sources[source], "-o", tmp_path / "own", *options)
    succeeds("export", tmp_path / "own", "-o", tmp_path / "whole")
    reads = in_groups()
    succeeds("export", tmp_path / "own", "-o", tmp_path / "out")
    assert reads
    assert_same_export(tmp_path / "out", tmp_path / "whole")


@pytest.mark.usefixtures("own_module_cache")
@pytest.mark.parametrize("format", ["qtensor", CT])
def test_experts_that_are_modules_are_held_a_few_at_a_time_if_nothing_runs(
    format, in_groups, succeeds, tmp_path, monkeypatch
):
    (folder := tmp_path / "model").mkdir()
    (folder / "listed.py").write_text(LISTED)
    classes = {"AutoConfig": "listed.ListedConfig", "AutoModelForCausalLM": "listed.ListedForCausalLM"}
    config = {"model_type": "listed", "architectures": ["ListedForCausalLM"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    layers = [f"layers.0.experts.{expert}.{number}" for expert in range(4) for number in range(2)]
    tensors = {f"{layer}.weight": torch.randn(96, 96) for layer in layers}
    save_file(tensors | {f"{layer}.bias": torch.randn(96) for layer in layers}, folder / "model.safetensors")
    arguments = ["quantize", folder, "--trust-remote-code", "--smooth", "false", "--format", format, "-o"]
    succeeds(*arguments, tmp_path / "whole")
    in_groups()
    read, held = StreamedModel.read, []
    monkeypatch.setattr(StreamedModel, "read", lambda self, keys: held.append(len(keys)) or read(self, keys))
    succeeds(*arguments, tmp_path / "out")
    assert held == [4, 4, 8]
    assert_same_export(tmp_path / "out", tmp_path / "whole")


def test_run_that_stops_within_a_block_resumes_at_that_block(sources, in_groups, succeeds, tmp_path, monkeypatch):
    reads, write = in_groups(), OutputWriter._write
    arguments = ["quantize", sources["FP8"], "--smooth", "false", "--max-part-size", "100kB", "-o"]
    succeeds(*arguments, tmp_path / "expected")

    def interrupted(self, stem, encoded):
        if ".layers.1." in stem and stem.endswith("-1"):
            raise KeyboardInterrupt
        return write(self, stem, encoded)

    with monkeypatch.context() as patch:
        patch.setattr(OutputWriter, "_write", interrupted)
        assert main([*map(str, arguments), str(tmp_path / "out")]) != 0
    reads.clear()
    assert "Resuming" in succeeds(*arguments, tmp_path / "out")
    assert {key.split(".")[2] for key, *_ in reads} == {"1"}
    assert contents(tmp_path / "out") == contents(tmp_path / "expected")
