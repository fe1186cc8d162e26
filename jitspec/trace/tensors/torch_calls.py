"""Calls into torch, and what has to be done where the dispatcher does not see the whole story.

Usually the operators that a call dispatches stand for it. Where torch's C++ read tensor values or
Python objects on the way, they are replaced by one node that makes the same call again.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

from ...core import ir, ops, sizes
from ...core.ir import Node, Value
from ...core.ops import Call, Composite
from ...core.tensor_spec import is_tensor
from ...host import torch_private
from ...runtime.undo.draws import has_tape
from .. import sites
from ..gradients import fields, marks
from ..graph import detaching
from ..graph.dispatch import tensors_in
from ..refusal import Refusal
from ..state import State
from ..state.arrays import is_array
from ..verdict import After, Verdict
from . import composites, floats
from .sized_calls import SizedCall
from .whole_calls import READS_DATA, SEQUENCES

aten = torch.ops.aten

_METADATA = (Call.METADATA, Call.RANK, Call.STRIDES)
_LAYOUT_QUESTIONS = ("is_contiguous", "is_same_size")
_INDEXING = (Call.GET_ITEM, Call.SET_ITEM)


def is_transparent(name: str) -> bool:
    """Whether the dispatcher sees all that the torch function of this name does."""
    facts = ops.named(name)
    return facts.composite is None and facts.call not in (Call.UNDISPATCHED, Call.DETACHES, *READS_DATA)


class TorchCall(SizedCall):
    """One call that `frame` makes, from just before it runs to `finish`."""

    def __init__(
        self, state: State, frame: Any, function: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> None:
        facts = ops.named(name)
        if facts.call is Call.UNDISPATCHED:
            raise Refusal(f"it calls {name}, which torch's dispatcher does not see")
        if facts.call is Call.STRIDES:
            state.questions.note_strides()
        if facts.call is Call.SETS_REQUIRES_GRAD:
            state.questions.reads_requires_grad = True
            wanted = args[1] if len(args) > 1 else next(iter(kwargs.values()), True)
            if args[0].requires_grad != wanted:
                fields.set_requires_grad(state, args[0], wanted)
        super().__init__(state, function, name, args, kwargs)
        if facts.added_term is not None:
            composites.check_added_term(name, facts.added_term, args, kwargs)
        self.in_parts = state.sizes.variation.parts and needs_gradient(self.tensors)
        is_one = facts.composite is Composite.ONE_NODE and not self.in_parts
        self.as_one = self._composite() if is_one else None
        self.is_unseen = self.as_one is not None or composites.runs_unseen(name, facts, self.tensors, kwargs)
        self.is_unseen &= not (self.in_parts and facts.composite is Composite.SPECTRUM)
        # In bfloat16, the separate operators would round far more often than oneDNN does.
        self.avoids_onednn = self.in_parts and name == "lstm" and self.tensors[0].dtype is not torch.bfloat16
        if self.avoids_onednn:
            composites.leave_onednn_out(self.operators)
        if self.is_unseen:
            self.operators.uninstall()
        self.answer = self._answer() if facts.call in _METADATA and self.tensors else None
        self.probe = None
        if facts.call not in _METADATA:
            self.operators.site = sites.Site.of(frame)
            self.probe = sites.WarningProbe(self.operators.site)

    def _composite(self) -> torch_private.Operator | None:
        """The operator that this call amounts to, if its arguments are plain."""
        packet, args = getattr(aten, self.name), self.args
        if not args or self.followed or torch_private.any_autocast():
            return None
        if not self.facts.gates:
            return packet.default if len(self.tensors) == 1 else None
        is_packed = len(args) > 1 and is_tensor(args[1]) and not args[1].is_floating_point()
        op = packet.data if is_packed else packet.input
        # The RNG tape (see `undo.draws`) sees a layer's dropout only if its parts are recorded.
        if self.kwargs or (has_tape() and _has_dropout(torch_private.bind(op, tuple(args), {}))):
            return None
        return op

    def verdict(self) -> Verdict:
        if self.answer is not None:
            return Verdict(
                functools.partial(self.state.scalars.follow_sizes, general=self.answer), swaps=True
            )
        return Verdict(self.finish, makes_number=self.name in ("item", "tolist", "__int__"), consumes=True)

    def finish(self, result: Any) -> None:
        nodes, call = self.operators.nodes[self.start :], self.facts.call
        if self.is_unseen:
            self.operators.install()
        if self.avoids_onednn:
            self.operators.clean_ups.pop()()
        if self.has_foreign_sequence and _has_literal(nodes):
            # Torch turns the dispatcher off while it collects the items, which may be tensors.
            raise Refusal(f"it hands {self.name} a sequence that is written in Python", "Pass a list.")
        if self.probe is not None and self.probe.finish() and self._warns_again(nodes):
            return self._record_warning(self.probe.site, result)
        if self.as_one is not None:
            return self._finish_composite(self.as_one, result)
        if self.is_unseen:
            self.record_whole(result).unsure = self._has_sizes([]) or self.state.sizes.variation.data
            return None
        if nodes and self.operators.dense_twins.nodes.issuperset(nodes) and not self.followed:
            return self._finish_twin(nodes, result)
        if call is Call.DETACHES:
            return detaching.record(self.operators, result)
        if call is Call.TO_NUMBER and nodes and nodes[-1].op is ir.expect:
            return self._finish_conversion(result)
        if call in (Call.TO_LIST, Call.TO_ARRAY):
            del self.operators.nodes[self.start :]
            if call is Call.TO_ARRAY and self.operators.in_kernel:
                self.state.sizes.pin(self._operand(self.tensors))  # no instruction shows a read of its shape
            value = self.operators.emit(self.function, *self._operand(self.args), result=Value())
            self.operators.nodes[-1].kwargs = self.kwargs
            if call is Call.TO_ARRAY and self.operators.in_kernel:  # which runs again, so it may compute
                return None
            if is_array(result):
                return self.state.arrays.follow_tensor(result, value, self._operand(self.args[0]))
            return self.state.scalars.follow(result, value)
        returned = list(tensors_in(result))
        if returned or call is Call.SET_ITEM:
            self._finish_tensors(nodes, returned, result)
            return self._note_new_leaf(result)
        self.state.use(self.followed)
        if self._has_sizes(nodes) and (nodes or self.name in _LAYOUT_QUESTIONS or self.sizes):
            self._derive_or_pin(nodes, result)
        if not nodes and call is not Call.RANK and any(tensor.is_nested for tensor in self.tensors):
            raise Refusal(f"it calls {self.name} on a nested tensor")
        if not nodes and call not in _METADATA and result is not NotImplemented and result != ():
            raise Refusal(f"it calls {self.name}, which torch's dispatcher does not see")
        return None

    def _makes_leaf(self) -> bool:
        """Whether it is a factory such as `zeros`, which sets the flag once it has made its result."""
        return self.kwargs.get("requires_grad") is True and self.facts.call is not Call.SETS_REQUIRES_GRAD

    def _note_new_leaf(self, result: Any) -> None:
        if self.state.sizes.variation.parts and self._makes_leaf() and is_tensor(result) and result.is_leaf:
            self.operators.nodes[-1].tracked = False
            marks.add(self.state, marks.set_requires_grad, result, True)

    def _warns_again(self, nodes: list[Node]) -> bool:
        """Torch issues many of its warnings only once in a process. Only another call can tell."""
        named = {} if self.as_one is None else torch_private.bind(self.as_one, tuple(self.args), self.kwargs)
        if _has_dropout(named) or any(node.writes or node.draws for node in nodes):
            return True  # as far as is known
        self.operators.uninstall()
        warns = sites.warns(self.function, self.args, self.kwargs)
        self.operators.install()
        return warns

    def _record_warning(self, site: sites.Site, result: Any) -> None:
        """Have each hit make the call from the same line, so that it warns as in eager."""
        gives_tensors = any(True for _ in tensors_in(result)) or self.facts.call is Call.SET_ITEM
        if self.as_one is not None or not gives_tensors:
            raise Refusal(f"{self.name} issues a warning", "Do as the warning says.", passing=True)
        if self.operators.changed_filters:  # a hit would make the call under the caller's filters
            raise Refusal(f"{self.name} issues a warning after the call has changed the warning filters")
        node = self.record_whole(result)
        node.op = sites.CallFrom(site, self.function, self.name)
        self.operators.run_once[node] = f"{self.name} issues a warning"

    def _finish_tensors(self, nodes: list[Node], returned: list[torch.Tensor], result: Any) -> None:
        needs_whole = self._needs_whole(nodes, returned)
        if self.in_parts and not needs_whole:
            return self._keep_parts(nodes, result)
        # Whether C++ took a number from a tensor.
        varies = any(node.op is ir.expect for node in nodes) and not self.facts.only_checks
        if self._has_sizes(nodes) and not (needs_whole or varies or self._derive(nodes, result)):
            needs_whole = self._can_be_whole(nodes, returned)
            if not needs_whole:
                self._pin_sizes(nodes)
        if self.followed and not varies:
            varies = needs_whole or not self._pass_float(nodes)
        elif varies and not (needs_whole or self._has_sizes(nodes) or any(node.tracked for node in nodes)):
            varies = not self._pass_float(nodes)
        if varies and self._took_short_cut(nodes, returned):
            self.state.use(self.followed)
            self._pin_sizes(nodes)
            varies = False
        if needs_whole or varies:
            node = self.record_whole(result)
            if varies and self.facts.is_dropout and type(node.results) is Value:  # a later rate may be 0
                is_same = self.operators.emit(operator.is_, node.results, node.inputs[0], result=Value())
                self.operators.emit(ir.expect, is_same, False, may_fail=True)

    def _keep_parts(self, nodes: list[Node], result: Any) -> None:
        """A backward pass needs its operators, so whatever they cannot follow is pinned."""
        if self._has_sizes(nodes):
            self._derive_or_pin(nodes, result)
        if self.followed and not self._pass_float(nodes):
            self.state.use(self.followed)

    def _took_short_cut(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        """Whether it skipped the RNG or returned an argument, as `dropout` does only at a rate of 0."""
        if self.facts.is_dropout and any(arg is False for arg in (*self.args, *self.kwargs.values())):
            return False  # outside training, it does so at any rate
        made = {value for node in nodes for value in node.outputs}
        written = {value.base for node in nodes for value in node.writes}
        for value in map(self.operators.lookup, returned):
            if value is not None and value not in made and value.base not in written:
                return True
        return not any(node.draws for node in nodes) and ops.may_draw(self.name)

    def _needs_whole(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        """Whether its operators leave out something that the call depends on."""
        if self.whole or self._has_unseen_history(nodes, returned):
            return True
        call = self.facts.call
        if call is Call.READS_OPTIONS:
            return len(self.tensors) > 1
        if call is Call.READS_TENSORS:
            return True
        # Torch copies the tensors in a sequence into one without dispatching.
        if _has_literal(nodes) and self._lists_tensors():
            return True
        if call in READS_DATA or (call in _INDEXING and _has_literal(nodes)):
            return False
        if not nodes or call is Call.LIKE:
            return False
        # An integer tensor that no operator received was read by the C++ around them.
        seen = {value for node in nodes for value in node.inputs}
        seen.update(map(self.operators.lookup, returned))  # type: ignore[arg-type]
        integers = (t for t in self.tensors if not t.is_floating_point() and not t.is_complex())
        return any(self.operators.value(t) not in seen for t in integers)

    def _lists_tensors(self) -> bool:
        parts = [*self.args, *self.kwargs.values()]
        if self.facts.call in _INDEXING and type(self.args[1]) is tuple:
            parts[1:2] = self.args[1]  # that tuple only separates the dimensions
        return any(_holds_tensors(part) for part in parts if isinstance(part, SEQUENCES))

    def _has_unseen_history(self, nodes: list[Node], returned: list[torch.Tensor]) -> bool:
        """Whether a result needs a gradient through something else than these operators.

        A custom operator's own autograd function does that, and so does `requires_grad=True`.
        """
        if (
            self.state.sizes.variation.parts
            and self._makes_leaf()
            and self.facts.call is not Call.SHARES_DATA
        ):
            return False
        made = {value for node in nodes for value in node.outputs if value.base is value}
        if not any(tensor.requires_grad and self.operators.lookup(tensor) in made for tensor in returned):
            return False
        if self.in_parts or self.facts.writes_without_grad:  # such a write hides no node of autograd's
            nodes = [node for node in nodes if node.outputs or node.mode.grad]
        return not any(node.tracked for node in nodes) or not all(node.mode.grad for node in nodes)

    def _pass_float(self, nodes: list[Node]) -> bool:
        """Hand the floats that vary to the one arithmetic operator that received them."""
        arguments = [*self.args, *self.kwargs.values()]
        direct = [arg for arg in arguments if type(arg) is float and self.state.scalars.follows(arg)]
        if len(direct) != len(self.followed):  # some are ints, or lie in a sequence
            return False
        if self.facts.call in (Call.COPIES_DATA, Call.SHARES_DATA):
            is_data = len(direct) == 1 and direct[0] is arguments[0]
            return is_data and floats.place_in_literal(self.state, nodes, direct[0])
        return floats.place_in_call(self.state, self.start, arguments)

    def _finish_conversion(self, result: Any) -> None:
        value = self.operators.nodes.pop().args[0]
        convert = self.facts.converts_to
        if convert is not None and not (convert in (bool, int) and convert is _item_type(self.args[0].dtype)):
            value = self.operators.emit(convert, value, result=Value(), may_fail=convert is int)
        self.state.scalars.follow_as_size(result, value)

    def _finish_composite(self, op: torch_private.Operator, result: Any) -> None:
        named = torch_private.bind(op, tuple(self.args), self.kwargs)
        draws = _has_dropout(named)
        is_unsure = "batch_sizes" in named or named.get("num_classes", 1) < 0
        general = self._general_operand(list(named.values()))
        self.operators.emit(
            op,
            *sizes.hints(general),
            result=self.operators.results(result, []),
            draws=(torch_private.default_generator(self.args[0].device),) if draws else (),
            may_fail=is_unsure or "num_classes" in named,
            unsure=is_unsure,
            tracked=any(tensor.requires_grad for tensor in tensors_in(result)),
        )
        if self.state.sizes.is_active:
            self.state.sizes.derive(self.operators.nodes[-1], tuple(general), {})


def needs_gradient(args: Any) -> bool:
    return torch.is_grad_enabled() and any(is_tensor(arg) and arg.requires_grad for arg in args)


def _item_type(dtype: torch.dtype) -> type:
    if dtype.is_floating_point or dtype.is_complex:
        return complex if dtype.is_complex else float
    return bool if dtype is torch.bool else int


def _has_dropout(named: dict[str, Any]) -> bool:
    return bool(named.get("train") and named.get("dropout"))


def _has_literal(nodes: list[Node]) -> bool:
    """Whether torch made a tensor from Python data."""
    return any(node.op is ir.literal for node in nodes)


def _holds_tensors(obj: Any) -> bool:
    return is_tensor(obj) or (isinstance(obj, SEQUENCES) and any(map(_holds_tensors, obj)))


def read_data(state: State, tensor: torch.Tensor) -> After:
    """`tensor.data`, which the dispatcher would take for `detach`."""
    operators, start = state.operators, len(state.operators.nodes)

    def finish(result: torch.Tensor) -> None:
        del operators.nodes[start:]
        source = operators.value(tensor)
        value = Value(source.tensor._replace(type=torch.Tensor, requires_grad=False))
        value.view_of(source, 0)
        value.versioned = False
        operators.bind(result, operators.emit(ir.data_of, source, result=value))

    return finish
