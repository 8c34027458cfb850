"""Measures what each matrix of a language model sees, and how much its errors matter.

`nibblesmith quantize --calibration` reads the file that `save` writes.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

KEY = "nibblesmith.calibration"
# A sensitivity is one number, so it needs far fewer tokens than a Hessian.
SENSITIVITY_TOKENS = 2048

Batch: TypeAlias = Tensor | Mapping[str, Any]
"""A model's one input, such as token ids, or its keyword arguments."""


@dataclass
class Statistics:
    """Errors `e` in a matrix's rows cost `sensitivity * sum(e @ hessian @ e)` nats a token."""

    hessian: Tensor
    """The mean of `outer(x, x)` over the inputs: `[K, K]`, or `[K]` if it is diagonal."""
    sensitivity: float | None


class _Probe:
    """Sums over the inputs and the output gradients of one layer."""

    def __init__(self, layer: nn.Module, weight: Tensor) -> None:
        self.is_lookup = isinstance(layer, nn.Embedding)
        # GPT-2's Conv1D keeps its weights as [K, N].
        rows = weight.detach().T if type(layer).__name__ == "Conv1D" else weight.detach()
        squares = rows.float().square().sum(1)
        self.row_shares = squares / squares.sum().clamp_min(torch.finfo(torch.float32).tiny)
        self.k = rows.shape[1]
        self.source = self  # The probe that sums this layer's input, which others may share.
        self.hessian: Tensor | None = None
        self.inputs = 0
        self.gradients = 0.0

    def add_input(self, x: Tensor) -> None:
        x = x.detach().reshape(-1, self.k).float()
        if self.hessian is None:
            self.hessian = x.new_zeros(self.k, self.k)
        self.hessian.addmm_(x.T, x)
        self.inputs += len(x)

    def add_gradient(self, x: Tensor, gradient: Tensor) -> None:
        squares = gradient.float().square().reshape(-1, gradient.shape[-1])
        if self.is_lookup:
            tokens = x.expand(gradient.shape[:-1]).reshape(-1)
            self.gradients += float(squares.mean(1) @ self.row_shares[tokens])
        else:
            self.gradients += float(squares.sum(0) @ self.row_shares)


def collect(
    model: nn.Module,
    batches: Iterable[Batch],
    sensitivities: bool = True,
    names: Collection[str] | None = None,
) -> dict[str, Statistics]:
    """Runs `batches` through `model`. The keys are the names of its weights, or only `names`.

    Layers with one input share a Hessian. All Hessians are held at once, on the model's device.
    """
    kinds = (nn.Linear, nn.Embedding)
    layers: dict[str, Any] = {
        f"{name}.weight": layer
        for name, layer in model.named_modules()
        if isinstance(layer, kinds) or type(layer).__name__ == "Conv1D"
    }
    if names is not None:
        wanted = {id(layer.weight) for name, layer in layers.items() if name in names}
        layers = {name: layer for name, layer in layers.items() if id(layer.weight) in wanted}
    probes = {name: _Probe(layer, layer.weight) for name, layer in layers.items()}
    tokens = _run(model, {layers[name]: it for name, it in probes.items()}, batches, sensitivities)

    for probe in probes.values():
        if probe.hessian is not None:
            probe.hessian /= max(probe.inputs, 1)
    users: dict[int, list[str]] = {}
    for name, probe in probes.items():
        if probe.is_lookup or probe.source.hessian is not None:
            users.setdefault(id(layers[name].weight), []).append(name)
    found = {}
    for tied in users.values():
        shared = _combine([probes[name] for name in tied], tokens)
        found.update(dict.fromkeys(tied, shared))
    return found


def _run(
    model: nn.Module,
    probes: dict[nn.Module, _Probe],
    batches: Iterable[Batch],
    sensitivities: bool,
) -> int:
    """Fills the probes, and returns the number of tokens whose gradients they have."""
    last: list[tuple[Tensor, _Probe]] = []
    mask: Tensor | None = None

    def unpadded(values: Tensor) -> Tensor:
        """`values` has a row for each position of the batch, unless its shape says otherwise."""
        return values if mask is None or values.shape[:-1] != mask.shape else values[mask]

    def hook(layer: nn.Module, inputs: tuple[Tensor, ...], y: Tensor) -> None:
        probe, x = probes[layer], inputs[0]
        if not probe.is_lookup:
            if last and last[0][0] is x and probe.hessian is None:
                probe.source = last[0][1]
            else:
                probe.add_input(unpadded(x))
                last[:] = [(x, probe)]
        if torch.is_grad_enabled():
            y.requires_grad_().register_hook(lambda gradient: probe.add_gradient(x, gradient))

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    modes = [(module, module.training) for module in model.modules()]
    handles = [layer.register_forward_hook(hook) for layer in probes]
    device = next(model.parameters()).device
    random, tokens, is_empty = torch.Generator(device).manual_seed(0), 0, True
    try:
        model.eval().requires_grad_(False)
        for batch in batches:
            is_empty = False
            given = None if isinstance(batch, Tensor) else batch.get("attention_mask")
            mask = None if given is None else given.to(device, torch.bool)
            with torch.set_grad_enabled(sensitivities and tokens < SENSITIVITY_TOKENS):
                output = _call(model, batch, device)
                if torch.is_grad_enabled():
                    # With labels that the model itself draws, squared gradients give the Fisher
                    # information, which is the curvature of the KL divergence.
                    logits = unpadded(getattr(output, "logits", output)).float().flatten(0, -2)
                    labels = torch.multinomial(logits.detach().softmax(1), 1, generator=random)
                    loss = nn.functional.cross_entropy(logits, labels[:, 0], reduction="sum")
                    torch.autograd.backward(loss)
                    tokens += len(logits)
            last.clear()
    finally:
        for handle in handles:
            handle.remove()
        for parameter in trained:
            parameter.requires_grad_()
        for module, mode in modes:
            module.training = mode
    if is_empty:
        raise ValueError("the calibration has no batches")
    return tokens


