"""Times cuBLAS, cuDNN or one of Humming's formats, and prints a JSON line for each problem.

    python benches/cuda/torch_peers.py cublas|FORMAT MxNxK...
    python benches/cuda/torch_peers.py cudnn 32x64x56x56,64x64x3x3,padding=1,channels_last...

against_peers.py runs it. It needs torch, and for Humming humming-kernels[cu13]==0.1.21.post1.
Humming runs its own choice of tile, with and without dependent launches, and the faster counts.
cuDNN convolves f16 with channels last and no bias, by the algorithm that it finds fastest.
"""

import argparse
import copy
import json
import sys
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from against_pytorch import WEIGHT_MIB, Call, microseconds

HUMMING: dict[str, dict[str, Any]] = {
    "int4_g32": {"dtype": "int4", "group_size": 32},
    "int4_g128_zeros": {"dtype": "int4", "group_size": 128, "has_zero_point": True},
    "int8_g32": {"dtype": "int8", "group_size": 32},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
# Rounding to 4 bits costs about 0.12, and a wrong kernel about 1.
GREATEST_ERROR = 0.3


@cache
def layers(
    peer: str, n: int, k: int, device: str, weight_mib: int
) -> tuple[list[Any], torch.Tensor]:
    """Enough copies to rotate past L2, and their weights before quantizing."""
    weights = torch.randn(n, k, dtype=torch.bfloat16, device=device) * 0.02
    if peer == "cublas":
        clones = [weights.clone() for _ in range(1 + (weight_mib << 20) // weights.nbytes)]
        return [partial(torch.nn.functional.linear, weight=clone) for clone in clones], weights
    from humming.layer import HummingLayer

    layer = HummingLayer(n, k, dict(HUMMING[peer]), None, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    count = 1 + (weight_mib << 20) // sum(parameter.nbytes for parameter in layer.parameters())
    return [copy.deepcopy(layer) for _ in range(count)], weights


def tiles(layer: Any, m: int) -> list[dict[str, Any]]:
    """Humming's own choice, without and with dependent launches."""
    from humming.tune import get_heuristics_config

    own = get_heuristics_config(layer.humming_config, shape_m=m)
    return [own | {"use_pdl": use_pdl} for use_pdl in [False, True]]


def compile_ahead(peer: str, shapes: list[str], device: str, weight_mib: int) -> None:
    """Humming compiles a kernel for each matrix and tile, which takes far longer than timing it.

    A call compiles only its own kernel, but those of a list compile side by side.
    """
    from humming.kernel.humming import HummingKernel

    wanted: dict[str, list[Any]] = {}
    for shape in shapes:
        m, n, k = map(int, shape.split("x"))
        layer = layers(peer, n, k, device, weight_mib)[0][0]
        ranges = [[m - 1, m, tile] for tile in tiles(layer, m)]
        wanted.setdefault(layer.humming_config.to_str(), []).extend(ranges)

    def prepare(matrix: str) -> None:
        HummingKernel.prepare_kernels(matrix, None, json.dumps(wanted[matrix]))

    with ThreadPoolExecutor() as pool:
        list(pool.map(prepare, wanted))


def forms(peer: str, all_layers: list[Any], m: int) -> list[list[Call]]:
    if peer == "cublas":
        return [all_layers]
    configs = tiles(all_layers[0], m)
    return [[partial(layer, tuning_config=config) for layer in all_layers] for config in configs]


def time_of(calls: list[Call], x: torch.Tensor) -> float:
    """The microseconds of a call. A CPU only stands in, to try the script out."""
    if x.is_cuda:
        return microseconds(calls, x)
    return 1e6 * min(timeit.repeat(lambda: calls[0](x), number=1, repeat=3))


def convolve(conv: str, device: str) -> dict[str, Any]:
    """`conv` has two dimensions, and no options but a stride, a padding and channels last."""
    *shapes, options = conv.split(",", 2)
    x, weights = (
        torch.randn(*map(int, shape.split("x")), dtype=torch.float16, device=device).to(
            memory_format=torch.channels_last
        )
        for shape in shapes
    )
    pairs = (option.split("=") for option in options.split(",") if option != "channels_last")
    settings: dict[str, Any] = {name: int(value) for name, value in pairs}
    call = partial(torch.nn.functional.conv2d, weight=weights, **settings)
    return {"conv": conv, "median_us": time_of([call], x)}


def multiply(peer: str, shape: str, device: str, weight_mib: int) -> dict[str, Any]:
    m, n, k = map(int, shape.split("x"))
    all_layers, weights = layers(peer, n, k, device, weight_mib)
    x = torch.randn(m, k, dtype=torch.bfloat16, device=device)
    exact, times = x.float() @ weights.float().T, []
    for calls in forms(peer, all_layers, m):
        error = float((calls[-1](x).float() - exact).norm() / exact.norm())
        if not error < GREATEST_ERROR:
            raise ValueError(f"its result is off by {error:.2f} of the product")
        times.append(time_of(calls, x))
    return {"m": m, "n": n, "k": k, "median_us": min(times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("peer", choices=["cublas", "cudnn", *HUMMING])
    parser.add_argument("problems", nargs="+")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--weight-mib", type=int, default=WEIGHT_MIB)
    arguments = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    if arguments.peer in HUMMING:
        try:
            compile_ahead(
                arguments.peer, arguments.problems, arguments.device, arguments.weight_mib
            )
        except Exception as error:  # noqa: BLE001
            # Each call then compiles what it lacks.
            print(f"compiling ahead: {error!r}", file=sys.stderr)
    for problem in arguments.problems:
        try:
            if arguments.peer == "cudnn":
                line = convolve(problem, arguments.device)
            else:
                line = multiply(arguments.peer, problem, arguments.device, arguments.weight_mib)
        except Exception as error:  # noqa: BLE001
            # A problem that fails must not cost the others.
            print(f"{arguments.peer} at {problem}: {error!r}", file=sys.stderr)
            continue
        print(json.dumps(line), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
