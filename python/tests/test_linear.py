"""The layer and its operator, on the CPU."""

import copy
import gc
import io
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors.torch
import torch
from common import THREE_BIT, error, lacks, python
from torch import nn
from torch.nn.functional import linear

import nibblesmith
import nibblesmith.torch
from nibblesmith import Quantized, _native, dequantize, quantize
from nibblesmith.torch import Linear


def make(scheme: str = "q4_0", n: int = 40, k: int = 256, **options: str) -> Linear:
    return Linear.from_float(nn.Linear(k, n), scheme, **options)


def expected(layer: Linear, x: torch.Tensor) -> torch.Tensor:
    bias = None if layer.bias is None else layer.bias.float()
    return linear(x.float(), dequantize(layer.quantized), bias)


def test_the_example_of_the_manual() -> None:
    original, x = torch.nn.Linear(256, 64), torch.randn(3, 256)
    layer = nibblesmith.torch.Linear.from_float(original, nibblesmith.Scheme("q4_k"))
    assert 0.01 < error(layer(x), original(x)) < 0.1


@pytest.mark.parametrize("activations, bound", [("f32", 1e-6), ("i8", 1e-2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_any_batch_gives_the_product(activations: str, bound: float, dtype: torch.dtype) -> None:
    layer = make(activations=activations).to(dtype)
    wide = torch.randn(2, 19, 512, dtype=dtype)
    for x in [
        wide[0, 0, :256],
        wide[0, :1, 1:257],
        wide[..., ::2],
        wide[..., :256].transpose(0, 1),
    ]:
        y = layer(x)
        assert y.dtype == dtype
        assert error(y, expected(layer, x)) < bound + torch.finfo(dtype).eps
    assert layer(wide[:, :0, :256]).shape == (2, 0, 40)


@pytest.mark.parametrize("scheme", [THREE_BIT, "gptq:group=32", "nf4"])
def test_other_schemes_give_the_product(scheme: str) -> None:
    if not shutil.which("rustc"):
        lacks("there is no rustc")
    layer, x = make(scheme), torch.randn(9, 256)
    assert error(layer(x), expected(layer, x)) < 1e-2
    assert torch.equal(layer.weight, dequantize(layer.quantized))


def test_without_rustc_built_in_formats_run_and_others_say_what_is_missing(tmp_path: Path) -> None:
    script = f"""import numpy, nibblesmith
from nibblesmith import _native
def pack(scheme):
    weights = numpy.random.default_rng(0).normal(size=(32, 256))
    matrix = nibblesmith.quantize(weights, scheme)._open()
    _native.Packed(matrix, "i8"), _native.Packed(matrix, "f32")
for name in nibblesmith.formats() if _native.HAS_ALL_KERNELS else ["q4_0", "q4_k"]:
    # It cannot be quantized to, and has the numerics of `bnb4`.
    if name != "bnb4nested":
        pack(name)
try:
    pack({THREE_BIT!r})
except RuntimeError as error:
    print(error)"""
    printed = python("-c", script, RUSTC=tmp_path / "absent")
    assert "ThreeBit" in printed and "`rustc`, which would compile one, was not found" in printed


def test_a_scale_and_a_transform_count_forward_and_backward() -> None:
    stored, (u, v) = quantize(torch.randn(32, 64), "q8_0"), (torch.randn(64), torch.randn(32))
    more = {"scale": torch.tensor(0.5), "input_vector": u, "output_vector": v}
    more |= {"input_hadamard": torch.tensor(2), "output_hadamard": torch.tensor(2)}
    tensors = stored.tensors | {f"matrix.{name}": tensor for name, tensor in more.items()}
    layer = Linear(Quantized("q8_0", (32, 64), tensors), activations="f32")
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]]) / 2**0.5
    before, after = (torch.block_diag(*[pair] * count) for count in (32, 16))
    w, x = v[:, None] * (after @ (0.5 * dequantize(stored)) @ before) * u, torch.randn(3, 64)
    assert error(layer(x), x @ w.T) < 1e-6 and error(layer.weight + 0, w) < 1e-6
    part = layer.quantized.part(range(4, 10), range(32, 64))
    assert error(dequantize(part), w[4:10, 32:]) < 1e-6


def test_threads_change_no_bit() -> None:
    layer, x, before = make(n=512), torch.randn(33, 256), torch.get_num_threads()
    results = []
    try:
        for threads in [1, 3, 2]:
            torch.set_num_threads(threads)
            results.append(layer(x))
    finally:
        torch.set_num_threads(before)
    with ThreadPoolExecutor(3) as pool:
        results += pool.map(layer, [x] * 6)
    assert all(torch.equal(y, results[0]) for y in results)


def test_wrong_calls_are_refused() -> None:
    layer = make()
    with pytest.raises(ValueError, match="40 x 256, not 40 x 255"):
        layer(torch.randn(2, 255))
    with pytest.raises(TypeError, match="float64"):
        layer(torch.randn(2, 256).double())
    with pytest.raises(RuntimeError, match="the input is on meta, but the layer is on cpu"):
        layer(torch.randn(2, 256, device="meta"))
    with pytest.raises(ValueError, match='"i8" or "f32"'):
        make(activations="int8")
    x, operator = torch.randn(2, 256), torch.ops.nibblesmith.linear
    with pytest.raises(ValueError, match="40 x 256, not 8 x 256"):
        operator(x, layer.packed, None, 0, 8)
    with pytest.raises(ValueError, match="bias"):
        operator(x, layer.packed, torch.zeros(8), 0, 40)
    with pytest.raises(RuntimeError, match="freed"):
        operator(x, torch.tensor(-1), None, 0, 40)


