"""The tables of names, against diffusers' converters, which read the original releases."""

import pytest
import torch

import qtensor
from qtensor import Int8Weight
from qtensor.formats.comfy.names import comfy_names, denoiser_keys, stored_tensors, to_model_names
from tests import tiny_diffusers

diffusers = pytest.importorskip("diffusers")

TWO_BLOCKS = {"num_layers": 2, "num_single_layers": 2}
SD3 = {"num_layers": 3, "dual_attention_layers": (0,), "qk_norm": "rms_norm", "pos_embed_max_size": 4}
SDXL = {"block_out_channels": (320, 640, 1280), "addition_embed_type": "text_time", "addition_time_embed_dim": 256}
SDXL |= {"down_block_types": ("DownBlock2D", *["CrossAttnDownBlock2D"] * 2), "projection_class_embeddings_input_dim": 8}
SDXL |= {"up_block_types": (*["CrossAttnUpBlock2D"] * 2, "UpBlock2D")}
MODELS = {  # at their real widths, and a name by which ComfyUI knows each
    "FluxTransformer2DModel": (TWO_BLOCKS | {"guidance_embeds": True}, "double_blocks.0.img_attn.norm.key_norm.scale"),
    "Flux2Transformer2DModel": (TWO_BLOCKS, "double_stream_modulation_img.lin.weight"),
    "ChromaTransformer2DModel": (TWO_BLOCKS, "distilled_guidance_layer.norms.0.scale"),
    "LTXVideoTransformer3DModel": ({"num_layers": 1}, "adaln_single.emb.timestep_embedder.linear_1.bias"),
    "UNet2DConditionModel": (SDXL, "model.diffusion_model.input_blocks.4.1.transformer_blocks.0.attn1.to_q.weight"),
    "SD3Transformer2DModel": (SD3, "joint_blocks.0.context_block.attn.qkv.weight"),
    "WanTransformer3DModel": ({"num_layers": 2, "image_dim": 32, "added_kv_proj_dim": 5120}, "head.modulation"),
    "QwenImageTransformer2DModel": ({"num_layers": 1}, "txt_norm.weight"),
    "ZImageTransformer2DModel": ({"n_layers": 1, "n_refiner_layers": 1}, "layers.0.attention.qkv.weight"),
}


@pytest.mark.parametrize("kind", MODELS)
def test_diffusers_puts_every_row_back_in_its_place_as_int8(kind):
    options, telltale = MODELS[kind]
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**options)
    rows = {key: torch.randn(len(tensor), 1) for key, tensor in model.state_dict().items()}
    stored = {}
    for name, (keys, swaps_halves) in stored_tensors(model, rows, comfy_names(model)).items():
        whole = torch.cat([rows[key] for key in keys])
        stored[name] = torch.cat(whole.chunk(2)[::-1]) if swaps_halves else whole
        stored[name] = Int8Weight.from_codes(torch.ones_like(whole, dtype=torch.int8), stored[name][:, 0])
    assert telltale in stored
    state = to_model_names(model, {name: stored[key] for name, key in denoiser_keys(stored).items()})
    assert state.keys() == rows.keys()
    assert all(torch.equal(state[key].clone().scale, rows[key][:, 0]) for key in rows)


def test_a_model_whose_names_comfyui_does_not_know_is_told(tmp_path):
    model = tiny_diffusers.denoiser("flux")  # readers take Flux's original names to mean its original width
    qtensor.quantize_(model, qtensor.Int8DynamicConfig())
    with pytest.warns(UserWarning, match="does not know ComfyUI's names for this FluxTransformer2DModel"):
        qtensor.export(model, tmp_path / "model.safetensors", "comfy")
