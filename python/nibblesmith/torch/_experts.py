"""Stacks of experts, which Transformers keeps as one parameter of three dimensions.

Each model routes tokens in code of its own, and then multiplies by the stack or by a slice of it.
That code stays. The stack becomes a module whose layers take those products.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ._linear import Linear
from ._rows import Joined

_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm"}


class Experts(nn.Module):
    """A linear layer for each expert, in place of their stacked weights.

    As in `x @ experts[3]`, `linear(x, experts[3])` or `bmm(x, experts)`, it stands for those weights:
    `[E, N, K]`, or `[E, K, N]` with `is_transposed`. Other functions of `torch` decode them, but it
    has few of a tensor's methods and no operators. `children()` has the layers.
    """

    def __init__(self, layers: Iterable[nn.Linear], is_transposed: bool = False) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        for expert, layer in enumerate(layers):
            self.add_module(str(expert), layer)
            self.out_features, self.in_features = layer.out_features, layer.in_features

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int) or (isinstance(index, Tensor) and index.ndim == 0):
            expert = range(len(self._modules))[int(index)]
            return _Operand([self._modules[str(expert)]], False, self.is_transposed)
        return self._operand().decode()[index]

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "device", "transpose", "mT"):
            return getattr(self._operand(), name)
        return super().__getattr__(name)

    def view(self, shape: tuple[int, ...]) -> Any:
        """DBRX stores its stacks as two dimensions, and views them as three in each call."""
        return self if shape[1:] == self.shape[1:] else self._operand().decode().view(shape)

    def _operand(self) -> _Operand:
        return _Operand(list(self.children()), True, self.is_transposed)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(
            lambda it: it._operand() if isinstance(it, cls) else it, (args, kwargs)
        )
        return _Operand.__torch_function__(function, types, args, kwargs)


@dataclass(frozen=True)
class _Operand:
    """The weights of all experts or of one, on their way into a product."""

    layers: list[Any]
    is_stack: bool
    is_transposed: bool

    @property
    def shape(self) -> torch.Size:
        sides = [self.layers[0].out_features, self.layers[0].in_features]
        return torch.Size(
            [len(self.layers)] * self.is_stack + sides[:: -1 if self.is_transposed else 1]
        )

    @property
    def mT(self) -> _Operand:
        return replace(self, is_transposed=not self.is_transposed)

    def transpose(self, first: int, second: int) -> Any:
        rank = 2 + self.is_stack
        is_last_two = {first % rank, second % rank} == {rank - 2, rank - 1}
        return self.mT if is_last_two else self.decode().transpose(first, second)

    def float(self) -> _Operand:
        """A product has the type of its input."""
        return self

    def decode(self) -> Tensor:
        rows = torch.stack([layer.weight for layer in self.layers])
        rows = rows if self.is_stack else rows[0]
        return rows.mT if self.is_transposed else rows

    def __getattr__(self, name: str) -> Any:
        if name == "T" and not self.is_stack:
            return self.mT
        return getattr(
            self.layers[0].weight if name in ("dtype", "device") else self.decode(), name
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        match args:
            case Tensor() as x, _Operand() as weights if not kwargs:
                is_product = name in _PRODUCTS if weights.is_transposed else name == "linear"
                if is_product and not weights.is_stack:
                    return _call(weights.layers[0], x)
                if is_product and x.ndim == 3 and len(x) == len(weights.layers):
                    return torch.stack(list(map(_call, weights.layers, x)))
        args, kwargs = tree_map(
            lambda it: it.decode() if isinstance(it, cls) else it, (args, kwargs)
        )
        return function(*args, **(kwargs or {}))


def _call(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = layer(x if isinstance(layer, Linear | Joined) else x.to(layer.weight.dtype))
    return y.to(x.dtype)


def is_transposed(module: nn.Module, name: str) -> bool:
    """Whether a stack of `module` has its inputs before its outputs."""
    kind = type(module).__name__
    is_known = kind == "Llama4TextExperts" or (kind, name) == ("DbrxExpertGLU", "w2")
    return bool(getattr(module, "is_transposed", is_known))


def stacked_rows(module: Any, name: str) -> Tensor | None:
    """The parameter `name` as `[E, N, K]`, if it is a stack of experts."""
    stack, kind = module._parameters.get(name), type(module).__name__
    if stack is None or "Expert" not in kind:
        return None
    if kind == "DbrxExpertGLU":
        stack = stack.view(-1, module.ffn_hidden_size, module.hidden_size)
    if stack.ndim != 3 or 1 in stack.shape[1:]:
        return None
    rows: Tensor = stack.detach()
    return rows.mT if is_transposed(module, name) else rows


def stacks(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Experts]]:
    """Each stack's full name, its module, its name there, and layers that share its floats."""
    for owner, module in list(model.named_modules()):
        for name in list(module._parameters):
            if (rows := stacked_rows(module, name)) is not None:
                experts = Experts(map(_float_layer, rows), is_transposed(module, name))
                yield f"{owner}.{name}".lstrip("."), module, name, experts


def _float_layer(rows: Tensor) -> nn.Linear:
    layer = nn.Linear(rows.shape[1], rows.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(rows, requires_grad=False)
    return layer


def put(module: Any, name: str, experts: Experts) -> None:
    delattr(module, name)
    module.add_module(name, experts.train(module.training))
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        # The others gather or group the weights of all experts, which would decode them.
        module.config._experts_implementation = "eager"


class Unstacking(AbstractContextManager["Unstacking"]):
    """Puts `Experts` in place of stacks. At its end, each stack that was not kept is a parameter again."""

    def __init__(self) -> None:
        self._stacks: dict[str, tuple[Any, str, nn.Parameter]] = {}
        self._implementations: list[tuple[Any, str]] = []

    def put(self, full_name: str, module: Any, name: str, experts: Experts) -> None:
        self._stacks[full_name] = module, name, getattr(module, name)
        if hasattr(getattr(module, "config", None), "_experts_implementation"):
            self._implementations.append((module.config, module.config._experts_implementation))
        put(module, name, experts)

    def keep(self, full_name: str) -> None:
        """For a stack that has a quantized layer. Any other name is ignored."""
        if self._stacks.pop(full_name, None):
            self._implementations.clear()

    def __exit__(self, *_: object) -> None:
        for module, name, stack in self._stacks.values():
            delattr(module, name)
            module.register_parameter(name, stack)
        for config, implementation in reversed(self._implementations):
            config._experts_implementation = implementation
