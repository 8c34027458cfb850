#!/usr/bin/env python3
"""Measures the tuner itself, for results/tuner.md and results/tuner-timing.md."""

import argparse
import json
import os
import shutil
import sqlite3
import subprocess
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parent.parent

# Those of program.rs.
SCHEMES = ["q4_0", "q8_0", "q4_k"]
SAMPLE_NANOSECONDS = 20_000_000
SIDE = 2048
WEIGHT_MIB = 128
# Samples in a window of half a second.
WINDOW = 25

SPACE_SHAPES = ["8x1024x2048", "16x1024x2048", "24x512x4096", "64x512x2048", "256x256x2048"]
# Formats, modes and shapes that nobody looked at when the guided search's prior was written.
HELD_OUT = [("q5_0", "i8"), ("q3_k", "i8"), ("q4_0", "f32")]
HELD_OUT_SHAPES = ["6x1024x1024", "12x512x2048", "20x512x1024", "96x256x1024"]

PAGE = """\
# The tuner's times

On {device}, with one thread. `benches/tuner/measure.py trust FOLDER` writes this page.

Runs A and B each tune {count} problems (N = K = {side}) from an empty database, for {budget} each,
and a [program](../benches/tuner/program.rs) is built after each run. All figures are ratios of times.
Each test has a control beside it: a program against itself, timed in the same way.

| column | compares | control |
|---|---|---|
| B / A | the two programs, in {rounds} alternating samples of 20 ms | B / B: two processes of B |
| B / timer | B and the tuner's own timer on the same winner, in that alternation | B / B |
| B / tune | B and the time that `tune` printed | later / sooner: A in two half-seconds in a row |

B does not exist yet when `tune` ends. So its time then is that of A in the next half-second,
multiplied by B / A.

| format | M | winner A | winner B | B / A | B / timer | B / B | B / tune | later / sooner |
|---|--:|---|---|--:|--:|--:|--:|--:|
{table}
"""


@dataclass
class Tuner:
    program: Path
    folder: Path

    def tune(self, *flags: str) -> list[Any]:
        command = [str(self.program), "tune", "--json", "--threads=1", *flags]
        output = subprocess.check_output(command, cwd=self.folder, text=True)
        return [json.loads(line) for line in output.splitlines()]


class Child:
    """A process that answers each line with a line."""

    def __init__(self, *command: object) -> None:
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, "NIBBLESMITH_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def ask(self, line: str) -> str:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        return str(self.process.stdout.readline())


class Program(Child):
    def __init__(self, path: Path) -> None:
        super().__init__(path, WEIGHT_MIB, SIDE, SIDE)

    def sample(self, winner: Any) -> float:
        variant, microseconds = self.ask(f"{winner['scheme']} {winner['m']}").split()
        assert variant == winner["variant"], "the program does not run the winner"
        return float(microseconds)

    def window(self, winner: Any) -> float:
        return median(self.sample(winner) for _ in range(WINDOW))


class Timer(Child):
    """The process in which the tuner takes its samples; see tuner/src/target/worker/protocol.rs."""

    def __init__(self, tuner: Tuner, winner: Any) -> None:
        super().__init__(tuner.program, "worker")
        with sqlite3.connect(tuner.folder / "b.db") as connection:
            fingerprint, signature = connection.execute(
                """SELECT fingerprint, signature FROM cases JOIN kernels USING (fingerprint)
                   WHERE scheme = ?""",
                [winner["scheme"]],
            ).fetchone()
        label, tile = fingerprint.rsplit("_", 1)[0], winner["variant"].rsplit("_", 1)[0]
        libraries = (tuner.folder / ".nibblesmith/cache").glob(f"{label}_*")
        library = next(path for path in libraries if tile.encode() in path.read_bytes())
        setup = {"signature": signature, "n": SIDE, "k": SIDE, "weight_mib": WEIGHT_MIB}
        assert "Packed" in self.ask(json.dumps({"SetUpTiming": setup}))
        self.code = {"Library": {"Unix": list(bytes(library))}}

    def sample(self, winner: Any) -> float:
        length = {"secs": 0, "nanos": SAMPLE_NANOSECONDS}
        request = {key: winner[key] for key in ["variant", "m", "threads"]}
        reply = self.ask(json.dumps({"Time": {**request, "code": self.code, "length": length}}))
        return float(json.loads(reply)["Timed"]["microseconds"])


def spaces(tuner: Tuner, budget: str) -> None:
    """Times every candidate of the five common formats into FOLDER/spaces.db."""
    flags = ["--strategy=exhaustive", "--fresh", f"--budget={budget}", "--db=spaces.db"]
    tuner.tune(*flags, *(f"--shape={shape}" for shape in SPACE_SHAPES))


