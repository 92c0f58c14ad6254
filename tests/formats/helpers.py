import json
import zlib

import torch
import transformers
from safetensors.torch import load_file, save_file

import qtensor
from tests.tiny_models import VOCABULARY, llama, tokens

PROMPT = tokens(1, seed=7, length=12)[0]
# These divide by 2, 3, 4 and 6, with 2 or 12 KV heads. The vocabulary is padded to 192.
DIVISIBLE = {"num_attention_heads": 12, "head_dim": 8, "intermediate_size": 120, "vocab_size": 150}


def task(model_type, head, **options):
    """A model of one block, of the class that `AutoModel{head}` builds."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": VOCABULARY, "pad_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes | options)
    return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def quantized(model=None, **options):
    model = llama() if model is None else model
    qtensor.quantize_(model, qtensor.Int8StaticConfig(tokens(2), **options))
    return model


@torch.no_grad()
def logits(model):
    return model(PROMPT).logits.float()


def typical_error(actual, expected):
    """The median error over tokens, since a value that rounds the other way disturbs the few tokens after it."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def stored(folder, pattern="*.safetensors"):
    """Read a folder's tensors with the safetensors package."""
    return {key: value.clone() for path in sorted(folder.glob(pattern)) for key, value in load_file(path).items()}


def read_json(path):
    return json.loads(path.read_text())


def edit_json(path, change):
    content = read_json(path)
    change(content)
    path.write_text(json.dumps(content))


def edit_manifest(path, change):
    """Edit a manifest as a faulty writer would, with a checksum that fits."""
    content = read_json(path)
    del content["checksum"]
    change(content)
    text = json.dumps(content, sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps(content | {"checksum": f"{zlib.crc32(text.encode()):08x}"}))


def flip_bit(path, bit):
    content = bytearray(path.read_bytes())
    content[bit // 8] ^= 1 << bit % 8
    path.write_bytes(content)


def edit_tensors(folder, change):
    [path] = folder.glob("*.safetensors")
    tensors = stored(folder)
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def make_sparse(folder):
    """Rewrite an fp16 Ascend export as ModelSlim would label and store it for the 310P."""

    def drop_weight_scales(tensors):
        for key in [key for key in tensors if key.endswith(("weight_scale", "weight_offset"))]:
            del tensors[key]

    edit_tensors(folder, drop_weight_scales)
    path = folder / "quant_model_description.json"
    path.write_text(path.read_text().replace('"W8A8"', '"W8A8S"'))
