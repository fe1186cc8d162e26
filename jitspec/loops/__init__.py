"""`scan`: a loop whose body is traced once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from .progress import run_scan
from .tracing import step_cache

__all__ = ["run_scan", "scan"]

Carry = TypeVar("Carry")


def scan(
    step: Callable[[Carry, Any], tuple[Carry, Any]],
    init: Carry,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `step` along the first dimension of `xs`. Returns the final carry and the stacked outputs.

    It equals this loop, where the carry, `xs` and `y` may be nested, and `xs` or `y` may be None::

        carry, ys = init, []
        for x in (reversed(xs) if reverse else xs):
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys[::-1] if reverse else ys)

    Raises:
        ValueError: `step` is not callable, the leading sizes differ, there is neither `xs` nor `length`,
            or a step changes the carry's structure, shapes or dtypes.
    """
    return run_scan(step, init, xs, length, bool(reverse))


scan.jitspec_cache = step_cache  # type: ignore[attr-defined]
