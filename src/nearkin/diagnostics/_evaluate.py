"""How well does a model predict rows that it has not seen, beside simpler ones?"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score
from sklearn.utils.validation import has_fit_parameter

from nearkin._arrays import AnyArray, BoolArray, Data, FloatArray, IntArray
from nearkin._errors import DriftWarning, LeakWarning, warn_caller
from nearkin.base.copies import near_copy_notes
from nearkin.base.held_out import Fold
from nearkin.base.validation import check_level
from nearkin.data.schema import Schema
from nearkin.data.table import to_table
from nearkin.diagnostics import _trials as trials
from nearkin.diagnostics._problem import DOMINANT_SHARE, Problem, Seed, read_problem
from nearkin.diagnostics._trials import Plan, Splits, Trial
from nearkin.pages.html import Formatted, Grid, as_level, in_quotes, notebook_fragment, rounded
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Batch, Store
from nearkin.tabular.validation import leak_message, leaking_columns

MODEL = "model"
_BASELINES = {"plain k-NN": trials.tuned_neighbors, "linear": trials.linear_model, "constant": trials.constant_model}
# The measures in ``Evaluation.scores``, with the names under which they are shown.
_MEASURES = {
    "mae": "MAE",
    "rmse": "RMSE",
    "poisson_deviance": "Poisson deviance",
    "balanced_accuracy": "balanced accuracy",
    "log_loss": "log loss",
    "auc": "ROC AUC",
}
_LEVELS = (0.5, 0.8, 0.95)
_FIFTHS = ("lowest fifth", "second fifth", "middle fifth", "fourth fifth", "highest fifth")
_THRESHOLDS = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 0.9)

# Coverage falls short if it is below the level by this many standard errors, and by one of the margins below.
_CLEAR_SHORTFALL = 2.5
_MARGIN_OVERALL = 0.02
_MARGIN_FOR_FIFTH = 0.05
# Ordinary sets promise the level only over all classes together, so a class must be far below it to be named.
_MARGIN_FOR_CLASS = 0.2
_FEWEST_ROWS_TO_JUDGE = 20
# Predictions of later rows have drifted if their mean error is this many standard deviations of the target.
_NOTABLE_BIAS = 0.15


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of :func:`evaluate`. It prints its verdict and its scores, and shows them in a notebook.

    Attributes
    ----------
    task : {"classification", "regression"}
    scoring : {"accuracy", "R²"}
    scores : dict
        A dict of measures for each of "model", "plain k-NN", "linear" and "constant". All have ``score`` with its
        ``standard_error``. ``lead`` is the model's score minus this one's, and ``lead_error`` is the standard error of
        that difference. Numbers add ``rmse`` and ``mae``, and with an exposure ``poisson_deviance``. Classes add
        ``balanced_accuracy``, ``log_loss`` and ``auc``, which is the mean over the classes. A key such as
        ``log_loss_lead`` is the model's lead in that measure.
    rows, actual, predicted : ndarray of shape (held out,)
        The held-out rows' positions in X, their targets, and the model's predictions.
    weights : ndarray of shape (held out,) or None
        Their sample weights.
    classes : ndarray or None
    probabilities : ndarray of shape (held out, classes) or None
    level : float
    coverages, spreads : dict
        For a model with prediction sets or intervals, by level: how often they hold the target, and their mean size
        or width. The levels are 0.5, 0.8, 0.95 and ``level``.
    coverage_by_part : DataFrame or None
        The coverage at ``level`` in each fifth of the predictions from the lowest to the highest, or in each class.
        Its columns are ``part``, ``rows``, ``coverage`` and ``spread``, and for numbers ``mean_prediction``.
    leaking_columns : list of str
        The columns that alone give the target away. Only a table is checked, not an array.
    cautions : list of str
        Sentences on any suspected leak, drift or shortfall in coverage. The verdict includes them.
    unanswered : int
        The rows for which the model had no answer. They are scored as a constant guess.
    folds : list of (ndarray, ndarray)
        The positions in X of each fold's training and held-out rows.
    models : list of estimator
        The model of each fold.
    n_rows : int
    target : str
    in_time_order : bool
    n_groups : int or None
    notes : list of str
        Sentences on how the rows were held out: by which dates, and what was done about copies.
    """

    task: str
    scoring: str
    scores: dict[str, dict[str, float]]
    rows: IntArray
    actual: AnyArray
    predicted: AnyArray
    classes: AnyArray | None
    probabilities: FloatArray | None
    level: float
    coverages: dict[float, float]
    spreads: dict[float, float]
    unanswered: int
    folds: list[Fold]
    models: list[BaseEstimator]
    n_rows: int
    target: str
    in_time_order: bool = False
    n_groups: int | None = None
    notes: list[str] = field(default_factory=list)
    weights: FloatArray | None = None
    coverage_by_part: pd.DataFrame | None = None
    leaking_columns: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)

    @property
    def n_folds(self) -> int:
        """The number of folds that were used."""
        return len(self.folds)

    @property
    def score(self) -> float:
        """The model's accuracy or R²."""
        return self.scores[MODEL]["score"]

    @property
    def coverage(self) -> float | None:
        """The share of held-out targets within their set or interval at ``level``, if the model gives them."""
        return self.coverages.get(self.level)

    @property
    def method(self) -> str:
        """How the rows were held out, in a phrase."""
        groups = "" if self.n_groups is None else f", keeping {self.n_groups:,} groups apart"
        if self.in_time_order:
            return f"{len(self.rows):,} later rows of {self.n_rows:,}, each predicted from earlier ones{groups}"
        if self.n_folds == 1:
            return f"{len(self.rows):,} rows held out of {self.n_rows:,}{groups}"
        return f"{self.n_folds}-fold cross-validation of {self.n_rows:,} rows{groups}"

    @property
    def judged_by(self) -> str:
        """The measure that the verdict rests on.

        It is ``scoring``, except that counts with an exposure go by "Poisson deviance". Where accuracy cannot tell a
        model from a guess it is "log loss", or "balanced accuracy" for a model that gives no probabilities.
        """
        if self.classes is None:
            return "Poisson deviance" if "poisson_deviance" in self.scores[MODEL] else self.scoring
        has_dominant_class = DOMINANT_SHARE <= self.scores["constant"]["score"] < 1
        if self.probabilities is None:
            return "balanced accuracy" if has_dominant_class else self.scoring
        only_log_loss_wins = self._sign("constant", "log_loss_lead") > 0 and self._sign("constant", "lead") <= 0
        return "log loss" if has_dominant_class or only_log_loss_wins else self.scoring

    @property
    def comparison(self) -> str:
        """How the model stands to the baselines, in a sentence. A gap is clear at two standard errors."""
        if self.leaking_columns:
            return "The scores are probably too good to be true."
        keys = {name: key for key, name in _MEASURES.items()}
        if self.judged_by == self.scoring:
            subject, lead = "The model", "lead"
        else:
            subject, lead = f"By {self.judged_by}, the model", f"{keys[self.judged_by]}_lead"
        if self._sign("constant", lead) <= 0:
            guess = "the average" if self.classes is None else "the commonest class"
            return f"{subject} does not clearly beat always guessing {guess}."
        # The rival is the baseline that the model beats least clearly or, between equals, by the least.
        rival = min(["plain k-NN", "linear"], key=lambda name: (self._sign(name, lead), self.scores[name][lead]))
        rival_name = "a linear model" if rival == "linear" else rival
        return {
            1: f"{subject} clearly beats every baseline, the best of which is {rival_name}.",
            0: f"{subject} clearly beats guessing, and is about as good as {rival_name}.",
            -1: f"{subject} clearly beats guessing, but {rival_name} does better.",
        }[self._sign(rival, lead)]

    @property
    def verdict(self) -> str:
        """The ``comparison`` with the baselines, followed by any ``cautions``."""
        return " ".join([self.comparison, *self.cautions])

    def by_threshold(self, of: object = None, thresholds: Data = None) -> pd.DataFrame:
        """What happens if every row whose probability of a class reaches a threshold is flagged as that class.

        Parameters
        ----------
        of : label, optional
            The class to flag. By default, the rarest among the held-out rows.
        thresholds : sequence of float, optional
            By default, round values from about half the class's share upwards, as long as they flag any row.

        Returns
        -------
        DataFrame
            For each ``threshold``: the share of all rows that are ``flagged``, the share of those that are of the
            class (``precision``), the share of the class that is flagged (``recall``), and ``f1``.
        """
        _, is_member, probability = self._of_class(of)
        weights = np.ones(len(is_member)) if self.weights is None else self.weights
        members = weights @ is_member
        if thresholds is None:
            least = members / weights.sum() / 2
            thresholds = [each for each in _THRESHOLDS if least <= each <= probability.max()]
        rows = []
        for threshold in np.atleast_1d(np.asarray(thresholds, dtype=np.float64)):
            is_flagged = probability >= threshold
            flagged, found = weights @ is_flagged, weights @ (is_flagged & is_member)
            precision = found / flagged if flagged else np.nan
            f1 = 2 * found / (flagged + members)
            rows.append((threshold, flagged / weights.sum(), precision, found / members, f1))
        return pd.DataFrame(rows, columns=["threshold", "flagged", "precision", "recall", "f1"])

    def to_frame(self) -> pd.DataFrame:
        """``scores`` as a pandas frame, with a row per model."""
        return pd.DataFrame([{"model": name, **scores} for name, scores in self.scores.items()])

    def __repr__(self) -> str:
        grid = self._score_grid()
        table = pd.DataFrame(grid.rows, columns=grid.headings).to_string(index=False)
        return "\n".join([self.comparison, *self.cautions, f"From {self.method}:", table, *self._remarks()])

    def _repr_html_(self) -> str:
        return notebook_fragment("evaluation.html", result=self, scores=self._score_grid(), remarks=self._remarks())

    def _of_class(self, of: object) -> tuple[Any, BoolArray, FloatArray]:
        """A class, which by default is the rarest; which held-out rows are of it; and their probabilities of it."""
        if self.classes is None or self.probabilities is None:
            raise ValueError("Precision and recall by threshold need a classifier with predict_proba.")
        present, sizes = np.unique(self.actual, return_counts=True)
        labels = present.tolist()
        if of is None:
            # Of two equally common classes, the later one is scikit-learn's positive class.
            of = labels[np.flatnonzero(sizes == sizes.min())[-1]]
        elif of not in labels:
            raise ValueError(f"No held-out row is of the class {of!r}.")
        return of, self.actual == of, self.probabilities[:, self.classes.tolist().index(of)]

    def _score_grid(self) -> Grid:
        """The measures as they are shown. The one that the verdict rests on comes first."""
        columns = {
            self.scoring: [
                Formatted(f"{its['score']:z.3f} ± {its['standard_error']:.3f}") for its in self.scores.values()
            ]
        }
        for key, name in _MEASURES.items():
            if key in ("mae", "rmse") and key in self.scores[MODEL]:
                columns[name] = [rounded(its[key]) for its in self.scores.values()]
            elif np.isfinite(self.scores[MODEL].get(key, np.nan)):
                columns[name] = [Formatted(f"{its[key]:,.3f}") for its in self.scores.values()]
        columns = {self.judged_by: columns[self.judged_by]} | columns
        return Grid(["", *columns], list(zip(self.scores, *columns.values(), strict=True)), marked=0)

    def _remarks(self) -> list[str]:
        remarks = []
        if self.coverage is not None:
            kind = "intervals" if self.classes is None else "sets"
            remarks.append(
                f"Prediction {kind} at {as_level(self.level)} cover {self.coverage:.1%} of the held-out rows."
            )
        if self.unanswered:
            remarks.append(f"The model had no answer for {self.unanswered:,} rows, which are scored as a guess.")
        return remarks + self.notes

    def _sign(self, baseline: str, key: str) -> int:
        """1 if the model is clearly ahead of a baseline, -1 if it is clearly behind, and otherwise 0."""
        lead, error = self.scores[baseline][key], self.scores[baseline][f"{key}_error"]
        return int(np.sign(lead)) if abs(lead) > max(2 * error, 1e-6) else 0


