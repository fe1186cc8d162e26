"""stable-baselines3's `learn()` with its default settings, start to end, with the recipes and without."""

import argparse
import importlib.util
import time
from statistics import fmean

import jitspec
from bench import process, targets
from bench.report import print_records, progress
from bench.targets import Figure

ENVIRONMENTS = {"PPO": "CartPole-v1", "SAC": "Pendulum-v1"}
LAST_EPISODES = 10


def learn(algorithm, is_jitted, timesteps):
    """Runs in a new process, so that the time includes every recording and compile."""
    from examples import stable_baselines

    cls = getattr(stable_baselines, f"Jitted{algorithm}" if is_jitted else algorithm)
    model = cls("MlpPolicy", ENVIRONMENTS[algorithm], seed=0, device="cpu")
    start, cpu_start = time.perf_counter(), time.process_time()
    model.learn(timesteps)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    rewards = [episode["r"] for episode in model.ep_info_buffer][-LAST_EPISODES:]
    hits, misses, fallbacks, *_ = jitspec.stats()
    return {
        "name": f"{algorithm}, {'jitspec' if is_jitted else 'eager'}",
        "seconds": seconds,
        "cpu seconds": cpu_seconds,
        "reward": fmean(rewards) if rewards else None,
        "hits": hits / (hits + misses + fallbacks) if is_jitted else None,
    }


def main():
    """Returns whether nearly all jitted calls were hits."""
    parser = argparse.ArgumentParser(prog="python -m bench learn", description=__doc__)
    parser.add_argument("-k", default="", metavar="NAME", help="only algorithms whose name contains NAME")
    parser.add_argument(
        "--timesteps", type=int, default=targets.LEARNING_TIMESTEPS, help="default: %(default)s"
    )
    options = parser.parse_args()
    if not importlib.util.find_spec("stable_baselines3"):
        parser.error('install stable-baselines3 first: pip install ".[libraries]"')
    algorithms = [name for name in ENVIRONMENTS if options.k.upper() in name]
    if not algorithms:
        parser.error(f"-k matches none of {', '.join(ENVIRONMENTS)}")
    if options.timesteps < 200:
        parser.error("--timesteps must be at least 200, since SAC only collects for the first 100")

    records, figures = [], []
    for algorithm in algorithms:
        progress(f"learn, {algorithm}")
        eager, own = (
            process.in_new_process(learn, algorithm, each, options.timesteps) for each in (False, True)
        )
        own["over eager"] = eager["seconds"] / own["seconds"]
        records += [eager, own]
        figures.append(Figure(targets.WHOLE, algorithm, own["over eager"]))
    columns = {
        "name": "Algorithm",
        "seconds": "Seconds",
        "cpu seconds": "CPU seconds",
        "over eager": "Over eager",
        "hits": "Share of hits",
        "reward": f"Reward, last {LAST_EPISODES} episodes",
    }
    print_records(f"learn() over {options.timesteps:,} timesteps", columns, records)
    if options.timesteps == targets.LEARNING_TIMESTEPS:
        targets.print_verdicts(figures)
    return all(record["hits"] > 0.95 for record in records[1::2])
