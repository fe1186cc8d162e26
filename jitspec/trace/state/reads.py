"""Registers the outside objects that a call gets hold of, and guards what it reads from them."""

from __future__ import annotations

import collections
import enum
import threading
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...core import constants, guards, object_guards, paths, spec, tensor_spec
from ...core.constants import ATOMS, MISSING
from ...core.guards import IS, LENGTH, SAME, TYPE, Guard, Place
from ...core.ir import Node, Value
from ...core.paths import Path
from ...host import cpython
from ..graph.operators import Operators
from ..refusal import Refusal, changed
from ..sizes.table import SizeTable
from ..sizes.variation import Variation
from . import c_types, tensor_keys
from .arrays import Arrays
from .guard_log import GuardLog
from .outside import Outside
from .questions import Questions
from .scalars import Scalars
from .varying_arrays import VaryingArrays
from .varying_ints import VaryingInts

_UNREAD = object()
_BY_CONTENT = (tuple, torch.Size)  # no guard asks whether two of these are the same object
_HIDDEN_FIELDS = ((collections.deque, "maxlen"), (collections.defaultdict, "default_factory"))
_METHODS = (types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)


class State:
    """What a recording knows of the objects that the running code touches.

    `variation` says what becomes an input or a variable, instead of a guard. `frame` and `place` say where
    the running instruction is.
    """

    def __init__(
        self,
        operators: Operators,
        variation: Variation,
        frame: Callable[[], types.FrameType],
        place: Callable[[], Place | None],
    ) -> None:
        self.operators = operators
        self.frame, self.place = frame, place
        self.log = GuardLog(place)
        self.add, self.note_class = self.log.add, self.log.note_class
        self.sizes = SizeTable(operators, variation, place)
        self.scalars = Scalars(self.sizes, self.log.pin)
        self.ints = VaryingInts(self.sizes, self.scalars)
        self.varying_arrays = VaryingArrays(self.sizes, self.log)
        self.arrays = Arrays(self)
        self.questions = Questions(frame, place)
        self.grad_on_entry = torch.is_grad_enabled()

        # Outside objects
        self.known: dict[int, Outside] = {}  # by id
        self.written: dict[int, Outside] = {}
        self.class_writes: dict[str, list[tuple[type, Any]]] = {}  # by name, each class and its old value
        self.sources: dict[Path, Value] = {}  # those that a hit fetches for the graph or the epilogue
        self.compared: set[type] = set()  # the types of those whose identity made a difference
        self.dropped_after: dict[Path, Node | None] = {}  # by old gradient that died, the node before that
        self.own_writes_met = 0  # how often the call wrote to one, or read what it had written
        self.on_first_use: Callable[[Any], None] | None = None  # is told of each

        # Attributes that a guarded class leaves to its instances, and whether it has one of that name itself.
        self.instance_attributes: dict[tuple[type, str], bool] = {}

        # What the call ran and made
        self.codes: dict[int, types.CodeType] = {}  # all that ran, by id
        self.made_functions: set[int] = set()  # ids of code objects
        self.lent: list[np.ndarray] = []  # local arrays whose memory a tensor has taken over
        # Why a hit could not call one of its custom functions again. None has to if a backward pass follows.
        self.unless_backward: Refusal | None = None
        self.draws: dict[Node, Outside] = {}  # those from `random` and NumPy, with their generators
        self.step_nodes: list[Node] = []  # those that were cut out to become the steps of scans

        # For `trace.output`
        self.is_rehearsal = False  # all that the call does has to be taken back, so it may show nothing
        self.effects: list[Any] = []  # what the call has shown or deferred
        self.text_nodes: set[Node] = set()  # those that only make strings
        self.large_copies: dict[Value, Value] = {}  # the original of each copy of a large tensor
        self.shown_under: list[Any] = []  # the print options, each time that it showed a tensor or an array
        # By id, the objects that only effects may use, such as a progress bar that the call made.
        self.opaque: dict[int, tuple[weakref.ref[Any], Value]] = {}

        # For `torch.func`
        self.uses_transforms = False
        self.twins: Any = None  # a `transforms.twins.Twins`, while the sizes under transforms are followed
        self.transform_starts: list[int] = []  # for each level that is open, the number of nodes before it

        # The running instruction
        self.unconfirmed: list[Path] = []  # its reads, if there are other threads
        self.consumes_lazily = False  # it has C code look into what a generator or callback gives it

        self._variation = variation
        # `threading.active_count` takes a lock, which a signal can leave held on Python 3.14.
        self._threaded = cpython.count_threads() > 0 or threading.get_ident() != threading.main_thread().ident
        self._cells: dict[int, list[Path]] = {}  # the paths of closure cells that have not been used yet
        self._tuple_depth = 0
        self._bases: dict[type, type] = {}

    def guard(self, path: Path, test: guards.Test, expected: Any) -> None:
        self.add(Guard(path, test, expected))

    @property
    def write_count(self) -> int:
        return len(self.written) + len(self.effects) + sum(map(len, self.class_writes.values()))

    # Registering

    def take_arguments(self, parts: Sequence[spec.ArgumentPart]) -> None:
        """Guard the arguments by their spec."""
        self.ints.unseen(lambda: self._take_arguments(parts))
        for guard, _, obj in parts if self.ints.sizes else ():
            self._forget_if_varying(obj, guard.path)

    def _take_arguments(self, parts: Sequence[spec.ArgumentPart]) -> None:
        for guard, layout, obj in parts:
            if layout is None:
                self.reach(obj, guard.path)
                continue
            self.log.seen[guard.path] = obj
            record = self.known.setdefault(id(obj), Outside(obj, guard.path))
            record.opened = True
            if record.path is not guard.path and type(obj) is not tuple:
                self.guard(guard.path, SAME, record.path)
            elif guard.path.parent is not None:
                self.add(guard)
            self.add(layout)

    def reach(self, obj: Any, path: Path, guard_type: bool = True) -> None:
        """Note that the call got `obj` from `path`."""
        self._reach(obj, path, guard_type)
        if self.ints.may_be_in(obj):
            self.ints.read(obj, path)
            self._forget_if_varying(obj, path)

    def _forget_if_varying(self, obj: Any, path: Path) -> None:
        """A tuple with varying ints must not stand for itself at another path, where they may not vary."""
        record = self.known.get(id(obj))
        if type(obj) in _BY_CONTENT and record is not None and record.path == path and self.ints.holds(path):
            del self.known[id(obj)]

    def _reach(self, obj: Any, path: Path, guard_type: bool) -> None:
        if self._threaded:
            self.unconfirmed.append(path)
        before = self.log.seen.get(path, _UNREAD)
        if type(obj) is int and self._reach_varying_int(obj, path, before):
            return
        if before is obj:
            return
        if before is not _UNREAD:
            if constants.constant_key(before) != constants.constant_key(obj):
                raise changed(path)
            return self.scalars.pin_all(obj)
        self.log.seen[path] = obj
        cls = type(obj)
        varies = cls in constants.INPUT_NUMBERS and self._variation.is_varying_float(path, obj)
        if varies and self._follow_float(obj, path):
            return
        is_fixed = path.getter is paths.itself  # the entry holds the object, so it cannot be another
        if constants.is_constant(obj) and (is_fixed or not self._holds_varying(obj, path)):
            self.scalars.pin_all(obj)
            if not is_fixed:
                self.guard(path, IS if constants.is_singleton(obj) else guards.EQUALS, obj)
        elif id(obj) in self.known and cls not in _BY_CONTENT:
            first = self.known[id(obj)].path
            if not (is_fixed and first.getter is paths.itself):
                self.guard(path, SAME, first)
            if issubclass(cls, tuple):  # a named one, which is not opened again, and so is not copied
                self.ints.pin_items(first)
        elif tensor_spec.is_tensor(obj):
            self._add_tensor(obj, path)
        else:
            if cls is np.ndarray:  # even a fixed one may be given another shape
                self.arrays.guard(obj, path)
            elif guard_type and (not is_fixed or cpython.is_mutable_class(cls)):  # or another class
                self.guard(path, TYPE, cls)
            self._read_wrapped(self._register(obj, path))

    def _holds_varying(self, obj: Any, path: Path) -> bool:
        return self._variation.holds_varying_int(path, obj) or self._variation.holds_varying_float(path, obj)

    def _reach_varying_int(self, number: int, path: Path, before: Any) -> bool:
        if before is _UNREAD and self._variation.is_varying_int(path, number):
            self.log.seen[path] = number
            self.guard(path, TYPE, int)
            self.ints.add(number, path, self.source(path))
        elif path not in self.ints.sizes:
            return False
        elif before != number:
            raise changed(path)
        return True

    def _follow_float(self, number: float, path: Path) -> bool:
        """Make a varying float an input. That fails if the same object is already used as a constant."""
        self.guard(path, TYPE, type(number))
        if self.scalars.is_new(number):
            self.scalars.follow_input(number, self.source(path, is_float=type(number) is float), path)
        elif (first := self.scalars.input_path(number)) is not None:
            self.guard(path, SAME, first)
        else:
            return False
        return True

    def _register(self, obj: Any, path: Path) -> Outside:
        record = Outside(obj, path)
        self.known.setdefault(id(obj), record)
        if self.on_first_use is not None:
            self.on_first_use(obj)
        return record

    def _add_tensor(self, tensor: torch.Tensor, path: Path) -> None:
        # Guards are checked under the caller's grad mode, whichever mode the call has entered since.
        on_entry = tensor_spec.TensorSpec.of(tensor, self.grad_on_entry)
        self.guard(path, object_guards.TENSOR, on_entry)
        self._register(tensor, path)
        value = self.sources[path] = self.operators.add_input(tensor, str(path))
        value.spec = on_entry
        self.sizes.add_input(value, path)

    def _read_wrapped(self, record: Outside) -> None:
        """Read at once what C code can take out of an object with no instruction to show it."""
        obj, path, cls = record.obj, record.path, type(record.obj)
        if record.base is tuple:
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

    def hold(self, obj: Any, label: str) -> None:
        """Register an object whose identity is settled by other guards, so that the entry can keep it."""
        record = self.known.get(id(obj))
        if record is None or record.path.getter is not paths.itself:
            self.reach(obj, paths.fixed(obj, label))

    def hold_dict(self, namespace: dict[str, Any], label: str) -> Outside:
        self.hold(namespace, label)
        return self.known[id(namespace)]

    def find(self, obj: Any) -> Outside | None:
        """The record of an object that is about to be looked into, or None if it is local."""
        record = self.known.get(id(obj))
        if record is not None:
            if type(obj) is np.ndarray:
                self.arrays.fix_layout(obj)
            return record
        self.scalars.pin(obj)
        if type(obj) is types.FunctionType and id(obj.__code__) not in self.made_functions:
            self.hold(obj, obj.__qualname__)  # found through a class, which is guarded
        elif isinstance(type(obj), enum.EnumType):  # a constant, but one with attributes
            path = paths.fixed(obj, f"{type(obj).__qualname__}.{obj._name_}")
            self._read_wrapped(self._register(obj, path))
            self.log.seen[path] = obj
        elif self.arrays.is_adopted_view(obj):
            raise Refusal("it uses a NumPy array in a way that the tracer does not follow")
        elif self.lent and self._is_lent(obj):
            raise Refusal("it goes on using an array that it has turned into a tensor", "Use torch.tensor.")
        return self.known.get(id(obj))

    def opaque_value(self, obj: Any) -> Value | None:
        reference, value = self.opaque.get(id(obj), (None, None))
        return value if reference is not None and reference() is obj else None

    def _is_lent(self, obj: Any) -> bool:
        return issubclass(type(obj), np.ndarray) and any(np.may_share_memory(obj, a) for a in self.lent)

    def base_of(self, cls: type) -> type:
        if cls not in self._bases:
            self._bases[cls] = cpython.c_base(cls)
        return self._bases[cls]

    def guard_answer(self, function: Callable[..., Any], *args: Any) -> None:
        """Guard the answer of a function that only reads ambient state."""
        self.use(args)
        answer = function(*args)
        if not constants.is_constant((args, answer)):
            raise Refusal(f"it calls {function.__name__}, whose answer cannot be guarded")
        self.reach(answer, paths.result_of(function, *args))

    def offer_cell(self, cell: types.CellType, path: Path) -> None:
        """A running function has this cell in its closure. It is registered only if it is used."""
        self._cells.setdefault(id(cell), []).append(path)

    def find_cell(self, cell: types.CellType) -> Outside | None:
        for path in self._cells.pop(id(cell), ()):
            self.reach(cell, path, guard_type=False)
        return self.known.get(id(cell))

    # Reading

    def _read_fields(self, record: Outside, owner: type, *names: str) -> None:
        """Fields that C code takes out unseen, so that the call cannot be given copies of their ints."""
        for name in names:
            self.read_field(record, owner, name)
        self.ints.pin_items(record.path)

    def read_field(self, record: Outside, owner: type, name: str) -> None:
        if (owner, name) in record.fields:
            self.own_writes_met += 1
            return
        path = record.path.field(owner, name)
        if owner is types.CellType:
            path.label = "{}"  # a variable is shown by its name alone
        elif owner is types.MethodType and name == "__self__" and record.path.getter is paths.itself:
            path.label = "self"  # the target is a bound method
        self.reach(paths.read_field(record.obj, owner, name), path)

    def namespace(self, obj: Any) -> Outside | None:
        """The record of an outside object's `__dict__`."""
        record = self.known.get(id(obj))
        if record is not None and record.namespace is not None:
            return record.namespace
        if issubclass(type(obj), types.ModuleType):
            attributes = paths.instance_dict(obj)
            return self.hold_dict(attributes, attributes.get("__name__", ""))
        record = self.find(obj)
        if record is None:
            return None
        is_thread_local = issubclass(type(obj), threading.local)
        if is_thread_local or type(obj).__dictoffset__:
            path = record.path.then(paths.thread_dict if is_thread_local else paths.instance_dict)
            attributes = path.getter(obj)
            self.reach(attributes, path, guard_type=False)
            record.namespace = self.known[id(attributes)]
        return record.namespace

    def read_key(self, record: Outside, key: Any) -> None:
        """One item of a dict. For a key that a path cannot hold, all of them."""
        self.scalars.pin(key)
        if type(key) is not str:
            if tensor_keys.is_key(self, record, key):
                return tensor_keys.read_key(self, record, key)
            if not self._guard_key(record, key):
                return self.read_items(record)
        if record.rewritten or key in record.keys:
            self.own_writes_met += 1
            return
        item = dict.get(record.obj, key, MISSING)
        if type(key) is not str:
            self.reach(item, object_guards.item_path(record.path, dict, key))
        elif self._threaded or record.items_read.get(key, _UNREAD) is not item or self.ints.may_be_in(item):
            record.items_read[key] = item
            self.reach(item, object_guards.item_path(record.path, dict, key))

    def _guard_key(self, record: Outside, key: Any) -> bool:
        """Guard that a later call would look up this very key, if that is possible."""
        is_function = type(key) is types.FunctionType
        if is_function and dict.__contains__(record.obj, key) and (function := self.find(key)):
            self.guard(function.path, IS, key)  # the dict keeps it alive anyway
            return True
        if type(key) is weakref.ref and isinstance(key(), type) and self.find(key) is None:
            return True  # as in the cache of a `singledispatch` function
        self.use(key)
        return constants.is_constant(key) and not c_types.holds_nan(key)

    def read_membership(self, record: Outside, item: Any) -> None:
        """Whether a set holds a constant."""
        self.scalars.pin(item)
        path = record.path.then(set.__contains__, item, label=f"{{}}.__contains__({constants.show(item)})")
        self.reach(set.__contains__(record.obj, item), path)

    def read_index(self, record: Outside, index: int) -> None:
        count = record.base.__len__(record.obj)
        if record.before is not None or not -count <= index < count:
            return self.read_items(record)
        self.read_length(record)
        index %= count
        item = record.base.__getitem__(record.obj, index)
        self.reach(item, object_guards.item_path(record.path, record.base, index))

    def read_length(self, record: Outside) -> None:
        if record.before is not None:
            self.read_items(record)
        elif not record.opened:
            self.guard(record.path, LENGTH, record.base.__len__(record.obj))

    def read_items(self, record: Outside) -> None:
        """A container's length or keys, and all its items, as they were before the call."""
        self._reach_items(record)
        self.ints.pin_items(record.path)

    def _reach_items(self, record: Outside) -> None:
        if record.before is not None:
            self.own_writes_met += 1
        if not record.opened:
            record.opened = True
            if tensor_keys.are_in(record):
                return tensor_keys.read_items(self, record)
            content = record.obj if record.before is None else record.before
            layout, children = object_guards.contents(content, record.base, record.path)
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
        self.ints.unseen(lambda: self._reach_items(record))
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
            self.read_items(record)
        elif record is not None:
            self.require_transparent(record)
        elif issubclass(cls, np.ndarray):
            self.arrays.note_unseen_reader(obj)
        elif c_types.looks_into_items(obj):
            self.consumes_lazily = True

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
        """Refuse an object that keeps state in C, where no guard can see it."""
        base = self.base_of(type(record.obj))
        if base is np.ndarray:
            raise Refusal(
                f"it uses the NumPy array {record.path} in a way that the tracer does not follow",
                "Do that outside the jitted function, or with tensors.",
            )
        is_listed = base in c_types.TRANSPARENT or base in c_types.INERT
        if not (is_listed or record.base or tensor_spec.is_tensor(record.obj)):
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
            if cls is torch.Size:
                pending += obj
            elif cls in ATOMS and not callable(obj):
                self.scalars.pin(obj)
                if c_types.is_nan(obj):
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
        """The objects that C code can get to from `obj`. Those of an outside object are registered."""
        base: Any = self.base_of(type(obj))
        if base is types.SimpleNamespace:
            self.namespace(obj)
            return [vars(obj)]
        if base in _METHODS and not constants.is_singleton(obj):
            # Two are equal if their functions and their receivers are the same objects.
            self.compared.update([type(obj.__self__), type(getattr(obj, "__func__", obj))])
        if base is weakref.ref:  # equal if the referents are
            return [self.behind_reference(obj)]
        if base is types.CellType:
            if (record := self.find_cell(obj)) is not None:
                self.read_field(record, base, "cell_contents")
            return [paths.read_field(obj, base, "cell_contents")]
        return c_types.items_of(obj, base)