def evaluate(
    X: Data,
    y: Data,
    estimator: BaseEstimator | None = None,
    *,
    task: str = "auto",
    cv: Splits = 5,
    groups: Data = None,
    time: Data = None,
    sample_weight: Data = None,
    exposure: Data = None,
    covariates: Data = None,
    within: Mapping[str, object] | None = None,
    level: float = 0.9,
    max_rows: int | None = 200_000,
    random_state: Seed = 0,
) -> Evaluation:
    """Score a model on held-out rows, beside a constant, a linear model and k-NN on equally weighted columns.

    Everything that a model learns, its scales, weights and settings included, is learned anew in each fold. No row is
    scored by a model that has seen a copy of it, or a row of its group. If the model has a time column, later rows are
    predicted from earlier ones.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    estimator : estimator, optional
        It is cloned, and gets a :class:`~nearkin.TableEncoder` in front if it needs one. By default a table model,
        or tuned k-NN for an array.
    task : {"auto", "classification", "regression"}
        Whether ``y`` holds classes or numbers. It is used only without an estimator.
    cv : int, scikit-learn splitter, or list of (train, test) positions
        The number of shuffled, stratified folds. Above 5,000 rows or groups only one fold is scored, unless the
        smaller classes have fewer than 1,000 rows between them.
    groups : array-like of shape (rows,), optional
        Labels rows that belong together, such as one patient's visits. A model that takes ``groups`` gets them too.
    time : numbers or dates of shape (rows,), optional
        Predict rows only from earlier ones. The later half is held out in ``cv`` periods; above 5,000 rows, only the
        last 1 / ``cv`` of the rows. By default, it is the model's ``time_column``, unless ``cv`` gives the splits.
    sample_weight : array-like of shape (rows,), optional
        Weighs each row in the scores, and in fitting if the model takes weights.
    exposure : array-like of shape (rows,), optional
        The time or size that each target was counted over. A model that does not take ``exposure`` is fitted to the
        rates, with the exposure as their weight.
    covariates : array or table of shape (rows, covariates), optional
        For a model that takes them, such as :class:`~nearkin.KrigingRegressor`. The baselines get them as columns.
    within : dict, optional
        For a table model, limits on the comparables of each held-out row, as in its ``predict``.
    level : float
        The coverage at which prediction sets or intervals are checked.
    max_rows : int or None
        Larger data is sampled.
    random_state : int, Generator or None
        Draws the sample and the folds.

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import evaluate
    >>> x = np.linspace(0, 10, 200)
    >>> evaluate(x[:, None], np.sin(x)).scores["model"]["score"] > 0.99
    True
    """
    whole = read_problem(
        X, y, task, estimator, groups=groups, sample_weight=sample_weight, exposure=exposure, covariates=covariates
    )
    level, rng = check_level(level), np.random.default_rng(random_state)
    problem = whole.sample(max_rows, rng)
    if within is not None:
        problem = replace(problem, within=within)
    unfitted = trials.model_for(problem, estimator)
    _check_arguments(trials.final_step(unfitted), problem)
    plan = trials.plan_folds(whole, problem, unfitted, cv, time, rng)
    held = problem.take(np.concatenate([test for _, test in plan.folds]))

    with _columns_warned_of() as warned:
        fitted = []
        for train, test in (problem.split(*fold) for fold in plan.folds):
            fitted.append(trials.run_trial(trials.model_for(train, estimator), train, test))
        _check_for_leaks(fitted[0])
        model_answers = _answers(fitted, held, problem.classes)
        by_level = {each: _coverage(fitted, each) for each in sorted({*_LEVELS, level}) if fitted[0].has_uncertainty}
        baselines, near_copies = _try_baselines(problem, plan.folds)
        answers = {MODEL: model_answers} | {
            name: _answers(each, held, problem.classes) for name, each in baselines.items()
        }

    cautions = _on_leaks(warned[LeakWarning]) + _on_drift(warned[DriftWarning], held, model_answers.predicted, plan)
    by_part = None
    if by_level:
        parts = _parts(held, model_answers.predicted)
        by_part = _coverage_by_part(held, parts, model_answers.predicted, by_level[level])
        cautions += _on_shortfall(held, parts, by_level[level].covered, level)
    return Evaluation(
        task=problem.task,
        scoring=trials.scoring_of(problem),
        scores={name: _scores(held, problem.classes, each, model_answers) for name, each in answers.items()},
        rows=held.rows,
        actual=held.y,
        predicted=model_answers.predicted,
        weights=held.weights,
        classes=problem.classes if problem.has_classes else None,
        probabilities=model_answers.probabilities,
        level=level,
        coverages={each: held.mean(found.covered) for each, found in by_level.items()},
        spreads={each: held.mean(found.spreads) for each, found in by_level.items()},
        coverage_by_part=by_part,
        leaking_columns=warned[LeakWarning],
        cautions=cautions,
        unanswered=sum(trial.n_unanswered for trial in fitted),
        folds=[(problem.rows[train], problem.rows[test]) for train, test in plan.folds],
        models=[trial.model for trial in fitted],
        n_rows=len(problem),
        target=problem.target,
        in_time_order=plan.in_time_order,
        n_groups=None if problem.groups is None else len(np.unique(problem.groups)),
        notes=_on_folds(problem, plan) + near_copies,
    )


