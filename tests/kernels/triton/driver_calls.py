"""Runs planned launches through Triton's own C launcher, over libcuda.c, and prints what the driver got as JSON.

Arguments are read as the kernel's PTX declares them, and an address is given as the name of the tensor that it is in.
"""

import ctypes
import json
import re
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.driver import CudaLauncher, CudaUtils

from benchmarks.gpu import stub_driver
from qtensor import AdamW8bit, Int8Weight, ops
from qtensor.kernels import triton as kernels
from qtensor.kernels.attention import Int8States, Softmax
from qtensor.kernels.triton import runtime
from qtensor.tensors.int8.expert_ops import routed_linear

STREAM = 0x7F00_0000_1230  # which does not fit in 32 bits
N, K = 48, 1024
PARAMETER_TYPES = {"u64": ctypes.c_uint64, "u32": ctypes.c_int32, "f32": ctypes.c_float}


class Driver:
    def __init__(self):
        self.kernels, self.launches, self.allocations, self.stream = {}, [], [], 0
        stub_driver.install(GPUTarget("cuda", 90, 32), CudaLauncher)
        vars(triton.runtime.driver.active).update(utils=CudaUtils(), get_current_stream=lambda device: self.stream)
        triton.knobs.runtime.kernel_load_end_hook.add(self._on_load)
        runtime._EMPTY_STRIDED["cpu"] = partial(self._allocate, runtime._EMPTY_STRIDED["cpu"])
        sizes, parameters = ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, sizes, ctypes.c_uint64, parameters)(self._on_launch)
        on_launch = ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "on_launch")
        on_launch.value = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _on_load(self, module, function, name, files, hash):
        ptx, metadata = (Path(files[f"{name}.{kind}"]).read_text() for kind in ("ptx", "json"))
        types = [PARAMETER_TYPES[each] for each in re.findall(rf"\.param \.(\w+) .*{name}_param_", ptx)]
        needs = [int(re.search(r"\.reqntid (\d+)", ptx)[1]), 1, 1, json.loads(metadata)["shared"]]
        self.kernels[function] = name, types, needs

    def _on_launch(self, function, sizes, stream, parameters):
        name, types, needs = self.kernels[function]
        arguments = [kind.from_address(parameters[index]).value for index, kind in enumerate(types)]
        launch = {"kernel": name, "grid": sizes[:3], "stream": stream, "arguments": arguments}
        self.launches.append(launch | {"block and shared memory": sizes[3:7], "needs": needs})

    def _allocate(self, allocate, *layout):
        self.allocations.append(allocate(*layout))
        return self.allocations[-1]

    def repeat(self, call, x, **tensors):
        """Plan a call, and describe its repetition on another input and stream."""
        self.launches, self.stream = [], 0
        call(x.clone())
        self.launches, self.allocations, self.stream = [], [], STREAM
        output = call(x)
        named = [("x", x), *tensors.items(), ("output", output), *(("workspace", each) for each in self.allocations)]
        for launch in self.launches:
            launch["arguments"] = [name_of(argument, named) for argument in launch["arguments"]]
        return {"launches": self.launches, "allocated bytes": [each.nbytes for each in self.allocations]}


def name_of(argument, named):
    for name, tensor in named:
        offset = argument - tensor.data_ptr()
        if 0 <= offset < tensor.nbytes:
            return f"{name}+{offset}" if offset else name
    return argument


def experts(driver):
    weight, ids = Int8Weight.from_float(torch.randn(4, 16, 32)), torch.tensor([3, 1])
    return driver.repeat(lambda x: routed_linear(x, ids, weight), torch.randn(1, 32), ids=ids, **weight._inner)


def attention(driver):
    """The plan is made for 5 tokens. The repeated call appends a sixth, and attends to all."""
    codes, mask, lengths = torch.zeros(2, 1, 16, 32, dtype=torch.int8), torch.ones(2, 1, 1, 16) > 0, iter([5, 6])
    cache, token = Int8States(codes, torch.ones(1, 32)), torch.randn(2, 1, 1, 32)
    append = kernels.plan_append_states(token, token, cache, cache)
    attend = kernels.plan_int8_attention(token, cache, cache, Softmax(0.5, mask=mask[..., :5]), 5)

    def call(x):
        length = next(lengths)
        append(x, x, length - 1)
        return attend(x, 0, length, mask[..., :length], None)

    return driver.repeat(call, token, cache=codes, mask=mask)


def step(driver):
    """The rate is halved before each step."""
    param = torch.nn.Parameter(torch.randn(2, 256))
    optimizer = AdamW8bit([param], lr=1.0, weight_decay=0.125)

    def call(grad):
        param.grad = grad
        optimizer.param_groups[0]["lr"] /= 2
        optimizer.step()
        return param

    return driver.repeat(call, torch.randn(2, 256))


@torch.no_grad()
def main():
    values, bias = torch.randn(N, K), torch.randn(N)
    static, dynamic = Int8Weight.from_float(values, input_scale=0.03, zero_point=7), Int8Weight.from_float(values)
    driver = Driver()

    def layer(weight, rows, bias=None):
        named = weight._inner if bias is None else weight._inner | {"bias": bias}
        return driver.repeat(lambda x: F.linear(x, weight, bias), torch.randn(rows, K), **named)

    def quantize(x):
        return ops.quantize_activations(x, *dynamic._quantizer)[0]

    cases = {"16 rows": layer(static, 16, bias), "17 rows": layer(static, 17, bias)}
    with torch.autocast("cpu"):
        cases["autocast"] = layer(dynamic, 1)
    cases["unplanned"] = driver.repeat(quantize, torch.randn(3, K), smoothing=dynamic.smoothing)
    print(json.dumps(cases | {case.__name__: case(driver) for case in (experts, attention, step)}))


if __name__ == "__main__":
    main()
