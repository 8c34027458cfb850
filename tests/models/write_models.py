"""Saves one layer of SmolLM2 with each real writer, beside the weights that the writer decodes."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
Weights = dict[str, torch.Tensor]


def small_model() -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, dtype=torch.float32, num_hidden_layers=1
    )
    model.resize_token_embeddings(256)
    return model


def linears(model: Any) -> list[tuple[str, Any]]:
    return [(name, it) for name, it in model.named_modules() if name.endswith("_proj")]


def bitsandbytes(source: Path, folder: Path, **settings: Any) -> Weights:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    config = transformers.BitsAndBytesConfig(**settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    model.save_pretrained(folder)
    return {
        name: dequantize_bnb_weight(it.weight, getattr(it, "state", None))
        for name, it in linears(model)
    }


def torchao(source: Path, folder: Path, config: Any) -> Weights:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        quantization_config=transformers.TorchAoConfig(config),
        dtype=torch.float32,
        device_map="cpu",
    )
    model.save_pretrained(folder)
    return {name: it.weight.dequantize() for name, it in linears(model)}


def compressed_tensors(source: Path, folder: Path, groups: dict[str, Any]) -> Weights:
    """`groups` has a preset or the arguments for each target."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    schemes = {
        f"group_{index}": q.preset_name_to_scheme(it, [target])
        if isinstance(it, str)
        else q.QuantizationScheme(targets=[target], weights=q.QuantizationArgs(**it))
        for index, (target, it) in enumerate(groups.items())
    }
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups=schemes, ignore=["lm_head"])
    )
    expected = {}
    for name, layer in linears(model):
        arguments, weight = layer.quantization_scheme.weights, layer.weight.data
        (n, k), shape = weight.shape, layer.weight_scale.shape
        rows, columns = arguments.block_structure or (n // shape[0], k // shape[1:].numel())
        padded = torch.nn.functional.pad(weight, (0, -k % columns, 0, -n % rows))
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        overall = None
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        scale, zero = calculate_qparams(
            blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, overall
        )
        layer.weight_scale.data = scale.reshape(shape)
        layer.weight_zero_point.data = zero.reshape(shape)
        expected[name] = q.fake_quantize(
            weight, layer.weight_scale, layer.weight_zero_point, arguments, global_scale=overall
        )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    return expected


def mlx(source: Path, folder: Path, **settings: Any) -> Weights:
    import mlx.core as mx
    import mlx_lm
    import numpy as np

    mlx_lm.convert(str(source), str(folder), quantize=True, dtype="float32", **settings)
    expected = {}
    for name, it in mlx_lm.load(str(folder))[0].named_modules():
        if hasattr(it, "scales"):
            tensors = (it.weight, it.scales, it.get("biases"))
            values = mx.dequantize(*tensors, it.group_size, it.bits, it.mode, dtype=mx.float32)
            expected[name] = torch.from_numpy(np.array(values))
    return expected


def gguf(source: Path, folder: Path) -> Weights:
    from gguf import GGMLQuantizationType, GGUFWriter, quants

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    writer, expected = GGUFWriter(folder / "model.gguf", "llama", split_max_tensors=3), {}
    types = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "TQ1_0"]
    for (name, layer), type_name in zip(linears(model), types, strict=True):
        kind = GGMLQuantizationType[type_name]
        blocks = quants.quantize(layer.weight.data.numpy(), kind)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=kind)
        expected[name] = torch.from_numpy(quants.dequantize(blocks, kind))
    folder.mkdir()
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return expected


def cases() -> dict[str, Callable[[Path, Path], Weights]]:
    from functools import partial

    from torchao import quantization as ao
    from torchao.prototype import mx_formats

    def packed(bits: int, **more: Any) -> dict[str, Any]:
        return {"num_bits": bits, "strategy": "group", "group_size": 64, **more}

    def mixed(path: str, *_: Any) -> dict[str, Any]:
        return {"bits": 8, "group_size": 32} if "mlp" in path else {"bits": 4, "group_size": 64}

    groups = {
        name.lower(): {"Linear": name}
        for name in ["W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16"]
    }
    all_groups: dict[str, dict[str, Any]] = {
        **groups,
        "int3_zeros": {"Linear": packed(3, symmetric=False)},
        "int4": {"Linear": packed(4)},
        "int7": {"Linear": packed(7)},
        "int8_rows": {"Linear": {"num_bits": 8, "strategy": "channel"}},
        "mixed": {"re:.*mlp.*": packed(4, group_size=32), "re:.*attn.*": packed(8)},
    }
    configs = {
        "fp8": ao.Float8WeightOnlyConfig(),
        "int8": ao.Int8WeightOnlyConfig(),
        "intx": ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ao.MappingType.ASYMMETRIC),
        "nvfp4": mx_formats.NVFP4WeightOnlyConfig(),
    }
    return {
        "gguf": gguf,
        "bnb_int8": partial(bitsandbytes, load_in_8bit=True),
        "bnb_fp4": partial(bitsandbytes, load_in_4bit=True),
        "bnb_nf4_nested": partial(
            bitsandbytes,
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_quant_storage="bfloat16",
        ),
        **{f"mlx_{bits}": partial(mlx, q_bits=bits) for bits in (3, 4, 8)},
        **{f"mlx_{mode}": partial(mlx, q_mode=mode) for mode in ("mxfp4", "nvfp4", "mxfp8")},
        "mlx_mixed": partial(mlx, quant_predicate=mixed),
        **{f"ct_{name}": partial(compressed_tensors, groups=it) for name, it in all_groups.items()},
        **{f"torchao_{name}": partial(torchao, config=it) for name, it in configs.items()},
    }


def main(out: Path) -> None:
    source = out / "floats"
    model = small_model()
    model.save_pretrained(source)
    transformers.AutoTokenizer.from_pretrained(NAME).save_pretrained(source)
    for name, write in cases().items():
        weights = write(source, out / name)
        named = {f"{key}.weight": it.detach().float().contiguous() for key, it in weights.items()}
        save_file(named, out / f"{name}.expected.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