def _check_arguments(predictor: Any, problem: Problem) -> None:
    name = type(predictor).__name__
    if problem.covariates is not None and not has_fit_parameter(predictor, "covariates"):
        raise ValueError(f"{name} takes no covariates. Make them columns of X, or use a KrigingRegressor.")
    if problem.within is not None and "within" not in inspect.signature(predictor.predict).parameters:
        raise ValueError(f"{name} cannot limit its neighbours by within. Use a table model.")


@contextlib.contextmanager
def _columns_warned_of() -> Iterator[dict[type[Warning], list[str]]]:
    """Collect the columns that the folds' models suspect of a leak or of drift. A leak is passed on, but only once.

    The lists are filled when the block ends.
    """
    columns: dict[type[Warning], list[str]] = {LeakWarning: [], DriftWarning: []}
    with warnings.catch_warnings(record=True) as caught:
        for category in columns:
            warnings.simplefilter("always", category)
        yield columns
    for each in caught:
        warning = each.message
        if not isinstance(warning, LeakWarning | DriftWarning):
            warnings.warn_explicit(warning, each.category, each.filename, each.lineno)
        elif warning.column is not None and warning.column not in columns[each.category]:
            columns[each.category].append(warning.column)
            if isinstance(warning, LeakWarning):
                warn_caller(warning)


