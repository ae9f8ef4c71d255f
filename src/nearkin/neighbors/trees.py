"""``KDTree`` and ``BallTree``: scikit-learn's interface to a tree, over whichever index is fastest."""

import numbers
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from sklearn.utils import check_array

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin.base.fitted import saved_array
from nearkin.base.validation import check_choice, check_finite, check_positive, check_row_weights
from nearkin.neighbors.base import MetricArgument
from nearkin.neighbors.kernel_sums import DENSITY_KERNELS, DensityKernel
from nearkin.neighbors.nearest import nearest
from nearkin.neighbors.vote import object_array
from nearkin.search.metric import Metric, read_only, resolve_metric
from nearkin.storage.pickling import HasState
from nearkin.store.lookup import Lookup
from nearkin.store.snapshot import Batch, Store


class _TreeInterface(HasState):
    """What the two trees share. They differ only in the metrics that they accept."""

    valid_metrics: ClassVar[list[str]]

    def __init__(
        self,
        data: Data = None,
        leaf_size: int = 40,
        metric: MetricArgument = "minkowski",
        sample_weight: Data = None,
        **kwargs: Any,
    ) -> None:
        # scikit-learn's documentation calls the first argument X, and its code calls it data.
        points = _checked(kwargs.pop("X", None) if data is None else data, copy=True)
        if leaf_size < 1:
            raise ValueError("leaf_size must be greater than or equal to 1")
        if isinstance(metric, str) and metric not in self.valid_metrics:
            options = ", ".join(self.valid_metrics)
            raise ValueError(f"metric {metric!r} is not valid for {type(self).__name__}. Use one of {options}.")
        if callable(metric) and not isinstance(metric(points[0], points[-1], **kwargs), numbers.Real | np.ndarray):
            raise TypeError("Custom distance function must accept two vectors and return a float.")
        self._store_rows(points, resolve_metric(metric, 2, kwargs, points), sample_weight, leaf_size)
        self._store.build_index(None)

    @property
    def data(self) -> FloatArray:
        """The stored rows, read-only."""
        return read_only(self._store.points)

    @property
    def sum_weight(self) -> float:
        """The sum of the rows' weights, which are 1 by default."""
        return float(self._store.column("weights").sum())

    def query(
        self,
        X: Data,
        k: int = 1,
        return_distance: bool = True,
        dualtree: bool = False,
        breadth_first: bool = False,
        sort_results: bool = True,
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """Find the nearest stored rows, ordered by (distance, row).

        Parameters
        ----------
        X : array-like of shape (queries, columns)
            The queries.
        k : int, default=1
            How many rows to find.
        return_distance : bool, default=True
            Whether to give the distances too.
        dualtree, breadth_first, sort_results : bool
            Accepted for scikit-learn's sake.

        Returns
        -------
        distances : ndarray of shape (queries, k)
            Only with ``return_distance``.
        rows : ndarray of shape (queries, k)
        """
        lookup = self._lookup(X)
        if k > len(lookup.store):
            raise ValueError(f"k must be less than or equal to the number of training points, {len(lookup.store)}.")
        distances, rows = nearest(lookup, k)
        return (distances, rows) if return_distance else rows

    def query_radius(
        self, X: Data, r: Data, return_distance: bool = False, count_only: bool = False, sort_results: bool = False
    ) -> AnyArray | tuple[AnyArray, AnyArray]:
        """Find the stored rows at most ``r`` away, ordered by (distance, row).

        Parameters
        ----------
        X : array-like of shape (queries, columns)
            The queries.
        r : float or array-like of shape (queries,)
            One radius for all the queries, or one for each.
        return_distance : bool, default=False
            Whether to give the distances too.
        count_only : bool, default=False
            Return only the number of rows for each query.
        sort_results : bool, default=False
            Accepted for scikit-learn's sake.

        Returns
        -------
        rows : ndarray of shape (queries,), of arrays or counts
        distances : ndarray of shape (queries,), of arrays
            Only with ``return_distance``.
        """
        if count_only and return_distance:
            raise ValueError("count_only and return_distance cannot both be true")
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True")
        lookup, radii = self._lookup(X), _radii(r)
        if radii.shape not in ((1,), (len(lookup),)):
            raise ValueError(f"r must be broadcastable to X.shape: one radius, or {len(lookup)}; got {radii.shape}.")
        lookup = replace(lookup, radius=np.broadcast_to(radii, len(lookup)))
        if count_only:
            return np.concatenate([found.sizes for _, found in lookup.rows(saturate=True)])
        found = lookup.all(saturate=True)
        rows = object_array(found.rows, found.starts)
        return (rows, object_array(found.distances, found.starts)) if return_distance else rows

    def kernel_density(
        self,
        X: Data,
        h: float,
        kernel: str = "gaussian",
        atol: float = 0,
        rtol: float = 1e-8,
        breadth_first: bool = True,
        return_log: bool = False,
    ) -> FloatArray:
        """The sum of the stored rows' weighted kernels at each query. Over ``sum_weight``, it is a density.

        Parameters
        ----------
        X : array-like of shape (queries, columns)
            The queries.
        h : float
            The bandwidth.
        kernel, atol, rtol, breadth_first
            As for ``KernelDensity``.
        return_log : bool, default=False
            Return the logarithm, which does not underflow far from the rows.
        """
        logs = checked_kernel(kernel, h, atol, rtol).log_sums(self._store, self._lookup(X).points(), None)
        return logs if return_log else np.exp(logs)

    def two_point_correlation(self, X: Data, r: Data, dualtree: bool = False) -> IntArray:
        """Count the pairs of a query and a stored row that are at most each radius apart.

        Parameters
        ----------
        X : array-like of shape (queries, columns)
            The queries.
        r : float or array-like of shape (radii,)
            The radii.
        dualtree : bool, default=False
            Accepted for scikit-learn's sake.
        """
        if (radii := _radii(r)).ndim != 1:
            raise ValueError("r must be a 1-dimensional array")
        counts = np.zeros(len(radii), dtype=np.int64)
        for _, found in replace(self._lookup(X), radius=radii.max(initial=0)).rows():
            counts += np.searchsorted(np.sort(found.distances), radii, side="right")
        return counts

    def get_arrays(self) -> tuple[AnyArray, ...]:
        """The data, row order, nodes and bounds of scikit-learn's tree over these rows, which this builds."""
        from sklearn import neighbors

        metric = self._store.metric
        kind = neighbors.KDTree if isinstance(self, KDTree) else neighbors.BallTree
        arguments = metric.export()["params"] | ({"p": metric.p} if metric.name == "minkowski" else {})
        return tuple(kind(self.data, self._leaf_size, metric.function or metric.name, **arguments).get_arrays())

    def _store_rows(self, points: FloatArray, metric: Metric, sample_weight: Data, leaf_size: int) -> None:
        metric.check(points)
        self.sample_weight, self._leaf_size = check_row_weights(sample_weight, len(points)), int(leaf_size)
        weights = np.broadcast_to(1.0, len(points)) if self.sample_weight is None else self.sample_weight
        self._store: Store = Store(Batch(points, {"weights": weights}), metric)

    def _lookup(self, X: Data) -> Lookup:
        if (queries := _checked(X)).shape[1] != self._store.width:
            raise ValueError(
                f"query data dimension must match training data dimension: {queries.shape[1]} and {self._store.width}."
            )
        self._store.metric.check(queries)
        return Lookup(self._store, queries)

    def _export(self) -> dict[str, Any]:
        rows = {"points": self._store.points, "weights": self.sample_weight}
        return rows | {"metric": self._store.metric.export(), "leaf_size": self._leaf_size}

    def _restore(self, state: State) -> None:
        points = _checked(saved_array(state, "points", None, None))
        self._store_rows(points, Metric.restore(state["metric"]), state["weights"], state["leaf_size"])


class KDTree(_TreeInterface):
    """scikit-learn's ``KDTree``. It searches on all cores, by a tree or a scan, whichever is faster.

    Parameters
    ----------
    data : array-like of shape (rows, columns)
        It is copied.
    leaf_size : int, default=40
        Only ``get_arrays`` depends on it. Leaves are sized for the CPU's registers.
    metric : str, default="minkowski"
        One of ``KDTree.valid_metrics``.
    sample_weight : array-like of shape (rows,), optional
        The rows' weights in ``kernel_density``.
    **kwargs
        The metric's parameters, such as ``p``.

    Examples
    --------
    >>> from nearkin import KDTree
    >>> KDTree([[0, 0], [3, 4], [9, 9]]).query([[3, 0]], k=2)
    (array([[3., 4.]]), array([[0, 1]]))
    """

    __module__ = "nearkin"

    valid_metrics: ClassVar[list[str]] = [
        *("euclidean", "l2", "minkowski", "p", "manhattan", "cityblock", "l1", "chebyshev", "infinity"),
    ]


class BallTree(_TreeInterface):
    """scikit-learn's ``BallTree``: as ``KDTree``, with more metrics.

    Parameters
    ----------
    data, leaf_size, sample_weight, **kwargs
        As for ``KDTree``.
    metric : str or callable, default="minkowski"
        One of ``BallTree.valid_metrics``: scikit-learn's, and ``"great_circle"``.

    Examples
    --------
    >>> from nearkin import BallTree
    >>> BallTree([[51.5, -0.1], [48.9, 2.4]], metric="great_circle").query_radius([[50.8, -0.1]], 100)[0]
    array([0])
    """

    __module__ = "nearkin"

    valid_metrics: ClassVar[list[str]] = [
        *KDTree.valid_metrics,
        *("seuclidean", "mahalanobis", "hamming", "canberra", "braycurtis", "jaccard", "dice", "rogerstanimoto"),
        *("russellrao", "sokalmichener", "sokalsneath", "haversine", "pyfunc", "great_circle"),
    ]


def checked_kernel(name: str, bandwidth: float, atol: float, rtol: float) -> DensityKernel:
    check_positive("atol", atol, allow_zero=True)
    name, bandwidth = check_choice("kernel", name, DENSITY_KERNELS), check_positive("bandwidth", bandwidth)
    return DensityKernel(name, bandwidth, check_positive("rtol", rtol, allow_zero=True))


def _checked(X: Data, copy: bool = False) -> FloatArray:
    # scikit-learn's check takes longer than a single query, so a plain array of floats skips it.
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind == "f":
        points = np.array(X, np.float64, order="C", copy=copy or None)
    else:
        points = check_array(X, dtype=np.float64, order="C", copy=copy, ensure_all_finite=False)
    check_finite(points, "X")
    return points


def _radii(r: Data) -> FloatArray:
    if np.isnan(radii := np.atleast_1d(np.asarray(r, dtype=np.float64))).any():
        raise ValueError("r must not be NaN.")
    return radii
