import pytest
import torch
from torch import nn

import qtensor
from qtensor.formats.vllm_shards.writer import shard
from qtensor.models.config_view import DecoderSpec
from qtensor.models.families import FAMILIES, ModelFamily, llama_block
from qtensor.models.module_view import fold_targets, unwrap
from tests.formats import engine
from tests.formats.helpers import logits, quantized
from tests.tiny_models import llama, mlp, relative_error


@pytest.mark.parametrize("kind", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_both_views_match_the_transformers_model(kind):
    model = llama(kind, attention_bias=True, mlp_bias=True)
    layers = list(DecoderSpec(model.config.to_dict(), "The config").layers())
    shapes = {f"{layer.name}.weight": layer.shape for layer in layers}
    shapes |= {f"{layer.name}.bias": layer.shape[:1] for layer in layers if layer.has_bias}
    assert shapes == {key: tensor.shape for key, tensor in model.state_dict().items()}
    readers = [reader for target in fold_targets(model) for reader in target.readers]
    assert sorted(readers) == sorted(name for name, module in model.named_modules() if isinstance(module, nn.Linear))


@pytest.mark.parametrize("format", ["compressed-tensors", "ascend"])
def test_one_table_entry_makes_a_family_export_and_shard(format, tmp_path, monkeypatch):
    options = {"attention_bias": True, "attention_multiplier": 16**-0.5}  # the scale that `engine` uses
    with pytest.raises(ValueError, match="type 'granite'"):
        qtensor.export(quantized(llama("Granite", **options)), tmp_path / "whole", format)

    block = llama_block(qkv_bias="attention_bias", output_bias="attention_bias", mlp_bias="mlp_bias")
    monkeypatch.setitem(FAMILIES, "granite", ModelFamily("GraniteRMSNorm", block))
    model = quantized(llama("Granite", **options))
    qtensor.export(model, tmp_path / "whole", format, torch.float16)
    shard(tmp_path / "whole", tmp_path / "shards", 2)
    assert relative_error(logits(qtensor.from_pretrained(tmp_path / "whole")), logits(model)) < 0.04
    assert relative_error(engine.run_shards(tmp_path / "shards", 2), logits(model)) < 0.04


def test_unwrap_strips_a_users_own_wrapper_only_on_request():
    model = mlp()
    own_wrapper = nn.ModuleDict({"module": model})
    wrapped = torch.compile(nn.DataParallel(own_wrapper))
    assert unwrap(wrapped) is own_wrapper and unwrap(wrapped, any_wrapper=True) is model
