"""The one error of saving and loading, and the helpers that raise it."""

from __future__ import annotations

import contextlib
import reprlib
from collections.abc import Iterator
from typing import Any, TypeVar

from ..host import signals

T = TypeVar("T")


class ProgramError(RuntimeError):
    """A program cannot be saved or loaded, or a loaded one has no entry for a call."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ProgramError(complaint)


def typed(value: Any, cls: type[T]) -> T:
    if type(value) is not cls:
        raise ProgramError(f"expected {cls.__name__}, found {reprlib.repr(value)}")
    return value


def limited(items: Any, most: int, what: str) -> list[Any]:
    require(len(typed(items, list)) <= most, f"it has more than {most:,} {what}")
    return items


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Say where a failure happened. A file can hold anything, so any exception becomes a `ProgramError`."""
    try:
        yield
    except ProgramError as error:
        raise ProgramError(f"{place}: {error}") from error.__cause__
    except KeyError as error:
        signals.pass_on(error)
        raise ProgramError(f"{place}: {error} is missing or unknown") from error
    except Exception as error:
        signals.pass_on(error)
        raise ProgramError(f"{place}: {str(error) or type(error).__name__}") from error
