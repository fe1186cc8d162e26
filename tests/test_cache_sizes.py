"""How the cache records, finds, drops, specialises and explains entries whose sizes vary."""

import copy
import gc
import pickle
import random
import types
import weakref
from xml.etree import ElementTree

import pytest
import torch
from checks import assert_same, counted, entries
from torch import nn, ones, randn

import jitspec
from jitspec import ArgumentSpec
from jitspec.cache import hot_sizes, table
from jitspec.cache.cache import Cache
from jitspec.core.key import generalise
from jitspec.frontend.wrappers import caches_of

pytestmark = pytest.mark.filterwarnings("ignore:jitspec")


def double(x):
    return x + x


def costly(x):
    """A few recordings of it use up the budget's opening balance."""
    for _ in range(5000):
        pass
    return x + x


def call_with(fast, sizes):
    for size in sizes:
        assert_same(fast(x := randn(size)), x + x)


def last_event(fast):
    return list(caches_of(fast)[0].history.counts)[-1]


def explained(fast, **flags):
    return " ".join(str(jitspec.explain(fast, **flags)).split())


@pytest.fixture
def lookups(monkeypatch):
    made, look_up = [], Cache._look_up
    monkeypatch.setattr(Cache, "_look_up", lambda *args: made.append(None) or look_up(*args))
    return made


# What is recorded


def test_a_growing_cache_takes_three_recordings():
    def step(state, x):
        state.past = x if state.past is None else torch.cat([state.past, x])
        return costly(state.past).sum(0)

    fast = jitspec.jit(step, backend="replay")
    for prompt in (7, 31, 19, 2):
        mine, theirs = types.SimpleNamespace(past=None), types.SimpleNamespace(past=None)
        for x in [randn(prompt, 3)] + [randn(1, 3) for _ in range(4)]:
            assert_same(fast(mine, x), step(theirs, x))
    assert jitspec.stats(fast)[:3] == (17, 3, 0)


def test_each_new_region_is_recorded_at_once():
    fast = jitspec.jit(costly, backend="replay")
    for shape in [(3, 4), (5, 6), (1, 7), (8, 1), (1, 1), (0, 2)]:
        counted(fast, ones(shape), expect="miss")
    for shape in [(9, 2), (1, 3), (4, 1)]:
        counted(fast, ones(shape), expect="hit")


def test_sizes_that_changed_together_share_a_variable():
    fast = jitspec.jit(lambda x, y: (x + 1, y + 1), backend="replay")
    for rows in (3, 4):
        fast(ones(rows), ones(rows))
    assert len(entries(fast)[-1].variables) == 1
    counted(fast, ones(5), ones(6), expect="miss")
    assert last_event(fast).reason == "y.shape[0] is 6, was n0, and n0 = x.shape[0] is 5"
    counted(fast, ones(7), ones(7), expect="hit")
    counted(fast, ones(9), ones(2), expect="hit")


def test_a_size_that_is_always_pinned_soon_stops_being_recorded():
    fast = jitspec.jit(lambda x: (costly(x), "." * len(x)), backend="replay")
    for size in range(2, 100):
        assert fast(ones(size))[1] == "." * size
    assert jitspec.stats(fast).misses <= 6
    assert last_event(fast).kind == "fallback" and "needs x.shape[0] as a constant" in last_event(fast).advice


def test_sizes_that_each_need_their_own_conditions_are_bounded():
    fast = jitspec.jit(lambda x: costly(x).split(2)[-1], backend="replay")
    for size in range(3, 200, 2):
        assert fast(ones(size)).tolist() == [2]
    assert jitspec.stats(fast).misses <= 9


def test_what_varied_outlives_the_entries():
    fast = jitspec.jit(lambda x, flag: x + x, backend="replay", maxsize=1)
    for size, flag in [(2, "a"), (3, "a"), (3, "b"), (3, "c")]:
        counted(fast, ones(size), flag, expect="miss")
    counted(fast, ones(9), "c", expect="hit")
    jitspec.clear(fast)
    for size in (3, 4):
        counted(fast, ones(size), "c", expect="miss")


