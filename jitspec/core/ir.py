"""What a recording yields: guards, a graph of tensor operators, and the Python that follows it."""

from __future__ import annotations

import dataclasses
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..host import torch_private
from .constants import Marker, Permanent, constant_key, show
from .guards import ClassGuard, Guard, Place
from .paths import Path
from .sizes import Condition, exact_quotient
from .spec import ArgumentSpec
from .tensor_spec import TensorSpec, extent

MISS = Marker("MISS")  # returned by an entry whose guards failed


class Value:
    """A tensor, or with no `spec` a Python object, that is known only when the entry runs.

    A view names the tensor that owns its memory as `base`, and starts `offset` of its own elements into it.
    The offset is None where it depends on data. A Python int that sizes refer to has that size as `integer`.
    """

    __slots__ = ("_base", "integer", "is_float", "name", "offset", "spec", "versioned")

    def __init__(self, spec: TensorSpec | None = None, name: str = "", is_float: bool = False) -> None:
        self.spec, self.name, self.is_float = spec, name, is_float
        self._base: Value | None = None
        self.offset: int | None = 0
        self.integer: int | None = None
        self.versioned = True  # False behind `.data`, where writes bump no version counter

    @property
    def base(self) -> Value:
        return self._base or self

    @property
    def tensor(self) -> TensorSpec:
        assert self.spec is not None
        return self.spec

    def blank_copy(self, name: str = "") -> Value:
        """A value with the same description, which is a view of nothing."""
        copy = Value(self.spec, name, self.is_float)
        copy.integer = self.integer
        return copy

    def view_of(self, source: Value, shift: int | None) -> None:
        self._base, self.versioned = source.base, source.versioned
        start = self.in_own_elements(source.offset, source)
        self.offset = None if shift is None or start is None else start + shift

    def in_own_elements(self, offset: int | None, source: Value) -> int | None:
        """An offset that counts elements of `source`. A complex element is two real ones."""
        if offset is None or self.tensor.dtype.is_complex == source.tensor.dtype.is_complex:
            return offset
        return exact_quotient(offset, 2) if self.tensor.dtype.is_complex else 2 * offset

    @property
    def is_reinterpreted(self) -> bool:
        """Whether it reads its base's memory as another dtype, or with a conjugate or negative bit."""
        return self.tensor.dtype is not self.base.tensor.dtype or self.tensor.trait != self.base.tensor.trait


