"""Linear and polynomial least squares."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, MultiOutputMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from nearkin._arrays import Data, FloatArray, State
from nearkin._errors import warn_caller
from nearkin.base.contract import Setting
from nearkin.base.eager import (
    check_answers,
    check_coefficients,
    check_explained,
    complete_by_refits,
    explain_sum,
    weighted_rows,
    weights_or_ones,
)
from nearkin.base.explanation import Explanation
from nearkin.base.fitted import fitting, saved_array
from nearkin.base.targets import Regressor
from nearkin.base.validation import (
    check_choice,
    check_count,
    check_finite,
    check_flag,
    check_level,
    check_points,
    check_positive,
    check_targets,
)
from nearkin.linear.least_squares import PolynomialFit, PolynomialProblem
from nearkin.linear.monomials import Monomials, count_terms
from nearkin.linear.solver import t_interval
from nearkin.storage.pickling import HasState

MOST_TERMS = 10_000
HIGHEST_DEGREE = 100
Basis = Callable[[FloatArray], Data]


class LeastSquaresRegressor(MultiOutputMixin, Regressor, HasState, BaseEstimator):
    """Least squares on the columns, their powers or your own basis functions, accurate in any units.

    Minimises sum(weight x residual²) + ``alpha`` x sum(``coef_``²).

    Parameters
    ----------
    degree : int, default=1
        Highest total power of the columns. The limits are degree 100 and 10,000 terms.
    fit_intercept : bool, default=True
        Whether to fit a constant, which the ridge leaves free.
    alpha : float, default=0.0
        Ridge strength, on the coefficients in the caller's units.
    solver : {"qr", "normal", "gradient_descent"}, default="qr"
        Pivoted QR, the normal equations, or batch gradient descent with momentum. All work on centred, scaled
        columns. The first two end with iterative refinement in double-double arithmetic.
    basis : callable or list of callables, default=None
        Each maps the (rows, columns) array to one or more new columns, which replace the given ones.
        ``degree`` then applies to the new columns.
    interactions : bool, default=True
        Whether terms may multiply different columns.
    max_iter : int, default=100_000
        Most steps of gradient descent.
    tol : float, default=1e-12
        Gradient descent stops when the gradient has shrunk by this factor.

    Attributes
    ----------
    coef_ : ndarray of shape (terms,) or (outputs, terms)
        In the caller's units, lowest power first. Where several fit equally well, the shortest in standardised columns.
    intercept_ : float or ndarray of shape (outputs,)
    terms_ : list of str
        The name of each entry of ``coef_``.
    std_errors_ : ndarray shaped like ``coef_``
        NaN for a coefficient that the data do not determine.
    intercept_std_error_ : float or ndarray of shape (outputs,)
    residual_scale_ : float or ndarray of shape (outputs,)
        The estimated standard deviation of the noise in a row of weight 1.
    df_ : float
        Residual degrees of freedom.
    rank_ : int
        The number of independent terms, counting the constant.
    n_iter_ : int
        Passes of refinement, or steps of gradient descent.

    Examples
    --------
    >>> from nearkin import LeastSquaresRegressor
    >>> model = LeastSquaresRegressor(degree=2).fit([[0], [1], [2], [3]], [1, 6, 17, 34])
    >>> model.intercept_, model.coef_, model.terms_
    (1.0, array([2., 3.]), ['x0', 'x0^2'])
    """

    __module__ = "nearkin"

    _swept = frozenset({"alpha"})

    def __init__(
        self,
        degree: int = 1,
        *,
        fit_intercept: bool = True,
        alpha: float = 0.0,
        solver: str = "qr",
        basis: Basis | Sequence[Basis] | None = None,
        interactions: bool = True,
        max_iter: int = 100_000,
        tol: float = 1e-12,
    ) -> None:
        self.degree = degree
        self.fit_intercept = fit_intercept
        self.alpha = alpha
        self.solver = solver
        self.basis = basis
        self.interactions = interactions
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Data, y: Data, sample_weight: Data = None) -> Self:
        """Solve for the coefficients.

        Parameters
        ----------
        X : array or table of shape (rows, columns)
        y : array of shape (rows,) or (rows, outputs)
        sample_weight : array of shape (rows,), optional
            A row's precision: the standard errors take its variance to be proportional to 1 / weight.
        """
        with fitting(self, X, y):
            alpha = check_positive("alpha", self.alpha, allow_zero=True)
            max_iter, tol = check_count("max_iter", self.max_iter), check_positive("tol", self.tol, allow_zero=True)
            columns = self._columns(X, reset=True)
            columns, targets, weights = weighted_rows(sample_weight, columns, check_targets(self, y, len(columns)))
            problem = self._problem(columns, targets, weights)
            if self.solver == "gradient_descent":
                fit, steps, converged = problem.descend(alpha, max_iter, tol)
                if not converged:
                    message = f"Gradient descent did not converge in {steps} steps. Raise max_iter, or use solver='qr'."
                    warn_caller(message, ConvergenceWarning)
            else:
                fit, steps = problem.solve(alpha)
            check_coefficients(fit.shifted)
            self._adopt(fit, steps, flat=targets.ndim == 1)
        return self

    @np.errstate(over="ignore", invalid="ignore")
    def predict(self, X: Data, return_std: bool = False) -> FloatArray | tuple[FloatArray, FloatArray]:
        """Predictions of shape (queries,) or (queries, outputs).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        return_std : bool, default=False
            Also return their standard errors, which are NaN if the fit left no degrees of freedom.
        """
        if return_std:
            predictions, errors = self._with_standard_errors(X)
            return self._target.decode(predictions), self._target.decode_differences(errors)
        check_is_fitted(self)
        return self._target.decode(self._shaped(check_answers(self._fit.predict(self._columns(X, reset=False)))))

    def _with_standard_errors(self, X: Data) -> tuple[FloatArray, FloatArray]:
        check_is_fitted(self)
        columns = self._columns(X, reset=False)
        predictions = self._shaped(check_answers(self._fit.predict(columns)))
        errors = self._shaped(self._fit.standard_errors(columns))
        return predictions, check_answers(errors, "standard error") if self.df_ > 0 else errors

    @np.errstate(over="ignore", invalid="ignore")
    def predict_interval(self, X: Data, level: float = 0.9, kind: str = "prediction") -> FloatArray:
        """Student's t intervals of shape (queries, 2) or (queries, outputs, 2).

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        level : float, default=0.9
            How often an interval should hold its subject.
        kind : {"prediction", "confidence"}, default="prediction"
            The subject: a new target of weight 1, or the mean.
        """
        level, kind = check_level(level), check_choice("kind", kind, ("prediction", "confidence"))
        predictions, errors = self._with_standard_errors(X)
        if kind == "prediction":
            errors = np.hypot(errors, self.residual_scale_)
        return self._target.decode(t_interval(predictions, errors, self.df_, level))

    @np.errstate(over="ignore", invalid="ignore")
    def explain(self, X: Data) -> Explanation:
        """Each term's ``value``, its coefficient as ``weight``, and their product as ``contribution``.

        The contributions add up to the prediction. Where plain terms would cancel too much for that, as powers of a
        timestamp do, the terms are those of the centred, scaled columns.

        Parameters
        ----------
        X : array or table of shape (queries, columns)
        """
        check_is_fitted(self)
        fit, columns, names = self._fit, self._columns(X, reset=False), self._column_names()
        check_explained(len(columns), fit.shifted.size)
        monomials = fit.monomials
        values, coefficients = fit.plain_terms(columns), fit.coefficients
        if values is None:
            values, coefficients, names = monomials.expand(columns), fit.shifted, monomials.column_formulas(names)
        explanation = explain_sum(
            self._shaped(check_answers(fit.predict(columns))),
            constants=coefficients[:, 0],
            ids=np.arange(len(self.terms_)),
            terms=monomials.names(names)[1:],
            values=values[:, 1:],
            weights=coefficients.T[1:],
            note="The contributions, value x weight, add up to the prediction.",
        )
        return self._target.decode_explanation(explanation)

    def _columns(self, X: Data, *, reset: bool) -> FloatArray:
        """The given columns, or those that the basis makes of them."""
        points = check_points(self, X, reset=reset)
        if self.basis is None:
            return points
        functions = self.basis if isinstance(self.basis, Sequence) else [self.basis]
        if not functions or not all(map(callable, functions)):
            raise ValueError(f"basis must be a function or a list of functions; got {self.basis!r}.")
        parts = [np.asarray(function(points.astype(np.float64)), dtype=np.float64) for function in functions]
        for position, part in enumerate(parts):
            if part.ndim not in (1, 2) or len(part) != len(points) or not part.size:
                raise ValueError(f"Basis function {position} returned shape {part.shape} for {len(points)} rows.")
        columns = np.column_stack(parts)
        if not reset and columns.shape[1] != len(self._fit.monomials.shifts):
            raise ValueError(
                f"The basis gave {columns.shape[1]} columns, but {len(self._fit.monomials.shifts)} in fit."
            )
        check_finite(columns, "basis(X)")
        return columns

    def _problem(self, columns: FloatArray, targets: FloatArray, weights: FloatArray) -> PolynomialProblem:
        return PolynomialProblem(
            columns,
            targets.reshape(len(targets), -1),
            weights,
            degree=_checked_degree(self.degree, 0 if self.fit_intercept else 1, columns.shape[1], self.interactions),
            interactions=check_flag("interactions", self.interactions),
            intercept=check_flag("fit_intercept", self.fit_intercept),
            by_qr=check_choice("solver", self.solver, ("qr", "normal", "gradient_descent")) == "qr",
        )

    def _column_names(self) -> list[str]:
        if self.basis is None and hasattr(self, "feature_names_in_"):
            return list(self.feature_names_in_)
        prefix = "x" if self.basis is None else "basis"
        return [f"{prefix}{column}" for column in range(len(self._fit.monomials.shifts))]

    def _adopt(self, fit: PolynomialFit, steps: int, *, flat: bool) -> None:
        """Answer from this fit, and set the public attributes. ``flat`` means that y had one dimension."""
        self._fit, self._flat = fit, flat
        output = 0 if flat else slice(None)
        self.coef_, self.std_errors_ = fit.coefficients[output, 1:], fit.std_errors[output, 1:]

        def for_each_output(values: FloatArray) -> float | FloatArray:
            return float(values[0]) if flat else values

        self.intercept_ = for_each_output(fit.coefficients[:, 0])
        self.intercept_std_error_ = for_each_output(fit.std_errors[:, 0])
        self.residual_scale_ = for_each_output(fit.residual_scale)
        self.terms_ = fit.monomials.names(self._column_names())[1:]
        self.df_, self.rank_, self.n_iter_ = fit.df, fit.rank, steps

    def _shaped(self, values: FloatArray) -> FloatArray:
        return values[:, 0] if self._flat else values

    def _leave_one_out(
        self, settings: Sequence[Setting], X: Data, y: Data, sample_weight: Data = None
    ) -> Iterator[FloatArray]:
        """Each row's prediction from the others, for each setting. The rows are reduced once for all ridges."""
        points, columns = check_points(self, X, reset=False), self._columns(X, reset=False)
        targets, weights = check_targets(self, y, len(points)), weights_or_ones(sample_weight, len(points))
        problem, kept = self._problem(*weighted_rows(weights, columns, targets)), weights > 0
        for setting in settings:
            model, unsure = clone(self).set_params(**setting), np.zeros(len(points), dtype=bool)
            alpha = check_positive("alpha", model.alpha, allow_zero=True)
            predictions = problem.solve(alpha)[0].predict(columns)
            predictions[kept], unsure[kept] = problem.leave_one_out(alpha, predictions[kept])
            yield complete_by_refits(model, predictions, unsure, points, targets, weights)

    def _export(self) -> dict[str, Any]:
        fit = self._fit
        return {
            "degree": fit.monomials.degree,
            "interactions": fit.monomials.interactions,
            "column_exponents": fit.monomials.exponents,
            "column_shifts": fit.monomials.shifts,
            "shifted_coefficients": fit.shifted,
            "coefficients": fit.coefficients,
            "std_errors": fit.std_errors,
            "covariance_root": fit.spread,
            "residual_scale": fit.residual_scale,
            "df": fit.df,
            "rank": fit.rank,
            "n_iter": self.n_iter_,
            "flat": self._flat,
        }

    def _restore(self, state: State) -> None:
        columns = getattr(self, "n_features_in_", None) if self.basis is None else None
        shifts = saved_array(state, "column_shifts", columns)
        interactions = bool(state["interactions"])
        exponents = saved_array(state, "column_exponents", len(shifts)).astype(np.int32)
        degree = _checked_degree(state["degree"], 0, len(shifts), interactions)
        monomials = Monomials(degree, interactions, exponents, shifts)
        shifted = saved_array(state, "shifted_coefficients", 1 if state["flat"] else None, len(monomials.terms))
        fit = PolynomialFit(
            monomials,
            shifted,
            coefficients=saved_array(state, "coefficients", *shifted.shape, finite=False),
            std_errors=saved_array(state, "std_errors", *shifted.shape, finite=False),
            spread=saved_array(state, "covariance_root", shifted.shape[1], None),
            residual_scale=saved_array(state, "residual_scale", len(shifted), finite=False),
            df=float(saved_array(state, "df")),
            rank=check_count("rank", state["rank"], minimum=0),
        )
        self._adopt(fit, check_count("n_iter", state["n_iter"]), flat=bool(state["flat"]))


def _checked_degree(given: object, least: int, columns: int, interactions: bool) -> int:
    degree = check_count("degree", given, least)
    if degree > HIGHEST_DEGREE:
        raise ValueError(f"degree must be at most {HIGHEST_DEGREE}; got {degree}.")
    terms = count_terms(columns, degree, interactions)
    if terms > MOST_TERMS:
        raise ValueError(
            f"Degree {degree} in {columns} columns makes {terms:,} terms, and the limit is {MOST_TERMS:,}. "
            "Use a lower degree, fewer columns or interactions=False."
        )
    return degree
