"""Fit the first guess by stacking.

Each learner is fitted once without each fold. Its share in the mix is then chosen on the rows that it never saw. This
module also prepares what the learners share: their inputs, the scale of the target, and the trend in time.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, special, stats

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.encoding.vectors import FeatureLayout
from nearkin.search.threads import run, serial_blas
from nearkin.tabular.first_guess import YEAR, FirstGuess, FoldModel, Inputs, Link, Trend
from nearkin.tabular.learners import (
    GREEDY,
    RANDOM,
    Examples,
    Fold,
    fit_network,
    fit_slopes,
    fit_trees,
    has_lightgbm,
    pilot_gains,
)

_MOST_OUTPUTS_FOR_TREES = 12
_MOST_INPUTS = 160  # Of more inputs than this, each fold picks the most useful ones.
_PICKED_INPUTS = 80
# If the gain is spread thinly, more inputs are picked until they hold this share of it, as far as the rows allow.
_PICKED_GAIN = 0.99
_ROWS_PER_PICKED_INPUT = 10
_MOST_PILOT_INPUTS = 500  # The pilot run that picks them sees only those that say most on their own.
_ROWS_FOR_SCALE = 3000  # This many rows decide between the linear and the log scale.
_ROWS_FOR_CORRELATIONS = 3000
_ROWS_FOR_TREND = 20_000
_TREND_DATES = 50
_RECENT_SPAN = YEAR / 6
_MOST_RECENT_ROWS = 500
_MOST_HELD_OUT_ROWS = 15_000  # This many rows of a fold are enough to judge its learners by.
# The mix is drawn towards equal shares by a prior that is worth about this many rows.
_MIX_PRIOR = 20.0
_LEAST_SHARE = 0.03  # A learner with a smaller share is dropped from the mix.
_SHUFFLED_CELLS = 4000  # Importances are measured by shuffling about this many cells in all.

_CONTRASTED_CORRELATION = 0.9  # Above this rank correlation, the gap between two quantities may become an input too.
_MOST_CONTRASTS = 32
_FEWEST_CONTRASTED_VALUES = 20
_MOST_INDICATED_LEVELS = 24
_FEW_LEVELS = 16  # With more levels, one row can sway its level's statistics.
_MANY_LEVELS = 32  # Categories with more levels are also described in pairs.
_MOST_PAIRED = 8
_MOST_MEANS = 3  # A level's target statistics cover at most this many outputs or classes.
_INNER_FOLDS = 8
_MOST_COUNTED_KEYS = 2**22  # This counts the rows that statistics come from, times their categories and pairs.


class Sample(NamedTuple):
    """The rows that a first guess learns from, in random order.

    ``targets`` has a column for each output, or an indicator for each class. Each group lies within one of the
    ``folds``. ``exposure`` is 1 unless it was given, and ``seconds`` holds the dates if there is to be a trend.
    Only the first ``learned_rows`` go to the learners. The others still sharpen the statistics of the categories.
    """

    features: AnyArray
    targets: FloatArray
    has_classes: bool
    weights: FloatArray
    exposure: FloatArray
    groups: IntArray
    folds: IntArray
    seconds: FloatArray | None
    learned_rows: int

    def head(self, rows: int) -> Self:
        arrays = {name: each[:rows] for name, each in self._asdict().items() if isinstance(each, np.ndarray)}
        return self._replace(**arrays)  # type: ignore[arg-type]


@dataclass(frozen=True)
class GuessOptions:
    """What a first guess may use. ``scale`` is "auto", "linear" or "log".

    ``signs`` has 1 or -1 for each feature in which the guess must be monotone, and otherwise 0. ``time_attribute`` is
    the position of the coding whose dates the sample holds.
    """

    scale: str
    trees: bool
    signs: IntArray
    time_attribute: int | None
    seed: int
    n_jobs: int | None
    report: Callable[[str], None]


def constant_guess(targets: FloatArray, exposure: FloatArray) -> FirstGuess:
    """The guess that knows only the mean rate, so that comparables are adjusted for their exposure alone."""
    link = Link("log", np.zeros(1), np.array([targets.sum() / exposure.sum() or 1.0]))
    none = np.empty(0, np.int64)
    inputs = _input_layout(np.empty((1, 0), np.float32), none, none, 0)
    return FirstGuess(link, inputs, (FoldModel(np.zeros(1), ()),), None)


def fit_first_guess(sample: Sample, layout: FeatureLayout, options: GuessOptions) -> FirstGuess:
    with serial_blas():
        # A contrast would carry a monotone column or the date into inputs that are not handled as such.
        may_contrast = (layout.levels == 0) & (options.signs == 0) & (layout.attributes != options.time_attribute)
        inputs, inputs_of_fold = _fit_inputs(sample, layout.levels, np.flatnonzero(may_contrast))
        sample = sample.head(sample.learned_rows)
        signs = options.signs[inputs.sources()[:, 0]]
        link = _choose_link(sample, inputs_of_fold, signs, options)
        trend = _fit_trend(sample, inputs_of_fold, link, layout, options)
        base = _base_scores(sample, link)
        offsets = np.broadcast_to(base, (len(sample.folds), len(base)))
        if trend is not None and sample.seconds is not None:
            offsets = offsets + trend.scores(sample.seconds)
            # The trend is 0 at the last date, whereas the base is the mean of all dates.
            shift = base - np.average(offsets, axis=0, weights=sample.weights)
            base, offsets = base + shift, offsets + shift
        has_trees = options.trees and len(base) <= _MOST_OUTPUTS_FOR_TREES and has_lightgbm()
        folds, finished = len(inputs.statistics), itertools.count(1)

        def learn(number: int) -> tuple[list[FoldModel], Examples, list[FloatArray]]:
            rows = _examples(sample, inputs_of_fold(number), link, offsets)
            fold = _fold(rows, sample.folds == number, link, signs, options.seed + number)
            members = _fit_members(fold, has_trees)
            options.report(f"fitted the first guess in {next(finished)} of {folds} folds")
            return members, fold.held_out, [member.scores(fold.held_out.inputs) for member in members]

        members, held_out_by_fold, scores = zip(*run(learn, range(folds), options.n_jobs), strict=True)
        held_out = Examples(*map(np.concatenate, zip(*held_out_by_fold, strict=True)))
        shares = _fit_shares(held_out, np.concatenate(scores, axis=1), link)
    guess = FirstGuess(link, inputs, tuple(_mixed(each, shares, base) for each in members), trend)
    return _with_recent_change(guess, sample, options.n_jobs)


def permutation_importances(
    guess: FirstGuess, sample: Sample, layout: FeatureLayout, n_jobs: int | None
) -> dict[int, float]:
    """How far the guess moves when each attribute is shuffled among the rows, as a share of the largest such move."""
    attributes = layout.attributes
    read = np.unique(attributes[guess.used_features()])
    count = min(len(sample.features), int(np.clip(_SHUFFLED_CELLS // max(1, len(read)), 30, 400)))
    # The first block of rows stays as it is. The rows are in random order, so a shift by one row is a shuffle.
    features = np.tile(sample.features[:count], (1 + len(read), 1, 1))
    seconds = None if sample.seconds is None else np.tile(sample.seconds[:count], (1 + len(read), 1))
    for block, attribute in enumerate(read, 1):
        is_shuffled = attributes == attribute
        features[block][:, is_shuffled] = np.roll(features[block][:, is_shuffled], 1, axis=0)
        if seconds is not None and guess.trend is not None and attribute == guess.trend.attribute:
            seconds[block] = np.roll(seconds[block], 1)
    scores = guess.scores(features.reshape(-1, len(attributes)), None if seconds is None else seconds.ravel(), n_jobs)
    scores = scores.mean(axis=1).reshape(1 + len(read), -1)
    moves = np.zeros(attributes.max() + 1)
    moves[read] = np.sqrt(((scores[1:] - scores[0]) ** 2).mean(axis=1))
    moves = moves / moves.max() if moves.any() else np.ones(len(moves))
    return {attribute: float(moves[attribute]) for attribute in np.unique(attributes).tolist()}


def _fit_members(fold: Fold, has_trees: bool) -> list[FoldModel]:
    """Two styles of trees and a network, or the network alone. The trees tell the network which inputs matter."""
    if not has_trees:
        return [fit_network(fold, _explained_variances(fold.training))]
    picked = _useful_inputs(fold)
    narrow = fold.of_inputs(picked)
    greedy, greedy_gains = fit_trees(narrow, GREEDY)
    random, random_gains = fit_trees(narrow, RANDOM)
    network = fit_network(narrow, greedy_gains + random_gains)
    return [member.reading(picked) for member in (greedy, random, network)]


def _useful_inputs(fold: Fold) -> IntArray:
    """All the inputs of a narrow table, and those of a wide one that gain most in a short run of trees."""
    candidates: IntArray = np.arange(len(fold.signs))
    if len(candidates) <= _MOST_INPUTS:
        return candidates
    if len(candidates) > _MOST_PILOT_INPUTS:
        candidates = _largest(_explained_variances(fold.training), _MOST_PILOT_INPUTS)
    gains = pilot_gains(fold.of_inputs(candidates))
    running_gains = np.cumsum(np.sort(gains)[::-1])
    needed = 1 + int(np.searchsorted(running_gains, _PICKED_GAIN * running_gains[-1]))
    affordable = len(fold.training.inputs) // _ROWS_PER_PICKED_INPUT
    return candidates[_largest(gains, max(_PICKED_INPUTS, min(needed, affordable)))]


def _largest(values: FloatArray, count: int) -> IntArray:
    """The ascending positions of the largest values."""
    return np.sort(np.argsort(-values, kind="stable")[:count])


def _explained_variances(rows: Examples) -> FloatArray:
    """The share of the outcomes' variance that each input explains alone, by a parabola."""
    straight = _standardised(rows.inputs[:_ROWS_FOR_CORRELATIONS].astype(np.float64))
    # This is the square less its regression on the input, so that the two terms' shares can be added.
    curved = _standardised(straight**2 - straight * (straight**2 * straight).mean(axis=0))
    outcomes = _standardised(rows.outcomes[:_ROWS_FOR_CORRELATIONS])
    return ((outcomes.T @ straight) ** 2 + (outcomes.T @ curved) ** 2).mean(axis=0) / len(outcomes) ** 2


