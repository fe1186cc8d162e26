"""Why a target's calls missed or fell back, kept for `explain`."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Literal, NamedTuple

from ..core import guards, object_guards
from ..core.guards import Place
from ..core.paths import ARGS, KWARGS
from ..host import support
from ..trace import LIBRARIES, Refusal, is_users, short_place
from ..trace.sizes.variation import floats_in
from .counters import Counters
from .entry import Entry
from .mismatch import Mismatch

MAX_EVENTS = 64  # bounds the memory, and the length of a report
WARN_AFTER = 100  # eager calls in a row, which is more than a warm-up explains
_RESUMES = "It is traced again once its calls repeat often enough to pay for that."
_COMPILES_LATER = "They are once they have been used often enough, or at once with warmup=0."
_OTHERS_HIT = "so other values will be hits."
_JIT_LESS = "jit a part without the branch or the loop, such as the body of the loop"
_RARELY_MATTERS = "Nothing, unless that happens often."
_TENSOR_TESTS = object_guards.TENSOR, object_guards.GENERAL_TENSOR
_logger = logging.getLogger("jitspec")
_platform_warnings: set[str] = set()  # those that this process has given

Pins = dict[str, Place | None]  # the line that pinned each size, by its origin


class Event(NamedTuple):
    kind: Literal["miss", "fallback"]
    reason: str
    advice: str
    place: Place | None

    def __str__(self) -> str:
        what = "was traced" if self.kind == "miss" else "ran eagerly"
        where = f" ({self.place})" if self.place else ""
        return f"{what}{where}: {self.reason}. {self.advice}".strip()


def caller() -> Place | None:
    """The innermost line on the stack that is neither torch's nor jitspec's."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno)


def warn_of_platform(backend_name: str) -> None:
    """Say once in a process that no call can be traced, or that none can be compiled."""
    if reason := support.why_no_tracing():
        what = f"every call runs eagerly, because {reason}"
    elif backend_name != "replay" and (reason := support.why_no_native_code()):
        what = f"nothing is compiled and torch runs every operator, because {reason}"
    else:
        return
    if what not in _platform_warnings:
        _platform_warnings.add(what)
        _warn(f"{what}.", caller())


def _warn(text: str, place: Place | None) -> None:
    file, line = place or Place("jitspec", 0)
    warnings.warn_explicit(f"jitspec: {text}", RuntimeWarning, file, line)


def _advice(mismatch: Mismatch, entry: Entry, pins: Pins) -> str:
    """`entry` is the one that was recorded for the call, or else the nearest."""
    guard = mismatch.guard
    if mismatch.is_in_data:
        has_data_variables = any(variable.from_data for variable in entry.variables)
        if mismatch.is_size and has_data_variables and not mismatch.had_data_variables:
            return f"Nothing: sizes and ints that come from data are now variables, {_OTHERS_HIT}"
        return f"Each path gets an entry. If there are many, use torch.where, or {_JIT_LESS}."
    if mismatch.is_size:
        return _size_advice(mismatch, entry, pins)
    if guard is None or guard.test in (*_TENSOR_TESTS, object_guards.ARRAY, object_guards.GENERAL_ARRAY):
        return _RARELY_MATTERS
    if guard.path in (ARGS, KWARGS):
        return "Nothing: each way of passing the arguments gets an entry of its own."
    if guard.test in (guards.LENGTH, guards.KEYS):
        return "If its length keeps changing, keep it in one tensor, or jit a part that does not read it."
    if guard.path.parent is None:
        return "Nothing: each setting gets an entry of its own."
    if guard.expected is None or type(guard.expected) is bool:  # as with a gradient, or a flag for set-up
        return _RARELY_MATTERS
    if any(floats_in(guard.path, guard.expected)):
        return "A float that keeps changing becomes an input, if it only feeds tensor arithmetic."
    return "If that changes often, keep it in a tensor or move it out of the jitted function."


def _size_advice(mismatch: Mismatch, entry: Entry, pins: Pins) -> str:
    origin = mismatch.origin
    if origin is None:
        return "Nothing: each side of a condition gets its own entry, as do sizes 0 and 1 and other layouts."
    if any(variable.origin == origin for variable in entry.variables):
        return f"Nothing: {origin} is now a variable, {_OTHERS_HIT}"
    if origin in pins:
        place = pins[origin]
        where = f"The line {short_place(place)}" if place else "The call"
        fix = "jit a part that leaves that line out" if place and not is_users(place.file) else "change that"
        fix += " or pad to a few sizes" if mismatch.guard and mismatch.guard.test in _TENSOR_TESTS else ""
        return f"{where} needs {origin} as a constant. If it varies a lot, {fix}."
    if entry.is_general:
        return _RARELY_MATTERS
    return "Each value gets an entry, since it is not a variable here."


