"""Which code the tracer watches, and what a recording leaves behind."""

import gc
import weakref

import pytest
import torch
from checks import counted

import jitspec


def scaler(**namespace):
    """A function that reads a global, in a module with these other globals."""
    exec("gain = 2\ndef scale(x, then=lambda x: x):\n    return then(x * gain)", namespace)
    return namespace["scale"], namespace


@pytest.mark.parametrize("name", ["model", "jitspec.trace.extra", "jitspec.cache.extra", "jitspec._extra"])
def test_a_module_is_watched_whatever_its_name(name):
    scale, namespace = scaler(__name__=name)
    fast, x = jitspec.jit(lambda x: scale(x)), torch.ones(())
    assert counted(fast, x, expect="miss") == counted(fast, x, expect="hit") == 2
    namespace["gain"] = 3
    assert counted(fast, x, expect="miss") == 3


def test_the_marker_exempts_a_module_but_not_what_it_calls():
    scale, namespace = scaler(__name__="model", __unwatched__=True)
    offsets = [1]
    fast, x = jitspec.jit(lambda x: scale(x, lambda y: y + offsets[0])), torch.ones(())
    assert counted(fast, x, expect="miss") == 3
    namespace["gain"] = 5
    assert counted(fast, x, expect="hit") == 3  # that read has no guard
    offsets[0] = 2
    assert counted(fast, x, expect="miss") == 7


@pytest.mark.parametrize("module", ["model", "jitspec.extra"])
def test_a_finalizer_is_judged_by_its_code_and_not_by_its_module(module):
    freed = []

    class Quiet:
        __module__ = module

        def __del__(self):
            """Nothing."""

    class Noisy:
        __module__ = module

        def __del__(self):
            freed.append(1)

    counted(jitspec.jit(lambda x: Quiet() and -x), torch.ones(()), expect="miss")
    counted(jitspec.jit(lambda x: Noisy() and -x), torch.ones(()), expect="fallback")


def _refused(x):
    return x * id([])


def _raises(x):
    raise ValueError(-x)


@pytest.mark.parametrize("function", [torch.neg, lambda x: x * x.item(), _refused, _raises])
def test_a_recording_frees_its_arguments_without_the_collector(function):
    fast, x = jitspec.jit(function), torch.ones(())
    reference = weakref.ref(x)
    gc.disable()
    try:
        try:
            fast(x)
        except ValueError:
            assert function is _raises
        del x
        assert reference() is None
    finally:
        gc.enable()
