"""How well does a model predict rows that it has not seen, beside simpler ones?"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import recall_score
from sklearn.pipeline import make_pipeline

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.diagnostics import _trial as trial
from nearkin.diagnostics._problem import Problem, known_warnings_ignored, read_problem
from nearkin.estimators.base.validation import check_level

MODEL = "model"
_BASELINES = {"plain k-NN": trial.tuned_neighbors, "linear": trial.linear_model, "constant": trial.constant_model}
_LEAST_PROBABILITY = 1e-6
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
        ``lead`` and its paired ``lead_error``; and ``balanced_accuracy`` and ``log_loss``, or ``rmse`` and ``mae``.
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
    folds: list[tuple[IntArray, IntArray]]
    models: list[Any]
    n_rows: int
    target: str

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
        if self.n_folds == 1:
            return f"{len(self.rows):,} rows held out of {self.n_rows:,}"
        return f"{self.n_folds}-fold cross-validation of {self.n_rows:,} rows"

    @property
    def verdict(self) -> str:
        """How the model stands to the baselines, in plain words. A clear gap is two standard errors or more."""
        if not self._lead("constant") > 0:
            guess = "the commonest class" if self.classes is not None else "the average"
            return f"The model does not clearly beat always guessing {guess}."
        rival = max(["plain k-NN", "linear"], key=lambda name: self.scores[name]["score"])
        called = "a linear model" if rival == "linear" else "plain k-NN"
        return {
            1: f"The model clearly beats every baseline, the best of which is {called}.",
            0: f"The model clearly beats guessing, and is about as good as {called}.",
            -1: f"The model clearly beats guessing, but {called} does better.",
        }[self._lead(rival)]

    def to_frame(self) -> pd.DataFrame:
        """``scores`` as a pandas frame, with a row per model."""
        return pd.DataFrame([{"model": name, **scores} for name, scores in self.scores.items()])

    def __repr__(self) -> str:
        table = self.to_frame().drop(columns=["lead", "lead_error"]).rename(columns={"score": self.scoring})
        lines = [self.verdict, f"From {self.method}:", table.to_string(index=False, float_format=_figure)]
        if self.coverage is not None:
            kind = "sets" if self.classes is not None else "intervals"
            lines.append(f"Prediction {kind} at {self.level:.0%} cover {self.coverage:.1%} of the held-out rows.")
        if self.unanswered:
            lines.append(f"The model had no answer for {self.unanswered:,} rows, which are scored as the mean.")
        return "\n".join(lines)

    def _lead(self, name: str) -> int:
        lead, error = self.scores[name]["lead"], self.scores[name]["lead_error"]
        return int(np.sign(lead)) if abs(lead) > max(2 * error, 1e-6) else 0


def evaluate(
    X: Data,
    y: Data,
    estimator: Any = None,
    *,
    task: str = "auto",
    cv: Any = 5,
    level: float = 0.9,
    max_rows: int | None = 200_000,
    random_state: Any = 0,
) -> Evaluation:
    """Score a model on held-out rows, beside a constant, a linear model and k-NN on equally weighted columns.

    Everything that a model learns, its scales, weights and settings included, is learned anew in each fold.

    Parameters
    ----------
    X : table, array or sparse matrix of shape (rows, columns)
    y : labels or numbers of shape (rows,)
    estimator : estimator, optional
        It is cloned, and gets a :class:`~nearkin.TableEncoder` in front if it needs one. By default a table model,
        or tuned k-NN for an array.
    task : {"auto", "classification", "regression"}
        Used only without an estimator.
    cv : int or scikit-learn splitter
        The number of shuffled, stratified folds, of which only the first is used above 5,000 rows. For rows in time
        order, give a ``TimeSeriesSplit``.
    level : float
        The coverage at which prediction sets or intervals are checked.
    max_rows : int or None
        Larger data is sampled.
    random_state : int, Generator or None

    Examples
    --------
    >>> import numpy as np
    >>> from nearkin.diagnostics import evaluate
    >>> x = np.linspace(0, 10, 200)
    >>> evaluate(x[:, None], np.sin(x)).scores["model"]["score"] > 0.99
    True
    """
    level, rng = check_level(level), np.random.default_rng(random_state)
    problem = read_problem(X, y, task, estimator).sample(max_rows, rng)
    folds = list(cv.split(problem.rows[:, None], problem.y)) if hasattr(cv, "split") else problem.folds(cv, rng)
    if len(problem) > trial.MOST_ROWS_FOR_ALL_FOLDS and not hasattr(cv, "split"):
        folds = folds[:1]
    folds = [(np.sort(train), np.sort(test)) for train, test in folds]
    trials: dict[str, list[trial.Trial]] = {name: [] for name in (MODEL, *_BASELINES)}
    chances: dict[str, list[FloatArray]] = {name: [] for name in trials}
    covers: dict[float, list[Any]] = {each: [] for each in sorted({*_LEVELS, level})}
    for fold in folds:
        raw, plain = problem.split(*fold, encode=False), problem.split(*fold, encode=True, weighted=False)
        for name in trials:
            train, test = raw if name == MODEL else plain
            model = model_for(train, estimator) if name == MODEL else _BASELINES[name](train)
            trials[name].append(trial.run_trial(model, train, test))
            if problem.has_classes and hasattr(model, "predict_proba"):
                chances[name].append(probabilities_of(model, test.X, problem.classes))
        predictor, queries = innermost(trials[MODEL][-1].model, raw[1].X)
        for each, found in covers.items():
            found.extend(_cover(predictor, queries, raw[1].y, each))

    held = np.concatenate([test for _, test in folds])
    actual, own = problem.y[held], trial.merits(problem, problem.y[held], trials[MODEL])
    means = {each: np.mean(found, axis=0).tolist() for each, found in covers.items() if found}
    return Evaluation(
        task=problem.task,
        scoring=trial.scoring_of(problem),
        scores={name: _scores(problem, held, trials[name], chances[name], own) for name in trials},
        rows=problem.rows[held],
        actual=actual,
        predicted=np.concatenate([each.predicted for each in trials[MODEL]]),
        classes=problem.classes if problem.has_classes else None,
        probabilities=np.concatenate(chances[MODEL]) if chances[MODEL] else None,
        level=level,
        coverages={each: mean[0] for each, mean in means.items()},
        spreads={each: mean[1] for each, mean in means.items()},
        unanswered=sum(each.unanswered for each in trials[MODEL]),
        folds=[(problem.rows[train], problem.rows[test]) for train, test in folds],
        models=[each.model for each in trials[MODEL]],
        n_rows=len(problem),
        target=problem.target,
    )


def model_for(train: Problem, estimator: Any) -> Any:
    """A fresh model that takes the problem's rows as they are."""
    if estimator is None:
        return train.table_model() if train.is_raw else trial.tuned_neighbors(train)
    return make_pipeline(train.encoder(), clone(estimator)) if train.needs_encoding(estimator) else clone(estimator)


