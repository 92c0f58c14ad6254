"""The W8A8 format of the compressed-tensors package, which transformers and vLLM read."""
