"""A mock of `msmodelslim.pytorch.weight_compression`, with its interface and checks but no codec."""

import math
import multiprocessing
import os
from pathlib import Path

import torch
from safetensors.torch import save_file


class CompressConfig:
    def __init__(
        self,
        do_pseudo_sparse=False,
        sparse_ratio=1,
        is_debug=False,
        compress_disable_layers=None,
        record_detail_root="./",
        multiprocess_num=1,
    ):
        assert not do_pseudo_sparse and isinstance(record_detail_root, str)
        self.processes = multiprocess_num


class Compressor:
    def __init__(self, config, weight_path=None, weight=None, quant_model_description=None):
        assert weight_path is None and weight.keys() <= quant_model_description.keys()
        assert quant_model_description["model_quant_type"] == "W8A8S" and "optional" not in quant_model_description
        assert not multiprocessing.current_process().daemon  # the real one starts a pool
        self._config, self._tensors, self._labels = config, dict(weight), quant_model_description

    def run(self, weight_transpose=False):
        self._failure = (
            os.environ.get("COMPRESSOR_FAILURE") if "rank-1" in multiprocessing.current_process().name else None
        )
        if self._failure == "raises":
            raise Exception("Error from compress function.")
        if self._failure == "dies":
            os._exit(9)
        for key, weight in list(self._tensors.items()):
            if key.endswith(".weight") and self._labels[key] == "W8A8S" and self._failure != "does nothing":
                (rows, columns), layer = weight.shape, key.removesuffix(".weight")
                self._tensors[key] = weight[0].clone()  # any data that identifies the input will do
                index_size = 8 * math.ceil(columns / 256) * math.ceil(rows / 128)
                self._tensors[f"{layer}.index"] = torch.full((index_size,), self._config.processes, dtype=torch.int8)
                self._tensors[f"{layer}.info"] = torch.tensor([8, 8, columns, rows, 1])

    def export_safetensors(self, path, safetensors_name=None, json_name=None):
        save_file(self._tensors, Path(path, safetensors_name))
        Path(path, safetensors_name).chmod(0o400)
        Path(path, json_name).write_text("{}")
