"""Makes the few nodes of a backward graph that torch's autograd did not run, and so were not recorded."""

from __future__ import annotations

from typing import Any

import torch

from ..core import sizes
from ..core.ir import Mode, Node, Value
from ..core.tensor_spec import TensorSpec, contiguous_strides

aten = torch.ops.aten


def untracked(spec: TensorSpec) -> TensorSpec:
    return spec._replace(type=torch.Tensor, requires_grad=False)


def contiguous(spec: TensorSpec, shape: tuple[int, ...] | None = None) -> TensorSpec:
    """A new tensor of the same dtype, and by default of the same shape."""
    shape = spec.shape if shape is None else shape
    return untracked(spec)._replace(shape=shape, strides=contiguous_strides(shape))


def integer_for(variable: sizes.Variable) -> Value:
    """An input that defines the variable."""
    value = Value(name=variable.name)
    value.integer = variable.size
    return value


class NodeBuilder:
    def __init__(self, mode: Mode) -> None:
        self.nodes: list[Node] = []
        self._mode = mode

    def emit(self, op: Any, args: tuple[Any, ...], result: TensorSpec, **kwargs: Any) -> Value:
        self.nodes.append(Node(op, args, kwargs, Value(result), self._mode))
        return self.nodes[-1].results

    def zeros(self, like: TensorSpec) -> Value:
        return self.emit(aten.zeros.default, (like.shape,), contiguous(like), dtype=like.dtype)

    def copy(self, value: Value) -> Value:
        layout = torch.contiguous_format
        return self.emit(aten.clone.default, (value,), contiguous(value.tensor), memory_format=layout)

    def transpose(self, matrix: Value) -> Value:
        spec = matrix.tensor._replace(shape=matrix.tensor.shape[::-1], strides=matrix.tensor.strides[::-1])
        view = self.emit(aten.t.default, (matrix,), spec)
        view.view_of(matrix, 0)
        return view

    def cat_rows(self, matrices: list[Value]) -> Value:
        first, rows = matrices[0].tensor, sum(matrix.tensor.shape[0] for matrix in matrices)
        return self.emit(aten.cat.default, (matrices,), contiguous(first, (rows, first.shape[1])))
