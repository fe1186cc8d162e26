"""Custom operators and `autograd.Function`s: Python code that a hit runs again.

A hit that is abandoned has then run that code for nothing, and a hit writes Python state only at its
end. So the recording watches the code like any other, and keeps the call only if neither can show.
"""

from __future__ import annotations

import contextlib
import sys
import types
from typing import Any

import torch

from ...core import constants, ir
from ...core.ir import Node, Value
from ...core.tensor_spec import is_tensor
from ...host import bytecode, frames, torch_private
from ...runtime import undo
from ..graph.dispatch import tensors_in
from ..invoke import invoke
from ..refusal import Refusal, refusal_for
from ..state import State
from .whole_calls import SEQUENCES, WholeCall

_ADVICE = "Do that outside it."


def _is_machinery(frame: types.FrameType) -> bool:
    return frames.package_of(frame) in ("torch", "jitspec")


def _is_inside_handler(frame: Any) -> bool:
    """Whether a `try` or `with` block of the recorded call would see an exception from this frame."""
    while frame.f_code is not invoke.__code__:
        if not _is_machinery(frame) and bytecode.has_handler(frame.f_code, frame.f_lasti):
            return True
        frame = frame.f_back
    return False


class _UnderAutocast:
    """`function` under the autocast of now. A graph runs without, as it holds the casts of other calls."""

    def __init__(self, function: Any, name: str, tensors: list[torch.Tensor]) -> None:
        self.function, self.__name__ = function, name
        devices = filter(torch.amp.is_autocast_available, {"cpu", *(t.device.type for t in tensors)})
        self.dtypes = {d: torch.get_autocast_dtype(d) for d in devices if torch.is_autocast_enabled(d)}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for device, dtype in self.dtypes.items():
                stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
            return self.function(*args, **kwargs)


class CustomCall(WholeCall):
    """One call, made by `frame`. `warnings` is the list of those that the recording has seen."""

    def __init__(
        self, state: State, frame: Any, warnings: list[Any], function: Any, name: str, args: Any, kwargs: Any
    ) -> None:
        super().__init__(state, function, name, args, kwargs)
        self._frame, self._warnings, self._warned = frame, warnings, len(warnings)
        self._writes_met, self._branches = state.own_writes_met, self.operators.array_branches
        self._is_inside_handler = _is_inside_handler(frame)
        self._random_state = torch.default_generator.get_state()
        self.operators.custom_depth += 1

    def _check_body(self, inner: list[Node]) -> None:
        """Look at what the Python code did, before its operators are replaced by the call."""
        operators = self.operators
        if self.state.own_writes_met != self._writes_met:
            raise Refusal(f"{self.name} changes Python state, or reads what the call has changed", _ADVICE)
        own = {*map(operators.value, self.tensors), *(value for node in inner for value in node.outputs)}
        unlisted = {value for node in inner for value in node.inputs if value.spec and value not in own}
        if not unlisted.issubset(operators.inputs):
            raise Refusal(f"{self.name} uses a tensor that the call made and did not pass to it")
        operators.hides_inputs |= bool(unlisted)

    def finish(self, result: Any) -> None:
        operators = self.operators
        operators.custom_depth -= 1
        inner = operators.nodes[self.start :]
        self._check_body(inner)
        branches = operators.array_branches != self._branches or any(node.op is ir.expect for node in inner)
        warns = len(self._warnings) > self._warned or not operators.run_once.keys().isdisjoint(inner)
        checks = self._branch_checks(inner) if branches and not warns else []
        node = self.record_whole(result)
        if torch_private.any_autocast():
            node.op = _UnderAutocast(self.function, self.name, self.tensors)
        self._note_draws(node)
        self._check_hidden_writes(node, inner)
        if warns:
            del self._warnings[self._warned :]  # calling it again issues them
            operators.run_once[node] = f"{self.name} issues a warning"
        if branches:
            self._note_branches(node, checks)

    def _branch_checks(self, inner: list[Node]) -> list[Node]:
        """Nodes without effects that fail unless the code would branch as it has, if there are such."""
        return []

    def _check_autocast(self) -> None:
        """Allowed here, since `_UnderAutocast` turns it on again."""

    def _check_hidden_writes(self, node: Node, inner: list[Node]) -> None:
        """Undo would put back the whole tensor, and with it the rows that other threads are writing."""
        if any(value.base in self.operators.inputs for value in undo.writes.hidden_writes(node, inner)):
            self.state.guard_answer(undo.draws.is_only_thread)
            if not undo.draws.is_only_thread():
                raise Refusal(
                    f"{self.name} may write only part of a tensor, and other threads are running",
                    "Pass it only the part that it writes.",
                )

    def _note_draws(self, node: Node) -> None:
        """A kernel in C++ uses the RNG without dispatching."""
        self.operators.uninstall()
        has_drawn = not torch.equal(self._random_state, torch.default_generator.get_state())
        self.operators.install()
        if has_drawn and torch.default_generator not in node.draws:
            node.draws += (torch.default_generator,)

    def _note_branches(self, node: Node, checks: list[Node]) -> None:
        """Its other branches may have any effect. So rule them out first, or never abandon the hit.

        Ruling them out is better, since another branch may also return another shape, which ends the hit.
        """
        operators = self.operators
        if checks:
            position = operators.nodes.index(node)
            operators.nodes[position:position] = checks
            return
        written = {value.base for other in operators.nodes for value in other.writes}
        has_effects = (
            self.state.written
            or self._warnings
            or not written.isdisjoint(operators.inputs)
            or any(other.draws for other in operators.nodes)
        )
        if not (has_effects or self._is_inside_handler):
            node.may_fail, operators.hides_inputs = False, True
            operators.run_once[node] = f"{self.name} branches on tensor values"
        else:
            raise Refusal(
                f"{self.name} branches on tensor values, after an effect or inside a try or with block",
                "Use torch.where.",
            )