def test_what_varied_keeps_no_class_alive():
    fast = jitspec.jit(lambda holder: holder.x + holder.shift, backend="replay", maxsize=1)
    holder = type("Holder", (), {"__slots__": ("x",), "shift": 1})()
    for size in (2, 3):
        holder.x = ones(size)
        fast(holder)
    reference = weakref.ref(type(holder))
    del holder
    fast(types.SimpleNamespace(x=ones(2), shift=1))
    gc.collect()
    assert reference() is None


# Which entries stay, and how they are found


def test_entries_without_hits_go_once_a_general_one_covers_them():
    fast = jitspec.jit(double, backend="replay")
    for shape in [(3, 4), (3, 5), (6, 7), (8, 9)]:
        fast(ones(shape))
    assert jitspec.stats(fast) == (1, 3, 0, 0, 1)


def test_entries_that_have_hits_or_are_not_covered_stay():
    fast = jitspec.jit(double, backend="replay")
    call_with(fast, [3, 3, 4, 5])
    assert jitspec.stats(fast).entries == 2
    fast = jitspec.jit(lambda x: x + x if len(x) > 3 else 2 * x, backend="replay")
    call_with(fast, [2, 4, 5])
    counted(fast, ones(2), expect="hit")
    fast = jitspec.jit(lambda x: x + x if x.sum() > 0 else x, backend="replay")
    for x in (-ones(2), ones(3), ones(4)):
        fast(x)
    counted(fast, -ones(2), expect="hit")


def test_an_odd_call_costs_one_lookup(lookups):
    fast = jitspec.jit(double, backend="replay")
    call_with(fast, [2, 3, 4, 5, 1, 6, 7, 8, 1, 9, 10, 11])
    lookups.clear()
    call_with(fast, [1, 2, 3, 4] * 5)
    assert len(lookups) == 5


def test_the_entry_for_an_empty_mask_is_not_tried_first():
    fast = jitspec.jit(lambda x: x[x > 0] + 1, backend="replay")

    def call(count):
        assert fast((torch.arange(9) < count).float()).tolist() == [2] * count

    for count in [3, 4, 5, 0, 6, 1, 7, 0, 2, 1, 3, 4]:
        call(count)
    tried = []
    for entry in entries(fast):
        entry.run = lambda *call, run=entry.replay: tried.append(None) or run(*call)
    for rare in (0, 1, 0):
        call(rare)
        tried.clear()
        for count in (5, 6, 7):
            call(count)
        assert len(tried) == 3


def test_a_tree_chooses_among_general_entries_with_a_pinned_size():
    fast = jitspec.jit(lambda x: (x + x, str(x.shape[1])), backend="replay", dynamic=True)
    for columns in range(2, 12):
        fast(ones(3, columns))
    for columns in range(2, 12):
        (entry,) = caches_of(fast)[0]._table.find((ones(5, columns),), {})
        assert entry.is_general and counted(fast, ones(5, columns), expect="hit")[1] == str(columns)


def test_lookups_of_general_entries_leave_python(monkeypatch):
    monkeypatch.setattr(table, "PACK_AFTER", 1)
    fast, sizes = jitspec.jit(double, warmup=0, dynamic=True), random.Random(0).choices([1, 2, 3], k=40)
    call_with(fast, sizes)
    monkeypatch.setattr(table, "key_of", None)
    call_with(fast, sizes)
    assert jitspec.stats(fast)[:3] == (78, 2, 0)


