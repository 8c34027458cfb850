"""Describe a quantization format in a few lines, and quantize NumPy arrays and tensors to it.

`nibblesmith.torch` has layers and whole models.
"""

from ._native import VERSION as __version__
from ._quantized import Quantized, dequantize, quantize
from ._scheme import Scheme, formats

__all__ = ["Quantized", "Scheme", "__version__", "dequantize", "formats", "quantize"]
