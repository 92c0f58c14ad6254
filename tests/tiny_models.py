"""Tiny models with random weights, built on the spot."""

import copy
import unittest

import torch
from torch import nn

VOCABULARY = 128


def llama(kind="Llama", **options):
    """A decoder with a few large channels, as trained models have."""
    import transformers

    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "initializer_range": 0.05}
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForCausalLM")(getattr(transformers, f"{kind}Config")(**sizes | options))
    for name, parameter in model.named_parameters():
        if "layernorm" in name:
            parameter.data[:2] += 5
        elif name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    return model.eval()


def overflowing():
    """An fp16 decoder whose first MLP overflows."""
    model = llama().half()
    model.model.layers[0].mlp.up_proj.weight.data *= 3e4
    return model


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_embd=64, n_layer=2, n_head=4, vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config).eval()


def mlp(width=48, hidden=100, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))


def tokens(batches=4, seed=0, length=32):
    return list(torch.randint(VOCABULARY, (batches, 4, length), generator=torch.Generator().manual_seed(seed)))


def activations(batches=4, seed=0, width=48):
    values = torch.randn(batches, 2, 12, width, generator=torch.Generator().manual_seed(seed))
    return list(values * torch.logspace(-1, 1, width))


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "num_key_value_heads": 2}
_SIZES |= {"num_hidden_layers": 2, "vocab_size": VOCABULARY, "initializer_range": 0.05}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "head_dim": 16}
_ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
_ROUTED |= {"first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 96}
_VISION |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
_OPTIONS = {
    "llama": {},
    "phi3": {},
    "gemma3": {"sliding_window": 16},
    "granite": {},
    "smollm3": {},
    "olmo2": {},
    "gpt_neox": {"num_key_value_heads": 6},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
    "glm4_moe": _ROUTED,
    "deepseek_v3": _ROUTED | _LATENT | {"num_key_value_heads": 6, "head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16},
    "qwen3_vl": {"rope_parameters": _MROPE},
}
FAMILIES = list(_OPTIONS)
_OPTIONS |= {
    "llama4": {"num_local_experts": 4, "intermediate_size_mlp": 160},
    "qwen2_moe": _OPTIONS["qwen3_moe"] | {"shared_expert_intermediate_size": 80},
}


def family(model_type, **options):
    """A causal language model of one of `FAMILIES`, or of any other type that these sizes and `options` fit."""
    import transformers

    sizes, auto = _SIZES | _OPTIONS.get(model_type, {}) | options, transformers.AutoModelForCausalLM
    if model_type == "qwen3_vl":
        auto, marks = transformers.AutoModelForImageTextToText, ("image", "video", "vision_start", "vision_end")
        sizes = {"text_config": sizes, "vision_config": _VISION}
        sizes |= {f"{mark}_token_id": VOCABULARY + index for index, mark in enumerate(marks)}
    model_type = {"gemma3": "gemma3_text", "llama4": "llama4_text"}.get(model_type, model_type)
    if model_type not in transformers.CONFIG_MAPPING:
        raise unittest.SkipTest(f"this transformers has no {model_type}")
    torch.manual_seed(0)
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(sizes)))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
        elif "layernorm" in name:  # a few large channels, as trained models have
            parameter.data[:2] += 5
    return model.eval()
