"""Choose settings by leave-one-out, from as few searches as the estimator allows.

An estimator that has a shortcut (``LeavesOneOut`` in ``base/contract.py``) gives the held-out answers for many settings
from one fit. Any other is fitted again without each row. Either way, scikit-learn's scorer is shown a stand-in that
returns those answers.
"""

import copy
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import sklearn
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
from sklearn.model_selection import LeaveOneGroupOut, ParameterGrid, cross_val_predict
from sklearn.utils import Tags, _safe_indexing, get_tags, indexable
from sklearn.utils.metaestimators import available_if
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import check_is_fitted, has_fit_parameter

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points, State
from nearkin._errors import warn_caller
from nearkin.base.batches import group_codes
from nearkin.base.contract import LeavesOneOut, PicksLabels, Responses, Setting
from nearkin.base.conversion import span_in_seconds
from nearkin.base.copies import first_copies, leave_out_groups, table_codes
from nearkin.base.explanation import Explanation
from nearkin.base.held_out import Fold, folds_of, row_scores, standard_error
from nearkin.base.targets import TargetCodec
from nearkin.base.validation import check_row_weights
from nearkin.data.inference import infer_types
from nearkin.data.table import to_table
from nearkin.encoding.covariates import encode_for_folds
from nearkin.storage.pickling import HasState

Grid = Mapping[str, Sequence[Any]]
# The name of a scikit-learn scorer, a scorer, or None for the estimator's own score.
Scorer = str | Callable[..., float] | None

# The parameters that decide how smooth a model is, in order of precedence. The sign says which way is smoother.
_SMOOTHER = {
    **dict.fromkeys(["n_neighbors", "span", "bandwidth", "radius", "width", "alpha", "smoothing"], +1),
    **dict.fromkeys(["power", "degree", "n_centers", "epsilon"], -1),
}
# These arguments of ``fit`` describe the rows, so ``predict`` needs them for its queries too.
_QUERY_ARGUMENTS = ("covariates", "exposure")
_JACKKNIFE_GROUPS = 20


class _Training(NamedTuple):
    """What a search was given."""

    X: Any
    y: Any
    # Rows with the same label are left out together, as copies or as one of the user's groups. None if there are none.
    fold_groups: IntArray | None
    has_user_groups: bool
    fit_params: dict[str, Any]

    @property
    def fold_ids(self) -> IntArray:
        """The fold of each row. A row without copies or a group is a fold of its own."""
        return np.arange(len(np.asarray(self.y))) if self.fold_groups is None else self.fold_groups


def _best_has(name: str) -> Callable[["LeaveOneOutSearch"], bool]:
    return lambda search: hasattr(getattr(search, "best_estimator_", search.estimator), name)


