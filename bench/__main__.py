"""Benchmarks of jitspec. With no command, runs `race` and then `cache`."""

import argparse
import importlib
import os
import sys
from pathlib import Path

from bench.answers import TOLERANCE
from bench.peers import ALL_PEERS, DEFAULT_PEERS
from bench.workloads import SUITES

# Each has a `main()` in `bench/<name>.py`, which reads its own options and returns False on failure.
OWN_OPTIONS = {
    "libraries": "unmodified models from stable-baselines3 and transformers (needs the libraries extra)",
    "learn": "stable-baselines3's PPO and SAC, whole runs with the recipes (needs the libraries extra)",
    "jobs": "whole jobs, start-up included: changing `sizes`, training `steps`, or `unsettled` calls",
    "scale": "time and memory of a large training step, and memory over 100,000 small ones (Linux)",
    "generate": "tokens per second of pretrained models, against eager and the limit from memory bandwidth",
    "sweep": "every interface against eager, on a model that nobody tuned for",
    "operators": "single operators against torch's own kernels",
    "saved": "loaded programs against the modules that they were saved from",
    "recurrent": "scan and the recurrent layers",
    "chart": "draw the chart from the results of race",
}


def one_of(choices):
    def parse(text):
        if text not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text

    return parse


def thread_count(text):
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def commas(parse):
    return lambda text: [parse(item) for item in text.split(",")]


def add_race_options(race):
    add = race.add_argument
    add("suites", nargs="*", type=one_of(SUITES), help=f"any of {', '.join(SUITES)} (default: all)")
    add("-k", type=commas(str), default=[""], metavar="NAME", help="only workloads whose name contains NAME")
    add("--threads", type=commas(thread_count), default=[1], metavar="N", help="default: 1")
    add("--dtype", type=commas(one_of(TOLERANCE)), default=["float32"], metavar="D", help="default: float32")
    add(
        "--peers",
        type=commas(one_of(ALL_PEERS)),
        default=DEFAULT_PEERS,
        metavar="A,B",
        help=f"any of {', '.join(ALL_PEERS)}; eager always runs",
    )
    add("--all-peers", dest="peers", action="store_const", const=ALL_PEERS, help="add AOTInductor and JAX")
    add("--reuse", action="store_true", help="keep what the peers build, and show no first-result times")
    add("--json", type=Path, metavar="FILE", help="also write the results to FILE")


def parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    race = commands.add_parser(
        "race",
        help="steady speed and time to the first result, against the peers",
        epilog="-k, --threads and --dtype also take lists, as in --threads 1,2.",
    )
    add_race_options(race)
    commands.add_parser("cache", help="the cost of a hit, a miss and a fallback")
    commands.add_parser("startup", help="import and first-call times in new processes (Linux)")
    commands.add_parser("memory", help="peak memory against eager, and growth over many hits (Linux)")
    for name, summary in OWN_OPTIONS.items():
        commands.add_parser(name, help=summary)
    options = parser.parse_args(arguments)
    if options.command == "race":
        names = [name for suite in dict.fromkeys(options.suites or SUITES) for name in SUITES[suite]]
        options.workloads = [name for name in names if any(part in name for part in options.k)]
        if not options.workloads:
            race.error(f"-k matches none of {', '.join(names)}")
    return options


def run(arguments):
    """Run one command, and say whether jitspec gave right answers by the expected path."""
    if arguments[0] in OWN_OPTIONS:
        sys.argv = [f"python -m bench {arguments[0]}", *arguments[1:]]
        return importlib.import_module(f"bench.{arguments[0]}").main() is not False
    options = parse(arguments)
    return importlib.import_module(f"bench.{options.command}").main(options)


if __name__ == "__main__":
    os.environ["JITSPEC_CACHE_DIR"] = ""  # Before jitspec is imported, so that every compile is paid for.
    commands = [sys.argv[1:]] if sys.argv[1:] else [["race"], ["cache"]]
    succeeded = [run(arguments) for arguments in commands]
    sys.exit(0 if all(succeeded) else 1)
