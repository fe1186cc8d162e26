"""Draws from `random` and `np.random`, each of which becomes a node."""

from __future__ import annotations

import functools
import random
import types
from typing import Any

import numpy as np

from ...core import ir, paths
from ...core.guards import IS
from ...core.ir import Node, Value
from ...host import generators
from ...runtime.undo import drafts
from ..refusal import Refusal
from ..state import Outside, State
from ..state.arrays import is_array
from ..verdict import Verdict
from .array_call import ArrayCall

_NUMBERS = set(
    """betavariate binomialvariate expovariate gammavariate gauss getrandbits lognormvariate normalvariate
    paretovariate randint random randrange triangular uniform vonmisesvariate weibullvariate
    _randbelow_with_getrandbits""".split()
)
# These are nodes where they choose among numbers. Among other objects they are watched, down to their index.
_CHOICES = {"choice", "choices", "sample", "shuffle"}
_MAX_ITEMS = 4096  # of a list, since each needs a guard or a value of its own
_NOT_DRAWS = {"bytes", "get_state", "seed", "set_state", "spawn"}
PYTHON_FUNCTIONS = {
    method
    for name in _NUMBERS | _CHOICES
    if type(method := vars(random.Random).get(name)) is types.FunctionType
}


@functools.cache
def _numpy_classes() -> tuple[type, type]:
    return np.random.RandomState, np.random.Generator


