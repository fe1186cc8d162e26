"""`logging`. Its public functions are watched like any Python, down to the three that have rules here."""

from __future__ import annotations

import logging
from typing import Any

from ...core import guards, paths
from ...host import cpython, frames
from ...runtime import output
from ..refusal import Refusal
from ..verdict import HIDDEN, Verdict
from .effects import Effects


def get_logger(effects: Effects, name: Any = None) -> Verdict | None:
    state = effects.state
    state.use(name)
    if type(name) is not str:
        return None
    path = paths.Path(paths.call_again, None, (logging.getLogger, (name,), ()), f"getLogger({name!r})")
    return Verdict(lambda logger: state.reach(logger, path), hides_frames=True)


def is_enabled(effects: Effects, logger: logging.Logger, level: Any) -> Verdict | None:
    """One guard, which is all that a message of a disabled level costs."""
    state = effects.state
    state.use(level)
    if (record := state.find(logger)) is None or type(level) is not int:
        return None
    if any(
        isinstance(other.obj, logging.Logger) and other.namespace and other.namespace.keys
        for other in state.known.values()
    ):
        raise Refusal("it changes the attributes of a logger")
    path = record.path.then(logging.Logger.isEnabledFor, level, label=f"{{}}.isEnabledFor({level})")
    state.guard(path, guards.IS, logging.Logger.isEnabledFor(logger, level))
    return HIDDEN


def log(
    effects: Effects,
    logger: logging.Logger,
    level: int,
    msg: Any,
    args: Any,
    exc_info: Any = None,
    extra: Any = None,
    stack_info: Any = False,
    stacklevel: int = 1,
) -> Verdict:
    state = effects.state
    state.use((stack_info, stacklevel))
    if exc_info or stack_info:
        raise Refusal("it logs an exception or the stack")
    if logger.findCaller.__func__ is not logging.Logger.findCaller:  # type: ignore[attr-defined]
        raise Refusal("it uses a logger that has its own findCaller")
    if not logger.hasHandlers():  # `logging.lastResort` takes the record
        effects.sinks.add_file(None, "stderr", "logging")
    return effects.output("logging", output.log, logger, level, msg, args, extra, _site(effects, stacklevel))


def _site(effects: Effects, stacklevel: int) -> output.CallSite:
    """The line that the record names, by the rules of `Logger.findCaller`."""
    frame: Any = effects.state.frame()
    while frames.package_of(frame) != "jitspec" and stacklevel > 0:
        stacklevel -= frame.f_globals is not vars(logging)
        if not stacklevel:
            return frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
        frame = frame.f_back
    raise Refusal("it logs with a stacklevel that leaves the jitted function", "Use a lower stacklevel.")


RULES: dict[Any, Any] = {
    logging.getLogger: get_logger,
    logging.Logger.isEnabledFor: is_enabled,
    cpython.log_enabled_message: log,
}
