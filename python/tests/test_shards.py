"""Row and column shards, in two processes on gloo. Each runs this file."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from common import error, python
from torch import nn

from nibblesmith.torch import ColumnShard, Linear, RowShard


def test_two_processes_compute_what_one_does(tmp_path: Path) -> None:
    def run(rank: int) -> str:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        return python(__file__, rank, tmp_path / "store", GLOO_SOCKET_IFNAME=loopback)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, [0, 1])) == ["done\n"] * 2


def compare(whole: nn.Module, shard: nn.Module, k: int) -> None:
    x = torch.randn(2, 3, k, requires_grad=True)
    expected, found = whole(x), shard(x)
    assert error(found, expected) < 1e-5
    gradient = torch.randn_like(expected)
    ours, theirs = (torch.autograd.grad(y, x, gradient)[0] for y in (found, expected))
    assert error(ours, theirs) < 1e-5


def main(rank: int, store: str) -> None:
    file = dist.FileStore(store, 2)
    dist.init_process_group("gloo", store=file, rank=rank, world_size=2, timeout=timedelta(0, 600))
    torch.manual_seed(0)
    for scheme in ["q4_0", "gptq:group=32"]:
        up = Linear.from_float(nn.Linear(64, 192), scheme)
        down = Linear.from_float(nn.Linear(192, 40), scheme)
        compare(up, RowShard(up), 64)
        compare(down, ColumnShard(down), 192)
        pair = nn.Sequential(RowShard(up, gather=False), nn.ReLU(), ColumnShard(down, split=False))
        compare(nn.Sequential(up, nn.ReLU(), down), pair, 64)
    odd = Linear.from_float(nn.Linear(96, 7), "q4_0")
    with pytest.raises(ValueError, match="7 rows cannot be shared"):
        RowShard(odd)
    with pytest.raises(ValueError, match="cut through a block of q4_0"):
        ColumnShard(odd)
    dist.destroy_process_group()
    print("done")


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
