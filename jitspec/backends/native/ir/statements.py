"""The few primitives that every operator is lowered to."""

from __future__ import annotations

import copy
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ....core.ir import Graph, Node, Value
from .algorithms import Algorithm
from .complex_numbers import Parts
from .convolve import Convolve
from .expressions import COUNTING, Expr, in_order, rewrite_loads
from .views import Buffer, View, printed

TYPICAL_LENGTH = 256  # a guess at a scan's length, which only the call knows
MAX_HEAD_SIZE = 256  # of an `Attend`, whose kernel keeps a block of queries on the stack


class Map:
    """`out[i] = expr[i]` over `out.shape`, which is also the shape of every load.

    With `reduce` ("sum", "prod", "max" or "min"), dimensions where `out` has stride 0 are folded.
    With `along` as well, `out` gets the running result along that dimension instead.
    With `at`, each element is stored that much further on, in index order.
    With `required`, nothing is stored, and the hit is abandoned unless `expr` is true everywhere.
    With `declines` as well, the hit is then replayed. See `can_decline`.
    With `others`, it also stores each of those expressions in its view, once it has made all loads for that
    element. Only `merging` and the passes after it meet such a statement.
    """

    __slots__ = (
        "along",
        "at",
        "declines",
        "expr",
        "loads",
        "order",
        "origin",
        "others",
        "out",
        "reduce",
        "required",
    )

    def __init__(
        self,
        out: View,
        expr: Expr,
        reduce: str | None = None,
        along: int | None = None,
        at: Expr | None = None,
        required: bool = False,
        others: tuple[tuple[View, Expr], ...] = (),
        declines: bool = False,
    ) -> None:
        self.out, self.reduce, self.along, self.required = out, reduce, along, required
        self.origin: tuple[Node, ...] = ()  # the nodes that it stands for
        self.others, self.declines = others, declines
        self._set(expr, at)

    def __repr__(self) -> str:
        return printed(self)

    def _set(self, expr: Expr, at: Expr | None) -> None:
        self.expr, self.at = expr, at
        self.order = in_order(([expr] if at is None else [at, expr]) + [other for _, other in self.others])
        self.loads = [e for e in self.order if e.op == "load"]

    def copy(self) -> Map:
        return copy.copy(self)

    def become(self, other: Map) -> None:
        self.out, self.expr, self.at = other.out, other.expr, other.at
        self.order, self.loads = other.order, other.loads

    def change_loads(self, change: Callable[[Expr], Expr]) -> None:
        new = rewrite_loads(self.order, change)
        self.others = tuple([(view, new[other]) for view, other in self.others])
        self._set(new[self.expr], None if self.at is None else new[self.at])

    def change_views(self, change: Callable[[View], View]) -> None:
        self.out = change(self.out)
        self.others = tuple([(change(view), other) for view, other in self.others])
        self.change_loads(lambda e: Expr("load", e.dtype, e.args, change(e.view)))

    @property
    def views(self) -> list[View]:
        return [self.out, *(e.view for e in self.loads), *(view for view, _ in self.others)]

    @property
    def indexes(self) -> bool:
        """Whether it reads or writes at positions that come from data."""
        return self.at is not None or any(e.args for e in self.loads)

    @property
    def is_pointwise(self) -> bool:
        return self.reduce is None and self.at is None and not self.required and not self.others

    @property
    def reads(self) -> list[Buffer]:
        return [e.view.buffer for e in self.loads if e.view.buffer is not COUNTING]

    @property
    def writes(self) -> list[Buffer]:
        first = [] if self.required else [self.out.buffer]
        return first + [view.buffer for view, _ in self.others] if self.others else first

    @property
    def work(self) -> int:
        """Roughly the number of arithmetic instructions, were they not vectorised. It may be a `Size`."""
        return self.out.numel * (2 + cost(self.order))


# Rough costs in additions. "function" is about the length of a definition in `functions`, and "libm" is a
# scalar call for each lane.
_COSTS = {"constant": 0, "div": 4, "sqrt": 6, "function": 20, "libm": 400}


def cost_of(op: str) -> int:
    return _COSTS.get(op, 1)


def cost(order: list[Expr]) -> int:
    return sum(cost_of(expr.op) for expr in order)


