#!/usr/bin/env python3
"""Times our 4-bit `Linear` against PyTorch's `bfloat16` and int4 on the CPU, and prints Markdown.

All take and give `bfloat16`, on the same threads. Rounds alternate, and each keeps its best.
"""

import argparse
import math
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nibblesmith import quantize
from nibblesmith.torch import Linear

SHAPES = [(4096, 4096), (11008, 4096), (1536, 576)]
GROUPS = [32, 128]

Layer = Callable[[Tensor], Tensor]


def int4(n: int, k: int, group: int) -> Layer:
    """The kernel behind torchao's `Int4WeightOnlyConfig` on a CPU, without that wrapper's cost."""
    codes = torch.randint(16, (n, k), dtype=torch.int32)
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    scales = torch.rand(k // group, n, 2).bfloat16()
    return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, group, scales)


def best(layers: list[Layer], x: Tensor, rounds: int, clock: Callable[[], float]) -> list[float]:
    """Microseconds. The calls of a round fill about 20 ms, and each is timed alone."""
    times = [math.inf] * len(layers)
    for _ in range(rounds):
        for index, layer in enumerate(layers):
            end = clock() + 0.02
            while (start := clock()) < end:
                layer(x)
                times[index] = min(times[index], 1e6 * (clock() - start))
    return times


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    # One thread's own clock stops while other programs have the processor.
    clock = time.thread_time if arguments.threads == 1 else time.perf_counter

    print(f"PyTorch {torch.__version__}, {arguments.threads} thread(s), microseconds.\n")
    print("| M | N x K | Q4_0 | `bfloat16` | int4 | times the faster |\n|--:|---|--:|--:|--:|--:|")
    for n, k in SHAPES:
        floats = nn.Linear(k, n, bias=False, dtype=torch.bfloat16)
        layers = [Linear(quantize(floats.weight, "q4_0")), floats]
        theirs = [int4(n, k, group) for group in GROUPS if k % group == 0]
        for m in [1, 512]:
            x = torch.randn(m, k).bfloat16()
            ours, plain, *grouped = best([*layers, *theirs], x, arguments.rounds, clock)
            times = f"{ours:.0f} | {plain:.0f} | {min(grouped):.0f}"
            print(f"| {m} | {n} x {k} | {times} | {min(plain, *grouped) / ours:.2f} |", flush=True)

    floats, x = nn.Linear(32, 16), torch.randn(1, 32)
    ours, plain = best([Linear.from_float(floats, "q4_0"), floats], x, 20, time.perf_counter)
    print(f"\nA whole call on 16 x 32 weights with a bias takes {ours:.1f} microseconds,", end=" ")
    print(f"and `torch.nn.Linear`'s {plain:.1f}.")


if __name__ == "__main__":
    main()
