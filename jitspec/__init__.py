"""A trace JIT for small and recurrent PyTorch models that behaves as eager."""

from typing import TYPE_CHECKING

from . import nn
from .api import clear, explain, jit, stats
from .cache import FallbackError, Stats, disable
from .core.spec import ArgumentSpec
from .core.tensor_spec import TensorSpec
from .frontend import pickles as _pickles  # noqa: F401  # so that pickles find their classes
from .frontend.deferring import defer
from .frontend.precision import Precision
from .loops import scan

__version__ = "0.2.0"
__all__ = [
    "ArgumentSpec",
    "FallbackError",
    "Precision",
    "ProgramError",
    "Stats",
    "TensorSpec",
    "clear",
    "defer",
    "disable",
    "explain",
    "jit",
    "load",
    "nn",
    "save",
    "scan",
    "stats",
]

if TYPE_CHECKING:
    from .saved import ProgramError, load, save
else:

    def __getattr__(name: str) -> object:
        if name not in ("ProgramError", "load", "save"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import saved  # on first use, to keep `import jitspec` quick

        return getattr(saved, name)
