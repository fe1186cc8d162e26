"""Removes statements that nothing reads, and computes elementwise results where they are used."""

from __future__ import annotations

import bisect
import collections
import math
from collections.abc import Iterable
from typing import NamedTuple

from ....core.sizes import Size, divide, exact_quotient, hint, same, surely_at_most
from ..codegen.vectors import MAX_SHUFFLED_STRIDE
from ..ir.expressions import Expr, in_order, rewrite_loads
from ..ir.statements import Loop, Lowered, Map, Statement, can_fail, cost
from ..ir.views import Buffer, View, same_elements, simplify

# No measurement of these limits is on record. A larger kernel saves trips through memory, but spills
# registers, takes longer to compile, and is less likely to be shared with another statement.
MAX_OPERATIONS = 160
MAX_LOADS = 32
# The rest are on the scale of `statements.cost`.
CHEAP_COST = 3  # with one load, no dearer to recompute at every use than to store and load
SLIGHT_COST = 16  # covers a square root and a division, but not an exponential
# A value that is the same along a row is computed once for the row, in scalar code. That pays if the row
# fills a vector, and for a value of more than slight cost only if it is much longer.
SHORT_ROW, LONG_ROW = 8, 256
# Rows that fill whole vectors may get the lanes later, and the value would be computed for every element.
MANY_ROWS, ROOT_COST = 16, 10
MAX_REPEATS = 4  # of a single number of slight cost, such as a mean. They take less time than its own kernel.
MIN_TRANSPOSED = 1024  # elements whose gathers take longer than one more kernel call


def fuse(lowered: Lowered) -> None:
    statements = lowered.statements
    if loops := [statement for statement in statements if isinstance(statement, Loop)]:
        # What a loop carries from one iteration to the next is also touched outside it.
        touches = collections.Counter(b for s in statements for b in {*s.reads, *s.writes})
        read = {buffer for statement in statements for buffer in statement.reads}
        for loop in loops:
            _drop_unread_rows(loop, read)
            _fuse([loop.body], {buffer for buffer in loop.writes if touches[buffer] == 1})
    _fuse([segment.statements for segment in lowered.segments], None)


def _drop_unread_rows(loop: Loop, read: set[Buffer]) -> None:
    """Remove what writes through a window to scratch memory that nothing reads, such as an unused result."""
    unread = {w.buffer for w in loop.windows if w.start.buffer.is_scratch and w.start.buffer not in read}
    loop.body[:] = [s for s in loop.body if can_fail(s) or not unread.issuperset(s.writes)]


def _fuse(blocks: list[list[Statement]], private: set[Buffer] | None) -> None:
    """Go from the last statement to the first, so that a result's readers are already merged.

    Only the scratch buffers in `private` may go, or any if that is None.
    """
    statements = [statement for block in blocks for statement in block]
    block_of = [block for block in blocks for _ in block]
    readers: dict[Buffer, set[int]] = collections.defaultdict(set)
    writers: dict[Buffer, list[int]] = collections.defaultdict(list)
    for position, statement in enumerate(statements):
        for buffer in statement.reads:
            readers[buffer].add(position)
        for buffer in set(statement.writes):
            writers[buffer].append(position)

    def is_private(buffer: Buffer) -> bool:
        return buffer.is_scratch and (private is None or buffer in private)

    def is_written_between(buffers: Iterable[Buffer], start: int, end: int) -> bool:
        return any(bisect.bisect(writers[b], start) != bisect.bisect_left(writers[b], end) for b in buffers)

    removed = set()
    for position in reversed(range(len(statements))):
        statement = statements[position]
        if can_fail(statement) or not all(map(is_private, statement.writes)):
            continue
        users = sorted({user for buffer in statement.writes for user in readers[buffer] if user > position})
        if users:
            if not isinstance(statement, Map) or not statement.is_pointwise:
                continue
            if statement.out.is_python_float:  # it is computed once, and not in each part of a kernel
                continue
            is_written_once = len(writers[statement.out.buffer]) == 1
            if not is_written_once or any(block_of[user] is not block_of[position] for user in users):
                continue
            if is_written_between(statement.reads, position, users[-1]):
                continue
            if not _inline(statement, [statements[user] for user in users]):
                continue
        removed.add(id(statement))
        for buffer in statement.reads:
            readers[buffer].discard(position)
            readers[buffer].update(users)
    for block in blocks:
        block[:] = [statement for statement in block if id(statement) not in removed]


def _inline(producer: Map, users: list[Statement]) -> bool:
    """Put the producer's expression into each user, if all can take it and it adds little work."""
    buffer, reads = producer.out.buffer, set(producer.reads)
    is_cheap = cost(producer.order) <= CHEAP_COST and sum(not e.is_size for e in producer.loads) <= 1
    is_slight_number = surely_at_most(producer.out.numel, 1) and cost(producer.order) <= SLIGHT_COST
    most_evaluations = min(len(users), MAX_REPEATS) if is_slight_number else hint(producer.out.numel)
    evaluations, merged = 0, []
    for user in users:
        if not isinstance(user, Map) or any(e.args for e in user.loads if e.view.buffer is buffer):
            return False
        views = {e.view for e in user.loads if e.view.buffer is buffer}
        if any(_would_gather(producer, user, view) for view in views):
            return False
        if len(user.order) + len(views) * len(producer.order) > MAX_OPERATIONS:
            return False
        if len(user.loads) + len(views) * len(producer.loads) > MAX_LOADS:
            return False
        evaluations += sum(_evaluations(view, cost(producer.order)) for view in views)
        if not is_cheap and evaluations > most_evaluations:
            return False
        if (copy := _merged(producer, user)) is None:
            return False
        if copy.out.buffer in reads and not copy.required:
            own = (e.view for e in copy.loads if e.view.buffer is copy.out.buffer)
            if not (copy.is_pointwise and all(same_elements(view, copy.out) for view in own)):
                return False
        merged.append((user, copy))
    for user, copy in merged:
        user.become(copy)
        user.origin = tuple(dict.fromkeys(producer.origin + user.origin))
    return True


