"""`print`, and the methods of files. This module is watched, for the sake of `spelled_out`."""

from __future__ import annotations

import functools
import io
import sys
from typing import Any

from ...host import bytecode
from ...runtime.output import flush, write
from ..invoke import user_frames
from ..refusal import Refusal
from ..verdict import Verdict
from .effects import Effects
from .links import is_library

METHODS = ("write", "flush")
_OPTIONS = ("sep", "end", "file", "flush")
_builtin_print: Any = type(print).__call__.__get__(print)  # the tracer does not swap this one
_TEXT = (str, type(None))
_FILE_ERRORS = frozenset(
    """BaseException Exception OSError IOError ConnectionError BrokenPipeError UnicodeError
    UnicodeEncodeError""".split()
)


def spelled_out(*args: Any, **options: Any) -> None:
    """`print`, step by step. The tracer calls this in its place, and so sees each object become text."""
    sep, end, file = options.get("sep"), options.get("end"), options.get("file")
    is_usual = type(sep) in _TEXT and type(end) in _TEXT and all([name in _OPTIONS for name in options])
    if not (is_usual and hasattr(sys, "stdout")):
        return _builtin_print(*args, **options)  # which raises its own errors
    if file is None and (file := sys.stdout) is None:
        return None
    for position, arg in enumerate(args):
        if position:
            write(file, " " if sep is None else sep)
        write(file, str(arg))
    write(file, "\n" if end is None else end)
    return flush(file) if options.get("flush") else None


def _output(name: str, function: Any, effects: Effects, file: Any, *args: Any) -> Verdict:
    if type(file) is not io.StringIO and any(map(_catches_errors, user_frames(effects.state.frame()))):
        raise Refusal(
            f"it calls {name} where it would catch an error of the file", "Do that outside the try block."
        )
    return effects.output(name, function, file, *args)


def _catches_errors(frame: Any) -> bool:
    """Whether the call may be ready for a write to fail. A hit would make the write too late for that."""
    code = frame.f_code
    is_ready = not _FILE_ERRORS.isdisjoint(code.co_names) or bytecode.has_bare_except(code)
    return is_ready and bytecode.has_handler(code, frame.f_lasti)


RULES: dict[Any, Any] = {step: functools.partial(_output, "print", step) for step in (write, flush)}


def function(effects: Effects, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """A Python function that is named like one of `METHODS`. IPython puts one on the standard streams."""
    name = called.__name__
    if args and getattr(type(args[0]), name, None) is called:
        return method(effects, name, args, kwargs)
    for file in (sys.stdout, sys.stderr):
        record = effects.state.known.get(id(file))
        if record and record.namespace and record.namespace.items_read.get(name) is called:
            return method(effects, name, (file, *args), kwargs)
    return None


def method(effects: Effects, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict | None:
    """`file.write(text)` or `file.flush()`. A method that the user wrote is watched like any other."""
    state, (file, *rest) = effects.state, args
    is_standard = file is sys.stdout or file is sys.stderr
    is_file = is_standard or (isinstance(file, io.TextIOBase) and is_library(type(file).__module__))
    if (
        not is_file
        or id(file) not in state.known
        or kwargs
        or list(map(type, rest)) != [str] * (name == "write")
    ):
        return None
    if not bytecode.discards_result(state.frame()):
        return None
    return _output(name, write if name == "write" else flush, effects, *args)
