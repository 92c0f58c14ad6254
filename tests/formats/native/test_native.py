import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import qtensor
from qtensor import Int8Weight
from qtensor.attention.kv_cache import cache_keyword
from qtensor.integrations.transformers.kv_cache import Int8KVCache
from tests.formats.helpers import PROMPT, logits, quantized, read_json, stored
from tests.tiny_models import activations, gpt2, llama, mlp

MODELS = {
    "static": quantized,
    "bf16": lambda: quantized(llama().bfloat16()),
    "rotated, mixed": lambda: quantized(rotate=32, dynamic_fraction=0.3, skip="*.1.mlp"),
    "tied int8 head": lambda: quantized(llama(tie_word_embeddings=True), quantize_head=True),
    "Conv1D": lambda: quantized(gpt2()),
    "float": llama,
}


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_every_way_of_loading_gives_identical_logits(make, tmp_path):
    model = make()
    qtensor.save(model, tmp_path)
    with torch.device("meta"):
        on_meta = type(model)(model.config).eval()
    float_model, scrambled = type(model)(model.config).eval(), copy.deepcopy(model)
    for parameter in scrambled.parameters():
        (parameter.codes if isinstance(parameter, Int8Weight) else parameter.data).zero_()
    for target in (on_meta, float_model, scrambled):
        qtensor.load(target, tmp_path)
    for loaded in (on_meta, float_model, scrambled, qtensor.from_pretrained(tmp_path)):
        assert torch.equal(logits(loaded), logits(model))
        assert [(name, type(value), value.requires_grad) for name, value in loaded.named_parameters()] == [
            (name, type(value), value.requires_grad) for name, value in model.named_parameters()
        ]


def test_tied_weight_is_stored_once(tmp_path):
    qtensor.save(quantized(llama(tie_word_embeddings=True)), tmp_path)
    assert [key for key, tensor in stored(tmp_path).items() if tensor.shape == (128, 96)] == [
        "model.embed_tokens.weight"
    ]


def test_reloaded_model_generates_with_its_settings_and_int8_cache(tmp_path):
    model = quantized(kv_cache=True)
    model.generation_config.update(max_new_tokens=5, min_new_tokens=5)
    qtensor.save(model, tmp_path)
    expected, actual = (
        each.generate(PROMPT, **{cache_keyword(each): Int8KVCache(each)})
        for each in (model, qtensor.from_pretrained(tmp_path))
    )
    assert actual.shape[1] == PROMPT.shape[1] + 5
    assert torch.equal(actual, expected)


def test_loading_never_makes_a_float_weight(originals):
    shapes = set()

    class ShapeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
                shapes.add(tuple(result.shape))
            return result

    with ShapeRecorder():
        qtensor.from_pretrained(originals / "qtensor")
    assert {shape for shape in shapes if len(shape) == 2} == {(128, 96)}  # the embedding and the head


def test_large_model_is_split_into_indexed_parts_under_the_limit(originals):
    folder = originals / "parts"
    weight_map = read_json(folder / "model.safetensors.index.json")["weight_map"]
    parts = list(folder.glob("model*.safetensors"))
    assert len(parts) > 2
    assert all(part.stat().st_size <= 100_000 for part in parts)
    assert weight_map == {key: part.name for part in parts for key in stored(folder, part.name)}
    assert torch.equal(*(logits(qtensor.from_pretrained(path)) for path in (folder, originals / "qtensor")))


@pytest.mark.parametrize("kind", [qtensor.AdamW8bit, torch.optim.AdamW])
def test_optimizer_resumes_with_the_same_bits(kind, tmp_path):
    def train(model, optimizer, batches):
        for batch in batches:
            model(batch).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    model, resumed, batches = mlp(), mlp(seed=1), activations(6)
    optimizer, resumed_optimizer = kind(model.parameters(), lr=0.01, betas=(0.8, 0.9)), kind(resumed.parameters())
    train(model, optimizer, batches[:3])
    qtensor.save(model, tmp_path / "model")
    qtensor.save(optimizer, tmp_path / "optimizer")
    qtensor.load(resumed, tmp_path / "model")
    qtensor.load(resumed_optimizer, tmp_path / "optimizer")
    train(model, optimizer, batches[3:])
    train(resumed, resumed_optimizer, batches[3:])
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="holds a saved optimizer"):
        qtensor.load(model, tmp_path / "optimizer")


