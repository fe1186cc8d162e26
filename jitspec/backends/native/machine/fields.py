"""How an instruction declares its fields. The word offsets, the encoding and the listing follow from that.

In the table, an instruction is its opcode, a word for each plain field, the length of each array, and then
the records of each array.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .core import Emitter


class Word(enum.Enum):
    """What a word holds."""

    REGISTER = enum.auto()  # the number of a register
    OBJECT = enum.auto()  # a Python object: its address, or `object_word(register)`
    ADDRESS = enum.auto()  # the address of a Python object, or of C code or data
    SLOT = enum.auto()  # the number of a slot
    POSITION = enum.auto()  # of an instruction in the table
    NUMBER = enum.auto()
    INTEGER = enum.auto()  # a number that is not negative, or `slot_word(slot)` for the number in a slot
    RELATION = enum.auto()  # one of `RELATIONS`
    BITS = enum.auto()  # of a float32, a float64 or an integer
    FLAG = enum.auto()
    CACHE = enum.auto()  # the instruction keeps something here from one call to the next


REGISTER, OBJECT, ADDRESS, SLOT, POSITION, NUMBER, INTEGER, RELATION, BITS, FLAG, CACHE = Word
# A bit for each order that passes: less, equal and greater, from the lowest bit up.
RELATIONS = {"==": 0b010, "!=": 0b101, ">=": 0b110}


def object_word(register: int) -> int:
    """It is odd, which no object's address is."""
    return 2 * register + 1


def register_of(word: int) -> int:
    return word // 2


def slot_word(slot: int) -> int:
    """It is negative. The same function turns it back."""
    return ~slot


class Array:
    """Any number of records, each with these fields."""

    def __init__(self, **fields: Word) -> None:
        self.fields = fields


class Instruction:
    """`emit` writes the machine's code for it. Unless that code jumps, the next instruction follows."""

    def __init__(self, emit: Callable[[Emitter], None], fields: dict[str, Word | Array]) -> None:
        self.name, self.emit = emit.__name__.rstrip("_"), emit
        self.plain = {name: kind for name, kind in fields.items() if isinstance(kind, Word)}
        self.arrays = {name: array for name, array in fields.items() if isinstance(array, Array)}
        assert list(fields) == [*self.plain, *self.arrays], "arrays come last"
        # The opcode is word 0. An array's name stands for the word that holds its length.
        self.offsets = {name: offset for offset, name in enumerate(fields, 1)}

    def encode(self, operands: Sequence[Any]) -> Sequence[int]:
        """The words after the opcode. An array is a list of tuples, or of numbers if it has one field."""
        if len(operands) != len(self.offsets):
            raise TypeError(f"`{self.name}` takes ({', '.join(self.offsets)}), but was given {operands}")
        if not self.arrays:
            return operands
        plain, arrays = operands[: len(self.plain)], operands[len(self.plain) :]
        words = [*plain, *map(len, arrays)]
        for array, records in zip(self.arrays.values(), arrays, strict=True):
            if len(array.fields) == 1:
                words += records
                continue
            for record in records:
                if len(record) != len(array.fields):
                    raise TypeError(
                        f"`{self.name}` takes records of ({', '.join(array.fields)}), not {record}"
                    )
                words += record
        return words


def instruction(**fields: Word | Array) -> Callable[[Callable[[Emitter], None]], Instruction]:
    return lambda emit: Instruction(emit, fields)
