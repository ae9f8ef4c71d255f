"""Scattered-data interpolation with radial basis functions."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, clone
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import Data, FloatArray, IntArray, State
from nearkin._errors import warn_caller
from nearkin.base.contract import Setting
from nearkin.base.eager import (
    check_answers,
    check_explained,
    check_finite_distances,
    explain_sum,
    unless_auto,
    weights_or_ones,
)
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.targets import Regressor
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_flag,
    check_jobs,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.linear.monomials import count_terms
from nearkin.linear.solver import binary_exponents
from nearkin.rbf.interpolation import (
    KERNELS,
    MOST_ROUNDING_ERROR,
    GlobalInterpolant,
    GlobalSystem,
    LocalInterpolant,
    Settings,
)
from nearkin.rbf.neighborhoods import Reach, choose_reach, restore_reach
from nearkin.rbf.sites import SURROUNDING, Sites, Survey, number_equal_rows
from nearkin.rbf.tuning import column_scales, leave_rows_out, needs_scaling, tune
from nearkin.storage.pickling import HasState

_MOST_TAIL_TERMS = 2_000
# One system of this many sites is solved in a second or two.
_QUICK_SITES = 5_000
# How often a chosen epsilon may be raised to make the system of all the sites well conditioned.
_MOST_SHARPENINGS = 4
# Coefficients can far exceed the values, so values beyond 2**900 are taken in larger units.
_GREATEST_EXPONENT = 900
# The surface overshoots if it leaves the values' range by this many times that range.
_OVERSHOOT = 5
_STEEPEST_PAIRS = 32  # A global fit is checked for overshoot around this many pairs of sites.


class _TrainingRows(NamedTuple):
    """What leave-one-out needs. The points and values are scaled. The field names are keys in model files."""

    points: FloatArray
    values: FloatArray  # (rows, outputs)
    weights: FloatArray
    smoothing_factors: FloatArray  # Each row's own smoothing, or ones.

    @classmethod
    def restore(cls, state: State, columns: int, outputs: int) -> Self:
        points = saved_array(state, "points", None, columns)
        return cls(
            points,
            saved_array(state, "values", len(points), outputs),
            saved_array(state, "weights", len(points)),
            saved_array(state, "smoothing_factors", len(points)),
        )

    def survey(self, n_jobs: int | None) -> Survey:
        """The survey of the rows that have weight."""
        ids = np.flatnonzero(self.weights)
        weights = self.weights[ids]
        rows = Sites(self.points[ids], self.values[ids], self.smoothing_factors[ids] / weights, ids, n_jobs)
        return Survey.of(rows, weights)


class RBFInterpolant(MultiOutputMixin, Regressor, HasState, BaseEstimator):
    """A surface through the data: f(x) = polynomial(x) + sum of c[i] x kernel(epsilon x distance to site i).

    Repeated sites are merged, polynomial terms that the sites cannot support are dropped, and an ill-conditioned
    system is regularised with a warning.

    Parameters
    ----------
    kernel : str, default="thin_plate_spline"
        One of SciPy's: "linear", "thin_plate_spline", "cubic", "quintic", "multiquadric", "inverse_multiquadric",
        "inverse_quadratic" or "gaussian".
    epsilon : float or "auto", default="auto"
        The last four kernels' inverse width, which "auto" chooses by leave-one-out. For the first four it only sets
        the unit of ``smoothing``.
    degree : int, default=None
        Of the polynomial tail; -1 for none. By default the least that the kernel needs, and at least 0.
    smoothing : float, "auto" or array of shape (rows,), default=0.0
        0 passes through the data; larger values approach the polynomial's least-squares fit. "auto" chooses by
        leave-one-out.
    n_neighbors : int, "auto" or None, default="auto"
        ``None`` solves one system of all the sites, and a number, at most 2,000, interpolates that many nearest to
        each query. "auto" solves one system up to 5,000 sites (``max_sites`` in more than three columns). Beyond
        that each query takes its nearest sites and, farther out, the means of groups of sites.
    standardize : bool, default=False
        Measure distances, and so epsilon, in each column's standard deviations. For columns in different units.
    max_sites : int, default=20_000
        The most sites in one system, which needs 8 x sites² bytes: 3.2 GB at the default.
    n_jobs : int, default=None
        ``None`` means every core. The global system is solved on NumPy's own threads.

    Attributes
    ----------
    centers_ : ndarray of shape (sites, columns)
        The distinct sites.
    scales_ : ndarray of shape (columns,)
        What each column is divided by in distances; all 1 unless standardised.
    epsilon_ : float
    smoothing_ : float
        1 where ``smoothing`` is an array.
    degree_ : int

    Examples
    --------
    >>> from nearkin import RBFInterpolant
    >>> model = RBFInterpolant("cubic").fit([[0], [1], [1], [2], [3]], [0, 1, 3, 4, 6])
    >>> model.predict([[1], [2.5]]).round(6)
    array([2., 5.])
    """

    __module__ = "nearkin"

    _swept = frozenset({"epsilon", "smoothing"})

    def __init__(
        self,
        kernel: str = "thin_plate_spline",
        *,
        epsilon: float | str = "auto",
        degree: int | None = None,
        smoothing: ArrayLike = 0.0,
        n_neighbors: int | str | None = "auto",
        standardize: bool = False,
        max_sites: int = 20_000,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.epsilon = epsilon
        self.degree = degree
        self.smoothing = smoothing
        self.n_neighbors = n_neighbors
        self.standardize = standardize
        self.max_sites = max_sites
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Lay the surface through the rows.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
            The sites, which may repeat.
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            A row's weight divides its smoothing, and is its share of a repeated site's value.
        """
        with fitting(self, X, y):
            points = check_finite_distances(check_points(self, X, reset=True))
            targets = check_targets(self, y, len(points))
            weights = weights_or_ones(sample_weight, len(points))
            settings = self._checked_settings(points.shape[1])
            if 0 <= settings.degree < settings.kernel.least_degree:
                least = settings.kernel.least_degree
                warn_caller(f"With degree below {least}, the {self.kernel} kernel may have no solution.", UserWarning)

            self.scales_: FloatArray = np.ones(points.shape[1])
            if check_flag("standardize", self.standardize):
                self.scales_ = column_scales(points, weights)
            values = targets.reshape(len(targets), -1)
            self._has_flat_targets = targets.ndim == 1
            self._value_units = np.ldexp(1.0, np.maximum(binary_exponents(values) - _GREATEST_EXPONENT, 0))
            factors = self._smoothing_factors(len(points))
            rows = _TrainingRows(points / self.scales_, values / self._value_units, weights.copy(), factors)
            survey = rows.survey(self.n_jobs)
            sites = survey.sites
            reach = choose_reach(self.n_neighbors, sites, self.max_sites, _QUICK_SITES)
            _warn_of_layout(survey, settings.degree)

            is_epsilon_free, is_smoothing_free = isinstance(self.epsilon, str), isinstance(self.smoothing, str)
            settings = tune(sites, settings, reach, choose_epsilon=is_epsilon_free, choose_smoothing=is_smoothing_free)
            if reach is None:
                model = self._solve(sites, settings, may_sharpen=is_epsilon_free and not settings.kernel.power)
                self._adopt(model, sites.ids, rows)
                places = _steepest_places(sites)
                self._warn_of_overshoot(sites, places, model.predict(places, self.n_jobs))
            else:
                # A local model is checked for overshoot where it is asked.
                self._adopt(LocalInterpolant(settings, sites, reach), sites.ids, rows)
        return self

    def predict(self, X: Data) -> FloatArray:
        """The surface's values, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            ``None`` predicts each training row from the others. What "auto" chose from all the rows stays fixed.
        """
        return self._target.decode(self._predictions(X))

    @np.errstate(over="ignore", invalid="ignore")
    def explain(self, X: Data) -> Explanation:
        """Each site's ``id`` (its first training row), ``distance``, kernel ``value``, ``weight`` and ``contribution``.

        Id -1 is the polynomial tail. The contributions add up to the prediction. The first four kernels' values are
        those of distances scaled to the sites' extent. A group of sites that counts as one is listed once, under the
        id of one of its members.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        queries, model = self._queries(X), self._model
        if isinstance(model, LocalInterpolant):
            neighborhoods = model.neighborhoods
            points, ids = neighborhoods.candidates.points, neighborhoods.candidates.ids
            width = neighborhoods.most_neighbors
            if neighborhoods.is_far(queries).any():
                width = max(width, len(neighborhoods.overview))
        else:
            points, ids, width = model.points, self._ids, len(model.points)
        check_explained(len(queries), width)

        shape, outputs = (len(queries), width), len(self._value_units)
        sites, counts = np.zeros(shape, dtype=np.int64), np.empty(len(queries), dtype=np.int64)
        kernel_values, coefficients = np.zeros(shape), np.zeros((*shape, outputs))
        tails = np.empty((len(queries), outputs))
        for parts in model.parts(queries):
            count = parts.sites.shape[1]
            sites[parts.queries, :count] = parts.sites
            kernel_values[parts.queries, :count] = parts.kernel_values
            coefficients[parts.queries, :count] = parts.coefficients
            tails[parts.queries], counts[parts.queries] = parts.tails, count
        distances = np.zeros(shape)
        for stored, asked in zip(points.T, queries.T, strict=True):
            np.hypot(distances, stored[sites] - asked[:, None], out=distances)
        explanation = explain_sum(
            self._predictions(X),
            constants=tails * self._value_units,
            ids=ids[sites],
            distances=distances,
            values=kernel_values,
            weights=coefficients * self._value_units,
            counts=counts,
            note="The contributions, value x weight, add up to the prediction. Id -1 is the polynomial tail.",
        )
        return self._target.decode_explanation(explanation)

    @np.errstate(over="ignore")
    def _predictions(self, X: Data) -> FloatArray:
        if X is None:
            scaled = self._left_out()
        else:
            queries = self._queries(X)
            scaled, rounding_errors = self._evaluate(queries)
            if isinstance(self._model, LocalInterpolant):
                self._warn_of_rounding(rounding_errors)
                self._warn_of_overshoot(self._model.sites, queries, scaled)
        predictions = check_answers(scaled * self._value_units)
        return predictions[:, 0] if self._has_flat_targets else predictions

    def _queries(self, X: Data) -> FloatArray:
        check_is_fitted(self)
        return check_points(self, X, reset=False) / self.scales_

    @np.errstate(over="ignore", invalid="ignore")
    def _evaluate(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """The scaled predictions and, for a local model, their rounding errors."""
        if isinstance(self._model, LocalInterpolant):
            return self._model.predict(queries)
        return self._model.predict(queries, self.n_jobs), np.zeros(len(queries))

    def _left_out(self) -> FloatArray:
        check_is_fitted(self)
        rows = self._rows
        if rows is None:
            raise ValueError("This model was saved without its training rows. Fit it again to leave one out.")
        has_weight = rows.weights > 0
        if has_weight.sum() < 2:
            raise ValueError("Leave-one-out needs at least two rows.")
        predictions = np.empty(rows.values.shape)
        predictions[has_weight] = leave_rows_out(rows.survey(self.n_jobs), self._model.settings, self._reach)
        if not has_weight.all():
            predictions[~has_weight], _ = self._evaluate(rows.points[~has_weight])
        return predictions

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        for setting in settings:
            yield clone(self).set_params(**setting).fit(X, y, sample_weight).predict(None)

    def _checked_settings(self, columns: int) -> Settings:
        """The settings that the parameters give, with 1 for those that are yet to be chosen."""
        check_jobs(self.n_jobs)
        kernel = KERNELS[check_choice("kernel", self.kernel, KERNELS)]
        degree = max(kernel.least_degree, 0) if self.degree is None else check_count("degree", self.degree, minimum=-1)
        if degree >= _MOST_TAIL_TERMS or count_terms(columns, max(degree, 0)) >= _MOST_TAIL_TERMS:
            raise ValueError(
                f"A tail of degree {degree} in {columns} columns has more than {_MOST_TAIL_TERMS:,} terms. "
                "Use a lower degree, with a kernel such as 'linear' or 'multiquadric'."
            )
        smoothing = None
        if np.ndim(self.smoothing) == 0:
            smoothing = unless_auto("smoothing", self.smoothing, check_positive, allow_zero=True)
        epsilon = unless_auto("epsilon", self.epsilon, check_positive)
        return Settings(kernel, degree, epsilon or 1.0, 1.0 if smoothing is None else smoothing)

    def _smoothing_factors(self, rows: int) -> FloatArray:
        if np.ndim(self.smoothing) == 0:
            return np.ones(rows)
        factors = np.array(self.smoothing, dtype=np.float64)
        if factors.shape != (rows,) or not (np.isfinite(factors) & (factors >= 0)).all():
            raise ValueError(f"smoothing must be one non-negative number, or {rows}; got shape {factors.shape}.")
        return factors

    def _solve(self, sites: Sites, settings: Settings, *, may_sharpen: bool) -> GlobalInterpolant:
        # An epsilon that suited patches of the sites can be too flat for all of them.
        for _ in range(_MOST_SHARPENINGS if may_sharpen else 0):
            system = GlobalSystem(sites, settings, regularisations=(0.0,))
            if system.rounding_error <= MOST_ROUNDING_ERROR / 100:
                return system.interpolant()
            settings = replace(settings, epsilon=1.5 * settings.epsilon)
            del system  # Two systems might not fit in memory at once.
        system = GlobalSystem(sites, settings)
        if system.regularisation:
            self._warn_of_regularisation(f"by {system.regularisation:g} of the largest kernel value")
        return system.interpolant()

    def _warn_of_rounding(self, rounding_errors: FloatArray) -> None:
        is_bad = rounding_errors > MOST_ROUNDING_ERROR
        if is_bad.any():
            self._warn_of_regularisation(f"at {is_bad.sum():,} of {len(is_bad):,} queries, first row {is_bad.argmax()}")

    def _warn_of_regularisation(self, how: str) -> None:
        remedy = "smoothing" if KERNELS[self.kernel].power else "a larger epsilon, or smoothing"
        warn_caller(
            f"The system is ill-conditioned, and was regularised {how}. "
            f"The surface no longer passes exactly through the data. To avoid this, use {remedy}.",
            UserWarning,
        )

    def _warn_of_overshoot(self, sites: Sites, points: FloatArray, predictions: FloatArray) -> None:
        """Warn if the surface swings far beyond the values between the sites. Extrapolation is excused."""
        low, high = sites.values.min(axis=0), sites.values.max(axis=0)
        if self.degree_ < 0:  # Without a tail the surface may return to zero.
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        margin = _OVERSHOOT * (high - low) + 1e-9 * np.abs(high)
        rows, outputs = np.nonzero((predictions < low - margin) | (predictions > high + margin))
        if not len(rows):
            return
        distances, around = sites.nearest(points[rows], SURROUNDING)
        # From outside the survey, all the surrounding sites are about equally far away.
        is_among_sites = distances[:, 0] < 0.6 * distances[:, -1]
        if is_among_sites.any():
            first = is_among_sites.argmax()
            value = float(predictions[rows[first], outputs[first]]) * float(self._value_units[outputs[first]])
            warn_caller(
                f"The surface overshoots to {value:.3g} near training row {sites.ids[around[first, 0]]}. "
                "If close sites have noisy values, use smoothing='auto'.",
                UserWarning,
            )

    def _adopt(self, model: GlobalInterpolant | LocalInterpolant, ids: IntArray, rows: _TrainingRows | None) -> None:
        """Answer from this model, and set the public attributes."""
        self._model, self._ids, self._rows = model, ids, rows
        self.centers_ = self._scaled_sites * self.scales_
        self.epsilon_ = model.settings.epsilon
        self.smoothing_ = model.settings.smoothing
        self.degree_ = model.settings.degree

    @property
    def _scaled_sites(self) -> FloatArray:
        return self._model.sites.points if isinstance(self._model, LocalInterpolant) else self._model.points

    @property
    def _reach(self) -> Reach:
        return self._model.reach if isinstance(self._model, LocalInterpolant) else None

    def _export(self) -> dict[str, Any]:
        model = self._model
        state = {
            "sites": self._scaled_sites,
            "scales": self.scales_,
            "ids": self._ids,
            "flat": self._has_flat_targets,
            "rows": None if self._rows is None else self._rows._asdict(),
            "value_units": self._value_units,
            "kernel": next(name for name, kernel in KERNELS.items() if kernel == model.settings.kernel),
            "degree": self.degree_,
            "n_neighbors": self._reach,
            "epsilon": self.epsilon_,
            "smoothing": self.smoothing_,
        }
        if isinstance(model, LocalInterpolant):
            return state | {"values": model.sites.values, "smoothing_factors": model.sites.noise_factors}
        return state | {
            "origin": model.origin,
            "extent": model.extent,
            "tail_axes": model.axes,
            "coefficients": model.coefficients,
            "tail_coefficients": model.tail,
        }

    def _restore(self, state: State) -> None:
        points = saved_array(state, "sites", None, getattr(self, "n_features_in_", None))
        count, columns = check_count("sites", len(points)), points.shape[1]
        ids = saved_array(state, "ids", count).astype(np.int64)
        self.scales_ = saved_array(state, "scales", columns)
        check_positive("scales", self.scales_.min())
        self._has_flat_targets = bool(state["flat"])
        self._value_units = saved_array(state, "value_units", 1 if self._has_flat_targets else None)
        outputs = len(self._value_units)
        settings = replace(
            RBFInterpolant(state["kernel"], degree=state["degree"])._checked_settings(columns),
            epsilon=check_positive("epsilon", state["epsilon"]),
            smoothing=check_positive("smoothing", state["smoothing"], allow_zero=True),
        )
        rows = None if state["rows"] is None else _TrainingRows.restore(state["rows"], columns, outputs)
        if state["n_neighbors"] is not None:
            values = saved_array(state, "values", count, outputs)
            sites = Sites(points, values, saved_array(state, "smoothing_factors", count), ids, self.n_jobs)
            self._adopt(LocalInterpolant(settings, sites, restore_reach(state["n_neighbors"], sites)), ids, rows)
            return
        model = GlobalInterpolant(
            settings,
            points,
            origin=saved_array(state, "origin", columns),
            extent=check_positive("extent", state["extent"]),
            axes=saved_array(state, "tail_axes", columns if settings.degree > 0 else 0, columns),
            coefficients=saved_array(state, "coefficients", count, outputs),
            tail=saved_array(state, "tail_coefficients", len(settings.monomials(columns).terms), outputs),
        )
        self._adopt(model, ids, rows)


def _steepest_places(sites: Sites) -> FloatArray:
    """Where overshoot is likeliest: between the sites, around the pairs whose values differ most for their distance."""
    gaps, partners = sites.closest
    rises = (np.abs(sites.values - sites.values[partners]) / sites.value_ranges).max(axis=1)
    slopes = rises * (gaps.min() / gaps)
    steepest = sites.points[np.argsort(-slopes)[:_STEEPEST_PAIRS]]
    surrounding = sites.points[sites.nearest(steepest, SURROUNDING)[1]]
    midpoints = steepest[:, None] / 2 + surrounding / 2
    return midpoints.reshape(-1, steepest.shape[1])


def _warn_of_layout(survey: Survey, degree: int) -> None:
    """Warn of columns in unlike units, and of close sites with different values that were merged."""
    rows, sites = survey.rows, survey.sites
    if needs_scaling(sites, degree):
        warn_caller(
            "The columns' spreads are so unlike that the narrow ones hardly count, which spoils the surface. "
            "Scale the columns, or set standardize=True.",
            UserWarning,
        )
    if (rows.points == sites.points[survey.site_of_row]).all():
        return
    # Compare each site's value with what it would be if only exact repeats had been merged.
    places = number_equal_rows(rows.points)
    unmerged = rows.merged(places, np.maximum(survey.shares, 1e-300)).values
    changes = np.abs(unmerged[places] - sites.values[survey.site_of_row])
    has_changed = (changes > MOST_ROUNDING_ERROR * np.ptp(unmerged, axis=0)).any(axis=1)
    if has_changed.any():
        row = rows.ids[has_changed].min()
        warn_caller(f"Row {row} nearly repeats another site with a different value. Such sites are merged.")
