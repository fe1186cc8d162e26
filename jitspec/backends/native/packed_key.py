"""Reads a call's `ArgumentSpec` in native code, as bytes. Python takes a microsecond for each tensor.

The function visits the arguments breadth first. For each object it writes the address of its type, and then:

| Object | Words |
| --- | --- |
| None, a bool, a dtype, a class or an enum member | Its address |
| A device | Its hash, which mixes its type and index |
| A float or an int | Its bits |
| A string | Its length and its characters |
| A tuple, a list or a dict | Its length. Its items, or its keys and values, join the queue. |
| A tensor | Dtype, `requires_grad` under grad mode, rank, sizes and strides |

Any object that may be an alias also gets the position at which the same object first came.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import torch

from ...core import guards, object_guards, spec
from ...core.guards import Guard
from ...core.spec import ArgumentSpec
from ...host import cpython, torch_layout
from ...host.cpython import LIST_ITEMS, SIZE, TUPLE_ITEMS, TYPE
from .codegen import library, target
from .codegen.text import Code, Function, Index
from .machine.kernels import dimensions

# Both arrays are on the stack, and aliases are found by a linear search. Larger calls are left to Python.
MAX_OBJECTS = 512
MAX_WORDS = 4096

_BY_ADDRESS = (types.NoneType, bool, torch.dtype)
_BASES_BY_ADDRESS = (type, enum.Enum)
_BY_VALUE = (float, int, str)
# The function gets these objects in a tuple, so that its code holds no address and can be cached on disk.
_KNOWN = (
    *_BY_ADDRESS,
    *_BASES_BY_ADDRESS,
    *_BY_VALUE,
    *(tuple, list, dict, torch.device, torch.Tensor, torch.nn.Parameter),
    *(None, True, torch.is_grad_enabled),
)
# The result's type, then the parameters'.
_C_FUNCTIONS = {
    "PyBytes_FromStringAndSize": "ptr ptr i64",
    "PyDict_Next": "i32 ptr ptr ptr ptr",
    "PyLong_AsLongLongAndOverflow": "i64 ptr ptr",
    "PyObject_CallNoArgs": "ptr ptr",
    "PyObject_Hash": "i64 ptr",
    "PyType_IsSubtype": "i32 ptr ptr",
    "PyUnicode_GetLength": "i64 ptr",
    "PyUnicode_ReadChar": "i32 ptr i64",
    "Py_DecRef": "void ptr",
    "Py_IncRef": "void ptr",
    "jitspec_requires_grad": "i8 ptr",
}


class NativePacker(NamedTuple):
    """The native `backends.KeyPacker`."""

    pack: Callable[[tuple[Any, ...], dict[str, Any]], bytes | None]

    def covers(self, arguments: ArgumentSpec) -> bool:
        return all(map(_is_packed, arguments.guards))


def _is_packed(guard: Guard) -> bool:
    """Whether the bytes say all that a guard checks. They do not look into a dataclass, for example."""
    if guard.test is guards.IS:
        return issubclass(type(guard.expected), (*_BY_ADDRESS, *_BASES_BY_ADDRESS))
    if guard.test is guards.EQUALS:
        return type(guard.expected) in (*_BY_VALUE, torch.Size, torch.device)
    if guard.test is guards.KEYS:
        return all(type(key) in _BY_VALUE for key in guard.expected)
    if guard.test is guards.TYPE:
        cls = guard.expected
        if issubclass(cls, guards.CONTAINERS):
            return issubclass(cls, tuple) or cls in (list, dict)
        return (cls is types.FunctionType or cpython.is_python_class(cls)) and not spec.field_names(cls)
    return (
        guard.expected.is_plain
        if guard.test is object_guards.TENSOR
        else guard.test is not object_guards.ARRAY
    )


@functools.cache
def key_packer() -> NativePacker:
    packing = _Packing(torch_layout.layout())
    llvm.add_symbol("jitspec_requires_grad", packing.layout.requires_grad)
    for name in _C_FUNCTIONS:
        if name.startswith("Py"):
            llvm.add_symbol(name, cpython.symbol(name))
    compiled = library.load([packing], target.host())[packing]
    return NativePacker(cpython.builtin(compiled.addresses[packing], (*_KNOWN, compiled)))


class _Packing(NamedTuple):
    layout: torch_layout.TensorLayout
    name: str = "key"  # libraries are found by equality, and the machine is described by a layout too

    def emit(self) -> Code:
        return _PackFunction(self.layout).run()


class _Array:
    """Words on the stack. When it is full, the function gives up."""

    def __init__(self, code: _PackFunction, capacity: int) -> None:
        self._code, self._capacity = code, capacity
        self.start, self._count = code.stack(f"[{capacity} x i64]"), code.stack("i64")
        code.store("i64", 0, self._count)

    def count(self) -> str:
        return self._code.load("i64", self._count)

    def get(self, index: Index) -> str:
        return self._code.load("ptr", self._code.at(self.start, index, "i64"))

    def append(self, value: Index, kind: str = "i64") -> None:
        code, count = self._code, self.count()
        code.require(code.test("ult", count, self._capacity))
        code.store(kind, value, code.at(self.start, count, "i64"))
        code.store("i64", code.linear([(count, 1)], 1), self._count)


class _PackFunction(Function):
    """`pack(args, kwargs)`. It calls no Python code, so nothing can change the objects in its queue."""

    def __init__(self, layout: torch_layout.TensorLayout) -> None:
        super().__init__("ptr", "ptr %known, ptr %arguments, i64 %count")
        self.layout = layout
        self._queue, self._words = _Array(self, MAX_OBJECTS), _Array(self, MAX_WORDS)

    def run(self) -> Code:
        for offset in (0, 8):  # `args` and `kwargs`
            self._queue.append(self.load("ptr", "%arguments", offset), "ptr")
        before = self.block
        self.add("br label %visit")
        self.start("visit")
        self.add(f"%position = phi i64 [0, %{before}], [%following, %visited]")
        with self.scope():
            self._visit(self._queue.get("%position"))
        self.add("br label %visited")
        self.start("visited")
        self.add("%following = add i64 %position, 1")
        self.add(f"br i1 {self.test('ult', '%following', self._queue.count())}, label %visit, label %done")
        self.start("done")
        size = self.linear([(self._words.count(), 8)])
        self.add(f"ret ptr {self._c('PyBytes_FromStringAndSize', self._words.start, size)}")
        self.start("give_up")
        none = self._known_object(None)
        self._c("Py_IncRef", none)
        self.add(f"ret ptr {none}")
        return self.finish()

    def _visit(self, obj: str) -> None:
        cls = self.load("ptr", obj, TYPE)
        self._words.append(cls, "ptr")
        with self._case(self._is_one_of(cls, tuple)):
            self._sequence(obj, self.at(obj, TUPLE_ITEMS))
        with self._case(self._is_one_of(cls, *_BY_ADDRESS)):
            self._words.append(obj, "ptr")
        with self._case(self._is_one_of(cls, float)):
            self._words.append(self.load("i64", obj, cpython.FLOAT_VALUE))
        with self._case(self._is_one_of(cls, int)):
            self._int(obj)
        with self._case(self._is_one_of(cls, str)):
            self._str(obj)
        with self._case(self._is_one_of(cls, torch.device)):
            self._words.append(self._c("PyObject_Hash", obj))
        self._words.append(self._first_position(obj))
        with self._case(self._is_one_of(cls, torch.Tensor, torch.nn.Parameter)):
            self._tensor(self.load("ptr", obj, self.layout.impl))
        with self._case(self._is_one_of(cls, list)):
            self._sequence(obj, self.load("ptr", obj, LIST_ITEMS))
        with self._case(self._is_one_of(cls, dict)):
            self._dict(obj)
        for base in _BASES_BY_ADDRESS:
            with self._case(self._is_subclass(cls, base)):
                self._words.append(obj, "ptr")
        with self._case(self._is_subclass(cls, tuple)):
            self._sequence(obj, self.at(obj, TUPLE_ITEMS))

    def _first_position(self, obj: str) -> str:
        def compare(index: Index, first: list[str]) -> list[str]:
            position = self.linear([(index, -1)], "%position")  # backwards, so that the first one wins
            return [self.select(self.test("eq", self._queue.get(position), obj, "ptr"), position, first[0])]

        return self.loop(0, self.linear([("%position", 1)], 1), compare, [("i64", "%position")])[0]

    def _sequence(self, obj: str, items: str) -> None:
        count = self.load("i64", obj, SIZE)
        self._words.append(count)
        self._each(count, lambda i: self._queue.append(self.load("ptr", self.at(items, i, "ptr")), "ptr"))

    def _dict(self, obj: str) -> None:
        count, cursor = self.load("i64", obj, SIZE), self.stack("i64")
        key, value = self.stack("ptr"), self.stack("ptr")
        self._words.append(count)
        self.store("i64", 0, cursor)

        def next_item(_: Index) -> None:
            self._c("PyDict_Next", obj, cursor, key, value)
            for place in (key, value):
                self._queue.append(self.load("ptr", place), "ptr")

        self._each(count, next_item)

    def _int(self, obj: str) -> None:
        overflow = self.stack("i32")
        self._words.append(self._c("PyLong_AsLongLongAndOverflow", obj, overflow))
        self.require(self.test("eq", self.load("i32", overflow), 0, "i32"))

    def _str(self, obj: str) -> None:
        count = self._c("PyUnicode_GetLength", obj)
        self._words.append(count)

        def character(index: Index) -> None:
            self._words.append(self.pure(f"zext i32 {self._c('PyUnicode_ReadChar', obj, index)} to i64"))

        self._each(count, character)

    def _tensor(self, impl: str) -> None:
        layout, words = self.layout, self._words
        dispatch_keys = self.pure(f"and i64 {self.load('i64', impl, layout.keys)}, {layout.key_mask}")
        self.require(self.test("eq", dispatch_keys, layout.cpu_keys))  # a plain tensor on the CPU
        words.append(self.pure(f"zext i16 {self.load('i16', impl, layout.dtype)} to i64"))
        requires_grad = self.pure(f"trunc i8 {self._c('jitspec_requires_grad', impl)} to i1")
        words.append(self.either("i64", "0", requires_grad, self._grad_mode))
        rank = self.load("i64", impl, layout.rank)
        words.append(rank)
        for numbers in dimensions(self, impl, rank):  # type: ignore[arg-type]
            self._each(rank, functools.partial(self._copy_word, numbers))

    def _copy_word(self, start: str, index: Index) -> None:
        self._words.append(self.load("i64", self.at(start, index, "i64")))

    def _grad_mode(self) -> str:
        answer = self._c("PyObject_CallNoArgs", self._known_object(torch.is_grad_enabled))
        self._c("Py_DecRef", answer)
        return self.select(self.test("eq", answer, self._known_object(True), "ptr"), 1, 0)

    # Control

    def require(self, condition: str) -> None:
        passed = self.label()
        self.add(f"br i1 {condition}, label %{passed}, label %give_up")
        self.start(passed)

    @contextlib.contextmanager
    def _case(self, condition: str) -> Iterator[None]:
        """If the condition holds, the code inside is the last to run for this object."""
        with self.when(condition):
            yield
            self.add("br label %visited")
            self.start(self.label())  # never reached

    def _each(self, count: Index, body: Callable[[Index], None]) -> None:
        with self.when(self.test("sgt", count, 0)):
            self.loop(0, count, lambda index, _: body(index))

    def _known_object(self, obj: Any) -> str:
        return self.load("ptr", "%known", TUPLE_ITEMS + 8 * _KNOWN.index(obj))

    def _is_one_of(self, cls: str, *classes: type) -> str:
        tests = [self.test("eq", cls, self._known_object(other), "ptr") for other in classes]
        return functools.reduce(lambda a, b: self.pure(f"or i1 {a}, {b}"), tests)

    def _is_subclass(self, cls: str, base: type) -> str:
        return self.test("ne", self._c("PyType_IsSubtype", cls, self._known_object(base)), 0, "i32")

    def _c(self, name: str, *args: Index) -> str:
        result, *parameters = _C_FUNCTIONS[name].split()
        return self.call(result, name, *zip(parameters, map(str, args), strict=True))
