"""Fit a table model, from a clean table and its targets to a store of rows and a predictor for it.

The steps are in ``train``: deal the rows into folds, fix the columns' scales, fit the first guess, weigh each column by
how far it moves that guess, and choose the number and the weighting of the comparables on held-out rows.
"""

import logging
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import optimize, sparse, special

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.base.copies import leave_out_groups, near_copy_notes, table_codes
from nearkin.base.held_out import fold_labels, is_lower, log_losses, poisson_deviances, squared_losses
from nearkin.data.inference import ColumnTypes
from nearkin.data.table import Table
from nearkin.encoding.supervision import Supervision
from nearkin.encoding.vectors import Encoding, fit_encoding
from nearkin.neighbors.vote import Weighting
from nearkin.search.choice import IndexChoice
from nearkin.search.metric import resolve_metric
from nearkin.store.labels import Labels
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.first_guess import FirstGuess, Link
from nearkin.tabular.prediction import Calibration, ClassEvidence, Predictor, Queries, Tally
from nearkin.tabular.stacking import GuessOptions, Sample, constant_guess, fit_first_guess

_FOLDS = 6
_FOLDS_OF_LARGE_TABLE = 4
_LARGE_TABLE = 15_000  # This counts rows times outputs.
_FEWEST_ROWS_TO_LEARN = 15
_FEWEST_ROWS_FOR_TREES = 500
_WIDE_TABLE = 100  # This counts features.
_MOST_OUTCOMES = 120_000  # The first guess learns from at most this many rows times outputs.
_MOST_SAMPLE_CELLS = 2**24
_MOST_OUTPUTS = 32
_MOST_CLASSES = 100
_MOST_STORED_GUESSES = 2**24  # This counts rows times outputs.

# A target is wild if it lies this many times as far from the median as all the ordinary ones do.
_WILD_GAP = 8.0
_FEWEST_ORDINARY_TARGETS = 20

_SHUFFLED_CELLS = 4000  # Columns' weights are measured by shuffling about this many cells in all.
_LEAST_WEIGHT = 0.03
_NEGLIGIBLE_WEIGHT = 0.1
_FEWEST_ROWS_TO_PRUNE = 20_000
_MOST_COORDINATES = 300

_MOST_TRIAL_ROWS = 3000
# After a first guess, the first k and weighting are kept unless others are better by this many standard errors.
_MARGIN = 1.0
_COUNTS_AFTER_GUESS = (200, 60, 20, 8)
_COUNTS = (1, 2, 3, 4, 6, 10, 15, 25, 40, 70, 120)
_WEIGHTINGS = ("triangular", "inverse_square")
_MOST_VARIANCE_SHARE = 0.4

# These are the usual sharpness, trust and log smoothing, and how strongly a calibration is drawn towards each.
_PRIOR_AFTER_GUESS = np.array([[1.0, 0.2, np.log(0.02)], [200.0, 25.0, 0.5]])
_PRIOR_OF_PLAIN_VOTE = np.array([[0.0, 1.0, np.log(0.02)], [8.0, 8.0, 0.2]])


@dataclass(frozen=True)
class FitOptions:
    """What the user has settled. ``None`` means that a setting is to be chosen.

    ``attribute_weights`` has the weights that are given, and the ``learned`` columns are to be learned beside them. Any
    other column has the weight 1. ``linear`` says whether a regressor's comparables are adjusted. Text and vectors are
    compared by their cosine alone if their weight is given, or with ``keep_terms``.
    """

    attribute_weights: Mapping[str, float] | None
    p: int | None
    linear: bool | None
    random_state: np.random.RandomState
    n_jobs: int | None
    learned: frozenset[str] = frozenset()
    trees: bool = False
    keep_terms: bool = False
    n_neighbors: int | None = None
    weights: str | None = None
    target_scale: str = "auto"
    monotonic: Mapping[str, int] = field(default_factory=dict)
    time_column: str | None = None
    verbose: bool = False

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


