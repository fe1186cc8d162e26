"""What `load` returns: a module that holds the state, and sends each call to the entry that fits it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..cache import Cache, Options
from ..cache.entry import Entry
from ..cache.mismatch import Mismatch
from ..core import guards, object_guards, paths, sizes
from ..core.constants import MISSING
from ..core.ir import Diverged, Value
from ..core.paths import ARGS, KWARGS, Path
from ..frontend.keywords import take_positional
from ..runtime import undo
from ..runtime.undo import draws
from ..trace import Variation
from . import access, all_sizes, checks, modes, source
from .errors import ProgramError
from .reader import Contents, SavedEntry
from .variation import Declared, general_arrays, has_sizes_from_data

MAX_SHOWN = 8  # differences in one message
# Room in the cache, since a saved entry is recorded anew under each of autograd's modes, for example.
RECORDINGS_PER_ENTRY = 4


class _Runner:
    """One saved entry. Its code is generated when it is first needed.

    Its methods take the roots of its paths, which `Path.fetch` adds to.
    """

    def __init__(self, entry: SavedEntry, homes: source.Homes) -> None:
        self.entry, self._homes = entry, homes
        self.recordings = 0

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
        if self.entry.graph.is_general and not lines:
            lines = self._size_differences(found)
        for key, mode in modes.current().items():
            if mode != self.entry.modes[key]:
                lines.append(f"{key} is {mode}, was saved as {self.entry.modes[key]}")
        if self.entry.distinct and not lines and not guards.all_distinct(self._tensor_arguments(found)):
            lines.append("one tensor is passed twice, where the saved call had two")
        return lines

    def _size_differences(self, found: dict[Path, Any]) -> list[str]:
        objects = {value: path.fetch(found) for value, path in self.entry.inputs.items()}
        values: dict[sizes.Variable, int] = {}
        try:
            failure = self.entry.size_checks.inputs.failure(objects, values)
        except ZeroDivisionError:
            return ["one of its sizes divides by zero"]
        if isinstance(failure, sizes.Condition):
            return [f"{_values_of(failure.size, values)}, and it needs {source.requirement(failure)}"]
        lines = []
        for value, path in self.entry.inputs.items():
            stated = value.spec or value.integer
            if sizes.is_symbolic(stated):
                test = checks.LAYOUT if value.spec else checks.VALUE
                guard = guards.Guard(path, test, sizes.map_sizes(stated, lambda n: sizes.evaluate(n, values)))
                if not checks.holds(guard, found):
                    actual = test.show(test.observe(objects[value]))
                    lines.append(
                        f"{path} is {actual}, was saved as {stated}, and {_values_of(stated, values)}"
                    )
        return lines

    def variation(self, found: dict[Path, Any], floats: frozenset[Path]) -> Variation:
        """For a recording of this call. It has paths of its own, so inputs are known by their objects."""
        inputs = {}
        for value, path in self.entry.inputs.items():
            if value.integer is not None:
                inputs[self._place_of(path, found)] = value
            elif value.spec is not None:
                inputs[id(path.fetch(found))] = value
        for guard in self.entry.guards:
            if guard.test is checks.LAYOUT:  # one tensor may be at two paths
                inputs.pop(id(guard.path.fetch(found)), None)
        roots = {ARGS: found[ARGS], KWARGS: found[KWARGS]}

        def value_at(path: Path) -> Value | None:
            obj = path.fetch(roots)
            if type(obj) is not int:
                return inputs.get(id(obj))
            assert path.parent is not None
            is_field = path.getter is paths.read_field
            return inputs.get((id(path.parent.fetch(roots)), path.extra[-1 if is_field else 0]))

        arrays = {id(path.fetch(found)) for path in general_arrays(self.entry.guards)}
        return Declared(
            floats,
            data=has_sizes_from_data(self.entry.graph),
            value_at=value_at,
            is_general_array=lambda path: id(path.fetch(roots)) in arrays,
        )

    def _place_of(self, path: Path, found: dict[Path, Any]) -> Any:
        """The id of the object that holds an int, and its key there."""
        assert path.parent is not None
        holder, key = path.parent.fetch(found), access.key_of(path)
        if path.parent is access.STATE:
            holder, key = self._homes[key]
        elif path.getter is access.attribute and object_guards.slot_owner(type(holder), key) is None:
            holder = paths.instance_dict(holder)
        return id(holder), key

    def _tensor_arguments(self, found: dict[Path, Any]) -> list[torch.Tensor]:
        tensors = [guard.path for guard in self.entry.guards if guard.test in checks.LAYOUTS]
        return [path.fetch(found) for path in tensors if access.slot_of(path) is None]

    def divergence(self, found: dict[Path, Any]) -> str | None:
        """Runs the graph up to the last node that depends on a tensor's value, and undoes the effects."""
        if self._probe is None:
            return None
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
        except Diverged as error:
            reason = "the arguments fit, but their values lead to a branch or a shape that was not recorded"
            return f"{reason}: {error}" if str(error) else reason
        finally:
            log.roll_back()
        return None


