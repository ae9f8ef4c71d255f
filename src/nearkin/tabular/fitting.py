"""From a clean table and its targets to a weighted encoding, and to honest trials of it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.data.inference import ColumnTypes
from nearkin.data.table import Table
from nearkin.encoding.vectors import Encoding, LeftOut, fit_encoding, scaled, take_left_out
from nearkin.neighbors.conformal import MOST_RECORDED
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.examples import TrainingRows
from nearkin.tabular.prediction import Search
from nearkin.tabular.sample import Sample
from nearkin.tabular.scoring import Scored, fit_scorer
from nearkin.tabular.weights import Stage, learn_for_means, learn_for_slopes

_FEWEST_TO_LEARN = 15
_LARGEST_SAMPLE = 25_000
_MOST_SAMPLE_CELLS = 2**24
_FEWEST_TO_PRUNE = 20_000
_MOST_CATEGORY_COORDINATES = 400


@dataclass(frozen=True)
class FitOptions:
    """What the user has settled; ``None`` is to be learned, and so are the weights of the ``learned`` columns.

    Any other column that is absent from ``attribute_weights`` has weight 1. Text and vectors are compared by cosine
    alone if their weight is given, or with ``keep_terms``.
    """

    attribute_weights: Mapping[str, float] | None
    p: int | None
    linear: bool | None
    random_state: np.random.RandomState
    n_jobs: int | None
    learned: frozenset[str] = frozenset()
    trees: bool = False
    keep_terms: bool = False


@dataclass(frozen=True)
class Weighed:
    """A weighted encoding of a table, the ridges if local fits are to slope, and each fold's multipliers and rows.

    The scorer in ``scored`` is not yet part of the encoding.
    """

    table: Table
    encoding: Encoding
    left_out: LeftOut
    ridges: FloatArray | None = None
    folds: tuple[tuple[FloatArray, IntArray], ...] = ()
    scored: Scored | None = None

    def trials(self, store: Store, shuffled: IntArray, n_jobs: int | None) -> list[Search]:
        """Searches for stored rows whose own targets have had next to no say in their distances.

        Each fold of a small table is searched under the weights learned without it. A large table cannot be
        overfitted so, and offers the rows that were last in line for learning.
        """
        if sum(len(rows) for _, rows in self.folds) < self.table.rows:
            rows = shuffled[::-1][:MOST_RECORDED].copy()
            queries = self.encoding.points(
                self.table.take(rows), queries=True, left_out=take_left_out(self.left_out, rows)
            )
            return [Search(Lookup(store, queries, n_jobs=n_jobs, left_out=rows), self.encoding)]
        queries = self.encoding.points(self.table, queries=True, left_out=self.left_out)
        columns, owners = dict(store.segments[0].columns), self.encoding.owners
        trials = []
        for multipliers, rows in self.folds:
            encoding = replace(self.encoding, multipliers=multipliers)
            ratios = multipliers[owners] / self.encoding.multipliers[owners]
            its_store: Store = Store(
                Batch(scaled(store.points, ratios), columns, store.labels), store.metric, store.choice
            )
            trials.append(
                Search(Lookup(its_store, scaled(queries[rows], ratios), n_jobs=n_jobs, left_out=rows), encoding)
            )
        return trials


def weigh_table(table: Table, types: ColumnTypes, rows: TrainingRows | None, options: FitOptions) -> list[Weighed]:
    """Fit scales and, if the ``rows`` have targets, learn attribute weights.

    If it is a close call between local means and local linear fits, there is an entry for each.
    """
    is_given = options.attribute_weights is not None
    by_cosine = set(table.columns) - options.learned if is_given else set()
    supervision = None if rows is None else rows.supervision(options.n_jobs)
    encoding, left_out = fit_encoding(table, types, supervision, table.columns if options.keep_terms else by_cosine)
    pinned = np.zeros(len(encoding.codings), bool)
    if (given := options.attribute_weights) is not None:
        weights = np.array([np.mean([given.get(name, 1.0) for name in each.columns]) for each in encoding.codings])
        encoding = replace(encoding, multipliers=encoding.multipliers * weights[encoding.attributes])
        pinned[:] = [not options.learned.issuperset(each.columns) for each in encoding.codings]
    has_cosines = any(each.kind in ("text", "vector") for each in encoding.codings)
    if has_cosines and options.p == 1:
        raise ValueError("Text and vectors are compared by cosine, which needs metric='euclidean' or 'auto'.")
    orders = (2,) if has_cosines else (options.p,) if options.p else (1, 2)
    plain = Weighed(table, replace(encoding, p=orders[-1]), left_out)
    # The trees' scores would overrule a weight that is given, unless it is 0.
    if rows and options.trees and not encoding.multipliers[pinned[encoding.attributes]].any():
        seed = options.random_state.randint(2**30)
        if scored := fit_scorer(table, encoding, rows, ~pinned, seed, options.n_jobs):
            encoding = _narrowed(encoding, scored.scorer.importance)
            plain = replace(plain, encoding=replace(encoding, p=orders[-1]), scored=scored)
    weighted = not pinned.all() and len(encoding.parts) > 1
    ridges = None if options.linear is False else _plain_ridges(encoding)
    has_choices = len(encoding.owners) > 0 and (weighted or ridges is not None or len(orders) > 1)
    if rows is None or not has_choices or table.rows < _FEWEST_TO_LEARN or (rows.targets == rows.targets[0]).all():
        return [replace(plain, ridges=ridges if options.linear else None)]

    width = sum(
        part.width
        for part, size in zip(encoding.parts, encoding.multipliers, strict=True)
        if size and part.name != "terms"
    )
    drawn = rows.shuffled[: min(_LARGEST_SAMPLE, max(2000, _MOST_SAMPLE_CELLS // max(1, width)))]
    groups = rows.turns(rows.groups)[drawn]
    if groups.max() < 2:  # Once one of two groups is held out, the other has no neighbours to learn from.
        groups = np.arange(len(drawn))
    cells = table.take(drawn), take_left_out(left_out, drawn)
    sample = Sample(
        encoding, *cells, rows.outcomes[drawn], groups, pinned, plain.scored and plain.scored.scorer, options.n_jobs
    )
    means = learn_for_means(sample, orders, weighted)
    stages = [means] if ridges is None else learn_for_slopes(sample, means, required=bool(options.linear))
    return [_settled(plain, sample, drawn, stage, means if weighted else None) for stage in stages]


def _settled(plain: Weighed, sample: Sample, drawn: IntArray, stage: Stage, means: Stage | None) -> Weighed:
    """What a stage's folds agree on, which is steadier than any one fit. Without ``means``, weights were given."""
    encoding = replace(plain.encoding, p=stage.fits[0].p)
    ridges = np.exp(np.mean([np.log(fit.part_ridges()) for fit in stage.fits], axis=0))
    weighed = replace(plain, encoding=encoding, ridges=ridges if len(stage.fits[0].sloped) else None)
    if means is None:
        return weighed
    given = encoding.multipliers * sample.pinned[encoding.attributes]

    def to_scale(multipliers: FloatArray) -> FloatArray:
        """Given weights stay as they are. Without any, the largest is 1."""
        if given.any():
            return multipliers * given.sum() / multipliers[given > 0].sum()
        return multipliers / max(encoding.column_weights(multipliers).values())

    by_fold = stage.multipliers(encoding)
    multipliers = to_scale(np.mean(by_fold, axis=0))
    if plain.table.rows >= _FEWEST_TO_PRUNE:
        multipliers[sample.negligible(multipliers, encoding.p) & (ridges == np.inf) & (given == 0)] = 0
    relevance = None if stage is means else to_scale(np.mean(means.multipliers(encoding), axis=0))
    folds = tuple(
        (each * multipliers.sum(), drawn[held_out]) for each, (_, held_out) in zip(by_fold, sample.folds, strict=True)
    )
    return replace(weighed, encoding=replace(encoding, multipliers=multipliers, relevance=relevance), folds=folds)


def _narrowed(encoding: Encoding, importance: FloatArray) -> Encoding:
    """Without the least important categories, if all are too wide together. Those still count through the scores."""
    is_category = np.array([each.kind == "category" for each in encoding.codings])
    widths = is_category * np.bincount(encoding.attributes[encoding.owners], minlength=len(is_category))
    order = np.argsort(-importance, kind="stable")
    is_kept = ~is_category | (np.cumsum(widths[order]) <= _MOST_CATEGORY_COORDINATES)[np.argsort(order)]
    return replace(encoding, multipliers=encoding.multipliers * is_kept[encoding.attributes])


def _plain_ridges(encoding: Encoding) -> FloatArray | None:
    sloped = np.array([part.linear for part in encoding.parts], dtype=bool) & (encoding.multipliers > 0)
    return np.where(sloped, 0.01, np.inf) if sloped.any() else None
