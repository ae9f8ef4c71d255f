"""Recognise equal rows, and decide which rows must be held out together.

A model that is scored on a row while it stores a copy of that row looks better than it is. The same holds for the rows
of one of the user's groups, such as a patient's visits. ``leave_out_groups`` labels the rows that belong together.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.data.inference import USED_KINDS
from nearkin.data.table import Table
from nearkin.search.threads import blocks
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

_CELLS_AT_ONCE = 2**20
_ROWS_FOR_TIE_CHANCE = 5000
# Repeated rows count as copies if there are this many times more of them than chance would bring.
_BEYOND_CHANCE = 5
# Targets count as continuous if two rows have the same one less often than this.
_RARE_TIES = 0.02
# A row has near copies if they lie this many times nearer to it than the next row does.
_GAP = 5.0
NEAR_COPY_NEIGHBORS = 20
_ROWS_FOR_GAPS = 500


def row_digests(points: Points) -> AnyArray:
    """A 64-bit hash of each row. Equal rows have the same hash, and unequal rows almost never do."""
    if sparse.issparse(points):
        points = sparse.csr_array(points)
        cells = np.where(points.data != 0, _cell_digests(points.data, points.indices), np.uint64(0))
        running_sums = np.append(np.uint64(0), np.cumsum(cells))
        return np.diff(running_sums[points.indptr])
    columns = np.arange(points.shape[1])
    spans = blocks(len(points), _CELLS_AT_ONCE // max(1, len(columns)))
    return np.concatenate([_cell_digests(points[span], columns).sum(axis=1) for span in spans])


def _cell_digests(values: AnyArray, columns: IntArray) -> AnyArray:
    # Equal numbers need equal bits. Adding 0 turns −0 into 0, and every NaN is replaced by the same one.
    numbers = values.astype(np.float64) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    return _scrambled(numbers.view(np.uint64) + _scrambled(columns.astype(np.uint64) + np.uint64(1)))


def _scrambled(bits: AnyArray) -> AnyArray:
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return bits


def first_copies(labels: AnyArray) -> tuple[IntArray, IntArray]:
    """Return ``firsts``, which ascend, and ``places``. The first row with row i's label is ``firsts[places[i]]``."""
    _, firsts, label_of_row = np.unique(labels, return_index=True, return_inverse=True)
    ascending = np.sort(firsts)
    return ascending, np.searchsorted(ascending, firsts[label_of_row])


def first_equal_rows(points: Points) -> IntArray:
    """For each row, the first row that is equal to it."""
    firsts, places = first_copies(row_digests(points))
    return firsts[places]


def table_codes(table: Table, kinds: Mapping[str, str]) -> Points:
    """A number for each cell of the columns in use, such that equal cells get equal numbers."""
    columns: list[AnyArray] = [np.zeros(table.rows)]
    for name, column in table.columns.items():
        if kinds[name] not in USED_KINDS:
            continue
        if column.values.dtype.kind in "biuf":
            columns.append(column.values)
        elif kinds[name] in ("text", "date"):
            # `_point_tie_chance` expects whole numbers to repeat by chance. Texts and dates do not, hence the half.
            columns.append(column.distinct[0] + 0.5)
        else:
            columns.append(column.distinct[0])
    return np.column_stack(columns)


def leave_out_groups(points: Points, targets: AnyArray | None, groups: IntArray | None = None) -> IntArray | None:
    """A label from 0 for each row, shared by rows that must be held out together; ``None`` if no two rows must.

    ``points`` and ``targets`` are numbers or codes, and ``groups`` are the codes of the user's own groups. A row is
    joined with its group, with its copies, and so with their groups too.
    """
    copies = _copy_labels(points, targets)
    if copies is None:
        labels = groups
    elif groups is None:
        labels = copies
    else:
        labels = joined_labels(copies, groups)
    if labels is None:
        return None
    labels = _numbered(labels)
    return labels if labels.max() + 1 < len(labels) else None


def joined_labels(first: IntArray, second: IntArray) -> IntArray:
    """Labels from 0, shared by rows that a chain of equal labels of either kind links. ``first`` must count from 0."""
    from scipy.sparse.csgraph import connected_components

    # Each label is a node of a graph, and each row is an edge between its two labels.
    second_nodes = _numbered(second) + len(first)
    n_nodes = second_nodes.max() + 1
    edges = sparse.coo_array((np.ones(len(first)), (first, second_nodes)), shape=(n_nodes, n_nodes))
    _, components = connected_components(edges, directed=False)
    return _numbered(components[first])


def _numbered(labels: AnyArray) -> IntArray:
    return np.unique(labels, return_inverse=True)[1]


def _copy_labels(points: Points, targets: AnyArray | None) -> IntArray | None:
    """Labels that copies share, or ``None`` if rows repeat no more often than discrete data does by itself.

    In discrete data new rows repeat stored ones too, so it is fair to predict a row from equal ones. Below, a *site*
    is a distinct point, and a *case* is a distinct pair of a point and a target.
    """
    n_rows, point_digests = points.shape[0], row_digests(points)
    _, site_rows, sites = np.unique(point_digests, return_index=True, return_inverse=True)
    if len(site_rows) == n_rows:
        return None
    target_digests = np.zeros(n_rows, np.uint64) if targets is None else row_digests(targets.reshape(n_rows, -1))
    _, case_rows, cases = np.unique(point_digests + _scrambled(target_digests), return_index=True, return_inverse=True)
    has_continuous_target = max(_tie_chance(target_digests[case_rows]), 1 / len(case_rows)) < _RARE_TIES

    # Different cases at one site show how often a point comes again without being copied.
    site_of_case = sites[case_rows]
    revisited = float(np.mean(np.bincount(site_of_case)[site_of_case] > 1))
    # Where points often come again with another continuous target, a repeat of the target too cannot be chance.
    if has_continuous_target and revisited > 1 / (2 * _BEYOND_CHANCE):
        return cases

    expected_repeats = max(revisited, len(site_rows) * _point_tie_chance(points, site_rows))
    observed_repeats = np.mean(np.bincount(cases) > 1)
    # With this few distinct points, each is bound to come many times.
    has_few_sites = len(site_rows) ** 2 < 4 * n_rows
    if has_few_sites or observed_repeats <= _BEYOND_CHANCE * expected_repeats:
        return None
    # For classes, all rows at a site are held out. Holding out only one class would leave those that contradict it.
    return cases if has_continuous_target else sites


