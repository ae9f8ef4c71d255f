"""Choose settings by leave-one-out, from as few searches as the estimator allows."""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.stats import rankdata
from sklearn.base import (
    BaseEstimator,
    ClassifierMixin,
    MetaEstimatorMixin,
    RegressorMixin,
    clone,
    is_classifier,
    is_regressor,
)
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import LeaveOneGroupOut, LeaveOneOut, ParameterGrid, cross_val_predict
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin.base.batches import group_codes
from nearkin.base.contract import LeavesOneOut, PicksLabels, Responses, Setting
from nearkin.base.copies import first_copies, leave_out_groups, table_codes
from nearkin.base.explanation import Explanation
from nearkin.base.held_out import row_scores, standard_error
from nearkin.base.targets import TargetCodec
from nearkin.base.validation import check_row_weights
from nearkin.data.inference import infer_types
from nearkin.data.table import read_table
from nearkin.storage.pickling import HasState

Grid = Mapping[str, Sequence[Any]]

# +1 where a larger value gives a smoother model, -1 where a smaller one does. Earlier names take precedence.
_SMOOTHER = {
    **dict.fromkeys(["n_neighbors", "span", "bandwidth", "radius", "width", "alpha", "smoothing"], 1),
    **dict.fromkeys(["power", "degree", "n_centers", "epsilon"], -1),
}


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
            return float(np.nan_to_num(standard_error(by_row, units)))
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
            return row_scores(self._y, answers.predict(), has_classes=True)
        if self._name not in ("r2", "neg_mean_squared_error", "neg_mean_absolute_error"):
            return None
        targets = self._y.astype(np.float64)
        errors = np.abs(answers.predict() - targets)
        if self._name == "r2":
            return row_scores(targets, answers.predict(), has_classes=False) if np.ptp(targets) > 0 else None
        return -(errors**2) if self._name == "neg_mean_squared_error" else -errors


def _best_has(name: str) -> Callable[["LeaveOneOutSearch"], bool]:
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), name)


