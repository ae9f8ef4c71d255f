"""Warnings about a table model's data: mistyped targets, a column that gives the target away, and drifting queries."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._errors import DriftWarning, LeakWarning, warn_caller
from nearkin.base.copies import evenly_drawn
from nearkin.data.table import Column, Table
from nearkin.tabular.state import TableStore, positions_on_line, stored_cells

_MOST_ROWS_CHECKED = 5000
_MOST_QUERIES_CHECKED = 200
# Fewer rows or queries than these could look suspicious by chance.
_FEWEST_ROWS = 50
_FEWEST_IN_CLASS = 20
FEWEST_QUERIES = 20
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
    distances = np.abs(values / 2 - np.median(values / 2))  # Halves cannot overflow.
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
    rows = np.random.default_rng(0).permutation(evenly_drawn(table.rows, _MOST_ROWS_CHECKED))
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
        if adjacent_rows_agree or (has_classes and _gaps_mark_a_class(column.missing, outcomes, groups)):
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
    disagreements = np.count_nonzero(classes[first] != classes[second]) - (np.count_nonzero(shares) - 1)
    is_telling = disagreements_by_chance >= _FEWEST_IN_CLASS * (np.count_nonzero(shares) - 1) > 0
    return bool(is_telling and disagreements <= _LEAKED_DISAGREEMENT * disagreements_by_chance)


def _ranks_agree(ranks: AnyArray, first: IntArray, second: IntArray) -> bool:
    unexplained = np.mean((ranks[first] - ranks[second]) ** 2, axis=0) / 2
    return bool((unexplained < _LEAKED_VARIANCE * ranks[first].var(axis=0)).any())


def _gaps_mark_a_class(is_missing: BoolArray, classes: IntArray, groups: IntArray) -> bool:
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
    state = store.learned
    step = -(-queries.rows // _MOST_QUERIES_CHECKED)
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
    cells = stored_cells(store, evenly_drawn(len(store), _MOST_ROWS_CHECKED))
    extents = {}
    for name in store.learned.predictor.columns_by_importance:
        column = cells.columns[name]
        positions = positions_on_line(column)
        low, high = -np.inf, np.inf
        if positions is not None and np.count_nonzero(~column.missing) >= _FEWEST_IN_CLASS:
            low, high = np.nanmin(positions), np.nanmax(positions)
        extents[name] = _Extent(low, high, float(column.missing.mean()))
    return extents
