"""Quantizes a model's layers in place."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from .. import calibration as statistics
from .._quantized import prepare, quantize_with
from .._scheme import Scheme, SchemeLike
from ..calibration import Batch
from ._linear import Activations, Linear, is_plain_linear, rows_of

# The Hessians that one pass over the calibration may hold. A 7B model's take 30 GB in all.
HESSIAN_BYTES = 4 << 30


def quantize_(
    model: nn.Module,
    scheme: SchemeLike,
    calibration: Iterable[Batch] | None = None,
    *,
    select: Callable[[str, nn.Module], bool] | None = None,
    activations: Activations = "i8",
) -> dict[str, Scheme]:
    """Puts a `Linear` in place of each linear layer, and returns each one's name and scheme.

    `calibration` has batches of token ids, or of the model's keyword arguments. With it, rounding
    errors are carried into the columns that remain. `select(name, layer)` says which layers to
    quantize; by default it is all but the output head. Rows that are not whole blocks get the
    fallback that the command `nibblesmith quantize` gives them.
    """
    scheme, head = Scheme(scheme), getattr(model, "get_output_embeddings", lambda: None)()
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if name and is_plain_linear(layer)
        if (select(name, layer) if select else layer is not head)
    }
    if not layers:
        raise ValueError("the model has no linear layer to quantize; for one, use `from_float`")
    batches = None if calibration is None else list(calibration)
    chosen = {}
    for names in _passes(layers):
        weights = [f"{name}.weight" for name in names]
        found = {} if batches is None else statistics.collect(model, batches, False, weights)
        hessians = {name: it.hessian for name, it in found.items()}
        del found
        last, prepared = None, None
        for name in names:
            # Nothing here may keep a layer's floats or its Hessian once it is replaced.
            layer, hessian = layers.pop(name), hessians.pop(f"{name}.weight", None)
            try:
                if hessian is not last:
                    last, prepared = hessian, None if hessian is None else prepare(hessian)
                rows = rows_of(layer)
                chosen[name] = Scheme(scheme._inner.fallback(rows.shape[1]) or scheme)
                quantized = quantize_with(rows, chosen[name], prepared)
            except ValueError as error:
                raise ValueError(f"cannot quantize {name}: {error}") from None
            replace(model, layer, Linear._in_place_of(layer, quantized, activations))
    return chosen


def calibrate(model: nn.Module, batches: Iterable[Batch], path: str | os.PathLike[str]) -> None:
    """Writes a language model's Hessians and sensitivities for `nibblesmith quantize`."""
    statistics.save(statistics.collect(model, batches), model, path)


def _passes(layers: dict[str, nn.Module]) -> Iterator[list[str]]:
    """Runs of layers whose Hessians fit together. A later one sees the earlier ones quantized."""
    names: list[str] = []
    held = 0
    for name, size in [(name, 4 * rows_of(it).shape[1] ** 2) for name, it in layers.items()]:
        if names and held + size > HESSIAN_BYTES:
            yield names
            names, held = [], 0
        names.append(name)
        held += size
    yield names


def replace(model: Any, old: nn.Module, new: Linear) -> None:
    """Under every name that `old` has."""
    is_head = old is getattr(model, "get_output_embeddings", lambda: None)()
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is old:
                setattr(parent, name, new)
    if is_head and hasattr(model, "config"):
        # Or else Transformers would give the head the embedding's floats again.
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
