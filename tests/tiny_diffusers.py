"""Tiny diffusers models and a pipeline, with random weights, built on the spot. A benchmark uses them too."""

import string
from typing import Any

import torch

FAMILIES = ["flux", "sd3", "wan", "qwen_image", "unet"]
_HEAD, _TEXT, _POOLED = 16, 48, 32


def _class_and_sizes(family: str, width: int) -> tuple[str, Any]:
    heads = {"num_attention_heads": width // _HEAD, "attention_head_dim": _HEAD, "num_layers": 2}
    joint = heads | {"in_channels": 16, "joint_attention_dim": _TEXT}
    pooled, rope = {"pooled_projection_dim": _POOLED}, {"axes_dims_rope": (4, 6, 6)}
    latents = {"in_channels": 4, "out_channels": 4}
    sd3 = {"sample_size": 8, "caption_projection_dim": width, "pos_embed_max_size": 8}
    wan = {"text_dim": _TEXT, "freq_dim": 32, "ffn_dim": 2 * width, "rope_max_seq_len": 16}
    unet = {"block_out_channels": (32, width), "layers_per_block": 1, "cross_attention_dim": _TEXT, "sample_size": 8}
    unet |= {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "use_linear_projection": True}
    unet |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "norm_num_groups": 8}
    return {
        "flux": ("FluxTransformer2DModel", joint | pooled | rope | {"num_layers": 1, "num_single_layers": 2}),
        "sd3": ("SD3Transformer2DModel", joint | pooled | latents | sd3),
        "wan": ("WanTransformer3DModel", heads | latents | wan),
        "qwen_image": ("QwenImageTransformer2DModel", joint | rope | {"out_channels": 4}),
        "unet": ("UNet2DConditionModel", latents | unet),
    }[family]


def denoiser(family: str = "flux", width: int = 64, **options: Any) -> Any:
    """A model of one of `FAMILIES`. `options` replace entries of its config."""
    import diffusers

    name, sizes = _class_and_sizes(family, width)
    torch.manual_seed(0)
    return getattr(diffusers, name)(**sizes | options).eval()


def inputs(family: str = "flux", seed: int = 0, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """The keyword arguments of one call of `denoiser(family)`, for a batch of two."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(2, *shape, generator=generator).to(device, dtype)

    time = torch.rand(2, generator=generator).to(device)
    text = {"encoder_hidden_states": normal(6, _TEXT)}
    pooled = {"pooled_projections": normal(_POOLED)}
    if family == "flux":
        image_ids = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
        ids = {"img_ids": image_ids.to(device), "txt_ids": torch.zeros(6, 3, device=device)}
        return text | pooled | ids | {"hidden_states": normal(16, 16), "timestep": time}
    if family == "qwen_image":
        return text | {"hidden_states": normal(16, 16), "timestep": time, "img_shapes": [[(1, 4, 4)]] * 2}
    text["timestep"] = 1000 * time
    if family == "sd3":
        return text | pooled | {"hidden_states": normal(4, 8, 8)}
    return text | ({"hidden_states": normal(4, 2, 8, 4)} if family == "wan" else {"sample": normal(4, 8, 8)})


@torch.no_grad()
def denoise(model: Any, family: str = "flux", **options: Any) -> torch.Tensor:
    """The model's output for `inputs(family, **options)`."""
    return model(**inputs(family, **options))[0]


def pipeline(width: int = 64) -> Any:
    """A whole Flux pipeline, with both text encoders and their tokenizers."""
    import diffusers
    import transformers

    transformer = denoiser("flux", width)
    pieces = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    clip_vocabulary = {piece: index for index, piece in enumerate(["<|startoftext|>", "<|endoftext|>", *pieces])}
    t5_vocabulary = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]]
    clip = {"hidden_size": _POOLED, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    clip |= {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    t5 = {"d_model": _TEXT, "d_ff": 64, "d_kv": 16, "num_heads": 2, "num_layers": 1, "vocab_size": 32}
    vae = {"block_out_channels": (16,), "norm_num_groups": 4, "shift_factor": 0.1, "use_quant_conv": False}
    result = diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(**vae).eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=clip_vocabulary, merges=[], model_max_length=16),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5)).eval(),
        tokenizer_2=transformers.T5Tokenizer(vocab=t5_vocabulary, extra_ids=0),
        transformer=transformer,
    )
    result.set_progress_bar_config(disable=True)
    return result


def generate(pipe: Any, prompt: str = "a red fox", seed: int = 0, steps: int = 2, **options: Any) -> torch.Tensor:
    """An 8x8 image, as a tensor."""
    sizes = {"height": 8, "width": 8, "max_sequence_length": 16, "num_inference_steps": steps}
    return pipe(prompt, generator=torch.Generator().manual_seed(seed), output_type="pt", **sizes | options).images
