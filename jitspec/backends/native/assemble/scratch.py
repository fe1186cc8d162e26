"""Places intermediate buffers in one block of memory, reusing the space of those that are done with."""

from __future__ import annotations

import bisect
import collections
from typing import NamedTuple

from ..ir.statements import Loop, Statement
from ..ir.views import Buffer

ALIGNMENT = 64  # a cache line, and the widest vector


def touched(statement: Statement) -> list[Buffer]:
    if isinstance(statement, Loop):
        inner = [buffer for part in statement.body for buffer in touched(part)]
        return inner + [window.start.buffer for window in statement.windows]
    return [buffer.holder for buffer in statement.reads + statement.writes]


def place(statements: list[Statement]) -> tuple[dict[Buffer, int], int]:
    """The byte offset of each scratch buffer, and the size of the block."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for position, statement in enumerate(statements):
        for buffer in touched(statement):
            if buffer.is_scratch:
                first.setdefault(buffer, position)
                last[buffer] = position
    begins, ends = collections.defaultdict(list), collections.defaultdict(list)
    for buffer in first:
        begins[first[buffer]].append(buffer)
        ends[last[buffer]].append(buffer)
    block, offsets = _Block(), {}
    for position in range(len(statements)):
        for buffer in begins.get(position, ()):
            offsets[buffer] = block.take(_padded(buffer))
        for buffer in ends.get(position, ()):
            block.free(offsets[buffer], offsets[buffer] + _padded(buffer))
    return offsets, block.peak


def _padded(buffer: Buffer) -> int:
    return buffer.nbytes + -buffer.nbytes % ALIGNMENT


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
