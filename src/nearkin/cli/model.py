"""A fitted estimator, with what it takes to put a table's rows before it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import is_classifier
from sklearn.utils import get_tags

from nearkin._arrays import AnyArray
from nearkin.base.conversion import with_times_in_seconds
from nearkin.base.explanation import target_columns
from nearkin.cli import terminal
from nearkin.data.inference import CELL_KINDS
from nearkin.data.spelling import Kind, Spelling
from nearkin.io.table import InputError, Sheet, first_true, listed, matching_columns
from nearkin.io.values import Interpreter
from nearkin.storage.models import load_with_notes, save_with_notes
from nearkin.tabular.arguments import TableInput

_ROLES = ("id_column", "group", "row_weight")


@dataclass(frozen=True)
class Model:
    """What the training table said: its columns' roles, and how its cells were spelled. Python's files lack that."""

    estimator: Any
    targets: tuple[str, ...] = ()
    id_column: str | None = None
    spellings: dict[str, Spelling] = field(default_factory=dict)
    group: str | None = None
    row_weight: str | None = None

    @classmethod
    def load(cls, path: Path) -> "Model":
        estimator, notes = load_with_notes(path)
        roles = {key: None if notes.get(key) is None else str(notes[key]) for key in _ROLES}
        targets = notes["target"] if isinstance(notes.get("target"), list) else filter(None, [notes.get("target")])
        spellings = {name: Spelling.restored(state) for name, state in notes.get("spellings", {}).items()}
        return cls(estimator, tuple(map(str, targets)), spellings=spellings, **roles)

    def save(self, path: Path) -> None:
        spellings = {name: spelling.state() for name, spelling in self.spellings.items()}
        roles = {key: getattr(self, key) for key in _ROLES}
        save_with_notes(self.estimator, path, {"target": self.target, **roles, "spellings": spellings})

    @property
    def target(self) -> str | list[str] | None:
        return list(self.targets) if len(self.targets) > 1 else next(iter(self.targets), None)

    @property
    def takes_tables(self) -> bool:
        return isinstance(self.steps[0], TableInput)

    @property
    def first_spellings(self) -> Mapping[str, Spelling]:
        """How the columns that the first step takes were spelled in training."""
        if not self.takes_tables:
            return self.spellings
        schema, encoding = self.steps[0]._layout()
        # Release 1 kept no spellings, and took some marks of a missing cell, such as #REF!, for levels.
        kept = {name: levels for name, levels in encoding.levels.items() if name not in schema.spellings}
        marks = {name: tuple(filter(Spelling().is_missing, filter(None, levels))) for name, levels in kept.items()}
        return schema.spellings | {name: Spelling(not_na=each) for name, each in marks.items()}

    @property
    def steps(self) -> list[Any]:
        """The estimators that a row passes through, out of any pipeline or search."""
        return _steps(self.estimator)

    @property
    def final(self) -> Any:
        return self.steps[-1]

    @property
    def name(self) -> str:
        return type(self.final).__name__

    @property
    def has_classes(self) -> bool:
        return hasattr(self.final, "fit") and bool(is_classifier(self.final))

    def per_target(self, values: AnyArray, name: str) -> dict[str, AnyArray]:
        """One column called ``name``, or one for each of several targets, which ends in its name or position."""
        columns = target_columns(values, name)
        if len(self.targets) < 2:
            return columns
        return {f"{name}_{target}": each for target, each in zip(self.targets, columns.values(), strict=True)}

    def require(self, method: str, deed: str) -> None:
        if not hasattr(self.final, method):
            raise InputError(f"This model is a {self.name}, which cannot {deed}.")

    def inputs(
        self, table: Sheet, interpreter: Interpreter, *, to_store: bool = False, also: Iterable[str] = ()
    ) -> Any:
        """What the final estimator takes for a table's rows. Columns are matched by name where the model has names.

        ``also`` names columns that are needed even if the model has set them aside.
        """
        first, table = self.steps[0], table.flattened()
        names = getattr(first, "feature_names_in_", None)
        wanted = self._wanted_columns(table, to_store)
        wanted |= {name: "text" for name in also if name not in wanted}
        found = self._by_position(table, wanted) if names is None else self._by_name(table, list(names), wanted)
        spellings = self.first_spellings
        interpreter.fitted |= {found[name]: spellings[name] for name in wanted if name in spellings}
        columns = {name: interpreter.read(table, found[name], wanted[name]) for name in wanted}
        if self.takes_tables:
            X: Any = pl.DataFrame(columns or {"": table.rows})
        else:
            if not get_tags(first).input_tags.allow_nan:
                self._refuse_gaps(table, columns.values())
            X = with_times_in_seconds(first, pl.DataFrame(columns), reset=False).cast(pl.Float64)
            X = X if names is not None else np.ascontiguousarray(X.to_numpy())
        with table.locating():
            for step in self.steps[:-1]:
                X = step.transform(X)
        return X

    def _wanted_columns(self, table: Sheet, to_store: bool) -> dict[str, Kind]:
        first = self.steps[0]
        if not hasattr(first, "column_types_"):
            names = getattr(first, "feature_names_in_", [f"x{number}" for number in range(first.n_features_in_)])
            dates = {at for at, form in getattr(first, "_time_forms", {}).items() if form["kind"] == "date"}
            return {str(name): "date" if at in dates else "number" for at, name in enumerate(names)}
        # Columns that were set aside are not compared, but help a reader to recognise a stored row.
        return {
            name: CELL_KINDS.get(kind, "text")
            for name, kind in first.column_types_.items()
            if kind in CELL_KINDS
            or not hasattr(first, "feature_names_in_")
            or (to_store and kind != "ignore" and matching_columns(name, table.cells.columns))
        }

    def _by_name(self, table: Sheet, names: list[str], wanted: dict[str, Kind]) -> dict[str, str]:
        """A table without a header that has just the model's columns has them in the model's order."""
        if table.has_header or table.cells.width != len(names):
            return _match(table, wanted)
        if table.cells.columns != names:
            terminal.note(f"{table.source} has no header, so its columns are taken to be {listed(names)}.")
        return {name: given for name, given in zip(names, table.cells.columns, strict=True) if name in wanted}

    def _by_position(self, table: Sheet, wanted: dict[str, Kind]) -> dict[str, str]:
        given = [
            name
            for name in table.cells.columns
            if name not in (*self.targets, self.id_column, self.group, self.row_weight)
        ]
        if len(given) != len(wanted):
            raise InputError(
                f"{table.source} has {len(given)} columns, but the model was fitted on {len(wanted)} without names, "
                "and takes them in order."
            )
        return dict(zip(wanted, given, strict=True))

    def _refuse_gaps(self, table: Sheet, columns: Any) -> None:
        for column in columns:
            if column.has_nulls():
                raise InputError(
                    f"{table.place(first_true(column.is_null()), column.name)} is missing, and this {self.name} "
                    "needs every cell. Fill it in, or fit with --method auto."
                )


def _steps(estimator: Any) -> list[Any]:
    if hasattr(estimator, "best_estimator_"):
        return _steps(estimator.best_estimator_)
    if hasattr(estimator, "steps"):
        return [each for _, step in estimator.steps if step not in (None, "passthrough") for each in _steps(step)]
    return [estimator]


def _match(table: Sheet, wanted: dict[str, Kind]) -> dict[str, str]:
    """A column that has one wanted name exactly cannot also stand in for another."""
    spare = [name for name in table.cells.columns if name not in wanted]
    found = {}
    for name in wanted:
        loosely = name not in table.cells.columns
        if loosely and not matching_columns(name, spare) and matching_columns(name, table.cells.columns):
            raise InputError(f"{table.source} has no column {name!r}.")
        found[name] = table.find(name, spare if loosely and matching_columns(name, spare) else None)
    return found
