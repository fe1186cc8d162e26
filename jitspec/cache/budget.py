"""The rule that keeps a target from being slower than eager: it spends only what it has earned.

Its account gains what hits save and a small share of the eager time. Recordings, compiles and lookups that
lead nowhere are paid from it. All amounts are estimates in microseconds, from `costs.py`.

The constants are round figures, adjusted until `python -m bench jobs unsettled` met its target.
"""

from __future__ import annotations

from collections.abc import Hashable

from . import costs
from .counters import Counters
from .entry import Entry
from .options import Options

SHARE = 0.005  # of the eager time, for each of three things: building entries, lookups, and diagnosing misses
OPENING_BALANCE = 100_000
# The allowance: the first few entries may cost more than the account holds, if they are likely to pay.
FIRST_ENTRIES = 6
MAX_ALLOWANCE = 2_000_000
MAX_REFUNDS = 4  # a model with a cache, a batch and two lengths needs that many more
FREE_ENTRIES = 2  # a first call often sets something up, and only the second shows the rest
RARE = 4  # eager calls for each hit

LOOKUP_CREDIT = 2_000  # what lookups may lose before calls skip them, besides half a recording
MAX_SAVINGS_FOR_LOOKUPS = 0.75  # or entries that lose by replaying could never afford their compile
FREE_DIAGNOSES = 32  # after each recording
CALLS_PER_WAIT = 32  # so the wait for a diagnosis is short beside the time since the last recording
SHORTEST_CALL = 10  # a share of less would not show beside the cost of the wrapper
MAX_REMEMBERED = 4096  # bounds the memory for differences and kernels


