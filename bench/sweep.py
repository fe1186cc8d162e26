"""Times every way of calling jitspec against eager, on a model and sizes that nobody tuned for."""

import argparse
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import jitspec
from bench.report import print_table, progress
from bench.timing import median_microseconds

SIZES = {"small": (3, 21), "medium": (13, 150), "large": (90, 700)}  # batch and width
STEPS = 7
THREADS, CALLS_PER_THREAD = 4, 8
TOLERATED, NEGLIGIBLE = 1.05, 20  # a gap is a call that takes more than 20 µs and 105% of eager's time


class Cell(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gates, self.norm = nn.Linear(2 * width, 2 * width), nn.LayerNorm(width)

    def forward(self, x, h):
        keep, new = self.gates(torch.cat([x, h], -1)).chunk(2, -1)
        return torch.lerp(F.silu(self.norm(new)), h, keep.sigmoid())


class Pair(NamedTuple):
    """The same work done twice. Neither function takes arguments."""

    eager: Callable
    jitted: Callable
    target: object = None  # has the counters that must show hits
    mode: Callable = torch.no_grad
    tolerance: float = 1e-3


def calling(function, *args, **kwargs):
    fast = jitspec.jit(function)
    return Pair(lambda: function(*args, **kwargs), lambda: fast(*args, **kwargs), fast)


def decorated_method(cell, x, h):
    class Decorated(Cell):
        @jitspec.jit
        def forward(self, x, h):
            return super().forward(x, h)

    fast = Decorated(x.shape[1])
    fast.load_state_dict(cell.state_dict())
    return Pair(lambda: cell(x, h), lambda: fast(x, h), fast)


def dict_state(cell, x, h):
    def step(x, state):
        h = cell(x, state["h"])
        return {"h": h, "mean": 0.9 * state["mean"] + 0.1 * h.mean(0)}

    return calling(step, x, {"h": h, "mean": h[0].clone()})


def numpy_in(cell, x, h):
    return calling(lambda x, h: cell(torch.from_numpy(x), torch.from_numpy(h)).numpy(), x.numpy(), h.numpy())


def with_backward(cell, x, h):
    def stepping(forward):
        return lambda: torch.autograd.grad(forward(), list(cell.parameters()), x)

    pair = calling(cell, x, h)
    return Pair(stepping(pair.eager), stepping(pair.jitted), pair.target, torch.enable_grad)


def scan(cell, x, h):
    xs = torch.randn(STEPS, *x.shape)

    def step(h, x):
        h = cell(x, h)
        return h, h

    def loop():
        hs = [h]
        for x in xs.unbind(0):
            hs.append(cell(x, hs[-1]))
        return hs[-1], torch.stack(hs[1:])

    return Pair(loop, lambda: jitspec.scan(step, h, xs), jitspec.scan)


def recurrent_layer(name):
    def build(cell, x, h):
        xs, width = torch.randn(STEPS, *x.shape), x.shape[1]
        theirs, ours = getattr(nn, name)(width, width), getattr(jitspec.nn, name)(width, width)
        ours.load_state_dict(theirs.state_dict())
        return Pair(lambda: theirs(xs), lambda: ours(xs))  # it hands wide layers to torch, with no hit

    return build


def precision(cell, x, h):
    """Eager is `torch.autocast`, the nearest that torch has."""
    fast = jitspec.jit(cell, precision=jitspec.Precision(torch.bfloat16, torch.float32))

    def autocast():
        with torch.autocast("cpu", torch.bfloat16):
            return cell(x.bfloat16(), h.bfloat16()).float()

    return Pair(autocast, lambda: fast(x, h), fast, tolerance=0.1)


def loaded_program(cell, x, h):
    fast = jitspec.jit(cell)
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        fast(x, h)
        jitspec.save(fast, Path(folder, "cell"))
        program = jitspec.load(Path(folder, "cell"))
    return Pair(lambda: cell(x, h), lambda: program(x, h))


def calling_threads(cell, x, h):
    pool = ThreadPoolExecutor(THREADS)

    def on_each_thread(call):
        work = torch.no_grad()(lambda _: [call() for _ in range(CALLS_PER_THREAD)])
        return lambda: list(pool.map(work, range(THREADS)))

    pair = calling(cell, x, h)
    return Pair(on_each_thread(pair.eager), on_each_thread(pair.jitted), pair.target)


INTERFACES = {
    "function": lambda cell, x, h: calling(lambda x, h: cell(x, h), x, h),
    "decorated method": decorated_method,
    "bound method": lambda cell, x, h: calling(cell.forward, x, h),
    "wrapped module": calling,
    "keywords": lambda cell, x, h: calling(cell, x=x, h=h),
    "dict state": dict_state,
    "NumPy in and out": numpy_in,
    "inference_mode": lambda *case: calling(*case)._replace(mode=torch.inference_mode),
    "grad mode": lambda *case: calling(*case)._replace(mode=torch.enable_grad),
    "grad mode and backward": with_backward,
    "scan": scan,
    "nn.GRU": recurrent_layer("GRU"),
    "nn.LSTM": recurrent_layer("LSTM"),
    "precision": precision,
    "loaded program": loaded_program,
    f"{THREADS} threads, {CALLS_PER_THREAD} calls each": calling_threads,
}


def measure(interface, size, seconds):
    """One row of the table. Its last cell says what is wrong, if anything is."""
    torch.manual_seed(0)
    batch, width = SIZES[size]
    pair = INTERFACES[interface](Cell(width), torch.randn(batch, width), torch.randn(batch, width))
    with pair.mode():
        times = median_microseconds({"eager": (pair.eager, ()), "jitted": (pair.jitted, ())}, seconds)
        before = jitspec.stats(pair.target)
        torch.testing.assert_close(pair.jitted(), pair.eager(), rtol=pair.tolerance, atol=pair.tolerance)
    eager, jitted = times["eager"], times["jitted"]
    problem = "slower" if jitted > max(TOLERATED * eager, NEGLIGIBLE) else ""
    if pair.target is not None and jitspec.stats(pair.target).hits == before.hits:
        problem = "no hit"
    return [interface, size, eager, jitted, eager / jitted, problem]


def main(arguments=None):
    """Returns whether there is no gap."""
    parser = argparse.ArgumentParser(prog="python -m bench.sweep", description=__doc__)
    parser.add_argument("-k", default="", metavar="NAME", help="only interfaces whose name contains NAME")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--threads", type=int, default=1, help="torch's own threads (default: 1)")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each row")
    options = parser.parse_args(arguments)
    interfaces = [name for name in INTERFACES if options.k in name]
    if not interfaces:
        parser.error(f"-k matches none of {', '.join(INTERFACES)}")
    torch.set_num_threads(options.threads)
    rows = []
    for interface in interfaces:
        progress(interface)
        rows += [measure(interface, size, options.seconds) for size in options.sizes]
    header = ["Interface", "Size", "eager", "jitspec", "eager / jitspec", "Gap"]
    notes = [f"{name}: batch {batch}, width {width}" for name, (batch, width) in SIZES.items()]
    print_table("µs per call, by interface", header, rows, notes)
    return not any(row[-1] for row in rows)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
