"""The sizes that a kernel is planned for, where the real ones come with each call.

They ignore the hints. A plan for 300 recorded rows would pack a large weight even for 3, and entries that
were recorded at different sizes would not share kernels.
"""

from __future__ import annotations

import math

from ....core.sizes import Size, is_symbolic
from ..ir.views import View, footprint

# Guesses. Tiles are chosen for the first. The choice of what to pack must suit all of the others.
TYPICAL_SIZE = 64
SIZES_TO_SUIT = 4, 32, 256


def typical(size: int, near: int = TYPICAL_SIZE) -> int:
    """It keeps a constant factor, so `49 * n` stands for a multiple of 49."""
    if type(size) is not Size:
        return size
    factor = math.gcd(*size.terms.values())
    return factor * max(2, near // factor)


def typical_bytes(view: View) -> int:
    """The view's footprint. If it varies, windows that overlap are counted in full."""
    if not is_symbolic((view.shape, view.strides)):
        return footprint(view)
    return math.prod(map(typical, view.own().shape)) * view.dtype.itemsize
