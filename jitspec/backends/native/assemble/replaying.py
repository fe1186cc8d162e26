"""Hands a hit to replay, when kernels cannot take its inputs or decline its data."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from ....core.ir import Diverged, Trace
from ....host import building
from ... import Tally, replay
from .assembler import Assembler

MAX_PAUSE = 128  # calls. Kernels that always decline then run on fewer than 1% of them.


class _Replay:
    """The Python that a table calls. It holds nothing that leads back to the table."""

    def __init__(self, original: Trace, completed: ctypes.c_int64) -> None:
        build = functools.partial(replay.compile_trace, original.without_guards())
        self._built = functools.cache(lambda: building.attempt("generating the replay", build))
        self._completed, self._completed_at_decline = completed, -1
        self._last_pause = 0
        self.pause = ctypes.c_int64()  # calls that are still to be replayed before kernels get another try

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.pause.value = max(self.pause.value - 1, 0)
        run = self._built()
        if isinstance(run, building.Failure):
            raise Diverged
        return run(args, kwargs)

    def note_decline(self) -> None:
        """A declined call is computed twice, so each in a row doubles the pause, which starts with itself."""
        is_in_a_row = self._completed.value == self._completed_at_decline
        self.pause.value = self._last_pause = min(2 * self._last_pause, MAX_PAUSE) if is_in_a_row else 1
        self._completed_at_decline = self._completed.value


class Replayer:
    """Assembles calls to a replay, which must follow the guards. `completed` counts the other hits."""

    def __init__(self, assembler: Assembler, original: Trace, completed: ctypes.c_int64) -> None:
        self._assembler, self._replay, self.tally = assembler, _Replay(original, completed), Tally()
        self._run = self.tally.counting(self._replay.run)

    def call(self) -> int:
        """Returns the word of the result."""
        return self._assembler.call(self._run, self._assembler.call_arguments)

    def call_after_decline(self) -> int:
        self._assembler.call(self._replay.note_decline, [])
        return self.call()

    def fail_if_paused(self) -> None:
        self._assembler.kept.append(self._replay.pause)
        self._assembler.emit("field_is", ctypes.addressof(self._replay.pause), 0, 0)
