"""Which rows must not vouch for each other when one of them is left out: copies of a row, and the rows of a group."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin.data.inference import USED_KINDS, infer_types
from nearkin.data.table import Table, to_table
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

_CELLS_AT_ONCE = 2**20
_ROWS_TO_JUDGE = 5000
# Repeats are copies if there are this many times more of them than chance would bring.
_BEYOND_CHANCE = 5
# Targets are measurements, which do not agree by luck, if two rows share one less often than this.
_RARE_TIES = 0.02
# A row's near copies lie this many times nearer than the next row.
_GAP = 5.0
NEAR_COPY_NEIGHBORS = 20
_ROWS_FOR_GAPS = 500


def leave_out_groups(points: Points, targets: AnyArray | None, groups: IntArray | None = None) -> IntArray | None:
    """A label from 0 for each row, shared by rows that are to be left out together; ``None`` if all stand alone.

    ``points`` and ``targets`` are numbers or codes, and ``groups`` are the codes of the user's own groups. A row is
    joined with its group, with its copies, and so with their groups too.
    """
    copies = _copies(points, targets)
    if copies is None or groups is None:
        labels = groups if copies is None else copies
    else:
        labels = joined_labels(copies, groups)
    if labels is None:
        return None
    labels = _numbered(labels)
    return labels if labels.max() + 1 < len(labels) else None


def joined_labels(first: IntArray, second: IntArray) -> IntArray:
    """Labels from 0, shared by rows that a chain of equal labels of either kind links. The ``first`` count from 0."""
    from scipy.sparse.csgraph import connected_components

    theirs = _numbered(second) + len(first)
    links = sparse.coo_array((np.ones(len(first)), (first, theirs)), shape=(theirs.max() + 1,) * 2)
    return _numbered(connected_components(links, directed=False)[1][first])


def with_copies_grouped(store: Store) -> Store:
    """The same rows, such that leaving one out leaves out its copies too."""

    def grouped() -> Store | None:
        if _stored_copies(store) is None:
            return None
        groups = store.column("groups") if store.has_groups else None
        labels = leave_out_groups(store.points, store.column("targets"), groups)
        return None if labels is None else store.with_columns(groups=labels)

    return store.cached("copies grouped", grouped) or store


def with_copies_merged(store: Store) -> Store:
    """One row for each set of copies, with the weight of them all. Far quicker to leave out than groups."""
    if (copies := _stored_copies(store)) is None:
        return store
    firsts, places = first_copies(copies)
    merged = (with_copies_grouped(store) if store.has_groups else store).among(firsts, len(firsts))
    weights = store.column("weights")
    return merged.with_columns(weights=np.bincount(places, weights / (weights.max() or 1))).replace(origins=None)


def first_copies(labels: IntArray) -> tuple[IntArray, IntArray]:
    """The first row with each label, ascending, and the place among those of each row's first."""
    _, firsts, which = np.unique(labels, return_index=True, return_inverse=True)
    return np.sort(firsts), np.searchsorted(np.sort(firsts), firsts[which])


def group_sizes(store: Store, groups: IntArray) -> IntArray:
    """How many stored rows each of these groups has."""
    ordered = store.cached("sorted groups", lambda: np.sort(store.column("groups")))
    return np.searchsorted(ordered, groups, side="right") - np.searchsorted(ordered, groups)


def near_copy_notes(store: Store, n_jobs: int | None) -> list[str]:
    """A warning in words if rows of different groups seem to be near copies."""
    asked = replace(Lookup.of_stored(store, n_jobs, evenly_drawn(len(store), _ROWS_FOR_GAPS)), k=NEAR_COPY_NEIGHBORS)
    found = asked.all()
    is_full = np.diff(found.starts) == NEAR_COPY_NEIGHBORS
    if not (share := near_copy_share(found.distances[is_full[found.queries]].reshape(-1, NEAR_COPY_NEIGHBORS))):
        return []
    return [
        f"About {share:.0%} of the rows repeat another row almost exactly. Unless groups says which belong together, "
        "scores, sets and intervals are too confident."
    ]


def near_copy_share(distances: FloatArray) -> float:
    """The share of rows that seem to have near copies, beyond what chance would bring; 0 if it is not clear.

    ``distances`` holds each row's ascending distances to its ``NEAR_COPY_NEIGHBORS`` nearest rows of other groups.
    """
    if distances.shape[1] < NEAR_COPY_NEIGHBORS or not len(distances := distances[distances[:, 0] < np.inf]):
        return 0.0
    middle = NEAR_COPY_NEIGHBORS // 2
    nearer, farther = distances[:, : middle - 1], distances[:, 1:middle]
    share = float(((nearer > 0) & (_GAP * nearer < farther)).any(axis=1).mean())
    # Among rows strewn at random in d dimensions, the j-th gap is that wide with chance _GAP ** (-j * d). Twice as many
    # rows then lie 2 ** (1 / d) times as far.
    spread = distances[distances[:, middle - 1] > 0]
    growth = np.median(spread[:, -1] / spread[:, middle - 1]) if len(spread) else 1.0
    chance = min(1.0, _GAP ** (-1 / max(np.log2(growth), 1e-3)) * 1.25)
    return share if share > 0.1 + 2 * chance else 0.0


def _stored_copies(store: Store) -> IntArray | None:
    if len(store) > sum(map(len, store.segments)):  # The rows lie on other machines.
        return None
    return store.cached("copies", lambda: leave_out_groups(store.points, store.column("targets")))


