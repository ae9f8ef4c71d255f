"""Scattered-data interpolation with radial basis functions."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, clone
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import Data, FloatArray, IntArray, State
from nearkin.base.contract import Setting
from nearkin.base.eager import (
    check_answers,
    check_explained,
    check_span,
    every_weight,
    explain_sum,
    unless_auto,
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
    MOST_NOISE,
    Form,
    GlobalInterpolant,
    GlobalSystem,
    LocalInterpolant,
)
from nearkin.rbf.neighborhoods import check_neighbors
from nearkin.rbf.sites import SURROUNDING, Sites, Survey, repeated_groups
from nearkin.rbf.tuning import column_scales, leave_rows_out, needs_scaling, tune
from nearkin.storage.keys import to_state
from nearkin.storage.pickling import HasState

_WILD = 5  # Times the values' range.
_STEEPEST_PAIRS = 32


def likeliest_places(sites: Sites) -> FloatArray:
    """Points between the sites, around the pairs whose values differ most for their distance."""
    gaps, partners = sites.closest
    rises = np.abs(sites.values - sites.values[partners]) / sites.ranges
    steepest = sites.points[np.argsort(-rises.max(axis=1) * (gaps.min() / gaps))[:_STEEPEST_PAIRS]]
    middles = steepest[:, None] / 2 + sites.points[sites.nearest(steepest, SURROUNDING)[1]] / 2
    return middles.reshape(-1, steepest.shape[1])


def find_overshoot(
    sites: Sites, points: FloatArray, found: FloatArray, degree: int, units: FloatArray
) -> tuple[float, int] | None:
    """A wild value among those ``found``, times its output's unit, and the nearest row. Extrapolation is excused."""
    low, high = sites.limits
    if degree < 0:  # Without a tail the surface may return to zero.
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    margin = _WILD * (high - low) + 1e-9 * np.abs(high)
    rows, outputs = np.nonzero((found < low - margin) | (found > high + margin))
    if not len(rows):
        return None
    distances, around = sites.nearest(points[rows], SURROUNDING)
    among = distances[:, 0] < 0.6 * distances[:, -1]
    if not among.any():
        return None
    first = among.argmax()
    return float(found[rows[first], outputs[first]]) * float(units[outputs[first]]), int(sites.ids[around[first, 0]])


MOST_TAIL_TERMS = 2_000
_SHARPENINGS = 4
_ROOMY_EXPONENT = 900  # Coefficients can far exceed the values, so values beyond 2**900 are taken in larger units.


class _Measured(NamedTuple):
    """The training rows, which leave-one-out needs. The points and values are scaled."""

    points: FloatArray
    values: FloatArray  # (rows, outputs)
    weights: FloatArray
    slacks: FloatArray  # Each row's own smoothing, or ones.

    def survey(self, n_jobs: int | None) -> Survey:
        """Of the rows that have weight."""
        ids = np.flatnonzero(self.weights)
        weights = self.weights[ids]
        return Survey.of(Sites(self.points[ids], self.values[ids], self.slacks[ids] / weights, ids, n_jobs), weights)


