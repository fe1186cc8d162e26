"""`jitspec.nn` against torch's layers, and `scan` against JAX's, on one thread."""

import random
from itertools import product

import torch

import jitspec
from bench.case import Case
from bench.peers import jax_jit
from bench.report import print_table, progress
from bench.targets import OVER_JAX, OVER_TORCH, Figure, print_verdicts
from bench.timing import median_microseconds

KINDS = ("GRU", "LSTM")
# Hidden size, batch, and the lengths of the sequences in one timed call.
SIZES = {"small": (64, 1, random.Random(0).choices(range(10, 501), k=16)), "large": (512, 64, [20])}


def passes(layer, sequences, training):
    def run():
        with torch.set_grad_enabled(training):
            for sequence in sequences:
                output = layer(sequence)[0]
                if training:
                    layer.zero_grad()
                    output.sum().backward()
        return output

    return run


def layer_row(kind, size, training):
    hidden, batch, lengths = SIZES[size]
    name = f"{kind}, {size}, {'training' if training else 'inference'}"
    progress(name)
    ours, theirs = (getattr(package, kind)(hidden, hidden) for package in (jitspec.nn, torch.nn))
    ours.load_state_dict(theirs.state_dict())
    sequences = [torch.randn(length, batch, hidden) for length in lengths]
    runners = {layer: (passes(layer, sequences, training), ()) for layer in (ours, theirs)}
    times = median_microseconds(runners, seconds=2)
    torch.testing.assert_close(*(run() for run, _ in runners.values()), rtol=1e-4, atol=1e-4)
    return name, times[ours] / len(lengths), times[theirs] / len(lengths), times[theirs] / times[ours]


def scan_row():
    case = Case.build("lstm_loop")
    module, args = case.module, case.args

    def scanned(xs, state):
        def step(state, x):
            state = module.cell(x, state)
            return state, state[0]

        return jitspec.scan(step, state, xs)[::-1]

    with torch.no_grad():
        rival = jax_jit(case, None)
        times = median_microseconds({"jitspec": (scanned, args), "jax": rival})
        torch.testing.assert_close(scanned(*args), module(*args))
    return "scan", times["jitspec"], times["jax"], times["jax"] / times["jitspec"]


def main():
    torch.set_num_threads(1)
    rows = [layer_row(kind, size, training) for size, kind, training in product(SIZES, KINDS, (False, True))]
    figures = [Figure(OVER_TORCH, row[0], row[-1]) for row in rows]
    notes = [
        f"{size}: hidden size {n}, batch {b}, mean length {sum(t) // len(t)}"
        for size, (n, b, t) in SIZES.items()
    ]
    try:
        rows.append(scan_row())
        figures.append(Figure(OVER_JAX, "scan", rows[-1][-1]))
        notes.append("scan: a 50-step LSTM, against jax.lax.scan")
    except ImportError:
        notes.append("scan was not timed: its rival needs `pip install jax`")
    print_table("µs per sequence", ["Case", "jitspec", "Rival", "Rival / jitspec"], rows, notes)
    print_verdicts(figures)
