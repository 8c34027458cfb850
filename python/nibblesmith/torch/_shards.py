"""Tensor parallelism: each process of a group holds an equal part of a layer's weights."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ._linear import Linear


class RowShard(nn.Module):
    """This process's rows of `layer`, and so its part of the outputs.

    Every process gives it the same input. With `gather`, each gets all outputs. Without, it gets
    its own, which a `ColumnShard` with `split=False` takes without any exchange between the two.
    """

    def __init__(self, layer: Linear, group: Any = None, *, gather: bool = True) -> None:
        super().__init__()
        rows = _own(layer.out_features, "rows", group)
        bias = None if layer.bias is None else layer.bias[rows.start : rows.stop]
        self.local = _like(layer, layer.quantized.part(rows=rows), bias)
        if self.local.bias is not None:
            self.local.bias.requires_grad_(layer.bias.requires_grad)
        self.group, self.gather = group, gather

    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.local(_Exchange.apply(input, _same, _sum, self.group))
        return _Exchange.apply(y, _gather, _split, self.group) if self.gather else y


class ColumnShard(nn.Module):
    """This process's columns of `layer`. Every process gets the whole output.

    With `split`, it takes the whole input, and otherwise only this process's part of it.
    """

    def __init__(self, layer: Linear, group: Any = None, *, split: bool = True) -> None:
        super().__init__()
        columns = _own(layer.in_features, "columns", group)
        self.local = _like(layer, layer.quantized.part(columns=columns), None)
        self.bias = layer.bias
        self.group, self.split = group, split

    def forward(self, input: Tensor) -> Tensor:
        x = _Exchange.apply(input, _split, _gather, self.group) if self.split else input
        y: Tensor = _Exchange.apply(self.local(x), _sum, _same, self.group)
        return y if self.bias is None else y + self.bias.to(y.dtype)


class _Exchange(torch.autograd.Function):
    """One exchange on the way forward, and its adjoint for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any, group: Any) -> Any:
        ctx.backward_exchange, ctx.group = backward, group
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return ctx.backward_exchange(gradients[0], ctx.group), None, None, None


def _same(x: Tensor, group: Any) -> Tensor:
    return x


def _sum(x: Tensor, group: Any) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _split(x: Tensor, group: Any) -> Tensor:
    own = _own(x.shape[-1], "inputs", group)
    return x[..., own.start : own.stop].contiguous()


def _gather(x: Tensor, group: Any) -> Tensor:
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts, -1)


def _own(count: int, what: str, group: Any) -> range:
    """All parts are equal, so that what one process refuses, all do."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    if count % size:
        raise ValueError(f"{count} {what} cannot be shared equally among {size} processes")
    return range(rank * count // size, (rank + 1) * count // size)


def _like(layer: Linear, quantized: Any, bias: Tensor | None) -> Linear:
    device, dtype = layer.packed.device, layer.dtype
    return Linear(quantized, bias, activations=layer.activations, device=device, dtype=dtype)
