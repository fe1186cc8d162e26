"""Writes a program for the machine: registers, objects and calls."""

from __future__ import annotations

import array
from collections.abc import Callable
from typing import Any

import torch

from ....core import ir, paths, tensor_spec
from ....core.ir import Node, Value
from ....host import cpython, torch_layout, torch_private
from ....runtime import undo
from ...replay import callable_for
from ..machine import ANY, HEADER, OPCODES, entry_point


class Assembler:
    def __init__(self) -> None:
        self.words = [0] * len(HEADER)
        self.call_arguments = [1, 3]  # `args` and `kwargs`, in the first two registers
        # The object word of each path and value.
        self.objects: dict[Any, int] = dict(zip((paths.ARGS, paths.KWARGS), self.call_arguments, strict=True))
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
            self.address(undo.is_failure),
        )
        address, library = entry_point()
        return cpython.builtin(address, (bytearray(array.array("q", self.words)), self.kept, library))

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

    def _unpack(self, results: Any, word: int) -> None:
        if ir.values_in(results):
            sequence = self.call(tuple, [word])
            self.emit("field_is", sequence, cpython.SIZE, len(results))
            for index, part in enumerate(results):
                if type(part) is Value:
                    self.objects[part] = self.produce("item", sequence, index, False)
                elif part is not None:
                    self._unpack(part, self.produce("item", sequence, index, False))
            self.emit("drop", sequence // 2)
        self.emit("drop", word // 2)

    def description(self, word: int, tensor: tensor_spec.TensorSpec, exact: bool) -> list[int]:
        """Unless `exact`, a tensor and a parameter pass for each other, as they do in a kernel."""
        types = (tensor.type, tensor.type) if exact else (torch.Tensor, torch.nn.Parameter)
        pairs = zip(tensor.shape, tensor.strides, strict=True)
        dims = [number for size, stride in pairs for number in (size, ANY if size == 1 else stride)]
        return [
            word,
            *map(self.address, types),
            torch_layout.dtype_code(tensor.dtype),
            len(tensor.shape),
            *dims,
        ]
