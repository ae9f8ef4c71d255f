"""How well does a model predict rows that it has not seen, beside simpler ones?"""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, clone
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.base.copies import near_copy_notes
from nearkin.base.validation import check_level
from nearkin.diagnostics import _trial as trial
from nearkin.diagnostics._folds import Splits, held_out_folds
from nearkin.diagnostics._problem import Fold, Problem, Seed, known_warnings_ignored, read_problem
from nearkin.search.metric import resolve_metric
from nearkin.store.snapshot import Batch, Store

MODEL = "model"
_BASELINES = {"plain k-NN": trial.tuned_neighbors, "linear": trial.linear_model, "constant": trial.constant_model}
# Where one class has this share of the rows, guessing it is nearly as accurate as any model can be.
_LOPSIDED = 0.8
# A class is neglected if its sets fall this far short of the level, over enough rows to tell.
_NEGLECT, _FEWEST_TO_JUDGE = 0.2, 20
_LEVELS = (0.5, 0.8, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The result of :func:`evaluate`.

    Attributes
    ----------
    task : {"classification", "regression"}
    scoring : {"accuracy", "R²"}
    scores : dict
        For "model", "plain k-NN", "linear" and "constant": a dict of ``score`` and its ``standard_error``; the model's
        ``lead`` and its paired ``lead_error``; and ``rmse`` and ``mae``, or else ``balanced_accuracy``,
        ``log_loss``, ``auc`` (the mean over the classes), ``log_loss_lead`` and ``log_loss_lead_error``.
    rows, actual, predicted : ndarray of shape (held out,)
        The held-out rows' positions in X, their targets, and the model's predictions.
    classes : ndarray or None
    probabilities : ndarray of shape (held out, classes) or None
    level : float
    coverages, spreads : dict
        For a model with prediction sets or intervals, by level: how often they hold the target, and their mean size
        or width. The levels are 0.5, 0.8, 0.95 and ``level``.
    unanswered : int
        The rows for which the model predicted NaN. They are scored as the training mean.
    folds : list of (ndarray, ndarray)
        The positions in X of each fold's training and held-out rows.
    models : list of estimator
        The model of each fold.
    n_rows : int
    target : str
    in_time_order : bool
    n_groups : int or None
    notes : list of str
        What else bears on the scores: copies, near copies, and classes that the sets neglect.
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
        """What the verdict rests on: ``scoring``, or "log loss" where accuracy cannot tell a model from a guess."""
        if self.probabilities is None:
            return self.scoring
        is_blind = self._lead("constant", "log_loss_lead") > 0 >= self._lead("constant", "lead")
        return "log loss" if is_blind or 1 > self.scores["constant"]["score"] >= _LOPSIDED else self.scoring

    @property
    def verdict(self) -> str:
        """How the model stands to the baselines, in plain words. A clear gap is two standard errors or more."""
        by_loss = self.judged_by == "log loss"
        lead, subject = ("log_loss_lead", "By log loss, the model") if by_loss else ("lead", "The model")
        if not self._lead("constant", lead) > 0:
            guess = "the commonest class" if self.classes is not None else "the average"
            return f"{subject} does not clearly beat always guessing {guess}."
        rival = min(["plain k-NN", "linear"], key=lambda name: self.scores[name][lead])
        called = "a linear model" if rival == "linear" else "plain k-NN"
        return {
            1: f"{subject} clearly beats every baseline, the best of which is {called}.",
            0: f"{subject} clearly beats guessing, and is about as good as {called}.",
            -1: f"{subject} clearly beats guessing, but {called} does better.",
        }[self._lead(rival, lead)]

    def to_frame(self) -> pd.DataFrame:
        """``scores`` as a pandas frame, with a row per model."""
        return pd.DataFrame([{"model": name, **scores} for name, scores in self.scores.items()])

    def __repr__(self) -> str:
        table = self.to_frame().filter(regex="^(?!.*lead)").rename(columns={"score": self.scoring})
        lines = [self.verdict, f"From {self.method}:", table.to_string(index=False, float_format=_figure)]
        if self.coverage is not None:
            kind = "sets" if self.classes is not None else "intervals"
            lines.append(f"Prediction {kind} at {self.level:.0%} cover {self.coverage:.1%} of the held-out rows.")
        if self.unanswered:
            lines.append(f"The model had no answer for {self.unanswered:,} rows, which are scored as the mean.")
        return "\n".join([*lines, *self.notes])

    def _lead(self, name: str, kind: str) -> int:
        lead, error = self.scores[name][kind], self.scores[name][f"{kind}_error"]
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
    level: float = 0.9,
    max_rows: int | None = 200_000,
    random_state: Seed = 0,
) -> Evaluation:
    """Score a model on held-out rows, beside a constant, a linear model and k-NN on equally weighted columns.

    Everything that a model learns, its scales, weights and settings included, is learned anew in each fold. No row is
    scored by a model that has seen a copy of it, or a row of its group.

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
        The number of shuffled, stratified folds, of which only the first is used above 5,000 rows or groups,
        unless fewer than 1,000 rows are outside the commonest class.
    groups : array-like of shape (rows,), optional
        Labels rows that belong together, such as one patient's visits. A model that takes ``groups`` gets them too.
    time : numbers or dates of shape (rows,), optional
        Predict rows only from earlier ones. The later half is held out in ``cv`` stretches; above 5,000 rows, only the
        last 1 / ``cv`` of them.
    sample_weight : array-like of shape (rows,), optional
        Weighs each row in the scores, and in fitting if the model takes weights.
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
    whole = read_problem(X, y, task, estimator, groups=groups, sample_weight=sample_weight)
    level, rng = check_level(level), np.random.default_rng(random_state)
    problem = whole.sample(max_rows, rng)
    folds, set_aside = held_out_folds(whole, problem, cv, time, rng)
    trials: dict[str, list[trial.Trial]] = {name: [] for name in (MODEL, *_BASELINES)}
    chances: dict[str, list[FloatArray]] = {name: [] for name in trials}
    covers: dict[float, list[tuple[bool, float]]] = {each: [] for each in sorted({*_LEVELS, level})}
    notes = _on_copies(problem, set_aside)
    for fold in folds:
        raw, plain = problem.split(*fold, encode=False), problem.split(*fold, encode=True, weighted=False)
        notes += _on_near_copies(plain[0]) if fold is folds[0] else []
        for name in trials:
            train, test = raw if name == MODEL else plain
            model = model_for(train, estimator) if name == MODEL else _BASELINES[name](train)
            trials[name].append(trial.run_trial(model, train, test))
            if problem.has_classes and hasattr(model, "predict_proba"):
                chances[name].append(probabilities_of(model, test.X, problem.classes))
        predictor, queries = innermost(trials[MODEL][-1].model, raw[1].X)
        for each, found in covers.items():
            found.extend(_cover(predictor, queries, raw[1].y, each))

    held = problem.take(np.concatenate([test for _, test in folds]))
    answers = {name: _Answers.of(held, problem.classes, trials[name], chances[name]) for name in trials}
    checked = {each: np.array(found, dtype=float) for each, found in covers.items() if found}
    if checked and problem.has_classes:
        notes += _on_neglected_classes(held, checked[level][:, 0], level)
    return Evaluation(
        task=problem.task,
        scoring=trial.scoring_of(problem),
        scores={name: _scores(held, problem.classes, each, answers[MODEL]) for name, each in answers.items()},
        rows=held.rows,
        actual=held.y,
        predicted=answers[MODEL].predicted,
        classes=problem.classes if problem.has_classes else None,
        probabilities=answers[MODEL].probabilities,
        level=level,
        coverages={each: held.mean(found[:, 0]) for each, found in checked.items()},
        spreads={each: held.mean(found[:, 1]) for each, found in checked.items()},
        unanswered=sum(each.unanswered for each in trials[MODEL]),
        folds=[(problem.rows[train], problem.rows[test]) for train, test in folds],
        models=[each.model for each in trials[MODEL]],
        n_rows=len(problem),
        target=problem.target,
        in_time_order=time is not None,
        n_groups=None if problem.groups is None else len(np.unique(problem.groups)),
        notes=notes,
    )


def model_for(train: Problem, estimator: BaseEstimator | None) -> BaseEstimator:
    """A fresh model that takes the problem's rows as they are."""
    if estimator is None:
        return train.table_model() if train.is_raw else trial.tuned_neighbors(train)
    return make_pipeline(train.encoder(), clone(estimator)) if train.needs_encoding(estimator) else clone(estimator)


