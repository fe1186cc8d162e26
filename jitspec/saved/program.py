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
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.keywords import take_positional
from ..runtime import undo
from ..runtime.undo import draws
from . import access, checks, modes, source
from .errors import ProgramError
from .reader import Contents, SavedEntry

MAX_SHOWN = 8  # differences in one message
# Room in the cache, since a saved entry is recorded anew under each of autograd's modes, for example.
RECORDINGS_PER_ENTRY = 4


class _Runner:
    """One saved entry. Its code is generated when it is first needed.

    Its methods take the roots of its paths, which `Path.fetch` adds to.
    """

    def __init__(self, entry: SavedEntry, homes: source.Homes) -> None:
        self.entry, self._homes = entry, homes

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        return source.function(self.entry, self._homes)

    @functools.cached_property
    def _probe(self) -> Callable[..., Any] | None:
        can_diverge = source.decisive_length(self.entry.graph.nodes)
        return source.function(self.entry, self._homes, probe=True) if can_diverge else None

    def differences(self, found: dict[Path, Any]) -> list[str]:
        failed: set[Path] = set()
        lines = []
        for guard in self.entry.guards:
            # What lies inside a container that differs is not worth a line.
            if failed.isdisjoint(guard.path.lineage()) and not checks.holds(guard, found):
                failed.add(guard.path)
                lines.append(checks.complaint(guard, found))
        for key, mode in modes.current().items():
            if mode != self.entry.modes[key]:
                lines.append(f"{key} is {mode}, was saved as {self.entry.modes[key]}")
        if self.entry.distinct and not lines and not guards.all_distinct(self._tensor_arguments(found)):
            lines.append("one tensor is passed twice, where the saved call had two")
        return lines

    def _tensor_arguments(self, found: dict[Path, Any]) -> list[torch.Tensor]:
        tensors = [guard.path for guard in self.entry.guards if guard.test is checks.LAYOUT]
        return [path.fetch(found) for path in tensors if access.slot_of(path) is None]

    def takes_this_branch(self, found: dict[Path, Any]) -> bool:
        """Runs the graph up to the last node that depends on a tensor's value, and undoes the effects."""
        if self._probe is None:
            return True
        inputs = [path.fetch(found) for path in self.entry.inputs.values()]
        generators = [obj for obj in inputs if isinstance(obj, torch.Generator)]
        written = [path.fetch(found) for path in self.entry.written]
        probe = functools.partial(self._probe, *found[ARGS], **found[KWARGS])
        log = undo.Log(torch.default_generator, *generators)
        try:
            if written:
                draws.under(undo.writes.Spy(written, log.before), probe)
            else:
                draws.taped(probe)
        except Diverged:
            return False
        finally:
            log.roll_back()
        return True


class _Dispatcher(Cache):
    """A cache that chooses the saved entry before it records, so that a hit pays nothing for the choice."""

    def __init__(self, contents: Contents, homes: source.Homes) -> None:
        self._homes = homes
        self._runners = [_Runner(entry, homes) for entry in contents.entries]
        self._recording = threading.local()
        names = [name or f"args[{i}]" for i, name in enumerate(contents.parameters)]
        maxsize = max(Options().maxsize, RECORDINGS_PER_ENTRY * len(self._runners))
        super().__init__(self._run, contents.name, Options(maxsize=maxsize, dynamic=False), names)

    @property
    def target(self) -> Callable[..., Any]:
        return getattr(self._recording, "function", None) or self._run

    @target.setter
    def target(self, _: Callable[..., Any]) -> None:
        """`Cache.__init__` assigns it, but the saved entry that fits the call decides."""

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
        found = {ARGS: args, KWARGS: kwargs, access.STATE: state}
        rejected = {}
        for runner in self._runners:
            differences = runner.differences(found)
            if not differences and runner.takes_this_branch(found):
                return runner.function
            rejected[runner] = differences
        nearest = min(rejected, key=lambda runner: len(rejected[runner]))
        lines = rejected[nearest][:MAX_SHOWN] or [
            "the arguments fit, but their values lead to a branch or a shape that was not recorded"
        ]
        raise ProgramError(
            f"{self.name} has no saved entry for this call. The nearest takes "
            f"({signature(nearest.entry)}):\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Make such a call on the jitted original, and save it again."
        )


def signature(entry: SavedEntry) -> str:
    """The leaves of an entry's arguments, and the settings that it checks."""
    containers = {ARGS, KWARGS, *(guard.path.parent for guard in entry.guards)}
    leaves = {guard.path: guard for guard in entry.guards if guard.path not in containers}
    shown = [g for g in leaves.values() if access.slot_of(g.path) is None and g.expected is not MISSING]
    return ", ".join(f"{guard.path}: {guard.test.show(guard.expected)}" for guard in shown)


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
        """The dict and the key that hold a slot's value. Submodules are made as needed."""
        *parents, key = name.split(".")
        module: Any = self
        for parent in parents:
            if parent not in module._modules:
                module._modules[parent] = nn.Module()
            module = module._modules[parent]
        return {"parameter": module._parameters, "buffer": module._buffers}.get(kind, vars(module)), key

    def _connect(self) -> None:
        """Make the cache and `forward`, which a copy or a pickle leaves out."""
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
        state = super().__getstate__()
        return {key: value for key, value in state.items() if key not in ("forward", "_cache")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._connect()

    def extra_repr(self) -> str:
        contents = self._contents
        return "\n".join(f"{contents.name}({signature(e)})" for e in contents.entries)
