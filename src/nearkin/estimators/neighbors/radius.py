"""Classification and regression from the rows within a radius."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, Points
from nearkin.estimators.base.validation import check_positive
from nearkin.estimators.neighbors.nearest import RadiusNeighborsMixin
from nearkin.estimators.neighbors.voting import VotingClassifier, VotingRegressor, check_ties, check_weights
from nearkin.learn.neighbors.vote import Weighting
from nearkin.store.snapshot import Store


class _RadiusVoting(RadiusNeighborsMixin):
    weights: Any
    _swept = frozenset({"radius", "weights"})

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Store a copy of the rows: ``X`` of shape (rows, columns), ``y`` of shape (rows,) or (rows, outputs)."""
        check_weights(self.weights)
        return self._fit(X, y, sample_weight)

    def _weighting(self, store: Store, queries: Points | None, settings: Mapping[str, Any]) -> Weighting:
        radius = check_positive("radius", settings.get("radius", self.radius), allow_zero=True, allow_infinity=True)
        weights = check_weights(settings.get("weights", self.weights))
        return Weighting(weights, radius=radius, fair=check_ties(getattr(self, "ties", "fair")))


class RadiusNeighborsClassifier(_RadiusVoting, VotingClassifier):
    """A vote among the stored rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
    weights, ties, class_weight
        As for `KNeighborsClassifier`. A kernel's bandwidth is the radius.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances
        As for `NearestNeighbors`.
    outlier_label : label, list of labels or "most_frequent", optional
        The answer for a query with no neighbour, which is otherwise an error.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsClassifier
    >>> model = RadiusNeighborsClassifier(2, outlier_label="most_frequent").fit([[0], [1], [7]], ["a", "a", "b"])
    >>> model.predict([[6], [50]]).tolist()
    ['b', 'a']
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        class_weight: Any = None,
        max_instances: int | None = None,
    ) -> None:
        self.radius, self.weights, self.outlier_label = radius, weights, outlier_label
        self.ties, self.class_weight = ties, class_weight
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances

    @property
    def outlier_label_(self) -> list[Any] | None:
        """The label of a query with no neighbour, for each output."""
        return self._outlier_labels(self._snapshot())

    def _fit_store(self, *arguments: Any, **options: Any) -> Store:
        store = super()._fit_store(*arguments, **options)
        check_ties(self.ties)
        self._outlier_labels(store)
        return store

    def _outlier_labels(self, store: Store) -> list[Any] | None:
        given = self.outlier_label
        if given is None:
            return None
        if isinstance(given, str) and given == "most_frequent":
            return [labels.classes[labels.sizes.argmax()] for labels in store.facts]
        chosen = list(given) if np.ndim(given) else [given] * len(store.facts)
        if len(chosen) != len(store.facts):
            raise ValueError(
                f"The length of outlier_label: {given} is inconsistent with the output length: {len(store.facts)}"
            )
        for label, labels in zip(chosen, store.facts, strict=True):
            if np.ndim(label):
                raise TypeError(
                    f"The outlier_label of classes {labels.classes} is supposed to be a scalar, got {label}."
                )
            if isinstance(label, str) != isinstance(labels.classes[0], str):
                raise TypeError(
                    f"The dtype of outlier_label {label} is inconsistent with classes {labels.classes} in y."
                )
        return chosen

    def _without_votes(self, store: Store, output: int, queries: IntArray, left_out: IntArray | None) -> FloatArray:
        labels, chosen = store.facts[output], self._outlier_labels(store)
        if chosen is None:
            raise ValueError(
                f"No neighbors found for test samples {queries!r}. Use a larger radius, or an outlier_label as class."
            )
        if left_out is not None and isinstance(self.outlier_label, str) and self.outlier_label == "most_frequent":
            own = labels.class_of_code[store.take("targets", left_out)[:, output]]
            positions = np.arange(len(labels.classes))
            return (labels.sizes - (own[:, None] == positions)).argmax(axis=1)[:, None] == positions
        if not (is_chosen := labels.classes == chosen[output]).any():
            message = (
                f"Outlier label {chosen[output]} is not in training classes, so outliers' probabilities are all 0."
            )
            warnings.warn(message, stacklevel=2)
        return is_chosen.astype(np.float64)

    def _winners(self, store: Store, output: int, probabilities: FloatArray) -> AnyArray:
        winners, outliers = super()._winners(store, output, probabilities), ~probabilities.any(axis=1)
        chosen = self._outlier_labels(store)
        # As a bare integer, -1 would wrap round in the classes' unsigned type.
        return np.where(outliers, np.asarray(chosen[output]), winners) if chosen and outliers.any() else winners


class RadiusNeighborsRegressor(_RadiusVoting, VotingRegressor):
    """The weighted mean target of the stored rows within a radius; NaN where there are none.

    Parameters
    ----------
    radius : float, default=1.0
    weights
        As for `KNeighborsClassifier`. A kernel's bandwidth is the radius.
    algorithm, leaf_size, p, metric, metric_params, n_jobs, max_instances
        As for `NearestNeighbors`.

    Examples
    --------
    >>> from nearkin import RadiusNeighborsRegressor
    >>> RadiusNeighborsRegressor(2).fit([[0], [1], [7]], [10, 20, 90]).predict([[2], [6]])
    array([15., 90.])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Any = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.radius, self.weights = radius, weights
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances

    def _predict(self, store: Store, queries: Points | None) -> FloatArray:
        predictions = super()._predict(store, queries)
        if np.isnan(predictions).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=3
            )
        return predictions
