"""A batch of rows in, its result columns out."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.base.contract import IsConformal
from nearkin.base.lazy import LazyClassifier
from nearkin.base.targets import answering_in_numbers, codec_of
from nearkin.base.validation import check_level
from nearkin.cli import terminal
from nearkin.cli.model import Model
from nearkin.cli.output import as_targets, beside, frame_of
from nearkin.io.table import InputError, Sheet, listed, matching_columns, quoted
from nearkin.io.values import Interpreter, as_text

_AFFIRMATIVE = {"1", "1.0", "true", "yes"}


class Threshold(NamedTuple):
    """The class at ``position`` wins from the probability ``least`` on, and below it the likeliest other class does."""

    position: int
    least: float

    @classmethod
    def read(cls, given: str, model: Model) -> Self:
        """From ``P`` or ``CLASS=P``."""
        name, least = parsed(given)
        if not model.has_classes or isinstance(model.final.classes_, list):
            raise InputError("--threshold needs a model that predicts classes.")
        labels = [str(label) for label in model.final.classes_]
        if name is not None:
            if len(matches := matching_columns(name, labels)) != 1:
                raise InputError(f"--threshold: there is no class {quoted(name)}. The classes are {listed(labels)}.")
            return cls(labels.index(matches[0]), least)
        if len(labels) != 2:
            raise InputError(f"With {len(labels)} classes, --threshold takes CLASS=P. They are {listed(labels)}.")
        position = _sought(model, labels)
        terminal.note(
            f"Predicting {quoted(labels[position])} where its probability is {least:g} or more. "
            "--threshold CLASS=P names another class."
        )
        return cls(position, least)

    def picked(self, chances: FloatArray) -> IntArray:
        """The position of each row's predicted class."""
        ranked = chances.copy()
        ranked[:, self.position] = np.where(chances[:, self.position] >= self.least, 2, -1)
        return ranked.argmax(axis=1)


def parsed(given: str) -> tuple[str | None, float]:
    name, equals, number = given.rpartition("=")
    try:
        least = float(number)
    except ValueError:
        least = np.nan
    if not 0 <= least <= 1:
        raise InputError(f"--threshold takes a probability from 0 to 1, as P or CLASS=P; got {quoted(given)}.")
    return name.strip() if equals else None, least


def _sought(model: Model, labels: list[str]) -> int:
    """Of two classes, the one that means yes, or else the rarer, or else the later."""
    if len(affirmative := [at for at, label in enumerate(labels) if label.casefold() in _AFFIRMATIVE]) == 1:
        return affirmative[0]
    sizes = model.final._snapshot().labels[0].sizes if isinstance(model.final, LazyClassifier) else (0, 0)
    return int(sizes[1] <= sizes[0])


# Keeps the table of probabilities small where there are many classes.
_CELLS_AT_ONCE = 4_000_000


