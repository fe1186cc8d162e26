"""The final carry of a scan is tied to other tensors as that of the plain loop is."""

import collections
import dataclasses

import pytest
import torch
from checks import entries
from test_scan import loop, native_loops  # noqa: F401
from torch import randn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import jitspec
from jitspec import scan
from jitspec.loops import tracing


def is_the_row(c, x, w):
    h = (c[0] * w + x + c[1]).tanh()
    return (h, c[1] * 0.5), h


def feeds_the_row(c, x, w):
    h = (c[0] * w + x + c[1]).tanh()
    return (h, c[1] * 0.5), {"out": (h * w).sin(), "first": h[0]}


def feeds_the_other(c, x, w):
    cell = c[1] * w + c[0] + x
    return (h := cell.tanh(), cell), h


def twice(c, x, w):
    h = (c[0] * w + c[1] + x).tanh()
    return (h, h), h * 2


def gated(c, x, w):
    """As in torch's LSTM cell, some of the work is done in place."""
    gate, new = (torch.cat([c[0] * w, c[0] + x])).unsafe_chunk(2)
    cell = (c[1] * gate.sigmoid_()).add_(new.tanh_())
    return (h := gate * cell.tanh() + x * c[1], cell), h


def read_before_a_write(c, x, w):
    cell = c[1] * w + c[0] + x
    return (cell.sin().clone().mul_(2), cell), c[0]


STEPS = {
    "gated": gated,
    "read before a write": read_before_a_write,
    "gated by the input": lambda c, x, w: ((h := c[0] * w + c[1], c[1] * 0.5), h * x.sigmoid()),
    "is the row": is_the_row,
    "feeds the row": feeds_the_row,
    "feeds the other": feeds_the_other,
    "twice": twice,
    "constant": lambda c, x, w: (((c[0] * c[1] + x * w).tanh(), c[1]), c[1]),
    "previous input": lambda c, x, w: (((c[0] * w + c[1]).tanh(), x), c[0]),
    "delayed input": lambda c, x, w: ((c[1], x), c[0] * w),
    "delayed state": lambda c, x, w: ((c[1], (c[0] + c[1] * w + x).tanh()), c[1].sin()),
    "captured": lambda c, x, w: (((c[0] * c[1] + x).tanh(), w), c[0]),
    "swapped": lambda c, x, w: ((c[1], c[0]), c[0] * x * w),
    "halves": lambda c, x, w: ((torch.cat(c) * w[0] + x[0]).tanh().chunk(2), c[0]),
}


def observe(run, a, b, xs, w):
    """Values, which tensors are one or share memory, and what reaches the final carry from each result."""
    carry, ys = run(a, b, xs, w)
    tensors = [*carry, a, b, xs, w]
    same = [[s is t for s in tensors] for t in carry]
    shared = [
        [s.untyped_storage().data_ptr() == t.untyped_storage().data_ptr() for s in tensors] for t in carry
    ]
    results = [t for t in tree_leaves((carry, ys)) if t.requires_grad]
    wanted = [t for t in tensors if t.requires_grad]
    grads = [torch.autograd.grad(t.sum(), wanted, retain_graph=True, allow_unused=True) for t in results]
    if results and not carry[0].is_leaf:
        carry[0].register_hook(lambda grad: None if grad is None else grad * 3)
        grads.append(torch.autograd.grad(sum(t.sin().sum() for t in results), wanted, allow_unused=True))
    return carry, ys, same, shared, grads


@pytest.mark.parametrize(
    ("grad", "reverse", "jitted"), [(True, False, False), (True, True, True), (False, True, False)]
)
@pytest.mark.parametrize("name", STEPS)
def test_the_final_carry(native_loops, name, grad, reverse, jitted):  # noqa: F811
    def through(runner):
        return lambda a, b, xs, w: runner(lambda c, x: STEPS[name](c, x, w), (a, b), xs, reverse=reverse)

    run = jitspec.jit(through(scan)) if jitted else through(scan)
    for length in (6, 6, 6, 6, 2, 1):
        inputs = [t.requires_grad_(grad) for t in (randn(3), randn(3), randn(length, 3), randn(3))]
        assert_close(observe(run, *inputs), observe(through(loop), *inputs), rtol=1e-4, atol=1e-5)
    assert not jitted or jitspec.stats(run).hits >= 3
    if not grad:
        assert bool(native_loops) == (name != "swapped")


