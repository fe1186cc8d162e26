"""Draws steps as SVG: a box for each, a chip for each operator in it, and arrows where results flow."""

from __future__ import annotations

from html import escape
from typing import NamedTuple

from .steps import Step

KERNEL, TORCH = "#2a9d6f", "#e07b22"
MAX_STEPS = 30
MAX_CHIPS = 18
# In pixels. Long arrows bend through the margin on the left.
WIDTH, MARGIN, LABEL = 760, 70, 64
CHARACTER, CHIP, PAD, GAP = 7.3, 20, 6, 16
LINE = int((WIDTH - MARGIN - LABEL - 4 * PAD) / CHARACTER)  # characters


class _Span(NamedTuple):
    top: int
    bottom: int


def draw(steps: list[Step]) -> str:
    if not steps:
        return ""
    parts, bottom = [], 1 - GAP
    spans: dict[Step, _Span] = {}
    for step in steps[:MAX_STEPS]:
        box, height = _box(step, bottom + GAP)
        spans[step] = _Span(bottom + GAP, bottom + GAP + height)
        bottom = spans[step].bottom
        parts += [box, *(_arrow(spans[source], spans[step]) for source in step.sources)]
    if len(steps) > MAX_STEPS:
        bottom += CHIP + PAD
        parts.append(_text(MARGIN, bottom - PAD, f"... and {len(steps) - MAX_STEPS:,} more steps"))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" aria-label="Graph" width="{WIDTH}"'
        f' viewBox="0 0 {WIDTH} {bottom + 2}" font-family="ui-monospace, monospace" font-size="12"'
        f' fill="currentColor">{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(_clipped(text))}</text>'


def _clipped(text: str) -> str:
    return text if len(text) <= LINE else text[: LINE - 3] + "..."


def _box(step: Step, top: int) -> tuple[str, int]:
    """A step's picture and its height."""
    colour, left = KERNEL if step.is_kernel else TORCH, MARGIN + LABEL
    x, y = float(left), top + PAD
    parts = [_text(MARGIN + 10, y + 14, "kernel" if step.is_kernel else "torch", 'font-weight="bold"')]
    names = step.operators
    for name in names if len(names) <= MAX_CHIPS else [*names[:MAX_CHIPS], "..."]:
        width = len(_clipped(name)) * CHARACTER + 2 * PAD
        if x + width > WIDTH - PAD:
            x, y = left, y + CHIP + 4
        parts.append(
            f'<rect x="{x:.0f}" y="{y}" width="{width:.0f}" height="{CHIP}" rx="4" fill="{colour}55"/>'
        )
        parts.append(_text(x + PAD, y + 14, name))
        x += width + 4
    calls = f"{step.calls} calls" if step.calls > 1 else ""
    caption = ", ".join(filter(None, [calls, step.result, step.place[-48:]]))
    if x + len(caption) * CHARACTER > WIDTH - 2 * PAD:
        y += CHIP
    parts.append(_text(WIDTH - 2 * PAD, y + 14, caption, 'text-anchor="end" opacity=".7"'))
    if step.reason:
        y += CHIP
        parts.append(_text(left, y + 15, step.reason, 'font-style="italic"'))
    height = y + CHIP + PAD - top
    dashes = "" if step.is_kernel else ' stroke-dasharray="5 3"'
    frame = (
        f'<rect x="{MARGIN}" y="{top}" width="{WIDTH - MARGIN - 1}" height="{height}" rx="6"'
        f' fill="{colour}14" stroke="{colour}"{dashes}/>'
    )
    return frame + "".join(parts), height


def _arrow(source: _Span, target: _Span) -> str:
    """From one box to a later one."""
    if target.top - source.bottom == GAP:
        x = MARGIN + LABEL // 2
        line, head = f"M{x} {source.bottom}v{GAP - 6}", f"M{x} {target.top}l-4 -7h8z"
    else:
        start, end = source.bottom - 10, target.top + 14
        bend = MARGIN - min(MARGIN + 15, 25 + (end - start) // 6)
        line, head = (
            f"M{MARGIN} {start}C{bend} {start} {bend} {end} {MARGIN - 6} {end}",
            f"M{MARGIN} {end}l-7 -4v8z",
        )
    return f'<g opacity=".55"><path d="{line}" fill="none" stroke="currentColor"/><path d="{head}"/></g>'
