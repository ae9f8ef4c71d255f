"""Local logistic regression: class probabilities from a logistic model that is fitted round each query."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin._compiled.loess.local_logistic import Neighbors, fit_logistic, make_scratch
from nearkin.base.contract import Setting
from nearkin.base.explanation import Explanation
from nearkin.base.lazy import LazyClassifier
from nearkin.base.validation import check_positive
from nearkin.loess.base import LocalEstimator
from nearkin.loess.local_polynomial import LocalFit, Want, frozen, monomials
from nearkin.loess.scales import Scales
from nearkin.loess.settings import Settings, best_span
from nearkin.loess.smoother import Queries, Smoother
from nearkin.neighbors.combiners import left_out_by_class
from nearkin.search.threads import blocks, run
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store

# A task for one thread does about this many multiplications.
_TASK_WORK = 300_000_000
# The starting values come from one fit to a sample of about this many rows.
_STARTING_ROWS = 4000


@dataclass(frozen=True)
class LocalLogistic:
    """Fits a multinomial logistic model to each query's neighbours, by penalised maximum likelihood.

    ``smoother`` has degree 0. It finds the neighbours and their shares of the weight. The targets in its
    store are codes, and ``class_of_code`` gives their positions among the classes.
    """

    smoother: Smoother
    class_of_code: IntArray
    n_classes: int
    degree: int
    alpha: float

    def probabilities(self, queries: Queries) -> FloatArray:
        """Of shape (queries, classes). A query that reaches no row gets the classes' shares of all the rows."""
        result = np.concatenate(
            run(lambda part: self._fit(queries[part])[2], self._tasks(queries), self.smoother.n_jobs)
        )
        return self._or_overall_shares(result, queries.left_out)

    def explain(self, queries: Queries) -> tuple[LocalFit, FloatArray]:
        """Neighbours and probabilities. Each class's kernel weights are rescaled to sum to its probability."""

        def reweigh(part: slice) -> tuple[LocalFit, FloatArray]:
            fit, shares, probabilities = self._fit(queries[part])
            cells = fit.query_of_entry, self.labels(fit.rows)
            fit.influence = probabilities[cells] * fit.influence / np.maximum(shares[cells], 1e-300)
            return fit, probabilities

        fits, probabilities = zip(*run(reweigh, self._tasks(queries), self.smoother.n_jobs), strict=True)
        return LocalFit.join(fits), self._or_overall_shares(np.concatenate(probabilities), None)

    def labels(self, rows: IntArray) -> IntArray:
        """These rows' places among the classes."""
        return self.class_of_code[self.smoother.store.take("targets", rows)]

    def _tasks(self, queries: Queries) -> list[slice]:
        terms = len(monomials(queries.points.shape[1], self.degree).parents)
        # This is a rough count of the operations for one query, which only has to keep tasks short.
        work = (self.smoother.rows_per_query + terms) * self.n_classes * (terms * (4 * terms + 200) + 500)
        return blocks(len(queries), _TASK_WORK // work, self.smoother.n_jobs, 8)

    def _fit(self, queries: Queries) -> tuple[LocalFit, FloatArray, FloatArray]:
        """The neighbours, their classes' shares of the weight, and the model's probabilities."""
        fit = self.smoother.evaluate(queries, Want.INFLUENCE)
        labels, weights = self.labels(fit.rows), np.maximum(fit.influence, 0)
        cells = fit.query_of_entry * self.n_classes + labels
        shares = np.bincount(cells, weights, len(queries) * self.n_classes).astype(np.float64)
        shares = shares.reshape(len(queries), self.n_classes)
        probabilities = shares.copy()
        if self.degree:
            neighbors = Neighbors(fit.starts, self.smoother.store.take_points(fit.rows), labels, weights)
            # An empty array tells the solver that the coefficients are not wanted.
            no_planes = np.empty((0, self._starting_planes.shape[1]))
            self._maximise(queries, neighbors, self.degree, self._starting_planes, probabilities, no_planes)
        return fit, shares, probabilities

    @cached_property
    def _starting_planes(self) -> FloatArray:
        """Each class's linear logit in one fit to all the rows, or NaN where neighbourhoods are narrow.

        A wide neighbourhood that starts from these needs half as many Newton steps.
        """
        store = self.smoother.store
        unknown = np.full((self.n_classes, 1 + store.width), np.nan)
        rows = np.arange(0, len(store), 1 + len(store) // _STARTING_ROWS)
        if 4 * self.smoother.rows_per_query <= len(store) or not (weights := store.take("weights", rows)).any():
            return unknown
        everyone = Neighbors(
            np.array([0, len(rows)]), store.take_points(rows), self.labels(rows), weights / weights.sum()
        )
        shares = np.bincount(everyone.labels, everyone.weights, self.n_classes).astype(np.float64)
        planes = np.zeros_like(unknown)
        self._maximise(Queries(everyone.points[:1]), everyone, 1, unknown, shares[None], planes)
        return planes

    def _maximise(
        self,
        queries: Queries,
        neighbors: Neighbors,
        degree: int,
        start: FloatArray,
        shares: FloatArray,
        planes: FloatArray,
    ) -> None:
        """Replace the classes' ``shares`` by the fitted probabilities. Unless it is empty, fill ``planes`` too."""
        points = frozen(queries.points)
        stretch = frozen(np.ones((1, points.shape[1])) if queries.stretch is None else queries.stretch)
        parents, features, _ = monomials(points.shape[1], degree)
        work = make_scratch(int(np.diff(neighbors.starts).max()), len(parents), self.n_classes)
        fit_logistic(points, stretch, neighbors, parents, features, self.alpha, start, work, shares, planes)

    def _or_overall_shares(self, probabilities: FloatArray, left_out: IntArray | None) -> FloatArray:
        """Give the classes' shares of all the rows to each query that reached none."""
        if len(lost := np.flatnonzero(~probabilities.any(axis=1))):
            store = self.smoother.store
            weights = store.column("weights")
            labels = self.labels(np.arange(len(weights)))
            probabilities[lost] = np.bincount(labels, weights, self.n_classes)
            if left_out is not None:
                own_rows = Lookup(store, store.take_points(left_out[lost]), left_out=left_out[lost])
                remaining = probabilities[lost] - left_out_by_class(own_rows, output=0, exponent=0)
                probabilities[lost] = np.maximum(remaining, 0)
            probabilities[lost] += 1e-300  # If no row has weight, this makes the shares equal.
        return probabilities / probabilities.sum(axis=1, keepdims=True)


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
    classes_ : ndarray
        The labels, sorted.
    span_ : float or None
        The span in use.
    scale_ : ndarray of shape (features,)
        What each predictor is divided by.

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
        store, queries = self._store_and_queries(X, among)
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
        store, queries = self._store_and_queries(X, among)
        return self._model(store).probabilities(Queries(queries))

    def explain(self, X: Data, among: Data = None) -> Explanation:
        """The rows behind each prediction. A class's weights sum to its probability, and share it by the kernel.

        Parameters
        ----------
        X, among
            As for ``predict``.
        """
        store, queries = self._store_and_queries(X, among)
        model = self._model(store)
        self._check_explainable(len(queries), model.smoother)
        fit, probabilities = model.explain(Queries(queries))
        rows, columns, weights = self._neighbor_columns(store, fit)
        classes = store.labels[0].classes
        columns.update(target=classes[model.labels(rows)], weight=weights)
        return Explanation(columns, classes[probabilities.argmax(axis=1)])

    def _model(self, store: Store[Scales]) -> LocalLogistic:
        return store.cached(("logistic", self.n_jobs), lambda: self._logistic(store, self._settings, n_left_out=0))

    def _logistic(self, store: Store[Scales], settings: Settings, n_left_out: int) -> LocalLogistic:
        smoother, labels = self._smoother(store, replace(settings, degree=0), n_left_out), store.labels[0]
        return LocalLogistic(smoother, labels.class_of_code, len(labels.classes), settings.degree, settings.alpha)

    def _checked_settings(self, params: Setting, features: int) -> Settings:
        return replace(super()._checked_settings(params, features), alpha=check_positive("alpha", params["alpha"]))

    def _best_span(self, store: Store[Scales], settings: Settings) -> float:
        queries = self._left_out(store, _SCORED_ROWS)
        rows = np.asarray(queries.left_out)

        def brier_score(span: float) -> float:
            model = self._logistic(store, replace(settings, span=span), n_left_out=1)
            errors = model.probabilities(queries)
            errors[np.arange(len(rows)), model.labels(rows)] -= 1
            return float(model.smoother.store.take("weights", rows) @ (errors**2).sum(axis=1))

        return best_span(len(store), len(monomials(store.width, settings.degree).parents), brier_score)

    def _predict_left_out(self, store: Store[Scales], settings: Settings, queries: Queries) -> AnyArray:
        return self._logistic(store, settings, n_left_out=1).probabilities(queries)