def _call(model: nn.Module, batch: Batch, device: torch.device) -> Any:
    if isinstance(batch, Tensor):
        return model(batch.to(device))
    return model(**{key: it.to(device) if torch.is_tensor(it) else it for key, it in batch.items()})


def _combine(probes: list[_Probe], tokens: int) -> Statistics:
    """For the layers that use one matrix, such as an embedding and the head that is tied to it."""
    shares = [0.5 * probe.gradients / tokens if tokens else 1.0 for probe in probes]
    total = sum(shares)
    sensitivity = total if tokens else None
    hessians = [probe.source.hessian for probe in probes]
    full = [hessian for hessian in hessians if hessian is not None]
    if not full:
        return Statistics(torch.ones(probes[0].k), sensitivity)
    if len(probes) == 1 or total == 0:
        return Statistics(full[0], sensitivity)
    combined = torch.zeros_like(full[0])
    for hessian, share in zip(hessians, shares, strict=True):
        if hessian is None:
            combined.diagonal().add_(share / total)
        else:
            combined.add_(hessian, alpha=share / total)
    return Statistics(combined, sensitivity)


def save(statistics: dict[str, Statistics], model: Any, path: str | os.PathLike[str]) -> None:
    """Writes a GGUF file, with each matrix under its name in Transformers and in llama.cpp."""
    import gguf

    config, path = model.config, Path(path)
    architectures = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    # llama.cpp drops the underscores, and converts the many variants of Llama to `llama`.
    kind = architectures.get(config.model_type.replace("_", ""), gguf.MODEL_ARCH.LLAMA)
    mapping = gguf.get_tensor_name_map(kind, config.get_text_config().num_hidden_layers)
    entries = dict(statistics)
    for name, found in statistics.items():
        entries.setdefault(mapping.get_name(name, try_suffixes=[".weight"]) or name, found)

    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".nibblesmith-") as folder:
        draft = Path(folder, path.name)
        writer, stored = gguf.GGUFWriter(draft, "calibration"), dict[int, str]()
        for found in entries.values():
            if id(found.hessian) not in stored:
                stored[id(found.hessian)] = f"hessian.{len(stored)}"
                writer.add_tensor(stored[id(found.hessian)], found.hessian.cpu().numpy())
        writer.add_string("general.type", KEY)
        writer.add_array(f"{KEY}.names", list(entries))
        writer.add_array(f"{KEY}.hessians", [stored[id(it.hessian)] for it in entries.values()])
        sensitivities = [found.sensitivity for found in entries.values()]
        if None not in sensitivities:
            writer.add_array(f"{KEY}.sensitivities", sensitivities)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        draft.replace(path)


def main(argv: Sequence[str] | None = None) -> None:
    """The command that calibrates a Transformers model on a text."""
    parser = argparse.ArgumentParser(description="Writes a file for `quantize --calibration`.")
    parser.add_argument("model", help="a model's folder, or its name on the Hugging Face hub")
    parser.add_argument("--text", type=Path, required=True, help="a UTF-8 text file")
    parser.add_argument("--out", type=Path, required=True, help="the GGUF file to write")
    parser.add_argument("--tokens", type=int, default=65536, help="the most tokens to run")
    parser.add_argument("--context", type=int, default=512, help="the tokens of one sequence")
    parser.add_argument("--device", default="cpu", help="where to run, such as cuda")
    arguments = parser.parse_args(argv)
    if min(arguments.tokens, arguments.context) < 1:
        parser.error("--tokens and --context are at least 1")
    if not arguments.out.parent.is_dir():
        parser.error(f"there is no folder {arguments.out.parent}")
    try:
        text = arguments.text.read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text}: {error}")

    import transformers

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(arguments.model)
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[:, : arguments.tokens]
    if ids.numel() == 0:
        parser.error(f"{arguments.text} has no text")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32
    )
    batches = ids.split(arguments.context, dim=1)
    save(collect(model.to(arguments.device), batches), model, arguments.out)
    print(f"wrote {arguments.out}, from {ids.numel()} tokens")


if __name__ == "__main__":
    main()
