"""An entry keeps no dead model's class, closure or tensors alive beyond a collection."""

import dataclasses
import gc
import weakref

import pytest
import torch
from checks import counted, entries
from torch import nn
from torch.nn.utils import parametrize

import jitspec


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
