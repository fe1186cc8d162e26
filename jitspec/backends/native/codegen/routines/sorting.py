"""`sort`, `topk` and `median` of one row.

Elements become integer keys whose ascending order is the one wanted. A few results are found by counting
how many keys precede each. `introsort` takes the rest, and any row in which ties decide the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...ir.algorithms import Median, Ordering, Sort, TopK
from ...ir.expressions import Expr, where
from ..target import Target
from .introsort import LANES, Items, Positions, count_if
from .operands import Operand
from .procedure import Array, Integer, Procedure, Value

MAX_COUNTED = 128  # results. Counting takes quadratic time.
MAX_ON_STACK = 2048  # elements of a row whose working memory is on the stack
RANKED_VECTORS = 5  # whose counts stay in registers
HEAP_RATIO = 64  # torch's `topk` uses a heap if the row has this many elements for each result
_RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ONE_RESULT = 1 << 20  # more than any sum of ranks below `MAX_COUNTED`


def _key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _key(x: Expr, descending: bool) -> Expr:
    dtype = _key_dtype(x.dtype)
    if x.is_float:
        bits, largest = (x + 0.0).bits_as(dtype), torch.iinfo(dtype).max  # the sum turns -0.0 into 0.0
        x = where(x.is_nan(), largest, where(bits < 0, bits ^ largest, bits))
    return ~x.to(dtype) if descending else x.to(dtype)


def _vectors(count: int) -> int:
    return -(-count // LANES)


@contextlib.contextmanager
def _arrays(code: Procedure, dtypes: list[torch.dtype], count: Integer) -> Iterator[list[Array]]:
    """Working memory. `count` must be a multiple of `LANES`."""
    if isinstance(count, int) and count <= MAX_ON_STACK:
        yield [code.array(dtype, count) for dtype in dtypes]
        return
    nbytes = code.value(count * sum(dtype.itemsize for dtype in dtypes) + 64)
    memory = code.call("ptr", "malloc", ("i64", nbytes.name))
    address = Value(code, code.do(f"ptrtoint ptr {memory} to i64"), torch.int64)
    code.fail_if(address.eq(0))
    with code.only_if(~address.eq(0)):
        arrays, free = [], code.at(memory, ((0 - address) & 63).name)
        for dtype in dtypes:
            arrays.append(Array(code, free, dtype))
            free = arrays[-1].after(count).pointer
        yield arrays
        code.call("void", "free", ("ptr", memory))


@contextlib.contextmanager
def _items(code: Procedure, how: Ordering, target: Target, row: Operand, stable: bool) -> Iterator[Items]:
    """The keys of the row, followed by a vector of the greatest key. The origins are not set."""
    (length,), (stride,), dtype = row.shape, row.strides, _key_dtype(row.dtype)
    room = (length + (RANKED_VECTORS + 2) * LANES) & -LANES
    with _arrays(code, [dtype, *[torch.int32] * 3], room) as (keys, origins, *spare):
        last = code.value(torch.iinfo(dtype).max, dtype).spread(LANES)

        def keys_at(start: Integer, count: Integer) -> Value:
            pointer = code.at(row.items[0].pointer, _index(start * stride * row.dtype.itemsize))
            elements = code.read(pointer, row.dtype, _index(stride), _index(count), LANES)
            vector = code.widen(code.evaluate(_key(elements.expr, how.descending)), LANES)
            return Value(code, vector.name, dtype, LANES)

        whole = length & -LANES
        for start in code.range(0, whole, LANES):
            keys.store(start, keys_at(start, LANES))
        for start in code.range(whole, length, LANES):
            is_inside = code.positions(start, LANES) < code.value(length).to(torch.int32)
            keys.store(start, code.where(is_inside, keys_at(start, length - whole), last))
        keys.store((length + LANES - 1) & -LANES, last)
        yield Items(code, keys, origins, spare, stable, target)


def _index(number: Integer) -> int | str:
    return number.name if isinstance(number, Value) else number


def _number(items: Items, length: Integer) -> None:
    for start in items.code.range(0, length, LANES):
        items.origins.store(start, items.code.positions(start, LANES))


def _store_results(origins: Array, values: Operand, indices: Operand, row: Operand) -> None:
    """Values are copied bit by bit, which keeps the signs of zeros and NaNs."""
    code, raw = origins.code, _RAW[row.dtype.itemsize]
    source, target = (Array(code, operand.items[0].pointer, raw) for operand in (row, values))
    for i in code.range(0, values.shape[0]):
        indices[i] = origin = origins[i].to(torch.int64)
        target[i * values.strides[0]] = source[origin * row.strides[0]]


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


def _threshold(keys: Array, length: Integer, wanted: int, vectors: int) -> Value:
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


def _order_by_counting(
    items: Items, keys: Array, origins: Array | None, count: Integer, wanted: int
) -> Value:
    """Put the origins of the least `wanted` keys in order. Returns whether they are free of ties."""
    code, places = items.code, items.spare[1]
    vectors = min(RANKED_VECTORS, _vectors(count if isinstance(count, int) else 2 * wanted))
    tally = code.variable(code.value(0, torch.int32), LANES)
    for start, ranks in _ranks(keys, count, vectors):
        places.store(start, ranks)
        is_inside = code.positions(start, LANES) < code.value(count).to(torch.int32)
        tally.set(code.where(is_inside & (ranks < wanted), tally + ranks + _ONE_RESULT, tally))
    for i in code.range(0, count):
        items.origins[places[i]] = i if origins is None else origins[i]
    # Equal keys share the lowest of their ranks, which makes the sum smaller or the number larger.
    return tally.reduce("add").eq(wanted * _ONE_RESULT + sum(range(wanted)))


def _try_counting(items: Items, length: Integer, wanted: Integer) -> Value | bool:
    """Whether it has put the origins of the first `wanted` items in order. It leaves the keys as they are."""
    code, keys = items.code, items.keys
    if not isinstance(wanted, int) or wanted > MAX_COUNTED:
        return False
    vectors = _vectors(wanted * 3 // 2)  # with this many groups, there are about as many candidates
    if isinstance(length, int) and length <= (vectors + 1) * LANES:
        return _order_by_counting(items, keys, None, length, wanted)
    threshold = code.variable(code.value(torch.iinfo(keys.dtype).max, keys.dtype))
    with code.only_if(length > vectors * LANES):
        threshold.set(_threshold(keys, length, wanted, vectors))
    candidates = Positions(code, items.spare[0], items.target)
    are_sparse = isinstance(length, int) and length > 8 * LANES * wanted
    for start in code.range(0, length, LANES):
        is_candidate = keys.load(start, LANES) <= threshold
        with code.only_if(is_candidate.any() if are_sparse else True):
            candidates.append(start, is_candidate)
    # Padding is a candidate only if all keys are.
    count, most = candidates.count.intrinsic("smin", length), 4 * vectors * LANES
    is_done = code.variable(code.value(False, torch.bool))
    with code.only_if(count <= most):
        chosen = code.array(keys.dtype, most + RANKED_VECTORS * LANES)
        for i in code.range(0, count):
            chosen[i] = keys[candidates.array[i]]
        is_done.set(_order_by_counting(items, chosen, candidates.array, count, wanted))
    return is_done.now


def sort(code: Procedure, how: Sort, target: Target, values: Operand, indices: Operand, row: Operand) -> None:
    (length,) = row.shape
    with _items(code, how, target, row, how.stable) as items:
        is_short = isinstance(length, int) and length <= LANES  # then ties cost nothing more
        is_done = not is_short and _try_counting(items, length, length)
        with code.only_if(~code.value(is_done, torch.bool)):
            _number(items, length)
            items.sort(length)
        _store_results(items.origins, values, indices, row)


def topk(code: Procedure, how: TopK, target: Target, values: Operand, indices: Operand, row: Operand) -> None:
    (length,), (wanted,) = row.shape, values.shape
    with _items(code, how, target, row, stable=False) as items:
        uses_heap = wanted * HEAP_RATIO <= length
        is_sorted = how.is_sorted or uses_heap is True
        with code.only_if(~code.value(is_sorted and _try_counting(items, length, wanted), torch.bool)):
            _number(items, length)
            if uses_heap is not False:
                with code.only_if(uses_heap):
                    items.partial_sort(0, wanted, length)
            if uses_heap is not True:
                with code.only_if(wanted * HEAP_RATIO > length):
                    items.select(wanted - 1, length)
                    if how.is_sorted:
                        items.sort(wanted - 1)
        _store_results(items.origins, values, indices, row)


def median(
    code: Procedure, how: Median, target: Target, values: Operand, indices: Operand, row: Operand
) -> None:
    (length,) = row.shape
    with _items(code, how, target, row, stable=True) as items:
        _number(items, length)
        end = code.value(length).to(torch.int32)
        first_nans = code.variable(end, LANES)
        if row.dtype.is_floating_point:
            for start in code.range(0, length, LANES):
                is_nan = items.keys.load(start, LANES).eq(torch.iinfo(items.keys.dtype).max)
                earlier = first_nans.intrinsic("smin", code.positions(start, LANES))
                first_nans.set(code.where(is_nan, earlier, first_nans))
        first_nan, middle = first_nans.reduce("smin"), (length - 1) >> 1
        items.select(middle, length)
        items.origins[0] = code.where(first_nan < end, first_nan, items.origins[middle])
        _store_results(items.origins, values, indices, row)
