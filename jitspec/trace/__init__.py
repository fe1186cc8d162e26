"""Records a call. The recorded call is the real one, so its result and effects are eager's."""

from __future__ import annotations

import gc
import logging
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _cpython, _torch, effects, guards, ir, spec
from ..guards import IS, Path
from ..invoke import invoke
from ..ir import Assumptions, Graph, Mode, Trace
from .calls import Calls
from .epilogue import Epilogue
from .operators import Operators
from .refusal import Refusal
from .state import State
from .watcher import LIBRARIES, Watcher

__all__ = ["LIBRARIES", "Recording", "Refusal", "current", "why_not"]

_logger = logging.getLogger("jitspec")
_active: dict[int, Recording] = {}  # by thread


def current() -> Recording | None:
    """The recording that is watching this thread."""
    return _active.get(threading.get_ident())


def why_not() -> Refusal | None:
    """What stops any call from being traced just now."""
    if not _cpython.SUPPORTED:
        return Refusal("this Python is not CPython 3.11 to 3.13", "Use a supported Python.")
    mode = _torch.foreign_mode()
    return Refusal(f"it runs under {mode}", "Call it outside that mode.") if mode else None


def _autocast_settings() -> list[tuple[Any, ...]]:
    getters = torch.is_autocast_enabled, torch.get_autocast_dtype
    return [(getter, device) for device in _torch.AUTOCAST_DEVICES for getter in getters]


def _modes() -> list[Any]:
    return [Mode.current(), *(getter(device) for getter, device in _autocast_settings())]


