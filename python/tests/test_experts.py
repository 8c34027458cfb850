"""Mixtures of experts, and other models whose tensors Transformers converts when it loads them."""

import copy
from pathlib import Path
from typing import Any

import gguf
import pytest
import safetensors.torch
import torch
import transformers
from common import IDS, command, error, logits, tiny, write_gguf

from nibblesmith.torch import Experts, Joined, Linear, _operator, evaluate, load, load_, quantize_

COUNTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Each multiplies by its stacks in another way.
MIXTURES: dict[str, dict[str, Any]] = {
    "mixtral": COUNTS,
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "gpt_oss": COUNTS,
    # Its file also has the three projections of attention as one.
    "sarvam_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "pad_token_id": 0,
    },
    "llama4_text": COUNTS | {"intermediate_size_mlp": 64},
    "jetmoe": COUNTS | {"kv_channels": 16},
}


def mixture(architecture: str) -> Any:
    if architecture != "dbrx":
        return tiny(architecture, intermediate_size=64, **MIXTURES[architecture])
    config: Any = transformers.DbrxConfig(
        d_model=64,
        n_heads=4,
        n_layers=2,
        vocab_size=96,
        initializer_range=0.1,
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        ffn_config={"ffn_hidden_size": 64, "moe_num_experts": 4, "moe_top_k": 2},
    )
    return transformers.DbrxForCausalLM(config).eval()


def stacks(model: Any) -> list[Experts]:
    return [module for module in model.modules() if isinstance(module, Experts)]


def only_experts(_: str, layer: torch.nn.Module) -> bool:
    return isinstance(layer, Experts)


def forbid_decoding(monkeypatch: Any) -> None:
    monkeypatch.setattr(_operator, "dequantize", lambda *_: pytest.fail("weights were decoded"))


@pytest.mark.parametrize("architecture", ["mixtral", "gpt_oss", "llama4_text", "jetmoe", "dbrx"])
def test_experts_are_quantized_run_without_decoding_and_are_saved(
    architecture: str, tmp_path: Path, monkeypatch: Any
) -> None:
    original = mixture(architecture)
    model = copy.deepcopy(original)
    chosen = quantize_(model, "q8_0", calibration=[IDS], activations="f32")
    layers = [layer for stack in stacks(model) for layer in stack.children()]
    assert len(layers) >= 16 and all(isinstance(layer, Linear) for layer in layers)
    assert all(it.ndim < 3 for it in model.parameters()) and not any(
        "router" in it for it in chosen
    )
    forbid_decoding(monkeypatch)
    # A few tokens may meet another expert now.
    rows = map(error, logits(model)[0], logits(original)[0])
    assert 0 < sorted(rows)[24] < 0.03
    assert model.generate(IDS[:1, :4], min_new_tokens=2, max_new_tokens=2).shape == (1, 6)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(load(tmp_path, model.config, activations="f32")), logits(model))


def test_each_expert_is_calibrated_on_its_own_tokens() -> None:
    original = mixture("mixtral")
    plain, fed = copy.deepcopy(original), copy.deepcopy(original)
    chosen = quantize_(plain, "q4_0", select=only_experts)
    assert len(chosen) == 16 and "model.layers.1.mlp.experts.down_proj.3" in chosen
    quantize_(fed, "q4_0", calibration=[torch.randint(96, (32, 48))], select=only_experts)
    without, with_it = (evaluate(it, original, [IDS]).kl_divergence for it in (plain, fed))
    assert 0 < with_it < 0.9 * without
    quantize_(original, "q4_0", select=lambda name, it: "self_attn" in name or it.in_features > 64)
    assert not stacks(original)


