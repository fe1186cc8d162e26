"""Assembles the instructions that compute a lowered graph."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch

from ....core import general, ir
from ....core.ir import Node, Value
from ....core.sizes import Size, is_symbolic
from ....core.tensor_spec import TensorSpec, extent
from ....host import torch_blanks, torch_layout, torch_private
from ....runtime import undo
from ...replay import callable_for, check_layout
from ..codegen import contract_kernel, library, map_kernel
from ..codegen.target import Target
from ..codegen.vectors import KernelSpec, Launch, Threads
from ..ir.convolve import Convolve
from ..ir.statements import (
    Attend,
    Contract,
    Count,
    Fourier,
    Launched,
    Loop,
    Lowered,
    Routine,
    Statement,
    flattened,
)
from ..ir.views import Buffer, InFloat, InSequence, InTensor, InWindow
from . import recycling
from .addresses import Addresses
from .assembler import LATER, Assembler
from .polling import Poller
from .replaying import Replayer
from .unwinding import Unwinder

# Tensors of this size are freed after their last use. Smaller ones wait for the end of the call, which saves
# an instruction each and holds little memory. A size that varies may be large.
DROP_BYTES = 1 << 14
SMALL_BYTES = 1 << 15  # the machine allocates tensors up to this size. Filling a larger one takes far longer.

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

    def __init__(
        self, assembler: Assembler, lowered: Lowered, target: Target, spares: dict[Value, Value]
    ) -> None:
        self.assembler, self.lowered, self.graph = assembler, lowered, lowered.graph
        statements = lowered.statements
        self._restores = {
            write: backup.restore for write, backup in lowered.backups.items() if backup.restore
        }
        statements += [statement for restore in self._restores.values() for statement in restore]
        self._sizing, self._checks = assembler.sizing, general.checks(self.graph)
        self.addresses = Addresses(assembler, lowered, statements, self._checks)
        self.launches = {s: _describe(s, target) for s in flattened(statements)}
        self.libraries = library.load([launch.kernel for launch in self.launches.values()], target)
        self._aliases: dict[Value, list[Value]] = collections.defaultdict(list)  # by base
        results = [value for node in self.graph.nodes for value in node.outputs]
        for value in dict.fromkeys([*results, *lowered.makers]):
            self._aliases[value.base].append(value)
        self._view_makers = {node for value, node in lowered.makers.items() if value.base is not value}
        self._nodes = set(self.graph.nodes)
        self._unwinder, self._poller = Unwinder(assembler, lowered), Poller(assembler)
        assembler.kept += self.libraries.values()
        assembler.make, self._spares = self._make, spares

    def emit(self, fall_back: Callable[[], None], replayer: Replayer | None) -> None:
        """`fall_back` selects the handler for inputs that kernels cannot take, before any effect.

        A trace has a `replayer`, and guards that have checked the sizes of its inputs.
        """
        assembler, segments = self.assembler, self.lowered.segments
        fall_back()
        if replayer is None:
            homes = [buffer.home for buffer in self.lowered.buffers.values()]
            rows = {home.row for home in homes if isinstance(home, InSequence)}
            self._sizing.check(self._checks.inputs, stacked=rows)
        if self.graph.is_general or self._sizing.variables:
            self._sizing.begin_stage()
        if not segments[0].calls:
            self._allocate(segments[0].statements)
        self.addresses.check_inputs()
        self._unwinder.begin(replayer)
        if self._unwinder.has_log:
            self.addresses.forget()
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
            self._narrow_in_place(value)
            assembler.operand(value)
        for value in self._spares:
            assembler.emit("clear_version", assembler.operand(value))
        self._unwinder.end()

    # Calls

    def _make(self, value: Value) -> None:
        maker, attempt = self.lowered.makers[value], None
        if value in self._spares:
            attempt = recycling.emit(self.assembler, self._spares[value])
        elif maker.op is torch_private.empty_strided and not self._needs_switch(maker):
            attempt = self._allocate_natively(value.tensor)
        self._call(maker)
        if attempt is not None:
            self.assembler.point_here(attempt, "if_done")

    def _allocate_natively(self, spec: TensorSpec) -> int | None:
        """Try to fill the next register. Returns the position, whose `if_done` is left to fill in."""
        functions, shape, strides = torch_blanks.functions(), tuple(spec.shape), tuple(spec.strides)
        if functions is None or is_symbolic((shape, strides)) or len(shape) > torch_layout.INLINE_RANK:
            return None
        nbytes = extent(shape, strides) * spec.dtype.itemsize
        if not 0 < nbytes <= SMALL_BYTES:
            return None
        blank = torch_blanks.blank(shape, strides, spec.dtype)
        register = self.assembler.register_count
        return self.assembler.emit("allocate", register, nbytes, *functions, LATER, blank)

    def _narrow_in_place(self, result: Value) -> None:
        """A result that is all that anybody sees of a new tensor takes over its object."""
        maker, base, objects = self.lowered.makers.get(result), result.base, self.assembler.objects
        if maker is None or maker.op is not torch_private.reinterpret or maker in self._nodes:
            return
        if result in objects or base in self._spares or self._restores or not torch_blanks.functions():
            return
        whole, part = ((tuple(v.tensor.shape), tuple(v.tensor.strides)) for v in (base, result))
        if (
            is_symbolic((whole, part, result.offset))
            or max(len(whole[0]), len(part[0])) > torch_layout.INLINE_RANK
        ):
            return
        assert result.offset is not None
        changes = torch_blanks.changes(whole, part, result.offset, base.tensor.dtype)
        self.assembler.emit("narrow", self.assembler.operand(base), changes)
        objects[result] = objects.pop(base)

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
        self.addresses.forget()  # Python has run, so another thread may have moved a tensor's data
        if node in self._checks.nodes:
            self._check_sizes(node)
        elif node.unsure:
            for value in node.outputs:
                if value.spec is not None:
                    self._check_layout(value)

    def _read_size(self, node: Node) -> None:
        (source,), slot = node.args, self.assembler.slot()
        self.assembler.emit("load", slot, self.addresses.slot(Buffer(torch.int64, 1, InTensor(source))))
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
            if isinstance(buffer.home, InTensor | InFloat):
                self.assembler.operand(buffer.home.value)

    def _run(self, statements: list[Statement]) -> None:
        external = self._external(statements)
        self._allocate(statements)
        if self._poller.may_be_long:
            inputs = set(self.graph.inputs)
            tensors = [tensor for buffer in external if (tensor := _tensor_of(buffer)) and tensor in inputs]
            self._poller.pin_if_long(tensors)
        self.addresses.bind(external)
        for statement in statements:
            if isinstance(statement, Loop) and isinstance(statement.count, Count):
                self.addresses.length(statement.count.length)
        self._poller.unlock_if_long()
        self._launch(statements)
        self._poller.end_run()

    def _restore(self, statements: list[Statement]) -> None:
        self.addresses.forget()
        self.addresses.bind(self._external(statements))
        self._launch(statements)

    def _launch(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._poller.before(statement)
            if statement in self._restores:
                self._unwinder.undo_with(functools.partial(self._restore, self._restores[statement]))
            if isinstance(statement, Loop):
                self._loop(statement)
            else:
                with self._unwinder.around(statement):
                    self._kernel(self.launches[statement])

    def _kernel(self, launch: Launch) -> None:
        kernel, sizing = launch.kernel, self._sizing
        code = self.libraries[kernel].addresses[kernel]
        tasks, surplus = map(sizing.word, launch.threads or Threads(_tasks(kernel), 0))
        operands = [self.addresses.operand(buffer, offset) for buffer, offset in launch.operands]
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
                self.addresses.open(window)
        skip = None
        if isinstance(loop.count, Count):
            length, divisor, remainder = loop.count
            skip = assembler.emit("count", counter, self.addresses.length(length), divisor, remainder, LATER)
        elif type(loop.count) is Size:
            skip = assembler.emit("count", counter, self._sizing.slot(loop.count), 1, False, LATER)
        else:
            assembler.emit("set", counter, loop.count)

        def body() -> None:
            self._launch(loop.body)
            for window in windows:
                self.addresses.advance(window)

        self._poller.repeat(loop, counter, body)
        if skip is not None:
            assembler.point_here(skip, "if_zero")


def _describe(statement: Launched, target: Target) -> Launch:
    if isinstance(statement, Attend):
        from ..codegen import attention_kernel  # as in `lower/rules`, only once a graph needs it

        return attention_kernel.describe(statement, target)
    if isinstance(statement, Fourier):
        from ..codegen import fourier_kernel

        return fourier_kernel.describe(statement, target)
    if isinstance(statement, Contract):
        return contract_kernel.describe(statement, target)
    if isinstance(statement, Convolve):
        from ..codegen.convolution import kernel

        return kernel.describe(statement, target)
    if isinstance(statement, Routine):
        from ..codegen import routines

        return routines.describe(statement, target)
    return map_kernel.describe(statement, target)


def _tensor_of(buffer: Buffer) -> Value | None:
    if isinstance(buffer.home, InSequence):
        return buffer.home.row
    return buffer.home.value if isinstance(buffer.home, InTensor) else None


@functools.lru_cache(maxsize=1024)
def _tasks(kernel: KernelSpec) -> int:
    return kernel.tasks()
