"""The entries of one jitted target, and the path that each call takes."""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .. import backends, trace
from ..core import object_guards, spec
from ..core.ir import MISS, Diverged
from ..host import building, cpython, signals, torch_private
from ..host.lock import lock
from ..runtime import deferred
from ..runtime.deferred import waiting as deferred_calls
from ..runtime.undo import draws
from ..trace import NeedsParts, Recording, Refusal, detours, refusal_for
from ..trace.invoke import inline
from . import costs, orphans
from .budget import Budget
from .counters import Counters, Stats, retired
from .covering import covered_values
from .direct import Wrapper
from .entry import EAGER, Entry
from .history import Event, EventHistory, caller, miss_event, not_worth_finding, unsettled, warn_of_platform
from .hot_sizes import HotSizes
from .mismatch import HOT_SIZE, Mismatch
from .options import Options
from .policy import RecordingPolicy
from .switch import disable, is_disabled
from .table import EntryTable

__unwatched__ = True  # a recorded call may call a jitted function, or ask for its stats

# Calls come in no order if this many predictions are wrong within so many hits. From about that rate on,
# trying the wrong entry first costs more than reading each call's key.
WRONG_PREDICTIONS, WITHIN_HITS = 32, 96
UNORDERED_CALLS = 2048  # are then predicted from their keys, before the order gets another chance
_PROFILER, _PROFILING = torch_private.PROFILER_FLAG


class FallbackError(RuntimeError):
    """With `strict=True`, a call could not be served from a trace."""


all_caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()


