"""The runner of whole jobs counts hits, and notices wrong results."""

from functools import partial

import pytest
import torch

import jitspec
from bench import job_peers, job_timing, size_jobs
from bench.answers import WrongAnswer


def test_a_job_whose_batch_changes_ends_in_hits():
    jitted = partial(job_timing.build, jit=jitspec.jit)
    timing = job_timing.time_job(size_jobs.batched_server, jitted, seconds=0, checked_steps=None)
    assert timing.hits >= 0.8  # a batch of one row needs an entry of its own


def test_a_contestant_with_wrong_results_is_not_timed():
    wrong = partial(job_timing.build, jit=lambda model: lambda x: model(x) + 0.01)
    with pytest.raises(WrongAnswer, match="step 0"):
        job_timing.time_job(size_jobs.batched_server, wrong, seconds=0, checked_steps=None)


def test_only_the_axes_that_change_are_exported_as_dynamic():
    calls = [(torch.ones(n, 4), torch.ones(2, 3 * n)) for n in (2, 5)]
    assert list(job_peers.dynamic_axes(calls)) == [[0], [1]]


def test_a_contestant_with_data_of_its_own_is_timed_unchecked():
    other = partial(job_timing.build, jit=lambda model: lambda x: model(x) + 0.01)
    assert job_timing.time_job(size_jobs.batched_server, other, seconds=0, checked_steps=0).late > 0
