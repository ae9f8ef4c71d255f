"""The stored rows behind a table model's answers, and the effect of each column on those answers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.copies import evenly_drawn
from nearkin.data.table import Column, Table
from nearkin.neighbors.nearest import named_rows
from nearkin.neighbors.voting import MOST_EXPLAINED
from nearkin.search.threads import blocks
from nearkin.store.voters import Voters
from nearkin.tabular.prediction import Classes
from nearkin.tabular.question import Question
from nearkin.tabular.state import calibrated, stored_cells

# A column's usual values are so many, evenly spaced among those of a sample of the rows.
_USUAL_VALUES, _ROWS_SAMPLED = 12, 600
_VARIANTS_AT_ONCE = 20_000


class Comparables(NamedTuple):
    """An entry for each query and stored row. ``adjusted`` is empty for classes."""

    queries: IntArray
    rows: IntArray
    distances: FloatArray
    weights: FloatArray
    votes: FloatArray
    adjusted: FloatArray

    @classmethod
    def joined(cls, pieces: list[Self], target_shape: tuple[int, ...] = ()) -> Self:
        """Ordered by query, distance and row."""
        nothing = [*np.empty((2, 0), np.int64), *np.empty((3, 0)), np.empty((0, *target_shape))]
        whole = cls(*map(np.concatenate, zip(nothing, *pieces, strict=True)))
        return whole.take(np.lexsort((whole.rows, whole.distances, whole.queries)))

    def take(self, entries: slice | IntArray) -> Self:
        fields: list[AnyArray] = [each[entries] if len(each) else each for each in self]
        return type(self)(*fields)


def find_comparables(question: Question) -> tuple[Comparables, FloatArray]:
    """The rows that vote, and the predictions or probabilities that they give."""
    store, rule = question.store, question.store.learned.rule
    pieces, estimates = [], np.full((question.table.rows, *question.answer_shape), np.nan)
    _check_size(question, entries := question.table.rows * min(rule.k, len(store)))
    for queries, whole in question.searches():
        classes = Classes.of(pool := whole.asked.store)
        for span, found in whole.lookup(rule.k + 1).rows():
            _check_size(question, entries := entries + max(0, found.entries - len(found) * (rule.k + 1)))
            search, voters, at = whole.part(span), Voters.of_rows(pool, found), queries[span]
            influence = search.influence(rule, voters)
            found, votes, weights = influence.voters.found, influence.votes, influence.weights
            if classes is None:
                estimates[at], adjusted = influence.predictions(), search.adjusted(rule, influence)
            else:
                shares, found, votes = classes.votes(rule, voters), found.where(votes > 0), votes[votes > 0]
                estimates[at], cells = calibrated(pool, shares), (found.queries, pool.classes_of(found.rows))
                weights, adjusted = estimates[at][cells] * votes / shares[cells], np.empty(0)
            rows = named_rows(pool, found.rows, False)
            pieces.append(Comparables(at[found.queries], rows, found.distances, weights, votes, adjusted))
    return Comparables.joined(pieces, store.target_shape), estimates


def stand_ins(question: Question, voters: Comparables, probabilities: FloatArray) -> Iterator[Comparables]:
    """For each class that has no vote, its nearest row, which carries the probability that the class is left with."""
    is_silent = np.ones(probabilities.shape, bool)
    is_silent[voters.queries, question.store.classes_of(voters.rows)] = False
    for queries, (asked, _) in question.searches(warn=False):
        classes = asked.store.classes_of(np.arange(len(asked.store)))
        for position in np.unique(classes):
            if len(silent := np.flatnonzero(is_silent[queries, position])):
                of_class = replace(asked.part(silent).among(np.flatnonzero(classes == position)), k=1)
                found, none = of_class.all(), np.empty(0)
                at = queries[silent[found.queries]]
                rows = named_rows(asked.store, named_rows(of_class.store, found.rows, False), False)
                yield Comparables(at, rows, found.distances, probabilities[at, position], np.zeros(len(at)), none)


def column_effects(question: Question, attributes: list[tuple[str, ...]]) -> FloatArray:
    """Each answer, less its mean over the usual values of one attribute: shape (queries, attributes, outputs)."""
    if (scorer := (state := question.store.learned).encoding.scorer) is not None:
        # A stored row's variants would be scored by other trees than the row itself.
        state = replace(state, encoding=replace(state.encoding, scorer=scorer.forgetting()))
        question = replace(question, store=question.store.replace(learned=state))
    sample = stored_cells(question.store, evenly_drawn(len(question.store), _ROWS_SAMPLED))
    usual = [sample.take(_evenly_spaced(sample.columns[names[0]])) for names in attributes]
    variants, effects = 1 + len(attributes) * _USUAL_VALUES, []
    for span in blocks(question.table.rows, _VARIANTS_AT_ONCE // variants):
        varied = question.of_queries(np.arange(span.start, span.stop).repeat(variants))
        cells = {name: column.values for name, column in varied.table.columns.items()}
        for at, names in enumerate(attributes):
            for name in set(names) - set(question.same):  # The comparables are bound to those.
                by_query = cells[name].reshape(-1, variants, *cells[name].shape[1:])
                by_query[:, 1 + at * _USUAL_VALUES :][:, :_USUAL_VALUES] = usual[at].columns[name].values
        table = Table({name: Column(name, values) for name, values in cells.items()}, varied.table.rows)
        answers = replace(varied, table=table).estimates(warn=False).reshape(span.stop - span.start, variants, -1)
        changes = answers[:, :1] - answers[:, 1:]
        effects.append(changes.reshape(len(answers), len(attributes), _USUAL_VALUES, answers.shape[2]).mean(axis=2))
    return np.concatenate(effects)


def _evenly_spaced(column: Column) -> IntArray:
    keys: AnyArray = column.distinct[0] if column.is_text else column.values.reshape(len(column.values), -1)[:, 0]
    return np.argsort(keys, kind="stable")[((np.arange(_USUAL_VALUES) + 0.5) * len(keys) / _USUAL_VALUES).astype(int)]


def _check_size(question: Question, entries: int) -> None:
    if entries > MOST_EXPLAINED:
        raise ValueError(
            f"Explaining {question.table.rows:,} queries would list more than {MOST_EXPLAINED:,} comparables. "
            "Explain fewer queries at a time."
        )
