"""llama.cpp as a peer, on the weights of an int8 Llama. It needs `gguf`, and `llama-cpp-python` built for the host."""

import importlib.util
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qtensor import Int8Weight

_Q8_BLOCK = 32
_CONTEXT = 1024


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("gguf", "llama_cpp"))


class LlamaCpp:
    """A Llama in Q8_0, on as many threads as PyTorch uses. Its other settings are llama-cpp-python's defaults."""

    def __init__(self, model: Any) -> None:
        import llama_cpp

        threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, path := Path(folder, "model.gguf"))
            self._llama = llama_cpp.Llama(str(path), n_ctx=_CONTEXT, use_mmap=False, verbose=False, **threads)
        self._logits = lambda: llama_cpp.llama_get_logits_ith(self._llama.ctx, -1)

    def prompt(self, ids: list[int]) -> int:
        """Start again from these tokens, and return the likeliest next one."""
        self._llama.reset()
        return self._step(ids)

    def token_times(self, ids: list[int], tokens: int) -> list[float]:
        """The time at which each token of a greedy continuation was chosen."""
        token, times = self.prompt(ids), [time.perf_counter()]
        while len(times) < tokens:
            token = self._step([token])
            times.append(time.perf_counter())
        return times

    def _step(self, ids: list[int]) -> int:
        self._llama.eval(ids)
        return int(np.ctypeslib.as_array(self._logits(), (self._llama.n_vocab(),)).argmax())


def write_gguf(model: Any, path: Path) -> None:
    """Write the model's shapes and codes, for timing only: smoothing and the order of rotary channels are ignored."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(_CONTEXT)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    state = model.state_dict()
    state["model.embed_tokens.weight"] = state.pop("lm_head.weight")  # they are tied
    for key, tensor in state.items():
        name = names.get_name(key, try_suffixes=[".weight"])
        if isinstance(tensor, Int8Weight):
            writer.add_tensor(name, _q8_0(tensor), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        else:
            writer.add_tensor(name, tensor.float().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _q8_0(weight: Int8Weight) -> np.ndarray:
    """Each block is an fp16 scale, here that of its row, and then its codes."""
    blocks = weight.codes.view(torch.uint8).unflatten(1, (-1, _Q8_BLOCK))
    scales = weight.scale.half().view(torch.uint8).view(-1, 1, 2).expand(-1, blocks.shape[1], 2)
    return torch.cat([scales, blocks], dim=2).flatten(1).numpy()
