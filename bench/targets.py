"""The targets that jitspec is held to, and the verdict on each that a run can judge."""

from dataclasses import dataclass
from itertools import product
from statistics import geometric_mean

from bench.peers import CONTESTANTS, DEFAULT_PEERS, RANKED_PEERS
from bench.report import cell, print_table
from bench.size_jobs import JOBS as SIZE_JOBS
from bench.step_jobs import JOBS as STEP_JOBS
from bench.step_jobs import WITH_JAX_TWIN
from bench.unsettled_jobs import JOBS as UNSETTLED_JOBS
from bench.workloads import HEAVY, LATENCY, LONG_TAIL, SUITES, TRAINING, VISION

OVER_EAGER = "speed-up over eager"
OVER_BEST = "speed-up over the best peer"
OVER_DEFAULT = "speed-up over the best default peer"
OVER_COMPILERS = "speed-up over the best default compiler"
RIVALS = {
    OVER_EAGER: ("eager",),
    OVER_BEST: RANKED_PEERS,
    OVER_DEFAULT: DEFAULT_PEERS,
    OVER_COMPILERS: tuple(peer for peer in DEFAULT_PEERS if peer != "eager"),
}
OVER_FLOAT32 = "speed-up over float32"
OVER_TORCH = "speed-up over torch's layer"
OVER_KERNEL = "speed-up over torch's kernel"
OVER_JAX = "speed-up over JAX"
THREAD_COST = "time over that of one thread"
READY = "seconds to native code"
READY_VS_ONNX = "time to native code over ONNX Runtime's"
IMPORT = "seconds to import jitspec after torch"
COLD_START = "seconds for the first call, no disk cache"
WARM_START = "seconds for the first call, warm disk cache"
DYNAMO = "imports of torch._dynamo"
LOOP_TIME = "time to native code, 500 steps over 50"
LOOP_MEMORY = "memory to native code, 500 steps over 50"
ROTATION = "time of a hit, 100 live specs in a cycle over 1"
RANDOM_ORDER = "time of a hit, 100 live specs in random order over 1"
EXTRA_MEMORY = "peak MB above eager's"
GROWTH = "MB gained over a million hits"
WHOLE = "speed-up over eager, whole job"
LATE = "speed-up over eager, last quarter"
HITS = "share of hits, last quarter"
OF_LIMIT = "share of the speed-up with repeating sizes"
OVER_DYNAMIC_COMPILE = "speed-up over torch.compile(dynamic=True)"
OVER_DYNAMIC_ONNX = "speed-up over ONNX Runtime with dynamic axes"
OF_BANDWIDTH = "share of the memory bandwidth while decoding"
OVER_COMPILE = "speed-up over torch.compile"
OVER_FUSED = "speed-up over eager with fused=True"
ABOVE_FUSED = "peak MB above eager's with fused=True"
STEP_GROWTH = "MB gained over 100,000 steps"

# "No higher" and "constant" need a margin for what the measurement cannot resolve.
MEMORY_NOISE_MB = 1
ROTATION_NOISE = 1.25
NO_SLOWER = 0.97
LEARNING_TIMESTEPS = 20_000  # of stable-baselines3's PPO and SAC
LARGE_STEPS = ("jitspec", "jitspec, fused=True")
LAYER_BOUNDS = {
    "small, inference": 3,
    "small, training": 2,
    "large, inference": NO_SLOWER,
    "large, training": NO_SLOWER,
}


@dataclass(frozen=True)
class Figure:
    """One measured number. `absent` names the peers that it should have been measured against."""

    name: str
    workload: str
    value: float
    threads: int = 1
    dtype: str = "float32"
    absent: tuple = ()


@dataclass(frozen=True)
class Target:
    """A bound on a figure for each of the workloads, or with `mean` on their geometric mean.

    With None for the workloads, it holds for all that have the figure.
    """

    figure: str
    workloads: object
    at_least: float | None = None
    at_most: float | None = None
    mean: bool = False
    threads: tuple = (1,)
    dtypes: tuple = ("float32",)


