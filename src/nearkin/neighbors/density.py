"""Kernel density estimation, with scikit-learn's interface."""

from typing import Any, Self

import numpy as np
from scipy.special import gammainc, logsumexp
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import Data, FloatArray, State
from nearkin.base.fitted import all_or_nothing
from nearkin.base.validation import check_choice, check_count, check_flag, check_points, check_positive
from nearkin.neighbors.trees import BallTree, KDTree, checked_kernel
from nearkin.storage.pickling import HasState


class KernelDensity(HasState, BaseEstimator):
    """scikit-learn's ``KernelDensity``: the mean of a kernel placed on each row.

    Parameters
    ----------
    bandwidth : float, "scott" or "silverman", default=1.0
        The two rules assume standardised columns.
    algorithm : {"auto", "kd_tree", "ball_tree"}, default="auto"
        The class of ``tree_``. Neither the result nor the speed depends on it.
    kernel : {"gaussian", "tophat", "epanechnikov", "exponential", "linear", "cosine"}, default="gaussian"
        The shape of the bump on each row.
    metric : str, default="euclidean"
        One of ``BallTree.valid_metrics``. Kernels are normalised for the Euclidean one.
    atol : float, default=0
        Accepted for scikit-learn's sake. ``rtol`` alone bounds the error.
    rtol : float, default=0
        Rows that together make up less than this share of a density may be left out; at least 1e-14.
    breadth_first : bool, default=True
        Accepted for scikit-learn's sake.
    leaf_size : int, default=40
        As for ``KDTree``.
    metric_params : dict, optional
        As for ``NearestNeighbors``.

    Attributes
    ----------
    bandwidth_ : float
    tree_ : KDTree or BallTree

    Examples
    --------
    >>> from nearkin import KernelDensity
    >>> KernelDensity(bandwidth=0.5).fit([[0.0], [1.0]]).score_samples([[0.5], [3.0]]).round(3)
    array([-0.726, -8.919])
    """

    __module__ = "nearkin"

    def __init__(
        self,
        *,
        bandwidth: float | str = 1.0,
        algorithm: str = "auto",
        kernel: str = "gaussian",
        metric: str = "euclidean",
        atol: float = 0,
        rtol: float = 0,
        breadth_first: bool = True,
        leaf_size: int = 40,
        metric_params: dict[str, Any] | None = None,
    ) -> None:
        self.bandwidth, self.kernel, self.atol, self.rtol = bandwidth, kernel, atol, rtol
        self.algorithm, self.breadth_first, self.leaf_size = algorithm, breadth_first, leaf_size
        self.metric, self.metric_params = metric, metric_params

    def fit(self, X: Data, y: Data = None, sample_weight: Data = None) -> Self:
        """Store a copy of the rows.

        Parameters
        ----------
        X : array-like or table of shape (rows, columns)
            The rows.
        y : ignored
            Accepted for scikit-learn's sake.
        sample_weight : array-like of shape (rows,), optional
            Each row's share of the density is in proportion to its weight.
        """
        algorithm = check_choice("algorithm", self.algorithm, ("auto", "ball_tree", "kd_tree"))
        check_flag("breadth_first", self.breadth_first)
        suits_kd_tree = self.metric in KDTree.valid_metrics
        if algorithm == "kd_tree" and not suits_kd_tree:
            raise ValueError(f"invalid metric for KDTree: {self.metric!r}. Use algorithm='auto'.")
        with all_or_nothing(self):
            points = check_points(self, X, reset=True)
            kernel = checked_kernel(self.kernel, self._bandwidth(*points.shape), self.atol, self.rtol)
            self.bandwidth_ = kernel.bandwidth
            kind = KDTree if suits_kd_tree and algorithm != "ball_tree" else BallTree
            leaf_size = check_count("leaf_size", self.leaf_size)
            self.tree_ = kind(points, leaf_size, self.metric, sample_weight, **(self.metric_params or {}))
        return self

    def score_samples(self, X: Data) -> FloatArray:
        """The logarithm of the density at each query.

        Parameters
        ----------
        X : array-like or table of shape (queries, columns)
            The queries.
        """
        check_is_fitted(self)
        queries, weights = check_points(self, X, reset=False), self.tree_.sample_weight
        logs = self.tree_.kernel_density(queries, self.bandwidth_, self.kernel, self.atol, self.rtol, return_log=True)
        if weights is None:
            return logs - np.log(len(self.tree_.data))
        return logs - logsumexp(np.log(weights[weights > 0]))

    def score(self, X: Data, y: Data = None) -> float:
        """The log-likelihood of the queries: the sum of ``score_samples``.

        Parameters
        ----------
        X : array-like or table of shape (queries, columns)
            The queries.
        y : ignored
            Accepted for scikit-learn's sake.
        """
        return float(self.score_samples(X).sum())

    def sample(self, n_samples: int = 1, random_state: int | np.random.RandomState | None = None) -> FloatArray:
        """Draw rows from a Gaussian or top-hat density. A seed gives the rows that it gives in scikit-learn.

        Parameters
        ----------
        n_samples : int, default=1
            How many points to draw.
        random_state : int or RandomState, optional
            Draws them.
        """
        check_is_fitted(self)
        if self.kernel not in ("gaussian", "tophat"):
            raise NotImplementedError(f"Only the gaussian and tophat kernels can be sampled; got {self.kernel!r}.")
        random, points, weights = check_random_state(random_state), self.tree_.data, self.tree_.sample_weight
        cumulative = np.arange(1, len(points) + 1) if weights is None else np.cumsum(weights / weights.max())
        centres = points[np.searchsorted(cumulative, random.uniform(size=n_samples) * cumulative[-1])]
        steps = random.normal(size=centres.shape)
        if self.kernel == "tophat":
            # The chi-squared distribution function makes the squared length uniform, and its root fills the ball.
            width, squares = points.shape[1], (steps**2).sum(axis=1, keepdims=True)
            steps *= gammainc(width / 2, squares / 2) ** (1 / width) / np.sqrt(squares)
        return centres + self.bandwidth_ * steps

    def _bandwidth(self, rows: int, width: int) -> float:
        if not isinstance(self.bandwidth, str):
            return self.bandwidth
        if check_choice("bandwidth", self.bandwidth, ("scott", "silverman")) == "scott":
            return float(rows ** (-1 / (width + 4)))
        return float((rows * (width + 2) / 4) ** (-1 / (width + 4)))

    def _export(self) -> dict[str, Any]:
        return {"tree": self.tree_, "bandwidth": self.bandwidth_}

    def _restore(self, state: State) -> None:
        if not isinstance(state["tree"], KDTree | BallTree):
            raise ValueError("The saved 'tree' must be a KDTree or a BallTree.")
        self.tree_, self.bandwidth_ = state["tree"], check_positive("bandwidth", state["bandwidth"])
