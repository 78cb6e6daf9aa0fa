"""The methods of lists, tuples and deques, and the library's functions that keep a list in order."""

import bisect
import heapq
from collections import deque
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import new_deque
from upswing.compiler.env_frontend.emit.rules import written_as
from upswing.compiler.env_frontend.language.operators import are_alike


@written_as(deque)
def _deque(iterable: Any = (), maxlen: Any = None) -> Any:
    made = new_deque(maxlen)
    made.extend(iterable)
    return made


written_as(deque.copy)(lambda queue: deque(queue, queue.maxlen))


@written_as(list.extend, deque.extend)
def _extend(items: Any, more: Any) -> None:
    for item in list(more) if more is items else more:
        items.append(item)


@written_as(deque.extendleft)
def _extend_left(queue: Any, more: Any) -> None:
    for item in list(more):
        queue.appendleft(item)


@written_as(list.pop, deque.pop)
def _pop(items: Any, index: int = -1) -> Any:
    item = items[index]
    del items[index]
    return item


written_as(deque.popleft)(lambda queue: _pop(queue, 0))


@written_as(list.insert, deque.insert)
def _insert(items: Any, index: int, item: Any) -> None:
    assert isinstance(items, list) or len(items) != items.maxlen
    index = max(0, index + len(items)) if index < 0 else min(index, len(items))
    items.append(item)
    for place in range(len(items) - 1, index, -1):
        items[place] = items[place - 1]
    items[index] = item


@written_as(deque.rotate)
def _rotate(queue: Any, steps: int = 1) -> None:
    steps = steps % len(queue) if queue else 0
    if 2 * steps < len(queue):
        for _ in range(steps):
            queue.appendleft(queue.pop())
    else:
        for _ in range(len(queue) - steps):
            queue.append(queue.popleft())


@written_as(list.index, tuple.index, deque.index, range.index)
def _index(items: Any, wanted: Any, start: int = 0) -> int:
    for place, item in enumerate(items):
        if place >= (start if start >= 0 else start + len(items)) and are_alike(item, wanted):
            return place
    raise ValueError(wanted)


@written_as(list.remove, deque.remove)
def _remove(items: Any, wanted: Any) -> None:
    del items[items.index(wanted)]


@written_as(list.clear, deque.clear)
def _clear(items: Any) -> None:
    del items[:]


@written_as(list.reverse, deque.reverse)
def _reverse(items: Any) -> None:
    for k in range(len(items) // 2):
        items[k], items[~k] = items[~k], items[k]


written_as(list.count, tuple.count, deque.count)(
    lambda items, wanted: sum(1 for item in items if are_alike(item, wanted))
)


@written_as(list.__imul__)
def _repeat(items: Any, times: int) -> Any:
    items[:] = items * times
    return items


for _cls in (list, deque, dict):  # As in `max(places, key=scores.__getitem__)`.
    written_as(_cls.__len__)(lambda items: len(items))
    written_as(_cls.__getitem__)(lambda items, key: items[key])
    written_as(_cls.__contains__)(lambda items, item: item in items)

# Order


@written_as(list.sort)
def _sort(items: Any, *, key: Any = None, reverse: bool = False) -> None:
    """By merging runs of places, which is stable, as Python's own sort is. Only Python knows where that puts a NaN."""
    before, size = list(items), len(items)
    scores = before if key is None else [key(item) for item in before]
    assert all(score == score for score in scores if isinstance(score, float | np.floating))
    order, merged, width = np.arange(size), np.empty(size, int), 1
    while width < size:
        for start in range(0, size, 2 * width):
            left, middle, end = start, min(start + width, size), min(start + 2 * width, size)
            right = middle
            for place in range(start, end):
                if left < middle and (right == end or not _precedes(scores, order[right], order[left], reverse)):
                    merged[place], left = order[left], left + 1
                else:
                    merged[place], right = order[right], right + 1
        order, merged, width = merged, order, 2 * width
    for place in range(size):
        items[place] = before[order[place]]


def _precedes(scores: Any, one: Any, other: Any, reverse: bool) -> Any:
    return scores[other] < scores[one] if reverse else scores[one] < scores[other]


def _bisect(a: Any, goes_before: Any, lo: int, hi: Any, key: Any) -> int:
    assert lo >= 0
    hi = len(a) if hi is None else hi
    while lo < hi:
        middle = (lo + hi) // 2
        lo, hi = (lo, middle) if goes_before(a[middle] if key is None else key(a[middle])) else (middle + 1, hi)
    return lo


@written_as(bisect.bisect_right)
def _bisect_right(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, lambda item: x < item, lo, hi, key)


@written_as(bisect.bisect_left)
def _bisect_left(a: Any, x: Any, lo: int = 0, hi: Any = None, *, key: Any = None) -> int:
    return _bisect(a, lambda item: not item < x, lo, hi, key)


written_as(bisect.insort_right)(
    lambda a, x, *, key=None: a.insert(bisect.bisect_right(a, x if key is None else key(x), key=key), x)
)
written_as(bisect.insort_left)(
    lambda a, x, *, key=None: a.insert(bisect.bisect_left(a, x if key is None else key(x), key=key), x)
)

# Heaps, whose items move just as in `heapq`, so that ties fall the same way


@written_as(heapq.heappush)
def _heap_push(heap: Any, item: Any) -> None:
    heap.append(item)
    _rise(heap, len(heap) - 1, 0)


@written_as(heapq.heappop)
def _heap_pop(heap: Any) -> Any:
    last = heap.pop()
    return heapq.heapreplace(heap, last) if heap else last


@written_as(heapq.heapreplace)
def _heap_replace(heap: Any, item: Any) -> Any:
    least, heap[0] = heap[0], item
    _sink(heap, 0)
    return least


@written_as(heapq.heapify)
def _heapify(heap: Any) -> None:
    for place in range(len(heap) // 2 - 1, -1, -1):
        _sink(heap, place)


written_as(heapq.heappushpop)(lambda heap, item: heapq.heapreplace(heap, item) if heap and heap[0] < item else item)
written_as(heapq.nsmallest)(lambda n, iterable, key=None: sorted(iterable, key=key)[: max(n, 0)])
written_as(heapq.nlargest)(lambda n, iterable, key=None: sorted(iterable, key=key, reverse=True)[: max(n, 0)])


def _sink(heap: Any, top: int) -> None:
    """All the way to a leaf, and from there back up to where it belongs."""
    place = top
    while (child := 2 * place + 1) < len(heap):
        if child + 1 < len(heap) and not heap[child] < heap[child + 1]:
            child += 1
        heap[place], heap[child], place = heap[child], heap[place], child
    _rise(heap, place, top)


def _rise(heap: Any, place: int, top: int) -> None:
    while place > top and heap[place] < heap[parent := (place - 1) // 2]:
        heap[place], heap[parent], place = heap[parent], heap[place], parent
