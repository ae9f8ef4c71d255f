"""Local logistic regression."""

from dataclasses import replace

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.contract import Setting
from nearkin.base.explanation import Explanation
from nearkin.base.lazy import LazyClassifier
from nearkin.base.validation import check_positive
from nearkin.loess.base import LocalEstimator
from nearkin.loess.local_logistic import LocalLogistic
from nearkin.loess.local_polynomial import monomials
from nearkin.loess.scales import Scales
from nearkin.loess.settings import Settings, best_span
from nearkin.loess.smoother import Queries
from nearkin.store.snapshot import Store

# A logistic fit costs about twenty linear ones, so spans are compared on fewer rows than in regression.
_SCORED_ROWS = 1000


class LoessClassifier(LazyClassifier, LocalEstimator):
    """Fit a weighted multinomial logistic model round each query.

    A ridge on the slopes keeps the fit finite where a neighbourhood is separable. A class with no row in the
    neighbourhood has probability 0.

    Parameters
    ----------
    span : float or "auto", default=0.75
        The share of the rows in each neighbourhood. ``"auto"`` chooses it by the leave-one-out Brier score.
    degree : {0, 1, 2, 3}, default=1
        The degree of the polynomial in the logits. Degree 0 is a vote weighted by the kernel.
    n_neighbors, bandwidth, kernel, normalize, max_instances, n_jobs
        As for ``LoessRegressor``. A query with no row in reach gets the classes' shares of all rows.
    alpha : float, default=0.1
        The strength of the ridge: with two classes, a normal prior of variance ``1 / alpha`` on each slope, measured
        per standard deviation of the neighbourhood.

    Attributes
    ----------
    classes_, span_, scale_
        Described below.

    Examples
    --------
    >>> from nearkin import LoessClassifier
    >>> model = LoessClassifier(span=1.0).fit([[0], [1], [2], [3], [4], [5]], list("aaabbb"))
    >>> model.predict([[1.5], [3.5]]).tolist()
    ['a', 'b']
    >>> model.predict_proba([[2.5]]).round(2)
    array([[0.5, 0.5]])
    """

    __module__ = "nearkin"

    _swept = frozenset({"span", "degree", "n_neighbors", "bandwidth", "kernel", "alpha"})

    def __init__(
        self,
        span: float | str = 0.75,
        degree: int = 1,
        *,
        n_neighbors: int | None = None,
        bandwidth: float | None = None,
        kernel: str = "tricube",
        alpha: float = 0.1,
        normalize: bool = True,
        max_instances: int | None = None,
        n_jobs: int | None = None,
    ) -> None:
        self.span = span
        self.degree = degree
        self.n_neighbors = n_neighbors
        self.bandwidth = bandwidth
        self.kernel = kernel
        self.alpha = alpha
        self.normalize = normalize
        self.max_instances = max_instances
        self.n_jobs = n_jobs

    def predict(self, X: Data, among: Data = None) -> AnyArray:
        """The most probable class of each query.

        Parameters
        ----------
        X : array-like of shape (queries, features), or None
            ``None`` predicts each stored row without it and its group.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer. The scales and the span stay as they are.
        """
        if X is None and among is None:
            return self.classes_[self._each_left_out().argmax(axis=1)]
        store, queries = self._asked(X, among)
        return store.labels[0].classes[self._model(store).probabilities(Queries(queries)).argmax(axis=1)]

    def predict_proba(self, X: Data, among: Data = None) -> FloatArray:
        """The probability of each of ``classes_``, of shape (queries, classes).

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        if X is None and among is None:
            return self._each_left_out()
        store, queries = self._asked(X, among)
        return self._model(store).probabilities(Queries(queries))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The rows behind each prediction. A class's weights sum to its probability, and share it by the kernel.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        store, queries = self._asked(X, among)
        model = self._model(store)
        self._check_explainable(len(queries), model.kernel)
        fit, probabilities = model.explain(Queries(queries))
        (rows, columns, weights), classes = self._neighbor_columns(store, fit), store.labels[0].classes
        columns.update(target=classes[model.labels(rows)], weight=weights)
        return Explanation(columns, classes[probabilities.argmax(axis=1)])

    def _model(self, store: Store[Scales]) -> LocalLogistic:
        return store.cached(("logistic", self.n_jobs), lambda: self._logistic(store, self._settings, 0))

    def _logistic(self, store: Store[Scales], settings: Settings, spare: int) -> LocalLogistic:
        kernel, labels = self._smoother(store, replace(settings, degree=0), spare), store.labels[0]
        return LocalLogistic(kernel, labels.class_of_code, len(labels.classes), settings.degree, settings.alpha)

    def _checked_settings(self, params: Setting, features: int) -> Settings:
        return replace(super()._checked_settings(params, features), alpha=check_positive("alpha", params["alpha"]))

    def _best_span(self, store: Store[Scales], settings: Settings) -> float:
        asked = self._left_out(store, _SCORED_ROWS)
        rows = np.asarray(asked.left_out)

        def brier_score(span: float) -> float:
            model = self._logistic(store, replace(settings, span=span), 1)
            errors = model.probabilities(asked)
            errors[np.arange(len(rows)), model.labels(rows)] -= 1
            return float(model.kernel.store.take("weights", rows) @ (errors**2).sum(axis=1))

        return best_span(len(store), len(monomials(store.width, settings.degree).parents), brier_score)

    def _predict_left_out(self, store: Store[Scales], settings: Settings, asked: Queries) -> AnyArray:
        return self._logistic(store, settings, 1).probabilities(asked)