@known_warnings_ignored()
def probabilities_of(model: BaseEstimator, X: Data, classes: AnyArray) -> FloatArray:
    """A column for each of ``classes``, of which the model may have met only some."""
    probabilities = np.zeros((X.shape[0], len(classes)))
    probabilities[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(X)
    return probabilities


@known_warnings_ignored()
def innermost(model: BaseEstimator, X: Data) -> tuple[BaseEstimator, Data]:
    """The predictor inside any pipelines and searches, and X as it reaches that predictor."""
    if hasattr(model, "best_estimator_"):
        return innermost(model.best_estimator_, X)
    if hasattr(model, "steps"):
        return innermost(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    return model, X


@known_warnings_ignored()
def _cover(model: BaseEstimator, X: Data, y: AnyArray, level: float) -> list[tuple[bool, float]]:
    """For each row, whether its set or interval holds the target, and the size or width; nothing without either."""
    if hasattr(model, "predict_set"):
        return [(label in labels, len(labels)) for label, labels in zip(y, model.predict_set(X, level), strict=True)]
    if hasattr(model, "predict_interval"):
        low, high = model.predict_interval(X, level).T
        return list(zip((low <= y) & (y <= high), high - low, strict=True))
    return []


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


class _Answers(NamedTuple):
    """One model's answers for the held-out rows, with each row's merit and log loss."""

    predicted: AnyArray
    probabilities: FloatArray | None
    merits: FloatArray
    surprises: FloatArray

    @classmethod
    def of(cls, held: Problem, classes: AnyArray, trials: list[trial.Trial], chances: list[FloatArray]) -> Self:
        predicted, probabilities = trial.predictions(trials), np.concatenate(chances) if chances else None
        surprises = np.full(len(held), np.nan)
        if probabilities is not None:
            surprises = trial.surprises(probabilities, np.searchsorted(classes, held.y))
        return cls(predicted, probabilities, trial.merits(held, predicted), surprises)


def _scores(held: Problem, classes: AnyArray, its: _Answers, model: _Answers) -> dict[str, float]:
    scores = {
        "score": held.mean(its.merits),
        "standard_error": trial.score_error(held, its.merits),
        "lead": held.mean(model.merits - its.merits),
        "lead_error": held.mean_error(model.merits - its.merits),
    }
    if not held.has_classes:
        errors = np.abs(its.predicted - held.y)
        return scores | {"rmse": held.mean(errors**2) ** 0.5, "mae": held.mean(errors)}
    weights = np.ones(len(held)) if held.weights is None else held.weights
    totals, right = np.bincount(held.codes, weights), np.bincount(held.codes, weights * its.merits)
    present, areas = held.classes[totals > 0], []
    if its.probabilities is not None and len(present) > 1:
        columns = its.probabilities[:, np.searchsorted(classes, present)].T
        pairs = zip(present, columns, strict=True)
        areas = [roc_auc_score(held.y == each, column, sample_weight=weights) for each, column in pairs]
    return scores | {
        "balanced_accuracy": float(np.mean(right[totals > 0] / totals[totals > 0])),
        "log_loss": held.mean(its.surprises),
        "auc": float(np.mean(areas)) if areas else np.nan,
        "log_loss_lead": held.mean(its.surprises - model.surprises),
        "log_loss_lead_error": held.mean_error(its.surprises - model.surprises),
    }


def _on_copies(problem: Problem, set_aside: int) -> list[str]:
    notes = []
    if problem.groups is None and (copies := len(problem) - problem.n_units):
        notes.append(f"Rows that repeat another row: {copies:,}. None was scored by a model that had seen its copy.")
    if set_aside:
        kin = "copies" if problem.groups is None else "copies, or rows of their group,"
        notes.append(f"Rows set aside for having {kin} on the other side of a split: {set_aside:,}.")
    return notes


def _on_near_copies(train: Problem) -> list[str]:
    if train.groups is not None:
        return []
    return near_copy_notes(Store(Batch(train.X, {"groups": train.units}, ()), resolve_metric("euclidean")), None)


def _on_neglected_classes(held: Problem, covered: FloatArray, level: float) -> list[str]:
    sizes = np.bincount(held.codes)
    shares = np.where(sizes >= _FEWEST_TO_JUDGE, np.bincount(held.codes, covered) / sizes, 1)
    if shares.min() > level - _NEGLECT:
        return []
    name = str(held.classes[shares.argmin()])
    return [
        f"Sets at {level:.0%} hold only {shares.min():.0%} of the rows of class {name!r}. "
        "Sets per class hold the level for each."
    ]
