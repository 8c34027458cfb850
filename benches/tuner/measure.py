#!/usr/bin/env python3
"""Measures the tuner itself, for results/tuner.md. Needs `cargo build --release`."""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent
TUNER = REPOSITORY / "target/release/nibblesmith"

# Those of program.rs.
SCHEMES = ["q4_0", "q8_0", "q4_k"]
ROWS = [1, 4, 16, 128]
SIDE = 2048
WEIGHT_MIB = 128
PAIRS = 60
BENCHES = 7

SPACE_SHAPES = ["8x1024x2048", "16x1024x2048", "24x512x4096", "64x512x2048", "256x256x2048"]


def tune(folder: Path, flags: list[str]) -> str:
    start = time.monotonic()
    command = [str(TUNER), "tune", "--json", *flags]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
    print(f"tune took {time.monotonic() - start:.1f} s in all", flush=True)
    return output.stdout


def spaces(folder: Path, budget: str, threads: int) -> None:
    """Times every candidate of the five common formats into FOLDER/spaces.db."""
    flags = ["--strategy=exhaustive", "--fresh", f"--budget={budget}", f"--threads={threads}"]
    tune(folder, [*flags, "--db=spaces.db", *(f"--shape={shape}" for shape in SPACE_SHAPES)])


def export(database: Path) -> None:
    """Prints the newest search of each problem: its key, then each variant's ratio to the first."""
    with sqlite3.connect(database) as connection:
        rows = connection.execute(
            """SELECT microarchitecture, scheme, m, n, k, threads, isa, timed.variant,
                   sum(relative * samples) / sum(samples)
               FROM best JOIN measurements AS timed USING (case_id)
               WHERE phase = 'heat' GROUP BY case_id, timed.variant
               ORDER BY 1, 2, 3, 4, 5, 6, 7,
                   timed.variant != (SELECT default_variant FROM cases WHERE id = case_id), 8"""
        ).fetchall()
    lines: dict[str, list[str]] = defaultdict(list)
    for design, scheme, m, n, k, threads, isa, variant, ratio in rows:
        key = f"{design} {scheme} {m}x{n}x{k} {threads} {isa}"
        lines[key].append(f"{variant.removeprefix(isa + '_')}={ratio:.3f}")
    for key, ratios in lines.items():
        print(key, *ratios)


def build(folder: Path, copy: Path) -> None:
    """Builds program.rs with the lock file in `folder`."""
    crate = folder / "program"
    (crate / "src").mkdir(parents=True, exist_ok=True)
    (crate / "Cargo.toml").write_text(
        '[package]\nname = "program"\nedition = "2024"\n[workspace]\n'
        f"[dependencies]\nnibblesmith = {{ path = {json.dumps(str(REPOSITORY))} }}\n"
    )
    shutil.copyfile(REPOSITORY / "Cargo.lock", crate / "Cargo.lock")
    shutil.copyfile(HERE / "program.rs", crate / "src/main.rs")
    command = ["cargo", "build", "--quiet", "--release", "--target-dir=target"]
    subprocess.run(command, cwd=crate, check=True)
    shutil.copy(crate / "target/release/program", copy)


def twice(folder: Path, budget: str, threads: int) -> None:
    """Tunes twice from nothing, and builds a program after each."""
    flags = [f"--budget={budget}", f"--threads={threads}", f"--weight-mib={WEIGHT_MIB}"]
    flags += [f"--scheme={scheme}" for scheme in SCHEMES]
    flags += [f"--shape={m}x{SIDE}x{SIDE}" for m in ROWS]
    for name in "ab":
        for old in [f"{name}.db", "nibblesmith.lock"]:
            (folder / old).unlink(missing_ok=True)
        (folder / f"{name}.jsonl").write_text(tune(folder, [*flags, f"--db={name}.db"]))
        build(folder, folder / name)


def sample(program: subprocess.Popen[str], winner: dict[str, Any]) -> float:
    assert program.stdin and program.stdout
    print(winner["scheme"], winner["m"], file=program.stdin, flush=True)
    variant, microseconds = program.stdout.readline().split()
    assert variant == winner["variant"], "the program does not run the winner"
    return float(microseconds)


def bench(folder: Path, winner: dict[str, Any]) -> float:
    """The tuner's time for an entry of the lock file, now."""
    flags = [f"--scheme={winner['scheme']}", f"--shape={winner['m']}x{SIDE}x{SIDE}"]
    flags += [f"--threads={winner['threads']}", f"--weight-mib={WEIGHT_MIB}", "--budget=150ms"]
    command = [str(TUNER), "bench", "--json", *flags]
    line = json.loads(subprocess.check_output(command, cwd=folder))
    assert line["variant"] == winner["variant"]
    return float(line["median_us"])


def compare(folder: Path, threads: int) -> None:
    """Runs the two programs in alternation with each other, and the second with the tuner."""
    first, second = (
        subprocess.Popen(
            [str(folder / name), *map(str, [WEIGHT_MIB, SIDE, SIDE])],
            env={**os.environ, "NIBBLESMITH_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in "ab"
    )
    print("| format | M | winner A | winner B | B / A | A / tune | B / tune | B / bench |")
    print("|---|--:|---|---|--:|--:|--:|--:|")
    reports = [map(json.loads, (folder / f"{it}.jsonl").read_text().splitlines()) for it in "ab"]
    for a, b in zip(*reports, strict=True):
        pairs = [(sample(first, a), sample(second, b)) for _ in range(PAIRS)]
        beside = [(bench(folder, b), [sample(second, b) for _ in range(5)]) for _ in range(BENCHES)]
        ratios = [
            median(of_b / of_a for of_a, of_b in pairs),
            median(of_a for of_a, _ in pairs) / a["median_us"],
            median(of_b for _, of_b in pairs) / b["median_us"],
            median(median(own) / reported for reported, own in beside),
        ]
        other = "the same" if a["variant"] == b["variant"] else f"`{b['variant']}`"
        cells = [a["scheme"], a["m"], f"`{a['variant']}`", other, *(f"{it:.3f}" for it in ratios)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    for program in first, second:
        program.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["spaces", "export", "twice", "compare"])
    parser.add_argument("path", type=Path, help="a folder outside any crate; export: a database")
    parser.add_argument("--budget", default="60s")
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    path = arguments.path.resolve()
    if arguments.step == "export":
        return export(path)
    path.mkdir(parents=True, exist_ok=True)
    if arguments.step == "compare":
        return compare(path, arguments.threads)
    step = spaces if arguments.step == "spaces" else twice
    return step(path, arguments.budget, arguments.threads)


if __name__ == "__main__":
    main()
