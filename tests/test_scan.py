import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from checks import counted, entries
from torch import nn, randn
from torch.utils._pytree import tree_leaves, tree_map_only

import jitspec
from jitspec import scan
from jitspec.backends.loop import CompiledLoop

State = namedtuple("State", "h c")


def loop(step, init, xs=None, *, length=None, reverse=False):
    """The loop that the docs define `scan` by."""
    carry, ys = init, []
    count = length if xs is None else len(tree_leaves(xs)[0])
    for t in reversed(range(count)) if reverse else range(count):
        carry, y = step(carry, tree_map_only(torch.Tensor, lambda x: x[t], xs))  # noqa: B023
        ys.append(y)
    ys = ys[::-1] if reverse else ys
    return carry, torch.utils._pytree.tree_map(
        lambda *rows: None if rows[0] is None else torch.stack(rows), *ys
    )


@pytest.fixture(autouse=True)
def native_loops(monkeypatch):
    """The compiled loops that ran."""
    ran, original = [], CompiledLoop.__call__
    monkeypatch.setattr(
        CompiledLoop, "__call__", lambda self, *args: ran.append(self) or original(self, *args)
    )
    jitspec.clear(scan)
    return ran


def agree(program, *inputs, calls=4):
    """`program(scan, *inputs)` must equal `program(loop, *inputs)`, with gradients and the random stream."""
    for seed in range(calls):
        sides = []
        for runner in (scan, loop):
            torch.manual_seed(seed)
            outputs = [out for out in tree_leaves(program(runner, *inputs)) if out is not None]
            tracked, leaves = (
                [out for out in outputs if out.requires_grad],
                [x for x in inputs if x.requires_grad],
            )
            grads = tracked and torch.autograd.grad(
                sum(o.sin().sum() for o in tracked), leaves, allow_unused=True
            )
            sides.append((outputs, [out.requires_grad for out in outputs], grads, torch.rand(1)))
        torch.testing.assert_close(*sides, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_nested_carry_inputs_and_outputs(native_loops, reverse, grad):
    def program(scan, xs, gains, w, bias, h):
        def step(state, row):
            c = state.c * row["gain"] + F.linear(row["x"], w, bias) + state.h @ w
            return State(c.tanh(), c), {"y": c.sum(1), "pair": (state.h, None), "sign": c > 0}

        return scan(
            step, State(h, torch.zeros(2, 5)), {"x": xs.transpose(0, 1), "gain": gains}, reverse=reverse
        )

    for steps in (37, 2, 16, 1):
        tensors = randn(2, steps, 5), torch.rand(steps), randn(5, 5) / 3, randn(5), randn(2, 5)
        agree(program, *(t.requires_grad_(grad) for t in tensors))
    assert native_loops and all(each.is_loop for each in native_loops)
    assert len(entries(scan)) == 1 and len(set(native_loops)) <= 1 + 2 * grad  # whatever the length


def test_length_alone_a_swapped_carry_and_no_outputs(native_loops):
    def program(scan, a, b):
        return scan(lambda c, _: ((c[1], (c[0] + c[1] * a).sin()), None), (b, b), length=9)[0]

    agree(program, randn(3, requires_grad=True), randn(3))
    assert native_loops


def test_unused_outputs_give_no_gradient_and_no_nan(native_loops):
    def program(scan, w, unused, xs):
        return scan(lambda h, x: ((h * w + x).tanh(), (h * unused - 5).sqrt()), torch.zeros(3), xs)[0]

    agree(program, randn(3, requires_grad=True), randn(3, requires_grad=True), randn(4, 3))
    assert native_loops


def test_independent_carries_are_differentiated_one_at_a_time():
    a, b = randn(2, requires_grad=True), randn(2, requires_grad=True)
    for _ in range(4):
        first, second = scan(lambda c, _: ((c[0].sin() * a, c[1].cos() * b), None), (a, b), length=3)[0]
        assert torch.autograd.grad(first.sum(), a) and torch.autograd.grad(second.sum(), b)


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        return v * 1.0

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.25


@pytest.mark.parametrize("jitted", [False, True])
def test_a_custom_function_on_a_carry_that_starts_without_a_gradient(jitted):
    def program(scan, w, xs):
        return scan(lambda v, x: (Spike.apply(v) + x * w, v), torch.zeros(3), xs)

    agree(jitspec.jit(program) if jitted else program, randn(3, requires_grad=True), randn(5, 3))


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_step_sees_the_layouts_that_the_loop_would_give_it(native_loops, reverse, jitted):
    def program(scan, init, xs):
        def step(h, x):
            return F.dropout(x, 0.5) + h, x.t().view(-1)

        return scan(step, init.expand(4, 3), xs.mT, reverse=reverse)

    fast = jitspec.jit(lambda init, xs: program(scan, init, xs))
    agree(
        lambda runner, *args: fast(*args) if jitted and runner is scan else program(runner, *args),
        randn(3),
        randn(6, 3, 4),
    )
    assert native_loops


def test_a_dict_carry_may_come_back_in_another_order():
    init = {"a": torch.zeros(1), "b": torch.ones(1)}
    final, _ = scan(lambda c, _: ({"b": c["b"] * 2, "a": c["a"] + 1}, None), init, length=3)
    assert (final["a"], final["b"]) == (3, 8)


def test_a_vectorised_jacobian():
    w = randn(3, 3, requires_grad=True)

    def program(scan, xs):
        def run(xs):
            return scan(lambda h, x: ((h @ w + x).tanh(), None), torch.zeros(1, 3), xs)[0]

        return torch.autograd.functional.jacobian(run, xs, vectorize=True)

    agree(program, randn(4, 1, 3))


def test_each_step_draws_new_numbers(native_loops):
    def program(scan, xs):
        return scan(lambda h, x: (F.dropout(h + x, 0.4), h + torch.randn_like(h)), torch.ones(6), xs)

    agree(program, randn(11, 6, requires_grad=True))
    agree(program, randn(11, 6))
    assert native_loops


def test_a_new_closure_hits_and_a_changed_capture_is_noticed():
    def run(gain, w):
        return scan(lambda h, x: (h * gain + x * w, None), torch.ones(2), torch.ones(3, 2))[0]

    for gain in (1, 1, 1, 1, 2, 2):
        w = randn(2)
        torch.testing.assert_close(run(gain, w), gain**3 + w * (gain**2 + gain + 1))
    assert len(entries(scan)) == 2


def test_a_captured_float_may_change_on_every_call(native_loops):
    for dt in torch.rand(12).tolist():
        agree(lambda scan, x: scan(lambda h, _: (h - dt * h.sin(), h), x, length=5), randn(3), calls=1)  # noqa: B023
    assert native_loops


@pytest.mark.parametrize("grad", [False, True])
def test_inside_a_jitted_function(native_loops, grad):
    cell = nn.GRUCell(3, 4).requires_grad_(grad)
    cell.gain = 1

    def model(scan, xs):
        shift = xs.mean()
        h, ys = scan(lambda h, x: (cell(x + shift, h) * cell.gain, h), torch.zeros(2, 4), xs * 2)
        return h.exp(), ys

    fast = jitspec.jit(lambda xs: model(scan, xs))
    for cell.gain in (1, 0.5):
        agree(
            lambda runner, xs: fast(xs) if runner is scan else model(loop, xs),
            randn(30, 2, 3, requires_grad=grad),
        )
    counted(fast, randn(30, 2, 3, requires_grad=grad), expect="hit")
    last_step = 18 if grad else 0  # under autograd its operators follow the loop
    assert native_loops and len(entries(fast)[0].trace.graph.nodes) < 12 + last_step


def test_it_hits_when_its_caller_falls_back_on_new_lengths():
    fast = jitspec.jit(lambda xs: scan(lambda h, x: (h + x, h), torch.zeros(2), xs), dynamic=False)
    before = jitspec.stats(scan)
    for steps in range(2, 300):
        assert fast(torch.ones(steps, 2))[0].tolist() == [steps, steps]
    assert jitspec.stats(fast).fallbacks and jitspec.stats(scan).hits - before.hits > 290


@pytest.mark.parametrize("jitted", [False, True])
def test_a_step_that_cannot_be_traced_runs_as_the_plain_loop(jitted):
    def program(scan, xs):
        seen, total = [], torch.zeros(2)

        def step(h, x):
            seen.append(x)
            total.add_(x)
            return h * len(seen) + x if x.sum() > 0 else h, total.clone()

        return scan(step, torch.ones(2), xs), total

    agree(jitspec.jit(program) if jitted else program, randn(5, 2))


def test_writes_to_the_carry_and_inputs_reach_the_caller():
    h, xs = torch.zeros(2, 3).t(), torch.ones(2, 4, 3).permute(1, 2, 0)
    scan(lambda h, x: (h.add_(x.mul_(2)), None), h, xs)
    assert h.eq(8).all() and xs.eq(2).all()


def test_python_numbers_and_dataclasses_in_the_carry():
    @dataclasses.dataclass
    class Counter:
        total: torch.Tensor
        steps: int

    final, ys = scan(
        lambda c, x: (Counter(c.total + x, c.steps + 1), c.total), Counter(torch.zeros(()), 0), torch.ones(3)
    )
    assert (final.total, final.steps, ys.tolist()) == (3, 3, [0, 1, 2])


def test_an_index_out_of_range_raises_as_in_eager(native_loops):
    table = randn(5, 2)
    for _ in range(4):
        scan(lambda h, i: (h + F.embedding(i, table), None), torch.zeros(2), torch.tensor([0, 4, 1]))
    with pytest.raises(IndexError):
        scan(lambda h, i: (h + F.embedding(i, table), None), torch.zeros(2), torch.tensor([0, 5, 1]))
    assert native_loops


def test_double_backward():
    def program(scan, xs, w):
        h, _ = scan(lambda h, x: ((h @ w + x).tanh(), None), torch.zeros(1, 3), xs)
        return torch.autograd.grad(h.sum(), xs, create_graph=True)

    agree(program, randn(4, 1, 3, requires_grad=True), randn(3, 3, requires_grad=True))


def test_no_steps():
    init = randn(2)
    assert scan(lambda h, x: (h + x, h), init, randn(0, 2)) == (init, None)


def keep(carry, x):
    return carry, None


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scan(3, randn(2), randn(4)), "step must be callable"),
        (
            lambda: scan(keep, randn(2), {"a": randn(4), "b": [randn(5)]}),
            r"xs\['b'\]\[0\] has leading size 5",
        ),
        (lambda: scan(keep, randn(2), randn(4), length=3), "xs has leading size 4, but length is 3"),
        (lambda: scan(keep, randn(2), None), "xs or length"),
        (lambda: scan(keep, randn(2), (randn(4), 1.5)), r"xs\[1\] must be a tensor"),
        (lambda: scan(lambda c, x: ((c.h, c.c), x), State(randn(2), randn(2)), randn(4)), "carry is a tuple"),
        (
            lambda: scan(lambda c, x: (State(c.h, c.c[1:]), x), State(randn(2), randn(2)), randn(4)),
            r"carry.c is f32\[1\]",
        ),
        (
            lambda: scan(lambda c, x: ([c[0].double()], x), [randn(2)], randn(4)),
            r"carry\[0\] is f64\[2\], was f32",
        ),
        (lambda: scan(lambda c, x: c, randn(2), randn(4)), "must return a pair"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