class Tiling(NamedTuple):
    """The block of sums that a contraction keeps in registers."""

    vector: int  # the dimension that lanes run along
    lanes: int
    counts: tuple[int, ...]  # per dimension, how many positions (or vectors) one tile covers
    cycles: float  # an estimate for the whole contraction
    streams: bool = False  # whether a large weight is read where it lies, and so has to be prefetched
    bypasses_caches: bool = False  # whether the weight is not worth keeping in them
    repeats: bool = False  # whether one row meets a weight that the call reads again, in the dot form


@dataclasses.dataclass(eq=False)
class Contract:
    """`out = init + sum(a * b)`. All have one shape, and the sum runs where `out` has stride 0.

    With an `epilogue`, that value is its `total`, and `out` gets the epilogue's. Its loads have that shape
    too. Only `epilogues` and the passes after it meet such a statement.
    """

    out: View
    a: View
    b: View
    init: View | None
    origin: tuple[Node, ...] = ()
    tiling: Tiling | None = None  # chosen by `packing.plan_contractions`
    epilogue: Expr | None = None

    def __repr__(self) -> str:
        return printed(self)

    @staticmethod
    def of(views: list[View]) -> Contract:
        """The inverse of `operands`."""
        out, a, b, *init = views
        return Contract(out, a, b, init[0] if init else None)

    @property
    def operands(self) -> list[View]:
        return [self.out, self.a, self.b] + ([self.init] if self.init else [])

    @property
    def views(self) -> list[View]:
        if self.epilogue is None:
            return self.operands
        return self.operands + [e.view for e in in_order([self.epilogue]) if e.op == "load"]

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.views[1:]]

    @property
    def writes(self) -> list[Buffer]:
        return [self.out.buffer]

    @property
    def work(self) -> int:
        return math.prod(self.out.shape)


class FourierPlan(NamedTuple):
    vector: int | None  # the dimension of the batch that lanes run along, or None for within one transform
    rows: int  # in that case, of the matrix that its elements are read as
    lanes: int


@dataclasses.dataclass(eq=False)
class Fourier:
    """`result` is `scale` times the discrete Fourier transform of `source` along the last dimension.

    If one is an element longer, it is the half spectrum of a real signal, and the other's parts are that
    signal's even and odd samples. It abandons the hit unless `source` is finite, because which results are
    infinite and which NaN depends on the algorithm.
    """

    result: Parts
    source: Parts
    twiddles: View
    inverse: bool
    scale: float
    plan: FourierPlan
    origin: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        return printed(self)

    @property
    def out(self) -> View:
        return self.result.real

    @property
    def length(self) -> int:
        return min(self.result.shape[-1], self.source.shape[-1])

    @property
    def is_real(self) -> bool:
        return self.result.shape[-1] != self.source.shape[-1]

    @property
    def views(self) -> list[View]:
        return [*self.result, *self.source, self.twiddles]

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in (*self.source, self.twiddles)]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.result]

    @property
    def work(self) -> int:
        return self.out.numel * 6 * self.length.bit_length()


@dataclasses.dataclass(eq=False)
class Attend:
    """`out = softmax(q @ k.T * scale + mask) @ v`, or its gradients, without memory for the scores.

    Each view is a batch of matrices, and all have the same batch. Both passes read `q`, `k`, `v` and perhaps
    `mask`, which hides scores where it is true if it is boolean. Each query's numbers make a column:

    - The forward pass writes `out`, the `peak` that it subtracts from the scores, and the `total` that it
      divides by. With `is_safe`, a query that sees no key gives zeros. It declines a result that is not
      finite, since torch's then depends on its vector width. Without `is_safe`, it accepts a NaN `total`.
    - The backward pass reads `grad`, `log_total = peak + log(total)` and `inner = sum(grad * out)`. It writes
      `grad_q`, and adds to `grad_k` and `grad_v`, which are broadcast where heads share keys.
    """

    reading: dict[str, View]
    writing: dict[str, View]
    scale: float | None  # None means one over the root of the keys' size
    is_causal: bool
    is_safe: bool = True
    origin: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        return printed(self)

    @property
    def out(self) -> View:
        return next(iter(self.writing.values()))

    @property
    def views(self) -> list[View]:
        return list((self.writing | self.reading).values())

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.reading.values()]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.writing.values()]

    @property
    def work(self) -> int:
        q, v = self.reading["q"], self.reading["v"]
        return math.prod(q.shape[:-1]) * v.shape[-2] * (q.shape[-1] + v.shape[-1])