def miss_event(mismatch: Mismatch | None, entry: Entry | None, pins: Pins) -> Event:
    """Why a call is recorded, given how it differs from the entry that agrees with it for longest."""
    if mismatch is None or entry is None:
        return Event("miss", "first call", "", caller())
    return Event("miss", mismatch.text, _advice(mismatch, entry, pins), mismatch.place or caller())


def unsettled(mismatch: Mismatch | None, nearest: Entry | None, pins: Pins) -> Refusal:
    """Why a miss runs eagerly instead of being recorded. It names no values, so that repeats merge."""
    miss = miss_event(mismatch, nearest, pins)
    what = f"{mismatch.guard.path} keeps changing" if mismatch and mismatch.guard else miss.reason
    advice = "" if miss.advice.startswith("Nothing") else miss.advice  # that is for a call which was recorded
    refusal = Refusal(f"its calls keep differing: {what}", f"{advice} {_RESUMES}".strip())
    refusal.place = miss.place
    return refusal


def not_worth_finding(entry: Entry) -> Event:
    """Why calls skip the lookup although it has just found this entry."""
    if entry.saving < 0:
        reason = "replaying its entries is slower than that, and they are not compiled"
        return Event("fallback", reason, "" if entry.final else _COMPILES_LATER, None)
    reason = "finding a call's entry costs more than the entry saves"
    return Event("fallback", reason, f"Give each call more work, or if it branches, {_JIT_LESS}.", None)


class EventHistory:
    """The most recent distinct events, each with its count."""

    def __init__(self, name: str, counters: Counters) -> None:
        self.name, self._counters = name, counters
        self._counts: dict[Event, int] = {}
        self._explained = counters.fallbacks  # the fallbacks that the counts include
        self._cause_of_skips: Event | None = None
        self._warned = self._warned_of_failure = False
        self._streak_start = -1, 0  # the hits and fallbacks at the first fallback since a hit

    @property
    def counts(self) -> dict[Event, int]:
        self._add_skips(self._counters.fallbacks)
        return self._counts

    def add_fallback(self, event: Event) -> None:
        """For the latest fallback, and for the calls that skip the lookup after it."""
        self._add_skips(self._counters.fallbacks - 1)
        self.add(event)
        self._explained, self._cause_of_skips = self._counters.fallbacks, event

    def expect_skips(self, cause: Event) -> None:
        self._add_skips(self._counters.fallbacks)
        self._cause_of_skips = cause

    def _add_skips(self, fallbacks: int) -> None:
        if self._cause_of_skips is not None and fallbacks > self._explained:
            self.add(self._cause_of_skips, fallbacks - self._explained)
            self._explained = fallbacks

    def add(self, event: Event, times: int = 1) -> None:
        count = self._counts.pop(event, 0)
        self._counts[event] = count + times
        if not count:
            _logger.info("%s %s", self.name, event)
            for oldest in list(self._counts)[:-MAX_EVENTS]:
                self._counts.pop(oldest, None)

    def warn_if_stuck(self, event: Event) -> None:
        """Say once that a target keeps running eagerly."""
        counters, (hits, fallbacks) = self._counters, self._streak_start
        if hits != counters.hits:
            self._streak_start = counters.hits, counters.fallbacks
        elif counters.fallbacks - fallbacks >= WARN_AFTER and not self._warned:
            self._warned = True
            if not support.why_no_tracing():  # or else `warn_of_platform` has said so
                self._warn(f"runs eagerly because {event.reason}", event.place)

    def warn_of_failure(self, reason: str) -> None:
        """Say once that an entry is stuck on replay."""
        if not self._warned_of_failure and not support.why_no_native_code():
            self._warned_of_failure = True
            self._warn(f"could not be compiled, so torch runs its operators: {reason}", caller())

    def _warn(self, what: str, place: Place | None) -> None:
        _warn(f"{self.name} {what}. See jitspec.explain().", place)