class LeaveOneOutSearch(MetaEstimatorMixin, HasState, BaseEstimator):
    """Try every setting in a grid, predicting each row from all the others.

    It has the interface of ``GridSearchCV``. One neighbour search serves every k and weighting; likewise for a radius,
    LOESS's span, Shepard's power and an RBF's width. Other parameters cost one fit for each value. An estimator with no
    such shortcut, a pipeline for one, is fitted again without each row. Copies of a row are left out with it.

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
        tags = copy.deepcopy(get_tags(self.estimator))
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
            Such as ``sample_weight``, ``covariates`` or ``exposure``. They go to the estimator but not to the scorer.
        """
        if y is None:
            raise ValueError("LeaveOneOutSearch requires y to be passed, but the target y is None.")
        settings = list(ParameterGrid(self.param_grid))
        if not settings:
            raise ValueError("param_grid holds no setting to try.")
        if groups is not None and has_fit_parameter(self.estimator, "groups"):
            fit_params["groups"] = groups
        given: Any = y
        given = given.toarray() if sparse.issparse(given) else given
        targets = TargetCodec.of(given).encode(given) if is_regressor(self.estimator) else given
        fold_groups = _fold_groups(self.estimator, X, np.asarray(targets), groups)

        # The arguments are addressed to the estimator by name, which works only while metadata routing is off.
        with sklearn.config_context(enable_metadata_routing=False):
            for_folds = _with_numbers_as_covariates(fit_params, len(np.asarray(targets)))
            self._search(settings, _Training(X, targets, fold_groups, groups is not None, for_folds))
            if self.refit:
                self.best_estimator_ = self._with(self.best_params_).fit(X, given, **fit_params)
            elif hasattr(self, "best_estimator_"):
                del self.best_estimator_  # That of an earlier fit must not answer beside the new scores.
        return self

    def _search(self, settings: Sequence[Setting], data: _Training) -> None:
        scoring = _Scoring(self.estimator, self.scoring, data.X, data.y)
        scores, spreads = np.full(len(settings), np.nan), np.full(len(settings), np.nan)
        errors: list[ValueError] = []
        best_answers = None
        for position, answers in self._held_out(settings, data, errors):
            try:
                scores[position], spreads[position] = scoring.score(answers)
            except ValueError as error:
                errors.append(error)
            # The answers of all the settings could fill the memory, so only those of the best so far are kept.
            if scores[position] > -np.inf and position == np.nanargmax(scores):
                best_answers = answers
        if best_answers is None:
            raise errors[0] if errors else ValueError("No setting gives a finite score for all rows.")
        if failed := int(np.isnan(scores).sum()):
            reason = f"The first error was: {errors[0]}" if errors else "They leave rows without a prediction."
            warn_caller(f"{failed} of {len(settings)} settings score NaN. {reason}", FitFailedWarning)
        self._record(settings, scores, spreads, scoring.standard_error(best_answers))

    def _with(self, setting: Setting) -> BaseEstimator:
        return clone(self.estimator).set_params(**clone(dict(setting), safe=False))

    def _held_out(
        self, settings: Sequence[Setting], data: _Training, errors: list[ValueError]
    ) -> Iterator[tuple[int, "_HeldOut"]]:
        """Each setting's position and leave-one-out answers. The errors of settings that fail are added to ``errors``.

        Settings that differ only in parameters that the estimator can sweep form a batch, which costs one fit.
        """
        swept = self.estimator._swept if isinstance(self.estimator, LeavesOneOut) else frozenset()
        batches: dict[Hashable, list[int]] = {}
        for position, setting in enumerate(settings):
            shared = tuple((name, None if name in swept else _grid_key(value)) for name, value in setting.items())
            batches.setdefault(shared, []).append(position)
        waiting = list(batches.values())
        while waiting:
            batch = waiting.pop(0)
            try:
                model = self._with(settings[batch[0]])
                varying = [{name: value for name, value in settings[at].items() if name in swept} for at in batch]
                shortcuts = _shortcuts(model, varying, data)  # This fits the model, if it has a shortcut.
                while batch:
                    responses = next(shortcuts)
                    estimator = self._with(settings[batch[0]]) if responses is None else model
                    yield batch.pop(0), _HeldOut(estimator, responses, data, self.n_jobs)
            except ValueError as error:
                # One bad setting fails its whole batch, so the rest is halved until the bad one stands alone.
                if len(batch) > 1:
                    waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
                else:
                    errors.append(error)

    def _record(self, settings: Sequence[Setting], scores: FloatArray, spreads: FloatArray, error: float) -> None:
        """Set the fitted attributes, from each setting's score and the best score's standard error."""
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

    def predict(self, X: Data, **params: Any) -> AnyArray:
        """The best estimator's predictions.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        **params
            Whatever else the estimator's method takes, such as ``covariates``.
        """
        return self._best().predict(X, **params)

    @available_if(_best_has("predict_proba"))
    def predict_proba(self, X: Data, **params: Any) -> Responses:
        """The best estimator's probabilities.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        **params
            Whatever else the estimator's method takes, such as ``among``.
        """
        return self._best().predict_proba(X, **params)

    @available_if(_best_has("explain"))
    def explain(self, X: Data, **params: Any) -> Explanation:
        """The best estimator's explanation.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        **params
            Whatever else the estimator's method takes, such as ``covariates``.
        """
        return self._best().explain(X, **params)

    def score(self, X: Data, y: Data, **params: Any) -> float:
        """The best estimator's score, by ``scoring``.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns)
            As for the estimator.
        y : array-like of shape (queries,) or (queries, outputs)
            The true targets.
        **params
            Whatever else the estimator takes to predict these queries, such as ``covariates`` or ``among``.
        """
        best = self._best()
        scorer = check_scoring(best, self.scoring)
        if params:
            # A scorer passes nothing on to predict, so it is shown a stand-in that has the predictions already.
            responses = best.predict_proba(X, **params) if is_classifier(best) else best.predict(X, **params)
            best = _HeldOut(best, responses, _Training(X, y, None, False, {}), None)
        return float(scorer(best, X, y))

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
            raise ValueError("There must be a score for each setting, of which one is a number, and a standard error.")
        self._record(settings, scores, np.broadcast_to(spreads, scores.shape).copy(), float(state["error"]))
        if state["best_estimator"] is not None:
            self.best_estimator_ = state["best_estimator"]


