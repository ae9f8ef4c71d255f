"""Dates, times of day and durations in models that compute on plain numbers, and in their targets."""

import copy
import datetime
import functools
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import narwhals as nw
import numpy as np
from sklearn.base import RegressorMixin

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin._errors import warn_caller
from nearkin.base.explanation import Explanation
from nearkin.base.pairing import warn_if_misaligned

if TYPE_CHECKING:
    from nearkin.data.column import Column

# A column's ``Spelling`` as plain values, which pickles and model files hold as they are.
Form = Mapping[str, Any]
Model = TypeVar("Model")

DAY = 86_400.0
PRECISION_ADVICE = "so precision is lost in float64. Subtract an offset, such as the first time, or use a coarser unit."
_TIME_DTYPES = (nw.Date, nw.Datetime, nw.Duration, nw.Time)
_ANSWERS = ("predict", "predict_interval", "predict_quantiles", "explain")
_UNITS = {"ms": 1e-3, "s": 1, "sec": 1, "second": 1, "m": 60, "min": 60, "minute": 60, "h": 3600, "hr": 3600}
_UNITS |= {"hour": 3600, "d": DAY, "D": DAY, "day": DAY, "w": 7 * DAY, "W": 7 * DAY, "week": 7 * DAY}
_BARE_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_TERM = re.compile(rf"(\d+\.?\d*|\.\d+) ?({'|'.join(sorted(_UNITS, key=len, reverse=True))})s? ?")


def is_time(cell: object) -> bool:
    kinds = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)
    return isinstance(cell, kinds) or type(cell).__name__ == "Period"


def holds_times(cells: Data) -> bool:
    """Whether a series or an array holds dates, times of day or durations."""
    series = nw.from_native(cells, allow_series=True, pass_through=True)
    if isinstance(series, nw.Series) and series.dtype not in (nw.Object, nw.Unknown):
        return series.dtype in _TIME_DTYPES
    values = np.asarray(cells)
    return values.dtype.kind in "Mm" or (values.dtype.kind == "O" and is_time(_first(values)))


def read_times(name: str, cells: Data, fitted: Form | None = None) -> "Column":
    """A series or a flat array of times or of text, read as the table models read it."""
    from nearkin.data.reader import Reader
    from nearkin.data.spelling import Spelling
    from nearkin.data.table import read_column, read_series

    is_series = isinstance(nw.from_native(cells, allow_series=True, pass_through=True), nw.Series)
    column = read_series(name, cells) if is_series else read_column(name, np.asarray(cells).reshape(-1))
    is_fine = str(getattr(cells, "dtype", "")) == "datetime64[ns]" and (np.asarray(cells).view(np.int64) % 1000).any()
    if is_fine and len(np.unique(np.asarray(cells))) > len(np.unique(column.values)):
        warn_caller(f"Column {name!r} holds times less than a microsecond apart, {PRECISION_ADVICE}")
    known = {} if fitted is None else {name: Spelling.restored(fitted)}
    return Reader(fitted=known).settle(column, None if fitted is None else known[name].kind)


def in_seconds(column: "Column") -> FloatArray:
    """Dates count from 1970 in UTC, and times of day from midnight."""
    return column.seconds() if column.spelling.kind == "date" else column.numbers()


def span_in_seconds(value: object) -> float | None:
    """The length of a ``timedelta``, or of text such as ``6h`` or ``1 day 30min``; None for anything else."""
    if isinstance(value, str):
        terms = _TERM.findall(value)
        return sum(float(count) * _UNITS[unit] for count, unit in terms) if terms and not _TERM.sub("", value) else None
    if isinstance(value, np.timedelta64):
        return None if np.datetime_data(value.dtype)[0] in "YM" else float(value / np.timedelta64(1, "s"))
    return value.total_seconds() if isinstance(value, datetime.timedelta) else None


def target_form(y: Data) -> Form | None:
    """How a regressor's targets are written, unless they are plain numbers. Times keep the ``step`` that they share."""
    if not (holds_times(y) or _holds_spelled_text(y)):
        return None
    column = read_times("y", y)
    if column.spelling.kind not in ("number", "date", "time", "duration"):
        return None
    seconds = in_seconds(column)[~column.missing]
    step = next((step for step in (DAY, 1.0) if not (seconds % step).any()), 1e-6)
    return {**column.spelling.state(), "step": step}


