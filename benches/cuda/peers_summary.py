"""The summary of against_peers.py: each target as met or missed, and the figures behind it."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import product
from statistics import geometric_mean
from typing import Any

# A figure without and with tuning. It is None where a side was not timed.
Pair = tuple[float | None, float | None]


@dataclass
class Sweep:
    """What was to be measured."""

    matrices: list[str]
    rows: list[int]
    convs: list[str]
    # The schemes of each peer for matmuls.
    peers: dict[str, list[str]]
    scalar_schemes: list[str]


@dataclass
class Results:
    """The JSON lines of `verify`, `bench`, `tune` and the peers, and why steps failed."""

    sample: list[Any] = field(default_factory=list)
    checks: list[Any] = field(default_factory=list)
    copies: list[Any] = field(default_factory=list)
    tuned: list[Any] = field(default_factory=list)
    peers: list[Any] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def ours(self, lines: list[Any], backend: str, scheme: str, problem: str) -> Any:
        matches = (
            row
            for row in lines
            if row["isa"].startswith(backend) and (row["scheme"], size(row)) == (scheme, problem)
        )
        return next(matches, {})

    def speedup(self, peer: str, scheme: str, problem: str) -> Pair:
        """Our speed as a multiple of the peer's."""
        own = self.ours(self.tuned, "cuda", scheme, problem)
        for row in self.peers:
            if (row["peer"], row["format"], size(row)) == (peer, scheme, problem):
                return over(row["median_us"], own)
        return None, None

    def share(self, backend: str, scheme: str, problem: str) -> Pair:
        """Our share of a copy's bandwidth. `bench` timed the default beside the copy."""
        default = self.ours(self.copies, backend, scheme, problem)
        if not default:
            return None, None
        own = self.ours(self.tuned, backend, scheme, problem)
        return default["copy_share"], over(default["copy_share"] * default["median_us"], own)[1]


def size(row: Any) -> str:
    return str(row.get("conv") or f"{row['m']}x{row['n']}x{row['k']}")


def over(microseconds: float, own: Any) -> Pair:
    untuned, tuned = (own.get(key) for key in ["default_us", "median_us"])
    return untuned and microseconds / untuned, tuned and microseconds / tuned


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def both(pairs: list[Pair], combine: Callable[[list[float]], float] = geometric_mean) -> str:
    sides = ([it for pair in pairs if (it := pair[side]) is not None] for side in [0, 1])
    return " / ".join(f"{combine(side):.2f}" if side else "-" for side in sides)


def verdict(
    figures: list[float | None], combine: Callable[[list[float]], float], goal: float
) -> str:
    known = [figure for figure in figures if figure is not None]
    if not known:
        return "not measured"
    text = f"{'met' if combine(known) >= goal else '**missed**'}: {combine(known):.3f}"
    return text if known == figures else f"{text}, on only {len(known)} of {len(figures)}"


def speedups(
    sweep: Sweep,
    results: Results,
    peer: str,
    rows: Iterable[int],
    schemes: list[str] | None = None,
    matrices: list[str] | None = None,
) -> list[Pair]:
    problems = product(schemes or sweep.peers[peer], rows, matrices or sweep.matrices)
    return [results.speedup(peer, scheme, f"{m}x{matrix}") for scheme, m, matrix in problems]


def targets(sweep: Sweep, results: Results) -> str:
    def against(peer: str, least: int, most: int, matrices: list[str] | None = None) -> list[Pair]:
        rows = [m for m in sweep.rows if least <= m <= most]
        return speedups(sweep, results, peer, rows, matrices=matrices)

    mean, first, cublas = geometric_mean, sweep.matrices[0], "cuBLAS bf16"
    shares = [results.share("cuda", scheme, f"1x{first}") for scheme in sweep.scalar_schemes]
    convs = [results.speedup("cuDNN f16", "int8", conv) for conv in sweep.convs]
    wgsl = [results.share("wgsl", "q4_0", f"1x{first}")]
    goals: list[tuple[str, list[Pair], Callable[[list[float]], float], float]] = [
        ("over Humming, geometric mean", against("Humming", 1, 4096), mean, 1.1),
        ("over Humming, least", against("Humming", 1, 4096), min, 0.9),
        ("over ggml, least", against("ggml", 1, 4096), min, 1),
        ("over ggml at M = 1, geometric mean", against("ggml", 1, 1), mean, 1.25),
        ("over ggml from M = 64, geometric mean", against("ggml", 64, 4096), mean, 2),
        (f"over cuBLAS up to M = 16 at {first}, least", against(cublas, 1, 16, [first]), min, 3),
        ("over cuBLAS up to M = 128, least", against(cublas, 1, 128), min, 1),
        ("over cuBLAS from M = 1024, least", against(cublas, 1024, 4096), min, 0.85),
        (f"of a copy's bandwidth at 1x{first}, least", shares, min, 0.8),
        ("int8 convolutions over cuDNN's f16, geometric mean", convs, mean, 1),
        (f"WGSL, of a shader's copy at 1x{first}", wgsl, min, 0.6),
    ]
    rows = (
        [
            name,
            f"{goal:g}",
            *(verdict([it[side] for it in pairs], combine, goal) for side in [0, 1]),
        ]
        for name, pairs, combine, goal in goals
    )
    return table(["target", "at least", "untuned", "tuned"], rows)


def summarize(sweep: Sweep, results: Results) -> str:
    lines = [*results.sample, *results.copies, *results.tuned]
    devices = {row["device"] + " (software, not a GPU)" * row["software"] for row in lines}
    parts = [f"# {', '.join(sorted(devices)) or 'No device answered'}", targets(sweep, results)]
    parts += [f"**{step}** failed: {failure}" for step, failure in results.failures.items()]

    checks, outcomes = results.checks or results.sample, ["passed", "failed", "skipped"]
    counts = ", ".join(f"{sum(row[it] for row in checks)} {it}" for it in outcomes)
    parts.append(f"Checks of `verify`: {counts}.")
    if failing := sorted({row["scheme"] for row in checks if row["failed"]}):
        parts.append(f"**Wrong results in:** {', '.join(failing)}.")

    def by_rows(peer: str, scheme: str) -> list[str]:
        each = [speedups(sweep, results, peer, [m], [scheme]) for m in sweep.rows]
        every = [pair for pairs in each for pair in pairs]
        return [peer, scheme, *map(both, each), both(every), both(every, min)]

    def winner(row: Any) -> list[str]:
        default = f"{row['default_us']:.1f}" if "default_us" in row else "failed"
        return [row["scheme"], size(row), row["variant"], f"{row['median_us']:.1f}", default]

    def share(row: Any) -> list[str]:
        figures = results.share(row["isa"], row["scheme"], size(row))
        return [row["scheme"], row["isa"], both([figures])]

    parts += [
        "Each cell is untuned / tuned. Speeds over a peer's are geometric means over the matrices.",
        table(
            ["peer", "format", *(f"M = {m}" for m in sweep.rows), "all", "least"],
            (by_rows(peer, scheme) for peer, schemes in sweep.peers.items() for scheme in schemes),
        ),
        table(
            ["convolution", "over cuDNN"],
            ([conv, both([results.speedup("cuDNN f16", "int8", conv)])] for conv in sweep.convs),
        ),
        table(["format", "back end", "of a copy"], map(share, results.copies)),
        table(["format", "size", "winner", "microseconds", "default"], map(winner, results.tuned)),
    ]
    return "\n\n".join(parts) + "\n"
