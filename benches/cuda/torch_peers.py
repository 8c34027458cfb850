"""Times cuBLAS or one of Humming's formats, and prints a JSON line for each shape.

    python benches/cuda/torch_peers.py cublas|FORMAT MxNxK...

against_peers.py runs it. It needs torch, and for Humming humming-kernels[cu13]==0.1.21.post1.
Humming runs its own choice of tile, with and without dependent launches, and the faster counts.
"""

import copy
import json
import sys
from functools import lru_cache, partial
from typing import Any

import torch
from against_pytorch import Call, copies, microseconds

HUMMING: dict[str, dict[str, Any]] = {
    "int4_g32": {"dtype": "int4", "group_size": 32},
    "int4_g128_zeros": {"dtype": "int4", "group_size": 128, "has_zero_point": True},
    "int8_g32": {"dtype": "int8", "group_size": 32},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
}
# Rounding to 4 bits costs about 0.12, and a wrong kernel about 1.
GREATEST_ERROR = 0.3


@lru_cache(maxsize=1)
def layers(peer: str, n: int, k: int) -> tuple[list[Any], torch.Tensor]:
    """Enough copies to rotate past L2, and their weights before quantizing."""
    weights = torch.randn(n, k, dtype=torch.bfloat16, device="cuda") * 0.02
    if peer == "cublas":
        clones = [weights.clone() for _ in range(copies(weights.nbytes))]
        return [partial(torch.nn.functional.linear, weight=clone) for clone in clones], weights
    from humming.layer import HummingLayer

    layer = HummingLayer(n, k, dict(HUMMING[peer]), None, torch_dtype=torch.bfloat16).cuda()
    layer.load_from_unquantized(weights)
    layer.transform()
    count = copies(sum(parameter.nbytes for parameter in layer.parameters()))
    return [copy.deepcopy(layer) for _ in range(count)], weights


def forms(peer: str, all_layers: list[Any], m: int) -> list[list[Call]]:
    if peer == "cublas":
        return [all_layers]
    from humming.tune import get_heuristics_config

    own = get_heuristics_config(all_layers[0].humming_config, shape_m=m)
    configs = [own, own | {"use_pdl": True}]
    return [[partial(layer, tuning_config=config) for layer in all_layers] for config in configs]


def measure(peer: str, m: int, n: int, k: int) -> float:
    all_layers, weights = layers(peer, n, k)
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    exact, times = x.float() @ weights.float().T, []
    for calls in forms(peer, all_layers, m):
        error = float((calls[-1](x).float() - exact).norm() / exact.norm())
        if not error < GREATEST_ERROR:
            raise ValueError(f"its result is off by {error:.2f} of the product")
        times.append(microseconds(calls, x))
    return min(times)


def main() -> None:
    peer, *shapes = sys.argv[1:]
    for shape in shapes:
        m, n, k = map(int, shape.split("x"))
        try:
            time = measure(peer, m, n, k)
        except (RuntimeError, ValueError, AssertionError) as error:
            # A shape that fails must not cost the others.
            print(f"{peer} at {shape}: {error}", file=sys.stderr)
            continue
        print(json.dumps({"m": m, "n": n, "k": k, "median_us": time}), flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
