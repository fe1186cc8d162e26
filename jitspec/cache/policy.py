"""What a target's misses have taught: whether a call is worth recording, and what its recording follows."""

from __future__ import annotations

import math
from typing import Any

from ..core.guards import Place
from ..trace import NeedsParts, NeedsSteps, Refusal, Variation
from . import costs
from .budget import Budget
from .entry import Entry
from .floats import VaryingFloats
from .mismatch import Mismatch, in_data
from .options import Options
from .sizes import VaryingSizes
from .table import EntryTable

# Entries that differ only in the tensor values that they branch on. A call may have to try each in turn.
MAX_OUTCOMES = 8

Compared = list[tuple[Entry, Mismatch | None]]  # entries, each with the reason why it did not serve a call


class RecordingPolicy:
    def __init__(self, table: EntryTable, budget: Budget, options: Options) -> None:
        self._table, self._budget, self._is_strict = table, budget, options.strict
        self.floats, self.sizes = VaryingFloats(), VaryingSizes(options.dynamic)
        self.is_next_promising = False  # the next recording will follow more than the last one did
        self._needs_parts = self._needs_steps = False  # see `Variation.parts`
        self._refused: set[tuple[str, Place | None]] = set()  # the reasons why recordings failed

    def compare(self, args: tuple[Any, ...], kwargs: dict[str, Any], candidates: list[Entry]) -> Compared:
        """The entries that come nearest to a call, the very nearest first."""
        # General entries may have the same guards, so the table cannot tell which of them comes nearest.
        has_general = any(entry.is_general for entry in candidates)
        entries = candidates[:MAX_OUTCOMES] if has_general else self._table.nearest(args, kwargs)
        checks_before = sum(entry.checker.checks_made for entry in entries)
        compared = [(entry, entry.checker.any_mismatch(args, kwargs)) for entry in entries]
        checks = sum(entry.checker.checks_made for entry in entries) - checks_before
        self._budget.pay_for_diagnosis(costs.DIAGNOSIS + costs.CHECK * checks)
        compared.sort(key=lambda pair: -pair[1].depth if pair[1] else -math.inf)
        if compared and compared[0][1] is None and (nearest := compared[0][0]).refusal is None:
            return [(nearest, in_data(nearest.trace.graph, nearest.variables))]
        return compared

    def is_worth_recording(self, compared: Compared, candidates: list[Entry], is_retry: bool) -> bool:
        mismatch, budget = compared[0][1] if compared else None, self._budget
        if self._is_strict:
            return True
        if len(candidates) >= MAX_OUTCOMES and (mismatch is None or mismatch.is_in_data):
            return False
        if is_retry:  # it has waited already
            return budget.can_afford_recording()
        if self.is_next_promising:
            return budget.allows_recording("variables", is_promising=True)
        for entry, other in compared:
            if other and not entry.refusal and self.sizes.may_vary(other):
                return budget.allows_recording(("variable", other.origin), is_promising=True)
        return budget.allows_recording(mismatch.difference if mismatch else "", is_promising=False)

    def variation(self, mismatch: Mismatch | None) -> Variation:
        """For the next recording."""
        variation = self.sizes.variation(self.floats.varying, mismatch)
        variation.rewritten = self.floats.rewritten
        variation.parts, variation.unrolls_layers = self._needs_parts, self._needs_steps
        return variation

    def note_recording(self, entry: Entry, mismatch: Mismatch | None) -> None:
        self.sizes.note_recording(entry, mismatch)
        self.floats.note_recording(entry)

    def note_need(self, need: NeedsParts) -> None:
        self._needs_parts = self.is_next_promising = True
        self._needs_steps |= isinstance(need, NeedsSteps)

    def note_refusal(self, refusal: Refusal) -> bool:
        """Returns whether an earlier recording was refused for the same reason."""
        is_repeated = (refusal.reason, refusal.place) in self._refused
        self._refused.add((refusal.reason, refusal.place))
        return is_repeated
