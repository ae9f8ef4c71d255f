"""Split a table model's answers, and its comparables' adjustments, among the table's columns.

Both are Shapley values, estimated from paths. A path leads from one row to another by changing one attribute at a
time, and each attribute is credited with the step that it causes. The steps of a path add up to the whole difference,
so the parts sum exactly however few paths are taken. Each path is also walked in the opposite order, which divides the
joint effect of any two attributes equally between them.
"""

from collections.abc import Callable, Container

import numpy as np
from scipy import special

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.copies import fixed_sample
from nearkin.data.table import Column, Table
from nearkin.search.threads import blocks
from nearkin.tabular.queries import TableLookup
from nearkin.tabular.state import TableStore, positions_on_line, stored_cells, stored_exposure

# An attribute is a column, or a latitude with its longitude.
Attributes = list[tuple[str, ...]]

_USUAL_ROWS = 12  # Effects are measured against this many background rows, which stand for all the stored ones.
_ROWS_SAMPLED = 600
# In a wider table, the attributes beyond these change in one step, which they share by their importance.
_MOST_STEPS = 48
_CELLS_AT_ONCE = 2_000_000
_WHAT_IF_STEPS = 12
_WHAT_IF_LEVELS = 8
_FEWEST_IN_WHAT_IF_LEVEL = 5


def column_effects(lookup: TableLookup, estimates: FloatArray) -> tuple[FloatArray, dict[str, FloatArray]]:
    """The mean answer for usual rows, and how far each column that has a say moves each query away from it.

    Every array has the shape (queries, outputs or classes), and together they sum to the queries' ``estimates``.
    """
    usual, steps = _usual_rows(lookup.store), _steps(lookup.store)
    # A query is paired with each usual row, and each usual row has its own order of steps.
    queries = np.repeat(np.arange(len(lookup)), usual.rows)
    starts = np.tile(np.arange(usual.rows), len(lookup))
    random = np.random.default_rng(0)
    orders = np.array([random.permutation(len(steps)) for _ in range(usual.rows)])

    def answers(pairs: IntArray, table: Table) -> FloatArray:
        return lookup.take(queries[pairs]).with_cells(table).estimates(warn=False)

    credits = _path_credits(answers, (usual, starts), (lookup.table, queries), steps, orders[starts])
    credits = credits.reshape(len(lookup), usual.rows, *credits.shape[1:]).mean(axis=1)
    baselines = estimates.reshape(len(lookup), -1) - credits.sum(axis=1)
    return baselines, _by_column(lookup.store, steps, credits)


def split_adjustments(
    lookup: TableLookup, queries: IntArray, rows: IntArray, adjusted: FloatArray
) -> tuple[dict[str, FloatArray], FloatArray]:
    """Each column's part in moving the stored ``rows`` to their ``queries``, and the rest of each adjustment.

    Every array has the shape (comparables, outputs).
    """
    store, predictor = lookup.store, lookup.store.learned.predictor
    shape = len(rows), int(np.prod(store.target_shape))
    targets, adjusted = store.take("targets", rows).reshape(shape), adjusted.reshape(shape)
    if not predictor.is_adjusted or not len(rows):
        return {}, adjusted - targets
    distinct_rows, of_entry = np.unique(rows, return_inverse=True)
    steps = _steps(store)
    orders = np.broadcast_to(np.arange(len(steps)), (len(rows), len(steps)))

    def guesses(pairs: IntArray, table: Table) -> FloatArray:
        return predictor.guess(table, lookup.n_jobs)

    starts = stored_cells(store, distinct_rows), of_entry
    amounts = _by_column(store, steps, _path_credits(guesses, starts, (lookup.table, queries), steps, orders))
    if predictor.target_scale == "log":
        own_exposure = stored_exposure(store, rows)
        if lookup.exposure is not None or own_exposure is not None:
            asked = 1.0 if lookup.exposure is None else lookup.exposure[queries]
            log_ratios = np.log(asked / (1.0 if own_exposure is None else own_exposure))
            amounts[unused_name("exposure", amounts)] = np.broadcast_to(log_ratios[:, None], shape)
        # The credits are logarithms of ratios. Their sum, times this mean, is the difference in the target's unit.
        means = _logarithmic_means(adjusted, targets)
        amounts = {name: credits * means for name, credits in amounts.items()}
    return amounts, adjusted - targets - sum(amounts.values())


def usual_values(store: TableStore, name: str) -> AnyArray:
    """Round steps across the range of a column, or its commonest levels. None of them gives a single row away."""
    column = stored_cells(store, fixed_sample(len(store), _ROWS_SAMPLED)).columns[name]
    positions = positions_on_line(column)
    if positions is None or store.learned.schema.kinds[name] == "boolean":
        codes, levels = column.distinct
        sizes = np.bincount(codes[codes >= 0], minlength=len(levels))
        commonest = np.argsort(-sizes, kind="stable")[:_WHAT_IF_LEVELS]
        return np.array(levels, column.values.dtype)[commonest[sizes[commonest] >= _FEWEST_IN_WHAT_IF_LEVEL]]
    if column.missing.all():
        return column.values[:0]
    low, high = np.quantile(positions[~column.missing], [0.02, 0.98])
    if column.values.dtype.kind == "M":
        unit = "D" if high - low > 86_400 * _WHAT_IF_STEPS else "s"
        moments = np.linspace(low, high, _WHAT_IF_STEPS).astype(np.int64).astype("datetime64[s]")
        return np.unique(moments.astype(f"datetime64[{unit}]")).astype(column.values.dtype)
    if low == high:
        return np.array([low])
    # The step is 1, 2 or 5 times a power of ten, and a whole number in a column of whole numbers.
    decimals = -int(np.floor(np.log10((high - low) / _WHAT_IF_STEPS)))
    step = next(each for each in (5, 2, 1) if each * 10.0**-decimals <= (high - low) / _WHAT_IF_STEPS * 1.001)
    step_size = step * 10.0**-decimals
    if (positions[~column.missing] % 1 == 0).all():
        step_size = max(step_size, 1.0)
    return np.round(np.arange(np.ceil(low / step_size), np.floor(high / step_size) + 1) * step_size, decimals)


