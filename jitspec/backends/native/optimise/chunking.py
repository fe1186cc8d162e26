"""Takes a large batch through a run of statements a piece at a time.

The intermediates then need a fraction of the memory, and stay in the cache between statements. The hints
decide whether that pays, and how long a piece is. If the batch's size varies, so does the number of pieces.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import NamedTuple

from ....core.sizes import Size, common_divisor, hint, largest, same, surely_at_most, surely_equal
from ..codegen import target as targets
from ..codegen.target import L2, Target
from ..codegen.typical import TYPICAL_SIZE, typical
from ..ir.convolve import Convolve
from ..ir.expressions import COUNTING
from ..ir.statements import Contract, Loop, Lowered, Map, Statement, Window, can_decline, can_fail
from ..ir.views import Buffer, InWindow, View
from .convolutions import give_workspace
from .recipes import simplified
from .tiling import best_tiling

# These are margins for error in the estimates. No measurement of them is on record.
MIN_BYTES = 4 * L2  # of the intermediates. Below that, too much of them stays in the cache anyway.
SHARED_PIECE = 4  # with several threads, a piece holds this many times L2 for each, to pay for sharing it out
MIN_PIXELS = 1024  # of an image. With fewer, a convolution could not afford to fetch its filters for each.
MAX_SLOWDOWN = 1.05  # of a contraction that is cut up, by the estimate of `tiling`


def _batch_dim(statement: Statement) -> int | None:
    """The output's outermost dimension, if the statement can be cut along it."""
    if isinstance(statement, Convolve):
        images, _, rows, columns = statement.out.shape
        return 0 if hint(images) > 1 and rows * columns >= MIN_PIXELS else None
    if not isinstance(statement, Map | Contract) or hint(statement.out.numel) < 2:
        return None
    out = statement.out
    dim = max(range(out.rank), key=lambda d: 0 if same(out.shape[d], 1) else hint(out.strides[d]))
    if isinstance(statement, Contract):
        assert statement.tiling is not None
        return dim if dim != statement.tiling.vector else None
    if statement.others:
        return None
    if statement.required or statement.indexes or dim == statement.along or hint(out.strides[dim]) <= 0:
        return None
    uses_position = any(
        view.buffer is COUNTING and not same(view.strides[dim], 0) for view in statement.views
    )
    return None if uses_position else dim


class _Cut(NamedTuple):
    """`trips` pieces in a row, from `start`. The unit is the smallest piece that the chain allows."""

    trips: int
    length: int
    start: int = 0


