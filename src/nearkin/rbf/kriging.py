"""Ordinary and universal kriging, with the variogram, the scale and the neighbourhood chosen from the data."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted, column_or_1d

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray, State
from nearkin._errors import CellWarning, RowError, warn_caller
from nearkin.base.contract import Setting
from nearkin.base.eager import check_answers, check_explained, check_finite_distances, unless_auto
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.targets import Regressor
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_flag,
    check_jobs,
    check_level,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.encoding.covariates import Covariates
from nearkin.linear.monomials import count_terms
from nearkin.rbf.kriging_system import Estimates, Kriging
from nearkin.rbf.neighborhoods import choose_reach, restore_reach
from nearkin.rbf.readings import LINEAR, Forecast, HotSpots, OutlierWeights, Readings, TargetScale, distinct_rows
from nearkin.rbf.sites import Sites, Survey
from nearkin.rbf.variogram import MATERN_KERNELS, VARIOGRAMS, Variogram, arc_lengths, place_on_globe
from nearkin.rbf.variogram_fitting import Given, fit_variogram
from nearkin.search.metric import resolve_metric
from nearkin.storage.pickling import HasState

if TYPE_CHECKING:
    import pandas as pd

_MOST_TREND_TERMS = 200
# In one system of this many sites, a standard error takes about a tenth of a millisecond.
_QUICK_SITES = 2_000
_NAMED_OUTLIERS = 3
_LOG_NOTE = (
    "The weights apply to the targets' logarithms, and give the median. The prediction is the mean, which is higher."
)


class OutlierWarning(CellWarning):
    """Kriging found readings that are far from those around them. The model's ``outliers_`` lists their rows."""

    __module__ = "nearkin"


