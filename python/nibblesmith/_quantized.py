"""Quantized matrices in NumPy's arrays or PyTorch's tensors. PyTorch need not be installed."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from . import _native
from ._scheme import Scheme, SchemeLike

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", "np.ndarray[Any, Any]", "torch.Tensor")

BLOCKS = "blocks"
WINDOW = "matrix.window"


class Quantized(Generic[Array]):
    """An `[N, K]` matrix as its scheme stores it.

    A block scheme has the one tensor `blocks`, of bytes, with a row for each row. A tensor scheme
    has a flat array for each of its fields, or one without dimensions for a number. The floats that
    NumPy lacks are unsigned integers with the same bits.
    """

    def __init__(
        self, scheme: SchemeLike, shape: Sequence[int], tensors: Mapping[str, Array]
    ) -> None:
        if len(shape) != 2 or min(shape) < 1:
            raise ValueError(f"a matrix has the shape [N, K], and is not empty; not {list(shape)}")
        self.scheme = Scheme(scheme)
        self.shape = int(shape[0]), int(shape[1])
        self.tensors: dict[str, Array] = dict(tensors)

    @property
    def nbytes(self) -> int:
        """The size of its tensors."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def part(self, rows: range | None = None, columns: range | None = None) -> Quantized[Array]:
        """Some rows and columns, with the same weights. A block scheme's must be whole blocks.

        The part of a block scheme has only its own bytes. That of a tensor scheme refers to all
        tensors, and only its packed form is smaller.
        """
        n, k = self.shape
        rows, columns = _within(rows, n, "rows"), _within(columns, k, "columns")
        tensors = {name: to_numpy(tensor) for name, tensor in self.tensors.items()}
        if sizes := self.scheme._inner.block_sizes:
            (block_bytes, header), block = sizes, self.scheme.block
            _require_whole(columns, "columns", block, f"a block of {self.scheme.name}")
            blocks = tensors[BLOCKS].view(np.uint8).reshape(n, -1)[rows.start : rows.stop]
            start, stop = (header + at // block * block_bytes for at in _ends(columns))
            tensors[BLOCKS] = np.hstack([blocks[:, :header], blocks[:, start:stop]])
        else:
            window = tensors.get(WINDOW, np.array([n, k, 0, 0])) + [0, 0, rows[0], columns[0]]
            tensors[WINDOW] = window.astype(np.uint32)
        if "matrix.order" in tensors and len(columns) < k:
            raise ValueError("its transform reorders the input, so its columns cannot be split")
        for side, what, kept in [("input", "columns", columns), ("output", "rows", rows)]:
            block = int(tensors.get(f"matrix.{side}_hadamard", 1))
            _require_whole(kept, what, block, "a Hadamard block of its transform")
            if (vector := f"matrix.{side}_vector") in tensors:
                tensors[vector] = tensors[vector][kept.start : kept.stop].copy()
        like = self._example()
        cut = {name: as_kind_of(like, array) for name, array in tensors.items()}
        return Quantized(self.scheme, (len(rows), len(columns)), cut)

    def __repr__(self) -> str:
        return f"Quantized({self.scheme!r}, {self.shape}, {self.nbytes} bytes)"

    def _example(self) -> Any:
        return next(iter(self.tensors.values()), None)

    def _open(self) -> _native.Matrix:
        def field(array: np.ndarray[Any, Any]) -> Any:
            if array.ndim == 0:
                return array.item()
            flat = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1)
            return array.dtype.name, flat.view(np.uint8)

        fields = {name: field(to_numpy(tensor)) for name, tensor in self.tensors.items()}
        return _native.Matrix(self.scheme._inner, self.shape, fields)


def quantize(
    weights: Array, scheme: SchemeLike, *, hessian: Array | None = None
) -> Quantized[Array]:
    """Quantizes `[N, K]` floats, into arrays or into tensors on the CPU, as `weights` is.

    `hessian` is the mean of `outer(x, x)` over the layer's inputs. With all `[K, K]` of it, each
    rounding error is carried into the columns that remain. Its diagonal, `[K]`, weighs the columns.
    """
    return quantize_with(weights, Scheme(scheme), None if hessian is None else prepare(hessian))


