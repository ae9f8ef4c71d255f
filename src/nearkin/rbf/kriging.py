"""Ordinary and universal kriging."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin._arrays import Data, FloatArray, State
from nearkin.base.contract import Setting
from nearkin.base.eager import check_answers, check_explained, check_span, unless_auto
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.targets import Regressor
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_jobs,
    check_level,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.linear.monomials import count_terms
from nearkin.rbf.covariates import MOST_TERMS, Covariates
from nearkin.rbf.kriging_system import Estimates, Kriging
from nearkin.rbf.neighborhoods import check_neighbors
from nearkin.rbf.sites import Sites, Survey
from nearkin.rbf.variogram import MATERN_KERNELS, VARIOGRAMS, Variogram, place_on_globe
from nearkin.rbf.variogram_fitting import Given, fit_variogram
from nearkin.search.metric import resolve_metric
from nearkin.storage.pickling import HasState

if TYPE_CHECKING:
    import pandas as pd

_CURE = "was regularised. To avoid this, give the variogram a nugget."


class KrigingRegressor(Regressor, HasState, BaseEstimator):
    """The best linear unbiased prediction between measured sites, with its standard error.

    Whatever is left as "auto" is fitted by restricted maximum likelihood.

    Parameters
    ----------
    variogram : {"auto", "exponential", "spherical", "gaussian", "matern"}, default="auto"
        "auto" takes the likeliest of the four.
    nugget : float or "auto", default="auto"
        The variance of a measurement's own error. With 0, the map passes through the data.
    partial_sill : float or "auto", default="auto"
        The variance of the field, without the nugget.
    range : float or "auto", default="auto"
        The distance at which the spherical variogram reaches its sill, and the others 95% of the partial sill.
    anisotropy : "auto", None or (ratio, angle), default="auto"
        ``range`` holds at ``angle``, in degrees from the first column towards the second, and is ``ratio`` times
        shorter across it. Three columns take (ratio, angle, ratio along the third). "auto" fits it where the data
        clearly show one, if there are two or three columns, the metric is Euclidean and ``range`` is "auto" too.
    smoothness : {0.5, 1.5, 2.5}, default=1.5
        Matérn's ν.
    degree : int, default=0
        Of a polynomial trend in the coordinates. 0, with no covariates, is ordinary kriging.
    n_neighbors : int, default=None
        Use only this many sites nearest to each query, at most 2,000. By default, all the sites at once.
    metric : {"euclidean", "great_circle"}, default="euclidean"
        "great_circle" takes (latitude, longitude) in degrees, and measures ``range`` in kilometres.
    max_sites : int, default=20_000
        Without ``n_neighbors``, more sites are refused. The model holds 8 x sites² bytes: 3.2 GB at the default.
    n_jobs : int, default=None
        ``None`` means every core. The system of all the sites is solved on NumPy's own threads.

    Attributes
    ----------
    variogram_ : str
    nugget_, partial_sill_, range_ : float
    anisotropy_ : tuple or None

    Examples
    --------
    >>> from nearkin import KrigingRegressor
    >>> model = KrigingRegressor("spherical", nugget=0, partial_sill=1, range=4).fit([[0], [2], [9]], [1, 3, 8])
    >>> value, error = model.predict([[1], [2]], return_std=True)
    >>> value.round(2), error.round(2)
    (array([2.08, 3.  ]), array([0.62, 0.  ]))
    """

    __module__ = "nearkin"

    _swept = frozenset[str]()

    def __init__(
        self,
        variogram: str = "auto",
        *,
        nugget: float | str = "auto",
        partial_sill: float | str = "auto",
        range: float | str = "auto",
        anisotropy: Sequence[float] | str | None = "auto",
        smoothness: float = 1.5,
        degree: int = 0,
        n_neighbors: int | None = None,
        metric: str = "euclidean",
        max_sites: int = 20_000,
        n_jobs: int | None = None,
    ) -> None:
        self.variogram = variogram
        self.nugget = nugget
        self.partial_sill = partial_sill
        self.range = range
        self.anisotropy = anisotropy
        self.smoothness = smoothness
        self.degree = degree
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.max_sites = max_sites
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: Data, covariates: Data = None) -> Self:
        """Fit the variogram, and keep the sites.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
            The coordinates. Rows may repeat a site.
        y : array of shape (rows,)
        covariates : array or table of shape (rows,) or (rows, any), optional
            Numbers or categories on which the field's mean depends linearly. Queries then need them too.
        """
        with fitting(self, X, y):
            points = check_span(check_points(self, X, reset=True))
            values = column_or_1d(check_targets(self, y, len(points)), warn=True)
            if (spread := values.max() / 2 - values.min() / 2) > 1e140 or 0 < spread < 1e-140:
                raise ValueError("The variance of y cannot be represented in float64. Rescale y.")
            given, self._covariates = self._given(points.shape[1]), Covariates.of(covariates, len(points))
            trend = self._covariates.encode(covariates, len(points))
            places = self._places(points, given.on_globe)
            survey, degree = self._survey(places, values, trend), _check_degree(self.degree, places.shape[1])
            k = check_neighbors(self.n_neighbors, self.max_sites, len(survey.sites))
            terms = 1 + count_terms(points.shape[1], degree) + trend.shape[1]
            if len(points) <= terms and None in (given.nugget, given.partial_sill):
                raise ValueError(
                    f"A variogram cannot be fitted to n_samples={len(points)} with a trend of {terms} terms. "
                    "Give its nugget and partial_sill, or more rows."
                )
            self._publish(Kriging(survey, trend, fit_variogram(survey, trend, degree, given), degree, k))
            if k is None and self._kriging.system.nugget:
                warnings.warn(f"The kriging system is ill-conditioned, and {_CURE}", stacklevel=2)
        return self

    def predict(
        self, X: Data, return_std: bool = False, covariates: Data = None
    ) -> FloatArray | tuple[FloatArray, FloatArray]:
        """The field's expected value, of shape (queries,), and if asked for, the standard error.

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            ``None`` predicts each training row from the others, with the variogram as it was fitted to all.
        return_std : bool, default=False
            Also return the standard error of a new measurement, which includes the nugget.
        covariates : array or table, optional
            At the queries, if the model was fitted with any.
        """
        found = self._estimates(X, covariates, with_variances=return_std)
        if return_std:
            return self._target.decode(found.values), self._target.decode_differences(np.sqrt(found.variances))
        return self._target.decode(found.values)

    def predict_interval(self, X: Data, level: float = 0.9, covariates: Data = None) -> FloatArray:
        """The lower and upper ends of a normal interval for a new measurement, of shape (queries, 2).

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            As in ``predict``.
        level : float, default=0.9
            How often the interval should hold the measurement.
        covariates : array or table, optional
            At the queries, if the model was fitted with any.
        """
        quantile = ndtri((1 + check_level(level)) / 2)
        found = self._estimates(X, covariates, with_variances=True)
        return self._target.decode(found.values[:, None] + np.outer(np.sqrt(found.variances), [-quantile, quantile]))

    def explain(self, X: Data, covariates: Data = None) -> Explanation:
        """Each site's ``id`` (its first training row), ``distance``, ``target`` and ``weight``, nearest first.

        The weights sum to 1, and some may be negative. The sum of weight x target is the prediction. A repeated
        site's target is the mean of its rows.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        covariates : array or table, optional
            At the queries, if the model was fitted with any.
        """
        points, trend = self._queries(X, covariates)
        sites = self._kriging.measured.sites
        check_explained(len(points), self._kriging.k or len(sites))
        counted, weights = self._kriging.weights(points, trend)
        straight = np.zeros(counted.shape)
        for stored, asked in zip(sites.points.T, points.T, strict=True):
            np.hypot(straight, stored[counted] - asked[:, None], out=straight)
        order = np.argsort(straight, axis=1, kind="stable")
        queries = np.arange(len(points)).repeat(order.shape[1])
        entries = queries, order.ravel()
        columns = {
            "query": queries,
            "id": sites.ids[counted[entries]],
            "distance": self._kriging.variogram.distances(straight[entries]),
            "target": sites.values[counted[entries], 0],
            "weight": weights[entries],
        }
        predictions = self._estimates(X, covariates, with_variances=False).values
        return self._target.decode_explanation(Explanation(columns, predictions))

    def semivariance(self, distances: Data) -> FloatArray:
        """The fitted variogram: half the expected squared difference of two measurements.

        Parameters
        ----------
        distances : array
            With anisotropy, in the direction in which ``range_`` holds.
        """
        check_is_fitted(self)
        return self._kriging.variogram(np.abs(np.asarray(distances, dtype=np.float64)))

    def empirical_variogram(self, bins: int = 15) -> "pd.DataFrame":
        """The ``distance``, ``semivariance`` and number of ``pairs`` in each bin, among at most 2,500 training rows.

        A least-squares trend is taken off first. Distances are stretched by any anisotropy, as in ``semivariance``.

        Parameters
        ----------
        bins : int, default=15
            They reach to half the greatest distance. Empty ones are left out.
        """
        import pandas as pd

        self._check_pairs("An empirical variogram")
        lags, halves, pairs = self._kriging.empirical_variogram(check_count("bins", bins))
        return pd.DataFrame({"distance": lags, "semivariance": halves, "pairs": pairs})

    def _estimates(self, X: Data, covariates: Data, *, with_variances: bool) -> Estimates:
        if X is not None:
            points, trend = self._queries(X, covariates)
            found = self._kriging.predict(points, trend, with_variances=with_variances)
        else:
            self._check_pairs("Leave-one-out")
            own = self._kriging.covariates
            if covariates is not None and not np.array_equal(self._covariates.encode(covariates, len(own)), own):
                raise ValueError("X=None predicts the training rows, with their own covariates. Leave covariates out.")
            found = self._kriging.leave_one_out()
        check_answers(found.values)
        if with_variances:
            check_answers(found.variances, "variance")
        if found.regularised.any():
            warnings.warn(f"The kriging system is ill-conditioned at some queries, and {_CURE}", stacklevel=3)
        return found

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        for _ in settings:
            yield self._estimates(None, None, with_variances=False).values

    def _check_pairs(self, work: str) -> None:
        check_is_fitted(self)
        if len(self._kriging.covariates) < 2:
            raise ValueError(f"{work} needs at least two rows.")

    def _queries(self, X: Data, covariates: Data) -> tuple[FloatArray, FloatArray]:
        check_is_fitted(self)
        points = self._places(check_points(self, X, reset=False), self._kriging.variogram.on_globe)
        return points, self._covariates.encode(covariates, len(points))

    def _places(self, points: FloatArray, on_globe: bool) -> FloatArray:
        if not on_globe:
            return points.astype(np.float64, copy=False)
        resolve_metric("great_circle").check(points)
        return place_on_globe(points.astype(np.float64))

    def _survey(self, points: FloatArray, values: FloatArray, trend: FloatArray) -> Survey:
        check_jobs(self.n_jobs)
        ones = np.ones(len(points))
        return Survey.of(Sites(points.copy(), values[:, None], ones, np.arange(len(ones)), self.n_jobs), ones, trend)

    def _given(self, columns: int) -> Given:
        name = check_choice("variogram", self.variogram, ("auto", *VARIOGRAMS))
        on_globe = check_choice("metric", self.metric, ("euclidean", "great_circle")) == "great_circle"
        reach = unless_auto("range", self.range, check_positive)
        anisotropy = unless_auto("anisotropy", self.anisotropy, _check_anisotropy, columns=0 if on_globe else columns)
        return Given(
            VARIOGRAMS if name == "auto" else [name],
            unless_auto("nugget", self.nugget, check_positive, allow_zero=True),
            unless_auto("partial_sill", self.partial_sill, check_positive, allow_zero=True),
            reach,
            _check_smoothness(self.smoothness),
            () if anisotropy is None and (reach or on_globe) else anisotropy,
            on_globe,
        )

    def _publish(self, kriging: Kriging) -> None:
        self._kriging, variogram = kriging, kriging.variogram
        self.variogram_, self.anisotropy_ = variogram.model, variogram.anisotropy or None
        self.nugget_, self.partial_sill_, self.range_ = variogram.nugget, variogram.partial_sill, variogram.range

    def _export(self) -> dict[str, Any]:
        kriging, variogram, rows = self._kriging, self._kriging.variogram, self._kriging.measured.rows
        return {
            "points": rows.points,
            "values": rows.values[:, 0],
            "trend": kriging.covariates,
            "covariates": self._covariates.export(),
            "degree": kriging.degree,
            "n_neighbors": kriging.k,
            "variogram": variogram.model,
            "nugget": variogram.nugget,
            "partial_sill": variogram.partial_sill,
            "range": variogram.range,
            "smoothness": variogram.smoothness,
            "anisotropy": variogram.anisotropy or None,
            "on_globe": variogram.on_globe,
        }

    def _restore(self, state: State) -> None:
        on_globe, self._covariates = bool(state["on_globe"]), Covariates.restore(state["covariates"])
        points = saved_array(state, "points", None, 3 if on_globe else self.n_features_in_)
        values = saved_array(state, "values", check_count("points", len(points)))
        trend = saved_array(state, "trend", len(points), len(self._covariates.means))
        variogram = Variogram(
            check_choice("variogram", state["variogram"], VARIOGRAMS),
            check_positive("nugget", state["nugget"], allow_zero=True),
            check_positive("partial_sill", state["partial_sill"], allow_zero=True),
            check_positive("range", state["range"]),
            _check_smoothness(state["smoothness"]),
            _check_anisotropy("anisotropy", state["anisotropy"], 0 if on_globe else self.n_features_in_),
            on_globe,
        )
        survey = self._survey(points, values, trend)
        k = check_neighbors(state["n_neighbors"], len(points), len(survey.sites))
        self._publish(Kriging(survey, trend, variogram, _check_degree(state["degree"], points.shape[1]), k))


def _check_degree(given: object, columns: int) -> int:
    degree = check_count("degree", given, minimum=0)
    if degree > MOST_TERMS or count_terms(columns, degree) > MOST_TERMS:
        raise ValueError(f"A trend of degree {degree} in {columns} columns has over {MOST_TERMS} terms.")
    return degree


def _check_smoothness(given: object) -> float:
    if (smoothness := check_positive("smoothness", given)) not in MATERN_KERNELS:
        raise ValueError(f"smoothness must be 0.5, 1.5 or 2.5; got {given!r}.")
    return smoothness


def _check_anisotropy(name: str, value: Sequence[float] | None, columns: int) -> tuple[float, ...]:
    if value is None:
        return ()
    if columns not in (2, 3):
        raise ValueError(f"{name} needs two or three columns and the Euclidean metric.")
    if np.shape(value) != (columns,) or not math.isfinite(value[1]):
        wanted = "(ratio, angle)" if columns == 2 else "(ratio, angle, ratio along the third column)"
        raise ValueError(f"{name} must be 'auto', None or {wanted}; got {value!r}.")
    return tuple(float(each) if at == 1 else check_positive(f"{name}[{at}]", each) for at, each in enumerate(value))
