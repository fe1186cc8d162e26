"""Functions as polynomials in pieces, for processors that look up a vector of coefficients in one step."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import torch

from ..ir.expressions import Expr, Table, at_most, fma
from .target import Target

ENTRIES = 16  # of a table: the float32s in a vector of AVX-512
_STEP, _DEGREE = 0.5, 5
_FLAT = 6  # from here the normal distribution is 1 in float32
_ROUNDER = 1.5 * 2.0**23 * _STEP  # adding it rounds to whole steps, and keeps their count in the low bits


@functools.cache
def _normal_tables() -> list[Table]:
    """The coefficients of `ndtr - 0.5` around each step, highest first. They fit at Chebyshev's nodes."""
    nodes = np.cos((np.arange(_DEGREE + 1) + 0.5) * math.pi / (_DEGREE + 1)) * _STEP / 2
    centres = np.arange(0, _FLAT, _STEP)
    values = [[math.erf((centre + node) / math.sqrt(2)) / 2 for centre in centres] for node in nodes]
    fits, flat = np.polyfit(nodes, values, _DEGREE), [0.0] * _DEGREE + [0.5]
    rest = ENTRIES - len(centres)
    return [Table((*row, *[last] * rest)) for row, last in zip(fits.tolist(), flat, strict=True)]


def _ndtr(x: Expr) -> Expr:
    size = at_most(abs(x), _FLAT)
    shifted = size + _ROUNDER
    piece, offset = shifted.bits_as(torch.int32), size - (shifted - _ROUNDER)
    coefficients = (Expr("lookup", x.dtype, (piece,), table) for table in _normal_tables())
    half = functools.reduce(lambda total, coefficient: fma(total, offset, coefficient), coefficients)
    return half.apply("copysign", x) + 0.5


# For float32, within the same error bounds as their namesakes in `functions`.
TABULATED: dict[str, Callable[..., Expr]] = {"tabulated_ndtr": _ndtr}


def best_definition(function: str, target: Target) -> str:
    """The name of the one that is faster on this processor."""
    name = f"tabulated_{function}"
    return name if name in TABULATED and target.has_lookups else function
