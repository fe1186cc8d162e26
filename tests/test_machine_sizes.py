"""The machine's part in general entries: variables, sizes, scratch memory, and what depends on work."""

import concurrent.futures
import ctypes
import functools
import itertools
import signal
import threading
from unittest import mock

import pytest
import torch
from checks import assert_native, counted, entries
from programs import fenced_intermediates
from test_interrupted_hits import alarm

import jitspec
from jitspec.backends import native
from jitspec.core import ir, sizes
from jitspec.core.ir import Diverged, Graph, Mode, Node, Value
from jitspec.core.sizes import Condition, Variable
from jitspec.core.tensor_spec import TensorSpec, contiguous_strides
from jitspec.host import building

aten = torch.ops.aten


def tensor(*shape, dtype=torch.float32):
    return Value(TensorSpec(torch.Tensor, shape, contiguous_strides(shape), dtype, torch.device("cpu")))


def integer(size):
    value = Value()
    value.integer = size
    return value


def node(op, *args, out, **flags):
    return Node(op, args, results=out, mode=Mode.current(), **flags)


def compiled(inputs, nodes, outputs, *conditions):
    graph = Graph(inputs, nodes, outputs, Mode.current(), is_general=True, conditions=conditions)
    program = native.compile_graph(graph)
    assert all(listing.text for listing in program.listings())
    return program


def of_ints(formula, *conditions):
    a, b = (Variable(name, hint, low=None).size for name, hint in (("a", 7), ("b", 3)))
    with sizes.Conditions():
        size = formula(a, b)
    out = integer(size)
    given = [Condition(condition(a, b), relation) for condition, relation in conditions]
    return compiled([integer(a), integer(b)], [node(ir.integer, size, out=out)], [out], *given).run


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: a * a * b * a - 3 * a * b + b - 5,
        lambda a, b: a // b + 1000 * (a % b),
        lambda a, b: (a + 3) // -4 - (-9) // b,
        lambda a, b: sizes.largest(a * b, -2) + sizes.largest(a, b + 1),
    ],
)
def test_sizes_are_computed_as_python_does(formula):
    run = of_ints(formula)
    for pair in itertools.product(range(-9, 10), [-4, -3, -1, 1, 2, 5]):
        assert run(pair, None) == (formula(*pair),)


