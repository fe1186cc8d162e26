"""Whole jobs beside eager, start-up included. Each contestant runs in a new process, with no disk cache.

A job is a function that takes `jit`, applies it to its model or training step, and returns `step(number)`.
The step makes its inputs from the number alone, and returns tensors. A family is a file of jobs, and a row of
`FAMILIES`.
"""

import argparse
import logging
import os
import tempfile
import warnings
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import geometric_mean

import jitspec
from bench import job_peers, size_jobs, step_jobs, targets, unsettled_jobs
from bench.job_timing import Timing, build, limit, time_job
from bench.process import in_new_process
from bench.report import print_records, print_table, progress


@dataclass(frozen=True)
class Peer:
    title: str
    figure: str  # the name of jitspec's speed-up over it in `targets`
    setups: tuple  # Each turns a job into its step. All run, and the fastest with right results counts.
    only: tuple | None = None  # the names of the jobs that it has a version of, if not all
    checked: bool = True  # False if it has weights and data of its own, so that results cannot be compared


@dataclass(frozen=True)
class Family:
    jobs: dict
    peers: dict  # by their names on the command line
    checked_steps: int | None = None  # None checks all. Where steps carry state, rounding errors add up.
    has_limit: bool = False
    least_seconds: dict = field(default_factory=dict)  # for jobs whose target is stated on a longer run


SIZE_PEERS = {
    "compile": Peer(
        "torch.compile", targets.OVER_DYNAMIC_COMPILE, (partial(job_peers.torch_compile, dynamic=True),)
    ),
    "onnx": Peer(
        "ONNX Runtime",
        targets.OVER_DYNAMIC_ONNX,
        (partial(job_peers.onnx_runtime, dynamo=True), partial(job_peers.onnx_runtime, dynamo=False)),
    ),
}
STEP_PEERS = {
    "jax": Peer("JAX", targets.OVER_JAX, (job_peers.jax_twin,), only=step_jobs.WITH_JAX_TWIN, checked=False),
    "compile": Peer(
        "torch.compile",
        targets.OVER_COMPILE,
        (partial(job_peers.torch_compile, options={"fallback_random": True}),),  # draws as eager does
    ),
}
FAMILIES = {
    "sizes": Family(size_jobs.JOBS, SIZE_PEERS, has_limit=True),
    "steps": Family(step_jobs.JOBS, STEP_PEERS, checked_steps=30),
    "unsettled": Family(unsettled_jobs.JOBS, {}, least_seconds={"whole_generate": 60}),
}


@dataclass
class Result:
    job: str
    own: Timing
    limit: float | None = None
    peers: dict = field(default_factory=dict)

    def share_of_limit(self):
        return targets.ratio(self.own.late, self.limit)

    def over(self, peer):
        return self.own.late / self.peers[peer].late if peer in self.peers else None


def quietly(function, *args):
    """The result, or why there is none. Not every exception can be sent to another process."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.dup2(2, 1)  # exporters print, and stdout is for the tables
    try:
        return function(*args), None
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        return None, f"{type(error).__name__}: {first_line:.120}"


def attempt(function, *args):
    with tempfile.TemporaryDirectory() as folder:
        environment = {"TORCHINDUCTOR_CACHE_DIR": folder, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return in_new_process(quietly, function, *args, **environment)


def measure(family, name, options, notes):
    """One job's result, or None if jitspec failed. Every failure adds to `notes`."""
    job, seconds = family.jobs[name], max(options.seconds, family.least_seconds.get(name, 0))

    def timed(contestant, checked=True):
        return attempt(time_job, job, contestant, seconds, family.checked_steps if checked else 0)

    progress(f"{name}, jitspec")
    own, error = timed(partial(build, jit=jitspec.jit))
    if error:
        notes.append(f"jitspec failed on {name}: {error}")
        return None
    result = Result(name, own)
    if family.has_limit and options.limit:
        progress(f"{name}, limit")
        result.limit, error = attempt(limit, job, options.seconds / 4)
        if error:
            notes.append(f"There is no limit for {name}: {error}")
    for key, peer in family.peers.items():
        if key in options.peers and (peer.only is None or name in peer.only):
            progress(f"{name}, {peer.title}")
            timings, errors = zip(*(timed(setup, peer.checked) for setup in peer.setups), strict=True)
            if any(timings):
                result.peers[peer] = max(filter(None, timings), key=lambda timing: timing.late)
            else:
                notes.append(f"{peer.title} failed on {name}: {'; '.join(dict.fromkeys(errors))}")
    return result


