"""An array of texts or of objects, such as a map or a board, as a list and an array of places in that list.

All but the way in and out is compiled as a user's code is. To that code, this one's too, it is an `ndarray`.
NumPy's own rules do the indexing, on the places.
"""

import operator
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

VIEWS = np.transpose, np.rot90, np.flip, np.fliplr, np.flipud, np.swapaxes, np.diagonal, np.reshape, np.ravel, np.diag
COPIES = np.copy, np.roll, np.take, np.tile, np.repeat, np.delete
JOINS = np.concatenate, np.stack, np.hstack, np.vstack


def holds_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "OSU"


class StandIn:
    """The class of a `Record` whose items are its `_fields`, and that Python knows as something else."""

    _fields: tuple[str, ...]

    def __init__(self, *parts: Any) -> None:
        vars(self).update(zip(self._fields, parts, strict=True))

    def to_python(self) -> Any:
        raise NotImplementedError


class Store:
    """The entries that an array shares with its views. Python keeps them in `array`."""

    array: Any = None

    def __init__(self, items: list[Any]) -> None:
        self.items = items


_stores: weakref.WeakValueDictionary[int, Store] = weakref.WeakValueDictionary()  # By the ids of their arrays.


def parts_of(array: np.ndarray, base: np.ndarray) -> tuple[Any, ...]:
    """The fields of its `ObjectArray`. `base` owns its memory."""
    store = _stores.setdefault(id(base), Store([]))
    store.array, store.items = base, list(base.ravel("K"))
    first = (array.__array_interface__["data"][0] - base.__array_interface__["data"][0]) // array.itemsize
    steps = zip(np.indices(array.shape), array.strides, strict=True)
    return store, np.array(first + sum(index * (stride // array.itemsize) for index, stride in steps)), array.dtype


class ObjectArray(StandIn):
    _fields = "_store", "_places", "dtype"
    _store: Store
    _places: np.ndarray
    dtype: np.dtype

    def to_python(self) -> Any:
        store, places = self._store, self._places
        if store.array is None:
            store.array = np.empty(places.shape if places.size == len(store.items) else len(store.items), self.dtype)
        flat = store.array.ravel("K")
        for place, item in enumerate(store.items if flat.flags.writeable else ()):
            flat[place] = item
        if not places.size:
            return np.empty(places.shape, self.dtype)
        first = places.flat[0]
        steps = [(places.take(min(1, size - 1), axis).flat[0] - first) for axis, size in enumerate(places.shape)]
        if not np.array_equal(np.tensordot(steps, np.indices(places.shape), 1) + first, places):
            return flat[places]  # NumPy too has made a copy, as in `ravel` of a part.
        view = np.ndarray(places.shape, self.dtype, flat, first * flat.itemsize, np.multiply(steps, flat.itemsize))
        return store.array if view.__array_interface__ == store.array.__array_interface__ else view

    shape = property(lambda self: self._places.shape)
    size = property(lambda self: self._places.size)
    ndim = property(lambda self: self._places.ndim)
    flat = property(lambda self: self._at(self._places.ravel()))
    T = property(lambda self: self._at(self._places.T))

    def _at(self, places: Any) -> Any:
        return ObjectArray(self._store, places, self.dtype) if np.ndim(places) else self._store.items[places]

    def _entries(self) -> Iterator[Any]:
        return (self._store.items[place] for place in self._places.ravel())

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[Any]:
        return (self._at(places) for places in self._places)

    def __getitem__(self, key: Any) -> Any:
        part, indexes = self._at(self._places[key]), key if isinstance(key, tuple) else (key,)
        is_picked = any(isinstance(index, list | tuple) or np.ndim(index) > 0 for index in indexes if _may_pick(index))
        return part.copy() if is_picked else part

    def __setitem__(self, key: Any, value: Any) -> None:
        self._put(self._places[key], value.copy() if isinstance(value, np.ndarray) else value)

    def _put(self, places: Any, value: Any) -> None:
        if not np.ndim(places):
            self._store.items[places] = value if self.dtype.kind == "O" else as_entry(value, self.dtype)
        elif isinstance(value, str | bytes) or not hasattr(value, "__len__"):
            for place in places.ravel():
                self._put(place, value)
        else:
            assert isinstance(value, np.ndarray | list) and len(value) == len(places)
            assert value.ndim == places.ndim if isinstance(value, np.ndarray) else places.ndim == 1
            for place, part in zip(places, value, strict=True):
                self._put(place, part)

    def __eq__(self, other: Any) -> Any:
        if isinstance(other, np.ndarray | list | tuple):
            assert isinstance(other, np.ndarray) and other.shape == self.shape
            found = [bool(one == two) for one, two in zip(self._entries(), other.ravel(), strict=True)]
        else:
            assert (
                self.dtype.kind == "O" or type(other) in {"U": (str, np.str_), "S": (bytes, np.bytes_)}[self.dtype.kind]
            )
            found = [bool(item == other) for item in self._entries()]
        return np.array(found, bool).reshape(self.shape)

    def __ne__(self, other: Any) -> Any:
        return ~operator.eq(self, other)

    def __bool__(self) -> bool:
        return bool(self.item())

    def __contains__(self, wanted: Any) -> bool:
        return bool((self == wanted).any())

    def __array_function__(self, function: Any, _: Any, arguments: Any, keywords: Any) -> Any:
        if function in JOINS:
            return _joined(function, *arguments, **keywords)
        if function in (np.array, np.asarray):
            assert len(arguments) == 1 and not keywords
            return self.copy() if function is np.array else self
        if function is np.array_equal:
            return self.shape == arguments[1].shape and bool((self == arguments[1]).all())
        if function is np.isin:
            return np.array([item in arguments[1] for item in self._entries()], bool).reshape(self.shape)
        assert function in (*VIEWS, *COPIES, np.shape) and (function is not np.diag or self.ndim == 2)
        places = function(self._places, *arguments[1:], **keywords)
        if function is np.shape:
            return places
        is_copy = function in COPIES or (function in (np.ravel, np.reshape) and not _is_in_order(self._places))
        return self._at(places).copy() if is_copy and np.ndim(places) else self._at(places)

    def copy(self) -> Any:
        return ObjectArray(Store(list(self._entries())), np.arange(self.size).reshape(self.shape), self.dtype)

    def flatten(self) -> Any:
        return self._at(self._places.ravel()).copy()

    def ravel(self: Any) -> Any:
        return np.ravel(self)

    def reshape(self: Any, *shape: Any) -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape)

    def diagonal(self: Any) -> Any:
        return np.diagonal(self)

    def fill(self, value: Any) -> None:
        self[...] = value

    def item(self) -> Any:
        return _in_python(self._store.items[self._places.item()], self.dtype)

    def tolist(self) -> Any:
        return [part.tolist() if self.ndim > 1 else _in_python(part, self.dtype) for part in self]


def array_of(lists: list[Any], axes: int, dtype: np.dtype) -> ObjectArray:
    items, shape = lists, [len(lists)]
    for _ in range(axes - 1):
        shape.append(len(items[0]))
        assert all(len(row) == shape[-1] for row in items)
        items = [item for row in items for item in row]
    entries = [item if dtype.kind == "O" else as_entry(item, dtype) for item in items]
    return ObjectArray(Store(entries), np.arange(len(items)).reshape(shape), dtype)


def _joined(join: Any, parts: Any, *arguments: Any, **keywords: Any) -> ObjectArray:
    items: list[Any] = []
    places = []
    for part in parts:
        assert part.dtype.kind == parts[0].dtype.kind
        places.append(np.arange(part.size).reshape(part.shape) + len(items))
        items.extend(part.ravel())
    dtype = np.result_type(*[part.dtype for part in parts])
    return ObjectArray(Store(items), join(places, *arguments, **keywords), dtype).copy()


def _may_pick(index: Any) -> bool:
    return index is not None and index is not Ellipsis and not isinstance(index, slice)


def _is_in_order(places: np.ndarray) -> bool:
    return bool((np.diff(places.ravel()) == 1).all())


def as_entry(text: Any, dtype: np.dtype) -> Any:
    """As an array gives it back: cut to its width, and of NumPy's own class. It is called while compiling."""
    return np.array([text], dtype)[0]


def _in_python(item: Any, dtype: np.dtype) -> Any:
    return item if dtype.kind == "O" else str(item) if dtype.kind == "U" else bytes(item)
