"""Which of a target's traces to save: those that fit it as it is now."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..cache import Cache
from ..cache.covering import covered_values
from ..cache.entry import Entry
from ..core import evaluator, general, ir, object_guards, sizes, spec
from ..core.guards import Guard
from ..core.ir import Mode, Trace
from ..core.paths import Path
from ..host import signals, torch_settings
from . import modes, python_calls
from .epilogue import check_has_no_effects, writes_of
from .errors import ProgramError, require
from .rehearsal import rehearse
from .slots import TargetState
from .target import SaveTarget
from .variation import has_sizes_from_data

_AUTOGRAD_MODES = (
    Mode(grad=False, inference=False),
    Mode(grad=False, inference=True),
    Mode(grad=True, inference=False),
)


def current_traces(target: SaveTarget, state: TargetState) -> tuple[list[Trace], list[Trace]]:
    """Those that were recorded, latest first, and those that had to be rehearsed."""
    recorded = _recorded(target)
    traces = list(recorded)
    for trace in traces:  # before a rehearsal would repeat them
        if _stale_state(trace, state, also_live=True) is None:
            check_has_no_effects(trace)
    for trace, cache in recorded.items():
        if modes.settings_read(trace) and not trace.graph.autocast:
            fresh = [other for other in traces if _stale_state(other, state, also_live=True) is None]
            if trace in fresh:
                traces += _other_branches(trace, cache, target, fresh)
    for trace in traces:
        _mark_live_state(trace, state)
    # Entries for other values of live state are kept, but one entry must be able to take the next call.
    reasons = [_stale(trace, state, also_live=True) for trace in traces]
    require(
        None in reasons,
        f"none of its recorded calls fits it now: {reasons[0]}. Call it again as it is now, then save it. "
        "An int that changes takes two calls to become a variable. "
        "Other Python state that changes on every call has to be kept in a tensor",
    )
    fitting = [trace for trace in traces if _stale(trace, state, also_live=False) is None]
    return [t for t in fitting if t in recorded], [t for t in fitting if t not in recorded]


def _recorded(target: SaveTarget) -> dict[Trace, Cache]:
    entries = [(cache, entry) for cache in target.caches for entry in list(cache.entries)]
    recorded = {}
    kept: list[Entry] = []
    for cache, entry in reversed(entries):
        if entry.refusal is None and not any(_covers(later, entry) for later in kept):
            recorded[entry.trace] = cache
            kept.append(entry)
    if recorded:
        return recorded
    if events := [event for cache in target.caches for event in cache.history.counts]:
        raise ProgramError(f"it has no recorded call. Its last call {events[-1]}")
    raise ProgramError("it has no recorded call. Call it once with each kind of input, then save it")


def _covers(wide: Entry, other: Entry) -> bool:
    """Whether it surely serves all the calls that the other does, whatever their data."""
    if not wide.is_general or has_sizes_from_data(wide.trace.graph):
        return False
    return covered_values(wide, other) is not None and branch(wide.trace) == branch(other.trace)


def branch(trace: Trace) -> str:
    """What the recorded call's data decided: the values that Python read, and data-dependent shapes."""
    decided = []
    for node in trace.graph.nodes:
        if node.op is ir.expect:
            _, expected = node.args
            decided.append(expected)
        elif node.op in python_calls.CHECKS:
            decided.append(node.args[1:])
        elif node.unsure:
            decided += [value.spec.shape if value.spec else value.integer for value in node.outputs]
    return repr(decided)


def _mark_live_state(trace: Trace, state: TargetState) -> None:
    """A place is live if the trace puts a tensor, a varying number or a new object there."""
    holders = {ancestor for path in trace.assumptions.sized.values() for ancestor in path.lineage()}

    def varies(value: ir.Value) -> bool:
        is_new = value not in trace.sources
        return bool(value.spec) or value.is_float or is_new or trace.sources[value] in holders

    for write in writes_of(trace):
        if any(map(varies, ir.values_in(write.value))):
            with signals.suppress(Exception):  # the place is gone, so the trace is stale
                state.make_live(write.path)


def _other_branches(trace: Trace, cache: Cache, target: SaveTarget, known: list[Trace]) -> list[Trace]:
    """Traces of the same call for each of autograd's modes, with the other settings as they are now."""
    arguments = trace.assumptions.spec
    alike = [other for other in known if _same_call(other.assumptions.spec, arguments)]
    alike = [other for other in alike if not modes.saw_argument_with_grad(other)]
    alike = [other for other in alike if other.graph.is_general or not trace.graph.is_general]
    found: list[Trace] = []
    for mode in _AUTOGRAD_MODES:
        with evaluator.switched(mode):
            is_covered = any(map(_fits_the_settings, alike + found))
            if not is_covered and (rehearsed := rehearse(cache.target, target.bound, trace)) is not None:
                found.append(rehearsed)
    return found


def _fits_the_settings(trace: Trace) -> bool:
    return all(guard.holds({}) for guard in modes.settings_read(trace))


def _same_call(a: spec.ArgumentSpec, b: spec.ArgumentSpec) -> bool:
    return list(map(_without_grad, a.guards)) == list(map(_without_grad, b.guards))


def _without_grad(guard: Guard) -> Guard:
    if guard.test not in (object_guards.TENSOR, object_guards.GENERAL_TENSOR):
        return guard
    return Guard(guard.path, guard.test, guard.expected._replace(requires_grad=False))


def _stale(trace: Trace, state: TargetState, also_live: bool) -> str | None:
    """How the target, or a setting, differs from what a trace assumes."""
    for guard in modes.settings_read(trace):
        # A setting that a program cannot check is fixed in it, like Python state.
        if guard.path.getter not in torch_settings.SAVED.values() and not guard.holds({}):
            return f"{guard.path} is no longer {guard.test.show(guard.expected)}"
    return _stale_state(trace, state, also_live)


def _stale_state(trace: Trace, state: TargetState, also_live: bool) -> str | None:
    for check in trace.assumptions.classes:
        if not check.holds():
            return f"the class attribute {check.cls.__qualname__}.{check.changed()} has changed"
    is_left_out = state.is_argument if also_live else state.varies
    for guard in trace.assumptions.guards:
        try:
            if modes.is_about_modes(guard) or any(map(is_left_out, guard.paths)):
                continue
            if state.holds(_without_grad(guard)):
                continue
        except Exception as error:  # an object on the way has changed its type
            signals.pass_on(error)
        return f"{guard.path} is no longer {guard.test.show(guard.expected)}"
    return _stale_sizes(trace, state, is_left_out)


def _stale_sizes(trace: Trace, state: TargetState, is_left_out: Callable[[Path], bool]) -> str | None:
    """Only what concerns the state alone can be checked without a call."""
    sized = {value: path for value, path in trace.assumptions.sized.items() if not is_left_out(path)}
    check = general.guard_check(dataclasses.replace(trace.assumptions, sized=sized))
    defined = {variable for variable, _ in check.definitions}
    expected = [
        (field, size) for field, size in check.expected if defined.issuperset(sizes.variables_in(size))
    ]
    objects = {value: state.fetch(path) for value, path in sized.items()}
    failure = check._replace(expected=expected).failure(objects, {})
    if isinstance(failure, general.Field):
        return f"{sized[failure.value]} is no longer {failure.value.spec or failure.value.integer}"
    if failure is None:
        return None
    origins = ", ".join(f"{variable} is {variable.origin}" for variable in sizes.variables_in(failure.size))
    return f"{failure} no longer holds, where {origins}"
