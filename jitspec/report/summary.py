"""The facts and sentences of a report, apart from their layout."""

from __future__ import annotations

import textwrap
from typing import NamedTuple

from ..backends import CompiledProgram, Listing
from ..cache import Cache, Entry
from ..cache.history import Event
from ..trace import short_place
from .listings import Detail, listings_of, programs_of
from .steps import Step, steps_of
from .variables import arguments_of, size_lines

MAX_ENTRIES = 8  # shown unless detail is asked for
MAX_EVENTS = 12  # the same
MAX_ARGUMENTS = 300  # characters
NEVER_CALLED = (
    "Call what jitspec.jit returned, since the original stays eager."
    " Calls do not count under jitspec.disable() or JITSPEC_DISABLE, or inside another jitted call."
)


class ProgramSummary(NamedTuple):
    """One program of an entry."""

    headline: str
    steps: list[Step]


class EntrySummary(NamedTuple):
    title: str
    backend: str
    arguments: str
    sizes: list[str]  # its variables and their conditions
    note: str  # why it is not native
    programs: list[ProgramSummary]
    listings: list[Listing]


class EventSummary(NamedTuple):
    headline: str
    reason: str
    advice: str


class TargetSummary(NamedTuple):
    name: str
    verdict: str
    counters: str
    note: str
    entries: list[EntrySummary]
    events: list[EventSummary]


def counted(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("s") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def summarise(cache: Cache, detail: Detail) -> TargetSummary:
    stats, entries = cache.stats(), sorted(cache.entries, key=lambda entry: entry.last_used)[::-1]
    counts = {
        "hit": stats.hits,
        "miss": stats.misses,
        "fallback": stats.fallbacks,
        "eviction": stats.evictions,
    }
    shown = entries if any(detail) else entries[:MAX_ENTRIES]
    note = ""
    if not any(stats):
        note = NEVER_CALLED
    elif len(shown) < len(entries):
        note = (
            f"These are the {len(shown)} most recently used of {len(entries)} entries. graph=True shows all."
        )
    return TargetSummary(
        cache.name,
        _verdict(cache),
        ", ".join(counted(count, noun) for noun, count in counts.items()),
        note,
        [_entry(number, entry, cache, detail) for number, entry in enumerate(shown, 1)],
        [_event(event, count) for event, count in _events(cache, detail)],
    )


def _verdict(cache: Cache) -> str:
    counters = cache.counters
    calls = counters.hits + counters.misses + counters.fallbacks
    if not calls:
        return "never called."
    native = max(counters.hits - cache.replays, 0)
    return (
        f"{100 * native // calls}% of calls ran as native code ({native:,} of {calls:,}). "
        f"Recording took {counters.recording_seconds:.2f} s, "
        f"and compiling {counters.compiling_seconds:.2f} s."
    )


def _events(cache: Cache, detail: Detail) -> list[tuple[Event, int]]:
    """The most frequent, in the order in which they last happened."""
    counts = dict(cache.history.counts)
    frequent = set(sorted(counts, key=counts.__getitem__)[-MAX_EVENTS:])
    return [(event, count) for event, count in counts.items() if event in frequent or any(detail)]


def _event(event: Event, count: int) -> EventSummary:
    what = "Traced" if event.kind == "miss" else "Ran eagerly"
    times = f" {count:,} times" if count > 1 else ""
    place = f" at {short_place(event.place)}" if event.place else ""
    return EventSummary(what + times + place, f"{event.reason}.", event.advice)


def _entry(number: int, entry: Entry, cache: Cache, detail: Detail) -> EntrySummary:
    arguments = textwrap.shorten(arguments_of(entry), MAX_ARGUMENTS, placeholder=" ...")
    listings = listings_of(entry, detail)  # first, because it may build the replay, and that may fail
    programs, loops = _programs(entry), _why_loops_replay(entry)
    return EntrySummary(
        f"Entry {number}",
        entry.backend,
        arguments or "no arguments",
        size_lines(entry),
        " ".join([_why_not_native(entry, cache), *loops]).strip(),
        programs,
        listings,
    )


def _why_loops_replay(entry: Entry) -> list[str]:
    loops = [loop for scan in entry.scans for loop in scan.loops.values()]
    notes = [
        f"A scan's {what} could not be compiled, so torch runs its operators: {reason}"
        for loop in loops
        for what, reason in loop.not_compiled.items()
    ]
    return list(dict.fromkeys(notes))


def _why_not_native(entry: Entry, cache: Cache) -> str:
    if entry.refusal:
        return f"These calls run eagerly because {entry.refusal.reason}."
    if entry.native and not (entry.native.has_kernels or entry.scans):
        return "It has no kernels. Only its guards are compiled."
    if entry.native:
        programs = entry.native, *entry.native.backward
        reasons = "; ".join(reason for program in programs for reason in program.failures)
        return reasons and f"Some backward passes could not be compiled, so torch runs them: {reasons}"
    if entry.not_native:
        return f"It could not be compiled, so torch runs its operators: {entry.not_native}"
    if entry.final:
        return f"It is not compiled because of backend={cache.options.backend!r}."
    return "It is not compiled yet. That comes with enough calls, or on the first with warmup=0."


def _programs(entry: Entry) -> list[ProgramSummary]:
    if entry.refusal:
        return []
    if not entry.native:
        graph = entry.trace.graph
        steps = steps_of(graph, [], [(node, "") for node in graph.nodes])
        return [ProgramSummary(f"{counted(len(steps), 'operator')}, replayed through torch", steps)]
    return [_native_program(title, program) for title, program in programs_of(entry).items()]


def _native_program(title: str, program: CompiledProgram) -> ProgramSummary:
    fused = len({node for group in program.groups for node in group})
    headline = f"{counted(fused, 'operator')} in {counted(len(program.groups), 'kernel call')}"
    headline += f", {len(program.left_to_torch) or 'nothing'} left to torch"
    steps = steps_of(program.graph, program.groups, program.left_to_torch)
    return ProgramSummary(f"{title}: {headline}" if title else headline, steps)
