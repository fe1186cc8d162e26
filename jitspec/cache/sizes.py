"""Which sizes recordings should follow, and where following them has not helped."""

from __future__ import annotations

from ..core import sizes
from ..core.guards import Place
from ..core.paths import Path
from ..trace import Earlier, Variation
from .entry import Entry
from .mismatch import HOT_SIZE, Mismatch


class VaryingSizes:
    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._earlier = Earlier()
        self._from_data = dynamic is True
        self._has_sizes_from_data = False  # in any recording so far
        self.pinned_at: dict[str, Place | None] = {}  # the line that pinned each size, by its origin
        self._futile: set[str | None] = set()  # the origins whose last recording pinned them, or was refused

    def may_vary(self, mismatch: Mismatch) -> bool:
        """Whether recording a call with this mismatch is likely to give an entry that serves many sizes."""
        if self._dynamic is False or mismatch.had_data_variables:
            return False
        return mismatch.is_size and mismatch.origin not in self._futile

    def variation(self, floats: frozenset[Path], mismatch: Mismatch | None) -> Variation:
        """For the next recording."""
        if mismatch is not None and mismatch.is_size:  # sizes from data mostly change with the others
            self._from_data |= mismatch.is_in_data or self._has_sizes_from_data
        if self._dynamic is False or mismatch is HOT_SIZE:
            return Variation(floats)
        return Variation(floats, self._earlier, arguments=self._dynamic is True, data=self._from_data)

    def note_recording(self, entry: Entry, mismatch: Mismatch | None) -> None:
        """`mismatch` is why the entry was recorded."""
        if self._dynamic is False:
            return
        self._earlier.add(entry.assumptions)
        if entry.recorded is not None:
            self._has_sizes_from_data |= any(node.unsure for node in entry.recorded.graph.nodes)
        if mismatch is None or not mismatch.is_size:
            return
        pins = {sizes.variables_in(pin.size)[0].origin: pin.place for pin in entry.assumptions.pinned}
        if mismatch.origin in pins:
            self.pinned_at = pins
        if mismatch.origin in pins or not entry.is_general:
            self._futile.add(mismatch.origin)
        else:
            self._futile.discard(mismatch.origin)