def _standardised(columns: FloatArray) -> FloatArray:
    deviations = columns.std(axis=0)
    return (columns - columns.mean(axis=0)) / np.where(deviations > 1e-9, deviations, np.inf)


def _fit_shares(rows: Examples, scores: FloatArray, link: Link) -> FloatArray:
    """The share of each member under which the held-out rows are likeliest. ``scores`` has a block for each member."""
    equal = np.full(len(scores), 1 / len(scores))
    weights = rows.weights / rows.weights.mean()
    if link.name != "logit":  # The likelihood of numbers also depends on the size of their noise.
        expected = link.inverse(rows.offsets + scores.mean(axis=0))
        squares = (rows.outcomes - expected) ** 2 / (expected if link.name == "log" else 1.0)
        weights = weights / max(np.average(squares.mean(axis=1), weights=weights), 1e-9)

    def loss_and_gradient(shares: FloatArray) -> tuple[float, FloatArray]:
        mixed = rows.offsets + np.tensordot(shares, scores, 1)
        errors = weights[:, None] * (link.inverse(mixed) - rows.outcomes)
        loss = weights @ link.losses(rows.outcomes, mixed) + _MIX_PRIOR * ((shares - equal) ** 2).sum() / 2
        return loss - start, np.tensordot(scores, errors, 2) + _MIX_PRIOR * (shares - equal)

    start = weights @ link.losses(rows.outcomes, rows.offsets + scores.mean(axis=0))
    return optimize.minimize(loss_and_gradient, equal, jac=True, method="L-BFGS-B", bounds=[(0, 2)] * len(equal)).x


