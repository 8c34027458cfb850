"""A model's files, under the names and in the layouts that Transformers has."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from .. import _native, _scheme
from .._quantized import BLOCKS, Quantized, from_fields
from ._linear import SCHEME, STORED, from_state

# llama.cpp's converter only renames the tensors of these, and reorders Q and K of `llama`. It
# changes the values of many others, which would then load without an error, and be wrong.
GGUF_ARCHITECTURES = ("llama", "gpt2", "qwen2", "qwen3")

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}
_DTYPES = _FLOATS | {"bool": torch.bool}
_DTYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}


class Files:
    """Methods take the `key` that `find` gives for one of the model's names."""

    def __init__(self, path: str | os.PathLike[str], model: Any) -> None:
        self._files = _native.Model(path)
        self._matrices = {matrix[0]: matrix[1:] for matrix in self._files.matrices()}
        self._tensors = {name: (dtype, shape) for name, dtype, shape in self._files.tensors()}
        self._schemes: dict[str, _scheme.Scheme] = {}
        self._prefix = getattr(model, "base_model_prefix", "") + "."
        self._architecture, self._names = self._files.architecture, None
        # Other tensors of floats, such as a convolution's filter, are read as they are.
        self.reasons = {
            name: reason
            for name, reason, is_layer in self._files.skipped()
            if is_layer or self._tensors[name][0] not in _FLOATS
        }
        if self._architecture is not None:
            self._names = self._gguf_names()

    def _gguf_names(self) -> Any:
        import gguf

        name = self._architecture
        if name not in GGUF_ARCHITECTURES:
            known = ", ".join(GGUF_ARCHITECTURES)
            raise ValueError(f"GGUF models of {known} can be loaded, but not of {name!r}")
        kind = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}[name]
        layers = min(self._files.integer(f"{name}.block_count") or 0, len(self._tensors))
        return gguf.get_tensor_name_map(kind, layers)

    def spellings(self, name: str) -> list[str]:
        names = [name, name.removeprefix(self._prefix), self._prefix + name]
        if self._names is None:
            return names
        return [key for it in names if (key := self._names.get_name(it, (".weight", ".bias")))]

    def find(self, name: str) -> str | None:
        for key in self.spellings(name):
            is_plain = key in self._tensors and key not in self.reasons
            if key in self._matrices or is_plain or self._state(key):
                return key
        return None

    def matrices(self) -> list[str]:
        return [name for name in self._matrices if f".{STORED}" not in name]

    def bias(self, key: str) -> str | None:
        """The bias of the layer whose weights are `key`, unless there is none or it is all zeros."""
        name = key.removesuffix("weight") + "bias"
        return name if name in self._tensors and self.values(name).any() else None

    def is_quantized(self, key: str) -> bool:
        """Whether `quantized` takes it."""
        if key not in self._matrices:
            return bool(self._state(key))
        format, _, experts = self._matrices[key]
        return format not in _FLOATS and experts is None

    def has_rows(self, key: str) -> bool:
        """Whether it has a row for each output, even if the model keeps it transposed."""
        return not self._is_raw(key)

    def shape(self, key: str) -> tuple[int, ...]:
        if state := self._state(key):
            return tuple(self._raw(state + "matrix.shape").flatten().tolist())
        if key in self._matrices and not self._is_raw(key):
            _, shape, experts = self._matrices[key]
            return tuple(shape) if experts is None else (experts, *shape)
        return tuple(self._tensors[key][1])

    def quantized(self, key: str) -> Quantized[Tensor]:
        if state := self._state(key):
            names = [name for name in self._tensors if name.startswith(state)]
            return from_state({name.removeprefix(state): self._raw(name) for name in names})
        label = self._files.label(key)
        if label not in self._schemes:
            self._schemes[label] = _scheme.wrap(self._files.scheme(key))
        scheme = self._schemes[label]
        fields = self._files.fields(key, scheme._inner)
        quantized = from_fields(scheme, self.shape(key), fields, like=torch.empty(0))
        if (order := self._row_order(key)) is not None:
            if any(name.startswith("matrix.output") for name in quantized.tensors):
                raise ValueError(f"the rows of {key} are rotated, and so cannot be reordered")
            quantized.tensors[BLOCKS] = quantized.tensors[BLOCKS][order]
        return quantized

    def values(self, key: str) -> Tensor:
        if self._is_raw(key):
            return self._raw(key)
        values = torch.frombuffer(self._files.dequantize(key), dtype=torch.float32)
        values, order = values.reshape(self.shape(key)), self._row_order(key)
        return values if order is None else values[order]

    def _is_raw(self, key: str) -> bool:
        is_quantized = key in self._matrices and self._matrices[key][0] not in _FLOATS
        is_plain = not is_quantized and not self._files.is_rewritten(key)
        return self._architecture is None and key in self._tensors and is_plain

    def _raw(self, key: str) -> Tensor:
        if key not in self._tensors or self._tensors[key][0] not in _DTYPES:
            raise ValueError(f"{key} is missing, or has a type that is not read")
        (dtype, shape), data = self._tensors[key], self._files.read_tensor(key)
        if not data:
            return torch.empty(shape, dtype=_DTYPES[dtype])
        return torch.frombuffer(data, dtype=_DTYPES[dtype]).reshape(shape)

    def _state(self, key: str) -> str | None:
        """What starts the names of its tensors, if it is from a `Linear`'s `state_dict`."""
        start = key.removesuffix("weight") + STORED
        return start if key.endswith("weight") and start + SCHEME in self._tensors else None

    def _row_order(self, key: str) -> Tensor | None:
        """llama.cpp rotates neighbouring rows of a head, and Transformers its two halves."""
        if self._architecture != "llama" or not (".attn_q." in key or ".attn_k." in key):
            return None
        heads = self._files.integer("llama.attention.head_count")
        if ".attn_k." in key:
            heads = self._files.integer("llama.attention.head_count_kv") or heads
        rows = self.shape(key)[0]
        if not heads or rows % (2 * heads):
            raise ValueError(f"the {rows} rows of {key} are not those of {heads} heads")
        return torch.arange(rows, device="cpu").reshape(heads, -1, 2).transpose(1, 2).flatten()