@dataclass(frozen=True)
class TrainingRows:
    """The rows' targets, which are numbers or positions among the classes, and their weights, whose mean is one.

    Rows of one of the ``groups`` must not vouch for each other, so they lie in one of the ``folds``. The groups join
    copies with the user's groups, and without either each row is its own. ``shuffled`` lists the rows to learn from
    in random order. It omits the wild ones.
    """

    targets: AnyArray
    weights: FloatArray
    exposure: FloatArray | None
    groups: IntArray
    folds: IntArray
    shuffled: IntArray
    is_wild: BoolArray

    @classmethod
    def of(cls, table: Table, kinds: Mapping[str, str], columns: Mapping[str, AnyArray], options: FitOptions) -> Self:
        """From a clean table, with its rows' "targets" and any "weights", "groups" and "exposure"."""
        targets, exposure = columns["targets"], columns.get("exposure")
        used = replace(
            table, columns={name: each for name, each in table.columns.items() if name not in options.unused}
        )
        groups = leave_out_groups(table_codes(used, kinds), targets, columns.get("groups"))
        if groups is not None and not groups.any() and "groups" in columns:
            raise ValueError("All rows are in one group, or are copies of its rows, so none can be left out.")
        if groups is None or not groups.any():
            groups = np.arange(table.rows)

        has_classes = targets.dtype.kind != "f"
        is_wild = np.zeros(table.rows, bool)
        if not has_classes:
            for output in targets.reshape(table.rows, -1).T:
                # A large count is not wild if its exposure is large, nor is a high rate if its exposure is tiny.
                is_wild |= _is_wild(output) if exposure is None else _is_wild(output) & _is_wild(output / exposure)
        weights = columns.get("weights", np.ones(table.rows))
        weights = weights / weights.max()
        count = _FOLDS if table.rows * _output_count(targets) <= _LARGE_TABLE else _FOLDS_OF_LARGE_TABLE
        folds = fold_labels(groups, count, options.random_state, targets if has_classes else None)
        shuffled = options.random_state.permutation(np.flatnonzero(~is_wild))
        return cls(targets, weights / weights.mean(), exposure, groups, folds, shuffled, is_wild)

    @property
    def has_classes(self) -> bool:
        return self.targets.dtype.kind != "f"

    @property
    def is_grouped(self) -> bool:
        return bool(self.groups.max() + 1 < len(self.groups))

    def target_columns(self, rows: IntArray) -> FloatArray:
        """These rows' targets, with a column for each output or an indicator for each class."""
        if self.has_classes:
            return (self.targets[rows, None] == np.arange(self.targets.max() + 1)).astype(np.float64)
        return self.targets[rows].reshape(len(rows), -1)

    def supervision(self, n_jobs: int | None) -> Supervision:
        rows = len(self.targets)
        if self.has_classes:
            targets = sparse.csr_array((np.ones(rows), self.targets, np.arange(rows + 1)))
        else:
            rates = self.targets if self.exposure is None else self.targets / self.exposure
            targets = np.column_stack([_robust_scores(output) for output in rates.reshape(rows, -1).T])
        return Supervision(targets, self.weights, self.groups, self.folds, n_jobs)


class Trained(NamedTuple):
    """A predictor and its store. In ``grouped_store``, leaving out a row leaves out its copies and its group too.

    A query's error is expected to be ``error_ratio`` times as large as that of a stored row which is left out.
    """

    predictor: Predictor
    store: Store
    grouped_store: Store
    wild_rows: IntArray
    error_ratio: float
    notes: tuple[str, ...]


class WeightedEncoding(NamedTuple):
    """An encoding under learned or given weights, how much each column matters, and the guess that told."""

    encoding: Encoding
    importances: dict[str, float]
    first_guess: FirstGuess | None


