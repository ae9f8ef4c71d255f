"""Choose the rows to hold out, fit a model to the others, and collect its answers for the held-out rows."""

import functools
import inspect
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.validation import has_fit_parameter

import nearkin
from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import RowError
from nearkin.base.held_out import Fold, log_losses, poisson_deviances, row_scores, squared_losses
from nearkin.base.validation import check_count
from nearkin.data.table import read_column, to_table
from nearkin.diagnostics._problem import Problem, fold_warnings_ignored
from nearkin.tabular.validation import time_column_of
from nearkin.tuning import parameter_of

NEIGHBOR_COUNTS = (1, 2, 3, 5, 8, 12, 20, 30, 50)
# With more independent rows than this, one fold holds out enough of them.
_MOST_ROWS_FOR_ALL_FOLDS = 5000
# Even then, all the folds are used if at most this many rows are outside the commonest class.
_MOST_RARE_ROWS_FOR_ALL_FOLDS = 1000
# A model's time column orders the rows only if this share of them has a date.
_DATED_SHARE = 0.9


@runtime_checkable
class Splitter(Protocol):
    """Any of scikit-learn's cross-validators."""

    def split(self, X: Data, y: Data, groups: Data) -> Iterable[Fold]: ...


Splits = int | Splitter | Iterable[tuple[Data, Data]]


class Plan(NamedTuple):
    """The folds of an evaluation, as ascending positions in its sample."""

    folds: list[Fold]
    # The rows that were dropped because a split parted them from their copies or their group.
    n_dropped: int
    in_time_order: bool = False
    # The model's own time column, if that is what ordered the rows.
    time_column: str | None = None

    @property
    def is_usable(self) -> bool:
        return bool(self.folds) and all(len(train) and len(test) for train, test in self.folds)


def plan_folds(
    whole: Problem, sample: Problem, model: BaseEstimator, cv: Splits, time: Data, rng: np.random.Generator
) -> Plan:
    """The caller's own splits, or else folds in time order if there is a time, or else shuffled folds."""
    if not isinstance(cv, int | np.integer):
        if time is not None:
            raise ValueError("With time, cv must be a number of folds.")
        given = _given_splits(whole, cv)
        plan = _kept_apart(sample, [(_positions(sample, train), _positions(sample, test)) for train, test in given])
    elif time is not None:
        times = _read_times(time, len(whole))[sample.rows]
        if times.min() == times.max():
            raise ValueError("All the rows have the same time, so none is later than another.")
        plan = _in_time_order(sample, times, check_count("cv", cv, 2))
    else:
        count = check_count("cv", cv, 2)
        plan = _by_time_column(sample, model, count) or _shuffled(sample, count, rng)
    if not plan.is_usable:
        raise ValueError(
            "Every split needs rows to learn from, and rows to hold out that are not their copies or in their groups."
        )
    return plan


def _shuffled(problem: Problem, count: int, rng: np.random.Generator) -> Plan:
    folds = problem.folds(count, rng)
    return Plan(folds[:1] if _one_fold_is_enough(problem) else folds, n_dropped=0)


def _one_fold_is_enough(problem: Problem) -> bool:
    if problem.has_classes and len(problem) - np.bincount(problem.codes).max() <= _MOST_RARE_ROWS_FOR_ALL_FOLDS:
        return False
    return problem.n_fold_groups > _MOST_ROWS_FOR_ALL_FOLDS


def _given_splits(problem: Problem, cv: Splits) -> list[Fold]:
    if isinstance(cv, str) or not isinstance(cv, Splitter | Iterable):
        raise ValueError(f"cv must be a number of folds, a splitter or a list of (train, test) positions; got {cv!r}.")
    if isinstance(cv, Splitter):
        options = {}
        if "groups" in inspect.signature(cv.split).parameters:
            options["groups"] = problem.fold_groups if problem.groups is None else problem.groups
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            cv = list(cv.split(problem.rows[:, None], problem.y, **options))
    try:
        return [(problem.rows[np.asarray(train)], problem.rows[np.asarray(test)]) for train, test in cv]
    except (IndexError, TypeError, ValueError):
        raise ValueError(
            f"Each split in cv must be a pair of arrays: positions among the {len(problem):,} rows, or masks."
        ) from None


def _positions(sample: Problem, rows: IntArray) -> IntArray:
    """Where these of the caller's rows are in the sample. Those that are not in it are left out."""
    return np.sort(np.searchsorted(sample.rows, rows[np.isin(rows, sample.rows)]))