class Cache:
    """Tries the predicted entry, then those under the call's `ArgumentSpec`, then records or runs eagerly.

    It predicts the entry that followed the last one the last time, so that calls which repeat or go
    round in a cycle need no lookup. Native code does the same for a `wrapper`, before it calls `call`.
    """

    __slots__ = ("__dict__", "__weakref__", "_last", "_successors", "counters")  # see `_prediction`

    def __init__(
        self, target: Callable[..., Any], name: str, options: Options, names: Sequence[str] = ()
    ) -> None:
        self.target, self.name, self.options = target, name, options
        self._names = names  # of the positional parameters
        self.counters = Counters()
        self.wrapper: Wrapper | None = None
        self._reset()
        weakref.finalize(self, retired.add, self.counters)
        all_caches[id(self)] = self

    def _reset(self) -> None:
        self.entries: dict[Entry, None] = {}  # oldest first
        self.history = EventHistory(self.name, self.counters)
        self._table = EntryTable(self.options.backend)
        self.budget = Budget(self.counters, self.options)
        self._policy = RecordingPolicy(self._table, self.budget, self.options)
        self._last: Entry | None = None  # served the last hit
        self._successors: dict[Entry | None, Entry] = {}  # what is predicted after each entry
        self._in_run_from = 0  # a count of hits: see `_predict`
        self._wrong, self._wrong_since = 0, 0  # a count of wrong predictions, since a count of hits
        self._unordered = 0  # calls still to be predicted from their keys
        self._skips = 0  # calls to run eagerly before the next lookup
        self._inlined = 0  # calls that were part of a recording, since its own last one began
        self._wasted = 0.0  # microseconds that the current lookup has spent in vain

    def clear(self) -> None:
        trace.interrupt("jitspec.clear")
        with lock:
            self.counters.replays = self.replays
            self._reset()

    def stats(self) -> Stats:
        trace.interrupt("jitspec.stats")
        counters = self.counters
        traced = sum(entry.refusal is None for entry in list(self.entries))
        return Stats(counters.hits, counters.misses, counters.fallbacks, counters.evictions, traced)

    @property
    def replays(self) -> int:
        """How many hits ran no kernels."""
        return self.counters.replays + sum(entry.replays for entry in list(self.entries))

    @deferred.jitted_call
    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], profiled: bool = False) -> Any:
        if is_dynamo_compiling():
            return self.target(*args, **kwargs)
        try:
            if detours:  # some thread is recording, or has turned jitspec off
                if trace.current() is not None:
                    self._inlined += 1
                    return inline(self, args, kwargs)
                if is_disabled():
                    return self.target(*args, **kwargs)
            if _PROFILER[_PROFILING] and not profiled:
                with torch.profiler.record_function(f"jitspec: {self.name}"):
                    return Cache.call(self, args, kwargs, profiled=True)
            entry = self._successors.get(self._last)
            abandoned = False
            try:
                if entry is None and self._unordered > 0:
                    entry = self._predict_from_key(args, kwargs)
                if entry is not None:
                    try:
                        run = entry.run  # calling it as a method would search the class first
                        result = run(args, kwargs)
                        if result is not MISS:
                            counters, self._last = self.counters, entry
                            entry.last_used = counters.hits = counters.hits + 1
                            return result
                    except Diverged:
                        abandoned = True
                if abandoned or self._skips <= 0:
                    return self._look_up(args, kwargs, entry, abandoned)
            except BaseException:  # an abandoned hit's RNG results must not reach a later call
                draws.discard()
                raise
            self._skips -= 1
            self.counters.fallbacks += 1
            return self.target(*args, **kwargs)
        finally:
            if deferred_calls:
                deferred.finish()

    def call_or_record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`call` for a caller with a budget of its own: a miss is recorded whatever the earlier ones cost."""
        return self._look_up(args, kwargs, failed=None, abandoned=False, must_record=True)

    def _look_up(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        failed: Entry | None,
        abandoned: bool,
        must_record: bool = False,
    ) -> Any:
        """Serve a call that the predicted entry, `failed`, did not.

        If that entry was `abandoned` half way, the attempts that follow reuse the random numbers it took.
        """
        self._unordered = 0  # or further calls like this one would each be looked up twice
        self._wasted = failed.cost_of_abandoning if abandoned and failed else 0.0
        try:
            candidates = self._table.find(args, kwargs)
            for entry in candidates:
                if entry is failed:
                    continue
                if not entry.final:
                    self._compile_if_due(entry, args, kwargs)
                if entry.not_native:
                    self.history.warn_of_failure(entry.not_native)
                try:
                    result = (entry.run or entry.attempt)(args, kwargs)
                except Diverged:
                    abandoned = True
                    self._wasted += entry.cost_of_abandoning
                    continue
                if result is MISS:
                    self._wasted += entry.cost_of_guards
                    continue
                entry.hits += 1
                if result is not EAGER:
                    self._note_hit(entry, failed)
                    return result
                entry.last_used = self.counters.hits
                self._wasted += entry.cost_of_guards
                if entry.refusal is not None and not entry.is_due_another_try:
                    return self._fall_back(args, kwargs, entry.refusal)
                return self._miss(args, kwargs, candidates, must_record, retrying=entry)
            return self._miss(args, kwargs, candidates, must_record)
        finally:
            if abandoned:
                draws.discard()
                if self._skips > 0:  # calls that skip the lookup must not abandon a prediction either
                    self._successors = {}

    def _note_hit(self, entry: Entry, failed: Entry | None) -> None:
        """After a hit that took a lookup."""
        counters, budget = self.counters, self.budget
        wasted = self._wasted + entry.lost_by_lookup
        if entry.saving != budget.saving or (budget.limits_hits and (wasted or entry.saving < 0.0)):
            self._skips = budget.after_hit(wasted, entry.saving)
            if self._skips:
                self.history.expect_skips(not_worth_finding(entry))
        entry.last_used = counters.hits = counters.hits + 1
        if entry.hits == 1 and entry.is_general:
            budget.refund(entry)
            self._supersede(entry)
        self._predict(entry, failed)
        if failed is not None:
            self._wrong += 1
            if self._wrong >= WRONG_PREDICTIONS:
                self._judge_predictions()

    def _predict(self, entry: Entry, failed: Entry | None) -> None:
        """Learn from a hit that took a lookup."""
        last, hits = self._last, self.counters.hits
        # One odd call, such as a batch of one, does not end a run of calls that one entry serves.
        is_odd_one = failed is last and failed is not None and hits >= self._in_run_from
        # It is a run once an entry follows itself. That takes two predicted hits, unless this hit was one.
        self._last, self._in_run_from = entry, hits if entry is last else hits + 3
        if is_odd_one:
            return
        if entry.final and entry.saving >= 0.0:
            self._successors[last] = entry
        else:  # only lookups count its hits, and what they lose
            self._successors.pop(last, None)

    def _judge_predictions(self) -> None:
        hits = self.counters.hits
        if hits - self._wrong_since <= WITHIN_HITS and self._skips <= 0:
            self._successors, self._unordered = {}, UNORDERED_CALLS
        self._wrong, self._wrong_since = 0, hits

    def _predict_from_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entry | None:
        """The call's only candidate, unless `_look_up` has to count its hits or what they lose."""
        self._unordered -= 1
        candidates = self._table.find(args, kwargs)
        if len(candidates) != 1:
            return None
        entry = candidates[0]
        if entry.lost_by_lookup and self.budget.limits_hits:
            return None
        return entry if entry.final and entry.hits and entry.saving >= 0.0 and not entry.refusal else None

    def _supersede(self, general: Entry) -> None:
        """A general entry has proved useful. Drop those that it covers, unless they have too."""
        idle = [old for old in self.entries if old.native is None and (old.is_general or not old.hits)]
        if superseded := [old for old in idle if covered_values(general, old) is not None]:
            signals.without_losses(lambda: self._drop(superseded.__contains__))  # it runs finalizers

    def _share_code(self, compiled: Entry) -> None:
        """Let general entries run the code of the specialised entries that they cover."""
        for other in self.entries:
            general, specialised = (compiled, other) if compiled.is_general else (other, compiled)
            if general.hot_sizes is None or specialised.native is None or specialised.is_general:
                continue
            if (values := covered_values(general, specialised)) is not None:
                general.hot_sizes.adopt(values, specialised.native)

    def _compile_if_due(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        is_due = entry.hits >= entry.backoff.until and self.budget.allows_compiling(entry)
        if is_due and entry.checker.any_mismatch(args, kwargs) is None:
            self._compile(entry)

    def _compile(self, entry: Entry) -> None:
        with lock:
            if entry.final:
                return
            entry.backoff.begin(entry.hits)
            draws.without_tape(entry.compile)
            self.budget.pay_for_compiling(entry)
            self._share_code(entry)
            if entry.direct_run and self.wrapper and self.wrapper.is_unpatched:
                cls, backend = self.wrapper.cls, backends.choose(self.options.backend)
                assert backend is not None
                building.attempt("linking the wrapper", lambda: backend.call_directly(cls, _prediction()))

    # Calls that no entry serves

    def _miss(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        candidates: list[Entry],
        must_record: bool,
        retrying: Entry | None = None,
    ) -> Any:
        warn_of_platform(self.options.backend)
        if not (must_record or retrying or self.budget.allows_diagnosis or _wanting_a_recording(candidates)):
            self.counters.fallbacks += 1  # the history puts it down to the last reason
            return self._run_eagerly(args, kwargs)
        try:
            plan = trace.why_not() or self._plan(args, kwargs, candidates, must_record, retrying)
        except Exception as error:
            signals.pass_on(error)
            plan = refusal_for(error)
        if isinstance(plan, Refusal):
            return self._fall_back(args, kwargs, plan)
        parts, mismatch = plan
        return self._record(args, kwargs, parts, mismatch, retrying is not None)

    def _plan(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        candidates: list[Entry],
        must_record: bool,
        retrying: Entry | None,
    ) -> tuple[list[spec.ArgumentPart], Mismatch | None] | Refusal:
        """The call's arguments and why it is recorded, or else why it is not."""
        if hot_sizes := _wanting_a_recording(candidates):
            hot_sizes.wants_recording = False
            return spec.flatten(args, kwargs, self._names), HOT_SIZE
        policy = self._policy
        compared = policy.compare(args, kwargs, candidates)
        nearest, mismatch = compared[0] if compared else (None, None)
        if policy.floats.note(mismatch, self.entries):
            self._drop(policy.floats.outdates)
            policy.is_next_promising = True
        if nearest and nearest.refusal and not (mismatch or candidates or nearest.refusal.passing):
            return nearest.refusal  # it was refused before the argument that differs was read
        if not (must_record or policy.is_worth_recording(compared, candidates, retrying is not None)):
            return (
                retrying.refusal
                if retrying and retrying.refusal
                else unsettled(mismatch, nearest, policy.sizes.pinned_at)
            )
        try:
            parts = spec.flatten(args, kwargs, self._names)
        except object_guards.SpecError as error:
            return Refusal(str(error), "Pass fewer, flatter arguments.")
        if nearest and mismatch and not mismatch.is_in_data:
            # The first in the order of reading explains best.
            mismatch = nearest.checker.first_mismatch(args, kwargs)
        return parts, mismatch

    def _variation(self, mismatch: Mismatch | None) -> trace.Variation:
        return self._policy.variation(mismatch)

    def _record(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        parts: list[spec.ArgumentPart],
        mismatch: Mismatch | None,
        is_retry: bool,
    ) -> Any:
        self._inlined = 0
        recording, start = Recording(self._variation(mismatch), self.options.backend), time.perf_counter()
        try:
            result = recording.run(self.target, args, kwargs, parts)
        except BaseException as error:
            self.counters.fallbacks += 1
            self.history.add_fallback(_raised(error))
            raise
        finally:
            self.counters.recording_seconds += time.perf_counter() - start
            number = self._pay_for(recording)
        refusal = recording.refusal
        if isinstance(refusal, NeedsParts):  # the first of two recordings, and so no fallback
            self._policy.note_need(refusal)
            self.counters.misses += 1
            self.history.add(miss_event(mismatch, None, self._policy.sizes.pinned_at))
            return result
        try:
            if recording.assumptions is not None:  # evicting an entry runs finalizers
                entry = functools.partial(Entry, recording, number, self.counters)
                signals.without_losses(lambda: self._keep(entry(), mismatch, is_retry))
        except Exception as error:  # the call has run, so its result must get out
            signals.pass_on(error)
            refusal = refusal_for(error)
        if refusal is not None:
            self._count_fallback(refusal)
        return result

    def _pay_for(self, recording: Recording) -> int:
        """Returns its number."""
        counts = recording.counts
        follows_sizes = recording.assumptions is not None and bool(recording.assumptions.sized)
        self._policy.is_next_promising, self._skips = False, 0
        return self.budget.pay_for_recording(
            costs.recording(counts, follows_sizes) + costs.INDEXING * len(self.entries),
            costs.eager_call(counts, recording.trace) / (1 + self._inlined),  # it may call itself
            max(costs.saved_by_compiling(counts, self._table.longest_key), 0),
        )

    def _keep(self, entry: Entry, mismatch: Mismatch | None, is_retry: bool) -> None:
        self._policy.note_recording(entry, mismatch)
        if entry.refusal is not None:
            # A first call often does something once, such as an import. So keep only a repeated refusal.
            if self._policy.note_refusal(entry.refusal) and not is_retry:
                self._insert(entry)
            return
        event = miss_event(mismatch, entry, self._policy.sizes.pinned_at)
        self._insert(entry)
        self.counters.misses += 1
        self.history.add(event)
        if self.options.warmup == 0 or mismatch is HOT_SIZE:
            self._compile(entry)

    def _insert(self, entry: Entry) -> None:
        with lock:
            # Of two that were last used at the same count, the older goes first.
            by_last_use = sorted(self.entries, key=lambda old: old.last_used)
            surplus = by_last_use[: max(0, len(by_last_use) + 1 - self.options.maxsize)]
            self.counters.evictions += sum(old.refusal is None for old in surplus)
            entry.last_used = self.counters.hits
            self.entries = {**self.entries, entry: None}
            self._drop(surplus.__contains__)
            orphans.watch(self, entry)

    def forget(self, is_orphan: Callable[[Entry], bool]) -> None:
        """Drop entries, and the remembered paths that could keep the same classes and functions alive."""
        self._drop(is_orphan)
        self.budget.forget_sightings()
        self._policy.floats.keep_only(self.entries)

    def _drop(self, is_unwanted: Callable[[Entry], bool]) -> None:
        with lock:
            replays = self.replays
            self.entries = {entry: None for entry in self.entries if not is_unwanted(entry)}
            self.counters.replays += replays - self.replays
            self._last, self._successors = None, {}
            self._table.rebuild(list(self.entries))

    def _fall_back(self, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: Refusal) -> Any:
        self._count_fallback(refusal)
        self._wasted += costs.REPORTING
        return self._run_eagerly(args, kwargs)

    def _run_eagerly(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._skips = self.budget.after_fallback(self._wasted + costs.lookup(self._table.longest_key))
        if not draws.is_waiting():
            return self.target(*args, **kwargs)
        self._successors.pop(self._last, None)  # reusing random numbers is slow, so do not predict it again
        with disable():
            return draws.taped(self.target, *args, **kwargs)

    def _count_fallback(self, refusal: Refusal) -> None:
        event = Event("fallback", refusal.reason, refusal.advice, refusal.place or caller())
        if self.options.strict:
            self.history.add(event)
            raise FallbackError(f"{self.name} {str(event).replace('ran', 'would run', 1)}")
        self.counters.fallbacks += 1
        self.history.add_fallback(event)
        self.history.warn_if_stuck(event)


def _wanting_a_recording(entries: list[Entry]) -> HotSizes | None:
    return next((e.hot_sizes for e in entries if e.hot_sizes and e.hot_sizes.wants_recording), None)


@functools.cache
def _prediction() -> backends.Prediction:
    slot = cpython.slot_offset
    return backends.Prediction(
        detours=detours,
        profiler=_PROFILER,
        profiler_flag=_PROFILING,
        last=slot(Cache, "_last"),
        successors=slot(Cache, "_successors"),
        counters=slot(Cache, "counters"),
        hits=slot(Counters, "hits"),
        direct_run=slot(Entry, "direct_run"),
        last_used=slot(Entry, "last_used"),
        no_keywords={},
        miss=MISS,
        diverged=Diverged,
    )


def _raised(error: BaseException) -> Event:
    return Event(
        "fallback", f"the call raised {type(error).__name__}", "Nothing, if that is expected.", caller()
    )