TARGETS = [
    Target(OVER_DEFAULT, ["lstm_step"], at_least=2),
    Target(OVER_DEFAULT, ["policy"], at_least=1),
    Target(OVER_COMPILERS, ["hit"], at_least=2),
    Target(OVER_BEST, LATENCY, at_least=5, mean=True),
    Target(OVER_BEST, LATENCY, at_least=2),
    Target(OVER_BEST, LONG_TAIL, at_least=5, mean=True),
    Target(OVER_BEST, LONG_TAIL, at_least=2.5),
    Target(OVER_BEST, VISION, at_least=1.2, mean=True),
    Target(OVER_BEST, VISION, at_least=1),
    Target(READY, VISION, at_most=1),
    Target(THREAD_COST, LATENCY, at_most=1.1, threads=(2,)),
    Target(OVER_BEST, HEAVY, at_least=1.3, mean=True, threads=(1, 2)),
    Target(OVER_BEST, HEAVY, at_least=1, threads=(1, 2)),
    Target(OVER_EAGER, HEAVY, at_least=1, threads=(1, 2)),
    Target(OVER_BEST, TRAINING, at_least=3, mean=True),
    Target(OVER_BEST, TRAINING, at_least=1.5),
    *(
        Target(OVER_TORCH, [f"{kind}, {case}"], at_least=bound)
        for kind in ("GRU", "LSTM")
        for case, bound in LAYER_BOUNDS.items()
    ),
    Target(OVER_KERNEL, None, at_least=NO_SLOWER, dtypes=("float32", "float64", "bfloat16", "int64")),
    Target(OVER_JAX, ["scan"], at_least=1.5),
    Target(OVER_EAGER, LATENCY, at_least=4, mean=True, dtypes=("float16", "bfloat16", "float64")),
    Target(OVER_FLOAT32, ["lstm_wide"], at_least=1.5, dtypes=("bfloat16",)),
    Target(READY_VS_ONNX, LATENCY, at_most=0.5),
    Target(READY_VS_ONNX, HEAVY, at_most=0.5),
    Target(READY, TRAINING, at_most=3),
    Target(IMPORT, ["lstm_step"], at_most=0.1),
    Target(DYNAMO, ["lstm_step"], at_most=0),
    Target(COLD_START, ["lstm_step"], at_most=0.3),
    Target(WARM_START, ["lstm_step"], at_most=0.1),
    Target(WARM_START, ["encoder"], at_most=0.15),
    Target(LOOP_TIME, ["lstm_loop"], at_most=10),
    Target(LOOP_MEMORY, ["lstm_loop"], at_most=10),
    Target(ROTATION, ["cache"], at_most=ROTATION_NOISE),
    Target(RANDOM_ORDER, ["cache"], at_most=2),
    Target(EXTRA_MEMORY, HEAVY, at_most=MEMORY_NOISE_MB),
    Target(EXTRA_MEMORY, TRAINING, at_most=MEMORY_NOISE_MB),
    Target(GROWTH, ["lstm_step"], at_most=MEMORY_NOISE_MB),
    Target(LATE, SIZE_JOBS, at_least=3, mean=True),
    Target(LATE, SIZE_JOBS, at_least=1.5),
    Target(WHOLE, SIZE_JOBS, at_least=2, mean=True),
    Target(WHOLE, SIZE_JOBS, at_least=1),
    Target(HITS, SIZE_JOBS, at_least=0.95),
    Target(OF_LIMIT, SIZE_JOBS, at_least=0.75),
    Target(OVER_DYNAMIC_COMPILE, SIZE_JOBS, at_least=1),
    Target(OVER_DYNAMIC_ONNX, SIZE_JOBS, at_least=0.8),
    Target(OVER_DYNAMIC_ONNX, ["minilm_sentences"], at_least=1),
    Target(OF_BANDWIDTH, ["distilgpt2"], at_least=0.8),
    Target(LATE, STEP_JOBS, at_least=15, mean=True),
    Target(LATE, STEP_JOBS, at_least=6),
    Target(WHOLE, STEP_JOBS, at_least=4, mean=True),
    Target(HITS, STEP_JOBS, at_least=0.95),
    Target(OVER_JAX, WITH_JAX_TWIN, at_least=3, mean=True),
    Target(OVER_JAX, WITH_JAX_TWIN, at_least=1.5),
    Target(OVER_COMPILE, STEP_JOBS, at_least=1),
    Target(WHOLE, UNSETTLED_JOBS, at_least=0.9),
    Target(OVER_FUSED, LARGE_STEPS, at_least=NO_SLOWER),
    Target(ABOVE_FUSED, LARGE_STEPS, at_most=MEMORY_NOISE_MB),
    Target(WHOLE, ["PPO"], at_least=3),
    Target(WHOLE, ["SAC"], at_least=2),
    Target(STEP_GROWTH, ["mlp_adamw"], at_most=MEMORY_NOISE_MB),
]
GROUPS = SUITES | {
    "sizes": SIZE_JOBS,
    "steps": STEP_JOBS,
    "unsettled": UNSETTLED_JOBS,
    "steps with a JAX twin": WITH_JAX_TWIN,
    "large step": LARGE_STEPS,
}