def _read_times(time: Any, n_rows: int) -> FloatArray:
    """Numbers that rise with the time, from numbers, dates, or dates written as text."""
    if np.shape(time) != (n_rows,):
        raise ValueError(f"time must have a number or a date for each of the {n_rows:,} rows; got {np.shape(time)}.")
    dtype = getattr(time, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype) and dtype.ordered:
        time = pd.Series(pd.Categorical(time).codes).replace(-1, np.nan)
    elif isinstance(dtype, pd.PeriodDtype):
        time = pd.PeriodIndex(time).to_timestamp()
    column = read_column("time", time)
    if column.missing.any():
        raise RowError("", int(column.missing.argmax()), None, " has no time.")
    holds_numbers = column.values.dtype.kind != "M" and not np.isnan(column.numbers(strict=False)).any()
    return column.numbers() if holds_numbers else column.seconds()


def _by_time_column(problem: Problem, model: BaseEstimator, count: int) -> Plan | None:
    """Folds in the order of the model's time column, or ``None`` if it has none that can order these rows."""
    if problem.types is None:
        return None
    table = to_table(problem.X)
    name = time_column_of(parameter_of(model, "time_column"), problem.types.kinds, table.named)
    if name is None:
        return None
    times = table.spelled(problem.types.spellings)[name].seconds(strict=False)
    known = times[~np.isnan(times)]
    if len(known) < _DATED_SHARE * len(times) or known.min() == known.max():
        return None
    # A row without a date counts as one of the earliest, so it is learned from and never scored.
    plan = _in_time_order(problem, np.nan_to_num(times, nan=known.min()), count)
    return plan._replace(time_column=name) if plan.is_usable else None


def _in_time_order(problem: Problem, times: FloatArray, count: int) -> Plan:
    """Hold out the later half in ``count`` periods, or only the last part of many rows. Equal times stay together."""
    # These are the shares of the rows that come before each held-out period.
    earlier_shares = 0.5 + np.arange(count) / (2 * count)
    if _one_fold_is_enough(problem):
        earlier_shares = np.array([1 - 1 / count])
    ordered = np.sort(times)
    # The earliest time cannot begin a held-out period, since nothing would be left to learn from.
    second_time = ordered[ordered > ordered[0]][0]
    first_rows = (earlier_shares * len(ordered)).astype(int)
    starts = np.unique(np.maximum(ordered[first_rows], second_time))
    periods = np.searchsorted(starts, times, side="right")
    folds = [(np.flatnonzero(periods < each), np.flatnonzero(periods == each)) for each in range(1, len(starts) + 1)]
    return _kept_apart(problem, folds)._replace(in_time_order=True)


def _kept_apart(problem: Problem, folds: Sequence[Fold]) -> Plan:
    """Drop the training rows that are copies of a held-out row, or in its group.

    If that would take most of the training rows, the groups that lie on both sides are shared out instead: half of
    them lose their held-out rows, and the other half their training rows.
    """
    groups, kept, n_dropped = problem.fold_groups, [], 0
    for train, test in folds:
        n_before = len(train) + len(test)
        divided = np.intersect1d(groups[train], groups[test])
        if np.isin(groups[train], divided).sum() > len(train) / 2:
            test = test[~np.isin(groups[test], divided[::2])]
            divided = divided[1::2]
        train = train[~np.isin(groups[train], divided)]
        kept.append((train, test))
        n_dropped += n_before - len(train) - len(test)
    return Plan(kept, n_dropped)


def model_for(train: Problem, estimator: BaseEstimator | None) -> BaseEstimator:
    """A fresh copy of the caller's estimator, or else the default model, ready to take the problem's rows."""
    if estimator is not None:
        if needs_encoder(train, estimator):
            return make_pipeline(train.encoder(), clone(estimator))
        return clone(estimator)
    if not train.is_raw and train.exposure is None:
        return tuned_neighbors(train)
    kind = nearkin.TableClassifier if train.has_classes else nearkin.TableRegressor
    return kind(column_types=train.declared_types)


def needs_encoder(problem: Problem, estimator: BaseEstimator) -> bool:
    """Whether the table holds words or gaps, and the estimator is not known to take them."""
    while hasattr(estimator, "param_grid"):
        estimator = estimator.estimator
    if not problem.is_raw or isinstance(estimator, Pipeline | nearkin.TableClassifier | nearkin.TableRegressor):
        return False
    columns = to_table(problem.X).columns.values()
    return any(column.values.dtype.kind not in "biuf" or column.missing.any() for column in columns)


