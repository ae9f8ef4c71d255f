"""Give every row a score from trees that never saw it, nor its copies or its group."""

import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.base.copies import joined_labels, row_digests
from nearkin.data.table import Table
from nearkin.encoding.held_out import HeldOutValues
from nearkin.encoding.scorer import Scorer
from nearkin.encoding.trees import Trees
from nearkin.encoding.vectors import Encoding
from nearkin.search.threads import blocks, run
from nearkin.tabular.boosting import MOST_CODES, Fold, boosted_trees, score_count
from nearkin.tabular.examples import TrainingRows

# All that is asked of a library of trees.
Learner = Callable[[Fold], Trees]

# With fewer distinct rows, trees cost more time than the rest of the fit and seldom win.
FEWEST_ROWS = 500
_MOST_OUTPUTS = 12
# Rows times outputs: beyond the first there are fewer folds, and the second is all that is learned from.
_MANY_OUTCOMES, _MOST_OUTCOMES = 15_000, 120_000
_FOLDS, _FEWER_FOLDS = 4, 3
_MOST_CELLS = 2**24
_CELLS_PER_BLOCK = 2**21
_MOST_RANKINGS, _INNER_FOLDS, _PRIOR_ROWS = 3, 5, 5.0


class Scored(NamedTuple):
    """A scorer and the rows' scores. New rows' errors are expected to be ``error_ratio`` times as large as theirs."""

    scorer: Scorer
    scores: FloatArray
    error_ratio: float


