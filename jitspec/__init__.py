"""A trace JIT for small and recurrent PyTorch models that behaves as eager."""

import importlib
from typing import TYPE_CHECKING

from .api import clear, explain, jit, stats
from .cache import FallbackError, Stats, disable
from .precision import Precision
from .spec import ArgumentSpec, TensorSpec

__version__ = "0.1.0"
__all__ = [
    "ArgumentSpec",
    "FallbackError",
    "Precision",
    "ProgramError",
    "Stats",
    "TensorSpec",
    "clear",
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
    from . import nn
    from .loops import scan
    from .saved import ProgramError, load, save
else:
    # Imported on first use, to keep `import jitspec` quick.
    _MODULES = {"nn": ".nn", "scan": ".loops", "save": ".saved", "load": ".saved", "ProgramError": ".saved"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = importlib.import_module(_MODULES[name], __name__)
        globals()[name] = module if name == "nn" else getattr(module, name)
        return globals()[name]