def constant_model(train: Problem) -> BaseEstimator:
    return DummyClassifier() if train.has_classes else DummyRegressor()


def linear_model(train: Problem) -> BaseEstimator:
    """Logistic regression, Poisson regression or least squares, with a light penalty so that wide data has a fit."""
    is_sparse = sparse.issparse(train.X)
    if train.has_classes and len(train.classes) < 2:
        return DummyClassifier()
    if train.has_classes:
        model = _logistic_regression(penalty=0.1 if is_sparse else 1.0, max_iter=100 if is_sparse else 200)
    elif train.exposure is not None and train.y.any():
        model = PoissonRegressor(alpha=1 / len(train))
    else:
        model = Ridge() if is_sparse else nearkin.LeastSquaresRegressor(alpha=1.0)
    return model if is_sparse else make_pipeline(StandardScaler(), model)


def _logistic_regression(penalty: float, max_iter: int) -> LogisticRegression:
    model = LogisticRegression(max_iter=max_iter)
    # scikit-learn 1.10 replaced the parameter C by its inverse, alpha.
    return model.set_params(alpha=penalty) if "alpha" in model.get_params() else model.set_params(C=1 / penalty)


def tuned_neighbors(train: Problem) -> BaseEstimator:
    """k-NN that chooses k and its weighting by leave-one-out."""
    counts = [k for k in NEIGHBOR_COUNTS if k <= train.most_neighbors]
    if not counts:
        return train.neighbors(1)
    grid: dict[str, Sequence[Any]] = {"n_neighbors": counts, "weights": ["uniform", "distance"]}
    scoring = "neg_log_loss" if train.is_imbalanced else None
    return nearkin.LeaveOneOutSearch(train.neighbors(1), grid, scoring=scoring)


def final_step(model: BaseEstimator) -> BaseEstimator:
    """The predictor inside any pipelines and searches, whether they are fitted or not."""
    if hasattr(model, "param_grid"):
        return final_step(getattr(model, "best_estimator_", model.estimator))
    return final_step(model[-1]) if hasattr(model, "steps") else model


