"""A report as HTML. It takes its text colour from the page, to suit light and dark notebooks."""

from __future__ import annotations

from collections.abc import Iterator
from html import escape

from . import picture
from .summary import EntrySummary, TargetSummary

STYLE = f"""<style>
.jitspec {{font: 14px/1.5 system-ui, sans-serif; max-width: {picture.WIDTH}px; overflow-wrap: anywhere}}
.jitspec h3 {{font-size: 17px; margin: 12px 0 0}}
.jitspec h4 {{font-size: 14px; margin: 14px 0 4px}}
.jitspec p {{margin: 4px 0}}
.jitspec details {{border-top: 1px solid #8885; margin-top: 8px; padding-top: 6px}}
.jitspec summary {{cursor: pointer; display: list-item}}
.jitspec code, .jitspec pre {{font: 12px/1.5 ui-monospace, monospace}}
.jitspec pre {{background: #8882; max-height: 400px; overflow: auto; padding: 8px}}
.jitspec svg {{height: auto; max-width: 100%}}
.jitspec .quiet {{opacity: .75}}
.jitspec .tier {{background: #8883; border-radius: 9px; margin: 0 6px; padding: 1px 8px}}
.jitspec .native {{background: {picture.KERNEL}44}}
.jitspec .replay {{background: {picture.TORCH}44}}
</style>"""


def render(targets: list[TargetSummary]) -> str:
    body = "\n".join(part for target in targets for part in _target(target))
    return f'{STYLE}\n<div class="jitspec">\n{body}\n</div>'


def _tag(name: str, text: str, style: str = "") -> str:
    opening = f'{name} class="{style}"' if style else name
    return text and f"<{opening}>{escape(text)}</{name}>"


def _target(target: TargetSummary) -> Iterator[str]:
    yield _tag("h3", target.name) + _tag("p", target.verdict)
    yield _tag("p", target.counters, "quiet") + _tag("p", target.note)
    for entry in target.entries:
        yield "<details open>" if entry is target.entries[0] else "<details>"
        yield from _entry(entry)
        yield "</details>"
    if target.events:
        yield "<h4>Misses and fallbacks</h4>"
    for event in target.events:
        advice = event.advice and "<br>" + _tag("span", f"Next step: {event.advice}", "quiet")
        yield f"<p>{_tag('b', event.headline + ':')} {escape(event.reason)}{advice}</p>"


def _entry(entry: EntrySummary) -> Iterator[str]:
    tier = _tag("span", entry.backend, f"tier {entry.backend}")
    yield f"<summary>{_tag('b', entry.title)}{tier}{_tag('code', entry.arguments)}</summary>"
    yield from (_tag("p", line) for line in (*entry.sizes, entry.note))
    for headline, steps in entry.programs:
        yield _tag("p", headline) + picture.draw(steps)
    for title, listing in entry.listings:
        yield f"<details>{_tag('summary', title)}{_tag('pre', listing)}</details>"