def _check_for_leaks(trial: Trial) -> None:
    """Warn of the columns that give the target away, for a model that does not look for them itself."""
    train, is_pipeline = trial.train, hasattr(trial.model, "steps")
    if train.types is None or hasattr(trial.predictor, "leaking_columns_"):
        return
    table = to_table(train.X)
    schema = Schema.of(table, train.types, None, warn=False)
    names = schema.used
    if is_pipeline:
        # A pipeline may drop columns, and only a TableEncoder can say which it keeps.
        weights = getattr(trial.model[0], "attribute_weights_", {})
        names = [name for name in names if weights.get(name, 0) > 0]
    targets = train.codes if train.has_classes else train.y
    for name in leaking_columns(schema.clean(table, warn=False), names, targets, train.fold_groups):
        warn_caller(LeakWarning(leak_message(name), name))


def _try_baselines(problem: Problem, folds: list[Fold]) -> tuple[dict[str, list[Trial]], list[str]]:
    """The baselines' trials, and a note if the vectors that they were given show near copies."""
    problem = problem.for_baselines()
    splits = [problem.encoded_split(*fold, learn_weights=False) for fold in folds]
    found = {
        name: [trials.run_trial(make(train), train, test) for train, test in splits]
        for name, make in _BASELINES.items()
    }
    if problem.groups is not None:
        return found, []
    train, _ = splits[0]
    store: Store[None] = Store(Batch(train.X, {"groups": train.fold_groups}, ()), resolve_metric("euclidean"))
    return found, near_copy_notes(store, None)


