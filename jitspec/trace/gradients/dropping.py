"""Old gradients that the call throws away unread, as `zero_grad` does.

The recording lets go of them when eager would, and an entry may write the new gradients into them.
"""

from __future__ import annotations

import itertools
import weakref

import torch

from ...core.ir import Graph
from ...core.paths import Path
from ...host import torch_private
from ..state import Outside, State
from . import marks

_GRAD = torch_private.TensorBase, "grad"


def drop(state: State, leaf: Outside) -> None:
    """The call is about to set this leaf's `.grad` to None. Do so now, and see if the gradient dies.

    One that lives on is no spare: the call may have put it aside, to use it if a later branch goes otherwise.
    """
    record = state.known.get(id(leaf.obj.grad))
    if record is None or record.path != leaf.path.field(*_GRAD) or not _is_untouched(state, record):
        return
    operators = state.operators
    old = weakref.ref(record.obj)
    operators.uninstall()
    stand_in = torch.empty(0, device="cpu")
    operators.install()
    _hold(state, leaf, record, stand_in)
    leaf.obj.grad = None
    if (survivor := old()) is not None:
        _hold(state, leaf, record, survivor)
    else:
        nodes = (node for node in reversed(operators.nodes) if not marks.is_mark(node))
        state.dropped_after[record.path] = next(nodes, None)


def _is_untouched(state: State, record: Outside) -> bool:
    """Whether the recording will have no more questions about it."""
    is_used = state.sources[record.path] in state.operators.used or id(record.obj) in state.written
    return not (is_used or record.namespace or record.obj.requires_grad)


def _hold(state: State, leaf: Outside, record: Outside, tensor: torch.Tensor) -> None:
    """Have the recording refer to `tensor` wherever it refers to the gradient."""
    del state.known[id(record.obj)]
    state.known[id(tensor)] = record
    record.obj = state.log.seen[record.path] = leaf.fields[_GRAD] = tensor
    state.operators.bind(tensor, state.sources[record.path])


def dropped(state: State, graph: Graph) -> dict[Path, bool]:
    """See `Trace.dropped`."""
    if not state.dropped_after or state.operators.hides_inputs:
        return {}
    certain = {None, *itertools.takewhile(lambda node: not node.may_fail, graph.nodes)}
    return {path: node in certain for path, node in state.dropped_after.items()}
