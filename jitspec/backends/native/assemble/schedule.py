"""Assembles the instructions that compute a lowered graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ....core import ir
from ....core.ir import Node, Value
from ....core.tensor_spec import TensorSpec
from ....host import torch_private
from ....runtime import undo
from ...replay import callable_for, check_layout
from ..codegen import contract_kernel, library, map_kernel
from ..codegen.target import Target
from ..codegen.vectors import KernelSpec
from ..ir.statements import Count, Loop, Lowered, Map, Statement, flattened
from ..ir.views import Buffer, InBuffer, InConstant, InFloat, InSequence, InTensor, InWindow
from ..machine import ANY, ONE, SCRATCH
from . import scratch
from .assembler import LATER, Assembler
from .polling import Poller, is_long, may_be_long
from .unwinding import Unwinder

# Up to this many written inputs are compared with every other input. With more, one sorted sweep is used.
MAX_PAIRED = 16
# Tensors of this size are freed after their last use. Smaller ones wait for the end of the call, which saves
# an instruction each and holds little memory.
DROP_BYTES = 1 << 14

CallOrRun = Node | list[Statement]


def _in_mode(mode: ir.Mode, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The inference guard restores grad mode too.
    with torch_private.InferenceGuard(mode.inference), torch_private.without_autocast():
        torch.set_grad_enabled(mode.grad)
        return function(*args, **kwargs)


class Schedule:
    """Compiles the kernels, and assembles the calls to them and to torch in order."""

    def __init__(self, assembler: Assembler, lowered: Lowered, target: Target) -> None:
        self.assembler, self.lowered, self.graph = assembler, lowered, lowered.graph
        statements = lowered.statements
        self._restores = {
            write: backup.restore for write, backup in lowered.backups.items() if backup.restore
        }
        statements += [statement for restore in self._restores.values() for statement in restore]
        self.offsets, self.scratch_bytes = scratch.place(statements)
        self.launches = {
            s: map_kernel.describe(s, target) if isinstance(s, Map) else contract_kernel.describe(s)
            for s in flattened(statements)
        }
        self.libraries = library.load([launch.kernel for launch in self.launches.values()], target)
        self.written = {buffer.holder for statement in statements for buffer in statement.writes}
        self.slots: dict[Buffer | Value, int] = {}
        self._view_makers = {node for value, node in lowered.makers.items() if value.base is not value}
        self._bound: set[Buffer] = set()  # whose slots are current
        self._unwinder, self._poller = Unwinder(assembler, lowered), Poller(assembler)
        assembler.kept += self.libraries.values()
        assembler.make = lambda value: self._call(lowered.makers[value])

    def emit(self, fall_back: Callable[[], None]) -> None:
        """`fall_back` selects the handler for inputs that kernels cannot take, before any effect."""
        assembler, segments = self.assembler, self.lowered.segments
        fall_back()
        if not segments[0].calls:
            self._allocate(segments[0].statements)
        self._check_inputs()
        self._unwinder.begin()
        if self._unwinder.has_log:
            self._bound.clear()
        steps: list[CallOrRun] = []
        for segment in segments:
            steps += segment.calls
            if segment.statements:
                steps.append(segment.statements)
        last_use = {base: step for step in steps for base in self._bases(step)}
        for value in (*self.graph.inputs, *self.graph.outputs):
            last_use.pop(value.base, None)
        for step in steps:
            if isinstance(step, Node):
                self._unwinder.before_call(step)
                self._call(step)
                self._poller.after_call(step)
            else:
                if step is not steps[-1] or may_be_long(step):  # nothing else can raise
                    self._unwinder.before_run(step)
                self._run(step)
            self._drop({base for base in self._bases(step) if last_use.get(base) is step})
        for value in self.graph.outputs:
            assembler.operand(value)
        self._unwinder.end()

    # Before any effect

    def _check_inputs(self) -> None:
        """Bind the inputs. Fusion has assumed that those which are written overlap no other."""
        buffers = {value: buffer for value, buffer in self.lowered.input_buffers.items() if buffer.size}
        changed = {value.base for node in self.graph.nodes for value in node.writes}
        written = [buffer for value, buffer in buffers.items() if value in changed]
        used = {buffer for statement in self.lowered.statements for buffer in statement.reads}
        others = [
            buffer
            for value, buffer in buffers.items()
            if value not in changed and (written or buffer in used)
        ]
        for buffer in written + others:
            self._bind(buffer)
        if len(written) > MAX_PAIRED:
            spans = [(0, self.slots[buffer], buffer.nbytes, True) for buffer in written]
            spans += [(0, self.slots[buffer], buffer.nbytes, False) for buffer in others]
            self.assembler.emit("apart_many", spans)
        elif written and len(written + others) > 1:
            pairs = [(self.slots[buffer], buffer.nbytes) for buffer in written + others]
            self.assembler.emit("apart", len(written), pairs)

    # Calls

    def _call(self, node: Node) -> None:
        assembler, function, call = self.assembler, callable_for(node), node
        if node.draws:  # call torch directly unless some thread has RNG results to reuse
            choices = undo.draws.tapes, callable_for(dataclasses.replace(node, draws=())), function
            chosen = Value()
            assembler.objects[chosen] = assembler.produce("if_empty", *map(assembler.address, choices))
            function, call = operator.call, dataclasses.replace(node, args=(chosen, *node.args))
        if self._needs_switch(node):
            function = functools.partial(_in_mode, node.mode, function)
        assembler.node(call, function)
        self._bound.clear()  # Python has run, so another thread may have moved a tensor's data
        for value in node.outputs:
            if node.unsure and value.spec is not None:
                assembler.call(
                    check_layout, [assembler.operand(value), assembler.address(value.spec)], may_fail=True
                )

    def _needs_switch(self, node: Node) -> bool:
        """Whether a call would come out differently under the ambient modes than it did when recorded."""
        graph = self.graph
        specs = [value.base.tensor for value in (*node.inputs, *node.outputs) if value.spec]
        if node.op is torch_private.empty_strided or node.op is torch_private.reinterpret or not specs:
            return bool(specs) and node.mode.inference != graph.mode.inference
        differs = node.mode.grad != graph.mode.grad and any(spec.requires_grad for spec in specs)
        is_view = torch_private.is_aten(node.op) and node in self._view_makers
        return differs or (graph.autocast and not is_view) or node.mode.inference != graph.mode.inference

    def _bases(self, step: CallOrRun) -> list[Value]:
        if isinstance(step, Node):
            return [value.base for value in (*step.inputs, *step.outputs) if value.spec]
        return [
            buffer.home.value.base for buffer in self._external(step) if isinstance(buffer.home, InTensor)
        ]

    def _drop(self, bases: set[Value]) -> None:
        large = {base for base in bases if base.tensor.nbytes >= DROP_BYTES}
        if not large:
            return
        objects = self.assembler.objects
        for value in [v for v in objects if type(v) is Value and v.base in large]:
            self.assembler.drop(objects.pop(value))

    # Kernels

    @staticmethod
    def _external(statements: list[Statement]) -> list[Buffer]:
        """The buffers outside scratch memory that the statements touch."""
        touched = dict.fromkeys(
            buffer.holder for statement in statements for buffer in (*statement.reads, *statement.writes)
        )
        return [buffer for buffer in touched if not buffer.is_scratch]

    def _allocate(self, statements: list[Statement]) -> None:
        for buffer in self._external(statements):
            if isinstance(buffer.home, InTensor):
                self.assembler.operand(buffer.home.value)

    def _bind(self, buffer: Buffer) -> None:
        """Put the buffer's address in its slot."""
        assembler, home = self.assembler, buffer.home
        if buffer in self._bound:
            return
        self._bound.add(buffer)
        slot = self.slots[buffer] = self.slots.get(buffer) or assembler.slot()
        if isinstance(home, InConstant):
            assembler.address(home.tensor)
            assembler.emit("set", slot, home.tensor.data_ptr())
        elif isinstance(home, InFloat):
            assembler.emit("bind_float", slot, assembler.operand(home.value), assembler.address(float))
        elif isinstance(home, InTensor):
            self._bind_tensor(buffer, home.value, home.value.tensor, ONE)
        else:
            assert isinstance(home, InSequence)
            rows, row = self._length(home.length), home.row.tensor
            stacked = row._replace(shape=(ANY, *row.shape), strides=(buffer.size, *row.strides))
            self._bind_tensor(buffer, home.row, stacked, rows)
            if home.reverse:  # start at the last row
                assembler.emit("offset", slot, slot, buffer.nbytes, rows)
                assembler.emit("offset", slot, slot, -buffer.nbytes, ONE)

    def _bind_tensor(self, buffer: Buffer, value: Value, spec: TensorSpec, rows: int) -> None:
        description = self.assembler.description(self.assembler.operand(value), spec, exact=False)
        words = rows, buffer.nbytes, buffer.dtype.itemsize, buffer in self.written
        self.assembler.emit("bind", self.slots[buffer], *words, *description)

    def _length(self, value: Value) -> int:
        if value not in self.slots:
            self.slots[value] = self.assembler.slot()
            self.assembler.emit("length", self.slots[value], self.assembler.operand(value))
        return self.slots[value]

    def _run(self, statements: list[Statement]) -> None:
        assembler, external = self.assembler, self._external(statements)
        self._allocate(statements)
        if may_be_long(statements):
            inputs = set(self.graph.inputs)
            tensors = [tensor for buffer in external if (tensor := _tensor_of(buffer)) and tensor in inputs]
            self._poller.prepare_run(statements, tensors)
        for buffer in external:
            self._bind(buffer)
        for statement in statements:
            if isinstance(statement, Loop) and isinstance(statement.count, Count):
                self._length(statement.count.length)
        if is_long(statements):
            assembler.emit("unlock")
        self._launch(statements)
        self._poller.end_run()

    def _restore(self, statements: list[Statement]) -> None:
        self._bound.clear()
        for buffer in self._external(statements):
            self._bind(buffer)
        self._launch(statements)

    def _location(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """A slot, and the bytes from the address in it."""
        if isinstance(buffer.home, InBuffer):
            return self._location(buffer.home.parent, buffer.home.offset + offset)
        offset *= buffer.dtype.itemsize
        if buffer.is_scratch:
            return SCRATCH, self.offsets[buffer] + offset
        return self.slots[buffer], offset

    def _launch(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._poller.before(statement)
            if statement in self._restores:
                self._unwinder.undo_with(functools.partial(self._restore, self._restores[statement]))
            if isinstance(statement, Loop):
                self._loop(statement)
                continue
            kernel, operands, parameters, *_ = self.launches[statement]
            code = self.libraries[kernel].addresses[kernel]
            locations = [self._location(buffer, offset) for buffer, offset in operands]
            self.assembler.emit("kernel", code, _tasks(kernel), locations, parameters)

    def _loop(self, loop: Loop) -> None:
        assembler, counter = self.assembler, self.assembler.slot()
        touched = {
            buffer.holder for statement in loop.body for buffer in (*statement.reads, *statement.writes)
        }
        windows = [window for window in loop.windows if window.buffer in touched]
        for window in windows:
            if isinstance(window.buffer.home, InWindow):
                self.slots[window.buffer] = assembler.slot()
                assembler.emit(
                    "offset",
                    self.slots[window.buffer],
                    *self._location(window.start.buffer, window.start.offset),
                    ONE,
                )
        if isinstance(loop.count, Count):
            length, divisor, remainder = loop.count
            skip = assembler.emit("count", counter, self._length(length), divisor, remainder, LATER)
        else:
            assembler.emit("set", counter, loop.count)

        def body() -> None:
            self._launch(loop.body)
            for window in windows:
                slot = self.slots[window.buffer]
                assembler.emit("offset", slot, slot, window.step * window.buffer.dtype.itemsize, ONE)

        self._poller.repeat(loop, counter, body)
        if isinstance(loop.count, Count):
            assembler.point_here(skip, "if_zero")


def _tensor_of(buffer: Buffer) -> Value | None:
    if isinstance(buffer.home, InSequence):
        return buffer.home.row
    return buffer.home.value if isinstance(buffer.home, InTensor) else None


@functools.lru_cache(maxsize=1024)
def _tasks(kernel: KernelSpec) -> int:
    return kernel.tasks()
