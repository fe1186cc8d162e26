"""Orders a few integer keys by counting how many precede each. That takes quadratic time, but no branches."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from .procedure import Array, Integer, Value, Variable

LANES = 16  # on every processor
MAX_VECTORS = 5  # whose counts stay in registers
SLACK = (MAX_VECTORS + 1) * LANES  # elements that an array needs beyond its last
_ONE_KEY = 1 << 20  # more than any sum of ranks


def vectors_for(count: int) -> int:
    return -(-count // LANES)


def count_if(counts: Variable, flags: Value) -> None:
    counts.set(counts.code.where(flags, counts + 1, counts))


def _ranks(keys: Array, count: Integer, vectors: int) -> Iterator[tuple[Integer, Value]]:
    """For each vector of keys, its start and how many keys are less than each. Some lie beyond `count`."""
    code = keys.code
    for start in code.range(0, count, vectors * LANES):
        starts = [start + number * LANES for number in range(vectors)]
        own = [keys.load(first, LANES) for first in starts]
        ranks = [code.variable(code.value(0, torch.int32), LANES) for _ in own]
        for i in code.range(0, count):
            key = keys[i]
            for rank, vector in zip(ranks, own, strict=True):
                count_if(rank, key < vector)
        yield from zip(starts, ranks, strict=True)


def threshold(keys: Array, length: Integer, wanted: int, vectors: int) -> Value:
    """A key that at least `wanted` keys do not exceed, and not many more.

    Keys are dealt out to the lanes of some vectors. It is the `wanted`-th least of the lanes' minima.
    """
    code, groups = keys.code, vectors * LANES
    least = [code.variable(keys.load(number * LANES, LANES)) for number in range(vectors)]
    padding = (length + LANES - 1) & -LANES
    for start in code.range(groups, length, groups):
        for number, minimum in enumerate(least):
            first = code.value(start + number * LANES).intrinsic("smin", padding)
            minimum.set(minimum.intrinsic("smin", keys.load(first, LANES)))
    minima = code.array(keys.dtype, groups)
    for number, minimum in enumerate(least):
        minima.store(number * LANES, minimum)
    found = code.variable(code.value(torch.iinfo(keys.dtype).min, keys.dtype), LANES)
    for start, ranks in _ranks(minima, groups, vectors):
        found.set(code.where(ranks < wanted, found.intrinsic("smax", minima.load(start, LANES)), found))
    return found.reduce("smax")


def rank(keys: Array, count: Integer, wanted: Integer, usual_count: int, ranks: Array) -> Value:
    """Fill in `ranks`. Returns whether each of the least `wanted` keys differs from all others."""
    code = keys.code
    end, limit = (code.value(number).to(torch.int32) for number in (count, wanted))
    tally = code.variable(code.value(0, torch.int32), LANES)
    for start, found in _ranks(keys, count, min(MAX_VECTORS, vectors_for(usual_count))):
        ranks.store(start, found)
        is_wanted = (code.positions(start, LANES) < end) & (found < limit)
        tally.set(code.where(is_wanted, tally + found + _ONE_KEY, tally))
    # Equal keys share the lowest of their ranks, which makes the sum smaller or the number larger.
    return tally.reduce("add").eq(limit * _ONE_KEY + (limit * (limit - 1) >> 1))
