"""Why a target's calls missed or fell back, kept for `explain`."""

from __future__ import annotations

import logging
import sys
from typing import NamedTuple

from ..guards import Place
from ..trace import LIBRARIES

MAX_EVENTS = 64
_logger = logging.getLogger("jitspec")


class Event(NamedTuple):
    kind: str  # "miss" or "fallback"
    reason: str
    advice: str
    place: Place | None

    def __str__(self) -> str:
        what = "was traced" if self.kind == "miss" else "ran eagerly"
        return f"{what}{f' ({self.place})' if self.place else ''}: {self.reason}. {self.advice}".strip()


def caller() -> Place | None:
    """The innermost line on the stack that is neither torch's nor jitspec's."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


class History:
    """The most recent distinct events, each with its count."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.counts: dict[Event, int] = {}

    def add(self, event: Event, times: int = 1) -> None:
        count = self.counts.pop(event, 0)
        self.counts[event] = count + times
        if not count:
            _logger.info("%s %s", self.name, event)
            for oldest in list(self.counts)[:-MAX_EVENTS]:
                self.counts.pop(oldest, None)
