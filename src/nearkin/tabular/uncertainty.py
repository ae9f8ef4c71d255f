"""A table model's intervals, quantiles and sets.

They are conformal: a query is ranked among stored rows that were each predicted without themselves. That only works if
those rows are like the query, so two things are added. Errors are divided by their expected size, which an
``ErrorModel`` learns from the columns. And each query is ranked in the records that resemble it: rows with the same
cells blanked, the rows added last, and a backtest if it lies in the future. It gets the widest of their answers.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.base.copies import fixed_sample, leave_out_groups, table_codes
from nearkin.data.table import Column, Table
from nearkin.neighbors.conformal import MOST_RECORDED, Evidence, Record, truths
from nearkin.tabular.error_model import ErrorModel
from nearkin.tabular.queries import TableLookup
from nearkin.tabular.state import TableStore, stored_cells, stored_column, stored_exposure

# A record of fewer rows than this is too coarse to trust, if a longer one can be had.
_FEWEST_RECORDED = 200
_RECORDED_ON_DEMAND = 1500
_FEWEST_RECENT = 50
_MOST_RECENT = 500
# A gap is a missing cell. For this many of the weightiest attributes, a query is ranked among rows with just the same
# gaps. For the rest, the rows lack only about the same share of the attributes' weight.
_WEIGHTIEST = 4
_LEAST_BLANK_SHARE = 1 / 16
_RARELY_BLANK = 0.1

_BACKTEST_ROWS = 6000
_BACKTEST_EARLY_SHARE = 0.75
_FEWEST_BACKTESTED = 20


class _Gaps(NamedTuple):
    """Which of the weightiest attributes a query lacks, and roughly what share of the others' weight it lacks."""

    attributes: tuple[tuple[str, ...], ...] = ()
    share_of_rest: float = 0.0


@dataclass(frozen=True, eq=False)
class _Reference:
    """A record that queries are ranked in, with its rows' true targets and their cells as they were asked.

    A backtest is ``symmetric``: that one period ran high says nothing about the direction of the next.
    """

    record: Record
    targets: AnyArray
    cells: Table
    symmetric: bool = False

    @functools.cached_property
    def error_models(self) -> list[ErrorModel]:
        """One for each output."""
        record = self.record
        evidence = Evidence(self.targets - record.outcomes, record.spreads, record.remoteness)
        errors = _by_output(record.outcomes)
        pairs = zip(errors, _evidence_by_output(evidence), strict=True)
        return [ErrorModel.fit(each, found, self.cells, self.symmetric) for each, found in pairs]


def intervals(lookup: TableLookup, evidence: Evidence, level: float) -> FloatArray:
    """Lower and upper ends along a new last axis. An interval always holds its prediction."""
    predictions = _by_output(evidence.estimates)
    low, high = predictions.copy(), predictions.copy()
    for queries, reference in _references(lookup):
        cells, found = lookup.table.take(queries), _evidence_by_output(evidence.take(queries))
        for output, model in enumerate(reference.error_models):
            ends = model.interval(found[output], cells, level)
            low[output, queries] = np.minimum(low[output, queries], ends[:, 0])
            high[output, queries] = np.maximum(high[output, queries], ends[:, 1])
    return _clipped_at_zero(lookup.store, np.stack([low.T, high.T], axis=-1))


def quantiles(lookup: TableLookup, evidence: Evidence, levels: FloatArray) -> FloatArray:
    """The quantiles of each query's target at these levels, along a new last axis."""
    order = np.argsort(levels)
    ascending = levels[order]
    values = np.full((*_by_output(evidence.estimates).T.shape, len(levels)), np.nan)
    for queries, reference in _references(lookup):
        cells, found = lookup.table.take(queries), _evidence_by_output(evidence.take(queries))
        for output, model in enumerate(reference.error_models):
            old, new = values[queries, output], model.quantiles(found[output], cells, ascending)
            # A further reference may only move a quantile away from the median.
            is_wider = np.sign(ascending - 0.5) * (new - old) > 0
            values[queries, output] = np.where(np.isnan(old) | is_wider, new, old)
    values[..., order] = np.sort(values, axis=-1)
    return _clipped_at_zero(lookup.store, values)


def set_members(
    lookup: TableLookup, evidence: Evidence, level: float, *, allow_empty: bool, per_class: bool
) -> BoolArray:
    """Mark the classes in each query's set. A query without an answer has none."""
    members = np.zeros(evidence.estimates.shape, bool)
    for queries, reference in _references(lookup):
        own_classes = reference.targets if per_class else None
        members[queries] |= reference.record.sets(evidence.take(queries), level, allow_empty, own_classes)
    return members & ~np.isnan(evidence.estimates)


def usual_record(lookup: TableLookup) -> Record:
    """How stored rows fare under the lookup's conditions, with their cells as they are."""
    return _reference(lookup, _Gaps()).record


def _by_output(values: FloatArray) -> FloatArray:
    """Values of shape (rows,) or (rows, outputs), in the shape (outputs, rows)."""
    return np.atleast_2d(values.T)


