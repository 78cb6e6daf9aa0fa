"""Sorting and searching. Where an entry is NaN, sorting is left to NumPy."""

from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.containers import sealed
from upswing.compiler.env_frontend.emit.rules import written_as
from upswing.compiler.env_frontend.library.numpy_arithmetic import entrywise
from upswing.compiler.env_frontend.library.numpy_shapes import both


def _place_of_best(a: Any, axis: Any, beats: Any) -> Any:
    """The first NaN beats all."""

    def in_row(row: Any) -> Any:
        best, place = row[0], 0
        for k in range(1, len(row)):
            if best == best and (beats(row[k], best) or row[k] != row[k]):
                best, place = row[k], k
        return np.int64(place)

    return in_row(np.ravel(a)) if axis is None else np.apply_along_axis(in_row, axis, a)[()]


written_as(*both("argmax"))(lambda a, axis=None: _place_of_best(a, axis, np.greater))
written_as(*both("argmin"))(lambda a, axis=None: _place_of_best(a, axis, np.less))


def _stable_order(row: Any) -> Any:
    """Shell's sort, which is short and quick enough. It is stable because places break ties."""
    assert (row == row).all()
    order, gap = np.empty(len(row), int), len(row)
    for k in range(len(row)):
        order[k] = k
    while gap > 1:
        gap = gap // 3 + 1
        for k in range(gap, len(row)):
            own, place = order[k], k
            while place >= gap:
                other = order[place - gap]
                if row[other] < row[own] or (row[other] == row[own] and other < own):
                    break
                order[place], place = other, place - gap
            order[place] = own
    return order


def _along(function: Any, a: Any, axis: Any) -> Any:
    return function(np.ravel(a)) if axis is None else np.apply_along_axis(function, axis, a)


@written_as(*both("argsort"))
def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    def order_of(row: Any) -> Any:
        order = _stable_order(row)
        if not (stable or kind in ("stable", "mergesort")):  # The order of ties depends on the processor.
            assert (row[order[1:]] != row[order[:-1]]).all()
        return order

    return _along(order_of, a, axis)


written_as(np.sort)(lambda a, axis=-1, kind=None: _along(lambda row: row[_stable_order(row)], a, axis))


@written_as(np.ndarray.sort)
def _sort_in_place(a: Any, axis: int = -1) -> None:
    a[...] = np.sort(a, int(axis))


@written_as(np.unique)
def _unique(ar: Any, return_index: bool = False, *, return_counts: bool = False) -> Any:
    flat = np.ravel(ar)
    order = _stable_order(flat)
    is_first = np.ones(len(flat), bool)
    is_first[1:] = flat[order[1:]] != flat[order[:-1]]
    found = [flat[order[is_first]]]
    if return_index:
        found.append(order[is_first])
    if return_counts:
        found.append(np.diff(np.append(np.flatnonzero(is_first), len(flat))))
    return sealed(found) if len(found) > 1 else found[0]


@written_as(*both("searchsorted"))
def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    a = np.asarray(a)
    assert a.ndim == 1 and side in ("left", "right")

    def place_of(wanted: Any) -> int:
        low, high = 0, len(a)
        while low < high:
            middle = (low + high) >> 1
            assert a[middle] == a[middle]
            if a[middle] <= wanted if side == "right" else a[middle] < wanted:
                low = middle + 1
            else:
                high = middle
        assert wanted == wanted
        return low

    return entrywise(place_of, int, np.asarray(v))


@written_as(np.digitize)
def _digitize(x: Any, bins: Any, right: bool = False) -> Any:
    bins = np.asarray(bins)
    assert (bins[:-1] <= bins[1:]).all()
    return np.searchsorted(bins, x, "left" if right else "right")


@written_as(np.isin)
def _isin(element: Any, test_elements: Any, *, invert: bool = False) -> Any:
    others, element = np.ravel(test_elements), np.asarray(element)

    def is_among(wanted: Any) -> bool:
        for other in others:
            if other == wanted:
                return not invert
        return invert

    return entrywise(is_among, bool, element, shape=element.shape)


written_as(np.union1d)(lambda ar1, ar2: np.unique(np.concatenate((ar1, ar2), None)))
written_as(np.setdiff1d)(lambda ar1, ar2: np.unique(np.asarray(ar1)[np.isin(ar1, ar2, invert=True)]))
written_as(np.intersect1d)(lambda ar1, ar2: (all_ := np.union1d(ar1, ar2))[np.isin(all_, ar1) & np.isin(all_, ar2)])
