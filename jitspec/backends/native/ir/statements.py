"""The few primitives that every operator is lowered to."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from ....core.ir import Node, Value
from .expressions import COUNTING, Expr, in_order, rewrite_loads
from .views import Buffer, View


class Map:
    """`out[i] = expr[i]` over `out.shape`, which is also the shape of every load.

    With `reduce` ("sum", "prod", "max" or "min"), dimensions where `out` has stride 0 are folded.
    With `along` as well, `out` gets the running result along that dimension instead.
    With `at`, each element is stored that much further on, in index order.
    With `required`, nothing is stored, and the hit is abandoned unless `expr` is true everywhere.
    """

    __slots__ = ("along", "at", "expr", "loads", "order", "origin", "out", "reduce", "required")

    def __init__(
        self,
        out: View,
        expr: Expr,
        reduce: str | None = None,
        along: int | None = None,
        at: Expr | None = None,
        required: bool = False,
    ) -> None:
        self.out, self.reduce, self.along, self.required = out, reduce, along, required
        self.origin: tuple[Node, ...] = ()  # the nodes that it stands for
        self._set(expr, at)

    def _set(self, expr: Expr, at: Expr | None) -> None:
        self.expr, self.at = expr, at
        self.order = in_order([expr] if at is None else [at, expr])
        self.loads = [e for e in self.order if e.op == "load"]

    def copy(self) -> Map:
        return copy.copy(self)

    def become(self, other: Map) -> None:
        self.out, self.expr, self.at, self.order, self.loads = (
            other.out,
            other.expr,
            other.at,
            other.order,
            other.loads,
        )

    def change_loads(self, change: Callable[[Expr], Expr]) -> None:
        new = rewrite_loads(self.order, change)
        self._set(new[self.expr], None if self.at is None else new[self.at])

    def change_views(self, change: Callable[[View], View]) -> None:
        self.out = change(self.out)
        self.change_loads(lambda e: Expr("load", e.dtype, e.args, change(e.view)))

    @property
    def views(self) -> list[View]:
        return [self.out, *(e.view for e in self.loads)]

    @property
    def indexes(self) -> bool:
        """Whether it reads or writes at positions that come from data."""
        return self.at is not None or any(e.args for e in self.loads)

    @property
    def is_pointwise(self) -> bool:
        return self.reduce is None and self.at is None and not self.required

    @property
    def reads(self) -> list[Buffer]:
        return [e.view.buffer for e in self.loads if e.view.buffer is not COUNTING]

    @property
    def writes(self) -> list[Buffer]:
        return [] if self.required else [self.out.buffer]

    @property
    def work(self) -> int:
        """Roughly the number of arithmetic instructions, were they not vectorised."""
        return self.out.numel * (2 + cost(self.order))


_COSTS = {"constant": 0, "div": 4, "sqrt": 6, "function": 20, "libm": 400}


def cost(order: list[Expr]) -> int:
    return sum(_COSTS.get(expr.op, 1) for expr in order)


class Tiling(NamedTuple):
    """The block of sums that a contraction keeps in registers."""

    vector: int  # the dimension that lanes run along
    lanes: int
    counts: tuple[int, ...]  # per dimension, how many positions (or vectors) one tile covers
    cycles: float  # an estimate for the whole contraction


@dataclasses.dataclass(eq=False)
class Contract:
    """`out = init + sum(a * b)`. All have one shape, and the sum runs where `out` has stride 0."""

    out: View
    a: View
    b: View
    init: View | None
    origin: tuple[Node, ...] = ()
    tiling: Tiling | None = None  # chosen by `packing.plan_products`

    @staticmethod
    def of(views: list[View]) -> Contract:
        return Contract(views[0], views[1], views[2], views[3] if len(views) > 3 else None)

    @property
    def views(self) -> list[View]:
        return [self.out, self.a, self.b] + ([self.init] if self.init else [])

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.views[1:]]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def work(self) -> int:
        return math.prod(self.out.shape)


@dataclasses.dataclass(eq=False)
class Window:
    """A buffer that starts at `start` and moves `step` elements with each iteration of a loop."""

    buffer: Buffer
    start: View
    step: int


class Count(NamedTuple):
    """A trip count that comes with the call: `length // divisor`, or with `remainder` `length % divisor`."""

    length: Value
    divisor: int
    remainder: bool


@dataclasses.dataclass(eq=False)
class Loop:
    count: int | Count
    windows: list[Window]
    body: list[Statement]
    origin: tuple[Node, ...] = ()

    def _outer(self, buffers: list[Buffer]) -> list[Buffer]:
        parents = {window.buffer: window.start.buffer for window in self.windows}
        return [parents.get(buffer.holder, buffer) for buffer in buffers]

    @property
    def reads(self) -> list[Buffer]:
        return self._outer([buffer for statement in self.body for buffer in statement.reads])

    @property
    def writes(self) -> list[Buffer]:
        return self._outer([buffer for statement in self.body for buffer in statement.writes])

    @property
    def trips(self) -> int:
        """The count, or a guess at it."""
        return (
            self.count
            if isinstance(self.count, int)
            else 1
            if self.count.remainder
            else 256 // self.count.divisor
        )

    @property
    def work(self) -> int:
        return self.trips * sum(statement.work for statement in self.body)


Statement = Map | Contract | Loop


@dataclasses.dataclass(eq=False)
class Segment:
    """Nodes that are left to torch or Python, then statements that run without them."""

    calls: list[Node] = dataclasses.field(default_factory=list)
    statements: list[Statement] = dataclasses.field(default_factory=list)


def blocks(segments: list[Segment]) -> list[list[Statement]]:
    """Each list of statements that run in a row."""
    outer = [segment.statements for segment in segments]
    return outer + [s.body for block in outer for s in block if isinstance(s, Loop)]


def flattened(statements: list[Statement]) -> list[Map | Contract]:
    return [inner for s in statements for inner in (flattened(s.body) if isinstance(s, Loop) else [s])]


def can_fail(statement: Statement) -> bool:
    return any(isinstance(inner, Map) and inner.required for inner in flattened([statement]))
