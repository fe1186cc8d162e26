"""Writes a table for the machine: registers, objects and calls."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable
from typing import Any

from ....core import ir, paths, sizes, tensor_spec
from ....core.ir import Node, Value
from ....core.sizes import Condition, Size
from ....host import cpython, torch_layout, torch_private
from ....runtime import undo, write_back
from ...replay import callable_for
from ..machine import ALIGNMENT, ANY, INSTRUCTIONS, ONE, OPCODES, REGISTER_GROUP, Header, Table, entry_point
from ..machine.fields import object_word, register_of
from .sizing import Sizing

LATER = 0  # stands for a position until `point_here` fills it in
_GRADIENT = cpython.accessors(vars(torch_private.TensorBase).get("grad"))


class Assembler:
    def __init__(self) -> None:
        self.words = [0] * len(Header._fields)
        self.call_arguments = [object_word(0), object_word(1)]  # `args` and `kwargs`
        # The object word of each path and value.
        self.objects: dict[Any, int] = dict(zip((paths.ARGS, paths.KWARGS), self.call_arguments, strict=True))
        self.register_count = len(self.call_arguments)
        self.slot_count = ONE + 1  # the machine fills the slots up to that one
        self.most_arguments = 0
        self.kept: list[Any] = []  # every object whose address is in the program
        self.make: Callable[[Value], None] | None = None  # called for a value that has no register yet
        self.sizing = Sizing(self)
        self._handlers: list[tuple[list[int], Callable[[], object]]] = []

    @property
    def position(self) -> int:
        """Where the next instruction goes."""
        return len(self.words)

    def emit(self, name: str, *operands: Any) -> int:
        """Add an instruction, given its fields in the order that it declares them. Returns its position."""
        opcode, position = OPCODES[name], len(self.words)
        self.words.append(opcode)
        self.words += INSTRUCTIONS[opcode].encode(operands)
        return position

    def point_here(self, position: int, field: str) -> None:
        """Make a field of the earlier instruction at `position` refer to the next instruction."""
        self.words[position + INSTRUCTIONS[self.words[position]].offsets[field]] = len(self.words)

    def address(self, obj: Any) -> int:
        self.kept.append(obj)
        return id(obj)

    def slot(self, count: int = 1) -> int:
        """The first of some new slots."""
        self.slot_count += count
        return self.slot_count - count

    def register(self) -> int:
        """The object word of a new register."""
        self.register_count += 1
        return object_word(self.register_count - 1)

    def produce(self, name: str, *operands: Any) -> int:
        """Emit an instruction that fills a new register. Returns the register's object word."""
        self.emit(name, self.register_count, *operands)
        return self.register()

    def unbox(self, value: Value) -> int:
        """A new slot with the value of a Python int."""
        slot = self.slot()
        self.emit("unbox", slot, self.operand(value), self.address(int))
        return slot

    def drop(self, word: int) -> None:
        self.emit("drop", register_of(word))

    def handler(self, body: Callable[[], object]) -> Callable[[], None]:
        """A function that makes later failed checks run `body`, which is assembled at the end."""
        uses: list[int] = []
        self._handlers.append((uses, body))

        def select() -> None:
            uses.append(self.emit("on_failure", LATER))

        return select

    def finish(self, scratch_bytes: int, conditions: Iterable[Condition] = ()) -> Callable[..., Any]:
        """The table checks `conditions`, which are read last, since assembling a handler may add to them."""
        for uses, body in self._handlers:
            for use in uses:
                self.point_here(use, "to")
            body()
        self.sizing.finish(conditions)
        registers = self.register_count + -self.register_count % REGISTER_GROUP
        slots = 8 * registers
        arguments = slots + 8 * self.slot_count
        scratch = arguments + 8 * self.most_arguments
        scratch += -scratch % ALIGNMENT
        size = scratch + scratch_bytes + -scratch_bytes % ALIGNMENT
        self.words[: len(Header._fields)] = Header(
            registers=registers,
            size=size,
            slots_offset=slots,
            arguments_offset=arguments,
            scratch_offset=scratch,
            is_failure=self.address(undo.is_failure),
        )
        address, library = entry_point()
        return cpython.builtin(address, Table(bytearray(array.array("q", self.words)), self.kept, library))

    # Calls

    def operand(self, operand: Any) -> int:
        if type(operand) is Value:
            if operand not in self.objects and operand.integer is not None:
                return self.sizing.boxed(operand.integer)
            if operand not in self.objects and self.make:
                self.make(operand)
            return self.objects[operand]
        if type(operand) is Size:
            return self.sizing.boxed(operand)
        if type(operand) not in (tuple, list):
            return self.address(operand)
        has_sizes = bool(self.sizing.variables) and sizes.is_symbolic(operand)
        if has_sizes and all(type(item) in (int, Size) for item in operand):
            packed = self.sizing.packed(tuple(operand))
        elif has_sizes or ir.values_in(operand):
            packed = self.produce("pack", [self.operand(item) for item in operand])
        else:
            return self.address(operand)
        return packed if type(operand) is tuple else self.call(list, [packed])

    def call(
        self, function: Any, words: list[int], keywords: tuple[str, ...] = (), may_fail: bool = False
    ) -> int:
        self.most_arguments = max(self.most_arguments, len(words))
        names = self.address(keywords) if keywords else 0
        return self.produce(
            "call", self.address(function), may_fail, names, len(words) - len(keywords), words
        )

    def node(self, node: Node, function: Any = None) -> None:
        if node.op is ir.integer:
            self.objects[node.results] = self.operand(node.args[0])
            return
        is_operator = isinstance(node.op, torch_private.Operator)  # these take a tuple for a list
        words = [
            self.operand(tuple(a) if is_operator and type(a) is list else a)
            for a in (*node.args, *node.kwargs.values())
        ]
        result = self.call(function or callable_for(node), words, tuple(node.kwargs), node.may_fail)
        if type(node.results) is Value:
            self.objects[node.results] = result
        else:
            self._unpack(node.results, result)

    def write(self, node: Node) -> None:
        """A node of the epilogue. The most common ones skip the wrappers around their C functions."""
        if node.op is dict.__setitem__:
            self.emit("c_set", cpython.symbol("PyDict_SetItem"), *map(self.operand, node.args))
        elif node.op is write_back.set_gradient and _GRADIENT and not _GRADIENT.closure:
            self.emit("c_set", _GRADIENT.set, *map(self.operand, node.args), 0)
        else:
            self.node(node)

    def _unpack(self, results: Any, word: int) -> None:
        if ir.values_in(results):
            sequence = self.call(tuple, [word])
            self.emit("field_is", sequence, cpython.SIZE, len(results))
            for index, part in enumerate(results):
                if type(part) is Value:
                    self.objects[part] = self.produce("item", sequence, index, False)
                elif part is not None:
                    self._unpack(part, self.produce("item", sequence, index, False))
            self.drop(sequence)
        self.drop(word)

    def dims(self, tensor: tensor_spec.TensorSpec) -> list[tuple[int, int]]:
        word, pairs = self.sizing.word, zip(tensor.shape, tensor.strides, strict=True)
        return [(word(n), ANY if type(n) is not Size and n == 1 else word(stride)) for n, stride in pairs]

    def check_tensor(
        self,
        word: int,
        spec: tensor_spec.TensorSpec,
        dims: list[tuple[int, int]],
        types: tuple[type, type],
        requires_grad: int = ANY,
    ) -> None:
        dtype = torch_layout.dtype_code(spec.dtype)
        self.emit("tensor", requires_grad, word, *map(self.address, types), dtype, dims)
