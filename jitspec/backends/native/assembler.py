"""Writes a program for the machine: registers, objects, calls, and the instructions for guards."""

from __future__ import annotations

import array
import collections
import ctypes
import struct
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ... import _cpython, _torch, guards, ir, spec
from ...guards import MISSING, Guard, Path
from ...ir import Assumptions, Node, Value
from ..replay import callable_for
from .machine import ANY, HEADER, OPCODES, entry_point

_SIZED = (tuple, list, dict)  # these keep their length at the same offset


class Assembler:
    def __init__(self) -> None:
        self.words = [0] * len(HEADER)
        self.call_arguments = [1, 3]  # `args` and `kwargs`, in the first two registers
        # The object word of each path and value.
        self.objects: dict[Any, int] = dict(
            zip((guards.ARGS, guards.KWARGS), self.call_arguments, strict=True)
        )
        self.register_count, self.slot_count, self.most_arguments = 2, 2, 0
        self.kept: list[Any] = []  # every object whose address is in the program
        self.make: Callable[[Value], None] | None = None  # called for a value that has no register yet
        self._handlers: list[tuple[list[int], Callable[[], None]]] = []

    def emit(self, name: str, *words: int) -> None:
        self.words.append(OPCODES[name])
        self.words += words

    def address(self, obj: Any) -> int:
        self.kept.append(obj)
        return id(obj)

    def slot(self) -> int:
        self.slot_count += 1
        return self.slot_count - 1

    def produce(self, name: str, *words: int) -> int:
        """Emit an instruction that fills a new register. Returns the register's object word."""
        self.emit(name, self.register_count, *words)
        self.register_count += 1
        return 2 * self.register_count - 1

    def handler(self, body: Callable[[], None]) -> Callable[[], None]:
        """A function that makes later failed checks run `body`, which is assembled at the end."""
        uses: list[int] = []
        self._handlers.append((uses, body))

        def select() -> None:
            self.emit("on_failure", 0)
            uses.append(len(self.words) - 1)

        return select

    def finish(self, scratch_bytes: int) -> Callable[..., Any]:
        for uses, body in self._handlers:
            for use in uses:
                self.words[use] = len(self.words)
            body()
        slots = 8 * self.register_count
        arguments = slots + 8 * self.slot_count
        scratch = arguments + 8 * self.most_arguments
        scratch += -scratch % 64
        size = scratch + scratch_bytes + -scratch_bytes % 64
        self.words[: len(HEADER)] = (
            self.register_count,
            size,
            slots,
            arguments,
            scratch,
            self.address(Exception),
        )
        address, library = entry_point()
        return _cpython.builtin(address, (bytearray(array.array("q", self.words)), self.kept, library))

    # Calls

    def operand(self, operand: Any) -> int:
        if type(operand) is Value:
            if operand not in self.objects and self.make:
                self.make(operand)
            return self.objects[operand]
        if type(operand) not in (tuple, list) or not ir.values_in(operand):
            return self.address(operand)
        packed = self.produce("pack", len(operand), *[self.operand(item) for item in operand])
        return packed if type(operand) is tuple else self.call(list, [packed])

    def call(
        self, function: Any, words: list[int], keywords: tuple[str, ...] = (), may_fail: bool = False
    ) -> int:
        self.most_arguments = max(self.most_arguments, len(words))
        names = self.address(keywords) if keywords else 0
        return self.produce(
            "call", self.address(function), may_fail, names, len(words) - len(keywords), len(words), *words
        )

    def node(self, node: Node, function: Any = None) -> None:
        is_operator = isinstance(node.op, _torch.Operator)  # these take a tuple for a list
        words = [
            self.operand(tuple(a) if is_operator and type(a) is list else a)
            for a in (*node.args, *node.kwargs.values())
        ]
        result = self.call(function or callable_for(node), words, tuple(node.kwargs), node.may_fail)
        if type(node.results) is Value:
            self.objects[node.results] = result
        else:
            self._unpack(node.results, result)

    def _unpack(self, results: Any, word: int) -> None:
        if ir.values_in(results):
            sequence = self.call(tuple, [word])
            self.emit("field_is", sequence, _cpython.SIZE, len(results))
            for index, part in enumerate(results):
                if type(part) is Value:
                    self.objects[part] = self.produce("item", sequence, index, False)
                elif part is not None:
                    self._unpack(part, self.produce("item", sequence, index, False))
            self.emit("drop", sequence // 2)
        self.emit("drop", word // 2)

    def description(self, word: int, tensor: spec.TensorSpec, exact: bool) -> list[int]:
        """Unless `exact`, it leaves open what makes no difference to a kernel."""
        types = (tensor.type, tensor.type) if exact else (torch.Tensor, torch.nn.Parameter)
        pairs = zip(tensor.shape, tensor.strides, strict=True)
        dims = [number for size, stride in pairs for number in (size, stride if exact or size != 1 else ANY)]
        return [word, *map(self.address, types), _torch.dtype_code(tensor.dtype), len(tensor.shape), *dims]

    # Guards

    def path(self, path: Path) -> int:
        if path not in self.objects:
            self.objects[path] = self._fetch(path)
        return self.objects[path]

    def _lookup(self, path: Path) -> list[int]:
        assert path.parent is not None
        return [self.path(path.parent), self.address(path.extra[0]), self.address(MISSING), -1, 0]

    def _fetch(self, path: Path) -> int:
        getter, extra = path.getter, path.extra
        if getter is guards.itself:
            return self.address(extra[0])
        if getter is dict.get:
            return self.produce("key", *self._lookup(path))
        parents = [] if path.parent is None else [self.path(path.parent)]
        if getter is guards.instance_dict:
            return self.produce("attributes", *parents)
        if getter is tuple.__getitem__ or getter is list.__getitem__:
            return self.produce("item", *parents, extra[0], getter is list.__getitem__)
        if getter is guards.read_field and (offset := _cpython.field_offset(*extra)) is not None:
            return self.produce(
                "field", *parents, offset, self.address(None if extra[0] is types.FunctionType else MISSING)
            )
        return self.call(getter, parents + [self.address(item) for item in extra], may_fail=True)

    def assumptions(self, assumptions: Assumptions, needed: Iterable[Path] = ()) -> None:
        for check in assumptions.classes:
            self.emit(
                "class",
                ctypes.addressof(check.version),
                ctypes.addressof(check.checked),
                self.address(check.holds),
            )
        by_path = collections.defaultdict(list)
        for guard in assumptions.guards:
            by_path[guard.path].append(guard)
        others = [guard.expected for guard in assumptions.guards if guard.test is guards.SAME]
        used = {*needed, *assumptions.distinct, *others}
        for path in [*used, *by_path]:
            while (path := path.parent) is not None:  # type: ignore[assignment]
                used.add(path)
        done: set[Path] = set()
        for guard in assumptions.guards:
            group = by_path[guard.path]
            if (
                guard.path not in done
                and guard.path not in used
                and self._without_register(guard.path, group)
            ):
                done.add(guard.path)
            elif guard.path not in done:
                self._guard(guard, group[0], assumptions.grad)
        if len(assumptions.distinct) > 1:
            objects = [self.path(path) for path in assumptions.distinct]
            size = 1 << (4 * len(objects)).bit_length()
            self.emit("distinct", len(objects), size - 1, 0, *objects, *[0] * (2 * size))

    def _without_register(self, path: Path, group: list[Guard]) -> bool:
        """Most guards are of a few forms that one instruction can both fetch and check."""
        tests, expected = [guard.test for guard in group], group[0].expected
        is_identity = tests == [guards.IS]
        if path.getter is dict.get and is_identity:
            self.emit("key_is", self.address(expected), *self._lookup(path))
        elif (
            path.getter is dict.get
            and tests == [guards.TYPE, guards.LENGTH]
            and group[1].expected == 0
            and issubclass(expected, _SIZED)
        ):
            self.emit("key_is_empty", self.address(expected), *self._lookup(path))
        elif (
            path.parent
            and path.getter is guards.read_field
            and is_identity
            and expected not in (None, MISSING)
            and (offset := _cpython.field_offset(*path.extra))
        ):
            self.emit("field_is", self.path(path.parent), offset, self.address(expected))
        elif (
            path.parent is None
            and not path.extra
            and (is_identity or (type(expected) is int and 0 <= expected < 256))
            and (entry := _cpython.c_entry(path.getter))
        ):
            self.emit("setting", *entry, self.address(expected))
        else:
            return False
        return True

    def _guard(self, guard: Guard, first: Guard, grad: bool) -> None:
        """`first` is the first guard on the same path, which tells the object's type."""
        obj, test, expected = self.path(guard.path), guard.test, guard.expected
        cls = (
            first.expected
            if first.test is guards.TYPE
            else {guards.ARGS: tuple, guards.KWARGS: dict}.get(guard.path)
        )
        if cls is None and test in (guards.LENGTH, guards.KEYS):
            cls = type(guard.path.extra[0]) if guard.path.getter is guards.itself else object
        if test is guards.IS or test is guards.SAME:
            self.emit("is", obj, self.path(expected) if test is guards.SAME else self.address(expected))
        elif test is guards.TYPE:
            self.emit("field_is", obj, _cpython.TYPE, self.address(expected))
        elif test is guards.LENGTH and issubclass(cls, _SIZED):
            self.emit("field_is", obj, _cpython.SIZE, expected)
        elif test is guards.KEYS and cls is dict:
            self.emit("keys", obj, self.address(guard.accepts), len(expected), *map(self.address, expected))
        elif test is guards.EQUALS and type(expected) in (int, str):
            self.emit("equals", obj, self.address(expected))
        elif test is guards.EQUALS and type(expected) is float and expected == expected:
            self.emit("field_is", obj, _cpython.TYPE, self.address(float))
            self.emit("field_is", obj, _cpython.FLOAT_VALUE, *struct.unpack("q", struct.pack("d", expected)))
        elif test is spec.TENSOR and expected.is_plain and expected.device.type == "cpu":
            self.emit(
                "tensor", expected.requires_grad if grad else -1, *self.description(obj, expected, True)
            )
        else:
            self.emit(
                "accepts",
                obj,
                self.address(expected) if test is guards.EQUALS else 0,
                self.address(guard.accepts),
            )
