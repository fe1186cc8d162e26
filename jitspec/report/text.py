"""A report as plain text."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterator

from .steps import Step
from .summary import EntrySummary, TargetSummary

WIDTH = 100
MAX_ROWS = 12


def render(targets: list[TargetSummary]) -> str:
    return "\n\n".join("\n".join(_target(target)) for target in targets)


def _wrapped(text: str, depth: int) -> list[str]:
    indent = "  " * depth
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _target(target: TargetSummary) -> Iterator[str]:
    yield from _wrapped(f"{target.name}: {target.verdict}", 0)
    yield f"  {target.counters}"
    yield from _wrapped(target.note, 1)
    for entry in target.entries:
        yield ""
        yield from _entry(entry)
    if target.events:
        yield "\n  Misses and fallbacks"
    for event in target.events:
        yield f"    {event.headline}"
        yield from _wrapped(event.reason, 3)
        yield from _wrapped(event.advice and f"Next step: {event.advice}", 3)


def _entry(entry: EntrySummary) -> Iterator[str]:
    yield f"  {entry.title}: {entry.backend}"
    yield from _wrapped(entry.arguments, 2)
    for line in (*entry.sizes, entry.note):
        yield from _wrapped(line, 2)
    for headline, steps in entry.programs:
        yield f"    {headline}"
        yield from _rows([step for step in steps if step.is_kernel], "kernel")
        yield from _rows([step for step in steps if step.reason], "torch")
    for title, listing in entry.listings:
        yield f"\n    {title}"
        yield textwrap.indent(listing.rstrip(), "      ")


def _rows(steps: list[Step], label: str) -> Iterator[str]:
    """Equal steps, as from a loop or from repeated layers, share a row."""
    rows: collections.Counter[tuple[str, str, str]] = collections.Counter()
    for step in steps:
        rows[", ".join(step.operators), step.place, step.reason] += step.calls
    for (operators, place, reason), count in list(rows.items())[:MAX_ROWS]:
        notes = ", ".join(filter(None, [f"{count:,} calls" if count > 1 else "", place]))
        row = operators
        if notes:
            row += f"  ({notes})"
        if reason:
            row += f": {reason}"
        lines = "\n".join(_wrapped(row, 7))  # the label takes the place of the first line's indent
        yield f"      {label:8}{lines.lstrip()}"
    if len(rows) > MAX_ROWS:
        yield f"      {label:8}... and {sum(list(rows.values())[MAX_ROWS:]):,} more"
