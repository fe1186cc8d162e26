"""A `Size` is a polynomial with integer coefficients. Its factors are variables, quotients and maxima."""

from __future__ import annotations

import collections
import contextvars
import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

INT64 = range(-(1 << 63), 1 << 63)
Relation = Literal[">=", "==", "!="]  # between a size and zero

# Products of sums grow exponentially, and so does the time of a proof with the factors of a product.
MAX_TERMS = 256
MAX_FACTORS = 16

_serials = itertools.count()


class UndecidedError(Exception):
    """A comparison depends on the values of variables, and no `Conditions` is there to keep it."""


class Judge(Protocol):
    """What answers comparisons: see `conditions.py`."""

    def decide(self, size: int, relation: Relation) -> bool: ...

    def proves(self, size: int, relation: Relation) -> bool: ...


judge: contextvars.ContextVar[Judge] = contextvars.ContextVar("jitspec_conditions")
default_judge: list[Judge] = []  # `conditions.py` puts it here


def current_judge() -> Judge:
    return judge.get(default_judge[0])


class Variable:
    """`origin` says, for people, where its value comes from. `low` is its least value, if it has one.

    One that is `from_data` gets its value while the graph runs, and any other before.
    """

    __slots__ = ("__weakref__", "from_data", "hint", "low", "name", "origin", "serial")

    def __init__(
        self, name: str, hint: int, low: int | None = 2, origin: str = "", from_data: bool = False
    ) -> None:
        self.name, self.hint, self.low, self.origin, self.from_data = name, hint, low, origin, from_data
        self.serial = next(_serials)

    @property
    def size(self) -> Size:
        return Size({(self,): 1})

    def __repr__(self) -> str:
        return self.name


class Operation:
    """`left // right`, rounded down as in Python, or `max(left, right)`. Equal ones are one object."""

    __slots__ = ("__weakref__", "hint", "left", "op", "right", "serial")

    def __init__(self, op: Literal["//", "max"], left: int, right: int) -> None:
        self.op, self.left, self.right, self.serial = op, left, right, next(_serials)
        self.hint = self.apply(hint(left), hint(right))

    def apply(self, left: int, right: int) -> int:
        return left // right if self.op == "//" else largest(left, right)

    def __repr__(self) -> str:
        return _show_factor(self, str)


Factor = Variable | Operation
Monomial = tuple[Factor, ...]  # oldest first
Terms = dict[Monomial, int]

_operations: weakref.WeakValueDictionary[Any, Operation] = weakref.WeakValueDictionary()

if TYPE_CHECKING:  # so that the many signatures that say `int` admit a size
    _Int = int
else:
    _Int = object


