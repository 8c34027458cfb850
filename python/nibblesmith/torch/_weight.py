"""What a quantized layer has for `weight`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def _refuse(*_: Any) -> NoReturn:
    raise RuntimeError("the weights of a quantized layer cannot be changed")


class Weight(Tensor):
    """A read-only tensor that is decoded whenever its values are used.

    Models and adapters ask a layer's weight for its type and device in every call, which is free.
    Whatever is computed from it, a view included, is an ordinary tensor of its own.
    """

    decode: Callable[[], Tensor]
    __torch_function__: Any = torch._C._disabled_torch_function_impl
    # These would write to a decoded copy, and so be lost without an error.
    __setitem__: Any = _refuse
    data: Any = property(Tensor.detach, _refuse)

    @staticmethod
    def of(decode: Callable[[], Tensor], shape: Any, dtype: torch.dtype, device: Any) -> Weight:
        weight: Weight = Tensor._make_wrapper_subclass(Weight, shape, dtype=dtype, device=device)
        weight.decode = decode
        return weight

    def numpy(self, *, force: bool = False) -> Any:
        return self.decode().numpy(force=force)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.detach.default:
            return cls.of(args[0].decode, args[0].shape, args[0].dtype, args[0].device)
        for at, parameter in enumerate(op._schema.arguments):
            given = args[at] if at < len(args) else kwargs.get(parameter.name)
            is_written = parameter.alias_info is not None and parameter.alias_info.is_write
            if is_written and any(isinstance(it, cls) for it in tree_leaves(given)):
                _refuse()
        args, kwargs = tree_map_only(cls, lambda weight: weight.decode(), (args, kwargs))
        return op(*args, **kwargs)
