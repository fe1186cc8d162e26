"""Variables, sizes and conditions, to and from JSON.

An entry has a table of its variables, and of the quotients and maxima that are made of them. A size is a sum
of products of the table's rows. So a size has no nesting, and no part of it is ever read as Python.
"""

from __future__ import annotations

import math
import re
from typing import Any

from ..core import sizes
from ..core.sizes import Condition, Conditions, Operation, Size, Variable
from ..core.tensor_spec import TensorSpec
from . import operands
from .errors import limited, require, typed

# Like the limits in `reader`, these bound what a damaged file can cost.
MAX_ROWS = 4096  # in the table, and among the conditions
MAX_TERMS = 64
MAX_FACTORS = 12  # in a product. A proof takes time that is exponential in this.
MAX_EXPANDED = 10_000  # names in a size, once each quotient and maximum is written out
_NAME = re.compile(r"[a-z][a-z0-9_]{0,15}")  # short, since a message repeats it in each size
_RELATIONS = (">=", "==", "!=")


class Writer:
    """Fills an entry's table as its sizes are encoded."""

    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []
        self._names: dict[Variable | Operation, str] = {}

    def size(self, size: int) -> Any:
        if type(size) is not Size:
            return size
        return {"sum": [[number, *map(self._name, factors)] for factors, number in size.terms.items()]}

    def condition(self, condition: Condition) -> dict[str, Any]:
        return {"size": self.size(condition.size), "relation": condition.relation}

    def _name(self, factor: Variable | Operation) -> str:
        if factor not in self._names:
            row: dict[str, Any]
            if isinstance(factor, Variable):
                row = {"least": factor.low, "example": factor.hint}
            else:
                row = {"op": factor.op, "args": [self.size(factor.left), self.size(factor.right)]}
            self._names[factor] = f"n{len(self.rows)}"
            self.rows.append({"name": self._names[factor], **row})
        return self._names[factor]


class _Unsolved(Conditions):
    """Putting one variable's value into the others could make their sizes grow without bound."""

    def _solve(self, zero: int) -> None:
        return


class Reader:
    """An entry's table, and the conditions that the entry relies on."""

    def __init__(self) -> None:
        self.conditions: Conditions = _Unsolved()
        self.variables: list[Variable] = []
        self._rows: dict[str, int] = {}
        self._expanded: dict[str, int] = {}

    def row(self, data: dict[str, Any]) -> None:
        name = typed(data["name"], str)
        require(_NAME.fullmatch(name), f"{name[:80]!r} is not a name")
        require(name not in self._rows, f"{name} is defined twice")
        if "op" not in data:
            self._rows[name], self._expanded[name] = self._variable(name, data).size, 1
            return
        left, right = map(self.size, typed(data["args"], list))
        require(data["op"] in ("//", "max"), f"{data['op']!r} is not an operation on sizes")
        require(sizes.is_symbolic((left, right)), "it needs a variable")
        self._rows[name] = sizes.operation(data["op"], left, right)
        _integer(sizes.hint(self._rows[name]))
        self._expanded[name] = sum(self._count_names(arg["sum"]) for arg in data["args"] if type(arg) is dict)

    def _variable(self, name: str, data: dict[str, Any]) -> Variable:
        example, least = _integer(data["example"]), data["least"]
        require(least is None or _integer(least) <= example, "its example is below its least value")
        self.variables.append(Variable(name, example, least))
        return self.variables[-1]

    def condition(self, data: dict[str, Any]) -> None:
        require(data["relation"] in _RELATIONS, f"{data['relation']!r} is not a relation")
        condition = Condition(self.size(data["size"]), data["relation"])
        with self.conditions:
            require(self.conditions.decide(condition.size, condition.relation), "the examples do not meet it")

    def size(self, data: Any) -> int:
        if type(data) is not dict:
            return _integer(data)
        require(data.keys() == {"sum"}, "it is not a size")
        return self.sum(data["sum"])

    def sum(self, terms: Any) -> int:
        total = 0
        for term in limited(terms, MAX_TERMS, "terms in a size"):
            number, *names = typed(term, list)
            factors = [self._rows[typed(name, str)] for name in limited(names, MAX_FACTORS, "factors")]
            total += _integer(number) * math.prod(factors)
        require(self._count_names(terms) <= MAX_EXPANDED, f"a size has more than {MAX_EXPANDED:,} parts")
        return total

    def _count_names(self, terms: list[list[Any]]) -> int:
        return sum(self._expanded[name] for _, *names in terms for name in names)

    def layout(self, data: dict[str, Any]) -> TensorSpec:
        return operands.decode_layout(data, self.length)

    def length(self, data: Any) -> int:
        """A size that counts elements."""
        size = self.size(data)
        operands.size(sizes.hint(size))
        return size


def _integer(number: Any) -> int:
    require(abs(typed(number, int)) < 1 << 63, f"{number} is out of range")
    return number
