"""The entries of one jitted target, and the path that each call takes."""

from __future__ import annotations

import collections
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from .. import _torch, guards, spec, trace
from ..guards import Path
from ..invoke import inline
from ..ir import MISS, Diverged
from ..trace import Recording, Refusal
from .budget import Budget
from .entry import EAGER, Entry, Mismatch
from .history import Event, History, caller
from .options import Options
from .switch import detour, detours, is_disabled
from .tree import Router

EARLY_ENTRIES = 8  # these go native by their third call
LATE_WARMUP = 50  # the hits that any later entry must earn first
MAX_OUTCOMES = 8  # entries that differ only in the tensor values that they expect
FLOAT_MISSES = 3  # after this many, a float becomes an input
WARN_AFTER = 100  # eager calls in a row
_PROFILER, _PROFILING = _torch.PROFILER_FLAG


class Stats(NamedTuple):
    """Each call counts once: served by a trace, recorded, or run eagerly."""

    hits: int = 0
    misses: int = 0
    fallbacks: int = 0
    evictions: int = 0
    entries: int = 0


class Counters:
    __slots__ = ("evictions", "fallbacks", "hits", "misses")

    def __init__(self) -> None:
        self.hits = self.misses = self.fallbacks = self.evictions = 0

    def add(self, other: Counters) -> None:
        for name in self.__slots__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class FallbackError(RuntimeError):
    """With `strict=True`, a call could not be served from a trace."""


retired = Counters()  # of caches that no longer exist
all_caches: weakref.WeakValueDictionary[int, Cache] = weakref.WeakValueDictionary()
# Held while any cache's entries change or compile; never while the user's code runs.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )  # type: ignore[attr-defined]


