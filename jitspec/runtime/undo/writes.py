"""Saves the elements that a call to torch is about to write, and no others.

Other threads may be writing the rest of the tensor, and it may be far larger than the part that changes.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core import ir, ops, sizes
from ...core.ir import Graph, Node, Value
from ...core.ops import Region
from ...host import torch_private
from . import draws

aten = torch.ops.aten
MAX_BLIND_SAVE = 1 << 18  # bytes, which take about as long to copy as a custom operator does to call
Restore = Callable[[], object]
Save = Callable[..., Restore]  # takes the tensor that is written, then the operands that say where


class Write(NamedTuple):
    save: Save | None  # None if these elements are saved already
    operands: tuple[Any, ...]  # the tensor that is written comes first
    bumps: int  # what it adds to that tensor's version


def _save_all(target: torch.Tensor) -> Restore:
    if 0 in target.stride():  # an expanded tensor cannot be written to
        target = target[tuple(slice(None if stride else 1) for stride in target.stride())]
    return functools.partial(target.copy_, target.clone())


def _copied(key: Any) -> Any:
    """The call may go on to change an index."""
    if isinstance(key, torch.Tensor):
        return key.clone()
    if isinstance(key, np.ndarray):
        return key.copy()
    if isinstance(key, slice):
        return slice(*_copied((key.start, key.stop, key.step)))
    return type(key)(map(_copied, key)) if type(key) in (tuple, list) else key


def _save_item(target: torch.Tensor, key: Any) -> Restore:
    key = _copied(key)
    return functools.partial(operator.setitem, target, key, target[key].clone())


def _save_indexed(target: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Restore:
    indices = _copied(indices)
    old = torch_private.direct(aten.index.Tensor)(target, indices)
    return functools.partial(torch_private.direct(aten.index_put_.default), target, indices, old)


def _save_along(target: torch.Tensor, dim: int, index: torch.Tensor) -> Restore:
    if target.dim() == 0:
        return _save_all(target)
    return _save_indexed(target.movedim(dim, 0), [index.reshape(-1)])


def _save_rows(target: torch.Tensor, rows: torch.Tensor) -> Restore:
    return _save_indexed(target, [rows])


def _save_scattered(target: torch.Tensor, dim: int, index: torch.Tensor) -> Restore:
    return functools.partial(target.scatter_, dim, index.clone(), target.gather(dim, index))


def _save_masked(target: torch.Tensor, mask: torch.Tensor) -> Restore:
    """It looks only at the mask's own elements, which are few if it picks whole rows."""
    if target.dim() == 0 or target.numel() == 0:
        return _save_all(target)
    mask = mask.expand(target.shape)
    dims = [dim for dim in range(mask.dim()) if mask.stride(dim)] or [0]
    own = mask[tuple(slice(None) if dim in dims else 0 for dim in range(mask.dim()))]
    positions = dict(zip(dims, own.nonzero(as_tuple=True), strict=True))
    return _save_indexed(target, [positions.get(dim) for dim in range(dims[-1] + 1)])


def _save_flat(target: torch.Tensor, index: torch.Tensor) -> Restore:
    if target.dim() == 0:
        return _save_all(target)
    return _save_indexed(target, torch.unravel_index(index, target.shape))


# How to save each kind of region, and the parameters after the tensor that say where it is.
_SAVES: dict[Region, tuple[Save, tuple[str, ...]]] = {
    Region.ITEM: (_save_item, ("key",)),
    Region.INDICES: (_save_indexed, ("indices",)),
    Region.SLICES: (_save_along, ("dim", "index")),
    Region.ROWS: (_save_rows, ("indices",)),
    Region.GATHERED: (_save_scattered, ("dim", "index")),
    Region.MASKED: (_save_masked, ("mask",)),
    Region.FLAT: (_save_flat, ("index",)),
}


def _name(op: Any) -> str:
    """The name of one of torch's own functions, which says what it writes. Any other has none."""
    if isinstance(op, torch_private.Operator):
        return torch_private.signature(op).name if torch_private.is_aten(op) else ""
    is_function_apply = isinstance(getattr(op, "__self__", None), type)
    return "" if is_function_apply or isinstance(op, torch_private.OPERATOR_WRAPPERS) else op.__name__


def _region(op: Any, kwargs: dict[str, Any]) -> Region | None:
    """The part of its first argument that a call writes, if it leaves the rest alone."""
    return ops.of(op).writes_only if _name(op) and "out" not in kwargs else None


