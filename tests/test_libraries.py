"""Unmodified library models equal eager and reach steady hits. Needs the `libraries` extra."""

import pytest
import torch
from checks import assert_same, counted, entries

import jitspec
from bench import library_models as models

pytest.importorskip("stable_baselines3")
pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:jitspec")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def compare_rounds(drive, fast, module, count):
    for seed in range(count):
        torch.manual_seed(seed)
        got = drive(fast)
        torch.manual_seed(seed)
        assert_same(got, drive(module), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("build", models.SETTLING)
def test_a_model_equals_eager_and_reaches_steady_hits(build):
    try:
        module, drive = build()
    except OSError as error:
        pytest.skip(f"the weights cannot be downloaded: {error}")
    fast = jitspec.jit(module)
    compare_rounds(drive, fast, module, 4)
    before = jitspec.stats(fast)
    compare_rounds(drive, fast, module, 1)
    assert jitspec.stats(fast)[1:] == before[1:]
    assert {entry.backend for entry in entries(fast)} == {"native"}


def test_a_policy_keeps_its_distribution_and_rejects_nan(monkeypatch):
    # Any use of torch.compile turns validation off for the whole process.
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    policy, drive = models.policy_sampling()
    fast, observation = jitspec.jit(policy), torch.randn(1, 17)
    drive(fast)
    counted(fast, observation, deterministic=False, expect="hit")
    stored = policy.action_dist.distribution
    assert type(stored) is torch.distributions.Normal
    assert_same(stored.mean, policy.get_distribution(observation).distribution.mean)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        fast(observation * torch.nan, deterministic=False)
    counted(fast, observation, deterministic=False, expect="hit")


def test_a_growing_cache_equals_eager_from_native_hits():
    module, drive = models.gpt2_dynamic_cache()
    fast = jitspec.jit(module)
    compare_rounds(drive, fast, module, 8)
    stats = jitspec.stats(fast)
    assert stats.misses <= 4 and stats.fallbacks == 0 and entries(fast)[-1].native