def train(
    table: Table,
    types: ColumnTypes,
    columns: Mapping[str, AnyArray],
    labels: tuple[Labels, ...],
    options: FitOptions,
    choice: IndexChoice,
) -> Trained:
    """Learn from a clean table. ``columns`` are the rest of the store's columns, and hold the "targets"."""
    report = _reporter(options.verbose)
    class_codes: IntArray = np.empty(0, np.int64)
    targets = columns["targets"]
    if labels:
        class_codes = np.array([code for code in labels[0].codes_in_use if labels[0].counts[code]])
        positions = np.zeros(len(labels[0].values), np.int64)
        positions[class_codes] = np.arange(len(class_codes))
        targets = positions[targets]
    rows = TrainingRows.of(table, types.kinds, {**columns, "targets": targets}, options)
    if rows.exposure is not None or options.target_scale == "log":
        options = _for_amounts(targets, options)

    # A classifier whose weights are given is a plain vote, since a guess would overrule them.
    is_adjusted = not options.has_given_weights if labels else options.linear is not False
    encoding, importances, first_guess = weigh_columns(table, types, rows, options, is_adjusted, report)
    if first_guess is None or not is_adjusted:
        exposure = np.ones(table.rows) if rows.exposure is None else rows.exposure
        first_guess = constant_guess(targets, exposure) if options.target_scale == "log" else None
    predictor = Predictor(
        encoding=encoding,
        first_guess=first_guess,
        k=options.n_neighbors or 1,
        weights=options.weights or "uniform",
        calibration=Calibration(),
        class_codes=class_codes,
        importances=importances,
        has_wild_rows=bool(rows.is_wild.any()),
    )

    report("scoring and indexing the rows")
    points, further = predictor.stored(table, columns, options.n_jobs)
    further["folds"] = rows.folds.astype(np.int8)
    if predictor.has_wild_rows:
        further["is_wild"] = rows.is_wild
    store: Store = Store(Batch(points, {**columns, **further}, labels), resolve_metric("minkowski", encoding.p), choice)
    grouped = store.with_columns(groups=rows.groups) if rows.is_grouped else store
    wild_rows = np.flatnonzero(rows.is_wild)
    if table.rows < 2:
        return Trained(predictor, store, grouped, wild_rows, 1.0, ())

    report("choosing the comparables")
    predictor, error_ratio = _choose_vote(predictor, table, rows, store, grouped, options)
    notes = tuple(near_copy_notes(grouped, options.n_jobs))
    report(f"chose {predictor.k} comparables")
    return Trained(predictor, store, grouped, wild_rows, error_ratio, notes)


def weigh_columns(
    table: Table,
    types: ColumnTypes,
    rows: TrainingRows | None,
    options: FitOptions,
    needs_guess: bool = False,
    report: Callable[[str], None] = lambda step: None,
) -> WeightedEncoding:
    """Fix the columns' scales and, if the ``rows`` have targets, learn the weights that are not given."""
    report(f"encoding {table.rows:,} rows")
    supervision = None if rows is None else rows.supervision(options.n_jobs)

    def fit_scales(by_cosine: Collection[str]) -> Encoding:
        unused, isolated = options.unused, options.monotonic
        fitted = fit_encoding(table, types, supervision, by_cosine=by_cosine, unused=unused, isolated=isolated)
        return replace(fitted, p=options.p or 2)

    encoding = fit_scales({name for name in table.columns if options.given_weight(name) is not None})
    has_cosines = any(encoding.codings[at].kind in ("text", "vector") for at in encoding.used)
    if has_cosines and options.p == 1:
        raise ValueError("Text and vectors are compared by cosine, which needs metric='euclidean' or 'auto'.")

    given = [[options.given_weight(name) for name in coding.columns] for coding in encoding.codings]
    is_learned = np.array([all(each is None for each in its) for its in given], bool)
    weights = np.array([np.mean([1.0 if each is None else each for each in its]) for its in given])
    first_guess = None
    if rows is not None and (needs_guess or np.count_nonzero(is_learned) > 1) and _can_learn(encoding, rows):
        sample = _sample(table, encoding, rows, options)
        first_guess = fit_first_guess(sample, encoding.feature_layout, _guess_options(encoding, rows, options, report))
        weights[is_learned] = _sensitivities(first_guess, sample, encoding, options.n_jobs)[is_learned]
    importances = {
        name: float(weight) for coding, weight in zip(encoding.codings, weights, strict=True) for name in coding.columns
    }

    if first_guess is not None:
        weights[is_learned] = np.maximum(weights[is_learned], _LEAST_WEIGHT)
        weights[is_learned & _is_negligible(encoding, weights, table.rows)] = 0
    # The answer is monotone in a column only if that column has no say in the choice of comparables.
    weights[[coding.columns[0] in options.monotonic for coding in encoding.codings]] = 0
    if has_cosines and options.keep_terms:  # Their effects were needed only to learn their weights.
        encoding = fit_scales(table.columns)
    return WeightedEncoding(encoding.weighted(weights), importances, first_guess)


def _reporter(verbose: bool) -> Callable[[str], None]:
    """A function that logs each step of a fit, and with ``verbose`` also prints it."""
    start = time.perf_counter()

    def report(step: str) -> None:
        logging.getLogger("nearkin").info(step)
        if verbose:
            sys.stderr.write(f"[nearkin, {time.perf_counter() - start:.1f} s] {step}\n")
            sys.stderr.flush()

    return report