class _HeldOut(BaseEstimator):
    """Stands in for a fitted estimator before a scorer, and answers for each row as if fitted without it.

    ``responses`` are the predictions or probabilities from a shortcut. Without them, it refits when it is first asked.
    """

    def __init__(self, model: BaseEstimator, responses: Responses | None, data: _Training, n_jobs: int | None) -> None:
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
        has_several_outputs = labels.size > len(labels)
        return [np.unique(output) for output in labels.T] if has_several_outputs else np.unique(labels)

    def only(self, rows: IntArray) -> "_HeldOut":
        """A stand-in that answers for just these rows."""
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
        mixin = ClassifierMixin if is_classifier(self.model) else RegressorMixin
        return float(mixin.score(self, X, y))

    def _most_probable(self, responses: Responses) -> AnyArray:
        if isinstance(self.model, PicksLabels):
            return self.model._labels_from(responses)
        return self.model.classes_[np.argmax(responses, axis=1)]

    def _answer(self, method: str) -> Any:
        if method not in self._answers:
            self._answers[method] = self._refitted(method)
        answer = self._answers[method]
        return [output[self._rows] for output in answer] if isinstance(answer, list) else answer[self._rows]

    def _refitted(self, method: str) -> Any:
        X, y, params, fold_ids = self.data.X, self.data.y, self.data.fit_params, self.data.fold_ids
        if _query_arguments(params):
            # scikit-learn's own loop can pass arguments to fit, but not to predict.
            tasks = (delayed(_fit_and_predict)(self.model, self.data, fold) for fold in folds_of(fold_ids))
            by_fold = np.concatenate(Parallel(self.n_jobs)(tasks))
            rows_by_fold = np.argsort(fold_ids, kind="stable")
            return by_fold[np.argsort(rows_by_fold)]
        model = self.model if method == "predict" else self._with_numbered_class_weights()
        folds = LeaveOneGroupOut().split(X, y, fold_ids)
        return cross_val_predict(model, X, y, cv=folds, n_jobs=self.n_jobs, params=params, method=method)

    def _with_numbered_class_weights(self) -> BaseEstimator:
        """For probabilities, ``cross_val_predict`` fits on the classes' positions, so class weights must name those."""
        classes = self.classes_
        if isinstance(classes, list):
            return self.model
        renumbered = {
            name: {position: weights.get(label, 1.0) for position, label in enumerate(classes.tolist())}
            for name, weights in self.model.get_params().items()
            if name.endswith("class_weight") and isinstance(weights, dict)
        }
        return clone(self.model).set_params(**renumbered)


