"""What ``fill``, ``outliers`` and ``duplicates`` share: one table, typed for a model that has no target."""

from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from nearkin._arrays import AnyArray
from nearkin.cleaning.patching import Patch, patched
from nearkin.cleaning.rows import spelled_cell
from nearkin.cli.options import Recipe, pairs
from nearkin.cli.sheets import read_features, read_ids
from nearkin.data import table as tables
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_table
from nearkin.io.table import Sheet
from nearkin.io.values import Interpreter


class Subject(NamedTuple):
    """The cells as typed, the columns to compare, their declared types, and the rows' ids."""

    sheet: Sheet
    table: tables.Table
    column_types: dict[str, Any]
    ids: AnyArray

    @classmethod
    def read(
        cls, path: Path, options: ReadOptions, id_column: str | None, ignore: list[str] | None, types: list[str] | None
    ) -> Self:
        sheet, interpreter = read_table(path, options), Interpreter(options)
        id_column, recipe = (
            id_column and sheet.find(id_column),
            Recipe(ignore=tuple(ignore or ()), types=pairs("--type", types)),
        )
        features, column_types = read_features(sheet, recipe, interpreter, [id_column])
        ids = read_ids(sheet, id_column) if id_column else np.arange(sheet.cells.height)
        return cls(sheet, tables.to_table(features).spelled(interpreter.spellings), column_types, ids)

    def with_patches(self, patches: list[Patch]) -> pl.DataFrame:
        """The cells as typed, and patches that were made for ``table``. A level is copied as a row spells it."""
        placed = []
        for patch in patches:
            name, cells = patch.cells.name, patch.cells
            if patch.known is None and cells.values.ndim == 1:
                row_with = dict(zip(self.table[name].values.tolist(), range(self.table.rows), strict=True))
                cells = tables.read_series(
                    name, self.sheet.cells[name].gather([row_with[each] for each in cells.values.tolist()])
                )
            placed.append(patch._replace(position=self.sheet.cells.get_column_index(name), cells=cells))
        return pl.DataFrame(patched(self.sheet.cells, placed))


def as_words(cells: Any) -> list[str | None]:
    """Cells of several columns, which have no type in common."""
    return [None if cell is None or cell is np.nan else spelled_cell(cell) for cell in cells]
