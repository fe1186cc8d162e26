"""When a miss is worth recording. Everything here counts calls and work, never time.

Recording costs about fifty eager calls. That cost is a debt, which hits pay back. A little debt is
free. Beyond that a kind of call must come back, the more often the higher the debt, before it is recorded.
"""

from __future__ import annotations

from typing import Any

ALLOWANCE = 60_000  # in `Recording.work`, so about 60 ms
MIN_FREE_RECORDINGS = 5
HITS_TO_REPAY = 50
MAX_SIGHTINGS = 4096
PATIENCE = 64  # eager calls in a row before lookups thin out
MAX_REST = 64


class Budget:
    def __init__(self) -> None:
        self._debt = 0.0  # in allowances
        self._last_cost = 0.0
        self._hits = 0
        self._sightings: dict[Any, int] = {}
        self._streak = self._streak_hits = 0

    def charge(self, work: int) -> None:
        self._last_cost = min(work / ALLOWANCE, 1 / MIN_FREE_RECORDINGS)
        self._debt += self._last_cost

    def forgive(self) -> None:
        """The next recording is likely to serve many more calls than the earlier ones could."""
        self._debt = min(self._debt, 1 - 1 / MIN_FREE_RECORDINGS)

    def allows(self, novelty: Any, hits: int) -> bool:
        """Whether to record a call. `novelty` identifies how it differs from every entry."""
        if hits != self._hits:
            self._debt = max(0.0, self._debt - (hits - self._hits) * self._last_cost / HITS_TO_REPAY)
            self._hits = hits
        seen = self._sightings.pop(novelty, 0)
        if seen >= int(self._debt + 1e-9):
            self._streak = 0
            return True
        if len(self._sightings) >= MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[novelty] = seen + 1
        return False

    def rest(self, hits: int) -> int:
        """After an eager call: how many more to run eagerly without looking for an entry."""
        if hits != self._streak_hits:
            self._streak, self._streak_hits = 0, hits
        rest = min(self._streak // 8, MAX_REST) if self._streak >= PATIENCE else 0
        self._streak += 1 + rest
        return rest
