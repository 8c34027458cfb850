"""The quantized layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from .. import _scheme
from .._quantized import Quantized, quantize, to_numpy
from .._scheme import Scheme, SchemeLike
from . import _operator
from ._weight import Weight

Activations = Literal["i8", "f32"]

# In a `state_dict`: what starts the names of the stored tensors, and two that describe them.
STORED = "quantized."
SCHEME, SHAPE = "matrix.scheme", "matrix.shape"


class Linear(nn.Linear):
    """`torch.nn.Linear` with frozen, quantized weights, on the CPU or on CUDA.

    It takes `float32`, `float16` or `bfloat16`, and gives the same type. With `activations="i8"`
    it rounds its input to 8 bits in groups, as llama.cpp does, unless the scheme's levels are no
    integers. `"f32"` uses the input as it is. Gradients flow to the input and the bias.
    """

    def __init__(
        self,
        quantized: Quantized[Any],
        bias: Tensor | None = None,
        *,
        activations: Activations = "i8",
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)
        if not isinstance(quantized, Quantized):
            raise TypeError("this takes a Quantized; `Linear.from_float` quantizes a layer")
        self.out_features, self.in_features = quantized.shape
        self.activations = activations
        self.dtype = dtype or (torch.get_default_dtype() if bias is None else bias.dtype)
        self.register_parameter("bias", None)
        if bias is not None:
            if bias.shape != (self.out_features,):
                shape = list(bias.shape)
                raise ValueError(f"the bias has the shape {shape}, not [{self.out_features}]")
            own = bias.detach().to(device, self.dtype, copy=True)
            self.bias = nn.Parameter(own, bias.requires_grad)
        self._pack(quantized, torch.empty(0, device=device).device)

    @classmethod
    def from_float(
        cls,
        layer: nn.Module,
        scheme: SchemeLike,
        *,
        hessian: Tensor | None = None,
        activations: Activations = "i8",
    ) -> Self:
        """Quantizes a `torch.nn.Linear`, or Transformers' `Conv1D`, as `nibblesmith.quantize` does."""
        quantized = quantize(rows_of(layer), scheme, hessian=hessian)
        return cls._in_place_of(layer, quantized, activations)

    @classmethod
    def _in_place_of(cls, layer: Any, quantized: Quantized[Any], activations: Activations) -> Self:
        device, dtype = layer.weight.device, layer.weight.dtype
        ours = cls(quantized, layer.bias, activations=activations, device=device, dtype=dtype)
        return ours.train(layer.training)

    @property
    def scheme(self) -> Scheme:
        """The format of its weights."""
        return self.quantized.scheme

    @property
    def weight(self) -> Tensor:
        """The `[N, K]` weights. They are read-only, and are decoded each time that they are used."""
        if torch.compiler.is_compiling():
            return self._decode()
        return Weight.of(self._decode, self.quantized.shape, self.dtype, self.packed.device)

    def forward(self, input: Tensor) -> Tensor:
        bias = self._parameters["bias"]
        is_trained = input.requires_grad or (bias is not None and bias.requires_grad)
        if is_trained and torch.is_grad_enabled():
            y: Tensor = _operator.linear(input, self.packed, bias, self.layout, self.out_features)
        else:
            y = _operator.linear_no_grad(input, self.packed, bias, self.layout, self.out_features)
        return y

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, scheme={self.scheme.name}, activations={self.activations}"

    def _decode(self) -> Tensor:
        n, k = self.out_features, self.in_features
        weights: Tensor = _operator.dequantize(self.packed, self.layout, n, k, self.dtype)
        return weights

    def _pack(self, quantized: Quantized[Any], device: torch.device) -> None:
        # No buffer: its bytes suit one device, and so must not be saved, broadcast or just moved.
        self.packed, self.layout = _operator.pack(quantized._open(), self.activations, device)
        # The stored form stays on the host, for `state_dict` and for packing on another device.
        tensors = {name: _on_host(tensor) for name, tensor in quantized.tensors.items()}
        self.quantized = Quantized(quantized.scheme, quantized.shape, tensors)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(0, dtype=self.dtype, device=self.packed.device))
        if probe.device != self.packed.device:
            self._pack(self.quantized, probe.device)
        self.dtype = probe.dtype
        return super()._apply(fn, recurse)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"packed": self.packed.new_empty(0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._pack(self.quantized, self.packed.device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        scheme = bytearray(_scheme.to_json(self.scheme).encode())
        stored = self.quantized.tensors | {
            SCHEME: torch.frombuffer(scheme, dtype=torch.uint8),
            SHAPE: torch.tensor(self.quantized.shape, device="cpu"),
        }
        destination.update({prefix + STORED + name: tensor for name, tensor in stored.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        start = prefix + STORED
        stored = {
            it.removeprefix(start): state_dict[it] for it in state_dict if it.startswith(start)
        }
        others = {key: value for key, value in state_dict.items() if not key.startswith(start)}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not stored:
            return missing_keys.extend(start + name for name in self.quantized.tensors)
        try:
            quantized = from_state({name: tensor.clone() for name, tensor in stored.items()})
            if quantized.shape != self.quantized.shape:
                raise ValueError(f"it has the shape {quantized.shape}, not {self.quantized.shape}")
            self._pack(quantized, self.packed.device)
        except ValueError as error:
            error_msgs.append(f"{start}*: {error}")


def from_state(stored: Mapping[str, Tensor]) -> Quantized[Tensor]:
    """From the tensors of a `state_dict` that follow `STORED`."""
    tensors = dict(stored)
    if missing := [name for name in (SCHEME, SHAPE) if name not in tensors]:
        raise ValueError(f"`{missing[0]}` is missing")
    scheme = _scheme.from_json(tensors.pop(SCHEME).numpy(force=True).tobytes().decode())
    return Quantized(scheme, tensors.pop(SHAPE).flatten().tolist(), tensors)


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`, a linear layer that keeps its weights as `[K, N]`."""
    return type(layer).__name__ == "Conv1D"


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `Linear` can stand for it. A subclass that computes something else is not."""
    has_same_forward = type(layer).forward is nn.Linear.forward
    return has_same_forward or is_transposed(layer) or type(layer).__name__ == "FalconLinear"


def rows_of(layer: Any) -> Tensor:
    if not isinstance(layer, nn.Linear) and not is_transposed(layer):
        raise TypeError(f"this takes a linear layer, not a {type(layer).__name__}")
    if isinstance(layer, Linear):
        return layer._decode()
    rows: Tensor = layer.weight.detach()
    return rows.T if is_transposed(layer) else rows


def _on_host(tensor: Any) -> Tensor:
    array = to_numpy(tensor)
    if array.dtype.kind == "u" and array.itemsize > 1:
        # As checkpoints have them. PyTorch can neither pickle nor broadcast wide unsigned types.
        array = array.view(array.dtype.str.replace("u", "i"))
    # A mapped file's arrays are read-only, which tensors cannot be.
    return torch.from_numpy(np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
