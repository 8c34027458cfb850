"""Times nibblesmith's CUDA kernels beside PyTorch's int4 and bf16 matmuls, and prints a table.

    python benches/cuda/against_pytorch.py target/release/nibblesmith

Both sides take and give bf16, rotate their weights past L2, and are timed with device events
around the replay of a graph. They alternate in rounds. The lock file of the current folder, if
there is one, chooses our variants. With `--peers FILE`, the report can draw the comparison:

    nibblesmith db import FILE --device cuda && nibblesmith report
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch

WEIGHT_MIB = 512
CALLS = 64
# Q4_1 has the arithmetic and the size of PyTorch's int4 with groups of 32.
OURS = [("q4_1", "f32"), ("q4_0", "f32"), ("q4_0", "i8")]
GROUPS = [32, 128]
INNER_K_TILES = [2, 4, 8]

Call = Callable[[torch.Tensor], torch.Tensor]


def copies(size: int) -> int:
    return -(-(WEIGHT_MIB << 20) // size)


def int4_calls(n: int, k: int, group: int, inner_k_tiles: int) -> list[Call]:
    codes = torch.randint(0, 256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = torch._convert_weight_to_int4pack(codes, inner_k_tiles)
    scales = torch.rand(k // group, n, 2, dtype=torch.bfloat16, device="cuda")

    def call(packed: torch.Tensor, scales: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm(x, packed, group, scales)

    count = copies(packed.nbytes + scales.nbytes)
    return [partial(call, packed.clone(), scales.clone()) for _ in range(count)]


def bf16_calls(n: int, k: int) -> list[Call]:
    weights = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    linear = torch.nn.functional.linear
    return [partial(linear, weight=weights.clone()) for _ in range(copies(weights.nbytes))]


def microseconds(calls: list[Call], x: torch.Tensor) -> float:
    calls = calls * -(-CALLS // len(calls))
    calls[0](x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call(x)
    samples = []
    for _ in range(6):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1e3 / len(calls))
    return float(statistics.median(samples[1:]))


def time_ours(binary: str, scheme: str, mode: str, shapes: list[str]) -> dict[int, float]:
    command = [binary, "bench", "--backend", "cuda", "--element", "bf16", "--json"]
    command += ["--scheme", scheme, "--activations", mode, "--weight-mib", str(WEIGHT_MIB)]
    command += ["--budget", f"{30 * len(shapes)}ms", *(f"--shape={shape}" for shape in shapes)]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [json.loads(line) for line in output.splitlines()]
    return {row["m"]: row["median_us"] for row in rows}


def compare(binary: str, n: int, k: int, rows: list[int], rounds: int) -> list[str]:
    """Prints a table, and returns the same times as lines for `db import`."""
    # Of the forms of one peer, the fastest counts.
    peers = {f"int4, group {g}": [int4_calls(n, k, g, t) for t in INNER_K_TILES] for g in GROUPS}
    int4 = list(peers)
    peers["bf16"] = [bf16_calls(n, k)]
    ours = {f"{scheme}, `{mode}`": (scheme, mode) for scheme, mode in OURS}
    times: dict[tuple[str, int], list[float]] = defaultdict(list)
    for _ in range(rounds):
        for name, (scheme, mode) in ours.items():
            for m, time in time_ours(binary, scheme, mode, [f"{m}x{n}x{k}" for m in rows]).items():
                times[name, m].append(time)
        for m in rows:
            x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
            for name, forms in peers.items():
                times[name, m].append(min(microseconds(calls, x) for calls in forms))

    print(f"\nN = {n}, K = {k}\n\n| M | {' | '.join([*peers, *ours])} |")
    print("|---" * (1 + len(peers) + len(ours)) + "|")
    lines = []
    for m in rows:
        median = {name: statistics.median(times[name, m]) for name in [*peers, *ours]}
        best = min(median[name] for name in int4)
        cells = [f"{median[name]:.1f}" for name in peers]
        cells += [f"{median[name]:.1f} ({best / median[name]:.2f}x)" for name in ours]
        print(f"| {m} | {' | '.join(cells)} |", flush=True)
        for peer, (name, (scheme, mode)) in product(peers, ours.items()):
            line = {"peer": f"PyTorch {torch.__version__} {peer}", "format": scheme}
            problem = {"activations": mode, "isa": "cuda-bf16", "m": m, "n": n, "k": k}
            pair = {"median_us": median[peer], "ours_us": median[name]}
            lines.append(json.dumps({**line, **problem, **pair}) + "\n")
    return lines


def matrix(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("binary", help="the nibblesmith command")
    parser.add_argument("--matrix", type=matrix, action="append", metavar="NxK")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", type=Path, metavar="FILE", help="write lines for `db import`")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no CUDA device")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print("Microseconds a call, and our speed as a multiple of the faster int4's")
    lines = []
    for n, k in arguments.matrix or [(14336, 4096)]:
        lines += compare(arguments.binary, n, k, arguments.rows, arguments.rounds)
        if arguments.peers:
            arguments.peers.write_text("".join(lines))


if __name__ == "__main__":
    main()
