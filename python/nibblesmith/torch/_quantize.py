"""Quantizes a model's layers in place."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import nn

from .. import calibration as statistics
from .._quantized import prepare, quantize_with
from .._scheme import Scheme, SchemeLike
from ..calibration import Batch
from . import _experts
from ._linear import Activations, Linear, is_plain_linear, rows_of

# The Hessians that one pass over the calibration may hold. A 7B model's take 30 GB in all.
HESSIAN_BYTES = 4 << 30
# The layers that choose experts are small, and their errors cost much.
_ROUTER = re.compile(r"router|(mlp|moe)\.gate($|\.)|expert_gate$")


def quantize_(
    model: nn.Module,
    scheme: SchemeLike,
    calibration: Iterable[Batch] | None = None,
    *,
    select: Callable[[str, nn.Module], bool] | None = None,
    activations: Activations = "i8",
) -> dict[str, Scheme]:
    """Puts a `Linear` in place of each linear layer and expert, and returns their names and schemes.

    `calibration` has batches of token ids, or of the model's keyword arguments. With it, rounding
    errors are carried into the columns that remain. `select(name, layer)` says which layers and
    which `Experts` to quantize; by default it is all but the output head and routers. Rows that are
    not whole blocks get the fallback that the command `nibblesmith quantize` gives them.
    """
    scheme, head = Scheme(scheme), getattr(model, "get_output_embeddings", lambda: None)()
    batches = None if calibration is None else list(calibration)
    select = select or (lambda name, it: it is not head and not _ROUTER.search(name))
    with _experts.Unstacking() as unstacking:
        layers = _selected(model, select, unstacking)
        return _quantize(model, layers, scheme, batches, activations, unstacking)


def _quantize(
    model: nn.Module,
    layers: dict[str, nn.Module],
    scheme: Scheme,
    batches: list[Batch] | None,
    activations: Activations,
    unstacking: _experts.Unstacking,
) -> dict[str, Scheme]:
    if not layers:
        raise ValueError("the model has no linear layer to quantize; for one, use `from_float`")
    chosen, replace = {}, replacer(model)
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
            replace(layer, Linear._in_place_of(layer, quantized, activations))
            unstacking.keep(name.rpartition(".")[0])
    return chosen


def calibrate(model: nn.Module, batches: Iterable[Batch], path: str | os.PathLike[str]) -> None:
    """Writes a language model's Hessians and sensitivities for `nibblesmith quantize`."""
    statistics.save(statistics.collect(model, batches), model, path)


def _selected(
    model: nn.Module, select: Callable[[str, nn.Module], bool], unstacking: _experts.Unstacking
) -> dict[str, nn.Module]:
    """Also gives each selected stack of experts its layers, still of floats."""
    layers = [
        it
        for name, it in model.named_modules()
        if name and is_plain_linear(it) and select(name, it)
    ]
    for name, module, own, experts in _experts.stacks(model):
        if select(name, experts):
            unstacking.put(name, module, own, experts)
            layers += experts.children()
    wanted = set(layers)
    return {name: layer for name, layer in model.named_modules() if layer in wanted}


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


def replacer(model: Any) -> Callable[[nn.Module, nn.Module], None]:
    """Gives a function that puts a new layer under every name that an old one has."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for parent in model.modules():
        for name, child in parent._modules.items():
            places.setdefault(id(child), []).append((parent, name))

    def replace(old: nn.Module, new: nn.Module) -> None:
        is_head = old is getattr(model, "get_output_embeddings", lambda: None)()
        for parent, name in places.pop(id(old), []):
            setattr(parent, name, new)
        keep_names(model)
        if is_head and hasattr(model, "config"):
            # Or else Transformers would give the head the embedding's floats again.
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False

    return replace


def keep_names(model: Any) -> None:
    """`save_pretrained` would split and rename tensors as the original files had them, which takes floats."""
    model._weight_conversions = []
