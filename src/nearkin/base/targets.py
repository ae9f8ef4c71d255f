"""A model's targets: how they pair with the rows, and how times and spelled numbers become floats and back."""

import copy
import re
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from sklearn.base import RegressorMixin

from nearkin._arrays import AnyArray, Data, FloatArray, State
from nearkin.base.conversion import DAY, first_filled_cell, holds_times, in_seconds, read_times
from nearkin.base.explanation import Explanation

Model = TypeVar("Model")
ExplanationType = TypeVar("ExplanationType", bound=Explanation)

_PLAIN_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
# About 1,900 years. A time farther than this from 1970, such as the end of an infinite interval, is no date.
_MOST_SECONDS = 6e10


def check_same_order(X: Data, y: Data) -> None:
    """Refuse two pandas objects that have the same index in different orders, since either pairing may be meant."""
    rows, targets = getattr(X, "index", None), getattr(y, "index", None)
    # A list has an `index` too, but that is a method.
    if rows is None or targets is None or callable(rows) or callable(targets):
        return
    if len(rows) != len(targets) or rows.equals(targets):
        return
    if rows.isin(targets).all() and targets.isin(rows).all():
        raise ValueError(
            "X and y have the same index in a different order, so it is unclear which target belongs to which row. "
            "Pass y.loc[X.index] to pair them by index, or y.to_numpy() to pair them by position."
        )


@dataclass(frozen=True)
class TargetCodec:
    """Converts a regressor's targets to the floats that it computes with, and its answers back.

    Dates become days since 1970, and other times become seconds. ``form`` is ``None`` for plain numbers, which pass
    unchanged. Otherwise it holds the targets' ``Spelling`` as plain values, and their resolution in seconds under
    ``step``: a day, a second or a microsecond.
    """

    form: State | None = None

    @classmethod
    def of(cls, y: Data) -> "TargetCodec":
        """The codec for targets that are written as these are."""
        if not (holds_times(y) or _holds_spelled_text(y)):
            return cls()
        column = read_times("y", y)
        if column.spelling.kind not in ("number", "date", "time", "duration"):
            return cls()
        seconds = in_seconds(column)[~column.missing]
        if not (seconds % DAY).any():
            step = DAY
        elif not (seconds % 1).any():
            step = 1.0
        else:
            step = 1e-6
        return cls({**column.spelling.export(), "step": step})

    def encode(self, y: Data) -> Data:
        """Targets as floats. Those that are numbers already stay as they are."""
        if self.form is None:
            return y
        if not (holds_times(y) or isinstance(first_filled_cell(np.asarray(y)), str)):
            return y
        return in_seconds(read_times("y", y, self.form)).reshape(np.asarray(y).shape) / self._seconds_per_unit

    def decode(self, values: FloatArray, *, coarse: bool = False) -> AnyArray:
        """Answers in the targets' own type. Times are rounded to the second or, if ``coarse``, to the targets' step."""
        if self.form is None or self.form["kind"] == "number":
            return values
        # The table types import polars, which a model on plain numbers should not have to load.
        from nearkin.data.spelling import Spelling
        from nearkin.data.table import Column

        step = self.form["step"] if coarse else min(self.form["step"], 1.0)
        seconds = np.round(np.ravel(values) * self._seconds_per_unit / step) * step
        seconds[~(np.abs(seconds) < _MOST_SECONDS)] = np.nan
        if self.form["kind"] == "date":
            seconds = np.datetime64(0, "us") + np.round(seconds * 1e6).astype("timedelta64[us]")
        column = Column("y", seconds, spelling=Spelling.restore(self.form))
        return np.asarray(column.native()).reshape(np.shape(values))

    def decode_differences(self, values: FloatArray) -> AnyArray:
        """Differences between targets, such as standard errors. For any kind of time they are durations."""
        if self.form is None or self.form["kind"] == "number":
            return values
        durations = TargetCodec({**self.form, "kind": "duration", "zone": None})
        return durations.decode(values * self._seconds_per_unit)

    def decode_explanation(self, explanation: ExplanationType) -> ExplanationType:
        """The explanation, with its predictions and its columns of targets decoded."""
        if self.form is None:
            return explanation
        return explanation._with_targets(self.decode)

    @property
    def _seconds_per_unit(self) -> float:
        return DAY if self.form is not None and self.form["kind"] == "date" else 1.0


class Regressor(RegressorMixin):
    """A regressor that answers with dates, times of day or durations if its targets were such.

    It computes on floats, and each public method passes its result through ``self._target.decode``.
    """

    # The codec's form is kept rather than the codec, so that model files and pickles hold only plain values.
    _target_form: State | None = None

    @property
    def _target(self) -> TargetCodec:
        return TargetCodec(self._target_form)

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², the share of the targets' variance that the predictions explain.

        Parameters
        ----------
        X, y, sample_weight
            Queries, their true targets, and optionally their weights.
        """
        check_same_order(X, y)
        return float(RegressorMixin.score(answering_in_numbers(self), X, self._target.encode(y), sample_weight))


def codec_of(model: object) -> TargetCodec:
    """The codec of a fitted regressor. For any other model, one that changes nothing."""
    return TargetCodec(getattr(model, "_target_form", None))


def answering_in_numbers(model: Model) -> Model:
    """The model or, if it decodes its answers, a shallow copy that gives them as floats."""
    if not isinstance(model, Regressor) or model._target_form is None:
        return model
    twin = copy.copy(model)
    twin._target_form = None
    return twin


def _holds_spelled_text(y: Data) -> bool:
    """Whether any cell is text with digits that ``float`` cannot read, such as $8,000 or 31/01/2024."""
    values = np.asarray(y)
    if values.dtype.kind not in "OUT":
        return False
    texts = (cell for cell in values.flat if isinstance(cell, str))
    return any(re.search(r"\d", text) and not _PLAIN_NUMBER.fullmatch(text) for text in texts)
