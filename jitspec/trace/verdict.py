"""What the watcher is to do while an instruction runs, and once it has."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

After = Callable[[Any], Any]  # receives the result of the instruction


class Verdict(NamedTuple):
    after: After | None = None
    hides_frames: bool = False  # Python code that runs beneath it is not part of the trace
    has_result: bool = True
    makes_number: bool = False  # `after` follows the result by its identity
    swaps: bool = False  # what `after` returns takes the place of the result
    consumes: bool = False  # C code looks into what the Python code beneath it returns
    takes: Callable[[Any, Any], bool] | None = None  # gets each such frame and result, and may account for it
    shows: Callable[[Any], bool] | None = None  # picks the frames that `hides_frames` does not apply to

    def hides(self, frame: Any) -> bool:
        return self.hides_frames and not (self.shows is not None and self.shows(frame))


PLAIN, CONSUMES, HIDDEN = Verdict(), Verdict(consumes=True), Verdict(hides_frames=True)
