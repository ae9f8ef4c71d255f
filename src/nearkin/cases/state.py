"""Cases as the plain data of a model file, and as the caller's kind of table."""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, State
from nearkin.cases.attribute import KINDS, Attribute
from nearkin.cases.retrieval import Cases, checked_ids
from nearkin.cases.similarity import read_measure
from nearkin.data.spelling import Spelling
from nearkin.data.table import Column, label_of, read_column

LIBRARIES = ("pandas", "polars", "pyarrow")


def library_of(table: Data) -> str:
    """The library whose tables the caller uses: pandas, unless ``table`` is from polars or Arrow."""
    frame = nw.from_native(table, pass_through=True)
    name = str(frame.implementation) if isinstance(frame, nw.DataFrame | nw.LazyFrame) else "pandas"
    return name if name in LIBRARIES else "pandas"


def native_table(columns: Mapping[str, AnyArray], library: Any) -> Data:
    """A table that shares no memory with ``columns``."""
    if library == "pandas":
        return pd.DataFrame(columns, copy=True)
    frame = nw.from_dict({name: _of_one_type(values) for name, values in columns.items()}, backend=library)
    return frame.with_columns(nw.selectors.by_dtype(nw.Float64, nw.Float32).fill_nan(None)).to_native()


def cases_state(cases: Cases) -> dict[str, Any]:
    attributes = [
        {
            "name": name,
            "values": attribute.column.values,
            "order": attribute.column.order,
            "kind": attribute.declared,
            "similarity": None if attribute.given is None else attribute.given.spelled(),
            "weight": attribute.weight,
            "range": attribute.spread,
            "spelling": attribute.column.spelling.state(),
        }
        for name, attribute in cases.attributes.items()
    ]
    ids = cases.ids if cases.id_column is None else None
    return {"attributes": attributes, "id_column": cases.id_column, "ids": ids, "next_id": cases.next_id}


def restored_cases(state: State) -> Cases:
    attributes = {str(each["name"]): _restored_attribute(each) for each in state["attributes"]}
    id_column, next_id = state["id_column"], int(state["next_id"])
    ids = checked_ids(read_column("id", state["ids"]) if id_column is None else attributes[id_column].column)
    if any(attribute.column.values.shape != ids.shape for attribute in attributes.values()):
        raise ValueError("The columns of the cases differ in length.")
    if id_column is None and (ids.dtype.kind != "i" or (ids >= next_id).any()):
        raise ValueError("The ids of the cases are out of range.")
    return Cases(attributes, ids, id_column, next_id)


def _restored_attribute(state: State) -> Attribute:
    name, order, weight, spread = str(state["name"]), state["order"], state["weight"], state["range"]
    if state["kind"] not in KINDS or not 0 <= weight < np.inf or not (spread is None or 0 < spread < np.inf):
        raise ValueError(f"The kind, weight or range of attribute {name!r} is not valid.")
    spelling = Spelling() if state["spelling"] is None else Spelling.restored(state["spelling"])
    column = Column(
        name,
        read_column(name, state["values"]).values,
        order=None if order is None else tuple(order),
        spelling=spelling,
    )
    measure = None if state["similarity"] is None else read_measure(name, state["similarity"])
    return Attribute(column, state["kind"], measure, weight, spread)


def _of_one_type(values: AnyArray) -> Any:
    """Cells that a polars or Arrow column can hold: mixed ones become text."""
    if values.dtype.kind != "O":
        return values.copy()
    is_mixed = len({type(cell) for cell in values if cell is not None}) > 1
    return [label_of(cell) if is_mixed and cell is not None else cell for cell in values]
