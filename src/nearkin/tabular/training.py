"""Fit a table model, from a clean table and its targets to a store of rows and all that is learned about them.

The steps are in ``train``: deal the rows into folds, fix the columns' scales, fit the first guess, weigh each column by
how far it moves that guess, choose the number and the weighting of the comparables, and record the held-out errors.
"""

import logging
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.base.copies import fixed_sample, leave_out_groups, near_copy_notes, table_codes
from nearkin.base.held_out import fold_labels, is_lower, log_losses, poisson_deviances, squared_losses
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Schema
from nearkin.data.table import Table
from nearkin.encoding.coding import Supervision
from nearkin.encoding.vectors import Encoding, fit_encoding
from nearkin.neighbors.conformal import MOST_RECORDED, Record
from nearkin.neighbors.vote import Weighting
from nearkin.search.choice import IndexChoice
from nearkin.store.labels import Labels
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store
from nearkin.tabular.first_guess import FirstGuess, Link
from nearkin.tabular.prediction import Calibration, Predictor, Queries, Tally
from nearkin.tabular.stacking import GuessOptions, Sample, constant_guess, fit_first_guess, permutation_importances
from nearkin.tabular.state import TableState, TableStore, table_store
from nearkin.tabular.validation import FitOptions, leaking_columns, wild_targets

# Small tables get more folds, so that each fold's model sees most of their rows. The sizes count rows times outputs.
_FOLDS_OF_SMALL_TABLE = 6
_FOLDS_OF_MEDIUM_TABLE = 4
_LARGEST_SMALL_TABLE = 15_000
_MOST_OUTCOMES_OF_FOLD = 90_000  # A table with twice as many needs only two folds.
_MOST_COUNTED_OUTPUTS = 4

_FEWEST_ROWS_TO_LEARN = 15
_FEWEST_ROWS_FOR_TREES = 500
_WIDE_TABLE = 100  # This counts features.
_MOST_LEARNED_CELLS = 2**24
_MOST_SAMPLE_CELLS = 2**26
_MOST_OUTPUTS = 32
_MOST_CLASSES = 100
_MOST_STORED_GUESSES = 2**24  # This counts rows times outputs.

# Every column keeps a small weight in the distance, except that a large table drops those of negligible weight.
_LEAST_WEIGHT = 0.03
_NEGLIGIBLE_WEIGHT = 0.1
_FEWEST_ROWS_TO_PRUNE = 20_000
_MOST_COORDINATES = 300

_FEWEST_TRIAL_ROWS = 1000
_MOST_TRIAL_ROWS = 3000
_MOST_TRIAL_VOTES = 2_000_000  # This counts held-out rows times their comparables.
# After a first guess, the first k and weighting are kept unless others are better by this many standard errors.
_MARGIN = 1.0
_COUNTS_FOR_NUMBERS = (200, 60, 20, 8)
_COUNTS_FOR_CLASSES = (100, 25, 8)  # The calibration damps the noise of a vote among classes, so fewer rows will do.
_COUNTS_OF_PLAIN_VOTE = (1, 2, 3, 4, 6, 10, 15, 25, 40, 70, 120)
_WEIGHTINGS = ("triangular", "inverse_square")
_MOST_VARIANCE_SHARE = 0.4  # Averaging the folds' models is credited with at most this share of the squared error.
# A ratio rests on the comparables whose amount is not zero. If fewer than this share are, it takes more comparables.
_USUAL_NONZERO_SHARE = 0.25
_LEAST_NONZERO_SHARE = 0.025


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
        unused = set(options.unused)
        used = {name: column for name, column in table.columns.items() if name not in unused}
        groups = leave_out_groups(table_codes(Table(used, table.rows), kinds), targets, columns.get("groups"))
        if groups is not None and not groups.any() and "groups" in columns:
            raise ValueError("All rows are in one group, or are copies of its rows, so none can be left out.")
        if groups is None or not groups.any():
            groups = np.arange(table.rows)

        has_classes = targets.dtype.kind != "f"
        is_wild = np.zeros(table.rows, bool) if has_classes else wild_targets(targets, exposure)
        weights = columns.get("weights", np.ones(table.rows))
        weights = weights / weights.max()
        count = options.n_folds or _fold_count(table.rows, _output_count(targets))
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


class WeightedEncoding(NamedTuple):
    """An encoding under learned or given weights, how much each column matters, and the guess that told.

    ``features`` are what that guess sees of the table. Without a guess, they have no columns.
    """

    encoding: Encoding
    importances: dict[str, float]
    first_guess: FirstGuess | None
    features: AnyArray


