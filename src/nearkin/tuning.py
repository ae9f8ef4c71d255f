"""Choose settings by leave-one-out, from as few searches as the estimator allows."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_regressor
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import ParameterGrid
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin.base.batches import group_codes
from nearkin.base.contract import LeavesOneOut, Responses, Setting
from nearkin.base.copies import copies_and_groups, declared_types, first_copies
from nearkin.base.explanation import Explanation
from nearkin.base.held_out import HeldOut, Scorer, Scoring, Training
from nearkin.base.targets import TargetCodec
from nearkin.base.validation import check_row_weights
from nearkin.storage.pickling import HasState

Grid = Mapping[str, Sequence[Any]]

# +1 where a larger value gives a smoother model, -1 where a smaller one does. Earlier names take precedence.
_SMOOTHER = {
    **dict.fromkeys(["n_neighbors", "span", "bandwidth", "radius", "width", "alpha", "smoothing"], 1),
    **dict.fromkeys(["power", "degree", "n_centers", "epsilon"], -1),
}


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