class LeaveOneOutSearch(MetaEstimatorMixin, HasState, BaseEstimator):
    """Try every setting in a grid, predicting each row from all the others.

    It reads like ``GridSearchCV``. One neighbour search serves every k and weighting; likewise for a radius, LOESS's
    span, Shepard's power and an RBF's width. Other parameters cost one fit for each value. An estimator with no such
    shortcut, a pipeline for one, is fitted again without each row. Copies of a row are left out with it.

    Parameters
    ----------
    estimator : estimator
        It is cloned for each setting.
    param_grid : dict or list of dicts
        Values to try for each parameter.
    scoring : str or callable, optional
        Any scikit-learn scorer, applied once to the predictions for all rows. By default, accuracy or R².
    n_jobs : int, optional
        Processes for refitting, where there is no shortcut. The estimator's own ``n_jobs`` governs its search.
    refit : bool, default=True
        Whether to fit ``best_estimator_``.

    Attributes
    ----------
    best_params_, best_score_, best_index_, best_estimator_
        As in ``GridSearchCV``.
    best_score_error_ : float
        The standard error of ``best_score_``.
    one_se_params_ : dict
        The smoothest setting that scores within one standard error of the best.
    cv_results_ : dict of arrays
        The curve: ``params``, ``param_<name>``, ``mean_test_score`` and ``rank_test_score``. Scores that are a mean
        over rows have ``std_test_score`` too. A setting that fails, or leaves a row unpredicted, scores NaN.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from nearkin import KNeighborsClassifier, LeaveOneOutSearch
    >>> grid = {"n_neighbors": range(1, 31), "weights": ["uniform", "distance"]}
    >>> search = LeaveOneOutSearch(KNeighborsClassifier(), grid).fit(*load_iris(return_X_y=True))
    >>> round(search.best_score_, 2)
    0.98
    """

    __module__ = "nearkin"

    def __init__(
        self,
        estimator: BaseEstimator,
        param_grid: Grid | Sequence[Grid],
        *,
        scoring: Scorer = None,
        n_jobs: int | None = None,
        refit: bool = True,
    ) -> None:
        self.estimator, self.param_grid = estimator, param_grid
        self.scoring, self.n_jobs, self.refit = scoring, n_jobs, refit

    def __sklearn_tags__(self) -> Tags:
        tags = deepcopy(get_tags(self.estimator))
        tags.transformer_tags, tags.target_tags.required = None, True
        return tags

    def fit(self, X: Data, y: Data, groups: Data = None, **fit_params: Data) -> Self:
        """Score every setting.

        Parameters
        ----------
        X, y
            As for the estimator.
        groups : array-like of shape (rows,), optional
            Labels rows that belong together, and are left out together.
        **fit_params
            Such as ``sample_weight``. They go to the estimator but not to the scorer.
        """
        if groups is not None and has_fit_parameter(self.estimator, "groups"):
            fit_params["groups"] = groups
        if y is None:
            raise ValueError("LeaveOneOutSearch requires y to be passed, but the target y is None.")
        given = y.toarray() if sparse.issparse(y) else y
        y = TargetCodec.of(given).encode(given) if is_regressor(self.estimator) else given
        settings, scoring = list(ParameterGrid(self.param_grid)), Scoring(self.estimator, self.scoring, X, y)
        if not settings:
            raise ValueError("param_grid holds no setting to try.")
        scores, spreads = np.full(len(settings), np.nan), np.full(len(settings), np.nan)
        errors: list[ValueError] = []
        best, best_answers = 0, None
        data = Training(X, y, _left_out_together(self.estimator, X, np.asarray(y), groups), fit_params)
        for position, answers in self._held_out(settings, data, groups is not None, errors):
            try:
                scores[position], spreads[position] = scoring.score(answers)
            except ValueError as error:
                errors.append(error)
            lead = scores[position] - (-np.inf if best_answers is None else scores[best])
            if lead > 0 or (position < best and scores[position] == scores[best]):
                best, best_answers = position, answers
        if best_answers is None:
            raise errors[0] if errors else ValueError("No setting gives a finite score for all rows.")
        if failed := int(np.isnan(scores).sum()):
            reason = f"The first error was: {errors[0]}" if errors else "They leave rows without a prediction."
            warnings.warn(f"{failed} of {len(settings)} settings score NaN. {reason}", FitFailedWarning, stacklevel=2)
        self._record(settings, scores, spreads, scoring.standard_error(best_answers))
        if self.refit:
            self.best_estimator_ = self._with(self.best_params_).fit(X, given, **fit_params)
        return self

    def _with(self, setting: Setting) -> BaseEstimator:
        return clone(self.estimator).set_params(**clone(dict(setting), safe=False))

    def _held_out(
        self, settings: Sequence[Setting], data: Training, has_groups: bool, errors: list[ValueError]
    ) -> Iterator[tuple[int, HeldOut]]:
        """Each setting's leave-one-out answers, from one fit per group of settings that differ in swept parameters."""
        swept = self.estimator._swept if isinstance(self.estimator, LeavesOneOut) else frozenset()
        groups: dict[Hashable, list[int]] = {}
        for position, setting in enumerate(settings):
            shared = tuple((name, None if name in swept else _identity(value)) for name, value in setting.items())
            groups.setdefault(shared, []).append(position)
        waiting = list(groups.values())
        while waiting:
            group = waiting.pop(0)
            try:
                fitted = self._with(settings[group[0]])
                varying = [{name: each for name, each in settings[at].items() if name in swept} for at in group]
                shortcuts = _shortcuts(fitted, varying, data, has_groups)
                while group:
                    responses = next(shortcuts)
                    estimator = self._with(settings[group[0]]) if responses is None else fitted
                    yield group.pop(0), HeldOut(estimator, responses, data, self.n_jobs)
            except ValueError as error:  # Halve the group until the settings at fault stand alone.
                if len(group) > 1:
                    waiting += [group[: len(group) // 2], group[len(group) // 2 :]]
                else:
                    errors.append(error)

    def _record(self, settings: Sequence[Setting], scores: FloatArray, spreads: FloatArray, error: float) -> None:
        ranked = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
        self.cv_results_: dict[str, Any] = {}
        for name in sorted({name for setting in settings for name in setting}):
            values = np.fromiter((setting.get(name) for setting in settings), object, len(settings))
            if all(isinstance(each, int | float | np.number) for each in values):
                values = np.array(values.tolist())
            self.cv_results_[f"param_{name}"] = np.ma.array(values, mask=[name not in each for each in settings])
        self.cv_results_.update(params=list(settings), mean_test_score=scores)
        if np.isfinite(spreads).any():
            self.cv_results_["std_test_score"] = spreads
        self.cv_results_["rank_test_score"] = rankdata(-ranked, method="min").astype(np.int32)
        self.best_index_ = int(ranked.argmax())
        self.best_params_, self.best_score_ = settings[self.best_index_], float(scores[self.best_index_])
        self.best_score_error_ = error
        close = np.flatnonzero(ranked >= self.best_score_ - error).tolist()
        self.one_se_params_ = settings[max(close, key=lambda at: (_smoothness(settings[at]), scores[at]))]

    def _best(self) -> BaseEstimator:
        check_is_fitted(self, "best_estimator_", msg="This %(name)s has no best_estimator_: fit it, with refit=True.")
        return self.best_estimator_

    def predict(self, X: Data) -> AnyArray:
        """The best estimator's predictions.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        """
        return self._best().predict(X)

    @available_if(_best_has("predict_proba"))
    def predict_proba(self, X: Data) -> Responses:
        """The best estimator's probabilities.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        """
        return self._best().predict_proba(X)

    @available_if(_best_has("explain"))
    def explain(self, X: Data) -> Explanation:
        """The best estimator's explanation.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        """
        return self._best().explain(X)

    def score(self, X: Data, y: Data) -> float:
        """The best estimator's score, by ``scoring``.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        y : array-like of shape (queries,) or (queries, outputs)
            The true targets.
        """
        return float(check_scoring(self._best(), self.scoring)(self._best(), X, y))

    @property
    def classes_(self) -> AnyArray | list[AnyArray]:
        """The best estimator's classes."""
        return self._best().classes_

    @property
    def n_features_in_(self) -> int:
        """The number of columns seen in ``fit``."""
        return int(self._best().n_features_in_)

    @property
    def feature_names_in_(self) -> AnyArray:
        """The names of the columns seen in ``fit``, if they had any."""
        return self._best().feature_names_in_

    def _export(self) -> dict[str, Any]:
        check_is_fitted(self)
        return {
            "settings": self.cv_results_["params"],
            "scores": self.cv_results_["mean_test_score"],
            "spreads": self.cv_results_.get("std_test_score"),
            "error": self.best_score_error_,
            "best_estimator": getattr(self, "best_estimator_", None),
        }

    def _restore(self, state: State) -> None:
        settings, scores = [dict(each) for each in state["settings"]], np.array(state["scores"], dtype=np.float64)
        spreads = np.array(np.nan if state["spreads"] is None else state["spreads"], dtype=np.float64)
        if scores.shape != (len(settings),) or np.isnan(scores).all() or not state["error"] >= 0:
            raise ValueError("There must be one score per setting.")
        self._record(settings, scores, np.broadcast_to(spreads, scores.shape).copy(), float(state["error"]))
        if state["best_estimator"] is not None:
            self.best_estimator_ = state["best_estimator"]


def _identity(value: object) -> object:
    """Equal for equal numbers and names. Other values may not be hashable, and a grid repeats the same objects."""
    return (type(value), value) if isinstance(value, int | float | str | np.generic) else id(value)


def _left_out_together(estimator: BaseEstimator, X: Data, y: AnyArray, groups: Data) -> IntArray | None:
    codes = None if groups is None else np.unique(group_codes(groups, len(y)), return_inverse=True)[1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return copies_and_groups(X, y, codes, declared_types(estimator.get_params()))
    except (TypeError, ValueError):  # The estimator may take more than tables, and has its own words for bad input.
        return codes


def _shortcuts(
    model: BaseEstimator, settings: Sequence[Setting], data: Training, has_groups: bool
) -> Iterator[Responses | None]:
    """Fit the model once, for the responses under each setting; ``None`` where only refitting can tell."""
    X, y, groups, params = data
    takes_groups, rows = has_fit_parameter(model, "groups"), len(np.asarray(y))
    if not _has_shortcut(model, rows) or (has_groups and not takes_groups):
        return iter([None] * len(settings))
    if groups is None or takes_groups:
        model.fit(X, y, **params | ({} if groups is None else {"groups": groups}))
        return model._leave_one_out(settings, X, y, params.get("sample_weight"))
    if not has_fit_parameter(model, "sample_weight"):
        return iter([None] * len(settings))
    # To an eager model, copies are one row with the weight of them all.
    firsts, places = first_copies(groups)
    weights = np.bincount(places, check_row_weights(params.get("sample_weight"), rows))
    X, y = _safe_indexing(X, firsts), np.asarray(y)[firsts]
    model.fit(
        X,
        y,
        **{name: _safe_indexing(each, firsts) for name, each in params.items() if name != "sample_weight"},
        sample_weight=weights,
    )
    return (None if each is None else each[places] for each in model._leave_one_out(settings, X, y, weights))


def _has_shortcut(estimator: BaseEstimator, rows: int) -> bool:
    """A window, or a metric estimated from the rows, would change with each row left out."""
    if not isinstance(estimator, LeavesOneOut) or (getattr(estimator, "max_instances", None) or rows) < rows:
        return False
    is_estimated = getattr(estimator, "metric", None) in ("seuclidean", "mahalanobis")
    return not is_estimated or bool(getattr(estimator, "metric_params", None))


def _smoothness(setting: Setting) -> tuple[float, ...]:
    values = {name.rpartition("__")[2]: value for name, value in setting.items()}
    return tuple(
        sign * float(values[name]) if isinstance(values.get(name), int | float | np.number) else -np.inf
        for name, sign in _SMOOTHER.items()
    )


def copies_and_groups(
    X: Data, y: AnyArray | None, groups: IntArray | None = None, column_types: Mapping[Any, Any] | None = None
) -> IntArray | None:
    """``leave_out_groups`` for a table, an array or a list of documents. Copies may differ in a column of ids."""
    if y is not None and y.dtype.kind not in "biuf":
        y = pd.factorize(y.reshape(-1))[0].reshape(y.shape)
    points = _points(X, column_types)
    if y is not None and len(y) != points.shape[0]:
        raise ValueError(f"X has {points.shape[0]} rows, but y has {len(y)}.")
    return leave_out_groups(points, y, groups)


def declared_types(parameters: Mapping[str, Any]) -> dict[Any, Any]:
    """The column types among an estimator's deep parameters, its ``id_column`` included."""
    named = {key.rpartition("__")[2]: value for key, value in parameters.items()}
    ids = {} if named.get("id_column") is None else {named["id_column"]: "id"}
    return {**(named.get("column_types") or {}), **ids}


def _points(X: Data, column_types: Mapping[Any, Any] | None) -> Points:
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, list | tuple | np.ndarray) and len(X) and not isinstance(X[0], Mapping):
        X = np.asarray(X, dtype=object if isinstance(X[0], str) else None).reshape(len(X), -1)
        if X.dtype.kind in "biuf":
            return X
    table = read_table(X)
    return table_codes(table, infer_types(table, column_types).kinds)
