"""A caller's rows and targets, and their samples, folds and vectors."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.pipeline import Pipeline

import nearkin
from nearkin._arrays import AnyArray, Data, IntArray, Points
from nearkin.estimators.base.validation import check_choice, check_count, check_labels, check_points, check_targets
from nearkin.estimators.neighbors.knn import KNeighborsClassifier, KNeighborsRegressor
from nearkin.search.choice import build_index
from nearkin.search.index import Index
from nearkin.search.metric import resolve_metric
from nearkin.tables.columns.inference import infer_types
from nearkin.tables.columns.table import read_table

TASKS = ("auto", "classification", "regression")
_MOST_NUMBERED_CLASSES = 20
_FEWEST_ROWS_TO_HALVE = 40
_MOST_ROWS_TO_WEIGH = 50_000


@dataclass(frozen=True, eq=False)
class Problem:
    """``X`` is a raw table or clean points. ``rows`` are the positions that its rows have in the caller's data."""

    X: Data
    y: Any
    rows: IntArray
    is_raw: bool
    has_classes: bool
    target: str
    column_types: dict[Any, Any] | None
    has_text: bool

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def task(self) -> str:
        return "classification" if self.has_classes else "regression"

    @property
    def n_columns(self) -> int:
        return int(self.X.shape[1])

    @functools.cached_property
    def classes(self) -> AnyArray:
        return np.sort(pd.unique(self.y))

    @functools.cached_property
    def codes(self) -> IntArray:
        return np.searchsorted(self.classes, self.y)

    def take(self, rows: IntArray) -> "Problem":
        table = nw.from_native(self.X, pass_through=True)
        X = table[rows].to_native() if isinstance(table, nw.DataFrame) else self.X[rows]
        return replace(self, X=X, y=None if self.y is None else self.y[rows], rows=self.rows[rows])

    def shuffled(self, rng: np.random.Generator) -> IntArray:
        """A random order of the rows, any stretch of which holds the classes in proportion."""
        order = rng.permutation(len(self))
        if not self.has_classes:
            return order
        order = order[np.argsort(self.codes[order], kind="stable")]
        codes, sizes = self.codes[order], np.bincount(self.codes)
        ranks = np.arange(len(self)) - (np.cumsum(sizes) - sizes)[codes]
        return order[np.argsort((ranks + rng.random(len(sizes))[codes]) / sizes[codes])]

    def sample(self, max_rows: int | None, rng: np.random.Generator) -> "Problem":
        if max_rows is None or len(self) <= check_count("max_rows", max_rows, 3):
            return self
        return self.take(np.sort(self.shuffled(rng)[:max_rows]))

    def folds(self, count: int, rng: np.random.Generator) -> list[tuple[IntArray, IntArray]]:
        """Training and held-out rows, each in the order of ``shuffled``."""
        parts = np.array_split(self.shuffled(rng), min(check_count("cv", count, 2), len(self)))
        return [(np.concatenate(parts[:at] + parts[at + 1 :]), part) for at, part in enumerate(parts)]

    def neighbors(self, k: int = 5) -> Any:
        return (KNeighborsClassifier if self.has_classes else KNeighborsRegressor)(k)

    def table_model(self) -> Any:
        return (nearkin.TableClassifier if self.has_classes else nearkin.TableRegressor)(column_types=self.column_types)

    def encoder(self, *, keep_terms: bool = False) -> Any:
        return nearkin.TableEncoder(column_types=self.column_types, task=self.task, sparse_output=keep_terms)

    def fitted_encoder(self, *, weighted: bool = True) -> Any:
        """An encoder for a raw table, which learns attribute weights if there is a target; None for points."""
        if not self.is_raw:
            return None
        with known_warnings_ignored():
            return self.encoder(keep_terms=self.has_text).fit(self.X, self.y if weighted else None)

    def encoded(self, encoder: Any = None) -> Points:
        """The rows as vectors, by an encoder that is fitted to them unless one is given."""
        with known_warnings_ignored():
            return _clean((encoder or self.fitted_encoder()).transform(self.X)) if self.is_raw else self.X

    def split(self, train: IntArray, test: IntArray, *, encode: bool, weighted: bool = True) -> list["Problem"]:
        """The two parts. If ``encode``, both are vectors, by an encoder that has seen only the first."""
        parts = [self.take(train), self.take(test)]
        if not (encode and self.is_raw):
            return parts
        encoder = parts[0].fitted_encoder(weighted=weighted)
        return [replace(part, X=part.encoded(encoder), is_raw=False) for part in parts]

    def cross_encoded(self, rng: np.random.Generator) -> Iterator[tuple[Points, IntArray]]:
        """Vectors for all the rows, with those rows whose targets the encoding never saw. Each row comes once."""
        if not self.is_raw or len(self) < _FEWEST_ROWS_TO_HALVE:
            yield self.encoded(self.fitted_encoder(weighted=False)), np.arange(len(self))
            return
        for seen, unseen in self.folds(2, rng):
            encoder = self.take(seen[:_MOST_ROWS_TO_WEIGH]).fitted_encoder()
            if self.has_text:
                # Words that only the unseen rows use would share an axis, and so draw those rows together.
                with known_warnings_ignored():
                    encoder.set_params(attribute_weights=encoder.attribute_weights_).fit(self.X)
            yield self.encoded(encoder), unseen

    def needs_encoding(self, estimator: Any) -> bool:
        """Whether the table holds anything but numbers, which a caller's estimator may be unable to take."""
        while hasattr(estimator, "param_grid"):
            estimator = estimator.estimator
        if not self.is_raw or isinstance(estimator, Pipeline | nearkin.TableClassifier | nearkin.TableRegressor):
            return False
        columns = read_table(self.X).columns.values()
        return any(column.values.dtype.kind not in "biuf" or column.missing.any() for column in columns)


