"""The tables of a race."""

from itertools import groupby
from statistics import geometric_mean

from bench.peers import CONTESTANTS, RANKED_PEERS
from bench.report import print_table
from bench.workloads import SUITES


def heat(result):
    suite = next(name for name, workloads in SUITES.items() if result.workload in workloads)
    return f"{suite}, {result.dtype}, {result.threads} thread{'s' if result.threads > 1 else ''}"


def print_results(results):
    for title, group in groupby(results, heat):
        group = list(group)
        names = [name for name in CONTESTANTS if any(name in r.microseconds | r.failures for r in group)]
        print_steady_times(title, names, group)
        if any(result.first_seconds for result in group):
            print_first_results(title, names, group)


def header(names):
    return ["Workload", *(CONTESTANTS[name].title for name in names)]


def row(result, figures, names):
    return [result.workload, *("failed" if name in result.failures else figures.get(name) for name in names)]


def print_steady_times(title, names, results):
    rows = [
        [*row(r, r.microseconds, names), r.speedup(["eager"]), r.speedup(RANKED_PEERS), r.limit, r.limited_by]
        for r in results
    ]
    if len(rows) > 1:
        _, *columns = zip(*rows, strict=True)
        means = [geometric_mean(c) if all(isinstance(x, float) for x in c) else None for c in columns]
        rows.append(["geometric mean", *means])
    notes = [
        f"{CONTESTANTS[name].title} failed on {result.workload}: {reason}"
        for result in results
        for name, reason in result.failures.items()
    ]
    if "jax" in names:
        notes.append("JAX runs a rewrite of the model, and does not count as the best peer.")
    notes.append("The limit counts products and one pass over memory, at the rates measured in this run.")
    summary = ["eager / jitspec", "best peer / jitspec", "Limit", "Set by"]
    print_table(f"µs per call: {title}", [*header(names), *summary], rows, notes)


def print_first_results(title, names, results):
    notes = [
        "jitspec's time covers three calls, by which it is native. Its disk cache is off.",
        "A peer with a tuned set-up is timed here in its default one.",
        "OpenVINO's time includes starting its process, and not an export that ONNX Runtime has paid for.",
        "Imports are not counted. A contestant's other start-up costs fall on the run's first workload.",
    ]
    rows = [row(result, result.first_seconds, names) for result in results]
    print_table(f"Seconds to the first result: {title}", header(names), rows, notes)