class _Scoring:
    """A scorer bound to the rows. Common scores are taken row by row, which is quicker and gives their spread."""

    def __init__(self, estimator: BaseEstimator, scoring: Scorer, X: Data, y: Data) -> None:
        if isinstance(scoring, list | tuple | set | dict):
            raise ValueError("scoring must be one scorer: a name or a callable.")
        self._scorer = check_scoring(estimator, scoring)
        self._name = scoring or ("accuracy" if is_classifier(estimator) else "r2")
        self._X, self._y = indexable(X)[0], np.asarray(y)

    def score(self, answers: _HeldOut) -> tuple[float, float]:
        """The score, and the standard deviation of the rows' own scores, which is NaN if they have none."""
        by_row = self._by_row(answers)
        if by_row is None:
            return float(self._scorer(answers, self._X, self._y)), np.nan
        return float(by_row.mean()), float(by_row.std())

    def standard_error(self, answers: _HeldOut) -> float:
        """The score's standard error, from the rows' own scores or else from a jackknife."""
        fold_ids, by_row = answers.data.fold_ids, self._by_row(answers)
        if by_row is not None:
            return float(np.nan_to_num(standard_error(by_row, fold_ids)))
        n_groups, scores = min(_JACKKNIFE_GROUPS, fold_ids.max() + 1), []
        for kept, _ in folds_of(fold_ids % n_groups):
            try:
                scores.append(self._scorer(answers.only(kept), _safe_indexing(self._X, kept), self._y[kept]))
            except ValueError:  # The rows that were dropped were the only ones of a class.
                continue
        finite = np.array(scores)[np.isfinite(scores)]
        return float(np.sqrt(n_groups - 1) * finite.std()) if len(finite) else 0.0

    def _by_row(self, answers: _HeldOut) -> FloatArray | None:
        """A score for each row, if the scorer is the mean of such scores."""
        if self._y.ndim != 1:
            return None
        if self._name == "accuracy":
            return row_scores(self._y, answers.predict(), has_classes=True)
        if self._name not in ("r2", "neg_mean_squared_error", "neg_mean_absolute_error"):
            return None
        targets = self._y.astype(np.float64)
        if self._name == "r2":
            # scikit-learn has its own convention for targets that never vary.
            return row_scores(targets, answers.predict(), has_classes=False) if np.ptp(targets) > 0 else None
        errors = np.abs(answers.predict() - targets)
        return -(errors**2) if self._name == "neg_mean_squared_error" else -errors


def _query_arguments(fit_params: Mapping[str, Any]) -> dict[str, Any]:
    named = {name.rpartition("__")[2]: values for name, values in fit_params.items() if values is not None}
    return {name: named[name] for name in _QUERY_ARGUMENTS if name in named}


def _with_numbers_as_covariates(fit_params: Mapping[str, Any], rows: int) -> dict[str, Any]:
    encoded = dict(fit_params)
    for name, values in fit_params.items():
        if name.rpartition("__")[2] == "covariates" and values is not None:
            encoded[name] = encode_for_folds(values, rows)
    return encoded


def _of_rows(arguments: Mapping[str, Any], rows: IntArray) -> dict[str, Any]:
    return {name: _safe_indexing(values, rows) for name, values in arguments.items() if values is not None}


def _fit_and_predict(model: BaseEstimator, data: _Training, fold: Fold) -> AnyArray:
    train, test = fold
    X, y = _safe_indexing(data.X, train), _safe_indexing(data.y, train)
    fitted = clone(model).fit(X, y, **_of_rows(data.fit_params, train))
    return fitted.predict(_safe_indexing(data.X, test), **_of_rows(_query_arguments(data.fit_params), test))


