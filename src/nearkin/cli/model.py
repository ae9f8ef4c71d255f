"""A fitted estimator, together with what the command line remembers of its training table."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import clone, is_classifier
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from nearkin._arrays import AnyArray, IntArray, State
from nearkin._errors import InputError
from nearkin.base.explanation import target_columns
from nearkin.base.fitted import fit_arguments
from nearkin.cli.training_data import Examples, Roles, as_y, stacked, stacked_tables
from nearkin.data.inference import USED_KINDS
from nearkin.data.reader import Reader
from nearkin.data.spelling import Spelling, export_spellings, restore_spellings
from nearkin.data.table import Column, Table
from nearkin.storage.container import is_container
from nearkin.storage.models import load_with_notes, save_with_notes


def is_model_file(path: Path) -> bool:
    if path.suffix.lower() == ".nearkin":
        return True
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_container(file)


@dataclass
class Model:
    """Everything but the estimator is saved as the file's notes. A file that was saved from Python has none."""

    estimator: Any
    roles: Roles = field(default_factory=Roles)
    spellings: dict[str, Spelling] = field(default_factory=dict)
    # This is what `fit --within` was given. It applies to every later query.
    within: dict[str, Any] = field(default_factory=dict)
    stored_rows: "StoredRows | None" = None

    @classmethod
    def load(cls, path: Path, *, mmap: bool = False) -> Self:
        estimator, notes = load_with_notes(path, mmap=mmap)
        target = notes.get("target") or []
        targets = tuple(target) if isinstance(target, list) else (target,)
        roles = Roles(
            targets, notes.get("id_column"), notes.get("group"), notes.get("row_weight"), notes.get("exposure")
        )
        spellings = restore_spellings(notes.get("spellings", {}))
        stored_rows = StoredRows.restore(notes["stored_rows"], spellings) if "stored_rows" in notes else None
        return cls(estimator, roles, spellings, notes.get("within", {}), stored_rows)

    def save(self, path: Path) -> None:
        notes = {
            "target": self.target,
            "id_column": self.roles.id_column,
            "group": self.roles.group,
            "row_weight": self.roles.row_weight,
            "exposure": self.roles.exposure,
            "spellings": export_spellings(self.spellings),
            "within": self.within,
        }
        if self.stored_rows is not None:
            notes["stored_rows"] = self.stored_rows.export()
        save_with_notes(self.estimator, path, notes)

    @property
    def target(self) -> str | list[str] | None:
        """The name of the target column, or a list of several."""
        targets = list(self.roles.targets)
        return targets if len(targets) > 1 else next(iter(targets), None)

    @property
    def steps(self) -> list[Any]:
        """The estimators that a row passes through, taken out of any pipeline or parameter search."""
        return _steps(self.estimator)

    @property
    def final(self) -> Any:
        return self.steps[-1]

    @property
    def name(self) -> str:
        return type(self.final).__name__

    @property
    def takes_tables(self) -> bool:
        """Whether the first step reads raw cells itself, as the table models and the encoder do."""
        first = self.steps[0]
        return hasattr(first, "get_params") and "column_types" in first.get_params(deep=False)

    @property
    def has_classes(self) -> bool:
        return hasattr(self.final, "fit") and bool(is_classifier(self.final))

    @property
    def has_one_label(self) -> bool:
        """Whether it predicts one column of classes. With several outputs, ``classes_`` is a list of arrays."""
        return self.has_classes and not isinstance(self.final.classes_, list)

    def require(self, method: str, action: str) -> None:
        if not hasattr(self.final, method):
            raise InputError(f"This model is a {self.name}, which cannot {action}.")

    def per_target(self, values: AnyArray, name: str) -> dict[str, AnyArray]:
        """One column called ``name`` or, for several targets, one for each, which ends in its name or position."""
        columns = target_columns(values, name)
        if len(self.roles.targets) < 2:
            return columns
        return {f"{name}_{target}": each for target, each in zip(self.roles.targets, columns.values(), strict=True)}

    def inputs(self, table: Table) -> Any:
        """What the final estimator takes as ``X`` for the rows of a file."""
        first = self.steps[0]
        has_names = hasattr(first, "feature_names_in_")
        if not has_names:
            table = self._by_position(table)
        if self.takes_tables:
            X: Any = table
        elif has_names:
            names = list(first.feature_names_in_)
            X = self._read_numbers(table.matched(names, required=names))
        else:
            X = self._read_numbers(table).to_numpy()
        with table.locating():
            for step in self.steps[:-1]:
                X = step.transform(X)
        return X

    def _by_position(self, table: Table) -> Table:
        names = [name for name in table.columns if name not in self.roles.names]
        expected = self.steps[0].n_features_in_
        if len(names) != expected:
            raise InputError(
                f"{table.name} has {len(names)} columns, but the model was fitted on {expected} without names, "
                "and takes them in order."
            )
        return table.select(names)

    def _read_numbers(self, table: Table) -> pd.DataFrame:
        reader = Reader(table, like=self.spellings)
        allows_gaps = get_tags(self.steps[0]).input_tags.allow_nan
        columns = {}
        for name in table.columns:
            if name in self.spellings:
                column = reader.read(name, "date" if self.spellings[name].kind == "date" else "number")
            else:
                column = reader.read_quantity(name)
            if column.missing.any() and not allows_gaps:
                raise InputError(
                    f"{table.place(int(column.missing.argmax()), name)} is missing, and this {self.name} needs every "
                    "cell. Fill it in, or fit with --method auto."
                )
            columns[name] = column
        return as_numbers(Table(columns, table.rows))