def print_own(title, results, notes):
    records = [
        {"job": result.job, "limit": result.limit, "share": result.share_of_limit()} | asdict(result.own)
        for result in results
    ]
    if len(records) > 1:
        complete = [key for key in ("whole", "late", "limit", "share") if all(r[key] for r in records)]
        means = {key: geometric_mean(record[key] for record in records) for key in complete}
        records.append({"job": "geometric mean"} | means)
    columns = {
        "job": "Job",
        "eager_microseconds": "Eager, µs per step",
        "whole": "Whole",
        "late": "Late",
        "hits": "Hits",
        "recordings": "Recordings",
        "stall": "Stall, s",
    }
    if any(result.limit for result in results):
        columns |= {"limit": "Limit", "share": "Late / limit"}
    print_records(f"Whole jobs, speed-up over eager: {title}", columns, records, notes)


def print_peer(title, peer, results):
    rows = [
        [result.job, timing.whole, timing.late, timing.stall, result.over(peer)]
        for result in results
        if (timing := result.peers.get(peer))
    ]
    if len(rows) > 1:
        _, whole, late, _, over = zip(*rows, strict=True)
        rows.append(
            ["geometric mean", geometric_mean(whole), geometric_mean(late), None, geometric_mean(over)]
        )
    if rows:
        header = ["Job", "Whole", "Late", "Stall, s", f"{peer.title} / jitspec, late"]
        print_table(f"{peer.title}, speed-up over eager: {title}", header, rows)


def figures(result):
    values = {
        targets.WHOLE: result.own.whole,
        targets.LATE: result.own.late,
        targets.HITS: result.own.hits,
        targets.OF_LIMIT: result.share_of_limit(),
    } | {peer.figure: result.over(peer) for peer in result.peers}
    return [targets.Figure(name, result.job, value) for name, value in values.items() if value is not None]


def parse():
    parser = argparse.ArgumentParser(prog="python -m bench jobs", description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("family", nargs="?", choices=FAMILIES, default="sizes")
    add("-k", default="", metavar="NAME", help="only jobs whose name contains NAME")
    add("--seconds", type=float, default=4, help="how long a job lasts in eager (default: 4)")
    peers = sorted({key for family in FAMILIES.values() for key in family.peers})
    add("--peers", nargs="*", choices=peers, help="default: all of the family's; give no name for none")
    add("--no-limit", dest="limit", action="store_false", help="leave out the run with repeating sizes")
    options = parser.parse_args()
    family = FAMILIES[options.family]
    names = family.jobs
    if options.peers is None:
        options.peers = family.peers
    if not set(options.peers) <= set(family.peers):
        parser.error(f"the peers of {options.family} are {' and '.join(family.peers) or 'none'}")
    options.jobs = [name for name in names if options.k in name]
    if not options.jobs:
        parser.error(f"-k matches none of {', '.join(names)}")
    return options


def main():
    """Returns whether jitspec gave eager's results on every job."""
    options, notes = parse(), []
    family = FAMILIES[options.family]
    results = [result for name in options.jobs if (result := measure(family, name, options, notes))]
    print_own(options.family, results, notes)
    for peer in family.peers.values():
        print_peer(options.family, peer, results)
    targets.print_verdicts(figure for result in results for figure in figures(result))
    return len(results) == len(options.jobs)
