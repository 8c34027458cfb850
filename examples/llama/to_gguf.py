#!/usr/bin/env python3
"""Writes a SmolLM2 model as a GGUF file, with its bf16 weights unchanged.

usage: to_gguf.py FOLDER MODEL.gguf      Needs the packages `gguf` and `safetensors`.
"""

import json
import sys
from pathlib import Path

import numpy as np
from gguf import MODEL_ARCH, GGMLQuantizationType, GGUFWriter, get_tensor_name_map
from safetensors import deserialize


def add_sizes(file: GGUFWriter, config: dict) -> None:
    file.add_block_count(config["num_hidden_layers"])
    file.add_context_length(config["max_position_embeddings"])
    file.add_embedding_length(config["hidden_size"])
    file.add_feed_forward_length(config["intermediate_size"])
    file.add_head_count(config["num_attention_heads"])
    file.add_head_count_kv(config["num_key_value_heads"])
    file.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    file.add_rope_freq_base(config["rope_theta"])
    file.add_layer_norm_rms_eps(config["rms_norm_eps"])
    file.add_eos_token_id(config["eos_token_id"])


def add_tokenizer(file: GGUFWriter, model: dict) -> None:
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(model["vocab"], key=model["vocab"].get))
    file.add_token_merges([it if isinstance(it, str) else " ".join(it) for it in model["merges"]])
    file.add_add_bos_token(False)


def add_weights(file: GGUFWriter, config: dict, contents: bytes) -> None:
    names = get_tensor_name_map(MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head = config["hidden_size"] // config["num_attention_heads"]
    for source, tensor in sorted(deserialize(contents)):
        name = names.get_name(source, try_suffixes=[".weight"])
        if name is None or tensor["dtype"] != "BF16":
            raise SystemExit(f"{source} is not one of a Llama's weights in bf16")
        bits = np.frombuffer(tensor["data"], np.uint16).reshape(tensor["shape"])
        if ".attn_q." in name or ".attn_k." in name:
            # Transformers rotates a head's two halves against each other, and GGUF its neighbours.
            bits = bits.reshape(-1, 2, head // 2, bits.shape[1]).swapaxes(1, 2).reshape(bits.shape)
        if bits.ndim == 1:
            file.add_tensor(name, (bits.astype(np.uint32) << 16).view(np.float32))
        else:
            file.add_tensor(name, bits, raw_dtype=GGMLQuantizationType.BF16)


def main() -> None:
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    folder, file = Path(sys.argv[1]), GGUFWriter(sys.argv[2], "llama")
    try:
        config = json.loads((folder / "config.json").read_bytes())
        add_sizes(file, config)
        add_tokenizer(file, json.loads((folder / "tokenizer.json").read_bytes())["model"])
        add_weights(file, config, (folder / "model.safetensors").read_bytes())
    except (OSError, KeyError, ValueError) as error:
        raise SystemExit(f"{folder} does not hold a SmolLM2 model: {error}") from None
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


if __name__ == "__main__":
    main()
