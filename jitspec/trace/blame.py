"""Puts a refusal in the user's terms: their own line, and the call as they wrote it there."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import re
import sysconfig
import types
from collections.abc import Sequence

import torch

from ..core.guards import Place
from ..host import signals
from .refusal import MOVE_IT_OUT, Refusal

# The folders of torch and jitspec. No message points into them.
LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))
_INSTALLED = (*LIBRARIES, sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_PACKAGES = f"-packages{os.sep}"  # site-packages, or Debian's dist-packages
_INTERNAL = re.compile(r"\b_\w|, wh|written in C")  # a private name, or a reason about some C function
MAX_NAME = 60  # characters
_ODD_ESCAPE = re.compile(r"""(\\[\\'"nt\n])|\\""")  # the parser would warn of some, as of "\d"


def is_users(file: str) -> bool:
    """Whether the user can be expected to change a file, as opposed to that of an installed package."""
    return not file.startswith(_INSTALLED) and _PACKAGES not in file


def short_place(place: Place) -> str:
    """Relative to the working folder if it is inside, so that terminals can still link to it."""
    file = place.file.rpartition(_PACKAGES)[2]
    with signals.suppress(OSError):  # the folder may have been removed
        file = file.removeprefix(os.getcwd() + os.sep)
    return f"{file}:{place.line}"


def reword(refusal: Refusal, frames: Sequence[types.FrameType]) -> None:
    """`frames` are those of the call that is being recorded, the outermost first."""
    with signals.suppress(Exception):  # this runs in the user's call, perhaps close to the recursion limit
        _reword(refusal, frames)


def _reword(refusal: Refusal, frames: Sequence[types.FrameType]) -> None:
    outside = [frame for frame in frames if not frame.f_code.co_filename.startswith(LIBRARIES)] or frames[-1:]
    if not outside:
        return
    users = [frame for frame in outside if is_users(frame.f_code.co_filename)] or outside[-1:]
    own, innermost = users[-1], outside[-1]
    refusal.place = _place(own)
    has_advice = refusal.advice != MOVE_IT_OUT  # then it was written for a user who can change that line
    if refusal.advice.startswith("Nothing") or (has_advice and own is innermost):
        return
    name = _callee(own, frames)
    is_about_a_call = refusal.reason.startswith("it calls ")
    if name is not None and own is not innermost:
        inner = _callee(innermost, frames) if is_about_a_call else None
        cause = f"its call of {inner} cannot be traced" if inner else refusal.reason
        refusal.reason = f"it calls {name}, and at {short_place(_place(innermost))} {cause}"
    elif name is not None and own is not frames[-1]:  # the cause lies in torch
        cause = "which cannot be traced" if _INTERNAL.search(refusal.reason) else f"where {refusal.reason}"
        refusal.reason = f"it calls {name}, {cause}"
    elif name is not None and is_about_a_call and (rest := refusal.reason.partition(", wh"))[1]:
        refusal.reason = f"it calls {name}, wh{rest[2]}"
    entrance = [frame for frame in users if frame.f_globals is users[0].f_globals][-1]
    if entrance is not own and (outer := _callee(entrance, frames)):
        refusal.reason += f", inside {outer} at {short_place(_place(entrance))}"
    calls_torch = own is innermost and own is not frames[-1]  # which changes tensors, and so cannot wait
    if name is not None and is_users(own.f_code.co_filename) and not calls_torch and _is_result_dropped(own):
        refusal.advice = f"If it only consumes values, write jitspec.defer({name}, ...). Else move it out."
    elif not (has_advice or is_users(own.f_code.co_filename)):
        refusal.advice = "Jit a smaller part, such as a submodule, that does not reach this line."


def _place(frame: types.FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno)


def _callee(frame: types.FrameType, frames: Sequence[types.FrameType]) -> str | None:
    """What a frame is calling, as its source has it. Without source, the name of the function that runs."""
    source = _running_source(frame)
    if not source:
        after = frames[frames.index(frame) + 1 :]
        return f"{after[0].f_globals.get('__name__')}.{after[0].f_code.co_qualname}" if after else None
    try:
        expression = ast.parse(_ODD_ESCAPE.sub(r"\1", f"({source})"), mode="eval").body
    except (SyntaxError, ValueError):  # a statement, or a file that has changed since
        return None
    name = ast.unparse(expression.func) if isinstance(expression, ast.Call) else ""
    return name if 0 < len(name) <= MAX_NAME else None


def _running_source(frame: types.FrameType) -> str:
    """The expression whose instruction is running."""
    code = frame.f_code
    first, last, start, end = next(itertools.islice(code.co_positions(), frame.f_lasti // 2, None))
    if first is None or last is None or start is None:
        return ""
    lines = [line.encode() for line in linecache.getlines(code.co_filename)[first - 1 : last]]
    if not lines:
        return ""
    lines[-1] = lines[-1][:end]  # columns count bytes
    return b"".join(lines)[start:].decode(errors="replace")


def _is_result_dropped(frame: types.FrameType) -> bool:
    """Whether the running call is a statement of its own."""
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    first_line = _running_source(frame).partition("\n")[0].strip()
    return bool(first_line) and line.partition("#")[0].strip() == first_line.partition("#")[0].strip()
