"""Writes a saved entry as an ordinary Python function, which the tracer records like a user's.

So guards, undo and native code come from what torch really does, and nothing in the file is trusted.
Each global that the function reads costs a guard, which is why plain constants are written out.
Sizes are Python ints there, so each condition that the function checks becomes one of the recording.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..backends.replay.source import Source, last_uses
from ..core import general, guards, ir, ops, sizes
from ..core.constants import INPUT_NUMBERS, MISSING
from ..core.guards import Guard
from ..core.ir import Node, Scan, Value
from ..core.paths import Path
from ..frontend.precision.aliases import expect_overlaps
from ..host import torch_private
from ..loops import run_scan
from ..runtime import write_back
from ..trace.python.builtins_table import OPERATORS
from . import access, allowed, checks, operands, python_calls
from .epilogue import StateWrite
from .operands import Made, Record
from .reader import SavedEntry
from .variation import dense_dims

Homes = dict[str, tuple[dict[str, Any], str]]  # for each slot, the dict and the key that hold its value
MAX_REASON = 400  # characters. A size that is written out can be far longer than its row in the file.
_ITEM = torch.ops.aten._local_scalar_dense.default
# The tracer guards what is read, so the function only has to read what these tests look at.
_READS = {
    checks.REQUIRES_GRAD: "{}.requires_grad",
    checks.ALL_STRIDES: "{}.stride()",
    guards.LENGTH: "len({})",
    guards.KEYS: "tuple({})",
    checks.KEYWORDS: "tuple({})",
}
_WRITES: dict[tuple[str, Callable[..., Any]], str] = {
    ("set", access.item): "{container}[{key}] = {value}",
    ("set", access.attribute): "object.__setattr__({container}, {key}, {value})",
    ("delete", access.item): "{container}.pop({key}, None)",
    ("delete", access.attribute): "vars({container}).pop({key}, None)",
}


def function(entry: SavedEntry, homes: Homes, probe: bool = False) -> Callable[..., Any]:
    """It raises `Diverged` if the data takes another branch. A `probe` stops after the last such check."""
    code = _Writer(homes, entry)
    for guard in entry.guards:
        code.read(guard)
    code.variables.update({value: code.path(path) for value, path in entry.inputs.items()})
    code.check_inputs()
    nodes = entry.graph.nodes
    code.graph(nodes[: decisive_length(nodes)] if probe else nodes, entry.graph.inputs + entry.graph.outputs)
    if not probe:
        for write in entry.writes:
            code.write(write)
        code.add(f"return {code.operand(entry.result)}")
    run = code.build()
    # The casts are already in the graph.
    return torch.autocast("cpu", enabled=False)(run) if entry.modes["autocast"] else run


def decisive_length(nodes: list[Node]) -> int:
    """How many nodes must run before it is clear that an entry serves a call."""
    return max((i for i, node in enumerate(nodes, 1) if _decides(node)), default=0)


def _decides(node: Node) -> bool:
    if node.unsure or node.op in (ir.expect, expect_overlaps, *python_calls.CHECKS):
        return True
    if type(node.op) is Scan:
        return any(map(_decides, node.op.body.nodes))
    return any(value.integer is not None for value in node.outputs)


def requirement(condition: sizes.Condition) -> str:
    return f"{condition}" + (f", by {condition.place}" if condition.place else "")


def _replace(container: Any, items: tuple[Any, ...]) -> None:
    write_back.replace_items(container, guards.container_base(container), items)


class _Writer(Source):
    def __init__(self, homes: Homes, entry: SavedEntry) -> None:
        super().__init__("saved", ["*args", "**kwargs"])
        self._homes, self._checks = homes, entry.size_checks
        self.is_general = entry.graph.is_general
        integers = [path for value, path in entry.inputs.items() if value.integer is not None]
        self._holders = {ancestor for path in integers for ancestor in path.lineage()}
        self._computed: dict[Any, str] = {}  # the name of each size and factor, so that it is computed once
        self.add("pass")

    def operand(self, operand: Any) -> str:
        cls = type(operand)
        if cls is Value:
            return self.variables[operand]
        if cls is sizes.Size:
            return self._size(operand)
        if cls is Made:
            parts = self.operand(operand.parts)
            return f"{self.constant(operand.cls)}({'*' if operand.cls is slice else ''}{parts})"
        if cls is tuple or cls is list:
            items = "".join(f"{self.operand(item)}, " for item in operand)
            return f"({items})" if cls is tuple else f"[{items}]"
        if cls is Record:
            if operand.cls is dict:
                pairs = [f"{self.operand(key)}: {self.operand(item)}" for key, item in operand.items]
                return "{" + ", ".join(pairs) + "}"
            if operand.cls is list:
                return self.operand(list(operand.items))
            items = self.operand(operand.items)
            kinds = f"{self.constant(operand.cls)}, {self.constant(operand.base)}"
            return f"{self.constant(operands.build)}({kinds}, {items}, {self.operand(operand.attributes)})"
        is_literal = cls is str or (cls is float and math.isfinite(operand))
        return ascii(operand) if is_literal else self.constant(operand)

    def _size(self, size: sizes.Size) -> str:
        if size.variable is not None:
            return self._computed[size.variable]
        if (key := sizes.key(size)) not in self._computed:
            terms = [self._product(number, factors) for factors, number in size.terms.items()]
            self._compute(key, " + ".join(terms))
        return self._computed[key]

    def _product(self, number: int, factors: tuple[Any, ...]) -> str:
        for factor in factors:
            if factor not in self._computed:
                left, right = self.operand(factor.left), self.operand(factor.right)
                self._compute(factor, f"{left} // {right}" if factor.op == "//" else f"max({left}, {right})")
        coefficient = [] if number == 1 and factors else [self.constant(number)]
        return " * ".join(coefficient + [self._computed[factor] for factor in factors])

    def _compute(self, key: Any, text: str) -> None:
        self._computed[key] = self.variable(object(), "s")
        self.add(f"{self._computed[key]} = {text}")

    def _diverge_if(self, test: str, reason: str = "") -> None:
        self.add(f"if {test}: raise {self.constant(ir.Diverged)}({reason[:MAX_REASON]!a})")

    def _define(self, check: general.SizeCheck) -> None:
        """Give variables their values, and check the conditions on them."""
        for variable, field in check.definitions:
            self._compute(variable, self._field(field))
        for condition in check.conditions:
            origins = ", ".join(f"{v} is {v.origin}" for v in sizes.variables_in(condition.size))
            test = f"not {self.operand(condition.size)} {condition.relation} 0"
            self._diverge_if(test, f"it needs {requirement(condition)}, where {origins}")

    def check_inputs(self) -> None:
        """The recording guards what is constant, and keeps dense dimensions dense."""
        self._define(self._checks.inputs)
        for field, size in self._checks.inputs.expected:
            is_dense = field.kind == "stride" and field.dim in dense_dims(field.value.tensor)
            if sizes.is_symbolic(size) and not is_dense:
                self._diverge_if(f"{self._field(field)} != {self.operand(size)}")

    def _container_and_key(self, path: Path) -> tuple[str, str]:
        """Expressions for the two sides of a path's last step."""
        assert path.parent is not None
        if path.parent is access.STATE:
            home, key = self._homes[access.key_of(path)]
            return self.constant(home), self.operand(key)
        return self.path(path.parent), self.operand(access.key_of(path))

    def path(self, path: Path) -> str:
        """Fetched with Python's own syntax, for which the tracer makes guards."""
        if path not in self.paths:
            container, key = self._container_and_key(path)
            is_attribute = path.getter is access.attribute
            text = f"getattr({container}, {key}, None)" if is_attribute else f"{container}[{key}]"
            self.paths[path] = f"p{len(self.paths)}"
            self.add(f"{self.paths[path]} = {text}")
        return self.paths[path]

    def read(self, guard: Guard) -> None:
        path = guard.path
        if access.is_setting(path):
            return self.add(f"{self.constant(path.getter)}()")
        if guard.test is guards.SAME:
            self.path(guard.expected)
        if path.parent is None:
            return  # the cache itself guards the number of arguments and their keywords
        if guard.expected is MISSING and path.getter is access.item:
            container, key = self._container_and_key(path)
            return self.add(f"{key} in {container}")
        variable = self.path(path)
        if type(guard.expected) in INPUT_NUMBERS or (
            self.is_general and isinstance(guard.expected, int | tuple) and guard.test is checks.VALUE
        ):
            # C code looks into it, which specialises on its value even if the number varies.
            self.add(f"[{variable}].count(None)")
        elif guard.test is guards.KEYS and path in self._holders:
            self.add(f"len({variable})")  # going through it would specialise on its ints. Each key is read.
        elif guard.test in _READS:
            self.add(_READS[guard.test].format(variable))

    def write(self, write: StateWrite) -> None:
        value = self.operand(write.value)
        if write.action in ("replace", "extend"):
            change = _replace if write.action == "replace" else list.extend
            return self.add(f"{self.constant(change)}({self.path(write.path)}, {value})")
        container, key = self._container_and_key(write.path)
        self.add(_WRITES[write.action, write.path.getter].format(container=container, key=key, value=value))

    def graph(self, nodes: list[Node], kept: list[Value]) -> None:
        freed = last_uses(nodes, kept)
        dead: list[str] = []  # deleted only before the next node, which may be rewritten to need them
        for before, node in zip([None, *nodes], nodes, strict=False):
            if before is not None and _converts_item(before, node):
                # `bool(tensor)` serves all values that take the branch, and `bool(tensor.item())` only one.
                self.node(Node(node.op, before.args, results=node.results), self._checks.nodes.get(node))
            else:
                if dead:
                    self.add(f"del {', '.join(dead)}")
                    dead = []
                self.node(node, self._checks.nodes.get(node))
            dead += [self.variables[value] for value in freed[node]]

    def node(self, node: Node, check: general.SizeCheck | None = None) -> None:
        if type(node.op) is Scan:
            return self._scan(node, node.op)
        words = self.arguments(node)
        if node.op in _IN_PLACE:
            left, right = words
            self.add(f"t = {left}")
            self.add(f"t {_IN_PLACE[node.op]} {right}")
            text = "t"
        elif node.op in _SPELLINGS:
            text = _SPELLINGS[node.op].format(*words)
        else:
            text = f"{self.constant(_callable(node.op))}({', '.join(words)})"
        self.add(f"{self.pattern(node.results)} = {text}" if node.outputs else text, node.name)
        self._check_results(node, check)

    def _check_results(self, node: Node, check: general.SizeCheck | None) -> None:
        tensors = [value for value in (*node.outputs, *node.writes) if value.spec and node.unsure]
        integers = [value for value in node.outputs if value.integer is not None]
        if check is not None:
            for value in tensors:
                self._diverge_if(f"{self.variables[value]}.dim() != {len(value.tensor.shape)}")
            for value in integers:
                self._diverge_if(f"type({self.variables[value]}) is not int")
            self._define(check)
        for value in tensors:
            name, dtype = self.variables[value], self.constant(value.tensor.dtype)
            self._diverge_if(f"{name}.shape != {self.operand(value.tensor.shape)} or {name}.dtype != {dtype}")
        for value in integers:
            self._diverge_if(f"{self.variables[value]} != {self.operand(value.integer)}")

    def _scan(self, node: Node, scan: Scan) -> None:
        length, *args = node.args
        body, carried, first_captured = scan.body, scan.carried, scan.first_captured
        for value, arg in zip(body.inputs[first_captured:], args[first_captured:], strict=True):
            self.variables[value] = self.operand(arg)  # the step is a closure
        step = self.variable(scan, "step")
        self.add(f"def {step}(carry, row):")
        self.indent += 1
        outside = dict(self._computed)
        self.add(f"{self.pattern(tuple(body.inputs[:first_captured]))} = *carry, *row")
        self.graph(body.nodes, body.inputs + body.outputs)
        self.add(f"return {self.operand(_split(body.outputs, carried))}")
        self.indent -= 1
        self._computed = outside
        carry, sequences = map(self.operand, _split(args[:first_captured], carried))
        arguments = f"{step}, {carry}, {sequences}, {self.operand(length)}, {scan.reverse}, copies_carry=True"
        self.add(f"{self.pattern(_split(node.results, carried))} = {self.constant(run_scan)}({arguments})")


