"""Check what a table model is given.

Arguments that make no sense are refused. Data that looks wrong draws a warning: a mistyped target, a column that gives
the target away, or a batch of queries that has drifted from the stored rows.
"""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from sklearn.utils import check_random_state

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import DriftWarning, LeakWarning, RowError, warn_caller
from nearkin.base.copies import fixed_sample
from nearkin.base.targets import check_same_order
from nearkin.base.validation import check_choice, check_jobs, check_positive
from nearkin.data.inference import ColumnTypes, infer_types
from nearkin.data.schema import Schema
from nearkin.data.table import Column, Table, find_column, to_table
from nearkin.encoding.vectors import Encoding
from nearkin.store.labels import ClassWeight, Labels
from nearkin.tabular.state import TableStore, positions_on_line, stored_cells

_METRIC_ORDERS = {"auto": 2, "manhattan": 1, "euclidean": 2}
_OTHER_COLUMNS = "*"

_MOST_ROWS_CHECKED = 5000
_MOST_QUERIES_CHECKED = 200
# Fewer rows or queries than these could look suspicious by chance.
_FEWEST_ROWS = 50
_FEWEST_IN_CLASS = 20
_FEWEST_QUERIES = 20
# A target is wild if it lies this many times as far from the median as all the ordinary ones do.
_WILD_GAP = 8.0
_FEWEST_ORDINARY_TARGETS = 20
_ROWS_PER_WILD_TARGET = 200
_MOST_WILD_ROWS_NAMED = 5
# A column leaks if it alone leaves at most this share of the targets' variance, or of the disagreement among classes.
_LEAKED_VARIANCE = 0.005
_LEAKED_DISAGREEMENT = 0.015
# A column has drifted if this share of the queries' cells are outside its range, or have gone empty.
_DRIFTED_SHARE = 0.5


@dataclass(frozen=True)
class FitOptions:
    """What the user has settled. ``None`` means that a setting is to be chosen.

    ``attribute_weights`` has the weights that are given, and the ``learned`` columns are to be learned beside them. Any
    other column has the weight 1. ``adjusts`` says whether a regressor's comparables are adjusted. Text and vectors are
    compared by their cosine alone if their weight is given, or with ``keep_terms``. ``report`` is told of each step.
    """

    attribute_weights: Mapping[str, float] | None
    learned: frozenset[str]
    p: int
    random_state: np.random.RandomState
    n_jobs: int | None
    adjusts: bool = True
    algorithm: str = "auto"
    class_weight: ClassWeight = None
    trees: bool = False
    keep_terms: bool = False
    n_neighbors: int | None = None
    weights: str | None = None
    target_scale: str = "auto"
    monotonic: Mapping[str, int] = field(default_factory=dict)
    time_column: str | None = None
    n_folds: int | None = None
    report: Callable[[str], None] = lambda step: None

    @property
    def unused(self) -> list[str]:
        """The columns of weight 0."""
        return [name for name, weight in (self.attribute_weights or {}).items() if weight == 0]

    @property
    def has_given_weights(self) -> bool:
        """Whether any column has a given weight above 0."""
        return self.attribute_weights is not None and (any(self.attribute_weights.values()) or not self.learned)

    def given_weight(self, name: str) -> float | None:
        """The column's weight, or ``None`` if it is to be learned."""
        if self.attribute_weights is None or name in self.learned:
            return None
        return self.attribute_weights.get(name, 1.0)


