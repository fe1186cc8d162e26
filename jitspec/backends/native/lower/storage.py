"""Where the values of a graph lie, as views of buffers.

Torch interleaves the parts of a complex tensor. One that kernels compute starts as two *planes* instead, a
buffer for each part, which vectors load without shuffles and which fusion can remove. It is interleaved when
torch, the caller or a view first needs that, and then stays so.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from ....core.ir import Value, need
from ....core.sizes import divide, exact_quotient, same
from ....core.tensor_spec import TensorSpec, extent
from ..ir.complex_numbers import COMPLEX, Parts
from ..ir.expressions import DTYPES, load
from ..ir.statements import Statement
from ..ir.views import Buffer, FloatBuffer, InFloat, InTensor, View
from .builder import Builder


def new_buffer(spec: TensorSpec) -> Buffer:
    """Scratch memory for a tensor, as torch lays it out."""
    parts = 2 if spec.dtype.is_complex else 1
    return Buffer(spec.dtype.to_real(), parts * extent(spec.shape, spec.strides))


def laid_out(buffer: Buffer, spec: TensorSpec, offset: int = 0) -> View:
    """A tensor in a buffer. A complex one gets a last dimension for its parts, as from `view_as_real`."""
    if not spec.dtype.is_complex:
        return View(buffer, offset, spec.shape, spec.strides)
    return View(buffer, 2 * offset, (*spec.shape, 2), (*(2 * stride for stride in spec.strides), 1))


def new_planes(spec: TensorSpec) -> Parts:
    size, dtype = extent(spec.shape, spec.strides), spec.dtype.to_real()
    return Parts(*(View(Buffer(dtype, size), 0, spec.shape, spec.strides) for _ in range(2)))


def check_supported(spec: TensorSpec) -> None:
    need(spec.device.type == "cpu", f"it runs on {spec.device.type}")
    need(spec.dtype in DTYPES or spec.dtype in COMPLEX, f"it uses {spec.dtype}")


class Storage:
    """`given` says where inputs lie that are not tensors of their own. `add` takes a base's copy."""

    def __init__(self, given: dict[Value, View], add: Callable[[list[Statement], Value], None]) -> None:
        self._given, self._add = given, add
        self.buffers = {value: view.buffer for value, view in given.items()}
        self.planes: dict[Value, Parts] = {}  # of the complex bases that have no buffer yet

    def buffer(self, owner: Value) -> Buffer:
        self.interleave(owner)
        if owner not in self.buffers:
            self.buffers[owner] = new_buffer(owner.tensor)
            self.buffers[owner].home = InTensor(owner)
        return self.buffers[owner]

    def interleave(self, base: Value) -> None:
        if (planes := self.planes.pop(base, None)) is not None:
            builder, self.buffers[base] = Builder(), new_buffer(base.tensor)
            for part, plane in zip(
                Parts.of_pairs(laid_out(self.buffers[base], base.tensor)), planes, strict=True
            ):
                builder.store(part, plane)
            self._add(builder.statements, base)

    def stored(self, value: Value, fresh: dict[Value, Buffer] | None = None) -> View:
        """A tensor's memory as torch lays it out. `fresh` has the buffers of a node's results."""
        spec, owner = value.tensor, value if value.offset is None else value.base
        check_supported(spec)
        need(not owner.tensor.trait, f"it takes a {owner.tensor.trait} tensor")
        view = laid_out(fresh[owner] if fresh else self.buffer(owner), spec, value.offset or 0)
        if value is not owner and not view.is_empty:
            low, high = view.span()
            need(low >= 0 and high <= view.buffer.size, "it looks outside the tensor that it was given")
        return view._replace(offset=view.offset + self._given[owner].offset) if owner in self._given else view

    def view(self, value: Value, fresh: dict[Value, Buffer] | None = None) -> View:
        """A real tensor, or a Python float."""
        if value.spec is None:
            need(value.is_float, "it takes a Python value that varies")
            return View(self.buffers.setdefault(value, FloatBuffer(InFloat(value))), 0, (), ())
        need(not value.spec.dtype.is_complex, f"it has no kernel for {value.spec.dtype}")
        need(not value.spec.trait, f"it takes a {value.spec.trait} tensor")
        return self._in_plane(value) or self.stored(value, fresh)

    def _in_plane(self, value: Value) -> View | None:
        """A real view of a complex tensor that takes only one of its parts, as `z.imag` does."""
        if value.base not in self.planes or value.offset is None:
            return None
        spec = value.tensor
        offset, part = divide(value.offset, 2)
        dims = zip(spec.shape, spec.strides, strict=True)
        halves = [0 if same(size, 1) else exact_quotient(stride, 2) for size, stride in dims]
        strides = tuple(half for half in halves if half is not None)
        if type(part) is not int or len(strides) < len(halves):
            return None
        return View(self.planes[value.base][part].buffer, offset, spec.shape, strides)

    def parts(self, value: Value) -> Parts:
        spec, offset = value.tensor, value.offset
        if value.base not in self.planes or offset is None:
            return Parts.of_pairs(self.stored(value))
        return self.planes[value.base].map(lambda plane: View(plane.buffer, offset, spec.shape, spec.strides))

    def resolved(self, builder: Builder, value: Value) -> View | Parts:
        """Any operand that is only read. A conjugate or negative bit is applied by a copy, which fuses."""
        if value.spec is None or not (value.spec.dtype.is_complex or value.spec.trait):
            return self.view(value)

        def negated(view: View) -> View:
            return builder.compute(-load(view), view.dtype)

        if value.spec.trait == "neg":
            need(value.spec.dtype in (torch.float32, torch.float64), "it takes a neg tensor")
            return negated(self._in_plane(value) or self.stored(value))
        parts = self.parts(value)
        return parts._replace(imag=negated(parts.imag)) if value.spec.trait == "conj" else parts
