"""An entry keeps no dead model's class, closure or tensors alive beyond a collection."""

import _thread
import dataclasses
import functools
import gc
import operator
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import counted, entries
from torch import nn
from torch.nn.utils import parametrize

import jitspec
from jitspec.cache import orphans
from jitspec.host.lock import lock


def class_from_a_factory(table):
    class Model(nn.Module):
        def forward(self, x):
            return x + table[0]

    return Model()


def class_attribute(table):
    class Model(nn.Module):
        weights = table

        def __call__(self, x):
            return super().__call__(x)

        def forward(self, x):
            return x + self.weights[0]

    return Model()


def in_a_cycle(table):
    model = class_from_a_factory(table)
    model.callback = model.extra_repr
    gc.collect()  # it is no longer young
    return model


def jitted_method(table):
    class Model(nn.Module):
        @jitspec.jit
        def forward(self, x):
            return x + table[0] * super().extra_repr().count("")

    model = Model()
    model(torch.ones(2))
    return model


def parametrized(table):
    class Shift(nn.Module):
        def forward(self, weight):
            return weight + table[0]

    return parametrize.register_parametrization(nn.Linear(2, 2), "weight", Shift())


def custom_function(table):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * table[0]

        @staticmethod
        def backward(ctx, grad):
            return grad * table[0]

    return lambda x: Scale.apply(x)


def result_class(table):
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor
        source = table

    return lambda x: Result(x + 1)


def executed(table):
    namespace = {"table": table}
    exec("def f(x): return x + table[0]", namespace)
    return namespace["f"]


def untraceable(table):
    class Model(nn.Module):
        def forward(self, x):
            return x + table.data_ptr() * 0

    return Model()


@pytest.mark.parametrize(("calls", "requires_grad"), [(1, False), (3, False), (4, True)])
@pytest.mark.parametrize(
    "build",
    [
        class_from_a_factory,
        class_attribute,
        in_a_cycle,
        jitted_method,
        parametrized,
        custom_function,
        result_class,
        executed,
        untraceable,
    ],
)
def test_dead_models_are_freed_and_a_live_one_keeps_its_entry(build, requires_grad, calls):
    evaluate, tables = jitspec.jit(lambda model, x: model(x)), []
    x = torch.ones(2, requires_grad=requires_grad)
    for _ in range(3):
        table = torch.ones(3)
        tables.append(weakref.ref(table))
        model = build(table)
        for _ in range(calls):
            evaluate(model, x)
    del table
    latest = entries(evaluate)[-1:]
    gc.collect()
    assert [table() is not None for table in tables] == [False, False, True]
    assert entries(evaluate) == latest
    del model, latest
    gc.collect()
    assert tables[-1]() is None


class Patched(nn.Module):
    pass


def test_replaced_method():
    def patch(table):
        Patched.forward = lambda self, x: x + table[0]
        return weakref.ref(table)

    fast, x = jitspec.jit(Patched()), torch.ones(2)
    first = patch(torch.ones(3))
    for _ in range(4):
        fast(x)
    patch(torch.ones(3))
    fast(x)
    gc.collect()
    assert first() is None
    counted(fast, x, expect="hit")


@pytest.fixture
def doubtful():
    """A live model that each full collection has to look into."""
    evaluate, model = jitspec.jit(lambda model, x: model(x)), class_from_a_factory(torch.ones(3))
    evaluate(model, torch.ones(2))
    yield evaluate


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs a spare signal")
@pytest.mark.parametrize("moment", ["before a young collection", "before a full one", "during the search"])
def test_exception_from_a_handler_outlives_the_collection(moment, doubtful, monkeypatch):
    error = TimeoutError("late")

    def handler(number, frame):
        raise error

    trip = functools.partial(_thread.interrupt_main, signal.SIGUSR1)
    steps = [trip, functools.partial(gc.collect, 0 if "young" in moment else 2)]
    if moment == "during the search":
        monkeypatch.setattr(orphans, "_dead", steps.pop(0))
    previous, callbacks = signal.signal(signal.SIGUSR1, handler), gc.callbacks[:]
    # Hypothesis has a callback too, in which the handler would run and its exception be lost.
    gc.callbacks[:] = [
        callback for callback in callbacks if "hypothesis" not in getattr(callback, "__module__", "")
    ]
    try:
        with pytest.raises(TimeoutError) as caught:
            list(map(operator.call, steps))  # no Python code runs in between
    finally:
        gc.callbacks[:] = callbacks
        signal.signal(signal.SIGUSR1, previous)
    assert caught.value is error and not lock._is_owned()


def test_exception_from_another_thread_outlives_the_collection(doubtful, monkeypatch):
    def interrupt():
        raise SystemExit

    monkeypatch.setattr(orphans, "_dead", interrupt)
    with ThreadPoolExecutor(1) as pool:
        assert type(pool.submit(gc.collect).exception()) is SystemExit


def test_heap_is_not_searched_for_ever(doubtful, monkeypatch):
    for _ in range(orphans.MAX_SEARCHES):
        gc.collect()
    scans = []
    monkeypatch.setattr(orphans, "_scan", lambda *args: scans.append(args) or [])
    gc.collect()
    assert not scans


def test_scan_leaves_an_unfinished_tuple_alone():
    held = []

    def items():
        yield []
        held.extend(orphans._scan(gc.get_objects))

    assert tuple(items()) == ([],)
    held.clear()
