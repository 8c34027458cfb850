"""A model's files, under the names and in the layouts that Transformers has."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

import torch
from torch import Tensor

from .. import _native, _scheme
from .._quantized import Quantized, from_fields, quantize
from ._linear import SCHEME, SHAPE, STORED, from_state
from ._rows import ORDER, PARTS, Rows

# llama.cpp's converter only renames the tensors of these, and reorders Q and K of `llama`. It
# changes the values of many others, which would then load without an error, and be wrong.
GGUF_ARCHITECTURES = ("llama", "gpt2", "qwen2", "qwen3", "qwen3moe")

_FLOATS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "f64": torch.float64}
_DTYPES = _FLOATS | {"bool": torch.bool}
_DTYPES |= {f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}
# What follows the name of a `Linear` or a `Joined` in that of a tensor of its `state_dict`.
_SAVED = re.compile(rf"(\.{PARTS}\.\d+)?\.{re.escape(STORED + SCHEME)}$")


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
        self.is_gguf = self._architecture is not None
        if self.is_gguf:
            self._names = self._gguf_names()
        self._saved = {_SAVED.sub(".weight", it) for it in self._tensors if _SAVED.search(it)}
        self.is_saved_model = bool(self._saved)
        # The tensors of each saved `Linear`, by what starts their names.
        self._states: dict[str, list[str]] = {}
        for name in self._tensors:
            if f".{STORED}" in name:
                self._states.setdefault(name.rpartition(STORED)[0] + STORED, []).append(name)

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
        keys = [key for it in names if (key := self._names.get_name(it, (".weight", ".bias")))]
        # A stack of experts is a parameter of its own in Transformers.
        return keys + [f"{key}.weight" for key in keys]

    def keys(self) -> set[str]:
        return (self._tensors.keys() - self.reasons.keys()) | self._matrices.keys() | self._saved

    def find(self, name: str) -> str | None:
        for key in self.spellings(name):
            is_plain = key in self._tensors and key not in self.reasons
            if key in self._matrices or is_plain or key in self._saved:
                return key
        return None

    def matrices(self) -> list[str]:
        return [name for name in self._matrices if f".{STORED}" not in name]

    def bias(self, key: str) -> str | None:
        """The bias of the layer whose weights are `key`, unless there is none or it is all zeros."""
        name = key.removesuffix("weight") + "bias"
        return name if name in self._tensors and self.values(name).any() else None

    def is_matrix(self, key: str) -> bool:
        """Whether `rows` takes it."""
        return key in self._matrices or key in self._saved

    def is_quantized(self, key: str) -> bool:
        return key in self._saved or (
            key in self._matrices and self._matrices[key][0] not in _FLOATS
        )

    def has_rows(self, key: str) -> bool:
        """Whether it has a row for each output, even if the model keeps it transposed."""
        return not self._is_raw(key)

    def shape(self, key: str) -> tuple[int, ...]:
        if key in self._saved:
            states, order = self._state(key)
            shape = self._raw(states[0] + SHAPE).flatten().tolist()
            return tuple(shape if order is None else [len(order), *shape[1:]])
        if key in self._matrices and not self._is_raw(key):
            _, shape, experts = self._matrices[key]
            return tuple(shape) if experts is None else (experts, *shape)
        return tuple(self._tensors[key][1])

    def rows(self, key: str, expert: int = 0) -> Rows:
        """A matrix, or one expert of a stack, as it is stored."""
        if key in self._saved:
            states, order = self._state(key)
            rows = Rows.joined([Rows.of(self._saved_part(state)) for state in states])
            return rows if order is None else Rows(rows.parts, order)
        format, shape, _ = self._matrices[key]
        if format in _FLOATS:
            return Rows.of(quantize(self.values(key).reshape(-1, *shape)[expert], format))
        label = self._files.label(key)
        if label not in self._schemes:
            self._schemes[label] = _scheme.wrap(self._files.scheme(key))
        scheme = self._schemes[label]
        fields = self._files.fields(key, expert, scheme._inner)
        rows = Rows.of(from_fields(scheme, shape, fields, like=torch.empty(0)))
        order = self._row_order(key)
        return rows if order is None else rows.picked(order)

    def values(self, key: str) -> Tensor:
        if key in self._saved:
            return self.rows(key).dequantize()
        if self._is_raw(key):
            return self._raw(key)
        values = torch.frombuffer(self._files.dequantize(key), dtype=torch.float32)
        values, order = values.reshape(self.shape(key)), self._row_order(key)
        return values if order is None else values[order]

    def _is_raw(self, key: str) -> bool:
        is_plain = not self.is_quantized(key) and not self._files.is_rewritten(key)
        return not self.is_gguf and key in self._tensors and is_plain

    def _raw(self, key: str) -> Tensor:
        if key not in self._tensors or self._tensors[key][0] not in _DTYPES:
            raise ValueError(f"{key} is missing, or has a type that is not read")
        (dtype, shape), data = self._tensors[key], self._files.read_tensor(key)
        if not data:
            return torch.empty(shape, dtype=_DTYPES[dtype])
        return torch.frombuffer(data, dtype=_DTYPES[dtype]).reshape(shape)

    def _state(self, key: str) -> tuple[list[str], Tensor | None]:
        """What starts the names of the tensors of a saved layer's `Linear`s, and a `Joined`'s order."""
        layer = key.removesuffix("weight")
        if layer + STORED in self._states:
            return [layer + STORED], None
        parts = (f"{layer}{PARTS}.{part}.{STORED}" for part in itertools.count())
        return list(itertools.takewhile(self._states.__contains__, parts)), self._raw(layer + ORDER)

    def _saved_part(self, state: str) -> Quantized[Tensor]:
        return from_state(
            {name.removeprefix(state): self._raw(name) for name in self._states[state]}
        )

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