class Budget:
    def __init__(self, counters: Counters, options: Options) -> None:
        self._counters, self._options = counters, options
        self._balance = 0.0
        self.repeats = 1  # the calls that one stands for, as a scan's first step does for the others
        self.saving = 0.0  # of each hit since the last lookup
        self.limits_hits = True  # whether hits that lose time make later calls skip the lookup
        # What a call and a recording cost, and what a native hit would save, going by the recordings so far.
        self._eager = self._price = self._prospect = 0.0
        self._hits, self._fallbacks = counters.hits, counters.fallbacks  # those that the account includes
        # Lookups have a tally of their own, or they would use up what is needed once the calls settle.
        self._lost_on_lookups = 0.0
        self._sightings: dict[Hashable, int] = {}
        self._latest_sighting: tuple[Hashable, int] | None = None  # with the count of fallbacks
        self._fallbacks_at_hit = counters.fallbacks  # about the count at the latest hit or recording
        self._kernels: set[Hashable] = set()
        self.start_afresh()

    def start_afresh(self) -> None:
        """Grant the start-up allowance."""
        self._balance = max(self._balance, OPENING_BALANCE)
        self._given = 0.0  # beyond the balance
        self._recordings = self._compiles = self._refunds = 0
        self._diagnoses = self._calls_at_recording = self._next_diagnosis = 0

    @property
    def _is_overridden(self) -> bool:
        """`warmup=` and `dynamic=True` ask for entries at once. That ends if they no longer fit the cache."""
        options = self._options
        is_asked = options.warmup is not None or options.dynamic is True
        return options.strict or (is_asked and self._recordings < options.maxsize)

    @property
    def _calls(self) -> int:
        return self._counters.hits + self._counters.fallbacks

    @property
    def _share_of_a_call(self) -> float:
        return SHARE * max(self._eager * self.repeats, SHORTEST_CALL)

    def _settle(self) -> None:
        counters = self._counters
        hits, fallbacks = counters.hits - self._hits, counters.fallbacks - self._fallbacks
        self._hits, self._fallbacks = counters.hits, counters.fallbacks
        if hits:
            self._fallbacks_at_hit = self._fallbacks
        share = self._share_of_a_call * (hits + fallbacks)
        saved = (self.saving + (self.repeats - 1) * self._prospect) * hits
        lost = max(self._lost_on_lookups - share - min(saved, 0), 0)
        made_up = min(lost, MAX_SAVINGS_FOR_LOOKUPS * max(saved, 0))
        self._lost_on_lookups = lost - made_up
        self._balance += share + max(saved, 0) - made_up

    def _patience(self, price: float) -> float:
        """How many calls must have wanted an entry. Each entry beyond the first few makes it one more."""
        return min(self._recordings + 1 - FIRST_ENTRIES, self._break_even(price))

    def _break_even(self, price: float) -> float:
        return price / max(self._prospect * self.repeats, 1)

    def _pay(self, price: float, number: int) -> None:
        """For the entry of the recording with this number."""
        if price > self._balance and (number <= FIRST_ENTRIES + self._refunds or self._is_overridden):
            self._given += price - self._balance
            self._balance = price
        self._balance -= price

    def _has_allowance(self, number: int, price: float) -> bool:
        return number <= FIRST_ENTRIES + self._refunds and self._given + price <= MAX_ALLOWANCE

    def refund(self, entry: Entry) -> None:
        """A general entry has had its first hit. It will serve many calls, so it uses up no allowance."""
        if self._refunds < MAX_REFUNDS:
            self._refunds += 1
            self._given = max(self._given - self._price - self._price_of_compiling(entry), 0)

    # Recording

    def allows_recording(self, difference: Hashable, is_promising: bool) -> bool:
        """`difference` is equal for the calls that the new entry would serve, or None if that is unknown.

        It `is_promising` if a size or a number is about to become a variable.
        """
        self._settle()
        number, price = self._recordings + 1, self._price
        if self._is_overridden or number <= FREE_ENTRIES:
            return True
        seen = self._sight(difference)
        served = self._calls_since_a_switch if difference is None else seen
        has_paid = served >= self._break_even(price)
        is_allowed = (price <= self._balance and seen >= self._patience(price)) or (
            self._has_allowance(number, price) and (is_promising or has_paid)
        )
        if is_allowed:
            self._sightings.pop(difference, None)
            self._latest_sighting = None
        return is_allowed

    @property
    def _calls_since_a_switch(self) -> int:
        """The eager calls since the last hit, if most calls before it were hits.

        Such calls most likely all take one new path, as when a scheduler ends its warm-up.
        """
        return self._fallbacks - self._fallbacks_at_hit if self._hits > self._fallbacks_at_hit else 0

    def _sight(self, difference: Hashable) -> int:
        """Counts a call with this difference, and returns how many came before it."""
        seen, latest = self._sightings.get(difference, 0), self._latest_sighting
        if latest is not None and latest[0] == difference:  # so those in between were most likely the same
            seen += max(self._fallbacks - latest[1] - 1, 0)
        if len(self._sightings) >= MAX_REMEMBERED:
            self._sightings.clear()
        self._sightings[difference], self._latest_sighting = seen + 1, (difference, self._fallbacks)
        return seen

    def can_afford_recording(self) -> bool:
        self._settle()
        return self._price <= self._balance or self._has_allowance(self._recordings + 1, self._price)

    def pay_for_recording(self, price: float, eager: float, prospect: float) -> int:
        """Returns the recording's number. `prospect` is what a native hit would save."""
        self._settle()
        self._recordings += 1
        self._lost_on_lookups = 0  # so that the new entry is found
        self._fallbacks_at_hit = self._fallbacks
        self._diagnoses, self._calls_at_recording, self._next_diagnosis = 0, self._calls, 0
        self.limits_hits = not self._is_overridden
        weight = max(1 / self._recordings, 1 / FIRST_ENTRIES)  # a mean, mostly of the latest few
        self._price += weight * (price - self._price)
        self._eager += weight * (eager - self._eager)
        self._prospect += weight * (prospect - self._prospect)
        self._pay(price, self._recordings)
        return self._recordings

    def forget_sightings(self) -> None:
        self._sightings, self._latest_sighting = {}, None

    # Compiling

    def allows_compiling(self, entry: Entry) -> bool:
        if self._options.warmup is not None:
            return entry.hits >= self._options.warmup
        if entry.hits == 0 and not entry.is_costly_to_replay:
            return False
        if self._is_overridden:
            return True
        self._settle()
        if self._compiles < FREE_ENTRIES and not self._are_hits_rare(entry):
            return True
        price = self._price_of_compiling(entry)
        if not self._compiles:
            price += costs.LOADING_THE_BACK_END
            return price <= self._balance or self._hits >= self._break_even(price)
        if price <= self._balance and entry.hits + 1 >= self._patience(price):
            return True
        is_likely_to_pay = entry.has_variables or entry.hits >= self._break_even(price)
        return is_likely_to_pay and self._has_allowance(entry.number, price)

    def _are_hits_rare(self, entry: Entry) -> bool:
        """Since the entry was recorded."""
        return self._fallbacks - entry.fallbacks_before > RARE * (self._hits - entry.hits_before)

    def pay_for_compiling(self, entry: Entry) -> None:
        self._compiles += 1
        if self._options.warmup is None:
            self._pay(self._price_of_compiling(entry), entry.number)
        if len(self._kernels) < MAX_REMEMBERED:
            self._kernels |= entry.kernels

    def _price_of_compiling(self, entry: Entry) -> float:
        assert entry.recorded is not None
        return costs.compiling(entry.counts, entry.recorded.graph, len(entry.kernels - self._kernels))

    # Lookups

    def after_hit(self, wasted: float, saving: float) -> int:
        """Returns how many calls are to skip the lookup. `wasted` went into entries that did not serve."""
        self._settle()
        self.saving = saving
        return self._skips(wasted, wasted - saving) if self.limits_hits else 0

    def after_fallback(self, wasted: float) -> int:
        """The same, for a call that runs eagerly."""
        self._settle()
        return self._skips(wasted, wasted)

    def _skips(self, wasted: float, loss: float) -> int:
        """Enough eager calls to earn what this lookup lost, once lookups have used up their credit."""
        credit = LOOKUP_CREDIT + self._price / 2
        self._lost_on_lookups = min(self._lost_on_lookups + wasted, 2 * credit)  # so hits soon end skipping
        return int(max(loss, 0) / self._share_of_a_call) if self._lost_on_lookups > credit else 0

    # Working out how a miss differs from the entries costs far more than looking it up.

    @property
    def allows_diagnosis(self) -> bool:
        return self._calls >= self._next_diagnosis

    def pay_for_diagnosis(self, cost: float) -> None:
        self._diagnoses += 1
        if self._diagnoses > FREE_DIAGNOSES and not self._is_overridden:
            longest = (self._calls - self._calls_at_recording) / CALLS_PER_WAIT
            self._next_diagnosis = self._calls + int(min(cost / self._share_of_a_call, longest))
