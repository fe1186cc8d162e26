"""What a report says about an entry's variables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ..cache import Entry
from ..cache.hot_sizes import HotSizes
from ..core import sizes
from ..core.sizes import Condition, Variable
from .steps import short_place

MAX_ITEMS = 12  # in one line. `graph=True` lists every condition.


def arguments_of(entry: Entry) -> str:
    sized = entry.assumptions.sized
    return entry.assumptions.spec.show({path: value.spec or value.integer for value, path in sized.items()})


def size_lines(entry: Entry) -> list[str]:
    """One line for each kind of fact that it has."""
    facts: dict[str, Iterable[str]] = {
        "Variables": map(_variable, entry.variables),
        "Conditions": map(show_condition, entry.recorded.graph.conditions if entry.recorded else ()),
        "It replays unless": map(show_condition, entry.native.conditions if entry.native else ()),
        "Pinned": _pins(entry),
        "Specialised for": _specialised(entry.hot_sizes) if entry.hot_sizes else (),
    }
    return [f"{title}: {text}" for title, items in facts.items() if (text := _listed(list(items)))]


def _listed(items: list[str]) -> str:
    rest = [f"and {len(items) - MAX_ITEMS:,} more"] if len(items) > MAX_ITEMS else []
    return "; ".join(items[:MAX_ITEMS] + rest)


def _variable(variable: Variable) -> str:
    return f"{variable} = {variable.origin}" + ("" if variable.low is None else f", at least {variable.low}")


def _line(condition: Condition) -> str:
    return f" ({short_place(condition.place)})" if condition.place else ""


def show_condition(condition: Condition) -> str:
    return f"{condition}{_line(condition)}"


def _pins(entry: Entry) -> Iterator[str]:
    for pin in entry.assumptions.pinned:
        (variable,) = sizes.variables_in(pin.size)
        if (
            not variable.from_data
        ):  # most of those never vary: each size of a call that torch runs starts as one
            yield f"{variable.origin} to {variable.hint}{_line(pin)}"


def _specialised(hot: HotSizes) -> Iterator[str]:
    for values, program in list(hot.specialised.items()):
        if program is not None:
            yield ", ".join(f"{name} = {value}" for name, value in zip(hot.variables, values, strict=True))
