"""Quantized layers and models for PyTorch."""

from ._evaluate import Evaluation, evaluate
from ._experts import Experts
from ._linear import Linear
from ._load import load, load_
from ._quantize import calibrate, quantize_
from ._rows import Joined
from ._shards import ColumnShard, RowShard

__all__ = [
    "ColumnShard",
    "Evaluation",
    "Experts",
    "Joined",
    "Linear",
    "RowShard",
    "calibrate",
    "evaluate",
    "load",
    "load_",
    "quantize_",
]
