"""ModelSlim's W8A8 format, which vllm-ascend reads."""
