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
from .._quantized import dequantize
from ._files import Files
from ._linear import Activations, Linear, is_plain_linear, is_transposed
from ._quantize import replace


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

    A linear layer that is quantized there becomes a `Linear` with the very same weights. All else,
    embeddings included, is decoded to floats. Parameters on the meta device come to the CPU. If a
    name is missing or a shape differs, the model is left as it was.
    """
    files = Files(path, model)
    sources = _sources(model, files)
    used = {key for _, _, key in sources}
    if unused := [name for name in files.matrices() if name not in used]:
        message = f"the model has no place for {len(unused)} matrices, such as {unused[0]}"
        warnings.warn(message, stacklevel=2)
    for key in sorted(used):
        if key.endswith("weight") and (bias := files.bias(key)) and bias not in used:
            raise ValueError(f"the model has no place for {bias}; does it have the right config?")

    is_kept = {
        (module, key)
        for module, name, key in sources
        if name == "weight" and is_plain_linear(module) and files.is_quantized(key)
    }
    # Parameters that are tied stay so.
    loaded: dict[tuple[int, str], Tensor] = {}
    identities = [id(getattr(module, name)) for module, name, _ in sources]
    for (module, name, key), identity in zip(sources, identities, strict=True):
        if (module, key) not in is_kept:
            if (identity, key) not in loaded:
                loaded[identity, key] = _floats(files, module, name, key)
            setattr(module, name, loaded[identity, key])
    while sources:
        layer, _, key = sources.pop()
        if (layer, key) in is_kept:
            is_kept.remove((layer, key))
            device, dtype = _device(layer.weight), layer.weight.dtype
            quantized = files.quantized(key)
            ours = Linear(
                quantized, layer.bias, activations=activations, device=device, dtype=dtype
            )
            replace(model, layer, ours.train(layer.training))


def _sources(model: nn.Module, files: Files) -> list[tuple[Any, str, str]]:
    """Each module, the name of a tensor in it, and the key in the files. Shapes are checked."""
    if any(isinstance(module, Linear) for module in model.modules()):
        raise ValueError("the model is quantized already; load into one of floats")
    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = model.state_dict(keep_vars=True)
    keys = {name: files.find(name) for name in tensors}
    tied = {id(tensors[name]): key for name, key in keys.items() if key is not None}
    sources = []
    for name, tensor in tensors.items():
        key = keys[name] or tied.get(id(tensor))
        if key is None and name not in parameters:
            continue
        if key is None:
            reasons = [files.reasons[it] for it in files.spellings(name) if it in files.reasons]
            why = f"cannot be read: {reasons[0]}" if reasons else "is not in the files"
            raise ValueError(f"{name} {why}")
        owner, _, last = name.rpartition(".")
        module, shape = model.get_submodule(owner), files.shape(key)
        wanted = tuple((tensor.mT if _is_turned(files, module, key) else tensor).shape)
        if shape != wanted:
            raise ValueError(f"{key} has the shape {list(shape)}, but {name} needs {list(wanted)}")
        sources.append((module, last, key))
    return sources


def _is_turned(files: Files, module: nn.Module, key: str) -> bool:
    is_stack = getattr(module, "is_transposed", False) and len(files.shape(key)) == 3
    return (is_stack or (is_transposed(module) and key.endswith("weight"))) and files.has_rows(key)


def _floats(files: Files, module: nn.Module, name: str, key: str) -> Tensor:
    old = getattr(module, name)
    values = dequantize(files.quantized(key)) if files.is_quantized(key) else files.values(key)
    values = values.mT if _is_turned(files, module, key) else values
    values = values.to(_device(old), old.dtype).contiguous()
    return nn.Parameter(values, old.requires_grad) if isinstance(old, nn.Parameter) else values


def _device(tensor: Tensor) -> torch.device:
    return torch.device("cpu") if tensor.is_meta else tensor.device
