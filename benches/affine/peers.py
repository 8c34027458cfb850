"""PyTorch and ONNX Runtime for the affine benchmark. Needs torch, onnx and onnxruntime.

Prints the versions, then answers each line. A JSON object sets a case up. `quantize` or
`dequantize` runs that once in each, and gives both times in seconds: `nan` for what one cannot do.
"""

import json
import math
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import onnxruntime
import torch
import torch.ao.quantization.fx._decomposed  # Registers the operations.
from onnx import TensorProto, helper, numpy_helper

Run = Callable[[], object]

REALS = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# PyTorch has no packed 4-bit operations, so it keeps a code in a byte.
CODES = {
    "u8": (torch.uint8, 0, 255, TensorProto.UINT8),
    "i8": (torch.int8, -128, 127, TensorProto.INT8),
    "i16": (torch.int16, -32768, 32767, TensorProto.INT16),
    "I4x2": (torch.int8, -8, 7, TensorProto.INT4),
    "E4M3": (torch.float8_e4m3fn, -448, 448, TensorProto.FLOAT8E4M3FN),
}
NATIVE_CODES = {"u8": torch.quint8, "i8": torch.qint8}


@dataclass
class Case:
    real: str
    storage: str
    shape: list[int]
    axis: int | None
    group: int | None
    scale: float

    def scales(self) -> torch.Tensor:
        if self.axis is None:
            return torch.tensor(self.scale)
        if self.group is None:
            return torch.full([self.shape[self.axis]], self.scale)
        return torch.full([self.shape[0], self.shape[1] // self.group], self.scale)


def pytorch(case: Case, x: torch.Tensor) -> list[Run]:
    """Its quantized tensors where they apply, since those are much the faster."""
    scales = case.scales()
    zeros = torch.zeros(scales.shape, dtype=torch.int32)
    if case.real == "f32" and case.storage in NATIVE_CODES and case.group is None:
        native = NATIVE_CODES[case.storage]

        def quantize() -> torch.Tensor:
            if case.axis is None:
                return torch.quantize_per_tensor(x, case.scale, 0, native)
            return torch.quantize_per_channel(x, scales, zeros, case.axis, native)

        return [quantize, quantize().dequantize]

    dtype, low, high, _ = CODES[case.storage]
    arguments: tuple[object, ...]
    if case.axis is None:
        name, arguments = "per_tensor", (case.scale, 0, low, high, dtype)
    elif case.group is None:
        name, arguments = "per_channel", (scales, zeros, case.axis, low, high, dtype)
    else:
        name, arguments = "per_channel_group", (scales, zeros, low, high, dtype, case.group)
    forth, back = (
        getattr(torch.ops.quantized_decomposed, f"{p}quantize_{name}") for p in ["", "de"]
    )
    q = forth(x, *arguments)
    output = {"output_dtype" if case.group else "out_dtype": x.dtype}
    return [lambda: forth(x, *arguments), lambda: back(q, *arguments, **output)]


def onnx_runtime(case: Case, x: torch.Tensor) -> list[Run]:
    if case.real == "bf16":
        return []
    real = TensorProto.FLOAT if case.real == "f32" else TensorProto.FLOAT16
    code, scales = CODES[case.storage][3], case.scales().to(x.dtype).numpy()
    zeros = helper.make_tensor("z", code, scales.shape, [0] * scales.size)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")

    runs: list[Run] = []
    source = onnxruntime.OrtValue.ortvalue_from_numpy(x.numpy())
    for op, types in [("QuantizeLinear", [real, code]), ("DequantizeLinear", [code, real])]:
        node = helper.make_node(op, ["a", "s", "z"], ["b"], axis=case.axis, block_size=case.group)
        a, b = (
            helper.make_tensor_value_info(n, t, case.shape)
            for n, t in zip("ab", types, strict=True)
        )
        graph = helper.make_graph(
            [node], op, [a], [b], [numpy_helper.from_array(scales, "s"), zeros]
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        runs.append(bind(session, source))
        source = session.run_with_ort_values(None, {"a": source})[0]
    return runs


def bind(session: onnxruntime.InferenceSession, source: onnxruntime.OrtValue) -> Run:
    """A run that writes to the same memory each time."""
    binding = session.io_binding()
    binding.bind_ortvalue_input("a", source)
    binding.bind_ortvalue_output("b", session.run_with_ort_values(None, {"a": source})[0])
    return lambda: session.run_with_iobinding(binding)


def seconds(run: Run) -> float:
    start = time.perf_counter()
    run()
    elapsed = time.perf_counter() - start
    time.sleep(0.005)  # Lets spinning threads go to sleep.
    return elapsed


def main() -> None:
    warnings.filterwarnings("ignore", ".*deprecated")
    torch.set_num_threads(int(sys.argv[1]))
    print(f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}", flush=True)
    sides: list[list[Run]] = []
    for line in map(str.strip, sys.stdin):
        if line.startswith("{"):
            case = Case(**json.loads(line))
            x = torch.empty(case.shape, dtype=REALS[case.real])
            x.view(-1, 4096)[:] = torch.rand(4096) * 2 - 1
            sides = [pytorch(case, x), onnx_runtime(case, x)]
            print(flush=True)
        else:
            times = (seconds(runs[line == "dequantize"]) if runs else math.nan for runs in sides)
            print(*times, flush=True)


if __name__ == "__main__":
    main()
