"""Decides when a miss is worth recording. It counts calls and work, never time, so every run decides alike.

A recording costs as much as hundreds of eager calls. That cost is booked as a debt, which later hits repay.
While the debt is below one allowance, every miss is recorded. Above it, calls must differ from the cached
entries in the same way several times before they are recorded: once more for each further allowance.

The constants trade the time lost on calls that never repeat against the delay before those that do get hits.
They were chosen, not fitted. `python -m bench cache` shows their effect.
"""

from __future__ import annotations

from collections.abc import Hashable

ALLOWANCE = 60_000  # the debt that is free, in units of `Recording.work`: about 60 ms
MIN_FREE_RECORDINGS = 3  # no recording is charged more than this share of the allowance
HITS_TO_REPAY = 50  # this many hits cancel the debt of one recording

# A call may change what its own guards check, as a growing list or a pinned counter does. Such calls get
# a smaller allowance, which covers one call that initialises the state and the one after. Then a value is
# recorded only when two calls in a row have it, or when it has been seen CYCLES_TO_WAIT times.
SELF_MADE_DEBT = 0.5
CYCLES_TO_WAIT = 100
# Up to this debt, a call is recorded at once if its entry is likely to serve many sizes.
PROMISING_DEBT = 3
MAX_SIGHTINGS = 4096  # bounds the memory for differences that have not been recorded

# After PATIENCE eager calls in a row, some calls skip the lookup, which can cost more than a small call.
PATIENCE = 64
STREAK_PER_SKIP = 8  # so the wait for hits to resume is at most an eighth of the eager streak
MAX_SKIPS = 64  # between two lookups, unless the lookup reads many objects
SKIPS_PER_READ = 8


class Budget:
    def __init__(self) -> None:
        self._debt = 0.0  # in allowances
        self._last_cost = 0.0
        self._repaid_hits = 0  # the cache's count of hits when the debt was last updated
        self._sightings: dict[Hashable, int] = {}
        self._latest_difference: Hashable = None
        self._streak = 0  # eager calls in a row
        self._hits_before_streak = 0

    def charge(self, work: int) -> None:
        self._last_cost = min(work / ALLOWANCE, 1 / MIN_FREE_RECORDINGS)
        self._debt += self._last_cost

    def forgive(self) -> None:
        """Allow one more recording, because it is likely to serve many more calls than the earlier ones."""
        self._debt = min(self._debt, 1 - 1 / MIN_FREE_RECORDINGS)

    def forget_sightings(self) -> None:
        self._sightings, self._latest_difference = {}, None

    def allows(
        self, difference: Hashable, hits: int, self_made: bool = False, promising: bool = False
    ) -> bool:
        """Whether to record a call. `difference` identifies how it differs from every entry.

        That is `self_made` if the calls cause it themselves, and `promising` if one more entry is likely to
        cover all such differences. `hits` is the cache's count so far.
        """
        repaid = (hits - self._repaid_hits) * self._last_cost / HITS_TO_REPAY
        self._debt, self._repaid_hits = max(0.0, self._debt - repaid), hits
        seen = self._sightings.pop(difference, 0)
        needed = int(self._debt + 1e-9)  # three thirds must round to one
        if self_made and self._debt > SELF_MADE_DEBT and difference != self._latest_difference:
            needed += CYCLES_TO_WAIT
        self._latest_difference = difference
        if seen >= needed or (promising and self._debt < PROMISING_DEBT):
            self._streak = 0
            return True
        if len(self._sightings) >= MAX_SIGHTINGS:
            self._sightings.clear()
        self._sightings[difference] = seen + 1
        return False

    def lookups_to_skip(self, hits: int, reads: int) -> int:
        """After an eager call: how many more to run eagerly without looking for an entry.

        `reads` is how many guards or items of a key its lookup read. A costlier lookup is made less often.
        """
        if hits != self._hits_before_streak:
            self._streak, self._hits_before_streak = 0, hits
        skips = 0
        if self._streak >= PATIENCE:
            skips = min(self._streak // STREAK_PER_SKIP, max(MAX_SKIPS, SKIPS_PER_READ * reads))
        self._streak += 1 + skips
        return skips