def _shortcuts(model: BaseEstimator, settings: Sequence[Setting], data: _Training) -> Iterator[Responses | None]:
    """Fit the model once, and yield the responses under each setting, or ``None`` where only refitting can tell."""
    X, y, params = data.X, data.y, data.fit_params
    n_rows, takes_groups = len(data.fold_ids), has_fit_parameter(model, "groups")
    refit_all = iter([None] * len(settings))
    if not _has_shortcut(model, n_rows) or (data.has_user_groups and not takes_groups):
        return refit_all
    if data.fold_groups is None or takes_groups:
        if data.fold_groups is not None:
            params = params | {"groups": data.fold_groups}
        model.fit(X, y, **params)
        return model._leave_one_out(settings, X, y, params.get("sample_weight"))
    if not has_fit_parameter(model, "sample_weight"):
        return refit_all

    # To a model without groups, copies are one row that has their total weight.
    firsts, places = first_copies(data.fold_groups)
    weights = np.bincount(places, check_row_weights(params.get("sample_weight"), n_rows))
    X, y = _safe_indexing(X, firsts), np.asarray(y)[firsts]
    others = {name: values for name, values in params.items() if name != "sample_weight"}
    model.fit(X, y, sample_weight=weights, **_of_rows(others, firsts))
    return (None if each is None else each[places] for each in model._leave_one_out(settings, X, y, weights))


def _has_shortcut(estimator: BaseEstimator, n_rows: int) -> bool:
    """No shortcut is exact if the row left out would change what ``max_instances`` keeps, or a metric's scales."""
    if not isinstance(estimator, LeavesOneOut):
        return False
    window = getattr(estimator, "max_instances", None)
    if window is not None and window < n_rows:
        return False
    has_scales = getattr(estimator, "metric", None) in ("seuclidean", "mahalanobis")
    return not has_scales or bool(getattr(estimator, "metric_params", None))


def _fold_groups(estimator: BaseEstimator, X: Data, y: AnyArray, groups: Data) -> IntArray | None:
    """Labels that join each row with its copies and its group."""
    codes = None if groups is None else np.unique(group_codes(groups, len(y)), return_inverse=True)[1]
    if not len(y):
        return codes
    try:
        with warnings.catch_warnings(action="ignore"):
            points = _as_points(X, declared_types(estimator))
            if y.dtype.kind not in "biuf":
                y = pd.factorize(y.reshape(-1))[0].reshape(y.shape)
            return leave_out_groups(points, y, codes) if points.shape[0] == len(y) else codes
    except (TypeError, ValueError):  # The estimator may take more than tables, and has its own words for bad input.
        return codes


def _as_points(X: Any, column_types: Mapping[Any, Any]) -> Points:
    """A table, an array or a list of documents as numbers that are equal where the rows are. Ids do not count."""
    if sparse.issparse(X):
        return sparse.csr_array(X)
    if isinstance(X, list | tuple | np.ndarray) and len(X) and not isinstance(X[0], Mapping):
        X = np.asarray(X, dtype=object if isinstance(X[0], str) else None).reshape(len(X), -1)
        if X.dtype.kind in "biuf":
            return X
    table = to_table(X)
    return table_codes(table, infer_types(table, column_types).kinds)


def parameter_of(estimator: BaseEstimator | None, name: str) -> Any:
    """A parameter of an estimator, or of one inside it, or ``None`` if none of them sets it."""
    parameters = {} if estimator is None else estimator.get_params()
    found = (value for key, value in parameters.items() if key.rpartition("__")[2] == name and value is not None)
    return next(found, None)


def declared_types(estimator: BaseEstimator) -> dict[Any, Any]:
    """The column types that an estimator has been given, including its ``id_column``."""
    types = dict(parameter_of(estimator, "column_types") or {})
    id_column = parameter_of(estimator, "id_column")
    if id_column is not None:
        types[id_column] = "id"
    return types


def _grid_key(value: object) -> object:
    """A key that equal numbers and names share. Other values may not be hashable, and go by identity."""
    return (type(value), value) if isinstance(value, int | float | str | np.generic) else id(value)


def _smoothness(setting: Setting) -> tuple[float, ...]:
    """A key that sorts settings from the roughest model to the smoothest."""
    values = {name.rpartition("__")[2]: value for name, value in setting.items()}
    key = []
    for name, sign in _SMOOTHER.items():
        value = values.get(name)
        size = value if isinstance(value, int | float | np.number) else span_in_seconds(value)
        key.append(-np.inf if size is None else sign * float(size))
    return tuple(key)