def as_numbers(table: Table) -> pd.DataFrame:
    """Columns of numbers and times, as the estimators for arrays take them."""
    are_times = {name: column.spelling.kind in ("date", "time", "duration") for name, column in table.columns.items()}
    return pd.DataFrame(
        {name: column.native() if are_times[name] else column.numbers() for name, column in table.columns.items()}
    )


def _steps(estimator: Any) -> list[Any]:
    if hasattr(estimator, "best_estimator_"):
        return _steps(estimator.best_estimator_)
    if hasattr(estimator, "steps"):
        return [each for _, step in estimator.steps if step not in (None, "passthrough") for each in _steps(step)]
    return [estimator]


@dataclass(frozen=True)
class StoredRows:
    """The cells of the rows that a lazy model holds behind an encoder.

    The model itself has only their coordinates. The cells allow them to be encoded again when a category or a word
    comes with an added row, or goes with a removed one.
    """

    features: Table
    targets: list[Column]
    ids: AnyArray
    row_arguments: dict[str, AnyArray]
    # A model that is fitted again would hand out the id of a removed row, so the next default id is kept here.
    next_id: int

    @classmethod
    def of(cls, examples: Examples, model: Model) -> Self:
        types = model.steps[0].column_types_
        # A column that looks like an id may identify people, and the encoder does not use it.
        features = examples.features.select(name for name, kind in types.items() if kind not in ("id", "ignore"))
        next_id = 0 if examples.roles.id_column else int(examples.ids.max()) + 1
        all_rows = cls(features, examples.targets, examples.ids, examples.row_arguments, next_id)
        return all_rows.only(model.final.ids_)

    def added(self, features: Table, targets: list[Column], ids: AnyArray, arguments: dict[str, AnyArray]) -> Self:
        def extended(key: str) -> AnyArray:
            # Rows that were given no weight weigh 1. The model has refused any other mismatch already.
            old = self.row_arguments.get(key, np.ones(len(self.ids)))
            return np.concatenate([old, arguments.get(key, np.ones(len(ids)))])

        # A word that differs from a known one only in case or form joins it, as it does in the encoder.
        columns = dict(features.columns)
        for name, words in self.words().items():
            columns[name] = columns[name].among(words, adding=True)[0]
        return type(self)(
            features=stacked_tables(self.features, Table(columns, features.rows)),
            targets=[stacked(old, new) for old, new in zip(self.targets, targets, strict=True)],
            ids=np.concatenate([self.ids, ids]),
            row_arguments={key: extended(key) for key in self.row_arguments | arguments},
            next_id=self.next_id + len(ids),
        )

    def only(self, ids: AnyArray) -> Self:
        """The rows with these ids, in this order. Of two rows with one id, the later has replaced the earlier."""
        row_of = {each: row for row, each in enumerate(self.ids.tolist())}
        rows: IntArray = np.array([row_of[each] for each in ids.tolist()])
        return replace(
            self,
            features=self.features.take(rows),
            targets=[column.take(rows) for column in self.targets],
            ids=ids,
            row_arguments={key: values[rows] for key, values in self.row_arguments.items()},
        )

    def words(self) -> dict[str, set[str]]:
        """The distinct cells of each column of categories or text."""
        columns = self.features.columns.items()
        return {name: set(column.labels()[1]) for name, column in columns if column.spelling.kind == "text"}

    def fit_again(self, pipeline: Pipeline, *, keep_weights: bool) -> Pipeline:
        """A new pipeline with the same settings and column types, fitted to these rows."""
        encoder, fresh = pipeline[0], clone(pipeline)
        features = self.features
        types = {name: kind for name, kind in encoder.column_types_.items() if name in features.columns}
        # Two types are not pinned: "constant", which may no longer hold, and "ordered", which would hide the levels.
        types = {name: kind for name, kind in types.items() if kind in USED_KINDS and kind != "ordered"}
        fresh[0].set_params(column_types=types | (encoder.column_types or {}))
        if keep_weights:
            fresh[0].set_params(attribute_weights={name: encoder.attribute_weights_[name] for name in types})
        fresh.fit(features, as_y(self.targets), **fit_arguments(fresh, self.row_arguments | {"ids": self.ids}))
        # The user's own setting is put back, so that a later ``refit`` can learn the weights again.
        fresh[0].set_params(attribute_weights=encoder.attribute_weights)
        return fresh

    def export(self) -> dict[str, Any]:
        def exported(column: Column) -> list[Any]:
            return [column.name, column.values, column.categorical, column.order]

        return {
            "features": [exported(column) for column in self.features.columns.values()],
            "targets": [exported(column) for column in self.targets],
            "ids": self.ids,
            "row_arguments": self.row_arguments,
            "next_id": self.next_id,
        }

    @classmethod
    def restore(cls, state: State, spellings: Mapping[str, Spelling]) -> Self:
        def restored(name: str, values: AnyArray, categorical: bool, order: tuple[str, ...] | None) -> Column:
            return Column(name, values, categorical, order, spellings[name])

        features = {fields[0]: restored(*fields) for fields in state["features"]}
        targets = [restored(*fields) for fields in state["targets"]]
        table = Table(features, len(state["ids"]))
        return cls(table, targets, state["ids"], state["row_arguments"], state["next_id"])
