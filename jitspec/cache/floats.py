"""Which floats change so often that traces should take them as inputs."""

from __future__ import annotations

import collections
from collections.abc import Iterable

from ..core.guards import EQUALS
from ..core.paths import ARGS, KWARGS, Path
from .entry import Entry
from .mismatch import Mismatch

# The misses that one float must cause. One that switches between two values stays a constant.
MISSES = 3


class VaryingFloats:
    def __init__(self) -> None:
        self.varying: frozenset[Path] = frozenset()
        self._misses: collections.Counter[Path] = collections.Counter()

    def note(self, mismatch: Mismatch | None, entries: Iterable[Entry]) -> bool:
        """Count a miss. Returns whether more floats vary from now on."""
        guard = mismatch.guard if mismatch else None
        if guard is None or type(guard.expected) is not float or guard.path in self.varying:
            return False
        self._misses[guard.path] += 1
        if self._misses[guard.path] < MISSES:
            return False
        # Floats often change together, as a time and a step size do. So every float whose value differs
        # between the entries starts to vary now, which saves its own misses.
        values = collections.defaultdict(set)
        for entry in entries:
            for other in entry.assumptions.guards:
                if type(other.expected) is float:
                    values[other.path].add(other.key)
        self.varying |= {guard.path, *(path for path, seen in values.items() if len(seen) > 1)}
        return True

    def keep_only(self, entries: Iterable[Entry]) -> None:
        """Forget the floats that these entries do not read, unless they lie in the arguments."""
        read = {guard.path for entry in entries for guard in entry.assumptions.guards}
        self.varying = frozenset(p for p in self.varying if p in read or p.lineage()[0] in (ARGS, KWARGS))
        self._misses = collections.Counter()

    def outdates(self, entry: Entry) -> bool:
        """Whether an entry is specialised to one value of a float that now varies."""
        return any(g.test is EQUALS and g.path in self.varying for g in entry.assumptions.guards)
