"""Builtins that touch state beyond their arguments, each in a way that can be guarded or replayed."""

from __future__ import annotations

import abc
import collections
import copy
import types
import warnings
from typing import Any

import torch

from .. import _torch, guards
from ..spec import is_tensor
from .ambient import Settings
from .refusal import Refusal
from .state import State
from .torch_calls import TorchCall
from .verdict import HIDDEN, PLAIN, Verdict


class Special:
    def __init__(self, state: State) -> None:
        self.state = state
        self.frame: Any = None  # the frame that makes the call
        self.warnings: list[tuple[Any, ...]] = []
        self.changed_filters = False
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
        self.state.query(abc.get_cache_token)  # changes with every `register`
        return HIDDEN

    def take_type(self, *args: Any) -> None:
        if len(args) != 1:
            raise Refusal("it creates a class")

    def take_id(self, obj: Any) -> None:
        # A set or dict that asks for a hash shows no more than which objects are the same.
        if self.frame.f_code.co_name == "__hash__" or guards.is_singleton(obj):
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
            path = record.path.then(guards.context_value, label="{}.get()")
            self.state.reach(guards.context_value(variable), path)
        self.context_depth[id(variable)] += {"set": 1, "reset": -1}.get(method, 0)

    def memoized(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """An `lru_cache` call is guarded by making it again, which is what the eager call would do."""
        state, arguments = self.state, (*args, *kwargs.values())
        state.use(arguments)
        outside = [state.find(obj) for obj in arguments if not guards.is_constant(obj)]
        if None in outside or any(map(is_tensor, arguments)) or function.cache_info().maxsize == 0:
            raise Refusal(f"it calls the cached {function.__name__} with an object made during the call")
        for record in (state.find(function), *outside):
            if record is not None and record.path.getter is not guards.itself:
                state.guard(record.path, guards.IS, record.obj)
        state.operators.uninstall()

        def finish(result: Any) -> None:
            state.operators.install()
            extra = function, args, tuple(kwargs.items())
            state.reach(result, guards.Path(guards.call_again, None, extra, f"{function.__name__}(...)"))

        return Verdict(finish, hides_frames=True)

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
        self.state.query(guards.error_filters)  # a warning that raises would cut the call short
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
        if not all(map(_torch.is_cpu_default, modes)):
            raise Refusal("it enters a TorchFunctionMode", "Enter it outside the jitted function.")

    def operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """A call through `torch.ops`."""
        library = "" if isinstance(op, _torch.CustomOp) else _torch.namespace_of(op)
        if library == "profiler":
            return HIDDEN
        call = TorchCall(
            self.state, op, _torch.name_of(op) if library == "aten" else "an operator", args, kwargs
        )

        def finish(result: Any) -> None:
            # A composite written by the user dispatches only its parts, and may have read anything.
            nodes = self.state.operators.nodes[call.start :]
            if library not in ("", "aten") and not any(node.name.startswith(f"{library}.") for node in nodes):
                return call.record_whole(result)
            call.finish(result)

        return Verdict(finish, hides_frames=True)

    def custom_function(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """`autograd.Function.apply`. Where a gradient is needed, the trace calls it again."""
        state = self.state
        for name in ("forward", "setup_context"):
            state.note_class(cls, name)
        state.reads_requires_grad = True
        if not (torch.is_grad_enabled() and any(is_tensor(arg) and arg.requires_grad for arg in args)):
            return PLAIN
        call = TorchCall(state, cls.apply, f"{cls.__name__}.apply", args, kwargs)
        warned = len(self.warnings)

        def finish(result: Any) -> None:
            if state.written:
                raise Refusal(f"it changes Python state before or inside {call.name}")
            del self.warnings[warned:]  # calling it again issues them
            call.record_whole(result)

        return Verdict(finish)
