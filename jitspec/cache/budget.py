"""When a miss is worth recording. Everything here counts calls and work, never time.

Recording costs many eager calls. That cost is a debt, which hits pay back. A little debt is
free. Beyond that a kind of call must come back, the more often the higher the debt, before it is recorded.
"""

from __future__ import annotations

from typing import Any

__unwatched__ = True

ALLOWANCE = 60_000  # in `Recording.work`, so about 60 ms
MIN_FREE_RECORDINGS = 3
HITS_TO_REPAY = 50
CYCLES_TO_WAIT = 100  # sightings of a state that the calls pass through on their way to the next
SELF_MADE_DEBT = 0.5  # enough for a call that sets its state up, and the next
MAX_SIGHTINGS = 4096
PATIENCE = 64  # eager calls in a row before lookups thin out
MAX_REST = 64
REST_PER_GUARD = 8


class Budget:
    def __init__(self) -> None:
        self._debt = 0.0  # in allowances
        self._last_cost = 0.0
        self._hits = 0
        self._sightings: dict[Any, int] = {}
        self._latest: Any = None
        self._streak = self._streak_hits = 0

    def charge(self, work: int) -> None:
        self._last_cost = min(work / ALLOWANCE, 1 / MIN_FREE_RECORDINGS)
        self._debt += self._last_cost

    def forgive(self) -> None:
        """The next recording is likely to serve many more calls than the earlier ones could."""
        self._debt = min(self._debt, 1 - 1 / MIN_FREE_RECORDINGS)

    def forget_sightings(self) -> None:
        self._sightings, self._latest = {}, None

    def allows(self, novelty: Any, hits: int, self_made: bool = False) -> bool:
        """Whether to record a call. `novelty` identifies how it differs from every entry.

        It is `self_made` if the calls cause that difference themselves, as when they grow a cache.
        """
        if hits != self._hits:
            self._debt = max(0.0, self._debt - (hits - self._hits) * self._last_cost / HITS_TO_REPAY)
            self._hits = hits
        seen, needed = self._sightings.pop(novelty, 0), int(self._debt + 1e-9)
        if self_made and self._debt > SELF_MADE_DEBT and novelty != self._latest:
            needed += CYCLES_TO_WAIT
        self._latest = novelty
        if seen >= needed:
            self._streak = 0
            return True
        if len(self._sightings) >= MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[novelty] = seen + 1
        return False

    def rest(self, hits: int, guards: int) -> int:
        """After an eager call: how many more to run eagerly without looking for an entry.

        A lookup that had to check many `guards` is spread over more calls.
        """
        if hits != self._streak_hits:
            self._streak, self._streak_hits = 0, hits
        longest = max(MAX_REST, REST_PER_GUARD * guards)
        rest = min(self._streak // 8, longest) if self._streak >= PATIENCE else 0
        self._streak += 1 + rest
        return rest
