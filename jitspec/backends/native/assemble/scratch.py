"""Places intermediate buffers in memory, reusing the space of those that are done with.

Buffers of a fixed size get offsets into one block. The others share *bins*, which each call sizes anew.
"""

from __future__ import annotations

import bisect
import collections
import functools
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ....core import sizes
from ....core.sizes import Size, Variable
from ..ir.statements import Loop, Statement
from ..ir.views import Buffer
from ..machine import ALIGNMENT


def touched(statement: Statement) -> list[Buffer]:
    if isinstance(statement, Loop):
        inner = [buffer for part in statement.body for buffer in touched(part)]
        return inner + [window.start.buffer for window in statement.windows]
    return [buffer.holder for buffer in statement.reads + statement.writes]


def _lifetimes(statements: list[Statement], varying: bool) -> Iterator[tuple[list[Buffer], list[Buffer]]]:
    """For each statement, the scratch buffers of one kind that it is the first to use, and the last."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, statement in enumerate(statements):
        for buffer in touched(statement):
            if buffer.is_scratch and (type(buffer.size) is Size) == varying:
                first.setdefault(buffer, position)
                last[buffer] = position
    begins, ends = collections.defaultdict(list), collections.defaultdict(list)
    for buffer in first:
        begins[first[buffer]].append(buffer)
        ends[last[buffer]].append(buffer)
    return ((begins[position], ends[position]) for position in range(len(statements)))


def place(statements: list[Statement]) -> tuple[dict[Buffer, int], int]:
    """The byte offset of each scratch buffer of a fixed size, and the size of the block."""
    block, offsets = _Block(), {}
    for beginning, ending in _lifetimes(statements, varying=False):
        for buffer in beginning:
            offsets[buffer] = block.take(_padded(buffer))
        for buffer in ending:
            block.free(offsets[buffer], offsets[buffer] + _padded(buffer))
    return offsets, block.peak


def _padded(buffer: Buffer) -> int:
    return buffer.nbytes + -buffer.nbytes % ALIGNMENT


class Bin:
    """Memory that buffers use in turn. It is reserved in a `stage`: see `sizing`.

    On calls where it fits, it takes over the memory of `previous`, a bin that is done with.
    """

    def __init__(self, stage: int, previous: Bin | None) -> None:
        self.stage, self.previous = stage, previous
        self.needs: dict[int, None] = {}  # the bytes of its buffers
        self.hint = 0

    @functools.cached_property
    def nbytes(self) -> int:
        return functools.reduce(sizes.largest, self.needs)

    @functools.cached_property
    def capacity(self) -> int:
        return self.nbytes if self.previous is None else sizes.largest(self.nbytes, self.previous.capacity)

    @property
    def fits_previous(self) -> bool:
        """At the recorded sizes."""
        return self.previous is not None and self.hint <= sizes.hint(self.previous.capacity)

    def misfit(self, nbytes: int) -> tuple[bool, int]:
        """Least for a bin that has held this very size, since that fits whatever the variables are."""
        return nbytes not in self.needs, abs(self.hint - sizes.hint(nbytes))


def share_bins(statements: list[Statement], stages: Mapping[Variable, int]) -> dict[Buffer, Bin]:
    """The bin of each scratch buffer whose size varies. `stages` has that of each variable from data."""
    lifetimes = list(_lifetimes(statements, varying=True))
    stage_of = {
        buffer: max(stages.get(v, 0) for v in sizes.variables_in(buffer.size)) if stages else 0
        for beginning, _ in lifetimes
        for buffer in beginning
    }
    to_come = collections.Counter(stage_of.values())
    bins: dict[Buffer, Bin] = {}
    free: list[Bin] = []
    for beginning, ending in lifetimes:
        for buffer in beginning:
            nbytes, stage = buffer.nbytes, stage_of[buffer]
            choices = [choice for choice in free if choice.stage == stage]
            choices = choices or [old for old in free if old.stage < stage and not to_come[old.stage]]
            best = min(choices, key=functools.partial(Bin.misfit, nbytes=nbytes), default=None)
            if best is not None:
                free.remove(best)
            if best is None or best.stage != stage:
                best = Bin(stage, previous=best)
            best.needs[nbytes], best.hint = None, max(best.hint, sizes.hint(nbytes))
            bins[buffer] = best
            to_come[stage] -= 1
        free += [bins[buffer] for buffer in ending]
    return bins


class _Gap(NamedTuple):
    start: int
    end: int


class _Block:
    """A first-fit allocator of byte offsets."""

    def __init__(self) -> None:
        self.peak = 0
        self._top = 0  # everything from here on is free
        self._gaps: list[_Gap] = []  # what is free below the top, in order

    def take(self, size: int) -> int:
        for at, (start, end) in enumerate(self._gaps):
            if start + size <= end:
                if start + size == end:
                    del self._gaps[at]
                else:
                    self._gaps[at] = _Gap(start + size, end)
                return start
        self._top += size
        self.peak = max(self.peak, self._top)
        return self._top - size

    def free(self, start: int, end: int) -> None:
        gaps = self._gaps
        at = bisect.bisect(gaps, (start, end))
        if at < len(gaps) and gaps[at].start == end:
            end = gaps.pop(at).end
        if at and gaps[at - 1].end == start:
            at -= 1
            start = gaps.pop(at).start
        if end == self._top:
            self._top = start
        elif start < end:
            gaps.insert(at, _Gap(start, end))
