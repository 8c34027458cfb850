"""Counts the instructions of a kernel's main loop, for each weight and by pipe.

It needs no GPU, but NVRTC in LD_LIBRARY_PATH and nvdisasm in PATH:

    pip install nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
    python benches/cuda/count_instructions.py target/release/nibblesmith --kernel mma_direct --rows 8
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

# The instructions that multiply, and all that a usual turn of a loop cannot skip: those, and
# copying weights, dividing and storing activations.
PRODUCTS_BY = ["HGMMA", "HMMA", "IMMA", "IDP"]
WORK = [*PRODUCTS_BY, "LDGSTS", "MUFU", "STS"]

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
    is_conditional: bool
    is_work: bool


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
    for at, guard, name, rest in re.findall(r"/\*(\w+)\*/\s+(@\S+ )?(\w+)([^;]*);", text):
        label = re.search(r"\.L_\w+", rest) if name == "BRA" and ".DIV" not in rest else None
        target, is_conditional = labels[label[0]] if label else None, bool(guard) or "," in rest
        is_work = name in WORK or (name == "LDG" and ".CONSTANT" in rest and ".128" in rest)
        instructions.append(Instruction(int(at, 16), name, target, is_conditional, is_work))
    return instructions


def usual_path(code: list[Instruction]) -> list[Instruction]:
    """The shortest way through `code` that does the most work.

    Other ways are rare, such as a change of units, or loads at the ragged end of a row.
    """
    paths = {code[0].address: (0, list[Instruction]())}
    for it in code:
        if it.address not in paths:
            continue
        work, path = paths.pop(it.address)
        work, path = work + it.is_work, [*path, it]
        follows = [it.address + 16] if it.target is None or it.is_conditional else []
        for to in follows + ([it.target] if it.target and it.target > it.address else []):
            if to not in paths or (work, -len(path)) > (paths[to][0], -len(paths[to][1])):
                paths[to] = work, path
    return path


def loop_around(kernel: list[Instruction], names: list[str]) -> tuple[int, int]:
    """The first and last address of the shortest loop that has the last of each of `names`."""
    wanted = {it.name: it.address for it in kernel if it.name in names}.values()
    jumps = [(it.target, it.address) for it in kernel if it.target is not None]
    # What follows the last exit is for rare cases, and jumps back when it is done.
    end = max(it.address for it in kernel if it.name == "EXIT")
    loops = [(to, at) for to, at in jumps if to <= min(wanted) and max(wanted) < at < end]
    return min(loops, key=lambda loop: loop[1] - loop[0])


def measure(kernel: list[Instruction], variant: str, source: str) -> dict[str, float]:
    """Thread instructions for each weight, by pipe."""
    chunk = int(re.findall(r"int CHUNK = (\d+);", source)[0])
    first, last = loop_around(kernel, [*PRODUCTS_BY, "LDGSTS"])
    path = usual_path([it for it in kernel if first <= it.address <= last])
    if "_mma_" in variant and chunk > 128:
        # An inner loop takes the two halves of a chunk.
        first, last = loop_around(kernel, PRODUCTS_BY)
        path += [it for it in path if first <= it.address <= last]
    # A turn takes a chunk of each panel. A thread has one row of it, or a quarter of two.
    weights = chunk * int(re.findall(r"_p(\d+)_", variant)[0]) // (1 if "matvec" in variant else 2)
    names = Counter(it.name for it in path)
    pipes = {pipe: sum(names[name] for name in members.split()) for pipe, members in PIPES.items()}
    counts = {"all": len(path), **pipes, "other": len(path) - sum(pipes.values())}
    return {pipe: number / weights for pipe, number in counts.items()}


def shares(counts: dict[str, float], launch: Any) -> list[float]:
    """The time that issuing takes, over that of the tensor cores and that of each memory."""
    clocks = max(counts["all"] / ISSUED, counts["integer"] / INTEGERS)
    rows = int(re.findall(r"_m(\d+)_", launch["variant"])[0])
    weight_bytes = launch["weight_bytes"] / (launch["n"] * launch["k"])
    others = [rows / PRODUCTS, *(weight_bytes / rate for rate in MEMORY_BYTES.values())]
    return [clocks / other for other in others]


def emit(tuner: str, kernel: str, flags: str) -> Any:
    """The program whose variant is `kernel` and then its sizes."""
    command = [tuner, "emit", *f"--backend cuda --arch 90 --json {flags}".split()]
    programs = map(json.loads, subprocess.check_output(command, text=True).splitlines())
    found = [it for it in programs if f"_{kernel}_m" in it["name"]]
    if not found:
        raise SystemExit(f"`emit {flags}` has no {kernel} kernel")
    return found[0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tuner", help="the nibblesmith program")
    parser.add_argument("--kernel", default="wgmma", help="a variant's name up to its sizes")
    parser.add_argument("--rows", type=int, default=128, help="M, for a matrix of 14336 x 4096")
    parser.add_argument("--schemes", nargs="+", default=SCHEMES)
    parser.add_argument("--elements", nargs="+", default=["bf16", "f16"])
    arguments = parser.parse_args()
    # Only GEMV quantizes x, and `measure` finds its loop by the integer products.
    mode = "i8" if arguments.kernel.startswith("matvec") else "f32"
    columns = ["all", *PIPES, "other", "of tensor time", *(f"of {it}" for it in MEMORY_BYTES)]
    print(f"| format | `x` | {' | '.join(columns)} |\n|---|---|{'--:|' * len(columns)}")
    variants = set()
    for element in arguments.elements:
        for scheme in arguments.schemes:
            flags = f"--scheme {scheme} --activations {mode} --element {element}"
            shape = f"--shape {arguments.rows}x14336x4096"
            program = emit(arguments.tuner, arguments.kernel, f"{flags} {shape}")
            source, launch = program["source"], program["launches"][0]
            counts = measure(disassemble(compile_cubin(source)), launch["variant"], source)
            variants.add(launch["variant"].partition("_")[2])
            cells = [f"{number:.2f}" for number in counts.values()]
            cells += [f"{share:.0%}" for share in shares(counts, launch)]
            print(f"| {scheme} | {element} | {' | '.join(cells)} |", flush=True)
    print(f"\nVariants: {', '.join(sorted(variants))}")


if __name__ == "__main__":
    main()
