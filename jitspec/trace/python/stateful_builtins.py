"""Builtins that touch state beyond their arguments, each in a way that can be guarded or replayed."""

from __future__ import annotations

import abc
import collections
import operator
import pickle
import types
import warnings
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from ...core import constants, guards, paths
from ...core.tensor_spec import is_tensor
from ...host import cpython, torch_private
from ..gradients import marks
from ..output.effects import Effects
from ..refusal import Refusal
from ..sites import Site
from ..state import State, identities
from ..state.arrays import is_array
from ..tensors.ambient import SettingsUse
from ..tensors.custom import FunctionCall, OperatorCall
from ..tensors.torch_calls import TorchCall, needs_gradient
from ..transforms import calls as transformed
from ..transforms import levels
from ..verdict import HIDDEN, PLAIN, Verdict

_PICKLED_BY_VALUE = (type(None), bool, int, float)
_MAX_PICKLED = 100  # strings and containers. The limit also ends a cycle.

# Their ids only tell them which objects they have met: in `deepcopy`, and in a `repr` that may recurse.
_MEMOS = ("copy", "dataclasses", "reprlib")


class IssuedWarning(NamedTuple):
    message: str
    category: type[Warning]
    site: Site


class StatefulBuiltins:
    """The rules for those builtins, and what they have seen so far."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.warnings: list[IssuedWarning] = []
        # By the id of its frame, the offset at which a generator waits inside a `try` or `with` block.
        self.waiting: dict[int, int] = {}
        self.context_depth: collections.Counter[int] = collections.Counter()  # sets minus resets
        self.settings = SettingsUse(state)
        self.effects = Effects(state, self.warnings)

    def check_class(self, obj: Any, classes: Any) -> Verdict:
        self.state.note_class(obj if isinstance(obj, type) else type(obj))
        self._note_unions(classes)
        return PLAIN

    def _note_unions(self, classes: Any) -> None:
        if type(classes) is types.UnionType and (record := self.state.find(classes)):
            self.state.guard(record.path, guards.IS, classes)
        elif type(classes) is tuple:
            for part in classes:
                self._note_unions(part)

    def abstract_instance(self, cls: type, obj: Any) -> Verdict:
        # A proxy claims a second class, and the check asks about both.
        is_proxy = any("__class__" in vars(base) for base in type(obj).__mro__[:-1])
        is_proxy |= type(obj) in weakref.ProxyTypes or type(type(obj).__getattribute__) is types.FunctionType
        return self.abstract_subclass(cls, None if is_proxy else type(obj))

    def abstract_subclass(self, cls: Any, subclass: Any) -> Verdict:
        """Any import may `register` with some abstract class, so guard this answer alone where possible."""
        is_plain = issubclass(type(subclass), type) and type(subclass).__hash__ is object.__hash__
        if not is_plain or type(cls) is not abc.ABCMeta:
            self.state.guard_answer(abc.get_cache_token)  # changes with every `register`
        elif not issubclass(subclass, cls):  # a yes is cached for good
            self.state.guard_answer(issubclass, subclass, cls)
        return HIDDEN

    def identity(self, left: Any, right: Any) -> None:
        """`left is right`."""
        state = self.state
        if left is not right and is_tensor(left) and is_tensor(right):
            state.questions.told_apart.append((left, right))
        if type(left) is not type(right) or constants.is_singleton(left):
            return
        if constants.is_constant((left, right)):
            state.use([left, right])
            are_equal = constants.constant_key(left) == constants.constant_key(right)
            if are_equal and not cpython.is_small_int(left):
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
        if self.state.frame().f_code.co_name == "__hash__" or constants.is_singleton(obj):
            return
        record = self.state.known.get(id(obj)) if is_array(obj) else self.state.find(obj)
        if self.state.frame().f_globals.get("__name__") in _MEMOS:
            if record is not None and type(obj) is not tuple:
                self.state.compared.add(type(obj))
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
        self.state.scalars.pin(message)
        if self.state.operators.changed_filters:  # they would be gone by the time that a hit warns
            if _is_ignored_everywhere(category):
                return HIDDEN
            raise Refusal("it issues a warning after changing the warning filters")
        frame = self.state.frame()
        for _ in range(stacklevel - 1):
            frame = frame.f_back or frame
        warning = IssuedWarning(message, category, Site.of(frame))
        self.state.guard_answer(paths.error_filters)  # a warning that raises would cut the call short
        return Verdict(lambda _: self.warnings.append(warning), hides_frames=True)

    def pickled(self, obj: Any, *options: Any, **named: Any) -> None:
        """`pickle.dumps`, with which libraries make the key of a memo from keyword arguments."""
        self.state.use([obj, options, named])
        parts = [obj]  # those that pickle writes as a reference if they occur twice, which no guard tells
        for part in parts:
            is_plain = type(part) in (dict, list, tuple, str, bytes, *_PICKLED_BY_VALUE)
            if not is_plain or len(parts) > _MAX_PICKLED:
                raise Refusal("it calls pickle.dumps on more than a few numbers and strings")
            items = [*part, *part.values()] if type(part) is dict else part
            if type(part) in (dict, list, tuple):
                parts += [item for item in items if type(item) not in _PICKLED_BY_VALUE]
        if len(set(map(repr, parts))) < len(parts):
            raise Refusal("it calls pickle.dumps on data with a repeated string or container")

    def change_filters(self) -> None:
        self.state.operators.changed_filters = True

    def dispatch_depth(self) -> Verdict:
        """The eager call would not see the recorder on the stack of dispatch modes."""
        operators = self.state.operators
        operators.uninstall()
        return Verdict(lambda _: operators.install())

    def move_function_mode(self, *modes: Any) -> None:
        """Torch lifts the default device off its stack around each of its Python functions."""
        if not all(map(torch_private.is_cpu_default, modes)):
            raise Refusal("it enters a TorchFunctionMode", "Enter it outside the jitted function.")

    def call_operator(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """A call through `torch.ops`."""
        op = torch_private.unwrap_custom(op)
        library = torch_private.namespace_of(op)
        if library == "profiler":
            return HIDDEN
        if transformed.is_transformed(self.state, (args, tuple(kwargs.values()))):
            if library != "aten":
                raise Refusal("it calls a custom operator inside a torch.func transform")
            return transformed.judge(self.state, op, torch_private.name_of(op), args, kwargs)._replace(
                shows=None
            )
        if library in torch_private.KNOWN_NAMESPACES:
            call = TorchCall(self.state, self.state.frame(), op, torch_private.name_of(op), args, kwargs)
            self.state.sizes.pin(
                call.answer
            )  # the sizes that `aten.size` and the like return are not followed
            return Verdict(call.finish, hides_frames=True)
        custom = OperatorCall(
            self.state, self.state.frame(), self.warnings, op, "a custom operator", args, kwargs
        )
        return Verdict(custom.finish, hides_frames=True, shows=custom.shows)

    def custom_function(self, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
        """`autograd.Function.apply`. Where a gradient is needed, the trace calls it again."""
        state = self.state
        levels.check_custom_function(state)
        for name in ("forward", "setup_context"):
            state.note_class(cls, name)
        state.questions.reads_requires_grad = True
        # Torch 2.16 binds keywords and defaults inside this call. Earlier versions have done so by now.
        defaults = [parameter.default for parameter in cpython.parameters_of(cls.forward)]
        passed = (*args, *kwargs.values(), *defaults)
        if not needs_gradient(passed):
            return PLAIN
        if state.sizes.variation.parts:
            marks.add(state, marks.custom_function, *filter(is_tensor, passed))
            return PLAIN
        name = f"{cls.__name__}.apply"
        return Verdict(
            FunctionCall(state, self.state.frame(), self.warnings, cls.apply, name, args, kwargs).finish
        )


def _is_ignored_everywhere(category: type[Warning]) -> bool:
    """Whether the first filter is that of `simplefilter("ignore")`, for this category or a base."""
    if not warnings.filters or cpython.HAS_CONTEXT_FILTERS:
        return False
    action, message, ignored, module, line = warnings.filters[0]
    return (action, message, module, line) == ("ignore", None, None, 0) and issubclass(category, ignored)


# Each gets the builtin's own arguments.
RULES: dict[Any, Callable[..., Verdict | None]] = {
    isinstance: StatefulBuiltins.check_class,
    issubclass: StatefulBuiltins.check_class,
    type: StatefulBuiltins.take_type,
    id: StatefulBuiltins.take_id,
    operator.is_: StatefulBuiltins.identity,
    operator.is_not: StatefulBuiltins.identity,
    weakref.ref: StatefulBuiltins.weak_reference,
    pickle.dumps: StatefulBuiltins.pickled,
    warnings.warn: StatefulBuiltins.warn,
    cpython.filters_mutated_builtin: StatefulBuiltins.change_filters,
    **dict.fromkeys(cpython.warnings_lock_builtins, lambda _builtins: PLAIN),
    vars(abc)["_abc_instancecheck"]: StatefulBuiltins.abstract_instance,
    vars(abc)["_abc_subclasscheck"]: StatefulBuiltins.abstract_subclass,
    torch_private.dispatch_depth: StatefulBuiltins.dispatch_depth,
    torch_private.push_function_mode: StatefulBuiltins.move_function_mode,
    torch_private.pop_function_mode: StatefulBuiltins.move_function_mode,
}
