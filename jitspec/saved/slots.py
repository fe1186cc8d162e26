"""Turns the paths of a trace into those of a saved program, which lead to an argument or to a slot.

A slot is a named piece of state. It stands for one place in the target's objects, such as a key of a
module's `_parameters`. It is *live* if calls put new tensors there. All other Python state is fixed when the
program is saved.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from ..core import constants, guards, paths
from ..core.constants import MISSING
from ..core.paths import ARGS, KWARGS, Path
from . import access
from .access import STATE, PathStep
from .errors import require

_ITEM_GETTERS = (dict.get, *(base.__getitem__ for base in guards.CONTAINERS if base is not set))
_KINDS = {"_parameters": "parameter", "_buffers": "buffer"}
_UNNAMED = {*_KINDS, "_modules", "__self__", "cell_contents"}
_RESERVED = {*dir(nn.Module()), "_contents", "_cache"}


@dataclasses.dataclass
class Slot:
    name: str
    kind: str
    value: Any


def _step(path: Path) -> PathStep | None:
    """A path's last step as a saved program takes it, if it can."""
    if path.getter is paths.read_field:
        _, name = path.extra
        return PathStep(access.attribute, name)
    if path.parent is None or path.getter not in _ITEM_GETTERS:
        return None
    getter = access.attribute if path.parent.getter is paths.instance_dict else access.item
    return PathStep(getter, path.extra[0])


def _steps(lineage: list[Path]) -> list[PathStep]:
    steps = []
    for path in lineage:
        if (step := _step(path)) is not None:
            steps.append(step)
        else:  # an object's `__dict__` is part of the attribute access that follows
            require(path.getter is paths.instance_dict, f"it reads {path}, which a saved program cannot")
            require(path is not lineage[-1], f"it goes through vars({path})")
    return steps


def kind_at(path: Path) -> str:
    """Whether a module holds the object at this path as a parameter, a buffer or an attribute."""
    step = _step(path.parent) if path.parent else None
    if step is None or step.getter is not access.attribute:
        return "attribute"
    return _KINDS.get(step.key, "attribute")


def is_slot_name(name: str) -> bool:
    return all(part and part not in _RESERVED for part in name.split("."))


class TargetState:
    """The state of the target that is being saved, and the slots that it has been given so far."""

    def __init__(self, bound: tuple[Any, ...], owner: Any) -> None:
        """`bound` holds the instance if a method gets it as its first argument. Names start at `owner`."""
        self.bound, self._namespace = bound, getattr(owner, "__dict__", MISSING)
        self.slots: dict[Any, Slot] = {}
        self._live: set[Any] = set()
        self._found: dict[Path, Any] = {ARGS: bound}
        self._submodules: set[str] = set()
        self._names: set[str] = set()

    def fetch(self, path: Path) -> Any:
        return path.fetch(self._found)

    def holds(self, guard: guards.Guard) -> bool:
        return guard.holds(self._found)

    def is_argument(self, path: Path) -> bool:
        root, *rest = path.lineage()
        is_instance = self.bound and rest and rest[0].extra == (0,)
        return root == KWARGS or (root == ARGS and not is_instance)

    def _place(self, path: Path) -> Any:
        """Equal for all paths that lead to one place."""
        if path.parent is None or (step := _step(path)) is None:
            return path
        return id(self.fetch(path.parent)), constants.constant_key(step.key)

    def _live_ancestor(self, path: Path) -> Path | None:
        return next((p for p in path.lineage() if self._place(p) in self._live), None)

    def make_live(self, path: Path) -> None:
        if not self.is_argument(path) and not self._live_ancestor(path):
            self._live.add(self._place(path))

    def varies(self, path: Path) -> bool:
        """Whether the object at a path may differ between calls of the loaded program."""
        return self.is_argument(path) or self._live_ancestor(path) is not None

    def saved_path(self, path: Path, positions: Mapping[Any, int]) -> Path:
        """How the saved program reaches a path's object. Outside the arguments, this gives it a slot.

        `positions` has the keyword arguments that are saved as positional ones.
        """
        if self.is_argument(path):
            return self._argument_path(path, positions)
        owner = self._live_ancestor(path) or path
        if (place := self._place(owner)) not in self.slots:
            self.slots[place] = Slot(self._new_name(owner), kind_at(owner), self.fetch(owner))
        below = _steps(path.lineage({owner}))
        return access.follow(STATE, [PathStep(access.item, self.slots[place].name), *below])

    def _argument_path(self, path: Path, positions: Mapping[Any, int]) -> Path:
        root, *below = path.lineage()
        if not below:
            return root
        first, *rest = _steps(below)
        if root == ARGS:
            first = first._replace(key=first.key - len(self.bound))
        elif first.key in positions:
            root, first = ARGS, first._replace(key=positions[first.key])
        return access.follow(root, [first, *rest])

    def _words(self, path: Path) -> list[str]:
        """The attribute names and keys on the way to a path's object, from the target if it lies there."""
        words: list[str] = []
        for each in path.lineage():
            if self.fetch(each) is self._namespace:
                words = []
            if (step := _step(each)) is not None:
                words.append(str(step.key))
            elif each.parent is None and each.label.isidentifier():
                words.append(each.label)
        return [word.replace(".", "_") for word in words if word not in _UNNAMED]

    def _new_name(self, path: Path) -> str:
        """As in the target's `state_dict` where that is possible. Underscores resolve clashes."""
        *parents, last = self._words(path) or ["value"]
        prefix = ""
        for word in parents:
            name = prefix + word
            while not is_slot_name(name) or name in self._names:
                name += "_"
            self._submodules.add(name)
            prefix = name + "."
        name = prefix + last
        while not is_slot_name(name) or name in self._names or name in self._submodules:
            name += "_"
        self._names.add(name)
        return name