class _Answers(NamedTuple):
    """One model's answers for the held-out rows, with each row's loss in the measures whose leads are reported."""

    predicted: AnyArray
    probabilities: FloatArray | None
    scores: FloatArray
    losses: dict[str, FloatArray]


def _answers(fitted: list[Trial], held: Problem, classes: AnyArray) -> _Answers:
    predicted = trials.predictions_of(fitted)
    probabilities = trials.probabilities_of(fitted, classes) if fitted[0].has_probabilities else None
    keys = []
    if held.has_classes:
        keys = ["log_loss", "balanced_accuracy"]
    elif held.exposure is not None:
        keys = ["poisson_deviance"]
    losses = {key: trials.losses_in(_MEASURES[key], fitted, held, classes) for key in keys}
    return _Answers(predicted, probabilities, trials.scores_of(held, predicted), losses)


def _scores(held: Problem, classes: AnyArray, answers: _Answers, model: _Answers) -> dict[str, float]:
    """The measures of one model or baseline, and how far the evaluated ``model`` is ahead of it."""
    scores = {
        "score": held.mean(answers.scores),
        "standard_error": trials.score_error(held, answers.scores),
        "lead": held.mean(model.scores - answers.scores),
        "lead_error": held.mean_error(model.scores - answers.scores),
    }
    if held.has_classes:
        scores["balanced_accuracy"] = 1 - held.mean(answers.losses["balanced_accuracy"])
        scores["log_loss"] = held.mean(answers.losses["log_loss"])
        scores["auc"] = _mean_auc(held, classes, answers.probabilities)
    else:
        errors = np.abs(answers.predicted - held.y)
        scores["rmse"] = held.mean(errors**2) ** 0.5
        scores["mae"] = held.mean(errors)
    if held.exposure is not None:
        scores["poisson_deviance"] = held.mean(answers.losses["poisson_deviance"])
    for name, losses in answers.losses.items():
        scores[f"{name}_lead"] = held.mean(losses - model.losses[name])
        scores[f"{name}_lead_error"] = held.mean_error(losses - model.losses[name])
    return scores


