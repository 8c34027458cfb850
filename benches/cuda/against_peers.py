"""Verifies a CUDA device, sweeps our variants, and times Humming, cuBLAS and ggml beside them.

    ggml=$(benches/cuda/build-ggml-cuda target/ggml-cuda 90 ggml_matmul)
    python benches/cuda/against_peers.py target/release/nibblesmith --ggml $ggml --out sweep

x and y are bf16, but for ggml f32. The folder gets the database with every variant's time and the
peers', the lock file, the plots, and summary.md. Each step has a share of --minutes. One that fails
or runs out of time costs only its own results, and makes the exit status 1.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

# Llama-3-8B's layers, as N x K.
MATRICES = ["4096x4096", "1024x4096", "14336x4096", "4096x14336"]
ROWS = [1, 16, 64, 128, 1024, 4096]
WEIGHT_MIB = 512

GPTQ = "gptq:group=128,width=4"
# For each peer, its name for each of our schemes that it has.
PEERS = {
    "Humming": {"q4_0": "int4_g32", GPTQ: "int4_g128_zeros", "q8_0": "int8_g32", "mxfp4": "mxfp4"},
    "cuBLAS bf16": {"q4_0": "cublas"},
    "ggml": {name: name for name in ["q4_0", "q4_k", "q6_k", "q8_0", "iq4_xs", "iq2_xs", "mxfp4"]},
}

# The shares of the time. The tuner gets a budget of two thirds of its own, and the rest to end in.
VERIFY, TUNE, TIME_PEERS = 0.25, 0.45, 0.3


@dataclass
class Steps:
    """Runs commands in one folder, and remembers which of them failed."""

    folder: Path
    failed: list[str] = field(default_factory=list)

    def run(self, name: str, command: list[str], seconds: float) -> list[Any]:
        """The JSON lines that the command printed before it ended, or was ended."""
        print(f"{name}, for up to {seconds:.0f} s", file=sys.stderr, flush=True)
        # In a session of its own, so that a worker that hangs on the device ends with it.
        with subprocess.Popen(
            command, cwd=self.folder, stdout=subprocess.PIPE, text=True, start_new_session=True
        ) as process:
            try:
                output = process.communicate(timeout=seconds)[0]
            except (subprocess.TimeoutExpired, KeyboardInterrupt) as interruption:
                os.killpg(process.pid, signal.SIGKILL)
                if isinstance(interruption, KeyboardInterrupt):
                    raise
                output = process.communicate()[0]
        if process.returncode:
            self.failed.append(name)
        return [json.loads(line) for line in output.splitlines() if line.endswith("}")]


def shape_of(row: Any) -> tuple[int, int, int]:
    return row["m"], row["n"], row["k"]


def summarize(ours: list[Any], peers: list[Any], rows: list[int]) -> str:
    """For each peer, format and M, our speed over the peer's, without and with tuning."""
    ours_by_problem = {(row["scheme"], shape_of(row)): row for row in ours}
    ratios: dict[tuple[str, str], dict[int, list[tuple[float, float]]]] = {}
    for peer in peers:
        own = ours_by_problem.get((peer["format"], shape_of(peer)))
        if own and "default_us" in own:
            pair = peer["median_us"] / own["default_us"], peer["median_us"] / own["median_us"]
            ratios.setdefault((peer["peer"], peer["format"]), {}).setdefault(peer["m"], []).append(
                pair
            )

    def cell(pairs: list[tuple[float, float]]) -> str:
        means = [f"{statistics.geometric_mean(side):.2f}" for side in zip(*pairs, strict=True)]
        return " / ".join(means) or "-"

    lines = [
        "Our speed as a multiple of the peer's, untuned / tuned, as geometric means over the matrices.",
        f"\n| peer | format | {' | '.join(f'M = {m}' for m in rows)} | all | least |",
        "|---|---|" + "--:|" * (len(rows) + 2),
    ]
    for (peer, scheme), by_m in ratios.items():
        every = [pair for pairs in by_m.values() for pair in pairs]
        least = " / ".join(f"{min(side):.2f}" for side in zip(*every, strict=True))
        cells = [*(cell(by_m.get(m, [])) for m in rows), cell(every), least]
        lines.append(f"| {peer} | {scheme} | {' | '.join(cells)} |")
    lines.append("\n| format | shape | winner | microseconds | default |\n|---|---|---|--:|--:|")
    for row in ours:
        shape = "x".join(map(str, shape_of(row)))
        default = f"{row['default_us']:.1f}" if "default_us" in row else "failed"
        cells = [row["scheme"], shape, row["variant"], f"{row['median_us']:.1f}", default]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def compare(arguments: argparse.Namespace) -> list[str]:
    """Returns the steps that failed."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    steps, tuner, seconds = (
        Steps(arguments.out),
        str(arguments.tuner.resolve()),
        60 * arguments.minutes,
    )
    shapes = [f"{m}x{matrix}" for matrix, m in product(arguments.matrices, arguments.rows)]
    database = ["--db", "measurements.db", "--json"]

    checks = ["--checks", str(arguments.checks)] if arguments.checks else []
    steps.run(
        "verify", [tuner, "verify", "--backend", "cuda", *database, *checks], VERIFY * seconds
    )

    tune = [tuner, "tune", "--backend", "cuda", "--element", "bf16", "--plots", ".", *database]
    tune += ["--weight-mib", str(arguments.weight_mib), "--budget", f"{TUNE * seconds / 1.5:.0f}s"]
    tune += [f"--scheme={scheme}" for scheme in arguments.schemes]
    ours = steps.run("tune", [*tune, *(f"--shape={shape}" for shape in shapes)], TUNE * seconds)

    in_torch = [sys.executable, str(Path(__file__).resolve().with_name("torch_peers.py"))]
    commands = {"Humming": in_torch, "cuBLAS bf16": in_torch}
    if arguments.ggml:
        commands["ggml"] = [
            str(arguments.ggml.resolve()),
            arguments.ggml_device,
            str(arguments.weight_mib),
        ]
    jobs = [
        (peer, scheme) for peer in commands for scheme in arguments.schemes if scheme in PEERS[peer]
    ]
    # Humming compiles its kernels as it goes, so it gets most of the time.
    weights = {"Humming": 4, "cuBLAS bf16": 2, "ggml": 1}
    unit, peers = TIME_PEERS * seconds / max(1, sum(weights[peer] for peer, _ in jobs)), []
    for peer, scheme in jobs:
        name = f"{peer} on {scheme}"
        timed = steps.run(
            name, [*commands[peer], PEERS[peer][scheme], *shapes], weights[peer] * unit
        )
        if len(timed) < len(shapes) and name not in steps.failed:
            steps.failed.append(name)
        peers += [{"peer": peer, "format": scheme, "isa": "cuda-bf16", **row} for row in timed]

    (arguments.out / "peers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in peers))
    if ours and peers:
        steps.run(
            "import", [tuner, "db", "import", "peers.jsonl", "--device", "cuda", *database], 30
        )
    summary = summarize(ours, peers, arguments.rows)
    (arguments.out / "summary.md").write_text(summary)
    print(summary)
    return steps.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tuner", type=Path, help="the nibblesmith command")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--ggml", type=Path, help="ggml_matmul; without it, ggml is left out")
    parser.add_argument("--ggml-device", default="CUDA0")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--checks", type=int, help="verify only so many")
    every_scheme = list({scheme: None for schemes in PEERS.values() for scheme in schemes})
    parser.add_argument("--schemes", nargs="+", default=every_scheme)
    parser.add_argument("--matrices", nargs="+", default=MATRICES, metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--weight-mib", type=int, default=WEIGHT_MIB, help="for us and ggml")
    if failed := compare(parser.parse_args()):
        sys.exit(f"these steps failed or ran out of time: {', '.join(failed)}")


if __name__ == "__main__":
    main()
