"""A trace JIT for small and recurrent PyTorch models that behaves as eager."""

from .api import clear, explain, jit, stats
from .cache import FallbackError, Stats, disable
from .spec import ArgumentSpec, TensorSpec

__version__ = "0.1.0"
__all__ = ["ArgumentSpec", "FallbackError", "Stats", "TensorSpec", "clear", "disable", "explain", "jit", "stats"]