def _point_tie_chance(points: Points, distinct_rows: IntArray) -> float:
    """The chance that two points would be equal, if their columns were independent."""
    sample = points[distinct_rows[:_ROWS_FOR_TIE_CHANCE]]
    if sparse.issparse(sample):
        filled = np.unique(sample.indices, return_counts=True)[1] / sample.shape[0]
        return float(np.prod(filled**2 + (1 - filled) ** 2))
    chance = 1.0
    for column in np.asarray(sample, dtype=np.float64).T:
        column_chance = _tie_chance(column)
        if (column == np.round(column)).all():
            # Whole numbers in a narrow range must tie, even if the distinct points have each of them only once.
            column_chance = max(column_chance, 1 / (np.ptp(column) + 1))
        chance *= column_chance
    return chance


def _tie_chance(values: AnyArray) -> float:
    """The share of all pairs of these values that are equal."""
    if len(values) < 2:
        return 1.0
    counts = np.unique(values, return_counts=True)[1]
    return float(counts @ (counts - 1) / (len(values) * (len(values) - 1)))


def with_copies_grouped(store: Store) -> Store:
    """The same rows, with groups such that leaving out a row leaves out its copies too."""

    def grouped() -> Store | None:
        if _stored_copies(store) is None:
            return None
        groups = store.column("groups") if store.has_groups else None
        labels = leave_out_groups(store.points, store.column("targets"), groups)
        return None if labels is None else store.with_columns(groups=labels)

    return store.cached("copies grouped", grouped) or store


def with_copies_merged(store: Store) -> Store:
    """One row for each set of copies, with their total weight. A row is far quicker to leave out than a group."""
    copies = _stored_copies(store)
    if copies is None:
        return store
    firsts, places = first_copies(copies)
    weights = store.column("weights")
    total_weights = np.bincount(places, weights / (weights.max() or 1))
    if store.has_groups:
        store = with_copies_grouped(store)
    # Without `origins`, the result counts as a whole store, and not as a part of this one that keeps its row numbers.
    return store.among(firsts, len(firsts)).with_columns(weights=total_weights).replace(origins=None)


def _stored_copies(store: Store) -> IntArray | None:
    if len(store) > sum(map(len, store.segments)):  # The rows lie on other machines.
        return None
    return store.cached("copies", lambda: leave_out_groups(store.points, store.column("targets")))


def group_sizes(store: Store, groups: IntArray) -> IntArray:
    """How many stored rows each of these groups has."""
    ordered = store.cached("sorted groups", lambda: np.sort(store.column("groups")))
    return np.searchsorted(ordered, groups, side="right") - np.searchsorted(ordered, groups)


def near_copy_notes(store: Store, n_jobs: int | None) -> list[str]:
    """A note for the user if rows of different groups seem to be near copies, and otherwise an empty list."""
    sample = fixed_sample(len(store), _ROWS_FOR_GAPS)
    found = replace(Lookup.of_stored(store, n_jobs, sample), k=NEAR_COPY_NEIGHBORS).all()
    is_full = np.diff(found.starts) == NEAR_COPY_NEIGHBORS
    share = near_copy_share(found.distances[is_full[found.queries]].reshape(-1, NEAR_COPY_NEIGHBORS))
    if not share:
        return []
    return [
        f"About {share:.0%} of the rows repeat another row almost exactly. Unless groups says which belong together, "
        "scores, sets and intervals are too confident."
    ]


def near_copy_share(distances: FloatArray) -> float:
    """The share of rows that seem to have near copies, or 0 if chance could explain them.

    ``distances`` holds each row's ascending distances to its ``NEAR_COPY_NEIGHBORS`` nearest rows of other groups.
    """
    if distances.shape[1] < NEAR_COPY_NEIGHBORS:
        return 0.0
    distances = distances[distances[:, 0] < np.inf]
    if not len(distances):
        return 0.0
    middle = NEAR_COPY_NEIGHBORS // 2
    nearer, farther = distances[:, : middle - 1], distances[:, 1:middle]
    share = float(((nearer > 0) & (_GAP * nearer < farther)).any(axis=1).mean())

    # Among random rows in d dimensions, twice as many neighbours lie 2 ** (1 / d) times as far, which gives d.
    distinct = distances[distances[:, middle - 1] > 0]
    growth = np.median(distinct[:, -1] / distinct[:, middle - 1]) if len(distinct) else 1.0
    dimension = 1 / max(np.log2(growth), 1e-3)
    # There, the j-th gap is as wide as _GAP with chance _GAP ** (-j * d). The later gaps add at most a quarter.
    chance = min(1.0, 1.25 * _GAP**-dimension)
    return share if share > 0.1 + 2 * chance else 0.0


def fixed_sample(rows: int, most: int) -> IntArray:
    """The positions of all the rows or, if there are more than ``most``, of the same random sample every time."""
    if rows <= most:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, most, replace=False))
