#!/usr/bin/env python3
"""Writes tiny/, a Llama with random weights that MLX quantized, and Transformers' logits for it.

usage: make_checkpoint.py      Needs the packages `mlx`, `torch` and `transformers`.
"""

from pathlib import Path

import mlx.core as mx
import numpy as np
import torch
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM

HERE = Path(__file__).parent
FOLDER = HERE / "tiny"
GROUP, BITS, PREDICTIONS = 32, 4, 24


def train_tokenizer(text: str) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    digits = pre_tokenizers.Digits(individual_digits=True)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, words])
    trainer = trainers.BpeTrainer(vocab_size=90, special_tokens=["<|endoftext|>"])
    tokenizer.train_from_iterator([text], trainer)
    return tokenizer


def fill(model: LlamaForCausalLM) -> dict[str, np.ndarray]:
    """Gives the model random weights, and returns the tensors that stand for them."""
    rng, tensors = np.random.default_rng(0), {}
    for name, parameter in model.named_parameters():
        shape, module = parameter.shape, name.removesuffix(".weight")
        if len(shape) == 1:
            values = tensors[name] = rng.uniform(0.5, 1.5, shape).astype(np.float16)
        else:
            values = tensors[name] = rng.normal(0, 2 * shape[1] ** -0.5, shape).astype(np.float16)
        # One kind of matrix stays as floats.
        if len(shape) == 2 and "v_proj" not in name:
            codes, *factors = mx.quantize(mx.array(values), GROUP, BITS)
            tensors[name] = np.array(codes)
            tensors[f"{module}.scales"], tensors[f"{module}.biases"] = map(np.array, factors)
            exact = [factor.astype(mx.float32) for factor in factors]
            values = np.array(mx.dequantize(codes, *exact, GROUP, BITS))
        parameter.data = torch.from_numpy(values).float()
    return tensors


def main() -> None:
    text = (HERE / "text.txt").read_text().rstrip()
    tokenizer = train_tokenizer(text)
    config = LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=96,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=160,
        rope_parameters={"rope_type": "default", "rope_theta": 100.0},
        rms_norm_eps=0.1,
        tie_word_embeddings=True,
        eos_token_id=0,
        quantization={"group_size": GROUP, "bits": BITS},
    )
    model = LlamaForCausalLM(config)
    config.save_pretrained(FOLDER)
    tokenizer.save(str(FOLDER / "tokenizer.json"), pretty=False)
    save_file(fill(model), FOLDER / "model.safetensors", {"format": "mlx"})
    tokens = tokenizer.encode(text).ids
    logits = model(torch.tensor([tokens])).logits[0, -PREDICTIONS:].detach().numpy()
    save_file(
        {"tokens": np.array(tokens, np.uint32), "logits": logits}, HERE / "transformers.safetensors"
    )
    print(f"{len(tokens)} tokens")


if __name__ == "__main__":
    main()