def _no_entry(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


class Cache:
    def __init__(
        self, target: Callable[..., Any], name: str, options: Options, names: Sequence[str] = ()
    ) -> None:
        self.target, self.name, self.options = target, name, options
        self._names = names  # of the positional parameters
        self.counters = Counters()
        weakref.finalize(self, retired.add, self.counters)
        all_caches[id(self)] = self
        self.clear()

    def clear(self) -> None:
        with _lock:
            self.entries: collections.OrderedDict[Entry, None] = collections.OrderedDict()  # oldest first
            self.history = History(self.name)
            self._router, self._budget = Router(), Budget()
            self._quick = _no_entry  # runs the entry that served the last call
            self._rest = self._compiled = 0
            self._last_fallback: Event | None = None
            self._warn_at: tuple[int, int] | None = (self.counters.hits, self.counters.fallbacks + WARN_AFTER)
            self._refused_once: set[tuple[Any, ...]] = set()
            self._float_misses: collections.Counter[Path] = collections.Counter()
            self._varying: frozenset[Path] = frozenset()

    def stats(self) -> Stats:
        counters = self.counters
        traced = sum(entry.refusal is None for entry in list(self.entries))
        return Stats(counters.hits, counters.misses, counters.fallbacks, counters.evictions, traced)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_dynamo_compiling():
            return self.target(*args, **kwargs)
        if detours or _PROFILER[_PROFILING]:
            return self._detour(args, kwargs)
        quick = self._quick
        try:
            result = quick(args, kwargs)
        except Diverged:
            result, self._quick = MISS, _no_entry
        if result is not MISS:
            self.counters.hits += 1
            return result
        if self._rest > 0:
            self._rest -= 1
            self.counters.fallbacks += 1
            return self.target(*args, **kwargs)
        return self._look_up(args, kwargs, quick)

    def _detour(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if trace.current() is not None:
            return inline(self, args, kwargs)
        if is_disabled():
            return self.target(*args, **kwargs)
        if not _PROFILER[_PROFILING]:
            return self._look_up(args, kwargs, None)
        with torch.profiler.record_function(f"jitspec: {self.name}"):
            return self._look_up(args, kwargs, None)

    def _look_up(self, args: tuple[Any, ...], kwargs: dict[str, Any], failed: Any) -> Any:
        candidates, novelty = self._router.find(args, kwargs)
        for entry in reversed(candidates):
            if failed is not None and entry.run is failed:
                continue
            if not entry.final and entry.hits >= self._warmup() and entry.mismatch(args, kwargs) is None:
                self._compile(entry)
            try:
                result = entry.attempt(args, kwargs)
            except Diverged:
                continue
            if result is MISS:
                continue
            try:
                self.entries.move_to_end(entry)
            except KeyError:  # another thread has just dropped it
                entry = None  # type: ignore[assignment]
            if result is EAGER:
                return self._fall_back(args, kwargs, entry and entry.refusal)
            self.counters.hits += 1
            self._rest = 0
            if entry is not None:
                entry.hits += 1
                self._quick = entry.run if entry.final else _no_entry  # type: ignore[assignment]
            return result
        return self._miss(args, kwargs, candidates, novelty)

    def _warmup(self) -> int:
        if self.options.warmup is not None:
            return self.options.warmup
        return 1 if self._compiled < EARLY_ENTRIES else LATE_WARMUP

    def _compile(self, entry: Entry) -> None:
        with _lock:
            if not entry.final:
                self._compiled += 1
                entry.compile()

    # Calls that no entry serves

    def _miss(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], candidates: list[Entry], novelty: Any
    ) -> Any:
        refusal = trace.why_not()
        if refusal is not None:
            return self._fall_back(args, kwargs, refusal)
        nearest = self._router.nearest(args, kwargs)
        mismatch = nearest.mismatch(args, kwargs) if nearest and candidates else None
        if candidates:
            novelty = (mismatch.guard, mismatch.found) if mismatch else id(nearest)
        too_many = mismatch is None and len(candidates) >= MAX_OUTCOMES
        if not self.options.strict and (too_many or not self._budget.allows(novelty, self.counters.hits)):
            return self._fall_back(args, kwargs, None)
        try:
            parts = spec.flatten(args, kwargs, self._names, pytrees=False)
        except spec.SpecError as error:
            return self._fall_back(args, kwargs, Refusal(str(error), "Pass fewer, flatter arguments."))
        mismatch = mismatch or (nearest.mismatch(args, kwargs) if nearest else None)
        self._note_float(mismatch)
        return self._record(args, kwargs, parts, _miss_event(nearest, mismatch))

    def _note_float(self, mismatch: Mismatch | None) -> None:
        guard = mismatch and mismatch.guard
        if guard and type(guard.expected) is float and guard.path not in self._varying:
            self._float_misses[guard.path] += 1
            if self._float_misses[guard.path] >= FLOAT_MISSES:
                # Floats that change tend to do so together, so one takes the others with it.
                with _lock:
                    self._varying |= self._changing_floats() | {guard.path}
                    self._drop(
                        [
                            e
                            for e in self.entries
                            if any(g.path in self._varying for g in e.assumptions.guards)
                        ]
                    )

    def _changing_floats(self) -> set[Path]:
        values = collections.defaultdict(set)
        for entry in self.entries:
            for guard in entry.assumptions.guards:
                if type(guard.expected) is float:
                    values[guard.path].add(guard.key)
        return {path for path, seen in values.items() if len(seen) > 1}

    def _record(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], parts: list[spec.Part], event: Event
    ) -> Any:
        recording = Recording(self._varying)
        try:
            with detour():
                result = recording.run(self.target, args, kwargs, parts)
        except BaseException as error:
            self.counters.fallbacks += 1
            self.history.add(Event("fallback", f"the call raised {type(error).__name__}", "", caller()))
            raise
        finally:
            self._budget.charge(recording.work)
        assert recording.assumptions is not None
        entry = Entry(recording.assumptions, recording.trace, recording.refusal, recording.work)
        if (refusal := recording.refusal) is not None:
            # What stops a first call is often done once, like an import. So try a second time.
            if (refusal.reason, refusal.place) in self._refused_once:
                self._insert(entry)
            self._refused_once.add((refusal.reason, refusal.place))
            self._count_fallback(refusal)
            return result
        self.counters.misses += 1
        self.history.add(event)
        self._insert(entry)
        if self.options.warmup == 0:
            self._compile(entry)
        return result

    def _insert(self, entry: Entry) -> None:
        entry.final = entry.refusal is not None or self.options.backend == "replay"
        with _lock:
            self.entries[entry] = None
            surplus = list(self.entries)[: -self.options.maxsize]
            self.counters.evictions += sum(old.refusal is None for old in surplus)
            self._drop(surplus)

    def _drop(self, entries: list[Entry]) -> None:
        for entry in entries:
            del self.entries[entry]
        self._quick = _no_entry
        self._router.rebuild(list(self.entries))

    def _fall_back(self, args: tuple[Any, ...], kwargs: dict[str, Any], refusal: Refusal | None) -> Any:
        self._count_fallback(refusal or self._unsettled(args, kwargs))
        if not self.options.strict:
            self._rest = self._budget.rest(self.counters.hits)
        return self.target(*args, **kwargs)

    def _unsettled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Refusal:
        event = next((e for e in reversed(list(self.history.counts)) if e.kind == "miss"), None)
        refusal = Refusal("its calls keep differing", "It is traced again once they repeat.")
        if event is not None:
            refusal = Refusal(
                f"{refusal.reason}, last when {event.reason}", f"{refusal.advice} {event.advice}"
            )
            refusal.place = event.place
        return refusal

    def _count_fallback(self, refusal: Refusal) -> None:
        counters = self.counters
        event = Event("fallback", refusal.reason, refusal.advice, refusal.place or caller())
        self.history.add(event)
        if self.options.strict:
            raise FallbackError(f"{self.name} {str(event).replace('ran', 'would run', 1)}")
        counters.fallbacks += 1
        if self._warn_at is not None and self._warn_at[0] != counters.hits:
            self._warn_at = counters.hits, counters.fallbacks + WARN_AFTER
        elif self._warn_at is not None and counters.fallbacks >= self._warn_at[1]:
            self._warn_at = None
            file, line = event.place or guards.Place("jitspec", 0)
            text = f"jitspec: {self.name} runs eagerly because {event.reason}. See jitspec.explain()."
            warnings.warn_explicit(text, RuntimeWarning, file, line)


def _miss_event(nearest: Entry | None, mismatch: Mismatch | None) -> Event:
    if nearest is None or (mismatch is None and nearest.refusal):
        return Event("miss", "first call", "", caller())
    if mismatch is None:
        checks = [node for node in nearest.trace.graph.nodes if node.unsure or node.op.__name__ == "expect"]
        place = checks[0].place if len(checks) == 1 else None
        return Event(
            "miss",
            "a tensor's value led another way",
            "torch.where keeps a choice in one trace.",
            place or caller(),
        )
    guard = mismatch.guard
    advice = "If that changes often, keep it in a tensor or move it out of the jitted function."
    if guard is not None and guard.test is spec.TENSOR:
        advice = "If it varies a lot, pad it to a few fixed sizes."
    return Event("miss", mismatch.text, advice, (guard and guard.place) or caller())
