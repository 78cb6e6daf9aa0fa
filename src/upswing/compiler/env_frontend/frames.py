"""A pandas column or table that is constant, read at a row that is known only at run time."""

import operator
from typing import Any

from upswing.compiler.env_frontend.cells import as_record
from upswing.compiler.env_frontend.flow import each_of
from upswing.compiler.env_frontend.ir import code, less, unsupported
from upswing.compiler.env_frontend.rules import call
from upswing.compiler.env_frontend.scalars import as_index
from upswing.compiler.env_frontend.values import Const, Record, Value, is_tuple


class Row:
    """The class of a `Record` with a table and a position: what `table.iloc[t]` gives."""


def item_of(owner: Value, key: Value) -> Value:
    if owner.cls is Row:
        return entry_of(owner, key.value)
    # `iloc`, `loc`, `iat` and `at` are small objects that know their table and their own name.
    is_indexer = not hasattr(owner.value, "index")
    data, way = (owner.value.obj, owner.value.name) if is_indexer else (owner.value, "loc")
    key = as_record(key)

    def take(row: Value, column: Value = None) -> Value:
        if not way.startswith("i"):
            labels = data.index
            if (data.ndim == 2 and not is_indexer) or not labels.equals(type(labels)(range(len(labels)))):
                unsupported("a pandas label that is known only at run time: use .iloc or .to_numpy()")
            code.guard(less(-1, as_index(row)), "a label that the table lacks")
        if data.ndim == 1:
            return _take(data, owner, row)
        if column is None:
            return Record((Const(data, owner.sources), row), Row)
        return _take(data.iloc[:, column.value] if way.startswith("i") else data[column.value], owner, row)

    return each_of(key.items if is_tuple(key) else [key], take)


def entry_of(row: Value, name: Any) -> Value:
    """A row has one dtype, so in a table of numbers a whole one may come out as a float."""
    table, position = row.items
    if name == "values":
        return call(operator.getitem, Const(table.value.to_numpy(), table.sources), position)
    column, dtype = table.value[name], table.value.iloc[0].dtype
    return _take(column if dtype.kind == "O" else column.astype(dtype), table, position)


def _take(column: Any, owner: Const, position: Value) -> Value:
    as_index(position)
    values = column.to_numpy()
    return call(
        operator.getitem, Const(values if values.dtype.kind in "biuf" else tuple(values), owner.sources), position
    )
