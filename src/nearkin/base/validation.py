"""Turn callers' data and arguments into clean arrays and values, or into errors that name the culprit."""

import numbers
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Set
from difflib import get_close_matches
from typing import Any

import narwhals as nw
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from nearkin._arrays import AnyArray, Data, FloatArray, Points
from nearkin._errors import RowError, RowTypeError
from nearkin.base.conversion import (
    as_row,
    has_longitude_first,
    span_in_seconds,
    unmasked,
    warn_of_rounded_integers,
    with_lists_spread,
    with_times_in_seconds,
)
from nearkin.base.targets import TargetCodec, codec_of
from nearkin.search.threads import blocks, run
from nearkin.store.snapshot import id_keys

_CELLS_PER_TASK = 2**18
_Number = int | float | np.integer | np.floating


def check_points(
    estimator: BaseEstimator,
    X: Data,
    *,
    reset: bool,
    accept_sparse: bool = False,
    allow_nan: bool = False,
    copy: bool = False,
    keep_narrow: bool = False,
) -> Points:
    """A C-contiguous float32 or float64 array, or a canonical float64 CSR array.

    ``reset`` records the width and column names on the estimator; otherwise they are checked against it.
    With ``keep_narrow``, float16 arrays stay so, and boolean and uint8 ones become uint8: the search reads both.
    """
    points: Points
    if needs_no_conversion(estimator, X, reset):
        points = X
    else:
        if not reset:
            X = as_row(estimator, X)
        X = unmasked(with_lists_spread(X))
        X = with_times_in_seconds(estimator, X, reset)
        _check_dimensions(X, None if reset else getattr(estimator, "n_features_in_", None))
        try:
            points = validate_data(
                estimator,
                X,
                reset=reset,
                accept_sparse="csr" if accept_sparse else False,
                dtype=_wanted_dtypes(X, keep_narrow, allow_nan),
                ensure_all_finite=False,
            )
        except (TypeError, ValueError) as error:
            if (cell := _first_non_number(X)) is None:
                raise
            kind = RowTypeError if isinstance(error, TypeError) else RowError
            reason = "A cell is not a number" if isinstance(error, np.exceptions.DTypePromotionError) else error
            raise kind(f"{reason}, at ", *cell, ". TableClassifier and TableRegressor take raw tables.") from None
        warn_of_rounded_integers(X, points)
    is_known_finite = False
    if sparse.issparse(points):
        points = _canonical_csr(points)
    elif copy and not _was_copied(X, points):
        points, is_known_finite = _copied(points, getattr(estimator, "n_jobs", 1))
    else:
        points = np.asarray(points, order="C")
    if not is_known_finite:
        check_finite(points, "X", allow_nan=allow_nan, columns=getattr(estimator, "feature_names_in_", None))
    if reset:
        estimator._longitude_first = has_longitude_first(estimator)
    if getattr(estimator, "_longitude_first", False) and not sparse.issparse(points):
        return np.ascontiguousarray(points[:, ::-1])  # The metrics on the globe take the latitude first.
    return points


def _check_dimensions(X: Any, width: int | None) -> None:
    """Refuse an array of numbers that is no matrix. scikit-learn would do so too, but print all its values."""
    if isinstance(X, list | tuple):
        shape: tuple[int, ...] = (len(X),) if X and isinstance(X[0], numbers.Real) else (0, 0)
    else:
        shape = getattr(X, "shape", (0, 0))
    if len(shape) == 2:
        return
    one_row = "np.reshape(X, (1, -1)) or [X] if it is one row"
    one_column = "np.reshape(X, (-1, 1)) if it is one column"
    if len(shape) > 2:
        advice = f"Reshape your data with np.reshape(X, (-1, {shape[-1]})) if the last axis holds each row's values."
    elif width is None:
        advice = f"Reshape your data with {one_column}, or {one_row}."
    elif width == 1:
        advice = f"Reshape your data with {one_column}."
    else:
        advice = f"Reshape your data with {one_row}. The model takes rows of {width} values."
    raise ValueError(f"Expected 2D array, got {len(shape)}D array of shape {shape} instead. {advice}")