def test_gradients_reach_the_input_and_the_bias_even_once_the_layer_is_gone() -> None:
    with torch.inference_mode():
        quantized = quantize(torch.randn(40, 256), "q4_0")
    layer, x = Linear(quantized, torch.randn(40).requires_grad_()), torch.randn(2, 3, 256)
    y, bias, gradient = layer(x.requires_grad_()), layer.bias, torch.randn(2, 3, 40)
    del layer
    gc.collect()
    y.backward(gradient)
    assert error(x.grad, gradient @ dequantize(quantized)) < 1e-6
    assert error(bias.grad, gradient.sum((0, 1))) < 1e-6


def test_packed_weights_are_freed_with_their_layer() -> None:
    gc.collect()
    before, layer = len(nibblesmith.torch._cpu._PACKED), make()
    assert len(nibblesmith.torch._cpu._PACKED) == before + 1
    del layer
    assert len(nibblesmith.torch._cpu._PACKED) == before


def test_an_adapter_learns_through_a_later_layer() -> None:
    first, second, x = make(n=64, k=64), make(n=32, k=64), torch.randn(64, 64)
    with torch.no_grad():
        target = second(first(x) + x @ torch.randn(64, 2) @ torch.randn(2, 64) / 8)
    down, up = nn.Parameter(torch.randn(64, 4) / 8), nn.Parameter(torch.zeros(4, 64))
    optimizer, losses = torch.optim.Adam([down, up], 0.05), []
    for _ in range(80):
        loss = (second(first(x) + x @ down @ up) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.02 * losses[0]


def test_the_operators_pass_pytorchs_checks() -> None:
    layer, x, ops = make(), torch.randn(3, 256), torch.ops.nibblesmith
    torch.library.opcheck(ops.linear.no_grad, (x, layer.packed, None, 0, 40))
    torch.library.opcheck(ops.linear.default, (x.requires_grad_(), layer.packed, layer.bias, 0, 40))
    torch.library.opcheck(ops.dequantize.default, (layer.packed, 0, 40, 256, torch.bfloat16))


def test_one_compiled_graph_serves_layers_that_are_alike_and_any_batch() -> None:
    def step(layer: Linear, x: torch.Tensor) -> torch.Tensor:
        return layer(x.to(layer.weight.dtype))

    compiled = torch.compile(step, fullgraph=True, dynamic=True)
    for index, layer in enumerate([make(), make(), make("q8_0")]):
        x = torch.randn(3 + index, 256, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            y = compiled(layer, x)
        assert torch.equal(y, layer(x))
        y.sum().backward()
        assert error(x.grad[0], dequantize(layer.quantized).sum(0)) < 1e-6


@pytest.mark.parametrize("scheme", ["q4_k", THREE_BIT, "gptq:group=32"])
def test_a_layer_survives_saving_and_copying(scheme: str) -> None:
    layer, x, file = make(scheme), torch.randn(3, 256), io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    copies = [copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))]
    for state in [
        torch.load(file, weights_only=True),
        safetensors.torch.load(safetensors.torch.save(layer.state_dict())),
    ]:
        copies.append(make("q8_0"))
        copies[-1].load_state_dict(state)
    assert all(torch.equal(it(x), layer(x)) and it.scheme == layer.scheme for it in copies)


def test_a_wrong_state_is_refused_and_changes_no_weight() -> None:
    layer, x = make(), torch.randn(3, 256)
    y, state = layer(x), layer.state_dict()
    path = torch.frombuffer(bytearray(b'{"name": "a.rs", "settings": {}}'), dtype=torch.uint8)
    for wrong, message in [
        (make(k=512).state_dict() | {"bias": layer.bias}, "shape"),
        (state | {"quantized.blocks": state["quantized.blocks"][1:]}, "bytes"),
        (state | {"quantized.matrix.scheme": path}, "no built-in scheme"),
        ({"bias": layer.bias, "weight": torch.zeros(40, 256)}, "Missing.*quantized.blocks"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(wrong)
        assert torch.equal(layer(x), y)


def test_the_weight_can_be_read_and_not_written() -> None:
    layer = make().half()
    assert (layer.weight.shape, layer.weight.dtype) == ((40, 256), torch.float16)
    assert torch.equal(layer.weight.T[3], dequantize(layer.quantized)[:, 3].half())
    assert torch.equal(dequantize(quantize(layer.weight, "f16")).half(), layer.weight)
    for write in [lambda: layer.weight.zero_(), lambda: layer.weight.data.add_(1)]:
        with pytest.raises(RuntimeError, match="cannot be changed"):
            write()
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight[0] = 1
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data = torch.zeros(40, 256).half()


def test_moving_packs_again() -> None:
    layer, x = Linear(quantize(torch.randn(8, 32), "q8_0")), torch.randn(3, 32)
    y = layer(x)
    assert layer.to("meta")(x.to("meta")).shape == (3, 8)
    assert torch.equal(layer.to_empty(device="cpu")(x), y)
    assert nibblesmith.__version__ == _native.VERSION