@known_warnings_ignored()
def probabilities_of(model: Any, X: Data, classes: AnyArray) -> FloatArray:
    """A column for each of ``classes``, of which the model may have met only some."""
    probabilities = np.zeros((X.shape[0], len(classes)))
    probabilities[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(X)
    return probabilities


@known_warnings_ignored()
def innermost(model: Any, X: Data) -> tuple[Any, Data]:
    """The predictor inside any pipelines and searches, and X as it reaches that predictor."""
    if hasattr(model, "best_estimator_"):
        return innermost(model.best_estimator_, X)
    if hasattr(model, "steps"):
        return innermost(model[-1], model[:-1].transform(X) if len(model) > 1 else X)
    return model, X


@known_warnings_ignored()
def _cover(model: Any, X: Data, y: AnyArray, level: float) -> list[tuple[bool, float]]:
    """For each row, whether its set or interval holds the target, and the size or width; nothing without either."""
    if hasattr(model, "predict_set"):
        return [(label in labels, len(labels)) for label, labels in zip(y, model.predict_set(X, level), strict=True)]
    if hasattr(model, "predict_interval"):
        low, high = model.predict_interval(X, level).T
        return list(zip((low <= y) & (y <= high), high - low, strict=True))
    return []


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _scores(
    problem: Problem, held: IntArray, trials: list[trial.Trial], chances: list[FloatArray], own: FloatArray
) -> dict[str, float]:
    actual, predicted = problem.y[held], np.concatenate([each.predicted for each in trials])
    merits = trial.merits(problem, actual, trials)
    scores = {
        "score": merits.mean(),
        "standard_error": trial.score_error(problem, actual, merits),
        "lead": (own - merits).mean(),
        "lead_error": trial.standard_error(own - merits),
    }
    if not problem.has_classes:
        errors = np.abs(predicted - actual)
        scores |= {"rmse": np.sqrt((errors**2).mean()), "mae": errors.mean()}
    else:
        scores["balanced_accuracy"] = recall_score(actual, predicted, labels=np.unique(actual), average="macro")
        given = np.concatenate(chances)[np.arange(len(held)), problem.codes[held]] if chances else np.nan
        scores["log_loss"] = np.log(1 / np.maximum(given, _LEAST_PROBABILITY)).mean()
    return {name: float(value) for name, value in scores.items()}
