"""Writes a kernel as ordinary imperative code, with variables, arrays, loops and branches.

    total = code.variable(0)
    for i in code.range(0, count):      # Python runs the body once, to write it
        with code.only_if(keys[i] < limit):
            total.set(total + 1)

LLVM's optimiser does not run on kernels, so variables become phi nodes here.
"""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..text import Index
from ..vectors import FAILED, Kernel, stored_type

_FLOAT_OPS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "sdiv": "fdiv"}
_FLOAT_TESTS = {"slt": "olt", "sle": "ole", "eq": "oeq"}
_SUFFIXES = {"float": "f32", "double": "f64"}


def _type(dtype: torch.dtype, lanes: int) -> str:
    scalar = "i1" if dtype is torch.bool else stored_type(dtype)
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _binary(op: str, swap: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        a, b = self.code.alike(other, self) if swap else self.code.alike(self, other)
        is_float = a.dtype.is_floating_point
        if op in _FLOAT_TESTS:
            test = f"fcmp {_FLOAT_TESTS[op]}" if is_float else f"icmp {op}"
            return a.result(f"{test} {a}, {b.name}", torch.bool)
        return a.result(f"{_FLOAT_OPS[op] if is_float else op} {a}, {b.name}")

    return method


class Value:
    """A scalar, or a vector if it has several lanes. Integers are signed."""

    def __init__(self, code: Procedure, name: str, dtype: torch.dtype, lanes: int = 1) -> None:
        self.code, self.name, self.dtype, self.lanes = code, name, dtype, lanes

    @property
    def type(self) -> str:
        return _type(self.dtype, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value has no truth value before the kernel runs")

    def result(self, instruction: str, dtype: torch.dtype | None = None, lanes: int | None = None) -> Value:
        return Value(self.code, self.code.pure(instruction), dtype or self.dtype, lanes or self.lanes)

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("sdiv"), _binary("sdiv", swap=True)
    __and__, __or__, __rshift__ = _binary("and"), _binary("or"), _binary("ashr")
    __lt__, __gt__ = _binary("slt"), _binary("slt", swap=True)
    __le__, __ge__ = _binary("sle"), _binary("sle", swap=True)
    eq = _binary("eq")

    def __invert__(self) -> Value:
        return self.result(f"xor {self}, {self.code.alike(self, -1)[1].name}")

    def __neg__(self) -> Value:
        return self.result(f"fneg {self}")

    def __abs__(self) -> Value:
        return self.intrinsic("fabs")

    def intrinsic(self, name: str, *others: Any) -> Value:
        """One of LLVM's, whose arguments and result have one type."""
        args = self.code.alike(self, *others)
        return args[0]._call(name, args, args[0].lanes)

    def reduce(self, op: str) -> Value:
        return self._call(f"vector.reduce.{op}", [self], lanes=1)

    def _call(self, name: str, args: list[Value], lanes: int) -> Value:
        scalar = _type(self.dtype, 1)
        suffix = (f"v{self.lanes}" if self.lanes > 1 else "") + _SUFFIXES.get(scalar, scalar)
        typed = [(arg.type, arg.name) for arg in args]
        result = self.code.call(_type(self.dtype, lanes), f"llvm.{name}.{suffix}", *typed, pure=True)
        return Value(self.code, result, self.dtype, lanes)

    def to(self, dtype: torch.dtype) -> Value:
        """Between floats, from an integer to a float, or from an integer or a flag to an integer."""
        if dtype is self.dtype:
            return self
        if dtype.is_floating_point and not self.dtype.is_floating_point:
            op = "sitofp"
        elif dtype.is_floating_point:
            op = "fpext" if dtype.itemsize > self.dtype.itemsize else "fptrunc"
        elif self.dtype is torch.bool:
            op = "zext"
        else:
            op = "sext" if dtype.itemsize > self.dtype.itemsize else "trunc"
        return self.result(f"{op} {self} to {_type(dtype, self.lanes)}", dtype)

    def spread(self, lanes: int) -> Value:
        if self.lanes == lanes:
            return self
        kind = _type(self.dtype, lanes)
        first = self.code.pure(f"insertelement {kind} poison, {self}, i32 0")
        zeros = f"<{lanes} x i32> zeroinitializer"
        return self.result(f"shufflevector {kind} {first}, {kind} poison, {zeros}", lanes=lanes)

    def lane(self, number: int) -> Value:
        return self if self.lanes == 1 else self.result(f"extractelement {self}, i32 {number}", lanes=1)

    def reversed(self) -> Value:
        picks = ", ".join(f"i32 {lane}" for lane in reversed(range(self.lanes)))
        return self.result(f"shufflevector {self}, {self.type} poison, <{self.lanes} x i32> <{picks}>")

    def bits(self) -> Value:
        """Flags as an integer, with the first lane in the lowest bit."""
        packed = self.code.pure(f"bitcast {self} to i{self.lanes}")
        return self.result(f"zext i{self.lanes} {packed} to i64", torch.int64, 1)

    def any(self) -> Value:
        return self if self.lanes == 1 else ~self.bits().eq(0)


Integer = Value | int


class Variable(Value):
    """It always stands for its latest value. `now` gives one that stays."""

    @property
    def now(self) -> Value:
        return Value(self.code, self.name, self.dtype, self.lanes)

    def set(self, value: Value | float) -> None:
        self.name = self.code.alike(self, value)[1].name


class Array:
    """Memory in which each element has `lanes` lanes."""

    def __init__(self, code: Procedure, pointer: str, dtype: torch.dtype, lanes: int = 1) -> None:
        self.code, self.pointer, self.dtype, self.lanes = code, pointer, dtype, lanes

    def _address(self, index: Integer) -> str:
        position = index.to(torch.int64).name if isinstance(index, Value) else index
        return self.code.at(self.pointer, position, _type(self.dtype, self.lanes))

    def after(self, count: Integer) -> Array:
        return Array(self.code, self._address(count), self.dtype, self.lanes)

    def __getitem__(self, index: Integer) -> Value:
        return self.load(index, self.lanes)

    def __setitem__(self, index: Integer, value: Value | float) -> None:
        self.store(index, self.code.value(value, self.dtype).to(self.dtype).spread(self.lanes))

    def load(self, index: Integer, lanes: int) -> Value:
        name = self.code.do(f"load {_type(self.dtype, lanes)}, ptr {self._address(index)}, align 1")
        return Value(self.code, name, self.dtype, lanes)

    def store(self, index: Integer, value: Value) -> None:
        self.code.add(f"store {value}, ptr {self._address(index)}, align 1")


class Procedure(Kernel):
    def __init__(self, operands: int, sizes: int) -> None:
        super().__init__(operands, sizes=sizes)
        self.unrolls = False  # whether `range` writes out loops of a fixed length
        self._variables: list[Variable] = []

    # Values

    def value(self, number: Value | float, dtype: torch.dtype = torch.int64) -> Value:
        if isinstance(number, Value):
            return number
        if dtype.is_floating_point:
            return Value(self, f"0x{struct.pack('>d', number).hex()}", dtype)
        return Value(self, str(int(number)), dtype)

    def size(self, index: Index) -> Integer:
        index = self.integer(index)
        return index if isinstance(index, int) else Value(self, index, torch.int64)

    def alike(self, *operands: Value | float) -> list[Value]:
        """The operands, with numbers in the dtype of the values, and scalars spread over their lanes."""
        dtype = next((x.dtype for x in operands if isinstance(x, Value)), torch.int64)
        values = [self.value(x, dtype) for x in operands]
        lanes = max(value.lanes for value in values)
        return [value.spread(lanes) for value in values]

    def vector(self, parts: list[Value]) -> Value:
        if len(parts) == 1:
            return parts[0]
        whole = Value(self, "poison", parts[0].dtype, len(parts))
        for number, part in enumerate(parts):
            whole = whole.result(f"insertelement {whole}, {part}, i32 {number}")
        return whole

    def positions(self, start: Integer, lanes: int) -> Value:
        """`start`, `start + 1` and so on, as int32."""
        steps = Value(self, f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", torch.int32, lanes)
        return steps + self.value(start).to(torch.int32)

    def where(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        a, b = self.alike(a, b)
        lanes = max(a.lanes, condition.lanes)
        return a.result(f"select {condition}, {a.spread(lanes)}, {b.spread(lanes)}", lanes=lanes)

    def variable(self, initial: Value | int, lanes: int = 1) -> Variable:
        value = self.value(initial)
        value = value.spread(max(lanes, value.lanes))
        self._variables.append(Variable(self, value.name, value.dtype, value.lanes))
        return self._variables[-1]

    def array(self, dtype: torch.dtype, count: int, lanes: int = 1) -> Array:
        return Array(self, self.stack(f"[{count} x {_type(dtype, lanes)}]"), dtype, lanes)

    # Control

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        count = len(self._variables)
        with super().scope():
            yield
        del self._variables[count:]

    @contextlib.contextmanager
    def only_if(self, condition: Value | bool, rarely: bool = False) -> Iterator[None]:
        before, old = self.block, [variable.name for variable in self._variables]
        with self.when(self.value(condition, torch.bool).name, rarely):
            yield
            inside = self.block
        for variable, name in zip(self._variables, old, strict=True):
            if variable.name != name:
                choices = f"[{name}, %{before}], [{variable.name}, %{inside}]"
                variable.name = self.do(f"phi {variable.type} {choices}")

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        before, (head, body, latch, after) = self.block, (self.label() for _ in range(4))
        self.add(f"br label %{head}")
        self.start(head)
        for number, variable in enumerate(self._variables):
            choices = f"[{variable.name}, %{before}], [%{latch}.{number}, %{latch}]"
            variable.name = self.do(f"phi {variable.type} {choices}")
        at_head = [variable.name for variable in self._variables]
        self.add(f"br {condition()}, label %{body}, label %{after}")
        self.start(body)
        with self.scope():
            yield
        self.add(f"br label %{latch}")
        self.start(latch)
        for number, (variable, name) in enumerate(zip(self._variables, at_head, strict=True)):
            self.add(f"%{latch}.{number} = bitcast {variable} to {variable.type}")  # names it for the phi
            variable.name = name
        self.add(f"br label %{head}")
        self.start(after)

    def range(self, start: Integer, stop: Integer, step: int = 1) -> Iterator[Integer]:
        if isinstance(start, int) and isinstance(stop, int) and (self.unrolls or stop - start <= step):
            yield from range(start, stop, step)
            return
        index = self.variable(start)
        with self.repeat_while(lambda: index < stop):
            yield index.now
            index.set(index + step)
        self._variables.remove(index)

    def fail_if(self, condition: Value) -> None:
        """Abandon the hit, once this kernel has ended, if the condition holds in any lane."""
        with self.only_if(condition.any(), rarely=True):
            self.store("i64", 1, "%context", FAILED)
