"""The guards that a recording has collected so far."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core import guards
from ...core.guards import ClassGuard, Guard, Place
from ...core.paths import Path
from ...host import cpython
from ..refusal import Refusal
from . import c_types

MAX_GUARDS = 200_000  # bounds a recording's time and memory, and each hit would check them all


class GuardLog:
    def __init__(self, place: Callable[[], Place | None]) -> None:
        self.guards: dict[Guard, None] = {}  # in the order of the reads
        self.classes: dict[type, ClassGuard] = {}
        self.seen: dict[Path, Any] = {}  # what the call first found at each path
        self._place = place

    def add(self, guard: Guard) -> None:
        count = len(self.guards)
        self.guards.setdefault(guard)
        if len(self.guards) > count:
            guard.place = self._place()
            if count >= MAX_GUARDS:
                raise Refusal(f"it reads more than {MAX_GUARDS:,} pieces of Python state")

    def pin(self, path: Path) -> None:
        """Specialise on the value of a float that has been an input so far."""
        self.add(Guard(path, guards.EQUALS, self.seen[path]))

    def note_class(self, cls: type, name: str | None = None) -> None:
        """Guard a class's special methods, and its attribute `name`."""
        if cls not in self.classes:
            if not cpython.is_mutable_class(cls):
                return
            self.classes[cls] = ClassGuard(cls)
            if (hook := c_types.borrowed_hook(cls)) is not None:
                raise Refusal(f"{cls.__qualname__}.{hook} is a builtin that the tracer cannot see into")
        if name is not None:
            self.classes[cls].add(name)
