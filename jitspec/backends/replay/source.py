"""Writes and compiles one Python function."""

from __future__ import annotations

import collections
import contextlib
import itertools
import keyword
import linecache
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ...core import constants, general, ir, ops, paths, sizes, tensor_spec
from ...core.ir import Node, Value
from ...core.paths import Path
from ...host import torch_private
from ...runtime import undo

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]

_MAX_NESTING = 16  # of brackets in one expression, well below the 200 that Python's parser allows
_SHARED_PATH = "found[{}]"
_serial = itertools.count()


def callable_for(node: Node) -> Any:
    """The quickest way to run a node's operator."""
    function = torch_private.direct(node.op)
    if isinstance(node.op, torch_private.Operator) and node.args:
        first = node.args[0]
        if type(first) is list or (type(first) is Value and first.spec is not None):  # bindings need tensors
            function = ops.of(node.op).bindings.get(node.op, function)
    return undo.draws.callable_for(node, function) if node.draws else function


def last_uses(nodes: list[Node], kept: Iterable[Value]) -> dict[Node, list[Value]]:
    """The values that can be freed after each node, other than those in `kept`."""
    last = {value: node for node in nodes for value in node.inputs + node.outputs}
    for value in kept:
        last.pop(value, None)
    return {
        node: [value for value in dict.fromkeys(node.inputs + node.outputs) if last.get(value) is node]
        for node in nodes
    }


