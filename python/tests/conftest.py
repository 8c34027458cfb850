"""What the tests share. They run against the installed package."""

import os
from collections.abc import Iterator
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
# Before the package reads it, so that nothing lands in the user's own cache.
os.environ["NIBBLESMITH_CACHE"] = str(ROOT / "target" / "cache")
os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True)
def seeded() -> Iterator[None]:
    torch.manual_seed(0)
    yield