def test_an_int_that_the_machine_cannot_hold_is_refused():
    run = of_ints(lambda a, b: a * a + a // b)
    assert run((1 << 31, 1), None) == ((1 << 62) + (1 << 31),)
    for pair in [(1 << 32, 1), (1 << 63, 1), (-(1 << 63), -1), (1, 0), (True, 1), (1.0, 1)]:
        with pytest.raises(Diverged):
            run(pair, None)
    with pytest.raises(Diverged):
        of_ints(lambda a, b: a * (1 << 64))((1, 1), None)


@pytest.mark.parametrize("relation", [">=", "==", "!="])
def test_conditions_are_checked(relation):
    shift = int(relation == "!=")
    run = of_ints(lambda a, b: a + b, (lambda a, b: a - 2 * b - 1 + shift, relation))
    for a, b in itertools.product(range(-4, 5), repeat=2):
        if Condition(a - 2 * b - 1 + shift, relation).holds({}):
            assert run((a, b), None) == (a + b,)
        else:
            with pytest.raises(Diverged):
                run((a, b), None)


def test_a_call_defines_a_variable_from_data():
    n, k = Variable("n", 9).size, Variable("k", 4, from_data=True).size
    x, found, count = tensor(n), tensor(k, 1, dtype=torch.int64), integer(n - k)
    nodes = [
        node(aten.nonzero.default, x, out=found, unsure=True, may_fail=True),
        node(ir.integer, n - k, out=count),
    ]
    program = compiled([x], nodes, [found, count], Condition(5 - k, ">="))
    for ones in (2, 5):
        rows, zeros = program.run((torch.arange(20).lt(ones).float(),), None)
        assert (len(rows), zeros) == (ones, 20 - ones)
    for data in (torch.zeros(8), torch.ones(8), torch.ones(1), torch.ones(2, 2), torch.ones(8)[::2], None):
        with pytest.raises(Diverged):
            program.run((data,), None)


def general(function, *args):
    fast = jitspec.jit(function, dynamic=True, warmup=0, strict=True)
    fast(*args)
    assert entries(fast)[0].trace.graph.is_general
    return fast


def check_hit(fast, *args):
    """It runs the entry's own table, and so cannot be served by replay or by another entry."""
    with mock.patch.object(building, "attempt", side_effect=AssertionError("it fell back")):
        got = entries(fast)[-1].native.run(args, {})
    torch.testing.assert_close(got, fast.__wrapped__(*args))


def test_a_size_that_fails_a_condition_is_a_miss():
    fast = general(lambda x, y: x + y if len(x) > 4 else x - y, torch.ones(7), torch.ones(7))
    check_hit(fast, torch.rand(5), torch.rand(5))
    run, good = assert_native(fast).run, torch.ones(6)
    for x, y in [(good[:4], good[1:5]), (torch.ones(5), good), (good.double(), good), (good[None], good)]:
        assert run((x, y), {}) is ir.MISS


def test_an_int_too_large_for_the_machine_is_replayed():
    fast = general(lambda x, n: (x + 1, n * n + 1), torch.ones(3), 5)
    fast(torch.ones(3), 6)  # an int becomes a variable once it changes
    check_hit(fast, torch.ones(4), 1 << 31)
    for number in (1 << 40, 1 << 70):
        assert counted(fast, torch.ones(4), number, expect="hit")[1] == number * number + 1


def test_what_a_pass_assumes_is_checked_before_any_effect(monkeypatch):
    def narrow(lowered):
        assert lowered.graph.inputs[0].spec.shape[0] < 10

    monkeypatch.setattr(native, "PASSES", (*native.PASSES, narrow))
    fast = general(lambda x: x.add_(1) * 2, torch.ones(7))
    assert len(assert_native(fast).conditions) == 1
    with pytest.raises(AssertionError, match="fell back"):
        check_hit(fast, torch.ones(10))
    x = torch.ones(10)
    assert counted(fast, x, expect="hit").tolist() == [4] * 10 and x.tolist() == [2] * 10


def test_a_size_from_data_that_fails_undoes_the_writes():
    fast = general(lambda x: x.sub_(1)[x > 0] * 2, torch.arange(6.0))
    run, x = assert_native(fast).run, torch.zeros(40)
    with pytest.raises(Diverged):
        run((x,), {})
    assert not x.any() and x._version == 0


def test_inputs_that_overlap_only_at_a_larger_size_are_replayed():
    def function(out, x):
        out.copy_(x.flip(0) + 1)
        return x * 1

    fast = general(function, torch.ones(3), torch.ones(3))
    ours, theirs = torch.arange(40.0), torch.arange(40.0)
    got = counted(fast, ours[:30], ours[10:], expect="hit")
    torch.testing.assert_close((got, ours), (function(theirs[:30], theirs[10:]), theirs))


def pairs(x):
    """Needs scratch memory for len(x) ** 2 floats."""
    return (x[:, None] - x).softmax(1).softmax(0).sum(1)


def test_scratch_memory_follows_the_size_and_is_given_back():
    fast = general(pairs, torch.rand(3))
    for size in (2, 300, 17, 301, 700, 5):
        check_hit(fast, torch.rand(size))
    before = allocated_bytes()
    fast(torch.rand(4200))  # more than `MAX_SPARE`
    check_hit(fast, torch.rand(9))
    assert allocated_bytes() - before < 1 << 20


def test_scratch_memory_can_be_fenced_at_every_size():
    with fenced_intermediates():
        fast = general(lambda x: pairs(x[x > 0.1]) + pairs(x).sum(), torch.linspace(0, 1, 8))
    assert len(assert_native(fast).conditions) == 1  # which bounds the mask
    for size in (3, 17, 64):
        check_hit(fast, torch.linspace(0, 1, size))


def allocated_bytes():
    """By glibc's `malloc`: `hblkhd` and `uordblks`."""

    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    if (ask := getattr(ctypes.CDLL(None), "mallinfo2", None)) is None:
        return 0
    ask.restype = Info
    counts = ask().counts
    return counts[4] + counts[7]


def test_scratch_memory_that_cannot_be_had_is_left_to_replay():
    fast = general(pairs, torch.rand(3))
    with pytest.raises(AssertionError, match="fell back"):
        check_hit(fast, torch.empty(1 << 26))
    check_hit(fast, torch.rand(9))


def test_steps_with_sizes_from_data_share_scratch_memory():
    def thin_out(x, steps):
        for _ in steps:
            x = x[x > x.min()]
            x = x + pairs(x) / 100
        return x

    torch.manual_seed(0)
    few, many = (general(functools.partial(thin_out, steps=range(n)), torch.rand(60)) for n in (2, 8))
    assert assert_native(many).scratch_bytes < 1.2 * assert_native(few).scratch_bytes
    for size in (12, 200):
        check_hit(many, torch.rand(size))


def test_threads_share_an_entry_at_different_sizes():
    fast = general(pairs, torch.rand(3))
    inputs = [torch.rand(size) for size in (600, 3, 700, 50, 650, 9)] * 3
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(fast, inputs)), list(map(pairs, inputs)))
    assert len(entries(fast)) == 1


