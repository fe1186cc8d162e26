"""The paths of a saved program, to and from JSON.

They start at the arguments, at the program's state or at one of torch's settings. A file names no classes,
so its steps are `item` and `attribute`, which take any object and give `MISSING` for what it lacks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ..core import constants, guards, object_guards
from ..core.constants import MISSING
from ..core.paths import ARGS, KWARGS, Path
from ..host import torch_settings
from . import operands
from .errors import limited, require, typed

STATE = Path("state", None, (), "state")  # a dict of the slots' values, by name
_ROOTS = {"args": ARGS, "kwargs": KWARGS, "state": STATE}
_SETTINGS = {name: Path(getter, None, (), name) for name, getter in torch_settings.SAVED.items()}


def item(obj: Any, key: Any) -> Any:
    if isinstance(obj, dict):
        return dict.get(obj, key, MISSING)
    try:
        return guards.container_base(obj).__getitem__(obj, key)
    except (AttributeError, IndexError, TypeError):
        return MISSING


def attribute(obj: Any, name: str) -> Any:
    try:
        return object_guards.attribute_path(obj, ARGS, name).fetch({ARGS: obj})
    except (AttributeError, TypeError):
        return MISSING


class PathStep(NamedTuple):
    """One step of a path."""

    getter: Callable[[Any, Any], Any]  # `item` or `attribute`
    key: Any


def follow(path: Path, steps: Iterable[PathStep], parameters: Sequence[str | None] = ()) -> Path:
    """The path that goes on by these steps. `parameters` label the positional arguments."""
    for step in steps:
        path = path.then(step.getter, step.key, label=_label(path, step, parameters))
    return path


def _label(parent: Path, step: PathStep, parameters: Sequence[str | None]) -> str:
    if step.getter is attribute:
        return "{}." + step.key
    if parent is KWARGS or parent is STATE:
        return str(step.key)
    is_parameter = parent is ARGS and type(step.key) is int and 0 <= step.key < len(parameters)
    if is_parameter and (name := parameters[step.key]):
        return name
    return "{}" + f"[{constants.show(step.key)}]"


def key_of(path: Path) -> Any:
    """The index, key or attribute name of a path's last step."""
    return path.extra[0]


def slot_of(path: Path) -> str | None:
    """The name of the slot that a path leads to or through. None if it does not lead into the state."""
    root, *rest = path.lineage()
    return key_of(rest[0]) if root is STATE else None


def setting(name: str) -> Path:
    return _SETTINGS[name]


def is_setting(path: Path) -> bool:
    return path.parent is None and path.label not in _ROOTS


def encode(path: Path) -> list[Any]:
    if is_setting(path):
        return ["settings", path.label]
    root, *steps = path.lineage()
    return [root.label, *map(_encode_step, steps)]


def _encode_step(path: Path) -> Any:
    return {"attribute": key_of(path)} if path.getter is attribute else operands.encode(key_of(path))


def decode(data: Any, parameters: Sequence[str | None], may_be_setting: bool = False) -> Path:
    """Only a guard may name a setting, so that nothing can write to one or compute with it."""
    root, *rest = limited(data, operands.MAX_NESTING, "steps in a path")
    if root == "settings" and may_be_setting:
        require(len(rest) == 1 and typed(rest[0], str) in _SETTINGS, f"{rest} is not a known setting")
        return setting(rest[0])
    require(type(root) is str and root in _ROOTS, f"a path cannot start at {root!r}")
    require(root != "state" or (rest and type(rest[0]) is str), "a path into the state needs a name")
    return follow(_ROOTS[root], map(_decode_step, rest), parameters)


def _decode_step(data: Any) -> PathStep:
    if type(data) is dict and data.keys() == {"attribute"}:
        return PathStep(attribute, operands.attribute_name(data["attribute"]))
    key = operands.decode(data, {})
    require(constants.is_constant(key), "a key is not a constant")
    hash(key)  # raises for a constant that no dict can look up, as a slice is before Python 3.12
    return PathStep(item, key)