def _cuts(total: int, size: int, most: int) -> list[_Cut]:
    """How to cut `total` units of `size` bytes in all, so that a piece has about `most` bytes."""
    if type(total) is not Size:
        count = next((n for n in range(2, total) if total % n == 0 and size <= n * most), total)
        return [_Cut(count, total // count)]
    fitting = max(1, most * total.hint // size)
    length = 1 << (fitting.bit_length() - 1)  # a power of two, which tiles divide
    # The last piece takes the remainder as well, or all of a small batch. Like any size, it is at least 2.
    count = largest(0, (total - max(length, 2)) // length)
    last = _Cut(1, largest(2, total - count * length), count * length)
    if length >= TYPICAL_SIZE:  # kernels for a size that varies suit it, so share those of the last piece
        length = -largest(-length, -total)  # the same number wherever there is a full piece
    return [_Cut(count, length), last]


class _Chain:
    """Statements in which piece i of whatever one writes is read only by piece i of the others."""

    def __init__(self) -> None:
        self.members: list[tuple[Map | Contract | Convolve, int]] = []
        self.pieces = 0  # the most that they can be cut into
        self.written: set[Buffer] = set()
        self.accesses: dict[Buffer, list[tuple[View, int]]] = collections.defaultdict(list)

    def add(self, statement: Statement) -> bool:
        """Whether the statement could join."""
        dim = _batch_dim(statement)
        if dim is None or not isinstance(statement, Map | Contract | Convolve):
            return False
        pieces = common_divisor(self.pieces, statement.out.shape[dim])
        views = _views(statement)
        for buffer in {view.buffer for view in views} & {*self.written, statement.out.buffer}:
            accesses = self.accesses.get(buffer, []) + [(v, dim) for v in views if v.buffer is buffer]
            if not surely_at_most(2, pieces) or not all(
                _stays_in_piece(view, d, pieces) for view, d in accesses
            ):
                return False
        self.members.append((statement, dim))
        self.pieces = pieces
        self.written.add(statement.out.buffer)
        for view in views:
            self.accesses[view.buffer].append((view, dim))
        return True

    def is_independent_of(self, statement: Statement) -> bool:
        return self.written.isdisjoint(statement.reads) and self.accesses.keys().isdisjoint(statement.writes)

    def finish(self, uses: collections.Counter[Buffer], target: Target, threads: int) -> list[Statement]:
        """Loops over the pieces, or the statements as they were if that does not pay."""
        plain: list[Statement] = [statement for statement, _ in self.members]
        inside = collections.Counter(b for statement in plain for b in {*statement.reads, *statement.writes})
        local = {b for b in self.written if b.is_scratch and inside[b] == uses[b]}
        size = sum(hint(buffer.nbytes) for buffer in local)
        most = L2 if threads == 1 else SHARED_PIECE * threads * L2
        if size < max(MIN_BYTES, most):
            return plain
        loops: list[Statement] = []
        for cut in _cuts(self.pieces, size, most):
            if (loop := self._loop(cut, local, target, threads)) is None:
                return plain
            loops.append(loop)
        return loops

    def _loop(self, cut: _Cut, local: set[Buffer], target: Target, threads: int) -> Loop | None:
        """None if a contraction would be slower in such pieces."""
        loop = Loop(cut.trips, [], [])
        # All views of a local buffer move by one piece, though their sizes may say so in different terms.
        shrunk = {buffer: Buffer(buffer.dtype, buffer.size // self.pieces * cut.length) for buffer in local}
        # The window on any other buffer, by the buffer and the elements from one piece to the next.
        buffers: dict[tuple[Buffer, int], Buffer] = {}

        def piece(view: View, dim: int) -> View:
            rows = view.shape[dim] // self.pieces
            if view.buffer in shrunk:
                return view.narrow(dim, 0, rows * cut.length)._replace(buffer=shrunk[view.buffer])
            unit = rows * view.strides[dim]
            key = view.buffer, unit * cut.length
            if not same(unit, 0) and key not in buffers:
                buffers[key] = Buffer(view.dtype, view.buffer.size, InWindow())
                start = View(view.buffer, unit * cut.start, (), ())
                loop.windows.append(Window(buffers[key], start, unit * cut.length))
            return view.narrow(dim, 0, rows * cut.length)._replace(buffer=buffers.get(key, view.buffer))

        for statement, dim in self.members:
            if isinstance(statement, Map):
                statement = statement.copy()
                statement.change_views(functools.partial(piece, dim=dim))
            elif isinstance(statement, Convolve):
                statement = dataclasses.replace(
                    statement, out=piece(statement.out, 0), x=piece(statement.x, 0)
                )
                give_workspace(statement, threads)
            else:
                assert statement.tiling is not None
                limit = MAX_SLOWDOWN * _cycles_per_product(statement)
                is_outer = not same(statement.out.strides[statement.tiling.vector], 0)
                views = [piece(view, dim) for view in statement.views]
                statement = dataclasses.replace(simplified(Contract.of(views)), origin=statement.origin)
                statement.tiling = best_tiling(statement, is_outer, target)
                if statement.tiling is None:
                    return None
                if same(cut.start, 0) and _cycles_per_product(statement) > limit:
                    return None
            loop.body.append(statement)
        _share_workspace(loop.body)
        return loop


def _views(statement: Map | Contract | Convolve) -> list[View]:
    """Each has the dimension that the statement is cut along."""
    if not isinstance(statement, Convolve):
        return statement.views
    out, filters = statement.out, statement.filters
    return [out, statement.x] + ([filters.expand((out.shape[0], *filters.shape))] if filters else [])


def _share_workspace(body: list[Statement]) -> None:
    """All the buffers of a loop are alive at once, so their memory would not be reused."""
    users = [s for s in body if isinstance(s, Convolve) and s.workspace]
    shared = max((s.workspace for s in users if s.workspace), key=lambda view: view.numel, default=None)
    for statement in users:
        statement.workspace = shared


def _cycles_per_product(contraction: Contract) -> float:
    assert contraction.tiling is not None
    return contraction.tiling.cycles / math.prod(map(typical, contraction.out.shape))


def _stays_in_piece(view: View, dim: int, pieces: int) -> bool:
    low, high = view.narrow(dim, 0, view.shape[dim] // pieces).span()
    return (
        surely_equal(view.shape[dim] * view.strides[dim], view.buffer.size)
        and surely_at_most(0, low)
        and surely_at_most(high * pieces, view.buffer.size)
    )


def _can_go_first(statement: Statement) -> bool:
    """As the packing of a weight can, or the check that it is finite."""
    if can_fail(statement):
        return can_decline(statement) and not statement.writes
    return all(buffer.is_scratch and hint(buffer.nbytes) < L2 for buffer in statement.writes)


def chunk_batches(lowered: Lowered) -> None:
    statements, target = lowered.statements, targets.host()
    uses = collections.Counter(b for statement in statements for b in {*statement.reads, *statement.writes})
    if sum(hint(buffer.nbytes) for buffer in uses if buffer.is_scratch) < MIN_BYTES:
        return
    # A write that may have to be undone stays whole, as do the statements that save its old elements.
    whole = {s for write, backup in lowered.backups.items() for s in (*backup.save, write)}
    # So does any write to an input, if a convolution could decline a later piece.
    if any(isinstance(statement, Convolve) and statement.declines for statement in statements):
        inputs = set(lowered.input_buffers.values())
        whole.update(statement for statement in statements if not inputs.isdisjoint(statement.writes))
    for segment in lowered.segments:
        chain, done = _Chain(), []
        for statement in segment.statements:
            if chain.is_independent_of(statement) and _can_go_first(statement):
                done.append(statement)
            elif statement in whole or not chain.add(statement):
                done += chain.finish(uses, target, lowered.threads)
                chain = _Chain()
                if statement in whole or not chain.add(statement):
                    done.append(statement)
        segment.statements = done + chain.finish(uses, target, lowered.threads)
