"""A pytest plug-in that gives its process two accelerators, "mock:0" and "mock:1", for good."""

import contextlib
import os
import types

import torch

from tests.accelerator import autocast, kernels, runtime, transformers_choices, usage

CAPACITY = 80 << 30


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = types.ModuleType("torch.mock")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        device_count=lambda: 2,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(_index(device)),
        _utils=types.SimpleNamespace(_get_device_index=_index),
        Stream=_Stream,
        Event=torch.Event,
        current_stream=torch.accelerator.current_stream,
        stream=lambda stream: stream or contextlib.nullcontext(),
        synchronize=torch.accelerator.synchronize,
        empty_cache=lambda: None,
        mem_get_info=_memory_info,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        # Kernels draw from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


class _Stream(torch.Stream):
    pass


def _index(device, optional=True):
    index = torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


def _memory_info(device=None):
    return CAPACITY - usage.allocated_bytes(), CAPACITY


runtime.library().register_runtime()
torch.utils.rename_privateuse1_backend("mock")
torch._register_device_module("mock", _device_module())
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
torch.accelerator.get_memory_info = _memory_info  # these two would ask a caching allocator
torch.accelerator.empty_cache = lambda: None
_libraries = kernels.register(), autocast.register()
transformers_choices.install()
os.environ["ACCELERATE_TORCH_DEVICE"] = "mock:0"  # Accelerate and Trainer look only for the makes that they know
