"""Which floats change so often that traces should take them as inputs."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..core.constants import INPUT_NUMBERS, constant_key
from ..core.guards import EQUALS, TYPE
from ..core.paths import ARGS, KWARGS, Path
from ..trace.sizes.variation import floats_in
from .entry import Entry
from .mismatch import Mismatch

# The misses that one float must cause. One that switches between two values stays a constant.
MISSES = 3


class VaryingFloats:
    def __init__(self) -> None:
        self.varying: frozenset[Path] = frozenset()
        self.rewritten: dict[Path, float] = {}  # what calls read where they then wrote, as a scheduler does
        self._misses: collections.Counter[Path] = collections.Counter()

    def note(self, mismatch: Mismatch | None, entries: Iterable[Entry]) -> bool:
        """Count a miss. Returns whether more floats vary from now on."""
        guard = mismatch.guard if mismatch else None
        if guard is None or guard.test is not EQUALS:
            return False
        if self.varying.issuperset(path for path, _ in floats_in(guard.path, guard.expected)):
            return False
        self._misses[guard.path] += 1
        if self._misses[guard.path] < MISSES:
            return False
        # Floats often change together, as a time and a step size do. So every float whose value differs
        # between the entries starts to vary now, which saves its own misses.
        values = collections.defaultdict(set)
        for entry in entries:
            for other in entry.assumptions.guards:
                for path, number in floats_in(other.path, other.expected):
                    values[path].add(constant_key(number))
        found = {path for path, seen in values.items() if len(seen) > 1}
        if type(guard.expected) in INPUT_NUMBERS:
            found.add(guard.path)
        is_news = not found <= self.varying
        self.varying |= found
        return is_news

    def note_recording(self, entry: Entry) -> None:
        """A float that the call itself rewrites varies from the first recording that finds another value."""
        guards = entry.assumptions.guards
        if self.rewritten:
            self.varying |= {g.path for g in guards if g.test is TYPE and g.path in self.rewritten}
        rewritten = [g for g in guards if type(g.expected) in (*INPUT_NUMBERS, tuple) and entry.changes(g)]
        self.rewritten = self.rewritten | dict(
            pair for g in rewritten for pair in floats_in(g.path, g.expected)
        )

    def keep_only(self, entries: Iterable[Entry]) -> None:
        """Forget the floats that these entries do not read, unless they lie in the arguments."""
        read = {guard.path for entry in entries for guard in entry.assumptions.guards}
        self.varying = frozenset(p for p in self.varying if p in read or p.lineage()[0] in (ARGS, KWARGS))
        self._misses, self.rewritten = collections.Counter(), {}

    def outdates(self, entry: Entry) -> bool:
        """Whether an entry is specialised to one value of a float that now varies."""
        fixed = [guard for guard in entry.assumptions.guards if guard.test is EQUALS]
        return any(path in self.varying for g in fixed for path, _ in floats_in(g.path, g.expected))
