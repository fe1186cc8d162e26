"""One run of autograd's engine. On the CPU it works in the calling thread, where the recorder sees it.

The operators that it dispatches stand for it, provided that they follow from the trace so far. So it must
not run into hooks or history from outside, nor into the derivative of a call that was recorded whole.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...core import constants, guards, rnn_steps
from ...core.ir import Node, Value
from ...core.tensor_spec import is_tensor
from ...host import frames, torch_autograd, torch_func, torch_leaves, torch_private
from .. import sites
from ..refusal import NeedsParts, NeedsSteps, Refusal
from ..state import Outside, State, writes
from ..verdict import HIDDEN, Verdict
from . import fields, general, marks, versions

aten = torch.ops.aten

_OUTSIDE = "Run the backward pass outside the jitted function."
_SHIFTS = (aten.add.Tensor, aten.sub.Tensor, aten.add_.Tensor, aten.sub_.Tensor, aten.rsub.Scalar)
_SCALES = (aten.mul.Tensor, aten.div.Tensor)  # each derivative applies the same operator to the gradient


def make_grads(state: State, outputs: Any, gradients: Any, is_grads_batched: bool) -> Verdict:
    """Torch checks the given gradients and makes the missing ones. That follows from their specs."""
    state.questions.reads_requires_grad = True
    state.open(outputs)
    state.open(gradients)
    if is_grads_batched:
        raise Refusal("it asks autograd for batched gradients", "Use torch.func.vmap.")
    state.operators.uninstall()
    torch_autograd.import_what_make_grads_does(with_gradients=any(map(is_tensor, gradients)))
    state.operators.install()
    for output, gradient in zip(outputs, gradients, strict=False):
        if is_tensor(output) and is_tensor(gradient):
            fields.compare_shapes(state, output, gradient)
    return HIDDEN


def run(state: State, roots: Any, *args: Any, **kwargs: Any) -> Verdict:
    named = dict(zip(torch_autograd.ENGINE_PARAMETERS, args, strict=False)) | kwargs
    if named.pop("disallow_implicit_grad_accumulation", False):
        raise Refusal("its backward pass checks that no gradients are summed", _OUTSIDE)
    call = EngineCall(state, roots, **named)
    return Verdict(call.finish, hides_frames=True, shows=call.shows)


def unroll_layers(nodes: Sequence[Node]) -> None:
    """For a call that needs more of their history than a plain backward pass of its own does."""
    if any(node.op is rnn_steps.steps and node.tracked for node in nodes):
        raise NeedsSteps("it needs the history of each step of a recurrent layer", _OUTSIDE)


def nodes_behind(
    starts: Sequence[torch_autograd.Node], is_end: Callable[[Any], bool]
) -> Iterator[torch_autograd.Node]:
    """Each autograd node that can be reached from `starts`, without going beyond an end."""
    seen, pending = set(starts), list(starts)
    while pending:
        yield (node := pending.pop())
        for following, _ in () if is_end(node) else node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)


class EngineCall:
    """It is made just before the engine runs. The parameters are the engine's own."""

    def __init__(
        self,
        state: State,
        roots: Any,
        grad_tensors: Any,
        keep_graph: Any,
        create_graph: Any,
        inputs: Any,
        allow_unreachable: Any,
        accumulate_grad: bool,
    ) -> None:
        if state.unless_backward is not None:
            raise NeedsParts(state.unless_backward.reason, state.unless_backward.advice)
        self.state, self.operators = state, state.operators
        state.use([keep_graph, create_graph, allow_unreachable])
        state.questions.reads_requires_grad = True
        self._roots, self._wanted = tuple(roots), tuple(inputs)
        self._gradients = grad_tensors
        self._accumulation: dict[Node, Value] = {}
        self._contexts: set[torch_autograd.Node] = set()  # of the custom functions that it went through
        self._keeps_graph, self._creates_graph = bool(keep_graph), bool(create_graph)
        if not all(map(is_tensor, (*self._roots, *self._wanted))):
            raise Refusal("its backward pass starts or ends at a GradientEdge", "Pass tensors.")
        if accumulate_grad and not all(tensor.is_leaf for tensor in self._wanted):
            raise Refusal("it asks backward() for the .grad of a tensor that is not a leaf", "Use grad().")
        self._pass = marks.BackwardPass()
        marks.add(state, self._pass, *self._roots)
        self._tracked = [node for node in self.operators.nodes if node.tracked]
        self._scaled: dict[int, tuple[Any, Value]] = {}  # by `Operators.orders`: a float, and its value
        self._check_forward_pass()
        if not self._wanted or any(map(state.find, self._wanted)):
            self._guard_leaves()
        outside = set(self.operators.came_with_history.values())
        self._behind = list(
            nodes_behind([root.grad_fn for root in self._roots if not root.is_leaf], outside.__contains__)
        )
        self._check_formulas()
        if own := [node for node in self._behind if node not in outside]:
            oldest = min(map(torch_autograd.creation_order, own))
            self._pass.written = versions.written_since(self.operators, oldest)
        if not self._wanted:
            self._wanted = (
                *(root for root in self._roots if root.is_leaf),
                *torch_autograd.leaves_among(self._behind),
            )
        if accumulate_grad:
            self._note_accumulation()
        self._start = len(self.operators.nodes)
        self._probe = sites.WarningProbe(sites.Site("", 0, torch_autograd.ENGINE_GLOBALS))
        self._detached: dict[Value, Value] = {}
        if self._creates_graph:
            self._detached = {
                n.results: n.args[0] for n in self.operators.nodes if n.op is aten.detach.default
            }
        self.operators.on_operator = self._note_operator

    # Before the pass

    def _check_forward_pass(self) -> None:
        if self._creates_graph or torch_private.any_autocast():
            unroll_layers(self._tracked)
        for node in self._tracked:
            if marks.is_mark(node):
                continue
            if any(value.spec and value.spec.device.type != "cpu" for value in node.inputs):
                raise Refusal("its backward pass does not run on the CPU", _OUTSIDE)
            if not torch_private.is_aten(node.op) or torch_private.signature(node.op).is_composite:
                kind = Refusal if self.state.sizes.variation.parts else NeedsParts
                raise kind(f"its backward pass may go through {node.name}, which is recorded whole", _OUTSIDE)
            if node.op in (aten._pack_padded_sequence.default, aten.mkldnn_rnn_layer.default):
                raise Refusal(f"the derivative of {node.name} depends on more than its operators", _OUTSIDE)
            for value in node.inputs:
                if value.spec is None:
                    self._account_for_number(node, value)

    def _check_formulas(self) -> None:
        """See `determinants.py` and `products.py` in `autograd`. `torch.func` has the recorder's formulas."""
        if not self._creates_graph or all(map(torch_func.is_wrapped, self._roots)):
            return
        if any(map(torch_autograd.is_determinant, self._behind)):
            raise Refusal("it differentiates det with create_graph=True", "Use slogdet.")
        if any(map(torch_autograd.is_product_of_one, self._behind)):
            raise Refusal("it differentiates a prod of one factor with create_graph=True", "Use squeeze.")

    def _account_for_number(self, node: Node, value: Value) -> None:
        """Autograd has saved a varying float as the number that it is now."""
        number = self.state.scalars.objects().get(value)
        is_operand = len(node.args) > 1 and node.args[1] is value and node.inputs.count(value) == 1
        if number is None or (is_operand and node.op in _SHIFTS):
            return
        if is_operand and node.op in _SCALES and not node.kwargs:
            self._scaled[self.operators.orders[node]] = number, value
        else:
            self.state.scalars.pin(number)

    def _guard_leaves(self) -> None:
        """Each input that autograd has used must be a leaf, and one to which nothing is attached."""
        state = self.state
        used = {value for node in self._tracked for value in node.inputs}
        for record in [record for record in state.known.values() if is_tensor(record.obj)]:
            value = state.sources[record.path]
            needs_gradient = self.operators.required_grad[value] or record.obj.requires_grad
            if needs_gradient and (value in used or any(record.obj is tensor for tensor in self._wanted)):
                self._guard_leaf(record, value)

    def _guard_leaf(self, record: Outside, value: Value) -> None:
        found = torch_leaves.peculiarity(record.obj)
        had_history = value in self.operators.came_with_history
        has_history = torch_leaves.history_of(record.obj) is not None
        if had_history != has_history:
            raise Refusal(f"it changes the history of {record.path} in place, and runs a backward pass")
        path = record.path.then(torch_leaves.peculiarity, label=f"what is attached to {record.path}")
        self.state.guard(path, guards.IS if found is None else guards.EQUALS, found)
        if found not in (None, torch_leaves.VIEW):
            raise Refusal(f"it runs a backward pass, and {record.path} {found}", _OUTSIDE)
        if found is None:
            self.operators.plain_leaves.add(value)

    def _note_accumulation(self) -> None:
        """The pass adds to a leaf's `.grad` in place, or gives it a new one."""
        state = self.state
        for setting in torch_autograd.ACCUMULATION_SETTINGS:
            state.guard_answer(setting)
        for leaf in self._wanted:
            self.operators.value(leaf)
            if (record := state.find(leaf)) is not None:
                state.read_field(record, torch_private.TensorBase, "grad")
                if leaf.grad is None or self._creates_graph:
                    writes.set_field(state, record, torch_private.TensorBase, "grad")

    # During the pass

    def shows(self, frame: types.FrameType) -> bool:
        """Whether a frame is where the engine enters a custom function's `backward`."""
        if frame.f_code not in torch_autograd.CUSTOM_BACKWARD_CODES:
            return False
        if rnn_steps.is_own_node(context := frames.slots_of(frame)[0]):
            return False
        self._contexts.add(context)
        return True

    def _note_operator(self, node: Node, tensors: list[torch.Tensor]) -> None:
        running = torch_autograd.running_node()
        if running is None:
            return
        for leaf in torch_autograd.leaves_among([running]):
            self._accumulation[node] = self.operators.value(leaf)
        hides_saved = torch_autograd.is_copy_slices(running) or rnn_steps.is_own_node(running)
        if hides_saved and not self._keeps_graph:
            self._pass.freed.add(running)
        if node.op in _SCALES and (scaled := self._scaled.get(torch_autograd.creation_order(running))):
            number, value = scaled
            if constants.constant_key(node.args[1]) == constants.constant_key(number):
                node.args = (node.args[0], value)
        if self._creates_graph:
            self._note_unpacked(node, tensors)

    def _note_unpacked(self, node: Node, tensors: list[torch.Tensor]) -> None:
        """Saving a result and unpacking it each show as `detach`, although the history comes back."""
        if node.op is aten.detach.default:
            self._detached[node.results] = node.args[0]
        for tensor in tensors:
            value = self.operators.value(tensor)
            if value in self._detached and not tensor.is_leaf:
                saved = self._detached[value]
                self._pass.unpacked[value] = self._detached.get(saved, saved)

    def finish(self, result: Any) -> None:
        operators = self.operators
        operators.on_operator = None
        if self._probe.finish():
            raise Refusal("its backward pass issues a warning", "Do as the warning says.", passing=True)
        if not self._keeps_graph:  # a `backward` that does not ask for saved tensors can run again
            self._pass.freed |= self._contexts & self.state.questions.saved_tensors_of
        for gradient in result or ():
            if gradient is not None:
                operators.value(gradient)
        if self.state.sizes.is_active:
            value, floats = operators.value, self.state.scalars.objects()
            gradients = [None if gradient is None else value(gradient) for gradient in self._gradients]
            tensors = list(map(value, self._roots)), gradients, list(map(value, self._wanted))
            recorded = general.RecordedPass(
                self._start, *tensors, self._creates_graph, self._accumulation, floats
            )
            general.derive(self.state.sizes, recorded)


# For torch's Python functions, which are not watched. Each rule gets the function's own arguments.
RULES: dict[Any, Callable[..., Verdict]] = {
    torch_autograd.make_grads: make_grads,
    torch_autograd.run_engine: run,
}
