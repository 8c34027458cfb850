"""Schemes, and quantizing arrays and tensors."""

import pickle
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from common import THREE_BIT, correlated, error, python

import nibblesmith
from nibblesmith import Quantized, Scheme, dequantize, quantize

NIBBLES = """
#[derive(Scheme)]
#[scheme(g = k / group, value = scales[n][g] * LEVELS[q])]
#[table(LEVELS: [i8; 4] = [-3, -1, 1, 3])]
#[unpack(q: u2 = bits(codes[n], 2 * k))]
struct Pairs<'a> {
    group: usize,
    #[shape(N, K / 4)] codes: &'a [u8],
    #[shape(N, G)] scales: &'a [f32],
}
"""


def weights(n: int = 32, k: int = 256) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(n, k)).astype(np.float32)


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q8_0", "q4_k", "q6_k", "iq4_nl", "iq2_xs"])
def test_ggufs_own_reader_finds_the_same_weights_in_the_bytes(name: str) -> None:
    quantized = quantize(weights(), name)
    theirs = gguf.dequantize(quantized.tensors["blocks"], gguf.GGMLQuantizationType[name.upper()])
    np.testing.assert_allclose(dequantize(quantized), theirs, rtol=1e-6, atol=1e-6)
    assert np.linalg.norm(theirs - weights()) < 0.4 * np.linalg.norm(weights())


def test_arrays_give_arrays_and_tensors_give_tensors() -> None:
    values = torch.from_numpy(weights()).bfloat16()
    expected = dequantize(quantize(values.float().numpy(), "q4_k"))
    assert isinstance(expected, np.ndarray) and expected.dtype == np.float32
    gapped = values.T.contiguous().T
    for same in [values, values.double(), gapped, values.clone().requires_grad_()]:
        assert torch.equal(dequantize(quantize(same, "q4_k")), torch.from_numpy(expected))
    for same in [gapped.float().numpy(), values.float().numpy().astype(">f8")]:
        np.testing.assert_array_equal(dequantize(quantize(same, "q4_k")), expected)


def test_the_fields_of_a_tensor_scheme_mean_what_it_declares() -> None:
    quantized = quantize(weights(), Scheme(NIBBLES, group=64))
    codes = quantized.tensors["codes"][:, None] >> np.arange(0, 8, 2) & 3
    scales = quantized.tensors["scales"].reshape(32, 4).repeat(64, 1)
    expected = scales * (2 * codes.reshape(32, 256) - 3).astype(np.float32)
    np.testing.assert_array_equal(dequantize(quantized), expected)
    assert quantized.tensors["group"] == 64
    assert Scheme("gptq", group=64) == Scheme("gptq:group=64") != Scheme("gptq")


@pytest.mark.parametrize(
    "text, table", [(THREE_BIT, "[-31, -18, -10, -3, 3, 10, 18, 31]"), (NIBBLES, "[-3, -1, 1, 3]")]
)
def test_only_a_file_includes_tables_and_they_travel_with_it(
    text: str, table: str, tmp_path: Path
) -> None:
    (tmp_path / "levels.txt").write_text(table)
    (tmp_path / "mine.rs").write_text(text.replace(table, 'include("levels.txt")'))
    with pytest.raises(ValueError, match="line 4: .* is a file"):
        Scheme(text.replace(table, f'include("{(tmp_path / "levels.txt").as_posix()}")'))
    schemes = [Scheme(tmp_path / "mine.rs"), Scheme(str(tmp_path / "mine.rs"))]
    (tmp_path / "levels.txt").unlink()
    for scheme in [*schemes, pickle.loads(pickle.dumps(schemes[0]))]:
        assert scheme == Scheme(text)
        found = dequantize(quantize(weights(), scheme))
        np.testing.assert_array_equal(found, dequantize(quantize(weights(), text)))


def test_wrong_schemes_get_the_derives_messages() -> None:
    with pytest.raises(ValueError, match=r"line 5: .*qs"):
        Scheme(THREE_BIT.replace("u8; 12", "u8; 10"))
    with pytest.raises(ValueError, match="did you mean `iq4_nl`"):
        Scheme("iq4_ln")
    with pytest.raises(ValueError, match="no setting `grop`"):
        Scheme("gptq", grop=32)
    with pytest.raises(ValueError, match="declares ThreeBit, Pairs"):
        Scheme(THREE_BIT + NIBBLES)
    assert Scheme(THREE_BIT + NIBBLES, "Pairs").name == "Pairs"
    with pytest.raises(FileNotFoundError, match="absent.rs"):
        Scheme("absent.rs")
    with pytest.raises(TypeError):
        Scheme(4)


def test_wrong_weights_and_tensors_are_refused() -> None:
    for values, message in [
        (weights(4, 100), "100"),
        (weights()[0], "shape"),
        (weights(0), "empty"),
        (weights() * np.nan, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            quantize(values, "q4_0")
    with pytest.raises(TypeError, match="int32"):
        quantize(weights().astype(np.int32), "q4_0")
    with pytest.raises(ValueError, match="of 64 inputs"):
        quantize(weights(), "q4_0", hessian=np.eye(64))
    with pytest.raises(ValueError, match="takes 18 bytes"):
        dequantize(Quantized("q4_0", (1, 32), {"blocks": np.zeros(17, np.uint8)}))
    good = quantize(weights(), "gptq").tensors
    for change, message in [
        ({"g_idx": good["g_idx"] + 9}, "but G is 2"),
        ({"scales": good["scales"].astype(np.float64)}, "not float64"),
        ({"width": np.array(5)}, "width"),
        ({"extra": np.array(1)}, "no field `extra`"),
        ({"matrix.window": np.array([32, 256, 1, 0], np.uint32)}, "passes the end"),
    ]:
        with pytest.raises(ValueError, match=message):
            dequantize(Quantized("gptq", (32, 256), good | change))


@pytest.mark.parametrize("scheme", ["q4_0", "q3_k", THREE_BIT, "gptq:group=64"])
def test_a_hessian_lowers_the_error_of_the_outputs(scheme: str) -> None:
    w, x = torch.randn(32, 256), correlated(1024, 256)
    plain = dequantize(quantize(w, scheme))
    fed = dequantize(quantize(w, scheme, hessian=x.T @ x / len(x)))
    assert error(x @ fed.T, x @ w.T) < 0.6 * error(x @ plain.T, x @ w.T)


@pytest.mark.parametrize("scheme", ["q4_0", "iq4_ks", "gptq:group=32", "nf4"])
def test_a_part_has_the_same_weights(scheme: str) -> None:
    whole = quantize(weights(32, 768), scheme)
    part = whole.part(range(3, 30), range(256, 768)).part(range(2, 20), range(256, 512))
    np.testing.assert_array_equal(dequantize(part), dequantize(whole)[5:23, 512:])
    with pytest.raises(ValueError, match="no run"):
        whole.part(range(30, 33))


def test_numpy_alone_is_enough() -> None:
    script = """import sys, numpy, nibblesmith
nibblesmith.dequantize(nibblesmith.quantize(numpy.ones((1, 32)), "q8_0"))
print("torch" in sys.modules)"""
    assert python("-c", script) == "False\n"
    assert {"q4_k", "gptq"} <= set(nibblesmith.formats())
