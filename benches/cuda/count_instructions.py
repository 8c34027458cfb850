"""Counts the instructions of the wgmma kernels' main loops, for each weight and by pipe.

It needs no GPU, but NVRTC in LD_LIBRARY_PATH and nvdisasm in PATH:

    pip install nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
    python benches/cuda/count_instructions.py target/release/nibblesmith
"""

import argparse
import ctypes
import json
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import dataclass
from typing import Any

SCHEMES = [
    *["q4_0", "q4_1", "q4_k", "q5_k", "q6_k", "q8_0", "q3_k", "q2_k"],
    *["iq4_nl", "mxfp4", "nvfp4", "iq3_xxs", "iq2_xs", "iq1_s"],
]

# The rest counts as "other": tensor cores, branches, barriers, and work that a warp does once.
PIPES = {
    "integer": "LOP3 SHF PRMT IADD3 VIADD LEA SEL MOV ISETP FSETP FSEL FMNMX VIMNMX PLOP3 F2FP",
    "float": "HFMA2 HADD2 HMUL2 FFMA FADD FMUL IMAD",
    "load": "LDS LDG LDC LD SHFL",
}

# A thread gives each wgmma eight weights.
WEIGHTS = 8

# What a multiprocessor does in a clock: thread instructions, those of them on the integer pipe,
# and products on tensor cores.
ISSUED, INTEGERS, PRODUCTS = 128, 64, 2048
# Its share of the memory's bytes in a clock, with 132 of them at 1.8 GHz.
MEMORY_BYTES = {"H100": 3.0e12 / 132 / 1.8e9, "H200": 4.25e12 / 132 / 1.8e9}


@dataclass
class Instruction:
    address: int
    name: str
    # Where a branch leads.
    target: int | None


def compile_cubin(source: str) -> bytes:
    nvrtc = ctypes.CDLL("libnvrtc.so.13")
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = [b"-arch=sm_90a", b"-std=c++17", b"-DCONSTANT_WEIGHTS"]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        raise SystemExit("NVRTC cannot compile the kernel for sm_90a")
    nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
    cubin = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return cubin.raw


def disassemble(cubin: bytes) -> list[Instruction]:
    """The kernel `multiply`."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output(["nvdisasm", "--print-code", file.name], text=True)
    text = text.split("\n.text.multiply:")[1].split("\t.section")[0]
    labels = {
        name: int(at, 16)
        for name, at in re.findall(r"^(\.L_\w+):(?=[^/]*/\*(\w+)\*/)", text, re.MULTILINE)
    }
    instructions = []
    for at, name, rest in re.findall(r"/\*(\w+)\*/\s+(?:@\S+ )?(\w+)([^;]*);", text):
        label = re.search(r"\.L_\w+", rest) if name == "BRA" else None
        instructions.append(Instruction(int(at, 16), name, labels[label[0]] if label else None))
    return instructions


def main_loop(kernel: list[Instruction]) -> list[Instruction]:
    """The usual path through the shortest loop around the wgmmas.

    A forward branch within it skips what is rare, such as a change of units.
    """
    wgmmas = [it.address for it in kernel if it.name == "HGMMA"]
    jumps = [(it.address, it.target) for it in kernel if it.target is not None]
    loops = [(to, at) for at, to in jumps if to <= wgmmas[0] and wgmmas[-1] < at]
    first, last = min(loops, key=lambda loop: loop[1] - loop[0])
    skipped = [(at, to) for at, to in jumps if first <= at < to <= last]
    assert not any(at < wgmma < to for at, to in skipped for wgmma in wgmmas)
    return [
        it
        for it in kernel
        if first <= it.address <= last and not any(at < it.address < to for at, to in skipped)
    ]


def count(loop: list[Instruction]) -> dict[str, float]:
    names = Counter(it.name for it in loop)
    pipes = {pipe: sum(names[name] for name in members.split()) for pipe, members in PIPES.items()}
    counts = {"all": len(loop), **pipes, "other": len(loop) - sum(pipes.values())}
    return {pipe: number / (WEIGHTS * names["HGMMA"]) for pipe, number in counts.items()}


def shares(counts: dict[str, float], launch: Any) -> list[float]:
    """The time that issuing takes, over that of the tensor cores and that of each memory."""
    clocks = max(counts["all"] / ISSUED, counts["integer"] / INTEGERS)
    rows = int(launch["variant"].split("_")[2].removeprefix("m"))
    weight_bytes = launch["weight_bytes"] / (launch["n"] * launch["k"])
    others = [rows / PRODUCTS, *(weight_bytes / rate for rate in MEMORY_BYTES.values())]
    return [clocks / other for other in others]


def emit(tuner: str, scheme: str, element: str, shape: str) -> Any:
    flags = f"--backend cuda --arch 90 --json --scheme {scheme} --element {element} --shape {shape}"
    lines = subprocess.check_output([tuner, "emit", *flags.split()], text=True).splitlines()
    return next(program for program in map(json.loads, lines) if "wgmma" in program["name"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tuner", help="the nibblesmith program")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--elements", nargs="+", default=["bf16", "f16"])
    parser.add_argument("--shape", default="128x14336x4096")
    arguments = parser.parse_args()
    columns = ["all", *PIPES, "other", "of tensor time", *(f"of {it}" for it in MEMORY_BYTES)]
    print(f"| format | `x` | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    variants = set()
    for element in arguments.elements:
        for scheme in arguments.schemes:
            program = emit(arguments.tuner, scheme, element, arguments.shape)
            counts = count(main_loop(disassemble(compile_cubin(program["source"]))))
            launch = program["launches"][0]
            variants.add(launch["variant"].partition("_")[2])
            cells = [f"{number:.2f}" for number in counts.values()]
            cells += [f"{share:.0%}" for share in shares(counts, launch)]
            print(f"| {scheme} | {element} | {' | '.join(cells)} |", flush=True)
    print(f"\nVariants: {', '.join(sorted(variants))}")


if __name__ == "__main__":
    main()
