"""How many calls took each path."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from ..host import building

T = TypeVar("T")


class Stats(NamedTuple):
    """Each call counts once: served by a trace, recorded, or run eagerly."""

    hits: int = 0
    misses: int = 0
    fallbacks: int = 0
    evictions: int = 0
    entries: int = 0


class Counters:
    __slots__ = (
        "compiling_seconds",
        "evictions",
        "fallbacks",
        "hits",
        "misses",
        "recording_seconds",
        "replays",
    )

    def __init__(self) -> None:
        self.hits = self.misses = self.fallbacks = self.evictions = 0
        self.replays = 0  # the hits that ran no kernels, of entries that are gone
        self.recording_seconds = self.compiling_seconds = 0.0  # only for reports: no decision reads a clock

    def build(self, what: str, work: Callable[[], T]) -> T | building.Failure:
        """`building.attempt`, with its time counted as compiling."""
        start = time.perf_counter()
        result = building.attempt(what, work)
        self.compiling_seconds += time.perf_counter() - start
        return result

    def add(self, other: Counters) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


retired = Counters()  # of caches that no longer exist
