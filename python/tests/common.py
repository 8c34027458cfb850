"""Inputs and comparisons."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

import pytest
import torch
from torch import Tensor

ROOT = Path(__file__).parents[2]
IDS = torch.randint(96, (4, 48), generator=torch.Generator().manual_seed(1))

# No built-in format has these numerics.
THREE_BIT = """
#[derive(Scheme, Clone, Copy)]
#[scheme(block = 32, value = d * LEVELS[q[i]])]
#[table(LEVELS: [i8; 8] = [-31, -18, -10, -3, 3, 10, 18, 31])]
#[unpack(q: [u3; 32] = |i| bits(qs, 3 * i))]
#[repr(C)]
struct ThreeBit { d: f16, qs: [u8; 12] }
"""


def error(found: Tensor, expected: Tensor) -> float:
    """The norm of the difference, over that of `expected`."""
    assert found.shape == expected.shape
    found, expected = found.detach().double(), expected.detach().double()
    return float((found - expected).norm() / expected.norm())


def correlated(rows: int, k: int) -> Tensor:
    """Inputs that lie near a few directions, as a layer's do."""
    return torch.randn(rows, 12) @ torch.randn(12, k) + 0.3 * torch.randn(rows, k)


def python(*arguments: Any, **variables: Any) -> str:
    """What another Python prints, which must succeed."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=900,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def lacks(reason: str) -> NoReturn:
    if os.environ.get("NIBBLESMITH_NO_SKIP"):
        pytest.fail(reason)
    pytest.skip(reason)


def command(folder: Path, *arguments: Any) -> None:
    """Runs `nibblesmith`, which must succeed."""
    path = shutil.which("nibblesmith") or lacks("the command `nibblesmith` is not on the PATH")
    subprocess.run([path, *map(str, arguments)], cwd=folder, check=True)


def write_gguf(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def logits(model: Any) -> Tensor:
    with torch.no_grad():
        found: Tensor = model(IDS[:1]).logits
    return found


def tiny(architecture: str = "llama", **changes: Any) -> Any:
    """A causal language model with random weights, which are large enough to matter."""
    import transformers

    sizes = {"vocab_size": 96, "bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.1}
    sizes |= {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.AutoConfig.for_model(architecture, **(sizes | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model
