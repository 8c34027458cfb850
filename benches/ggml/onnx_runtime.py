"""Times ONNX Runtime's 4-bit MatMulNBits, with the arguments and the rounds of ggml_bench.c.

usage: onnx_runtime.py nbits_GROUP_ACTIVATIONS N K WEIGHT_MIB

Needs numpy, onnx and onnxruntime.
"""

import functools
import statistics
import sys
import time

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

ROUND_SECONDS = 0.05
ACCURACY_LEVELS = {"f32": 1, "i8": 4}


def model(name: str, n: int, k: int, copies: int) -> bytes:
    """One input, multiplied by each of several distinct weights."""
    _, group_text, activations = name.split("_")
    group, rng = int(group_text), np.random.default_rng(0)
    nodes, weights, outputs = [], [], []
    for i in range(copies):
        codes = rng.integers(0, 256, (n, k // group, group // 2), np.uint8)
        scales = rng.uniform(0.01, 0.02, n * k // group).astype(np.float32)
        weights.append(numpy_helper.from_array(codes, f"q{i}"))
        weights.append(numpy_helper.from_array(scales, f"s{i}"))
        node = helper.make_node(
            "MatMulNBits",
            ["x", f"q{i}", f"s{i}"],
            [f"y{i}"],
            domain="com.microsoft",
            K=k,
            N=n,
            bits=4,
            block_size=group,
            accuracy_level=ACCURACY_LEVELS[activations],
        )
        nodes.append(node)
        outputs.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, ["m", n]))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["m", k])]
    graph = helper.make_graph(nodes, "bench", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets).SerializeToString()


def main() -> None:
    name, (n, k, mib) = sys.argv[1], map(int, sys.argv[2:])
    # A model's file holds less than 2 GiB.
    all_copies = 1 + (min(mib, 1024) << 20) // (n * k // 2)

    @functools.lru_cache(maxsize=1)
    def session(copies: int, threads: int) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Or its threads would spin through the other side's round.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph = model(name, n, k, copies)
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])

    print(onnxruntime.__version__, flush=True)
    for line in sys.stdin:
        m, threads = map(int, line.split())
        # A run takes every copy, which for a large batch would be no short round.
        copies = all_copies if m <= 16 else 1
        run = session(copies, threads).run
        inputs = {"x": np.random.default_rng(1).normal(size=(m, k)).astype(np.float32)}
        times: list[float] = []
        while sum(times) < ROUND_SECONDS:
            start = time.perf_counter()
            run(None, inputs)
            times.append(time.perf_counter() - start)
        print(f"{statistics.median(times) * 1e6 / copies:.1f}", flush=True)


if __name__ == "__main__":
    main()
