"""An exception from a signal handler reaches the caller from any point of any stage, and leaves no mark."""

import contextlib
import ctypes
import functools
import os
import signal
import sys
import threading
import types

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from stepping import interrupt, points, process_state, run_at
from torch import nn, ones

import jitspec
from jitspec.compiler import loops
from jitspec.host import cpython, signals, trace_hooks
from jitspec.host.lock import lock

POINTS = int(os.environ.get("JITSPEC_TEST_POINTS", "12"))  # tried in each stage; 0 stands for all
pytestmark = pytest.mark.filterwarnings("ignore:jitspec")


def sweep(prepare, most=POINTS):
    """`prepare()` gives an action, and a check of what happens after the action was interrupted."""
    for _ in range(2):  # the first fills caches
        found = points(prepare()[0])
    before, fired = process_state(), 0
    for turn, point in enumerate(found[:: max(1, len(found) // most) if most else 1]):
        action, check = prepare()
        place = interrupt(action, point, TimeoutError if turn % 4 else KeyboardInterrupt)
        assert process_state() == before, place
        fired += place is not None
        try:
            check()
        except Exception as error:
            raise AssertionError(f"after a signal at {place}") from error
    assert fired


def call_after(calls, make, *args, whole=True, **options):
    """For `sweep`: the call after some others. `make(state)` gives a function that reads `state.gain`."""

    def prepare():
        state = types.SimpleNamespace(gain=2)
        function = make(state)
        fast = jitspec.jit(function, **options)
        for _ in range(calls):
            fast(*args)

        def check():
            for _ in range(3):
                assert_same(fast(*args), function(*args))
            assert_same(counted(fast, *args, expect="hit"), function(*args))
            assert_native(fast, whole)
            state.gain = 3
            assert_same(fast(*args), function(*args))

        return lambda: fast(*args), check

    return prepare


def test_the_lock_is_never_left_held():
    def take():
        with lock:
            len(())

    sweep(lambda: (take, bool), most=0)


def scaled(state):
    def function(x):
        with torch.no_grad():
            y = x.tanh() + torch.arange(2.0) * 2
        return y * state.gain

    return function


@pytest.mark.parametrize("calls", [0, 1, 2], ids=["recording", "building the replay", "compiling"])
def test_each_stage(calls):
    sweep(call_after(calls, scaled, ones(2)), 3 * POINTS)


def test_recording_composite_operators_in_inference_mode():
    layer = nn.Linear(2, 2)
    with torch.inference_mode():
        sweep(call_after(0, lambda state: lambda x: layer(x) * state.gain, ones(1, 2)))


def test_compiling_a_backward_pass():
    weight = ones(2, requires_grad=True)

    def prepare():
        fast = jitspec.jit(lambda x: (x * weight).tanh().sum())

        def train():
            return torch.autograd.grad(fast(ones(2)), weight)

        def check():
            for _ in range(3):
                assert_same(train(), torch.autograd.grad(weight.tanh().sum(), weight))
            assert assert_native(fast).backward

        train(), train()
        return train, check

    sweep(prepare)


def looping(state):
    return lambda xs: jitspec.scan(lambda h, x: (h * state.gain + x, h), torch.zeros(2), xs)


def test_recording_a_scan():
    def prepare():
        jitspec.clear(jitspec.scan)
        return call_after(0, looping, ones(3, 2), whole=False)()

    sweep(prepare)


def test_compiling_a_scan(monkeypatch):
    monkeypatch.setattr(loops, "WARMUP_CALLS", 1)
    function = looping(types.SimpleNamespace(gain=2))

    def check():
        assert function(ones(3, 2))[0].tolist() == [7, 7]
        assert "could not be compiled" not in str(jitspec.explain(jitspec.scan))

    def prepare():
        jitspec.clear(jitspec.scan)
        function(ones(3, 2))
        return lambda: function(ones(3, 2)), check

    sweep(prepare)


def test_looking_up_and_evicting():
    def prepare():
        fast = jitspec.jit(lambda x: x + 1, maxsize=2, warmup=0)
        fast(ones(1)), fast(ones(2))

        def action():
            for size in 1, 2, 3:
                assert fast(ones(size)).tolist() == [2] * size

        return action, action

    sweep(prepare)


def test_explaining():
    def prepare():
        fast = jitspec.jit(scaled(types.SimpleNamespace(gain=2)))
        fast(ones(2))

        def check():
            counted(fast, ones(2), expect="hit"), fast(ones(2))
            assert_native(fast)

        return lambda: str(jitspec.explain(fast, graph=True, guards=True, code=True)), check

    sweep(prepare)


def test_saving_and_loading(tmp_path):
    model = nn.Linear(2, 2).requires_grad_(False)
    fast, loaded = jitspec.jit(model), []
    fast(ones(2))

    def action():
        jitspec.save(fast, tmp_path)
        loaded.append(jitspec.load(tmp_path))  # freeing it is no part of loading

    sweep(lambda: (action, lambda: assert_same(jitspec.load(tmp_path)(ones(2)), model(ones(2)))))
    action()
    assert len(list(tmp_path.iterdir())) == 2


def test_disabling():
    def action():
        with jitspec.disable():
            pass

    def prepare():
        return action, lambda: counted(jitspec.jit(abs), 1, expect="miss")

    sweep(prepare, 0)


def test_a_recording_whose_interruption_the_call_catches_is_not_kept():
    state = types.SimpleNamespace(gain=2, caught=False)

    def function(x):
        try:
            return x.neg() * state.gain
        except (TimeoutError, KeyboardInterrupt):
            state.caught = True
            return x

    def action():
        fast(ones(2))
        if state.caught:
            raise kind

    for _ in range(2):
        fast = jitspec.jit(function)
        found = points(action)
    caught = 0
    for turn, point in enumerate(found[:: 3 if POINTS else 1]):
        fast, kind = jitspec.jit(function), KeyboardInterrupt if turn % 2 else TimeoutError
        for _ in range(2):  # a cause that shows twice is usually remembered
            state.caught = False
            place = interrupt(action, point, kind)
            if not state.caught:
                break
            caught += 1
            assert not entries(fast), place
    assert caught


def test_a_trace_hook_stays_through_an_interruption_in_ours():
    def prepare():
        fast = jitspec.jit(lambda x: x.neg())
        return lambda: fast(ones(2)), lambda: None

    coverage = pytest.importorskip("coverage")
    measure = coverage.Coverage(data_file=None, include="nothing")
    with measure.collect():
        found = points(prepare()[0])
        hook = sys.gettrace()
        for point in found[::10]:
            place = interrupt(prepare()[0], point, TimeoutError)
            assert sys.gettrace() is hook, place


# Kinds of handler


class Handlers:
    def __call__(self, number, frame):
        raise TimeoutError("late")

    def method(self, *args):
        raise TimeoutError("late")

    @staticmethod
    def with_extras(first, number, frame, last):
        raise TimeoutError("late")

    @staticmethod
    def once(number, frame):
        signal.signal(number, signal.SIG_IGN)
        del number, frame
        raise TimeoutError("late")


HANDLERS = {
    "object": Handlers(),
    "method": Handlers().method,
    "partial": functools.partial(Handlers.with_extras, 1, last=2),
    "replaces itself": Handlers.once,
}


@contextlib.contextmanager
def handled(handler):
    previous = signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("name", HANDLERS)
def test_any_kind_of_handler_interrupts_a_compile(name, monkeypatch):
    fast = jitspec.jit(lambda x: x + 1)
    fast(ones(2)), fast(ones(2))
    with monkeypatch.context() as patch, handled(HANDLERS[name]), pytest.raises(TimeoutError):
        patch.setattr("jitspec.compiler.compile_trace", lambda *_: signal.raise_signal(signal.SIGINT))
        fast(ones(2))
    fast(ones(2))
    assert_native(fast)


def test_an_exception_from_another_thread_is_an_interruption():
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    with pytest.raises(TimeoutError) as caught:
        send(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(TimeoutError))
    assert signals.is_interruption(caught.value)


def test_the_errors_of_a_custom_operator_are_not():
    @torch.library.custom_op("interruptions::fail", mutates_args=())
    def fail(x: torch.Tensor) -> torch.Tensor:
        raise TimeoutError

    for action in lambda: fail(ones(1)), lambda: next(iter(())), lambda: ones(2) + ones(3):
        with pytest.raises((TimeoutError, StopIteration, RuntimeError)) as caught:
            action()
        assert not signals.is_interruption(caught.value)


def test_what_a_handler_does_to_a_tensor_inside_the_trace_hook_is_not_replayed():
    total = torch.zeros(())

    def make():
        return functools.partial(jitspec.jit(lambda x: x * total + total), ones(()))

    def visit():
        if trace_hooks.ThreadState().suspended.value:
            total.add_(1)

    for point in points(make())[::10]:
        call = make()
        run_at(call, point, visit)
        before = total.item()
        assert call().item() == 2 * before == 2 * total.item()


def test_a_timeout_that_every_compile_overruns_stops_few_calls(monkeypatch):
    fast, timeouts = jitspec.jit(lambda x: x + 1), 0
    with monkeypatch.context() as patch, handled(Handlers()):
        patch.setattr("jitspec.compiler.compile_trace", lambda *_: signal.raise_signal(signal.SIGINT))
        for _ in range(200):
            try:
                fast(ones(2))
            except TimeoutError:
                timeouts += 1
    assert timeouts == 3
    for _ in range(200):
        assert_same(fast(ones(2)), ones(2) + 1)
    assert_native(fast)


def test_a_timeout_that_a_backward_compile_overruns_stops_few_passes(monkeypatch):
    fast, x, timeouts = jitspec.jit(torch.tanh, warmup=0), ones(3, requires_grad=True), 0
    fast(x)
    monkeypatch.setattr(
        "jitspec.autograd.compiled_part.Plan.compile", lambda *_: signal.raise_signal(signal.SIGINT)
    )
    with handled(Handlers()):
        for _ in range(100):
            try:  # the tangent of a sum is expanded, which needs another program
                assert_same(*[torch.autograd.grad(f(x).sum(), x) for f in (fast, torch.tanh)])
            except TimeoutError:
                timeouts += 1
    assert 0 < timeouts <= 3


def test_a_timeout_that_a_scans_compile_overruns_stops_few_calls(monkeypatch):
    monkeypatch.setattr(loops.ScanRunner, "_compile", lambda *_: signal.raise_signal(signal.SIGINT))
    timeouts = 0

    def step(total, x):
        return total + x, total

    with handled(Handlers()):
        for _ in range(100):
            try:
                assert jitspec.scan(step, ones(2), ones(8, 2))[0].tolist() == [9, 9]
            except TimeoutError:
                timeouts += 1
    assert 0 < timeouts <= 3


@contextlib.contextmanager
def ticking(handler):
    previous = signal.signal(signal.SIGALRM, handler)
    timer = signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, previous)


def counting(x):
    return x * sum(n for n in range(5000))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")
def test_a_sampling_profiler_does_not_spoil_a_recording():
    fast, samples = jitspec.jit(counting, strict=True), []
    with ticking(lambda number, frame: samples.append(os.path.basename(frame.f_code.co_filename))):
        fast(ones(2))
    count = len(samples)
    for _ in range(2):
        assert_same(counted(fast, ones(2), expect="hit"), counting(ones(2)))
    assert_native(fast)
    assert len(samples) == count > 0


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs setitimer")
def test_what_a_timer_does_to_a_tensor_is_not_replayed():
    fast, total = jitspec.jit(counting), torch.zeros(())
    with ticking(lambda number, frame: total.add_(1)):
        fast(ones(2))
    before = total.item()
    for _ in range(4):
        assert_same(fast(ones(2)), counting(ones(2)))
    assert total.item() == before


def test_no_helper_thread_starts_while_python_shuts_down(monkeypatch):
    monkeypatch.setattr(sys, "is_finalizing", lambda: True)
    assert signals.uninterrupted(threading.get_ident) == threading.get_ident()


def test_the_helper_thread_is_gone_once_its_work_is_done():
    before, interval = cpython.count_threads(), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(500):
            signals.uninterrupted(int)
            assert cpython.count_threads() <= before
    finally:
        sys.setswitchinterval(interval)
