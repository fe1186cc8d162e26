"""Gives a general entry specialised code for the few sizes that make up most of its calls.

It samples the calls, and compiles a size once the time that would have been saved equals what compiling
takes. Both are estimates from the graph, never readings of a clock, so every run decides alike. By then
its hits have saved far more than that, so the budget need not be asked.
"""

from __future__ import annotations

import collections
import random
from typing import Any

from .. import compiler
from ..backends import CompiledProgram
from ..backends.replay import Run
from ..core import general
from ..core.ir import MISS, Diverged, Trace
from ..core.sizes import Condition, Variable
from ..host import building
from ..host.lock import lock
from ..runtime.undo import draws
from . import costs
from .counters import Counters
from .mismatch import Checker

Values = tuple[int, ...]  # one for each variable

# In microseconds. They are round figures from an elementwise function, a small attention, an MLP and an
# encoder layer at 3 to 200 rows, on one core of an AMD EPYC (Zen 5).
COMPILE_PER_STEP = 1500  # a step is a kernel call, or an operator that torch runs
SAVED_PER_KERNEL = 0.07
SAVED_PER_ELEMENT = 2e-5  # a twelfth of the time that an operator takes for each
# These three were chosen, not measured.
SAVED_PER_TORCH_CALL = 2  # since with constant sizes it may get a kernel
SAVED_PER_AUTOGRAD_NODE = 10  # the same, where its backward pass is left to autograd too
LOST_PER_TRY = 0.1  # by a call that tries the code of another size first

WINDOW = 64  # samples
HOT = 8  # of those. With 64 equally likely sizes, one window in 2,000 has such a size.
MAX_GAP = 512  # calls between two samples, each of which takes some microseconds
MAX_SIZES = 8  # that get code of their own
MAX_CANDIDATES = 64  # bounds the memory for sizes that have been hot for a while


class HotSizes:
    """`run` stands in for the run of a general entry. `program` is that entry's, or None if it replays.

    A trace that has sizes from data cannot be specialised ahead of a call. Then `run` gives `MISS` once, and
    sets `wants_recording` to have the cache record that call without variables.
    """

    def __init__(
        self,
        run: Run,
        program: CompiledProgram | None,
        trace: Trace,
        checker: Checker,
        backend_name: str,
        counters: Counters,
    ) -> None:
        self._general, self._program, self._trace, self._checker = run, program, trace, checker
        self._backend_name, self._counters = backend_name, counters
        self.variables = [variable for variable, _ in checker.size_check.definitions]
        self.specialised: dict[Values, CompiledProgram | None] = {}  # None if that did not work out
        self.wants_recording = False
        self._in_use: list[CompiledProgram] = []  # those that were sampled lately, the hottest first
        self._samples: collections.Counter[Values] = collections.Counter()
        self._would_have_saved: dict[Values, float] = {}
        steps = len(program.groups) + len(program.left_to_torch) if program else len(trace.graph.nodes)
        self._compile_cost = COMPILE_PER_STEP * max(steps, 1)
        self._jitter = random.Random(0)  # or the samples could keep in step with a cycle of sizes
        self._gap = 0
        self._countdown = WINDOW  # so that an entry with few calls pays for none of this

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._countdown -= 1
        if self._countdown <= 0 and self._sample(args, kwargs):
            return MISS
        for program in self._in_use:
            try:
                if (result := program.run(args, kwargs)) is not MISS:
                    return result
            except Diverged:
                return self._run_instead(program, args, kwargs)
        return self._general(args, kwargs)

    def _run_instead(self, abandoned: CompiledProgram, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """If the general code gets further, sizes from data vary too, and one size's code is of no use."""
        result = self._general(args, kwargs)
        draws.discard()
        with lock:
            self.specialised = {
                key: None if old is abandoned else old for key, old in self.specialised.items()
            }
            self._in_use = [program for program in self._in_use if program is not abandoned]
        return result

    def adopt(self, values: dict[Variable, int], program: CompiledProgram) -> None:
        """Use this code for the calls with these values. It checks all of its own guards."""
        key = tuple(values[variable] for variable in self.variables)
        if key in self.specialised or len(self.specialised) < MAX_SIZES:
            self.specialised[key] = program
            self._in_use = [*self._in_use, program]

    def _sample(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Returns whether the call is to be recorded."""
        with lock:
            if not self._gap:  # one window should be about as long as it takes to repay a compile
                saved = self._saved_per_call({variable: variable.hint for variable in self.variables})
                self._gap = min(int(self._compile_cost / saved) // WINDOW + 1, MAX_GAP)
            self._countdown = self._jitter.randrange(1, 2 * self._gap)
            if (values := self._checker.values(args, kwargs)) is None:
                return False
            key = tuple(values.values())
            self._samples[key] += 1
            if self._samples.total() >= WINDOW:
                self._end_window()
            is_due = self._would_have_saved.get(key, 0) >= self._compile_cost
            # Compiling depends on torch's modes, so it waits for a call that the entry serves.
            if not is_due or self._checker.any_mismatch(args, kwargs) is not None:
                return False
            del self._would_have_saved[key]
            if len(self.specialised) >= MAX_SIZES:
                return False
            self.specialised[key] = None
            self.wants_recording = bool(general.checks(self._trace.graph).nodes)
            if not self.wants_recording:
                draws.without_tape(lambda: self._specialise(values))
            return self.wants_recording

    def _end_window(self) -> None:
        samples, self._samples = self._samples.most_common(MAX_SIZES), collections.Counter()
        programs = [self.specialised.get(key) for key, count in samples if count > 1]
        self._in_use = [program for program in programs if program is not None]
        if len(self._would_have_saved) > MAX_CANDIDATES:
            self._would_have_saved.clear()
        for key, count in samples:
            if count >= HOT and key not in self.specialised:
                saved = self._saved_per_call(dict(zip(self.variables, key, strict=True)))
                net = self._gap * (count * saved - (WINDOW - count) * LOST_PER_TRY)
                self._would_have_saved[key] = max(self._would_have_saved.get(key, 0) + net, 0)

    def _specialise(self, values: dict[Variable, int]) -> None:
        def build() -> CompiledProgram:
            return compiler.compile_trace(general.specialise(self._trace, values), self._backend_name)

        if not isinstance(program := self._counters.build("specialising", build), building.Failure):
            self.adopt(values, program)

    def _saved_per_call(self, values: dict[Variable, int]) -> float:
        graph, program = self._trace.graph, self._program
        if program is None or not all(_holds(condition, values) for condition in program.conditions):
            kernels, left = 0, graph.nodes
        else:
            kernels, left = len(program.groups), [node for node, _ in program.left_to_torch]
        return (
            SAVED_PER_KERNEL * max(kernels, 1)
            + sum(SAVED_PER_AUTOGRAD_NODE if node.tracked else SAVED_PER_TORCH_CALL for node in left)
            + SAVED_PER_ELEMENT * costs.elements(graph, values)
        )


def _holds(condition: Condition, values: dict[Variable, int]) -> bool:
    return condition._replace(size=costs.estimate(condition.size, values)).holds({})
