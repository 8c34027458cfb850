"""The operators on the CPU. Packed weights lie in the compiled module, and a tensor names them."""

import ctypes
import itertools
import secrets
import weakref

import torch
from torch import Tensor

from .. import _native
from ._tensors import code, operands

_PACKED = weakref.WeakValueDictionary[int, _native.Packed]()
# So that a key from another process names nothing here.
_KEYS = itertools.count(secrets.randbits(62))

# A library's symbols include those of its dependencies, so this finds the runtime that torch uses.
if _parallel := getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None):
    _native.use_openmp(ctypes.cast(_parallel, ctypes.c_void_p).value or 0)


def pack(matrix: _native.Matrix, activations: str) -> Tensor:
    packed, key = _native.Packed(matrix, activations), next(_KEYS)
    _PACKED[key] = packed
    weights = torch.tensor(key, device="cpu")
    # They live as long as the tensor, which autograd may keep for longer than the layer.
    weights.__dict__["packed"] = packed
    return weights


def _find(weights: Tensor) -> _native.Packed:
    try:
        return _PACKED[int(weights)]
    except KeyError:
        raise RuntimeError("these weights were freed, or packed by another process") from None


def linear(x: Tensor, weights: Tensor, bias: Tensor | None, layout: int, n: int) -> Tensor:
    x, bias, y = operands(x, bias, n)
    _find(weights).matmul(
        x.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        y.data_ptr(),
        y.numel() // n,
        n,
        x.size(-1),
        code(x.dtype),
        torch.get_num_threads(),
    )
    return y


def dequantize(weights: Tensor, layout: int, n: int, k: int, dtype: torch.dtype) -> Tensor:
    packed = _find(weights)
    if packed.rotated:
        values = torch.frombuffer(packed.rotated.dequantize(), dtype=torch.float32)
        return values.view(n, k).to(dtype)
    y = weights.new_empty((n, k), dtype=dtype)
    packed.dequantize(y.data_ptr(), (n, k), code(dtype), torch.get_num_threads())
    return y
