"""Scattered-data interpolation with radial basis functions."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, clone
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import Data, FloatArray, IntArray, State
from nearkin.estimators.base.contract import Setting
from nearkin.estimators.base.eager import (
    check_explained,
    complete_by_refits,
    every_weight,
    explain_sum,
    unless_auto,
    weighted_rows,
)
from nearkin.estimators.base.explanation import Explanation
from nearkin.estimators.base.fitted import all_or_nothing, saved_array
from nearkin.estimators.base.validation import (
    check_choice,
    check_count,
    check_jobs,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.learn.linear.monomials import count_terms
from nearkin.learn.rbf.interpolation import (
    KERNELS,
    MOST_NOISE,
    Form,
    GlobalInterpolant,
    GlobalSystem,
    LocalInterpolant,
)
from nearkin.learn.rbf.interpolation_tuning import leave_rows_out, tune
from nearkin.learn.rbf.overshoot import find_overshoot, likeliest_places
from nearkin.learn.rbf.sites import Sites, nearly_repeated_groups, repeated_groups
from nearkin.storage.pickling import HasState

MOST_TAIL_TERMS = 2_000
MOST_NEIGHBORS = 2_000
_SHARPENINGS = 4


class RBFInterpolant(MultiOutputMixin, RegressorMixin, HasState, BaseEstimator):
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
    max_sites : int, default=20_000
        A global fit of more sites is refused. It needs 8 x sites² bytes: 3.2 GB at the default.
    n_jobs : int, default=None
        ``None`` means every core. The global system is solved on NumPy's own threads.

    Attributes
    ----------
    centers_ : ndarray of shape (sites, columns)
        The distinct sites.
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

    _swept = frozenset({"epsilon", "smoothing"})

    def __init__(
        self,
        kernel: str = "thin_plate_spline",
        *,
        epsilon: float | str = "auto",
        degree: int | None = None,
        smoothing: Data = 0.0,
        n_neighbors: int | None = None,
        max_sites: int = 20_000,
        n_jobs: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.epsilon = epsilon
        self.degree = degree
        self.smoothing = smoothing
        self.n_neighbors = n_neighbors
        self.max_sites = max_sites
        self.n_jobs = n_jobs

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Fit X of shape (rows, columns) to y of shape (rows,) or (rows, outputs).

        A row's weight divides its smoothing, and is its share of a repeated site's value.
        """
        with all_or_nothing(self):
            points = check_points(self, X, reset=True)
            targets, form = check_targets(self, y, len(points)), self._form(points.shape[1])
            if form.degree < form.kernel.least_degree and form.degree != -1:
                message = (
                    f"With degree below {form.kernel.least_degree}, the {self.kernel} kernel may have no solution."
                )
                warnings.warn(message, stacklevel=2)
            sites = self._sites(points, targets, sample_weight)[0]
            k, auto_epsilon = self._neighbors(len(sites)), isinstance(self.epsilon, str)
            form = tune(sites, form, k, epsilon=auto_epsilon, smoothing=isinstance(self.smoothing, str))
            if k is None:
                model: Any = self._solve(sites, form, may_sharpen=auto_epsilon and not form.kernel.power)
            else:
                model = LocalInterpolant(form, sites, k)
            self._publish(model, sites.ids, flat=targets.ndim == 1)
            if k is None:  # A local model is checked where it is asked.
                places = likeliest_places(sites)
                self._warn_of_overshoot(sites, places, model.predict(places, self.n_jobs))
        return self

    def predict(self, X: Data) -> FloatArray:
        """Shape (queries,) or (queries, outputs)."""
        predictions, noises = self._evaluate(queries := self._queries(X))
        if isinstance(self._model, LocalInterpolant):
            self._warn_of_noise(noises)
            self._warn_of_overshoot(self._model.sites, queries, predictions)
        return predictions[:, 0] if self._flat else predictions

    def explain(self, X: Data) -> Explanation:
        """Each site's ``id`` (its first training row), ``distance``, kernel ``value``, ``weight`` and ``contribution``.

        Id -1 is the polynomial tail. The contributions add up to the prediction. The first four kernels' values are
        those of distances scaled to the sites' extent.
        """
        queries, sites = self._queries(X), len(self.centers_)
        check_explained(len(queries), self._fitted_neighbors() or sites)
        parts = self._model.parts(queries)
        return explain_sum(
            self.predict(X),
            constants=parts.tails,
            ids=self._ids[parts.sites],
            distances=parts.distances,
            values=parts.units,
            weights=parts.coefficients,
            note="The contributions, value x weight, add up to the prediction. Id -1 is the polynomial tail.",
        )

    def _queries(self, X: Data) -> FloatArray:
        check_is_fitted(self)
        return check_points(self, X, reset=False).astype(np.float64, copy=False)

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

    def _neighbors(self, sites: int) -> int | None:
        if self.n_neighbors is None:
            if sites > check_count("max_sites", self.max_sites):
                raise ValueError(
                    f"A global fit of {sites:,} sites needs {8e-9 * sites**2:,.1f} GB of memory. Set n_neighbors, such "
                    f"as n_neighbors=30, to interpolate locally, or raise max_sites from {self.max_sites:,}."
                )
            return None
        if (k := min(check_count("n_neighbors", self.n_neighbors), sites)) > MOST_NEIGHBORS:
            raise ValueError(f"n_neighbors must be at most {MOST_NEIGHBORS:,}, or None for all sites; got {k:,}.")
        return k

    def _fitted_neighbors(self) -> int | None:
        return self._model.k if isinstance(self._model, LocalInterpolant) else None

    def _sites(self, points: FloatArray, targets: FloatArray, sample_weight: Data) -> tuple[Sites, Sites, IntArray]:
        """The distinct sites, the rows that have weight, and the site of each of those."""
        slacks = np.ones(len(points))
        if np.ndim(self.smoothing):
            slacks = np.asarray(self.smoothing, dtype=np.float64)
            if slacks.shape != (len(points),) or not (np.isfinite(slacks) & (slacks >= 0)).all():
                raise ValueError(
                    f"smoothing must be one non-negative number, or {len(points)}; got shape {slacks.shape}."
                )
        points, ids, weights = weighted_rows(sample_weight, points, np.arange(len(points)))
        values, groups = targets.reshape(len(targets), -1)[ids], repeated_groups(points)
        self._neighbors(groups.max() + 1)
        rows = Sites(points.astype(np.float64, copy=False), values, slacks[ids] / weights, ids, self.n_jobs)
        sites = rows.merged(groups, weights)
        if (close := nearly_repeated_groups(sites)) is None:
            return sites, rows, groups
        merged = rows.merged(close[groups], weights)
        moves = np.abs(sites.values - merged.values[close]) > MOST_NOISE * np.ptp(sites.values, axis=0)
        if moves.any():
            row = sites.ids[moves.any(axis=1)].min()
            message = f"Row {row} nearly repeats another site with a different value. Such sites are merged."
            warnings.warn(message, stacklevel=3)
        return merged, rows, close[groups]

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
        if wild := find_overshoot(sites, points, found, self.degree_):
            warnings.warn(
                f"The surface overshoots to {wild[0]:.3g} near training row {wild[1]}. "
                "If close sites have noisy values, use smoothing='auto'.",
                stacklevel=3,
            )

    def _publish(self, model: GlobalInterpolant | LocalInterpolant, ids: IntArray, *, flat: bool) -> None:
        self._model, self._ids, self._flat = model, ids, flat
        self.centers_ = model.sites.points if isinstance(model, LocalInterpolant) else model.points
        self.epsilon_, self.smoothing_, self.degree_ = model.form.epsilon, model.form.smoothing, model.form.degree

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        """Each row's prediction from the others, for each setting. What "auto" chose from all the rows stays fixed."""
        points = self._queries(X)
        targets, weights = check_targets(self, y, len(points)), every_weight(sample_weight, len(points))
        kept, values = weights > 0, targets.reshape(len(points), -1)
        for setting in settings:
            model = clone(self).set_params(**setting).fit(points, targets, weights)
            (sites, rows, groups), form = model._sites(points, targets, weights), model._model.form
            predictions, unsure = values.copy() if kept.all() else model._evaluate(points)[0], np.zeros_like(kept)
            found = leave_rows_out(
                sites, form, self._neighbors(len(sites)), rows.values, groups, rows.shares(groups, weights[kept])
            )
            predictions[kept], unsure[kept] = found
            yield complete_by_refits(model, predictions, unsure, points, targets, weights)

    def _export(self) -> dict[str, Any]:
        model = self._model
        kernel = next(name for name, each in KERNELS.items() if each == model.form.kernel)
        state = {"sites": self.centers_, "ids": self._ids, "flat": self._flat}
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
        shape = RBFInterpolant(
            state["kernel"], degree=state["degree"], n_neighbors=state["n_neighbors"], max_sites=count
        )
        form = replace(shape._form(columns), epsilon=epsilon, smoothing=smoothing)
        if (k := shape._neighbors(count)) is None:
            coefficients = saved_array(state, "coefficients", count, outputs)
            model: Any = GlobalInterpolant(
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
        self._publish(model, ids, flat=bool(state["flat"]))
