"""ik_llama.cpp's side of the comparison. side.rs has the protocol.

usage: ik_bench.py LAYOUT FORMAT BLOCKS_FILE X_FILE COPIES NxK...

Layout 0 is the file's, and 1 the row-interleaved one, which not every format has.
Needs numpy and ik-llama-cpp-python 0.1.5, whose x86-64 wheel is built for AVX2 without VNNI or
AVX-512.
"""

import ctypes as c
import itertools
import sys
import time
from collections.abc import Iterator
from importlib.metadata import distribution
from typing import Any

import numpy as np

F32, TYPE_COUNT, CONTEXT_BYTES, CHECKED, PROMPT = 0, 400, 16 << 20, 1024, 512

Pointer = c.c_void_p


class InitParams(c.Structure):
    _fields_ = [("size", c.c_size_t), ("buffer", Pointer), ("no_alloc", c.c_bool)]


class Traits(c.Structure):
    _fields_ = [
        ("name", c.c_char_p),
        ("block", c.c_int64),
        ("interleave", c.c_int64),
        ("size", c.c_size_t),
        ("quantized", c.c_bool),
        ("to_float", c.CFUNCTYPE(None, Pointer, Pointer, c.c_int64)),
        ("unused", c.c_int64 * 10),
    ]


PACKAGE = distribution("ik-llama-cpp-python")
ik = c.CDLL(str(PACKAGE.locate_file("ik_llama_cpp/lib/libggml.so")))
SIGNATURES: list[tuple[Any, ...]] = [
    (ik.ggml_init, Pointer, InitParams),
    (ik.ggml_free, None, Pointer),
    (ik.ggml_internal_get_type_traits, Traits, c.c_int),
    (ik.ggml_row_size, c.c_size_t, c.c_int, c.c_int64),
    (ik.ggml_new_tensor_2d, Pointer, Pointer, c.c_int, c.c_int64, c.c_int64),
    (ik.ggml_view_2d, Pointer, Pointer, Pointer, c.c_int64, c.c_int64, c.c_size_t, c.c_size_t),
    (ik.ggml_get_data, Pointer, Pointer),
    (ik.ggml_mul_mat, Pointer, Pointer, Pointer, Pointer),
    (ik.ggml_new_graph_custom, Pointer, Pointer, c.c_size_t, c.c_bool),
    (ik.ggml_build_forward_expand, None, Pointer, Pointer),
    (ik.ggml_backend_cpu_init, Pointer),
    (ik.ggml_backend_cpu_set_n_threads, None, Pointer, c.c_int),
    (ik.ggml_backend_alloc_ctx_tensors, Pointer, Pointer, Pointer),
    (ik.ggml_backend_view_init, None, Pointer),
    (ik.ggml_backend_tensor_alloc, None, Pointer, Pointer, Pointer),
    (ik.ggml_backend_tensor_set, None, Pointer, Pointer, c.c_size_t, c.c_size_t),
    (ik.ggml_backend_graph_compute, c.c_int, Pointer, Pointer),
    (ik.iqk_repacked_type, c.c_int, Pointer),
    (ik.iqk_repack_tensor, None, Pointer),
]
for function, result, *arguments in SIGNATURES:
    function.restype, function.argtypes = result, arguments
traits = ik.ggml_internal_get_type_traits


def new_context() -> int:
    context: int = ik.ggml_init(InitParams(CONTEXT_BYTES, None, True))
    return context


def new_floats(cpu: int, values: np.ndarray) -> tuple[int, int]:
    """A tensor of `values`, and its buffer."""
    context = new_context()
    tensor = ik.ggml_new_tensor_2d(context, F32, len(values), 1)
    buffer = ik.ggml_backend_alloc_ctx_tensors(context, cpu)
    ik.ggml_backend_tensor_set(tensor, values.ctypes.data, 0, values.nbytes)
    return tensor, buffer


def matrix(type_id: int, blocks: np.ndarray, n: int, k: int) -> np.ndarray:
    header_bytes = ik.ggml_row_size(type_id, k) - k // traits(type_id).block * traits(type_id).size
    headers = np.tile(blocks[:header_bytes], (n, 1))
    rows = np.resize(blocks[header_bytes:], (n, ik.ggml_row_size(type_id, k) - header_bytes))
    return np.hstack([headers, rows])


def main() -> None:
    layout, name, blocks_file, x_file, copies, *sizes = sys.argv[1:]
    shapes = [(int(n), int(k)) for n, k in (size.split("x") for size in sizes)]
    context = new_context()  # The first one fills the table of f16.
    types = {traits(i).name.decode().lower(): i for i in range(TYPE_COUNT) if traits(i).to_float}
    if name not in types:
        return print("absent")
    type_id, cpu = types[name], ik.ggml_backend_cpu_init()
    tensors = [
        [ik.ggml_new_tensor_2d(context, type_id, k, n) for _ in range(int(copies))]
        for n, k in shapes
    ]
    if layout == "1" and ik.iqk_repacked_type(tensors[0][0]) == type_id:
        return print("absent")
    ik.ggml_backend_alloc_ctx_tensors(context, cpu)
    for own, (n, k) in zip(tensors, shapes, strict=True):
        w = matrix(type_id, np.fromfile(blocks_file, np.uint8), n, k)
        for tensor in own:
            ik.ggml_backend_tensor_set(tensor, w.ctypes.data, 0, w.nbytes)
            if layout == "1":
                ik.iqk_repack_tensor(tensor)
    turns = [itertools.cycle(own) for own in tensors]
    x, _ = new_floats(cpu, np.fromfile(x_file, np.float32))
    # Not zeros, whose pages would be mapped within the time.
    y, y_buffer = new_floats(cpu, np.ones(PROMPT * max(n for n, _ in shapes), np.float32))

    def product_us(weights: Iterator[int], m: int, k: int, count: int) -> float:
        """The mean of products that share a graph, and so the cost of starting it."""
        context = new_context()
        graph = ik.ggml_new_graph_custom(context, 2 * count + 8, False)
        for tensor in itertools.islice(weights, count):
            # Products of the same view would quantize it only once.
            rows = ik.ggml_view_2d(context, x, k, m, 4 * k, 0)
            ik.ggml_backend_view_init(rows)
            product = ik.ggml_mul_mat(context, tensor, rows)
            ik.ggml_backend_tensor_alloc(y_buffer, product, ik.ggml_get_data(y))
            ik.ggml_build_forward_expand(graph, product)
        start = time.perf_counter()
        ik.ggml_backend_graph_compute(cpu, graph)
        microseconds = (time.perf_counter() - start) * 1e6 / count
        ik.ggml_free(context)
        return microseconds

    print(PACKAGE.version, flush=True)
    for line in sys.stdin:
        m, threads, layers = map(int, line.split())
        ik.ggml_backend_cpu_set_n_threads(cpu, threads)
        last_n, last_k = shapes[-1]
        product_us(turns[-1], m, last_k, 1)
        if layers:
            own_turns = zip(turns, shapes, strict=True)
            print(*(product_us(turn, m, k, layers) for turn, (_, k) in own_turns), flush=True)
        else:
            outputs = c.string_at(ik.ggml_get_data(y), 4 * min(m * last_n, CHECKED))
            print(*np.frombuffer(outputs, np.float32), flush=True)


if __name__ == "__main__":
    main()
