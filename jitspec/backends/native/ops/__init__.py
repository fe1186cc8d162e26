"""The rules that lower torch's operators. Importing a module here fills `builder.RULES`."""

from . import (
    attention,
    indexing,
    movement,
    normalization,
    pointwise,
    products,
    recurrent,
    reductions,
    windows,
)

__all__ = [
    "attention",
    "indexing",
    "movement",
    "normalization",
    "pointwise",
    "products",
    "recurrent",
    "reductions",
    "windows",
]
