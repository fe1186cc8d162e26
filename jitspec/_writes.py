"""Watches one call's in-place writes to the precision policy's casts.

A cast does not show that 1.003 was overwritten with 1.0. So each write is repeated on a *mirror*, which
has the stored tensor's precision and the cast's layout. The tracer does not watch modules named `_*`.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _signals, _torch, trace
from ._aliases import fill, has_memory
from .trace import Refusal
from .trace.dispatch import tensors_in

QUIET_CALLS = 8


class Habit:
    """Watching slows an eager call down, so it pauses for a target that has not been seen to write."""

    def __init__(self) -> None:
        self.calls, self.writes = 0, False

    def needs_watching(self) -> bool:
        self.calls += 1
        return self.writes or self.calls <= QUIET_CALLS or torch.is_inference_mode_enabled()


class _Observed(_torch.DispatchMode):
    def __init__(self, observer: Callable[..., None]) -> None:
        super().__init__()
        self._observer = observer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._observer(op, args, kwargs or {})
        return result


class Writes:
    def __init__(self, habit: Habit) -> None:
        self._habit, self._recording = habit, trace.current()
        self._first_node, self._was_watched = 0, True
        self._versions: dict[Tensor, int | None] = {}  # by cast, from before the call
        # By the id of a cast's storage:
        self._narrowed: dict[int, list[tuple[Tensor, Tensor]]] = collections.defaultdict(list)
        self._mirrors: dict[int, Tensor] = {}

    def add(self, stored: Tensor, cast: Tensor) -> None:
        self._versions[cast] = _torch.version(cast)
        if cast.itemsize <= stored.itemsize and has_memory(cast):
            self._narrowed[_torch.storage_id(cast)].append((stored, cast))

    def watch(self, call: Callable[[], Any]) -> Any:
        """Make the call, and return its result."""
        if self._recording is not None:
            operators = self._recording.operators
            self._first_node = len(operators.nodes)
            operators.observers.append(self._observe)
            try:
                return call()
            finally:
                operators.observers.remove(self._observe)
        self._was_watched = bool(self._narrowed) and self._habit.needs_watching()
        if not self._was_watched:
            return call()
        mode = _Observed(self._observe)

        def observed() -> Any:
            mode.install()
            return call()

        return _signals.with_clean_up(observed, mode.uninstall)

    def _observe(self, op: _torch.Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        known = _torch.signature(op)
        if not known.written or "inplace_view" in known.tags:
            return
        named = _torch.bind(op, args, kwargs)
        can_repeat = known.is_aten and known.written == (0,) and "nondeterministic_seeded" not in known.tags
        for target in tensors_in([named[known.parameters[i]] for i in known.written]):
            if not has_memory(target) or _torch.storage_id(target) not in self._narrowed:
                continue
            with torch.no_grad():
                mirror = self._mirror_of(_torch.storage_id(target))
                if not target.is_floating_point():  # a view of its bits
                    mirror.fill_(torch.nan)
                elif can_repeat and target is args[0]:
                    _repeat(op, _like(target, mirror), args, kwargs)
                else:
                    _like(target, mirror).fill_(torch.nan)  # which differs from every stored value

    def _mirror_of(self, storage: int) -> Tensor:
        if storage not in self._mirrors:
            stored, cast = self._narrowed[storage][0]
            size = cast.untyped_storage().nbytes() // cast.itemsize
            dtype = torch.float64 if stored.dtype is torch.float64 else torch.float32
            mirror = self._mirrors[storage] = torch.empty(size, dtype=dtype, device=cast.device)
            for stored, cast in self._narrowed[storage]:
                fill(_like(cast, mirror), stored)
        return self._mirrors[storage]

    def written(self, casts: list[Tensor], befores: list[Tensor]) -> list[bool]:
        """Whether the call has written to each cast. `befores` are their values from before it."""
        found = self._recorded(casts)
        if found is None:
            found = [self._has_changed(cast, before) for cast, before in zip(casts, befores, strict=True)]
        self._habit.writes |= any(found)
        return found

    def _recorded(self, casts: list[Tensor]) -> list[bool] | None:
        """The answer that follows from the graph, and so holds for every hit."""
        recording = trace.current()
        if recording is None:
            return None
        values = [value for cast in casts if (value := recording.operators.lookup(cast)) is not None]
        if len(values) != len(casts):
            return None
        pairs = zip(casts, values, strict=True)
        mirrored = {value.base for cast, value in pairs if self._is_mirrored(cast)}
        written = set()
        for node in recording.operators.nodes[self._first_node :]:
            for value in node.writes:
                written.add(value.base)
                is_fixed = isinstance(node.op, _torch.Operator) and value.offset is not None
                if value.base in mirrored and not is_fixed:
                    reason = "under a precision policy, an in-place write depends on a number that varies"
                    recording.refuse(Refusal(reason, "Index with a tensor that has a dimension."))
        return [value.base in written for value in values]

    def _is_mirrored(self, cast: Tensor) -> bool:
        return bool(self._mirrors) and has_memory(cast) and _torch.storage_id(cast) in self._mirrors

    def has_new_version(self, cast: Tensor) -> bool:
        return _torch.version(cast) != self._versions[cast]

    def _has_changed(self, cast: Tensor, before: Tensor) -> bool:
        """Writes through `.data` or NumPy, in batch norm and in inference mode skip the version counter."""
        if self._is_mirrored(cast) or self.has_new_version(cast):
            return True
        if cast.layout is not torch.strided or cast.is_meta or _torch.foreign_mode():  # no values to compare
            return False
        return not (torch.equal(cast, before) or torch.allclose(cast, before, rtol=0, atol=0, equal_nan=True))

    def untouched(self, stored: Tensor, cast: Tensor, before: Tensor) -> Tensor:
        """Which elements of a written cast still stand for what is stored."""
        if self._is_mirrored(cast):
            return (cast == before) & (_like(cast, self._mirrors[_torch.storage_id(cast)]) == stored)
        if not self._was_watched and cast.itemsize <= stored.itemsize:
            return torch.zeros_like(cast, dtype=torch.bool)  # nobody watched, and no write may be lost
        return cast == before


def _like(view: Tensor, mirror: Tensor) -> Tensor:
    """The elements of the mirror that stand for a view of the cast."""
    return mirror.as_strided(view.shape, view.stride(), view.storage_offset())


def _repeat(op: _torch.Operator, mirror: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    target = args[0]
    if op is torch.ops.aten.copy_.default and has_memory(args[1]) and _place(args[1]) == _place(target):
        return  # the second half of `total[1:] += x`

    def widen(arg: Any) -> Any:
        return arg.to(mirror.dtype) if isinstance(arg, Tensor) and arg.dtype is target.dtype else arg

    op(mirror, *map(widen, args[1:]), **{name: widen(arg) for name, arg in kwargs.items()})


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()
