"""Runs every case twice from the same seeds: eagerly, and with jitspec on each back end."""

import importlib
import pkgutil
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from checks import assert_native, entries

import jitspec

from . import kit
from .kit import Raised, Record

pytestmark = pytest.mark.filterwarnings("ignore")


def cases():
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        if not module.name.startswith("test_"):
            for name, case in vars(importlib.import_module(f"{__package__}.{module.name}")).items():
                if hasattr(case, "expectation"):
                    yield pytest.param(case, id=f"{module.name}.{name}")


def observe(case, jit):
    torch.manual_seed(20)
    random.seed(20)
    np.random.seed(20)
    kit.last_calls.clear()
    seen = case(jit)
    streams = [torch.randint(2**31, ()).item(), random.random(), float(np.random.rand())]
    modes = [torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_default_dtype()]
    return kit.snap([seen, streams, modes])


def compare(got, want, path="observation"):
    assert type(got) is type(want), f"{path}: {got!r}, but eager gives {want!r}"
    if isinstance(want, Record):
        assert got.kind == want.kind, path
        compare(got.content, want.content, path)
    elif isinstance(want, list):
        assert len(got) == len(want), path
        for index, pair in enumerate(zip(got, want, strict=True)):
            compare(*pair, f"{path}[{index}]")
    elif isinstance(want, torch.Tensor):
        if got.dtype != want.dtype or not torch.equal(got, want):
            torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text: f"{path}: {text}")
    elif isinstance(want, Raised):
        assert got.name == want.name, f"{path}: {got.message}"
    else:
        assert repr(got) == repr(want), path  # tells 0.0 from -0.0, and equates NaNs


@pytest.mark.parametrize("backend", ["auto", "replay"])
@pytest.mark.parametrize("case", list(cases()))
def test_case(case, backend):
    want = observe(case, kit.eager)
    hits, jitted = jitspec.stats().hits, []

    def jit(target):
        jitted.append(jitspec.jit(target, backend=backend))
        return jitted[-1]

    compare(observe(case, jit), want)
    if case.expectation == "mostly_hits":
        for fast in jitted:
            stats = jitspec.stats(fast)
            assert stats.hits > stats.misses + stats.fallbacks
            if backend == "auto":
                assert_native(fast, whole=False)
                assert any(entry.native.groups and not entry.native.left_to_torch for entry in entries(fast))
    if case.expectation == "must_hit":
        assert jitspec.stats().hits > hits
        # Each round follows a perturbation, and hits must have resumed by its end.
        for index, (before, after) in enumerate(kit.last_calls):
            assert (after.misses, after.fallbacks) == (before.misses, before.fallbacks), f"round {index}"
