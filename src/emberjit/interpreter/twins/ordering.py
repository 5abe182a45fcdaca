"""Sorting, searching and comparing, where the comparisons are Python's code."""

from __future__ import annotations

import bisect
import functools
import heapq
import operator
from typing import Any

from emberjit.bytecode.primitives import MISSING, natively
from emberjit.interpreter.twins.containers import sorted_positions
from emberjit.interpreter.twins.table import StandIn, detour, twin_of

HIDDEN_FRAMES = True
ORDER = ("__lt__", "__gt__")
# CPython merges runs from this length on.
_SHORT = 64
_sift_down, _sift_up = vars(heapq)["_siftdown"], vars(heapq)["_siftup"]


@detour(ORDER, sorted_positions, depth=2)
def insertion_sort(native: Any, keys: list[Any], reverse: bool, /) -> Any:
    """As CPython sorts a short list: one run is found, and the rest is inserted by bisection."""
    count = len(keys)
    if not 1 < count < _SHORT:
        return natively(native, keys, reverse)
    order = list(range(count))[:: -1 if reverse else 1]
    descends, run = bool(keys[order[1]] < keys[order[0]]), 2
    while run < count and bool(keys[order[run]] < keys[order[run - 1]]) is descends:
        run += 1
    done = order[:run][:: -1 if descends else 1]
    for position in order[run:]:
        low, high = 0, len(done)
        while low < high:
            middle = (low + high) // 2
            if keys[position] < keys[done[middle]]:
                high = middle
            else:
                low = middle + 1
        done.insert(low, position)
    return done[::-1] if reverse else done


class ComparisonKey(StandIn):
    __slots__ = ("compare", "item")
    stands_for = type(functools.cmp_to_key(operator.sub))

    def __init__(self, compare: Any, item: Any) -> None:
        self.compare, self.item = compare, item

    def __call__(self, obj: Any) -> ComparisonKey:
        return ComparisonKey(self.compare, obj)

    def native(self) -> Any:
        key = functools.cmp_to_key(self.compare)
        return key if self.item is MISSING else key(self.item)


def _comparison(operation: Any) -> Any:
    def compare(left: Any, right: Any) -> Any:
        is_ours = type(left) is ComparisonKey and type(right) is ComparisonKey
        if not is_ours or left.item is MISSING or right.item is MISSING:
            return natively(operation, left, right)
        return operation(left.compare(left.item, right.item), 0)

    return compare


for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(ComparisonKey, f"__{_name}__", _comparison(getattr(operator, _name)))


@twin_of(functools.cmp_to_key)
def comparison_key(mycmp: Any) -> ComparisonKey:
    return ComparisonKey(mycmp, MISSING)


@detour((*ORDER, "__call__", "__getitem__"), bisect.bisect_left, bisect.bisect_right, depth=2)
def search(native: Any, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> Any:
    if type(lo) is not int or lo < 0 or not (hi is None or (type(hi) is int and hi >= 0)):
        return natively(native, a, x, lo, hi, key=key)
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        item = a[middle] if key is None else key(a[middle])
        if item < x if native is bisect.bisect_left else not x < item:
            lo = middle + 1
        else:
            hi = middle
    return lo


@detour((*ORDER, "__call__"), bisect.insort_left, bisect.insort_right, depth=2)
def insert(native: Any, a: Any, x: Any, lo: Any = 0, hi: Any = None, *, key: Any = None) -> None:
    find = bisect.bisect_left if native is bisect.insort_left else bisect.bisect_right
    a.insert(find(a, x if key is None else key(x), lo, hi, key=key), x)


@detour(ORDER, heapq.heappush, heapq.heappop, heapq.heapify, depth=2)
def rearrange_heap(native: Any, heap: Any, /, *items: Any) -> Any:
    if type(heap) is not list or not heap or len(items) != (native is heapq.heappush):
        return natively(native, heap, *items)
    if native is heapq.heappush:
        heap.append(items[0])
        _sift_down(heap, 0, len(heap) - 1)
    elif native is heapq.heapify:
        for position in reversed(range(len(heap) // 2)):
            _sift_up(heap, position)
    else:
        smallest = heap.pop()
        if heap:
            smallest, heap[0] = heap[0], smallest
            _sift_up(heap, 0)
        return smallest
    return None


@detour(("__eq__",), operator.eq, operator.ne, depth=3)
def compare_dicts(native: Any, left: Any, right: Any, /) -> Any:
    if type(left) is not dict or type(right) is not dict or len(left) != len(right):
        return natively(native, left, right)
    # An `__eq__` may change either dict, which is no error here.
    for key in list(left):
        ours, theirs = left.get(key, MISSING), right.get(key, MISSING)
        if ours is not MISSING and (theirs is MISSING or not (ours is theirs or ours == theirs)):
            return native is operator.ne
    return native is operator.eq
