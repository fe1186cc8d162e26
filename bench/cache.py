"""What a hit, a miss and a fallback cost, as the arguments and the guarded state grow."""

import os
import random
import statistics
import warnings
from itertools import cycle

import torch
from torch import nn, randn

import jitspec
from bench import counters, targets
from bench.report import print_records, progress
from bench.timing import WARM_UP_CALLS, median_microseconds, seconds_per_call

MAXSIZE = 128
MISSES = 5
SETTLING_CALLS = 50_000  # lookups thin out as fallbacks go on
UNSETTLED_CALLS = 5000
RANDOM_CALLS = 5000  # so many that each spec is followed by many others


# Each scenario gives a function and the arguments that it is called with in rotation.


def tensors(count):
    return lambda xs: xs[0] + xs[-1], [([randn(8) for _ in range(count)],)]


def nesting_depth(depth):
    def innermost(tree):
        while isinstance(tree, tuple):
            tree = tree[0]
        return tree + tree

    tree = randn(8)
    for _ in range(depth):
        tree = (tree,)
    return innermost, [(tree,)]


def live_specs(count):
    return lambda x: x + x, [(randn(8 + extra),) for extra in range(count)]


def live_specs_in_random_order(count):
    """The next entry cannot be predicted, so each call is looked up by its `ArgumentSpec`."""
    function, calls = live_specs(count)
    return function, random.Random(0).choices(calls, k=RANDOM_CALLS)


def sizes_of_one_general_entry(count):
    """The same calls with `dynamic=True`. All other scenarios give each spec an entry."""
    return live_specs_in_random_order(count)


def modules(count):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(count))), [(randn(1, 8),)]


SCENARIOS = {
    tensors: (1, 10, 100, 1000),
    nesting_depth: (1, 10, 100),
    live_specs: (1, 10, 100),
    live_specs_in_random_order: (100,),
    sizes_of_one_general_entry: (100,),
    modules: (1, 10, 100),
}


def untraceable(function):
    def asks_the_system(*args):
        os.getppid()
        return function(*args)

    return asks_the_system


def rotating(function, calls):
    """A runner that goes round `calls`, after a warm-up on each."""
    for args in calls:
        seconds_per_call(function, args, WARM_UP_CALLS)
    upcoming = cycle(calls)
    return lambda: function(*next(upcoming)), ()


def miss_microseconds(function, args):
    fast = jitspec.jit(function, maxsize=MAXSIZE)
    times = []
    for _ in range(MISSES):
        jitspec.clear(fast)
        with counters.expect(fast, "misses"):
            times.append(seconds_per_call(fast, args))
    return 1e6 * statistics.median(times)


def costs(function, calls, dynamic):
    # `warmup=0` puts every entry on the same tier, so that rows differ only in their look-up.
    hitting = jitspec.jit(function, maxsize=MAXSIZE, warmup=0, dynamic=dynamic)
    falling_back = jitspec.jit(untraceable(function), maxsize=MAXSIZE)
    functions = {"eager": function, "hit": hitting, "fallback": falling_back}
    runners = {name: rotating(function, calls) for name, function in functions.items()}
    if not isinstance(function, nn.Module):
        seconds_per_call(*runners["fallback"], SETTLING_CALLS)
    times = median_microseconds(runners, seconds=0.3)
    for name, counter in ("hit", "hits"), ("fallback", "fallbacks"):
        with counters.expect(functions[name], counter, len(calls)):
            seconds_per_call(*runners[name], len(calls))
    return times | {"miss": miss_microseconds(function, calls[0])}


def never_settling():
    """The total time of calls that each bring a new string, which cannot become a variable."""
    model = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(32, 32), nn.Tanh())))

    def step(x, label):
        return model(x), label

    functions, x, totals = (step, jitspec.jit(step)), randn(8, 32), [0.0, 0.0]
    for number in range(UNSETTLED_CALLS):
        for index in (0, 1) if number % 2 else (1, 0):
            totals[index] += seconds_per_call(functions[index], (x, str(number)))
    assert not jitspec.stats(functions[1]).hits
    eager, jitted = (1e6 * total / UNSETTLED_CALLS for total in totals)
    return {"label": f"{UNSETTLED_CALLS:,} calls, no two alike", "eager": eager, "fallback": jitted}


def over_one_spec():
    """The time of a hit among 100 specs over that with one, in interleaved rounds."""
    scenarios = {
        "one": live_specs(1),
        targets.ROTATION: live_specs(100),
        targets.RANDOM_ORDER: live_specs_in_random_order(100),
    }
    runners = {}
    for name, (function, calls) in scenarios.items():
        fast = jitspec.jit(function, maxsize=MAXSIZE, warmup=0, dynamic=False)
        runners[name] = rotating(fast, calls)
        with counters.expect(fast, "hits", len(calls)):
            seconds_per_call(*runners[name], len(calls))
    times = median_microseconds(runners)
    one = times.pop("one")
    return [targets.Figure(name, "cache", microseconds / one) for name, microseconds in times.items()]


def main(options):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "jitspec: .* runs eagerly")
    records, notes = {}, []
    for scenario, sizes in SCENARIOS.items():
        for size in sizes:
            label = f"{scenario.__name__.replace('_', ' ')}: {size:,}"
            progress(f"cache costs, {label}")
            record = records[scenario, size] = {"label": label}
            try:
                with torch.no_grad():
                    record.update(costs(*scenario(size), dynamic=scenario is sizes_of_one_general_entry))
            except counters.WrongPath as error:
                notes.append(f"Failed on {label}: {error}")
    progress("cache costs, calls that never settle")
    with torch.no_grad():
        records[never_settling] = never_settling()
        figures = over_one_spec()

    columns = {"label": "Scenario", "eager": "eager", "hit": "hit", "miss": "miss", "fallback": "fallback"}
    print_records("Cache costs, µs per call", columns, records.values(), notes)
    targets.print_verdicts(figures)
    return not notes
