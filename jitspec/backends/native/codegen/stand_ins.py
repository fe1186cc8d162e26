"""What a kernel's spec holds in the place of a size, so that like statements share one kernel.

A *stand-in* is a `Size` whose variable means "the k-th size of the launch". A plan computes with it as with
any size, and `Function.integer` emits the result. It keeps the constant factor: `64*b*t` becomes `64*size0`.

A stand-in compares as unequal to 0 and 1, and has the sign of the hint. A stride that varies may be anything,
so the code for it must be right for any value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable

from ....core import sizes
from ....core.sizes import Size, Variable


def name(number: int) -> str:
    """Of the LLVM value that holds a size of the launch."""
    return f"%size{number}"


@functools.cache
def _variable(number: int, hint: int, low: int) -> Variable:
    return Variable(name(number), hint, low)


class StandIns:
    """Numbers the sizes of one launch. `coarse` maps a hint to the one that the plan gets to see."""

    def __init__(self, coarse: Callable[[int], int]) -> None:
        self._coarse = coarse
        self._variables: dict[tuple[Size, int], Variable] = {}  # by a size without its factor, and its bound

    @property
    def sizes(self) -> tuple[int, ...]:
        """For `Launch.sizes`."""
        return tuple([size for size, _ in self._variables])

    def of(self, size: int) -> int:
        if type(size) is not Size:
            return size
        factor = math.gcd(*size.terms.values()) * (-1 if size.hint < 0 else 1)
        rest = Size({monomial: coefficient // factor for monomial, coefficient in size.terms.items()})
        low = 2 if abs(factor) == 1 or sizes.surely_at_most(2, rest) else 1
        return factor * self._numbered(rest, low)

    def of_operand(self, size: Size) -> int:
        """For a size that is used as a number. The machine multiplies it out, and so catches an overflow."""
        return self._numbered(size, low=2)

    def _numbered(self, size: Size, low: int) -> int:
        if (size, low) not in self._variables:
            hint = max(2, self._coarse(size.hint))
            self._variables[size, low] = _variable(len(self._variables), hint, low)
        return self._variables[size, low].size

    def each(self, numbers: Iterable[int]) -> tuple[int, ...]:
        return tuple([self.of(size) if type(size) is Size else size for size in numbers])

    def actual(self, size: int) -> int:
        """The inverse of `of`, for anything that was computed from stand-ins."""
        return sizes.evaluate(size, {variable: rest for (rest, _), variable in self._variables.items()})
