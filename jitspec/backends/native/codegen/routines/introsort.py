"""Sorts and selects integer keys, each with its index.

Torch's unstable `sort` and its `topk` call libstdc++, so that library decides the order of equal elements.
This code moves elements to the same places as its `sort`, `nth_element` and `partial_sort` do.
It is faster because it compares a vector of keys at a time, and does not branch on the outcome.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from ..target import lanes_for
from . import counting
from .counting import LANES, count_if
from .procedure import Array, Integer, Procedure, Value, Variable

# The longest ranges that libstdc++ finishes by insertion sort, which is stable.
_SORT_LEAF, _SELECT_LEAF = 16, 3
_MAX_COUNTED = 4 * LANES  # the longest range that is sorted by counting
_MAX_PENDING = 64  # ranges that wait to be sorted: one for each level of the depth limit


class Item(NamedTuple):
    key: Value
    origin: Value  # its index in the input


@functools.cache
def _set_bits_table() -> str:
    """For each byte, eight bytes that start with the places of its set bits."""
    rows = [[bit for bit in range(8) if byte >> bit & 1] for byte in range(256)]
    words = [sum(place << 8 * number for number, place in enumerate(row)) for row in rows]
    return f"@set_bits = internal constant [256 x i64] [{', '.join(f'i64 {word}' for word in words)}]"


class Positions:
    """A list that is filled a vector at a time."""

    def __init__(self, code: Procedure, array: Array) -> None:
        self._code, self.array, self.count = code, array, code.variable(0)
        code.declare(_set_bits_table())

    def append(self, start: Integer, flags: Value) -> None:
        """The positions from `start` on whose flags are set."""
        code, table = self._code, Array(self._code, "@set_bits", torch.int8, lanes=8)
        for first in range(0, LANES, 8):
            byte = (flags.bits() >> first) & 0xFF
            self.array.store(
                self.count, table[byte].to(torch.int32) + code.value(start + first).to(torch.int32)
            )
            self.count.set(self.count + byte.intrinsic("ctpop"))


class Items:
    """If `stable`, equal keys are ordered by their origins. `spare` has two arrays of int32.

    Every array has `counting.SLACK`.
    """

    def __init__(
        self, code: Procedure, keys: Array, origins: Array, spare: list[Array], stable: bool
    ) -> None:
        self.code, self.keys, self.origins, self.spare = code, keys, origins, spare
        self.stable = stable

    def __getitem__(self, position: Integer) -> Item:
        return Item(self.keys[position], self.origins[position])

    def __setitem__(self, position: Integer, item: Item) -> None:
        self.keys[position], self.origins[position] = item

    def _vector(self, start: Integer, lanes: int = LANES) -> Item:
        return Item(self.keys.load(start, lanes), self.origins.load(start, lanes))

    def _swap(self, a: Integer, b: Integer) -> None:
        self[a], self[b] = self[b], self[a]

    def _precedes(self, a: Item, b: Item) -> Value:
        return _precedes_stably(a, b) if self.stable else a.key < b.key

    def _depth_limit(self, count: Integer) -> Integer:
        """How many partitions may follow each other, before a heap takes over."""
        if isinstance(count, int):
            return 2 * (count.bit_length() - 1)
        zeros = self.code.call("i64", "llvm.ctlz.i64", ("i64", count.name), ("i1", "false"))
        return 2 * (63 - Value(self.code, zeros, torch.int64))

    def sort(self, count: Integer) -> None:
        """Put the origins of the first `count` items in order. If `stable`, they must start ascending."""
        if isinstance(count, int) and count <= _SORT_LEAF:
            return self._sort_leaf(0, count, count, with_keys=False)
        code, keys = self.code, self.keys
        start, found = code.variable(0), code.variable(code.value(False, torch.bool))
        with code.repeat_while(lambda: ~found & (start < count - 1)):
            here, following = keys.load(start, LANES), keys.load(start + 1, LANES)
            is_disorder = following < here if self.stable else following <= here
            found.set((is_disorder & _is_before(start, count - 1)).any())
            start.set(start + LANES)
        with code.only_if(found):
            self._quicksort(count)

    def _quicksort(self, count: Integer) -> None:
        """Ranges are taken from left to right, so each starts where the last one ended."""
        code = self.code
        ends, depths = code.array(torch.int64, _MAX_PENDING), code.array(torch.int64, _MAX_PENDING)
        ends[0], depths[0] = count, self._depth_limit(count)
        pending, low = code.variable(1), code.variable(0)
        credit = code.variable(1)  # counting is tried for as long as it mostly finds no ties
        equal_end = code.variable(0)  # the keys from `low` up to here are known to be equal
        with code.repeat_while(lambda: pending > 0):
            pending.set(pending - 1)
            high, depth = code.variable(ends[pending]), code.variable(depths[pending])
            is_done = code.variable(code.value(False, torch.bool))
            with code.repeat_while(lambda: ~is_done & (high - low > _SORT_LEAF) & (depth > 0)):
                with code.only_if((high - low <= _MAX_COUNTED) & (credit > 0) & (high > equal_end)):
                    is_done.set(self._sort_distinct(low.now, high - low))
                    credit.set(code.where(is_done, credit + 2, credit - 1))
                with code.only_if(~is_done):
                    depth.set(depth - 1)
                    ends[pending], depths[pending] = high, depth
                    pending.set(pending + 1)
                    high.set(self._partition_noting_ties(low.now, high.now, equal_end))
            with code.only_if((high - low <= _SORT_LEAF) & (high > equal_end)):
                self._sort_leaf(low.now, high - low, _SORT_LEAF, with_keys=False)
            with code.only_if((high - low > _SORT_LEAF) & ~is_done, rarely=True):
                self.partial_sort(low.now, high - low, high.now)
            low.set(high)

    def _sort_distinct(self, low: Value, count: Value) -> Value:
        """Whether the keys are distinct. If so any sort has the same result, and this has stored it."""
        code, (ranks, origins) = self.code, self.spare
        are_distinct = counting.rank(self.keys.after(low), count, count, _MAX_COUNTED, ranks)
        with code.only_if(are_distinct):
            for start in range(0, _MAX_COUNTED, LANES):
                origins.store(start, self.origins.load(low + start, LANES))
            for i in code.range(0, count):
                self.origins.after(low)[ranks[i]] = origins[i]
        return are_distinct

    def _partition_noting_ties(self, low: Value, high: Value, equal_end: Variable) -> Value:
        """Masked logits make long runs of equal keys, which take a shorter way."""
        if self.stable:
            return self._partition(low, high)
        code, key, cut = self.code, self.keys[low], self.code.variable(0)
        with code.only_if((high > equal_end) & key.eq(self.keys[high - 1])):
            start = code.variable(low)
            with code.repeat_while(
                lambda: (
                    (start < high) & ~(~self.keys.load(start, LANES).eq(key) & _is_before(start, high)).any()
                )
            ):
                start.set(start + LANES)
            equal_end.set(code.where(start < high, equal_end, high))
        with code.only_if(high <= equal_end):
            cut.set(self._partition_equal(low, high))
        with code.only_if(high > equal_end):
            cut.set(self._partition(low, high))
        return cut.now

    def _partition_equal(self, low: Value, high: Value) -> Value:
        """What `_partition` comes to on equal keys: the middle item goes first, and the rest are reversed."""
        code, origins, copy = self.code, self.origins, self.spare[0]
        count, middle = high - low - 1, low + ((high - low) >> 1)
        first, pivot, pivot_place = origins[low], origins[middle], high + low - middle
        for start in code.range(0, count, LANES):
            copy.store(start, origins.load(high - LANES - (count - LANES).intrinsic("smin", start), LANES))
        for start in code.range(0, count, LANES):
            place = low + 1 + (count - LANES).intrinsic("smin", start)
            origins.store(place, copy.load(start, LANES).reversed())
        origins[low], origins[pivot_place] = pivot, first
        return low + 1 + (count >> 1)

    def select(self, position: Integer, count: Integer) -> None:
        """Put at `position` the item that belongs there, and those that precede it before it."""
        code = self.code
        low, high, depth = code.variable(0), code.variable(count), code.variable(self._depth_limit(count))
        with code.repeat_while(lambda: (high - low > _SELECT_LEAF) & (depth > 0)):
            depth.set(depth - 1)
            cut = self._partition(low.now, high.now)
            low.set(code.where(cut <= position, cut, low))
            high.set(code.where(cut <= position, high, cut))
        with code.only_if(high - low <= _SELECT_LEAF):
            self._sort_leaf(low.now, high - low, _SELECT_LEAF, with_keys=True)
        with code.only_if(high - low > _SELECT_LEAF, rarely=True):
            self._heap_of_first(low.now, position + 1 - low, high.now)
            self._swap(low, position)

    def _partition(self, low: Value, high: Value) -> Value:
        """Hoare's scheme around a median of three. Returns where the second part starts.

        That scheme swaps the n-th item from the left that is not below the pivot with the n-th from the right
        that is not above it, until the two cross. So both kinds can be listed first.
        """
        code = self.code
        self._swap(low, self._median_of(low + 1, low + ((high - low) >> 1), high - 1))
        pivot = self[low]
        large, small = (Positions(code, array) for array in self.spare)
        for start in code.range(low, high, LANES):
            items, is_inside = self._vector(start), _is_before(code.value(start), high)
            large.append(start, ~self._precedes(items, pivot) & is_inside)
            small.append(start, ~self._precedes(pivot, items) & is_inside)
        # The pivot heads both lists. It stays where it is, and ends the search from the right.
        large.array[large.count] = high
        swaps, last_right = code.variable(0), code.variable(high.to(torch.int32))
        left, right = code.variable(large.array[1]), code.variable(small.array[small.count - 1])
        with code.repeat_while(lambda: left < right):
            self._swap(left, right)
            swaps.set(swaps + 1)
            last_right.set(right)
            left.set(large.array[swaps + 1])
            right.set(small.array[small.count - 1 - swaps])
        return left.intrinsic("smin", last_right).to(torch.int64)

    def _median_of(self, a: Value, b: Value, c: Value) -> Value:
        where = self.code.where
        first, middle, last = self[a], self[b], self[c]
        a_before_c, b_before_c = self._precedes(first, last), self._precedes(middle, last)
        if_a_before_b = where(b_before_c, b, where(a_before_c, c, a))
        return where(
            self._precedes(first, middle), if_a_before_b, where(a_before_c, a, where(b_before_c, c, b))
        )

    def _sort_leaf(self, low: Integer, count: Integer, most: int, with_keys: bool) -> None:
        """A stable sort of up to `most` items: each item goes after as many as precede it."""
        code, lanes = self.code, lanes_for(max(most, 4), LANES)
        items = self._vector(low, lanes)
        ranked = items if self.stable else Item(items.key, code.positions(0, lanes))
        ranks = code.variable(code.value(0, torch.int32), lanes)
        for i in code.range(0, count):
            other = self[low + i] if self.stable else Item(self.keys[low + i], code.value(i).to(torch.int32))
            count_if(ranks, _precedes_stably(other, ranked))
        places, origins, keys = (code.array(v.dtype, lanes) for v in (ranks, items.origin, items.key))
        for array, vector in ((places, ranks), (origins, items.origin), (keys, items.key)):
            array.store(0, vector)
        for i in code.range(0, count):
            self.origins.after(low)[places[i]] = origins[i]
            if with_keys:
                self.keys.after(low)[places[i]] = keys[i]

    # A heap has `count` items from `low` on, and the last in order at its root.

    def partial_sort(self, low: Integer, count: Integer, high: Integer) -> None:
        """Put the first `count` in order of the items from `low` to `high`. The others are lost."""
        self._heap_of_first(low, count, high)
        for done in self.code.range(1, count):
            last = self[low + count - done]
            self[low + count - done] = self[low]
            self._sift(low, count - done, 0, last)

    def _heap_of_first(self, low: Integer, count: Integer, high: Integer) -> None:
        code, parents = self.code, count >> 1
        for done in code.range(0, parents):
            self._sift(low, count, parents - 1 - done, self[low + parents - 1 - done])
        for start in code.range(low + count, high, LANES):
            with code.only_if(self._precedes(self._vector(start), self[low]).any(), rarely=True):
                for i in code.range(start, code.value(start + LANES).intrinsic("smin", high)):
                    with code.only_if(self._precedes(self[i], self[low])):
                        self._sift(low, count, 0, self[i])

    def _sift(self, low: Integer, count: Integer, start: Integer, item: Item) -> None:
        """Fill the hole at `start`: `item` sinks past each child that does not precede it."""
        code = self.code
        hole, is_sinking = code.variable(start), code.variable(code.value(True, torch.bool))
        with code.repeat_while(lambda: is_sinking & (2 * hole + 1 < count)):
            left = 2 * hole + 1
            right = (left + 1).intrinsic("smin", count - 1)
            child = code.where(self._precedes(self[low + right], self[low + left]), left, right)
            risen = self[low + child]
            is_sinking.set(~self._precedes(risen, item))
            self[low + hole] = risen
            hole.set(code.where(is_sinking, child, hole))
        self[low + hole] = item


def _precedes_stably(a: Item, b: Item) -> Value:
    return (a.key < b.key) | (a.key.eq(b.key) & (a.origin < b.origin))


def _is_before(start: Value, end: Integer) -> Value:
    """For the lanes of a vector that starts here."""
    return start.code.positions(start, LANES) < start.code.value(end).to(torch.int32)
