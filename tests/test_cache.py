"""Eviction, lookup, the recording policy, and what the cache keeps alive."""

import contextlib
import gc
import os
import random
import types
import warnings
import weakref

import pytest
import torch
from checks import assert_same, counted, entries
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from torch import nn, ones, randn

import jitspec
from jitspec.cache.cache import UNORDERED_CALLS, Cache
from jitspec.cache.policy import MAX_OUTCOMES
from jitspec.frontend.wrappers import caches_of

pytestmark = pytest.mark.filterwarnings("ignore:jitspec")


def double(x):
    return x + x


def asks_the_system(x):
    os.getpid()
    return x + x


def events(fast):
    return [event for cache in caches_of(fast) for event in cache.history.counts]


@pytest.fixture
def lookups(monkeypatch):
    """One item for each call that the expected entry did not serve."""
    made, look_up = [], Cache._look_up
    monkeypatch.setattr(Cache, "_look_up", lambda *args: made.append(None) or look_up(*args))
    return made


# Eviction and lookup


def test_the_least_recently_used_entry_goes_first():
    fast = jitspec.jit(double, maxsize=2, backend="replay", dynamic=False)
    for size, path in [(1, "miss"), (2, "miss"), (1, "hit"), (3, "miss"), (1, "hit"), (2, "miss")]:
        counted(fast, ones(size), expect=path)
    assert jitspec.stats(fast) == (2, 4, 0, 2, 2)


def test_hits_that_skip_the_lookup_count_as_use():
    fast = jitspec.jit(double, maxsize=2, backend="replay", dynamic=False)
    for size in [1, 2] * 5 + [1, 3]:
        fast(ones(size))
    counted(fast, ones(1), expect="hit")


def test_clear_drops_entries_and_keeps_counting():
    fast = jitspec.jit(double)
    for _ in range(4):
        fast(ones(2))
    jitspec.clear(fast)
    assert jitspec.stats(fast) == (3, 1, 0, 0, 0)
    counted(fast, ones(2), expect="miss")


@pytest.mark.parametrize("count", [1, 10, 100])
def test_a_lookup_tries_one_entry_however_many_there_are(count):
    fast = jitspec.jit(double, backend="replay", dynamic=False, strict=True)
    inputs = [ones(n + 1) for n in range(count)]
    for x in inputs * 6:
        fast(x)
    assert jitspec.stats(fast).entries == count
    tried = []
    for entry in entries(fast):
        entry.run = lambda *call, run=entry.replay: tried.append(None) or run(*call)
    for x in random.Random(0).choices(inputs, k=200):
        tried.clear()
        counted(fast, x, expect="hit")
        assert len(tried) <= 2  # the expected one, then the right one


def test_calls_in_rotation_need_no_lookup(lookups):
    fast = jitspec.jit(double, backend="replay", dynamic=False, strict=True)
    inputs = [ones(n + 1) for n in range(10)]
    for x in inputs * 3:
        fast(x)
    lookups.clear()
    for x in inputs:
        counted(fast, x, expect="hit")
    assert not lookups


def in_no_order(function, inputs):
    fast = jitspec.jit(function, backend="replay", dynamic=False, warmup=0)
    for x in inputs * 3 + random.Random(0).choices(inputs, k=300):
        fast(x)
    return fast


