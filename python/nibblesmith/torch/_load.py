"""Loads a quantized file or checkpoint into a Transformers model."""

from __future__ import annotations

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from . import _experts, _sources
from ._files import Files
from ._linear import Activations, Linear, is_plain_linear, is_transposed
from ._quantize import keep_names, replacer
from ._sources import Source


def load(
    path: str | os.PathLike[str],
    config: Any = None,
    *,
    dtype: torch.dtype = torch.float32,
    activations: Activations = "i8",
) -> Any:
    """A causal language model of Transformers, with the weights of a GGUF or safetensors model.

    Its linear layers never take the memory of floats. `config` is a configuration of Transformers;
    by default it is the one beside safetensors files, or what Transformers makes of a GGUF file.
    """
    import transformers

    path = Path(path)
    # Transformers would take a missing path for a name on its hub.
    path.stat()
    folder = path if path.is_dir() else path.parent
    if config is None:
        files = _native.Model(path)
        if files.scales_rope():
            raise ValueError(f"{path} scales RoPE, which Transformers drops; pass its `config`")
        if files.architecture == "llama" and files.integer("llama.expert_count"):
            raise ValueError(
                f"{path} has experts, which Transformers drops; pass Mixtral's `config`"
            )
        is_gguf = files.architecture is not None
        first = min(path.glob("*.gguf")) if is_gguf and path.is_dir() else path
        options = {"gguf_file": first.name} if is_gguf else {}
        config = transformers.AutoConfig.from_pretrained(folder, **options)
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)

    def without_values(module: nn.Module, name: str, parameter: Tensor | None) -> Tensor | None:
        if parameter is None or parameter.is_meta:
            return parameter
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    # Buffers keep their values, since files lack those that are calculated.
    with nn.modules.module.register_module_parameter_registration_hook(without_values):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    load_(model, path, activations=activations)
    if path.suffix != ".gguf" and (folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model.eval()


def load_(
    model: nn.Module, path: str | os.PathLike[str], *, activations: Activations = "i8"
) -> None:
    """Gives `model` all its weights from a GGUF or safetensors model, in whatever format.

    A linear layer or an expert that is quantized there keeps the very same weights. All else,
    embeddings included, is decoded to floats. Parameters on the meta device come to the CPU. If a
    name is missing or a shape differs, the model is left as it was.
    """
    files = Files(path, model)
    sources = _plan(model, files)
    used = {key for _, _, source in sources for key in source.keys}
    if unused := [name for name in files.matrices() if name not in used]:
        message = f"the model has no place for {len(unused)} matrices, such as {unused[0]}"
        warnings.warn(message, stacklevel=2)
    for key in sorted(used):
        if key.endswith("weight") and (bias := files.bias(key)) and bias not in used:
            raise ValueError(f"the model has no place for {bias}; does it have the right config?")

    # Parameters that are tied stay so.
    loaded: dict[tuple[int, Source], Tensor] = {}
    olds = [getattr(module, name) for module, name, _ in sources]
    kept = []
    for (module, name, source), old in zip(sources, olds, strict=True):
        is_layer = name == "weight" and is_plain_linear(module)
        is_stack = _experts.stacked_rows(module, name) is not None
        is_turned = _is_transposed(module, name) and not source.has_rows
        if (is_layer or is_stack) and not is_turned and (rows := source.rows()):
            kept.append((module, name, is_stack, rows))
        else:
            if (id(old), source) not in loaded:
                loaded[id(old), source] = _floats(module, name, source)
            setattr(module, name, loaded[id(old), source])
    del sources, olds
    # Layers go last, since they copy their bias, and a conversion may ask for the old ones' shapes.
    replace = replacer(model)
    while kept:
        module, name, is_stack, rows = kept.pop()
        old = getattr(module, name)
        options = {"activations": activations, "device": _device(old), "dtype": old.dtype}
        if is_stack:
            layers = [expert.layer(None, **options) for expert in rows]
            _experts.put(module, name, _experts.Experts(layers, _is_transposed(module, name)))
            keep_names(model)
        else:
            replace(module, rows[0].layer(module.bias, **options).train(module.training))


def _plan(model: nn.Module, files: Files) -> list[tuple[Any, str, Source]]:
    """Each module, the name of a tensor in it, and its source. Shapes are checked."""
    if any(isinstance(module, Linear) for module in model.modules()):
        raise ValueError("the model is quantized already; load into one of floats")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = model.state_dict(keep_vars=True)
    found = _sources.find(model, files, tensors.keys())
    tied = {id(tensors[name]): it for name, it in found.items() if name in tensors}
    sources = {}
    for name, tensor in tensors.items():
        source = found.get(name) or tied.get(id(tensor))
        if source is None and name not in parameters:
            continue
        if source is None:
            raise ValueError(f"{name} {_why_missing(files, name)}")
        owner, _, last = name.rpartition(".")
        module = model.get_submodule(owner)
        if source.has_rows and (rows := _experts.stacked_rows(module, last)) is not None:
            tensor = rows
        elif source.has_rows and _is_transposed(module, last):
            tensor = tensor.mT
        if source.shape != tensor.shape:
            first, others = source.keys[0], len(source.keys) - 1
            what = f"{first} with {others} others" if others else first
            shape, wanted = list(source.shape), list(tensor.shape)
            raise ValueError(f"{what} has the shape {shape}, but {name} needs {wanted}")
        sources[module, last] = source
    return [(module, name, source) for (module, name), source in sources.items()]


def _why_missing(files: Files, name: str) -> str:
    if reasons := [files.reasons[it] for it in files.spellings(name) if it in files.reasons]:
        return f"cannot be read: {reasons[0]}"
    for other, reason in files.reasons.items():
        return f"is not in the files, where {other} cannot be read: {reason}"
    return "is not in the files"


def _is_transposed(module: nn.Module, name: str) -> bool:
    if _experts.stacked_rows(module, name) is not None:
        return _experts.is_transposed(module, name)
    return is_transposed(module) and name == "weight"


def _floats(module: nn.Module, name: str, source: Source) -> Tensor:
    old, values = getattr(module, name), source.values()
    values = values.mT if source.has_rows and _is_transposed(module, name) else values
    values = values.to(_device(old), old.dtype).contiguous().view(old.shape)
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device