def unused_name(name: str, taken: Container[str]) -> str:
    """The name, with as many underscores after it as it needs to differ from the names that are taken."""
    while name in taken:
        name += "_"
    return name


def _steps(store: TableStore) -> Attributes:
    """The columns that change together at each step of a path."""
    attributes = store.learned.predictor.attributes_by_importance
    if len(attributes) <= _MOST_STEPS:
        return attributes
    return [*attributes[:_MOST_STEPS], tuple(name for names in attributes[_MOST_STEPS:] for name in names)]


def _by_column(store: TableStore, steps: Attributes, credits: FloatArray) -> dict[str, FloatArray]:
    """Divide each step's credit among its columns, in proportion to their importance."""
    importances, by_column = store.learned.predictor.importances, {}
    for step, names in enumerate(steps):
        total = sum(importances[name] for name in names)
        for name in names:
            by_column[name] = credits[:, step] * (importances[name] / total if total else 1 / len(names))
    return by_column


def _path_credits(
    function: Callable[[IntArray, Table], FloatArray],
    starts: tuple[Table, IntArray],
    ends: tuple[Table, IntArray],
    steps: Attributes,
    orders: IntArray,
) -> FloatArray:
    """What each step adds to a function on the way from one row to another, of shape (pairs, steps, outputs).

    ``starts`` and ``ends`` are each a table, and its row for every pair. ``orders[pair, step]`` says when the step is
    taken. ``function(pairs, table)`` gets a table of the rows along the paths, and the pair that each belongs to.
    """
    count = len(steps)
    pieces = []
    cells_per_pair = 2 * (count + 1) * len(ends[0].columns)
    for span in blocks(len(orders), _CELLS_AT_ONCE // (cells_per_pair + 1) + 1):
        # The axes are the pair, the direction, and then the step or the number of steps that have been taken.
        step_order = np.stack([orders[span], count - 1 - orders[span]], axis=1)
        pairs = np.repeat(np.arange(span.start, span.stop), 2 * (count + 1))
        columns = dict(ends[0].take(ends[1][pairs]).columns)
        for step, names in enumerate(steps):
            # Until a step is taken, its columns keep the values of the path's starting row.
            is_pending = (step_order[:, :, step, None] >= np.arange(count + 1)).reshape(-1)
            for name in names:
                values = columns[name].values
                values[is_pending] = starts[0].columns[name].values[starts[1][pairs[is_pending]]]
                columns[name] = Column(name, values)
        results = function(pairs, Table(columns, len(pairs))).reshape(len(step_order), 2, count + 1, -1)
        changes = np.take_along_axis(np.diff(results, axis=2), step_order[..., None], axis=2)
        pieces.append(changes.mean(axis=1))
    return np.concatenate(pieces)


def _usual_rows(store: TableStore) -> Table:
    """A few rows that stand for all the stored ones.

    They start as stored rows at evenly spaced quantiles of the target. So few rows would misplace each column's mean,
    so each column's values are replaced by evenly spaced quantiles of that column. The row with the lowest value gets
    the lowest quantile, and so on, which keeps the rank correlations between columns.
    """
    rows = fixed_sample(len(store), _ROWS_SAMPLED)
    sample = stored_cells(store, rows)
    spaced = ((np.arange(_USUAL_ROWS) + 0.5) * len(rows) / _USUAL_ROWS).astype(np.int64)
    by_target = np.argsort(store.take("targets", rows).reshape(len(rows), -1)[:, 0], kind="stable")[spaced]
    columns: dict[str, Column] = {}
    for names in store.learned.predictor.attributes_by_importance:
        first = sample.columns[names[0]]
        keys = first.distinct[0] if first.is_text else first.values.reshape(len(rows), -1)[:, 0]
        chosen = np.empty(_USUAL_ROWS, np.int64)
        chosen[np.argsort(keys[by_target], kind="stable")] = np.argsort(keys, kind="stable")[spaced]
        columns |= {name: sample.columns[name].take(chosen) for name in names}
    return Table(columns, _USUAL_ROWS)


def _logarithmic_means(first: FloatArray, second: FloatArray) -> FloatArray:
    """(first - second) / log(first / second), which is 0 if either is 0, and their common value if they are equal."""
    are_positive = (first > 0) & (second > 0)
    log_ratios = np.log(np.divide(first, second, out=np.ones(first.shape), where=are_positive))
    return np.where(are_positive, second * special.exprel(log_ratios), 0.0)