def innermost(model: BaseEstimator, X: Data) -> tuple[Any, Data]:
    """The predictor inside any fitted pipelines and searches, and X as it reaches that predictor."""
    if hasattr(model, "best_estimator_"):
        return innermost(model.best_estimator_, X)
    if hasattr(model, "steps"):
        with fold_warnings_ignored():
            return innermost(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    return model, X


@dataclass(frozen=True, eq=False)
class Trial:
    """A fitted model, and rows that it has not seen. Each answer is computed when it is first asked for.

    Where the model has no answer for a row, a constant guess from the ``train`` rows stands in.
    """

    model: BaseEstimator
    test: Problem
    train: Problem
    fit_seconds: float = 0.0

    @functools.cached_property
    def _predictor_and_queries(self) -> tuple[Any, Data]:
        return innermost(self.model, self.test.X)

    @property
    def predictor(self) -> Any:
        return self._predictor_and_queries[0]

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the predictor on the held-out rows, with their exposure and covariates."""
        predictor, queries = self._predictor_and_queries
        options: dict[str, object] = {
            name: values for name, values in self.test.query_arguments.items() if has_fit_parameter(predictor, name)
        }
        if self.test.within is not None:
            options["within"] = self.test.within
        with fold_warnings_ignored():
            return getattr(predictor, method)(queries, *arguments, **options)

    @property
    def _exposure_factor(self) -> FloatArray | float:
        """The exposure if ``run_trial`` fitted the model to rates, so that its answers become amounts; else 1."""
        if self.test.exposure is None or has_fit_parameter(self.predictor, "exposure"):
            return 1.0
        return self.test.exposure

    @functools.cached_property
    def _own_predictions(self) -> AnyArray:
        return np.asarray(self.ask("predict"))

    @functools.cached_property
    def _own_probabilities(self) -> FloatArray:
        return self.ask("predict_proba")

    @property
    def n_unanswered(self) -> int:
        return int(pd.isna(self._own_predictions).sum())

    @property
    def predicted(self) -> AnyArray:
        own, train = self._own_predictions, self.train
        if train.has_classes:
            commonest = train.classes[train.class_shares(train.classes).argmax()]
            return np.where(pd.isna(own), commonest, own).astype(train.y.dtype) if self.n_unanswered else own
        guess = train.mean(train.y)
        if train.exposure is not None and self.test.exposure is not None:
            mean_rate = guess / train.mean(train.exposure)
            return np.where(np.isnan(own), mean_rate * self.test.exposure, own * self._exposure_factor)
        return np.where(np.isnan(own), guess, own)

    @property
    def has_probabilities(self) -> bool:
        return self.test.has_classes and hasattr(self.model, "predict_proba")

    def probabilities(self, classes: AnyArray) -> FloatArray:
        """A column for each of ``classes``, of which the model may have met only some."""
        probabilities = np.zeros((len(self.test), len(classes)))
        probabilities[:, np.searchsorted(classes, self.model.classes_)] = self._own_probabilities
        probabilities[np.isnan(probabilities).any(axis=1)] = self.train.class_shares(classes)
        return probabilities

    @property
    def has_uncertainty(self) -> bool:
        return hasattr(self.predictor, "predict_set" if self.test.has_classes else "predict_interval")

    def coverage(self, level: float) -> tuple[BoolArray, FloatArray]:
        """Whether each row's prediction set or interval holds its target, and the set's size or interval's width."""
        actual = self.test.y
        if self.test.has_classes:
            sets = self.ask("predict_set", level)
            covered = [label in labels for label, labels in zip(actual, sets, strict=True)]
            return np.array(covered), np.array([len(labels) for labels in sets], dtype=np.float64)
        low, high = self.ask("predict_interval", level).T * self._exposure_factor
        # A row without an answer counts as an empty interval, just as it gets an empty set.
        return (low <= actual) & (actual <= high), np.where(np.isnan(low), 0.0, high - low)


def run_trial(model: BaseEstimator, train: Problem, test: Problem) -> Trial:
    """Fit the model to ``train``, to be asked about ``test``."""
    learned_from = train
    if train.exposure is not None and not has_fit_parameter(final_step(model), "exposure"):
        # Such a model learns rates instead. A rate that was counted over more exposure is surer, and weighs more.
        weights = train.exposure / train.exposure.mean()
        if train.weights is not None:
            weights = weights * train.weights
        learned_from = replace(train, y=train.y / train.exposure, weights=weights)
    start = time.perf_counter()
    with fold_warnings_ignored():
        learned_from.fit(model)
    return Trial(model, test, train, time.perf_counter() - start)


def predictions_of(trials: Sequence[Trial]) -> AnyArray:
    return np.concatenate([trial.predicted for trial in trials])


def probabilities_of(trials: Sequence[Trial], classes: AnyArray) -> FloatArray:
    return np.concatenate([trial.probabilities(classes) for trial in trials])


def losses_in(measure: str, trials: Sequence[Trial], held: Problem, classes: AnyArray) -> FloatArray:
    """Each held-out row's loss in one of the measures that an evaluation can be judged by.

    For accuracy, balanced accuracy and R², the mean loss is 1 minus the measure.
    """
    if measure == "log loss":
        if not trials[0].has_probabilities:
            return np.full(len(held), np.nan)
        return log_losses(np.searchsorted(classes, held.y), probabilities_of(trials, classes))
    predicted = predictions_of(trials)
    if measure == "Poisson deviance":
        return poisson_deviances(held.y, predicted)
    losses = 1 - scores_of(held, predicted)
    return losses * balancing_weights(held) if measure == "balanced accuracy" else losses


def balancing_weights(held: Problem) -> FloatArray:
    """A factor for each row that gives every class the same total weight. The factors average 1."""
    return 1 / (len(held.classes) * held.class_shares(held.classes)[held.codes])


def scoring_of(problem: Problem) -> str:
    return "accuracy" if problem.has_classes else "R²"


def scores_of(held: Problem, predicted: AnyArray) -> FloatArray:
    """A score for each held-out row, whose mean is the accuracy or R²."""
    return row_scores(held.y, predicted, has_classes=held.has_classes, weights=held.weights)


def score_error(held: Problem, scores: FloatArray) -> float:
    """The standard error of an accuracy or an R², from the rows' own scores."""
    if held.has_classes:
        return held.mean_error(scores)
    # R² divides by a variance that comes from the same rows. The delta method adds each row's part in that variance.
    deviations = squared_losses(held.y, np.full(len(held), held.mean(held.y)), held.weights)
    return held.mean_error(scores + (1 - held.mean(scores)) * deviations)
