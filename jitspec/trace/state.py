"""The Python state that a call reads and writes.

An object is *outside* if it existed before the call, and *local* otherwise. Every outside object is
registered here, with the path that led to it, before the running code can get hold of it. Reads of
outside objects become guards, and writes are noted for the epilogue.
"""

from __future__ import annotations

import collections
import enum
import gc
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from ..core import constants, guards, paths, spec, tensor_spec
from ..core.constants import ATOMS, MISSING
from ..core.guards import IS, KEYS, LENGTH, SAME, TYPE, ClassGuard, Guard, Place
from ..core.ir import Assumptions, Node, Value
from ..core.paths import Path
from ..host import cpython, torch_private
from .python import c_types
from .refusal import Refusal
from .tensors.operators import Operators
from .tensors.scalars import Scalars

__unwatched__ = True

MAX_GUARDS = 200_000
_UNREAD = object()
_LIBRARIES = ("torch", "jitspec", "contextlib")

# Getters that read a container or a field, which another thread could write.
_PLAIN_READS = (
    dict.get,
    list.__getitem__,
    collections.deque.__getitem__,
    set.__contains__,
    paths.read_field,
)
_HIDDEN_FIELDS = ((collections.deque, "maxlen"), (collections.defaultdict, "default_factory"))
_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)


class Outside:
    """An outside object, and what the call has done to it."""

    __slots__ = (
        "base",
        "before",
        "fields",
        "keys",
        "namespace",
        "obj",
        "opened",
        "path",
        "reads",
        "rewritten",
    )

    def __init__(self, obj: Any, path: Path) -> None:
        self.obj, self.path = obj, path
        self.base: Any = guards.container_base(obj)
        self.opened = False  # its length or keys, and all items, are guarded
        self.namespace: Outside | None = None  # the record of its `__dict__`
        self.reads: dict[str, Path] = {}  # the paths of the keys that were read
        self.before: Any = None  # a container's content before the first write
        self.keys: dict[Any, bool] = {}  # written keys, and whether each was ever deleted
        self.fields: dict[tuple[type, str], Any] = {}  # written slots, and their old values
        self.rewritten = False  # changed in ways that `keys` does not describe