@dataclass(frozen=True)
class Predictor:
    """``level=None`` asks for the prediction alone. It pickles, so that workers can each take a share of the rows."""

    model: Model
    level: float | None = 0.9
    probabilities: bool = False
    narrowing: dict[str, Any] = field(default_factory=dict)
    quantiles: tuple[float, ...] = ()
    per_class: bool = False
    threshold: Threshold | None = None

    def __post_init__(self) -> None:
        if self.level is not None:
            check_level(self.level)
        if self.probabilities and not self.model.has_classes:
            raise InputError("--probabilities needs a model that predicts classes.")
        if self.quantiles and not hasattr(self.model.final, "predict_quantiles"):
            raise InputError("--quantiles needs a model that predicts numbers, by --method auto or knn.")
        if self.per_class and not (self.level and hasattr(self.model.final, "predict_set")):
            raise InputError(
                "--per-class needs the plausible classes, which --method auto and knn give without --bare."
            )

    def annotate(self, table: Sheet, interpreter: Interpreter) -> pl.DataFrame:
        """The table's columns as they came, then the results."""
        return beside(table.cells, self.results(table, interpreter))

    def results(self, table: Sheet, interpreter: Interpreter) -> pl.DataFrame:
        """``prediction`` and its uncertainty, with a row for each of the table's. Use one interpreter for a file."""
        if not table.cells.height:
            return pl.DataFrame(schema={"prediction": pl.String})
        step = max(1, _CELLS_AT_ONCE // (len(self.model.final.classes_) if self._has_one_label else 1))
        X = self.model.inputs(table, interpreter, also=self.narrowing.get("same", ()))
        pieces = []
        for start in range(0, X.shape[0], step):
            with table.locating(start):
                pieces.append(frame_of(self._columns(X[start : start + step])))
        return pl.concat(pieces, how="vertical_relaxed")

    @property
    def _has_one_label(self) -> bool:
        return self.model.has_classes and not isinstance(self.model.final.classes_, list)

    def _columns(self, X: Any) -> dict[str, Any]:
        estimator = self.model.final
        columns = self._class_columns(estimator, X) if self._has_one_label else self._number_columns(estimator, X)
        if self.level is not None and hasattr(estimator, "familiarity"):
            columns["familiarity"] = estimator.familiarity(X, **self.narrowing)
        return columns

    def _number_columns(self, estimator: Any, X: Any) -> dict[str, Any]:
        form, estimator = codec_of(estimator).form, answering_in_numbers(estimator)
        if self.level is None or not hasattr(estimator, "predict_interval"):
            named = {"prediction": estimator.predict(X, **self.narrowing)}
        else:
            if isinstance(estimator, IsConformal):
                values, ends = estimator._with_uncertainty(X, self.level, **self.narrowing)
            else:
                values, ends = estimator.predict(X), estimator.predict_interval(X, level=self.level)
            named = {"prediction": values, "lower": ends[..., 0], "upper": ends[..., 1]}
        if self.quantiles:
            found = estimator.predict_quantiles(X, self.quantiles, **self.narrowing)
            named |= {f"quantile_{share:g}": found[..., at] for at, share in enumerate(self.quantiles)}
        columns = (column for name, each in named.items() for column in self.model.per_target(each, name).items())
        return {title: as_targets(values, form) for title, values in columns}

    def _class_columns(self, estimator: Any, X: Any) -> dict[str, Any]:
        if self.level is not None and isinstance(estimator, IsConformal):
            options = self.narrowing | ({"per_class": True} if self.per_class else {})
            chances, chosen = estimator._with_uncertainty(X, self.level, **options)
        else:
            chances, chosen = estimator.predict_proba(X, **self.narrowing), None
        labels = frame_of({"": estimator.classes_}).to_series()
        # A radius classifier may give an outlier a label that is none of its classes.
        has_outliers = getattr(estimator, "outlier_label", None) is not None
        rows, is_answered = np.arange(len(chances)), ~np.isnan(chances[:, 0])
        picked = chances.argmax(axis=1) if self.threshold is None else self.threshold.picked(chances)
        columns = {"prediction": labels.gather(picked).scatter(rows[~is_answered], None)}
        if has_outliers and self.threshold is None:
            columns["prediction"] = estimator.predict(X)
        if self.level is not None:
            columns["probability"] = chances[rows, picked]
        if chosen is not None:
            chosen[rows, picked] |= is_answered
            columns["plausible"] = _joined(labels, chances, chosen)
        if self.probabilities:
            columns |= {f"probability_{label}": each for label, each in zip(labels, chances.T, strict=True)}
        return columns


def _joined(labels: pl.Series, chances: FloatArray, chosen: BoolArray) -> pl.Series:
    """Each row's chosen labels, likeliest first, as one text."""
    rows, classes = np.nonzero(chosen)
    members = pl.DataFrame({"row": rows, "chance": -chances[rows, classes], "label": as_text(labels).gather(classes)})
    ranked = members.sort("row", "chance", maintain_order=True)
    joined = ranked.group_by("row").agg(pl.col("label").str.join("|"))
    return pl.DataFrame({"row": np.arange(len(chosen))}).join(joined, "row", "left", maintain_order="left")["label"]
