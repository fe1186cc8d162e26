"""`jitspec.defer` calls its function once, when the outermost jitted call ends, on every path."""

import contextlib
import dataclasses
import functools
import os
import threading

import pytest
import torch
from checks import assert_native

import jitspec
from jitspec import defer
from jitspec.runtime import deferred

pytestmark = pytest.mark.filterwarnings("ignore:.*runs eagerly")


@pytest.mark.parametrize("path", ["hit", "fallback", "disabled"])
def test_calls_come_last_and_in_order_with_the_values_of_their_time(path):
    events = []

    def note(name, *, values):
        os.getppid()
        events.append((name, values["x"][0].item(), values["number"]))

    @jitspec.jit
    def inner(x):
        defer(note, "inner", values={"x": [x], "number": x.item()})
        x.add_(1)

    @jitspec.jit
    def outer(x):
        if path == "fallback":
            os.getppid()
        inner(x)
        defer(note, "outer", values={"x": [x], "number": None})
        x.add_(1)
        events.append("end")

    with jitspec.disable() if path == "disabled" else contextlib.nullcontext():
        for i in range(200):  # enough for eager calls to skip their lookups
            outer(torch.tensor(float(i)))
            assert events == ["end", ("inner", i, i), ("outer", i + 1, None)]
            events.clear()
    assert not deferred.waiting and jitspec.stats(outer).hits == (199 if path == "hit" else 0)
    if path != "disabled":
        assert_native(outer if path == "hit" else inner, whole=False)


@dataclasses.dataclass(frozen=True)
class Link:
    value: torch.Tensor
    others: list


@pytest.mark.parametrize("path", ["plain", "made in the call", "from outside"])
def test_containers_that_contain_themselves_are_copied_with_their_cycles(path):
    seen, total = [], torch.zeros(())

    def make():
        items, table, link = [total], {"total": total}, Link(total, [])
        pair = total, []
        items.append(items)
        table["table"] = table
        pair[1].append(pair)
        link.others.extend([link, link])
        return items, table, pair, link

    outside = make()

    def function(x):
        defer(seen.append, outside if path == "from outside" else make())
        total.add_(x)

    call = function if path == "plain" else jitspec.jit(function)
    for i in range(4):
        call(torch.ones(()))
        items, table, pair, link = seen.pop()
        assert items[0] == table["total"] == pair[0] == link.value == i
        assert items[1] is items and table["table"] is table and pair[1][0] is pair
        assert link.others[0] is link.others[1] is link
    assert outside[0][0] is total and outside[0][1] is outside[0]


def test_a_cycle_without_tensors_is_passed_as_it_is_until_it_gets_one():
    seen, ring = [], []
    ring.append(ring)
    function = jitspec.jit(lambda x: defer(seen.append, [x, ring]))
    for _ in range(3):
        function(torch.ones(()))
        assert seen[-1][1] is ring
    assert jitspec.stats(function).hits == 2
    ring.append(torch.ones(()))
    function(torch.ones(()))
    assert seen[-1][1] is not ring and seen[-1][1][0] is seen[-1][1]


def test_outside_a_jitted_call_it_calls_at_once():
    seen = []
    defer(seen.append, torch.ones(1, requires_grad=True))
    assert seen == [1] and not seen[0].requires_grad
    with pytest.raises(TypeError, match="takes a function"):
        defer(3)


def test_closures_methods_and_partials_that_the_call_makes():
    seen, history = [], []

    @jitspec.jit
    def function(x):
        doubled = (2 * x).item()
        defer(lambda value, extra=1: seen.append(value + doubled + extra), x.item())
        defer(seen.append, doubled)
        defer(functools.partial(list.append, history), doubled)
        defer(list.append, history, -doubled)

    for i in range(6):
        function(torch.tensor(i))
        assert seen[-2:] == [3 * i + 1, 2 * i] and history[2 * i :] == [2 * i, -2 * i]
    assert jitspec.stats(function).hits == 5, str(jitspec.explain(function))


def test_a_call_that_raises_or_is_abandoned_defers_once():
    seen = []

    @jitspec.jit
    def function(x, index):
        defer(seen.append, index)
        return x[index] if x.sum() > 0 else -x[index]

    for i in range(8):
        function(torch.ones(9) * (-1) ** i, torch.tensor(i))
    with pytest.raises(IndexError):
        function(torch.ones(9), torch.tensor(9))
    assert seen == [*range(8), 9] and jitspec.stats(function).hits == 6


def test_an_error_in_one_function_reaches_the_caller_after_the_others_have_run():
    seen = []

    @jitspec.jit
    def function(x):
        defer(divmod, 1, 0)
        defer(seen.append, x)

    for i in range(5):
        with pytest.raises(ZeroDivisionError):
            function(torch.tensor(i))
    assert seen == [*range(5)] and jitspec.stats(function).hits == 4


def test_a_deferred_function_may_make_jitted_calls_that_defer():
    seen = []
    second = jitspec.jit(lambda x: defer(seen.append, x + 1))
    first = jitspec.jit(lambda x: defer(lambda x: seen.append(second(x)), x))
    for i in range(4):
        first(torch.tensor(i))
        assert seen[-2:] == [i + 1, None]


def test_each_step_of_a_scan_defers():
    seen = []

    def function(xs):
        jitspec.scan(lambda carry, x: (carry + x, defer(seen.append, carry)), torch.zeros(()), xs)
        return len(seen)

    for call, count in [(function, 3), (jitspec.jit(function), 0)] * 3:
        assert call(torch.ones(3)) == count and seen == [0, 1, 2]
        seen.clear()


def test_each_thread_has_its_own_calls():
    seen, barrier = [], threading.Barrier(2)

    @jitspec.jit
    def function(x):
        defer(lambda x: seen.append((x.item(), threading.current_thread().name)), x)
        barrier.wait(10)

    threads = [threading.Thread(target=function, args=(torch.tensor(i),), name=str(i)) for i in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(seen) == [(0, "0"), (1, "1")]