def train(
    table: Table,
    schema: Schema,
    types: ColumnTypes,
    columns: Mapping[str, AnyArray],
    labels: tuple[Labels, ...],
    options: FitOptions,
) -> TableStore:
    """Learn from a clean table. ``columns`` are the rest of the store's columns, and hold the "targets"."""
    targets, class_codes = columns["targets"], np.empty(0, np.int64)
    if labels:
        columns, labels = _recoded(columns, labels[0])
        targets, class_codes = labels[0].class_of_code[columns["targets"]], np.array(labels[0].codes_in_use)
    elif "exposure" in columns or options.target_scale == "log":
        options = _for_amounts(targets, options)
    rows = TrainingRows.of(table, types.kinds, {**columns, "targets": targets}, options)

    # A classifier whose weights are given is a plain vote, since a guess would overrule them.
    is_adjusted = not options.has_given_weights if labels else options.adjusts
    encoding, importances, first_guess, features = weigh_columns(table, types, rows, options, is_adjusted)
    if first_guess is None or not is_adjusted:
        exposure = np.ones(table.rows) if rows.exposure is None else rows.exposure
        first_guess = constant_guess(targets, exposure) if options.target_scale == "log" else None

    options.report("scoring and indexing the rows")
    predictor = Predictor(
        encoding=encoding,
        first_guess=None if first_guess is None else first_guess.recounted(features),
        k=options.n_neighbors or 1,
        weights=options.weights or "uniform",
        calibration=Calibration(),
        class_codes=class_codes,
        importances=importances,
        has_wild_rows=bool(rows.is_wild.any()),
    )
    further = predictor.further_columns(table, features, columns, options.n_jobs)
    del features  # A large table needs their memory for its points.
    further["folds"] = rows.folds.astype(np.int8)
    if predictor.has_wild_rows:
        further["is_wild"] = rows.is_wild
    empty = Record.empty(targets.shape[1:])
    state = TableState(schema, predictor, table.rows, empty, empty, empty, options.time_column)
    choice = IndexChoice(options.algorithm)
    store = table_store(encoding.points(table), table, {**columns, **further}, labels, state, choice)
    if table.rows < 2:
        return store

    options.report("choosing the comparables")
    # In this store, leaving out a row leaves out its copies and its group too.
    grouped = store.with_columns(groups=rows.groups) if rows.is_grouped else store
    predictor = _choose_vote(predictor, table, rows, store, grouped, options)
    predictor = replace(predictor, class_weight=options.class_weight)
    options.report(f"measuring the errors with {predictor.k} comparables")
    state = replace(
        state,
        predictor=predictor,
        record=_record(predictor, table, rows, grouped, options.n_jobs),
        notes=tuple(near_copy_notes(grouped, options.n_jobs)),
        leaking_columns=tuple(leaking_columns(table, predictor.columns_by_importance, targets, rows.groups)),
    )
    return store.replace(learned=state)


def weigh_columns(
    table: Table, types: ColumnTypes, rows: TrainingRows | None, options: FitOptions, needs_guess: bool = False
) -> WeightedEncoding:
    """Fix the columns' scales and, if the ``rows`` have targets, learn the weights that are not given."""
    options.report(f"encoding {table.rows:,} rows")
    supervision = None if rows is None else rows.supervision(options.n_jobs)

    def fit_scales(by_cosine: Collection[str]) -> Encoding:
        unused, isolated = options.unused, options.monotonic
        fitted = fit_encoding(table, types, supervision, by_cosine=by_cosine, unused=unused, isolated=isolated)
        return replace(fitted, p=options.p)

    encoding = fit_scales({name for name in table.columns if options.given_weight(name) is not None})
    has_cosines = any(encoding.codings[at].kind in ("text", "vector") for at in encoding.used)
    if has_cosines and options.p == 1:
        raise ValueError("Text and vectors are compared by cosine, which needs metric='euclidean' or 'auto'.")

    weights, is_learned = np.ones(len(encoding.codings)), np.zeros(len(encoding.codings), bool)
    for at, coding in enumerate(encoding.codings):
        given = [options.given_weight(name) for name in coding.columns]
        is_learned[at] = all(weight is None for weight in given)
        weights[at] = np.mean([1.0 if weight is None else weight for weight in given])
    first_guess, features = None, np.empty((table.rows, 0), np.float32)
    if rows is not None and (needs_guess or np.count_nonzero(is_learned) > 1) and _can_learn(encoding, rows):
        features = encoding.features(table)
        sample = _sample(table, features, rows, options)
        first_guess = fit_first_guess(sample, encoding.feature_layout, _guess_options(encoding, rows, options))
        # An attribute that gives the guess no feature keeps the weight 1, since nothing is known against it.
        for at, move in permutation_importances(first_guess, sample, encoding.feature_layout, options.n_jobs).items():
            if is_learned[at]:
                weights[at] = move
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
    return WeightedEncoding(encoding.weighted(weights), importances, first_guess, features)


