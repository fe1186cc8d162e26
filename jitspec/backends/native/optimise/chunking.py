"""Takes a large batch through a run of statements a piece at a time.

The intermediates then need a fraction of the memory, and stay in the cache between statements.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math

from ..codegen import target as targets
from ..codegen.target import L2, Target
from ..ir.expressions import COUNTING
from ..ir.statements import Contract, Loop, Lowered, Map, Statement, Window, can_fail
from ..ir.views import Buffer, InWindow, View
from .packing import simplified
from .tiling import best_tiling

# These are margins for error in the estimates. No measurement of them is on record.
MIN_BYTES = 4 * L2  # of the intermediates. Below that, too much of them stays in the cache anyway.
SHARED_PIECE = 4  # with several threads, a piece holds this many times L2 for each, to pay for sharing it out
MAX_SLOWDOWN = 1.05  # of a contraction that is cut up, by the estimate of `tiling`


def _batch_dim(statement: Statement) -> int | None:
    """The output's outermost dimension, if the statement can be cut along it."""
    if isinstance(statement, Loop) or statement.out.numel < 2:
        return None
    out = statement.out
    dim = max(range(out.rank), key=lambda d: out.strides[d] * (out.shape[d] > 1))
    if isinstance(statement, Contract):
        assert statement.tiling is not None
        return dim if dim != statement.tiling.vector else None
    if statement.required or statement.indexes or dim == statement.along or out.strides[dim] <= 0:
        return None
    uses_position = any(view.buffer is COUNTING and view.strides[dim] for view in statement.views)
    return None if uses_position else dim


class _Chain:
    """Statements in which piece i of whatever one writes is read only by piece i of the others."""

    def __init__(self) -> None:
        self.members: list[tuple[Map | Contract, int]] = []
        self.pieces = 0  # the most that they can be cut into
        self.written: set[Buffer] = set()
        self.accesses: dict[Buffer, list[tuple[View, int]]] = collections.defaultdict(list)

    def add(self, statement: Statement) -> bool:
        """Whether the statement could join."""
        dim = _batch_dim(statement)
        if dim is None or isinstance(statement, Loop):
            return False
        pieces = math.gcd(self.pieces, statement.out.shape[dim])
        for buffer in {view.buffer for view in statement.views} & {*self.written, statement.out.buffer}:
            accesses = self.accesses.get(buffer, []) + [
                (v, dim) for v in statement.views if v.buffer is buffer
            ]
            if pieces < 2 or not all(_stays_in_piece(view, d, pieces) for view, d in accesses):
                return False
        self.members.append((statement, dim))
        self.pieces = pieces
        self.written.add(statement.out.buffer)
        for view in statement.views:
            self.accesses[view.buffer].append((view, dim))
        return True

    def is_independent_of(self, statement: Statement) -> bool:
        return self.written.isdisjoint(statement.reads) and self.accesses.keys().isdisjoint(statement.writes)

    def finish(self, uses: collections.Counter[Buffer], target: Target, threads: int) -> list[Statement]:
        """A loop over the pieces, or the statements as they were if that does not pay."""
        plain: list[Statement] = [statement for statement, _ in self.members]
        inside = collections.Counter(b for statement in plain for b in {*statement.reads, *statement.writes})
        local = {b for b in self.written if b.is_scratch and inside[b] == uses[b]}
        size = sum(buffer.nbytes for buffer in local)
        most = L2 if threads == 1 else SHARED_PIECE * threads * L2
        if size < max(MIN_BYTES, most):
            return plain
        divisors = [n for n in range(2, self.pieces + 1) if self.pieces % n == 0]
        count = next((n for n in divisors if size <= n * most), self.pieces)
        loop = Loop(count, [], [])
        # What stands for a buffer in the loop, by the buffer and the elements from one piece to the next.
        buffers = {
            (buffer, buffer.size // count): Buffer(buffer.dtype, buffer.size // count) for buffer in local
        }

        def piece(view: View, dim: int) -> View:
            length = view.shape[dim] // count
            step = length * view.strides[dim]
            key = view.buffer, step
            if step and key not in buffers:
                buffers[key] = Buffer(view.dtype, view.buffer.size, InWindow())
                loop.windows.append(Window(buffers[key], View(view.buffer, 0, (), ()), step))
            return view.narrow(dim, 0, length)._replace(buffer=buffers.get(key, view.buffer))

        for statement, dim in self.members:
            if isinstance(statement, Map):
                statement = statement.copy()
                statement.change_views(functools.partial(piece, dim=dim))
            else:
                whole = statement.tiling
                assert whole is not None
                is_outer = statement.out.strides[whole.vector] != 0
                views = [piece(view, dim) for view in statement.views]
                statement = dataclasses.replace(simplified(Contract.of(views)), origin=statement.origin)
                statement.tiling = best_tiling(statement, is_outer, target)
                if statement.tiling is None or statement.tiling.cycles * count > MAX_SLOWDOWN * whole.cycles:
                    return plain
            loop.body.append(statement)
        return [loop]


def _stays_in_piece(view: View, dim: int, pieces: int) -> bool:
    low, high = view.narrow(dim, 0, view.shape[dim] // pieces).span()
    return (
        view.shape[dim] * view.strides[dim] == view.buffer.size
        and low >= 0
        and high * pieces <= view.buffer.size
    )


def _is_small(statement: Statement) -> bool:
    return all(buffer.is_scratch and buffer.nbytes < L2 for buffer in statement.writes)


def chunk_batches(lowered: Lowered) -> None:
    statements, target = lowered.statements, targets.host()
    uses = collections.Counter(b for statement in statements for b in {*statement.reads, *statement.writes})
    if lowered.graph.is_general or sum(buffer.nbytes for buffer in uses if buffer.is_scratch) < MIN_BYTES:
        return
    # A write that may have to be undone stays whole, as do the statements that save its old elements.
    whole = {s for write, backup in lowered.backups.items() for s in (*backup.save, write)}
    for segment in lowered.segments:
        chain, done = _Chain(), []
        for statement in segment.statements:
            if chain.is_independent_of(statement) and not can_fail(statement) and _is_small(statement):
                done.append(statement)  # it can go first, as the packing of a weight can
            elif statement in whole or not chain.add(statement):
                done += chain.finish(uses, target, lowered.threads)
                chain = _Chain()
                if statement in whole or not chain.add(statement):
                    done.append(statement)
        segment.statements = done + chain.finish(uses, target, lowered.threads)