class State:
    def __init__(self, operators: Operators, varying: frozenset[Path], place: Callable[[], Place | None]):
        self.operators, self.place = operators, place
        self.scalars = Scalars(operators, self._pin_input)
        self.guards: dict[Guard, None] = {}
        self.classes: dict[type, ClassGuard] = {}
        self.known: dict[int, Outside] = {}
        self.sources: dict[Path, Value] = {}
        self.written: dict[int, Outside] = {}
        self.made_functions: set[int] = set()  # ids of code objects
        self.codes: dict[int, types.CodeType] = {}  # all that ran
        self.compared: set[type] = set()  # the types of outside objects whose identity made a difference
        # Reads by the running instruction. Another thread may change them before it acts, and back later.
        self.unconfirmed: list[Path] = []
        self._threaded = threading.active_count() > 1
        # Whether the running instruction has C code look into what a generator or callback gives it.
        self.draws_lazily = False
        self.lent: list[np.ndarray] = []  # local arrays whose memory a tensor has taken over
        self.own_writes_met = 0  # how often the call wrote outside state, or read what it had written
        self.reads_requires_grad = False
        self.strides_read_at: Place | None = None
        self.step_nodes: list[Node] = []  # those that were cut out to become the steps of scans
        self.questions: dict[Path, Place | None] = {}  # the settings that the user's code asked for
        self.on_first_use: Callable[[Any], None] | None = None  # is told of each outside object
        self._grad = torch.is_grad_enabled()
        self._varying = varying  # paths of floats that become inputs instead of guards
        self._seen: dict[Path, Any] = {}
        self._asked_for_grad: dict[Value, Place | None] = {}
        self._cells: dict[int, list[Path]] = {}
        self._tuple_depth = 0
        self._bases: dict[type, type] = {}

    # Registering

    def guard(self, path: Path, test: guards.Test, expected: Any) -> None:
        self.add(Guard(path, test, expected))

    def add(self, guard: Guard) -> None:
        count = len(self.guards)
        self.guards.setdefault(guard)
        if len(self.guards) > count:
            guard.place = self.place()
            if count >= MAX_GUARDS:
                raise Refusal(f"it reads more than {MAX_GUARDS:,} pieces of Python state")

    def take_arguments(self, parts: Sequence[spec.Part]) -> None:
        """Guard the arguments by their spec."""
        for guard, layout, obj in parts:
            if layout is None:
                self.reach(obj, guard.path)
                continue
            self._seen[guard.path] = obj
            record = self.known.setdefault(id(obj), Outside(obj, guard.path))
            record.opened = True
            if record.path is not guard.path and type(obj) is not tuple:
                self.guard(guard.path, SAME, record.path)
            elif guard.path.parent is not None:
                self.add(guard)
            self.add(layout)

    def reach(self, obj: Any, path: Path, guard_type: bool = True) -> None:
        """Note that the call got `obj` from `path`."""
        if self._threaded:
            self.unconfirmed.append(path)
        before = self._seen.get(path, _UNREAD)
        if before is obj:
            return
        if before is not _UNREAD:
            if constants.constant_key(before) != constants.constant_key(obj):
                raise _changed(path)
            return self.scalars.pin_all(obj)
        self._seen[path] = obj
        cls, is_fixed = type(obj), path.getter is paths.itself
        if cls is float and path in self._varying:
            self.guard(path, TYPE, float)
            if self.scalars.is_new(obj):
                return self.scalars.follow_input(obj, self.source(path, is_float=True), path)
            if (first := self.scalars.input_path(obj)) is not None:
                return self.guard(path, SAME, first)
        if constants.is_constant(obj):
            self.scalars.pin_all(obj)
            if not is_fixed:
                self.guard(path, IS if constants.is_singleton(obj) else guards.EQUALS, obj)
        elif id(obj) in self.known and cls is not tuple:
            if not (is_fixed and self.known[id(obj)].path.getter is paths.itself):
                self.guard(path, SAME, self.known[id(obj)].path)
        else:
            if guard_type and not (is_fixed and not cpython.is_mutable_class(cls) and cls is not np.ndarray):
                self.add(self._describe(obj, path))
            self._register(obj, path)

    def _describe(self, obj: Any, path: Path) -> Guard:
        if tensor_spec.is_tensor(obj):
            return Guard(path, spec.TENSOR, self._spec_on_entry(obj))
        return spec.describe(obj, path)

    def _spec_on_entry(self, tensor: torch.Tensor) -> tensor_spec.TensorSpec:
        """Guards are checked under the caller's grad mode, whichever mode the call has entered since."""
        return tensor_spec.TensorSpec.of(tensor, self._grad)

    def _register(self, obj: Any, path: Path) -> None:
        record = Outside(obj, path)
        self.known.setdefault(id(obj), record)
        if self.on_first_use is not None:
            self.on_first_use(obj)
        cls = type(obj)
        if tensor_spec.is_tensor(obj):
            self.sources[path] = self.operators.add_input(obj, str(path))
            self.sources[path].spec = self._spec_on_entry(obj)
        elif record.base is tuple:
            self._open_tuple(record)
        elif issubclass(cls, property) and path.getter is not paths.itself:
            self._read_fields(record, property, "fget", "fset", "fdel")
        elif cls in (staticmethod, classmethod) and path.getter is not paths.itself:
            self._read_fields(record, cls, "__func__")
        elif cls is types.MethodType:
            self._read_fields(record, cls, "__func__", "__self__")
        elif cls is types.BuiltinFunctionType or cls is types.MethodWrapperType:
            self._read_fields(record, cls, "__name__", "__self__")
        elif cls is slice:
            self._read_fields(record, cls, "start", "stop", "step")
        elif issubclass(cls, c_types.VALUES) and path.getter is not paths.itself:  # its value lies in C
            self.guard(path, IS, obj)

    def source(self, path: Path, is_float: bool = False) -> Value:
        """The value that stands for the object at `path` when the entry runs."""
        if path not in self.sources:
            self.sources[path] = Value(name=str(path), is_float=is_float)
        return self.sources[path]

    def compare_constants(self, left: Any, right: Any) -> None:
        """Guard the answer of `left is right`, which guards on their equal values leave open."""
        found = {}
        for path, obj in self._seen.items():
            holds = operator.is_ if id(obj) in self.known else _holds  # its items have paths of their own
            if holds(obj, left) or holds(obj, right):
                found[path] = obj
        is_literal = any(_holds(code.co_consts, left) for code in self.codes.values())
        # One object that came by several paths may be any other, as long as they all lead to it.
        may_vary = left is right and not is_literal and all(obj is left for obj in found.values())
        first = next(iter(found), None)
        for path, obj in found.items():
            if not may_vary:
                self.guard(path, IS, obj)
            elif path is not first:
                self.guard(path, SAME, first)

    def _pin_input(self, path: Path) -> None:
        self.guard(path, guards.EQUALS, self._seen[path])

    def hold(self, obj: Any, label: str) -> None:
        """Register an object whose identity is settled by other guards."""
        record = self.known.get(id(obj))
        if record is None or record.path.getter is not paths.itself:
            self.reach(obj, paths.fixed(obj, label))

    def find(self, obj: Any) -> Outside | None:
        """The record of an object that is about to be looked into, or None if it is local."""
        self.scalars.pin(obj)
        record = self.known.get(id(obj))
        if record is not None:
            return record
        if type(obj) is types.FunctionType and id(obj.__code__) not in self.made_functions:
            self.hold(obj, obj.__qualname__)  # found through a class, which is guarded
        elif issubclass(type(obj), enum.Enum):  # a constant, but one with attributes
            self._register(obj, paths.fixed(obj, f"{type(obj).__qualname__}.{obj._name_}"))
            self._seen[self.known[id(obj)].path] = obj
        elif issubclass(type(obj), np.ndarray) and any(
            np.may_share_memory(obj, array) for array in self.lent
        ):
            raise Refusal("it goes on using an array that it has turned into a tensor", "Use torch.tensor.")
        return self.known.get(id(obj))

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

    def base_of(self, cls: type) -> type:
        if cls not in self._bases:
            self._bases[cls] = cpython.c_base(cls)
        return self._bases[cls]

    def query(self, function: Callable[..., Any], *args: Any) -> None:
        """Guard the answer of a function that only reads ambient state."""
        answer = function(*args)
        if not constants.is_constant((args, answer)):
            raise Refusal(f"it calls {function.__name__}, whose answer cannot be guarded")
        self.reach(answer, paths.query(function, *args))

    def note_question(self, path: Path) -> None:
        """The running code asks for a setting. Torch's own questions, as in `no_grad`, choose no result."""
        frame = _running_frame()
        # Most settings are read through a small function of torch's, but autograd's modes are builtins.
        if path.getter not in (torch.is_grad_enabled, torch.is_inference_mode_enabled):
            frame = frame.f_back if _package_of(frame) == "torch" and frame.f_back else frame
        if _package_of(frame) not in _LIBRARIES:
            self.questions.setdefault(path, self.place())

    def read_requires_grad(self, tensor: torch.Tensor) -> None:
        """The answer follows from the grad mode, and for an input or its view from that input's flag."""
        self.reads_requires_grad = True
        self.note_question(paths.query(torch.is_grad_enabled))
        value = self.operators.lookup(tensor)
        if value is not None and _package_of(_running_frame()) not in _LIBRARIES:
            self._asked_for_grad.setdefault(value.base, self.place())

    def note_strides(self) -> None:
        """The running code reads a tensor's strides. `scan` does too, but ignores those that are free."""
        if _package_of(_running_frame()) != "jitspec":
            self.strides_read_at = self.strides_read_at or self.place()

    # Functions

    def enter(self, function: types.FunctionType) -> None:
        """Guard what a function brings to its frame."""
        record = self.find(function)
        if record is None or record.opened:
            return
        record.opened = True
        is_fixed = record.path.getter is paths.itself
        self._read_fields(record, types.FunctionType, "__code__")
        if not is_fixed:
            self.guard(record.path.field(types.FunctionType, "__globals__"), IS, function.__globals__)
        self.hold(function.__globals__, "")
        if function.__defaults__:
            self._read_fields(record, types.FunctionType, "__defaults__")
        if function.__kwdefaults__:
            self._read_fields(record, types.FunctionType, "__kwdefaults__")
            self.open(function.__kwdefaults__)
        closure = record.path.field(types.FunctionType, "__closure__")
        for index, cell in enumerate(function.__closure__ or ()):
            name = function.__code__.co_freevars[index]
            path = paths.fixed(cell, name) if is_fixed else closure.then(tuple.__getitem__, index, label=name)
            self._cells.setdefault(id(cell), []).append(path)

    def find_cell(self, cell: types.CellType) -> Outside | None:
        for path in self._cells.pop(id(cell), ()):
            self.reach(cell, path, guard_type=False)
        return self.known.get(id(cell))

    # Reading

    def _read_fields(self, record: Outside, owner: type, *names: str) -> None:
        for name in names:
            self.read_field(record, owner, name)

    def read_field(self, record: Outside, owner: type, name: str) -> None:
        if (owner, name) not in record.fields:
            path = record.path.field(owner, name)
            if owner is types.CellType:
                path.label = "{}"
            self.reach(paths.read_field(record.obj, owner, name), path)
        else:
            self.own_writes_met += 1

    def namespace(self, obj: Any) -> Outside | None:
        """The record of an outside object's `__dict__`."""
        if issubclass(type(obj), types.ModuleType):
            attributes = paths.instance_dict(obj)
            self.hold(attributes, attributes.get("__name__", ""))
            return self.known[id(attributes)]
        record = self.find(obj)
        if record is None or record.namespace is not None:
            return record and record.namespace
        is_local = issubclass(type(obj), threading.local)
        if is_local or type(obj).__dictoffset__:
            path = record.path.then(paths.thread_dict if is_local else paths.instance_dict)
            attributes = path.getter(obj)
            self.reach(attributes, path, guard_type=False)
            record.namespace = self.known[id(attributes)]
        return record.namespace

    def read_key(self, record: Outside, key: Any) -> None:
        if (
            type(key) is types.FunctionType
            and dict.__contains__(record.obj, key)
            and (known := self.find(key))
        ):
            self.guard(known.path, IS, key)  # the dict keeps it alive anyway
        elif type(key) is not str:
            self.use(key)
            if not constants.is_constant(key):
                return self._open(record)
        if record.rewritten or key in record.keys:
            self.own_writes_met += 1
            return
        path = record.reads.get(key) or spec.item_path(record.path, dict, key)
        if type(key) is str:
            record.reads[key] = path
        self.reach(dict.get(record.obj, key, MISSING), path)

    def read_membership(self, record: Outside, item: Any) -> None:
        """Whether a set holds a constant."""
        path = record.path.then(set.__contains__, item, label=f"{{}}.__contains__({constants.show(item)})")
        self.reach(set.__contains__(record.obj, item), path)

    def read_index(self, record: Outside, index: int) -> None:
        count = record.base.__len__(record.obj)
        if record.before is not None or not -count <= index < count:
            return self._open(record)
        self.read_length(record)
        index %= count
        self.reach(
            record.base.__getitem__(record.obj, index), spec.item_path(record.path, record.base, index)
        )

    def read_length(self, record: Outside) -> None:
        if record.before is not None:
            self._open(record)
        elif not record.opened:
            self.guard(record.path, LENGTH, record.base.__len__(record.obj))

    def _open(self, record: Outside) -> None:
        if record.before is not None:
            self.own_writes_met += 1
        if not record.opened:
            record.opened = True
            content = record.obj if record.before is None else record.before
            layout, children = spec.contents(content, record.base, record.path)
            self.add(layout)
            for path, child in children:
                self.reach(child, path)

    def _open_tuple(self, record: Outside) -> None:
        """A tuple is opened as soon as it is reached, and so are the tuples in it."""
        if self._tuple_depth > constants.MAX_DEPTH:
            raise Refusal(
                f"it reads tuples that nest more than {constants.MAX_DEPTH} levels deep", "Use a list."
            )
        self._tuple_depth += 1
        self._open(record)
        self._tuple_depth -= 1

    def read_hidden_fields(self, obj: Any) -> None:
        """What a container holds besides its items. It decides what a write keeps, and what a copy is."""
        for owner, name in _HIDDEN_FIELDS:
            if issubclass(type(obj), owner) and (record := self.known.get(id(obj))) is not None:
                self.read_field(record, owner, name)

    def open(self, obj: Any) -> None:
        """C code goes through the items of `obj`, but does not look into them."""
        cls = type(obj)
        if cls is types.MappingProxyType:
            return self.open(self.behind_proxy(obj))
        self.note_class(cls)
        record = self.find(obj)
        if record is not None and record.base is not None:
            self._open(record)
        elif record is not None:
            self.require_transparent(record)
        elif c_types.looks_into_items(obj):
            self.draws_lazily = True

    def behind_proxy(self, proxy: Any) -> Any:
        mapping = paths.proxied(proxy)
        if (record := self.find(proxy)) is not None:
            self.reach(mapping, record.path.then(paths.proxied))
        return mapping

    def behind_reference(self, reference: weakref.ref[Any]) -> Any:
        referent = weakref.ref.__call__(reference)
        if (record := self.find(reference)) is not None:
            self.reach(referent, record.path.then(weakref.ref.__call__, label="{}()"))
        return referent

    def require_transparent(self, record: Outside) -> None:
        base = self.base_of(type(record.obj))
        if base is np.ndarray:
            raise Refusal(
                f"it reads the values of the NumPy array {record.path}",
                "Convert the array with torch.from_numpy and compute with tensors.",
            )
        if not (
            base in c_types.TRANSPARENT
            or base in c_types.INERT
            or record.base
            or tensor_spec.is_tensor(record.obj)
        ):
            raise Refusal(f"it uses {record.path}, a {base.__qualname__} whose state cannot be guarded")

    def read_address(self, record: Outside) -> None:
        if record.path.getter is not paths.itself:
            self.reach(id(record.obj), record.path.then(id, label=f"id({record.path})"))

    def use(
        self, obj: Any, check_callable: Callable[[Any], None] | None = None, by_address: bool = False
    ) -> None:
        """C code may look at everything that `obj` holds, at any depth.

        With `by_address` it may hash or print objects, which shows where they lie in memory.
        """
        pending, visited = [obj], set()
        while pending:
            obj = pending.pop()
            cls = type(obj)
            if cls in ATOMS and not callable(obj):
                self.scalars.pin(obj)
                if _is_nan(obj):
                    self.compared.add(float)
            elif id(obj) not in visited:
                visited.add(id(obj))
                self.open(obj)
                self.read_hidden_fields(obj)
                if (record := self.known.get(id(obj))) is not None and record.base is None:
                    self.compared.add(cls)  # such objects are equal only to themselves
                    if by_address:
                        self.read_address(record)
                if check_callable is not None and callable(obj):
                    check_callable(obj)
                pending += self._parts(obj)

    def _parts(self, obj: Any) -> list[Any]:
        base: Any = self.base_of(type(obj))
        if base is types.SimpleNamespace:
            self.namespace(obj)
            return [vars(obj)]
        if base in _METHODS and not constants.is_singleton(
            obj
        ):  # equal if function and receiver are the same
            self.compared.update([type(obj.__self__), type(getattr(obj, "__func__", obj))])
        if base is weakref.ref:  # equal if the referents are
            return [self.behind_reference(obj)]
        if base is types.CellType:
            if (record := self.find_cell(obj)) is not None:
                self.read_field(record, base, "cell_contents")
            return [paths.read_field(obj, base, "cell_contents")]
        if base is slice:
            return [obj.start, obj.stop, obj.step]
        if issubclass(base, dict):
            return [*dict.keys(obj), *dict.values(obj)]
        if issubclass(base, (*guards.CONTAINERS, frozenset)):
            return list(base.__iter__(obj))
        is_lazy = hasattr(base, "__iter__") and base.__module__ in ("builtins", "itertools")
        if is_lazy and base is not types.GeneratorType:  # a view or iterator: look at what it draws on
            return [
                part for part in gc.get_referents(obj) if not callable(part) or tensor_spec.is_tensor(part)
            ]
        return []

    # Writing

    def _will_write(self, record: Outside) -> None:
        self.own_writes_met += 1
        self.written[id(record.obj)] = record
        if record.before is None and record.base is not None:
            items = (
                record.base.items(record.obj)
                if issubclass(record.base, dict)
                else record.base.__iter__(record.obj)
            )
            record.before = record.base(items)

    def write_key(self, record: Outside, key: Any, delete: bool = False) -> None:
        self.use(key)
        if not constants.is_constant(key):
            raise Refusal(f"it stores under a key in {record.path} that is not a constant")
        if delete:
            self.read_key(record, key)
        self._will_write(record)
        if delete or not dict.__contains__(record.obj, key):  # keep the order of insertion
            delete |= record.keys.pop(key, False)
        record.keys[key] = delete or record.keys.get(key, False)

    def write_field(self, record: Outside, owner: type, name: str) -> None:
        self.own_writes_met += 1
        self.written[id(record.obj)] = record
        record.fields.setdefault((owner, name), paths.read_field(record.obj, owner, name))

    def append(self, record: Outside) -> None:
        """Items go onto the end of a list, which needs no knowledge of what it holds."""
        self._will_write(record)

    def rewrite(self, record: Outside) -> None:
        self._open(record)
        self.read_hidden_fields(record.obj)
        self._will_write(record)
        record.rewritten = True

    # The outcome

    def assumptions(self, arguments: spec.ArgumentSpec) -> Assumptions:
        """The guards so far. Objects that were distinct must stay so wherever the call could tell."""
        kinds = self.compared | {type(record.obj) for record in self.written.values()}
        records = self.known.values()
        distinct = [
            record.path
            for record in records
            if type(record.obj) in kinds or tensor_spec.is_tensor(record.obj)
        ]
        if float in self.compared:
            distinct += self._tie_nans()
        for path, value in self.sources.items():
            if value in self._asked_for_grad:
                self.questions[path.field(torch_private.TensorBase, "requires_grad")] = self._asked_for_grad[
                    value
                ]
        for guard in self.guards if self.questions else ():
            guard.place = self.questions.get(guard.path, guard.place)
        return Assumptions(arguments, list(self.guards), list(self.classes.values()), distinct, self._grad)

    def _tie_nans(self) -> list[Path]:
        """Guard which NaNs are one object, and return a path to each. A container finds one by identity."""
        firsts: dict[int, Path] = {}
        for path, obj in self._seen.items():
            if _is_nan(obj) and (first := firsts.setdefault(id(obj), path)) is not path:
                self.guard(path, SAME, first)
        return list(firsts.values())

    def confirm(self, reads: Iterable[Path]) -> None:
        """Refuse if one of these was read, and has changed although the call did not write it."""
        for path in reads:
            if path.getter not in _PLAIN_READS or path.parent not in self._seen:
                continue
            parent = self._seen[path.parent]
            if id(parent) in self.written:
                continue
            before = self._seen[path]
            try:
                now = path.getter(parent, *path.extra)
            except IndexError:
                raise _changed(path) from None
            # Some fields of C types are made anew on each read.
            if now is not before and constants.constant_key(now) != constants.constant_key(before):
                raise _changed(path)
        self.unconfirmed = []

    def verify(self) -> None:
        """Refuse if anything that was read changed during the call, other than by the call's own writes."""
        self.confirm(self._seen)
        for guard in self.guards:
            if guard.test is LENGTH or guard.test is KEYS:
                obj = self._seen[guard.path]
                count = guard.expected if guard.test is LENGTH else len(guard.expected)
                if id(obj) not in self.written and guards.raw_length(obj) != count:
                    raise _changed(guard.path)
        for cls, check in self.classes.items():
            if not check.holds():
                raise _changed(f"{cls.__qualname__}.{check.changed()}")


def _running_frame() -> types.FrameType:
    """The frame that is being watched."""
    frame: Any = sys._getframe()
    while "__unwatched__" in frame.f_globals:
        frame = frame.f_back
    return frame


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_nan(obj: Any) -> bool:
    return type(obj) in (float, np.float64, np.float32) and obj != obj


def _holds(constant: Any, obj: Any) -> bool:
    """Whether `obj` is this constant or a part of it."""
    if type(constant) in (tuple, frozenset) and constant is not obj:
        return constants.is_constant(constant) and any(_holds(item, obj) for item in constant)
    return constant is obj


def _changed(what: object) -> Refusal:
    return Refusal(
        f"{what} changed during the call, perhaps on another thread",
        "Nothing, if that is rare: it is traced again later.",
        passing=True,
    )
