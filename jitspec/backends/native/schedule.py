"""Assembles the instructions that compute a lowered graph."""

from __future__ import annotations

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import _torch, ir, undo
from ...ir import Node, Value
from ...spec import TensorSpec
from ..replay import callable_for, check_layout
from . import scratch
from .assembler import Assembler
from .codegen import contract_kernel, library, map_kernel
from .codegen.target import Target
from .lowering import Lowered
from .machine import ANY, ONE, SCRATCH
from .saving import Saved, uncertain_steps
from .statements import Count, Loop, Map, Statement, flattened
from .unwinding import Unwinder
from .views import Buffer, Home

UNLOCK_WORK = 8_000_000  # about 100 µs; below it, waiting to get the interpreter back would cost more
POLL_WORK = 2_000_000  # between two looks at the clock, in a call that may be long
LAUNCH_WORK = 500  # what starting a kernel is worth
MAX_PAIRED = 16  # written inputs that are compared with every other. With more, sorting is quicker.
DROP_BYTES = 1 << 14  # larger tensors are freed after their last use


def diverge() -> NoReturn:
    raise ir.Diverged


def _in_mode(mode: ir.Mode, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.InferenceGuard(mode.inference), _torch.without_autocast():  # it restores grad mode too
        torch.set_grad_enabled(mode.grad)
        return function(*args, **kwargs)


class Schedule:
    """`fall_back` is the handler for inputs that kernels cannot take: it runs before any effect."""

    def __init__(
        self, assembler: Assembler, lowered: Lowered, target: Target, saved: dict[Statement, Saved]
    ) -> None:
        self.assembler, self.lowered, self.graph = assembler, lowered, lowered.graph
        statements = [statement for segment in lowered.segments for statement in segment.statements]
        self._restores = {write: parts.restore for write, parts in saved.items() if parts.restore}
        statements += [statement for restore in self._restores.values() for statement in restore]
        self.offsets, self.scratch_bytes = scratch.place(statements)
        self.launches = {
            s: map_kernel.describe(s, target) if isinstance(s, Map) else contract_kernel.describe(s)
            for s in flattened(statements)
        }
        self.libraries = library.load([kernel for kernel, _, _ in self.launches.values()], target)
        self.written = {buffer.holder for statement in statements for buffer in statement.writes}
        self.slots: dict[Buffer | Value, int] = {}
        self._bound: set[Buffer] = set()  # whose slots are current
        self._undo, self._on_error = Unwinder(assembler, "on_failure"), Unwinder(assembler, "on_error")
        self._unpinned: list[Value] | None = None  # in a run that polls, the inputs that a poll must pin
        self._work = 0  # since the last poll
        assembler.kept += self.libraries.values()
        assembler.make = lambda value: self._call(lowered.makers[value])

    def emit(self, fall_back: Callable[[], None]) -> None:
        assembler, segments = self.assembler, self.lowered.segments
        fall_back()
        if not segments[0].calls:
            self._allocate(segments[0].statements)
        self._check_inputs()
        writes, log = self._begin_undo()
        steps: list[Any] = [
            step for segment in segments for step in (*segment.calls, segment.statements) if step
        ]
        last_use = {base: step for step in steps for base in self._bases(step)}
        for value in (*self.graph.inputs, *self.graph.outputs):
            last_use.pop(value.base, None)
        unbumped = dict(self.lowered.bumps)
        for step in steps:
            if isinstance(step, Node):
                self._log_writes(writes.get(step, []), step, log)
                self._call(step)
                self._work += _guessed_work(step)
                if self._work >= POLL_WORK:
                    self._poll(in_run=False)
            else:
                if step is not steps[-1] or _may_be_long(step):
                    self._bump_on_error(step, unbumped)
                self._run(step)
            self._drop({base for base in self._bases(step) if last_use.get(base) is step})
        for value in self.graph.outputs:
            assembler.operand(value)
        self._bump(self.lowered.bumps)
        if not self._on_error.is_empty:
            assembler.emit("on_error", 0)

    # Before any effect

    def _check_inputs(self) -> None:
        """Bind the inputs. Fusion has assumed that those which are written overlap no other."""
        buffers = {value: buffer for value, buffer in self.lowered.input_buffers.items() if buffer.size}
        changed = {value.base for node in self.graph.nodes for value in node.writes}
        written = [buffer for value, buffer in buffers.items() if value in changed]
        used = {b for segment in self.lowered.segments for s in segment.statements for b in s.reads}
        others = [
            buffer
            for value, buffer in buffers.items()
            if value not in changed and (written or buffer in used)
        ]
        for buffer in written + others:
            self._bind(buffer)
        if len(written) > MAX_PAIRED:
            spans = [(0, self.slots[b], b.nbytes, i < len(written)) for i, b in enumerate(written + others)]
            self.assembler.emit("apart_many", len(spans), *[word for span in spans for word in span])
        elif written and len(written + others) > 1:
            pairs = [word for buffer in written + others for word in (self.slots[buffer], buffer.nbytes)]
            self.assembler.emit("apart", len(written), len(written + others), *pairs)

    # Ending early

    def _begin_undo(self) -> tuple[dict[Node, list[undo.writes.Write]], int]:
        """The writes that calls make before a step that can fail, and the object word of their log."""
        assembler, planner = self.assembler, undo.writes.Planner(self.graph)
        calls = [step for step in uncertain_steps(self.lowered.segments) if isinstance(step, Node)]
        writes = {node: planner.writes(node) for node in calls}
        _, generators = self.graph.at_stake(calls)
        log = 0
        if generators or any(writes.values()):
            log = assembler.call(undo.Log, [assembler.operand(generator) for generator in generators])
            self._bound.clear()

        def give_up() -> None:
            assembler.emit("lock")
            assembler.emit("on_error", 0)
            assembler.call(undo.Log.abandon, [log]) if log else assembler.call(diverge, [])

        self._undo.push(give_up)
        return writes, log

    def _log_writes(self, writes: list[undo.writes.Write], node: Node, log: int) -> None:
        assembler = self.assembler

        def restore() -> None:  # in its turn among the restores that kernels do
            assembler.emit("lock")
            assembler.call(operator.call, [assembler.call(list.pop, [log])])

        for write in writes:
            operands = [assembler.operand(operand) for operand in write.operands]
            assembler.call(undo.Log.before, [log, assembler.address(write), *operands], may_fail=True)
            if write.save is not None:
                self._undo.push(restore)

    def _restore(self, statements: list[Statement]) -> None:
        self.assembler.emit("lock")
        self._bound.clear()
        for buffer in self._external(statements):
            self._bind(buffer)
        self._launch(statements)

    def _bump(self, bumps: dict[Value, int]) -> None:
        for value, count in bumps.items():
            self.assembler.emit("bump", self.assembler.operand(value), count)

    def _bump_on_error(self, statements: list[Statement], unbumped: dict[Value, int]) -> None:
        """Versions are bumped at the end of a hit, which an exception would skip."""
        inputs = self.lowered.input_buffers
        written = [buffer.source for s in statements for buffer in s.writes if buffer.home is Home.TENSOR]
        bumps = {v: unbumped.pop(v) for v in dict.fromkeys(written) if v in inputs and v in unbumped}
        if bumps:
            if self._on_error.is_empty:
                self._on_error.push(lambda: self.assembler.emit("reraise"))
            self._on_error.push(lambda: self._bump(bumps))

    # Calls

    def _call(self, node: Node) -> None:
        assembler, function, call = self.assembler, callable_for(node), node
        if node.draws:  # go straight to torch while no thread has a tape
            choices = undo.draws.tapes, callable_for(dataclasses.replace(node, draws=())), function
            chosen = Value()
            assembler.objects[chosen] = assembler.produce("if_empty", *map(assembler.address, choices))
            function, call = operator.call, dataclasses.replace(node, args=(chosen, *node.args))
        if self._needs_switch(node):
            function = functools.partial(_in_mode, node.mode, function)
        assembler.node(call, function)
        self._bound.clear()  # Python has run, so another thread may have moved a tensor's data
        for value in node.outputs if node.unsure else ():
            if value.spec is not None:
                assembler.call(
                    check_layout, [assembler.operand(value), assembler.address(value.spec)], may_fail=True
                )

    def _needs_switch(self, node: Node) -> bool:
        """Whether a call would come out differently under the ambient modes than it did when recorded."""
        graph, specs = self.graph, [value.base.spec for value in (*node.inputs, *node.outputs) if value.spec]
        if node.op is _torch.empty_strided or node.op is _torch.reinterpret or not specs:
            return bool(specs) and node.mode.inference != graph.mode.inference
        differs = node.mode.grad != graph.mode.grad and any(spec.requires_grad for spec in specs)  # type: ignore[union-attr]
        return differs or graph.autocast or node.mode.inference != graph.mode.inference

    def _bases(self, step: Node | list[Statement]) -> list[Value]:
        if isinstance(step, Node):
            return [value.base for value in (*step.inputs, *step.outputs) if value.spec]
        return [buffer.source.base for buffer in self._external(step) if buffer.home is Home.TENSOR]

    def _drop(self, bases: set[Value]) -> None:
        large = {base for base in bases if base.tensor.nbytes >= DROP_BYTES}
        objects = self.assembler.objects
        for value in [v for v in objects if type(v) is Value and v.base in large] if large else ():
            self.assembler.emit("drop", objects.pop(value) // 2)

    # Kernels

    @staticmethod
    def _external(statements: list[Statement]) -> list[Buffer]:
        touched = dict.fromkeys(
            buffer.holder for statement in statements for buffer in (*statement.reads, *statement.writes)
        )
        return [buffer for buffer in touched if buffer.home is not Home.SCRATCH]

    def _allocate(self, statements: list[Statement]) -> None:
        for buffer in self._external(statements):
            if buffer.home is Home.TENSOR:
                self.assembler.operand(buffer.source)

    def _bind(self, buffer: Buffer) -> None:
        assembler, source = self.assembler, buffer.source
        if buffer in self._bound:
            return
        self._bound.add(buffer)
        slot = self.slots[buffer] = self.slots.get(buffer) or assembler.slot()
        if buffer.home is Home.CONSTANT:
            assembler.address(source)
            assembler.emit("set", slot, source.data_ptr())
        elif buffer.home is Home.FLOAT:
            assembler.emit("bind_float", slot, assembler.operand(source), assembler.address(float))
        elif buffer.home is Home.TENSOR:
            self._bind_tensor(buffer, source, source.tensor, ONE)
        else:
            rows, row = self._length(source.length), source.row.tensor
            stacked = row._replace(shape=(ANY, *row.shape), strides=(buffer.size, *row.strides))
            self._bind_tensor(buffer, source.row, stacked, rows)
            if source.reverse:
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
        unlocks, polls = _is_long(statements), _may_be_long(statements)
        sources = [b.source.row if b.home is Home.SEQUENCE else b.source for b in external] if polls else []
        inputs = set(self.graph.inputs) if polls else set()
        unpinned = [value for value in sources if value in inputs and value.spec]
        if unlocks:
            self._pin(unpinned)
            unpinned = []
        for buffer in external:
            self._bind(buffer)
        for statement in statements:
            if isinstance(statement, Loop) and isinstance(statement.count, Count):
                self._length(statement.count.length)
        if unlocks:
            assembler.emit("unlock")
        self._unpinned = unpinned if polls else None
        self._launch(statements)
        self._unpinned = None
        if polls:
            assembler.emit("lock")

    def _pin(self, tensors: list[Value]) -> None:
        """Other Python code may replace a weight's storage, which must outlive the kernels."""
        for value in tensors:
            storage_of = self.assembler.address(_torch.TensorBase.untyped_storage)
            self.assembler.produce("pin", storage_of, self.assembler.operand(value))

    def _poll(self, in_run: bool = True) -> None:
        """Now and then, run signal handlers. A run of kernels is long by then, and gives up the GIL."""
        assembler = self.assembler
        assembler.emit("unless_due", threading.main_thread().ident or 0, 0)
        reference = len(assembler.words) - 1
        assembler.emit("lock")
        self._pin(self._unpinned or [])
        assembler.emit("signals")
        if in_run:
            assembler.emit("unlock")
        assembler.words[reference] = len(assembler.words)
        self._work = 0

    def _location(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """A slot, and the bytes from the address in it."""
        if buffer.home is Home.PART:
            return self._location(buffer.source[0], buffer.source[1] + offset)
        offset *= buffer.dtype.itemsize
        if buffer.home is Home.SCRATCH:
            return SCRATCH, self.offsets[buffer] + offset
        return self.slots[buffer], offset

    def _launch(self, statements: list[Statement]) -> None:
        for statement in statements:
            if self._unpinned is not None and self._work >= POLL_WORK:
                self._poll()
            self._work += statement.work + LAUNCH_WORK
            if statement in self._restores:
                self._undo.push(functools.partial(self._restore, self._restores[statement]))
            if isinstance(statement, Loop):
                self._loop(statement)
                continue
            kernel, operands, parameters = self.launches[statement]
            words = [word for operand in operands for word in self._location(*operand)] + parameters
            self.assembler.emit(
                "kernel", self.libraries[kernel].addresses[kernel], _tasks(kernel), len(words), *words
            )

    def _loop(self, loop: Loop) -> None:
        assembler, counter = self.assembler, self.assembler.slot()
        touched = {
            buffer.holder for statement in loop.body for buffer in (*statement.reads, *statement.writes)
        }
        windows = [window for window in loop.windows if window.buffer in touched]
        for window in windows:
            if window.buffer.home is Home.WINDOW:
                self.slots[window.buffer] = assembler.slot()
                assembler.emit("offset", self.slots[window.buffer], *self._location(*window.start[:2]), ONE)
        if isinstance(loop.count, Count):
            assembler.emit("count", counter, self._length(loop.count.length), *loop.count[1:], 0)
        else:
            assembler.emit("set", counter, loop.count)
        start, work_after = len(assembler.words), self._work
        self._work = 0
        self._launch(loop.body)
        for window in windows:
            slot = self.slots[window.buffer]
            assembler.emit("offset", slot, slot, window.step * window.buffer.dtype.itemsize, ONE)
        trips_per_poll = POLL_WORK // sum([LAUNCH_WORK, *(s.work + LAUNCH_WORK for s in loop.body)])
        mask = -1 if self._unpinned is None else (1 << max(trips_per_poll.bit_length() - 1, 0)) - 1
        assembler.emit("repeat", counter, mask, start, 0)
        reference = len(assembler.words) - 1
        if self._unpinned is not None:
            self._poll()
            assembler.emit("jump", start)
        assembler.words[reference] = len(assembler.words)
        if isinstance(loop.count, Count):
            assembler.words[start - 1] = len(assembler.words)
        self._work = work_after


def _guessed_work(call: Node) -> int:
    """A generous guess, as nothing says what an operator of torch's costs."""
    size = sum(value.tensor.nbytes for value in (*call.inputs, *call.outputs) if value.spec)
    return POLL_WORK // 16 + 16 * size


def _is_long(statements: list[Statement]) -> bool:
    return sum(statement.work for statement in statements) >= UNLOCK_WORK


def _may_be_long(statements: list[Statement]) -> bool:
    return _is_long(statements) or any(isinstance(s, Loop) and isinstance(s.count, Count) for s in statements)


@functools.lru_cache(maxsize=1024)
def _tasks(kernel: Any) -> int:
    return kernel.tasks()
