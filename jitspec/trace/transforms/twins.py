"""Sizes that vary under a transform.

Batching rules and derivatives compute with sizes in C++. So each wrapper gets a *twin*, which is the same
wrapper around a shadow, and each call on wrappers is made again on their twins, as in `sizes/rerun.py`. The
twins build history of their own, through which the engine runs too. At the first call that cannot be followed
like that, all the sizes that transforms have met are pinned.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch

from ...core import ops, sizes
from ...core.ir import Node
from ...core.tensor_spec import TensorSpec
from ...host import signals, torch_func, torch_private
from ..graph.dispatch import tensors_in
from ..graph.operators import out_of_place
from ..sizes.matmul import symbolic_matmul
from ..sizes.rerun import Differs, Lockstep
from ..sizes.shadows import LAYOUT_QUERIES, Shadow, size_of, usual_answer
from ..state import State

aten = torch.ops.aten

# Their batching rules read the batch size as a plain int, but use it only to expand an operand that has no
# batch (`ensure_has_bdim` in ATen). If the operator itself comes next, there was none.
_ONLY_EXPAND = (
    aten.cat.default,
    aten.gather.default,
    aten.gelu_backward.default,
    aten.scatter.value,
    aten.scatter.src,
    aten.scatter_add.default,
)


class Twins(Lockstep):
    # To read a shadow's sizes as plain ints, torch 2.13 always dispatches `size`. Torch 2.16 converts them
    # once and keeps the ints, so an answer that is meant for `_ONLY_EXPAND` would reach other rules too.
    _shadows_ask = torch_private.VERSION > (2, 13)

    def __init__(self, state: State) -> None:
        super().__init__(state.sizes, [])
        self._state = state
        self._twins: dict[int, tuple[weakref.ref[torch.Tensor], torch.Tensor]] = {}  # by the wrapper's id
        self._met: list[Any] = []  # the values and sizes that are to be pinned if a call cannot be followed
        self._batches: dict[int, int] = {}  # by level, the size of the latest `vmap` there
        state.sizes.wrapper_spec = self._spec_of
        state.operators.clean_ups.append(self._close)  # or the cycle would keep the caller's tensors alive

    def note_batch(self, level: int, number: int) -> None:
        size = self._state.scalars.size(number)
        self._batches[level] = number if size is None else size
        self._met.append(size)

    def follow(
        self, function: Any, args: Any, kwargs: Any, nodes: list[Node], result: Any, is_indexing: bool = False
    ) -> None:
        """Derive the nodes that a call has just dispatched, or give up."""
        table, size_for = self._table, self._state.scalars.size
        self._pending, self._shadows = collections.deque(nodes), {}
        self._met += [(node.inputs, node.outputs) for node in nodes]
        self._met += [
            table.operators.value(torch_func.plain(t)) for t in tensors_in((args, *kwargs.values()))
        ]
        table.operators.uninstall()
        try:
            with table.conditions:
                args, kwargs = self.stand_ins((args, kwargs), size_for)
                self._met.append(_sizes_among((args, *kwargs.values())))
                if is_indexing:
                    args = args[0], self.without_indices(args[1]), *args[2:]
                self.install()
                with symbolic_matmul():
                    again = function(*args, **kwargs)
                self.uninstall()
                self._adopt(again, result)
        except Exception as error:
            signals.pass_on(error)
            self.give_up()
            table.covered.update(nodes)
        finally:
            self.uninstall()
            table.operators.install()

    def give_up(self) -> None:
        self._table.pin(self._met)
        self._close()

    def _close(self) -> None:
        self._state.twins = self._table.wrapper_spec = None

    def _twin_of(self, wrapper: torch.Tensor) -> torch.Tensor | None:
        reference, twin = self._twins.get(id(wrapper), (None, None))
        return twin if reference is not None and reference() is wrapper else None

    def _stand_in(self, tensor: torch.Tensor) -> Any:
        twin = self._twin_of(tensor) if torch_func.is_wrapped(tensor) else super()._stand_in(tensor)
        if twin is None:
            raise Differs
        return twin

    def _shadow(self, value: Any, requires_grad: bool = False) -> Shadow:
        with torch_func.without_levels():  # which would wrap it
            return super()._shadow(value, requires_grad)

    def _adopt(self, again: Any, result: Any) -> None:
        if type(result) is bool:
            return self.finish(again, result)
        twins, tensors = list(tensors_in(again)), list(tensors_in(result))
        self.finish(list(map(torch_func.plain, twins)), list(map(torch_func.plain, tensors)))
        for twin, tensor in zip(twins, tensors, strict=True):
            if torch_func.is_wrapped(tensor):
                self._twins[id(tensor)] = weakref.ref(tensor), twin
            # A level holds its batch size as a plain int, so a rule that uses it shows only here.
            if any(size_of(size) != self._batches[level] for level, size in torch_func.batches(twin)):
                raise Differs

    def _spec_of(self, wrapper: torch.Tensor) -> TensorSpec | None:
        """What Python sees of a wrapper, if it has variables."""
        if (twin := self._twin_of(wrapper)) is None:
            self.give_up()
            return None
        with self._table.conditions:
            layout = tuple(map(size_of, twin.shape)), tuple(map(size_of, twin.stride()))
            shape, strides = sizes.map_sizes(layout, self._table.conditions.resolve)
        is_general = sizes.is_symbolic((shape, strides))
        return TensorSpec(torch.Tensor, shape, strides, twin.dtype, twin.device) if is_general else None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.size.default and self._pending and self._pending[0].op in _ONLY_EXPAND:
            return sizes.hints(tuple(self._table.spec(self._values[id(args[0])][1]).shape))
        if op in LAYOUT_QUERIES and self._shadows_ask:
            return usual_answer(op, args[0])
        if not (ops.of(op).in_place_is_view and torch_private.signature(op).written):
            return super().__torch_dispatch__(op, types, args, kwargs)
        # A node holds an in-place view, such as the `squeeze_` in `matmul`, as an ordinary one.
        view = super().__torch_dispatch__(out_of_place(op), types, args, kwargs)
        with torch_private.without_python_dispatch():
            args[0].data = view
        self._values[id(args[0])] = args[0], self._values[id(view)][1]
        return args[0]


def _sizes_among(obj: Any) -> list[int]:
    if type(obj) is slice:
        obj = obj.start, obj.stop, obj.step
    if isinstance(obj, (tuple, list)):
        return [size for item in obj for size in _sizes_among(item)]
    return [size_of(obj)] if type(obj) is torch.SymInt else []
