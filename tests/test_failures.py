"""When jitspec itself fails or cannot watch a call, the call still works, and `explain` gives the reason."""

import io
import pdb
import subprocess
import sys
import types

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from torch import ones

import jitspec
from jitspec.cache.entry import MANY_GUARDS
from jitspec.trace import watcher

pytestmark = pytest.mark.filterwarnings("ignore:jitspec")


def explained(target):
    return " ".join(str(jitspec.explain(target, graph=True, guards=True, code=True)).split())


def break_it(monkeypatch, name, kind=RuntimeError):
    """Returns a list that grows each time that the broken function is called."""
    calls = []

    def fail(*args, **kwargs):
        calls.append(name)
        raise kind("out of order")

    monkeypatch.setattr(name, fail)
    return calls


def cell(x):
    return x.tanh() * x


@pytest.mark.parametrize("kind", [RuntimeError, RecursionError, MemoryError])
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("jitspec.core.passes.optimise", "replay"),
        ("jitspec.backends.replay.compile_trace", "eager"),
        ("jitspec.compiler.compile_trace", "replay"),
    ],
)
def test_a_failed_build_is_paid_for_once(monkeypatch, name, backend, kind):
    calls, fast = break_it(monkeypatch, name, kind), jitspec.jit(cell)
    for _ in range(30):
        assert_same(fast(ones(2)), cell(ones(2)))
    assert f"Entry 1: {backend}" in explained(fast) and "out of order" in explained(fast)
    assert len(calls) == 1


def test_an_entry_with_many_guards_still_runs_if_it_cannot_be_optimised(monkeypatch):
    terms = list(range(MANY_GUARDS))

    def scaled(x):
        total = 0
        for index in range(len(terms) * 10):  # a replay saves this, so the entry is predicted
            total += terms[index % len(terms)]
        return x * total

    break_it(monkeypatch, "jitspec.core.passes.optimise")
    fast = jitspec.jit(scaled)
    for x in [ones(2), ones(2, 2)] * 4:
        assert_same(fast(x), scaled(x))
    assert jitspec.stats(fast).hits == 6


def test_guards_that_cannot_be_built_are_read_one_by_one(monkeypatch):
    break_it(monkeypatch, "jitspec.backends.replay.compile_trace")
    calls, fast = break_it(monkeypatch, "jitspec.backends.replay.compile_guards"), jitspec.jit(cell)
    for _ in range(10):
        assert_same(fast(ones(2)), cell(ones(2)))
    assert len(calls) == 1
    counted(fast, ones(3), expect="miss")


@pytest.mark.parametrize(
    "name",
    [
        "jitspec.core.spec.flatten",
        "jitspec.cache.cache.miss_event",
        "jitspec.cache.cache.Entry",
        "jitspec.trace.recording.build_trace",
        "jitspec.trace.state.identities.distinct_paths",
    ],
)
def test_a_failure_around_a_recording_runs_the_call_once(monkeypatch, name):
    break_it(monkeypatch, name, MemoryError)
    fast, total = jitspec.jit(lambda total: total.add_(1)), torch.zeros(())
    for count in range(1, 6):
        assert counted(fast, total, expect="fallback").item() == count
    assert "out of order" in explained(fast)


def loop(xs):
    return jitspec.scan(lambda h, x: ((h + x).tanh(), h), torch.zeros(2), xs)[0]