def _copies(points: Points, targets: AnyArray | None) -> IntArray | None:
    """Labels that copies share, or ``None`` where rows repeat no more than discrete data does by itself.

    There, new rows repeat stored ones too, so a row's like are fair witnesses. A *site* is a distinct point, and a
    *case* a distinct point and target.
    """
    rows, prints = points.shape[0], row_digests(points)
    _, site_rows, sites = np.unique(prints, return_index=True, return_inverse=True)
    if len(site_rows) == rows:
        return None
    outcomes = np.zeros(rows, np.uint64) if targets is None else row_digests(targets.reshape(rows, -1))
    _, case_rows, cases = np.unique(prints + _mixed(outcomes), return_index=True, return_inverse=True)
    is_measured = max(_tie_chance(outcomes[case_rows]), 1 / len(case_rows)) < _RARE_TIES
    # Cases that share a site show how often a point comes again without being copied.
    revisited = float(np.mean(np.bincount(sites[case_rows])[sites[case_rows]] > 1))
    if is_measured and revisited > 1 / (2 * _BEYOND_CHANCE):
        return cases
    chance = max(revisited, len(site_rows) * _point_tie_chance(points, site_rows))
    has_few_sites = len(site_rows) ** 2 < 4 * rows
    if has_few_sites or np.mean(np.bincount(cases) > 1) <= _BEYOND_CHANCE * chance:
        return None
    # Leaving out only the rows that agree with a class would leave just those that contradict it.
    return cases if is_measured else sites


def _point_tie_chance(points: Points, distinct: IntArray) -> float:
    """The chance that two points are equal, if their columns were independent."""
    sample = points[distinct[:_ROWS_TO_JUDGE]]
    if sparse.issparse(sample):
        filled = np.unique(sample.indices, return_counts=True)[1] / sample.shape[0]
        return float(np.prod(filled**2 + (1 - filled) ** 2))
    chance = 1.0
    for column in np.asarray(sample, dtype=np.float64).T:
        # Whole numbers in a narrow range must tie, even if the distinct points have each of them once.
        is_whole = (column == np.round(column)).all()
        chance *= max(_tie_chance(column), 1 / (np.ptp(column) + 1) if is_whole else 0.0)
    return chance


def _tie_chance(values: AnyArray) -> float:
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1) / (len(values) * (len(values) - 1))) if len(values) > 1 else 1.0


def row_digests(points: Points) -> AnyArray:
    """64 bits for each row, which equal rows share."""

    def of_cells(values: AnyArray, columns: IntArray) -> AnyArray:
        plain = np.where(values == values, values.astype(np.float64) + 0.0, np.nan)  # One zero, and one NaN.
        return _mixed(plain.view(np.uint64) + _mixed(columns.astype(np.uint64) + np.uint64(1)))

    if sparse.issparse(points):
        points = sparse.csr_array(points)
        cells = of_cells(points.data, points.indices) * (points.data != 0)
        return np.diff(np.append(np.uint64(0), np.cumsum(cells))[points.indptr])
    columns = np.arange(points.shape[1])
    spans = blocks(len(points), _CELLS_AT_ONCE // max(1, len(columns)))
    return np.concatenate([of_cells(points[span], columns).sum(axis=1) for span in spans])


def _mixed(bits: AnyArray) -> AnyArray:
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return bits


def _numbered(labels: AnyArray) -> IntArray:
    return np.unique(labels, return_inverse=True)[1]


def copies_and_groups(
    X: Data, y: AnyArray | None, groups: IntArray | None = None, column_types: Mapping[Any, Any] | None = None
) -> IntArray | None:
    """``leave_out_groups`` for a table, an array or a list of documents. Copies may differ in a column of ids."""
    if y is not None and y.dtype.kind not in "biuf":
        y = pd.factorize(y.reshape(-1))[0].reshape(y.shape)
    points = _points(X, column_types)
    if y is not None and len(y) != points.shape[0]:
        raise ValueError(f"X has {points.shape[0]} rows, but y has {len(y)}.")
    return leave_out_groups(points, y, groups)


def declared_types(parameters: Mapping[str, Any]) -> dict[Any, Any]:
    """The column types among an estimator's deep parameters, its ``id_column`` included."""
    named = {key.rpartition("__")[2]: value for key, value in parameters.items()}
    ids = {} if named.get("id_column") is None else {named["id_column"]: "id"}
    return {**(named.get("column_types") or {}), **ids}


def table_codes(table: Table, kinds: Mapping[str, str]) -> Points:
    """A number for each cell of the columns in use, equal where the cells are."""
    columns: list[AnyArray] = [np.zeros(table.rows)]
    for name, column in table.columns.items():
        if kinds[name] in USED_KINDS:
            # Whole numbers would pass for levels, which repeat by chance as texts and times do not.
            is_free = kinds[name] in ("text", "date")
            columns.append(column.values if column.values.dtype.kind in "biuf" else column.distinct[0] + is_free / 2)
    return np.column_stack(columns)


def _points(X: Data, column_types: Mapping[Any, Any] | None) -> Points:
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, list | tuple | np.ndarray) and len(X) and not isinstance(X[0], Mapping):
        X = np.asarray(X, dtype=object if isinstance(X[0], str) else None).reshape(len(X), -1)
        if X.dtype.kind in "biuf":
            return X
    table = to_table(X)
    return table_codes(table, infer_types(table, column_types).kinds)


def evenly_drawn(rows: int, most: int) -> IntArray:
    """All rows, or the same random ``most`` of them every time."""
    return np.arange(rows) if rows <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
