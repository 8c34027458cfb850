"""IREE's grouped u4 matmul, on one thread. Needs iree-base-compiler and iree-base-runtime.

Prints the version, then answers each line. `M N K GROUP` compiles that product. `run` gives the
seconds of one run in f32, and of one with IREE's 16-bit reassociation.
"""

import subprocess
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from string import Template

import numpy as np
from iree import compiler, runtime
from iree.compiler.tools.binaries import find_tool

FUSE = "builtin.module(func.func(iree-global-opt-fuse-dequantization-matmul))"
FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
]


def forms(m: int, n: int, k: int, group: int) -> list[Callable[[], object]]:
    template = Template(Path(__file__).with_name("grouped_matmul.mlir").read_text())
    plain = template.substitute(m=m, n=n, groups=k // group, group=group, size=n * k // 2)
    # The compiler's own flag for this pass never matches, so it runs first.
    command = [find_tool("iree-opt"), f"--pass-pipeline={FUSE}"]
    fused = subprocess.check_output(command, input=plain, text=True)
    if "xi16>" not in fused:
        raise RuntimeError("IREE did not reassociate the product")
    rng = np.random.default_rng(0)
    shapes = [(m, k // group, group), (n, k // group), (n, k // group)]
    floats = [rng.random(shape, np.float32) for shape in shapes]
    codes = rng.integers(-128, 128, n * k // 2, np.int8)

    def load(program: str) -> Callable[[], object]:
        binary = compiler.compile_str(program, extra_args=FLAGS)
        module = runtime.load_vm_flatbuffer(binary, driver="local-sync")
        device = module._context.config.device
        inputs = [runtime.asdevicearray(device, array) for array in [*floats, codes]]
        return lambda: module.main(*inputs)

    return [load(plain), load(fused)]


def seconds(run: Callable[[], object]) -> float:
    # Once beforehand, so that the weights are as warm as the other side's.
    run()
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    print(f"IREE {version('iree-base-compiler')}", flush=True)
    runs: list[Callable[[], object]] = []
    for line in sys.stdin:
        if line.strip() == "run":
            print(*map(seconds, runs), flush=True)
        else:
            runs = forms(*map(int, line.split()))
            print(flush=True)


if __name__ == "__main__":
    main()
