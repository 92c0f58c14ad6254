"""A tensor-parallel decoder with the arithmetic of vLLM and vllm-ascend, in float64. It does not use qtensor."""

import re
from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F

from tests.formats.helpers import PROMPT, read_json, stored

_FUSED = {"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj"}
_FUSED["up_proj"] = "gate_up_proj"


def run_whole(folder):
    """Run an unsharded checkpoint. Layers are fused on loading, and the last input scale wins."""
    tensors, fused = _stack_experts(stored(folder)), {}
    for layer, module in _FUSED.items():
        for key in [key for key in tensors if f".{layer}." in key]:
            name, tensor = key.replace(layer, module), tensors.pop(key)
            fused[name] = torch.cat([fused[name], tensor]) if name in fused and ".input_" not in key else tensor
    return _forward([tensors | fused], read_json(folder / "config.json"))


def _stack_experts(tensors):
    stacks = defaultdict(lambda: defaultdict(list))
    for key in sorted(tensors):  # gate comes before up
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.(.*)", key):
            owner, index, layer, field = match.groups()
            stack = f"{owner}.routed_experts.{'w2' if layer == 'down' else 'w13'}_{field}"
            stacks[stack][int(index)].append(tensors.pop(key))
        elif key.endswith("mlp.gate.weight"):
            tensors[key.replace("mlp.", "mlp.experts.")] = tensors.pop(key)
    return tensors | {key: torch.stack([torch.cat(own[e]) for e in range(len(own))]) for key, own in stacks.items()}


def run_shards(folder, world_size):
    ranks = [stored(folder, f"model-rank-{rank}-part-*.safetensors") for rank in range(world_size)]
    return _forward(ranks, read_json(folder / "config.json"))


def linear(tensors, name, x, adds_bias=True):
    own = {key.removeprefix(f"{name}."): value for key, value in tensors.items() if key.startswith(f"{name}.")}
    weight, bias = own["weight"].double(), own["bias"].double() if adds_bias and "bias" in own else 0
    if own["weight"].dtype != torch.int8:
        return x @ weight.T + bias
    if "deq_scale" in own:
        deq_scale = own["deq_scale"]
        if deq_scale.dtype == torch.int64:
            deq_scale = torch.from_numpy(deq_scale.numpy().astype(np.uint32).view(np.float32))
        codes = (x / own["input_scale"].double() + own["input_offset"].double()).round().clamp(-128, 127)
        return (codes @ weight.T + (own["quant_bias"] if adds_bias else 0)) * deq_scale
    step = own["input_scale"].double() if "input_scale" in own else x.abs().amax(-1, keepdim=True).clamp(1e-30) / 127
    zero = own.get("input_zero_point", torch.zeros(1)).double()
    return (((x / step).round() + zero).clamp(-128, 127) - zero) @ weight.T * step * own["weight_scale"].T + bias


def _forward(ranks, config):
    def norm(name, x):
        return F.rms_norm(x, x.shape[-1:], ranks[0][f"{name}.weight"].double(), config["rms_norm_eps"])

    def table(name, otherwise):
        key = f"{name}.weight" if f"{name}.weight" in ranks[0] else f"{otherwise}.weight"
        return torch.cat([rank[key] for rank in ranks]).double()

    def attention(rank, name, x, adds_bias):
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        heads, kv_heads = (max(1, config[f"num_{kind}_heads"] // len(ranks)) for kind in ("attention", "key_value"))
        qkv = linear(rank, f"{name}.qkv_proj", x).unflatten(-1, (-1, size)).transpose(1, 2)
        q, k, v = qkv.split([heads, kv_heads, kv_heads], dim=1)
        if f"{name}.q_norm.weight" in rank:
            q, k = norm(f"{name}.q_norm", q), norm(f"{name}.k_norm", k)
        q, k = (_rotate(part, config["rope_parameters"]["rope_theta"]) for part in (q, k))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(rank, f"{name}.o_proj", mixed.transpose(1, 2).flatten(2), adds_bias)

    def experts(rank, name, x):
        """Qwen3-MoE's, without renormalized weights."""
        scores = linear(rank, f"{name}.gate", x).softmax(-1)
        scores = scores * (scores >= scores.topk(config["num_experts_per_tok"]).values[..., -1:])
        prefix, total = f"{name}.routed_experts.", 0
        stacks = {key.removeprefix(prefix).replace("_", ".", 1): rank[key] for key in rank if key.startswith(prefix)}
        for index, score in enumerate(scores.split(1, dim=-1)):
            own = {key: stack[index] for key, stack in stacks.items()}
            gate, up = linear(own, "w13", x).chunk(2, dim=-1)
            total = total + score * linear(own, "w2", F.silu(gate) * up)
        return total

    def mlp(rank, name, x, adds_bias):
        if f"{name}.experts.gate.weight" in rank:
            return experts(rank, f"{name}.experts", x)
        gate, up = linear(rank, f"{name}.gate_up_proj", x).chunk(2, dim=-1)
        return linear(rank, f"{name}.down_proj", F.silu(gate) * up, adds_bias)

    x = table("model.embed_tokens", "lm_head")[PROMPT]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        for before, name, block in [("input", "self_attn", attention), ("post_attention", "mlp", mlp)]:
            normed = norm(f"{layer}.{before}_layernorm", x)
            x = x + sum(block(rank, f"{layer}.{name}", normed, index == 0) for index, rank in enumerate(ranks))
    head = "lm_head" if "lm_head.weight" in ranks[0] else "model.embed_tokens"
    outputs = [linear(rank, head, norm("model.norm", x)) for rank in ranks]
    return torch.cat(outputs, dim=-1)[..., : config["vocab_size"]].float()


def _rotate(x, theta):
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * theta ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)
