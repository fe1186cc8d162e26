"""Sizes behave as Python's ints, for all values that meet the conditions which they leave behind."""

import contextvars
import operator
import random

import pytest

from jitspec.core import sizes
from jitspec.core.sizes import Conditions, UndecidedError, Variable

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sizes.largest, min]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]


def run(seed, numbers):
    draw, pool, answers = random.Random(seed), list(numbers), []
    for _ in range(8):
        left, right = draw.choice(pool), draw.choice([draw.choice(pool), draw.randint(-4, 9)])
        function = draw.choice(ARITHMETIC + COMPARISONS[: draw.choice([0, 6])])
        try:
            (answers if function in COMPARISONS else pool).append(function(left, right))
        except ZeroDivisionError:
            answers.append("raised")
    return pool, answers


def test_random_programs_agree_with_ints_wherever_their_conditions_hold():
    served = 0
    for seed in range(1500):
        draw = random.Random(seed)

        def values(draw=draw):
            return draw.randint(2, 5), draw.randint(2, 5), draw.randint(-4, 4)

        variables = [Variable(*row) for row in zip("abc", values(), (2, 2, None), strict=True)]
        with Conditions() as conditions:
            pool, answers = run(seed, [variable.size for variable in variables])
        simplified = conditions.simplified()
        for numbers in [values() for _ in range(12)] + [[variable.hint for variable in variables]]:
            found = dict(zip(variables, numbers, strict=True))
            holds = all(condition.holds(found) for condition in conditions.added)
            if holds:
                served += 1
                assert ([sizes.evaluate(size, found) for size in pool], answers) == run(seed, numbers), seed
            assert holds == (
                all(condition.holds(found) for condition in simplified)
                and all(found[v] == sizes.evaluate(size, found) for v, size in conditions.solved.items())
            ), seed
        assert holds
    assert served > 8000


def test_what_always_holds_adds_no_condition():
    b, t = Variable("b", 3).size, Variable("t", 37).size
    with Conditions() as conditions:
        assert b * t > t and b * t * 8 // (b * 4) == 2 * t and t != 1 and 2 * t != 7
        assert (t + -t % 8) % 8 == 0
    assert conditions.added == []


def test_a_comparison_needs_conditions_to_keep_it():
    with pytest.raises(UndecidedError, match="t >= 9"):
        contextvars.Context().run(operator.gt, Variable("t", 37).size, 8)


def test_an_equation_removes_the_later_variable():
    past, mask = Variable("past", 7), Variable("mask", 8)
    with Conditions() as conditions:
        assert 4 * mask.size == 4 * (past.size + 1) and mask.size <= 512
    assert str(conditions.resolve(mask.size)) == "past + 1"
    assert list(map(str, conditions.simplified())) == ["past <= 511"]


def test_use_as_an_int_pins():
    n = Variable("n", 3)
    with Conditions() as conditions:
        assert list(range(n.size + 1)) == [0, 1, 2, 3]
    assert conditions.solved == {n: 3}