def _evidence_by_output(evidence: Evidence) -> list[Evidence]:
    pairs = zip(_by_output(evidence.estimates), _by_output(evidence.spreads), strict=True)
    return [Evidence(estimates, spreads, evidence.remoteness) for estimates, spreads in pairs]


def _clipped_at_zero(store: TableStore, values: FloatArray) -> FloatArray:
    """Values of shape (queries, outputs, any), in the targets' shape, and not negative if no stored target is."""
    is_signed = store.cached("has negative targets", lambda: (_by_output(store.column("targets")) < 0).any(axis=1))
    floors = np.where(is_signed, -np.inf, 0.0)
    return np.maximum(values, floors[:, None]).reshape(len(values), *store.target_shape, -1)


# Choosing the rows that a query is ranked among.


def _references(lookup: TableLookup) -> Iterator[tuple[IntArray, _Reference]]:
    """Some of the queries, and a reference to rank them in. Each query comes at least once."""
    store, state = lookup.store, lookup.store.learned
    for gaps, queries in _queries_by_gaps(lookup).items():
        yield queries, _reference(lookup, gaps)
    if len(state.added_record.rows) >= _FEWEST_RECENT:
        recent = state.added_record.take(slice(-_MOST_RECENT, None))
        yield np.arange(lookup.table.rows), store.cached("recent rows", lambda: _as_reference(store, recent))
    if state.time_column is not None and len(state.backtest.rows) >= _FEWEST_BACKTESTED:
        name = state.time_column
        latest = store.cached("latest date", lambda: np.fmax.reduce(stored_column(store, name).seconds()))
        if len(later := np.flatnonzero(lookup.table.columns[name].seconds() > latest)):
            yield later, store.cached("backtest", lambda: replace(_as_reference(store, state.backtest), symmetric=True))


def _reference(lookup: TableLookup, gaps: _Gaps) -> _Reference:
    """The reference for queries with these gaps. Those under conditions are kept only until the conditions change."""
    store, conditions = lookup.store, lookup.conditions
    if conditions.allow_all:
        return store.cached(("reference", gaps), lambda: _measured_reference(lookup, gaps))
    latest: dict[Hashable, dict[_Gaps, _Reference]] = store.cached("references under conditions", dict)
    if (by_gaps := latest.get(conditions.key)) is None:
        latest.clear()
        by_gaps = latest[conditions.key] = {}
    if gaps not in by_gaps:
        by_gaps[gaps] = _measured_reference(lookup, gaps)
    return by_gaps[gaps]