def _write_to(target: Any, op: Any, args: Sequence[Any], kwargs: dict[str, Any], bumps: int) -> Write:
    """The operands may be tensors or values."""
    region = _region(op, kwargs)
    if region is None or not args or target is not args[0]:
        return Write(_save_all, (target,), bumps)
    save, names = _SAVES[region]
    given = {**dict(zip(names, args[1:], strict=False)), **kwargs}
    return Write(save, (target, *(given[name] for name in names)), bumps)


def _targets(node: Node) -> list[Value]:
    """What a node writes. A call that was recorded whole names only bases, so look for the view."""
    if isinstance(node.op, torch_private.Operator):
        return list(node.writes)
    views = ir.values_in(node.kwargs.get("out", node.args[:1]))
    name = _name(node.op)
    is_python_operator = getattr(operator, name, None) is node.op  # such as `iadd` or `setitem`
    is_in_place = name.endswith("_") or is_python_operator or (name and "out" in node.kwargs)
    by_base = {view.base: view for view in views}
    if is_in_place and len(by_base) == len(views):
        return [by_base.get(value.base, value) for value in node.writes]
    return list(node.writes)


def is_costly_to_undo(node: Node, inputs: set[Value]) -> bool:
    """Whether it is a custom function that writes a large input. It may be only a row, but nothing says."""
    targets = [value for value in node.writes if value.base in inputs]
    return any(sizes.hint(value.tensor.nbytes) > MAX_BLIND_SAVE for value in targets) and not _name(node.op)


def hidden_writes(call: Node, body: Sequence[Node]) -> list[Value]:
    """What a custom function may write only a part of, given the nodes that its body was seen to run."""
    plain = [node for node in body if _name(node.op) and _region(node.op, node.kwargs) is None]
    whole = {_elements(value) for node in plain for value in _targets(node)}
    return [value for value in call.writes if _elements(value) not in whole]


def _in_inference_mode(save: Save, *operands: Any) -> Restore:
    return torch.inference_mode()(functools.partial(save(*operands)))


class Planner:
    """Says what to save before each node of a graph. It has to be asked in the order that they run."""

    def __init__(self, graph: Graph) -> None:
        self._inputs, self._mode = set(graph.inputs), graph.mode
        self._saved: set[Any] = set()  # the views that are saved whole

    def writes(self, node: Node) -> list[Write]:
        if node.op is ir.on_abandon:
            return [Write(functools.partial, node.args, 0)]
        targets = [value for value in _targets(node) if value.base in self._inputs] if node.writes else []
        if not targets:
            return []
        # Batch norm's writes are not in its schema, and so bump no version.
        is_undeclared = (
            isinstance(node.op, torch_private.Operator) and not torch_private.signature(node.op).written
        )
        counts = collections.Counter(targets)
        return [self._plan(node, target, 0 if is_undeclared else count) for target, count in counts.items()]

    def _plan(self, node: Node, target: Value, bumps: int) -> Write:
        write = _write_to(target, node.op, node.args, node.kwargs, bumps)
        if not self._saved.isdisjoint((_elements(target), _elements(target.base))):
            return Write(None, (target,), bumps)
        if write.save is _save_all:
            self._saved.add(_elements(target))
        if node.mode.inference and not self._mode.inference:  # only there can its tensors be written
            return write._replace(save=functools.partial(_in_inference_mode, write.save))  # type: ignore[arg-type]
        return write


def saved_whole(graph: Graph) -> list[Value]:
    """The views of inputs that a replay copies, because it writes them before a step that can fail."""
    planner = Planner(graph)
    writes = [write for node in graph.uncertain_part() for write in planner.writes(node)]
    return [write.operands[0] for write in writes if write.save is _save_all]


def _elements(value: Value) -> Any:
    """Equal for values that are known to cover the same elements."""
    spec = value.tensor
    return value if value.offset is None else (value.base, value.offset, spec.shape, spec.strides, spec.dtype)


class Spy(torch_private.DispatchMode):
    """For code that has no graph: calls `before(write, *operands)` ahead of each write to `tensors`."""

    def __init__(self, tensors: Sequence[torch.Tensor], before: Callable[..., None]) -> None:
        super().__init__()
        self._storages, self._before = set(map(torch_private.storage_id, tensors)), before

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = torch_private.bind(op, args, kwargs)
        written = torch_private.written_arguments(op, args, kwargs)
        declared = [item for arg in written for item in (arg if isinstance(arg, (list, tuple)) else [arg])]
        statistics = [named.get("running_mean"), named.get("running_var")]  # batch norm's schema omits them
        for targets, bumps in ((declared, 1), (statistics, 0)):
            for target in targets:
                if isinstance(target, torch.Tensor) and torch_private.storage_id(target) in self._storages:
                    write = _write_to(target, op, args, kwargs, bumps)
                    self._before(write, *write.operands)
        return draws.run(op, args, kwargs)
