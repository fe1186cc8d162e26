"""Guards as data: where an object is found (`Path`) and what must hold of it (`Guard`).

The tracer writes them, both back ends turn them into code, and `explain` prints them.
"""

from __future__ import annotations

import contextvars
import ctypes
import enum
import gc
import itertools
import math
import re
import reprlib
import struct
import threading
import types
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from . import _cpython, _settings, _signals, _torch

MAX_DEPTH = 128  # of nested arguments, constants and results, which are walked by recursion
_MAX_SHOWN = 3 * MAX_DEPTH  # a path with more steps is shown by its last few


class Marker:
    """A named sentinel that survives pickling."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name.lower()

    def __reduce__(self) -> str:
        return self.name


MISSING = Marker("MISSING")


class Permanent:
    """A base for jitspec's own objects that traces may keep and compare by identity."""


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


# Constants

_BY_VALUE: set[type] = {int, str, bytes, torch.device, torch.Size, re.Pattern}
_BY_IDENTITY: set[type] = {
    bool,
    type(None),
    type(...),
    type(NotImplemented),
    Marker,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    types.CodeType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.ClassMethodDescriptorType,
}
_SINGLETON_BASES = (
    type,
    types.ModuleType,
    Permanent,
    enum.Enum,
    np.ufunc,
    _settings.AttentionBackend,
    *_torch.OPERATOR_WRAPPERS,
)
_NUMPY_SCALARS = {t for t in np.sctypeDict.values() if issubclass(t, (np.number, np.bool_))}
ATOMS: frozenset[type] = frozenset(_BY_VALUE | _BY_IDENTITY | _NUMPY_SCALARS | {float, complex, range})


def is_singleton(value: Any) -> bool:
    """Whether it is compared by identity and may be kept for good."""
    cls = type(value)
    if cls is types.BuiltinFunctionType:
        owner = value.__self__
        return owner is None or isinstance(owner, (type, types.ModuleType)) or "pybind11" in repr(type(owner))
    return cls in _BY_IDENTITY or issubclass(cls, _SINGLETON_BASES)


def is_constant(value: Any, room: int = MAX_DEPTH) -> bool:
    """Whether it cannot change, refers to nothing that can, and nests no more than `room` levels deep."""
    cls = type(value)
    if cls is tuple or cls is frozenset:
        return room > 0 and all(map(is_constant, value, itertools.repeat(room - 1)))
    if cls is slice:
        return is_constant((value.start, value.stop, value.step), room)
    return cls in ATOMS or is_singleton(value) or issubclass(cls, np.dtype)


def constant_key(value: Any, room: int = MAX_DEPTH) -> Any:
    """A hashable that tells 1 from 1.0 from True and 0.0 from -0.0, and equates NaNs."""
    cls = type(value)
    if cls in _BY_VALUE or cls in _BY_IDENTITY:
        return cls, value
    if cls is float:
        return cls, None if math.isnan(value) else struct.pack("d", value)
    if (cls is tuple or cls is frozenset) and room >= 0:
        return cls, *map(constant_key, value, itertools.repeat(room - 1))
    if cls is complex:
        return cls, constant_key((value.real, value.imag))
    if cls is slice or cls is range:
        return cls, constant_key((value.start, value.stop, value.step), room)
    if cls in _NUMPY_SCALARS:
        return cls, value.tobytes()
    return cls, value if issubclass(cls, np.dtype) else id(value)


class _ShortRepr(reprlib.Repr):
    """The base class and a module's `repr` would swallow an exception from a signal handler."""

    def repr_module(self, module: types.ModuleType, level: int) -> str:
        return f"<module {vars(module).get('__name__')!r}>"

    def repr_instance(self, obj: Any, level: int) -> str:
        with _signals.suppress(Exception):
            text = repr(obj)
            return text if len(text) <= self.maxother else f"{text[: self.maxother - 3]}..."
        return f"a {type(obj).__qualname__}"


def show(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return f"the code of {value.co_qualname} ({value.co_filename}:{value.co_firstlineno})"
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType)):
        return value.__qualname__
    return _ShortRepr().repr(value) if is_constant(value) else f"a {type(value).__qualname__}"


# Paths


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
            if self.depth > _MAX_SHOWN and len(steps) == 8:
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
        _signals.pass_on(error)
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
    return function(*args, **dict(keywords))


def fixed(value: Any, label: str) -> Path:
    """The path of an object that the entry itself holds, such as a module's globals."""
    return Path(itself, None, (value,), label)


def answer_or_error(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except RuntimeError as error:
        _signals.pass_on(error)
        return type(error), str(error)


def query(function: Callable[..., Any], *args: Any) -> Path:
    """The path of an ambient setting."""
    return Path(function, None, args, f"{function.__name__}({', '.join(map(show, args))})")


ARGS = Path("args", None, (), "args")
KWARGS = Path("kwargs", None, (), "kwargs")


# Guards


class Test(NamedTuple):
    """A kind of guard. It holds when `observe(object)` has the same `key` as what was expected."""

    name: str
    observe: Callable[[Any], Any]
    key: Callable[[Any], Any]
    show: Callable[[Any], str]

    def __reduce__(self) -> tuple[Any, ...]:
        return _test_named, (self.name,)


_TESTS: dict[str, Test] = {}


def define_test(name: str, observe: Any, key: Any, show: Any) -> Test:
    _TESTS[name] = Test(name, observe, key, show)
    return _TESTS[name]


def _test_named(name: str) -> Test:
    return _TESTS[name]


def container_base(obj: Any) -> Any:
    """The builtin container that holds the object's items, or None."""
    cls = type(obj)
    if not issubclass(cls, CONTAINERS):
        return None
    return next(base for base in CONTAINERS if issubclass(cls, base))


CONTAINERS: tuple[Any, ...] = (tuple, list, OrderedDict, dict, set, deque)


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
    _IGNORED = frozenset({"__slotnames__", "__annotations__"})

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.version = _cpython.class_version(cls)
        self.checked = ctypes.c_int64(-1)  # the version last found unchanged
        self._mro = cls.__mro__
        self._namespaces = [vars(base) for base in self._mro if _cpython.is_mutable_class(base)]
        self._special = self._special_names()
        self._entries = {name: self._lookup(name) for name in self._special}

    def _special_names(self) -> set[str]:
        return {n for space in self._namespaces for n in space if n[-2:] == "__" == n[:2]} - self._IGNORED

    def _lookup(self, name: str) -> list[Any]:
        return [space.get(name, MISSING) for space in self._namespaces]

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
        self.checked.value = version or -1
        return True


def all_distinct(objects: Iterable[Any]) -> bool:
    identities = list(map(id, objects))
    return len(set(identities)) == len(identities)
