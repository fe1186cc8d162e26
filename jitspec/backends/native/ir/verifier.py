"""The rules that statements obey. Tests check them after each pass. Bounds are checked at the hints."""

from __future__ import annotations

from ....core.sizes import hint, hints, surely_equal
from .convolve import Convolve
from .expressions import COUNTING, HALVES, Expr
from .statements import Attend, Contract, Count, Fourier, Launched, Loop, Lowered, Routine, Statement
from .views import Buffer, InBuffer, InConstant, InSequence, InWindow, View

_MIXES_DTYPES = ("load", "where", "libm_if")  # all other operations take arguments of one dtype


class InvalidStatement(AssertionError):
    """A statement breaks a rule. That is a fault in jitspec."""


def verify(lowered: Lowered) -> None:
    """Raises `InvalidStatement`, with the rule and the printed statement."""
    written = set(lowered.uninitialised)
    for segment in lowered.segments:
        _verify_block(segment.statements, None, written)
    for backup in lowered.backups.values():
        _verify_block(backup.restore, None, written)


def _verify_block(statements: list[Statement], loop: Loop | None, written: set[Buffer]) -> None:
    for statement in statements:
        if isinstance(statement, Loop):
            _verify_block(statement.body, statement, written)
        elif problem := _shape_problem(statement) or _memory_problem(statement, loop, written):
            raise InvalidStatement(f"a statement {problem}\n{statement}")
        else:
            written.update(_locate(buffer, loop)[0] for buffer in statement.writes)


def _shape_problem(statement: Launched) -> str | None:
    if isinstance(statement, Routine):
        return _routine_problem(statement)
    out = statement.out
    if isinstance(statement, Convolve):
        is_alike = all(_has_shape(view, out.shape) for view in statement.loads)
        return None if is_alike and out.rank == statement.x.rank == 4 else "has views of the wrong shapes"
    if isinstance(statement, Attend):
        is_alike = all(_has_shape(view, (*out.shape[:-2], *view.shape[-2:])) for view in statement.views)
        return None if is_alike else "has batches of different shapes"
    if isinstance(statement, Fourier):
        batches = [view.select(-1, 0) for view in (*statement.result, *statement.source)]
        return None if all(_has_shape(view, out.shape[:-1]) for view in batches) else "has different batches"
    if any(not _has_shape(view, out.shape) for view in statement.views):
        return "has views of different shapes"
    if out.is_empty:
        return "has no elements"
    if isinstance(statement, Contract):
        is_tiled_wrongly = statement.tiling and len(statement.tiling.counts) != out.rank
        return "has a tiling of another rank" if is_tiled_wrongly else None
    if not all(map(_is_well_typed, statement.order)):
        return "has an operation on the wrong dtypes"
    return None


def _routine_problem(statement: Routine) -> str | None:
    if not all(all(map(surely_equal, view.shape, statement.batch)) for view in statement.views):
        return "has views of different batches"
    if any(view.is_empty or view.rank <= statement.batch_rank for view in statement.views):
        return "has items without elements"
    return "writes what it reads" if set(statement.writes) & set(statement.reads) else None


def _has_shape(view: View, shape: tuple[int, ...]) -> bool:
    return view.rank == len(view.strides) == len(shape) and all(map(surely_equal, view.shape, shape))


def _is_well_typed(expr: Expr) -> bool:
    args_agree = expr.op in _MIXES_DTYPES or len({arg.dtype for arg in expr.args}) <= 1
    return args_agree and expr.dtype not in HALVES


def _memory_problem(statement: Launched, loop: Loop | None, written: set[Buffer]) -> str | None:
    if not all(_is_inside(view, loop) for view in statement.views if view.buffer is not COUNTING):
        return "has a view that lies outside its buffer"
    for buffer in statement.reads:
        holder, _, _ = _locate(buffer, loop)
        if holder.is_scratch and holder not in written:
            return "reads scratch memory that nothing has written"
    if any(isinstance(buffer.holder.home, InConstant) for buffer in statement.writes):
        return "writes to a constant"
    return None


def _locate(buffer: Buffer, loop: Loop | None) -> tuple[Buffer, int, int]:
    """The buffer that holds this one, and the least and the greatest offset that it has in there."""
    if isinstance(buffer.home, InBuffer):
        holder, least, greatest = _locate(buffer.home.parent, loop)
        return holder, least + hint(buffer.home.offset), greatest + hint(buffer.home.offset)
    if isinstance(buffer.home, InWindow):
        window = next((w for w in loop.windows if w.buffer is buffer), None) if loop else None
        if loop is None or window is None or isinstance(loop.count, Count):
            raise InvalidStatement("a window is used outside its loop")
        holder, start, _ = _locate(window.start.buffer, None)
        first = start + hint(window.start.offset)
        last = first + hint(window.step) * max(hint(loop.count) - 1, 0)
        return holder, min(first, last), max(first, last)
    return buffer, 0, 0


def _is_inside(view: View, loop: Loop | None) -> bool:
    low, high = hints(view.span())
    holder, least, greatest = _locate(view.buffer, loop)
    start, end = 0, hint(holder.size)
    if isinstance(holder.home, InSequence) and loop is not None:  # an unrolled loop takes several rows a time
        step = next(hint(window.step) for window in loop.windows if window.buffer is holder)
        start, end = (0, step) if step > 0 else (step + end, end)
    return start <= least + low and greatest + high <= end
