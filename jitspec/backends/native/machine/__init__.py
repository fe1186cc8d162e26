"""A small register machine, in native code, that runs an entry from its guards to its result.

An entry is a table of instructions for it, so that guards and unrolled loops take no compile time.
It is called as a builtin, `run(args, kwargs)`.

An instruction is an opcode and the words that its docstring lists. An *object* word is an address, or
`2 * register + 1`. Each register is written once and owns its reference until the call ends. *Slots*
hold the addresses and counts that kernels use. A failed check jumps to where `on_failure` last pointed.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from ....host import cpython, torch_layout
from ..codegen import library, target
from ..codegen.text import Code
from . import kernels, objects, signals  # noqa: F401  # they define the instructions
from .core import C_FUNCTIONS, HEADER, ONE, OPCODES, SCRATCH, Emitter
from .kernels import ANY

__all__ = ["ANY", "HEADER", "ONE", "OPCODES", "SCRATCH", "entry_point"]


class Machine(NamedTuple):
    layout: torch_layout.TensorLayout

    def emit(self) -> Code:
        return Emitter(self.layout).run()


@functools.cache
def entry_point() -> tuple[int, library.Library]:
    """The machine's address, and what keeps its code alive."""
    machine = Machine(torch_layout.layout())
    llvm.add_symbol("jitspec_requires_grad", machine.layout.requires_grad)
    llvm.add_symbol("jitspec_parallel_for", machine.layout.parallel_for)
    for name in C_FUNCTIONS:
        if name.startswith(("Py", "_Py")):
            llvm.add_symbol(name, cpython.symbol(name))
    torch_layout.end_thread_pool_at_fork()
    found = library.load([machine], target.host())[machine]
    return found.addresses[machine], found
