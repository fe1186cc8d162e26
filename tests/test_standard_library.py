"""The pure parts of the standard library hit, and what they read and write is guarded and replayed."""

import bisect
import collections
import functools
import heapq
import itertools
import json
import operator
import os
import pathlib
import struct
import types

import pytest
import torch
from checks import assert_native, assert_same

import jitspec

X = torch.linspace(-1, 1, 5)
Point = collections.namedtuple("Point", "x y")


def world():
    return types.SimpleNamespace(
        edges=[1, 5, 9],
        table={"a": 1, "b": 2},
        names=["a", "b", "a"],
        inner=types.SimpleNamespace(scale=2),
        get=operator.attrgetter("inner.scale"),
        pick=operator.itemgetter("a", "b"),
        method=operator.methodcaller("clamp", min=0),
        limits=torch.finfo(torch.float32),
    )


def change(w):
    w.edges.insert(0, 0)
    w.table["a"], w.names[0], w.inner.scale = 7, "b", 3
    w.pick, w.method = operator.itemgetter("b", "b"), operator.methodcaller("clamp", max=0)
    w.limits = torch.finfo(torch.float16)


@functools.singledispatch
def scale_of(obj):
    return 1


@scale_of.register
def _(obj: list):
    return len(obj)


def pops_the_least(w):
    heap = []
    for edge in w.edges:
        heapq.heappush(heap, edge)
    return heapq.heappop(heap)


def matches(w):
    match w.table:
        case {"a": value}:
            return value


NUMBERS = [
    lambda w: bisect.bisect_right(w.edges, 6),
    lambda w: w.get(w) + operator.attrgetter("scale")(w.inner),
    lambda w: sum(w.pick(w.table)),
    lambda w: w.method(X),
    lambda w: next(map(operator.attrgetter("scale"), [w.inner])),
    lambda w: w.table[max(w.table, key=w.table.get)],
    lambda w: sum(map(w.edges.__getitem__, [0, 1])),
    lambda w: functools.reduce(getattr, ["scale", "real"], w.inner),
    lambda w: len(functools.reduce(operator.iadd, [w.edges, w.names], [])),
    lambda w: heapq.nsmallest(2, w.edges)[1],
    lambda w: collections.Counter(w.names).most_common(1)[0][1] + collections.Counter(w.names)["a"],
    lambda w: Point(1, 2)._replace(y=w.inner.scale).y,
    lambda w: json.loads(json.dumps(w.table, sort_keys=True))["a"],
    lambda w: ord(os.path.basename(pathlib.PurePath("/") / w.names[0])),
    lambda w: struct.pack("i", w.edges[0])[0] + sum(itertools.tee(w.edges)[1]),
    lambda w: sum(filter(lambda edge: edge < 6, w.edges[:2])) + next(map(lambda name: len(name), w.names)),
    lambda w: scale_of(w.edges),
    lambda w: w.limits.eps * 1000,
    pops_the_least,
    matches,
]


@pytest.mark.parametrize("number", NUMBERS)
def test_it_hits_and_sees_a_change(number):
    def function(w):
        return X * number(w)

    fast, w = jitspec.jit(function), world()
    for _ in range(2):
        for _ in range(5):
            assert_same(fast(w), function(w))
        assert_native(fast)
        before = function(w)
        change(w)
    assert not torch.equal(before, function(world()))
    assert jitspec.stats(fast).hits >= 6, str(jitspec.explain(fast))


@pytest.mark.parametrize("write", [heapq.heappush, bisect.insort, heapq.heapreplace, heapq.heappushpop])
def test_a_write_to_a_list_is_replayed(write):
    fast = jitspec.jit(lambda items: (X * 2, write(items, 4)))
    for _ in range(4):
        ours, theirs = [1, 5, 9], [1, 5, 9]
        assert fast(ours)[1] == write(theirs, 4) and ours == theirs
    assert jitspec.stats(fast).hits == 3


def test_a_bucket_of_a_tensors_value_needs_no_entry_of_its_own():
    fast = jitspec.jit(lambda x: x * bisect.bisect([0.5, 2.5, 4.5], x.max().item()))
    for scale in range(6):
        assert_same(fast(X * scale), X * scale * ((scale + 1) // 2))
    assert jitspec.stats(fast).misses == 1


def test_a_filter_pins_no_size():
    fast = jitspec.jit(
        lambda x: x.expand(*next(filter(lambda shape: shape is not None, [None, x.shape]))) * 2, dynamic=True
    )
    for size in range(3, 8):
        assert_same(fast(torch.ones(size)), torch.ones(size) * 2)
    assert jitspec.stats(fast).misses == 1


def test_collections_are_rebuilt():
    def function(x):
        groups = collections.defaultdict(list)
        groups["a"].append(x * 2)
        return groups, collections.Counter("abb"), collections.OrderedDict(b=x, a=x + 1)

    fast = jitspec.jit(function)
    for _ in range(4):
        got, want = fast(X), function(X)
        assert_same(got, want)
        assert [*map(type, got)] == [*map(type, want)] and got[0]["new"] == []
    assert jitspec.stats(fast).hits == 3


def test_the_environment_is_guarded(monkeypatch):
    fast = jitspec.jit(lambda x: x * int(os.environ.get("JITSPEC_TEST_SCALE", "1")))
    for scale in (1, 1, 1, 2, 2):
        if scale > 1:
            monkeypatch.setenv("JITSPEC_TEST_SCALE", str(scale))
        assert_same(fast(X), X * scale)
    assert jitspec.stats(fast).hits == 3
