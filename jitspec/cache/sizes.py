"""Whether recordings should follow sizes, which goes by what has come of following them so far.

The constants were chosen, not fitted.
"""

from __future__ import annotations

from ..core import sizes
from ..core.guards import Place
from ..core.paths import Path
from ..trace import Earlier, Variation
from .entry import Entry
from .mismatch import HOT_SIZE, Mismatch

# Each recording that was meant to serve more sizes adds doubt, and the first hit of a general entry ends it.
# A batch and a length that may each be 1 need four general entries, of which none may have had a hit yet.
MAX_DOUBT = 8
DOUBT_IF_FUTILE = 3  # instead of 1, if the call was refused or the size that differed was pinned


class VaryingSizes:
    def __init__(self, dynamic: bool | None) -> None:
        self._dynamic = dynamic
        self._earlier = Earlier()
        self._from_data = dynamic is True
        self._has_sizes_from_data = False  # in any recording so far
        self.pinned_at: dict[str, Place | None] = {}  # by origin, from the latest futile recording
        self._doubt = 0
        self._doubtful_recordings = 0

    def are_promising(self) -> bool:
        """Whether a call that differs in its sizes is likely to give an entry that serves many."""
        return self._dynamic is not False and self._doubt < MAX_DOUBT

    def variation(self, floats: frozenset[Path], mismatch: Mismatch | None) -> Variation:
        """For the next recording. In doubt, only the 4th, 8th, 16th... pays for following sizes."""
        if mismatch is not None and mismatch.is_size:  # sizes from data mostly change with the others
            self._from_data |= mismatch.is_in_data or self._has_sizes_from_data
        if self._dynamic is False or mismatch is HOT_SIZE:
            return Variation(floats)
        if self._dynamic is None and not self.are_promising():
            count = self._doubtful_recordings = self._doubtful_recordings + 1
            if count < 4 or count.bit_count() > 1:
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
        if is_pinned := mismatch.origin in pins:
            self.pinned_at = pins
        self._doubt += DOUBT_IF_FUTILE if is_pinned or entry.refusal is not None else 1

    def note_first_hit(self) -> None:
        """A general entry has served a call."""
        self._doubt = self._doubtful_recordings = 0
