"""Counts the instructions of the main loop for one row of `i8` activations, against IQ4_NL's.

It needs no GPU, but NVRTC in LD_LIBRARY_PATH and nvdisasm in PATH:

    pip install nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
    python benches/cuda/count_matvec.py target/release/nibblesmith
"""

import argparse
import json
import re
import subprocess
from collections import Counter

from count_instructions import INTEGERS, ISSUED, PIPES, compile_cubin, disassemble

SCHEMES = [
    *["q6_0", "iq2_k", "iq3_k", "iq4_k", "iq5_k", "iq6_k"],
    *["iq2_ks", "iq2_kl", "iq3_ks", "iq4_ks", "iq4_kss", "iq5_ks", "pq2_0"],
]
N, K = 14336, 4096


def count(tuner: str, scheme: str) -> tuple[float, float, float]:
    """For each weight: all instructions, those on the integer pipe, and the packed bytes."""
    flags = f"--backend cuda --arch 90 --json --element bf16 --activations i8 --shape 1x{N}x{K}"
    lines = subprocess.check_output([tuner, "emit", "--scheme", scheme, *flags.split()], text=True)
    program = next(it for it in map(json.loads, lines.splitlines()) if "matvec" in it["name"])
    kernel, launch = disassemble(compile_cubin(program["source"])), program["launches"][0]
    dots = [it.address for it in kernel if it.name == "IDP"]
    jumps = [(it.target, it.address) for it in kernel if it.target is not None]
    loops = [(to, at) for to, at in jumps if to <= dots[0] and dots[-1] < at]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    names = Counter(it.name for it in kernel if first <= it.address <= last)
    # In one turn of the loop, a thread takes a chunk of one row of each panel.
    chunk = int(re.findall(r"int CHUNK = (\d+);", program["source"])[0])
    weights = chunk * int(re.findall(r"_p(\d+)_", launch["variant"])[0])
    integers = sum(names[name] for name in PIPES["integer"].split())
    return names.total() / weights, integers / weights, launch["weight_bytes"] / (N * K)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tuner", help="the nibblesmith program")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    arguments = parser.parse_args()
    print("| format | all | integer | packed bits | time for a weight | time for a byte |")
    print("|---|--:|--:|--:|--:|--:|")
    unit = None
    for scheme in ["iq4_nl", *arguments.schemes]:
        issued, integers, size = count(arguments.tuner, scheme)
        clocks = max(issued / ISSUED, integers / INTEGERS)
        unit = unit or (clocks, clocks / size)
        cells = [issued, integers, 8 * size, clocks / unit[0], clocks / size / unit[1]]
        print(f"| {scheme} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main()