class TableReading:
    """Reads raw tables, and shows what was made of their columns."""

    id_column: Any
    column_types: Mapping[Any, Any] | None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    @property
    def column_types_(self) -> dict[str, str]:
        """The type of each column, as inferred or given."""
        return dict(self._schema().kinds)

    @property
    def notes_(self) -> list[str]:
        """Sentences on the columns that were set aside, and on cells that could not be read."""
        return list(self._schema().notes)

    def _schema(self) -> Schema:
        raise NotImplementedError

    def _read(
        self, X: Data, default_types: Mapping[str, str] | None = None, *, warn: bool = True
    ) -> tuple[Table, ColumnTypes, Schema]:
        """The table of a fit and its types. The user's ``column_types`` overrule the ``default_types``."""
        table = to_table(X)
        if not table.rows or not table.columns:
            shape = (table.rows, len(table.columns))
            lacking = "sample" if not table.rows else "feature"
            raise ValueError(f"Found a table with 0 {lacking}(s) (shape={shape}) while a minimum of 1 is required.")
        id_column = None if self.id_column is None else table.find(self.id_column)
        overrides = self.column_types
        if default_types and isinstance(overrides, Mapping | None):
            overrides = {**default_types, **(overrides or {})}
        types = infer_types(table, overrides, id_column)
        return table, types, Schema.of(table, types, id_column, warn=warn)

    def _name_features(self, schema: Schema) -> None:
        self.n_features_in_ = len(schema.kinds)
        vars(self).pop("feature_names_in_", None)
        if schema.named:
            self.feature_names_in_ = np.array(list(schema.kinds), dtype=object)


class TableInput(TableReading):
    """Weighs the columns too."""

    attribute_weights: Any
    metric: str
    random_state: Any
    n_jobs: int | None

    @property
    def attribute_weights_(self) -> dict[str, float]:
        """How much each column matters: at most 1 if learned, and 0 if it is set aside."""
        schema, weights = self._schema(), self._importances()
        return {name: weights.get(name, 0.0) for name in schema.kinds if name != schema.id_column}

    @property
    def metric_(self) -> str:
        """``"manhattan"`` or ``"euclidean"``: the distance between encoded rows."""
        return "manhattan" if self._layout()[1].p == 1 else "euclidean"

    def _layout(self) -> tuple[Schema, Encoding]:
        raise NotImplementedError

    def _schema(self) -> Schema:
        return self._layout()[0]

    def _importances(self) -> dict[str, float]:
        return self._layout()[1].column_weights()

    def _fit_options(self, schema: Schema) -> FitOptions:
        check_jobs(self.n_jobs)
        p = _METRIC_ORDERS[check_choice("metric", self.metric, tuple(_METRIC_ORDERS))]
        given, learned = self._given_weights(schema)
        return FitOptions(given, learned, p, check_random_state(self.random_state), self.n_jobs)

    def _given_weights(self, schema: Schema) -> tuple[dict[str, float] | None, frozenset[str]]:
        """The weights that are given, and the columns beside them whose weights are to be learned."""
        given = self.attribute_weights
        if given is None or isinstance(given, str):
            is_learned = given and check_choice("attribute_weights", given, ("auto", "uniform")) == "auto"
            return None if is_learned else {}, frozenset()
        if not hasattr(given, "items"):
            if isinstance(given, numbers.Number) or len(given) != len(schema.kinds):
                raise ValueError(
                    f"attribute_weights must be 'auto', 'uniform', a dict or a number per column; got {given!r}."
                )
            given = dict(zip(schema.kinds, given, strict=True))
        given = dict(given.items())
        rest = given.pop(_OTHER_COLUMNS, 1.0) if _OTHER_COLUMNS not in schema.kinds else 1.0
        named = {find_column(name, schema.kinds, schema.named): weight for name, weight in given.items()}
        named = dict.fromkeys(schema.used, rest) | named
        learned = frozenset(name for name, weight in named.items() if isinstance(weight, str) and weight == "auto")
        weights = {
            name: check_positive(f"attribute_weights[{name!r}], unless 'auto',", weight, allow_zero=True)
            for name, weight in named.items()
            if name not in learned
        }
        if schema.used and not any(weights.get(name, 1.0) for name in schema.used):
            raise ValueError("attribute_weights gives every usable column the weight 0.")
        return weights, learned