def test_calls_in_no_order_try_only_their_own_entry_until_an_order_returns(lookups):
    inputs = [ones(n + 1) for n in range(10)]
    fast, tried = in_no_order(double, inputs), []
    for entry in entries(fast):
        entry.run = lambda *call, run=entry.run: tried.append(None) or run(*call)
    lookups.clear()
    for x in random.Random(1).choices(inputs, k=200):
        assert_same(counted(fast, x, expect="hit"), double(x))
    assert len(tried) == 200 and not lookups
    for x in inputs * (UNORDERED_CALLS // len(inputs)):
        fast(x)
    caches_of(fast)[0]._table.find = None
    for x in inputs:
        counted(fast, x, expect="hit")


def test_calls_in_no_order_still_check_guards_and_fall_back():
    gain = [2]

    def scaled(x):
        if x.ndim == 2:
            os.getppid()  # cannot be traced
        return x * gain[0]

    inputs = [ones(n + 1) for n in range(4)]
    fast = in_no_order(scaled, inputs)
    for x in [ones(2, 2)] * 3 + random.Random(1).choices(inputs, k=300) + [ones(2, 2)]:
        assert_same(fast(x), scaled(x))
    for x in random.Random(2).choices(inputs, k=300):
        fast(x)
    gain[0] = 3
    assert_same(counted(fast, inputs[0], expect="miss"), scaled(inputs[0]))


def test_many_instances_share_an_entry_and_differing_ones_are_told_apart():
    class Scale(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain, self.weight = gain, nn.Parameter(randn(2))

        @jitspec.jit
        def forward(self, x):
            return x * self.weight * self.gain

    for gain in [1, 2] * 4:
        model = Scale(gain)
        assert_same(model(ones(2)), model.weight * gain)
    assert jitspec.stats(Scale.forward)[:3] == (6, 2, 0)


def test_entries_go_native_by_call_counts():
    fast = jitspec.jit(double)
    tiers = []
    for _ in range(3):
        fast(ones(2))
        tiers.append(entries(fast)[-1].backend)
    assert tiers == ["replay", "replay", "native"]


# Calls that never settle


def test_ever_new_shapes_stop_being_recorded_and_hits_resume(lookups):
    fast = jitspec.jit(double, dynamic=False)
    for size in range(1, 5000):
        fast(ones(size))
    assert jitspec.stats(fast).misses == 6 and len(lookups) < 800
    for _ in range(500):
        fast(ones(7, 7))
    counted(fast, ones(7, 7), expect="hit")


def test_a_cache_that_grows_the_same_way_each_time_is_not_recorded_length_by_length():
    model = nn.Sequential(*[nn.Tanh() for _ in range(150)])

    @jitspec.jit(dynamic=False)
    def step(state, x):
        state.past = torch.cat([state.past, model(x)])

    for _ in range(5):
        state = types.SimpleNamespace(past=ones(1))
        for _ in range(20):
            step(state, ones(1))
    assert jitspec.stats(step).misses < 10


def test_a_step_counter_stays_right_and_bounded():
    state = types.SimpleNamespace(step=0, limit=2000)

    @jitspec.jit(dynamic=False)
    def step(x):
        state.step = min(state.step + 1, state.limit)
        return x * state.step

    assert [step(ones(())).item() for _ in range(2000)] == list(range(1, 2001))
    assert jitspec.stats(step).misses == 6 and len(events(step)) <= 64
    for _ in range(500):
        step(ones(()))
    counted(step, ones(()), expect="hit")


def test_a_function_that_always_falls_back_is_hardly_looked_up(lookups):
    fast = jitspec.jit(asks_the_system)
    with pytest.warns(RuntimeWarning, match="runs eagerly because it calls os.getpid") as caught:
        for _ in range(5000):
            fast(ones(2))
    assert len(caught) == 1 and len(lookups) < 500
    assert jitspec.stats(fast) == (0, 0, 5000, 0, 0)


def test_outcomes_of_a_value_are_bounded():
    fast = jitspec.jit(lambda x: x * list(range(50))[x], backend="replay")
    for n in range(50):
        assert fast(torch.tensor(n)) == n * n
    assert jitspec.stats(fast).entries == MAX_OUTCOMES


@pytest.mark.parametrize("first", [1, -1])
def test_an_untraceable_branch_does_not_hide_the_other(first):
    fast = jitspec.jit(lambda x: double(x) if x.sum() > 0 else asks_the_system(x))
    for sign in [first] * 3 + [-1] * 3 + [1] * 20:
        fast(ones(2) * sign)
    counted(fast, ones(2), expect="hit")
    counted(fast, -ones(2), expect="fallback")
    counted(fast, ones(2), expect="hit")


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_one_entry_serves_every_value_of_a_float(backend):
    def f(x, t, again):
        return (1 - t) * x + x / (t + 1) + (t - x) + again / x

    fast, x = jitspec.jit(f, backend=backend), randn(4)
    for step in range(30):
        t = step / 7
        assert_same(fast(x, t, t), f(x, t, t))
    counted(fast, x, t, t, expect="hit")
    assert jitspec.stats(fast).entries == 1
    assert backend == "replay" or not entries(fast)[-1].native.left_to_torch


def test_eager_calls_do_not_keep_a_float_from_varying():
    fast = jitspec.jit(lambda x, t, log: asks_the_system(x) if log else x * t)
    for step in range(30):
        fast(ones(2), step / 7, step % 2 == 0)
    counted(fast, ones(2), 9.5, False, expect="hit")


# Reasons


def test_a_miss_gives_the_path_both_values_and_the_line():
    config = types.SimpleNamespace(gain=2)

    def f(x):
        return x * config.gain

    fast = jitspec.jit(f)
    fast(ones(2))
    config.gain = 3
    fast(ones(2))
    event = events(fast)[-1]
    assert event.reason == "config.gain is 3, was 2" and event.advice
    assert event.place == (__file__, f.__code__.co_firstlineno + 1)


def test_strict_raises_where_a_call_would_run_eagerly():
    fast = jitspec.jit(asks_the_system, strict=True)
    for _ in range(200):
        with pytest.raises(jitspec.FallbackError, match=r"test_cache\.py:\d+.*os\.getpid"):
            fast(ones(2))


def test_strict_never_gives_up_on_recording():
    fast = jitspec.jit(double, strict=True, maxsize=4, dynamic=False)
    for size in range(200):
        fast(ones(size))
    assert jitspec.stats(fast) == (0, 200, 0, 196, 4)


def test_a_warning_is_issued_on_every_call_and_may_become_an_error():
    state = types.SimpleNamespace(before=None)

    @jitspec.jit
    def f(x):
        state.before = x
        warnings.warn("careful", stacklevel=1)
        return x.add_(1)

    with pytest.warns(UserWarning, match="careful") as caught:
        for _ in range(5):
            f(ones(2))
    assert len(caught) == 5 and jitspec.stats(f).hits == 4
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        f(x := ones(2))
    assert state.before is x and x.tolist() == [1, 1]


# What stays alive


@contextlib.contextmanager
def no_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, offset = nn.Linear(2, 2), randn(2)
        self.linear.register_forward_hook(lambda module, args, y: y + offset)
        self.act, self.offset = nn.Tanh().forward, offset

    def forward(self, x):
        self.last = self.act(self.linear(x))
        return self.last


@pytest.mark.parametrize("calls", [1, 2, 5])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "body", [lambda m, x: m(x), lambda m, x: asks_the_system(m(x))], ids=["hit", "eager"]
)
def test_modules_and_tensors_are_released_without_the_collector(body, grad, calls):
    fast = jitspec.jit(body)
    with no_collector(), torch.set_grad_enabled(grad):
        model, x = Hooked(), randn(2)
        for _ in range(calls):
            y = fast(model, x)
        held = [
            weakref.ref(obj) for obj in (model, model.linear.weight, model.offset, model.act.__self__, x, y)
        ]
        del model, x, y
        assert [reference() for reference in held] == [None] * len(held)


def test_a_jitted_module_is_released_with_its_entries():
    with no_collector(), torch.no_grad():
        fast = jitspec.jit(nn.Linear(2, 2))
        for size in [1, 2] * 5:
            fast(randn(size, 2))
        held = [weakref.ref(obj) for obj in (fast.weight, *entries(fast))]
        gc.collect()  # what compiling left behind
        del fast
        assert [reference() for reference in held] == [None] * 3


def test_a_class_with_a_jitted_method_is_collected():
    class Model(nn.Linear):
        @jitspec.jit
        def forward(self, x):
            return super().forward(x)

    for _ in range(4):
        Model(2, 2)(ones(2))
    reference = weakref.ref(Model)
    del Model
    gc.collect()
    gc.collect()
    assert reference() is None


def test_a_call_that_raises_keeps_nothing():
    fast = jitspec.jit(lambda x: x.view(7))
    with no_collector():
        reference = weakref.ref(x := ones(2))
        with contextlib.suppress(RuntimeError):
            fast(x)
        del x
        assert reference() is None


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_hits_and_records():
    fast = jitspec.jit(double, warmup=0)
    fast(ones(2))
    if (child := os.fork()) == 0:
        status = 1
        try:
            counted(fast, ones(2), expect="hit")
            counted(fast, ones(3), expect="miss")
            status = int(counted(fast, ones(3), expect="hit").tolist() != [2, 2, 2])
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


# Any order of events


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([0.5, -0.25]))
        self.register_buffer("total", torch.zeros(2))
        self.gain, self.shifts, self.h = 1.0, [0], torch.zeros(2)

    def forward(self, x):
        self.total += x.sum(0)
        y = x * self.weight * self.gain + sum(self.shifts) + self.h
        self.h = y.mean(0).tanh().detach()
        y = y + torch.rand(2) if self.training else y
        return y if x[0, 0] > 0 else -y


class CacheMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.eager, self.original, self.calls = Cell(), Cell(), 0
        self.fast = jitspec.jit(self.original, maxsize=3)

    @rule(rows=st.integers(1, 2), sign=st.sampled_from([1, -1]), grad=st.booleans(), times=st.integers(1, 4))
    def call(self, rows, sign, grad, times):
        for _ in range(times):
            self.calls += 1
            results = []
            for model in self.fast, self.eager:
                torch.default_generator.manual_seed(self.calls)
                with torch.set_grad_enabled(grad):
                    results.append((model(ones(rows, 2) * sign), model.h, model.total, torch.rand(1)))
            assert_same(*results)

    @rule(
        change=st.sampled_from(
            [
                lambda m: m.train(not m.training),
                lambda m: m.weight.data.neg_(),
                lambda m: setattr(m, "weight", nn.Parameter(m.weight.flip(0))),
                lambda m: setattr(m, "gain", m.gain * 0.75),
                lambda m: setattr(m, "total", m.total * 0),
                lambda m: m.shifts.append(1),
                lambda m: m.shifts.clear(),
                lambda m: m.weight.requires_grad_(not m.weight.requires_grad),
            ]
        )
    )
    def mutate(self, change):
        change(self.eager)
        change(self.original)

    @rule()
    def clear(self):
        jitspec.clear(self.fast)

    @invariant()
    def each_call_counts_once(self):
        stats = jitspec.stats(self.fast)
        assert sum(stats[:3]) == self.calls and stats.entries <= 3


TestCacheMachine = CacheMachine.TestCase
TestCacheMachine.settings = settings(
    max_examples=20, stateful_step_count=25, deadline=None, derandomize=True, database=None
)