def as_numbers(y: Data, form: Form | None) -> Data:
    """Targets as a regressor computes with them: dates in days since 1970, and other times in seconds."""
    if form is None or not (holds_times(y) or isinstance(_first(np.asarray(y)), str)):
        return y
    return in_seconds(read_times("y", y, form)).reshape(np.shape(y)) / _unit(form)


def as_times(values: FloatArray, form: Form | None, *, coarse: bool = False) -> AnyArray:
    """The inverse of ``as_numbers``, to the second or, if ``coarse``, to the step of the targets at fit."""
    if form is None or form["kind"] == "number":
        return values
    from nearkin.data.column import Column
    from nearkin.data.spelling import Spelling

    step = form["step"] if coarse else min(form["step"], 1.0)
    seconds = np.round(np.ravel(values) * _unit(form) / step) * step
    # An end that no calendar holds, such as that of an infinite interval, is missing.
    seconds[~(np.abs(seconds) < 6e10)] = np.nan
    if form["kind"] == "date":
        seconds = np.datetime64(0, "us") + np.round(seconds * 1e6).astype("timedelta64[us]")
    return np.asarray(Column("y", seconds, spelling=Spelling.restored(form)).native()).reshape(np.shape(values))


def form_of(model: object) -> Form | None:
    """That of a fitted regressor's targets."""
    return getattr(model, "_target_form", None)


def answering_in_numbers(model: Model) -> Model:
    """The model, or a twin that does not turn its answers into times."""
    if form_of(model) is None:
        return model
    twin = copy.copy(model)
    del vars(twin)["_target_form"]
    return twin


class _AnswerInTimes:
    """A method whose result is in the targets' unit. For plain numbers it is the method itself, and costs no frame."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        functools.update_wrapper(self, method)  # type: ignore[arg-type]

    def __get__(self, model: object, owner: type) -> Callable[..., Any]:
        if (form := form_of(model)) is None:
            return self._method.__get__(model, owner)

        @functools.wraps(self._method.__get__(model, owner))
        def answer(*arguments: Any, **keywords: Any) -> Any:
            result = self._method(answering_in_numbers(model), *arguments, **keywords)
            if isinstance(result, Explanation):
                return result._with_targets(functools.partial(as_times, form=form))
            if isinstance(result, tuple):  # With standard errors, which are durations.
                spans = {**form, "kind": "number" if form["kind"] == "number" else "duration", "zone": None}
                return as_times(result[0], form), as_times(result[1] * _unit(form), spans)
            return as_times(result, form)

        return answer


class Regressor(RegressorMixin):
    """A regressor that answers with dates, times of day or durations if its targets were such."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        for name in vars(cls).keys() & _ANSWERS:
            setattr(cls, name, _AnswerInTimes(vars(cls)[name]))

    def score(self, X: Data, y: Data, sample_weight: Data = None) -> float:
        """R², the share of the targets' variance that the predictions explain.

        Parameters
        ----------
        X, y, sample_weight
            Queries, their true targets, and optionally their weights.
        """
        warn_if_misaligned(X, y)
        return float(RegressorMixin.score(answering_in_numbers(self), X, as_numbers(y, form_of(self)), sample_weight))


def _unit(form: Form) -> float:
    return DAY if form["kind"] == "date" else 1.0


def _first(values: AnyArray) -> object:
    """The first cell that is neither None nor a float's NaN."""
    return next((cell for cell in values.flat if not (cell is None or (type(cell) is float and cell != cell))), None)


def _holds_spelled_text(y: Data) -> bool:
    """Whether any cell is text with digits that ``float`` cannot read, such as $8,000 or 31/01/2024."""
    values = np.asarray(y)
    texts = (cell for cell in (values.flat if values.dtype.kind in "OUT" else ()) if isinstance(cell, str))
    return any(re.search(r"\d", text) and not _BARE_NUMBER.fullmatch(text) for text in texts)
