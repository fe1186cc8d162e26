"""`sort`, `topk` and `median` of one row.

Elements become integer keys whose ascending order is the one wanted. `counting` finds a few results, and
`introsort` takes the rest, and any row in which ties decide the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ...ir.algorithms import Median, Ordering, Sort, TopK
from ...ir.expressions import Expr, where
from ..target import Target
from . import counting
from .counting import LANES, SLACK
from .introsort import Items, Positions
from .operands import Operand
from .procedure import Array, Integer, Procedure, Value

MAX_COUNTED = 128  # results. Counting takes quadratic time.
MAX_ON_STACK = 2048  # elements of a row whose working memory is on the stack
HEAP_RATIO = 64  # torch's `topk` uses a heap if the row has this many elements for each result
_RAW = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _key_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int64 if dtype.itemsize == 8 else torch.int32


def _key(x: Expr, descending: bool) -> Expr:
    dtype = _key_dtype(x.dtype)
    if x.is_float:
        bits, largest = (x + 0.0).bits_as(dtype), torch.iinfo(dtype).max  # the sum turns -0.0 into 0.0
        x = where(x.is_nan(), largest, where(bits < 0, bits ^ largest, bits))
    return ~x.to(dtype) if descending else x.to(dtype)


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
def _items(code: Procedure, how: Ordering, row: Operand, stable: bool) -> Iterator[Items]:
    """The keys of the row, followed by a vector of the greatest key. The origins are not set."""
    (length,), (stride,), dtype = row.shape, row.strides, _key_dtype(row.dtype)
    room = (length + LANES + SLACK) & -LANES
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
        yield Items(code, keys, origins, spare, stable)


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


def _order_by_counting(
    items: Items, keys: Array, origins: Array | None, count: Integer, wanted: int
) -> Value:
    """Put the origins of the least `wanted` keys in order. Returns whether they are free of ties."""
    ranks = items.spare[1]
    are_distinct = counting.rank(keys, count, wanted, count if isinstance(count, int) else 2 * wanted, ranks)
    for i in items.code.range(0, count):
        items.origins[ranks[i]] = i if origins is None else origins[i]
    return are_distinct


def _try_counting(items: Items, length: Integer, wanted: Integer) -> Value | bool:
    """Whether it has put the origins of the first `wanted` items in order. It leaves the keys as they are."""
    code, keys = items.code, items.keys
    if not isinstance(wanted, int) or wanted > MAX_COUNTED:
        return False
    vectors = counting.vectors_for(
        wanted * 3 // 2
    )  # with this many groups, there are about as many candidates
    if isinstance(length, int) and length <= (vectors + 1) * LANES:
        return _order_by_counting(items, keys, None, length, wanted)
    threshold = code.variable(code.value(torch.iinfo(keys.dtype).max, keys.dtype))
    with code.only_if(length > vectors * LANES):
        threshold.set(counting.threshold(keys, length, wanted, vectors))
    candidates = Positions(code, items.spare[0])
    are_sparse = isinstance(length, int) and length > 8 * LANES * wanted
    for start in code.range(0, length, LANES):
        is_candidate = keys.load(start, LANES) <= threshold
        with code.only_if(is_candidate.any() if are_sparse else True):
            candidates.append(start, is_candidate)
    # Padding is a candidate only if all keys are.
    count, most = candidates.count.intrinsic("smin", length), 4 * vectors * LANES
    is_done = code.variable(code.value(False, torch.bool))
    with code.only_if(count <= most):
        chosen = code.array(keys.dtype, most + SLACK)
        for i in code.range(0, count):
            chosen[i] = keys[candidates.array[i]]
        is_done.set(_order_by_counting(items, chosen, candidates.array, count, wanted))
    return is_done.now


def sort(code: Procedure, how: Sort, _: Target, values: Operand, indices: Operand, row: Operand) -> None:
    (length,) = row.shape
    with _items(code, how, row, how.stable) as items:
        _number(items, length)
        items.sort(length)
        _store_results(items.origins, values, indices, row)


def topk(code: Procedure, how: TopK, _: Target, values: Operand, indices: Operand, row: Operand) -> None:
    (length,), (wanted,) = row.shape, values.shape
    with _items(code, how, row, stable=False) as items:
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


def median(code: Procedure, how: Median, _: Target, values: Operand, indices: Operand, row: Operand) -> None:
    (length,) = row.shape
    with _items(code, how, row, how.stable) as items:
        _number(items, length)
        end = code.value(length).to(torch.int32)
        first_nans = code.variable(end, LANES)
        if row.dtype.is_floating_point:
            for start in code.range(0, length, LANES):
                is_nan = items.keys.load(start, LANES).eq(torch.iinfo(items.keys.dtype).max)
                earlier = first_nans.intrinsic("smin", code.positions(start, LANES))
                first_nans.set(code.where(is_nan, earlier, first_nans))
        first_nan, middle = first_nans.reduce("smin"), (length - 1) >> 1
        if how.stable and isinstance(length, int) and length <= LANES:
            items.sort(length)
        else:
            items.select(middle, length)
        items.origins[0] = code.where(first_nan < end, first_nan, items.origins[middle])
        _store_results(items.origins, values, indices, row)
