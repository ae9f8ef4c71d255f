"""Classification and regression from the rows within a radius."""

import warnings
from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.base.contract import Setting
from nearkin.base.validation import refuse_bare_number_among_dates
from nearkin.neighbors.base import MetricArgument, Weights
from nearkin.neighbors.combiners import left_out_by_class
from nearkin.neighbors.nearest import RadiusNeighborsMixin
from nearkin.neighbors.vote import Weighting
from nearkin.neighbors.voting import VotingClassifier, VotingRegressor, check_ties
from nearkin.store.labels import ClassWeight
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Store


class _RadiusVoters(RadiusNeighborsMixin):
    """The rows within the radius vote."""

    weights: Weights
    ties = "fair"
    _swept = frozenset({"radius", "weights"})

    def _check_settings(self) -> None:
        super()._check_settings()
        self._checked_weights(self.weights)
        check_ties(self.ties)

    def _adopt(self, store: Store) -> None:
        refuse_bare_number_among_dates(self, "radius", self.radius)
        super()._adopt(store)

    def _weighting(self, lookup: Lookup, setting: Setting) -> Weighting:
        radius = self._checked_radius(setting.get("radius", self.radius))
        return Weighting(
            self._checked_weights(setting.get("weights", self.weights)), radius=radius, fair=check_ties(self.ties)
        )


class RadiusNeighborsClassifier(_RadiusVoters, VotingClassifier):
    """A vote among the stored rows within a radius.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at most this far away vote.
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

    __module__ = "nearkin"

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricArgument = "minkowski",
        outlier_label: Data = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        ties: str = "fair",
        class_weight: ClassWeight = None,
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

    def _adopt(self, store: Store) -> None:
        self._outlier_labels(store)
        super()._adopt(store)

    def _outlier_labels(self, store: Store) -> list[Any] | None:
        given: Any = self.outlier_label
        if given is None:
            return None
        if isinstance(given, str) and given == "most_frequent":
            return [labels.classes[labels.sizes.argmax()] for labels in store.labels]
        chosen = list(given) if np.ndim(given) else [given] * len(store.labels)
        if len(chosen) != len(store.labels):
            raise ValueError(
                f"The length of outlier_label: {given} is inconsistent with the output length: {len(store.labels)}"
            )
        for label, labels in zip(chosen, store.labels, strict=True):
            if np.ndim(label):
                raise TypeError(
                    f"The outlier_label of classes {labels.classes} is supposed to be a scalar, got {label}."
                )
            if isinstance(label, str) != isinstance(labels.classes[0], str):
                raise TypeError(
                    f"The dtype of outlier_label {label} is inconsistent with classes {labels.classes} in y."
                )
        return chosen

    def _without_votes(self, lookup: Lookup, output: int, positions: IntArray) -> FloatArray:
        labels, chosen = lookup.store.labels[output], self._outlier_labels(lookup.store)
        if chosen is None:
            raise ValueError(
                f"No neighbors found for test samples {positions!r}. Use a larger radius, or an outlier_label as class."
            )
        if isinstance(self.outlier_label, str) and self.outlier_label == "most_frequent":
            sizes = labels.sizes - left_out_by_class(lookup, output)
            return (sizes.argmax(axis=1)[:, None] == np.arange(sizes.shape[1])).astype(np.float64)
        if not (is_chosen := labels.classes == chosen[output]).any():
            message = (
                f"Outlier label {chosen[output]} is not in training classes, so outliers' probabilities are all 0."
            )
            warnings.warn(message, stacklevel=2)
        return is_chosen.astype(np.float64)

    def _winner(self, store: Store, output: int, probabilities: FloatArray) -> AnyArray:
        winners = super()._winner(store, output, probabilities)
        chosen, is_outlier = self._outlier_labels(store), ~probabilities.any(axis=1)
        if not (chosen and is_outlier.any()):
            return winners
        # The label is made an array, since a bare -1 would wrap round if the classes' type is unsigned.
        return np.where(is_outlier, np.asarray(chosen[output]), winners)


class RadiusNeighborsRegressor(_RadiusVoters, VotingRegressor):
    """The weighted mean target of the stored rows within a radius; NaN where there are none.

    Parameters
    ----------
    radius : float, default=1.0
        Rows at most this far away vote.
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

    __module__ = "nearkin"

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float | None = 2,
        metric: MetricArgument = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        max_instances: int | None = None,
    ) -> None:
        self.radius, self.weights = radius, weights
        self.algorithm, self.leaf_size = algorithm, leaf_size
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.n_jobs, self.max_instances = n_jobs, max_instances

    def predict(self, X: Data, among: Data = None) -> FloatArray:
        """The weighted mean target within the radius; NaN, with a warning, where there is no row.

        Parameters
        ----------
        X : array-like, table or sparse matrix of shape (queries, columns), or None
            ``None`` predicts each stored row from the others.
        among : array-like of ids, or boolean mask in the order of ``ids_``, optional
            The only rows that may answer.
        """
        predictions = self._means(X, among)
        if np.isnan(predictions).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.", stacklevel=2
            )
        return self._target.decode(predictions)