def time_column_of(setting: Any, kinds: Mapping[str, str], named: bool = True) -> str | None:
    """The column that a ``time_column`` parameter means, among columns of these kinds."""
    if setting is None:
        return None
    if isinstance(setting, str) and setting == "auto":
        dates = [name for name, kind in kinds.items() if kind == "date"]
        return dates[0] if len(dates) == 1 else None
    name = find_column(setting, kinds, named)
    if kinds[name] != "date":
        raise ValueError(f"time_column must hold dates, but column {name!r} has the type {kinds[name]!r}.")
    return name


def check_exposure(exposure: Data, rows: int, X: Data = None) -> FloatArray:
    """A positive number for each row, from one such number or from one for each."""
    try:
        check_same_order(X, exposure)
    except ValueError:
        raise ValueError(
            "X and exposure have the same index in a different order. Pass exposure.loc[X.index]."
        ) from None
    try:
        values = np.array(exposure, dtype=np.float64)
    except (TypeError, ValueError):
        raise ValueError("exposure must be numbers: the time or the size that each row is counted over.") from None
    if values.shape not in ((), (rows,), (rows, 1)):
        raise ValueError(f"exposure has shape {values.shape}, but X has {rows} rows: expected ({rows},).")
    values = np.resize(values, rows)
    is_valid = np.isfinite(values) & (values > 0)
    if not is_valid.all():
        row = int(is_valid.argmin())
        raise RowError("", row, None, f" has the exposure {values[row]:g}, which is not a positive number.")
    return values


def check_constraints(constraints: Any, schema: Schema) -> dict[str, int]:
    """The direction of each column that ``monotonic_cst`` constrains. As in scikit-learn, it may also list them all."""
    if constraints is None:
        return {}
    if not isinstance(constraints, Mapping):
        if np.shape(constraints) != (len(schema.kinds),):
            raise ValueError(f"monotonic_cst must be a dict such as {{'area': 1, 'age': -1}}; got {constraints!r}.")
        constraints = dict(zip(schema.kinds, constraints, strict=True))
    directions = {}
    for given, direction in constraints.items():
        name = find_column(given, schema.kinds, schema.named)
        if direction not in (-1, 0, 1):
            raise ValueError(f"monotonic_cst[{name!r}] must be 1, -1 or 0; got {direction!r}.")
        if direction == 0 or name not in schema.used:
            continue
        if schema.kinds[name] not in ("number", "ordered", "boolean"):
            raise ValueError(
                f"monotonic_cst needs numbers, booleans or an ordered category, but column {name!r} has the type "
                f"{schema.kinds[name]!r}. column_types can give a category's levels in order."
            )
        directions[name] = int(direction)
    return directions


def check_classes(y: AnyArray, options: FitOptions) -> None:
    """Refuse settings that do not suit the classes of these rows."""
    _, labels = Labels.none(y).with_rows(y)
    if options.class_weight is not None and not labels.weights(options.class_weight, strict=True).any():
        raise ValueError("class_weight gives every class the weight 0.")
    if options.monotonic and len(labels.classes) > 2:
        raise ValueError(f"monotonic_cst needs two classes, but y has {len(labels.classes)}.")


# Warnings about the data.


def warn_of_fitted_rows(store: TableStore) -> None:
    """Name the columns that leak, and the rows whose targets are wild."""
    for name in store.learned.leaking_columns:
        warn_caller(LeakWarning(leak_message(name), name))
    if not store.learned.predictor.has_wild_rows:
        return
    rows = np.flatnonzero(store.column("is_wild"))
    named = rows[:_MOST_WILD_ROWS_NAMED]
    ids, targets = store.take("ids", named).tolist(), store.take("targets", named).tolist()
    listed = ", ".join(f"row {name!r} has {target}" for name, target in zip(ids, targets, strict=True))
    if len(rows) > len(named):
        listed += f", and there are {len(rows) - len(named):,} more"
    warn_caller(f"Targets far from all the others are taken for mistakes, and have no vote: {listed}.")


