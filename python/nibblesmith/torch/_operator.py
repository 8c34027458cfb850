"""Registers `torch.ops.nibblesmith`.

`weights` and `layout` are what `pack` gives. The overload `no_grad` has no derivative, since even
passing through one that is written in Python takes longer than a small product.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from . import _cpu, _cuda
from ._tensors import require_one_device

_LINEAR = "(Tensor x, Tensor weights, Tensor? bias, int layout, int n) -> Tensor"
_DEQUANTIZE = "(Tensor weights, int layout, SymInt n, SymInt k, ScalarType dtype) -> Tensor"


def pack(matrix: _native.Matrix, activations: str, device: torch.device) -> tuple[Tensor, int]:
    # Autograd refuses to keep a tensor that was made in inference mode.
    with torch.inference_mode(False):
        match device.type:
            case "cpu":
                return _cpu.pack(matrix, activations), 0
            case "cuda" if torch.version.hip is None:
                return _cuda.pack(matrix, activations, device)
            case "meta":
                return torch.empty(0, device=device), 0
    raise RuntimeError(f"a quantized layer runs on the CPU or on NVIDIA's CUDA, not on {device}")


def _fake_linear(x: Tensor, weights: Tensor, bias: Tensor | None, layout: int, n: int) -> Tensor:
    require_one_device(x, weights, bias)
    return x.new_empty((*x.shape[:-1], n))


def _fake_dequantize(weights: Tensor, layout: int, n: int, k: int, dtype: torch.dtype) -> Tensor:
    return weights.new_empty((n, k), dtype=dtype)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weights, _, ctx.layout, ctx.n = inputs
    ctx.k = x.shape[-1]
    ctx.save_for_backward(weights)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """Takes the rounding of activations for the identity, and holds one layer's floats at a time."""
    (weights,), of_x, of_bias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        of_x = gradient @ dequantize(weights, ctx.layout, ctx.n, ctx.k, gradient.dtype)
    if ctx.needs_input_grad[2]:
        of_bias = gradient.reshape(-1, ctx.n).sum(0)
    return of_x, None, of_bias, None, None


_library = torch.library.Library("nibblesmith", "DEF")
for _name, _schema, _on_cpu, _on_cuda, _fake in [
    ("linear", _LINEAR, _cpu.linear, _cuda.linear, _fake_linear),
    ("linear.no_grad", _LINEAR, _cpu.linear, _cuda.linear, _fake_linear),
    ("dequantize", _DEQUANTIZE, _cpu.dequantize, _cuda.dequantize, _fake_dequantize),
]:
    _library.define(_name + _schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(_name, _on_cpu, "CPU")
    _library.impl(_name, _on_cuda, "CUDA")
    torch.library.register_fake(f"nibblesmith::{_name}", _fake, lib=_library)
torch.library.register_autograd("nibblesmith::linear", _backward, setup_context=_keep, lib=_library)

linear = torch.ops.nibblesmith.linear.default
linear_no_grad = torch.ops.nibblesmith.linear.no_grad
dequantize = torch.ops.nibblesmith.dequantize.default