def fit_scorer(
    table: Table,
    encoding: Encoding,
    rows: TrainingRows,
    used: BoolArray,
    seed: int,
    n_jobs: int | None,
    learner: Learner = boosted_trees,
) -> Scored | None:
    """A scorer of the ``used`` attributes, or ``None`` if the table does not suit one."""
    (owners, levels), priors = encoding.feature_layout(used), None
    if rows.classes:
        priors = np.bincount(rows.targets, rows.weights) + 0.5
        priors /= priors.sum()
    outputs = score_count(rows.outcomes, priors)
    if (
        table.rows < FEWEST_ROWS
        or outputs > _MOST_OUTPUTS
        or not len(owners)
        or (rows.targets == rows.targets[0]).all()
    ):
        return None
    features = np.empty((table.rows, len(owners)), np.float32)
    digests = np.empty(table.rows, np.uint64)
    for span in blocks(table.rows, _CELLS_PER_BLOCK // len(owners)):
        features[span] = encoding.features(table.take(span), used)
        digests[span] = row_digests(features[span])
    distinct, sites = np.unique(digests, return_inverse=True)
    units = joined_labels(sites, rows.groups) if rows.is_grouped else sites
    # Rows of different groups that agree by chance can chain most groups together.
    turns = rows.turns(rows.groups if rows.is_grouped and np.bincount(units).max() > table.rows / 3 else units)
    sample = np.sort(rows.shuffled[: max(FEWEST_ROWS, min(_MOST_OUTCOMES // outputs, _MOST_CELLS // len(owners)))])
    count = min(_FOLDS if len(sample) * outputs <= _MANY_OUTCOMES else _FEWER_FOLDS, turns[sample].max() + 1)
    if len(distinct) < FEWEST_ROWS or count < 3 or not _has_lightgbm():
        return None

    # The rows are dealt into folds twice. A row's score is then a mean of two, and nearly as steady as a query's.
    held = [deal % count == fold for fold in range(count) for deal in (turns, turns + turns // count)]
    known, coded = features[sample], np.flatnonzero((levels > 0) & (levels <= MOST_CODES))

    def learn(number: int) -> Trees:
        fold = Fold(
            known, coded, rows.outcomes[sample], priors, rows.weights[sample], held[number][sample], number, seed
        )
        return _with_rankings(learner, fold, levels, turns[sample] % _INNER_FOLDS)

    models, pairs = run(learn, range(len(held)), n_jobs), np.empty((2, table.rows, outputs), np.float32)
    for number, (unseen, model) in enumerate(zip(held, models, strict=True)):
        pairs[number % 2, unseen] = model.scores(features[unseen], outputs, n_jobs)
    scores = pairs.mean(axis=0)
    trees = Trees.mean_of(models)
    moves = trees.contributions(features[rows.shuffled[:200]], owners, (len(used), outputs))
    if not (spreads := np.sqrt(moves.var(axis=0).sum(axis=1))).any():
        return None
    scorer = Scorer(trees, used, spreads / spreads.max(), HeldOutValues.of(digests, scores))
    # Half a pair's gap is the noise in its mean. A mean over all folds sheds about half of that variance.
    noise = 0.0 if rows.classes else np.mean((pairs[0] - scores) ** 2) / np.mean((scores - rows.outcomes) ** 2)
    return Scored(scorer, scorer.held_out.values[sites].astype(np.float64), float(np.sqrt(1 - min(noise, 0.5) / 2)))


def _with_rankings(learner: Learner, fold: Fold, levels: IntArray, inner: IntArray) -> Trees:
    """Trees that see a category of many levels as the ranks of their mean outcomes, and read its codes afterwards.

    A row that they learn from gets the rank that its level has without the row's ``inner`` fold.
    """
    if not len(many := np.flatnonzero(levels > MOST_CODES)):
        return learner(fold)
    outcomes = fold.outcomes
    if fold.priors is not None:
        commonest = np.argsort(-fold.priors, kind="stable")[: len(fold.priors) - 1]
        outcomes = (outcomes[:, None] == commonest) - fold.priors[commonest]
    ranked = [
        (
            feature,
            *_ranks(fold.features[:, feature].astype(np.intp), levels[feature], each, fold.weights, fold.held, inner),
        )
        for feature in many
        for each in outcomes.T[:_MOST_RANKINGS]
    ]
    sources, by_row, by_code = zip(*ranked, strict=True)
    plain = np.flatnonzero(levels <= MOST_CODES)
    features = np.column_stack([fold.features[:, plain], *by_row])
    trees = learner(fold._replace(features=features, coded=np.searchsorted(plain, fold.coded)))
    starts = len(trees.lookups) + np.cumsum([0, *map(len, by_code[:-1])])
    offsets = np.maximum(trees.offsets, np.append(np.full(len(plain), -1), starts)[trees.splits])
    splits, lookups = np.append(plain, sources)[trees.splits], np.concatenate([trees.lookups, *by_code])
    return Trees.of(*trees._replace(splits=splits, offsets=offsets, lookups=lookups))


def _ranks(
    codes: IntArray, levels: int, outcomes: FloatArray, weights: FloatArray, held: BoolArray, inner: IntArray
) -> tuple[AnyArray, AnyArray]:
    """One byte for each row and for each code."""
    cells, weights = codes * _INNER_FOLDS + inner, weights * ~held
    totals, sizes = (
        np.bincount(cells, each, levels * _INNER_FOLDS).reshape(levels, -1) for each in (weights * outcomes, weights)
    )
    means = totals.sum(axis=1) / (sizes.sum(axis=1) + _PRIOR_ROWS)
    without = (totals.sum(axis=1)[:, None] - totals) / (sizes.sum(axis=1)[:, None] - sizes + _PRIOR_ROWS)
    by_row = np.where(held, means[codes], without[codes, inner])
    edges = np.quantile(by_row[~held], np.linspace(0, 1, 250))
    return np.searchsorted(edges, by_row).astype(np.uint8), np.searchsorted(edges, means).astype(np.uint8)


def _has_lightgbm() -> bool:
    try:
        import lightgbm  # noqa: F401
    except OSError as error:
        warnings.warn(
            f"LightGBM cannot start ({error}), so this model is fitted without trees and may be less accurate. "
            "It needs OpenMP: 'apt install libgomp1' or 'brew install libomp'.",
            stacklevel=2,
        )
        return False
    return True
