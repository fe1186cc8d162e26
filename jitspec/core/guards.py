"""Guards as data: what must hold of the object at a `Path`.

The tracer writes them, both back ends turn them into code, `explain` prints them, and `save` stores them.
"""

from __future__ import annotations

import ctypes
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ..host import cpython
from .constants import MISSING, constant_key, show
from .paths import Path, itself

CONTAINERS: tuple[Any, ...] = (tuple, list, OrderedDict, dict, set, deque)  # a subclass before its base


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Test(NamedTuple):
    """A kind of guard. It holds when `observe(object)` has the same `key` as what was expected."""

    name: str
    observe: Callable[[Any], Any]
    key: Callable[[Any], Any]
    show: Callable[[Any], str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _test_named, (self.name,)


_TESTS: dict[str, Test] = {}


def define_test(
    name: str, observe: Callable[[Any], Any], key: Callable[[Any], Any], show: Callable[[Any], str]
) -> Test:
    """A test that pickles can refer to by its name, which therefore must not change."""
    _TESTS[name] = Test(name, observe, key, show)
    return _TESTS[name]


def _test_named(name: str) -> Test:
    return _TESTS[name]


def container_base(obj: Any) -> Any:
    """The builtin container that holds the object's items, or None."""
    cls = type(obj)
    if cls is dict or cls is OrderedDict:  # by far the most common, as attributes and hooks
        return cls
    if not issubclass(cls, CONTAINERS):
        return None
    return next(base for base in CONTAINERS if issubclass(cls, base))


def raw_length(obj: Any) -> int:
    return container_base(obj).__len__(obj)


def raw_keys(obj: Any) -> tuple[Any, ...]:
    return tuple(container_base(obj).__iter__(obj))


IS = define_test("IS", itself, id, show)
EQUALS = define_test("EQUALS", itself, constant_key, show)
TYPE = define_test("TYPE", type, id, lambda cls: f"a {cls.__qualname__}")
LENGTH = define_test("LENGTH", raw_length, itself, lambda count: f"of length {count}")
KEYS = define_test("KEYS", raw_keys, constant_key, lambda keys: f"keyed {show(keys)}")
# The one test between two objects: `expected` is the other's path.
SAME = define_test("SAME", itself, itself, lambda path: f"the same object as {path}")


class Guard:
    """What must hold of the object at a path. `place` is the line that read it."""

    __slots__ = ("_identity", "expected", "key", "path", "place", "test")

    def __init__(self, path: Path, test: Test, expected: Any, place: Place | None = None) -> None:
        self.path, self.test, self.expected, self.place = path, test, expected, place
        self.key = test.key(expected)
        self._identity = path, test.name, self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Guard) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    def __reduce__(self) -> tuple[Any, ...]:
        return Guard, (self.path, self.test, self.expected, self.place)

    def __repr__(self) -> str:
        return f"{self.path} is {self.test.show(self.expected)}"

    @property
    def paths(self) -> tuple[Path, ...]:
        """The objects that it looks at."""
        return (self.path, self.expected) if self.test is SAME else (self.path,)

    def accepts(self, obj: Any) -> bool:
        return self.test.key(self.test.observe(obj)) == self.key

    def holds(self, found: dict[Path, Any]) -> bool:
        obj = self.path.fetch(found)
        return obj is self.expected.fetch(found) if self.test is SAME else self.accepts(obj)


class ClassGuard:
    """Holds while a class and its bases keep their special methods and the attributes in `names`.

    CPython's version tag makes the usual case one comparison. After any edit to the class the
    attributes are compared one by one, so that unrelated edits cost no new trace.
    """

    # Caches that `copy` and `typing` add to classes.
    _IGNORED = frozenset({"__slotnames__", "__annotations__", "__annotations_cache__", "__annotate_func__"})

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.version = cpython.class_version(cls)
        self.checked = ctypes.c_int64(self.version.value or -1)  # the version last found unchanged
        self._mro = cls.__mro__
        self._namespaces = [vars(base) for base in self._mro if cpython.is_mutable_class(base)]
        self._special = self._special_names()
        self._entries = {name: self._lookup(name) for name in self._special}

    def _special_names(self) -> set[str]:
        names = (name for namespace in self._namespaces for name in namespace)
        return {name for name in names if name[:2] == "__" and name[-2:] == "__"} - self._IGNORED

    def _lookup(self, name: str) -> list[Any]:
        return [space.get(name, MISSING) for space in self._namespaces]

    @property
    def names(self) -> Iterable[str]:
        return self._entries.keys()

    def add(self, name: str) -> None:
        if name not in self._entries:
            self._entries[name] = self._lookup(name)

    def changed(self) -> str | None:
        """The name of an attribute that differs."""
        if self.cls.__mro__ != self._mro:
            return "__mro__"
        for name, before in self._entries.items():
            if any(a is not b for a, b in zip(before, self._lookup(name), strict=True)):
                return name
        return next(iter(self._special_names() - self._special), None)

    def holds(self) -> bool:
        if self.version.value == self.checked.value:
            return True
        type.__getattribute__(self.cls, "__init__")  # a lookup gives an edited class its new tag
        version = self.version.value
        if self.changed() is not None:
            return False
        self.checked.value = version or -1  # a tag of 0 means that the class has none, and proves nothing
        return True


def all_distinct(objects: Iterable[Any]) -> bool:
    identities = list(map(id, objects))
    return len(set(identities)) == len(identities)