def _mean_auc(held: Problem, classes: AnyArray, probabilities: FloatArray | None) -> float:
    """The area under the ROC curve of each held-out class against the rest, averaged over those classes."""
    if probabilities is None or len(held.classes) < 2:
        return np.nan
    columns = np.searchsorted(classes, held.classes)
    areas = [roc_auc_score(held.y == classes[at], probabilities[:, at], sample_weight=held.weights) for at in columns]
    return float(np.mean(areas))


class _Coverage(NamedTuple):
    """For each held-out row, whether its set or interval holds the target, and the set's size or interval's width."""

    covered: BoolArray
    spreads: FloatArray


def _coverage(fitted: list[Trial], level: float) -> _Coverage:
    covered, spreads = zip(*(trial.coverage(level) for trial in fitted), strict=True)
    return _Coverage(np.concatenate(covered), np.concatenate(spreads))


def _parts(held: Problem, predicted: AnyArray) -> dict[Any, IntArray]:
    """The held-out rows of each class, or of each fifth of the predictions."""
    if held.has_classes:
        return {label: np.flatnonzero(held.codes == code) for code, label in enumerate(held.classes.tolist())}
    fifths = np.array_split(np.argsort(predicted, kind="stable"), len(_FIFTHS))
    return {name: rows for name, rows in zip(_FIFTHS, fifths, strict=True) if len(rows)}


