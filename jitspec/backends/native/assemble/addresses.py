"""Assembles the instructions that put the addresses of buffers in slots."""

from __future__ import annotations

import torch

from ....core import sizes
from ....core.general import GraphChecks
from ....core.ir import Value
from ....core.sizes import Size
from ....core.tensor_spec import extent
from ....host import torch_layout
from ..ir.statements import Lowered, Statement, Window
from ..ir.views import Buffer, InBuffer, InConstant, InFloat, InSequence, InTensor
from ..machine import ANY, BOUND_RANK, ONE, SCRATCH
from ..machine.fields import RELATIONS, slot_word
from . import scratch
from .assembler import Assembler

# Up to this many written inputs are compared with every other input. With more, one sorted sweep is used.
MAX_PAIRED = 16
_KERNEL_TYPES = torch.Tensor, torch.nn.Parameter  # in a kernel, these pass for each other


class Addresses:
    """`statements` are all that may run, those that undo writes included."""

    def __init__(
        self, assembler: Assembler, lowered: Lowered, statements: list[Statement], checks: GraphChecks
    ) -> None:
        self._assembler, self._sizing, self._lowered = assembler, assembler.sizing, lowered
        self._offsets, self.fixed_bytes = scratch.place(statements)
        defining = enumerate(checks.nodes.values(), 1)
        stages = {variable: stage for stage, check in defining for variable, _ in check.definitions}
        self._bins = scratch.share_bins(statements, stages) if lowered.graph.is_general else {}
        self._written = {buffer.holder for statement in statements for buffer in statement.writes}
        self._slots: dict[Buffer | Value | scratch.Bin, int] = {}
        self._bound: set[Buffer] = set()  # whose slots are current

    @property
    def scratch_bytes(self) -> int:
        """At the recorded sizes."""
        return self.fixed_bytes + sum(b.hint for b in set(self._bins.values()) if not b.fits_previous)

    def check_inputs(self) -> None:
        """Bind the inputs. Fusion has assumed that those which are written overlap no other."""
        buffers = {
            v: buffer for v, buffer in self._lowered.input_buffers.items() if not sizes.same(buffer.size, 0)
        }
        changed = {value.base for node in self._lowered.graph.nodes for value in node.writes}
        written = [buffer for value, buffer in buffers.items() if value in changed]
        used = {buffer for statement in self._lowered.statements for buffer in statement.reads}
        others = [
            buffer
            for value, buffer in buffers.items()
            if value not in changed and (written or buffer in used)
        ]
        self.bind(written + others)
        if len(written) > MAX_PAIRED:
            spans = [(0, *self._span(buffer), True) for buffer in written]
            spans += [(0, *self._span(buffer), False) for buffer in others]
            self._assembler.emit("apart_many", spans)
        elif written and len(written + others) > 1:
            self._assembler.emit("apart", len(written), list(map(self._span, written + others)))

    def _span(self, buffer: Buffer) -> tuple[int, int]:
        return self._slots[buffer], self._sizing.word(buffer.nbytes)

    def forget(self) -> None:
        """Each buffer has to be bound again."""
        self._bound.clear()

    def bind(self, buffers: list[Buffer]) -> None:
        """Put each buffer's address in its slot."""
        assembler, tensors = self._assembler, []
        unbound = [buffer for buffer in dict.fromkeys(buffers) if buffer not in self._bound]
        for buffer in unbound:
            home = buffer.home
            slot = self._slots[buffer] = self._slots.get(buffer) or assembler.slot()
            if isinstance(home, InConstant):
                assembler.address(home.tensor)
                assembler.emit("set", slot, home.tensor.data_ptr())
            elif isinstance(home, InFloat):
                assembler.emit("bind_float", slot, assembler.operand(home.value), assembler.address(float))
            elif isinstance(home, InTensor):
                tensors.append(self._binding(buffer, home.value, self._sizing.word(buffer.nbytes), []))
            else:
                assert isinstance(home, InSequence)
                self._bind_rows(buffer, home)
        self._bind_tensors(tensors)
        self._bound.update(unbound)

    def slot(self, buffer: Buffer) -> int:
        """Bind one buffer, and return its slot."""
        self.bind([buffer])
        return self._slots[buffer]

    def _bind_tensors(self, bindings: list[tuple[int, ...]]) -> None:
        if bindings:
            self._assembler.emit("bind", *map(self._assembler.address, _KERNEL_TYPES), bindings)

    def _bind_rows(self, buffer: Buffer, home: InSequence) -> None:
        assembler, slot, row = self._assembler, self._slots[buffer], home.row.tensor
        rows, row_bytes = slot_word(self.length(home.length)), self._sizing.word(buffer.nbytes)
        outer, total = (rows, self._sizing.word(extent(row.shape, row.strides))), assembler.slot()
        assembler.emit("add_product", total, 0, 1, row_bytes, rows)
        self._bind_tensors([self._binding(buffer, home.row, slot_word(total), [outer])])
        if home.reverse:  # start at the last row
            assembler.emit("add_product", slot, slot_word(slot), 1, row_bytes, rows)
            self._offset(slot, slot, -buffer.nbytes)

    def _binding(
        self, buffer: Buffer, value: Value, nbytes: int, outer: list[tuple[int, int]]
    ) -> tuple[int, ...]:
        """A record for `bind`. `outer` has the dimension of the rows, if it is a scan's tensor."""
        assembler, spec = self._assembler, value.tensor
        tensor, dims = assembler.operand(value), outer + assembler.dims(spec)
        rank = len(dims)
        has_variables = any(word < ANY for dim in dims for word in dim)  # such a word names a slot
        if has_variables or rank > BOUND_RANK:
            assembler.check_tensor(tensor, spec, dims, _KERNEL_TYPES)
            dims = []
        shape, strides = zip(*dims, *[(ANY, ANY)] * (BOUND_RANK - len(dims)), strict=True)
        data = nbytes, spec.dtype.itemsize, buffer in self._written, torch_layout.dtype_code(spec.dtype)
        return self._slots[buffer], tensor, *data, rank, *shape, *strides

    def _offset(self, slot: int, source: int, nbytes: int) -> None:
        distance = (1, self._sizing.slot(nbytes)) if type(nbytes) is Size else (nbytes, ONE)
        self._assembler.emit("offset", slot, source, *distance)

    def length(self, value: Value) -> int:
        """The slot with the length of a scan."""
        if value not in self._slots:
            self._slots[value] = self._assembler.unbox(value)
            self._assembler.emit("holds", [(slot_word(self._slots[value]), RELATIONS[">="], 1)])
        return self._slots[value]

    def _location(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """A slot, and the bytes from the address in it."""
        if isinstance(buffer.home, InBuffer):
            return self._location(buffer.home.parent, buffer.home.offset + offset)
        offset *= buffer.dtype.itemsize
        if (shared := self._bins.get(buffer)) is not None:
            return self._bin_slot(shared), offset
        if buffer.is_scratch:
            return SCRATCH, self._offsets[buffer] + offset
        return self._slots[buffer], offset

    def _bin_slot(self, shared: scratch.Bin) -> int:
        if shared not in self._slots:
            previous = shared.previous
            unused = () if previous is None else (self._bin_slot(previous), previous.capacity)
            self._slots[shared] = self._sizing.reserve(shared.nbytes, *unused)
        return self._slots[shared]

    def operand(self, buffer: Buffer, offset: int) -> tuple[int, int]:
        """A location whose bytes are a constant."""
        slot, nbytes = self._location(buffer, offset)
        if type(nbytes) is not Size:
            return slot, nbytes
        moved = self._assembler.slot()
        self._offset(moved, slot, nbytes)
        return moved, 0

    def open(self, window: Window) -> None:
        self._slots[window.buffer] = self._assembler.slot()
        self._offset(self._slots[window.buffer], *self._location(*window.start.start))

    def advance(self, window: Window) -> None:
        slot = self._slots[window.buffer]
        self._offset(slot, slot, window.step * window.buffer.dtype.itemsize)
