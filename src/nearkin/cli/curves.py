"""The work of ``nearkin smooth``: fit a curve to each group of a table's rows, and evaluate or draw it."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import clone

import nearkin
from nearkin._arrays import AnyArray, BoolArray
from nearkin._errors import InputError, listed, warn_caller
from nearkin.base.conversion import span_in_seconds
from nearkin.base.targets import TargetCodec, answering_in_numbers
from nearkin.cli import terminal
from nearkin.cli.model import as_numbers
from nearkin.cli.options import estimator_name
from nearkin.cli.output import as_targets, frame_of, picture, written_back
from nearkin.cli.training import configured
from nearkin.cli.training_data import read_like
from nearkin.data.reader import Reader
from nearkin.data.table import Table
from nearkin.io.writing import Rows

# These parameters are distances along the predictor.
_DISTANCES = ("bandwidth", "radius")


class _Curve(NamedTuple):
    """A fitted regressor, and the rows that it was fitted on."""

    model: Any
    X: pd.DataFrame
    y: pd.Series


def unfitted_curve(method: str, settings: dict[str, Any]) -> Any:
    """The method's regressor with these settings. For a curve, the automatic method is LOESS."""
    name = estimator_name("loess" if method == "auto" else method, has_classes=False)
    if name is None:
        raise InputError(f"--method {method} predicts classes, but a curve needs numbers.")
    return configured(getattr(nearkin, name)(), settings)


class Curves:
    """A curve for each group of a table's rows. Without a group column, all the rows form one group, called ""."""

    def __init__(
        self,
        estimator: Any,
        table: Table,
        predictors: list[str],
        target: str,
        group: str | None,
        band: str,
        level: float,
    ) -> None:
        reader = Reader(table)
        columns = {name: reader.read_quantity(name) for name in predictors}
        values = reader.read_quantity(table.find(target))
        self._predictors = predictors
        self._group = None if group is None else table.find(group)
        self._spellings = reader.spellings
        self._band = _band_arguments(estimator, band, level)
        _set_units_of_distances(estimator, [column.spelling.kind for column in columns.values()])

        X = as_numbers(Table(columns, table.rows))
        y = as_numbers(Table({values.name: values}, table.rows))[values.name]
        groups = self._groups_of(table)
        is_complete = (X.notna().all(axis=1) & y.notna()).to_numpy() & pd.notna(groups)
        _check_complete_rows(table, is_complete)
        self._codec = TargetCodec.of(y[is_complete])
        self._curves: dict[str, _Curve] = {}
        with terminal.progress(f"Fitting {terminal.counted(int(is_complete.sum()))}"):
            for label, rows in _rows_by_group(groups, is_complete).items():
                with table.take(rows).locating():
                    self._curves[label] = self._fitted(clone(estimator), X.iloc[rows], y.iloc[rows], label)

    def with_predictions(self, table: Table) -> Rows:
        """A table's rows, each with its group's curve and band. A row that lacks a cell gets neither."""
        wanted = self._predictors if self._group is None else [*self._predictors, self._group]
        matched = table.matched(wanted, required=wanted)
        X = as_numbers(read_like(matched, self._spellings, self._predictors))
        groups = self._groups_of(matched)
        rows_by_group = _rows_by_group(groups, X.notna().all(axis=1).to_numpy())
        if unknown := [label for label in rows_by_group if label not in self._curves]:
            warn_caller(f"{table.name}: there is no curve for {listed(unknown)}, so those rows get no prediction.")

        titles = ["prediction"] if self._band is None else ["prediction", "lower", "upper"]
        results = np.full((table.rows, len(titles)), np.nan)
        for label, rows in rows_by_group.items():
            if label in self._curves:
                model = answering_in_numbers(self._curves[label].model)
                with table.take(rows).locating():
                    results[rows, 0] = model.predict(X.iloc[rows])
                    if self._band is not None:
                        results[rows, 1:] = model.predict_interval(X.iloc[rows], **self._band)
        columns = {title: as_targets(values, self._codec.form) for title, values in zip(titles, results.T, strict=True)}
        return written_back(table, frame_of(columns))

    def draw(self, path: Path) -> None:
        """Draw the curves over one predictor, or the surface over two."""
        from nearkin import plots

        band = self._band or {"level": None}  # A level of None draws no band.
        with picture(path) as figure:
            axes = figure.subplots()
            for (label, (model, X, y)), colour in zip(self._curves.items(), _colours(len(self._curves)), strict=True):
                if len(self._predictors) == 2:
                    numbers = pd.Series(self._codec.encode(y), name=y.name)
                    plots.decision_surface(answering_in_numbers(model), X, numbers, ax=axes)
                elif self._group is None:
                    plots.smooth(model, X, y, ax=axes, **band)
                else:
                    plots.smooth(model, X, y, color=colour, label=label, ax=axes, **band)

    def _groups_of(self, table: Table) -> AnyArray:
        """Each row's group, or None where its cell is empty."""
        if self._group is None:
            return np.full(table.rows, "", dtype=object)
        codes, labels = Reader(table, quiet=True).read(self._group, "text").labels()
        return np.array([*labels, None], dtype=object)[codes]

    def _fitted(self, model: Any, X: pd.DataFrame, y: pd.Series, label: str) -> _Curve:
        try:
            return _Curve(model.fit(X, y), X, y)
        except ValueError as error:
            if self._group is None or isinstance(error, nearkin.RowError):
                raise
            raise InputError(f"In the group {label!r}: {error}") from None


def _band_arguments(estimator: Any, band: str, level: float) -> dict[str, Any] | None:
    """The arguments of ``predict_interval`` for the wanted band, or None if the estimator has no such band."""
    if band == "none" or not hasattr(estimator, "predict_interval"):
        return None
    if "kind" in inspect.signature(estimator.predict_interval).parameters:
        return {"level": level, "kind": band}
    return {"level": level} if band == "prediction" else None


def _set_units_of_distances(estimator: Any, kinds: list[Any]) -> None:
    """If x is a date, change the estimator's bare bandwidth or radius into days.

    A span of time is refused unless x is one column of times.
    """
    for name in _DISTANCES:
        value = estimator.get_params().get(name)
        if span_in_seconds(value) is not None and kinds not in (["date"], ["time"], ["duration"]):
            raise InputError(f"{name} is a span of time, so --x must name one column, of dates or times.")
        if kinds == ["date"] and isinstance(value, int | float) and np.isfinite(value):
            estimator.set_params(**{name: pd.Timedelta(days=value)})


def _check_complete_rows(table: Table, is_complete: BoolArray) -> None:
    if not is_complete.any():
        raise InputError(f"{table.name} has no row with a value in each of the named columns.")
    if not is_complete.all():
        count, first = terminal.counted(int((~is_complete).sum())), table.row_number(int(is_complete.argmin()))
        warn_caller(f"{table.name}: set aside {count} with a missing cell, first row {first}.")


def _rows_by_group(groups: AnyArray, is_wanted: BoolArray) -> dict[str, AnyArray]:
    """The positions of the wanted rows in each group. Rows without a group are left out."""
    labels = pd.Series(np.where(is_wanted, groups, np.array(None)))
    return dict(labels.groupby(labels).indices)


def _colours(count: int) -> list[Any]:
    """Distinct colours that colour-blind readers can tell apart too."""
    import matplotlib

    palette = matplotlib.color_sequences["petroff10"]
    if count <= len(palette):
        return palette[:count]
    return list(matplotlib.colormaps["viridis"](np.linspace(0, 1, count)))
