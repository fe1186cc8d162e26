"""Builtins that touch state beyond their arguments, each in a way that can be guarded or replayed."""

from __future__ import annotations

import abc
import collections
import copy
import types
import warnings
from typing import Any

import torch

from ...core import constants, guards, paths
from ...core.tensor_spec import is_tensor
from ...host import cpython, torch_private
from ..refusal import Refusal
from ..state import State, identities
from ..tensors.ambient import Settings
from ..tensors.custom import FunctionCall, OperatorCall
from ..tensors.torch_calls import TorchCall
from ..verdict import HIDDEN, PLAIN, Verdict

__unwatched__ = True


class Special:
    def __init__(self, state: State) -> None:
        self.state = state
        self.frame: Any = None  # the frame that makes the call
        self.warnings: list[tuple[Any, ...]] = []
        self.changed_filters = False
        # By the id of its frame, the offset at which a generator waits inside a `try` or `with` block.
        self.waiting: dict[int, int] = {}
        self.context_depth: collections.Counter[int] = collections.Counter()  # sets less resets
        self.settings = Settings(state)

    def check_class(self, obj: Any, classes: Any) -> Verdict:
        self.state.note_class(obj if isinstance(obj, type) else type(obj))
        self._note_unions(classes)
        return PLAIN

    def _note_unions(self, classes: Any) -> None:
        if type(classes) is types.UnionType and (record := self.state.find(classes)):
            self.state.guard(record.path, guards.IS, classes)
        for part in classes if type(classes) is tuple else ():
            self._note_unions(part)

    def abstract_check(self, cls: type, obj: Any) -> Verdict:
        self.state.guard_answer(abc.get_cache_token)  # changes with every `register`
        return HIDDEN

    def identity(self, left: Any, right: Any) -> None:
        """`left is right`."""
        state = self.state
        if type(left) is not type(right) or constants.is_singleton(left):
            return
        if constants.is_constant((left, right)):
            state.use([left, right])
            if constants.constant_key(left) == constants.constant_key(right) and not cpython.is_small_int(
                left
            ):
                identities.compare_constants(state, left, right)
        elif id(left) in state.known and id(right) in state.known:
            if type(left) is tuple:
                raise Refusal("it asks whether two tuples are the same object", "Compare their items.")
            state.compared.add(type(left))

    def take_type(self, *args: Any) -> None:
        if len(args) != 1:
            raise Refusal("it creates a class")

    def take_id(self, obj: Any) -> None:
        # A set or dict that asks for a hash shows no more than which objects are the same.
        if self.frame.f_code.co_name == "__hash__" or constants.is_singleton(obj):
            return
        record = self.state.find(obj)
        if self.frame.f_globals is vars(copy):  # nor does the memo of `deepcopy`
            self.state.compared.update([type(obj)] if record and type(obj) is not tuple else [])
        elif record is None:
            raise Refusal("it takes the id of an object that it created")
        else:
            self.state.read_address(record)

    def context_variable(self, variable: Any, method: str) -> None:
        record = self.state.find(variable)
        if record is None:
            raise Refusal("it creates a context variable")
        if not self.context_depth[id(variable)]:
            path = record.path.then(paths.context_value, label="{}.get()")
            self.state.reach(paths.context_value(variable), path)
        if self.context_depth[id(variable)] or method != "get":
            self.state.own_writes_met += 1
        self.context_depth[id(variable)] += {"set": 1, "reset": -1}.get(method, 0)

    def weak_reference(self, obj: Any = None, callback: Any = None) -> None:
        if callback is not None:
            raise Refusal("it makes a weak reference with a callback")

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, source: Any = None) -> Verdict:
        if isinstance(message, Warning):
            message, category = str(message), type(message)
        category = category or UserWarning
        if type(message) is not str:
            raise Refusal("it issues a warning that is not text")
        if self.changed_filters:  # the filters of now would be gone by the time that a hit warns
            first: tuple[Any, ...] = next(iter(warnings.filters), ())
            if first[:2] + first[3:] == ("ignore", None, None, 0) and issubclass(category, first[2]):
                return HIDDEN
            raise Refusal("it issues a warning after changing the warning filters")
        frame = self.frame
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        warning = message, category, frame.f_code.co_filename, frame.f_lineno, frame.f_globals
        self.state.guard_answer(paths.error_filters)  # a warning that raises would cut the call short
        return Verdict(lambda _: self.warnings.append(warning), hides_frames=True)

    def change_filters(self) -> None:
        self.changed_filters = True

    def dispatch_depth(self) -> Verdict:
        """The eager call would not see the recorder on the stack of dispatch modes."""
        operators = self.state.operators
        operators.uninstall()
        return Verdict(lambda _: operators.install())

    def move_function_mode(self, *modes: Any) -> None:
        """Torch lifts the default device off its stack around each of its Python functions."""
        if not all(map(torch_private.is_cpu_default, modes)):
            raise Refusal("it enters a TorchFunctionMode", "Enter it outside the jitted function.")

    def operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """A call through `torch.ops`."""
        op = torch_private.unwrap_custom(op)
        library = torch_private.namespace_of(op)
        if library == "profiler":
            return HIDDEN
        if library == "aten":
            call = TorchCall(self.state, self.frame, op, torch_private.name_of(op), args, kwargs)
            return Verdict(call.finish, hides_frames=True)
        custom = OperatorCall(self.state, self.frame, self.warnings, op, "a custom operator", args, kwargs)
        return Verdict(custom.finish, hides_frames=True, shows=custom.shows)

    def custom_function(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """`autograd.Function.apply`. Where a gradient is needed, the trace calls it again."""
        state = self.state
        for name in ("forward", "setup_context"):
            state.note_class(cls, name)
        state.questions.reads_requires_grad = True
        if not (torch.is_grad_enabled() and any(is_tensor(arg) and arg.requires_grad for arg in args)):
            return PLAIN
        name = f"{cls.__name__}.apply"
        return Verdict(FunctionCall(state, self.frame, self.warnings, cls.apply, name, args, kwargs).finish)
