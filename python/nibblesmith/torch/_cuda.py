"""The operators on CUDA.

Packed weights, results and scratch are all PyTorch's tensors, and kernels go to its current stream.
So a call neither copies nor waits, and a CUDA graph can capture it.
"""

import ctypes
import functools
import importlib.util
from pathlib import Path

import torch
from torch import Tensor

from .. import _native
from ._tensors import code, operands, require_one_device


def _load_nvrtc() -> None:
    """Loads the NVRTC that pip installs beside torch, where no search for libraries would look."""
    major = (torch.version.cuda or "").partition(".")[0]
    packages = importlib.util.find_spec("nvidia")
    for folder in (packages and packages.submodule_search_locations) or []:
        for pattern in [f"*/lib/libnvrtc-builtins.so.{major}.*", f"*/lib/libnvrtc.so.{major}"]:
            for library in Path(folder).glob(pattern):
                ctypes.CDLL(str(library))


@functools.cache
def _device(index: int) -> _native.Device:
    _load_nvrtc()
    with torch.cuda.device(index):
        return _native.Device(index)


@functools.lru_cache(maxsize=8192)
def _plan(
    index: int, layout: int, m: int, n: int, k: int, dtype: torch.dtype, has_bias: bool
) -> _native.Plan:
    return _device(index).plan(layout, (m, n, k), code(dtype), has_bias)


def pack(matrix: _native.Matrix, activations: str, device: torch.device) -> tuple[Tensor, int]:
    layout, packed = _device(device.index).pack(matrix, activations)
    return torch.frombuffer(packed, dtype=torch.uint8).to(device), layout


def _launch(plan: _native.Plan, index: int, weights: Tensor, x: int, bias: int, y: Tensor) -> None:
    if index != torch.cuda.current_device():
        with torch.cuda.device(index):
            return _launch(plan, index, weights, x, bias, y)
    if not weights.is_contiguous():
        raise ValueError("these are not packed weights")
    # The allocator hands freed memory out again only for later work on this stream.
    size = plan.scratch_bytes
    scratch = y.new_empty(size, dtype=torch.uint8) if size else None
    plan.launch(
        torch._C._cuda_getCurrentRawStream(index),
        weights.data_ptr(),
        weights.nbytes,
        x,
        bias,
        y.data_ptr(),
        0 if scratch is None else scratch.data_ptr(),
    )


def linear(x: Tensor, weights: Tensor, bias: Tensor | None, layout: int, n: int) -> Tensor:
    require_one_device(x, weights, bias)
    x, bias, y = operands(x, bias, n)
    index = x.get_device()
    plan = _plan(index, layout, y.numel() // n, n, x.size(-1), x.dtype, bias is not None)
    _launch(plan, index, weights, x.data_ptr(), 0 if bias is None else bias.data_ptr(), y)
    return y


def dequantize(weights: Tensor, layout: int, n: int, k: int, dtype: torch.dtype) -> Tensor:
    y, index = weights.new_empty((n, k), dtype=dtype), weights.get_device()
    _launch(_device(index).plan_dequantize(layout, (n, k), code(dtype)), index, weights, 0, 0, y)
    return y