_MEASURED_KEYS = ("points", "values", "weights", "smoothing_factors")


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
    n_neighbors : int, default=None
        Interpolate only this many sites nearest to each query, at most 2,000. By default, all the sites at once.
    standardize : bool, default=False
        Measure distances, and so epsilon, in each column's standard deviations. For columns in different units.
    max_sites : int, default=20_000
        A global fit of more sites is refused. It needs 8 x sites² bytes: 3.2 GB at the default.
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
        smoothing: Data = 0.0,
        n_neighbors: int | None = None,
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
            points = check_span(check_points(self, X, reset=True))
            targets, form = check_targets(self, y, len(points)), self._form(points.shape[1])
            if form.degree < form.kernel.least_degree and form.degree != -1:
                message = (
                    f"With degree below {form.kernel.least_degree}, the {self.kernel} kernel may have no solution."
                )
                warnings.warn(message, stacklevel=2)
            weights, standardize = every_weight(sample_weight, len(points)), check_flag("standardize", self.standardize)
            scales = column_scales(points, weights) if standardize else np.ones(points.shape[1])
            values = targets.reshape(len(targets), -1)
            self._value_units = np.ldexp(1.0, np.maximum(binary_exponents(values) - _ROOMY_EXPONENT, 0))
            measured = _Measured(points / scales, values / self._value_units, weights.copy(), self._slacks(len(points)))
            survey = measured.survey(self.n_jobs)
            sites, auto_epsilon = survey.sites, isinstance(self.epsilon, str)
            k = check_neighbors(self.n_neighbors, self.max_sites, len(sites))
            _warn_of_layout(survey, form.degree)
            form = tune(sites, form, k, epsilon=auto_epsilon, smoothing=isinstance(self.smoothing, str))
            if k is None:
                model = self._solve(sites, form, may_sharpen=auto_epsilon and not form.kernel.power)
                places = likeliest_places(sites)
                self._publish(model, sites.ids, scales, measured, flat=targets.ndim == 1)
                self._warn_of_overshoot(sites, places, model.predict(places, self.n_jobs))
            else:  # A local model is checked where it is asked.
                self._publish(LocalInterpolant(form, sites, k), sites.ids, scales, measured, flat=targets.ndim == 1)
        return self

    def predict(self, X: Data) -> FloatArray:
        """The surface's values, of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns), or None
            ``None`` predicts each training row from the others. What "auto" chose from all the rows stays fixed.
        """
        return self._target.decode(self._predictions(X))

    def _predictions(self, X: Data) -> FloatArray:
        if X is None:
            predictions = self._left_out()
        else:
            predictions, noises = self._evaluate(queries := self._queries(X))
            if isinstance(self._model, LocalInterpolant):
                self._warn_of_noise(noises)
                self._warn_of_overshoot(self._model.sites, queries, predictions)
        return self._answers(predictions)

    @np.errstate(over="ignore", invalid="ignore")
    def explain(self, X: Data) -> Explanation:
        """Each site's ``id`` (its first training row), ``distance``, kernel ``value``, ``weight`` and ``contribution``.

        Id -1 is the polynomial tail. The contributions add up to the prediction. The first four kernels' values are
        those of distances scaled to the sites' extent.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        queries, sites = self._queries(X), len(self.centers_)
        check_explained(len(queries), self._fitted_neighbors() or sites)
        parts = self._model.parts(queries)
        explanation = explain_sum(
            self._predictions(X),
            constants=parts.tails * self._value_units,
            ids=self._ids[parts.sites],
            distances=parts.distances,
            values=parts.units,
            weights=parts.coefficients * self._value_units,
            note="The contributions, value x weight, add up to the prediction. Id -1 is the polynomial tail.",
        )
        return self._target.decode_explanation(explanation)

    def _queries(self, X: Data) -> FloatArray:
        check_is_fitted(self)
        return check_points(self, X, reset=False) / self.scales_

    @np.errstate(over="ignore")
    def _answers(self, predictions: FloatArray) -> FloatArray:
        predictions = check_answers(predictions * self._value_units)
        return predictions[:, 0] if self._flat else predictions

    @np.errstate(over="ignore", invalid="ignore")
    def _evaluate(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        if isinstance(self._model, LocalInterpolant):
            return self._model.evaluate(queries)
        return self._model.predict(queries, self.n_jobs), np.zeros(len(queries))

    def _form(self, columns: int) -> Form:
        """The checked settings, with 1 for those that are yet to be chosen."""
        check_jobs(self.n_jobs)
        kernel = KERNELS[check_choice("kernel", self.kernel, KERNELS)]
        degree = max(kernel.least_degree, 0) if self.degree is None else check_count("degree", self.degree, minimum=-1)
        if degree >= MOST_TAIL_TERMS or count_terms(columns, max(degree, 0)) >= MOST_TAIL_TERMS:
            raise ValueError(
                f"A tail of degree {degree} in {columns} columns has more than {MOST_TAIL_TERMS:,} terms. "
                "Use a lower degree, with a kernel such as 'linear' or 'multiquadric'."
            )
        per_row = np.ndim(self.smoothing) > 0
        smoothing = None if per_row else unless_auto("smoothing", self.smoothing, check_positive, allow_zero=True)
        epsilon = unless_auto("epsilon", self.epsilon, check_positive)
        return Form(kernel, degree, epsilon or 1.0, 1.0 if smoothing is None else smoothing)

    def _fitted_neighbors(self) -> int | None:
        return self._model.k if isinstance(self._model, LocalInterpolant) else None

    def _slacks(self, rows: int) -> FloatArray:
        if not np.ndim(self.smoothing):
            return np.ones(rows)
        slacks = np.array(self.smoothing, dtype=np.float64)
        if slacks.shape != (rows,) or not (np.isfinite(slacks) & (slacks >= 0)).all():
            raise ValueError(f"smoothing must be one non-negative number, or {rows}; got shape {slacks.shape}.")
        return slacks

    def _left_out(self) -> FloatArray:
        check_is_fitted(self)
        if (measured := self._measured) is None:
            raise ValueError("This model was saved without its training rows. Fit it again to leave one out.")
        if (kept := measured.weights > 0).sum() < 2:
            raise ValueError("Leave-one-out needs at least two rows.")
        predictions = np.empty(measured.values.shape) if kept.all() else self._evaluate(measured.points)[0]
        predictions[kept] = leave_rows_out(measured.survey(self.n_jobs), self._model.form, self._fitted_neighbors())
        return predictions

    def _solve(self, sites: Sites, form: Form, *, may_sharpen: bool) -> GlobalInterpolant:
        # An epsilon that suited patches of the sites can be too flat for all of them.
        for _ in range(_SHARPENINGS * may_sharpen):
            if (system := GlobalSystem(sites, form, nuggets=(0.0,))).noise <= MOST_NOISE / 100:
                return system.interpolant()
            form = replace(form, epsilon=1.5 * form.epsilon)
            del system
        system = GlobalSystem(sites, form)
        if system.nugget:
            where = f"by {system.nugget:g} of the largest kernel value"
            warnings.warn(f"The system is ill-conditioned, and was regularised {where}. {self._cure()}", stacklevel=3)
        return system.interpolant()

    def _warn_of_noise(self, noises: FloatArray) -> None:
        if (bad := noises > MOST_NOISE).any():
            where = f"{bad.sum():,} of {len(bad):,} queries, first row {bad.argmax()}"
            warnings.warn(
                f"The system is ill-conditioned, and was regularised at {where}. {self._cure()}", stacklevel=3
            )

    def _cure(self) -> str:
        remedy = "smoothing" if KERNELS[self.kernel].power else "a larger epsilon, or smoothing"
        return f"The surface no longer passes exactly through the data. To avoid this, use {remedy}."

    def _warn_of_overshoot(self, sites: Sites, points: FloatArray, found: FloatArray) -> None:
        if wild := find_overshoot(sites, points, found, self.degree_, self._value_units):
            warnings.warn(
                f"The surface overshoots to {wild[0]:.3g} near training row {wild[1]}. "
                "If close sites have noisy values, use smoothing='auto'.",
                stacklevel=3,
            )

    def _publish(
        self,
        model: GlobalInterpolant | LocalInterpolant,
        ids: IntArray,
        scales: FloatArray,
        measured: _Measured | None,
        *,
        flat: bool,
    ) -> None:
        self._model, self._ids, self.scales_, self._measured, self._flat = model, ids, scales, measured, flat
        self.centers_ = self._scaled_sites() * scales
        self.epsilon_, self.smoothing_, self.degree_ = model.form.epsilon, model.form.smoothing, model.form.degree

    def _scaled_sites(self) -> FloatArray:
        return self._model.sites.points if isinstance(self._model, LocalInterpolant) else self._model.points

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        for setting in settings:
            yield clone(self).set_params(**setting).fit(X, y, sample_weight).predict(None)

    def _export(self) -> dict[str, Any]:
        model = self._model
        kernel = next(name for name, each in KERNELS.items() if each == model.form.kernel)
        state = {"sites": self._scaled_sites(), "scales": self.scales_, "ids": self._ids, "flat": self._flat}
        state |= {"rows": self._measured and to_state(self._measured, _MEASURED_KEYS), "value_units": self._value_units}
        state |= {"kernel": kernel, "degree": self.degree_, "n_neighbors": self._fitted_neighbors()}
        state |= {"epsilon": self.epsilon_, "smoothing": self.smoothing_}
        if isinstance(model, LocalInterpolant):
            return state | {"values": model.sites.values, "smoothing_factors": model.sites.slacks}
        frame = {"origin": model.origin, "extent": model.extent, "tail_axes": model.axes}
        return state | frame | {"coefficients": model.coefficients, "tail_coefficients": model.tail}

    def _restore(self, state: State) -> None:
        points = saved_array(state, "sites", None, getattr(self, "n_features_in_", None))
        count, columns, outputs = check_count("sites", len(points)), points.shape[1], 1 if state["flat"] else None
        epsilon, ids = check_positive("epsilon", state["epsilon"]), saved_array(state, "ids", count).astype(np.int64)
        smoothing = check_positive("smoothing", state["smoothing"], allow_zero=True)
        shape = RBFInterpolant(state["kernel"], degree=state["degree"])
        scales = saved_array(state, "scales", columns) if "scales" in state else np.ones(columns)
        check_positive("scales", scales.min())
        form = replace(shape._form(columns), epsilon=epsilon, smoothing=smoothing)
        model: GlobalInterpolant | LocalInterpolant
        if (k := check_neighbors(state["n_neighbors"], count, count)) is None:
            coefficients = saved_array(state, "coefficients", count, outputs)
            model = GlobalInterpolant(
                form,
                points,
                origin=saved_array(state, "origin", columns),
                extent=check_positive("extent", state["extent"]),
                axes=saved_array(state, "tail_axes", columns if form.degree > 0 else 0, columns),
                coefficients=coefficients,
                tail=saved_array(state, "tail_coefficients", len(form.monomials(columns).terms), coefficients.shape[1]),
            )
        else:
            values, slacks = (
                saved_array(state, "values", count, outputs),
                saved_array(state, "smoothing_factors", count),
            )
            model = LocalInterpolant(form, Sites(points, values, slacks, ids, self.n_jobs), k)
        outputs = (model.sites.values if isinstance(model, LocalInterpolant) else model.coefficients).shape[1]
        self._value_units = saved_array(state, "value_units", outputs) if "value_units" in state else np.ones(outputs)
        measured = None if state.get("rows") is None else _saved_rows(state["rows"], columns, outputs)
        self._publish(model, ids, scales, measured, flat=bool(state["flat"]))


def _saved_rows(state: State, columns: int, outputs: int) -> _Measured:
    rows = len(points := saved_array(state, "points", None, columns))
    weights, slacks = saved_array(state, "weights", rows), saved_array(state, "smoothing_factors", rows)
    return _Measured(points, saved_array(state, "values", rows, outputs), weights, slacks)


def _warn_of_layout(survey: Survey, degree: int) -> None:
    rows, sites = survey.rows, survey.sites
    if needs_scaling(sites, degree):
        message = "The columns' spreads are so unlike that the narrow ones hardly count, which spoils the surface."
        warnings.warn(f"{message} Scale the columns, or set standardize=True.", stacklevel=3)
    if (rows.points != sites.points[survey.groups]).any():
        groups = repeated_groups(rows.points)
        exact, merged = rows.merged(groups, np.maximum(survey.shares, 1e-300)).values, sites.values[survey.groups]
        if (moved := (np.abs(exact[groups] - merged) > MOST_NOISE * np.ptp(exact, axis=0)).any(axis=1)).any():
            message = f"Row {rows.ids[moved].min()} nearly repeats another site with a different value."
            warnings.warn(f"{message} Such sites are merged.", stacklevel=3)