class Recording:
    """One watched call. After `run`, it has either a `trace` or a `refusal`.

    `assumptions` are those of the trace, or those that led up to the refusal.
    """

    def __init__(self, varying: frozenset[Path] = frozenset()) -> None:
        self.trace: Trace | None = None
        self.refusal: Refusal | None = None
        self.assumptions: Assumptions | None = None
        self.work = 0  # roughly the microseconds that recording took, but the same on every run
        self._watcher = Watcher(self.refuse)
        self.operators = Operators(self._watcher.place, self.refuse)
        self.state = State(self.operators, varying, self._watcher.place)
        self._calls = Calls(self.state)

    def run(
        self, target: Callable[..., Any], args: Any, kwargs: dict[str, Any], parts: Sequence[spec.Part]
    ) -> Any:
        modes, arguments = _modes(), spec.ArgumentSpec.from_parts(parts)
        caching, collecting = torch.is_autocast_cache_enabled(), gc.isenabled()
        self._attempt(self._prepare, target, args, kwargs, parts)
        try:
            if self.refusal is None:
                gc.disable()  # finalizers of unrelated objects must not run in the middle of the trace
                torch.set_autocast_cache_enabled(False)  # or casts from before the call would appear in it
                _active[threading.get_ident()] = self
                self.operators.install()
                self._watcher.start(self.state, self._calls)
            try:
                result = invoke(target, args, kwargs)
            finally:
                intact = self._stop()
                torch.set_autocast_cache_enabled(caching)
                if collecting:
                    gc.enable()
            if not intact:
                self.refuse(Refusal("another tool took over Python's trace hook", "Nothing."))
            if modes != _modes():
                self.refuse(
                    Refusal("it leaves grad mode or autocast changed", "Restore the mode before returning.")
                )
            self._attempt(self._finish, result, arguments)
            self.assumptions = self.trace.assumptions if self.trace else self.state.assumptions(arguments)
            return result
        finally:
            self.work = (
                300
                + 4 * self._watcher.step_count
                + 40 * len(self.operators.nodes)
                + 15 * len(self.state.guards)
            )
            # These form cycles, which would keep the caller's tensors alive until the next collection.
            for part in (self._watcher, self.operators, self.state.scalars, self.state, self._calls):
                vars(part).clear()
            self.operators.recording = self._watcher.watching = False

    def _attempt(self, step: Callable[..., None], *args: Any) -> None:
        try:
            if self.refusal is None:
                step(*args)
        except Exception as error:
            self.refuse(error)

    def _stop(self) -> bool:
        _active.pop(threading.get_ident(), None)
        self.operators.recording = False
        self.operators.uninstall()
        return self._watcher.stop()

    def refuse(self, error: BaseException) -> None:
        if self.refusal is not None:
            return
        if isinstance(error, Refusal):
            self.refusal = Refusal(error.reason, error.advice)  # without the traceback and its tensors
        elif isinstance(error, spec.SpecError):
            self.refusal = Refusal(str(error))
        else:
            _logger.debug("the tracer failed", exc_info=error)
            self.refusal = Refusal(f"the tracer failed with {error!r}", "Please report this.")
        self.refusal.place = self._watcher.place()
        self._stop()

    def _prepare(self, target: Any, args: Any, kwargs: dict[str, Any], parts: Sequence[spec.Part]) -> None:
        state = self.state
        for getter in (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype):
            state.query(getter)
        for getter in (_torch.any_autocast, *(getter for getter, _, _ in _torch.FOREIGN_MODES)):
            state.query(getter)
        namespace, key = _torch.FORWARD_AD_LEVEL
        state.hold(namespace, "torch.autograd.forward_ad")
        state.read_key(state.known[id(namespace)], key)
        for setting in _autocast_settings() if _torch.any_autocast() else ():
            state.query(*setting)
        state.take_arguments(parts)
        state.hold(target, "self" if isinstance(target, torch.nn.Module) else guards.show(target))

    def _finish(self, result: Any, arguments: spec.ArgumentSpec) -> None:
        state, operators = self.state, self.operators
        if any(self._calls.context_depth.values()):
            raise Refusal("it leaves a context variable changed", "Reset it before returning.")
        state.verify()
        for code in state.codes.values():
            state.scalars.pin_all(code.co_consts)
        epilogue = Epilogue(state)
        for *warning, namespace in self._calls.warnings:
            state.hold(namespace, "")
            epilogue.emit(effects.warn, *warning, state.source(state.known[id(namespace)].path))
        for record in list(state.written.values()):
            epilogue.write_back(record)
        returned = epilogue.operand(result)
        self._guard_tensors()
        sources = {value: path for path, value in state.sources.items()}
        used = ir.values_in((returned, *(node.args for node in epilogue.nodes)))
        made = {value for node in operators.nodes for value in node.outputs}
        outputs = [value for value in dict.fromkeys(used) if value in made]
        graph = Graph(
            list(sources), operators.nodes, outputs, Mode.current(), operators.verbatim, _torch.any_autocast()
        )
        operators.check_writes(graph)
        self.trace = Trace(state.assumptions(arguments), sources, graph, epilogue.nodes, returned)

    def _guard_tensors(self) -> None:
        """Add the guards that only some graphs need."""
        state, operators = self.state, self.operators
        for query in self._calls.autocast_queries:
            if query[0] is not torch.is_autocast_cache_enabled:
                state.query(*query)
        names = " ".join({node.name for node in operators.nodes})
        for getter in (
            g for word, getters in _torch.OPERATOR_SETTINGS.items() if word in names for g in getters
        ):
            state.query(getter)
        enables_grad = not torch.is_grad_enabled() and any(node.mode.grad for node in operators.nodes)
        for record in list(state.known.values()):
            if spec.is_tensor(record.obj):
                if (state.reads_requires_grad or enables_grad) and not torch.is_grad_enabled():
                    path = record.path.field(_torch.TensorBase, "requires_grad")
                    state.guard(path, IS, record.obj.requires_grad)
                if operators.value(record.obj) in operators.written_inputs:
                    path = record.path.then(_torch.TensorBase.is_inference, label="{}.is_inference()")
                    state.guard(path, IS, record.obj.is_inference())
