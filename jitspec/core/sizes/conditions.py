"""Answers comparisons of sizes, and keeps the answers that do not hold for all values."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from . import size as polynomials
from .size import (
    Factor,
    Relation,
    Size,
    Terms,
    UndecidedError,
    Variable,
    evaluate,
    from_terms,
    hint,
    holds,
    judge,
    same,
    terms_of,
    variables_in,
)

_MAX_DEGREE = 8  # each factor of a product doubles the work of finding its bound


class Condition(NamedTuple):
    """`size >= 0`, `size == 0` or `size != 0`. `place` is the user's line that led to it."""

    size: int
    relation: Relation
    place: Any = None

    def holds(self, values: Mapping[Variable, int]) -> bool:
        return holds(evaluate(self.size, values), self.relation)

    def __str__(self) -> str:
        left = from_terms({m: c for m, c in terms_of(self.size).items() if m and c > 0})
        if type(left) is Size:
            return f"{left} {self.relation} {left - self.size}"
        constant = terms_of(self.size).get((), 0)
        return f"{constant - self.size} {'<=' if self.relation == '>=' else self.relation} {constant}"


class _Range(NamedTuple):
    low: float = -math.inf
    high: float = math.inf


class _Linear(NamedTuple):
    """`scale * form + constant`. The form has no constant term, no common divisor, and a fixed sign."""

    scale: int
    form: Size
    constant: int

    @staticmethod
    def of(size: Size) -> _Linear:
        terms = {monomial: coefficient for monomial, coefficient in size.terms.items() if monomial}
        first = min(terms, key=lambda monomial: [factor.serial for factor in monomial])
        scale = math.gcd(*terms.values()) * (1 if terms[first] > 0 else -1)
        return _Linear(scale, Size({m: c // scale for m, c in terms.items()}), size.terms.get((), 0))


class Conditions:
    """While it is entered, it answers the comparisons of sizes on this thread.

    It takes the `known` conditions for granted, and collects all further ones in `added`. An equation that
    can be solved for a variable also goes into `solved`, so that what follows sees one variable fewer.
    """

    def __init__(self, known: Iterable[Condition] = (), place: Callable[[], Any] = lambda: None) -> None:
        self.added: list[Condition] = []
        self.solved: dict[Variable, int] = {}
        self.pinned_at: dict[Variable, Any] = {}  # the line that made each a constant
        self._place = place
        self._ranges: dict[Size, _Range] = {}  # by form
        # Without these, nested operations would take exponential time.
        self._factor_ranges: weakref.WeakKeyDictionary[Factor, _Range] = weakref.WeakKeyDictionary()
        self._nonzero: set[Size] = set()
        self._answers: dict[tuple[Size, Relation], bool] = {}
        self._tokens: list[Any] = []
        with self:
            for condition in known:
                self.decide(condition.size, condition.relation)
        self.added.clear()

    def __enter__(self) -> Conditions:
        self._tokens.append(judge.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        judge.reset(self._tokens.pop())

    def resolve(self, size: int) -> int:
        """The size without the variables that are solved."""
        if type(size) is not Size or self.solved.keys().isdisjoint(variables_in(size)):
            return size
        return evaluate(size, self.solved)

    def decide(self, size: int, relation: Relation) -> bool:
        """The answer for the hint, which holds from now on."""
        if type(size) is not Size:
            return holds(size, relation)
        if (size, relation) not in self._answers:
            answer = holds(size.hint, relation)
            if answer:
                self._require(size, relation)
            elif relation == ">=":
                self._require(-size - 1, ">=")
            else:
                self._require(size, "==" if relation == "!=" else "!=")
            self._answers[size, relation] = answer
        return self._answers[size, relation]

    def proves(self, size: int, relation: Relation) -> bool:
        """Whether it follows from what is known. False may also mean that the proof is too hard."""
        size = self._without_positive_factors(self.resolve(size))
        if type(size) is not Size:
            return holds(size, relation)
        low, high = self._range(size)
        if relation == ">=":
            return low >= 0
        if relation == "==":
            return low == high == 0
        linear = _Linear.of(size)
        never_zero = linear.constant % linear.scale != 0 or size in self._nonzero or -size in self._nonzero
        return low > 0 or high < 0 or never_zero

    def _require(self, size: int, relation: Relation) -> None:
        if self.proves(size, relation):
            return
        size = self._without_positive_factors(self.resolve(size))
        assert type(size) is Size
        if relation == "!=":  # at the end of a range, this is an inequality, which proves more
            low, high = self._range(size)
            if low == 0 or high == 0:
                return self._require(size - 1 if low == 0 else -size - 1, ">=")
            self._nonzero.add(size)
            return self._add(size, relation)
        scale, form, constant = _Linear.of(size)
        reduced = form * (1 if scale > 0 else -1) + constant // abs(scale)
        self._add(reduced, relation)
        low, high = self._ranges.get(form, _Range())
        if relation == "==":
            low = high = form.hint
        elif scale > 0:
            low = -(constant // scale)
        else:
            high = constant // -scale
        self._ranges[form] = _Range(low, high)
        self._factor_ranges.clear()
        low, high = self._range(form)
        if low == high:
            self._solve(form - form.hint)

    def _add(self, size: int, relation: Relation) -> None:
        self.added.append(Condition(size, relation, self._place()))

    def _solve(self, zero: int) -> None:
        """Replace the variable that gets its value last, if the equation says what that value is."""
        variable = max(variables_in(zero), key=lambda v: (v.from_data, v.serial))
        coefficient = terms_of(zero).get((variable,), 0)
        rest = zero - coefficient * variable.size
        if abs(coefficient) != 1 or variable in variables_in(rest):
            return
        value, known = -coefficient * rest, self._ranges.get(variable.size, _Range())
        self.solved = {old: evaluate(new, {variable: value}) for old, new in self.solved.items()}
        self.solved[variable] = value
        for old, new in self.solved.items():
            if type(new) is not Size and old not in self.pinned_at:
                self.pinned_at[old] = self._place()
        low = known.low if variable.low is None else max(known.low, variable.low)
        if low > -math.inf:
            self._require(value - int(low), ">=")

    def _without_positive_factors(self, size: int) -> int:
        """A size with the same sign, such as `t - s` for `b*t - b*s`."""
        if type(size) is not Size or () in size.terms:
            return size
        for factor in next(iter(size.terms)):
            if all(factor in monomial for monomial in size.terms) and self._factor_range(factor).low > 0:
                terms: Any = {polynomials.without(m, (factor,)): c for m, c in size.terms.items()}
                return self._without_positive_factors(from_terms(terms))
        return size

    def _range(self, size: int) -> _Range:
        if type(size) is not Size:
            return _Range(size, size)
        scale, form, constant = _Linear.of(size)
        low, high = sorted(scale * end + constant for end in self._ranges.get(form, _Range()))
        negated = {monomial: -coefficient for monomial, coefficient in size.terms.items()}
        return _Range(max(low, self._least(size.terms)), min(high, -self._least(negated)))

    def _factor_range(self, factor: Factor) -> _Range:
        found = self._factor_ranges.get(factor)
        if found is None:
            found = self._factor_ranges[factor] = self._find_range(factor)
        return found

    def _find_range(self, factor: Factor) -> _Range:
        low, high = self._ranges.get(Size({(factor,): 1}), _Range()) if self._ranges else _Range()
        if isinstance(factor, Variable):
            return _Range(low if factor.low is None else max(low, factor.low), high)
        left, right = self._range(factor.left), self._range(factor.right)
        if factor.op == "max":
            return _Range(max(low, left.low, right.low), min(high, max(left.high, right.high)))
        if right.low == right.high > 0:
            least, most = (end if math.isinf(end) else end // right.low for end in left)
            return _Range(max(low, least), min(high, most))
        return _Range(max(low, 0), high) if left.low >= 0 and right.low > 0 else _Range(low, high)

    def _least(self, terms: Terms) -> float:
        """A lower bound. With each factor written as `low + excess`, no excess may lower the value."""
        ranges = {factor: self._factor_range(factor) for monomial in terms for factor in monomial}
        in_products = {factor for monomial in terms if len(monomial) > 1 for factor in monomial}
        shifted: dict[Any, float] = {}
        for monomial, coefficient in terms.items():
            is_alone = len(monomial) == 1 and monomial[0] not in in_products
            if is_alone and coefficient < 0 and ranges[monomial[0]].high < math.inf:
                shifted[()] = shifted.get((), 0) + coefficient * ranges[monomial[0]].high
                continue
            if len(monomial) > _MAX_DEGREE or any(ranges[factor].low == -math.inf for factor in monomial):
                return -math.inf
            for picks in itertools.product((True, False), repeat=len(monomial)):
                excesses = tuple(itertools.compress(monomial, picks))
                lows = [ranges[factor].low for factor, pick in zip(monomial, picks, strict=True) if not pick]
                shifted[excesses] = shifted.get(excesses, 0) + coefficient * math.prod(lows)
        constant = shifted.pop((), 0)
        return constant if all(coefficient >= 0 for coefficient in shifted.values()) else -math.inf

    def simplified(self) -> tuple[Condition, ...]:
        """What `added` says of the variables that are not solved, without what the rest implies."""
        rest = Conditions()
        with self:
            resolved = [condition._replace(size=self.resolve(condition.size)) for condition in self.added]
        kept: dict[Any, Condition] = {}
        for condition in resolved:
            size, relation, _ = condition
            if not rest.proves(size, relation):
                assert type(size) is Size
                linear = _Linear.of(size)
                rest._note(condition)
                # A tighter bound takes the place of a looser one, which a later division may rely on.
                kept[(linear.form, linear.scale > 0) if relation == ">=" else (size, relation)] = condition
        return tuple(kept.values())

    def _note(self, condition: Condition) -> None:
        """Take a condition for granted, but keep all variables."""
        if condition.relation != "==":
            solved = self.solved
            with self:
                self._require(condition.size, condition.relation)
            self.solved = solved


class _Unconditional(Conditions):
    """What answers while no `Conditions` is entered."""

    def decide(self, size: int, relation: Relation) -> bool:
        answer = holds(hint(size), relation)
        if relation == ">=":
            is_sure = self.proves(size if answer else -size - 1, ">=")
        else:
            is_sure = self.proves(size, "==" if same(hint(size), 0) else "!=")
        if not is_sure:
            raise UndecidedError(f"{Condition(size, relation)} holds only for some values")
        return answer


polynomials.default_judge.append(_Unconditional())


def surely_at_most(left: int, right: int) -> bool:
    """Whether `left <= right` follows from what is known. It adds no condition."""
    difference = right - left
    if type(difference) is not Size:
        return difference >= 0
    if difference.least >= 0:
        return True
    return difference.hint >= 0 and polynomials.current_judge().proves(difference, ">=")


def surely_equal(left: int, right: int) -> bool:
    """Like `same`, but it also knows that `2 * (n // 2)` is `n` once `n` has to be even."""
    if type(left) is not Size and type(right) is not Size:
        return left == right
    if hint(left) != hint(right):
        return False
    return same(left, right) or polynomials.current_judge().proves(left - right, "==")
