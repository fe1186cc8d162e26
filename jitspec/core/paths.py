"""How to fetch an object that a call read, without running any of the user's code."""

from __future__ import annotations

import contextvars
import gc
import threading
import warnings
from collections.abc import Callable, Container
from typing import Any

from ..host import signals
from .constants import MAX_DEPTH, MISSING, Marker, constant_key, show

_MAX_SHOWN = 3 * MAX_DEPTH  # more steps than any argument has. A longer path is shown by its last few.
_LAST_FEW = 8


class Path:
    """How to fetch an object: `getter(parent, *extra)`, or `getter(*extra)` without a parent.

    Getters bypass the hooks of user classes, so fetching has no effect. `label` is for people;
    `{}` at its start stands for the parent. A linked list makes a path of any length, so nothing recurses.
    """

    __slots__ = ("_hash", "_step", "depth", "extra", "getter", "label", "parent")

    def __init__(self, getter: Any, parent: Path | None, extra: tuple[Any, ...], label: str) -> None:
        self.getter, self.parent, self.extra, self.label = getter, parent, extra, label
        is_key = getter is dict.get and type(extra[0]) is str  # by far the most common
        self._step = getter, extra[0] if is_key else constant_key(extra)
        self._hash: int = hash((self._step, parent and parent._hash))
        self.depth: int = 0 if parent is None else parent.depth + 1

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        mine: Any = self
        while mine is not other:
            if not (mine and isinstance(other, Path) and mine._hash == other._hash):
                return False
            if mine._step != other._step:
                return False
            mine, other = mine.parent, other.parent
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Path, (self.getter, self.parent, self.extra, self.label)

    def __str__(self) -> str:
        path = self
        steps: list[str] = []
        while path.parent is not None and path.label.startswith("{}"):
            if self.depth > _MAX_SHOWN and len(steps) == _LAST_FEW:
                return f"({path.depth:,} steps)" + "".join(reversed(steps))
            steps.append(path.label[2:])
            path = path.parent
        return path.label + "".join(reversed(steps))

    __repr__ = __str__

    def then(self, getter: Any, *extra: Any, label: str = "{}") -> Path:
        return Path(getter, self, extra, label)

    def field(self, owner: type, name: str) -> Path:
        """An attribute that is stored in a C struct, such as a slot or a function's code."""
        return self.then(read_field, owner, name, label="{}." + name)

    def lineage(self, known: Container[Path] = ()) -> list[Path]:
        """The paths that lead here, from the root or from below the last that is `known`, and this one."""
        paths: list[Path] = []
        path: Path | None = self
        while path is not None and path not in known:
            paths.append(path)
            path = path.parent
        return paths[::-1]

    def fetch(self, found: dict[Path, Any]) -> Any:
        """The object at this path. `found` holds the roots, and remembers each step."""
        for path in self.lineage(found):
            parents = () if path.parent is None else (found[path.parent],)
            found[path] = path.getter(*parents, *path.extra)
        return found[self]


def itself(value: Any) -> Any:
    return value


def _missing(error: Exception) -> Marker:
    """For an error that C code raised. One that came through a Python frame may be a signal handler's."""
    if error.__traceback__ and error.__traceback__.tb_next:
        signals.pass_on(error)
    return MISSING


def read_field(obj: Any, owner: type, name: str) -> Any:
    try:
        return vars(owner)[name].__get__(obj)
    except (AttributeError, ValueError) as error:  # an empty slot or cell
        return _missing(error)


def instance_dict(obj: Any) -> dict[str, Any]:
    return object.__getattribute__(obj, "__dict__")


def thread_dict(obj: threading.local) -> dict[str, Any]:
    return threading.local.__getattribute__(obj, "__dict__")


def proxied(proxy: Any) -> Any:
    """The mapping behind a `MappingProxyType`."""
    return gc.get_referents(proxy)[0]


def context_value(variable: contextvars.ContextVar[Any]) -> Any:
    try:
        return variable.get()
    except LookupError as error:
        return _missing(error)


def error_filters() -> tuple[Any, ...]:
    """The filters that turn a warning into an exception."""
    return tuple(rule for rule in warnings.filters if rule[0] == "error")


def call_again(function: Any, args: tuple[Any, ...], keywords: tuple[Any, ...]) -> Any:
    """The getter for the result of a memoized function."""
    return function(*args, **dict(keywords))


def by_position(mapping: Path, view: Any, index: int) -> Path:
    """The path of a dict's key or value, where `view` is `dict.keys` or `dict.values`."""
    items = mapping.then(view, label=f"{{}}.{view.__name__}()").then(tuple)
    return items.then(tuple.__getitem__, index, label=f"{{}}[{index}]")


def fixed(value: Any, label: str) -> Path:
    """The path of an object that the entry itself holds, such as a module's globals."""
    return Path(itself, None, (value,), label)


def answer_or_error(function: Callable[[], Any]) -> Any:
    """For a getter of a setting that can raise. The error is guarded as its answer would be."""
    try:
        return function()
    except RuntimeError as error:
        signals.pass_on(error)
        return type(error), str(error)


def result_of(function: Callable[..., Any], *args: Any) -> Path:
    """The path of what a function returns, such as one of torch's settings."""
    return Path(function, None, args, f"{function.__name__}({', '.join(map(show, args))})")


ARGS = Path("args", None, (), "args")
KWARGS = Path("kwargs", None, (), "kwargs")


def starts_at_setting(path: Path) -> bool:
    """Whether its root is a `result_of`, and not an argument or an object that the entry holds."""
    root = path.lineage()[0]
    return root not in (ARGS, KWARGS) and root.getter not in (itself, call_again)
