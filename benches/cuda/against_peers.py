"""Verifies a GPU, sweeps our variants, and times Humming, cuBLAS, cuDNN and ggml beside them.

    ggml=$(benches/cuda/build-ggml-cuda target/ggml-cuda 90 ggml_matmul)
    python benches/cuda/against_peers.py target/release/nibblesmith --ggml $ggml --out sweep

In matmuls x and y are bf16, but for ggml f32. In convolutions ours are u8, and cuDNN's f16. The
folder gets the database with every variant's time and the peers', the lock file, the plots, each
step's output, and summary.md, which says which targets are met and is rewritten after every step.

Each step has a share of what is left of --minutes. One that fails or runs out of time costs only
its own results, and makes the exit status 1.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from peers_summary import Results, Sweep, summarize

# Llama-3-8B's layers, as N x K. The targets for a single matrix are for the first.
MATRICES = ["14336x4096", "4096x4096", "1024x4096", "4096x14336"]
ROWS = [1, 8, 16, 64, 128, 1024, 4096]
WEIGHT_MIB = 512
BATCH = 32
SAMPLE_CHECKS = 240

GPTQ = "gptq:group=128,width=4"
# For each peer, its name for each of our schemes that it has.
PEERS = {
    "Humming": {"q4_0": "int4_g32", GPTQ: "int4_g128_zeros", "q8_0": "int8_g32", "mxfp4": "mxfp4"},
    "cuBLAS bf16": {"q4_0": "cublas"},
    "ggml": {name: name for name in ["q4_0", "q4_k", "q6_k", "q8_0", "iq4_xs", "iq2_xs", "mxfp4"]},
}
# A peer's share of the time for each scheme. Humming first compiles up to 56 kernels.
PEER_SHARES = {"Humming": 32, "cuBLAS bf16": 12, "ggml": 6}
# The schemes above whose codes are not scalars of 4 bits or more.
NARROW = {"iq2_xs"}


def resnet_50() -> list[str]:
    """Its distinct convolutions, as `--conv` spells them."""
    layers, size, inputs = [(224, 3, 64, 7, 2)], 56, 64
    for width, first_stride in [(64, 1), (128, 2), (256, 2), (512, 2)]:
        layers.append((size, inputs, 4 * width, 1, first_stride))
        # A stage's later blocks repeat its second.
        for stride in [first_stride, 1]:
            layers += [(size, inputs, width, 1, 1), (size, width, width, 3, stride)]
            size, inputs = size // stride, 4 * width
            layers.append((size, width, inputs, 1, 1))
    return [
        f"{BATCH}x{inputs}x{size}x{size},{outputs}x{inputs}x{kernel}x{kernel}"
        + (f",stride={stride}" if stride > 1 else "")
        + (f",padding={kernel // 2}" if kernel > 1 else "")
        + ",channels_last"
        for size, inputs, outputs, kernel, stride in dict.fromkeys(layers)
    ]


@dataclass
class Step:
    name: str
    # The shares add up to about the seconds of a whole run.
    share: float
    # The command, for so many seconds.
    command: Callable[[float], list[str]]
    # Where its JSON lines go, and what is added to each.
    lines: list[Any]
    labels: dict[str, str]
    # It has failed if it prints fewer.
    least_lines: int


def plan(arguments: argparse.Namespace, sweep: Sweep, results: Results) -> list[Step]:
    """Time that a step leaves goes to the later ones."""
    out, steps = arguments.out, []
    shapes = [f"{m}x{matrix}" for matrix, m in product(sweep.matrices, sweep.rows)]

    def ours(name: str, share: float, flags: list[str], lines: list[Any], count: int) -> None:
        def command(seconds: float) -> list[str]:
            # The tuner gets four fifths as its budget, and the rest to end in.
            budget = [f"--budget={0.8 * seconds:.1f}s", f"--plots={out / file_name(name)}"]
            common = [f"--db={out / 'measurements.db'}", "--json"]
            return [str(arguments.tuner), *flags, *common, *(budget if flags[0] == "tune" else [])]

        steps.append(Step(name, share, command, lines, {}, count))

    def peer(name: str, scheme: str, share: float, command: list[str], problems: list[str]) -> None:
        labels = {"peer": name, "format": scheme}
        whole, count = [*command, *problems], len(problems)
        steps.append(
            Step(f"{name} on {scheme}", share, lambda _: whole, results.peers, labels, count)
        )

    cuda, weights = ["--backend=cuda", "--element=bf16"], f"--weight-mib={arguments.weight_mib}"
    # `verify` counts only when it ends, so a sample comes first, and all of it when the times are in.
    verify = ["verify", "--backend=cuda"]
    sample = f"--checks={arguments.checks or SAMPLE_CHECKS}"
    ours("verify a sample", 30, [*verify, sample], results.sample, 1)

    one_row = [f"--shape=1x{sweep.matrices[0]}", weights]
    scalars = [f"--scheme={scheme}" for scheme in sweep.scalar_schemes]
    if scalars:
        ours("bandwidth", 20, ["bench", *cuda, *one_row, *scalars], results.copies, len(scalars))
    for scheme in arguments.schemes:
        problems = [f"--scheme={scheme}", *(f"--shape={shape}" for shape in shapes)]
        ours(f"tune {scheme}", 22, ["tune", *cuda, weights, *problems], results.tuned, len(shapes))
    # A network's weights fit L2, so neither side rotates them.
    convs = ["--backend=cuda", "--weight-mib=0", *(f"--conv={conv}" for conv in sweep.convs)]
    ours("tune convolutions", 45, ["tune", *convs], results.tuned, len(sweep.convs))

    script = str(Path(__file__).resolve().with_name("torch_peers.py"))
    in_torch = [sys.executable, script, f"--device={arguments.torch_device}", weights]
    peer("cuDNN f16", "int8", 30, [*in_torch, "cudnn"], sweep.convs)
    in_ggml = [str(arguments.ggml), arguments.ggml_device, str(arguments.weight_mib)]
    for name, schemes in sweep.peers.items():
        if name == "ggml" and not arguments.ggml:
            continue
        for scheme in schemes:
            command = [*(in_ggml if name == "ggml" else in_torch), PEERS[name][scheme]]
            peer(name, scheme, PEER_SHARES[name], command, shapes)

    wgsl = ["--backend=wgsl", "--element=f16", "--scheme=q4_0", *one_row]
    ours("WGSL bandwidth", 10, ["bench", *wgsl], results.copies, 1)
    ours("tune WGSL", 20, ["tune", *wgsl], results.tuned, 1)
    if not arguments.checks:
        ours("verify", 90, verify, results.checks, 1)
    return steps


def file_name(step: str) -> str:
    return re.sub(r"\W+", "-", step).lower()


def run(step: Step, seconds: float, work: Path, out: Path) -> str | None:
    """Keeps the lines that the step printed before it ended or was ended. Returns why it failed."""
    print(f"{step.name}, for up to {seconds:.0f} s", file=sys.stderr, flush=True)
    output, log = (out / f"{file_name(step.name)}.{kind}" for kind in ["jsonl", "log"])
    try:
        with output.open("w") as stdout, log.open("w") as stderr:
            # In a session of its own, so that a worker that hangs on the device ends with it.
            process = subprocess.Popen(
                step.command(seconds),
                cwd=work,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
    except OSError as error:
        return str(error)
    try:
        failure = f"exit status {process.returncode}" if process.wait(seconds) else None
    except subprocess.TimeoutExpired:
        failure = f"ran out of its {seconds:.0f} s"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
    lines = []
    # A library may print other text, and the last line may be cut short.
    for line in output.read_text(errors="replace").splitlines():
        with suppress(json.JSONDecodeError):
            lines += [step.labels | json.loads(line)] if line.startswith("{") else []
    step.lines.extend(lines)
    if not failure and len(lines) < step.least_lines:
        failure = f"gave {len(lines)} of {step.least_lines} results"
    last_words = log.read_text(errors="replace").splitlines()[-8:]
    return failure and "\n\n    ".join([f"{failure}; see {log.name}", "\n    ".join(last_words)])


def import_peers(arguments: argparse.Namespace, results: Results) -> Step:
    """The database has peers for matmuls only."""
    path, database = arguments.out / "peers.jsonl", f"--db={arguments.out / 'measurements.db'}"
    rows = [row | {"isa": "cuda-bf16"} for row in results.peers if "conv" not in row]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = [str(arguments.tuner), "db", "import", str(path), "--device=cuda", database]
    return Step("import", 0, lambda _: command, [], {}, 0)


def compare(arguments: argparse.Namespace, work: Path) -> Results:
    """The tuner runs in `work`, where no lock file of an earlier run hides the defaults."""
    schemes = arguments.schemes
    sweep = Sweep(
        arguments.matrices,
        arguments.rows,
        arguments.convs,
        {peer: [it for it in schemes if it in formats] for peer, formats in PEERS.items()},
        [scheme for scheme in schemes if scheme not in NARROW],
    )
    results, end = Results(), time.monotonic() + 60 * arguments.minutes

    def take(step: Step, seconds: float) -> None:
        if failure := run(step, seconds, work, arguments.out):
            results.failures[step.name] = failure
            print(f"{step.name}: {failure}", file=sys.stderr, flush=True)
        for lock in work.glob("*.lock"):
            shutil.copy(lock, arguments.out)
        (arguments.out / "summary.md").write_text(summarize(sweep, results))

    steps = plan(arguments, sweep, results)
    for index, step in enumerate(steps):
        left = max(1.0, end - time.monotonic())
        take(step, left * step.share / sum(later.share for later in steps[index:]))
    if results.tuned and any("conv" not in row for row in results.peers):
        take(import_peers(arguments, results), 15)
    print(summarize(sweep, results))
    return results


def main() -> None:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tuner", type=absolute, help="the nibblesmith command")
    parser.add_argument("--out", type=absolute, required=True, help="the folder for the results")
    parser.add_argument("--ggml", type=absolute, help="ggml_matmul; without it, ggml is left out")
    parser.add_argument("--ggml-device", default="CUDA0")
    parser.add_argument("--torch-device", default="cuda", help="cpu tries the script out")
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--checks", type=int, help="verify only so many")
    every_scheme = list({scheme: None for schemes in PEERS.values() for scheme in schemes})
    parser.add_argument("--schemes", nargs="+", default=every_scheme)
    parser.add_argument("--matrices", nargs="+", default=MATRICES, metavar="NxK")
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--convs", nargs="+", default=resnet_50(), help="as the tuner prints them")
    parser.add_argument("--weight-mib", type=int, default=WEIGHT_MIB)
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        failures = compare(arguments, Path(work)).failures
    if failures:
        sys.exit(f"these steps failed or ran out of time: {', '.join(failures)}")


if __name__ == "__main__":
    main()