def progress_reporter(verbose: bool) -> Callable[[str], None]:
    """A function that logs each step of a fit, and with ``verbose`` also prints it."""
    start = time.perf_counter()

    def report(step: str) -> None:
        logging.getLogger("nearkin").info(step)
        if verbose:
            sys.stderr.write(f"[nearkin, {time.perf_counter() - start:.1f} s] {step}\n")
            sys.stderr.flush()

    return report


def _robust_scores(targets: FloatArray) -> FloatArray:
    """Targets in standard deviations of their body, and within five of them, so that no tail sets the scale."""
    targets = targets / (np.abs(targets).max() or 1.0)
    low, high = np.quantile(targets, [0.02, 0.98])
    body = np.clip(targets, low, high) if low < high else targets
    return np.clip((targets - body.mean()) / (body.std() or 1.0), -5, 5)


def _recoded(columns: Mapping[str, AnyArray], labels: Labels) -> tuple[dict[str, AnyArray], tuple[Labels]]:
    """The rows with their classes coded as a first fit on these rows alone would code them."""
    given = labels.values[columns["targets"]]
    codes, fresh = Labels.none(given).with_rows(given)
    return {**columns, "targets": codes}, (fresh,)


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


def _fold_count(rows: int, outputs: int) -> int:
    if rows * outputs <= _LARGEST_SMALL_TABLE:
        return _FOLDS_OF_SMALL_TABLE
    return _FOLDS_OF_MEDIUM_TABLE if rows < 2 * _most_rows_of_fold(outputs) else 2


def _most_rows_of_fold(outputs: int) -> int:
    """How many rows one fold's model may learn from."""
    return _MOST_OUTCOMES_OF_FOLD // min(outputs, _MOST_COUNTED_OUTPUTS)


def _can_learn(encoding: Encoding, rows: TrainingRows) -> bool:
    outputs, targets = _output_count(rows.targets), rows.targets[rows.shuffled]
    return bool(
        len(encoding.feature_layout.levels)
        and len(targets) >= _FEWEST_ROWS_TO_LEARN
        and (targets != targets[0]).any()
        and len(np.unique(rows.folds[rows.shuffled])) == rows.folds.max() + 1  # Every fold has a row.
        and rows.folds.max() > 0
        and outputs <= (_MOST_CLASSES if rows.has_classes else _MOST_OUTPUTS)
        and outputs * len(targets) <= _MOST_STORED_GUESSES
    )


