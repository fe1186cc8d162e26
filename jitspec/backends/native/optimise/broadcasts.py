"""Copies a strided operand into a contiguous one if a `Map` reads it again for each of many rows.

In `boxes[:, None, 0] - boxes[:, 0]`, each vector of the second operand takes several loads and shuffles.
After the copy that is paid once, and not once for each row.
"""

from __future__ import annotations

from ....core.sizes import Size, hint, same
from ..ir.expressions import COUNTING, Expr, load
from ..ir.statements import Lowered, Map, Statement, blocks
from ..ir.views import View

SHORT = 4  # lanes seldom run along a fixed dimension of up to this many elements


def pack_broadcasts(lowered: Lowered) -> None:
    if lowered.graph.is_general:
        for block in blocks(lowered.segments):
            block[:] = [part for statement in block for part in (*_copies_for(statement), statement)]


def _is_short(size: int) -> bool:
    return type(size) is not Size and size <= SHORT


def _lanes_dim(statement: Map) -> int | None:
    """The dimension along which the output is contiguous, if the kernel's lanes will run along it."""
    dims = list(zip(statement.out.shape, statement.out.strides, strict=True))
    if statement.required or statement.at is not None or statement.along is not None:
        return None
    if any(same(stride, 0) and not _is_short(size) for size, stride in dims):  # a long reduction
        return None
    return next((d for d, (size, stride) in enumerate(dims) if same(stride, 1) and not _is_short(size)), None)


def _copies_for(statement: Statement) -> list[Map]:
    """Makes the statement read the copies that it returns."""
    if not isinstance(statement, Map) or (dim := _lanes_dim(statement)) is None:
        return []
    copies: dict[View, Map] = {}

    def packed(expr: Expr) -> Expr:
        view = expr.view
        is_strided = abs(hint(view.strides[dim])) > 1 and not expr.args and view.buffer is not COUNTING
        dims = zip(view.shape, view.strides, strict=True)
        if not is_strided or not any(type(size) is Size and same(stride, 0) for size, stride in dims):
            return expr
        if view not in copies:
            source = view.own()
            copy = View.new(source.transpose(dim, -1).shape, view.dtype).transpose(dim, -1)
            copies[view] = Map(copy, load(source))
            copies[view].origin = statement.origin
        return load(copies[view].out.expand(view.shape))

    statement.change_loads(packed)
    return list(copies.values())
