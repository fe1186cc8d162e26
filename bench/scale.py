"""Whole training steps at scale: a model of 10 million parameters, and a run of 100,000 steps."""

import argparse
import statistics

import torch
import torch.nn.functional as F

import jitspec
from bench import counters, process, targets
from bench.job_timing import build, check, run, unchanged
from bench.memory import PROMPT_FREE
from bench.report import print_table, progress
from bench.step_jobs import mlp, mlp_adamw
from bench.targets import Figure

WIDTH, BATCH, CLASSES = 2048, 32, 10
WARM_UP_STEPS, TIMED_STEPS, MANY_STEPS = 10, 30, 100_000
PAST_THE_TURN = 21_000  # The cosine schedule takes a new branch after 20,000 steps, which adds an entry.

RIVAL = "eager, fused=True"
CONTESTANTS = {  # whether the step is jitted, and AdamW's `fused`
    "eager": (False, None),
    RIVAL: (False, True),
    "jitspec": (True, None),
    "jitspec, fused=True": (True, True),
}


def classifier(jitted, fused, width=WIDTH):
    torch.manual_seed(0)
    model = mlp(width // 2, width, width, width, CLASSES)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=fused)
    jit = jitspec.jit if jitted else unchanged

    @jit
    def train_step(x, y):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return lambda number: train_step(torch.randn(BATCH, width // 2), torch.randint(CLASSES, (BATCH,)))


def later_steps(step, jitted, count):
    with counters.expect(None, "hits", count if jitted else 0):
        return run(step, range(WARM_UP_STEPS, WARM_UP_STEPS + count))


def speed(jitted, fused):
    """The median ms of a step, and the losses."""
    step = classifier(jitted, fused)
    run(step, range(WARM_UP_STEPS))
    losses, times = later_steps(step, jitted, TIMED_STEPS)
    return 1e3 * statistics.median(times), [loss.item() for loss in losses]


def peaks(jitted, fused):
    """The peak MB of the later steps and of the first, above the memory held before there was a model."""
    # Loading the compiler and the autograd engine costs a process the same for any model.
    run(classifier(jitted, fused, width=64), range(WARM_UP_STEPS))
    baseline = process.held_mb()
    process.reset_peak()
    step = classifier(jitted, fused)
    run(step, range(WARM_UP_STEPS))
    first = process.peak_mb() - baseline
    process.held_mb()  # returns what the compiler has freed
    process.reset_peak()
    later_steps(step, jitted, 3)
    return process.peak_mb() - baseline, first


def growth():
    step = build(mlp_adamw, jitspec.jit)
    for number in range(PAST_THE_TURN):
        step(number)
    before = process.held_mb()
    with counters.expect(None, "hits", MANY_STEPS):
        for number in range(MANY_STEPS):
            step(number)
    return process.held_mb() - before


def main():
    argparse.ArgumentParser(prog="python -m bench scale", description=__doc__).parse_args()
    milliseconds, losses, later, first = {}, {}, {}, {}
    for name, setup in CONTESTANTS.items():
        progress(f"large step, {name}")
        milliseconds[name], losses[name] = process.in_new_process(speed, *setup)
        for number, pair in enumerate(zip(losses[name], losses["eager"], strict=True), WARM_UP_STEPS):
            check(number, *map(torch.tensor, pair))
        later[name], first[name] = process.in_new_process(peaks, *setup, **PROMPT_FREE)
    header = ["Step", "ms per step", "Peak MB, later steps", "Peak MB, first steps"]
    rows = [[name, milliseconds[name], later[name], first[name]] for name in CONTESTANTS]
    print_table("A step of AdamW on 10.5 million parameters", header, rows)

    progress(f"memory, {MANY_STEPS:,} steps of mlp_adamw")
    figures = [Figure(targets.STEP_GROWTH, "mlp_adamw", process.in_new_process(growth))]
    for name in targets.LARGE_STEPS:
        figures.append(Figure(targets.OVER_FUSED, name, milliseconds[RIVAL] / milliseconds[name]))
        figures.append(Figure(targets.ABOVE_FUSED, name, later[name] - later[RIVAL]))
    targets.print_verdicts(figures)