class OperatorCall(CustomCall):
    """A call through `torch.ops` of an operator that is not ATen's.

    It runs without the recorder, beneath which its kernel would have no autograd and no autocast.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._written = list(
            tensors_in(torch_private.written_arguments(self.function, self.args, self.kwargs))
        )
        if self._written and self.operators.observers:
            raise Refusal(f"{self.name} writes in place under a precision policy")
        self._was_in_kernel = self.operators.in_kernel
        self.operators.uninstall()

    def shows(self, frame: types.FrameType) -> bool:
        """Whether a frame is the user's kernel. Torch's wrappers around it are not watched."""
        if _is_machinery(frame) or frames.package_of(frame) in sys.stdlib_module_names:
            return False
        caller: Any = frame.f_back
        while caller is not self._frame and _is_machinery(caller):
            caller = caller.f_back
        if caller is not self._frame:  # such as a module that torch imports
            return False
        self.operators.in_kernel = True
        self._pin_ints()  # the dispatcher hands the kernel new ones, so its branches on them would not show
        slots = frames.slots_of(frame)
        if frame.f_code.co_argcount and not self._is_passed(slots[0]):  # the `self` of a bound method
            self.state.hold(slots[0], type(slots[0]).__qualname__)
        if not torch_private.dispatch_depth():
            self.operators.install()
        return True

    def _is_passed(self, obj: Any) -> bool:
        is_torch_object = isinstance(obj, (torch.Generator, torch_private.FunctionBase))
        return is_tensor(obj) or constants.is_constant(obj) or is_torch_object or type(obj) is list

    def finish(self, result: Any) -> None:
        operators = self.operators
        operators.in_kernel = self._was_in_kernel
        if any(map(operators.is_reshaped, self._written)):
            raise Refusal(f"{self.name} changes the shape of an argument")
        # Its kernel may write without dispatching. This node makes way for the call, like the others.
        writes = tuple(map(operators.value, self._written))
        operators.emit(self.function, *writes, writes=writes)
        super().finish(result)


class FunctionCall(CustomCall):
    """`autograd.Function.apply`, which hands its arguments on as they are."""

    def finish(self, result: Any) -> None:
        try:
            super().finish(result)
        except Refusal as refusal:
            if self.state.unless_backward is None:
                self.state.unless_backward = postponed = refusal_for(refusal)
                postponed.place = self.state.place()

    def _inspect_arguments(self) -> None:
        for obj in (*self.args, *self.kwargs.values()):
            self._inspect_passed(obj)

    def _branch_checks(self, inner: list[Node]) -> list[Node]:
        tests = [node for node in inner if node.op is ir.expect]
        if self.operators.array_branches != self._branches or self.operators.in_kernel:
            return []
        checks = inner[: inner.index(tests[-1]) + 1]
        made = {value for node in checks for value in node.outputs}
        has_effects = any(node.draws or any(v.base not in made for v in node.writes) for node in checks)
        pins_floats = any(not isinstance(node.args[1], int) for node in tests)  # which seldom come again
        return [] if has_effects or pins_floats else checks

    def _inspect_passed(self, obj: Any) -> None:
        if is_tensor(obj) or constants.is_constant(obj):
            self._inspect(obj)
        elif type(obj) is tuple or (type(obj) is list and self.state.find(obj) is None):
            for item in obj:
                self._inspect_passed(item)
            if type(obj) is list:
                self._note_copy(obj)

    def _note_copy(self, items: list[Any]) -> None:
        """Each use gets a list of its own on a hit, so one backward pass would not see another's changes."""
        if any(items is copied for copied, _ in self.operators.copied_lists):
            raise Refusal("it passes a list that it made to an autograd.Function twice", "Pass a tuple.")
        self.operators.copied_lists.append((items, list(items)))

    def _operand(self, obj: Any) -> Any:
        if type(obj) is tuple or not isinstance(obj, SEQUENCES) or constants.is_constant(obj):
            return super()._operand(obj)
        if (record := self.state.find(obj)) is not None:
            return self.state.source(record.path)
        if type(obj) is not list:
            raise Refusal(f"it passes a {type(obj).__name__} to {self.name}")
        items = super()._operand(obj)
        # A list of constants would be one object for all hits, and the backward pass may change it.
        return items if ir.values_in(items) else self.operators.emit(list, tuple(items), result=Value())