def ratio(numerator, denominator):
    return numerator / denominator if numerator and denominator else None


def race_figures(results):
    steady = {(r.workload, r.threads, r.dtype): r.microseconds.get("jitspec") for r in results}
    for result in results:
        workload, threads, dtype = result.workload, result.threads, result.dtype
        own, ready = steady[workload, threads, dtype], result.first_seconds.get("jitspec")
        values = {name: result.speedup(peers) for name, peers in RIVALS.items()} | {
            OVER_FLOAT32: ratio(steady.get((workload, threads, "float32")), own),
            THREAD_COST: ratio(own, steady.get((workload, 1, dtype))),
            READY: ready,
            READY_VS_ONNX: ratio(ready, result.first_seconds.get("onnx")),
        }
        for name, value in values.items():
            rivals = [peer for peer in RIVALS.get(name, ()) if workload in CONTESTANTS[peer].workloads]
            absent = tuple(CONTESTANTS[peer].title for peer in rivals if peer not in result.microseconds)
            if value is not None:
                yield Figure(name, workload, value, threads, dtype, absent)


def verdict(target, figures):
    """A row of the report, or None for a mean over workloads that did not all run."""
    complete = target.workloads is None or len(figures) == len(target.workloads)
    if target.mean and not complete:
        return None
    is_floor = target.at_least is not None
    worst = (min if is_floor else max)(figures, key=lambda figure: figure.value)
    value = geometric_mean(figure.value for figure in figures) if target.mean else worst.value
    met = value >= target.at_least if is_floor else value <= target.at_most

    subject = worst.workload
    for suite, workloads in GROUPS.items():
        if target.workloads is workloads:
            subject = f"{suite}, geometric mean" if target.mean else f"{suite}, worst is {worst.workload}"
    if worst.threads > 1:
        subject += f", {worst.threads} threads"
    if worst.dtype != "float32":
        subject += f", {worst.dtype}"

    gaps = [f"without {peer}" for peer in sorted({peer for figure in figures for peer in figure.absent})]
    if not complete:
        gaps.append(f"on {len(figures)} of {len(target.workloads)} workloads")
    outcome = f"met ({', '.join(gaps)})" if gaps else "met"
    bound = f"≥ {target.at_least}" if is_floor else f"≤ {target.at_most}"
    return [f"{subject}: {target.figure}", bound, cell(value), outcome if met else "MISSED"]


def print_verdicts(figures):
    figures = list(figures)
    rows = []
    for target in TARGETS:
        relevant = [f for f in figures if f.name == target.figure]
        if target.workloads is not None:
            relevant = [f for f in relevant if f.workload in target.workloads]
        for setting in product(target.threads, target.dtypes):
            matching = [figure for figure in relevant if (figure.threads, figure.dtype) == setting]
            if matching and (row := verdict(target, matching)):
                rows.append(row)
    if rows:
        print_table("Targets", ["Figure", "Target", "Measured", "Verdict"], rows)