@dataclasses.dataclass(eq=False)
class Routine:
    """`outs[i] = algorithm(ins[i])` for each item i of a batch, such as a matrix to factor or a row to sort.

    The first `batch_rank` dimensions of every view are the batch. `outs` are new, and overlap nothing.
    """

    algorithm: Algorithm
    batch_rank: int
    outs: list[View]
    ins: list[View]
    origin: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        return printed(self)

    @property
    def batch(self) -> tuple[int, ...]:
        return self.outs[0].shape[: self.batch_rank]

    @property
    def views(self) -> list[View]:
        return self.outs + self.ins

    @property
    def reads(self) -> list[Buffer]:
        return [view.buffer for view in self.ins]

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.outs]

    @property
    def work(self) -> int:
        return math.prod(self.batch) * self.algorithm.work(self.ins[0].shape[-1])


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
    """A count that is a `Size` may come to 0."""

    count: int | Count
    windows: list[Window]
    body: list[Statement]
    origin: tuple[Node, ...] = ()

    def __repr__(self) -> str:
        return printed(self)

    def _outer(self, buffers: list[Buffer]) -> list[Buffer]:
        """Seen from outside the loop, a window is the buffer that it moves through."""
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
        if not isinstance(self.count, Count):
            return self.count
        return 1 if self.count.remainder else TYPICAL_LENGTH // self.count.divisor

    @property
    def work(self) -> int:
        return self.trips * sum(statement.work for statement in self.body)


Launched = Map | Contract | Convolve | Attend | Fourier | Routine  # each is one kernel
Statement = Launched | Loop


@dataclasses.dataclass(eq=False)
class Segment:
    """Nodes that are left to torch or Python, then statements that run without them."""

    calls: list[Node] = dataclasses.field(default_factory=list)
    statements: list[Statement] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return printed(self)


class Backup(NamedTuple):
    """Statements that save what a write to an input destroys, and that put it back."""

    save: list[Statement]
    restore: list[Statement]


@dataclasses.dataclass(eq=False)
class Lowered:
    """A graph as segments. The native passes change it in place."""

    graph: Graph
    segments: list[Segment]
    makers: dict[Value, Node]  # how to get the tensor object for a value that no call returns
    buffers: dict[Value, Buffer]  # names the buffers in listings
    input_buffers: dict[Value, Buffer] = dataclasses.field(default_factory=dict)
    # Writes by kernels that version counters must show.
    bumps: dict[Value, int] = dataclasses.field(default_factory=dict)
    left_to_torch: dict[Node, str] = dataclasses.field(default_factory=dict)
    uninitialised: set[Buffer] = dataclasses.field(default_factory=set)  # by `torch.empty` and its like
    backups: dict[Statement, Backup] = dataclasses.field(default_factory=dict)  # by the write
    step: Graph | None = None  # for a scan, its body. `graph` has the inputs and outputs of the whole loop.
    threads: int = dataclasses.field(default_factory=torch.get_num_threads)  # how many to plan for

    def __repr__(self) -> str:
        return printed(self)

    @property
    def statements(self) -> list[Statement]:
        return [statement for segment in self.segments for statement in segment.statements]


def blocks(segments: list[Segment]) -> list[list[Statement]]:
    """Each list of statements that run in a row."""
    outer = [segment.statements for segment in segments]
    return outer + [s.body for block in outer for s in block if isinstance(s, Loop)]


def flattened(statements: list[Statement]) -> list[Launched]:
    return [inner for s in statements for inner in (flattened(s.body) if isinstance(s, Loop) else [s])]


def holders_touched(statement: Statement) -> set[Buffer]:
    return {buffer.holder for buffer in (*statement.reads, *statement.writes)}


def can_fail(statement: Statement) -> bool:
    if isinstance(statement, Loop):
        return any(map(can_fail, statement.body))
    return statement.required if isinstance(statement, Map) else can_decline(statement)


def can_decline(statement: Statement) -> bool:
    """Whether it fails on some data for which torch may yet have a result, such as a singular matrix."""
    if isinstance(statement, Map | Convolve):
        return statement.declines
    if isinstance(statement, Attend):
        return "out" in statement.writing
    return statement.algorithm.can_fail if isinstance(statement, Routine) else isinstance(statement, Fourier)
