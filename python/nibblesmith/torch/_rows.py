"""A layer whose rows come from several stored matrices, or lie in another order than they are stored."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._quantized import BLOCKS, Quantized, dequantize
from ._linear import Linear
from ._weight import Weight

# In the `state_dict` of a `Joined`.
PARTS, ORDER = "parts", "order"


@dataclass
class Rows:
    """Row `i` is row `order[i]` of all `parts`, one after another."""

    parts: list[Quantized[Tensor]]
    order: Tensor

    @staticmethod
    def of(quantized: Quantized[Tensor]) -> Rows:
        return Rows([quantized], _upto(quantized.shape[0]))

    @staticmethod
    def joined(sources: Sequence[Rows]) -> Rows:
        parts: list[Quantized[Tensor]] = []
        orders = []
        for source in sources:
            orders.append(source.order + _count(parts))
            parts += source.parts
        return Rows(parts, torch.cat(orders))

    def picked(self, rows: Tensor) -> Rows:
        """Only these, in as few and as small parts as their schemes allow."""
        wanted, first = self.order[rows], 0
        order, parts = torch.empty_like(wanted), list[Quantized[Tensor]]()
        for part in self.parts:
            own, first = wanted - first, first + part.shape[0]
            inside = (own >= 0) & (own < part.shape[0])
            if inside.any():
                kept = range(int(own[inside].min()), int(own[inside].max()) + 1)
                is_cut = len(kept) < part.shape[0] and not _is_mixed(part)
                order[inside] = own[inside] + _count(parts) - (kept.start if is_cut else 0)
                parts.append(part.part(kept) if is_cut else part)
        if not all(_are_alike(parts[0], part) for part in parts):
            return Rows(parts, order)
        blocks = torch.cat([part.tensors[BLOCKS] for part in parts])[order]
        shape = len(order), parts[0].shape[1]
        return Rows.of(Quantized(parts[0].scheme, shape, parts[0].tensors | {BLOCKS: blocks}))

    def dequantize(self) -> Tensor:
        if self._is_plain():
            return dequantize(self.parts[0])
        return torch.cat([dequantize(part) for part in self.parts])[self.order]

    def layer(self, bias: Tensor | None, **options: Any) -> nn.Linear:
        """`options` are those of `Linear`."""
        if self._is_plain():
            return Linear(self.parts[0], bias, **options)
        return Joined([Linear(part, **options) for part in self.parts], self.order, bias)

    def _is_plain(self) -> bool:
        return len(self.parts) == 1 and torch.equal(self.order, _upto(_count(self.parts)))


class Joined(nn.Linear):
    """One layer out of several `Linear`s, whose output `i` is output `order[i]` of all of theirs.

    A loader makes it where Transformers joins or reorders matrices that cannot be stored as one.
    """

    order: Tensor

    def __init__(self, parts: Sequence[Linear], order: Tensor, bias: Tensor | None = None) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = len(order), parts[0].in_features
        self.parts: Any = nn.ModuleList(parts)
        device, dtype = parts[0].packed.device, parts[0].dtype
        self.register_buffer(ORDER, order.to(device))
        self.register_parameter("bias", None)
        if bias is not None:
            self.bias = nn.Parameter(bias.detach().to(device, dtype, copy=True), bias.requires_grad)

    @property
    def weight(self) -> Tensor:
        """As that of a `Linear`."""
        if torch.compiler.is_compiling():
            return self._decode()
        shape = self.out_features, self.in_features
        return Weight.of(self._decode, shape, self.parts[0].dtype, self.order.device)

    def forward(self, input: Tensor) -> Tensor:
        y = torch.cat([part(input) for part in self.parts], -1).index_select(-1, self.order)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def _decode(self) -> Tensor:
        return torch.cat([part._decode() for part in self.parts])[self.order]


def _upto(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _count(parts: Sequence[Quantized[Tensor]]) -> int:
    return sum(part.shape[0] for part in parts)


def _is_mixed(part: Quantized[Tensor]) -> bool:
    """Whether a transform of its outputs ties each row to its place."""
    return any(name.startswith("matrix.output") for name in part.tensors)


def _are_alike(first: Quantized[Tensor], other: Quantized[Tensor]) -> bool:
    """Whether the rows of both can lie in one tensor of blocks, in any order."""
    ours, theirs = first.tensors, other.tensors
    is_same = first.scheme == other.scheme and ours.keys() == theirs.keys()
    has_blocks = bool(first.scheme._inner.block_sizes) and not _is_mixed(first)
    return (
        is_same
        and has_blocks
        and all(torch.equal(ours[it], theirs[it]) for it in ours if it != BLOCKS)
    )