class KrigingRegressor(Regressor, HasState, BaseEstimator):
    """The best prediction between measured sites, with its standard error, an interval and the chance of a high value.

    Whatever is left as "auto" is chosen from the data.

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
        clearly show one, if there are two or three columns and ``range`` is "auto" too.
    smoothness : {0.5, 1.5, 2.5}, default=1.5
        Matérn's ν.
    degree : int, default=0
        Of a polynomial trend in the coordinates. 0, with no covariates, is ordinary kriging.
    n_neighbors : int, "auto" or None, default="auto"
        ``None`` solves one system of all the sites, and a number, at most 2,000, uses that many nearest to each query.
        "auto" solves one system up to 2,000 sites (``max_sites`` in more than three columns). Beyond that each query
        takes its nearest sites and, farther out, the means of groups of sites.
    target_scale : {"auto", "linear", "log"}, default="auto"
        "log" kriges log(y + ``target_shift``), which suits amounts such as concentrations and rainfall. The variogram
        is then that of the logarithms, but all answers are in the unit of y, and none is negative. "auto" takes "log"
        for amounts that are skewed or hold zeros, and "linear" if ``nugget``, ``partial_sill`` or ``range`` is given.
    target_shift : float or "auto", default="auto"
        "auto" takes 0, unless y holds zeros or a fitted shift is clearly likelier.
    robust : bool or "auto", default="auto"
        Whether a reading that is far from those around it is kept out of the variogram, and counts only near its own
        site. "auto" does so unless ``nugget``, ``partial_sill`` and ``range`` are all given.
    metric : {"euclidean", "great_circle"}, default="euclidean"
        "great_circle" takes (latitude, longitude) in degrees, and measures ``range`` in kilometres.
    max_sites : int, default=20_000
        The most sites in one system, which needs 8 x sites² bytes: 3.2 GB at the default.
    n_jobs : int, default=None
        ``None`` means every core. The system of all the sites is solved on NumPy's own threads.

    Attributes
    ----------
    variogram_ : str
    nugget_, partial_sill_, range_ : float
    anisotropy_ : tuple or None
    target_scale_ : {"linear", "log"}
    target_shift_ : float
        0 on the linear scale.
    outliers_ : ndarray of int
        The positions of the rows that ``robust`` set apart.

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
        n_neighbors: int | str | None = "auto",
        target_scale: str = "auto",
        target_shift: float | str = "auto",
        robust: bool | str = "auto",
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
        self.target_scale = target_scale
        self.target_shift = target_shift
        self.robust = robust
        self.metric = metric
        self.max_sites = max_sites
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: Data, covariates: Data = None) -> Self:
        """Choose the scale, fit the variogram, and keep the sites.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
            The coordinates. Rows may repeat a site.
        y : array of shape (rows,)
        covariates : array or table of shape (rows,) or (rows, any), optional
            Numbers or categories on which the field's mean depends linearly. Queries then need them too.
        """
        with fitting(self, X, y):
            check_jobs(self.n_jobs)
            coordinates = check_finite_distances(check_points(self, X, reset=True))
            values = _check_variance(column_or_1d(check_targets(self, y, len(coordinates)), warn=True))
            given = self._given(coordinates.shape[1])
            rows = Sites.of_rows(_places(coordinates, given.on_globe).copy(), values.astype(np.float64), self.n_jobs)
            degree = _check_degree(self.degree, rows.points.shape[1])
            self._covariates = Covariates.of(covariates, len(rows))
            trend = self._covariates.encode(covariates, len(rows))
            terms = 1 + count_terms(coordinates.shape[1], degree) + trend.shape[1]
            if len(rows) <= terms and None in (given.nugget, given.partial_sill):
                raise ValueError(
                    f"A variogram cannot be fitted to n_samples={len(rows)} with a trend of {terms} terms. "
                    "Give its nugget and partial_sill, or more rows."
                )

            distinct, originals = distinct_rows(rows)
            readings = Readings(rows[distinct], trend[distinct])
            scale = self._choose_scale(readings, values, given)
            is_robust = unless_auto("robust", self.robust, check_flag)
            if is_robust is None:
                is_robust = not given.has_all_numbers
            is_outlier = readings.outliers(scale) if is_robust else np.zeros(len(distinct), dtype=bool)
            self._keep_rows(rows, trend, scale, np.flatnonzero(is_outlier[originals]))

            self._adopt(self._fit_kriging(given, degree, distinct[~is_outlier]))
            if is_outlier.any():
                _warn_of_outliers(distinct[is_outlier], coordinates, self._target.decode(values))
        return self

    def predict(
        self, X: Data, return_std: bool = False, covariates: Data = None
    ) -> FloatArray | tuple[FloatArray, FloatArray]:
        """The expected value, of shape (queries,), and if asked for, the standard error. Both are in the unit of y.

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            ``None`` predicts each training row from the others, with the variogram as it was fitted to all.
        return_std : bool, default=False
            Also return the standard error of a new measurement, which includes the nugget.
        covariates : array or table, optional
            Those of the queries, if the model was fitted with any.
        """
        forecast = self._forecast(X, covariates, with_variances=return_std)
        means = self._target.decode(check_answers(forecast.mean()))
        if not return_std:
            return means
        return means, self._target.decode_differences(check_answers(forecast.std(), "standard error"))

    def predict_interval(self, X: Data, level: float = 0.9, covariates: Data = None) -> FloatArray:
        """The ends of an interval for a new measurement, of shape (queries, 2). On the log scale it is skewed.

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            As in ``predict``.
        level : float, default=0.9
            How often the interval should hold the measurement.
        covariates : array or table, optional
            Those of the queries, if the model was fitted with any.
        """
        tail = (1 - check_level(level)) / 2
        forecast = self._forecast(X, covariates, with_variances=True)
        ends = np.column_stack([forecast.quantile(tail), forecast.quantile(1 - tail)])
        if self._may_be_amounts(self._given(self.n_features_in_)) and self._rows.values.min() >= 0:
            # Amounts that are not skewed are kriged as they are, and a normal interval may then reach below zero.
            ends = np.maximum(ends, np.minimum(forecast.mean(), 0)[:, None])
        return self._target.decode(check_answers(ends, "interval"))

    def predict_exceedance(self, X: Data, threshold: Data | float, covariates: Data = None) -> FloatArray:
        """The chance that a new measurement is above a threshold, of shape (queries,).

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            As in ``predict``.
        threshold : float or array of shape (queries,)
            In the unit of y.
        covariates : array or table, optional
            Those of the queries, if the model was fitted with any.
        """
        forecast = self._forecast(X, covariates, with_variances=True)
        count = len(forecast.kriged)
        thresholds = np.asarray(self._target.encode(np.atleast_1d(np.asarray(threshold))))
        if thresholds.dtype.kind not in "iuf" or thresholds.shape not in ((1,), (count,)) or np.isnan(thresholds).any():
            raise ValueError(f"threshold must be one number, or one for each of the {count} queries.")
        return forecast.exceedance(np.broadcast_to(thresholds.astype(np.float64), count))

    def explain(self, X: Data, covariates: Data = None) -> Explanation:
        """Each site's ``id`` (its first training row), ``distance``, ``target`` and ``weight``, nearest first.

        The weights sum to 1, and some may be negative. On the linear scale the sum of weight x target is the
        prediction. On the log scale the weights apply to the logarithms. A repeated site's target is the mean of its
        rows. In a large survey with covariates the weights apply to a further column, ``adjusted``, which is the
        target moved to the query's covariates.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        covariates : array or table, optional
            Those of the queries, if the model was fitted with any.
        """
        points, trend = self._queries(X, covariates)
        kriging = self._kriging
        check_explained(len(points), kriging.reach if isinstance(kriging.reach, int) else len(kriging.measured.sites))
        forecast = self._forecast(X, covariates, with_variances=False)
        ordinary = self._ordinary_entries(points, trend)
        ordinary["weight"] *= 1 - forecast.outlier_chances[ordinary["query"]]
        outlying = self._outlier_entries(points)
        columns = {name: np.append(ordinary[name], outlying[name]) for name in ordinary}

        distances = np.zeros(len(columns["id"]))
        for stored, asked in zip(self._rows.points.T, points.T, strict=True):
            np.hypot(distances, stored[columns["id"]] - asked[columns["query"]], out=distances)
        columns["distance"] = arc_lengths(distances) if kriging.variogram.on_globe else distances

        names = ["query", "id", "distance", "target", "adjusted", "weight"]
        if not kriging.shared_slopes.any():
            names.remove("adjusted")
        order = np.lexsort((distances, columns["query"]))
        listed = {name: columns[name][order] for name in names}
        note = "" if self._scale == LINEAR else _LOG_NOTE
        return self._target.decode_explanation(Explanation(listed, check_answers(forecast.mean()), note=note))

    def semivariance(self, distances: Data) -> FloatArray:
        """The fitted variogram: half the expected squared difference of two measurements, or of their logarithms.

        Parameters
        ----------
        distances : array
            With anisotropy, in the direction in which ``range_`` holds.
        """
        check_is_fitted(self)
        return self._kriging.variogram(np.abs(np.asarray(distances, dtype=np.float64)))

    def empirical_variogram(self, bins: int = 15) -> "pd.DataFrame":
        """The ``distance``, ``semivariance`` and number of ``pairs`` in each bin, among at most 2,500 training rows.

        It describes what the variogram was fitted to: the values or their logarithms, without the outliers and the
        trend. Distances are stretched by any anisotropy, as in ``semivariance``.

        Parameters
        ----------
        bins : int, default=15
            They reach to half the greatest distance. Empty ones are left out.
        """
        import pandas as pd

        self._check_pairs("An empirical variogram")
        lags, semivariances, pairs = self._kriging.empirical_variogram(check_count("bins", bins))
        return pd.DataFrame({"distance": lags, "semivariance": semivariances, "pairs": pairs})

    def _ordinary_entries(self, points: FloatArray, trend: FloatArray) -> dict[str, AnyArray]:
        """The columns of an explanation, with an entry for each query and each site that its kriging weighs."""
        sites, slopes = self._kriging.measured.sites, self._kriging.shared_slopes
        weights = sparse.coo_array(self._kriging.weights(points, trend))
        queries, ids = weights.row.astype(np.int64), self._ordinary[sites.ids[weights.col]]
        kriged = sites.values[weights.col, 0]
        is_one_row = sites.noise_factors[weights.col] == 1
        adjustments = (trend @ slopes)[queries] - (self._trend @ slopes)[ids]
        return {
            "query": queries,
            "id": ids,
            "target": np.where(is_one_row, self._rows.values[ids, 0], self._scale.backward(kriged)),
            "adjusted": self._scale.backward(kriged + adjustments),
            "weight": weights.data,
        }

    def _outlier_entries(self, points: FloatArray) -> dict[str, AnyArray]:
        """The same columns for the outliers that are near each query."""
        rows, weights = self._weigh_outliers(points)
        queries, places = np.nonzero(weights)
        ids = rows[queries, places]
        targets = self._rows.values[ids, 0]
        return {"query": queries, "id": ids, "target": targets, "adjusted": targets, "weight": weights[queries, places]}

    def _forecast(self, X: Data, covariates: Data, *, with_variances: bool) -> Forecast:
        if X is None:
            estimates, outliers = self._leave_each_row_out(covariates), self._weigh_outliers(None)
        else:
            points, trend = self._queries(X, covariates)
            # The mean of a log-normal value depends on the variance of its logarithm.
            estimates = self._kriging.predict(points, trend, with_variances=with_variances or self._scale != LINEAR)
            outliers = self._weigh_outliers(points)
        check_answers(estimates.values)
        if with_variances:
            check_answers(estimates.variances, "variance")
        if estimates.regularised.any():
            _warn_of_regularisation(" at some queries")
        chances = outliers.weights.sum(axis=1)
        totals = (outliers.weights * self._rows.values[outliers.rows, 0]).sum(axis=1)
        values = np.divide(totals, chances, out=np.zeros(len(chances)), where=chances > 0)
        return Forecast(self._scale, estimates.values, estimates.variances, np.minimum(chances, 1), values)

    def _leave_each_row_out(self, covariates: Data) -> Estimates:
        self._check_pairs("Leave-one-out")
        count, outliers = len(self._rows), self.outliers_
        if covariates is not None and not np.array_equal(self._covariates.encode(covariates, count), self._trend):
            raise ValueError("X=None predicts the training rows, with their own covariates. Leave covariates out.")
        ordinary = self._kriging.leave_one_out()
        if not len(outliers):
            return ordinary
        # The outliers have no part in the kriging, so they are left out of it already.
        apart = self._kriging.predict(self._rows.points[outliers], self._trend[outliers], with_variances=True)
        every_row = Estimates.unknown(count)
        every_row.fill(self._ordinary, ordinary)
        every_row.fill(outliers, apart)
        return every_row

    def _weigh_outliers(self, points: FloatArray | None) -> OutlierWeights:
        """``None`` stands for the training rows, each without itself."""
        if self._hot_spots is None:
            count = len(self._rows if points is None else points)
            return OutlierWeights(np.zeros((count, 0), dtype=np.int64), np.zeros((count, 0)))
        if points is None:
            return self._hot_spots.weigh(self._rows.points, left_out=distinct_rows(self._rows)[1])
        return self._hot_spots.weigh(points)

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        for _ in settings:
            yield check_answers(self._forecast(None, None, with_variances=False).mean())

    def _check_pairs(self, work: str) -> None:
        check_is_fitted(self)
        if len(self._ordinary) < 2:
            raise ValueError(f"{work} needs at least two rows.")

    def _queries(self, X: Data, covariates: Data) -> tuple[FloatArray, FloatArray]:
        check_is_fitted(self)
        points = _places(check_points(self, X, reset=False), self._kriging.variogram.on_globe)
        return points, self._covariates.encode(covariates, len(points))

    def _given(self, columns: int) -> Given:
        """What the parameters say of the variogram."""
        name = check_choice("variogram", self.variogram, ("auto", *VARIOGRAMS))
        given_range = unless_auto("range", self.range, check_positive)
        anisotropy = unless_auto("anisotropy", self.anisotropy, _check_anisotropy, columns=columns)
        if anisotropy is None and given_range is not None:
            anisotropy = ()  # A range that was given without a direction holds in every direction.
        return Given(
            models=VARIOGRAMS if name == "auto" else [name],
            nugget=unless_auto("nugget", self.nugget, check_positive, allow_zero=True),
            partial_sill=unless_auto("partial_sill", self.partial_sill, check_positive, allow_zero=True),
            range=given_range,
            smoothness=_check_smoothness(self.smoothness),
            anisotropy=anisotropy,
            on_globe=check_choice("metric", self.metric, ("euclidean", "great_circle")) == "great_circle",
        )

    def _may_be_amounts(self, given: Given) -> bool:
        """Whether the parameters leave it to the data to say that the values are amounts, which are never negative."""
        # The zero of a date or of a time of day is arbitrary, so these are no amounts.
        is_moment = self._target_form is not None and self._target_form["kind"] in ("date", "time")
        return self.target_scale == "auto" and not given.has_any_number and not is_moment

    def _choose_scale(self, readings: Readings, values: FloatArray, given: Given) -> TargetScale:
        name = check_choice("target_scale", self.target_scale, ("auto", "linear", "log"))
        shift = unless_auto("target_shift", self.target_shift, check_positive, allow_zero=True)
        if name != "log" and not self._may_be_amounts(given):
            return LINEAR
        if name == "log":
            _check_amounts(values, shift)
        scale = readings.best_scale() if name == "auto" else readings.log_scale()
        if scale == LINEAR:
            return scale
        if shift is None and given.fixes_the_variance and values.min() > 0:
            shift = 0.0  # The given variogram is that of the plain logarithms.
        return scale if shift is None else TargetScale(_check_amounts(values, shift))

    def _fit_kriging(self, given: Given, degree: int, distinct: IntArray) -> Kriging:
        """Krige the ordinary rows, with a variogram that is fitted to the ``distinct`` ones among them."""
        survey = self._survey(self._ordinary)
        reach = choose_reach(self.n_neighbors, survey.sites, self.max_sites, _QUICK_SITES)
        if given.is_complete:
            variogram = given.variogram(survey.sites.points)
        else:
            has_copies = len(distinct) < len(self._ordinary)
            without_copies = self._survey(distinct) if has_copies else survey
            variogram = fit_variogram(without_copies, self._trend[distinct], degree, given)
        kriging = Kriging(survey, self._trend[self._ordinary], variogram, degree, reach)
        if reach is None and kriging.system.is_regularised:
            _warn_of_regularisation("")
        if reach == "auto" and not given.fixes_the_variance:
            return kriging.calibrated()
        return kriging

    def _keep_rows(self, rows: Sites, trend: FloatArray, scale: TargetScale, outliers: IntArray) -> None:
        self._rows, self._trend, self._scale = rows, trend, scale
        self._ordinary = np.delete(rows.ids, outliers)
        self._hot_spots = None
        if len(outliers):
            distinct, originals = distinct_rows(rows)
            self._hot_spots = HotSpots(rows[distinct], np.unique(originals[outliers]))
        self.outliers_ = outliers
        self.target_scale_ = "linear" if scale == LINEAR else "log"
        self.target_shift_ = scale.shift or 0.0

    def _survey(self, which: IntArray) -> Survey:
        """The survey of some of the rows, on the kriged scale. It numbers them from 0."""
        values = self._scale.forward(self._rows.values[which, 0])
        rows = Sites.of_rows(self._rows.points[which], values, self.n_jobs)
        return Survey.of(rows, np.ones(len(which)), self._trend[which])

    def _adopt(self, kriging: Kriging) -> None:
        """Answer from this system, and set the public attributes."""
        self._kriging = kriging
        self.variogram_ = kriging.variogram.model
        self.nugget_ = kriging.variogram.nugget
        self.partial_sill_ = kriging.variogram.partial_sill
        self.range_ = kriging.variogram.range
        self.anisotropy_ = kriging.variogram.anisotropy or None

    def _export(self) -> dict[str, Any]:
        kriging, variogram = self._kriging, self._kriging.variogram
        return {
            "points": self._rows.points,
            "values": self._rows.values[:, 0],
            "trend": self._trend,
            "covariates": self._covariates.export(),
            "log_shift": self._scale.shift,
            "outliers": self.outliers_,
            "degree": kriging.degree,
            "n_neighbors": kriging.reach,
            "widening": kriging.widening,
            "variogram": variogram.model,
            "nugget": variogram.nugget,
            "partial_sill": variogram.partial_sill,
            "range": variogram.range,
            "smoothness": variogram.smoothness,
            "anisotropy": variogram.anisotropy or None,
            "on_globe": variogram.on_globe,
            "centre": np.array(variogram.centre),
        }

    def _restore(self, state: State) -> None:
        check_jobs(self.n_jobs)
        on_globe = bool(state["on_globe"])
        self._covariates = Covariates.restore(state["covariates"])
        points = saved_array(state, "points", None, 3 if on_globe else self.n_features_in_)
        values = saved_array(state, "values", check_count("points", len(points)))
        trend = saved_array(state, "trend", len(points), len(self._covariates.means))
        scale = LINEAR
        if state["log_shift"] is not None:
            shift = check_positive("log_shift", state["log_shift"], allow_zero=True)
            scale = TargetScale(_check_amounts(values, shift))
        outliers = np.intersect1d(saved_array(state, "outliers", None), np.arange(len(points))).astype(np.int64)
        check_count("ordinary rows", len(points) - len(outliers))
        self._keep_rows(Sites.of_rows(points, values, self.n_jobs), trend, scale, outliers)
        variogram = Variogram(
            check_choice("variogram", state["variogram"], VARIOGRAMS),
            check_positive("nugget", state["nugget"], allow_zero=True),
            check_positive("partial_sill", state["partial_sill"], allow_zero=True),
            check_positive("range", state["range"]),
            _check_smoothness(state["smoothness"]),
            _check_anisotropy("anisotropy", state["anisotropy"], self.n_features_in_),
            on_globe,
            tuple(saved_array(state, "centre", 2).tolist()),
        )
        survey = self._survey(self._ordinary)
        degree = _check_degree(state["degree"], points.shape[1])
        reach = restore_reach(state["n_neighbors"], survey.sites)
        widening = None if state["widening"] is None else saved_array(state, "widening", None, 2)
        self._adopt(Kriging(survey, trend[self._ordinary], variogram, degree, reach, widening))


def _places(coordinates: FloatArray, on_globe: bool) -> FloatArray:
    if not on_globe:
        return coordinates.astype(np.float64, copy=False)
    resolve_metric("great_circle").check(coordinates)
    return place_on_globe(coordinates.astype(np.float64))


def _warn_of_regularisation(where: str) -> None:
    message = f"The kriging system is ill-conditioned{where}, and was regularised."
    warn_caller(f"{message} To avoid this, give the variogram a nugget.", UserWarning)


def _warn_of_outliers(rows: IntArray, coordinates: FloatArray, values: AnyArray) -> None:
    named = []
    for row in rows[:_NAMED_OUTLIERS].tolist():
        value = f"{values[row]:.6g}" if values.dtype.kind in "iuf" else str(values[row])
        place = ", ".join(f"{coordinate:.7g}" for coordinate in coordinates[row])
        named.append(f"row {row} ({value} at {place})")
    if len(rows) > _NAMED_OUTLIERS:
        named.append(f"{len(rows) - _NAMED_OUTLIERS:,} more, which outliers_ lists")
    count = "One reading is" if len(rows) == 1 else f"{len(rows):,} readings are"
    warn_caller(
        f"{count} far from those nearby: {'; '.join(named)}. An outlier is left out of the variogram, and shows on the "
        "map only around its own site. If it is a mistake, remove its row.",
        OutlierWarning,
    )


def _check_variance(values: FloatArray) -> FloatArray:
    spread = values.max() / 2 - values.min() / 2
    if spread > 1e140 or 0 < spread < 1e-140:
        raise ValueError("The variance of y cannot be represented in float64. Rescale y.")
    return values


def _check_amounts(values: FloatArray, shift: float | None) -> float | None:
    """The shift, if the values have logarithms with it. ``None`` stands for one that is yet to be chosen."""
    lowest = int(values.argmin())
    if values[lowest] < 0:
        raise RowError("target_scale='log' needs values that are not negative, but ", lowest, None, " has one.")
    if values[lowest] == 0 and shift == 0:
        raise RowError("target_shift must be above 0, because ", lowest, None, " has the value 0.")
    return shift


def _check_degree(given: object, columns: int) -> int:
    degree = check_count("degree", given, minimum=0)
    if degree > _MOST_TREND_TERMS or count_terms(columns, degree) > _MOST_TREND_TERMS:
        raise ValueError(f"A trend of degree {degree} in {columns} columns has over {_MOST_TREND_TERMS} terms.")
    return degree


def _check_smoothness(given: object) -> float:
    smoothness = check_positive("smoothness", given)
    if smoothness not in MATERN_KERNELS:
        raise ValueError(f"smoothness must be 0.5, 1.5 or 2.5; got {given!r}.")
    return smoothness


def _check_anisotropy(name: str, value: Sequence[float] | None, columns: int) -> tuple[float, ...]:
    if value is None:
        return ()
    if columns not in (2, 3):
        raise ValueError(f"{name} needs two or three columns.")
    if np.shape(value) != (columns,) or not math.isfinite(value[1]):
        wanted = "(ratio, angle)" if columns == 2 else "(ratio, angle, ratio along the third column)"
        raise ValueError(f"{name} must be 'auto', None or {wanted}; got {value!r}.")
    ratio, angle, *third = value
    third_ratio = [check_positive(f"{name}[2]", each) for each in third]
    return check_positive(f"{name}[0]", ratio), float(angle), *third_ratio
