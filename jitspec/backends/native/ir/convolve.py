"""The statement for convolutions that have kernels of their own."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from ....core.ir import Node
from .expressions import Expr, in_order
from .views import Buffer, View, printed

CHANNELS_LAST = (0, 2, 3, 1)  # the dimensions, from the outermost
MAX_POOL = 9  # sums in a window that an epilogue pools. A tile has registers for at least one such window.


class Axis(NamedTuple):
    """How a convolution's window slides along one dimension. `padding` is what lies before the input."""

    size: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1


@dataclasses.dataclass(eq=False)
class Convolve:
    """A convolution in float32, of tensors whose dimensions are batch, channel, row and column.

    Whatever a window sees outside `x` counts as `fill`. Without `filters`, it takes each window's maximum.
    Only the batch may vary. The `epilogue` is as in a `Contract`, and its loads have the shape of `out`.
    With `declines`, it declines a weight that is not finite, and may decline any sum that is not.

    A *filterwise* one has no padding, and `filters` and `out` have the filters innermost. With a `pool`,
    each element of `out` comes from a window of that many sums, which its epilogue reads by position.
    """

    out: View
    x: View
    filters: View | None
    axes: tuple[Axis, Axis]
    origin: tuple[Node, ...] = ()
    epilogue: Expr | None = None
    declines: bool = False
    is_filterwise: bool = False
    pool: tuple[int, int] = (1, 1)
    # These two are set by `convolutions.plan_convolutions`. Each worker has its own part of the workspace.
    workers: int = 0  # the most threads that can share it, or 0 if that does not pay
    workspace: View | None = None

    def __repr__(self) -> str:
        return printed(self)

    @property
    def fill(self) -> float:
        return 0.0 if self.filters else -math.inf

    @property
    def is_depthwise(self) -> bool:
        return self.filters is None or (self.filters.shape[1] == 1 and self.out.shape[1] == self.x.shape[1])

    @property
    def spread(self) -> int:
        """The columns in each vector of a filterwise one. Each weight lies that many times in a row."""
        assert self.filters is not None
        return self.filters.strides[0]

    @property
    def loads(self) -> list[View]:
        """Of the epilogue."""
        return [] if self.epilogue is None else [e.view for e in in_order([self.epilogue]) if e.op == "load"]

    @property
    def views(self) -> list[View]:
        return [view for view in (self.out, self.x, self.filters, self.workspace) if view] + self.loads

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in (self.x, self.filters, *self.loads) if view]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in (self.out, self.workspace) if view]

    @property
    def work(self) -> int:
        channels = self.filters.shape[1] if self.filters else 1
        return self.out.numel * math.prod(self.pool) * channels * math.prod(axis.size for axis in self.axes)
