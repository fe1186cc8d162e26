"""Leaves a float32 convolution to torch where a count of work says that torch is faster.

Torch pays for each call and for reordering its operands, but it skips the taps that fall on padding, and
its vectors run along the channels, so it wastes none on a small plane.
"""

from __future__ import annotations

import math

import torch

from .....core.ir import need
from .....core.sizes import hint, is_symbolic
from ...codegen import target
from ...codegen.convolution.plan import FMA, Direct, plan
from ...ir.views import View
from ..builder import Builder
from .windows import Windows

# The unit is the time of one multiplication in torch. The figures were fitted on one core with AVX-512.
PER_CALL, PER_WEIGHT, PER_ELEMENT = 4e6, 40, 30  # in torch, besides its multiplications
DIRECT, CONTRACTION = 0.8, 0.9  # for each multiplication in our kernels
DILATED = 1.2  # times longer in the direct method, whose bands then share few rows
ROW_OVERHEAD = 5  # pixels that a contraction wastes in each row, if their number varies
MIN_WORK = 1 << 23  # multiplications. A smaller layer always gets a kernel.
# Sizes that vary may outgrow the recorded ones. In a network, fusion pays for what the layer then loses.
# A layer that stands alone is judged as if it were this many times larger.
GROWTH = 8


def leave_if_slower(builder: Builder, out: View, x: View, weight: View, windows: Windows) -> None:
    if out.dtype is not torch.float32 or windows.is_pointwise:
        return
    growth = GROWTH if builder.is_alone and is_symbolic(out.shape) else 1
    if hint(weight.shape[1]) == 1 and hint(x.shape[1]) > 1:  # depthwise, and so bound by memory
        if is_symbolic(x.shape[2:]):
            builder.leave_if_alone(growth * x.numel)
        return
    work = hint(out.numel) * hint(weight.numel) // hint(out.shape[1])
    if work >= MIN_WORK:
        ours = work * _time_per_multiplication(out, x, weight, windows)
        torchs = work * _share_inside(x, windows) + PER_ELEMENT * hint(x.numel + out.numel)
        fixed = PER_CALL + PER_WEIGHT * hint(weight.numel)
        need(growth * (ours - torchs) <= fixed, "torch wastes less on its padding and short rows")


def _time_per_multiplication(out: View, x: View, weight: View, windows: Windows) -> float:
    statement = windows.as_statement(out, x, weight)
    if statement is None:
        columns = out.shape[-1]
        return CONTRACTION * (1 + ROW_OVERHEAD / hint(columns) if is_symbolic(columns) else 1)
    method = plan(statement, target.host())
    if not isinstance(method, Direct):
        return 0  # Winograd's method saves more multiplications than the padding does
    g = method.geometry
    least_cycles = FMA * g.filters * g.channels * g.taps * g.rows * g.columns / method.lanes
    return DIRECT * (DILATED if g.down.dilation > 1 else 1) * method.cycles / least_cycles


def _share_inside(x: View, windows: Windows) -> float:
    """Of all the taps of all the windows, those that do not fall on padding."""
    parts = x.shape[2:], windows.counts, windows.size, windows.stride, windows.padding, windows.dilation
    return math.prod(_share_along(*map(hint, axis)) for axis in zip(*parts, strict=True))


def _share_along(length: int, count: int, size: int, stride: int, padding: int, dilation: int) -> float:
    inside = 0
    for tap in range(size):
        start = tap * dilation - padding  # where the first window has it
        first, last = max(-(start // stride), 0), min((length - 1 - start) // stride, count - 1)
        inside += max(last - first + 1, 0)
    return inside / (count * size)