def _mixed(members: list[FoldModel], shares: FloatArray, base: FloatArray) -> FoldModel:
    kept = [(member, share) for member, share in zip(members, shares, strict=True) if share >= _LEAST_SHARE]
    intercepts = base + sum(share * member.intercepts for member, share in kept)
    return FoldModel(intercepts, tuple(term.times(share) for member, share in kept for term in member.terms))


def _choose_link(
    sample: Sample, inputs_of_fold: Callable[[int], AnyArray], signs: IntArray, options: GuessOptions
) -> Link:
    """For amounts, the scale under which a rough network finds the held-out rows likelier.

    On the linear scale all errors are expected to be of one size. On the log scale their variance grows with the mean.
    """
    if sample.has_classes:
        return Link("logit", np.zeros(1), np.ones(1))
    sizes = np.abs(sample.targets).max(axis=0)
    sizes[sizes == 0] = 1
    scaled = sample.targets / sizes  # No square of these overflows or vanishes.
    linear = Link(
        "identity", sizes * scaled.mean(axis=0), sizes * np.where(np.ptp(scaled, axis=0), scaled.std(axis=0), 1)
    )
    if options.scale == "linear" or scaled.shape[1] > 1 or scaled.min() < 0 or not scaled.any():
        return linear
    log = Link("log", np.zeros(1), sizes * (sample.weights @ scaled) / (sample.weights @ sample.exposure))
    if options.scale == "log":
        return log

    def errors(task: tuple[Link, int]) -> FloatArray:
        """The expected target of each held-out row, and its error, in units of the mean."""
        link, number = task
        rows = _examples(sample, inputs_of_fold(number), link, np.zeros((len(scaled), 1)))
        fold = _fold(
            rows.take(slice(_ROWS_FOR_SCALE)), sample.folds[:_ROWS_FOR_SCALE] == number, link, signs, options.seed
        )
        network = fit_network(fold, _explained_variances(fold.training), is_rough=True)
        expected = link.expected(network.scores(fold.held_out.inputs)) / log.unit
        return np.hstack([expected, (link.centre + link.unit * fold.held_out.outcomes) / log.unit - expected])

    numbers = np.unique(sample.folds[:_ROWS_FOR_SCALE])[:2]
    if len(numbers) < 2:
        return linear
    results = run(errors, list(itertools.product([linear, log], numbers)), options.n_jobs)
    _, linear_errors = np.vstack(results[:2]).T
    expected, log_errors = np.vstack(results[2:]).T
    # These are the geometric means of the spreads that each scale needs. Absolute errors keep a heavy tail from ruling.
    spreads = np.sqrt(np.maximum(expected, 0.01))
    log_spread = np.mean(np.abs(log_errors) / spreads) * np.exp(np.mean(np.log(spreads)))
    return log if log_spread < np.mean(np.abs(linear_errors)) else linear


