"""What the cleaning tools know about rows: their ids, how to show their cells, and which cells identify someone."""

import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, IntArray, State
from nearkin.base.explanation import SHOWN_QUERIES
from nearkin.cases.retrieval import checked_ids
from nearkin.data.inference import name_words
from nearkin.data.schema import Schema
from nearkin.data.spelling import folded
from nearkin.data.table import Column, Table, label_of

PersonalDetail = Literal["name", "contact", "address", "number"]

# A column holds such a detail if its name has one of these words.
_PERSONAL_WORDS: dict[PersonalDetail, str] = {
    "contact": "email mail phone telephone tel mobile cellphone fax telefon telefono correo",
    "address": "address addr street adresse adres strasse direccion",
    "number": "ssn passport iban",
    "name": "name surname forename firstname lastname fullname fname lname nickname username "
    "vorname nachname nom prenom nombre apellido naam",
}
# These words suggest a person's name only if they are the whole name of the column.
_WORDS_FOR_PEOPLE = {
    "first",
    "last",
    "person",
    "customer",
    "client",
    "patient",
    "employee",
    "contact",
    "owner",
    "author",
}
# These words show that a column such as addr_state or phone_type holds something that many people share.
_WORDS_FOR_GROUPS = {"city", "town", "county", "state", "region", "country", "type", "status", "brand", "provider"}
_EMAIL_OR_PHONE = re.compile(r"[^@\s]+@[^@\s]+\.\w+|\+\d[\d ()./-]{7,}|\(?\d{3}\)?[ ./-]+\d{3}[ .-]\d{4}")
_ACCENTS = re.compile("[\u0300-\u036f]")
_LEAST_PHONE_NUMBER = 100_000
_CELLS_TO_JUDGE = 100
_FEW_VALUES = 3


def personal_detail(column: Column) -> PersonalDetail | None:
    """What a column says of someone that identifies them, by its name or by the shape of its cells."""
    if column.values.ndim == 2 or column.values.dtype.kind in "bM":
        return None
    words = set(name_words(without_accents(column.name)))
    detail = next((detail for detail, known in _PERSONAL_WORDS.items() if words.intersection(known.split())), None)
    if words & _WORDS_FOR_GROUPS:
        detail = None
    if not column.is_text:
        # A phone number is long, unlike the numbers in phone_calls or years_at_address.
        values = column.values[~column.missing]
        is_long = bool(len(values)) and np.median(values) >= _LEAST_PHONE_NUMBER and not (values % 1).any()
        return detail if is_long or {"street", "number"} <= words else None
    texts = column.texts[:_CELLS_TO_JUDGE]
    if 2 * sum(bool(_EMAIL_OR_PHONE.fullmatch(text)) for text in texts) > len(texts):
        return "contact"
    # A few values that repeat, such as yes and no under voice_mail_plan, identify nobody.
    is_category = len(texts) <= _FEW_VALUES and (~column.missing).sum() > _FEW_VALUES * len(texts)
    if is_category and detail != "name":
        return None
    return "name" if folded(column.name) in _WORDS_FOR_PEOPLE else detail


def without_accents(text: str) -> str:
    return text if text.isascii() else _ACCENTS.sub("", unicodedata.normalize("NFD", text))


def row_ids(table: Table, id_column: Any) -> AnyArray:
    """The ids in a column, or the rows' positions if there is none."""
    if id_column is None:
        return np.arange(table.rows)
    with table.locating():
        return checked_ids(table[id_column])


def python_cells(column: Column) -> AnyArray:
    """A typed column's cells as Python objects, with None for a gap."""
    cells = np.full(len(column.values), None)
    cells[~column.missing] = pd.Series(column.take(~column.missing).native()).to_numpy(object)
    return cells


def cell_words(cell: Any) -> str:
    """A cell as text, without a needless .0 or midnight."""
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, pd.Timestamp) else label_of(cell)


def featured_rows(rows: IntArray, title: Callable[[int], str], noun: str) -> tuple[dict[int, str], str]:
    """The titles and the note for an explanation that prints the first of these rows."""
    titles = {row: title(row) for row in rows[:SHOWN_QUERIES].tolist()}
    if not titles:
        return titles, f"No {noun}."
    more = len(rows) - len(titles)
    return titles, f"... and {more:,} more {noun}: see to_frame()." if more else ""


@dataclass(frozen=True)
class StoredRows:
    """The clean cells that a model keeps, and the id of each row."""

    schema: Schema
    cells: Table
    ids: AnyArray

    @classmethod
    def of(cls, schema: Schema, table: Table) -> Self:
        rows = cls(schema, schema.clean(table, warn=False), row_ids(table, schema.id_column))
        # Taking the rows copies them, so that the caller's table may change.
        return rows.take(np.arange(table.rows))

    def take(self, rows: IntArray) -> Self:
        return replace(self, cells=self.cells.take(rows), ids=self.ids[rows])

    def shown(self, column: Column) -> AnyArray:
        """Clean cells as the user wrote them, with None for a gap."""
        cells = np.full(len(column.values), None)
        cells[~column.missing] = pd.Series(self.schema.shown(column.take(~column.missing))).to_numpy(object)
        return cells

    def export(self) -> dict[str, Any]:
        cells = {name: column.values for name, column in self.cells.columns.items()}
        return {"schema": self.schema.export(), "cells": cells, "ids": self.ids}

    @classmethod
    def restore(cls, state: State) -> Self:
        schema, ids = Schema.restore(state["schema"]), np.asarray(state["ids"])
        columns = {name: Column(name, np.asarray(state["cells"][name])) for name in schema.kept}
        if ids.ndim != 1 or not len(ids) or any(len(column.values) != len(ids) for column in columns.values()):
            raise ValueError("The saved columns differ in length.")
        return cls(schema, Table(columns, len(ids)), ids)
