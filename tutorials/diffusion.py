"""Load a diffusion pipeline in int8, fuse a LoRA into it, and save it for diffusers and for ComfyUI.

python tutorials/diffusion.py FOLDER

The pipeline is a small Flux with random weights, so that this takes seconds on a CPU, with no downloads.
For a real one, give `from_pretrained` its name, and `dtype=torch.bfloat16`.
"""

import argparse
import string
from pathlib import Path
from typing import Any

import diffusers
import peft
import torch
import transformers

import qtensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the folder to write to")
    folder = parser.parse_args().folder
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    torch.manual_seed(0)
    floats = toy_pipeline()
    floats.save_pretrained(folder / "float")
    expected = generate(floats)

    # Each weight is quantized as it is read, in the transformer and in the text encoders.
    config = diffusers.PipelineQuantizationConfig(quant_backend="qtensor")
    pipe = diffusers.DiffusionPipeline.from_pretrained(folder / "float", quantization_config=config)
    size = pipe.transformer.get_memory_footprint() / floats.transformer.get_memory_footprint()
    print(f"1. Int8: {size:.0%} of the fp32 transformer's bytes, and error {error(generate(pipe), expected):.2%}")

    # A random adapter stands for one from the hub.
    lora = peft.LoraConfig(r=4, lora_alpha=4, target_modules=["to_v", "to_out.0"], init_lora_weights=False)
    floats.transformer.add_adapter(lora)
    floats.save_lora_weights(folder / "lora", peft.get_peft_model_state_dict(floats.transformer))
    adapted = generate(floats)
    pipe.load_lora_weights(folder / "lora")
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    image = generate(pipe)
    print(
        f"2. A LoRA that changes the image by {error(expected, adapted):.2%}, fused: error {error(image, adapted):.2%}"
    )

    pipe.save_pretrained(folder / "int8")
    loaded = diffusers.DiffusionPipeline.from_pretrained(folder / "int8")  # this needs `import qtensor`
    print(f"3. Saved and loaded again: difference {error(generate(loaded), image):.2%}")

    # This warns that ComfyUI knows no Flux of this size.
    qtensor.export(pipe.transformer, folder / "flux-int8.safetensors", format="comfy", overwrite=True)
    print(f"4. Wrote {folder / 'flux-int8.safetensors'} for ComfyUI")


def generate(pipe: Any) -> torch.Tensor:
    pipe.set_progress_bar_config(disable=True)
    sizes = {"height": 16, "width": 16, "max_sequence_length": 16, "num_inference_steps": 4}
    return pipe("a red fox", generator=torch.Generator().manual_seed(0), output_type="pt", **sizes).images


def error(image: torch.Tensor, expected: torch.Tensor) -> float:
    return float((image - expected).norm() / expected.norm())


def toy_pipeline() -> Any:
    letters, width = string.ascii_lowercase, 64
    words = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "▁", *letters]]
    clip = {"hidden_size": width, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    clip |= {"vocab_size": len(words), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    t5 = {"d_model": width, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 1, "vocab_size": len(pieces)}
    flux = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "in_channels": 16}
    flux |= {"joint_attention_dim": width, "pooled_projection_dim": width}
    return diffusers.FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(block_out_channels=(32,), shift_factor=0.0).eval(),
        text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**clip)).eval(),
        tokenizer=transformers.CLIPTokenizer(
            {word: index for index, word in enumerate(words)}, [], model_max_length=16
        ),
        text_encoder_2=transformers.T5EncoderModel(transformers.T5Config(**t5)).eval(),
        tokenizer_2=transformers.T5Tokenizer(pieces, extra_ids=0),
        transformer=diffusers.FluxTransformer2DModel(**flux).eval(),
    )


if __name__ == "__main__":
    main()