def test_the_general_key_leaves_out_only_what_may_vary():
    def key(*args):
        return generalise(ArgumentSpec.of(*args).key)

    x, y = ones(2, 3), ones(4, 5).t()
    assert key(x, (1, [2.0]), x) == key(y, (7, [0.5]), y)
    others = [
        (x, 1), (x, True), (x, 1.0), (x, int), (x, (1,)), (x, (1, 1)), (x, x), (x, y), (x, torch.Size([2])),
        (x, torch.Tensor), (ones(1, 3), 1), (ones(0, 3), 1), (ones(2), 1), (x.double(), 1),
        (nn.Parameter(x), 1), (nn.Parameter(y), 1), (x.as_subclass(type("Sub", (torch.Tensor,), {})), 1),
    ]  # fmt: skip
    assert len({key(*args) for args in others}) == len(others)


# Hot sizes


@pytest.fixture
def cheap_compiles(monkeypatch):
    monkeypatch.setattr(hot_sizes, "COMPILE_PER_STEP", 4)
    monkeypatch.setattr(hot_sizes, "LOST_PER_TRY", 0)


def hot_of(fast):
    return entries(fast)[-1].hot_sizes


def general_calls(fast):
    """One item for each later call that the general code serves."""
    made, hot = [], hot_of(fast)
    hot._general = lambda *call, run=hot._general: made.append(None) or run(*call)
    return made


@pytest.mark.parametrize("hot", [[20], [20, 30]])
def test_a_hot_size_gets_specialised_code_and_uses_it(cheap_compiles, hot):
    fast, inputs = jitspec.jit(double), [randn(size) for size in hot]
    call_with(fast, range(2, 10))
    for x in inputs * (700 // len(hot)):
        fast(x)
    assert sorted(hot_of(fast).specialised) == [(size,) for size in hot]
    general = general_calls(fast)
    call_with(fast, [*hot, 7, *hot])
    assert len(general) == 1 and jitspec.stats(fast).misses == 2
    assert "Specialised for: n0 = " in explained(fast)


def test_random_sizes_are_not_specialised(cheap_compiles):
    fast, inputs = jitspec.jit(double), [ones(size) for size in range(2, 66)]
    for x in random.Random(0).choices(inputs, k=5000):
        fast(x)
    assert not hot_of(fast).specialised


def test_a_hot_size_waits_until_compiling_pays():
    fast, x = jitspec.jit(double), ones(5)
    call_with(fast, [2, 3, 4])
    for _ in range(3000):
        fast(x)
    assert not hot_of(fast).specialised


def test_a_size_that_had_its_own_entry_keeps_its_code():
    fast = jitspec.jit(double)
    call_with(fast, [5] * 4 + [6, 7, 8, 9, 10])
    general = general_calls(fast)
    call_with(fast, [5] * 10)
    assert not general


def test_specialised_code_takes_ints_state_and_gradients(cheap_compiles):
    layer, state = nn.Linear(3, 3), types.SimpleNamespace(seen=0)

    def f(x, start):
        state.seen = len(x) + start
        return layer(x[start:]).tanh().sum(), len(x)

    fast = jitspec.jit(f)
    for rows, start in [(8, 2), (9, 3), (10, 4), (11, 5)]:
        fast(randn(rows, 3), start)
    x = randn(12, 3)
    for _ in range(700):
        fast(x, 4)
    assert hot_of(fast).specialised[12, 4] is not None
    for start in (4, 3):
        state.seen = 0
        got = counted(fast, x, start, expect="hit")
        assert state.seen == 12 + start
        assert_same(got, want := f(x, start))
        assert_same(*(torch.autograd.grad(loss, layer.weight) for loss, _ in (got, want)))


def test_specialised_code_checks_the_strides_that_decide_a_memory_format(cheap_compiles):
    fast = jitspec.jit(double)
    for size in [2, 3, 4] + [5] * 700:
        fast(ones(1, size, 1, 1))
    assert hot_of(fast).specialised
    counted(fast, ones(5).as_strided((1, 5, 1, 1), (5, 1, 5, 5)), expect="miss")


def test_a_hot_size_is_recorded_anew_if_there_are_sizes_from_data(cheap_compiles):
    def f(x):
        noise = torch.rand(1)
        return x[x > 0] + noise

    fast = jitspec.jit(f)
    for size in [2, 3, 4, 5] + [9] * 300:
        fast(ones(size))
    general = next(entry for entry in entries(fast) if entry.is_general)
    assert jitspec.stats(fast).misses == 3 and entries(fast)[-1].native in general.hot_sizes._in_use
    for x in (ones(7), ones(8), ones(9), torch.arange(9.0), ones(9)):
        torch.manual_seed(0)
        got = counted(fast, x, expect="hit"), torch.rand(1)
        torch.manual_seed(0)
        assert_same(got, (f(x), torch.rand(1)))
    assert not general.hot_sizes._in_use


# The option


@pytest.mark.parametrize("value", [0, 1, "auto"])
def test_dynamic_takes_only_bools_and_none(value):
    with pytest.raises(TypeError, match="dynamic must be True, False or None"):
        jitspec.jit(double, dynamic=value)


@pytest.mark.parametrize(("dynamic", "misses"), [(True, 1), (None, 2), (False, 4)])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_dynamic_survives_copies_of_modules_and_methods(dynamic, misses, duplicate):
    layer = nn.Linear(3, 2)
    for target in (layer, layer.forward):
        fast = duplicate(jitspec.jit(target, dynamic=dynamic, backend="replay", strict=True))
        for rows in (2, 3, 4, 5):
            assert_same(fast(x := randn(rows, 3)), layer(x))
        assert jitspec.stats(fast)[:3] == (4 - misses, misses, 0)


@pytest.mark.parametrize("training", [False, True])
def test_a_precision_policy_serves_every_size(training):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()).train(training)
    policy = jitspec.Precision(torch.float64, torch.float32)
    fast, eager = (jitspec.jit(copy.deepcopy(model), precision=policy) for _ in range(2))
    for rows in (5, 6, 7, 8, 33):
        with torch.no_grad():
            got = fast(x := randn(rows, 4))
            with jitspec.disable():
                assert_same((got, fast.state_dict()), (eager(x), eager.state_dict()))
    assert jitspec.stats(fast)[:3] == (3, 2, 0) and entries(fast)[-1].native


