"""Loaded programs against the jitted modules that they were saved from."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import jitspec
from bench import counters
from bench.report import print_records, progress
from bench.timing import median_microseconds

TARGET_RATIO = 1.1
CALL = "call.pt"


def export(name, folder):
    from bench.case import Case

    case = Case.build(name)
    fast = jitspec.jit(case.module)
    fast(*case.args)
    jitspec.save(fast, folder / name)
    torch.save((case.args, case.module(*case.args)), folder / name / CALL)


def measure(path):
    """Loads and checks the program first. Only then is the source imported, to time both in turns."""
    args, expected = torch.load(path / CALL)
    start = time.perf_counter()
    loaded = jitspec.load(path)
    seconds = time.perf_counter() - start
    for _ in range(4):
        torch.testing.assert_close(loaded(*args), expected)
    assert "bench.workloads" not in sys.modules

    from bench.case import Case

    fast = jitspec.jit(Case.build(path.name).module)
    times = median_microseconds({"jitted": (fast, args), "loaded": (loaded, args)})
    with counters.expect(loaded, "hits"), counters.expect(fast, "hits"):
        loaded(*args), fast(*args)
    return {"workload": path.name, "load": seconds, **times, "ratio": times["loaded"] / times["jitted"]}


def main(options=None):
    from bench.workloads import LATENCY

    records = []
    with tempfile.TemporaryDirectory(prefix="jitspec-bench-") as folder, torch.no_grad():
        for name in LATENCY:
            progress(f"saved program, {name}")
            export(name, Path(folder))
            command = [sys.executable, "-m", "bench.saved", Path(folder, name)]
            run = subprocess.run(
                command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, check=True
            )
            records.append(json.loads(run.stdout))
    columns = {
        "workload": "Workload",
        "load": "first load, s",
        "jitted": "jitted, µs",
        "loaded": "loaded, µs",
    }
    slow = [record["workload"] for record in records if record["ratio"] > TARGET_RATIO]
    verdict = f"Target: a ratio of at most {TARGET_RATIO}. " + (
        f"Missed by {', '.join(slow)}." if slow else "Met."
    )
    print_records("Saved programs in a new process", columns | {"ratio": "ratio"}, records, [verdict])
    return True


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.no_grad():
        print(json.dumps(measure(Path(sys.argv[1])))) if sys.argv[1:] else main()
