"""Times one job from its first step on. An eager copy takes turns with it, so that drift hits both alike."""

import statistics
import time
from dataclasses import dataclass

import torch

import jitspec
from bench.answers import WrongAnswer
from bench.case import leaves

TURN_SECONDS = 0.02
MIN_STEPS = 40
REPEATED_STEPS = 4


@dataclass(frozen=True)
class Timing:
    """A contestant on one job. "Late" is the last quarter of the steps."""

    eager_microseconds: float  # for one late step
    whole: float  # eager's time over the contestant's
    late: float  # the same for the late steps
    stall: float  # the most seconds by which one step took longer than in eager
    hits: float  # the share of the late jitted calls that were hits
    recordings: int


def unchanged(target):
    return target


def build(job, jit=unchanged):
    torch.manual_seed(0)
    return job(jit)


def run(step, numbers):
    """The results of some steps, and the seconds that each took."""
    results, times = [], []
    for number in numbers:
        torch.default_generator.manual_seed(number)
        start = time.perf_counter()
        results.append(step(number))
        times.append(time.perf_counter() - start)
    return results, times


def check(number, actual, expected):
    for got, want in zip(leaves(actual), leaves(expected), strict=True):
        alike = (got.shape, got.dtype) == (want.shape, want.dtype)
        if not (alike and torch.allclose(got, want, rtol=1e-3, atol=1e-4)):
            raise WrongAnswer(f"step {number} differs from eager")


def turns(eager, step, seconds, checked_steps=None):
    """Yield the times of both for a block of steps, until eager has spent `seconds`."""
    order, done, spent, block = [eager, step], 0, 0.0, 1
    while spent < seconds or done < MIN_STEPS:
        numbers = range(done, done + block)
        order.reverse()  # whoever goes second finds torch's kernels for a new shape ready
        runs = {each: run(each, numbers) for each in order}
        (expected, eager_times), (actual, times) = runs[eager], runs[step]
        for number, got, want in zip(numbers, actual, expected, strict=True):
            if checked_steps is None or number < checked_steps:
                check(number, got, want)
        yield eager_times, times
        done, spent = done + block, spent + sum(eager_times)
        block = max(1, min(4 * block, int(TURN_SECONDS / statistics.median(eager_times))))


def time_job(job, contestant, seconds, checked_steps):
    """`contestant(job)` gives the step that races eager's."""
    build(job)(0)  # lazy imports are nobody's cost
    eager_times, times = [], []
    counters = [jitspec.stats()]  # as they were when each step's block began, and at the end
    for eager_block, block in turns(build(job), contestant(job), seconds, checked_steps):
        eager_times += eager_block
        times += block
        counters += [counters[-1]] * (len(block) - 1) + [jitspec.stats()]

    late = len(times) // 4
    before, after = counters[-late - 1], counters[-1]
    hits = after.hits - before.hits
    others = after.misses - before.misses + after.fallbacks - before.fallbacks
    return Timing(
        eager_microseconds=1e6 * statistics.fmean(eager_times[-late:]),
        whole=sum(eager_times) / sum(times),
        late=sum(eager_times[-late:]) / sum(times[-late:]),
        stall=max(own - eagers for own, eagers in zip(times, eager_times, strict=True)),
        hits=hits / max(1, hits + others),
        recordings=after.misses,
    )


def limit(job, seconds):
    """The speed-up over eager when a few steps repeat, and each of their shapes has its own native entry."""

    def repeating(step):
        run(step, [*range(REPEATED_STEPS)] * 3)
        return lambda number: step(number % REPEATED_STEPS)

    specialising = jitspec.jit(dynamic=False, warmup=0, maxsize=999, strict=True)
    blocks = list(turns(repeating(build(job)), repeating(build(job, specialising)), seconds, MIN_STEPS))
    return sum(sum(eager_times) for eager_times, _ in blocks) / sum(sum(times) for _, times in blocks)
