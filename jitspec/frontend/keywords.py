"""Binds keyword arguments to a function's signature, so that equivalent calls share a cache entry."""

from __future__ import annotations

import inspect
import types
from typing import Any

from ..host import cpython

Keywords = tuple[str | None, ...]  # for each position, the keyword that may fill it
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def _code_of(target: Any) -> types.CodeType | None:
    """Only a function's own code is trusted: a wrapper may report a signature that it does not bind."""
    function = target.__func__ if type(target) is types.MethodType else target
    return function.__code__ if type(function) is types.FunctionType else None


def positional_keywords(target: Any) -> Keywords:
    if (code := _code_of(target)) is None:
        return ()
    positional = code.co_varnames[: code.co_argcount]
    names = tuple(name if i >= code.co_posonlyargcount else None for i, name in enumerate(positional))
    return names[1:] if type(target) is types.MethodType else names


def positional_names(function: Any) -> tuple[str, ...]:
    parameters = cpython.parameters_of(function)
    return tuple(parameter.name for parameter in parameters if parameter.kind in _POSITIONAL)


def keyword_order(target: Any) -> tuple[str, ...]:
    """The parameters that take keywords. Empty for a function with `**kwargs`, which can see their order."""
    code = _code_of(target)
    if code is None or code.co_flags & inspect.CO_VARKEYWORDS:
        return ()
    return code.co_varnames[code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount]


def take_positional(keywords: Keywords, args: tuple[Any, ...], kwargs: dict[Any, Any]) -> tuple[Any, ...]:
    """Move leading keyword arguments to their positions, which turns `f(x=x)` into `f(x)`."""
    for keyword in keywords[len(args) :]:
        if keyword not in kwargs:
            break
        args += (kwargs.pop(keyword),)
    return args


def sort_keywords(order: tuple[str, ...], kwargs: dict[str, Any]) -> None:
    """Put keyword arguments in the signature's order, which turns `f(b=2, a=1)` into `f(a=1, b=2)`."""
    for name in order:
        if name in kwargs:
            kwargs[name] = kwargs.pop(name)
