"""Times single operators against torch's own kernels. Alone, an operator has nothing to gain from fusion."""

import argparse
import operator
import sys
import time
from statistics import geometric_mean

import torch
import torch.nn.functional as F

import jitspec
from bench import counters, targets
from bench.report import print_table, progress

SHAPES = {"medium": (60, 250), "large": (1000, 1024)}
DTYPES = ("float32", "float64", "bfloat16", "int64")
ROUNDS, ROUND_SECONDS = 7, 0.0003
aten = torch.ops.aten


def named(namespace, names):
    return {name: getattr(namespace, name) for name in names.split()}


# Each operator gets those of these that it names, and they all have one shape unless they say otherwise:
#   x, y: signed      p, q: positive      mask: booleans      index: positions along either dimension
#   row: like one row of x      picks: one position for each row
UNARY = named(
    torch,
    """abs neg sign reciprocal floor ceil round trunc frac exp expm1 exp2 tanh sigmoid erf erfc sin cos tan
    atan sinh cosh asinh isnan isinf nan_to_num logical_not bitwise_not clone tril sum prod mean var std
    argmax max any""",
) | named(F, "relu leaky_relu gelu silu mish softplus elu hardsigmoid hardswish softshrink logsigmoid glu")
OF_POSITIVE = named(torch, "sqrt rsqrt log log1p log2 log10")
BINARY = named(
    torch,
    """add mul div floor_divide remainder fmod pow maximum fmax copysign atan2 hypot xlogy eq lt logical_and
    bitwise_and bitwise_left_shift""",
) | named(aten, "tanh_backward sigmoid_backward gelu_backward silu_backward")
OTHERS = {
    "pow by a number": lambda p: p**1.7,
    "pow of a number": lambda x: 2.5**x,
    "square": lambda x: x**2,
    "floor_divide by a number": lambda x: x // 3,
    "remainder by a number": lambda x: x % 3,
    "gelu, tanh": lambda x: F.gelu(x, approximate="tanh"),
    "clamp": lambda x: x.clamp(-1, 1),
    "lerp": lambda x, y: x.lerp(y, 0.3),
    "addcmul": lambda x, y, p: x.addcmul(y, p),
    "add a row": lambda x, row: x + row,
    "where": lambda mask, x, y: torch.where(mask, x, y),
    "masked_fill": lambda x, mask: x.masked_fill(mask, 0),
    "to float16": lambda x: x.half(),
    "to int32": lambda x: x.int(),
    "zeros_like": lambda x: torch.zeros_like(x),
    "transpose": lambda x: x.T.contiguous(),
    "every other column": lambda x: x[:, ::2].contiguous(),
    "cat": lambda x, y: torch.cat([x, y], 1),
    "stack": lambda x, y: torch.stack([x, y], -1),
    "flip": lambda x: x.flip(1),
    "roll": lambda x: x.roll(3, 1),
    "repeat": lambda x: x.repeat(1, 2),
    "pad": lambda x: F.pad(x, (2, 3)),
    "pad by reflection": lambda x: F.pad(x, (2, 3), "reflect"),
    "gather in rows": lambda x, index: x.gather(1, index),
    "gather in columns": lambda x, index: x.gather(0, index),
    "scatter in rows": lambda x, index, y: x.scatter(1, index, y),
    "scatter_add in rows": lambda x, index, y: x.scatter_add(1, index, y),
    "scatter_add in columns": lambda x, index, y: x.scatter_add(0, index, y),
    "index_select rows": lambda x, picks: x.index_select(0, picks),
    "index_select columns": lambda x, picks: x.index_select(1, picks),
    "index rows": lambda x, picks: x[picks],
    "index elements": lambda row, index: row[index],
    "index_add": lambda x, picks, y: x.index_add(0, picks, y),
    "index_put": lambda x, picks, row: x.index_put((picks,), row),
    "embedding": lambda picks, x: F.embedding(picks, x),
    "one_hot": lambda picks: F.one_hot(picks, 1024),
    "layer_norm": lambda x, row: F.layer_norm(x, row.shape, row, row),
    "group_norm": lambda x: F.group_norm(x[None], 4),
    "mse_loss": lambda x, y: F.mse_loss(x, y),
    "nll_loss": lambda x, picks: F.nll_loss(x, picks),
}
ALONG = named(torch, "sum amax max argmax var any cumsum cumprod logsumexp softmax log_softmax")
ALONG["vector_norm"] = lambda x, dim: torch.linalg.vector_norm(x, dim=dim)


