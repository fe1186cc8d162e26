"""What `explain` returns. `summary` and `listings` gather the facts; `text` and `page` lay them out."""

from __future__ import annotations

from collections.abc import Sequence

from ..cache import Cache
from . import page, text
from .listings import Detail
from .summary import summarise

__all__ = ["Detail", "Report"]


class Report:
    """A snapshot of a jitted target. It prints as text, and renders with pictures in a notebook."""

    def __init__(self, caches: Sequence[Cache], detail: Detail) -> None:
        self._targets = [summarise(cache, detail) for cache in caches]

    def __repr__(self) -> str:
        return text.render(self._targets)

    def html(self) -> str:
        """The report as an HTML fragment that needs no other file."""
        return page.render(self._targets)

    _repr_html_ = html