class Source:
    """A function being written. Objects enter it by name, never as text."""

    def __init__(self, name: str, parameters: Iterable[str]) -> None:
        self._name = name
        self.lines = [f"def {name}({', '.join(parameters)}):"]
        self.namespace: dict[str, Any] = {}
        self.indent = 1
        self.is_general = False  # operands may hold sizes
        self.unchecked_ints: dict[sizes.Size, None] = {}  # for `check_ints`, once their variables have values
        self.variables: dict[Any, str] = {}
        self.paths = {paths.ARGS: "args", paths.KWARGS: "kwargs"}  # the expression for each that is fetched
        self._path_template = "p{}"
        self._constants: dict[int, str] = {}

    def add(self, line: str, note: object = None) -> None:
        comment = f"  # {ascii(str(note))[1:-1]}" if note else ""
        self.lines.append("    " * self.indent + line + comment)

    def constant(self, obj: Any) -> str:
        if obj is None or type(obj) is bool or (type(obj) is int and abs(obj) < 1 << 63):
            return repr(obj)
        return self.name(obj)

    def name(self, obj: Any) -> str:
        if id(obj) not in self._constants:
            hint = getattr(obj, "__name__", "") if callable(obj) and constants.is_singleton(obj) else ""
            hint = hint.strip("_") if hint.isidentifier() and hint.isascii() else ""
            self._constants[id(obj)] = f"{hint or 'c'}_{len(self._constants)}"
            self.namespace[self._constants[id(obj)]] = obj
        return self._constants[id(obj)]

    def variable(self, key: Any, prefix: str = "v") -> str:
        return self.variables.setdefault(key, f"{prefix}{len(self.variables)}")

    def operand(self, operand: Any) -> str:
        if type(operand) is Value:
            return self.variables[operand]
        if type(operand) is sizes.Size:
            return operand.show(lambda variable: self.variable(variable, "s"))
        if type(operand) in (tuple, list) and (ir.values_in(operand) or self._has_sizes(operand)):
            if _depth(operand) > _MAX_NESTING:
                parts = [self._hoist(item) for item in operand]
            else:
                parts = [self.operand(item) for item in operand]
            items = "".join(f"{part}, " for part in parts).rstrip()
            return f"({items})" if type(operand) is tuple else f"[{items[:-1]}]"
        return self.constant(operand)

    def _has_sizes(self, operand: Any) -> bool:
        return self.is_general and sizes.is_symbolic(operand)

    def size_check(self, check: general.SizeCheck, otherwise: str) -> None:
        """Define and check sizes. `otherwise` is the statement for a failure."""
        for variable, field in check.definitions:
            self.add(f"{self.variable(variable, 's')} = {self._field(field)}", variable.origin)
        for size, relation, place in check.conditions:
            self.add(f"if not {self.operand(size)} {relation} 0: {otherwise}", place)
        differences = collections.defaultdict(list)
        for field, size in check.expected:
            differences[field.value].append(f"{self._field(field)} != {self.operand(size)}")
        for parts in differences.values():
            self.add(f"if {' or '.join(parts)}: {otherwise}")

    def check_ints(self) -> None:
        """Leave the call to eager if an operand outgrows 64 bits.

        An operator would raise, where eager may raise another error or none: `x[:2**64]` is all of `x`.
        """
        for size in list(self.unchecked_ints):
            if all(variable in self.variables for variable in sizes.variables_in(size)):
                del self.unchecked_ints[size]
                fits = f"{sizes.INT64.start} <= {self.operand(size)} < {sizes.INT64.stop}"
                self.add(f"if not {fits}: raise {self.constant(ir.Diverged)}")

    def _field(self, field: general.Field) -> str:
        obj = self.variables[field.value]
        return obj if field.kind == "int" else f"{obj}.{field.kind}({field.dim})"

    def _hoist(self, operand: Any) -> str:
        text, name = self.operand(operand), self.variable(object(), "t")
        self.add(f"{name} = {text}")
        return name

    def path(self, path: Path) -> str:
        """A variable that holds the object at `path`, fetched here if this is its first use."""
        for step in path.lineage(self.paths):
            if step.getter is paths.itself:
                self.paths[step] = self.constant(step.extra[0])
                continue
            parents = [] if step.parent is None else [self.paths[step.parent]]
            arguments = ", ".join(parents + [self.constant(extra) for extra in step.extra])
            self.paths[step] = self._path_template.format(len(self.paths))
            self.add(f"{self.paths[step]} = {self.constant(step.getter)}({arguments})")
        return self.paths[path]

    @contextlib.contextmanager
    def piece(self) -> Iterator[None]:
        """Compile the guards that are written inside as a function of their own.

        Python's compiler takes kilobytes for each line of a function. Pieces hand paths on in a dict.
        """
        if self._path_template != _SHARED_PATH:
            self._path_template = _SHARED_PATH
            self.add("found = {}")
        lines, indent = self.lines, self.indent
        self.lines, self.indent = ["def piece(args, kwargs, found):"], 1
        yield
        function = self._compile("piece")
        self.lines, self.indent = lines, indent
        self.add(f"if {self.name(function)}(args, kwargs, found) is MISS: return MISS")

    def pattern(self, results: Any) -> str:
        if type(results) is tuple:
            return f"({''.join(self.pattern(item) + ', ' for item in results).rstrip()})"
        return "_" if results is None else self.variable(results)

    def arguments(self, node: Node) -> list[str]:
        """The text of each argument. A keyword may come from a saved file, so only a plain one is text."""
        words = [self.operand(arg) for arg in node.args]
        for key, arg in node.kwargs.items():
            if (
                key.isascii()
                and key.isidentifier()
                and not key.startswith("_")
                and not keyword.iskeyword(key)
            ):
                words.append(f"{key}={self.operand(arg)}")
            else:
                words.append(f"**{{{self.constant(key)}: {self.operand(arg)}}}")
        return words

    def node(self, node: Node, check: general.SizeCheck | None = None) -> None:
        call = f"{self.constant(callable_for(node))}({', '.join(self.arguments(node))})"
        self.add(
            f"{self.pattern(node.results)} = {call}" if node.outputs else call,
            f"{node.name} {node.place or ''}".strip(),
        )
        if check is not None:
            return self._check_results(node, check)
        for value in node.outputs if node.unsure else ():
            if value.spec is not None:
                self.add(
                    f"{self.constant(check_layout)}({self.variables[value]}, {self.constant(value.spec)})"
                )

    def _check_results(self, node: Node, check: general.SizeCheck) -> None:
        diverge = f"raise {self.constant(ir.Diverged)}"
        for value in node.outputs:
            if value.spec is not None:
                self.add(f"if {self.variables[value]}.dim() != {len(value.spec.shape)}: {diverge}")
        self.size_check(check, diverge)
        self.check_ints()

    def build(self) -> Any:
        return self._compile(self._name)

    def _compile(self, name: str) -> Any:
        text = "\n".join(self.lines) + "\n"
        filename = f"<jitspec {name} {next(_serial)}>"
        exec(compile(text, filename, "exec"), self.namespace)
        function = self.namespace.pop(name)  # or it would sit in a cycle with its own globals
        function.source = text
        linecache.cache[filename] = (len(text), None, text.splitlines(True), filename)
        weakref.finalize(function, linecache.cache.pop, filename, None)
        return function


def _depth(operand: Any) -> int:
    depth, level = 0, [operand]
    while level and depth <= _MAX_NESTING:
        level = [item for group in level for item in group if type(item) in (tuple, list)]
        depth += 1
    return depth


def check_layout(tensor: torch.Tensor, expected: tensor_spec.TensorSpec) -> None:
    if tensor.shape != expected.shape or (expected.strides and not expected.is_strided_like(tensor)):
        raise ir.Diverged