def _coverage_by_part(held: Problem, parts: dict[Any, IntArray], predicted: AnyArray, found: _Coverage) -> pd.DataFrame:
    by_row: dict[str, AnyArray] = {"coverage": found.covered, "spread": found.spreads}
    if not held.has_classes:
        by_row["mean_prediction"] = predicted
    frame = pd.DataFrame({"part": list(parts), "rows": [len(rows) for rows in parts.values()]})
    for name, values in by_row.items():
        frame[name] = [_mean_over(held, values, rows) for rows in parts.values()]
    return frame


def _mean_over(held: Problem, values: AnyArray, rows: IntArray) -> float:
    return float(np.average(values[rows], weights=None if held.weights is None else held.weights[rows]))


def _on_shortfall(held: Problem, parts: dict[Any, IntArray], covered: BoolArray, level: float) -> list[str]:
    """Sentences on where the sets or intervals clearly hold the truth less often than they should."""

    def falls_short(rows: IntArray, margin: float) -> bool:
        n_independent = len(np.unique(held.fold_groups[rows]))
        chance = _CLEAR_SHORTFALL * np.sqrt(level * (1 - level) / n_independent)
        return len(rows) >= _FEWEST_ROWS_TO_JUDGE and _mean_over(held, covered, rows) < level - max(margin, chance)

    sentences, subject = [], f"{'Sets' if held.has_classes else 'Intervals'} at {as_level(level)}"
    if falls_short(np.arange(len(held)), _MARGIN_OVERALL):
        sentences.append(f"{subject} fall short: they cover only {held.mean(covered):.0%} of the held-out rows.")
    margin = _MARGIN_FOR_CLASS if held.has_classes else _MARGIN_FOR_FIFTH
    short = {name: _mean_over(held, covered, rows) for name, rows in parts.items() if falls_short(rows, margin)}
    if not short:
        return sentences
    worst = min(short, key=short.__getitem__)
    if held.has_classes:
        where = f"of the rows of class {in_quotes([worst])}; ask for sets per class to reach the level in each"
    else:
        where = f"in the {worst} of the predictions"
    return [*sentences, f"{subject} cover only {short[worst]:.0%} {where}."]


def _on_leaks(columns: list[str]) -> list[str]:
    return [
        f"A leak is suspected: the column {in_quotes([name])} alone gives the target away. "
        "Leave it out, unless it is known before the target is."
        for name in columns
    ]


def _on_drift(columns: list[str], held: Problem, predicted: AnyArray, plan: Plan) -> list[str]:
    sentences = []
    if columns:
        sentences.append(f"The held-out rows have drifted from the training rows in {in_quotes(columns)}.")
    if plan.in_time_order and not held.has_classes:
        errors = predicted - held.y
        bias = held.mean(errors)
        if abs(bias) > max(3 * held.mean_error(errors), _NOTABLE_BIAS * held.y.std()):
            direction = "high" if bias > 0 else "low"
            sentences.append(
                f"The target drifts: predictions for later rows are {rounded(abs(bias))} too {direction} on average."
            )
    return sentences


def _on_folds(problem: Problem, plan: Plan) -> list[str]:
    notes = []
    if plan.time_column is not None:
        notes.append(
            f"The rows were held out in the order of the model's time column, {in_quotes([plan.time_column])}."
        )
    n_copies = len(problem) - problem.n_fold_groups
    if problem.groups is None and n_copies:
        notes.append(f"Rows that repeat another row: {n_copies:,}. None was scored by a model that had seen its copy.")
    if plan.n_dropped:
        related = "copies" if problem.groups is None else "copies, or rows of their group,"
        notes.append(f"Rows set aside for having {related} on the other side of a split: {plan.n_dropped:,}.")
    return notes
