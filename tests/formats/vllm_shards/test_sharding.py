import zlib

import pytest
import torch

import qtensor
from qtensor.formats.vllm_shards.writer import shard
from tests.formats import engine
from tests.formats.helpers import DIVISIBLE, contents, edit_tensors, logits, make_sparse, quantized, read_json, stored
from tests.tiny_models import gpt2, llama, relative_error

BIASED = DIVISIBLE | {"attention_bias": True, "mlp_bias": True}
ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize("format", ["ascend", "compressed-tensors"])
@pytest.mark.parametrize(("kv_heads", "sizes"), [(12, [1, 2, 3, 4]), (2, [4, 6])])
def test_shards_compute_what_the_unsharded_model_does(format, kv_heads, sizes, tmp_path):
    model = quantized(llama(**BIASED, num_key_value_heads=kv_heads, tie_word_embeddings=kv_heads == 2))
    qtensor.export(model, tmp_path / "whole", format, torch.float16)
    whole = engine.run_whole(tmp_path / "whole")
    assert relative_error(whole, logits(model)) < 0.04
    for size in sizes:
        shard(tmp_path / "whole", tmp_path / f"{size}", size)
        torch.testing.assert_close(engine.run_shards(tmp_path / f"{size}", size), whole)


@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_float_shards_compute_what_transformers_does(kind, tmp_path):
    model = llama(kind, **DIVISIBLE)
    model.save_pretrained(tmp_path / "whole", max_shard_size="100kB")
    shard(tmp_path / "whole", tmp_path / "shards", 4)
    assert relative_error(engine.run_shards(tmp_path / "shards", 4), logits(model)) < 1e-5


@pytest.mark.parametrize("format", ["ascend", "compressed-tensors"])
def test_mixed_layers_and_an_int8_head_are_sharded(format, tmp_path):
    model = quantized(llama(**BIASED), dynamic_fraction=0.5, skip="*.1.mlp", quantize_head=True)
    qtensor.export(model, tmp_path / "whole", format, torch.float16)
    shard(tmp_path / "whole", tmp_path / "shards", 2)
    assert relative_error(engine.run_shards(tmp_path / "shards", 2), logits(model)) < 0.04


def test_each_rank_holds_its_own_values(tmp_path):
    model = llama(**DIVISIBLE, tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "whole")
    shard(tmp_path / "whole", tmp_path / "shards", 4)
    own, attention = qtensor.load_shard(tmp_path / "shards", 3, 4), model.get_submodule(ATTENTION)
    qkv = torch.cat([attention.q_proj.weight[72:], attention.k_proj.weight[8:], attention.v_proj.weight[8:]])
    assert torch.equal(own[f"{ATTENTION}.qkv_proj.weight"], qkv)
    assert torch.equal(own[f"{ATTENTION}.o_proj.weight"], attention.o_proj.weight[:, 72:])  # it is square
    assert torch.equal(own["lm_head.weight"], torch.cat([model.lm_head.weight[144:], torch.zeros(42, 96)]))
    assert "model.embed_tokens.weight" not in own


FP16, FP32, INT8 = torch.float16, torch.float32, torch.int8
SPARSE = {"input_scale": FP16, "input_offset": INT8, "deq_scale": torch.int64, "quant_bias": torch.int32}
ENGINE_PARAMETERS = {
    "W8A8S": SPARSE,
    "ascend": SPARSE | {"weight_scale": FP16, "weight_offset": FP16},
    "compressed-tensors": {"weight_scale": FP32, "input_scale": FP32, "input_zero_point": INT8},
}


@pytest.mark.parametrize("kind", ENGINE_PARAMETERS)
def test_rank_has_exactly_the_engines_parameters(kind, copy_of, tmp_path):
    source = copy_of(kind.replace("W8A8S", "ascend"))
    if kind == "W8A8S":
        make_sparse(source)
    shard(source, tmp_path / "shards", 2, dtype=FP16)
    layer = {"weight": INT8} | ENGINE_PARAMETERS[kind]
    expected = {f"{module}_proj.{name}": dtype for module in ("qkv", "o") for name, dtype in layer.items()}
    expected |= {f"attn._{name}_scale": FP32 for name in ("q", "k", "v", "prob")}
    if kind == "compressed-tensors":
        expected |= {f"attn.{name}_scale": FP32 for name in "qkv"} | {f"attn.{name}_zero_point": FP16 for name in "qkv"}
    own = stored(tmp_path / "shards", "model-rank-1-*")
    assert {key[len(ATTENTION) + 1 :]: value.dtype for key, value in own.items() if ATTENTION in key} == expected


@pytest.mark.parametrize(("old", "new"), [(torch.bfloat16, FP16), (FP16, torch.bfloat16)])
def test_another_dtype_re_encodes_the_scales(old, new, tmp_path):
    qtensor.export(quantized(llama(**BIASED)), tmp_path / "whole", "ascend", old)
    shard(tmp_path / "whole", tmp_path / "shards", 1, dtype=new)
    whole, own, name = stored(tmp_path / "whole"), stored(tmp_path / "shards"), f"{ATTENTION}.o_proj"
    assert own[f"{name}.deq_scale"].dtype == (torch.int64 if new == FP16 else FP32)
    assert getattr(torch, read_json(tmp_path / "shards" / "config.json")["dtype"]) == new
    x = torch.randint(-20, 20, (8, 96)) * own[f"{name}.input_scale"].double()  # so that no input is rounded
    expected = x @ (whole[f"{name}.weight"] * whole[f"{name}.weight_scale"]).double().T + whole[f"{name}.bias"]
    assert relative_error(engine.linear(own, name, x), expected) < 2e-4


