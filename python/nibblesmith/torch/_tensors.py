"""Checks the tensors whose addresses go to the compiled module."""

import torch
from torch import Tensor

_CODES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def code(dtype: torch.dtype) -> int:
    """The compiled module's number for a type."""
    try:
        return _CODES[dtype]
    except KeyError:
        raise TypeError(f"activations are float32, float16 or bfloat16, not {dtype}") from None


def operands(x: Tensor, bias: Tensor | None, n: int) -> tuple[Tensor, Tensor | None, Tensor]:
    """`x` and `bias` without gaps and of one type, and room for the result."""
    shape = x.shape
    if not shape:
        raise ValueError("the input has no dimensions")
    if bias is not None:
        if bias.shape != (n,):
            raise ValueError(f"the bias has the shape {list(bias.shape)}, not [{n}]")
        bias = (bias if bias.dtype is x.dtype else bias.to(x.dtype)).contiguous()
    return x.contiguous(), bias, x.new_empty((*shape[:-1], n))


def require_one_device(x: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    device = x.device
    if weights.device != device or (bias is not None and bias.device != device):
        theirs = weights.device if bias is None or weights.device != device else bias.device
        raise RuntimeError(f"the input is on {device}, but the layer is on {theirs}")
