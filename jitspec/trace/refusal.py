"""Why a call cannot be served from a trace."""

from __future__ import annotations

import logging

from ..core import object_guards
from ..core.guards import Place
from ..host import signals

__unwatched__ = True  # a refusal is made before the watch ends

MOVE_IT_OUT = "Move that part out of the jitted function."
_logger = logging.getLogger("jitspec")


class Refusal(Exception):
    """Raised inside the tracer, never into the user's code. The call goes on eagerly.

    It is `passing` (transient) if a call that meets the same guards might still be traced another time.
    """

    def __init__(self, reason: str, advice: str = MOVE_IT_OUT, passing: bool = False) -> None:
        super().__init__(reason)
        self.reason, self.advice, self.passing = reason, advice, passing
        self.place: Place | None = None


class Disturbance(Refusal):
    """The cause came from outside the call and says nothing about it, so no entry is kept."""

    def __init__(self, reason: str, advice: str = "Nothing.", passing: bool = True) -> None:
        super().__init__(reason, advice, passing)


class NeedsParts(Refusal):
    """A backward pass met a call that was recorded whole. With `Variation.parts` it would not have been."""


class NeedsSteps(NeedsParts):
    """The same for the time loop of a recurrent layer, and `Variation.unrolls_layers`."""


def interrupted(error: BaseException) -> Disturbance:
    return Disturbance(f"it was interrupted by {type(error).__name__}")


def changed(what: object) -> Refusal:
    return Refusal(
        f"{what} changed during the call, on another thread or in set-up that runs once",
        "Nothing, if that is rare: it is traced again later.",
        passing=True,
    )


def raised(what: str, error: BaseException) -> Refusal:
    """For an exception in the user's call, which goes on to the user's code."""
    if signals.is_interruption(error):
        return interrupted(error)
    return Refusal(
        f"{what} raised {type(error).__name__}", "Nothing, if the error is expected.", passing=True
    )


def refusal_for(error: BaseException) -> Refusal:
    """For an exception in jitspec's own code. It has no traceback, which would keep tensors alive."""
    if isinstance(error, Refusal):
        return type(error)(error.reason, error.advice, error.passing)
    if signals.is_interruption(error):
        return interrupted(error)
    if isinstance(error, object_guards.SpecError):
        return Refusal(str(error))
    _logger.debug("the tracer failed", exc_info=error)
    return Refusal(f"the tracer failed with {error!r}", "Please report this.")
