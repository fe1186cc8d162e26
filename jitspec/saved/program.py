"""What `load` returns: a module that holds the state, and sends each call to the entry that fits it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..cache import Cache, Options
from ..core import guards
from ..core.constants import MISSING
from ..core.ir import Diverged
from ..frontend.keywords import take_positional
from ..runtime import undo
from ..runtime.undo import draws
from . import checks, source
from .errors import ProgramError
from .reader import Contents, SavedEntry

MAX_SHOWN = 8  # differences in one message


class _Runner:
    """One saved entry. Its code is generated when it is first needed."""

    def __init__(self, entry: SavedEntry, homes: source.Homes, parameters: list[str | None]) -> None:
        self.entry, self._homes, self._parameters = entry, homes, parameters

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return source.function(self.entry, self._homes)

    @functools.cached_property
    def _probe(self) -> Callable[..., Any] | None:
        can_diverge = source.decisive_length(self.entry.graph.nodes)
        return source.function(self.entry, self._homes, probe=True) if can_diverge else None

    def differences(self, roots: dict[str, Any]) -> list[str]:
        entry, failed, found = self.entry, set(), []
        for check in entry.checks:
            # What lies inside a container that differs is not worth a line.
            if not any(check.route[:n] in failed for n in range(len(check.route) + 1)) and not check.holds(
                roots
            ):
                failed.add(check.route)
                found.append(check.complaint(roots, self._parameters))
        for key, mode in checks.modes().items():
            if mode != entry.modes[key]:
                found.append(f"{key} is {mode}, was saved as {entry.modes[key]}")
        if entry.distinct and not found:
            routes = [c.route for c in entry.checks if c.test == "tensor" and c.route[0] != "state"]
            if not guards.all_distinct(checks.fetch(route, roots) for route in routes):
                found.append("one tensor is passed twice, where the saved call had two")
        return found

    def takes_this_branch(self, roots: dict[str, Any]) -> bool:
        """Runs the graph as far as its last look at a tensor's value, and undoes the effects."""
        if self._probe is None:
            return True
        inputs = [checks.fetch(route, roots) for route in self.entry.inputs.values()]
        generators = torch.default_generator, *(obj for obj in inputs if isinstance(obj, torch.Generator))
        written = [checks.fetch(route, roots) for route in self.entry.written]
        probe, log = functools.partial(self._probe, *roots["args"], **roots["kwargs"]), undo.Log(*generators)
        try:
            draws.under(undo.writes.Spy(written, log.before), probe) if written else draws.taped(probe)
        except Diverged:
            return False
        finally:
            log.roll_back()
        return True


class _Dispatcher(Cache):
    """A cache that chooses the saved entry before it records, so that a hit pays nothing for the choice."""

    def __init__(self, contents: Contents, homes: source.Homes) -> None:
        self._homes, self._parameters = homes, contents.parameters
        self._runners = [_Runner(entry, homes, contents.parameters) for entry in contents.entries]
        self._recording = threading.local()
        names = [name or f"args[{i}]" for i, name in enumerate(contents.parameters)]
        super().__init__(self._run, contents.name, Options(maxsize=max(128, 4 * len(self._runners))), names)

    @property
    def target(self) -> Callable[..., Any]:
        return getattr(self._recording, "function", None) or self._run

    @target.setter
    def target(self, _: Callable[..., Any]) -> None:
        pass

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._choose(args, kwargs)
        if not draws.waiting:
            return function(*args, **kwargs)
        try:
            return draws.taped(function, *args, **kwargs)
        finally:
            draws.discard()

    def _miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], *details: Any, **more: Any) -> Any:
        try:
            self._recording.function = self._choose(args, kwargs)
            return super()._miss(args, kwargs, *details, **more)
        finally:
            self._recording.function = None
            draws.discard()

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
        state = {name: home.get(key, MISSING) for name, (home, key) in self._homes.items()}
        roots = {"args": args, "kwargs": kwargs, "state": state}
        rejected = []
        for runner in self._runners:
            differences = runner.differences(roots)
            if not differences and runner.takes_this_branch(roots):
                return runner.function
            rejected.append((differences, runner.entry))
        differences, nearest = min(rejected, key=lambda pair: len(pair[0]))
        lines = differences[:MAX_SHOWN] or [
            "the arguments fit, but their values lead to a branch or a shape that was not recorded"
        ]
        raise ProgramError(
            f"{self.name} has no saved entry for this call. The nearest takes "
            f"({signature(nearest, self._parameters)}):\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Make such a call on the jitted original, and save it again."
        )


def signature(entry: SavedEntry, parameters: list[str | None]) -> str:
    """The leaves of an entry's arguments."""
    parents = {check.route[:-1] for check in entry.checks} | {("args",), ("kwargs",)}
    leaves = {c.route: c for c in entry.checks if c.route[0] != "state" and c.route not in parents}
    return ", ".join(check.show(parameters) for check in leaves.values() if check.expected is not MISSING)


class Program(nn.Module):
    """A loaded program. Its weights and state have the names that they had in the original."""

    def __init__(self, contents: Contents) -> None:
        super().__init__()
        self._contents = contents
        parameters: dict[int, nn.Parameter] = {}
        for slot in contents.slots:
            if slot.kind == "parameter" and slot.value is not None:
                with torch.inference_mode(False):
                    parameters.setdefault(id(slot.value), nn.Parameter(slot.value, requires_grad=False))
        for slot in contents.slots:
            home, key = self._home(slot.name, slot.kind)
            if slot.value is not MISSING:
                home[key] = parameters.get(id(slot.value), slot.value)
        self.eval()
        self._connect()

    def _home(self, name: str, kind: str) -> tuple[dict[str, Any], str]:
        *parents, key = name.split(".")
        module: Any = self
        for parent in parents:
            if parent not in module._modules:
                module._modules[parent] = nn.Module()
            module = module._modules[parent]
        return {"parameter": module._parameters, "buffer": module._buffers}.get(kind, vars(module)), key

    def _connect(self) -> None:
        homes = {slot.name: self._home(slot.name, slot.kind) for slot in self._contents.slots}
        cache, parameters = _Dispatcher(self._contents, homes), tuple(self._contents.parameters)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return cache.call(take_positional(parameters, args, kwargs), kwargs)

        forward.jitspec_cache = cache  # type: ignore[attr-defined]
        vars(self).update(forward=forward, _cache=cache)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        attributes = self.__dict__  # read once, because each attribute of a module is slow to get
        if kwargs or attributes["_forward_hooks"] or attributes["_forward_pre_hooks"]:
            return super().__call__(*args, **kwargs)
        return attributes["_cache"].call(args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in super().__getstate__().items() if key not in ("forward", "_cache")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    def extra_repr(self) -> str:
        contents = self._contents
        return "\n".join(f"{contents.name}({signature(e, contents.parameters)})" for e in contents.entries)
