"""ONNX Runtime's side of the comparison: 4-bit MatMulNBits. side.rs has the protocol.

usage: onnx_runtime.py nbits_GROUP_ACTIVATIONS BLOCKS_FILE X_FILE COPIES NxK...

Needs numpy, onnx and onnxruntime.
"""

import functools
import sys
import time
from collections.abc import Callable

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

ACCURACY_LEVELS = {"f32": 1, "i8": 4}
CHECKED = 1024
# A run takes every copy that its graph has, which beyond this many rows would be no short round.
FEW_ROWS = 16


@functools.cache
def model(name: str, blocks_file: str, n: int, k: int, copies: int) -> bytes:
    """One input, multiplied by each of several copies of the weights."""
    _, group_text, activations = name.split("_")
    group = int(group_text)
    stored = np.fromfile(blocks_file, np.uint8).reshape(-1, group // 2 + 4)
    blocks = np.resize(stored, (n, k // group, stored.shape[1]))
    codes, scales = blocks[..., :-4].copy(), blocks[..., -4:].copy().view(np.float32).ravel()
    nodes, weights, outputs = [], [], []
    for i in range(copies):
        # ONNX Runtime would keep equal copies once, and read them from its cache.
        weights.append(numpy_helper.from_array(np.roll(codes, i), f"q{i}"))
        weights.append(numpy_helper.from_array(np.roll(scales, i), f"s{i}"))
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


@functools.cache
def session(graph: bytes, threads: int) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Or its threads would spin through the next session's run.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def main() -> None:
    name, blocks_file, x_file, all_copies, *sizes = sys.argv[1:]
    shapes = [tuple(map(int, size.split("x"))) for size in sizes]
    x = np.fromfile(x_file, np.float32)

    @functools.cache
    def product(
        n: int, k: int, m: int, threads: int, copies: int
    ) -> tuple[Callable[[], None], np.ndarray]:
        """A run, and the output that its products share."""
        runner = session(model(name, blocks_file, n, k, copies), threads)
        y, binding = np.ones((m, n), np.float32), runner.io_binding()
        binding.bind_cpu_input("x", x[: m * k].reshape(m, k))
        for i in range(copies):
            binding.bind_output(f"y{i}", "cpu", 0, np.float32, y.shape, y.ctypes.data)
        run = functools.partial(runner.run_with_iobinding, binding)
        # The first one allocates.
        run()
        return run, y

    print(onnxruntime.__version__, flush=True)
    for line in sys.stdin:
        m, threads, layers = map(int, line.split())
        copies = int(all_copies) if m <= FEW_ROWS else max(1, int(all_copies) // FEW_ROWS)
        runs = [product(n, k, m, threads, copies)[0] for n, k in shapes]
        # One product, as on every side. A whole run would leave the timed weights' pages warm.
        warm_up, y = product(shapes[-1][0], shapes[-1][1], m, threads, 1)
        warm_up()
        answer = [] if layers else y.ravel()[:CHECKED].tolist()
        for run in runs if layers else []:
            start = time.perf_counter()
            run()
            answer.append((time.perf_counter() - start) * 1e6 / copies)
        print(*answer, flush=True)


if __name__ == "__main__":
    main()
