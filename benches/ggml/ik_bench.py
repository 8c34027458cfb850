"""ik_llama.cpp's side of the comparison in ik_llama.rs, on one thread.

usage: ik_bench.py FORMAT ROWS_FILE X_FILE COPIES N K

It fills that many matrices by repeating the rows, in the plain layout and in the row-interleaved
one if the format has one, and prints its version and their names. Each line of input is
`LAYOUT M PRODUCTS`. It answers with the mean microseconds of thread time of that many products,
and then the first outputs. Every product takes the next copy, and quantizes its own activations.

Needs numpy and ik-llama-cpp-python 0.1.5, whose x86-64 wheel is built for AVX2 without VNNI or
AVX-512.
"""

import ctypes as c
import functools
import itertools
import sys
import time
from importlib.metadata import distribution
from typing import Any

import numpy as np

F32, TYPE_COUNT, CONTEXT_BYTES, GRAPH_NODES, CHECKED = 0, 400, 16 << 20, 16, 1024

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
    (ik.ggml_internal_get_type_traits, Traits, c.c_int),
    (ik.ggml_row_size, c.c_size_t, c.c_int, c.c_int64),
    (ik.ggml_new_tensor_2d, Pointer, Pointer, c.c_int, c.c_int64, c.c_int64),
    (ik.ggml_get_data, Pointer, Pointer),
    (ik.ggml_mul_mat, Pointer, Pointer, Pointer, Pointer),
    (ik.ggml_new_graph_custom, Pointer, Pointer, c.c_size_t, c.c_bool),
    (ik.ggml_build_forward_expand, None, Pointer, Pointer),
    (ik.ggml_backend_cpu_init, Pointer),
    (ik.ggml_backend_cpu_set_n_threads, None, Pointer, c.c_int),
    (ik.ggml_backend_alloc_ctx_tensors, Pointer, Pointer, Pointer),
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


def matrices(cpu: int, type_id: int, w: np.ndarray, k: int, copies: int) -> dict[str, list[int]]:
    """The copies in each layout."""
    layouts = {}
    for repacks in (False, True):
        context = new_context()
        tensors = [ik.ggml_new_tensor_2d(context, type_id, k, len(w)) for _ in range(copies)]
        name = traits(ik.iqk_repacked_type(tensors[0]) if repacks else type_id).name.decode()
        if name in layouts:
            continue
        ik.ggml_backend_alloc_ctx_tensors(context, cpu)
        for tensor in tensors:
            ik.ggml_backend_tensor_set(tensor, w.ctypes.data, 0, w.nbytes)
            if repacks:
                ik.iqk_repack_tensor(tensor)
        layouts[name] = tensors
    return layouts


def main() -> None:
    name, rows_file, x_file, *numbers = sys.argv[1:]
    copies, n, k = map(int, numbers)
    new_context()  # Fills the table of f16.
    types = {traits(i).name.decode().lower(): i for i in range(TYPE_COUNT) if traits(i).to_float}
    cpu = ik.ggml_backend_cpu_init()
    ik.ggml_backend_cpu_set_n_threads(cpu, 1)
    w = np.resize(np.fromfile(rows_file, np.uint8), (n, ik.ggml_row_size(types[name], k)))
    layouts, x = matrices(cpu, types[name], w, k, copies), np.fromfile(x_file, np.float32)

    @functools.cache
    def products(layout: str, m: int) -> "itertools.cycle[tuple[int, int]]":
        """A graph for each copy, with its output. They share the input and the output's memory."""
        context = new_context()
        rows, y = (ik.ggml_new_tensor_2d(context, F32, length, m) for length in (k, n))
        buffer = ik.ggml_backend_alloc_ctx_tensors(context, cpu)
        ik.ggml_backend_tensor_set(rows, x.ctypes.data, 0, 4 * m * k)
        graphs = []
        for tensor in layouts[layout]:
            product = ik.ggml_mul_mat(context, tensor, rows)
            ik.ggml_backend_tensor_alloc(buffer, product, ik.ggml_get_data(y))
            graph = ik.ggml_new_graph_custom(context, GRAPH_NODES, False)
            ik.ggml_build_forward_expand(graph, product)
            graphs.append((graph, product))
        # Its first product maps the pages of the output and of the scratch.
        ik.ggml_backend_graph_compute(cpu, graphs[-1][0])
        return itertools.cycle(graphs)

    print(PACKAGE.version, *layouts, flush=True)
    for line in sys.stdin:
        layout, m, count = line.split()
        turns = list(itertools.islice(products(layout, int(m)), int(count)))
        start = time.thread_time()
        for graph, _ in turns:
            ik.ggml_backend_graph_compute(cpu, graph)
        microseconds = (time.thread_time() - start) * 1e6 / len(turns)
        outputs = c.string_at(ik.ggml_get_data(turns[-1][1]), 4 * min(n, CHECKED))
        print(microseconds, *np.frombuffer(outputs, np.float32), flush=True)


if __name__ == "__main__":
    main()
