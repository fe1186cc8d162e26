"""Which of a target's traces to save: those that fit it as it is now."""

from __future__ import annotations

import inspect
import types
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cache import Cache
from ..core import evaluator, guards, ir, paths, spec
from ..core.guards import Guard
from ..core.ir import Trace
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.wrappers import JittedModule, caches_of
from ..host import signals, torch_private, torch_settings
from .epilogue import writes_of
from .errors import ProgramError, require
from .rehearsal import rehearse
from .slots import TargetState


class SaveTarget(NamedTuple):
    caches: list[Cache]
    bound: tuple[Any, ...]  # the instance, if entries expect it as their first argument
    parameters: list[str | None]  # for each position, the keyword that may fill it
    keywords: set[str]  # those that are parameters, so that their order cannot matter

    @staticmethod
    def of(target: Any) -> SaveTarget:
        caches, function = caches_of(target), target
        if isinstance(target, nn.Module):
            function = target.forward
            if not isinstance(target, JittedModule):
                advice = "Pass the jitted method, or record calls of jitspec.jit(module)."
                require(hasattr(function, "jitspec_cache"), f"the module's forward is not jitted. {advice}")
                hooks = _has_hooks(target)
                require(not hooks, f"the module's hooks run outside its jitted forward. {advice}")
                caches = caches_of(function)
        is_method = type(function) is types.MethodType and hasattr(function, "jitspec_cache")
        bound = (function.__self__,) if is_method and not isinstance(target, JittedModule) else ()
        try:
            declared = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):  # many builtins have no signature
            declared = []
        positional = [p for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
        keywords = {p.name for p in declared if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        return SaveTarget(
            caches, bound, [p.name if p.name in keywords else None for p in positional], keywords
        )


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def current_traces(target: SaveTarget, state: TargetState) -> tuple[list[Trace], list[Trace]]:
    """Those that were recorded, latest first, and those that had to be rehearsed."""
    entries = [(cache, entry) for cache in target.caches for entry in list(cache.entries)]
    recorded = {entry.trace: cache for cache, entry in reversed(entries) if entry.refusal is None}
    if not recorded:
        events = [event for cache in target.caches for event in cache.history.counts]
        raise ProgramError(
            f"it has no recorded call. Its last call {events[-1]}"
            if events
            else "it has no recorded call. Call it once with each kind of input, then save it"
        )
    traces = list(recorded)
    for trace, cache in recorded.items():
        if settings_read(trace) and not trace.graph.autocast:
            fresh = [other for other in traces if _stale_state(other, state, also_live=True) is None]
            traces += _other_branches(trace, cache, target.bound, fresh) if trace in fresh else []
    for trace in traces:
        for write in writes_of(trace):
            if any(v.spec or v.is_float or v not in trace.sources for v in ir.values_in(write.value)):
                with signals.suppress(Exception):  # the place is gone, so the trace is stale
                    state.make_live(write.path)
    # Entries that wait for another value of live state are kept, but one must be able to take the next call.
    reasons = [_stale(trace, state, also_live=True) for trace in traces]
    require(
        None in reasons,
        f"none of its recorded calls fits it now: {reasons[0]}. Call it again as it is now, then save it. "
        "Python state that changes on every call has to be kept in a tensor",
    )
    fitting = [trace for trace in traces if _stale(trace, state, also_live=False) is None]
    return [t for t in fitting if t in recorded], [t for t in fitting if t not in recorded]


def settings_read(trace: Trace) -> list[Guard]:
    """The guards on settings that the call's own Python asked for, and so may have branched on."""
    asked = (guard for guard in trace.assumptions.guards if guard.place and guard.path.parent is None)
    return [g for g in asked if type(g.path.getter) is types.BuiltinFunctionType and _is_setting(g.path)]


def asked_for_grad(guard: Guard) -> Path | None:
    """The tensor whose `requires_grad` this guards, if the call's own Python asked for that."""
    return (
        guard.path.parent
        if guard.place and guard.path.extra == (torch_private.TensorBase, "requires_grad")
        else None
    )


def saw_argument_with_grad(trace: Trace) -> bool:
    """Whether the call may have branched on an argument that requires grad, as no loaded program's does."""
    arguments = trace.assumptions.spec
    asked = {guard.path.field(torch_private.TensorBase, "requires_grad") for guard in arguments.guards}
    flags = [guard.expected for guard in trace.assumptions.guards if guard.path in asked]  # under no_grad
    return bool(settings_read(trace)) and any(
        [*flags, *(tensor.requires_grad for tensor in arguments.tensors)]
    )


def _is_setting(path: Path) -> bool:
    is_in_modes = path.getter in (
        torch.get_default_dtype,
        torch.is_autocast_enabled,
        torch.get_autocast_dtype,
    )
    return torch_settings.is_getter(path.getter) and not is_in_modes


def _other_branches(trace: Trace, cache: Cache, bound: tuple[Any, ...], known: list[Trace]) -> list[Trace]:
    """Traces of the same call for each of autograd's modes, with the other settings as they are now."""
    arguments = trace.assumptions.spec
    alike = [other for other in known if _same_call(other.assumptions.spec, arguments)]
    alike = [other for other in alike if not saw_argument_with_grad(other)]
    found: list[Trace] = []
    for mode in (ir.Mode(False, False), ir.Mode(False, True), ir.Mode(True, False)):
        with evaluator.switched(mode):
            is_covered = any(
                all(guard.holds({}) for guard in settings_read(other)) for other in alike + found
            )
            if not is_covered and (rehearsed := rehearse(cache.target, bound, trace)) is not None:
                found.append(rehearsed)
    return found


def _same_call(a: spec.ArgumentSpec, b: spec.ArgumentSpec) -> bool:
    return list(map(_without_grad, a.guards)) == list(map(_without_grad, b.guards))


def _without_grad(guard: Guard) -> Guard:
    if guard.test is not spec.TENSOR:
        return guard
    return Guard(guard.path, guard.test, guard.expected._replace(requires_grad=False))


def is_about_modes(guard: Guard) -> bool:
    """Whether it concerns the caller's modes or autograd, and not the state of the target."""
    root, path = guard.path.lineage()[0], guard.path
    is_setting = root not in (ARGS, KWARGS) and root.getter not in (paths.itself, paths.call_again)
    return (
        is_setting
        or path.getter in torch_private.AUTOGRAD_QUESTIONS
        or path.extra[:1] == (torch_private.TensorBase,)
    )


def paths_of(guard: Guard) -> list[Path]:
    return [guard.path, guard.expected] if guard.test is guards.SAME else [guard.path]


def _stale(trace: Trace, state: TargetState, also_live: bool) -> str | None:
    """How the target, or a setting, differs from what a trace assumes."""
    for guard in settings_read(
        trace
    ):  # a setting that a program cannot check is fixed in it, like Python state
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
            if is_about_modes(guard) or any(map(is_left_out, paths_of(guard))):
                continue
            if state.holds(_without_grad(guard)):
                continue
        except Exception as error:  # an object on the way has changed its type
            signals.pass_on(error)
        return f"{guard.path} is no longer {guard.test.show(guard.expected)}"
    return None