class Odd(nn.Module):
    def __init__(self, notes=None):
        super().__init__()
        self.notes, self.norm = notes, nn.BatchNorm1d(3)
        self.convolution = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        odd = {"empty": torch.zeros(0, 3), "flags": torch.rand(3) > 0.5, "column": torch.randn(4, 4)[:, 1]}
        for name, buffer in (odd | {"complex": torch.randn(2, dtype=torch.complex64).conj()}).items():
            self.register_buffer(name, buffer)

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes


def test_odd_tensors_and_extra_state_round_trip(tmp_path):
    notes = {"tensor": "=é\n", 1: (float("inf"), None, [True]), (2, 3): {"dict": 0.1}}
    model, loaded = Odd(notes), Odd()
    qtensor.save(model, tmp_path)
    qtensor.load(loaded, tmp_path)
    assert loaded.notes == notes
    model.notes = loaded.notes = None
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_state_that_needs_a_pickle_is_refused_by_name(tmp_path):
    with pytest.raises(TypeError, match=r"_extra_state\.when is a range"):
        qtensor.save(Odd({"when": range(3)}), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_compiled_and_fused_model_saves_under_plain_names_and_loads_in_place(tmp_path):
    model, target = mlp(), mlp(seed=1)
    qtensor.fuse_(model)
    qtensor.fuse_(target)
    address = target[0].weight.data_ptr()
    qtensor.save(torch.compile(model), tmp_path)
    qtensor.load(target, tmp_path)
    assert target[0].weight.data_ptr() == address
    assert torch.equal(target[0].weight, mlp()[0].weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"intermediate_size": 64}, r"gate_proj.weight is float32 \[160, 96\]"),
        ({"num_hidden_layers": 3}, "lacks 9 .* model.layers.2"),
        ({"num_hidden_layers": 1}, "no place for 9 .* model.layers.1"),
    ],
)
def test_other_model_is_refused_and_left_unchanged(options, message, originals):
    model = llama(**options)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        qtensor.load(model, originals / "qtensor")
    assert torch.equal(logits(model), before)


def test_meta_tensors_go_to_the_device_that_is_asked_for(originals):
    model = qtensor.from_pretrained(originals / "qtensor", device="meta")
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {"meta"}


def test_model_without_values_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"0\.weight is on the meta device"):
        qtensor.save(mlp().to("meta"), tmp_path)


def save_sharded(folder):
    model = parallelize_module(mlp(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel()})
    with pytest.raises(ValueError) as error:
        qtensor.save(model, folder)
    return str(error.value)


def test_sharded_model_is_sent_to_distributed_checkpoint(ranks, tmp_path):
    assert all("0.weight is sharded over ranks" in message for message in ranks.run(2, save_sharded, tmp_path))


class Migrating(torch.nn.Linear):
    """A layer that resets its bias when it loads an old version's state, as torch.ao's observers do."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *arguments):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = torch.zeros_like(self.bias)
        super()._load_from_state_dict(state, prefix, metadata, *arguments)


def test_modules_do_not_take_a_saved_model_for_one_of_an_old_release(tmp_path):
    saved, loaded = (torch.nn.Sequential(Migrating(2, 2)) for _ in range(2))
    qtensor.save(saved, tmp_path)
    qtensor.load(loaded, tmp_path)
    assert torch.equal(loaded[0].bias, saved[0].bias)


def test_expanded_buffer_and_gradients_of_another_dtype_do_not_hinder_loading(tmp_path):
    saved, model = mlp().bfloat16(), mlp(seed=1)
    saved.register_buffer("table", torch.rand(3, 4))
    model.register_buffer("table", torch.zeros(4).expand(3, 4))
    model(activations()[0]).sum().backward()
    qtensor.save(saved, tmp_path)
    qtensor.load(model, tmp_path)
    assert torch.equal(model.table, saved.table) and model[0].weight.grad is None
