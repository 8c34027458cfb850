"""Counts the instructions of the integer kernel's main loop and epilogue, for each size of tile.

It needs no GPU, but NVRTC in LD_LIBRARY_PATH and nvdisasm in PATH:

    pip install nvidia-cuda-nvrtc nvidia-cuda-nvdisasm
    python benches/cuda/count_imma.py target/release/nibblesmith
"""

import argparse
import json
import subprocess

from count_instructions import ISSUED, compile_cubin, disassemble, loop_around, usual_path

# Each gets another tile on the device that `emit` plans for.
PROBLEMS = [
    "--conv=32x256x14x14,256x256x3x3,padding=1,channels_last",
    "--conv=32x64x56x56,64x64x3x3,padding=1,channels_last",
    "--conv=1x128x28x28,512x128x1x1,channels_last",
    "--shape=4096x4096x4096",
    "--shape=16x4096x4096",
]
# The products of one matrix instruction, and those that mma.sync makes in a clock at its best.
PRODUCTS, PEAK = 16 * 8 * 32, 3072
# The outputs of one wide store.
RUN = 8


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tuner", help="the nibblesmith program")
    tuner = parser.parse_args().tuner
    print("| problem | tile | `mma.sync` | all | of tensor time | for each output |")
    print("|---|---|--:|--:|--:|--:|")
    for problem in PROBLEMS:
        flags = "--backend cuda --arch 90 --json --scheme int8 --activations quantized"
        lines = subprocess.check_output([tuner, "emit", problem, *flags.split()], text=True)
        program = next(it for it in map(json.loads, lines.splitlines()) if "imma" in it["name"])
        kernel = disassemble(compile_cubin(program["source"]))
        first, last = loop_around(kernel, ["IMMA"])
        loop = usual_path([it for it in kernel if first <= it.address <= last])
        products = sum(it.name == "IMMA" for it in loop)
        share = 32 * len(loop) / ISSUED / (products * PRODUCTS / PEAK)
        # The last two stores are wide ones, with one run's epilogue between them.
        stores = [index for index, it in enumerate(kernel) if it.name == "STG"]
        tile = program["launches"][0]["variant"].partition("imma_")[2]
        cells = [products, len(loop), f"{share:.0%}", f"{(stores[-1] - stores[-2]) / RUN:.0f}"]
        size = problem.partition("=")[2].removesuffix(",channels_last")
        print(f"| {size} | `{tile}` | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
