"""The vocabulary in which rules lower operators to statements."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence

import torch

from ....core.ir import need
from ....core.sizes import Size, exact_quotient, hint, same
from ..codegen import target
from ..ir.algorithms import Algorithm
from ..ir.expressions import COUNTING, INF, Expr, constant, in_order, load, rewrite_loads
from ..ir.statements import Contract, Loop, Map, Routine, Statement, Window
from ..ir.views import Buffer, InWindow, View, broadcast, may_overlap, same_elements
from .lookahead import Lookahead

# `rule(builder, out, *arguments)` lowers an operator. Tensors arrive as views, and every argument in the
# order of the schema. `out` is a view, or a tuple of them. The rule also serves the in-place variant.
Rule = Callable[..., None]
# A reduction of at least `MIN_SPLIT` elements to fewer than `SPLITS` results is done in that many parts
# or a few more, so that threads can share it. A smaller one would not repay the second kernel.
MIN_SPLIT, SPLITS = 1 << 18, 8
MANY_ELEMENTS = 1 << 18  # about as many floats as outgrow L2
MAX_SCALAR_LOOP = 1024  # beyond this many elements, torch's vector code beats calls into libm
# Kernels multiply in float32 or float64. Torch has special instructions for integers and, on some processors,
# for bfloat16. They repay the call to torch beyond this many multiplications, and with this much reuse.
MAX_INTEGER_WORK = 1 << 17
MAX_BFLOAT16_WORK, MIN_BFLOAT16_REUSE = 1 << 22, 16


def _may_exceed(size: int, limit: int) -> bool:
    return type(size) is Size or size > limit


def is_faster_in_torch(a: View, b: View, work: int) -> bool:
    if not a.dtype.is_floating_point:
        return _may_exceed(work, MAX_INTEGER_WORK)
    if a.dtype is not torch.bfloat16 or not target.host().multiplies_bfloat16:
        return False
    elements = max(hint(a.own().numel), hint(b.own().numel))
    return hint(work) > MAX_BFLOAT16_WORK and hint(work) >= MIN_BFLOAT16_REUSE * elements


def shape_of(expr: Expr) -> tuple[int, ...]:
    return broadcast(*(e.view.shape for e in in_order([expr]) if e.op == "load"))


class Builder:
    """`checked` has the Python floats that are known to fit a dtype. `fitting` gets those checked here."""

    def __init__(self, checked: Container[tuple[Buffer, torch.dtype]] = ()) -> None:
        self._checked = checked
        self.fitting: set[tuple[Buffer, torch.dtype]] = set()
        self.statements: list[Statement] = []
        self.in_place = False
        self.is_alone = False  # no kernel computes the operator's operands or reads its results
        self.lookahead = Lookahead({}, ())

    def leave_if_alone(self, elements: int, least: int = MANY_ELEMENTS) -> None:
        """For an operator whose kernel in torch is faster from `least` elements, unless ours can fuse."""
        is_better_left = self.is_alone and hint(elements) >= least
        need(not is_better_left, "torch's kernel is faster, and nothing fuses with it")

    def temp(self, shape: Sequence[int], dtype: torch.dtype) -> View:
        return View.new(shape, dtype)

    def _add(self, statement: Map) -> None:
        shape = statement.out.shape
        # A kernel can find at run time that it has no elements, but it cannot be planned from such hints.
        if 0 in map(hint, shape) and 0 in shape:
            return
        if not all(same(e.view.shape, shape) for e in statement.loads):
            statement.change_views(lambda view: view.expand(shape))
        for view in (e.view for e in statement.loads if e.view.buffer is statement.out.buffer):
            is_safe = (
                statement.required
                or same_elements(view, statement.out)
                or not may_overlap(view, statement.out)
            )
            need(is_safe, "it reads memory that it also writes")
        if _may_exceed(statement.out.numel, MAX_SCALAR_LOOP):
            need(all(e.op != "libm" for e in statement.order), "torch has vector code for this function")
        self.statements.append(statement)

    def store(self, out: View | None, value: Expr | View | float, at: Expr | None = None) -> None:
        """Write an expression, a view or a number, broadcast to `out`."""
        if out is not None:
            if isinstance(value, View):
                value = load(value)
            elif not isinstance(value, Expr):
                value = constant(value, out.dtype)
            self._add(Map(out, value, at=at))

    def compute(self, expr: Expr, dtype: torch.dtype | None = None) -> View:
        out = self.temp(shape_of(expr), dtype or expr.dtype)
        self.store(out, expr)
        return out

    def contiguous(self, view: View) -> View:
        return self.compute(load(view), view.dtype)

    def reduce(self, op: str, expr: Expr, axes: Sequence[int], out: View | None = None) -> View:
        """Reduce over `axes`, and keep them with size one. `out` may leave them out."""
        shape = shape_of(expr)
        need(0 not in shape, "it reduces an empty tensor")
        reduced = {axis % len(shape) for axis in axes} if shape else set()
        kept = [1 if dim in reduced else size for dim, size in enumerate(shape)]
        out = self.temp(kept, expr.dtype) if out is None else out.with_unit_dims(kept)
        is_narrow = hint(math.prod(shape)) >= MIN_SPLIT and hint(out.numel) < SPLITS
        long = [dim for dim in reduced if is_narrow and hint(shape[dim]) > SPLITS]
        cuts = itertools.product(long, range(SPLITS, 2 * SPLITS))
        if divisible := [(dim, n) for dim, n in cuts if exact_quotient(shape[dim], n) is not None]:
            # Too few results to share among threads, so reduce parts of the input first.
            cut, count = min(divisible)  # the outermost, so that each part is most likely in one piece

            def parts(e: Expr) -> Expr:
                return load(e.view.expand(shape).split(cut, count, shape[cut] // count), *e.args)

            expr = rewrite_loads(in_order([expr]), parts)[expr]
            partial = self.reduce(op, expr, [dim + 1 if dim >= cut else dim for dim in reduced])
            self.reduce(op, load(partial), [cut], out)
        else:
            self._add(Map(out.expand(shape), expr, None if same(tuple(kept), shape) else op))
        return out

    def accumulate(self, op: str, out: View, expr: Expr, dim: int) -> None:
        """A running reduction along `dim`, as in `cumsum`."""
        self._add(Map(out, expr, op, along=dim % out.rank) if out.rank else Map(out, expr))

    def require(self, condition: Expr, declines: bool = False) -> None:
        """Abandon the hit unless this holds everywhere. Eager then raises, or replay has the result."""
        condition = rewrite_loads(in_order([condition]), lambda e: load(e.view.own(), *e.args))[condition]
        shape = shape_of(condition)
        nowhere = View(COUNTING, 0, shape, (0,) * len(shape))
        self._add(Map(nowhere, condition, required=True, declines=declines))

    def require_fits(self, number: View, dtype: torch.dtype) -> None:
        """Require that `dtype` can hold the number, or else torch would raise (`c10::overflows`)."""
        if dtype in (number.dtype, torch.float64, torch.bool) or number.dtype is torch.bool:
            return
        if number.is_python_float:
            if (number.buffer, dtype) in self._checked:
                return
            self.fitting.add((number.buffer, dtype))
        value = load(number).to(torch.float64)
        if dtype.is_floating_point:
            self.require((abs(value) <= torch.finfo(dtype).max) | ~(abs(value) < INF))
        else:
            limits = torch.iinfo(dtype)
            wraps = not dtype.is_signed and not number.dtype.is_floating_point
            self.require((value >= (-limits.max if wraps else limits.min)) & (value <= limits.max))

    def contract(self, out: View, a: View, b: View, init: View | None = None) -> None:
        """`out = init + sum(a * b)`, over the dimensions where `out` has size one."""
        shape = broadcast(out.shape, a.shape, b.shape)
        need(0 not in shape, "it multiplies empty tensors")
        need(not is_faster_in_torch(a, b, math.prod(shape)), "torch has faster instructions for it")
        if out.buffer in (a.buffer, b.buffer, init and init.buffer):
            result = self.temp(out.shape, out.dtype)
            self.contract(result, a, b, init)
            return self.store(out, result)
        init = init.expand(shape) if init else None
        self.statements.append(Contract(out.expand(shape), a.expand(shape), b.expand(shape), init))

    def matmul(self, out: View, a: View, b: View, init: View | None = None) -> None:
        """`out = init + a @ b`, with leading dimensions broadcast."""
        self.contract(
            out.unsqueeze(-1), a.unsqueeze(-2), b.transpose().unsqueeze(-3), init and init.unsqueeze(-1)
        )

    def linear(self, x: View, weight: View, bias: View | None) -> View:
        out = self.temp((*x.shape[:-1], weight.shape[0]), x.dtype)
        self.matmul(out, x, weight.transpose(), bias)
        return out

    def run(self, algorithm: Algorithm, batch_rank: int, outs: list[View], ins: list[View]) -> None:
        """Apply an algorithm to each item of a batch, which is the first dimensions of every view."""
        need(not self.in_place, "it writes to a tensor that it was given")
        self.statements.append(Routine(algorithm, batch_rank, outs, ins))

    @contextlib.contextmanager
    def loop(self, count: int) -> Iterator[Callable[[View], View]]:
        """Statements added inside run `count` times.

        Yields a function that turns a view into the current iteration's slice along its first dimension.
        """
        loop, outer = Loop(count, [], []), self.statements

        def current(sequence: View) -> View:
            first = sequence.select(0, 0)
            low, high = first.span()
            window = Buffer(first.dtype, high - low, InWindow())
            loop.windows.append(Window(window, first._replace(offset=low), sequence.strides[0]))
            return first._replace(buffer=window, offset=first.offset - low)

        self.statements = loop.body
        try:
            yield current
        finally:
            self.statements = outer
        self.statements.append(loop)
