#!/usr/bin/env python3
"""Compares examples/llama with llama.cpp on the same files, and writes results/llm.md."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from statistics import median

REPOSITORY = Path(__file__).resolve().parents[2]
TEXT = REPOSITORY / "LICENSE-APACHE"

PAGE = """\
# A language model against llama.cpp

Written by `benches/llm/against_llama_cpp.py PROGRAMS MODEL...` on {processor}.

The [example](../examples/llama) is an untuned release build without `target-cpu`. llama.cpp is a
native build with its default settings. Both quantize activations to 8 bits. Keys and values are
cached as `f32` here, and as `f16` there.

## Speed

Tokens a second, for a prompt of 128 tokens and for generating 128 from an empty cache, as
`llama-bench` defines them. The two programs alternate for {rounds} rounds. Speeds are the median round,
and *ratio* is the median of the rounds' ratios.

| file | threads | prompt: llama.cpp | ours | ratio | generation: llama.cpp | ours | ratio |
|---|--:|--:|--:|--:|--:|--:|--:|
{speeds}

## Perplexity

On `LICENSE-APACHE`, in windows of 512 tokens whose second halves count, as in `llama-perplexity`.

| file | llama.cpp | ours | difference |
|---|--:|--:|--:|
{perplexities}
"""


def run(command: list[str | Path], threads: int) -> str:
    """All that the command prints, with its standard output first."""
    environment = os.environ | {"NIBBLESMITH_THREADS": str(threads)}
    try:
        done = subprocess.run(
            command, check=False, env=environment, capture_output=True, errors="replace"
        )
    except OSError as error:
        raise SystemExit(f"cannot start {command[0]}: {error.strerror}") from None
    if done.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


def number_after(label: str, output: str) -> float:
    found = re.search(rf"{label} (\d+\.\d+)", output)
    if not found:
        raise SystemExit(f"found no number after {label!r} in:\n{output[-2000:]}")
    return float(found[1])


@dataclass
class Comparison:
    programs: Path
    example: Path
    processor: str = ""

    def their_speeds(self, model: Path, threads: int) -> list[float]:
        flags = f"-p 128 -n 128 -r 1 -t {threads} -o json".split()
        output = run([self.programs / "llama-bench", "-m", model, *flags], threads)
        tests, _ = json.JSONDecoder().raw_decode(output)
        self.processor = tests[0]["cpu_info"].strip()
        return [test["avg_ts"] for test in tests]

    def our_speeds(self, model: Path, threads: int) -> list[float]:
        output = run([self.example, model, "speed"], threads)
        return [number_after(stage, output) for stage in ["prompt", "generation"]]

    def speed_row(self, model: Path, threads: int, rounds: int) -> str:
        sides = [self.their_speeds, self.our_speeds]
        results = [[side(model, threads) for side in sides] for _ in range(rounds)]
        row = f"| {model.stem} | {threads} |"
        for stage in range(2):
            pairs = [(theirs[stage], ours[stage]) for theirs, ours in results]
            row += "".join(f" {median(side):.0f} |" for side in zip(*pairs))
            row += f" {median(ours / theirs for theirs, ours in pairs):.2f}x |"
        return row

    def perplexity_row(self, model: Path, threads: int) -> str:
        program = self.programs / "llama-perplexity"
        output = run([program, "-m", model, "-f", TEXT, "-t", str(threads)], threads)
        theirs = number_after("PPL =", output)
        ours = number_after("perplexity", run([self.example, model, "perplexity", TEXT], threads))
        return f"| {model.stem} | {theirs:.4f} | {ours:.4f} | {ours / theirs - 1:+.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="has llama-bench and llama-perplexity")
    parser.add_argument("models", type=Path, nargs="+", help="GGUF files")
    parser.add_argument(
        "--example",
        type=Path,
        default=REPOSITORY / "target/release/examples/llama",
        help="by default, what `cargo build --release --example llama` makes",
    )
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 100), metavar="COUNT")
    options = parser.parse_args()

    comparison = Comparison(options.programs.resolve(), options.example.resolve())
    cores = len(os.sched_getaffinity(0))
    perplexities = [comparison.perplexity_row(model, cores) for model in options.models]
    speeds = [
        comparison.speed_row(model, threads, options.rounds)
        for threads in sorted({1, cores})
        for model in options.models
    ]
    page = PAGE.format(
        processor=comparison.processor,
        rounds=options.rounds,
        speeds="\n".join(speeds),
        perplexities="\n".join(perplexities),
    )
    print(page, end="")
    (REPOSITORY / "results/llm.md").write_text(page)


if __name__ == "__main__":
    main()