def read_problem(X: Data, y: Data, task: str = "auto", estimator: Any = None, *, needs_target: bool = True) -> Problem:
    """Check the data. An estimator decides the task; otherwise words, and integers of few values, are classes."""
    if isinstance(X, Problem):
        return X
    check_choice("task", task, TASKS)
    X, is_raw = _read_rows(X)
    count = X.shape[0]
    if len(X.shape) != 2 or count < 2 or not X.shape[1]:
        raise ValueError(f"X must have shape (rows, columns), with at least 2 rows and a column; got {X.shape}.")
    X = X if is_raw else _clean(X)
    types = dict(setting_of(estimator, "column_types") or {})
    if (id_column := setting_of(estimator, "id_column")) is not None:
        types[id_column] = "id"
    has_text = is_raw and "text" in infer_types(read_table(X), types).kinds.values()
    if estimator is not None:
        task = "classification" if is_classifier(estimator) else "regression"
    targets, has_classes = (None, False) if y is None and not needs_target else _read_targets(y, count, task)
    name = str(getattr(y, "name", None) or "y")
    return Problem(X, targets, np.arange(count), is_raw, has_classes, name, types or None, has_text)


@contextlib.contextmanager
def known_warnings_ignored() -> Iterator[None]:
    """Unreadable cells were reported when the table was read, and a fold would give them other row numbers."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"Row \d+, column ")
        warnings.filterwarnings("ignore", category=ConvergenceWarning, module="sklearn")
        yield


def setting_of(estimator: Any, name: str) -> Any:
    """A parameter of an estimator, or of one inside it."""
    parameters = {} if estimator is None else estimator.get_params()
    return next((value for key, value in parameters.items() if key.rpartition("__")[2] == name), None)


def index_of(points: Points) -> Index:
    return build_index(points, resolve_metric("euclidean"))


def first_equal_rows(points: Points) -> IntArray:
    """For each row, the first row that is equal to it."""
    if sparse.issparse(points):
        ends = zip(points.indptr, points.indptr[1:], strict=False)
        keys = [(points.indices[start:end].tobytes(), points.data[start:end].tobytes()) for start, end in ends]
    else:
        keys = [row.tobytes() for row in points + 0.0]  # The sum turns -0 into 0.
    first: dict[Any, int] = {}
    return np.array([first.setdefault(key, row) for row, key in enumerate(keys)])


def _read_rows(X: Data) -> tuple[Data, bool]:
    if isinstance(X, Mapping) or (isinstance(X, list) and X and isinstance(X[0], Mapping)):
        X = pd.DataFrame(X)
    table = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(table, nw.Series | nw.LazyFrame):
        table = table.to_frame() if isinstance(table, nw.Series) else table.collect()
    if isinstance(table, nw.DataFrame):
        return table.to_native(), True
    if sparse.issparse(X):
        return X, False
    array = np.asarray(X)
    array = array.reshape(-1, 1) if array.ndim < 2 else array
    if array.dtype.kind in "biuf" and not np.isnan(array).any():
        return array, False
    return np.array(X, dtype=object).reshape(array.shape) if isinstance(X, list) else array, True


def _read_targets(y: Data, count: int, task: str) -> tuple[AnyArray, bool]:
    values = np.asarray(y)
    values = values[:, 0] if values.shape[1:] == (1,) else values
    if values.ndim != 1:
        raise ValueError(f"y must be one column of shape ({count},); got {None if y is None else values.shape}.")
    has_classes = looks_like_classes(y, values) if task == "auto" else task == "classification"
    return np.array((check_labels if has_classes else check_targets)(None, values, count)), has_classes


def _clean(X: Data) -> Points:
    points = check_points(KNeighborsRegressor(), X, reset=True, accept_sparse=True)
    if sparse.issparse(points):
        points.eliminate_zeros()
    return points


def looks_like_classes(y: Data, values: AnyArray) -> bool:
    if values.dtype.kind == "O":
        values = pd.Series(values).infer_objects().to_numpy()
    if values.dtype.kind not in "iuf" or isinstance(getattr(y, "dtype", None), pd.CategoricalDtype):
        return True
    distinct = pd.unique(values)
    return len(distinct) <= min(_MOST_NUMBERED_CLASSES, max(2, len(values) // 2)) and not (distinct % 1).any()