# Reports


def bounded(x, step):
    if len(x) > 10:
        return x
    return x * step


def test_explain_shows_variables_conditions_and_why_they_failed():
    fast, line = jitspec.jit(bounded, warmup=0), bounded.__code__.co_firstlineno + 1
    fast(ones(3, 2), 1)
    fast(ones(4, 2), 2)
    assert last_event(fast).advice == "Nothing: x.shape[0] is now a variable, so other values will be hits."
    text = explained(fast)
    assert "x: f32[n0,2], step: n1" in text and "Variables: n0 = x.shape[0], at least 2; n1 = step" in text
    assert "Conditions: n0 <= 10 (" in text and f"test_cache_sizes.py:{line})" in text and "pad" not in text
    assert "step is n1 n0 <= 10" in explained(fast, guards=True, graph=True, code=True)
    page = jitspec.explain(fast).html()
    assert "n0 &lt;= 10" in page and "f32[n0,2]" in page[page.index("<svg") :]
    ElementTree.fromstring(page[page.index("<svg") : page.index("</svg>") + len("</svg>")])
    counted(fast, ones(12, 2), 3, expect="miss")
    assert last_event(fast).reason == "n0 <= 10 does not hold, since n0 = x.shape[0] is 12"
    assert last_event(fast).place == (__file__, line)


def test_explain_names_the_line_that_pinned_a_size():
    def f(x):
        return x + x, "." * len(x)

    fast, place = jitspec.jit(f, backend="replay"), f"test_cache_sizes.py:{f.__code__.co_firstlineno + 1}"
    for size in (3, 4):
        fast(ones(size))
    assert "Pinned: x.shape[0] to 4 (" in explained(fast) and f"{place})" in explained(fast)
    assert f"{place} needs x.shape[0] as a constant" in last_event(fast).advice