def _sample(table: Table, features: AnyArray, rows: TrainingRows, options: FitOptions) -> Sample:
    """The rows that the first guess is made from. A large table gives only as many as time and memory allow."""
    folds, width = int(rows.folds.max()) + 1, features.shape[1]
    learned = _most_rows_of_fold(_output_count(rows.targets)) * folds // (folds - 1)
    learned = max(_FEWEST_ROWS_FOR_TREES, min(learned, _MOST_LEARNED_CELLS // width))
    # Groups can make a fold very small, and each fold needs a row even in the first few of the sample.
    _, first_of_fold = np.unique(rows.folds[rows.shuffled], return_index=True)
    drawn = np.append(rows.shuffled[first_of_fold], np.delete(rows.shuffled, first_of_fold))
    drawn = drawn[: max(learned, _MOST_SAMPLE_CELLS // (width + _output_count(rows.targets)))]
    return Sample(
        features=features[drawn],
        targets=rows.target_columns(drawn),
        has_classes=rows.has_classes,
        weights=np.maximum(rows.weights[drawn] / rows.weights[drawn].mean(), 1e-12),
        exposure=np.ones(len(drawn)) if rows.exposure is None else rows.exposure[drawn],
        groups=options.random_state.permutation(rows.groups.max() + 1)[rows.groups[drawn]],
        folds=rows.folds[drawn],
        seconds=None if options.time_column is None else table.columns[options.time_column].seconds()[drawn],
        learned_rows=learned,
    )


def _guess_options(encoding: Encoding, rows: TrainingRows, options: FitOptions) -> GuessOptions:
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
    return GuessOptions(
        options.target_scale, bool(has_trees), signs, time_attribute, seed, options.n_jobs, options.report
    )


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
) -> Predictor:
    """The predictor with the k, the weighting and the calibration that suit held-out rows best."""
    settings = _vote_settings(predictor, rows, options)
    weightings = [Weighting(name, k) for k, name in settings]
    tried = rows.shuffled[: _trial_size(_MOST_TRIAL_ROWS, max(k for k, _ in settings))]
    truths, weights = rows.targets[tried], rows.weights[tried]
    queries = _left_out(predictor, table, rows, tried, options.n_jobs)

    def tallies_among(voters: Store) -> list[Tally]:
        lookup = Lookup(voters, queries.points, n_jobs=options.n_jobs, left_out=tried)
        return predictor.tallies(lookup, queries, weightings)

    def losses(candidate: Predictor, tally: Tally) -> FloatArray:
        estimates = candidate.conclude(store, queries, tally)
        if rows.has_classes:
            return weights * log_losses(truths, estimates)
        if rows.exposure is not None:
            return weights * poisson_deviances(truths, estimates)
        return weights * squared_losses(truths, estimates)

    tallies = tallies_among(grouped)
    candidates = [replace(predictor, k=k, weights=name) for k, name in settings]
    if rows.has_classes:
        for at, tally in enumerate(tallies):
            _, evidence = predictor.class_evidence(store.labels[0], queries, tally)
            calibration = Calibration.fit(evidence, truths, weights, predictor.is_adjusted)
            candidates[at] = replace(candidates[at], calibration=calibration)
    all_losses = np.array(list(map(losses, candidates, tallies)))
    if grouped is not store and len(candidates) > 1:
        # Where stored rows have copies, so may queries. A weighting is then also judged by what it makes of a copy.
        all_losses += np.array(list(map(losses, candidates, tallies_among(store))))
    best = int(all_losses.mean(axis=1).argmin())
    is_better = is_lower(all_losses[best], all_losses[0], _MARGIN if predictor.is_adjusted else 0.0)
    return candidates[best if is_better else 0]


def _vote_settings(predictor: Predictor, rows: TrainingRows, options: FitOptions) -> list[tuple[int, str]]:
    """The pairs of a k and a weighting to try, beginning with the usual one."""
    counts = np.array(_COUNTS_OF_PLAIN_VOTE)
    if predictor.is_adjusted:
        counts = np.array(_COUNTS_FOR_CLASSES if rows.has_classes else _COUNTS_FOR_NUMBERS)
    if predictor.target_scale == "log":
        nonzero_share = np.clip(np.mean(rows.targets > 0), _LEAST_NONZERO_SHARE, _USUAL_NONZERO_SHARE)
        counts = np.round(counts * _USUAL_NONZERO_SHARE / nonzero_share).astype(np.int64)
    # A kernel's bandwidth is the distance to row k + 1, and the query's own row is left out.
    counts = np.minimum(counts, max(1, len(rows.targets) - 2))
    ks = [options.n_neighbors] if options.n_neighbors else counts.tolist()
    names = [options.weights] if options.weights else _WEIGHTINGS
    return list(dict.fromkeys((k, name) for name in names for k in ks))


def _trial_size(most: int, k: int) -> int:
    """How many held-out rows can be afforded, if each has k comparables."""
    return int(np.clip(_MOST_TRIAL_VOTES // k, _FEWEST_TRIAL_ROWS, most))


def _left_out(predictor: Predictor, table: Table, rows: TrainingRows, chosen: IntArray, n_jobs: int | None) -> Queries:
    """Some of the stored rows as queries, each with the guess of the model that never saw it."""
    exposure = None if rows.exposure is None else rows.exposure[chosen]
    return predictor.encode(table.take(chosen), exposure, rows.folds[chosen], n_jobs)


def _record(predictor: Predictor, table: Table, rows: TrainingRows, grouped: Store, n_jobs: int | None) -> Record:
    """How the rows fare when each is predicted without itself, which is what calibrates intervals and sets."""
    chosen = fixed_sample(table.rows, _trial_size(MOST_RECORDED, predictor.k))
    queries = _left_out(predictor, table, rows, chosen, n_jobs)
    evidence = predictor.evidence(Lookup(grouped, queries.points, n_jobs=n_jobs, left_out=chosen), queries)
    record = Record.of(chosen, evidence, rows.targets[chosen])
    if rows.has_classes or predictor.first_guess is None:
        return record
    is_ordinary = ~rows.is_wild[chosen]
    guesses = grouped.take("guesses", chosen[is_ordinary])
    ratio = _error_ratio(predictor.first_guess.link, guesses, queries.take(is_ordinary), record.outcomes[is_ordinary])
    return record._replace(outcomes=record.outcomes * ratio)


def _error_ratio(link: Link, guesses: AnyArray, queries: Queries, errors: FloatArray) -> float:
    """The ratio of a new query's error to that of a stored row that was left out.

    That row is scored by one fold's model, and a query by the mean of all. The mean has the squared error of one model,
    less the variance among them.
    """
    rows, folds, outputs = guesses.shape
    if folds < 3:
        return 1.0
    # The model that never saw a row differs from the others for that reason alone, so it is left out.
    others = guesses[np.arange(folds) != queries.folds[:, None]].astype(np.float64)
    variances = link.inverse(others).reshape(rows, folds - 1, outputs).var(axis=1, ddof=1)
    squares = (errors.reshape(rows, outputs) / queries.exposure[:, None] / link.unit) ** 2
    return float(np.sqrt(1 - min(variances.mean() / (squares.mean() or 1.0), _MOST_VARIANCE_SHARE)))
