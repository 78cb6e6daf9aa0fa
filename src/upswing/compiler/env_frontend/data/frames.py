"""A pandas table or column that is constant, read at rows that are known only at run time.

The functions and methods here are compiled as a user's are. What they ask of the whole table, pandas answers at once.
"""

import operator
from types import MethodType
from typing import Any

import numpy as np

from upswing.compiler.env_frontend.data.texts import text_from
from upswing.compiler.env_frontend.emit.ir import unsupported
from upswing.compiler.env_frontend.emit.rules import call, primitive
from upswing.compiler.env_frontend.emit.values import Const, Record, Value
from upswing.compiler.env_frontend.emit.walk import walk
from upswing.compiler.env_frontend.state.objects import are_equal

MOST_TEXTS = 32  # In a column whose texts can be used, and not only kept.
FIELDS = "_data", "_rows"


class Part:
    """The class of a `Record` with a table or a column, and a position or a slice. Python gets pandas' own object."""

    _data: Any
    _rows: Any

    def __new__(cls, data: Any, rows: Any) -> Any:
        return data.iloc[rows]

    @property
    def _is_row(self) -> bool:
        return not isinstance(self._rows, slice)

    @property
    def values(self) -> Any:
        if self._is_row and self._data.iloc[0].dtype.kind == "O":
            return _part(Objects, self._data, self._rows)
        return self._data.to_numpy()[self._rows].copy()

    @property
    def iloc(self) -> Any:
        return _part(Positions, self._data, self._rows)

    @property
    def shape(self) -> Any:
        return (self._data.shape[1],) if self._is_row else self.values.shape

    def to_numpy(self, dtype: Any = None) -> Any:
        return self.values if dtype is None else self.values.astype(dtype)

    def astype(self, dtype: Any) -> Any:
        return _part(Row if self._is_row else Window, self._data.astype(dtype), self._rows)

    def tolist(self) -> Any:
        assert len(self.shape) == 1
        return self.values.tolist()

    def _numbers(self) -> Any:
        """Those of one row or one column. pandas would skip a NaN."""
        values = self.values
        assert values.ndim == 1 and len(values) and (values == values).all()
        return values

    def sum(self) -> Any:
        return self._numbers().sum()

    def mean(self) -> Any:
        return self._numbers().mean()

    def min(self) -> Any:
        return self._numbers().min()

    def max(self) -> Any:
        return self._numbers().max()

    def std(self, *, ddof: int = 1) -> Any:
        assert len(self) > ddof
        return self._numbers().std(ddof=ddof)

    def __array__(self, dtype: Any = None) -> Any:
        """With no dtype the caller may be `np.mean` or its like, which leave the work to pandas."""
        return self._numbers() if dtype is None else self.to_numpy(dtype)

    def __len__(self) -> Any:
        return self.shape[0]

    def __iter__(self) -> Any:
        yield from self.tolist()

    def _refuse(self, *_: Any) -> Any:
        raise NotImplementedError

    __bool__ = __contains__ = __copy__ = __deepcopy__ = __eq__ = __ne__ = _refuse  # pandas' differ from the defaults.


class Window(Part):
    """What `table.iloc[a:b]` gives."""

    def __getitem__(self, columns: Any) -> Any:
        assert self._data.ndim == 2 and not isinstance(columns, slice)
        return _at(self._data[columns], self._rows)


class Row(Part):
    """What `table.iloc[t]` gives. It has one dtype, so in a table of numbers a whole one may come out as a float."""

    def __getitem__(self, columns: Any) -> Any:
        assert not isinstance(columns, slice)
        dtype, chosen = self._data.iloc[0].dtype, self._data[columns]
        if dtype.kind != "O":
            return _at(chosen.astype(dtype), self._rows)
        return _at(chosen if chosen.ndim == 1 else chosen.astype(object), self._rows)


class Positions(Part):
    """A part's own `iloc`."""

    def __getitem__(self, position: Any) -> Any:
        if self._is_row:
            return self._data.to_numpy()[self._rows, operator.index(position)]
        return _at(self._data, range(*_bounds(self._data, self._rows))[operator.index(position)])


