"""Prints a table of instructions. Registers are r0, r1... and slots s0, s1..."""

from __future__ import annotations

import functools
import struct
import types
from collections.abc import Iterator
from typing import Any

from ....core.constants import Marker, show
from ....core.sizes import Variable
from ....host import torch_private
from ..codegen.library import Library
from . import INSTRUCTIONS, Header, Table
from .core import ONE, SCRATCH
from .fields import RELATIONS, Instruction, Word, register_of, slot_word
from .kernels import ANY

_ROUTINES = (types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)


def disassemble(
    table: Table, variables: dict[Variable, int], libraries: list[Library], kernel_notes: list[str]
) -> str:
    """One line for each instruction. `kernel_notes` has a comment for each `kernel` in turn.

    `variables` has the `slot_word` of each.
    """
    names = {id(obj): _describe(obj) for obj in table.kept}
    for number, library in enumerate(libraries):
        names.update(
            {address: f"module{number}@f{i}" for i, address in enumerate(library.addresses.values())}
        )
    notes, words = iter(kernel_notes), memoryview(table.words).cast("q").tolist()
    lines = [f"# r0 is args and r1 is kwargs. s{SCRATCH} is the scratch memory, and s{ONE} holds 1."]
    lines += [f"# s{slot_word(word)} holds {variable}." for variable, word in variables.items()]
    for position, instruction, fields in decode(words):
        shown = [f"{name}={_word(kind, fields[name], names)}" for name, kind in _shown(instruction.plain)]
        for name, array in instruction.arrays.items():
            if columns := _shown(array.fields):
                records = [
                    " ".join(_word(kind, record[column], names) for column, kind in columns)
                    for record in fields[name]
                ]
                shown.append(f"{name}=[{', '.join(records)}]")
        note = next(notes, "") if instruction.name == "kernel" else ""
        lines.append(
            f"{position:5}  {instruction.name} {' '.join(shown)}".rstrip() + (note and f"   # {note}")
        )
    return "\n".join(lines)


def decode(words: list[int]) -> Iterator[tuple[int, Instruction, dict[str, Any]]]:
    """Each instruction with its position and its fields. An array is a list of dicts."""
    position = len(Header._fields)
    while position < len(words):
        instruction = INSTRUCTIONS[words[position]]
        fields: dict[str, Any] = {name: words[position + at] for name, at in instruction.offsets.items()}
        end = position + 1 + len(fields)
        for name, array in instruction.arrays.items():
            width = len(array.fields)
            starts = range(end, end + width * fields[name], width)
            fields[name] = [dict(zip(array.fields, words[at : at + width], strict=True)) for at in starts]
            end += width * len(starts)
        yield position, instruction, fields
        position = end


def _shown(fields: dict[str, Word]) -> list[tuple[str, Word]]:
    return [(name, kind) for name, kind in fields.items() if kind is not Word.CACHE]


def _word(kind: Word, word: int, names: dict[int, str]) -> str:
    if kind is Word.REGISTER:
        return f"r{word}"
    if kind is Word.OBJECT and word % 2:
        return f"r{register_of(word)}"
    if kind is Word.SLOT:
        return f"s{word}"
    if kind is Word.INTEGER and word != ANY:
        return f"s{slot_word(word)}" if word < 0 else str(word)
    if kind is Word.RELATION:
        return next(text for text, bits in RELATIONS.items() if bits == word)
    if kind is Word.FLAG:
        return str(bool(word))
    if kind is Word.BITS:
        return _bits(word)
    if word in names:  # a number may be an address too, as for `field_is`
        return names[word]
    return hex(word) if word and kind in (Word.OBJECT, Word.ADDRESS) else str(word)


def _bits(word: int) -> str:
    """Only the kernel knows the type, so add the float that the word would be unless it is denormal."""
    if abs(word) >= 1 << 52:
        return f"{word:#x} (as f64 {struct.unpack('d', struct.pack('q', word))[0]})"
    if 1 << 23 <= word < 1 << 32:
        return f"{word:#x} (as f32 {struct.unpack('f', struct.pack('I', word))[0]:.8g})"
    return str(word)


def _describe(obj: Any) -> str:
    """Runs none of the user's code."""
    kind = type(obj)
    if kind is functools.partial:
        return f"{_describe(obj.func)}({', '.join(map(_describe, obj.args))}, ...)"
    if kind is types.MethodType:
        return _describe(obj.__func__)
    if kind in _ROUTINES:
        return obj.__name__ or "an operator"
    return str(obj) if issubclass(kind, (Marker, torch_private.Operator)) else show(obj)