class Size(_Int):
    """An integer that depends on variables. `terms` has the coefficient of each product of factors.

    `least` is a lower bound that takes no proof. It answers the many comparisons with 0 and 1.
    """

    __slots__ = ("_hash", "hint", "least", "terms")

    def __init__(self, terms: Terms) -> None:
        if len(terms) > MAX_TERMS:
            raise OverflowError(f"a size has more than {MAX_TERMS} terms")
        self.terms = terms
        self.hint: int = sum([c * math.prod([f.hint for f in m]) for m, c in terms.items()])
        self.least = _plain_least(terms)
        self._hash: int | None = None

    @property
    def variable(self) -> Variable | None:
        """The variable, if it is just that."""
        (monomial, coefficient), *others = self.terms.items()
        is_single = not others and coefficient == 1 and len(monomial) == 1
        return monomial[0] if is_single and type(monomial[0]) is Variable else None

    def __hash__(self) -> int:
        if self._hash is None:
            # Doubled, since Python gives -1 and -2 one hash, and a dict would then compare the two sizes.
            self._hash = hash(frozenset([(m, 2 * c) for m, c in self.terms.items()]))
        return self._hash

    def __add__(self, other: int) -> int:
        return _sum(self, other, 1) if _is_integer(other) else NotImplemented

    def __sub__(self, other: int) -> int:
        return _sum(self, other, -1) if _is_integer(other) else NotImplemented

    def __rsub__(self, other: int) -> int:
        return _sum(other, self, -1) if _is_integer(other) else NotImplemented

    def __mul__(self, other: int) -> int:
        return _product(self, other) if _is_integer(other) else NotImplemented

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> int:
        return self * -1

    def __pos__(self) -> int:
        return self

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __pow__(self, exponent: Any) -> Any:  # type: ignore[override]
        is_product = type(exponent) is int and exponent >= 0
        return math.prod([self] * exponent) if is_product else int(self) ** exponent

    def __floordiv__(self, other: int) -> int:
        return _quotient(self, other) if _is_integer(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> int:
        return _quotient(other, self) if _is_integer(other) else NotImplemented

    def __mod__(self, other: int) -> int:
        return self - self // other * other

    def __rmod__(self, other: int) -> int:
        return other - other // self * self

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __eq__(self, other: object) -> bool:
        if type(other) is int and other < self.least:
            return False
        return (same(self, other) or _decide(self - other, "==")) if _is_integer(other) else NotImplemented  # type: ignore[operator]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __ge__(self, other: int) -> bool:
        if type(other) is int and other <= self.least:
            return True
        return _decide(self - other, ">=") if _is_integer(other) else int(self) >= other

    def __le__(self, other: int) -> bool:
        if type(other) is int and other < self.least:
            return False
        return _decide(other - self, ">=") if _is_integer(other) else int(self) <= other

    def __gt__(self, other: int) -> bool:
        return self >= other + 1 if _is_integer(other) else int(self) > other

    def __lt__(self, other: int) -> bool:
        return self <= other - 1 if _is_integer(other) else int(self) < other

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _decide(self - self.hint, "==")
        return self.hint

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __repr__(self) -> str:
        return self.show(str)

    def show(self, name: Callable[[Variable], str]) -> str:
        """A Python expression, given the text for each variable."""
        text = ""
        for monomial, coefficient in sorted(self.terms.items(), key=_reading_order):
            parts = [_show_factor(factor, name) for factor in monomial]
            if abs(coefficient) != 1 or not parts:
                parts.insert(0, str(abs(coefficient)))
            text += f" {'-' if coefficient < 0 else '+'} {'*'.join(parts)}"
        return text[3:] if text[1] == "+" else f"-{text[3:]}"


def _reading_order(term: tuple[Monomial, int]) -> Any:
    monomial, coefficient = term
    return coefficient < 0, -len(monomial), [factor.serial for factor in monomial]


def _show_factor(factor: Factor, name: Callable[[Variable], str]) -> str:
    if isinstance(factor, Variable):
        return name(factor)
    left, right = (n.show(name) if type(n) is Size else str(n) for n in (factor.left, factor.right))
    if factor.op == "max":
        return f"max({left}, {right})"
    left, right = (text if text.isalnum() else f"({text})" for text in (left, right))
    return f"({left} // {right})"


def _serial(factor: Factor) -> int:
    return factor.serial


def _is_integer(obj: object) -> bool:
    return type(obj) is Size or isinstance(obj, int)


def terms_of(size: int) -> Terms:
    if type(size) is Size:
        return size.terms
    return {(): size} if size else {}


def from_terms(terms: Terms) -> int:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    return Size(terms) if any(terms) else terms.get((), 0)


def _plain_least(terms: Terms) -> float:
    """The value when each variable is at its least, if the size can only grow with them."""
    least = 0
    for monomial, term in terms.items():
        if monomial and term < 0:
            return -math.inf
        for factor in monomial:
            if type(factor) is not Variable or factor.low is None or factor.low < 0:
                return -math.inf
            term *= factor.low
        least += term
    return least


# A graph has few distinct sizes, and compiling it combines them over and over. This arithmetic compares
# nothing, so a cache loses no condition.
_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def _product(left: Size, right: int) -> int:
    terms: Terms = {}
    for (mine, a), (theirs, b) in itertools.product(left.terms.items(), terms_of(right).items()):
        monomial = tuple(sorted(mine + theirs, key=_serial))
        if len(monomial) > MAX_FACTORS:
            raise OverflowError(f"a size is a product of more than {MAX_FACTORS} others")
        terms[monomial] = terms.get(monomial, 0) + a * b
    return from_terms(terms)


@_remembered
def _sum(left: int, right: int, sign: int) -> int:
    terms = dict(terms_of(left))
    for monomial, coefficient in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + sign * coefficient
    return from_terms(terms)


def _decide(size: int, relation: Relation) -> bool:
    if type(size) is not Size:
        return holds(size, relation)
    return current_judge().decide(size, relation)


def holds(number: int, relation: Relation) -> bool:
    return number >= 0 if relation == ">=" else (number == 0) == (relation == "==")


def operation(op: Literal["//", "max"], left: int, right: int) -> Size:
    """The quotient or the maximum as it stands, without simplifying it."""
    return Size({(_operations.setdefault((op, key(left), key(right)), Operation(op, left, right)),): 1})


def key(size: int) -> frozenset[tuple[Monomial, int]]:
    """Equal for sizes that are the same expression. Comparing keys adds no condition."""
    return frozenset(terms_of(size).items())


def _leading(terms: Terms) -> Monomial:
    return max(terms, key=lambda monomial: (len(monomial), [factor.serial for factor in reversed(monomial)]))


def without(monomial: Monomial, divisor: Monomial) -> Monomial | None:
    """The product of the other factors, or None unless it has all of the divisor's."""
    rest = list(monomial)
    for factor in divisor:
        if factor not in rest:
            return None
        rest.remove(factor)
    return tuple(rest)


@_remembered
def long_division(dividend: int, divisor: int) -> tuple[int, int]:
    """A quotient and a remainder that are polynomials. The remainder may be negative, or too large."""
    lead = _leading(terms_of(divisor))
    lead_coefficient = terms_of(divisor)[lead]
    quotient = remainder = 0
    while terms := terms_of(dividend):
        monomial = _leading(terms)
        rest = without(monomial, lead)
        if rest is None or terms[monomial] % lead_coefficient:
            term = from_terms({monomial: terms[monomial]})
            remainder, dividend = remainder + term, dividend - term
        else:
            term = from_terms({rest: terms[monomial] // lead_coefficient})
            quotient, dividend = quotient + term, dividend - term * divisor
    return quotient, remainder


def divide(dividend: int, divisor: int) -> tuple[int, int]:
    """`divmod` without new operations or conditions. The remainder may be out of range."""
    if type(dividend) is not Size and type(divisor) is not Size:
        return divmod(dividend, divisor)
    quotient, remainder = long_division(dividend, divisor)
    carried = hint(remainder) // hint(divisor)
    if carried > 0 and not current_judge().proves(remainder - carried * divisor, ">="):
        return quotient, remainder  # as for `divide(5, n)` with a hint of 2
    return quotient + carried, remainder - carried * divisor


def exact_quotient(dividend: int, divisor: int) -> int | None:
    """The quotient, if it is a polynomial and leaves no remainder."""
    quotient, remainder = divide(dividend, divisor)
    return quotient if same(remainder, 0) else None


def common_divisor(left: int, right: int) -> int:
    """`math.gcd`. For sizes it may miss a factor that is a sum."""
    if type(left) is not Size and type(right) is not Size:
        return math.gcd(left, right)
    for dividend, divisor in ((left, right), (right, left)):
        if hint(divisor) and exact_quotient(dividend, divisor) is not None:
            return divisor
    monomials, coefficients = zip(*terms_of(left).items(), *terms_of(right).items(), strict=True)
    shared: collections.Counter[Factor] = functools.reduce(operator.and_, map(collections.Counter, monomials))
    return from_terms({tuple(shared.elements()): math.gcd(*coefficients)})


def _quotient(dividend: int, divisor: int) -> int:
    if divisor == 0:
        raise ZeroDivisionError("integer division or modulo by zero")
    if type(divisor) is not Size and divisor < 0:
        dividend, divisor = -dividend, -divisor
    whole, rest = long_division(dividend, divisor)
    if type(divisor) is not Size:
        carried = terms_of(rest).get((), 0) // divisor
        whole, rest = whole + carried, rest - carried * divisor
    if same(rest, 0) or not is_symbolic((rest, divisor)):
        return whole
    common = math.gcd(*terms_of(rest).values(), *terms_of(divisor).values())
    rest, divisor = (from_terms({m: c // common for m, c in terms_of(n).items()}) for n in (rest, divisor))
    return whole + operation("//", rest, divisor)


def largest(left: int, right: int) -> int:
    """`max`, without a condition."""
    difference = left - right
    if type(difference) is not Size:
        return left if difference >= 0 else right
    return operation("max", left, right)


def smallest(left: int, right: int) -> int:
    """`min`, without a condition."""
    return -largest(-left, -right)


def same(left: object, right: object) -> bool:
    """Whether two sizes, or two tuples of them, are the same expression. It adds no condition."""
    if left is right:
        return True
    if type(left) is Size:
        return type(right) is Size and left.terms == right.terms
    if isinstance(left, tuple) and isinstance(right, tuple):
        return len(left) == len(right) and all(map(same, left, right))
    return type(right) is not Size and left == right


def hint(size: int) -> int:
    return size.hint if type(size) is Size else size


def sizes_in(operand: Any) -> Iterator[Size]:
    """The sizes in nested tuples, lists and dicts."""
    if type(operand) is Size:
        yield operand
    elif isinstance(operand, (tuple, list, dict)):
        for item in operand.values() if isinstance(operand, dict) else operand:
            if type(item) is not int:
                yield from sizes_in(item)


def is_symbolic(operand: Any) -> bool:
    return next(sizes_in(operand), None) is not None


def variables_in(operand: Any) -> list[Variable]:
    found: dict[Variable, None] = {}
    for size in sizes_in(operand):
        for factor in itertools.chain.from_iterable(size.terms):
            inner = [factor] if isinstance(factor, Variable) else variables_in((factor.left, factor.right))
            found.update(dict.fromkeys(inner))
    return list(found)


def map_sizes(operand: Any, change: Callable[[Size], Any]) -> Any:
    """Nested tuples, lists and dicts with each size changed. A part without any stays the same object."""
    if type(operand) is Size:
        return change(operand)
    if not is_symbolic(operand):
        return operand
    if isinstance(operand, dict):
        return {key: map_sizes(item, change) for key, item in operand.items()}
    items = [map_sizes(item, change) for item in operand]
    return operand._make(items) if hasattr(operand, "_make") else type(operand)(items)


def hints(operand: Any) -> Any:
    return map_sizes(operand, hint)


def evaluate(size: int, values: Mapping[Variable, int]) -> int:
    """The size with these values, which may be sizes too, in the place of their variables."""
    if type(size) is not Size:
        return size

    def factor_value(factor: Factor) -> int:
        if isinstance(factor, Variable):
            found = values.get(factor)
            return factor.size if found is None else found
        return factor.apply(evaluate(factor.left, values), evaluate(factor.right, values))

    return sum([c * math.prod(map(factor_value, monomial)) for monomial, c in size.terms.items()])
