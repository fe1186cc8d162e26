"""State that hides in C structs, equality that rests on identity, and structures of any depth or size."""

import collections
import types
import weakref

import pytest
import torch
from checks import assert_native, assert_same, counted, entries

import jitspec
from jitspec.backends.replay import guarding, source


def agree(fast, function, make_args, calls=4):
    for _ in range(calls):
        assert_same(fast(*make_args()), function(*make_args()))


@pytest.mark.parametrize("use", [lambda w: w, lambda w: w.copy()])
def test_deques_of_two_lengths_as_arguments(use):
    def f(window, x):
        window = use(window)
        window.append(x)
        return torch.stack(list(window)).sum(0)

    fast = jitspec.jit(f)
    for maxlen in (2, 5, None, 2):
        agree(fast, f, lambda n=maxlen: (collections.deque([torch.ones(1), torch.ones(1)], n), torch.ones(1)))
    assert jitspec.stats(fast).misses == 3


def test_default_factory_of_a_copy():
    def f(table, x):
        return x + table.copy()["absent"]

    fast = jitspec.jit(f)
    for factory in (int, lambda: 3, lambda: 4):
        agree(fast, f, lambda made=factory: (collections.defaultdict(made), torch.ones(1)))


def test_saved_program_takes_a_deque(tmp_path):
    fast = jitspec.jit(lambda window, table: torch.stack(list(window)).sum(0) * len(list(table)))
    args = collections.deque([torch.ones(1)], 3), collections.defaultdict(list, a=1)
    want = fast(*args)
    jitspec.save(fast, tmp_path)
    assert_same(jitspec.load(tmp_path)(*args), want)


class Machine:
    def warm_up(self):
        return 1

    def run(self):
        return 2


ONE, OTHER, LOG, OTHER_LOG = Machine(), Machine(), [], []


@pytest.mark.parametrize(
    ("question", "values"),
    [
        (lambda held: held == ONE.run, [ONE.warm_up, ONE.run, OTHER.run]),
        (lambda held: held in (ONE.run, OTHER.warm_up), [OTHER.run, ONE.run, OTHER.warm_up]),
        (lambda held: held != LOG.append, [OTHER_LOG.append, LOG.append]),
        (lambda held: held == weakref.ref(ONE), [weakref.ref(OTHER), weakref.ref(ONE)]),
        (lambda held: held == slice(ONE), [slice(OTHER), slice(ONE)]),
        (lambda held: held.__get__(ONE), [property(Machine.run), property(Machine.warm_up)]),
        (lambda held: held.__get__(ONE)(ONE), [staticmethod(Machine.run), staticmethod(Machine.warm_up)]),
    ],
)
def test_objects_that_differ_only_in_what_they_wrap(question, values):
    state = types.SimpleNamespace()

    def f(x):
        return x + question(state.held)

    fast = jitspec.jit(f)
    for state.held in values + values:
        agree(fast, f, lambda: (torch.ones(1),))


class Link:
    def __init__(self, parent):
        self.parent, self.reward = parent, 1.0


def chain(length, link=Link):
    last = None
    for _ in range(length):
        last = link(last)
    return last


def test_long_linked_list_is_native():
    def total(x, node):
        count = 0
        while node is not None:
            count, node = count + node.reward, node.parent
        return x + count

    fast, x = jitspec.jit(total), torch.ones(1)
    for length in (1500, 1501):
        for expect in ("miss", "hit", "hit"):
            assert_same(counted(fast, x, chain(length), expect=expect), x + length)
    assert_native(fast)
    assert len(str(jitspec.explain(fast))) < 5000
    assert len(entries(fast)[0].replay_source) < 1000 * 1500


@pytest.mark.parametrize("depth", [100, 400, 3000])
@pytest.mark.parametrize(
    "wrap", [lambda x, rest: (x, rest), lambda x, rest: {0: x, 1: rest}, lambda x, rest: (1, rest)]
)
def test_deep_results_and_state(wrap, depth):
    state = types.SimpleNamespace(trail=())

    def length(trail):
        count = 0
        while trail:
            count, trail = count + 1, trail[1]
        return count

    x = torch.ones(1)
    build = jitspec.jit(lambda x: chain(depth, lambda rest: wrap(x, rest)))
    read = jitspec.jit(lambda x: x + length(state.trail))
    for _ in range(3):
        read(x)
    for _ in range(4):
        state.trail = build(x)
        assert length(state.trail) == depth
        assert read(x) == depth + 1


@pytest.mark.parametrize("backend", ["replay", "native"])
def test_many_guards_are_compiled_in_pieces(monkeypatch, backend):
    monkeypatch.setattr(guarding, "PIECE", 50)
    lengths = []

    def counting(text, *rest):
        lengths.append(text.count("\n"))
        return compile(text, *rest)

    monkeypatch.setattr(source, "compile", counting, raising=False)
    fast = jitspec.jit(lambda rows, x: x * sum(row[0] for row in rows), backend=backend)
    x, rows = torch.ones(1), [[n] for n in range(500)]
    for expect in ("miss", "hit", "hit"):
        assert counted(fast, rows, x, expect=expect) == 124750
    rows[400][0] = 0
    assert counted(fast, rows, x, expect="miss") == 124350
    assert max(lengths) < 150


@pytest.mark.parametrize(
    "ask", [lambda a, b: [a] == [b], lambda a, b: len({a, b}), lambda a, b: {a: 2}.get(b, 3)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_containers_find_a_nan_by_its_identity(ask, order):
    fast, x = jitspec.jit(lambda x, a, b: x * ask(a, b)), torch.ones(1)
    for is_same in [True, False][::order]:
        for _ in range(4):
            a = float("nan")
            b = a if is_same else float("nan")
            assert fast(x, a, b) == ask(a, b)
    assert jitspec.stats(fast).hits >= 5


def _in_tuple(holder, nan):
    holder.content = (1, (2, nan))
    return lambda other: holder.content == (1, (2, other))


def _in_frozenset(holder, nan):
    holder.content = frozenset({nan})
    return lambda other: len(holder.content | {other})


def _as_key(holder, nan):
    holder.content = {nan: 2}
    return lambda other: holder.content.get(other, 3)


def _in_key(holder, nan):
    holder.content = {(1, nan): 2}
    return lambda other: holder.content.get((1, other), 3)


def _among_keys(holder, nan):
    holder.content = {nan: 2}
    return lambda other: list(holder.content).count(other)


def _in_set(holder, nan):
    holder.content = {nan}
    return lambda other: holder.content == {other}


@pytest.mark.parametrize("store", [_in_tuple, _in_frozenset, _as_key, _in_key, _among_keys, _in_set])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("backend", ["replay", "native"])
def test_a_nan_in_outside_state_is_found_by_its_identity(store, order, backend):
    holder, x, stored = types.SimpleNamespace(), torch.ones(1), float("nan")
    ask = store(holder, stored)
    fast = jitspec.jit(lambda x, other: x * ask(other), backend=backend)
    for is_same in [True, False][::order]:
        for _ in range(4):
            other = stored if is_same else float("nan")
            assert fast(x, other) == ask(other)
    assert jitspec.stats(fast).hits >= 5
    for _ in range(2):
        store(holder, float("nan"))
        assert fast(x, stored) == ask(stored)


def test_each_nan_is_stored_under_a_key_of_its_own():
    table = {}
    fast = jitspec.jit(lambda key: table.__setitem__(key, 1))
    for count in range(1, 5):
        fast(float("nan"))
        assert len(table) == count
