"""A target spends on recording, compiling and lookups only what it has earned."""

import random

import pytest
import torch
from checks import assert_native, assert_same, counted, entries
from torch import nn, ones

import jitspec
from bench import unsettled_jobs
from jitspec.cache import budget
from jitspec.frontend.wrappers import caches_of

pytestmark = pytest.mark.filterwarnings("ignore:jitspec")
NET = nn.Sequential(*(nn.Tanh() for _ in range(6)))


def labelled(x, label):
    return NET(x) * len(label)


def large(x, label):
    """One recording takes more than half of the opening balance."""
    for _ in range(16_000):
        pass
    return x * len(label)


def run_job(job, steps):
    made = []
    step = job(lambda target: made.append(jitspec.jit(target)) or made[0])
    for number in range(steps):
        step(number)
    return made[0]


@pytest.mark.parametrize(("function", "recordings"), [(labelled, 6), (large, 2)])
def test_the_allowance_is_six_recordings_and_fewer_if_they_are_large(function, recordings):
    fast = jitspec.jit(function)
    for number in range(100):
        fast(ones(2), str(number))
    assert jitspec.stats(fast).misses == recordings


def test_a_first_entry_is_compiled_on_its_third_call_whatever_the_balance(monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 0)
    fast = jitspec.jit(labelled)
    for _ in range(3):
        fast(ones(2), "a")
    assert_native(fast)


def test_hits_pay_for_further_entries(monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 0)
    monkeypatch.setattr(budget, "MAX_ALLOWANCE", 0)
    fast, x = jitspec.jit(labelled), ones(2)
    for label in "abc":
        fast(x, label)
    counted(fast, x, "c", expect="fallback")
    for _ in range(3000):
        fast(x, "a")
    for _ in range(4):
        fast(x, "c")
    assert_same(counted(fast, x, "c", expect="hit"), labelled(x, "c"))
    assert_native(fast)


def test_a_branch_that_switches_for_good_is_recorded_once_that_would_have_paid(monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 0)
    monkeypatch.setattr(budget, "FREE_ENTRIES", 1)

    def scheduled(x):
        for _ in range(8):
            x = NET(x)
        return x * 2 if x.sum() > 0 else x

    fast = jitspec.jit(scheduled)
    for _ in range(20):
        fast(ones(2))
    for _ in range(1000):
        result = fast(-ones(2))
    assert_same(result, scheduled(-ones(2)))
    assert jitspec.stats(fast).misses == 2 and 50 < jitspec.stats(fast).fallbacks < 600


def test_savings_are_not_spent_on_calls_that_never_repeat():
    fast, x = jitspec.jit(labelled), ones(2)
    for number in range(10_000):
        fast(x, "usual" if number % 10 else str(number))
    assert jitspec.stats(fast).misses == 6 and jitspec.stats(fast).hits == 8999


@pytest.mark.parametrize("job", [unsettled_jobs.many_tenants, unsettled_jobs.growing_history])
def test_calls_that_repeat_now_and_then_get_few_entries(job):
    assert jitspec.stats(run_job(job, 2000)).misses <= 15


def test_abandoned_hits_become_rare(monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 0)  # so no recording comes late, and renews the credit
    fast = run_job(unsettled_jobs.many_branches, 500)
    (cache,), lookups = caches_of(fast), []
    monkeypatch.setattr(
        cache._table, "find", lambda *call, find=cache._table.find: lookups.append(0) or find(*call)
    )
    for x in torch.randn(2000, 1, 24):
        fast(x)
    assert len(lookups) < 20
    assert sum(count for event, count in cache.history.counts.items() if event.kind == "fallback") == (
        jitspec.stats(fast).fallbacks
    )


def test_calls_that_settle_late_still_become_native():
    fast, x = jitspec.jit(labelled), ones(2)
    for number in range(2000):
        fast(x, str(number))
    for _ in range(500):
        fast(x, "settled")
    counted(fast, x, "settled", expect="hit")
    assert_native(fast)


@pytest.mark.parametrize("options", [{"warmup": 0}, {"strict": True}, {"dynamic": True}])
def test_options_override_the_rule(options):
    fast, labels = jitspec.jit(labelled, **options), [str(number) for number in range(12)]
    for label in labels:
        counted(fast, ones(2), label, expect="miss")
    for label in labels * 2:
        counted(fast, ones(2), label, expect="hit")
    assert all(entry.native for entry in entries(fast))


def test_an_override_ends_once_the_entries_no_longer_fit():
    fast = jitspec.jit(labelled, warmup=0, maxsize=8)
    for number in range(200):
        fast(ones(2), str(number))
    assert jitspec.stats(fast).misses == 8


def test_every_run_decides_alike():
    def paths():
        fast, choices = jitspec.jit(labelled), random.Random(0)
        for _ in range(1500):
            fast(ones(2), str(choices.randrange(30)))
        return jitspec.stats(fast), [entry.backend for entry in entries(fast)]

    assert paths() == paths()


def test_general_entries_that_hit_use_up_no_allowance(monkeypatch):
    monkeypatch.setattr(budget, "OPENING_BALANCE", 0)
    fast = jitspec.jit(lambda xs: [x + x for x in xs], backend="replay")
    lengths = [2] * 8
    fast([ones(length) for length in lengths])
    for position in range(8):
        for length, expect in ((3 + position, "miss"), (20 + position, "hit")):
            lengths[position] = length
            counted(fast, list(map(ones, lengths)), expect=expect)


def test_the_first_compile_waits_while_hits_are_rare():
    fast, x = jitspec.jit(labelled), ones(2)
    for number in range(200):
        fast(x, str(number) if number % 50 else "rare")
    assert jitspec.stats(fast).hits == 3 and not any(entry.native for entry in entries(fast))
    for _ in range(60):
        fast(x, "rare")
    assert any(entry.native for entry in entries(fast))