def _canonical_csr(matrix: Points) -> Points:
    """A float64 copy with sorted indices and no repeated entries."""
    points = sparse.csr_array(matrix, dtype=np.float64, copy=True)
    points.sum_duplicates()
    # The search takes 32-bit indices, and would otherwise convert them on every call.
    if max(points.nnz, *points.shape) < 2**31:
        points.indices = points.indices.astype(np.int32, copy=False)
        points.indptr = points.indptr.astype(np.int32, copy=False)
    return points


def _was_copied(X: Data, points: AnyArray) -> bool:
    """Whether converting ``X`` to ``points`` has surely made a copy already."""
    return isinstance(X, list) or (isinstance(X, np.ndarray) and points.dtype != X.dtype)


def _copied(points: AnyArray, n_jobs: int | None) -> tuple[AnyArray, bool]:
    """A copy, and whether it is surely finite. Copying is most of the work of a fit, so it runs on threads."""
    if points.size <= _CELLS_PER_TASK:
        return np.array(points, order="C"), False
    copy: AnyArray = np.empty(points.shape, points.dtype)

    def fill(span: slice) -> bool:
        copy[span] = points[span]
        return _is_surely_finite(copy[span].reshape(-1))

    return copy, all(run(fill, blocks(len(copy), _CELLS_PER_TASK // copy.shape[1]), n_jobs))


def _is_surely_finite(flat: AnyArray) -> bool:
    """A quick test. False means that a value may not be finite, since a sum of huge ones can overflow too."""
    if flat.dtype.kind != "f":
        return True
    if flat.size < 1024:
        return np.count_nonzero(np.isfinite(flat)) == flat.size
    if flat.dtype == np.float16:
        # NumPy sums float16 slowly. Without its sign bit, every finite value is below the bits of infinity.
        return bool((flat.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(np.einsum("i->", flat)))


def check_finite(
    values: Points, name: str, *, allow_nan: bool = False, columns: AnyArray | None = None, first_row: int = 0
) -> None:
    """Refuse NaN and infinity, naming the first such cell. ``first_row`` numbers a block of a larger array."""
    flat = values.data if sparse.issparse(values) else values.reshape(-1)
    if _is_surely_finite(flat):
        return
    bad = np.isinf(flat) if allow_nan else ~np.isfinite(flat)
    first = int(bad.argmax())
    if not bad[first]:
        return
    column: int | str | None
    if sparse.issparse(values):
        row, column = int(np.searchsorted(values.indptr, first, side="right")) - 1, int(values.indices[first])
    else:
        row, column = divmod(first, values.shape[1]) if values.ndim == 2 else (first, None)
    found = f"Input {name} contains {'NaN' if np.isnan(flat[first]) else 'infinity'} at "
    if columns is not None and column is not None:
        column = str(columns[column])
    raise RowError(found, first_row + row, column, ".")


def check_targets(estimator: BaseEstimator | None, y: Data, rows: int) -> FloatArray:
    """A float64 copy of regression targets, of shape (rows,) or (rows, outputs). Dates are days since 1970."""
    codec = TargetCodec.of(y) if estimator is None else codec_of(estimator)
    given = _target_array(estimator, codec.encode(y), rows)
    if given.dtype.kind == "c":
        raise ValueError("Complex data not supported in y.")
    try:
        targets = np.array(given, dtype=np.float64, order="C")
    except (TypeError, ValueError) as error:
        row, column = _first_non_number(given) or (0, None)
        raise RowError(f"y must be numeric for regression: {error}, at ", row, column, ".") from None
    check_finite(targets, "y")
    return targets


def check_labels(estimator: BaseEstimator, y: Data, rows: int) -> AnyArray:
    """Class labels of shape (rows,) or (rows, outputs), none of them missing."""
    labels = _target_array(estimator, y, rows)
    if labels.dtype.kind == "f":
        check_finite(labels, "y")
    elif labels.dtype.kind == "O":
        from pandas import isna

        _refuse_missing(isna(labels))
        is_text = [isinstance(label, str) for label in labels.flat]
        if all(is_text):
            return labels
        if any(is_text):
            odd = is_text.index(not is_text[0])
            mixed = f"y mixes text with other labels: {labels.flat[0]!r} first, and {labels.flat[odd]!r} at "
            raise RowError(mixed, int(np.unravel_index(odd, labels.shape)[0]), None, ".")
        labels = np.array(labels.tolist())
    elif labels.dtype.kind == "U" and isinstance(y, list | tuple) and (labels == "nan").any():
        # In a list of strings, NumPy turns a missing label into the text "nan".
        _refuse_missing((labels == "nan") & (np.array(y, dtype=object) != "nan"))
    # Integers and strings are always valid labels, so they skip scikit-learn's check, which would sort them all.
    if labels.dtype.kind not in "biuUST":
        check_classification_targets(labels)
    return labels


def check_row_weights(sample_weight: Data, rows: int, *, allow_all_zero: bool = False) -> FloatArray | None:
    """A float64 copy of non-negative row weights, or ``None`` if none were given."""
    if sample_weight is None:
        return None
    weights = np.array(sample_weight, dtype=np.float64)
    if weights.ndim == 0:
        weights = np.full(rows, weights)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {rows} rows: expected ({rows},).")
    check_finite(weights, "sample_weight")
    if (weights < 0).any():
        raise RowError("Negative values in sample_weight: ", int(weights.argmin()), None, f" has {weights.min()}.")
    if not (allow_all_zero or weights.any()):
        raise ValueError("Sample weights must contain at least one non-zero number.")
    return weights


def check_ids(ids: Data, rows: int | None = None, *, unique: bool = True) -> AnyArray:
    """A copy of row ids: int64 if all are integers, otherwise Python integers, strings and UUIDs."""
    given: Any = list(ids) if isinstance(ids, Set | Iterator) else ids
    # NumPy would turn booleans among integers into integers, so the types in a list are looked at first.
    has_only_integers = not isinstance(given, list | tuple) or set(map(type, given)) <= {int, np.int64}
    if has_only_integers and np.asarray(given).dtype.kind == "i":
        values = np.atleast_1d(given).astype(np.int64)
    else:
        listed = np.atleast_1d(np.asarray(given, dtype=object))
        values = np.array([_checked_id(each, at) for at, each in enumerate(listed.tolist())], dtype=object)
        values = values.astype(np.int64) if all(isinstance(each, int) for each in values) else values
    if values.ndim != 1 or (rows is not None and len(values) != rows):
        raise ValueError(f"ids has shape {values.shape}; expected {'a list' if rows is None else f'{rows} ids'}.")
    ascends = values.dtype.kind == "i" and (values[1:] > values[:-1]).all()
    if unique and not ascends and len(set(keys := id_keys(values))) < len(keys):
        ((repeated, times),) = Counter(keys).most_common(1)
        raise ValueError(f"The id {repeated!r} is given {times} times; ids must be unique.")
    return values


def check_choice(name: str, value: object, options: Collection[str]) -> str:
    """``value``, if it is one of the named options."""
    if isinstance(value, str) and value in options:
        return value
    close = get_close_matches(value, options, n=1) if isinstance(value, str) else []
    hint = f" Did you mean {close[0]!r}?" if close else ""
    raise ValueError(f"{name} must be one of {', '.join(map(repr, sorted(options)))}; got {value!r}.{hint}")


def check_flag(name: str, value: object) -> bool:
    """``value``, if it is True or False. Text is refused, since Python takes "no" for true."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False; got {value!r}.")
    return bool(value)


def check_count(name: str, value: object, minimum: int = 1) -> int:
    """``value``, if it is an integer of at least ``minimum``."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    return int(value)


def check_positive(name: str, value: object, *, allow_zero: bool = False, allow_infinity: bool = False) -> float:
    """``value``, if it is a positive number."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else np.nan
    if not (number > 0 or (allow_zero and number == 0)) or (number == np.inf and not allow_infinity):
        sign = "non-negative" if allow_zero else "positive"
        limit = " that is finite" if number == np.inf else ""
        raise ValueError(f"{name} must be a {sign} number{limit}; got {value!r}.")
    return number


def check_distance(name: str, value: object, **allowed: bool) -> float:
    """As ``check_positive``, but a span of time, such as a ``timedelta`` or ``"6h"``, counts as its seconds."""
    seconds = span_in_seconds(value)
    return check_positive(name, value if seconds is None else seconds, **allowed)


def refuse_bare_number_among_dates(estimator: BaseEstimator, name: str, value: object) -> None:
    """Refuse a plain number as a distance between dates. It would count as seconds, where days are as likely meant."""
    forms = getattr(estimator, "_time_forms", {}).values()
    n_dates = sum(form["kind"] == "date" for form in forms)
    has_only_dates = n_dates > 0 and n_dates == estimator.n_features_in_
    if not has_only_dates or span_in_seconds(value) is not None:
        return
    if isinstance(value, numbers.Real) and 0 < float(value) < np.inf:
        raise ValueError(
            f'X holds dates, so {name} needs a unit. Pass "{value:g}D" for days, "{value:g}s" for seconds, '
            "or a timedelta."
        )


def check_quantiles(quantiles: Data) -> FloatArray:
    """The levels as an array, if all lie strictly between 0 and 1."""
    levels = np.atleast_1d(np.asarray(quantiles))
    if levels.ndim != 1 or levels.dtype.kind != "f" or not len(levels) or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"quantiles must be numbers strictly between 0 and 1, such as [0.1, 0.9]; got {quantiles!r}.")
    return levels


def check_level(level: object) -> float:
    """``level``, if it is a coverage strictly between 0 and 1."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, such as 0.9; got {level!r}.")
    return float(level)


def check_jobs(n_jobs: object) -> None:
    """Refuse an ``n_jobs`` that names no number of threads."""
    if n_jobs is not None and (not isinstance(n_jobs, numbers.Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or a non-zero integer; got {n_jobs!r}.")


def _checked_id(value: object, position: int) -> int | str | uuid.UUID:
    if isinstance(value, str):
        return str(value)
    if isinstance(value, uuid.UUID):
        return uuid.UUID(int=value.int)
    if isinstance(value, _Number) and not isinstance(value, bool) and -(2**62) < value < 2**62 and value % 1 == 0:
        return int(value)
    raise ValueError(f"An id must be a string, a UUID or an integer below 2**62; got {value!r} at position {position}.")


def needs_no_conversion(estimator: BaseEstimator, X: Data, reset: bool) -> bool:
    """Whether scikit-learn's validation, which costs more than a single query, would change and report nothing."""
    return (
        not reset
        and type(X) is np.ndarray
        and X.dtype in (np.float32, np.float64)
        and X.ndim == 2
        and len(X) > 0
        and X.shape[1] == getattr(estimator, "n_features_in_", None)
        and not hasattr(estimator, "feature_names_in_")
    )


def _wanted_dtypes(X: Data, keep_narrow: bool, allow_nan: bool) -> list[type]:
    """The dtypes that ``X`` may keep. Any other is converted to the first."""
    if not isinstance(X, np.ndarray) or X.dtype.kind not in "biuf" or X.dtype.itemsize > 2:
        return [np.float64, np.float32]
    if keep_narrow and X.dtype in (np.uint8, np.bool_):
        return [np.uint8]
    if keep_narrow and X.dtype == np.float16 and not allow_nan:
        return [np.float16]
    return [np.float32]


def _target_array(estimator: BaseEstimator | None, y: Any, rows: int) -> AnyArray:
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    values = y.toarray() if sparse.issparse(y) else np.asarray(unmasked(y))
    if rows == 1 and values.ndim == 0:
        values = values.reshape(1)
    if values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"y must have shape ({rows},) or ({rows}, outputs); got {values.shape}.")
    if len(values) != rows:
        raise ValueError(f"Found input variables with inconsistent numbers of samples: X has {rows}, y {len(values)}.")
    if values.dtype.kind in "Mm":
        _refuse_missing(np.isnat(values))
    return values


def _refuse_missing(is_missing: AnyArray) -> None:
    if (by_row := is_missing.reshape(len(is_missing), -1).any(axis=1)).any():
        raise RowError("Input y contains NaN or a missing label at ", int(by_row.argmax()), None, ".")


def _first_non_number(X: Any) -> tuple[int, str | int] | None:
    """The row and column of the first cell that is no number, if ``X`` has rows and columns."""
    table, rows = nw.from_native(X, eager_only=True, pass_through=True), X
    if isinstance(table, nw.DataFrame):
        names = [name for name, dtype in table.schema.items() if not dtype.is_numeric()]
        rows = table.select(names).iter_rows() if names else ()
    elif isinstance(X, list | tuple) or (isinstance(X, np.ndarray) and X.ndim and X.dtype.kind in "OSUT"):
        names = []
    else:
        return None
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells if isinstance(cells, list | tuple | np.ndarray) else [cells]):
            try:
                float(cell if cell is not None else "nan")
            except (TypeError, ValueError):
                return row, str(names[column]) if names else column
    return None