def wild_targets(targets: FloatArray, exposure: FloatArray | None) -> BoolArray:
    """Mark the rows with a target that seems to be mistyped."""
    is_wild = np.zeros(len(targets), bool)
    for output in targets.reshape(len(targets), -1).T:
        is_wild |= _lie_beyond_a_gap(output)
    if exposure is not None:
        # A large count is not wild if its exposure is large, nor is a high rate if its exposure is tiny.
        is_wild &= _lie_beyond_a_gap(targets / exposure)
    return is_wild


def _lie_beyond_a_gap(values: FloatArray) -> BoolArray:
    """Mark the few values that a wide gap divides from all the others. A long tail has no such gap."""
    distances = np.abs(values / 2 - np.median(values / 2))  # The values are halved so that no difference overflows.
    descending = np.sort(distances[distances > 0])[::-1]
    most_wild = max(2, len(descending) // _ROWS_PER_WILD_TARGET)
    most_wild = max(0, min(most_wild, len(descending) - _FEWEST_ORDINARY_TARGETS))
    gaps = np.flatnonzero(descending[:most_wild] / _WILD_GAP > descending[1 : most_wild + 1])
    return distances >= descending[gaps[-1]] if len(gaps) else np.zeros(len(values), bool)


def leak_message(column: str) -> str:
    return (
        f"Column {column!r} alone gives the target away. If it is recorded only once the outcome is known, new rows "
        "will be predicted far worse than these. In that case, leave it out."
    )


def leaking_columns(table: Table, names: Iterable[str], targets: AnyArray, groups: IntArray | None = None) -> list[str]:
    """Those of a clean table's named columns that alone give the targets away.

    ``targets`` are floats, or the integer codes of classes. Rows of one group are no evidence about each other.
    """
    names = list(names)
    if table.rows < _FEWEST_ROWS or len(names) < 2:  # A sole column is meant to give the target.
        return []
    # Rows with equal cells must meet in a random order, even if the table is sorted by its target.
    rows = np.random.default_rng(0).permutation(fixed_sample(table.rows, _MOST_ROWS_CHECKED))
    groups = rows if groups is None else groups[rows]
    has_classes = targets.dtype.kind != "f"
    # On ranks, a few wild targets cannot pass for most of the variance.
    outcomes = targets[rows] if has_classes else rankdata(targets[rows].reshape(len(rows), -1), axis=0)
    leaking = []
    for name in names:
        column = table.columns[name].take(rows)
        first, second = _adjacent_rows(column, groups)
        if len(first) < len(rows) / 2:
            adjacent_rows_agree = False
        elif has_classes:
            adjacent_rows_agree = _classes_agree(outcomes, first, second)
        else:
            # A quantity that changes slowly, such as a share price, is nearly equal on adjacent dates without a leak.
            adjacent_rows_agree = column.values.dtype.kind != "M" and _ranks_agree(outcomes, first, second)
        if adjacent_rows_agree or (has_classes and _missingness_marks_a_class(column.missing, outcomes, groups)):
            leaking.append(name)
    return leaking


def _adjacent_rows(column: Column, groups: IntArray) -> tuple[IntArray, IntArray]:
    """Pairs of rows of different groups that have equal labels, or adjacent numbers.

    To predict one row of a pair by the other is a nearest-neighbour model of this column alone.
    """
    positions = positions_on_line(column)
    if positions is None and column.values.ndim > 1:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    keys = column.distinct[0] if positions is None else positions
    order = np.argsort(keys, kind="stable")
    first, second = order[:-1], order[1:]
    is_pair = groups[first] != groups[second]
    if positions is None:
        is_pair &= keys[first] == keys[second]
    return first[is_pair], second[is_pair]


def _classes_agree(classes: IntArray, first: IntArray, second: IntArray) -> bool:
    shares = np.bincount(classes[first]) / len(first)
    disagreements_by_chance = len(first) * (1 - shares @ shares)
    # Even a column that sorts the classes perfectly has a pair that disagrees at each border between two of them.
    borders = np.count_nonzero(shares) - 1
    disagreements = np.count_nonzero(classes[first] != classes[second]) - borders
    is_telling = borders > 0 and disagreements_by_chance >= _FEWEST_IN_CLASS * borders
    return bool(is_telling and disagreements <= _LEAKED_DISAGREEMENT * disagreements_by_chance)


def _ranks_agree(ranks: AnyArray, first: IntArray, second: IntArray) -> bool:
    unexplained = np.mean((ranks[first] - ranks[second]) ** 2, axis=0) / 2
    return bool((unexplained < _LEAKED_VARIANCE * ranks[first].var(axis=0)).any())


def _missingness_marks_a_class(is_missing: BoolArray, classes: IntArray, groups: IntArray) -> bool:
    """Whether the column is filled, or empty, for much of one class and for hardly any other row."""
    if not is_missing.any():
        return False
    sizes = np.bincount(classes)
    for is_marked in (is_missing, ~is_missing):
        marked = np.bincount(classes[is_marked], minlength=len(sizes))
        leader = marked.argmax()
        if len(np.unique(groups[is_marked])) < _FEWEST_IN_CLASS or marked[leader] < sizes[leader] / 2:
            continue
        others_by_chance = marked[leader] / sizes[leader] * (len(classes) - sizes[leader])
        others = marked.sum() - marked[leader]
        tolerated = _LEAKED_DISAGREEMENT * min(others_by_chance, marked.sum())
        if others_by_chance >= _FEWEST_IN_CLASS and others <= tolerated:
            return True
    return False


class _Extent(NamedTuple):
    """What a column's stored cells are like. Labels and text have an infinite range."""

    low: float
    high: float
    empty_share: float


def warn_of_drift(store: TableStore, queries: Table) -> None:
    """Warn of each column that has gone empty in a batch of queries, or has left the range of the stored rows."""
    if queries.rows < _FEWEST_QUERIES:
        return
    state = store.learned
    step = math.ceil(queries.rows / _MOST_QUERIES_CHECKED)
    for name, extent in store.cached("extents", lambda: _extents(store)).items():
        column = queries.columns[name].take(slice(None, None, step))
        if (complaint := _drift(column, extent, is_time=name == state.time_column)) is not None:
            warn_caller(DriftWarning(f"Column {name!r} {complaint}, so these answers may be poor.", name))


def _drift(column: Column, extent: _Extent, *, is_time: bool) -> str | None:
    count = len(column.values)
    empty_share = np.count_nonzero(column.missing) / count
    if empty_share - extent.empty_share >= _DRIFTED_SHARE:
        return f"is empty in {empty_share:.0%} of the queries, but in {extent.empty_share:.0%} of the stored rows"
    if (positions := positions_on_line(column)) is None:
        return None
    below = np.count_nonzero(positions < extent.low) / count
    # Queries are expected to be later than the stored rows, and the model allows for that.
    above = 0.0 if is_time else np.count_nonzero(positions > extent.high) / count
    if below + above < _DRIFTED_SHARE:
        return None
    side = "outside" if below and above else "below" if below else "above"
    return f"lies {side} the range of the stored rows in {below + above:.0%} of the queries"


def _extents(store: TableStore) -> dict[str, _Extent]:
    cells = stored_cells(store, fixed_sample(len(store), _MOST_ROWS_CHECKED))
    extents = {}
    for name in store.learned.predictor.columns_by_importance:
        column = cells.columns[name]
        positions = positions_on_line(column)
        low, high = -np.inf, np.inf
        if positions is not None and np.count_nonzero(~column.missing) >= _FEWEST_IN_CLASS:
            low, high = float(np.nanmin(positions)), float(np.nanmax(positions))
        extents[name] = _Extent(low, high, float(column.missing.mean()))
    return extents
