"""Compiles functions with LLVM, and keeps each one's machine code while a program uses it."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Hashable, Iterable
from typing import Any, Protocol

import llvmlite
import llvmlite.binding as llvm

from ....host import signals
from . import diskcache
from .target import Target
from .text import Code


class Compilable(Hashable, Protocol):
    def emit(self) -> Code: ...


class Library:
    """Functions that were compiled together. Once this object is gone, the next one frees the memory."""

    def __init__(self, items: list[Compilable], target: Target) -> None:
        self.text = module_text([item.emit() for item in items])
        # If they are interrupted, llvmlite frees objects twice and pathlib swallows a `TimeoutError`.
        self.addresses = signals.uninterrupted(lambda: self._link(items, target))

    def _link(self, items: list[Compilable], target: Target) -> dict[Compilable, int]:
        _close_unused()
        llvm.check_jit_execution()  # where memory may not be executable, the first call would crash
        parts = {"ir": self.text, "target": repr(target), "llvmlite": llvmlite.__version__}
        machine_code = diskcache.fetch(parts, lambda: compile_object(self.text, target))
        context = llvm.create_context()
        empty = llvm.parse_assembly(f'target triple = "{target.triple}"', context)
        # llvmlite's own memory manager keeps code and constants within reach of each other.
        engine = llvm.create_mcjit_compiler(empty, _machine(target), use_lmm=True)
        weakref.finalize(self, _unused.append, (engine, context)).atexit = False
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        return {item: engine.get_function_address(f"f{i}") for i, item in enumerate(items)}


# A finalizer does not close these itself. Ctrl-C could stop it with llvmlite's lock held, and then the next
# compile would wait for ever.
_unused: list[tuple[Any, Any]] = []


def _close_unused() -> None:
    with contextlib.suppress(IndexError):  # another thread may take the last
        while _unused:
            engine, context = _unused.pop()
            engine.close()  # in this order, which the collector would not keep
            context.close()


_libraries: weakref.WeakValueDictionary[Any, Library] = weakref.WeakValueDictionary()


def load(items: Iterable[Compilable], target: Target) -> dict[Any, Library]:
    """The library that holds each item. Those that no live library has are compiled into a new one."""
    found = {item: _libraries.get((item, target)) for item in items}
    if missing := [item for item, library in found.items() if library is None]:
        library = Library(missing, target)
        for item in missing:
            found[item] = _libraries[item, target] = library
    return found  # type: ignore[return-value]


def module_text(functions: list[Code]) -> str:
    declarations = sorted({line for function in functions for line in function.declarations})
    return "\n".join(
        [*(f.text.replace("@NAME", f"@f{i}", 1) for i, f in enumerate(functions)), *declarations, ""]
    )


@functools.cache
def _initialise(is_host: bool) -> None:
    if is_host:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()


def _machine(target: Target) -> Any:
    _initialise(target.triple == llvm.get_process_triple())
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc="pic", codemodel="small")


def compile_object(text: str, target: Target) -> bytes:
    """The IR is already vectorised and unrolled, so it goes straight to instruction selection."""
    machine = _machine(target)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        return machine.emit_object(module)
