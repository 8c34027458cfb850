"""Times oneDNN's int8 convolution through PyTorch, for the `conv` benchmark.

Takes the number of threads. Each line of input is a layer, as `size inputs outputs kernel stride
groups`, and the seconds to spend on it; the answer is the median call in microseconds.
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable

# Two of OpenMP's threads that woke on one core would spin for each other all round.
os.environ.setdefault("OMP_PROC_BIND", "true")

import torch


@functools.lru_cache(maxsize=1)
def layer(
    size: int, inputs: int, outputs: int, kernel: int, stride: int, groups: int
) -> Callable[[], object]:
    """Channels-last u8 in and out, a scale for each output channel, bias and ReLU."""
    x = torch.randint(0, 256, (1, inputs, size, size), dtype=torch.uint8)
    x = x.contiguous(memory_format=torch.channels_last)
    weights = torch.randint(
        -127, 128, (outputs, inputs // groups, kernel, kernel), dtype=torch.int8
    )
    scales, zeros = torch.full([outputs], 0.001), torch.zeros(outputs, dtype=torch.int64)
    bias = torch.randn(outputs)
    geometry = [stride] * 2, [kernel // 2] * 2, [1, 1], groups
    packed = torch.ops.onednn.qconv_prepack(weights, scales, 0.02, 0, *geometry, x.shape)
    return lambda: torch.ops.onednn.qconv_pointwise(
        x, 0.02, 0, packed, scales, zeros, bias, *geometry, 0.05, 0, None, "relu", [], ""
    )


def median_us(call: Callable[[], object], seconds: float) -> float:
    call()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return statistics.median(times)


def wait_until_idle() -> None:
    """OpenMP's workers spin after a call, on the cores that the other side is about to use."""
    tick = 0.011  # Their time may be counted only a hundred times a second.
    for _ in range(100):
        before = time.process_time()
        time.sleep(tick)
        if time.process_time() - before < tick / 10:
            return
    sys.exit("PyTorch's threads never sleep; unset OMP_WAIT_POLICY")


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]))
    print(f"PyTorch {torch.__version__}", flush=True)
    for line in sys.stdin:
        *sizes, seconds = line.split()
        median = median_us(layer(*map(int, sizes)), float(seconds))
        wait_until_idle()
        print(median, flush=True)


if __name__ == "__main__":
    main()