def dequantize(quantized: Quantized[Array]) -> Array:
    """The `[N, K]` weights as `float32`, in an array or a tensor as `quantized` holds."""
    if not isinstance(quantized, Quantized):
        raise TypeError(f"this takes a Quantized, not a {type(quantized).__name__}")
    values = np.frombuffer(quantized._open().dequantize(), np.float32).reshape(quantized.shape)
    weights: Array = as_kind_of(quantized._example(), values)
    return weights


def prepare(hessian: Any) -> _native.Hessian:
    values = _floats(hessian, "the Hessian")
    if values.ndim not in (1, 2) or values.shape[0] != values.shape[-1]:
        raise ValueError(f"a Hessian has the shape [K, K] or [K], not {list(values.shape)}")
    return _native.Hessian(values, len(values))


def quantize_with(weights: Any, scheme: Scheme, hessian: _native.Hessian | None) -> Quantized[Any]:
    values = _floats(weights, "the weights")
    if values.ndim != 2 or values.size == 0:
        raise ValueError(f"weights have the shape [N, K], and are not empty; not {values.shape}")
    fields = scheme._inner.quantize(values, values.shape, hessian)
    return from_fields(scheme, values.shape, fields, like=weights)


def from_fields(
    scheme: Scheme, shape: Sequence[int], fields: Mapping[str, Any], like: Any
) -> Quantized[Any]:
    def array(field: Any) -> np.ndarray[Any, Any]:
        if isinstance(field, tuple):
            dtype, data = field
            return np.frombuffer(data, dtype)
        return np.array(field, np.int64 if isinstance(field, int) else np.float32)

    tensors = {name: array(field) for name, field in fields.items()}
    if scheme._inner.block_sizes:
        tensors[BLOCKS] = tensors[BLOCKS].reshape(shape[0], -1)
    return Quantized(scheme, shape, {name: as_kind_of(like, it) for name, it in tensors.items()})


def _is_tensor(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def as_kind_of(example: Any, array: np.ndarray[Any, Any]) -> Any:
    return sys.modules["torch"].from_numpy(array) if _is_tensor(example) else array


def to_numpy(value: Any) -> np.ndarray[Any, Any]:
    if not _is_tensor(value):
        return np.asarray(value)
    torch, value = sys.modules["torch"], value.detach()
    if value.is_floating_point() and value.dtype != torch.float16 and value.itemsize < 4:
        value = value.view(torch.uint16 if value.itemsize == 2 else torch.uint8)
    return np.asarray(value.numpy(force=True))


def _floats(value: Any, what: str) -> np.ndarray[Any, Any]:
    if _is_tensor(value):
        if value.is_meta:
            raise ValueError(f"{what} must have values, and not lie on the meta device")
        value = to_numpy(value.detach().cpu().float() if value.is_floating_point() else value)
    value = np.asarray(value)
    if value.dtype.kind != "f":
        raise TypeError(f"{what} must hold floats, not {value.dtype}")
    return np.require(value, np.float32, ["C_CONTIGUOUS", "ALIGNED"])


def _ends(kept: range) -> tuple[int, int]:
    return kept.start, kept.stop


def _within(kept: range | None, count: int, what: str) -> range:
    kept = range(count) if kept is None else kept
    if kept.step != 1 or not 0 <= kept.start < kept.stop <= count:
        raise ValueError(f"{kept} is no run of the matrix's {count} {what}")
    return kept


def _require_whole(kept: range, what: str, block: int, unit: str) -> None:
    if any(end % block for end in _ends(kept)):
        span = f"{kept.start} to {kept.stop}"
        raise ValueError(f"the {what} {span} cut through {unit}, which has {block}")
