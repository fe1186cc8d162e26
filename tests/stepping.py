"""Runs a real signal handler at each point at which Python looks for signals, and raises at a chosen one.

Those points include the inside of trace hooks, which `sys.settrace` and `sys.setprofile` cannot reach.
"""

import _thread
import dis
import functools
import gc
import signal
import sys
import threading

import torch

from jitspec import trace
from jitspec.host import lock, trace_hooks

SIGNAL = signal.SIGINT
_MAIN_THREAD = trace_hooks.ThreadState()
_announced = set()  # ids of frames that have just had their call event
_RESUME = dis.opmap["RESUME"]
# Or the tracer would end a recording at the first handler that it saw.
__unwatched__ = True


class _SignalWhenFreed:
    """Python frees a handler's result once the handler has left, so the next point takes the signal."""

    __del__ = staticmethod(functools.partial(_thread.interrupt_main, SIGNAL))


def _waits_for_signals(frame):
    """Python 3.11 sends a frame's call event only once no signal is pending."""
    if sys.version_info >= (3, 12) or frame.f_code.co_code[frame.f_lasti] != _RESUME:
        return False
    if id(frame) in _announced:
        _announced.remove(id(frame))
        return False
    return sys.gettrace() is not None and not _MAIN_THREAD.suspended.value


def _signal_in_hook(hook, frame, event, arg):
    sys.settrace(hook)
    _SignalWhenFreed()
    local_hook = hook(frame, event, arg)
    _announced.add(id(frame))
    return local_hook


def _step(action, at_point):
    """Returns the class of what `action` raised, if anything."""
    is_running = True

    def handler(number, frame):
        if not is_running:
            return None
        if frame.f_globals is not globals():
            at_point(frame)
        if _waits_for_signals(frame):
            sys.settrace(functools.partial(_signal_in_hook, sys.gettrace()))
            return None
        return _SignalWhenFreed()

    previous, thresholds = signal.signal(SIGNAL, handler), gc.get_threshold()
    gc.set_threshold(0)  # Python drops an exception that comes in the finalizer of earlier garbage
    try:
        _announced.clear()
        _SignalWhenFreed()
        action()
    except BaseException as error:
        return type(error)
    finally:
        is_running = False
        len(())  # takes the last signal
        signal.signal(SIGNAL, previous)
        gc.set_threshold(*thresholds)


def points(action):
    """The numbers of the first and the last visit to each point that `action` passes."""
    visits = []
    error = _step(action, lambda frame: visits.append((frame.f_code, frame.f_lasti)))
    assert error is None, error
    last = {place: number for number, place in enumerate(visits)}
    first = {place: number for number, place in reversed(list(enumerate(visits)))}
    return sorted({*first.values(), *last.values()})


def run_at(action, point, visitor):
    """Call `visitor` from a handler at a point."""
    numbers = iter(range(sys.maxsize))
    assert _step(action, lambda frame: next(numbers) == point and visitor()) is None


def interrupt(action, point, kind):
    """Raise `kind` at a point. It must come out of `action`. Returns where that was, or None if never."""
    count, fired = -1, []

    def at_point(frame):
        nonlocal count
        count += 1
        if count == point:
            fired.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")
            raise kind("from the handler")

    error = _step(action, at_point)
    assert error is (kind if fired else None), f"{error!r} came out for a signal at {fired}"
    return fired[0] if fired else None


def process_state():
    """What an interruption must leave as it was."""
    return {
        "collector": gc.isenabled(),
        "trace hook": sys.gettrace(),
        "trace events suspended": trace_hooks.ThreadState().suspended.value,
        "unraisable hook": sys.unraisablehook,
        "recording": trace.current(),
        "detours": set(trace.detours),
        "lock": lock.lock._is_owned(),
        "threading's lock": threading._active_limbo_lock._is_owned(),
        "monitoring lock": sys.version_info >= (3, 12) and trace_hooks.opcode_events._lock._is_owned(),
        "dispatch modes": torch._C._len_torch_dispatch_stack(),
        "function hooks": torch._C._is_torch_function_enabled(),
        "included keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "grad mode": torch.is_grad_enabled(),
        "inference mode": torch.is_inference_mode_enabled(),
        "oneDNN": torch.backends.mkldnn.enabled,
    }