def _base_scores(sample: Sample, link: Link) -> FloatArray:
    """The scores of a model that knows no column."""
    if link.name != "logit":
        return np.zeros(sample.targets.shape[1])
    counts = sample.weights @ sample.targets + 0.5
    frequencies = counts / counts.sum()
    return special.logit(frequencies[1:]) if len(frequencies) == 2 else np.log(frequencies)


def _examples(sample: Sample, inputs: AnyArray, link: Link, offsets: FloatArray) -> Examples:
    """A rate that is weighed by its exposure has the same Poisson likelihood as the count itself."""
    outcomes = (sample.targets - link.centre) / link.unit / sample.exposure[:, None]
    if sample.has_classes and outcomes.shape[1] == 2:
        outcomes = outcomes[:, 1:]
    weights = sample.weights * sample.exposure
    return Examples(inputs, outcomes, weights / weights.mean(), offsets)


def _fold(rows: Examples, is_held_out: AnyArray, link: Link, signs: IntArray, seed: int) -> Fold:
    training, held_out = np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)[:_MOST_HELD_OUT_ROWS]
    return Fold(rows.take(training), rows.take(held_out), link, signs, seed)


def _fit_trend(
    sample: Sample, inputs_of_fold: Callable[[int], AnyArray], link: Link, layout: FeatureLayout, options: GuessOptions
) -> Trend | None:
    """The slope of time in a linear model of all inputs, so that seasons and a changing mix of rows stay out of it."""
    seconds = sample.seconds
    if seconds is None or options.time_attribute is None or len(np.unique(seconds[~np.isnan(seconds)])) < 3:
        return None
    feature = int(np.searchsorted(layout.attributes, options.time_attribute))
    by_date = np.argsort(seconds)[: np.count_nonzero(~np.isnan(seconds))]
    dates = np.linspace(seconds[by_date[0]], seconds[by_date[-1]], _TREND_DATES)
    values = np.interp(dates, seconds[by_date], sample.features[by_date, feature])
    base = _base_scores(sample, link)
    flat = Trend(options.time_attribute, feature, dates, values, np.zeros(len(base)), 0.0, np.zeros(len(base)))
    offsets = np.broadcast_to(base, (len(seconds), len(base)))
    rows = _examples(sample, inputs_of_fold(0), link, offsets).take(slice(_ROWS_FOR_TREND))
    others = _largest(_explained_variances(rows), _PICKED_INPUTS)
    # The quantities come first among the inputs, so the date's position there is the number of quantities before it.
    date_input = np.count_nonzero(layout.levels[:feature] == 0)
    others = others[others != date_input]  # It would take a part of the slope.
    seconds = seconds[:_ROWS_FOR_TREND]
    # Time is multiplied by 10 so that the ridge hardly penalises its slope. Otherwise a column that merely rises with
    # time would take a part of that slope.
    design = np.hstack([10 * flat.elapsed(seconds), rows.inputs[:, others]], dtype=np.float32)
    slopes = fit_slopes(rows._replace(inputs=design), link)
    trend = flat._replace(slopes=10 * slopes[0])
    if link.name != "log" or trend.slopes[0] <= 0:
        return trend

    def loss(candidate: Trend) -> float:
        """The Poisson loss with the other slopes as they are, and the best intercept."""
        scores = (design[:, 1:] @ slopes[1:] + candidate.scores(seconds))[:, 0]
        amounts = rows.weights * rows.outcomes[:, 0]
        return float(amounts.sum() * special.logsumexp(scores, b=rows.weights) - amounts @ scores)

    line = optimize.minimize_scalar(lambda growth: loss(flat._replace(growth=growth)), bounds=(0, 0.99))
    return min(trend, flat._replace(growth=float(line.x)), key=loss)