def test_experts_pass_gradients_compile_and_serve_any_implementation() -> None:
    model = mixture("mixtral")
    quantize_(model, "q8_0", activations="f32")
    block, x = model.model.layers[0].mlp, torch.randn(1, 9, 64, requires_grad=True)
    y = block(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert error(torch.compile(block, backend="eager")(x), y) < 1e-6
    for implementation in ["grouped_mm", "batched_mm"]:
        model.set_experts_implementation(implementation)
        decoded = block(x)
        assert error(decoded, y) < 1e-5
        assert error(torch.autograd.grad(decoded.sum(), x)[0], gradient) < 1e-5


def decoded_by_transformers(folder: Path, original: Any) -> Any:
    """The model in `small`, with its weights decoded by the command and converted by Transformers."""
    command(folder, "quantize", "small", "--scheme", "f32", "--out", "decoded")
    file = folder / "decoded/model.safetensors"
    tensors = safetensors.torch.load_file(file)
    floats = {name: it.view(torch.float32) for name, it in tensors.items()}
    safetensors.torch.save_file(floats, file, {"format": "pt"})
    return type(original).from_pretrained(folder / "decoded")


@pytest.mark.parametrize(
    "architecture, options, kind",
    [
        ("mixtral", "--scheme q4_0", Linear),
        ("qwen3_moe", "--scheme q8_0", Linear),
        ("sarvam_moe", "--scheme q4_0", Linear),
        ("mixtral", "--scheme gptq:group=32", Joined),
    ],
)
def test_experts_that_a_file_has_one_by_one_are_stacked_and_keep_their_weights(
    architecture: str, options: str, kind: type, tmp_path: Path, monkeypatch: Any
) -> None:
    original = mixture(architecture)
    original.save_pretrained(tmp_path / "floats")
    assert torch.equal(logits(load(tmp_path / "floats")), logits(original))
    command(tmp_path, "quantize", "floats", *options.split(), "--out", "small")
    ours = load(tmp_path / "small", activations="f32")
    assert {type(it) for it in ours.model.layers[1].mlp.experts.gate_up_proj.children()} == {kind}
    ours.save_pretrained(tmp_path / "again")
    again = load(tmp_path / "again", activations="f32")
    forbid_decoding(monkeypatch)
    assert error(logits(ours), logits(decoded_by_transformers(tmp_path, original))) < 1e-5
    assert torch.equal(logits(again), logits(ours))


@pytest.mark.parametrize("architecture", ["gpt_oss", "llama4_text"])
def test_a_stack_that_a_file_has_transposed_stays_quantized(
    architecture: str, tmp_path: Path
) -> None:
    original = mixture(architecture)
    original.save_pretrained(tmp_path / "floats")
    command(tmp_path, "quantize", "floats", "--scheme", "q8_0", "--out", "small")
    ours = load(tmp_path / "small", activations="f32")
    assert len(stacks(ours)) == 4
    assert 0 < sorted(map(error, logits(ours)[0], logits(original)[0]))[24] < 0.05


@pytest.mark.parametrize("scheme", ["q4_0", "awq:group=32"])
def test_a_matrix_that_transformers_splits_keeps_its_weights(scheme: str, tmp_path: Path) -> None:
    sizes = {
        "hidden_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "intermediate_size": 64,
    }
    config = transformers.AutoConfig.for_model("nomic_bert", vocab_size=96, **sizes)
    original = transformers.AutoModel.from_config(config).eval()
    original.save_pretrained(tmp_path / "floats")
    assert any(
        "Wqkv" in name
        for name in safetensors.torch.load_file(tmp_path / "floats/model.safetensors")
    )
    command(tmp_path, "quantize", "floats", "--scheme", scheme, "--out", "small")
    theirs = decoded_by_transformers(tmp_path, original)
    load_(original, tmp_path / "small", activations="f32")
    assert isinstance(original.layers[0].self_attn.k_proj, Linear)
    assert error(original(IDS).last_hidden_state, theirs(IDS).last_hidden_state) < 1e-5


def test_the_stacks_of_a_gguf_file_are_joined_even_in_two_formats(tmp_path: Path) -> None:
    model, types = mixture("qwen3_moe"), gguf.GGMLQuantizationType
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "qwen3moe")
    writer.add_block_count(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3MOE, 2)
    for name, parameter in model.named_parameters():
        if parameter.ndim < 3:
            writer.add_tensor(names.get_name(name, (".weight",)), parameter.data.numpy())
            continue
        halves = ["gate", "up"] if "gate_up" in name else ["down"]
        for half, rows in zip(halves, parameter.data.chunk(len(halves), 1), strict=True):
            kind = {"0up": types.Q8_0, "0gate": types.F16}.get(
                name.split(".")[2] + half, types.Q4_0
            )
            stored = gguf.quantize(rows.contiguous().numpy(), kind)
            rows[:] = torch.from_numpy(gguf.dequantize(stored, kind))
            key = names.get_name(name.replace("gate_up", half))
            writer.add_tensor(f"{key}.weight", stored, raw_dtype=kind)
    write_gguf(writer)
    loaded = load(tmp_path / "model.gguf", model.config, activations="f32")
    assert [type(next(it.children())) for it in stacks(loaded)].count(Joined) == 1
    assert error(logits(loaded), logits(model)) < 1e-5


def test_a_file_that_lacks_an_expert_is_refused(tmp_path: Path) -> None:
    mixture("mixtral").save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for lost, message in [
        ("experts.3.w2", "with 2 others has the shape"),
        ("experts.3.w1", "do not fit"),
    ]:
        kept = {name: tensor for name, tensor in tensors.items() if lost not in name}
        safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            load(tmp_path)


def test_a_calibration_that_fails_leaves_the_stacks_as_they_were() -> None:
    model = mixture("mixtral")
    before, implementation = dict(model.named_parameters()), model.config._experts_implementation
    with pytest.raises(IndexError):
        quantize_(model, "q4_0", [torch.full((1, 4), 999)])
    after = dict(model.named_parameters())
    assert after.keys() == before.keys()
    assert all(after[name] is it and it.requires_grad for name, it in before.items())
    assert model.config._experts_implementation == implementation