def _values_of(operand: Any, values: dict[sizes.Variable, int]) -> str:
    return ", ".join(f"{v} = {v.origin} is {values[v]}" for v in sizes.variables_in(operand))


class _Choice(NamedTuple):
    runner: _Runner
    found: dict[Path, Any]


class _Dispatcher(Cache):
    """A cache that chooses the saved entry before it records, so that a hit pays nothing for the choice."""

    def __init__(self, contents: Contents, homes: source.Homes) -> None:
        self._homes = homes
        self._runners = [_Runner(entry, homes) for entry in contents.entries]
        self._recording = threading.local()
        names = [name or f"args[{i}]" for i, name in enumerate(contents.parameters)]
        maxsize = max(Options().maxsize, RECORDINGS_PER_ENTRY * len(self._runners))
        options = Options(warmup=1, maxsize=maxsize, dynamic=False)  # each entry was saved to be used
        super().__init__(self._run, contents.name, options, names)

    @property
    def target(self) -> Callable[..., Any]:
        choice = getattr(self._recording, "choice", None)
        return choice.runner.function if choice else self._run

    @target.setter
    def target(self, _: Callable[..., Any]) -> None:
        """`Cache.__init__` assigns it, but the saved entry that fits the call decides."""

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        function = self._choose(args, kwargs).runner.function
        if not draws.waiting:
            return function(*args, **kwargs)
        try:
            return draws.taped(function, *args, **kwargs)
        finally:
            draws.discard()

    def _miss(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        candidates: list[Entry],
        must_record: bool,
        retrying: Entry | None = None,
    ) -> Any:
        try:
            runner, _ = self._recording.choice = self._choose(args, kwargs)
            # The budget waits for a call to repeat, which one of a general entry may never do.
            must_record |= runner.entry.graph.is_general and runner.recordings < RECORDINGS_PER_ENTRY
            return super()._miss(args, kwargs, candidates, must_record, retrying)
        finally:
            self._recording.choice = None
            draws.discard()

    def _variation(self, mismatch: Mismatch | None) -> Variation:
        runner, found = self._recording.choice
        runner.recordings += 1
        plain = super()._variation(mismatch)
        return runner.variation(found, plain.floats) if runner.entry.graph.is_general else plain

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Choice:
        state = {name: home.get(key, MISSING) for name, (home, key) in self._homes.items()}
        found = {ARGS: args, KWARGS: kwargs, access.STATE: state}
        rejected, diverged = {}, {}
        for runner in self._runners:
            rejected[runner] = runner.differences(found)
            if not rejected[runner]:
                if (reason := runner.divergence(found)) is None:
                    return _Choice(runner, found)
                diverged[runner] = reason
        nearest = min(rejected, key=lambda runner: len(rejected[runner]))
        lines = rejected[nearest][:MAX_SHOWN] or [diverged[nearest]]
        raise ProgramError(
            f"{self.name} has no saved entry for this call. The nearest takes "
            f"({signature(nearest.entry)}):\n"
            + "".join(f"  {line}\n" for line in lines)
            + "Make such a call on the jitted original, and save it again."
        )


def signature(entry: SavedEntry) -> str:
    """The leaves of an entry's arguments, and the settings that it checks."""
    present = [guard for guard in entry.guards if guard.expected is not MISSING]
    containers = {ARGS, KWARGS, *(guard.path.parent for guard in present)}
    leaves = {guard.path: guard for guard in present if guard.path not in containers}
    shown = [g for g in leaves.values() if access.slot_of(g.path) is None]
    integers = {path: value.integer for value, path in entry.inputs.items() if value.integer is not None}
    return ", ".join(f"{g.path}: {integers.get(g.path, g.test.show(g.expected))}" for g in shown)


def size_lines(entry: SavedEntry) -> list[str]:
    """Where each variable gets its value, and the conditions, except those that no tensor in memory fails."""
    found = [entry.size_checks.inputs, *entry.size_checks.nodes.values()]
    origins = [f"{variable} is {variable.origin}" for check in found for variable, _ in check.definitions]
    needs = [str(c) for check in found for c in check.conditions if c.place != all_sizes.LIMIT]
    return [f"{word} {', '.join(parts)}" for word, parts in (("where", origins), ("given", needs)) if parts]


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
        entries = [[f"{contents.name}({signature(e)})", *size_lines(e)] for e in contents.entries]
        return "\n".join("\n  ".join(lines) for lines in entries)
