"""The rules that lower torch's operators. Importing a module here fills `builder.RULES`."""

from . import (  # noqa: F401
    attention,
    convolution,
    indexing,
    losses,
    movement,
    normalization,
    pointwise,
    products,
    recurrent,
    reductions,
    windows,
)
