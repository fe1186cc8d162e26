"""Where a jitted call is known to differ from eager, worst first. Each test shows the difference.

`docs/guards.md` lists the same. When one of these fails because it has been mended, remove it from both.
"""

import gc
import sys
import types
import warnings
import weakref

import pytest
import torch
from torch import nn, ones

import jitspec


def warmed(target, *args):
    fast = jitspec.jit(target)
    for _ in range(4):
        fast(*args)
    return fast


def training(function, *inputs):
    fast = jitspec.jit(function, warmup=0)
    fast(*inputs)
    return fast(*inputs)


def test_create_graph_reads_the_inputs_again():
    x, bias = ones((), requires_grad=True), ones(())
    out = training(lambda x, bias: (x + bias).sin(), x, bias)
    bias.data.zero_()
    assert torch.autograd.grad(out, x, create_graph=True)[0] == x.cos()  # eager has cos(2)


def test_a_partial_backward_pass_checks_every_saved_tensor():
    x, first, second = (ones((), requires_grad=True) for _ in range(3))
    out = training(lambda x, first, second: (x * first).sin() * second, x, first, second)
    first.detach().mul_(2)
    with pytest.raises(RuntimeError, match="inplace operation"):
        torch.autograd.grad(out, second)


def test_a_custom_operator_runs_twice_when_a_hit_is_abandoned_after_it():
    calls = []

    @torch.library.custom_op("differences::count", mutates_args=())
    def count(x: torch.Tensor) -> torch.Tensor:
        calls.append(None)  # an effect that its schema does not declare
        return x.clone()

    fast = warmed(lambda x: x if count(x) > 0 else -x, ones(()))
    calls.clear()
    fast(-ones(()))
    assert len(calls) == 2


def test_another_thread_or_a_custom_operator_sees_writes_to_python_state_only_at_the_end():
    state = types.SimpleNamespace(gain=1)

    @torch.library.custom_op("differences::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        return x * state.gain

    def f(x):
        state.gain = 2
        y = scale(x)
        state.gain = 1
        return y

    assert (f(ones(())), warmed(f, ones(()))(ones(()))) == (2, 1)


def test_a_hit_runs_no_python_for_a_debugger_or_coverage_to_see():
    def f(x):
        return -x

    fast, frames, previous = warmed(f, ones(2)), [], sys.gettrace()
    sys.settrace(lambda frame, event, arg: frames.append(frame.f_code))
    fast(ones(2))
    sys.settrace(previous)
    assert f.__code__ not in frames


def test_a_warning_from_the_c_code_around_an_operator_is_not_repeated():
    with pytest.warns(UserWarning, match="copy construct"):
        torch.set_warn_always(True)
        try:
            fast = warmed(lambda x: torch.tensor(x), ones(2))
            with warnings.catch_warnings(action="error"):
                fast(ones(2))
        finally:
            torch.set_warn_always(False)


def test_an_entry_keeps_the_classes_that_it_saw_and_what_they_hold():
    fast = jitspec.jit(lambda model, x: model(x))
    model = nn.Linear(2, 2)
    model.__class__ = type("OfItsOwn", (nn.Linear,), {"owner": [model]})
    fast(model, ones(2))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is not None
    jitspec.clear(fast)
    gc.collect()
    assert reference() is None


def test_equal_items_of_a_constant_tuple_are_not_told_apart_by_identity():
    first, second = (int(text) for text in ["1000", "1000"])
    holder = types.SimpleNamespace(pair=(first, first))
    fast = warmed(lambda: holder.pair[0] is holder.pair[1])
    holder.pair = first, second
    assert fast() is True
