"""Unmodified models from stable-baselines3 and transformers, against eager and torch.compile."""

import argparse
import importlib.util
import warnings

import torch

import jitspec
from bench import library_models as models
from bench.counters import only_hits_since
from bench.report import print_records, progress
from bench.timing import median_microseconds, seconds_per_call

WARM_UP_ROUNDS = 6
GENERATION_ROUNDS = 200
# The least speed-up over eager, and over torch.compile.
TARGETS = {
    models.policy_deterministic: (5, 2),
    models.policy_sampling: (5, 2),
    models.minilm: (1, 1),
    models.minilm_padded: (1, 1),
    models.llama_static_cache: (5, 2),
    models.gpt2_dynamic_cache: (2, None),
}


def check(drive, fast, module):
    """Run one round of each from the same seed, and return how many calls it has."""
    results = []
    for function in fast, module:
        torch.manual_seed(0)
        results.append(drive(function))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    return len(results[0])


def steady(module, drive, with_compile):
    functions = {"eager": module, "jitspec": jitspec.jit(module)}
    if with_compile:
        torch.compiler.reset()
        functions["compile"] = torch.compile(module)
    for function in functions.values():
        seconds_per_call(drive, (function,), WARM_UP_ROUNDS)
    calls, before = check(drive, functions["jitspec"], module), jitspec.stats(functions["jitspec"])
    times = median_microseconds({name: (drive, (function,)) for name, function in functions.items()}, 3)
    hits = only_hits_since(before, functions["jitspec"])
    return {name: time / calls for name, time in times.items()} | {"hits": hits}


def generation(module, drive):
    """The mean over one long generation, with the recordings at its start."""
    functions = {"eager": module, "jitspec": jitspec.jit(module)}
    totals = dict.fromkeys(functions, 0.0)
    for _ in range(GENERATION_ROUNDS):
        for name, function in functions.items():
            totals[name] += seconds_per_call(drive, (function,))
    before = jitspec.stats(functions["jitspec"])
    calls = GENERATION_ROUNDS * check(drive, functions["jitspec"], module)
    hits = only_hits_since(before, functions["jitspec"])
    return {name: 1e6 * total / calls for name, total in totals.items()} | {"hits": hits}


def measure(build, with_compile):
    module, drive = build()
    record = steady(module, drive, with_compile) if build in models.SETTLING else generation(module, drive)
    bounds, met = [], True
    for peer, least in zip(("eager", "compile"), TARGETS[build], strict=True):
        if peer in record:
            record[f"over {peer}"] = record[peer] / record["jitspec"]
            bounds.append(f"≥ {least:.2g}")
            met &= record[f"over {peer}"] >= least
    return record | {
        "name": build.__name__,
        "target": ", ".join(bounds),
        "verdict": "met" if met else "MISSED",
    }


def main():
    """Returns whether every model ended up served by hits alone."""
    parser = argparse.ArgumentParser(prog="python -m bench libraries", description=__doc__)
    parser.add_argument("-k", default="", metavar="NAME", help="only models whose name contains NAME")
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes minutes"
    )
    options = parser.parse_args()
    if not all(map(importlib.util.find_spec, ["stable_baselines3", "transformers"])):
        parser.error('install the models\' libraries first: pip install ".[libraries]"')
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    records = {}
    for build in TARGETS:
        if options.k in build.__name__:
            progress(f"libraries, {build.__name__}")
            with torch.no_grad():
                records[build] = measure(build, not options.no_compile)
    columns = {
        "name": "Model",
        "eager": "eager",
        "compile": "torch.compile",
        "jitspec": "jitspec",
        "hits": "Steady hits",
        "over eager": "Over eager",
        "over compile": "Over torch.compile",
        "target": "Target",
        "verdict": "Verdict",
    }
    print_records("Library models, µs per call", columns, records.values())
    return all(record["hits"] for record in records.values())