def _with_recent_change(guess: FirstGuess, sample: Sample, n_jobs: int | None) -> FirstGuess:
    """The guess, once its trend knows how the latest rows score against the same rows a year earlier."""
    trend = guess.trend
    if trend is None or sample.seconds is None or not trend.has_seasons:
        return guess
    recent = np.flatnonzero(sample.seconds > trend.dates[-1] - _RECENT_SPAN)[:_MOST_RECENT_ROWS]
    features, earlier = sample.features[recent], sample.features[recent]
    earlier[:, trend.feature] = np.interp(sample.seconds[recent] - YEAR, trend.dates, trend.values)
    changes = guess.scores(features, None, n_jobs) - guess.scores(earlier, None, n_jobs)
    return replace(guess, trend=trend._replace(recent_change=changes.mean(axis=(0, 1), dtype=np.float64)))


def _fit_inputs(sample: Sample, levels: IntArray, contrasted: IntArray) -> tuple[Inputs, Callable[[int], AnyArray]]:
    """How features become inputs, and a function that gives the sample's inputs for the learners of one fold.

    A learner must not find a row's own target in its statistics. So each training row of a category with many levels
    has the statistics of the other inner folds.
    """
    learned, folds = sample.features[: sample.learned_rows], int(sample.folds.max()) + 1
    outcomes = _standardised(sample.targets / sample.exposure[:, None] / (np.abs(sample.targets).max() or 1.0))
    if sample.has_classes:  # The rarest class says nothing that the others do not.
        outcomes = outcomes[:, np.argsort(-sample.targets.sum(axis=0), kind="stable")[:-1]]
    outcomes = outcomes[:, :_MOST_MEANS]
    inputs = _input_layout(learned, levels, contrasted, outcomes.shape[1])

    sample = sample.head(max(sample.learned_rows, _MOST_COUNTED_KEYS // max(1, len(inputs.pairs))))
    keys, places = np.unique(inputs.keys_of(sample.features), return_inverse=True)
    places = places.reshape(len(sample.features), len(inputs.pairs))
    weights = sample.weights * sample.exposure
    summands = np.column_stack([outcomes[: len(weights)], np.ones(len(weights))]) * (weights / weights.mean())[:, None]

    def sums(rows: AnyArray) -> FloatArray:
        """The weighted outcomes and the weight of these rows, summed by key."""
        repeated = summands[rows].repeat(len(inputs.pairs), axis=0)
        return np.column_stack([np.bincount(places[rows].ravel(), each, len(keys)) for each in repeated.T])

    statistics = np.zeros((folds, len(keys) + 1, summands.shape[1]), np.float32)
    for fold in range(folds):
        # Training rows see the counts of only the other inner folds, so every other row must see as few.
        statistics[fold, :-1] = _statistics(sums(sample.folds != fold), (_INNER_FOLDS - 1) / _INNER_FOLDS)
    counts = np.bincount(places.ravel(), minlength=len(keys) + 1)
    inputs = inputs._replace(keys=keys, counts=counts, statistics=statistics)
    cross_fitted = np.flatnonzero(levels[inputs.pairs[:, 0]] > _FEW_LEVELS + 1)
    inner_folds = sample.groups % _INNER_FOLDS

    @functools.lru_cache(maxsize=2)  # The first two folds also serve to choose the scale and the trend.
    def inputs_of_fold(fold: int) -> AnyArray:
        of_rows, is_training = statistics[fold, places[: len(learned)]], sample.folds != fold
        if len(cross_fitted):
            totals = sums(is_training)
            for inner in range(_INNER_FOLDS):
                rows = np.flatnonzero(is_training & (inner_folds == inner))
                cells = np.ix_(rows[rows < len(learned)], cross_fitted)
                of_rows[cells] = _statistics((totals - sums(rows))[places[cells]], 1.0)
        values = inputs.without_statistics(learned)
        inputs.fill(values, of_rows)
        return values

    return inputs, inputs_of_fold


def _input_layout(features: AnyArray, levels: IntArray, contrasted: IntArray, means: int) -> Inputs:
    """Which quantities are contrasted, which levels get an indicator, and which categories get statistics."""
    contrasts, contrast_factors = _contrasts(features[:_ROWS_FOR_CORRELATIONS], contrasted)
    indicated: list[int] = []
    indicated_codes: list[int] = []
    level_counts = {}
    for feature in np.flatnonzero(levels).tolist():
        counts = np.bincount(features[:, feature].astype(np.intp))
        level_counts[feature] = np.count_nonzero(counts)
        commonest = np.argsort(-counts, kind="stable")[: 1 if level_counts[feature] == 2 else _MOST_INDICATED_LEVELS]
        common = commonest[counts[commonest] >= max(3, len(features) / 300)]
        indicated += [feature] * len(common)
        indicated_codes += common.tolist()
    largest = sorted(level_counts, key=lambda feature: -level_counts[feature])[:_MOST_PAIRED]
    pairs = [(feature, feature) for feature, count in level_counts.items() if count > 2]
    pairs += itertools.combinations([feature for feature in largest if level_counts[feature] > _MANY_LEVELS], 2)
    # A level's count says how far to trust its means, which matters only where levels can be rare.
    is_kept = np.ones((len(pairs), means + 1), bool)
    is_kept[:, -1] = [levels[first] > _FEW_LEVELS + 1 for first, _ in pairs]
    return Inputs(
        quantities=np.flatnonzero(levels == 0),
        contrasts=contrasts,
        contrast_factors=contrast_factors,
        indicated=np.array(indicated, np.int64),
        indicated_codes=np.array(indicated_codes, np.int64),
        pairs=np.array(pairs, np.int64).reshape(-1, 2),
        keys=np.empty(0, np.int64),
        counts=np.zeros(1, np.int64),
        statistics=np.zeros((1, 1, means + 1), np.float32),
        kept_statistics=np.flatnonzero(is_kept),
    )


def _contrasts(features: AnyArray, quantities: IntArray) -> tuple[IntArray, AnyArray]:
    """The pairs of quantities whose ranks agree most closely, and the factors that give each gap a deviation of 1."""
    ordered = np.sort(features[:, quantities], axis=0)
    quantities = quantities[np.count_nonzero(np.diff(ordered, axis=0), axis=0) >= _FEWEST_CONTRASTED_VALUES]
    ranks = _standardised(stats.rankdata(features[:, quantities], axis=0))
    correlations = np.triu(ranks.T @ ranks / len(ranks), 1)
    close = np.argwhere(np.abs(correlations) > _CONTRASTED_CORRELATION)
    of_close = correlations[close[:, 0], close[:, 1]]
    best = np.argsort(-np.abs(of_close), kind="stable")[: min(_MOST_CONTRASTS, len(quantities) // 2)]
    pairs, factors = quantities[close[best]], np.column_stack([np.ones(len(best)), -np.sign(of_close[best])])
    deviations = (features[:, pairs] * factors).sum(axis=2).std(axis=0)
    return pairs, (factors / np.maximum(deviations, 0.05)[:, None]).astype(np.float32)


def _statistics(sums: FloatArray, counted_share: float) -> FloatArray:
    """From sums whose last entry is a count: the means, shrunk towards 0, and the logarithm of the count.

    Both are scaled to vary about as much as a standardised number.
    """
    counts = np.maximum(sums[..., -1:], 0)
    means = 2 * sums[..., :-1] / (counts + 3)  # They are shrunk as if each level had 3 more rows whose outcome is 0.
    log_counts = 0.4 * np.log1p(counted_share * counts)
    return np.concatenate([means, log_counts], axis=-1)
