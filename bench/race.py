"""Races jitspec against its peers."""

import getpass
import hashlib
import importlib.util
import itertools
import json
import logging
import os
import re
import sys
import tempfile
import time
import warnings
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from bench import answers, counters, limits, race_tables, targets, workloads
from bench.case import Case
from bench.peers import CONTESTANTS
from bench.report import progress
from bench.timing import median_microseconds, seconds_per_call

HITS_CHECKED = 3


@dataclass
class Result:
    """One workload's race. The dicts are keyed by contestant."""

    workload: str
    threads: int
    dtype: str
    microseconds: dict = field(default_factory=dict)
    first_seconds: dict = field(default_factory=dict)
    failures: dict = field(default_factory=dict)
    limit: float | None = None  # In µs.
    limited_by: str | None = None

    def speedup(self, peers):
        """How many times faster jitspec is than the best of `peers`, or None without a time for both."""
        times = [self.microseconds[peer] for peer in peers if peer in self.microseconds]
        return min(times) / self.microseconds["jitspec"] if times and "jitspec" in self.microseconds else None


class Entrant:
    """One set-up of one contestant, with its own copy of the model and inputs."""

    def __init__(self, name, setup, case):
        self.name, self.setup, self.case = name, setup, case
        self.contestant = CONTESTANTS[name]
        self.failure = None

    def build(self, folder):
        progress(
            f"  building {self.contestant.title}{', tuned' if self.setup is self.contestant.tuned else ''}"
        )
        start = time.perf_counter()
        self.forward, self.args = self.setup(self.case, folder)
        self.function = self.case.step(self.forward)
        for _ in range(self.contestant.first_calls):
            self.function(*self.args)
        self.first_seconds = time.perf_counter() - start

    def check(self):
        answers.check(self.case, self.function, self.args, self.contestant.writes_inputs)
        if self.name == "jitspec":
            with counters.expect(self.forward, "hits", HITS_CHECKED):
                seconds_per_call(self.function, self.args, HITS_CHECKED)

    def survives(self, stage, *args):
        """Run a stage, and keep the reason if it fails."""
        try:
            with redirect_stdout(sys.stderr):
                stage(*args)
        except Exception as error:
            first_line = re.sub(r"\x1b\[\d+m", "", str(error)).strip().partition("\n")[0]  # Without colours.
            self.failure = f"{type(error).__name__}: {first_line[:300]}"
            progress(f"  {self.contestant.title} failed: {self.failure}")
        return self.failure is None


def race(workload, threads, dtype, names, folder):
    torch.set_num_threads(threads)
    if "compile" in names:
        torch.compiler.reset()  # Workloads share classes, and so would share Dynamo's guards and limits.
    entrants = [
        Entrant(name, setup, Case.build(workload, dtype))
        for name in names
        for setup in CONTESTANTS[name].setups(workload)
    ]
    with entrants[0].case.grad_mode():
        built = [entrant for entrant in entrants if entrant.survives(entrant.build, folder)]
        progress("  timing")
        times = median_microseconds({e: (e.function, e.args) for e in built}, threaded=threads > 1)
        # Checked last, so that the answer comes from the tier that was timed.
        correct = [entrant for entrant in built if entrant.survives(entrant.check)]

    result = Result(workload, threads, dtype)
    for name in names:
        if own := [entrant for entrant in correct if entrant.name == name]:
            result.microseconds[name] = min(times[entrant] for entrant in own)
            result.first_seconds[name] = own[0].first_seconds  # A later set-up finds the caches warm.
    result.failures = {e.name: e.failure for e in entrants if e.name not in result.microseconds}
    if dtype == "float32":
        result.limit, result.limited_by = limits.limit(workload, threads)
    return result


def installed(name):
    contestant = CONTESTANTS[name]
    try:
        for module in contestant.imports:
            importlib.import_module(module)
        if name == "openvino" and not importlib.util.find_spec(name):  # Only its own process imports it.
            raise ModuleNotFoundError(name=name)
    except ModuleNotFoundError as error:
        if name == "jitspec":
            raise
        print(f"{contestant.title} is skipped: `{error.name}` is not installed.\n")
        return False
    return True


def buildable(names):
    if importlib.util.find_spec("transformers") or not workloads.VISION.keys() & names:
        return names
    print("The vision suite is skipped: `transformers` is not installed.\n")
    return [name for name in names if name not in workloads.VISION]


@contextmanager
def build_folder(reuse):
    """Where the peers keep what they build: a fresh folder, or one that lasts while the models do."""
    if not reuse:
        with tempfile.TemporaryDirectory(prefix="jitspec-bench-") as folder:
            yield Path(folder)
        return
    root = Path(tempfile.gettempdir(), f"jitspec-bench-{getpass.getuser()}")
    root.mkdir(mode=0o700, exist_ok=True)
    root.chmod(0o700)  # It holds code that will be loaded, and this fails on another user's folder.
    models = hashlib.sha256(Path(workloads.__file__).read_bytes()).hexdigest()[:12]
    folder = root / f"torch-{torch.__version__}-models-{models}"
    folder.mkdir(exist_ok=True)
    yield folder


def main(options):
    warnings.simplefilter("ignore")  # The peers' exporters warn at length about their own internals.
    logging.disable(logging.WARNING)
    os.environ["PJRT_NPROC"] = str(max(options.threads))  # JAX sizes its thread pool once, from this.
    results = []
    with build_folder(options.reuse) as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        wanted = {"jitspec", "eager", *options.peers}
        names = [name for name in CONTESTANTS if name in wanted and installed(name)]
        heats = list(itertools.product(options.dtype, options.threads, buildable(options.workloads)))
        for number, (dtype, threads, workload) in enumerate(heats, 1):
            progress(f"[{number}/{len(heats)}] {workload}, {dtype}, threads: {threads}")
            results.append(race(workload, threads, dtype, names, folder))
            if options.reuse or threads != options.threads[0]:  # The peers' caches were warm.
                results[-1].first_seconds.clear()
            if options.json:  # After each workload, so that a run that is cut short keeps what it has.
                options.json.write_text(json.dumps([asdict(result) for result in results], indent=2) + "\n")

    race_tables.print_results(results)
    targets.print_verdicts(targets.race_figures(results))
    return not any("jitspec" in result.failures for result in results)