@pytest.mark.parametrize(
    "name", ["is the row", "feeds the row", "feeds the other", "gated", "gated by the input"]
)
def test_training_stays_native(native_loops, name):  # noqa: F811
    w = randn(3, requires_grad=True)

    def step(c, x):
        (h, other), y = STEPS[name](c, x, w)
        return (h, other + h.detach() * w), y

    for _ in range(3):
        tree_leaves(scan(step, (randn(3), randn(3)), randn(9, 3))[1])[0].sum().backward()
    assert len(native_loops) == 2  # forward and backward


@pytest.mark.parametrize("jitted", [False, True])
def test_the_last_step_saves_the_final_carry(jitted):
    w, xs = randn(3, requires_grad=True), randn(5, 3)

    def through(runner):
        return lambda: runner(lambda h, x: ((h * w + x).tanh(), h * x), torch.ones(3), xs)[0]

    def gradients(run):
        h = run()
        h.data.mul_(0.5)
        (first,) = torch.autograd.grad(h.sum(), w, create_graph=True)
        second = torch.autograd.grad(first.sum(), [w, h], retain_graph=True)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            h.mul_(2).sum().backward()
        return first, second

    run = jitspec.jit(through(scan)) if jitted else through(scan)
    for _ in range(5):
        assert_close(gradients(run), gradients(through(loop)))


def test_the_last_step_of_an_lstm_is_a_hit():
    xs, hits = randn(5, 2, 3), tracing._single_steps.stats().hits
    cell, zeros = torch.nn.LSTMCell(3, 3), torch.zeros(2, 3)

    def step(state, x):
        state = cell(x, state)
        return state, state[0]

    for _ in range(4):
        (_, c), ys = scan(step, (zeros, zeros), xs)
    (_, want), rows = loop(step, (zeros, zeros), xs)
    assert_close(torch.autograd.grad(ys.sum(), c), torch.autograd.grad(rows.sum(), want))
    assert tracing._single_steps.stats().hits > hits


def test_a_constant_carry_is_returned_even_after_a_step_that_ran_singly():
    init = torch.zeros(()).expand(3), torch.ones(()).expand(3)
    for length in (1, 5, 5, 5):
        (total, constant), _ = scan(lambda c, _: ((c[0] + c[1], c[1]), None), init, length=length)
        assert constant is init[1] and total.eq(length).all()


def test_a_carry_that_is_written_in_place_is_returned():
    init = torch.zeros(2)
    assert scan(lambda h, x: (h.add_(x), None), init, torch.ones(3, 2))[0] is init


def keeps_one_order(c, x):
    return {"new": c["old"] + x, "old": c["new"]}, torch.cat(list(c.values()))


def turns_round(c, x):
    return {key: c[key] * 0.5 + x * i for i, key in enumerate(reversed(c))}, dict(c)


def nested(c, x):
    inner, y = keeps_one_order(c["state"], x)
    return {"state": collections.OrderedDict(inner)}, y


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("step", [keeps_one_order, turns_round, nested])
def test_each_step_sees_the_keys_in_the_order_that_the_last_left(native_loops, step, jitted):  # noqa: F811
    def run(xs):
        return scan(step, start(), xs)

    def start():
        init = {"old": torch.ones(2), "new": torch.zeros(2)}
        return {"state": collections.OrderedDict(init)} if step is nested else init

    run = jitspec.jit(run) if jitted else run
    for length in (7, 7, 7, 7, 1, 2):
        carry, rows, xs = start(), [], randn(length, 2)
        for x in xs:
            carry, y = step(carry, x)
            rows.append(y)
        ys = {key: torch.stack([y[key] for y in rows]) for key in y} if type(y) is dict else torch.stack(rows)
        got = run(xs)
        assert_close(got, (carry, ys))
        assert_close(tree_leaves(got[0]), tree_leaves(carry))
    assert bool(native_loops) == (step is not turns_round) and len(entries(scan)) == 2