class Mode(NamedTuple):
    grad: bool
    inference: bool

    @staticmethod
    def current() -> Mode:
        return Mode(torch.is_grad_enabled(), torch.is_inference_mode_enabled())


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """`results = op(*args, **kwargs)`, where `op` is a torch operator or a Python callable.

    An operand is a `Value`, a constant, a `Size`, or a tuple or list of operands. `results` has the same
    form, with None for what is unused or was written in place.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    results: Any = None
    mode: Mode = Mode(False, False)  # noqa: RUF009
    place: Place | None = None
    writes: tuple[Value, ...] = ()
    draws: tuple[Any, ...] = ()  # the random generators that it advances
    may_fail: bool = False  # can raise on other values with the same metadata
    unsure: bool = False  # the shapes of its results may depend on values
    tracked: bool = False  # autograd recorded it
    in_order: bool = False  # it touches state that the graph does not show, so no work may move past it
    must_finish: bool = False  # it follows an effect that cannot be repeated, so no kernel may decline it

    @property
    def name(self) -> str:
        return str(self.op) if isinstance(self.op, torch_private.Operator) else self.op.__name__

    @property
    def inputs(self) -> list[Value]:
        return values_in((self.args, tuple(self.kwargs.values())) if self.kwargs else self.args)

    @property
    def outputs(self) -> list[Value]:
        return values_in(self.results)

    @property
    def has_effect(self) -> bool:
        return bool(self.writes or self.draws or self.may_fail or self.unsure or self.in_order)

    def copy(self, new: dict[Value, Value]) -> Node:
        """The same node on other values. `new` maps its inputs, and gains its outputs."""
        for value in self.outputs:
            new[value] = value.blank_copy()
            if value.base is not value:
                source = next(v for v in (*self.inputs, *self.outputs) if v.base is value.base)
                start = value.in_own_elements(source.offset, source)
                shift = None if value.offset is None or start is None else value.offset - start
                new[value].view_of(new[source], shift)
                new[value].versioned = value.versioned
        parts = self.args, self.kwargs, self.results, self.writes, self.draws
        args, kwargs, results, writes, draws = substitute(parts, new.__getitem__)
        return dataclasses.replace(
            self, args=args, kwargs=kwargs, results=results, writes=writes, draws=draws
        )


def values_in(operand: Any) -> list[Value]:
    if type(operand) is Value:
        return [operand]
    found = []
    if type(operand) in (tuple, list):
        for item in operand:
            if type(item) is Value:
                found.append(item)
            elif type(item) in (tuple, list):
                found += values_in(item)
    return found


def substitute(operand: Any, replace: Callable[[Value], Any]) -> Any:
    """The operand with each value replaced."""
    if type(operand) is Value:
        return replace(operand)
    if type(operand) in (tuple, list):
        return type(operand)([substitute(item, replace) for item in operand])
    if type(operand) is dict:
        return {key: substitute(item, replace) for key, item in operand.items()}
    return operand


def pair_results(results: Any, actual: Any) -> Iterator[tuple[Value, Any]]:
    """Each value in a node's results, with its counterpart in what the operator returned."""
    if type(results) is Value:
        yield results, actual
    elif results is not None:
        for pair in zip(results, actual, strict=True):
            yield from pair_results(*pair)


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    mode: Mode
    # Set when tensors change shape in place or are not plain, so that nothing may be rearranged.
    verbatim: bool = False
    autocast: bool = False  # it runs inside `torch.autocast`
    detached: tuple[Value, ...] = ()  # inputs whose first use is `detach_`, if only that makes it verbatim
    flagged: tuple[Value, ...] = ()  # the same for `requires_grad_()`
    apart: tuple[tuple[Value, Value], ...] = ()  # pairs of inputs. An operator may raise if they overlap.
    is_general: bool = False  # its specs and operands hold sizes: see `general.py`
    conditions: tuple[Condition, ...] = ()  # on those

    @property
    def tracked(self) -> bool:
        return any(node.tracked for node in self.nodes)

    def copy(self) -> Graph:
        """The same graph on values of its own. Its inputs are views of nothing."""
        new = {value: value.blank_copy(value.name) for value in self.inputs}
        inputs, nodes = list(new.values()), [node.copy(new) for node in self.nodes]
        outputs, apart = substitute((self.outputs, self.apart), new.__getitem__)
        return dataclasses.replace(self, inputs=inputs, nodes=nodes, outputs=outputs, apart=apart)

    def uncertain_part(self) -> list[Node]:
        """The nodes up to the last that can fail. If one does, their effects are undone."""
        last = max((i for i, node in enumerate(self.nodes) if node.may_fail), default=-1)
        return self.nodes[: last + 1]

    def at_stake(self, nodes: list[Node]) -> tuple[tuple[Value, ...], tuple[Any, ...]]:
        """The inputs and the random generators that these nodes change."""
        written = {value.base for node in nodes for value in node.writes}
        generators = dict.fromkeys(generator for node in nodes for generator in node.draws)
        return tuple(value for value in self.inputs if value in written), tuple(generators)

    def __str__(self) -> str:
        names = Names(self.inputs)
        lines = [f"graph({', '.join(map(names.declare, self.inputs))}):"]
        lines += [f"  given {condition}" for condition in self.conditions]
        for node in self.nodes:
            words = [names.operand(arg) for arg in node.args]
            words += [f"{key}={names.operand(arg)}" for key, arg in node.kwargs.items()]
            left = ", ".join(map(names.declare, node.outputs))
            place = f"   # {node.place}" if node.place else ""
            lines.append(f"  {left}{left and ' = '}{node.name}({', '.join(words)}){place}")
            if type(node.op) is Scan:
                roles = f"carried={node.op.carried}, scanned={node.op.scanned}, reverse={node.op.reverse}"
                lines.append(textwrap.indent(f"{roles}, body={node.op.body}", "      "))
        return "\n".join([*lines, f"  return {', '.join(map(names.operand, self.outputs))}"])


@dataclasses.dataclass(eq=False)
class Scan(Permanent):
    """An operator that repeats a graph.

    `body` takes the carry, a row of each scanned tensor, then what it captures. It returns the carry, then
    its outputs. The node takes `(length, *carry, *scanned, *captured)`, and returns the final carry, then
    the stacked outputs.
    """

    body: Graph
    carried: int
    scanned: int
    reverse: bool
    # What runs it, by the name of the back end. A changed copy of the scan starts without any.
    loops: dict[str, Any] = dataclasses.field(default_factory=dict, init=False, repr=False)
    __name__ = "scan"

    @property
    def first_captured(self) -> int:
        return self.carried + self.scanned

    @property
    def draws(self) -> tuple[Any, ...]:
        return self.body.at_stake(self.body.nodes)[1]

    def stack_specs(self, length: int) -> list[TensorSpec]:
        """The stacked outputs, if each row is laid out as the body returns it."""
        return [value.tensor.stacked(length) for value in self.body.outputs[self.carried :]]

    def run(self, step: Callable[..., Any], length: int, *args: Any) -> tuple[torch.Tensor, ...]:
        """The loop, given a function that runs the body."""
        carry, captured = args[: self.carried], args[self.first_captured :]
        sequences = [sequence.unbind(0) for sequence in args[self.carried : self.first_captured]]
        rows: list[Any] = [None] * length
        for index in reversed(range(length)) if self.reverse else range(length):
            results = step(*carry, *[sequence[index] for sequence in sequences], *captured)
            carry, rows[index] = results[: self.carried], results[self.carried :]
        return *carry, *(torch.stack(column) for column in zip(*rows, strict=True))


