"""A small register machine, in native code, that runs an entry from its guards to its result.

An entry is a table of instructions for it, so that guards and unrolled loops take no compile time.
It is called as a builtin, `run(args, kwargs)`.

*Registers* hold Python objects. Each is written once and owns its reference until the call ends. *Slots*
hold the addresses and sizes that kernels use. A failed check jumps to where `on_failure` last pointed.
Each instruction declares its fields where it is defined, in the terms of `fields`.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from ....host import cpython, torch_layout
from ....host.signals import uninterrupted
from ... import Prediction
from ..codegen import library, target
from ..codegen.text import Code
from . import allocation, direct_calls, gradients, integers, kernels, objects, signals, snapshots
from .c_api import C_FUNCTIONS
from .core import ALIGNMENT, ONE, REGISTER_GROUP, SCRATCH, Emitter, Header
from .fields import Instruction
from .kernels import ANY, BOUND_RANK

__all__ = [
    "ALIGNMENT",
    "ANY",
    "BOUND_RANK",
    "INSTRUCTIONS",
    "ONE",
    "OPCODES",
    "REGISTER_GROUP",
    "SCRATCH",
    "Header",
    "Table",
    "entry_point",
]

INSTRUCTIONS = [
    item
    for module in (kernels, objects, integers, gradients, allocation, snapshots, signals)
    for item in vars(module).values()
    if type(item) is Instruction
]
OPCODES = {instruction.name: opcode for opcode, instruction in enumerate(INSTRUCTIONS)}


class Table(NamedTuple):
    """What the machine runs. It gets this as the builtin's `self`, and reads the first item."""

    words: bytearray  # a `Header`, then the instructions
    kept: list[Any]  # every object whose address is in the words
    machine: library.Library


class Machine(NamedTuple):
    layout: torch_layout.TensorLayout

    def emit(self) -> Code:
        return Emitter(self.layout).run(INSTRUCTIONS)


def _add_symbols(machine: Machine) -> None:
    llvm.add_symbol("jitspec_requires_grad", machine.layout.requires_grad)
    llvm.add_symbol("jitspec_parallel_for", machine.layout.parallel_for)
    llvm.add_symbol("jitspec_known", ctypes.addressof(direct_calls.known))
    for name in C_FUNCTIONS:
        if name.startswith(("Py", "_Py")):
            llvm.add_symbol(name, cpython.symbol(name))


@functools.cache
def entry_point() -> tuple[int, library.Library]:
    """The machine's address, and what keeps its code alive."""
    machine = Machine(torch_layout.layout())
    uninterrupted(lambda: _add_symbols(machine))  # an interruption can leave llvmlite's lock held
    torch_layout.end_thread_pool_at_fork()
    found = library.load([machine, direct_calls.DirectCall()], target.host())[machine]
    cpython.keep_for_ever(found)  # tensors that it made call into it when they are freed
    return found.addresses[machine], found


def call_directly(cls: type, prediction: Prediction) -> None:
    _, found = entry_point()
    direct_calls.install(cls, prediction, found.addresses[direct_calls.DirectCall()])