def _would_gather(producer: Map, user: Map, view: View) -> bool:
    """Whether the producer looks up whole rows or skips along them, and the user transposes them.

    Apart, both take whole vectors. One kernel would look up each element.
    """
    if not user.is_pointwise or hint(view.numel) < MIN_TRANSPOSED:
        return False
    row, read, written = map(View.contiguous_dim, (producer.out, view, user.out))
    if row is None or read is None or written in (None, read):
        return False
    if positions := in_order([arg for e in producer.loads for arg in e.args]):
        return all(same(e.view.strides[row], 0) for e in positions if e.op == "load")
    return skips_along_rows(producer)


def skips_along_rows(statement: Map) -> bool:
    """As a pool does. That takes shuffles, but gathers if the result is stored in another layout."""
    if (row := statement.out.contiguous_dim()) is None:
        return False
    steps = [hint(e.view.strides[row]) for e in statement.loads if e.view.contiguous_dim() is None]
    return any(1 < step <= MAX_SHUFFLED_STRIDE for step in steps)


def _evaluations(view: View, each: int) -> int:
    """How many elements' worth of work it is to compute what `view` loads, at a cost of `each` for one.

    What is the same along a row is computed once for the row, but not in vectors.
    """
    *outer, (length, stride) = view.wide_dims() or [(1, 1)]
    rows = math.prod(size for size, _ in outer)
    if each >= ROOT_COST and type(rows) is int and rows % MANY_ROWS == 0:
        return hint(view.numel)
    is_slight = each <= SLIGHT_COST or surely_at_most(rows, 2) or hint(length) >= LONG_ROW
    fills_vector = type(length) is Size or length >= SHORT_ROW
    return hint(rows if same(stride, 0) and fills_vector and is_slight else view.numel)


class Place(NamedTuple):
    """A view in the producer's indices: where it starts, and a (dimension, step) for each of its own."""

    start: list[int]
    moves: list[tuple[int, int]]

    def view_of(self, operand: View, strides: tuple[int, ...], shape: tuple[int, ...]) -> View:
        """What the producer touches there of an operand that has these strides in its indices."""
        offset = operand.offset + sum(i * s for i, s in zip(self.start, strides, strict=True))
        steps = tuple([0 if same(step, 0) else step * strides[dim] for dim, step in self.moves])
        return View(operand.buffer, offset, shape, steps)


class Split(NamedTuple):
    """One of a view's dimensions runs across several of the producer's, and must be split first."""

    dim: int
    inner: int

    def apply(self, view: View) -> View:
        return view.split(self.dim, view.shape[self.dim] // self.inner, self.inner)


def _merged(producer: Map, user: Map) -> Map | None:
    """A copy of `user` that computes what it loaded from the producer."""
    buffer, rows = producer.out.buffer, [producer.out.strides, *(e.view.strides for e in producer.loads)]
    shape, (out_strides, *load_strides) = simplify(producer.out.shape, rows)
    strides_of = {e.view: strides for e, strides in zip(producer.loads, load_strides, strict=True)}
    if any(hint(stride) <= 0 for stride in out_strides):
        return None

    def expression_at(view: View, place: Place) -> Expr:
        def moved(e: Expr) -> Expr:
            return Expr("load", e.dtype, e.args, place.view_of(e.view, strides_of[e.view], view.shape))

        return rewrite_loads(producer.order, moved)[producer.expr].to(buffer.dtype)

    user, inlined = user.copy(), {}
    for view in dict.fromkeys(e.view for e in user.loads if e.view.buffer is buffer):
        place = locate(view, producer.out.offset, shape, out_strides)
        if isinstance(place, Split) and user.along is None:
            user.change_views(place.apply)
            return _merged(producer, user)
        if not isinstance(place, Place):
            return None
        inlined[view] = expression_at(view, place)
    user.change_loads(lambda e: inlined.get(e.view, e))
    return user


def locate(view: View, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Place | Split | None:
    """Where `view` lies in the producer's output, which has this offset, shape and strides.

    Hints only guide the search. The place that it finds is right for all sizes.
    """
    rest, start = view.offset - offset, []
    for stride in strides:
        position, rest = divide(rest, stride)
        start.append(position)
    low, high, moves = list(start), list(start), []
    for own, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        if same(size, 1) or same(stride, 0):
            moves.append((0, 0))
            continue
        if (move := _move(stride, strides)) is None:
            return None
        dim, step = move
        inner = exact_quotient(shape[dim], step) if hint(step) > 0 else None
        if inner is not None and hint(size) > hint(inner) > 1 and exact_quotient(size, inner) is not None:
            return Split(own, inner)
        if surely_at_most(0, step):
            high[dim] += step * (size - 1)
        elif surely_at_most(step, 0):
            low[dim] += step * (size - 1)
        else:
            return None
        moves.append(move)
    bounds = zip(low, high, shape, strict=True)
    is_inside = all(
        surely_at_most(0, first) and surely_at_most(last + 1, size) for first, last, size in bounds
    )
    return Place(start, moves) if is_inside and same(rest, 0) else None


def _move(stride: int, strides: tuple[int, ...]) -> tuple[int, int] | None:
    """The outermost of the producer's dimensions that `stride` takes whole steps along, and how many."""
    for dim, unit in enumerate(strides):
        if (step := exact_quotient(stride, unit)) is not None:
            return dim, step
        if type(stride) is not Size and type(unit) is not Size and unit <= abs(stride):
            break
    return None
