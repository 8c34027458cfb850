#!/usr/bin/env python3
"""Writes tiny.gguf, a Llama with random weights, and notes what llama.cpp makes of text.txt with it.

usage: make_model.py PATH/TO/llama-perplexity      Needs the package `gguf`.
"""

import re
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFWriter, quantize

HERE = Path(__file__).parent
LAYERS, WIDTH, FEED_FORWARD, HEADS, KEYS, MERGES, WINDOW = 2, 64, 96, 4, 2, 60, 40


def letter(byte: int) -> str:
    """How GPT-2 spells a byte."""
    hidden = [*range(33), *range(127, 161), 173]
    return chr(256 + hidden.index(byte)) if byte in hidden else chr(byte)


def vocabulary(text: bytes) -> tuple[list[str], list[str]]:
    """Tokens and merges. Some merges cross words, so that wrong words give wrong tokens."""
    parts, merges = [letter(byte) for byte in text], []
    tokens = sorted(set(parts))
    for _ in range(MERGES):
        counts = Counter(pair for pair in pairwise(parts) if "".join(pair) not in tokens)
        (a, b), _ = counts.most_common(1)[0]
        tokens.append(a + b)
        merges.append(f"{a} {b}")
        joined = " ".join(parts)
        parts = re.sub(rf"(?<!\S){re.escape(merges[-1])}(?!\S)", a + b, joined).split(" ")
    return ["<|endoftext|>", *tokens], merges


def write(path: Path, tokens: list[str], merges: list[str]) -> None:
    file, rng = GGUFWriter(path, "llama"), np.random.default_rng(0)
    file.add_block_count(LAYERS)
    file.add_context_length(2 * WINDOW)
    file.add_embedding_length(WIDTH)
    file.add_feed_forward_length(FEED_FORWARD)
    file.add_head_count(HEADS)
    file.add_head_count_kv(KEYS)
    file.add_rope_dimension_count(WIDTH // HEADS)
    file.add_rope_freq_base(100.0)
    file.add_layer_norm_rms_eps(0.1)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_merges(merges)
    file.add_bos_token_id(0)
    file.add_eos_token_id(0)
    file.add_add_bos_token(False)

    def matrix(name: str, n: int, k: int, stored: Type, gain: float = 1) -> None:
        weights = rng.normal(0, gain * k**-0.5, (n, k)).astype(np.float32)
        file.add_tensor(f"{name}.weight", quantize(weights, stored), raw_dtype=stored)

    def norm(name: str) -> None:
        file.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, WIDTH).astype(np.float32))

    matrix("token_embd", len(tokens), WIDTH, Type.Q8_0, 4)
    for layer in range(LAYERS):
        norm(f"blk.{layer}.attn_norm")
        matrix(f"blk.{layer}.attn_q", WIDTH, WIDTH, Type.Q4_0, 2)
        matrix(f"blk.{layer}.attn_k", WIDTH // HEADS * KEYS, WIDTH, Type.Q4_0)
        matrix(f"blk.{layer}.attn_v", WIDTH // HEADS * KEYS, WIDTH, Type.F16)
        matrix(f"blk.{layer}.attn_output", WIDTH, WIDTH, Type.Q4_0, 2)
        norm(f"blk.{layer}.ffn_norm")
        matrix(f"blk.{layer}.ffn_gate", FEED_FORWARD, WIDTH, Type.Q4_0)
        matrix(f"blk.{layer}.ffn_up", FEED_FORWARD, WIDTH, Type.Q4_0)
        matrix(f"blk.{layer}.ffn_down", WIDTH, FEED_FORWARD, Type.Q4_0)
    norm("output_norm")
    matrix("output", len(tokens), WIDTH, Type.Q8_0, 2)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def main() -> None:
    if len(sys.argv) != 2:
        raise SystemExit(__doc__)
    model, text = HERE / "tiny.gguf", HERE / "text.txt"
    write(model, *vocabulary(text.read_bytes()))
    command = [sys.argv[1], "-m", str(model), "-f", str(text), "-c", str(WINDOW)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (perplexity,) = re.findall(r"PPL = ([\d.]+)", done.stdout + done.stderr)
    (HERE / "perplexity.txt").write_text(f"{perplexity}\n")


if __name__ == "__main__":
    main()
