"""CUDA: on a device if PyTorch has one, and always on the project's emulator.

For the emulator, another process runs this file. Its kernels run on the processor, and so take the
addresses of PyTorch's tensors on the CPU. Only PyTorch's own CUDA calls are replaced.
"""

import contextlib
import ctypes
import os
import shutil
import subprocess
import sys
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from common import ROOT, THREE_BIT, error, lacks, python
from torch import nn

from nibblesmith import _native, dequantize, quantize
from nibblesmith.torch import Linear, _cuda

CASES = [
    ("q4_k", "i8", torch.bfloat16, 1),
    (THREE_BIT, "f32", torch.float16, 37),
    ("gptq:group=32", "i8", torch.float32, 3),
]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA device")
@pytest.mark.parametrize("scheme, activations, dtype, m", CASES)
def test_on_a_device(scheme: str, activations: Any, dtype: torch.dtype, m: int) -> None:
    original = nn.Linear(256, 40).to("cuda", dtype)
    layer = Linear.from_float(original, scheme, activations=activations)
    w, x = dequantize(layer.quantized).cuda(), torch.randn(m, 256, device="cuda", dtype=dtype)
    for run in [layer, torch.compile(layer, fullgraph=True)]:
        y = run(x.requires_grad_())
        assert error(y, x.float() @ w.T + layer.bias) < 2e-2
        assert error(torch.autograd.grad(y.sum(), x)[0][0], w.sum(0)) < 2e-2
    with torch.no_grad():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        x.normal_()
        graph.replay()
        assert torch.equal(y, layer(x))


def test_on_the_emulator() -> None:
    if sys.platform != "linux" or not shutil.which("g++"):
        lacks("the CUDA emulator needs Linux and g++")
    folder = ROOT / "target/tmp/cuda-emulator"
    subprocess.run([ROOT / "tests/cuda/emulator/build", folder], check=True)
    search = os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    assert python(__file__, LD_LIBRARY_PATH=search) == "done\n"


def call(name: str, *arguments: Any) -> None:
    wide = [ctypes.c_uint64(it) if isinstance(it, int) else it for it in arguments]
    assert getattr(ctypes.CDLL("libcuda.so"), name)(*wide) == 0, name


def made(name: str, *arguments: Any) -> int:
    """The handle or address that a call of the driver writes to its first argument."""
    call(name, ctypes.byref(handle := ctypes.c_uint64()), *arguments)
    return handle.value


def upload(data: bytes | bytearray) -> int:
    address = made("cuMemAlloc_v2", max(len(data), 1))
    call("cuMemcpyHtoD_v2", address, bytes(data), len(data))
    return address


def download(address: int, count: int) -> torch.Tensor:
    values = torch.empty(count)
    call("cuMemcpyDtoH_v2", values.data_ptr(), address, values.nbytes)
    return values


def a_graph_captures_launches_on_the_given_stream(device: _native.Device) -> None:
    """In the emulator's own memory, where an access past a buffer's end fails."""
    quantized, (m, n, k) = quantize(torch.randn(40, 256), "q4_0"), (3, 40, 256)
    layout, packed = device.pack(quantized._open(), "i8")
    assert device.pack(quantize(torch.randn(n, k), "q4_0")._open(), "i8")[0] == layout
    plan, stream = device.plan(layout, (m, n, k), 0, False), made("cuStreamCreate", 1)
    weights, x, y = upload(packed), upload(bytes(4 * m * k)), upload(bytes(4 * m * n))
    scratch = upload(bytes(plan.scratch_bytes))
    call("cuStreamBeginCapture_v2", stream, 0)
    plan.launch(stream, weights, len(packed), x, 0, y, scratch)
    call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_uint64()))
    assert not download(y, m * n).any()
    replay = made("cuGraphInstantiateWithFlags", graph, 0)
    for values in torch.randn(2, m, k):
        call("cuMemcpyHtoD_v2", x, values.data_ptr(), values.nbytes)
        call("cuGraphLaunch", replay, stream)
        assert error(download(y, m * n).view(m, n), values @ dequantize(quantized).T) < 1e-2

    with pytest.raises(ValueError, match="not the weights"):
        plan.launch(stream, weights, len(packed) - 256, x, 0, y, scratch)
    with pytest.raises(ValueError, match="multiple"):
        plan.launch(stream, weights, len(packed), x + 1, 0, y, scratch)
    with pytest.raises(ValueError, match="40 x 256, not 40 x 128"):
        device.plan(layout, (m, n, 128), 0, False)
    with pytest.raises(RuntimeError, match="no CUDA device 1"):
        _native.Device(1)


def the_operators_give_the_product(device: _native.Device) -> None:
    stream = made("cuStreamCreate", 1)
    with contextlib.ExitStack() as patches:
        for owner, name, value in [
            (_cuda, "_device", lambda _: device),
            (torch.cuda, "current_device", lambda: -1),
            (torch._C, "_cuda_getCurrentRawStream", lambda _: stream),
        ]:
            patches.enter_context(mock.patch.object(owner, name, value, create=True))
        for scheme, activations, dtype, m in CASES:
            quantized = quantize(torch.randn(40, 256), scheme)
            weights, layout = _cuda.pack(quantized._open(), activations, torch.device("cpu"))
            # It starts one element into its storage, and so has no wider alignment.
            x = torch.randn(m * 256 + 1).to(dtype)[1:].view(1, m, 256)
            w, bias = dequantize(quantized), 10 * torch.randn(40)
            y = _cuda.linear(x, weights, bias, layout, 40)
            assert y.dtype == dtype and error(y, x.float() @ w.T + bias) < 1e-2
        assert _cuda.linear(x[:, :0], weights, None, layout, 40).shape == (1, 0, 40)
        np.testing.assert_array_equal(_cuda.dequantize(weights, layout, 40, 256, dtype), w)


if __name__ == "__main__":
    torch.manual_seed(0)
    emulator = _native.Device(0)
    a_graph_captures_launches_on_the_given_stream(emulator)
    the_operators_give_the_product(emulator)
    print("done")
