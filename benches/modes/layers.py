"""Writes the weights of some of SmolLM2's linear layers, and what enters them on a real text.

Usage: layers.py OUT.safetensors. Needs torch and transformers, which fetches the model.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCKS = {"3", "15", "27"}
TOKENS = 128


def keep(
    tensors: dict[str, torch.Tensor], name: str, layer: torch.nn.Linear, x: tuple[torch.Tensor]
) -> None:
    tensors[f"{name}.x"] = x[0][0].clone()
    tensors[f"{name}.w"] = layer.weight.detach().clone()


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tensors: dict[str, torch.Tensor] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and BLOCKS & set(name.split(".")):
            layer.register_forward_pre_hook(partial(keep, tensors, name))
    text = " ".join((Path(__file__).parents[2] / "LICENSE-MIT").read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    save_file(tensors, sys.argv[1])


if __name__ == "__main__":
    main()
