"""Random programs that get new sizes on each call, 0 and 1 and the vector widths among them.

`python tests/sized_programs.py SECONDS [SEED]` fuzzes for that long, with the guard pages of `programs.py`.
"""

import collections
import contextlib
import functools
import random
import sys
import time

import torch
import torch.nn.functional as F
from checks import entries
from programs import (
    Program,
    compare,
    fenced_intermediates,
    make_input,
    outcome,
    outcome_in_float64,
    random_layout,
    small_caches,
)

import jitspec

SIZES = (0, 1, 1, 2, 2, 3, 4, 5, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 47, 63, 64, 65, 130, 300)
MAX_ELEMENTS = 400_000
CALLS = 12


class Dimension(int):
    """A size that is written into the program as the expression that gives it."""

    def __new__(cls, size, text):
        self = super().__new__(cls, size)
        self.text = text
        return self

    def __repr__(self):
        return self.text


class TooLarge(Exception):
    pass


class SizedProgram(Program):
    """Some sizes of its first input vary, and the other inputs follow the values that they are used with."""

    def __init__(self, seed, dtype=torch.float32, writes=True):
        self.recipes = []  # for each input: the lines before its first use, its shape, and its layout's seed
        super().__init__(seed, dtype, writes)

    def shape_of(self, name):
        return [Dimension(n, f"{name}.shape[{dim}]") for dim, n in enumerate(self.values[name].shape)]

    def new_input(self, shape):
        rng, name = self.rng, f"x{len(self.layouts)}"
        if not self.layouts:
            varying = rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape))))
            shape = [Dimension(max(n, 5), "draw()") if d in varying else n for d, n in enumerate(shape)]
        seed = rng.randrange(1 << 20)
        self.recipes.append((len(self.lines), repr(list(shape)), seed))
        self.layouts.append(random_layout(random.Random(seed), list(map(int, shape))))
        self.values[name] = make_input(self.layouts[-1], self.dtype, 0)
        return name

    def resize(self, rng):
        """Choose new layouts, by running the program as far as it gets."""
        scope = {"torch": torch, "F": F, "draw": lambda: rng.choice(SIZES)}
        done = 0
        with contextlib.suppress(RuntimeError, IndexError, ValueError, ZeroDivisionError):
            for number, (position, shape, seed) in enumerate([*self.recipes, (len(self.lines), "[]", 0)]):
                for line in self.lines[done:position]:
                    exec(line, scope)
                    if scope[line.partition(" ")[0]].numel() > MAX_ELEMENTS:
                        raise TooLarge
                done, shape = position, eval(shape, scope)
                if torch.Size(shape).numel() > MAX_ELEMENTS:
                    raise TooLarge
                if number < len(self.layouts):
                    self.layouts[number] = random_layout(random.Random(seed), shape)
                    scope[f"x{number}"] = make_input(self.layouts[number], self.dtype, 0)

    def kinds(self):
        return [*super().kinds(), self.arithmetic, self.arithmetic, self.from_data, self.with_itself]

    def arithmetic(self, x, shape):
        rng, dim = self.rng, self.rng.randrange(len(shape))
        n, k, at = shape[dim], rng.randint(1, 5), ":, " * dim
        return rng.choice(
            [
                f"{x}[{at}:{n!r} // {k}]",
                f"{x}[{at}-{k * 3}:]",
                f"{x}[{at}{n!r} % {k + 1}:]",
                f"{x}[{at}{n!r} - {k}]",
                f"{x}.narrow({dim}, {n!r} // 2, ({n!r} + 1) // 2)",
                f"F.pad({x}, (0, -{shape[-1]!r} % {k + 1})).unflatten(-1, (-1, {k + 1}))",
                f"({x} + torch.arange({shape[-1]!r}) / 50)",
                f"({x} * ({n!r} + 1) ** -0.5 + {n!r} // 64)",
                f"({x} / ({n!r} + {k}))",
                f"({x}.sin() if {n!r} > {k * 4} else {x} * 2)",
                f"({x}.cos() if {n!r} % 2 else {x})",
                f"{x}.reshape({shape[0]!r}, -1)",
                f"{x}.tril({n!r} // 3 - 1)",
                f"{x}.roll({n!r} // 2, {dim})",
                f"{x}.repeat({[1 + (d == dim) for d in range(len(shape))]})",
                f"({x}.new_full({shape}, 0.5) + {x})",
            ]
        )

    def from_data(self, x, shape):
        """The masks come from an input, since rounding could change one that was computed."""
        picks = self.new_input(shape[:1])
        return self.rng.choice(
            [
                f"{x}[{picks} > 0.3]",
                f"{x}[({picks} < 0).nonzero()[:, 0]]",
                f"{x}[:int(({picks} > -0.5).sum())]",
                f"{x}.masked_select({self.new_input(shape)} > 0)",
            ]
        )

    def with_itself(self, x, shape):
        is_causal = self.rng.random() < 0.5
        return self.rng.choice(
            [
                f"{x}.tanh() @ {x}.tanh().mT / {shape[-1]!r}",
                f"F.scaled_dot_product_attention(*[{x}.tanh()[None]] * 3, is_causal={is_causal})",
                f"F.layer_norm({x} + {self.partner(shape)}, {shape[-1:]}, eps=0.1)",
                f"({x}[..., None] - {x}[..., None, :])",
            ]
        )


def _attempt(function, inputs, grad):
    try:
        return outcome(function, inputs, grad)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
        if type(error) is jitspec.FallbackError:
            raise
        return type(error)


def check(seed, backend="native", dtype=torch.float32, grad=False, dynamic=None):
    """Compare one program with eager, at new sizes on each call. Returns its jitted function."""
    program, rng = SizedProgram(seed, dtype, writes=not grad), random.Random(seed)
    fast = jitspec.jit(program.function, backend=backend, warmup=0, strict=True, dynamic=dynamic)
    for call in range(CALLS):
        try:
            program.resize(rng)
        except TooLarge:
            continue
        label = f"seed {seed}, call {call}\n{program.source}\n{program.layouts}"
        got, want = (_attempt(function, program.inputs(call), grad) for function in (fast, program.function))
        if isinstance(got, type) or isinstance(want, type):
            assert got is want, f"{label}\n{got} where eager gives {want}"
        else:
            exact = functools.partial(outcome_in_float64, program.function, program.inputs(call), grad)
            compare(got, want, label, exact)
    return fast


def _tally(fast, counts):
    stats = jitspec.stats(fast)
    counts.update(programs=1, hits=stats.hits, recordings=stats.misses, raised=stats.fallbacks)
    for entry in entries(fast):
        assert entry.native, entry.not_native
        if entry.native.conditions:
            counts["entries that compiling narrowed"] += 1


if __name__ == "__main__":
    seed = int(sys.argv[2]) if len(sys.argv) > 2 else 0
    end, counts = time.monotonic() + float(sys.argv[1]), collections.Counter()
    while time.monotonic() < end:
        print(seed, end="\r", file=sys.stderr)
        torch.set_num_threads(1 + (seed % 7 == 0))
        dtype, dynamic = torch.float64 if seed % 5 == 0 else torch.float32, seed % 4 == 0 or None
        with [fenced_intermediates, small_caches, fenced_intermediates, contextlib.nullcontext][
            seed // 3 % 4
        ]():
            try:
                _tally(check(seed, dtype=dtype, grad=seed % 3 == 0, dynamic=dynamic), counts)
            except (AssertionError, jitspec.FallbackError) as error:
                counts["findings"] += 1
                print(f"seed {seed}:", error, flush=True)
        seed += 1
    print(dict(counts))
