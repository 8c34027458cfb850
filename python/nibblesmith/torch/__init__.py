"""Quantized layers and models for PyTorch."""

from ._evaluate import Evaluation, evaluate
from ._linear import Linear
from ._load import load, load_
from ._quantize import calibrate, quantize_
from ._shards import ColumnShard, RowShard

__all__ = [
    "ColumnShard",
    "Evaluation",
    "Linear",
    "RowShard",
    "calibrate",
    "evaluate",
    "load",
    "load_",
    "quantize_",
]
