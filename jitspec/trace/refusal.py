"""Why a call cannot be served from a trace."""

from __future__ import annotations

from ..guards import Place


class Refusal(Exception):
    """Raised inside the tracer, never into the user's code. The call goes on eagerly."""

    def __init__(self, reason: str, advice: str = "Move that part out of the jitted function.") -> None:
        super().__init__(reason)
        self.reason, self.advice = reason, advice
        self.place: Place | None = None
