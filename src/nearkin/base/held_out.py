"""Score leave-one-out answers with any scikit-learn scorer."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, clone, is_classifier
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, cross_val_predict
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metaestimators import available_if

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.base.contract import PicksLabels, Responses

# The name of a scikit-learn scorer, a scorer, or None for the estimator's own score.
Scorer = str | Callable[..., float] | None
_JACKKNIFE_GROUPS = 20


class Training(NamedTuple):
    """What a search was given. ``groups`` label the rows that are left out together: copies, and the user's groups."""

    X: Data
    y: Data
    groups: IntArray | None
    fit_params: dict[str, Data]


class HeldOut(BaseEstimator):
    """Stands in for a fitted estimator before a scorer, and answers for each row as if fitted without it.

    ``responses`` are the predictions or probabilities from a shortcut. Without them, it refits when first asked.
    """

    def __init__(self, model: BaseEstimator, responses: Responses | None, data: Training, n_jobs: int | None) -> None:
        self.model, self.responses, self.data, self.n_jobs = model, responses, data, n_jobs
        self._rows: slice | IntArray = slice(None)
        self._answers: dict[str, Any] = {}
        if responses is not None:
            self._answers["predict_proba" if is_classifier(model) else "predict"] = responses

    def __sklearn_tags__(self) -> Tags:
        return get_tags(self.model)

    @property
    def classes_(self) -> AnyArray | list[AnyArray]:
        if self.responses is not None:
            return self.model.classes_
        labels = np.asarray(self.data.y)
        return [np.unique(each) for each in labels.T] if labels.size > len(labels) else np.unique(labels)

    def only(self, rows: IntArray) -> "HeldOut":
        part = copy.copy(self)
        part._rows = rows
        return part

    def predict(self, X: Data = None) -> AnyArray:
        if "predict" not in self._answers and self.responses is not None:
            self._answers["predict"] = self._most_probable(self.responses)
        return self._answer("predict")

    @available_if(lambda self: hasattr(self.model, "predict_proba"))
    def predict_proba(self, X: Data = None) -> Responses:
        return self._answer("predict_proba")

    @available_if(lambda self: self.responses is None and hasattr(self.model, "decision_function"))
    def decision_function(self, X: Data = None) -> FloatArray:
        return self._answer("decision_function")

    def score(self, X: Data, y: Data) -> float:
        return float((ClassifierMixin if is_classifier(self.model) else RegressorMixin).score(self, X, y))

    def _most_probable(self, responses: Responses) -> AnyArray:
        if isinstance(self.model, PicksLabels):
            return self.model._labels_from(responses)
        return self.model.classes_[np.argmax(responses, axis=1)]

    def _for_numbered_classes(self) -> BaseEstimator:
        """For probabilities, ``cross_val_predict`` fits on class positions, so class weights must name those."""
        if isinstance(classes := self.classes_, list):
            return self.model
        renumbered = {
            name: {at: weights.get(label, 1.0) for at, label in enumerate(classes.tolist())}
            for name, weights in self.model.get_params().items()
            if name.endswith("class_weight") and isinstance(weights, dict)
        }
        return clone(self.model).set_params(**renumbered)

    def _answer(self, method: str) -> Any:
        if method not in self._answers:
            X, y, groups, params = self.data
            splits = LeaveOneOut() if groups is None else LeaveOneGroupOut().split(X, y, groups)
            options = {"cv": splits, "n_jobs": self.n_jobs, "params": params, "method": method}
            model = self.model if method == "predict" else self._for_numbered_classes()
            self._answers[method] = cross_val_predict(model, X, y, **options)
        answer = self._answers[method]
        return [each[self._rows] for each in answer] if isinstance(answer, list) else answer[self._rows]


def clustered_error(values: FloatArray, groups: IntArray, weights: FloatArray | None = None) -> float:
    """The standard error of a weighted mean, where only rows of different groups are independent."""
    shares = np.full(len(values), 1 / len(values)) if weights is None else weights / weights.sum()
    count = np.count_nonzero(np.bincount(groups, shares))
    totals = np.bincount(groups, shares * (values - shares @ values))
    return float(np.sqrt(totals @ totals * count / (count - 1))) if count > 1 else np.nan


class Scoring:
    """A scorer bound to the rows. Common scores are taken row by row, which is quicker and gives their spread."""

    def __init__(self, estimator: BaseEstimator, scoring: Scorer, X: Data, y: Data) -> None:
        if isinstance(scoring, list | tuple | set | dict):
            raise ValueError("scoring must be one scorer: a name or a callable.")
        self._scorer = check_scoring(estimator, scoring)
        self._name = scoring or ("accuracy" if is_classifier(estimator) else "r2")
        self._X, self._y = indexable(X)[0], np.asarray(y)

    def score(self, answers: HeldOut) -> tuple[float, float]:
        """The score, and the standard deviation of the rows' own scores, or NaN if they have none."""
        by_row = self._by_row(answers)
        if by_row is None:
            return float(self._scorer(answers, self._X, self._y)), np.nan
        return float(by_row.mean()), float(by_row.std())

    def standard_error(self, answers: HeldOut) -> float:
        """From the rows' own scores, or else by a jackknife. Rows that are left out together count as one."""
        rows = np.arange(len(self._y))
        units = rows if answers.data.groups is None else answers.data.groups
        if (by_row := self._by_row(answers)) is not None:
            return float(np.nan_to_num(clustered_error(by_row, units)))
        groups, scores = min(_JACKKNIFE_GROUPS, units.max() + 1), []
        for group in range(groups):
            kept = rows[units % groups != group]
            try:
                scores.append(self._scorer(answers.only(kept), _safe_indexing(self._X, kept), self._y[kept]))
            except ValueError:  # The group held the only rows of a class.
                continue
        finite = np.array(scores)[np.isfinite(scores)]
        return float(np.sqrt(groups - 1) * finite.std()) if len(finite) else 0.0

    def _by_row(self, answers: HeldOut) -> FloatArray | None:
        if self._y.ndim != 1:
            return None
        if self._name == "accuracy":
            return (answers.predict() == self._y).astype(np.float64)
        if self._name not in ("r2", "neg_mean_squared_error", "neg_mean_absolute_error"):
            return None
        targets = self._y.astype(np.float64)
        errors = np.abs(answers.predict() - targets)
        if self._name == "r2":
            spread = np.ptp(targets)  # Squares in the targets' own unit may overflow or underflow.
            return 1 - (errors / spread) ** 2 / ((targets - targets[0]) / spread).var() if spread > 0 else None
        return -(errors**2) if self._name == "neg_mean_squared_error" else -errors
