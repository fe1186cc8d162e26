"""Timing by the median of interleaved rounds, so that drift in the machine hits everyone alike."""

import gc
import statistics
import time
from itertools import repeat

ROUNDS = 15
WARM_UP_CALLS = 5
MIN_ROUND_SECONDS = 0.002


def seconds_per_call(function, args=(), calls=1):
    if hasattr(function, "own_seconds_per_call"):  # It runs in another process, and is timed there.
        return function.own_seconds_per_call(calls)
    start = time.perf_counter()
    for _ in repeat(None, calls):
        function(*args)
    return (time.perf_counter() - start) / calls


def wait_for_idle_threads(nap=0.005, patience=0.5):
    """Sleep until no thread pool spins, since a spinning pool would take a core from the next runner."""
    for _ in range(round(patience / nap)):
        before = time.process_time()
        time.sleep(nap)
        if time.process_time() - before < nap / 10:
            return


def median_microseconds(runners, seconds=1.0, threaded=False):
    """Time `{name: (function, args)}` in about `seconds` altogether, and give µs per call by name."""
    if not runners:
        return {}
    round_seconds = max(seconds / ROUNDS / len(runners), MIN_ROUND_SECONDS)
    calls = {}
    for name, runner in runners.items():
        quickest = min(seconds_per_call(*runner) for _ in range(WARM_UP_CALLS))
        calls[name] = max(1, round(round_seconds / quickest))
    # Slow calls overrun their share of a round, so they get fewer rounds.
    rounds = ROUNDS if max(calls.values()) > 1 else ROUNDS // 2

    samples = {name: [] for name in runners}
    gc.collect()
    gc.freeze()  # The collector stays on, but does not walk what the compilers left behind.
    try:
        for _ in range(rounds):
            for name, runner in runners.items():
                if threaded:
                    wait_for_idle_threads()
                seconds_per_call(*runner)  # Wakes this runner's threads and refills the CPU's caches.
                samples[name].append(seconds_per_call(*runner, calls[name]))
    finally:
        gc.unfreeze()
    return {name: 1e6 * statistics.median(times) for name, times in samples.items()}
