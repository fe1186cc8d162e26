"""A jitted module also serves the calls that its other methods make to its submodules."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from checks import assert_native, assert_same
from torch import nn

import jitspec

X = torch.linspace(-1, 1, 8).view(2, 4)


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder, self.head = block(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(x)

    def decode(self, z):
        return self.head(self.decoder(z))

    def get_decoder(self):
        return self.decoder


def test_a_method_reaches_native_hits_with_eagers_gradients():
    model = Autoencoder()
    fast = jitspec.jit(model)
    for _ in range(4):
        results = [each.decode(X) for each in (fast, model)]
        assert_same(*results)
        assert_same(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in results))
    assert jitspec.stats(fast) == jitspec.Stats(hits=3, misses=1, entries=1)
    assert_native(fast)
    assert "Autoencoder.decoder" in str(jitspec.explain(fast))
    jitspec.clear(fast)
    assert jitspec.stats(fast).entries == 0


def test_the_submodule_keeps_its_identity():
    model = Autoencoder()
    fast = jitspec.jit(model)
    fast.decode(X)
    assert fast.decoder is fast.get_decoder() is model.decoder
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)):
        assert_same(twin.decode(X), model.decode(X))


def test_a_new_submodule_or_hook_is_seen_and_the_old_one_is_freed():
    model, seen = Autoencoder(), []
    fast = jitspec.jit(model)
    for _ in range(3):
        fast.decode(X)
    old, model.decoder = weakref.ref(model.decoder), block()
    gc.collect()
    assert old() is None
    assert_same(fast.decode(X), model.decode(X))
    model.decoder.register_forward_hook(lambda module, args, output: seen.append(module))
    fast.decode(X)
    assert seen == [model.decoder]


def test_inside_a_jitted_function_it_is_inlined():
    fast = jitspec.jit(Autoencoder())
    outer = jitspec.jit(lambda z: fast.decode(z), strict=True)
    for _ in range(3):
        outer(X)
        fast.decoder = block()
        assert_same(outer(X), fast.head(fast.decoder.forward(X)))
    assert jitspec.stats(outer)[:2] == (5, 1) and not any(jitspec.stats(fast))


def test_strict_and_precision_are_about_forward_alone():
    model = Autoencoder()
    model.decoder.register_forward_hook(lambda module, args, output: output.data_ptr() and None)
    fast = jitspec.jit(model, strict=True, precision=jitspec.Precision(torch.bfloat16))
    assert torch.equal(fast.decode(X), model.decode(X))


@torch.no_grad()
def test_a_saved_program_is_forward_alone(tmp_path):
    fast = jitspec.jit(Autoencoder())
    fast.decode(X)
    with pytest.raises(jitspec.ProgramError):
        jitspec.save(fast, tmp_path / "none")
    fast(X)
    jitspec.save(fast, tmp_path / "forward")
    assert_same(jitspec.load(tmp_path / "forward")(X), fast(X))
