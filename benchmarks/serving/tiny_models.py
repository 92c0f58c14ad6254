"""A tiny model of each family, with sizes that two ranks and vLLM's CPU kernels can take."""

import copy
import json
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCABULARY = 300

_SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "num_key_value_heads": 2}
_SIZES |= {"head_dim": 32, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "max_position_embeddings": 512}
_SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_MIXTRAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}
_SHARED = _QWEN_MOE | {"shared_expert_intermediate_size": 128}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "n_shared_experts": 2}
_ROUTED |= {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"q_lora_rank": 96, "kv_lora_rank": 64, "qk_rope_head_dim": 32, "qk_nope_head_dim": 32, "v_head_dim": 64}
_LATENT |= _ROUTED | {"num_key_value_heads": 4}
_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # published configs have these, for vLLM
_SPARSE = _LATENT | _BIASED_ROUTER | {"index_n_heads": 2, "index_head_dim": 64, "index_topk": 128}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_MROPE = {"rope_parameters": _ROPE | {"mrope_section": [8, 4, 4]}}
_QWEN3_5 = _HYBRID | {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}}
_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 128}
_VISION |= {"patch_size": 4, "num_position_embeddings": 16}
_TOWER = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
_TOWER |= {"image_size": 16, "patch_size": 4}
_WITH_VISION: dict[str, dict[str, Any]] = {
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], _VISION | {"deepstack_visual_indexes": [0]}),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe"], _VISION | {"deepstack_visual_indexes": []}),
    "qwen2_5_vl": _VISION,
    "gemma3": _TOWER | {"vision_use_head": False},
    "mistral3": _TOWER,
}

OPTIONS: dict[str, dict[str, Any]] = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "ministral3": {},
    "mistral3": {},
    "granite": {"attention_multiplier": 0.2, "residual_multiplier": 0.5, "logits_scaling": 0.5},
    "smollm3": {},
    "phi3": {"original_max_position_embeddings": 512},
    "gemma2": {"query_pre_attn_scalar": 32},
    "gemma3_text": {"query_pre_attn_scalar": 32},
    "gemma3": {"query_pre_attn_scalar": 32},
    "glm4": {},
    "olmo2": {},
    "gpt_neox": {"num_key_value_heads": 4},
    "gpt2": {"num_key_value_heads": 4},
    "qwen2": {"num_key_value_heads": 1},
    "qwen2_5_vl": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}},
    "qwen3": {"tie_word_embeddings": True},
    "qwen2_moe": _SHARED,
    "qwen3_moe": _QWEN_MOE | {"mlp_only_layers": [0]},
    "qwen3_vl": _MROPE,
    "qwen3_vl_moe": _MROPE | _QWEN_MOE,
    "qwen3_next": _HYBRID | _SHARED,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _SHARED,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _SHARED,
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL | {"use_routing_bias": True, "scoring_func": "sigmoid", "rotary_dim": 32},
    "gpt_oss": _MIXTRAL,
    "glm4_moe": _ROUTED | {"use_qk_norm": True, "attention_bias": True},
    "glm4_moe_lite": _LATENT,
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | _BIASED_ROUTER,
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
}


def tiny_model(model_type: str, dtype: torch.dtype = torch.bfloat16, **options: Any) -> Any:
    """Build a model whose values depend only on its tensors' names, and are the same on every processor."""
    sizes, auto = copy.deepcopy(_SIZES | OPTIONS[model_type] | options), transformers.AutoModelForCausalLM
    if model_type in _WITH_VISION:
        auto, marks = transformers.AutoModelForImageTextToText, ("image", "video", "vision_start", "vision_end")
        sizes = {"text_config": sizes, "vision_config": dict(_WITH_VISION[model_type])}
        sizes |= {f"{mark}_token_id": VOCABULARY - 1 - index for index, mark in enumerate(marks)}
    model = auto.from_config(transformers.AutoConfig.for_model(model_type, **sizes), dtype=dtype)
    for name, tensor in model.state_dict().items():
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        values = torch.randint(-128, 128, tensor.shape, generator=generator) / 1024
        is_gain = "norm" in name or "ln_" in name
        tensor.copy_(1 + 2 * values if is_gain and name.endswith("weight") else values)
    return model.eval()


def save_with_draft(model_type: str, folder: Path, dtype: torch.dtype = torch.bfloat16) -> None:
    """Save a model of two blocks, and a third as its draft, under the names that the family publishes."""
    layer_types = OPTIONS[model_type].get("layer_types")
    options = {"layer_types": [*layer_types, "full_attention"]} if layer_types else {}
    tiny_model(model_type, dtype, num_hidden_layers=3, **options).save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text |= {key: text[key][:2] for key in ("layer_types", "mlp_layer_types") if key in text} | {"num_hidden_layers": 2}
    if layer_types:  # Qwen's style
        text["mtp_num_hidden_layers"] = 1
        last_block = {key: key.partition(".layers.2.")[2] for key in tensors if ".layers.2." in key}
        tensors |= {f"mtp.layers.0.{name}": tensors.pop(key) for key, name in last_block.items()}
        joint, *norms = (f"mtp.{name}" for name in ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))
    else:
        text |= {"num_mtp_layers": 1, "num_nextn_predict_layers": 1}
        joint, *norms = (f"model.layers.2.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm"))
        shared = {"embed_tokens.weight": "model.embed_tokens.weight", "shared_head.head.weight": "lm_head.weight"}
        tensors |= {f"model.layers.2.{name}": tensors[key].clone() for name, key in shared.items()}
    width, generator = text["hidden_size"], torch.Generator().manual_seed(0)
    tensors[f"{joint}.weight"] = (torch.randn(width, 2 * width, generator=generator) / 16).to(dtype)
    tensors |= {f"{name}.weight": (0.5 + torch.rand(width, generator=generator)).to(dtype) for name in norms}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