class Names:
    """Numbers values in order of appearance, for printing."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._names = {value: value.name for value in inputs if value.name}
        self._count = 0

    def operand(self, operand: Any) -> str:
        if type(operand) in (tuple, list):
            return f"[{', '.join(map(self.operand, operand))}]"
        if type(operand) is not Value:
            return show(operand)
        if operand not in self._names:
            self._names[operand] = f"v{self._count}"
            self._count += 1
        return self._names[operand]

    def declare(self, value: Value) -> str:
        kind = value.integer if value.spec is None else value.spec
        return self.operand(value) + ("" if kind is None else f": {kind}")


@dataclasses.dataclass(eq=False)
class Assumptions:
    """Everything that must hold for a recording to stand for a call. Guards come in the order read."""

    spec: ArgumentSpec
    guards: list[Guard]
    classes: list[ClassGuard]
    distinct: list[Path]  # no two of these are the same object
    grad: bool  # whether grad mode is on, which one of the guards checks
    # The tensors and ints that have variables, and the conditions on those. They are checked last.
    sized: dict[Value, Path] = dataclasses.field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    pinned: tuple[Condition, ...] = ()  # for `explain`: what turned a variable back into a constant


@dataclasses.dataclass(eq=False)
class Trace:
    """Check `assumptions`, fetch `sources`, run `graph`, run `epilogue`, return `result`."""

    assumptions: Assumptions
    sources: dict[Value, Path]
    graph: Graph
    epilogue: list[Node]  # builds result objects and writes Python state back
    result: Any
    # The old gradients that it lets go of unread, and whether it does so before anything that can fail.
    dropped: dict[Path, bool] = dataclasses.field(default_factory=dict)

    def without_guards(self) -> Trace:
        """For a call that has just passed them. The checks of sizes stay, since they define variables."""
        checked = dataclasses.replace(self.assumptions, guards=[], classes=[], distinct=[])
        return dataclasses.replace(self, assumptions=checked)


class Diverged(Exception):
    """A hit was abandoned and its effects undone: an operator raised, or a value or shape differed."""


class Unsupported(Exception):
    """This cannot be compiled, and so is left to torch. The message says why."""


def need(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


# Operators that torch does not have.


def expect(actual: Any, expected: Any) -> None:
    """A value that Python code looked at: the rest of the graph is right only for `expected`."""
    if actual is not expected and _frozen(actual) != _frozen(expected):
        raise Diverged


def _frozen(value: Any) -> Any:
    return [_frozen(item) for item in value] if type(value) is list else constant_key(value)


def on_abandon(function: Callable[..., object], *args: Any) -> None:
    """If the hit is abandoned from here on, `function(*args)` is called in its turn among the restores."""


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they lie in one storage, and neither ends before the other starts."""
    if torch_private.storage_id(first) != torch_private.storage_id(second):
        return False
    return first.data_ptr() < end_of(second) and second.data_ptr() < end_of(first)


def end_of(tensor: torch.Tensor) -> int:
    return tensor.data_ptr() + extent(tensor.shape, tensor.stride()) * tensor.element_size()


def expect_apart(first: torch.Tensor, second: torch.Tensor) -> None:
    if overlap(first, second):
        raise Diverged


def expect_no_sibling(view: torch.Tensor, others: list[torch.Tensor]) -> None:
    """Autograd takes none of the others for a view of the same tensor."""
    base = torch_private.view_base(view)
    if base is not None and any(torch_private.view_base(other) is base for other in others):
        raise Diverged


def expect_other_storage(first: Iterable[torch.Tensor], second: Iterable[torch.Tensor]) -> None:
    if not set(map(torch_private.storage_id, first)).isdisjoint(map(torch_private.storage_id, second)):
        raise Diverged


def integer(size: int) -> int:
    """A size as a Python int."""
    return size


def literal(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that was written out in the source, fresh on every call."""
    return tensor.clone()


def constant(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that was computed ahead of time. Nothing writes to it, and it never reaches the caller."""
    return tensor


def pack(size: int, tensors: list[torch.Tensor], offsets: tuple[int, ...]) -> torch.Tensor:
    """One flat tensor that holds each of `tensors`, in its own layout, at its offset."""
    packed = tensors[0].new_empty(size)
    for tensor, offset in zip(tensors, offsets, strict=True):
        packed.as_strided(tensor.shape, tensor.stride(), offset).copy_(tensor)
    return packed


def data_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.data
