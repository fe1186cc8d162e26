"""What a new process pays before it runs native code. jitspec is imported late here, to time that too."""

import sys
import tempfile
import time

import torch

from bench import counters, process, targets
from bench.case import Case
from bench.report import print_records, progress
from bench.targets import Figure
from bench.timing import seconds_per_call
from bench.workloads import LATENCY, lstm_loop

LOOP_STEPS = (50, 500)


def first_call(module, args):
    start = time.perf_counter()
    import jitspec

    import_seconds = time.perf_counter() - start
    before = process.held_mb()
    process.reset_peak()
    fast = jitspec.jit(module, warmup=0)
    with torch.no_grad():
        seconds = seconds_per_call(fast, args)
        megabytes = process.peak_mb() - before
        with counters.expect(fast, "hits"):
            fast(*args)
    dynamo = "torch._dynamo" in sys.modules
    return {"import": import_seconds, "seconds": seconds, "megabytes": megabytes, "dynamo": dynamo}


def start_workload(name):
    case = Case.build(name)
    return first_call(case.module, case.args)


def start_loop(steps):
    return first_call(*lstm_loop(steps))


def cold_and_warm(name):
    progress(f"start-up, {name}")
    cold = process.in_new_process(start_workload, name, JITSPEC_CACHE_DIR="")
    with tempfile.TemporaryDirectory(prefix="jitspec-bench-") as folder:
        process.in_new_process(start_workload, name, JITSPEC_CACHE_DIR=folder)
        warm = process.in_new_process(start_workload, name, JITSPEC_CACHE_DIR=folder)
    return {
        "workload": name,
        targets.IMPORT: min(cold["import"], warm["import"]),  # The first may have compiled bytecode.
        targets.COLD_START: cold["seconds"],
        targets.WARM_START: warm["seconds"],
        targets.DYNAMO: cold["dynamo"] or warm["dynamo"],
    }


def loop_cost(steps):
    progress(f"start-up, lstm_loop at {steps} steps")
    return {"steps": steps} | process.in_new_process(start_loop, steps, JITSPEC_CACHE_DIR="")


def main(options):
    starts = [cold_and_warm(name) for name in LATENCY]
    short, long = map(loop_cost, LOOP_STEPS)

    columns = {
        targets.IMPORT: "import jitspec",
        targets.COLD_START: "first call, no disk cache",
        targets.WARM_START: "first call, warm disk cache",
        targets.DYNAMO: "imports torch._dynamo",
    }
    print_records("Seconds in a new process, with warmup=0", {"workload": "Workload"} | columns, starts)
    loop_columns = {"steps": "Steps", "seconds": "seconds", "megabytes": "peak MB"}
    print_records("lstm_loop to native code, no disk cache", loop_columns, [short, long])

    figures = [Figure(name, start["workload"], float(start[name])) for start in starts for name in columns]
    figures.append(Figure(targets.LOOP_TIME, "lstm_loop", long["seconds"] / short["seconds"]))
    figures.append(Figure(targets.LOOP_MEMORY, "lstm_loop", long["megabytes"] / short["megabytes"]))
    targets.print_verdicts(figures)
    return True