def test_an_entry_that_was_recorded_small_is_interrupted_when_it_runs_large():
    def steps(done, x):
        for step in range(len(marks := done.unbind())):
            x = (x[:, None] - x).sin().mean(1)
            marks[step].copy_(x[0].isfinite())
        return x

    fast, done = general(steps, torch.zeros(60), torch.rand(3)), torch.zeros(60)
    assert_native(fast, whole=False)
    # The sender needs the GIL.
    sender = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGVTALRM))
    with alarm():
        sender.start()
        fast(done, torch.rand(4000))
    sender.join()
    assert done[-1] == 0 and len(entries(fast)) == 1


def test_a_graph_that_is_replayed_whole_has_native_guards(monkeypatch):
    monkeypatch.setattr(native.lowering, "lower", lambda graph: ir.need(False, "it is a test"))
    fast = general(lambda x: (x * 2, len(x) * 3), torch.ones(5))
    assert not assert_native(fast, whole=False).groups
    check_hit(fast, torch.rand(8))
    assert entries(fast)[0].native.run((torch.rand(1),), {}) is ir.MISS


@pytest.mark.parametrize("reverse", [False, True])
def test_the_rows_of_a_scan_define_variables(reverse):
    n = Variable("n", 5).size
    carry, row, total = tensor(3), tensor(n, 3), tensor(3)
    shifted = tensor(n, 3)
    nodes = [
        node(aten.add.Tensor, row, carry, out=shifted),
        node(aten.sum.dim_IntList, shifted, [0], out=total),
    ]
    body = Graph([carry, row], nodes, [total, shifted], Mode.current(), is_general=True)
    scan = ir.Scan(body, carried=1, scanned=1, reverse=reverse)
    run = native.compile_loop(scan).run
    for length, size in [(1, 2), (4, 19)]:
        start, rows, stack = torch.rand(3), torch.rand(length, size, 3), torch.empty(length, size, 3)
        expected = scan.run(lambda h, x: ((x + h).sum(0), x + h), length, start, rows)
        torch.testing.assert_close((*run((length, start, rows, stack), None), stack), expected)
        with pytest.raises(Diverged):
            run((length, start, rows, stack[:, 1:].contiguous()), None)
