"""One entry serves every size: what Python may do with sizes and ints, and where an entry ends."""

import collections
import dataclasses
import math
import types

import pytest
import torch
import torch.nn.functional as F
from checks import assert_same, entries
from torch import nn, randn

import jitspec

LENGTHS = [11, 14, 23, 17, 40, 9, 33]
Span = collections.namedtuple("Span", "start stop")


@dataclasses.dataclass
class Request:
    x: torch.Tensor
    limit: int


def outcome(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return type(error)


def compare(got, want):
    if isinstance(want, (tuple, list)):
        assert type(got) is type(want) and len(got) == len(want)
        for pair in zip(got, want, strict=True):
            compare(*pair)
    elif isinstance(want, torch.Tensor):
        assert_same(got, want)
    else:
        assert type(got) is type(want) and got == want


def serve(make, arguments, lengths=LENGTHS, recordings=2, native=True, **options):
    """`make()` gives the function, with state of its own. All calls but `recordings` are hits."""
    plain, fast = make(), jitspec.jit(make(), **options)
    for n in lengths:
        args = arguments(n)
        compare(outcome(fast, *args), outcome(plain, *args))
    stats = jitspec.stats(fast)
    assert recordings is None or (stats.misses, stats.fallbacks) == (recordings, 0), jitspec.explain(fast)
    if native:
        program = entries(fast)[-1].native
        assert program is not None and not program.left_to_torch and not program.conditions, jitspec.explain(
            fast
        )
    return fast


def rows(n):
    return (randn(n, 6),)


WEIGHT, TABLE, CELL = randn(6, 6), randn(64, 6), nn.GRUCell(6, 6).requires_grad_(False)

ON_SIZES = {
    "arithmetic": lambda x: F.pad(x, (0, 0, 0, -len(x) % 4)).view(-1, 4, 6).sum(1) + (len(x) << 1) // 3,
    "floats": lambda x: x * x.size(0) ** -0.5 + math.log(x.numel()) - 1 / x.shape[0],
    "rounding": lambda x: x[: math.ceil(len(x) / 2)] * 2,
    "returned": lambda x: (
        x + 1,
        x.shape,
        x.size(),
        len(x) - 50,
        divmod(-len(x), 7),
        slice(len(x)),
        x.stride(),
    ),
    "shapes": lambda x: x.new_ones(torch.Size([2, *x.shape[:-1]]) + torch.Size([3])) * x.shape.numel(),
    "comparisons": lambda x: x * 2 if x.shape != (3, 6) and len(x) not in (1, 2) and len(x) != None else x,  # noqa: E711
    "builtins": lambda x: x[: max(len(x) - 2, 1)] * (sum(x.shape) + math.prod(x.shape) + abs(-len(x))),
    "indices": lambda x: x[len(x) - 1] + x[-len(x) + 2, len(x) // 50] + TABLE[: len(x)].sum(0),
    "literal": lambda x: x + torch.tensor(len(x)) + torch.tensor([len(x)], dtype=torch.float32),
    "attributes": lambda x: -x.T.mT @ WEIGHT + abs(x.data),
    "composites": lambda x: torch.einsum("td,sd->ts", F.linear(x[None], WEIGHT)[0], x).t().reshape(-1),
    "cell": lambda x: CELL(x, x.tanh()),
    "upsampling": lambda x: F.interpolate(x.t()[None].contiguous(), scale_factor=2),
    "in_place_view": lambda x: (x + 1).unsqueeze_(0) * 2,
}


@pytest.mark.parametrize("name", ON_SIZES)
def test_python_computes_with_sizes(name):
    serve(lambda: ON_SIZES[name], rows)


ON_INTS = {
    "argument": (lambda x, n: x[:n] * n, lambda n: (TABLE, n)),
    "large": (lambda x, n: (x + n % 7, n * n, n), lambda n: (TABLE, n + 10**6)),
    "tuple": (lambda x, ends: (x[slice(*ends)] * 2, ends), lambda n: (TABLE, (2, n))),
    "named_tuple": (lambda x, span: (x[span.start : span.stop] * 2, span), lambda n: (TABLE, Span(2, n))),
    "size": (lambda x, shape: (x.expand(shape) * 2, shape), lambda n: (TABLE[0], torch.Size([n, 6]))),
    "list": (lambda x, ends: x[: ends[0]] * 2, lambda n: (TABLE, [n])),
    "dict": (lambda x, d: x[: d["n"]] * d.get("n") if "n" in d else x, lambda n: (TABLE, {"n": n})),
    "dataclass": (lambda r: r.x[: r.limit] * 2, lambda n: (Request(TABLE, n),)),
    "never_read": (lambda x, n: x * 2, lambda n: (TABLE, n)),
}


@pytest.mark.parametrize("name", ON_INTS)
def test_ints_in_arguments_become_variables(name):
    function, arguments = ON_INTS[name]
    serve(lambda: function, arguments)


def test_counters_and_growing_state():
    def make():
        state, calls = types.SimpleNamespace(memory=(torch.zeros(2, 6), 5), shape=torch.Size([7, 6])), 300

        def step(x):
            nonlocal calls
            keys, position = state.memory
            calls += 1
            state.memory = torch.cat([keys, x]), position + len(x)
            before, state.shape = state.shape, state.memory[0].shape
            return state.memory[0].sum(0) * position + calls, before, calls

        return step

    serve(make, lambda n: (randn(3, 6),))


PINS = {
    "range": lambda x, n: sum(x[i] for i in range(n % 4 + 1)),
    "text": lambda x, n: (f"{n} {x.shape}", str(x.size(0)), x.nbytes),
    "key": lambda x, n: {11: 1.0, 23: 2.0}.get(n, 3.0) * x + [1, 2, 3][len(x) % 3],
    "identity": lambda x, n: (n is len(x), x.shape[0] is x.size(0)),
    "through_c": lambda x, n: (list(map(len, [x, x[1:]])), sorted(x.shape), sorted([n, 20])),
    "pieces": lambda x, n: [piece.sum() for piece in x.split(8)],
    "sequence": lambda x, n: ([0] * n, len((1,) * len(x))),
}


@pytest.mark.parametrize("name", PINS)
def test_any_other_use_of_a_size_is_right_at_each_size(name):
    serve(lambda: PINS[name], lambda n: (randn(n, 6), n), LENGTHS * 2, None, native=False, backend="replay")


def test_ints_that_c_code_takes_from_a_container_are_pinned():
    def function(x, items, nested):
        (first, _), (span,) = items, nested
        return x * first + span.stop

    serve(lambda: function, lambda n: (WEIGHT, [n, 1], [Span(0, n + 1)]), recordings=None, native=False)


def test_one_tuple_that_varies_at_only_one_of_its_places():
    fixed = (2, 14)
    serve(lambda: lambda x, ends: (x * 2, fixed), lambda n: (WEIGHT, fixed if n == 14 else (2, n)))


def test_a_size_outside_the_conditions_is_a_miss_and_an_error_is_eagers():
    def function(x):
        return (x + TABLE[: len(x)]).sum(0) if len(x) % 2 else x.amax(0)

    fast = serve(lambda: function, rows, [*LENGTHS, 63, 65, 67, 0, 1, 64, 200, 13], None, native=False)
    assert jitspec.stats(fast).hits >= 6


@pytest.mark.parametrize("number", [True, 2.0, -1, 2**62, 2**70, -(2**63)])
def test_an_int_variable_takes_only_what_python_would(number):
    def function(x, n):
        return x + n % 3, n * n * n, n // -7

    serve(lambda: function, lambda n: (WEIGHT, n), [5, 6, 7, 8, 2**40, number, 9], None, native=False)


def test_strides_that_vary():
    serve(lambda: lambda x: x * 2 + x.sum(), lambda n: (randn(4, n)[:, -3:],))


def test_a_bound_that_is_read_from_a_tensor():
    def function(x, lengths):
        return x[: int(lengths.max())].softmax(0)

    serve(lambda: function, lambda n: (TABLE, torch.tensor([3, n])))


def test_what_follows_an_operator_without_a_rule_is_native():
    fast = serve(lambda: lambda x: torch.kron(x, WEIGHT).tanh() * 2, rows, native=False)
    assert [node.name for node, _ in entries(fast)[-1].native.left_to_torch] == ["kron"]


def test_a_write_that_overlaps_only_at_some_sizes():
    def function(x, n):
        y = x.flatten().clone()
        y[:20] += y[n : n + 20]
        return y

    serve(lambda: function, lambda n: (TABLE, n), [30, 31, 40, 50, 5, 20, 19, 0], None, native=False)


def test_dynamic_true_needs_one_recording_and_false_one_for_each_size():
    serve(lambda: lambda x: (x @ WEIGHT).relu(), rows, recordings=1, dynamic=True)
    serve(lambda: lambda x: x.relu(), rows, LENGTHS[:3] * 2, recordings=3, native=False, dynamic=False)
