"""Where each of a model's tensors comes from, once the files' tensors are renamed, stacked, joined and
split as Transformers does when it loads.

Transformers converts floats. To convert quantized matrices, it is given the numbers of their rows in
place of the weights, and its result tells which rows go where.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ._files import Files
from ._rows import Rows

# A row stands in as this many numbers, which are enough to show that a conversion moves columns.
_MARKS = 4

_Convert = Callable[[list[Tensor]], dict[str, Tensor]]


@dataclass(eq=False)
class Source:
    keys: list[str]
    """What it is made of, in the files."""
    shape: tuple[int, ...]
    has_rows: bool
    """Whether it has a row for each output, even if the model keeps it transposed."""
    values: Callable[[], Tensor]
    rows: Callable[[], list[Rows] | None]
    """Those of the matrix or of each expert, unless it can be had only as floats."""


def find(model: nn.Module, files: Files, names: Collection[str]) -> dict[str, Source]:
    """For those of the model's `names` that the files have."""
    found, taken = {}, set[str]()
    stored = functools.cache(lambda key: _stored(files, key))
    for first, keys, converter, patterns in _conversions(model, files, names):
        taken.update(keys)
        # The reader has already turned a stack that it decodes, whichever way the file had it.
        is_turned = len(files.shape(keys[0])) == 3 and files.has_rows(keys[0])
        steps = [] if converter is None else converter.operations
        if all(is_turned and type(step).__name__ == "Transpose" for step in steps):
            found[first] = stored(keys[0])
        else:
            convert = functools.partial(_convert, model, first, converter, patterns)
            found |= _converted(files, keys, convert)
    for name in names:
        if name in found:
            continue
        if (key := files.find(name)) and key not in taken:
            found[name] = stored(key)
        elif experts := list(_saved_experts(files, name)):
            found[name] = _stacked(files, experts)
        elif files.is_gguf and name.endswith("gate_up_proj"):
            halves = [files.find(name.replace("gate_up", half)) for half in ("gate", "up")]
            if all(halves):
                join = functools.partial(_join, name)
                found |= _converted(files, list(filter(None, halves)), join)
    return found


def _stored(files: Files, key: str) -> Source:
    shape = files.shape(key)

    def rows() -> list[Rows] | None:
        experts = range(math.prod(shape[:-2]))
        return [files.rows(key, expert) for expert in experts] if files.is_quantized(key) else None

    return Source([key], shape, files.has_rows(key), lambda: files.values(key), rows)


def _saved_experts(files: Files, name: str) -> Iterator[str]:
    """The layers of an `Experts` that was saved under this name."""
    for expert in itertools.count():
        if not (key := files.find(f"{name}.{expert}.weight")):
            return
        yield key


def _stacked(files: Files, keys: list[str]) -> Source:
    shapes = {files.shape(key) for key in keys}
    if len(shapes) > 1:
        raise ValueError(f"{keys[0]} and the other experts differ in shape")
    return Source(
        keys,
        (len(keys), *shapes.pop()),
        True,
        lambda: torch.stack([files.values(key) for key in keys]),
        lambda: [files.rows(key) for key in keys] if all(map(files.is_quantized, keys)) else None,
    )


def _conversions(
    model: Any, files: Files, names: Collection[str]
) -> Iterator[tuple[str, list[str], Any, list[str]]]:
    """The first name that some keys give, those keys, their converter, and its pattern for each.

    Without a converter, one key is only renamed.
    """
    transformers = sys.modules.get("transformers")
    if files.is_gguf or not (transformers and isinstance(model, transformers.PreTrainedModel)):
        return
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    transforms = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
    by_pattern = {pattern: it for it in converters for pattern in it.source_patterns}
    known, groups = dict.fromkeys(names, True), dict[str, dict[str, Any]]()
    for key in sorted(files.keys(), key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, known
        )
        # A quantized model is saved under its own names, with its tensors as it has them.
        if name in known and not (files.is_saved_model and key in known):
            groups.setdefault(name, {})[key] = pattern
    for name, group in groups.items():
        patterns = list(group.values())
        yield name, list(group), by_pattern.get(patterns[0]), patterns


def _convert(
    model: Any, first: str, converter: Any, patterns: list[str], tensors: list[Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, tensor in zip(patterns, tensors, strict=True):
        converter.add_tensor(first, pattern, pattern, tensor)
    converted = converter.convert(first, model=model, config=model.config)
    return {name: it[0] if isinstance(it, list) else it for name, it in converted.items()}


def _join(name: str, stacks: list[Tensor]) -> dict[str, Tensor]:
    return {name: torch.cat(stacks, 1)}


def _converted(files: Files, keys: list[str], convert: _Convert) -> dict[str, Source]:
    try:
        outputs = convert([torch.empty(files.shape(key), device="meta") for key in keys])
    except RuntimeError as error:
        raise ValueError(f"{keys[0]} and the tensors that join it do not fit: {error}") from None

    def source(name: str, shape: tuple[int, ...]) -> Source:
        def values() -> Tensor:
            return convert([files.values(key) for key in keys])[name]

        return Source(
            keys, shape, False, values, lambda: _traced(files, keys, convert, name, shape)
        )

    return {name: source(name, tuple(output.shape)) for name, output in outputs.items()}


def _traced(
    files: Files, keys: list[str], convert: _Convert, name: str, shape: tuple[int, ...]
) -> list[Rows] | None:
    """The rows of the output `name`, if the conversion only moves whole rows."""
    if not any(map(files.is_quantized, keys)) or not all(map(files.is_matrix, keys)):
        return None
    marks, matrices, starts = [], [], [0]
    for key in keys:
        *stack, n, _ = files.shape(key)
        first = starts[-1]
        for expert in range(math.prod(stack)):
            matrices.append((key, expert))
            starts.append(starts[-1] + n)
        marks.append(
            torch.arange(first * _MARKS, starts[-1] * _MARKS, device="cpu").view(*stack, n, -1)
        )
    try:
        moved = convert(marks)[name]
    except RuntimeError:
        return None
    if moved.shape != (*shape[:-1], _MARKS):
        return None
    numbers = moved[..., 0] // _MARKS
    if not torch.equal(moved, numbers[..., None] * _MARKS + torch.arange(_MARKS, device="cpu")):
        return None
    firsts, found = torch.tensor(starts, device="cpu"), []
    for wanted in numbers.reshape(-1, shape[-2]):
        used, places = (torch.bucketize(wanted, firsts, right=True) - 1).unique(return_inverse=True)
        lengths = firsts[used + 1] - firsts[used]
        shifts = lengths.cumsum(0) - lengths - firsts[used]
        joined = Rows.joined([files.rows(*matrices[at]) for at in used.tolist()])
        found.append(joined.picked(wanted + shifts[places]))
    return found
