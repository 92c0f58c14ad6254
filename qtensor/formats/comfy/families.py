"""ComfyUI's name for each module of a diffusers model. It keeps those of the original release, which fuse q, k and v.

In a table, `#` stands for a block's index, and several modules are joined by rows. A module in none keeps its name.
"""

import itertools
from collections.abc import Mapping
from typing import Any

Names = Mapping[str, tuple[str, ...]]  # diffusers' modules, by ComfyUI's

PREFIX = "model.diffusion_model."  # of the denoiser, in a file that may hold other models too

_QKV = "to_q to_k to_v"
_ADDED_QKV = "add_q_proj add_k_proj add_v_proj"


def _names(theirs: str, ours: str, modules: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Put a prefix before the names on each side."""
    return {theirs + name: tuple(ours + part for part in parts.split()) for name, parts in modules.items()}


def _embedder(theirs: str, layers: tuple[str, str], ours: str) -> dict[str, tuple[str, ...]]:
    return _names(f"{theirs}.", f"{ours}.", dict(zip(layers, ("linear_1", "linear_2"), strict=True)))


def _flux_attention(theirs: str, ours: str, qkv: str, added: str = "") -> dict[str, tuple[str, ...]]:
    norms = {"norm.query_norm.scale": f"norm_{added}q.weight", "norm.key_norm.scale": f"norm_{added}k.weight"}
    return _names(theirs, f"{ours}attn.", norms | ({"qkv": qkv} if qkv else {}))


_FINAL_LAYER = _names("final_layer.", "", {"linear": "proj_out", "adaLN_modulation.1": "norm_out.linear"})
_IN_OUT, _MLP = ("in_layer", "out_layer"), ("mlp.0", "mlp.2")
_BLOCK = "transformer_blocks.#."
_DOUBLE, _SINGLE = ("double_blocks.#.", _BLOCK), ("single_blocks.#.", f"single_{_BLOCK}")

_ANY_FLUX = {
    **_names("", "", {"img_in": "x_embedder", "txt_in": "context_embedder"}),
    **_flux_attention("double_blocks.#.img_attn.", _BLOCK, _QKV),
    **_flux_attention("double_blocks.#.txt_attn.", _BLOCK, _ADDED_QKV, "added_"),
    **_flux_attention(*_SINGLE, ""),
    **_names(*_DOUBLE, {"img_attn.proj": "attn.to_out.0", "txt_attn.proj": "attn.to_add_out"}),
    **_FINAL_LAYER,
}

_FLUX = {
    **_ANY_FLUX,
    **_embedder("time_in", _IN_OUT, "time_text_embed.timestep_embedder"),
    **_embedder("vector_in", _IN_OUT, "time_text_embed.text_embedder"),
    **_embedder("guidance_in", _IN_OUT, "time_text_embed.guidance_embedder"),
    **_names(*_DOUBLE, {"img_mod.lin": "norm1.linear", "txt_mod.lin": "norm1_context.linear"}),
    **_names(*_DOUBLE, {"img_mlp.0": "ff.net.0.proj", "img_mlp.2": "ff.net.2"}),
    **_names(*_DOUBLE, {"txt_mlp.0": "ff_context.net.0.proj", "txt_mlp.2": "ff_context.net.2"}),
    **_names(*_SINGLE, {"linear1": "attn.to_q attn.to_k attn.to_v proj_mlp", "linear2": "proj_out"}),
    **_names(*_SINGLE, {"modulation.lin": "norm.linear"}),
}

_APPROXIMATOR = {"layers.#.in_layer": "layers.#.linear_1", "layers.#.out_layer": "layers.#.linear_2"}
_APPROXIMATOR |= {"norms.#.scale": "norms.#.weight"}
_CHROMA = _FLUX | _names("distilled_guidance_layer.", "distilled_guidance_layer.", _APPROXIMATOR)

_FLUX2 = {
    **_ANY_FLUX,
    **_embedder("time_in", _IN_OUT, "time_guidance_embed.timestep_embedder"),
    **_embedder("guidance_in", _IN_OUT, "time_guidance_embed.guidance_embedder"),
    **_names("double_stream_modulation_", "double_stream_modulation_", {"img.lin": "img.linear"}),
    **_names("double_stream_modulation_", "double_stream_modulation_", {"txt.lin": "txt.linear"}),
    **_names("single_stream_modulation.", "single_stream_modulation.", {"lin": "linear"}),
    **_names(*_DOUBLE, {"img_mlp.0": "ff.linear_in", "img_mlp.2": "ff.linear_out"}),
    **_names(*_DOUBLE, {"txt_mlp.0": "ff_context.linear_in", "txt_mlp.2": "ff_context.linear_out"}),
    **_names(*_SINGLE, {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
}

_IMAGE, _TEXT = "joint_blocks.#.x_block.", "joint_blocks.#.context_block."
_SD3_ATTENTION = {"qkv": _QKV, "ln_q": "norm_q", "ln_k": "norm_k", "proj": "to_out.0"}
_SD3_ADDED = {"qkv": _ADDED_QKV, "ln_q": "norm_added_q", "ln_k": "norm_added_k", "proj": "to_add_out"}
_SD3_MLP = {"mlp.fc1": "net.0.proj", "mlp.fc2": "net.2"}
_SD3 = {
    **_names("", "pos_embed.", {"pos_embed": "pos_embed", "x_embedder.proj": "proj"}),
    **_embedder("t_embedder", _MLP, "time_text_embed.timestep_embedder"),
    **_embedder("y_embedder", _MLP, "time_text_embed.text_embedder"),
    **_names(f"{_IMAGE}attn.", f"{_BLOCK}attn.", _SD3_ATTENTION),
    **_names(f"{_IMAGE}attn2.", f"{_BLOCK}attn2.", _SD3_ATTENTION),
    **_names(f"{_TEXT}attn.", f"{_BLOCK}attn.", _SD3_ADDED),
    **_names(_IMAGE, f"{_BLOCK}ff.", _SD3_MLP),
    **_names(_TEXT, f"{_BLOCK}ff_context.", _SD3_MLP),
    **_names(_IMAGE, _BLOCK, {"adaLN_modulation.1": "norm1.linear"}),
    **_names(_TEXT, _BLOCK, {"adaLN_modulation.1": "norm1_context.linear"}),
    **_FINAL_LAYER,
}

_WAN_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "o": "to_out.0", "norm_q": "norm_q", "norm_k": "norm_k"}
_WAN_ATTENTION |= {"k_img": "add_k_proj", "v_img": "add_v_proj", "norm_k_img": "norm_added_k"}
_WAN_BLOCK = {"ffn.0": "ffn.net.0.proj", "ffn.2": "ffn.net.2", "norm3": "norm2", "modulation": "scale_shift_table"}
_WAN_IMAGE = {"proj.0": "norm1", "proj.1": "ff.net.0.proj", "proj.3": "ff.net.2", "proj.4": "norm2"}
_WAN = {
    **_embedder("time_embedding", ("0", "2"), "condition_embedder.time_embedder"),
    **_embedder("text_embedding", ("0", "2"), "condition_embedder.text_embedder"),
    **_names("", "condition_embedder.", {"time_projection.1": "time_proj"}),
    **_names("img_emb.", "condition_embedder.image_embedder.", _WAN_IMAGE | {"emb_pos": "pos_embed"}),
    **_names("blocks.#.self_attn.", "blocks.#.attn1.", _WAN_ATTENTION),
    **_names("blocks.#.cross_attn.", "blocks.#.attn2.", _WAN_ATTENTION),
    **_names("blocks.#.", "blocks.#.", _WAN_BLOCK),
    **_names("head.", "", {"head": "proj_out", "modulation": "scale_shift_table"}),
}

_Z_ATTENTION = {"qkv": _QKV, "q_norm": "norm_q", "k_norm": "norm_k", "out": "to_out.0"}
_Z_IMAGE = {
    **_names("", "", {"final_layer": "all_final_layer.2-1", "x_embedder": "all_x_embedder.2-1"}),
    **_names("layers.#.attention.", "layers.#.attention.", _Z_ATTENTION),
    **_names("noise_refiner.#.attention.", "noise_refiner.#.attention.", _Z_ATTENTION),
    **_names("context_refiner.#.attention.", "context_refiner.#.attention.", _Z_ATTENTION),
}

_LTX = {
    **_names("", "", {"patchify_proj": "proj_in", "adaln_single": "time_embed"}),
    **_names(f"{_BLOCK}attn1.", f"{_BLOCK}attn1.", {"q_norm": "norm_q", "k_norm": "norm_k"}),
    **_names(f"{_BLOCK}attn2.", f"{_BLOCK}attn2.", {"q_norm": "norm_q", "k_norm": "norm_k"}),
}

FAMILIES: dict[str, Names] = {  # by diffusers' class
    "ChromaTransformer2DModel": _CHROMA,
    "FluxTransformer2DModel": _FLUX,
    "Flux2Transformer2DModel": _FLUX2,
    "LTXVideoTransformer3DModel": _LTX,
    "QwenImageTransformer2DModel": {},
    "SD3Transformer2DModel": _SD3,
    "WanTransformer3DModel": _WAN,
    "ZImageTransformer2DModel": _Z_IMAGE,
}

_RESNET = {"in_layers.0": "norm1", "in_layers.2": "conv1", "emb_layers.1": "time_emb_proj"}
_RESNET |= {"out_layers.0": "norm2", "out_layers.3": "conv2", "skip_connection": "conv_shortcut"}
_UNET_BLOCKS = {"DownBlock2D", "CrossAttnDownBlock2D", "UNetMidBlock2DCrossAttn", "CrossAttnUpBlock2D", "UpBlock2D"}


def unet_names(unet: Any) -> Names | None:
    """Stable Diffusion's names, which number the layers of all blocks in a row. None for another kind of UNet."""
    if not {type(block).__name__ for block in (*unet.down_blocks, unet.mid_block, *unet.up_blocks)} <= _UNET_BLOCKS:
        return None
    labels = "class_embedding" if unet.class_embedding else "add_embedding"
    names = {
        **_names("", "", {"input_blocks.0.0": "conv_in", "out.0": "conv_norm_out", "out.2": "conv_out"}),
        **_embedder("time_embed", ("0", "2"), "time_embedding"),
        **_embedder("label_emb.0", ("0", "2"), labels),
        **_names("middle_block.0.", "mid_block.resnets.0.", _RESNET),
        **_names("middle_block.", "mid_block.", {"1": "attentions.0"}),
        **_names("middle_block.2.", "mid_block.resnets.1.", _RESNET),
    }
    for side, blocks, numbers in (("input", "down", itertools.count(1)), ("output", "up", itertools.count())):
        for index, block in enumerate(getattr(unet, f"{blocks}_blocks")):
            ours, attends = f"{blocks}_blocks.{index}.", hasattr(block, "attentions")
            for layer in range(len(block.resnets)):
                theirs = f"{side}_blocks.{next(numbers)}."
                names |= _names(f"{theirs}0.", f"{ours}resnets.{layer}.", _RESNET)
                names |= _names(theirs, ours, {"1": f"attentions.{layer}"})
            if blocks == "up":
                names |= _names(theirs, ours, {"2" if attends else "1": "upsamplers.0"})
            else:
                names |= _names(f"input_blocks.{next(numbers)}.", ours, {"0.op": "downsamplers.0.conv"})
    names = {PREFIX + name: parts for name, parts in names.items()}  # diffusers finds a UNet only by its prefix
    modules = tuple(f"{part}." for parts in names.values() for part in parts)
    return names if all(key.startswith(modules) for key in unet.state_dict()) else None
