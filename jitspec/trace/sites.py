"""Calls that seem to come from a line of the user's code.

Python attributes a warning from torch's C++ to the line that made the call. That line's module decides
which filters apply, and remembers whether the warning has been shown.
"""

from __future__ import annotations

import functools
import types
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from ..host import signals

_REGISTRY = "__warningregistry__"
_QUIET_MODULE = "<jitspec trial>"


class Site(NamedTuple):
    file: str
    line: int
    namespace: dict[str, Any]

    @staticmethod
    def of(frame: types.FrameType) -> Site:
        return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)


_call = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (its code has to be one line)


@functools.lru_cache(maxsize=4096)  # more lines than most models have, at one small code object each
def _call_code(file: str, line: int) -> types.CodeType:
    return _call.__code__.replace(co_filename=file, co_firstlineno=line)


def call_from(site: Site, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return types.FunctionType(_call_code(site.file, site.line), site.namespace)(function, args, kwargs)


class CallFrom:
    """`function`, as an operator that issues its warnings from `site`."""

    def __init__(self, site: Site, function: Callable[..., Any], name: str) -> None:
        self.site, self.function, self.__name__ = site, function, name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_from(self.site, self.function, args, kwargs)


class _VersionKey(str):
    """The key "version" of a module's registry, which notices when it is looked up."""

    was_read = False
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        self.was_read = True
        return str.__eq__(self, other)


class WarningProbe:
    """Tells whether a module warns from now until `finish`, even if a filter hides the warning.

    Before it looks at the filters, `warnings` gives the module a registry, or reads the version of the
    one that it has.
    """

    def __init__(self, site: Site) -> None:
        self.site, self._key = site, _VersionKey("version")
        self._registry = site.namespace.get(_REGISTRY)
        if self._registry is not None:
            self._registry[self._key] = self._registry.pop("version", None)

    def finish(self) -> bool:
        if self._registry is None:
            return _REGISTRY in self.site.namespace
        was_read = self._key.was_read
        self._registry["version"] = self._registry.pop("version", None)
        return was_read


def warns(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """Make the call, and tell whether it warns without showing the warning."""
    site = Site(_QUIET_MODULE, 1, {"__name__": _QUIET_MODULE})
    filters: Any = warnings.filters
    quiet = "ignore", None, Warning, _QUIET_MODULE, 0

    def call_quietly() -> None:
        filters.insert(0, quiet)  # `filterwarnings` would make every module forget what it has shown
        call_from(site, function, args, kwargs)

    def clean_up() -> None:
        if quiet in filters:
            filters.remove(quiet)

    signals.with_clean_up(call_quietly, clean_up)
    return _REGISTRY in site.namespace
