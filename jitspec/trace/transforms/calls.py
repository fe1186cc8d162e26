"""Calls into torch that a transform rewrites. Only their operators can stand for them."""

from __future__ import annotations

import types
from typing import Any

import torch

from ...core import ir, ops
from ...core.ir import Node
from ...core.ops import Call
from ...core.tensor_spec import is_tensor
from ...host import torch_func, torch_private
from .. import sites
from ..graph.dispatch import tensors_in
from ..refusal import Refusal
from ..state import State
from ..tensors.torch_calls import TorchCall
from ..verdict import HIDDEN, Verdict

INSIDE = "inside a torch.func transform"


def is_transformed(state: State, args: Any = ()) -> bool:
    """Wrappers outlive their level in the function that `vjp` returns."""
    if not state.uses_transforms:
        return False
    is_inside = torch_func.has_level() or torch_func.has_dual_level()
    return is_inside or any(map(torch_func.is_wrapped, tensors_in(args)))


def refuse_inside(state: State, what: str, args: Any = ()) -> None:
    if is_transformed(state, args):
        raise Refusal(f"it {what} {INSIDE}")


def pin_sizes(state: State, tensors: Any, nodes: list[Node]) -> None:
    table = state.sizes
    if table.is_active:
        table.catch_up()
        values = [state.operators.value(torch_func.plain(tensor)) for tensor in tensors_in(tensors)]
        table.pin([values, *(node.inputs for node in nodes)])


def follow_sizes(state: State, function: Any, args: Any, kwargs: dict[str, Any]) -> Verdict:
    """The verdict on a call that belongs to a transform, and computes with nothing but its arguments."""
    if state.sizes.is_active:
        state.sizes.catch_up()
    start = len(state.operators.nodes)

    def finish(result: Any) -> None:
        nodes, arguments = state.operators.nodes[start:], [args, *kwargs.values()]
        if state.twins is not None:
            state.twins.follow(function, args, kwargs, nodes, result)
        if state.twins is None:  # also if they have given up just now
            state.use(arguments)
            pin_sizes(state, arguments, nodes)

    return HIDDEN._replace(after=finish)


def judge(state: State, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Verdict:
    """The verdict on a call for which `is_transformed` holds."""
    if ops.named(name).call is Call.SETS_REQUIRES_GRAD and torch_func.is_wrapped(args[0]):
        return follow_sizes(state, function, args, kwargs)  # only the transform's own level sees the flag
    frame = state.frame()
    call = TransformedCall(state, frame, function, name, args, kwargs)

    def shows(callee: types.FrameType) -> bool:
        return callee.f_back is frame and not torch_func.is_operator_rule(callee)

    return call.verdict()._replace(hides_frames=True, shows=shows)


class TransformedCall(TorchCall):
    """Its `tensors` are the plain ones beneath its arguments."""

    def __init__(
        self, state: State, frame: Any, function: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> None:
        _check_dispatched(name, args, kwargs)
        super().__init__(state, frame, function, name, args, kwargs)
        layers = [layer for tensor in self.tensors for layer in torch_func.layers(tensor)[:-1]]
        self._is_differentiated = torch_func.has_dual_level() or not all(map(torch_func.is_batched, layers))
        self.tensors = list(map(torch_func.plain, self.tensors))
        if name == "_make_dual":
            self._guard_primal(self.tensors[0])

    def _guard_primal(self, primal: torch.Tensor) -> None:
        """An inference tensor takes no tangent, and its spec does not show that it is one."""
        if (base := self.operators.value(primal).base) in self.operators.inputs:
            self.operators.facts[base, torch_private.TensorBase.is_inference] = primal.is_inference()

    def _composite(self) -> None:
        return None

    def _has_sizes(self, nodes: list[Node]) -> bool:
        return self.state.sizes.is_active

    def _derive_or_pin(self, nodes: list[Node], result: Any) -> None:
        if self.state.twins is not None:
            is_indexing = self.facts.call in (Call.GET_ITEM, Call.SET_ITEM)
            self.state.twins.follow(self.function, self.args, self.kwargs, nodes, result, is_indexing)
        if self.state.twins is None:  # also if they have given up just now
            self._pin_sizes(nodes)

    def _has_unseen_history(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        return False

    def _finish_tensors(self, nodes: list[Node], returned: list[torch.Tensor], result: Any) -> None:
        plain = list(map(torch_func.plain, returned))
        if self.facts.composite is None and self._needs_whole(nodes, plain):
            self.record_whole(result)
        if self._has_sizes(nodes):
            self._derive_or_pin(nodes, result)
        # A derivative has a float as the number that it is now.
        is_fixed = self._is_differentiated or any(node.op is ir.expect for node in nodes)
        if self.followed and (is_fixed or not self._pass_float(nodes)):
            self.state.use(self.followed)

    def _record_warning(self, site: sites.Site, result: Any) -> None:
        raise Refusal(f"{self.name} issues a warning {INSIDE}", "Do as the warning says.")

    def record_whole(self, result: Any) -> Node:
        raise Refusal(f"it calls {self.name} {INSIDE}, and torch's dispatcher does not see all that it does")


def _check_dispatched(name: str, args: Any, kwargs: dict[str, Any]) -> None:
    facts = ops.named(name)
    # A composite takes the same path for a wrapper as it does under the recorder.
    is_on_wrapper = bool(args) and is_tensor(args[0]) and torch_func.is_wrapped(args[0])
    differs = facts.composite is not None and not is_on_wrapper
    if differs or facts.call in (Call.DETACHES, Call.SETS_REQUIRES_GRAD) or kwargs.get("requires_grad"):
        raise Refusal(f"it calls {name} {INSIDE}, and torch's dispatcher does not see all that it does")
