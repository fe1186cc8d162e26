"""A cache entry: one recording, and the tiers (replay, then compiled code) that run it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

from .. import backends, compiler
from ..backends import Tally, replay
from ..backends.replay import Run
from ..core import general, object_guards, passes, sizes
from ..core.constants import INPUT_NUMBERS, Marker
from ..core.guards import Guard
from ..core.ir import MISS, Assumptions, Node, Scan, Trace
from ..core.key import generalise
from ..core.paths import ARGS, KWARGS
from ..host import building, signals
from ..host.building import Failure
from ..host.lock import lock
from ..runtime import undo
from ..trace import Recording, Refusal
from . import costs, direct
from .counters import Counters
from .hot_sizes import HotSizes
from .mismatch import Checker

EAGER = Marker("EAGER")  # the result of an entry that stands for a call which cannot be traced
MANY_GUARDS = 200  # Python takes about 40 us to compile each, which one call does not repay
# Tensors, and bytes. Both were chosen, not fitted: the first is Adam's state for two layers.
MANY_SAVED, MUCH_SAVED = 16, 1 << 22


def _has_varying_argument(assumptions: Assumptions) -> bool:
    """Whether the guards admit calls with other specs, since they leave a size or a number open."""
    may_be_open = {
        guard
        for guard in assumptions.spec.guards
        if type(guard.expected) in INPUT_NUMBERS or guard.test is object_guards.ARRAY
    }
    if any(path.lineage()[0] in (ARGS, KWARGS) for path in assumptions.sized.values()):
        return True
    return bool(may_be_open) and not may_be_open.issubset(assumptions.guards)


def _variables(trace: Trace) -> list[sizes.Variable]:
    checks = general.checks(trace.graph)
    return [
        variable for check in (checks.inputs, *checks.nodes.values()) for variable, _ in check.definitions
    ]


def _guard_hash(guard: Guard) -> int:
    """For the guard tree, which also tells general tensors apart by the sizes that are not variables."""
    if guard.test is object_guards.GENERAL_TENSOR:
        return hash((guard, sizes.map_sizes(guard.expected.shape, lambda size: None)))
    return hash(guard)


def _scans(trace: Trace) -> list[Scan]:
    """Those that a trace runs or returns, and those inside them."""
    pending: list[Any] = [trace.graph.nodes, trace.epilogue, trace.result]
    found = []
    while pending:
        item = pending.pop()
        if isinstance(item, (tuple, list)):
            pending += item
        elif isinstance(item, Node):
            pending += [item.op, item.args]
        elif isinstance(item, Scan):
            found.append(item)
            pending.append(item.body.nodes)
    return found


def _optimise(trace: Trace) -> Trace:
    return dataclasses.replace(trace, graph=passes.optimise(trace.graph))


class Entry:
    """`run(args, kwargs)` gives the result or `MISS`. It is None until the entry is first tried.

    An entry with a `refusal` has no trace, and its `run` gives `EAGER`. If a tier fails to build, the entry
    stays in the one below for good. A build that a signal interrupted is tried again.
    """

    # What a hit reads lies together, and native code knows where.
    __slots__ = (
        "__dict__",
        "__weakref__",
        "direct_run",
        "final",
        "hits",
        "last_used",
        "lost_by_lookup",
        "not_native",
        "refusal",
        "run",
        "saving",
    )

    def __init__(self, recording: Recording, number: int, counters: Counters) -> None:
        assert recording.assumptions is not None
        self.assumptions, self.refusal = recording.assumptions, recording.refusal
        self.counts, self.number = recording.counts, number  # of its recording, among its target's
        self.recorded = self._trace = recording.trace
        self.is_general = recording.trace is not None and recording.trace.graph.is_general
        self.checker = Checker(self.assumptions)
        self.variables = _variables(recording.trace) if recording.trace else []
        self.has_general_key = _has_varying_argument(self.assumptions)
        exact_key = self.assumptions.spec.key
        self.general_key = generalise(exact_key)
        self.key = self.general_key if self.has_general_key else exact_key
        self._counters, self.hits_before, self.fallbacks_before = counters, counters.hits, counters.fallbacks
        self._written = recording.written
        self._backend_name = recording.backend_name
        self._is_optimised = self._is_compiling = self._was_tried = False
        self.backoff = building.Backoff()  # counts in hits
        self._replay: Run | None = None
        self._replay_source = ""
        self.guard_hashes = [_guard_hash(guard) for guard in self.assumptions.guards]
        self.run: Any = None  # a `Run`. It is not typed as optional, so that a hit need not test for None.
        self.direct_run: Run | None = None  # `run`, if it may be called without `Cache.call`
        self.native: Any = None  # a `backends.CompiledProgram`
        self.hot_sizes: HotSizes | None = None
        self.not_native: str | None = None  # why there is none
        # Whether it stays in its tier.
        self.final = self.refusal is not None or backends.NAMES[self._backend_name] is None
        self.hits = 0  # counted only while it is found by lookup, which is enough to choose its tier
        self.last_used = 0  # the cache's count of hits at the time
        self._replayed = Tally()
        # In microseconds. A user who asks for replay gets it, whatever it costs.
        self.eager_cost = costs.eager_call(self.counts, self.recorded)
        self.saving = 0.0 if self.final else costs.saved_by_replay(self.counts, len(self.key))
        self.lost_by_lookup = 0.0  # if it saves too little to pay for one
        self.has_variables = self.is_general or bool(recording.variation.floats)

    @functools.cached_property
    def kernels(self) -> set[Hashable]:
        return costs.kernels(self.recorded.graph) if self.recorded else set()

    @functools.cached_property
    def scans(self) -> list[Scan]:
        """Their loops are compiled apart from the entry."""
        return _scans(self.recorded) if self.recorded else []

    @property
    def replays(self) -> int:
        """How many of its hits ran no kernels."""
        if self.native is None:
            return self._replayed.calls
        without_kernels = 0 if self.has_kernels else self.native.completed.value
        return self._replayed.calls + self.native.replayed.calls + without_kernels

    @property
    def has_kernels(self) -> bool:
        if self.native is None or self.native.has_kernels:
            return self.native is not None
        loops = [loop for scan in self.scans for loop in scan.loops.values()]
        return bool(loops) and not any(loop.not_compiled for loop in loops)

    @property
    def cost_of_guards(self) -> float:
        return costs.NATIVE_MISS if self.native else costs.replayed_guards(self.counts)

    @property
    def cost_of_abandoning(self) -> float:
        """At worst, when its last check fails."""
        return self.eager_cost - self.saving + costs.ABANDONING

    @property
    def trace(self) -> Trace:
        """The recording, optimised when it is first needed."""
        with lock:
            assert self._trace is not None
            if not self._is_optimised:
                self._optimise(self._trace)
            return self._trace

    def _optimise(self, trace: Trace) -> None:
        optimised = self._counters.build("optimising", lambda: _optimise(trace))
        if isinstance(optimised, Failure):
            self.not_native, self.final, self._is_optimised = optimised.reason, True, True
        else:
            self._trace, self._is_optimised = optimised, True

    @property
    def replay(self) -> Run:
        with lock:
            if self._replay is None:
                self._replay = self._build_guards() if self.refusal else self._build_replay()
            return self._replay

    @property
    def replay_source(self) -> str:
        _ = self.replay  # builds it
        return self._replay_source

    def _build_replay(self) -> Run:
        run = self._counters.build(
            "building a replay", lambda: compiler.compile_replay(self.trace, self._backend_name)
        )
        if not isinstance(run, Failure):
            self._replay_source = getattr(run, "source", "")
            return self._replayed.counting(run)
        refusal = Refusal(f"building its replay failed with {run.reason}", "Please report this.")
        self.refusal, self.final = refusal, True
        return self._build_guards()

    def _build_guards(self) -> Run:
        run = self._counters.build("building guards", lambda: replay.compile_guards(self.assumptions, EAGER))
        if isinstance(run, Failure):
            checker = self.checker
            return lambda args, kwargs: MISS if checker.any_mismatch(args, kwargs) else EAGER
        return run

    @property
    def backend(self) -> str:
        return "eager" if self.refusal else "native" if self.has_kernels else "replay"

    @property
    def is_due_another_try(self) -> bool:
        """If its refusal may be temporary, the call is recorded again on its 4th, 16th, 64th... use."""
        is_power_of_four = self.hits.bit_count() == 1 and self.hits.bit_length() % 2 == 1
        return self.refusal is not None and self.refusal.passing and self.hits > 1 and is_power_of_four

    def compile(self) -> None:
        """Move to the native back end. A failure is remembered, and the entry goes on replaying."""
        if not self._is_compiling:  # a signal handler may make the same call meanwhile
            signals.with_clean_up(self._compile, lambda: setattr(self, "_is_compiling", False))

    def _compile(self) -> None:
        self._is_compiling = True
        trace = self.trace
        if self.not_native is not None:
            return
        native = self._counters.build("compiling", lambda: compiler.compile_trace(trace, self._backend_name))
        if isinstance(native, Failure):
            self.not_native, self.final = native.reason, True
        else:
            self.native, self.run, self.final = native, native.run, True
            saving = costs.saved_by_compiling(self.counts, len(self.key), native)
            self.saving, self.lost_by_lookup = max(saving, 0.0), max(-saving, 0.0)
        if self.checker.size_check.definitions:
            run = self.run if self.native else self.replay
            if self.refusal is None:
                self.hot_sizes = HotSizes(
                    run, self.native, trace, self.checker, self._backend_name, self._counters
                )
                self.run = self.hot_sizes.run
        if self.native and self.run is self.native.run and direct.may_skip_the_cache(trace):
            self.direct_run = self.run

    @functools.cached_property
    def is_costly_to_replay(self) -> bool:
        """Whether a replay would copy a model for undo. Native code makes its checks first instead."""
        saved = undo.writes.saved_whole(self.recorded.graph) if self.recorded else []
        return len(saved) >= MANY_SAVED or sum(sizes.hint(v.tensor.nbytes) for v in saved) >= MUCH_SAVED

    def changes(self, guard: Guard | None) -> bool:
        """Whether the call itself writes what a guard checks, as with a growing cache or a step counter."""
        return guard is not None and not self._written.isdisjoint((guard.path, guard.path.parent))

    def _replay_for_first_try(self) -> Run | None:
        """A replay without guards, for the call that has just passed them. The next should be native."""
        is_first, self._was_tried = not self._was_tried, True
        if self.final or not is_first or len(self.assumptions.guards) < MANY_GUARDS:
            return None
        trace = self.trace.without_guards()
        if self.final:  # optimising failed. The next call may be predicted, and then needs `run`.
            return None
        run = self._counters.build(
            "building a replay", lambda: compiler.compile_replay(trace, self._backend_name)
        )
        return None if isinstance(run, Failure) else self._replayed.counting(run)

    def attempt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`run`, for an entry that may not have it yet."""
        if self.run is None:
            # Many entries never get a second call, so generate no code until one comes.
            if self.checker.any_mismatch(args, kwargs) is not None:
                return MISS
            if (run := self._replay_for_first_try()) is not None:
                return run(args, kwargs)
            with lock:  # another thread may have compiled it meanwhile
                self.run = self.run or self.replay
        return self.run(args, kwargs)