def held_out(tuner: Tuner, budget: str) -> None:
    """Times every candidate of other formats into FOLDER/held-out.db, for `budget` each."""
    flags = ["--strategy=exhaustive", "--fresh", f"--budget={budget}", "--db=held-out.db"]
    flags += [f"--shape={shape}" for shape in HELD_OUT_SHAPES]
    for scheme, mode in HELD_OUT:
        tuner.tune(*flags, f"--scheme={scheme}", f"--activations={mode}")


def export(database: Path) -> None:
    """Prints the newest search of each problem: its key, then each variant's ratio to the first."""
    with sqlite3.connect(database) as connection:
        rows = connection.execute(
            """SELECT microarchitecture, scheme || '/' || activations, m, n, k, threads, isa,
                   timed.variant, sum(relative * samples) / sum(samples)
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


def alternate(rounds: int, *turns: tuple[Program | Timer, Any]) -> list[float]:
    """The median ratio of the first one's time to each other's. Every second round is reversed."""
    ratios = []
    for index in range(rounds):
        step = -1 if index % 2 else 1
        first, *others = [child.sample(winner) for child, winner in turns[::step]][::step]
        ratios.append([first / other for other in others])
    return [median(column) for column in zip(*ratios, strict=True)]


def trust(tuner: Tuner, budget: str, rows: list[int], rounds: int) -> str:
    """Tunes twice from nothing, builds a program after each run, and compares all three."""
    folder, problems = tuner.folder, [(scheme, m) for scheme in SCHEMES for m in rows]

    def tune(name: str, scheme: str, m: int) -> Any:
        flags = [f"--budget={budget}", f"--weight-mib={WEIGHT_MIB}", f"--db={name}.db"]
        return tuner.tune(*flags, f"--scheme={scheme}", f"--shape={m}x{SIDE}x{SIDE}")[0]

    for old in ["a.db", "b.db", "nibblesmith.lock"]:
        (folder / old).unlink(missing_ok=True)
    shutil.rmtree(folder / ".nibblesmith", ignore_errors=True)
    winners = [tune("a", *problem) for problem in problems]
    build(folder, folder / "a")
    first = Program(folder / "a")
    first.window(winners[0])
    seconds = [
        (tune("b", *problem), first.window(a), first.window(a))
        for problem, a in zip(problems, winners, strict=True)
    ]
    build(folder, folder / "b")
    second, twin = Program(folder / "b"), Program(folder / "b")

    table, figures = [], []
    for a, (b, sooner, later) in zip(winners, seconds, strict=True):
        timer = Timer(tuner, b)
        to_a, to_timer, to_twin = alternate(rounds, (second, b), (first, a), (timer, b), (twin, b))
        timer.process.communicate()
        figures.append([to_a, to_timer, to_twin, sooner * to_a / b["median_us"], later / sooner])
        other = "the same" if a["variant"] == b["variant"] else f"`{b['variant']}`"
        ratios = [f"{ratio:.3f}" for ratio in figures[-1]]
        table.append([a["scheme"], str(a["m"]), f"`{a['variant']}`", other, *ratios])
    for program in first, second, twin:
        program.process.communicate()
    columns = list(zip(*figures, strict=True))
    table.append(["geometric mean", "", "", "", *(f"{geometric_mean(it):.3f}" for it in columns)])
    for percent in 3, 5:
        counts = (sum(abs(ratio - 1) <= percent / 100 for ratio in it) for it in columns)
        table.append([f"within {percent}%", "", "", "", *map(str, counts)])
    with sqlite3.connect(folder / "b.db") as connection:
        (device,) = connection.execute("SELECT device FROM runs").fetchone()
    text = "\n".join(f"| {' | '.join(cells)} |" for cells in table)
    return PAGE.format(
        device=device, count=len(problems), side=SIDE, budget=budget, rounds=rounds, table=text
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["trust", "spaces", "held-out", "export"])
    parser.add_argument("path", type=Path, help="a folder outside any crate; export: a database")
    parser.add_argument("--tuner", type=Path, default=REPOSITORY / "target/release/nibblesmith")
    parser.add_argument("--budget", help="default: trust 4s, spaces 130s, held-out 12s")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 4, 16, 128])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--page", type=Path, default=REPOSITORY / "results/tuner-timing.md")
    arguments = parser.parse_args()
    tuner = Tuner(arguments.tuner.resolve(), arguments.path.resolve())
    if arguments.step == "export":
        return export(tuner.folder)
    tuner.folder.mkdir(parents=True, exist_ok=True)
    if arguments.step == "spaces":
        return spaces(tuner, arguments.budget or "130s")
    if arguments.step == "held-out":
        return held_out(tuner, arguments.budget or "12s")
    page = trust(tuner, arguments.budget or "4s", arguments.rows, arguments.rounds)
    arguments.page.write_text(page)
    return print(page)


if __name__ == "__main__":
    main()