def call(state: State, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """A call of an unbound method, if it is a draw. The generator is the first of `args`."""
    cls = type(args[0]) if args else type(None)
    is_python = cls is random.Random
    if not is_python and not (cls.__module__.startswith("numpy.random") and cls in _numpy_classes()):
        return None
    name = getattr(function, "__name__", "")
    if getattr(cls, name, None) is not function or state.operators.custom_depth:
        return None
    if is_python and not _is_python_draw(state, function, args):
        return None
    if not is_python and (name in _NOT_DRAWS or name.startswith("_") or not state.arrays.are_followed):
        return None
    record = state.find(args[0])
    if record is None:
        return None
    if state.is_rehearsal:
        raise Refusal(f"it draws random numbers with {cls.__name__}.{name}")
    if is_python:
        _guard_methods(state, record)
    if name == "shuffle" and not args[1:]:
        return None
    target = args[1] if name == "shuffle" else kwargs.get("out")
    return _Draw(state, function, name, args[1:], kwargs, target).judge(record)


def _is_python_draw(state: State, function: Any, args: tuple[Any, ...]) -> bool:
    if type(function) is types.FunctionType and function.__module__ != "random":
        return False
    if function.__name__ not in _CHOICES:
        return function.__name__ in _NUMBERS
    population: Any = args[1] if args[1:] else None
    if function.__name__ == "shuffle":
        return _is_local_list_of_numbers(state, population)
    if type(population) in (list, tuple):
        return len(population) <= _MAX_ITEMS and _are_numbers(population)
    return type(population) is range or (is_array(population) and function.__name__ == "choice")


def _are_numbers(items: Any) -> bool:
    """Of one type, so that whichever is drawn has the type of the recorded one."""
    return set(map(type, items)) in ({int}, {float})


def _is_local_list_of_numbers(state: State, obj: Any) -> bool:
    return type(obj) is list and state.find(obj) is None and _are_numbers(obj)


def _guard_methods(state: State, record: Outside) -> None:
    """A draw calls other methods of its generator unseen, so none of those may have been replaced."""
    for name in ("random", "getrandbits", "_randbelow", "randrange"):
        state.note_class(random.Random, name)
    namespace = state.namespace(record.obj)
    assert namespace is not None
    state.read_length(namespace)
    if list(namespace.obj) != ["gauss_next"] or {"random", "getrandbits"} & vars(random.Random).keys():
        raise Refusal(f"it draws from {record.path}, whose methods have been replaced")


def _shuffled(generator: Any, items: tuple[Any, ...]) -> list[Any]:
    shuffled = list(items)
    generator.shuffle(shuffled)
    return shuffled


class _Draw(ArrayCall):
    """A list that it returns or shuffles stays an ordinary list, of numbers that are followed."""

    _shuffles: list[Any] | None = None

    def judge(self, generator: Outside) -> Verdict | None:
        state, operands = self.state, self.operands
        if self.name == "shuffle" and _is_local_list_of_numbers(state, self.target) and not self.kwargs:
            self.function, self.args = _shuffled, (tuple(self.target),)
            self._shuffles, self.target = self.target, None
        if not operands.are_plain or not (self.target is None or is_array(self.target)):
            return None
        self.is_numpys = type(generator.obj) is not random.Random
        varying = [*operands.live, *operands.sizes]
        verdict = self.verdict(any(type(obj) is not float for obj in varying), may_fail=bool(varying))
        self.node.args, self.node.in_order = (state.source(generator.path), *self.node.args), True
        state.draws[self.node] = generator
        return verdict

    def finish(self, result: Any) -> Any:
        numbers = result if type(result) is list else self._shuffles
        if numbers is None:
            return super().finish(result)
        super().finish(None)
        if len(numbers) > _MAX_ITEMS:
            raise Refusal(f"it draws a list of more than {_MAX_ITEMS:,} numbers", "Use np.random.")
        self.follow_items(numbers)
        return result


def add_drafts(state: State) -> None:
    """Once the call has ended, have the draws that come before a step that can fail use drafts.

    Those are committed after the last such step. They also are before a write to an input, which would
    otherwise have to be saved in case the commit fails.
    """
    operators, inputs = state.operators, set(state.operators.inputs)
    count = max((index + 1 for index, node in enumerate(operators.nodes) if node.may_fail), default=0)
    uncertain, certain = operators.nodes[:count], operators.nodes[count:]
    if state.draws.keys().isdisjoint(uncertain):
        return
    nodes: list[Node] = []
    opened: dict[Outside, tuple[Value, Value]] = {}  # by generator, its draft and the copy in that

    def add(op: Any, *args: Any, result: Value | None = None, may_fail: bool = False) -> None:
        nodes.append(Node(op, args, {}, result, node.mode, node.place, may_fail=may_fail, in_order=True))

    def commit(is_last: bool) -> None:
        for draft, _ in opened.values():
            if not is_last or len(opened) > 1:
                add(ir.on_abandon, drafts.Draft.take_back, draft)
            add(drafts.Draft.commit, draft, may_fail=True)
        opened.clear()

    for node in uncertain:
        if any(value.base in inputs for value in node.writes):
            commit(is_last=False)
        if (generator := state.draws.get(node)) is not None:
            if generator not in opened:
                draft, copy = opened[generator] = Value(), Value()
                add(drafts.Draft, node.args[0], _copies(state, generator), result=draft, may_fail=True)
                add(getattr, draft, "copy", result=copy)
            node.args = (opened[generator][1], *node.args[1:])
        nodes.append(node)
    commit(is_last=True)
    operators.nodes[:] = nodes + certain


def _kind(generator: Outside) -> Any:
    return type(generator.obj), type(generators.bit_generator(generator.obj))


def can_draft(generator: Outside) -> bool:
    return generators.is_known(*_kind(generator)) and not drafts.is_contended(generator.obj)


def _copies(state: State, generator: Outside) -> drafts.Copies:
    kind = _kind(generator)
    if not generators.is_known(*kind):
        raise Refusal(
            f"it draws from a {kind[1].__name__} before a step that can fail", "Use PCG64 or MT19937."
        )
    path: paths.Path = generator.path.then(drafts.is_contended, label="whether threads compete for {}")
    state.guard(path, IS, drafts.is_contended(generator.obj))
    if drafts.is_contended(generator.obj):
        raise Refusal(
            f"it draws from {generator.path} before a step that can fail, and other threads draw from it too",
            "Give each thread a generator of its own.",
        )
    return drafts.Copies(*kind)