class Objects(Part):
    """The values of a row of a table that has more than numbers. They serve only to be converted."""

    def __new__(cls, data: Any, row: int) -> Any:
        return data.iloc[row].to_numpy()

    def astype(self, dtype: Any) -> Any:
        return self._data.to_numpy(dtype)[self._rows].copy()

    def __array__(self, dtype: Any = None) -> Any:
        assert dtype is not None
        return self.astype(dtype)


def item_of(owner: Value, key: Value) -> Value:
    if hasattr(owner.value, "index"):
        return call(_look_up, owner, Const("[]"), key)
    # `iloc`, `loc`, `iat` and `at` are small objects that know their table and their own name.
    return call(_look_up, Const(owner.value.obj), Const(owner.value.name), key)


def entry_of(part: Value, name: str) -> Value:
    """An attribute, which may be a column."""
    if name in FIELDS:
        return part.items[FIELDS.index(name)]
    if isinstance(found := getattr(part.cls, name, None), property):
        return call(found.fget, part)
    if found:
        return Record((Const(found), part), MethodType)
    data = part.items[0].value
    if hasattr(type(data), name) or hasattr(type(data.iloc[0]), name):
        unsupported(f"`{name}` of a part of a pandas table: use .to_numpy() first")
    return call(operator.getitem, part, Const(name))


def _look_up(data: Any, way: str, key: Any) -> Any:
    if isinstance(key, tuple):
        assert way != "[]"
        key, columns = key
        data = (data.iloc if way in ("iloc", "iat") else data.loc)[:, columns]
    if way in ("iloc", "iat") or (way == "[]" and isinstance(key, slice)):
        return _at(data, key)
    assert way != "[]" or data.ndim == 1
    return _at_labels(data, key)


def _at_labels(data: Any, key: Any) -> Any:
    """A slice of labels includes its end, and a label that several rows have gives them all."""
    assert data.index.dtype.kind == "i" and data.index.is_monotonic_increasing
    if isinstance(key, slice):
        assert key.step is None
        start = None if key.start is None else _rows_before(data, key.start)
        return _at(data, slice(start, None if key.stop is None else _rows_before(data, key.stop + 1)))
    assert not isinstance(key, bool)
    start, stop = _rows_before(data, key), _rows_before(data, key + 1)
    assert stop - start >= (1 if data.index.is_unique else 2)
    return _at(data, start if data.index.is_unique else slice(start, stop))


def _rows_before(data: Any, label: Any) -> Any:
    labels, label = data.index.to_numpy(), operator.index(label)
    if data.index.is_unique and data.index[-1] - data.index[0] == data.shape[0] - 1:
        return min(max(label - int(data.index[0]), 0), data.shape[0])
    return int(labels.searchsorted(label))


def _bounds(data: Any, rows: Any) -> Any:
    assert rows.step is None
    size = data.shape[0]
    return [
        default if end is None else min(max(end + size if end < 0 else end, 0), size)
        for end, default in ((rows.start, 0), (rows.stop, size))
    ]


def _at(data: Any, rows: Any) -> Any:
    if isinstance(rows, slice):
        return _part(Window, data, slice(*_bounds(data, rows)))
    assert not isinstance(rows, bool) and -data.shape[0] <= rows < data.shape[0]
    position = operator.index(rows)
    if data.ndim == 2:
        return _part(Row, data, position)
    return (
        data.to_numpy()[position]
        if isinstance(data.dtype, np.dtype) and data.dtype.kind != "O"
        else _text(data, position)
    )


@primitive()
def _part(cls: Value, data: Value, rows: Value) -> Value:
    """Each walk asks pandas anew, but must get the same object for the walks to come to an end."""
    known = walk.inference.at(("parts of tables", str(getattr(data.value, "columns", None))), list)
    if not any(are_equal(each, data.value) for each in known):
        known.append(data.value)
    return Record((Const(next(each for each in known if are_equal(each, data.value))), rows), cls.value)


@primitive()
def _text(column: Value, position: Value) -> Value:
    texts = tuple(column.value)
    if any(type(text) is not str for text in texts):
        unsupported("a pandas column of neither numbers nor texts")
    table = Const(walk.inference.at(("texts", texts), lambda: texts))
    is_usable = len(set(texts)) <= MOST_TEXTS
    return call(operator.getitem, table, position) if is_usable else text_from(operator.getitem, table, position)