@pytest.mark.parametrize("is_jitted", [False, True])
@pytest.mark.parametrize(
    "name",
    ["compiler.loops.CompiledLoop", "autograd.scan.DifferentiableLoop", "compiler.loops.ScanRunner.__init__"],
)
def test_a_scan_that_fails_to_build(monkeypatch, name, is_jitted):
    jitspec.clear(jitspec.scan)
    calls = break_it(monkeypatch, f"jitspec.{name}")
    function, xs = (
        jitspec.jit(loop) if is_jitted else loop,
        ones(2, 2, requires_grad="DifferentiableLoop" in name),
    )
    for _ in range(20):
        assert_same(function(xs), (xs[0].tanh() + xs[1]).tanh())
    text = explained(jitspec.scan)
    assert "out of order" in text and ": native" not in text and len(calls) <= 4
    if is_jitted and "__init__" not in name:
        assert "out of order" in explained(function)
    jitspec.clear(jitspec.scan)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_without_executable_memory():
    script = """
import ctypes, torch, jitspec
PR_SET_MDWE = 65
if ctypes.CDLL(None).prctl(PR_SET_MDWE, 1, 0, 0, 0) == 0:
    fast = jitspec.jit(lambda x: x + 1)
    for _ in range(5):
        assert fast(torch.ones(())) == 2
        assert jitspec.scan(lambda h, x: (h + x, h), torch.zeros(()), torch.ones(3))[0] == 3
    assert all("executable" in str(jitspec.explain(target)) for target in (fast, jitspec.scan))
"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Limits


def test_the_limit_on_instructions_ends_a_recording_in_the_middle_of_a_loop(monkeypatch):
    def function(x):
        for _ in range(100_000):
            pass
        return x

    monkeypatch.setattr(watcher, "MAX_STEPS", 1000)
    fast = jitspec.jit(function)
    fast(ones(2)), fast(ones(2))
    assert "more than 1,000 Python instructions" in explained(fast)
    assert entries(fast)[0].counts.instructions < 2000


def test_a_call_close_to_the_recursion_limit():
    def descend(depth, bottom):
        return descend(depth - 1, bottom) if depth else bottom()

    def room():
        try:
            return room() + 1
        except RecursionError:
            return 0

    for spare in range(25, 130, 7):
        fast = jitspec.jit(lambda x: descend(100, lambda: x + 1))
        for _ in range(4):
            assert descend(room() - 100 - spare, lambda fast=fast: fast(ones(()))) == 2
        fast = jitspec.jit(cell)
        for _ in range(4):
            assert descend(room() - spare, lambda fast=fast: fast(torch.zeros(()))) == 0


# Debuggers


def scaled(x):
    scale, shifts = 2, [0]
    x = x * scale
    return x + shifts[-1]


@pytest.mark.parametrize("command", ["!scale = 100", "!shifts.append(5)", "!x.mul_(3)", "jump {last}"])
def test_what_is_done_at_a_debuggers_prompt_affects_one_call(command):
    def debugged(function):
        line = scaled.__code__.co_firstlineno + 2
        script = io.StringIO(f"break {line}\nc\n{command.format(last=line + 1)}\nc\n")
        debugger = pdb.Pdb(stdin=script, stdout=io.StringIO(), nosigint=True, readrc=False)
        previous = sys.gettrace()
        try:
            return debugger.runcall(lambda: function(ones(1)))
        finally:
            debugger.clear_all_breaks()
            sys.settrace(previous)

    fast = jitspec.jit(scaled)
    assert debugged(fast) == debugged(scaled) != 2
    for path in "miss", "hit", "hit":
        assert counted(fast, ones(1), expect=path) == 2
    assert_native(fast)


def test_a_call_from_a_trace_function_is_not_recorded():
    state, previous = types.SimpleNamespace(gain=2), sys.getprofile()
    fast = jitspec.jit(lambda x: x * state.gain)
    sys.setprofile(lambda *_: fast(ones(())))
    for _ in range(3):
        len(())
    sys.setprofile(previous)
    assert not entries(fast) and "trace function" in explained(fast)
    assert counted(fast, ones(()), expect="miss") == 2
    state.gain = 3
    assert fast(ones(())) == 3


def test_a_scan_inside_a_custom_operator_leaves_the_recording_alone():
    @torch.library.custom_op("failures::loop", mutates_args=())
    def custom(xs: torch.Tensor) -> torch.Tensor:
        return loop(xs).clone()

    fast = jitspec.jit(lambda xs: custom(xs) + 1)
    for _ in range(5):
        xs = torch.randn(3, 2)
        assert_same(fast(xs), loop(xs) + 1)
        assert torch._C._len_torch_dispatch_stack() == 0