def _is_wild(targets: FloatArray) -> BoolArray:
    """The few targets that lie beyond a wide gap, as a mistyped one does. A long tail has no such gap."""
    distances = np.abs(targets / 2 - np.median(targets / 2))  # Halves cannot overflow.
    farthest = np.sort(distances[distances > 0])[::-1]
    most = min(max(2, len(farthest) // 200), len(farthest) - _FEWEST_ORDINARY_TARGETS)
    gaps = np.flatnonzero(farthest[: max(0, most)] / _WILD_GAP > farthest[1 : max(0, most) + 1])
    return distances >= farthest[gaps[-1]] if len(gaps) else np.zeros(len(targets), bool)


def _robust_scores(targets: FloatArray) -> FloatArray:
    """Targets in standard deviations of their body, and within five of them, so that no tail sets the scale."""
    targets = targets / (np.abs(targets).max() or 1.0)
    low, high = np.quantile(targets, [0.02, 0.98])
    body = np.clip(targets, low, high) if low < high else targets
    return np.clip((targets - body.mean()) / (body.std() or 1.0), -5, 5)


def _for_amounts(targets: FloatArray, options: FitOptions) -> FitOptions:
    """The options for a model that adjusts by ratios, as it must where there is an exposure."""
    if options.target_scale == "linear":
        raise ValueError("exposure scales the target by a ratio, so it needs target_scale='log' or 'auto'.")
    if targets.ndim > 1:
        raise ValueError(f"target_scale='log' and exposure take one target column; got {targets.shape[1]}.")
    if targets.min() < 0:
        raise ValueError(f"target_scale='log' and exposure need targets that are not negative; got {targets.min():g}.")
    return replace(options, target_scale="log")


def _output_count(targets: AnyArray) -> int:
    """The number of scores that a guess needs for each row. One serves two classes."""
    if targets.dtype.kind == "f":
        return int(np.prod(targets.shape[1:]))
    classes = int(targets.max()) + 1
    return classes if classes > 2 else 1


def _can_learn(encoding: Encoding, rows: TrainingRows) -> bool:
    outputs, targets = _output_count(rows.targets), rows.targets[rows.shuffled]
    return bool(
        len(encoding.feature_layout.levels)
        and len(targets) >= _FEWEST_ROWS_TO_LEARN
        and (targets != targets[0]).any()
        and len(np.unique(rows.folds[rows.shuffled])) == rows.folds.max() + 1 > 1
        and outputs <= (_MOST_CLASSES if rows.has_classes else _MOST_OUTPUTS)
        and outputs * len(targets) <= _MOST_STORED_GUESSES
    )


def _sample(table: Table, encoding: Encoding, rows: TrainingRows, options: FitOptions) -> Sample:
    outputs, width = min(_output_count(rows.targets), 4), len(encoding.feature_layout.levels)
    size = max(_FEWEST_ROWS_FOR_TREES, min(_MOST_OUTCOMES // outputs, _MOST_SAMPLE_CELLS // width))
    # Groups can make a fold very small, and each fold needs a row even in the first few of the sample.
    _, first_of_fold = np.unique(rows.folds[rows.shuffled], return_index=True)
    drawn = np.append(rows.shuffled[first_of_fold], np.delete(rows.shuffled, first_of_fold)[:size])
    cells = table.take(drawn)
    has_trend = options.time_column is not None and options.time_column not in options.unused
    return Sample(
        features=encoding.features(cells),
        targets=rows.target_columns(drawn),
        has_classes=rows.has_classes,
        weights=np.maximum(rows.weights[drawn] / rows.weights[drawn].mean(), 1e-12),
        exposure=np.ones(len(drawn)) if rows.exposure is None else rows.exposure[drawn],
        groups=options.random_state.permutation(rows.groups.max() + 1)[rows.groups[drawn]],
        folds=rows.folds[drawn],
        seconds=cells.columns[str(options.time_column)].seconds() if has_trend else None,
    )


def _guess_options(
    encoding: Encoding, rows: TrainingRows, options: FitOptions, report: Callable[[str], None]
) -> GuessOptions:
    attributes = encoding.feature_layout.attributes
    signs = np.zeros(len(attributes), np.int64)
    time_attribute = None
    for at in encoding.used:
        name = encoding.codings[at].columns[0]
        if name in options.monotonic:  # A number's first feature is its value.
            signs[np.searchsorted(attributes, at)] = options.monotonic[name]
        if name == options.time_column:
            time_attribute = at
    # Even on few rows, trees find the useful columns of a wide table, and bend where a monotone slope cannot.
    is_worth_trees = len(rows.shuffled) >= _FEWEST_ROWS_FOR_TREES or len(attributes) > _WIDE_TABLE or signs.any()
    has_trees = options.trees and is_worth_trees and not options.has_given_weights
    seed = options.random_state.randint(2**30)
    return GuessOptions(options.target_scale, bool(has_trees), signs, time_attribute, seed, options.n_jobs, report)


def _sensitivities(first_guess: FirstGuess, sample: Sample, encoding: Encoding, n_jobs: int | None) -> FloatArray:
    """How far the guess moves when each attribute is shuffled among the rows, as a share of the largest such move.

    An attribute that gives the guess no feature gets 1, since nothing is known against it.
    """
    attributes = encoding.feature_layout.attributes
    read = np.unique(attributes[first_guess.used_features()])
    count = min(len(sample.features), int(np.clip(_SHUFFLED_CELLS // max(1, len(read)), 30, 400)))
    # The first block of rows stays as it is. The rows are in random order, so a shift by one row is a shuffle.
    features = np.tile(sample.features[:count], (1 + len(read), 1, 1))
    seconds = None if sample.seconds is None else np.tile(sample.seconds[:count], (1 + len(read), 1))
    for block, attribute in enumerate(read, 1):
        features[block][:, attributes == attribute] = np.roll(features[block][:, attributes == attribute], 1, axis=0)
        if seconds is not None and first_guess.trend is not None and attribute == first_guess.trend.attribute:
            seconds[block] = np.roll(seconds[block], 1)
    seconds = None if seconds is None else seconds.ravel()
    scores = first_guess.scores(features.reshape(-1, len(attributes)), seconds, n_jobs)
    scores = scores.mean(axis=1).reshape(1 + len(read), -1)
    moves = np.zeros(len(encoding.codings))
    moves[read] = np.sqrt(((scores[1:] - scores[0]) ** 2).mean(axis=1))
    moves = moves / moves.max() if moves.any() else np.ones(len(moves))
    return np.where(np.isin(np.arange(len(moves)), attributes), moves, 1.0)


def _is_negligible(encoding: Encoding, weights: FloatArray, rows: int) -> BoolArray:
    """The numbers and categories that would slow the search more than they help it. They still count in the guess."""
    is_plain = np.array([coding.kind not in ("text", "vector") for coding in encoding.codings])
    widths = is_plain * np.bincount(encoding.attributes[encoding.owners], minlength=len(weights))
    order = np.argsort(-weights, kind="stable")
    is_beyond_limit = np.empty(len(weights), bool)
    is_beyond_limit[order] = np.cumsum(widths[order]) > _MOST_COORDINATES
    is_weak = (weights < _NEGLIGIBLE_WEIGHT) & (rows >= _FEWEST_ROWS_TO_PRUNE)
    return is_plain & (is_beyond_limit | is_weak)


def _choose_vote(
    predictor: Predictor, table: Table, rows: TrainingRows, store: Store, grouped: Store, options: FitOptions
) -> tuple[Predictor, float]:
    """The predictor with the k, the weighting and the calibration that suit held-out rows best, and its error ratio."""
    tried = rows.shuffled[:_MOST_TRIAL_ROWS]
    truths, weights = rows.targets[tried], rows.weights[tried]
    exposure = None if rows.exposure is None else rows.exposure[tried]
    queries = predictor.encode(table.take(tried), exposure, rows.folds[tried], options.n_jobs)
    settings = _vote_settings(predictor, len(store), options)
    weightings = [Weighting(name, k) for k, name in settings]

    def tally(voters: Store) -> list[Tally]:
        return predictor.tallies(
            Lookup(voters, queries.points, n_jobs=options.n_jobs, left_out=tried), queries, weightings
        )

    def losses(candidate: Predictor, its_tally: Tally) -> FloatArray:
        estimates = candidate.conclude(store, queries, its_tally)
        if rows.has_classes:
            return weights * log_losses(store.classes_of(tried), estimates)
        return weights * (
            squared_losses(truths, estimates) if exposure is None else poisson_deviances(truths, estimates)
        )

    tallies = tally(grouped)
    candidates = [replace(predictor, k=k, weights=name) for k, name in settings]
    if rows.has_classes:
        for at, its_tally in enumerate(tallies):
            _, evidence = predictor.class_evidence(store.labels[0], queries, its_tally)
            calibration = _fit_calibration(evidence, truths, weights, predictor.is_adjusted)
            candidates[at] = replace(candidates[at], calibration=calibration)
    all_losses = np.array(list(map(losses, candidates, tallies)))
    if grouped is not store and len(candidates) > 1:
        # Where stored rows have copies, so may queries. A weighting is then also judged by what it makes of a copy.
        all_losses += np.array(list(map(losses, candidates, tally(store))))
    best = int(all_losses.mean(axis=1).argmin())
    if not is_lower(all_losses[best], all_losses[0], _MARGIN if predictor.is_adjusted else 0.0):
        best = 0

    if rows.has_classes or predictor.first_guess is None:
        return candidates[best], 1.0
    errors = (candidates[best].conclude(store, queries, tallies[best]) - truths).reshape(len(tried), -1)
    guesses = store.take("guesses", tried)
    return candidates[best], _error_ratio(predictor.first_guess.link, guesses, queries, errors)


def _vote_settings(predictor: Predictor, rows: int, options: FitOptions) -> list[tuple[int, str]]:
    """The pairs of a k and a weighting to try, beginning with the usual one."""
    usual_counts = _COUNTS_AFTER_GUESS if predictor.is_adjusted else _COUNTS
    # A kernel's bandwidth is the distance to row k + 1, and the query's own row is left out.
    counts = [options.n_neighbors] if options.n_neighbors else [min(k, max(1, rows - 2)) for k in usual_counts]
    names = [options.weights] if options.weights else _WEIGHTINGS
    return list(dict.fromkeys((k, name) for name in names for k in counts))


def _error_ratio(link: Link, guesses: AnyArray, queries: Queries, errors: FloatArray) -> float:
    """The mean of the folds' models has the squared error of one of them, less the variance among them."""
    rows, folds, outputs = guesses.shape
    if folds < 3:
        return 1.0
    # The model that never saw a row differs from the others for that reason alone, so it is left out.
    others = guesses[np.arange(folds) != queries.folds[:, None]].astype(np.float64)
    variances = link.inverse(others).reshape(rows, folds - 1, outputs).var(axis=1, ddof=1)
    squares = (errors / queries.exposure[:, None] / link.unit) ** 2
    return float(np.sqrt(1 - min(variances.mean() / (squares.mean() or 1.0), _MOST_VARIANCE_SHARE)))


def _fit_calibration(evidence: ClassEvidence, truths: IntArray, weights: FloatArray, is_adjusted: bool) -> Calibration:
    """The calibration under which the held-out rows' classes are likeliest, drawn gently towards a usual one."""
    rows, classes = evidence.observed.shape
    if classes < 2:
        return Calibration()
    # As in Platt scaling, a spotless record on n rows still leaves a doubt of about 1/n.
    doubt = 0.5 / (rows + 1)
    wanted = np.full((rows, classes), doubt / classes)
    wanted[np.arange(rows), truths] += 1 - doubt
    weights = weights[:, None] / weights.mean()
    usual, pulls = _PRIOR_AFTER_GUESS if is_adjusted else _PRIOR_OF_PLAIN_VOTE

    def loss_and_gradient(parameters: FloatArray) -> tuple[float, FloatArray]:
        sharpness, trust, smoothing = parameters[0], parameters[1], np.exp(parameters[2])
        log_probabilities = special.log_softmax(Calibration(sharpness, trust, smoothing).logits(evidence), axis=1)
        errors = weights * (np.exp(log_probabilities) - wanted)
        added = smoothing / classes
        observed, expected = evidence.observed + added, evidence.expected + added
        by_sharpness = errors * evidence.log_guesses
        by_trust = errors * (1 - evidence.surprise) * np.log(observed / expected)
        by_smoothing = errors * (trust + evidence.surprise * (1 - trust)) * added * (1 / observed - 1 / expected)
        loss = pulls @ (parameters - usual) ** 2 / 2 - (weights * wanted * log_probabilities).sum()
        return loss, pulls * (parameters - usual) + [by_sharpness.sum(), by_trust.sum(), by_smoothing.sum()]

    # The vote always keeps some say, so that adding and removing rows changes the answers.
    bounds = [(0.05, 5), (0.05, 20), (-10, 0)] if is_adjusted else [(-5, 5), (0.05, 20), (-10, 4)]
    best = optimize.minimize(loss_and_gradient, usual, jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-6).x
    return Calibration(float(best[0]), float(best[1]), float(np.exp(best[2])))
