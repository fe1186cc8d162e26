"""Peak memory of a hit against eager's, and whether memory grows over many hits."""

import jitspec
from bench import counters, process, targets
from bench.case import Case
from bench.report import print_table, progress
from bench.targets import Figure
from bench.timing import WARM_UP_CALLS, seconds_per_call
from bench.workloads import HEAVY, TRAINING
from jitspec.frontend.wrappers import caches_of

MANY_HITS = 1_000_000

# glibc then hands large blocks back as they are freed, so resident memory follows what is in use.
PROMPT_FREE = {"MALLOC_MMAP_THRESHOLD_": str(64 * 1024)}


def warmed_up(case, forward):
    step = case.step(forward)
    with case.grad_mode():
        seconds_per_call(step, case.args, WARM_UP_CALLS)
    return step


def pay_one_time_costs():
    """Load the compiler and the autograd engine, which cost a process the same for any model."""
    for name in "policy", "train_policy":
        case = Case.build(name)
        warmed_up(case, jitspec.jit(case.module))


def reused_mb(fast, case):
    """What is kept between calls but belongs to a call: scratch memory and gradients."""
    (entry,) = caches_of(fast)[0].entries
    scratch = max(program.scratch_bytes for program in (entry.native, *entry.native.backward))
    gradients = sum(p.grad.nbytes for p in case.module.parameters() if p.grad is not None)
    return (scratch + gradients) / 2**20


def footprint(name, jitted):
    """`(peak, entry)` in MB: what a call needs beyond the model and its inputs, and what the entry holds."""
    pay_one_time_costs()
    case = Case.build(name)
    baseline = process.held_mb()
    forward = jitspec.jit(case.module) if jitted else case.module
    step = warmed_up(case, forward)
    kept = process.held_mb() - baseline
    process.reset_peak()
    with case.grad_mode():
        step(*case.args)
        peak = process.peak_mb() - baseline
        if jitted:
            with counters.expect(forward, "hits"):
                step(*case.args)
    entry = kept - reused_mb(forward, case) if jitted else 0
    return peak - entry, entry


def growth(name):
    case = Case.build(name)
    fast = warmed_up(case, jitspec.jit(case.module))
    before = process.held_mb()
    with case.grad_mode(), counters.expect(fast, "hits", MANY_HITS):
        seconds_per_call(fast, case.args, MANY_HITS)
    return process.held_mb() - before


def main(options):
    rows, figures = [], []
    for name in HEAVY | TRAINING:
        progress(f"memory, {name}")
        eager_peak, _ = process.in_new_process(footprint, name, False, **PROMPT_FREE)
        peak, entry = process.in_new_process(footprint, name, True, **PROMPT_FREE)
        rows.append([name, *(round(mb, 1) for mb in (eager_peak, peak, entry))])
        figures.append(Figure(targets.EXTRA_MEMORY, name, peak - eager_peak))
    progress(f"memory, {MANY_HITS:,} hits of lstm_step")
    figures.append(Figure(targets.GROWTH, "lstm_step", process.in_new_process(growth, "lstm_step")))

    header = ["Workload", "Eager call", "Hit", "Entry"]
    note = "A call includes scratch memory and gradients. An entry is its trace, guards and machine code."
    print_table("Resident MB above the model and its inputs", header, rows, [note])
    targets.print_verdicts(figures)
    return True
