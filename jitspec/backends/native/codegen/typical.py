"""The sizes that a kernel is planned for, where the real ones come with each call.

They ignore the hints. A plan for 300 recorded rows would pack a large weight even for 3, and entries that
were recorded at different sizes would not share kernels.
"""

from __future__ import annotations

import math

from ....core.sizes import Size, is_symbolic
from ..ir.views import View, footprint

# A guess, near the geometric mean of the lengths and batches (2 to 1000) at which calls are short.
TYPICAL_SIZE = 64


def typical(size: int) -> int:
    """It keeps a constant factor, so `49 * n` stands for a multiple of 49."""
    if type(size) is not Size:
        return size
    factor = math.gcd(*size.terms.values())
    return factor * max(2, TYPICAL_SIZE // factor)


def typical_bytes(view: View) -> int:
    """The view's footprint. If it varies, windows that overlap are counted in full."""
    if not is_symbolic((view.shape, view.strides)):
        return footprint(view)
    return math.prod(map(typical, view.own().shape)) * view.dtype.itemsize