def _measured_reference(lookup: TableLookup, gaps: _Gaps) -> _Reference:
    store, state = lookup.store, lookup.store.learned
    if len(store) < 2:
        return _as_reference(store, Record.empty(store.target_shape))
    if lookup.conditions.allow_all and not gaps.share_of_rest:
        # If enough recorded rows already lack the same cells, they are used, and no cell has to be blanked.
        record = state.record.followed_by(state.added_record)
        for names in gaps.attributes:
            record = record.take(stored_column(store, names[0]).missing[record.rows])
        if len(record.rows) >= min(_FEWEST_RECORDED, len(store) // 2):
            return _as_reference(store, record)
    grouped = store.cached("with copies grouped", lambda: _with_copies_grouped(store))
    rows = fixed_sample(len(store), _RECORDED_ON_DEMAND)
    trial = replace(TableLookup.of_stored(grouped, rows, lookup.n_jobs), conditions=lookup.conditions)
    trial = trial.with_cells(_blanked(trial, gaps))
    record = trial.record()
    answered = np.searchsorted(rows, record.rows)
    cells = _cells_with_a_say(store, trial.table).take(answered)
    return _Reference(record, truths(store, record.rows), cells)


def _as_reference(store: TableStore, record: Record) -> _Reference:
    return _Reference(record, truths(store, record.rows), _cells_with_a_say(store, stored_cells(store, record.rows)))


def _cells_with_a_say(store: TableStore, table: Table) -> Table:
    names = store.learned.predictor.columns_by_importance
    return Table({name: table.columns[name] for name in names}, table.rows)


def _with_copies_grouped(store: TableStore) -> TableStore:
    """The same rows, such that leaving one out leaves out its copies too.

    Copies are found by their cells, since points may coincide only because some columns have been dropped.
    """
    cells = _cells_with_a_say(store, stored_cells(store, np.arange(len(store))))
    given_groups = store.column("groups") if store.has_groups else None
    groups = leave_out_groups(table_codes(cells, store.learned.schema.kinds), store.column("targets"), given_groups)
    return store if groups is None else store.with_columns(groups=groups)


def _queries_by_gaps(lookup: TableLookup) -> dict[_Gaps, IntArray]:
    """Group the queries by the cells that they lack. The groups are coarse, since each costs a record of its own."""
    store, table = lookup.store, lookup.table
    attributes = store.learned.predictor.attributes_by_importance
    weightiest = attributes[:_WEIGHTIEST]
    levels = store.learned.predictor.encoding.levels
    lacks = [_lacks(table, names, levels.get(names[0])) for names in weightiest]
    shares = np.zeros(table.rows)
    for names, weight in store.cached("minor attributes", lambda: _minor_attributes(store)).items():
        shares += weight * _lacks(table, names, None)
    if not (np.any(lacks) or shares.any()):
        return {_Gaps(): np.arange(table.rows)}
    # A share is rounded up to a power of two, unless it is negligible.
    rounded = 2.0 ** np.ceil(np.log2(np.clip(shares, _LEAST_BLANK_SHARE, 1)))
    shares = np.where(shares < _LEAST_BLANK_SHARE / 4, 0.0, rounded)
    patterns, of_query = np.unique(np.column_stack([*lacks, shares]), axis=0, return_inverse=True)
    groups: dict[_Gaps, IntArray] = {}
    for number, (*is_lacking, share) in enumerate(patterns.tolist()):
        lacking = tuple(names for names, lacks_it in zip(weightiest, is_lacking, strict=True) if lacks_it)
        groups[_Gaps(lacking, share)] = np.flatnonzero(of_query.reshape(-1) == number)
    return groups


def _lacks(table: Table, names: tuple[str, ...], levels: Collection[str] | None) -> BoolArray:
    """Which rows lack an attribute. A label that is none of the known ``levels`` tells as little as an empty cell."""
    if levels is not None:
        codes, labels = table.columns[names[0]].labels()
        return np.array([*(label not in levels for label in labels), True])[codes]
    return functools.reduce(np.logical_or, (table.columns[name].missing for name in names))


def _minor_attributes(store: TableStore) -> dict[tuple[str, ...], float]:
    """The attributes beyond the weightiest, each with its share of their variance.

    One that is often empty in the stored rows is left out, since their own record allows for its gaps.
    """
    predictor = store.learned.predictor
    sample = stored_cells(store, fixed_sample(len(store), _RECORDED_ON_DEMAND))
    minor = predictor.attributes_by_importance[_WEIGHTIEST:]
    variances = {names: predictor.importances[names[0]] ** 2 for names in minor}
    total = sum(variances.values())
    return {
        names: variance / total
        for names, variance in variances.items()
        if variance > 0 and _lacks(sample, names, None).mean() < _RARELY_BLANK
    }


def _blanked(trial: TableLookup, gaps: _Gaps) -> Table:
    """The trial's stored rows without the lacking attributes, and without a random share of their minor ones."""
    store, table = trial.store, trial.table
    random = np.random.default_rng(0)
    blanks = dict.fromkeys(gaps.attributes, np.ones(table.rows, bool))
    if gaps.share_of_rest:
        for names in store.cached("minor attributes", lambda: _minor_attributes(store)):
            blanks[names] = random.random(table.rows) < gaps.share_of_rest
    columns = dict(table.columns)
    for names, is_blank in blanks.items():
        for name in names:
            values = columns[name].values.copy()
            values[is_blank] = None  # NumPy turns it into NaN among numbers, and into NaT among dates.
            columns[name] = Column(name, values)
    return Table(columns, table.rows)


# Making records.


def with_added_rows_recorded(store: TableStore, rows: IntArray, n_jobs: int | None) -> TableStore:
    """The store, once these newly stored rows have joined the record of added rows."""
    if len(store) < 2 or not len(rows):
        return store
    trial = TableLookup.of_stored(store, rows[fixed_sample(len(rows), _RECORDED_ON_DEMAND)], n_jobs)
    record = store.learned.added_record.followed_by(trial.record())
    return store.replace(learned=replace(store.learned, added_record=record.take(slice(-MOST_RECORDED, None))))


def backtest(store: TableStore, fit_rows: Callable[[IntArray], TableStore], n_jobs: int | None) -> Record:
    """How the latest rows fare under a model that ``fit_rows`` makes of only the earlier ones."""
    state = store.learned
    assert state.time_column is not None
    times = stored_column(store, state.time_column).seconds()
    dated = np.flatnonzero(~np.isnan(times))
    rows = dated[fixed_sample(len(dated), _BACKTEST_ROWS)]
    # Rows of one date stay on one side of the cut.
    cut = np.quantile(times[rows], _BACKTEST_EARLY_SHARE, method="higher") if len(rows) else 0.0
    early, late = rows[times[rows] < cut], rows[times[rows] >= cut]
    if min(len(early), len(late)) < _FEWEST_BACKTESTED:
        return Record.empty(store.target_shape)
    past = fit_rows(early)
    lookup = TableLookup(past, stored_cells(store, late), stored_exposure(store, late), n_jobs)
    evidence = lookup.evidence()
    if store.labels:
        # The earlier rows may lack some of the classes.
        probabilities = np.zeros((len(late), len(store.labels[0].classes)))
        known = pd.Index(store.labels[0].classes).get_indexer(past.labels[0].classes)
        probabilities[:, known] = evidence.estimates
        evidence = evidence._replace(estimates=probabilities)
    # The two models have learned different distances, so remoteness is converted by its usual value in each.
    usual, usual_in_past = (np.mean(each.learned.record.remoteness) for each in (store, past))
    remoteness = evidence.remoteness * (usual / usual_in_past if usual_in_past > 0 else 1.0)
    return Record.of(late, evidence._replace(remoteness=remoteness), truths(store, late))