def test_one_norms_bias_gives_every_ascend_norm_one(copy_of, tmp_path):
    source = copy_of("ascend")
    edit_tensors(source, lambda tensors: tensors.update({"model.layers.0.input_layernorm.bias": torch.ones(96)}))
    shard(source, tmp_path / "shards", 2)
    own = qtensor.load_shard(tmp_path / "shards", 1, 2)
    assert sorted(value.sum().item() for key, value in own.items() if key.endswith("norm.bias")) == [0, 0, 0, 0, 96]


def test_parts_keep_to_the_limit_and_the_manifest_has_their_checksums(originals, tmp_path):
    shard(originals / "ascend", tmp_path, 2, max_part_size=30_000)
    ranks = read_json(tmp_path / "qtensor_shards.json")["ranks"]
    assert len(ranks[1]) > 2
    assert list(ranks[1]) == [f"model-rank-1-part-{part}.safetensors" for part in range(len(ranks[1]))]
    for name, record in (ranks[0] | ranks[1]).items():
        content = (tmp_path / name).read_bytes()
        assert record == {"size": len(content), "crc32": f"{zlib.crc32(content):08x}"}
        assert len(content) <= 30_000
    torch.testing.assert_close(engine.run_shards(tmp_path, 2), engine.run_whole(originals / "ascend"))


def test_other_files_are_copied_and_other_weights_are_not(copy_of):
    source = copy_of("indexed")
    copied = ["tokenizer.json", "LICENSE", "templates/tools.jinja"]
    for name in [*copied, "pytorch_model.bin", ".git/HEAD", "original/params.json", "original/consolidated.pth"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    shard(source, source / "shards", 1)
    written = contents(source / "shards")
    assert [written.pop(name).decode() for name in copied] == copied
    assert set(written) == {
        "config.json",
        "generation_config.json",
        "qtensor_shards.json",
        "model-rank-0-part-0.safetensors",
    }


def test_rank_needs_only_its_own_files_and_mismatches_are_refused(originals, tmp_path):
    shard(originals / "ascend", tmp_path, 2)
    with pytest.raises(ValueError, match="shards for 2 ranks, not 4"):
        qtensor.load_shard(tmp_path, 0, 4)
    with pytest.raises(ValueError, match="rank=-1 is not one of 2"):
        qtensor.load_shard(tmp_path, -1, 2)
    with pytest.raises(FileExistsError, match="exists and is not empty"):
        shard(originals / "ascend", tmp_path, 1)
    with pytest.raises(ValueError, match="holds per-rank shards"):
        qtensor.from_pretrained(tmp_path)

    (tmp_path / "model-rank-1-part-0.safetensors").unlink()
    assert qtensor.load_shard(tmp_path, 0, 2)["lm_head.weight"].shape == (64, 96)
    with pytest.raises(FileNotFoundError, match=r"model-rank-1-part-0\.safetensors is missing"):
        qtensor.load_shard(tmp_path, 1, 2)
    (tmp_path / "model-rank-0-part-7.safetensors").touch()
    with pytest.raises(ValueError, match=r"part-7\.safetensors is not in qtensor_shards\.json"):
        qtensor.load_shard(tmp_path, 0, 2)


def with_unequal_inputs(folder):
    qtensor.export(quantized(), folder)
    edit_tensors(folder, lambda tensors: tensors[f"{ATTENTION}.k_proj.input_scale"].mul_(2))


def with_an_unexpected_tensor(folder):
    llama().save_pretrained(folder)
    edit_tensors(folder, lambda tensors: tensors.update({f"{ATTENTION}.o_proj.bias": torch.ones(96)}))


@pytest.mark.parametrize(
    ("write", "ranks", "message"),
    [
        (lambda folder: llama().save_pretrained(folder), 4, "6 attention heads .* 4 ranks.* fit are 1, 2\\."),
        (lambda folder: llama(**DIVISIBLE).save_pretrained(folder), 3, "2 KV heads"),
        (lambda folder: llama(intermediate_size=161).save_pretrained(folder), 2, "161 MLP channels"),
        (lambda folder: llama(intermediate_size=120).save_pretrained(folder), 6, "128 vocabulary rows"),
        (lambda folder: gpt2().save_pretrained(folder), 2, "type 'gpt2'"),
        (lambda folder: qtensor.save(llama(), folder), 2, "qtensor's own format"),
        (lambda folder: qtensor.export(quantized(kv_cache=True), folder, "ascend"), 2, "cannot carry .*kv_cache_scale"),
        (lambda folder: llama("Qwen3", attention_bias=True).save_pretrained(folder), 2, "sets attention_bias"),
        (with_unequal_inputs, 2, "qkv_proj as one layer"),
        (with_an_unexpected_tensor, 2, "o_proj.bias, which vLLM's model does not have"),
    ],
)
def test_what_vllm_could_not_load_is_refused_before_anything_is_written(write, ranks, message, tmp_path):
    write(tmp_path / "whole")
    with pytest.raises(ValueError, match=message):
        shard(tmp_path / "whole", tmp_path / "shards", ranks)
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]
