"""Whole models of Transformers: quantizing, loading and evaluating them."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import pytest
import safetensors.torch
import torch
import transformers
from common import IDS, ROOT, THREE_BIT, command, error, logits, tiny, write_gguf
from torch import nn

from nibblesmith import dequantize, quantize
from nibblesmith.calibration import collect
from nibblesmith.torch import Joined, Linear, _quantize, calibrate, evaluate, load, load_, quantize_
from nibblesmith.torch._files import Files


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_calibration_lowers_the_divergence(architecture: str, monkeypatch: Any) -> None:
    original = tiny(architecture)
    plain, fed, in_passes = (copy.deepcopy(original) for _ in range(3))
    batches = torch.randint(96, (4, 8, 48)).unbind()
    chosen = quantize_(plain, "q4_0")
    quantize_(fed, "q4_0", calibration=iter(batches))
    monkeypatch.setattr(_quantize, "HESSIAN_BYTES", 300_000)
    quantize_(in_passes, "q4_0", calibration=[{"input_ids": batch} for batch in batches])
    ours = [name for name, layer in plain.named_modules() if isinstance(layer, Linear)]
    assert ours == list(chosen) and len(ours) == {"llama": 14, "gpt2": 8}[architecture]
    without, *others = (evaluate(it, original, [IDS]) for it in (plain, fed, in_passes))
    assert all(0 < it.kl_divergence < 0.9 * without.kl_divergence < 0.05 for it in others)
    assert fed.generate(IDS[:1, :4], min_new_tokens=3, max_new_tokens=3).shape == (1, 7)


def test_short_rows_get_a_fallback_and_layers_can_be_selected() -> None:
    model = tiny(tie_word_embeddings=True)
    before = logits(model)
    chosen = quantize_(model, "q4_k", select=lambda name, _: "self_attn" not in name)
    names = {name.rpartition(".")[2]: scheme.name for name, scheme in chosen.items()}
    assert names == dict.fromkeys(["gate_proj", "up_proj", "lm_head"], "iq4_nl") | {
        "down_proj": "q4_k"
    }
    model.tie_weights()
    assert isinstance(model.lm_head, Linear) and error(logits(model), before) < 0.3


def test_a_model_that_looks_at_its_weights_runs() -> None:
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_ff=64, d_kv=16, num_heads=4, num_layers=1
    )
    model, batch = transformers.T5Model(config).eval(), {"input_ids": IDS, "decoder_input_ids": IDS}
    before = model(**batch).last_hidden_state
    quantize_(model, "q8_0", calibration=[batch])
    assert 0 < error(model(**batch).last_hidden_state, before) < 0.03


def test_evaluation_agrees_with_transformers_loss_and_ignores_padding() -> None:
    original, other = tiny(), tiny()
    found = evaluate(other, original, IDS.split(3))
    with torch.no_grad():
        theirs, ours = original(IDS, labels=IDS), other(IDS, labels=IDS)
    p, q = (torch.distributions.Categorical(logits=it.logits[:, :-1]) for it in (theirs, ours))
    assert found.tokens == 4 * 47
    assert found.perplexity == pytest.approx(ours.loss.exp().item(), 1e-4)
    assert found.original_perplexity == pytest.approx(theirs.loss.exp().item(), 1e-4)
    assert found.kl_divergence == pytest.approx(
        torch.distributions.kl_divergence(p, q).mean().item(), 1e-4
    )
    assert found.top_token_agreement == pytest.approx((p.mode == q.mode).double().mean().item())
    mask = (torch.arange(48) < 20).expand(4, 48)
    padded = evaluate(other, original, [{"input_ids": IDS, "attention_mask": mask}])
    assert padded.perplexity == pytest.approx(
        evaluate(other, original, [IDS[:, :20]]).perplexity, 1e-4
    )
    with pytest.raises(ValueError, match="copy"):
        evaluate(other, other, [IDS])
    with pytest.raises(ValueError, match="no token"):
        evaluate(other, original, [IDS[:, :1]])


def test_a_calibration_file_has_both_kinds_of_name(tmp_path: Path) -> None:
    calibrate(tiny(), [IDS], tmp_path / "stats.gguf")
    names = gguf.GGUFReader(tmp_path / "stats.gguf").fields["nibblesmith.calibration.names"]
    assert {"model.layers.1.mlp.up_proj.weight", "blk.1.ffn_up.weight"} <= set(names.contents())


def test_llama_cpps_llama_is_the_one_that_transformers_reads() -> None:
    path = ROOT / "tests/llama/tiny.gguf"
    options = {"gguf_file": path.name, "dtype": torch.float32}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(path.parent, **options)
    ours = load(path, activations="f32")
    attention = ours.model.layers[0].self_attn
    assert [type(it) for it in (attention.q_proj, attention.v_proj)] == [Linear, nn.Linear]
    ids = IDS[:1] % ours.config.vocab_size
    assert error(ours(ids).logits, theirs(ids).logits) < 1e-5


@pytest.mark.parametrize("architecture", ["gpt2", "qwen2", "qwen3"])
def test_a_gguf_file_gives_the_model_that_it_was_made_of(architecture: str, tmp_path: Path) -> None:
    model = tiny(architecture, tie_word_embeddings=True)
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", architecture)
    writer.add_block_count(2)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    for name, parameter in model.named_parameters():
        rows = parameter.data.T if ".c_" in name and parameter.ndim == 2 else parameter.data
        key = names.get_name(name, (".weight", ".bias"))
        # One square matrix stays in floats, where a missing transposition would raise no error.
        if rows.ndim == 2 and key != "blk.0.attn_output.weight":
            stored = gguf.quantize(rows.contiguous().numpy(), gguf.GGMLQuantizationType.Q4_0)
            rows[:] = torch.from_numpy(gguf.dequantize(stored, gguf.GGMLQuantizationType.Q4_0))
            writer.add_tensor(key, stored, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
        else:
            writer.add_tensor(key, rows.contiguous().numpy())
    write_gguf(writer)
    loaded = load(tmp_path / "model.gguf", model.config, activations="f32")
    assert isinstance(loaded.lm_head, Linear)
    assert error(logits(loaded), logits(model)) < 1e-5


def test_a_gptq_checkpoint_loads_as_it_is_stored(tmp_path: Path) -> None:
    model, tensors = tiny(), {}
    for name, parameter in model.named_parameters():
        if "_proj" not in name:
            tensors[name] = parameter.data
            continue
        quantized, (n, k) = quantize(parameter, "gptq:group=32,zero_bias=0"), parameter.shape
        parameter.data = dequantize(quantized)
        shapes = {"qweight": (k // 8, n), "qzeros": (-1, n // 8), "scales": (-1, n), "g_idx": (k,)}
        for field, shape in shapes.items():
            stored = quantized.tensors[field].reshape(shape)
            stored = stored if field == "scales" else stored.view(torch.int32)
            tensors[name.replace("weight", field)] = stored
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "checkpoint_format": "gptq_v2"}
    config = model.config.to_dict() | {"quantization_config": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path, activations="f32")
    assert loaded.model.layers[1].mlp.down_proj.scheme.name == "gptq"
    assert error(logits(loaded), logits(model)) < 1e-5


@pytest.mark.parametrize("known", sorted(ROOT.glob("tests/models/cases/*.expected.safetensors")))
def test_other_writers_matrices_keep_their_weights(known: Path, monkeypatch: Any) -> None:
    path = known.with_name(known.name.partition(".")[0])
    # These files have single layers, of no architecture.
    monkeypatch.setattr(Files, "_gguf_names", lambda _: None)
    files = Files(path if path.exists() else path.with_suffix(".gguf"), None)
    for name, expected in safetensors.torch.load_file(known).items():
        # The answer to a model of one matrix may have any name.
        name = files.find(name) or files.matrices()[0]
        found = files.values(name).flatten(0, -2)
        if files.is_quantized(name):
            experts = range(len(found) // files.shape(name)[-2])
            found = torch.cat([files.rows(name, expert).dequantize() for expert in experts])
        assert error(found, expected) < 1e-6


@pytest.mark.parametrize("architecture, scheme", [("llama", THREE_BIT), ("gpt2", "q4_0")])
def test_what_save_pretrained_writes_loads(architecture: str, scheme: str, tmp_path: Path) -> None:
    model = tiny(architecture, tie_word_embeddings=True)
    quantize_(model, scheme, select=lambda name, _: "0.attn.c_proj" not in name)
    model.generation_config.eos_token_id = [0, 7]
    model.save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert torch.equal(logits(loaded), logits(model))
    assert loaded.generation_config.eos_token_id == [0, 7]


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_command_takes_our_calibration_and_we_load_its_model(
    architecture: str, tmp_path: Path
) -> None:
    original = tiny(architecture)
    original.save_pretrained(tmp_path / "floats")
    (tmp_path / "three.rs").write_text(THREE_BIT)
    calibrate(original, [torch.randint(96, (32, 48))], tmp_path / "stats.gguf")
    divergences = []
    for out, more in [("plain", []), ("fed", ["--calibration", "stats.gguf"])]:
        command(tmp_path, "quantize", "floats", "--scheme", "three.rs", "--out", out, *more)
        model = load(tmp_path / out)
        assert {it.scheme.name for it in model.modules() if isinstance(it, Linear)} == {"ThreeBit"}
        divergences.append(evaluate(model, original, [IDS]).kl_divergence)
    assert 0 < divergences[1] < divergences[0] < 0.2


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss"])
def test_layers_that_transformers_keeps_turned_are_turned_back(
    architecture: str, tmp_path: Path
) -> None:
    if architecture == "gpt2":
        original = tiny(architecture)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "vocab_size": 96}
        counts = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
        config = transformers.GptOssConfig(
            **sizes, **counts, num_local_experts=2, num_experts_per_tok=2
        )
        original = transformers.GptOssForCausalLM(config).eval()
    original.half().save_pretrained(tmp_path / "floats")
    command(tmp_path, "quantize", "floats", "--scheme", "f16", "--out", "same")
    loaded = load(tmp_path / "same").state_dict()
    assert all(torch.equal(loaded[name], it.float()) for name, it in original.state_dict().items())


def test_a_vector_on_floats_is_applied_and_a_spare_bias_is_refused(tmp_path: Path) -> None:
    model, weight = nn.Sequential(nn.Linear(4, 4, bias=False)), torch.randn(4, 4)
    tensors = {"0.weight": weight, "0.pre_quant_scale": torch.full([4], 2.0)}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    load_(model, tmp_path)
    assert torch.equal(model[0].weight, 2 * weight)
    for name, message in [("0.bias", "no place for 0.bias"), ("0.turn", "cannot be read")]:
        safetensors.torch.save_file(tensors | {name: torch.ones(4)}, tmp_path / "model.safetensors")
        with pytest.raises(ValueError, match=message):
            load_(model, tmp_path)


def test_a_tensor_scheme_of_your_own_travels_in_a_gguf_file_whose_rows_are_reordered(
    tmp_path: Path,
) -> None:
    (tmp_path / "mine.rs").write_text("""
        #[derive(Scheme)] #[scheme(g = k / group, value = scales[g][n] * (q - 8))]
        #[unpack(q: u4 = bits(codes[..][n], 4 * k))]
        struct Mine<'a> { group: usize, #[shape(K / 2, N)] codes: &'a [u8], #[shape(G, N)] scales: Floats<'a> }
    """)
    original = ROOT / "tests/llama/tiny.gguf"
    command(tmp_path, "quantize", original, "--scheme", "mine.rs:group=32", "--out", "mine.gguf")
    command(tmp_path, "quantize", "mine.gguf", "--scheme", "f32", "--out", "floats.gguf")
    floats = load(tmp_path / "floats.gguf")
    ours = load(tmp_path / "mine.gguf", floats.config, activations="f32")
    attention, ids = ours.model.layers[0].self_attn, IDS[:1] % floats.config.vocab_size
    assert isinstance(attention.q_proj, Joined) and attention.v_proj.scheme.name == "Mine"
    assert error(ours(ids).logits, floats(ids).logits) < 1e-5


def test_a_gguf_file_that_scales_rope_needs_its_config(tmp_path: Path) -> None:
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("rope_freqs.weight", torch.ones(8).numpy())
    write_gguf(writer)
    with pytest.raises(ValueError, match="scales RoPE"):
        load(tmp_path / "model.gguf")


def test_calibration_leaves_padding_out() -> None:
    model, name = tiny(), "model.layers.1.mlp.down_proj.weight"
    padded = {"input_ids": IDS, "attention_mask": (torch.arange(48) < 8).long().expand(4, 48)}
    alone, masked = (collect(model, [it])[name].hessian for it in (IDS[:, :8], padded))
    assert error(masked, alone) < 1e-4


def test_a_folder_with_a_gguf_file_is_a_model_too(tmp_path: Path) -> None:
    shutil.copy(ROOT / "tests/llama/tiny.gguf", tmp_path)
    assert isinstance(load(tmp_path).lm_head, Linear)


def test_the_files_of_another_model_are_refused_and_change_nothing(tmp_path: Path) -> None:
    tiny().save_pretrained(tmp_path)
    for model, message in [
        (tiny(intermediate_size=128), r"gate_proj.weight has the shape \[256, 64\]"),
        (tiny(num_hidden_layers=3), "layers.2.self_attn.q_proj.weight is not in the files"),
    ]:
        before = logits(model)
        with pytest.raises(ValueError, match=message):
            load_(model, tmp_path)
        assert torch.equal(logits(model), before)
    with pytest.warns(UserWarning, match="no place for 7 matrices"):
        load_(tiny(num_hidden_layers=1), tmp_path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")
