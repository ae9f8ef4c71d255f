"""A batch of rows in, its result columns out."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from nearkin.cli.model import Model
from nearkin.cli.output import beside, frame_of
from nearkin.estimators.explanation import target_columns
from nearkin.estimators.validation import check_level
from nearkin.files.table import InputError, Table
from nearkin.files.values import Interpreter

# Keeps the table of probabilities small where there are many classes.
_CELLS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Predictor:
    """``level=None`` asks for the prediction alone. It pickles, so that workers can each take a share of the rows."""

    model: Model
    level: float | None = 0.9
    probabilities: bool = False

    def __post_init__(self) -> None:
        if self.level is not None:
            check_level(self.level)
        if self.probabilities and not self.model.has_classes:
            raise InputError("--probabilities needs a model that predicts classes.")

    def annotate(self, table: Table, interpreter: Interpreter) -> pl.DataFrame:
        """The table's columns as they came, then the results."""
        return beside(table.cells, self.results(table, interpreter))

    def results(self, table: Table, interpreter: Interpreter) -> pl.DataFrame:
        """``prediction`` and its uncertainty, with a row for each of the table's. Use one interpreter for a file."""
        if not table.cells.height:
            return pl.DataFrame(schema={"prediction": pl.String})
        step = max(1, _CELLS_AT_ONCE // (np.size(self.model.final.classes_[:]) if self._has_one_label else 1))
        X = self.model.inputs(table, interpreter)
        return pl.concat(frame_of(self._columns(X[start : start + step])) for start in range(0, X.shape[0], step))

    @property
    def _has_one_label(self) -> bool:
        return self.model.has_classes and not isinstance(self.model.final.classes_, list)

    def _columns(self, X: Any) -> dict[str, Any]:
        estimator = self.model.final
        if self._has_one_label:
            columns = self._class_columns(estimator, X)
        else:
            columns = target_columns(estimator.predict(X), "prediction")
            if self.level is not None and hasattr(estimator, "predict_interval"):
                ends = estimator.predict_interval(X, level=self.level)
                columns |= target_columns(ends[..., 0], "lower") | target_columns(ends[..., 1], "upper")
        if self.level is not None and hasattr(estimator, "familiarity"):
            columns["familiarity"] = estimator.familiarity(X)
        return columns

    def _class_columns(self, estimator: Any, X: Any) -> dict[str, Any]:
        chances = estimator.predict_proba(X)
        labels = frame_of({"": estimator.classes_}).to_series()
        # A radius classifier may give an outlier a label that is none of its classes.
        has_outliers = getattr(estimator, "outlier_label", None) is not None
        columns = {"prediction": estimator.predict(X) if has_outliers else labels.gather(chances.argmax(axis=1))}
        if self.level is not None:
            columns["probability"] = chances.max(axis=1)
            if hasattr(estimator, "predict_set"):
                sets = estimator.predict_set(X, level=self.level, allow_empty=False)
                columns["plausible"] = pl.Series(["|".join(map(str, each)) for each in sets], dtype=pl.String)
        if self.probabilities:
            columns |= {f"probability_{label}": each for label, each in zip(labels, chances.T, strict=True)}
        return columns