@dataclasses.dataclass
class Memory:
    total: torch.Tensor


@pytest.mark.parametrize("jitted", [False, True])
def test_containers_that_the_step_changes_in_place_are_those_of_init(native_loops, jitted):  # noqa: F811
    def step(c, x):
        state, fresh = c
        state["h"] = state["h"] + x
        state["layers"][0].total = state["layers"][0].total + state["h"]
        return (state, [fresh[0] + x]), None

    def run(init, xs):
        return scan(step, init, xs)[0]

    run = jitspec.jit(run) if jitted else run
    for _ in range(4):
        memory, zero = Memory(torch.zeros(())), torch.zeros(())
        init = {"h": torch.zeros(()), "layers": [memory]}, [zero]
        state, fresh = run(init, torch.ones(4))
        assert state is init[0] and state["layers"][0] is memory and (state["h"], memory.total) == (4, 10)
        assert fresh == [4] and init[1][0] is zero
    assert native_loops and (not jitted or jitspec.stats(run).hits)


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("used", [(0,), (1,), (0, 1)])
def test_a_readouts_hook_is_called_only_if_the_loss_reaches_it(jitted, used):
    w, readout, xs = randn(3, requires_grad=True), randn(3, requires_grad=True), randn(6, 3)
    seen = []
    readout.register_hook(lambda gradient: seen.append(gradient * 1))

    def model(run):
        return run(lambda h, x: (h := (h * w + x).tanh(), h * readout), torch.zeros(3), xs)

    def gradients(call):
        w.grad = readout.grad = None
        seen.clear()
        results = call()
        sum(results[i].sum() for i in used).backward()
        return w.grad, readout.grad, list(seen)

    fast = (jitspec.jit if jitted else lambda f: f)(lambda: model(scan))
    for _ in range(6):
        assert_close(gradients(fast), gradients(lambda: model(loop)))
    if jitted:
        assert entries(fast)[0].native.backward


START = torch.ones(3)
IDENTITY_STEPS = {
    "in the first step": lambda c, x: ((c[0] + x, c[1] * 2), x * (c[0] is c[1])),
    "in later steps": lambda c, x: ((h := c[0] + x, h), x * (c[0] is c[1]) + torch.rand(3)),
    "with a captured tensor": lambda c, x: ((c[0] + x, c[0]), x * (c[1] is START)),
}


@pytest.mark.filterwarnings("ignore:jitspec")
@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("init", [(START, START), (START, START + 1)], ids=["twice", "apart"])
@pytest.mark.parametrize("name", IDENTITY_STEPS)
def test_a_step_sees_which_tensors_are_one_object(name, init, jitted):
    step, xs = IDENTITY_STEPS[name], randn(5, 3)
    fast = (jitspec.jit if jitted else lambda f: f)(lambda: scan(step, init, xs))
    for seed in range(6):
        torch.manual_seed(seed)
        got = fast(), torch.rand(1)
        torch.manual_seed(seed)
        assert_close(got, (loop(step, init, xs), torch.rand(1)))


def test_attention_in_a_step_is_still_a_loop():
    attention, memory, xs = torch.nn.MultiheadAttention(4, 2), randn(3, 4), randn(5, 1, 4)

    def step(carry, x):  # torch asks whether the query is the key
        return (h := attention(carry[0], memory, memory)[0] + carry[1], x * 2), h

    init, fast = (torch.zeros(1, 4),) * 2, jitspec.jit(lambda init: scan(step, init, xs), strict=True)
    with torch.no_grad():
        for _ in range(4):
            assert_close(fast(init), loop(step, init, xs))
    assert entries(fast)[0].native.loops
