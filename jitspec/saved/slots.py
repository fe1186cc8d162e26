"""Turns the paths of a trace into routes, which lead to an argument or to a named slot of the program.

A slot stands for one place in the target's objects, such as a key of a module's `_parameters`.
It is *live* if calls put new tensors there. All other Python state is fixed when the program is saved.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from torch import nn

from ..core import constants, guards, paths
from ..core.constants import MISSING
from ..core.paths import ARGS, KWARGS, Path
from .checks import Attribute, Route
from .errors import need

_ITEM_GETTERS = (dict.get, *(base.__getitem__ for base in guards.CONTAINERS if base is not set))
_KINDS = {"_parameters": "parameter", "_buffers": "buffer"}
_UNNAMED = {*_KINDS, "_modules", "__self__", "cell_contents"}
_RESERVED = {*dir(nn.Module()), "_contents", "_cache"}


@dataclasses.dataclass
class Slot:
    name: str
    kind: str
    value: Any


def _step(path: Path) -> Any:
    """How a route spells a path's last step, or MISSING if it cannot."""
    if path.getter is paths.read_field:
        return Attribute(path.extra[1])
    if path.parent is None or path.getter not in _ITEM_GETTERS:
        return MISSING
    return Attribute(path.extra[0]) if path.parent.getter is paths.instance_dict else path.extra[0]


def _steps(lineage: list[Path]) -> Route:
    steps = [(path, _step(path)) for path in lineage if path.getter is not paths.instance_dict]
    for path, step in steps:
        need(step is not MISSING, f"it reads {path}, which a saved program cannot")
    need(
        not lineage or lineage[-1].getter is not paths.instance_dict, f"it goes through vars({lineage[-1:]})"
    )
    return tuple(step for _, step in steps)


def kind_at(path: Path) -> str:
    """What a module calls the tensor that it holds at this path."""
    step = _step(path.parent) if path.parent else None
    return _KINDS.get(step.name, "attribute") if type(step) is Attribute else "attribute"


def is_slot_name(name: str) -> bool:
    return all(part and part not in _RESERVED for part in name.split("."))


class Slots:
    def __init__(self, bound: tuple[Any, ...], owner: Any) -> None:
        """`bound` holds the instance if a method gets it as its first argument. Names start at `owner`."""
        self.bound, self._namespace = bound, getattr(owner, "__dict__", MISSING)
        self.slots: dict[Any, Slot] = {}
        self._live: set[Any] = set()
        self._found: dict[Path, Any] = {ARGS: bound}
        self._prefixes: set[str] = set()
        self._names: set[str] = set()

    def fetch(self, path: Path) -> Any:
        return path.fetch(self._found)

    def holds(self, guard: guards.Guard) -> bool:
        return guard.holds(self._found)

    def is_argument(self, path: Path) -> bool:
        root, *rest = path.lineage()
        return root == KWARGS or (root == ARGS and not (self.bound and rest and rest[0].extra == (0,)))

    def _place(self, path: Path) -> Any:
        """Equal for all paths that lead to one place."""
        if path.parent is None or _step(path) is MISSING:
            return path
        key = path.extra[1] if path.getter is paths.read_field else path.extra[0]
        return id(self.fetch(path.parent)), constants.constant_key(key)

    def _live_ancestor(self, path: Path) -> Path | None:
        return next((p for p in path.lineage() if self._place(p) in self._live), None)

    def make_live(self, path: Path) -> None:
        if not self.is_argument(path) and not self._live_ancestor(path):
            self._live.add(self._place(path))

    def varies(self, path: Path) -> bool:
        """Whether the object at a path may differ between calls of the loaded program."""
        return self.is_argument(path) or self._live_ancestor(path) is not None

    def route(self, path: Path) -> Route:
        """The route to a path's object. Outside the arguments, this gives it a slot."""
        lineage = path.lineage()
        if self.is_argument(path):
            steps = _steps(lineage[1:])
            if lineage[0] == KWARGS:
                return ("kwargs", *steps)
            return ("args", steps[0] - len(self.bound), *steps[1:]) if steps else ("args",)
        owner = self._live_ancestor(path) or path
        if (place := self._place(owner)) not in self.slots:
            self.slots[place] = self._new_slot(owner)
        return ("state", self.slots[place].name, *_steps(lineage[len(owner.lineage()) :]))

    def _new_slot(self, path: Path) -> Slot:
        """Named as in the target's `state_dict`, where that is possible."""
        lineage = path.lineage()
        steps = [lineage[0].label if lineage[0].label.isidentifier() else MISSING, *map(_step, lineage[1:])]
        start = max((i for i, p in enumerate(lineage) if self.fetch(p) is self._namespace), default=0)
        words = [str(w.name if type(w) is Attribute else w) for w in steps[start:] if w is not MISSING]
        words = [word.replace(".", "_") for word in words if word not in _UNNAMED] or ["value"]
        name = ""
        for count, word in enumerate(words, 1):
            self._prefixes.add(name)
            name = f"{name}.{word}" if name else word
            while (
                not is_slot_name(name)
                or name in self._names
                or (count == len(words) and name in self._prefixes)
            ):
                name += "_"
        self._names.add(name)
        return Slot(name, kind_at(path), self.fetch(path))