def _split(items: Sequence[Any], count: int) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return tuple(items[:count]), tuple(items[count:])


def _converts_item(before: Node, node: Node) -> bool:
    return before.op is _ITEM and node.op in (bool, int, float) and node.inputs == before.outputs


def _callable(op: Any) -> Any:
    """The tracer keeps a recurrent layer whole when it is called as `torch.nn` calls it."""
    is_layer = isinstance(op, torch_private.Operator) and ops.of(op).gates
    return getattr(torch, torch_private.signature(op).name) if is_layer else op


# The tracer follows a varying number through operators, but specialises on one that a function takes.
_SYMBOLS = {op: symbol for symbol, op in OPERATORS.items() if op in allowed.ARITHMETIC.values()}
_IN_PLACE = {op: symbol for op, symbol in _SYMBOLS.items() if op.__name__.startswith("i")}
_SPELLINGS: dict[Any, str] = {
    _ITEM: "{}.item()",
    ir.constant: "{}",
    ir.integer: "{}",
    ir.literal: "{}.clone()",
    ir.data_of: "{}.data",
    allowed.find("operator.neg"): "-({})",
    allowed.find("operator.setitem"): "({})[{}] = {}",
    **{op: f"({{}}) {symbol} ({{}})" for op, symbol in _SYMBOLS.items() if op not in _IN_PLACE},
}
