"""Assembles the instructions that compute a lowered graph."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ....core import general, ir, sizes
from ....core.ir import Node, Value
from ....core.sizes import Size
from ....host import torch_private
from ....runtime import undo
from ...replay import callable_for, check_layout
from ..codegen import contract_kernel, library, map_kernel
from ..codegen.target import Target
from ..codegen.vectors import KernelSpec, Launch, Threads
from ..ir.statements import Count, Loop, Lowered, Map, Statement, flattened
from ..ir.views import Buffer, InBuffer, InConstant, InFloat, InSequence, InTensor, InWindow
from ..machine import ONE, SCRATCH
from ..machine.fields import RELATIONS, slot_word
from . import scratch
from .assembler import LATER, Assembler
from .polling import Poller
from .unwinding import Unwinder

# Up to this many written inputs are compared with every other input. With more, one sorted sweep is used.
MAX_PAIRED = 16
# Tensors of this size are freed after their last use. Smaller ones wait for the end of the call, which saves
# an instruction each and holds little memory. A size that varies may be large.
DROP_BYTES = 1 << 14

CallOrRun = Node | list[Statement]


def _in_mode(mode: ir.Mode, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The inference guard restores grad mode too.
    with torch_private.InferenceGuard(mode.inference), torch_private.without_autocast():
        torch.set_grad_enabled(mode.grad)
        return function(*args, **kwargs)


def reads_size(node: Node) -> bool:
    """Whether it is an `.item()` that gives a size, and that the machine does without torch."""
    if node.op is not torch.ops.aten._local_scalar_dense.default or node.results is None:
        return False
    spec = node.args[0].tensor
    is_readable = spec.is_plain and spec.device.type == "cpu" and spec.dtype is torch.int64
    return is_readable and node.results.integer is not None


class Schedule:
    """Compiles the kernels, and assembles the calls to them and to torch in order."""

    def __init__(self, assembler: Assembler, lowered: Lowered, target: Target) -> None:
        self.assembler, self.lowered, self.graph = assembler, lowered, lowered.graph
        statements = lowered.statements
        self._restores = {
            write: backup.restore for write, backup in lowered.backups.items() if backup.restore
        }
        statements += [statement for restore in self._restores.values() for statement in restore]
        self.offsets, self.fixed_bytes = scratch.place(statements)
        self._sizing, self._checks = assembler.sizing, general.checks(self.graph)
        defining = enumerate(self._checks.nodes.values(), 1)
        stages = {variable: stage for stage, check in defining for variable, _ in check.definitions}
        self._bins = scratch.share_bins(statements, stages) if self.graph.is_general else {}
        self.launches = {
            s: map_kernel.describe(s, target) if isinstance(s, Map) else contract_kernel.describe(s)
            for s in flattened(statements)
        }
        self.libraries = library.load([launch.kernel for launch in self.launches.values()], target)
        self.written = {buffer.holder for statement in statements for buffer in statement.writes}
        self.slots: dict[Buffer | Value | scratch.Bin, int] = {}
        self._aliases: dict[Value, list[Value]] = collections.defaultdict(list)  # by base
        for value in dict.fromkeys(
            [*(v for node in self.graph.nodes for v in node.outputs), *lowered.makers]
        ):
            self._aliases[value.base].append(value)
        self._view_makers = {node for value, node in lowered.makers.items() if value.base is not value}
        self._bound: set[Buffer] = set()  # whose slots are current
        self._unwinder, self._poller = Unwinder(assembler, lowered), Poller(assembler)
        assembler.kept += self.libraries.values()
        assembler.make = lambda value: self._call(lowered.makers[value])

    @property
    def scratch_bytes(self) -> int:
        """At the recorded sizes."""
        return self.fixed_bytes + sum(b.hint for b in set(self._bins.values()) if not b.fits_previous)

    def emit(self, fall_back: Callable[[], None], is_guarded: bool) -> None:
        """`fall_back` selects the handler for inputs that kernels cannot take, before any effect.

        If `is_guarded`, guards have checked the sizes of the inputs already.
        """
        assembler, segments = self.assembler, self.lowered.segments
        fall_back()
        if not is_guarded:
            homes = [buffer.home for buffer in self.lowered.buffers.values()]
            self._sizing.check(
                self._checks.inputs, stacked={h.row for h in homes if isinstance(h, InSequence)}
            )
        if self.graph.is_general or self._sizing.variables:
            self._sizing.begin_stage()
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
            if isinstance(step, Node) and reads_size(step):
                self._read_size(step)
            elif isinstance(step, Node):
                self._unwinder.before_call(step)
                self._call(step)
                self._poller.after_call(step)
            else:
                self._poller.begin_run(step)
                if step is not steps[-1] or self._poller.may_be_long:  # nothing else can raise
                    self._unwinder.before_run(step)
                self._run(step)
            self._drop([base for base in self._bases(step) if last_use.get(base) is step])
        for value in self.graph.outputs:
            assembler.operand(value)
        self._unwinder.end()

    # Before any effect

    def _check_inputs(self) -> None:
        """Bind the inputs. Fusion has assumed that those which are written overlap no other."""
        buffers = {
            v: buffer for v, buffer in self.lowered.input_buffers.items() if not sizes.same(buffer.size, 0)
        }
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
            spans = [(0, *self._span(buffer), True) for buffer in written]
            spans += [(0, *self._span(buffer), False) for buffer in others]
            self.assembler.emit("apart_many", spans)
        elif written and len(written + others) > 1:
            self.assembler.emit("apart", len(written), list(map(self._span, written + others)))

    def _span(self, buffer: Buffer) -> tuple[int, int]:
        return self.slots[buffer], self._sizing.word(buffer.nbytes)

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
        if node in self._checks.nodes:
            self._check_sizes(node)
        elif node.unsure:
            for value in node.outputs:
                if value.spec is not None:
                    self._check_layout(value)

    def _read_size(self, node: Node) -> None:
        (source,), slot = node.args, self.assembler.slot()
        buffer = Buffer(torch.int64, 1, InTensor(source))
        self._bind(buffer)
        self.assembler.emit("load", slot, self.slots[buffer])
        self._check_sizes(node, {node.results: slot})

    def _check_sizes(self, node: Node, loaded: dict[Value, int] | None = None) -> None:
        check = self._checks.nodes[node]
        self._sizing.check(check, loaded=loaded)
        if check.definitions:
            self._sizing.begin_stage()

    def _check_layout(self, value: Value) -> None:
        assembler, spec = self.assembler, value.tensor
        if spec.is_plain and spec.shape and not spec.has_ambiguous_format:
            self._sizing.check(general.layout_check(value))
        else:
            assembler.call(check_layout, [assembler.operand(value), assembler.address(spec)], may_fail=True)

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

    def _drop(self, bases: list[Value]) -> None:
        objects = self.assembler.objects
        for base in bases:
            if type(nbytes := base.tensor.nbytes) is Size or nbytes >= DROP_BYTES:
                for value in self._aliases[base]:
                    if value in objects:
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
            self._bind_tensor(buffer, home.value, ONE, [])
        else:
            assert isinstance(home, InSequence)
            rows = self._length(home.length)
            self._bind_tensor(buffer, home.row, rows, [(slot_word(rows), self._sizing.word(buffer.size))])
            if home.reverse:  # start at the last row
                row_bytes = self._sizing.word(buffer.nbytes)
                assembler.emit("add_product", slot, slot_word(slot), 1, row_bytes, slot_word(rows))
                self._offset(slot, slot, -buffer.nbytes)

    def _bind_tensor(self, buffer: Buffer, value: Value, rows: int, outer: list[tuple[int, int]]) -> None:
        """`outer` has the dimension of the rows, if it is a scan's tensor."""
        assembler, spec = self.assembler, value.tensor
        description = assembler.description(
            assembler.operand(value), spec, outer + assembler.dims(spec), exact=False
        )
        words = rows, self._sizing.word(buffer.nbytes), buffer.dtype.itemsize, buffer in self.written
        assembler.emit("bind", self.slots[buffer], *words, *description)

    def _offset(self, slot: int, source: int, nbytes: int) -> None:
        distance = (1, self._sizing.slot(nbytes)) if type(nbytes) is Size else (nbytes, ONE)
        self.assembler.emit("offset", slot, source, *distance)

    def _length(self, value: Value) -> int:
        if value not in self.slots:
            self.slots[value] = self.assembler.unbox(value)
            self.assembler.emit("holds", [(slot_word(self.slots[value]), RELATIONS[">="], 1)])
        return self.slots[value]

    def _run(self, statements: list[Statement]) -> None:
        external = self._external(statements)
        self._allocate(statements)
        if self._poller.may_be_long:
            inputs = set(self.graph.inputs)
            tensors = [tensor for buffer in external if (tensor := _tensor_of(buffer)) and tensor in inputs]
            self._poller.pin_if_long(tensors)
        for buffer in external:
            self._bind(buffer)
        for statement in statements:
            if isinstance(statement, Loop) and isinstance(statement.count, Count):
                self._length(statement.count.length)
        self._poller.unlock_if_long()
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
        if (shared := self._bins.get(buffer)) is not None:
            return self._bin_slot(shared), offset
        if buffer.is_scratch:
            return SCRATCH, self.offsets[buffer] + offset
        return self.slots[buffer], offset

    def _bin_slot(self, shared: scratch.Bin) -> int:
        if shared not in self.slots:
            previous = shared.previous
            unused = () if previous is None else (self._bin_slot(previous), previous.capacity)
            self.slots[shared] = self._sizing.reserve(shared.nbytes, *unused)
        return self.slots[shared]

    def _operand(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """A location whose bytes are a constant."""
        slot, nbytes = self._location(buffer, offset)
        if type(nbytes) is not Size:
            return slot, nbytes
        moved = self.assembler.slot()
        self._offset(moved, slot, nbytes)
        return moved, 0

    def _launch(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._poller.before(statement)
            if statement in self._restores:
                self._unwinder.undo_with(functools.partial(self._restore, self._restores[statement]))
            if isinstance(statement, Loop):
                self._loop(statement)
            else:
                self._kernel(self.launches[statement])

    def _kernel(self, launch: Launch) -> None:
        kernel, sizing = launch.kernel, self._sizing
        code = self.libraries[kernel].addresses[kernel]
        tasks, surplus = map(sizing.word, launch.threads or Threads(_tasks(kernel), 0))
        operands = [self._operand(buffer, offset) for buffer, offset in launch.operands]
        slots = list(map(sizing.slot, launch.sizes))
        self.assembler.emit("kernel", code, tasks, surplus, operands, launch.parameters, slots)

    def _loop(self, loop: Loop) -> None:
        assembler, counter = self.assembler, self.assembler.slot()
        touched = {
            buffer.holder for statement in loop.body for buffer in (*statement.reads, *statement.writes)
        }
        windows = [window for window in loop.windows if window.buffer in touched]
        for window in windows:
            if isinstance(window.buffer.home, InWindow):
                self.slots[window.buffer] = assembler.slot()
                self._offset(self.slots[window.buffer], *self._location(*window.start.start))
        skip = None
        if isinstance(loop.count, Count):
            length, divisor, remainder = loop.count
            skip = assembler.emit("count", counter, self._length(length), divisor, remainder, LATER)
        elif type(loop.count) is Size:
            skip = assembler.emit("count", counter, self._sizing.slot(loop.count), 1, False, LATER)
        else:
            assembler.emit("set", counter, loop.count)

        def body() -> None:
            self._launch(loop.body)
            for window in windows:
                slot = self.slots[window.buffer]
                self._offset(slot, slot, window.step * window.buffer.dtype.itemsize)

        self._poller.repeat(loop, counter, body)
        if skip is not None:
            assembler.point_here(skip, "if_zero")


def _tensor_of(buffer: Buffer) -> Value | None:
    if isinstance(buffer.home, InSequence):
        return buffer.home.row
    return buffer.home.value if isinstance(buffer.home, InTensor) else None


@functools.lru_cache(maxsize=1024)
def _tasks(kernel: KernelSpec) -> int:
    return kernel.tasks()
