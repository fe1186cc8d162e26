"""Places intermediate buffers in one block of memory, reusing the space of those that are done with."""

from __future__ import annotations

import bisect

from ..ir.statements import Loop, Statement
from ..ir.views import Buffer

ALIGNMENT = 64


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
    events = [(first[b], False, b) for b in first] + [(last[b], True, b) for b in first]
    offsets: dict[Buffer, int] = {}
    gaps: list[tuple[int, int]] = []  # free (start, end), in order
    top = peak = 0
    for _, is_done, buffer in sorted(events, key=lambda event: event[:2]):
        size = buffer.nbytes + -buffer.nbytes % ALIGNMENT
        if is_done:
            start, end = offsets[buffer], offsets[buffer] + size
            at = bisect.bisect(gaps, (start, end))
            if at < len(gaps) and gaps[at][0] == end:
                end = gaps.pop(at)[1]
            if at and gaps[at - 1][1] == start:
                at -= 1
                start = gaps.pop(at)[0]
            if end == top:
                top = start
            elif start < end:
                gaps.insert(at, (start, end))
            continue
        at = next((i for i, (start, end) in enumerate(gaps) if end - start >= size), -1)
        if at < 0:
            offsets[buffer], top = top, top + size
            peak = max(peak, top)
        else:
            offsets[buffer], end = gaps[at]
            gaps[at : at + 1] = [(offsets[buffer] + size, end)] * (offsets[buffer] + size < end)
    return offsets, peak