def operators():
    """Each name with a function, whose parameters say which operands it takes."""
    kinds = [
        (UNARY, "{}", lambda f: lambda x: f(x)),
        (OF_POSITIVE, "{}", lambda f: lambda p: f(p)),
        (BINARY, "{}", lambda f: lambda p, q: f(p, q)),
        (ALONG, "{} of columns", lambda f: lambda x: f(x, 0)),
        (ALONG, "{} of rows", lambda f: lambda x: f(x, 1)),
    ]
    return {title.format(name): wrap(f) for table, title, wrap in kinds for name, f in table.items()} | OTHERS


def operands(shape, dtype):
    torch.manual_seed(0)
    scale = 2 if dtype.is_floating_point else 20
    x, y = (scale * torch.randn(2, *shape)).to(dtype)
    p, q = x.abs() + 1, y.abs() + 1
    index = torch.randint(min(shape), shape)
    picks = index[:, 0].clone()
    return {"x": x, "y": y, "p": p, "q": q, "mask": x > y, "index": index, "row": y[0], "picks": picks}


def seconds_per_call(function, args, calls=1):
    """One thread's own time leaves out other processes, which calls of some milliseconds cannot escape."""
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    start = clock()
    for _ in range(calls):
        function(*args)
    return (clock() - start) / calls


def measure(function, given):
    """Torch's best time and jitspec's, in µs, or None if torch does not take this dtype."""
    code = function.__code__
    args = [given[name] for name in code.co_varnames[: code.co_argcount]]
    try:
        once = min(seconds_per_call(function, args) for _ in range(2))
    except RuntimeError:
        return None
    fast, calls = jitspec.jit(function, warmup=0), max(1, round(ROUND_SECONDS / once))
    fast(*args)
    with counters.expect(fast, "hits", ROUNDS * calls):
        rounds = [[seconds_per_call(f, args, calls) for f in (function, fast)] for _ in range(ROUNDS)]
    return [1e6 * min(times) for times in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench operators", description=__doc__)
    add = parser.add_argument
    add("-k", nargs="+", default=[""], metavar="NAME", help="only operators whose name contains a NAME")
    add("--dtype", nargs="+", choices=DTYPES, default=DTYPES[:1], help="default: float32")
    add("--threads", type=int, default=1, metavar="N", help="default: 1")
    options = parser.parse_args(sys.argv[1:])
    chosen = {name: f for name, f in operators().items() if any(part in name for part in options.k)}
    if not chosen or options.threads < 1:
        parser.error("-k must match an operator, and there must be at least 1 thread")
    torch.set_num_threads(options.threads)
    figures = []
    for dtype in options.dtype:
        progress(f"operators, {dtype}")
        inputs = [operands(shape, getattr(torch, dtype)) for shape in SHAPES.values()]
        rows = []
        for name, function in chosen.items():
            if all(times := [measure(function, given) for given in inputs]):
                ratios = [operator.truediv(*pair) for pair in times]
                rows.append([name, *(taken for pair in times for taken in pair), *ratios])
                figures.append(targets.Figure(targets.OVER_KERNEL, name, min(ratios), options.threads, dtype))
        print_results(dtype, rows)
    targets.print_verdicts(figures)


def print_results(dtype, rows):
    count = len(SHAPES)
    rows.sort(key=lambda row: min(row[-count:]))
    if len(rows) > 1:
        rows.append(["geometric mean", *map(geometric_mean, list(zip(*rows, strict=True))[1:])])
    times = [f"{who}, {size}" for size in SHAPES for who in ("torch", "jitspec")]
    header = ["Operator", *times, *(f"torch / jitspec, {size}" for size in SHAPES)]
    notes = [f"A {size} operand is {rows} by {columns}." for size, (rows, columns) in SHAPES.items()]
    print_table(f"µs per call, worst first: {dtype}", header, rows, notes)
