"""Why a call cannot be served from a trace."""

from __future__ import annotations

from ..guards import Place


class Refusal(Exception):
    """Raised inside the tracer, never into the user's code. The call goes on eagerly.

    It is `passing` if a call that meets the same guards might still be traced another time.
    """

    def __init__(
        self, reason: str, advice: str = "Move that part out of the jitted function.", passing: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.passing = reason, advice, passing
        self.place: Place | None = None


def raised(what: str, error: type[BaseException]) -> Refusal:
    return Refusal(f"{what} raised {error.__name__}", "Nothing, if the error is expected.", passing=True)
