"""The int8 ConvRot file that ComfyUI, diffusers and SGLang read."""
