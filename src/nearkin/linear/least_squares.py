"""Polynomial least squares to the last digit: solve in centred, scaled terms, then refine in double-double."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from nearkin._arrays import BoolArray, FloatArray
from nearkin._compiled.arithmetic import WIDTH, sum_residuals
from nearkin.linear import solver
from nearkin.linear.monomials import Monomials

_MOST_REFINEMENTS = 12
_PENALTY_EXPONENT_LIMIT = 400  # A penalty beyond 2**400 is as good as infinite, and cannot overflow.


@dataclass(frozen=True)
class PolynomialFit:
    """A fitted polynomial. Arrays have an entry for the constant, which is 0 without an intercept."""

    monomials: Monomials
    shifted: FloatArray  # (outputs, terms): coefficients of the monomials, which predict without cancellation.
    coefficients: FloatArray  # (outputs, terms), in the caller's units.
    std_errors: FloatArray  # (outputs, terms)
    spread: FloatArray  # (terms, directions): ``shifted`` has covariance residual_scale² x spread @ spread.T.
    residual_scale: FloatArray  # (outputs,)
    df: float
    rank: int

    def predict(self, points: FloatArray) -> FloatArray:
        """Shape (rows, outputs)."""
        return np.concatenate([terms @ self.shifted.T for terms in self._terms(points)])

    def standard_errors(self, points: FloatArray) -> FloatArray:
        """Of the predictions, of shape (rows, outputs)."""
        lengths = np.concatenate([np.linalg.norm(terms @ self.spread, axis=1) for terms in self._terms(points)])
        far = np.isinf(lengths)
        if far.any():  # Perhaps only the squares have overflowed, so these lengths are taken without squares.
            lengths[far] = np.hypot.reduce(self.monomials.expand(points[far]) @ self.spread, axis=1)
        return np.outer(lengths, self.residual_scale)

    def plain_terms(self, points: FloatArray) -> FloatArray | None:
        """The terms in the caller's units, unless their sum with ``coefficients`` would lose its digits."""
        monomials = self.monomials
        with np.errstate(all="ignore"):
            terms = Monomials.plain(monomials.degree, points.shape[1], monomials.interactions).expand(points)
            products = np.abs(terms) @ np.abs(self.coefficients.T)
            error = np.abs(terms @ self.coefficients.T - self.predict(points)) + solver.EPSILON * products
        size = np.abs(monomials.expand(points)) @ np.abs(self.shifted.T)
        return terms if (error <= 1e-12 * size).all() else None

    def _terms(self, points: FloatArray) -> Iterator[FloatArray]:
        return (self.monomials.expand(points[rows]) for rows in solver.row_blocks(len(points), len(self.spread)))


class PolynomialProblem:
    """Rows of positive weight, reduced once and then solved for any ridge.

    Columns, targets and weights are scaled by powers of two, so that no unit can overflow and nothing is rounded.
    """

    def __init__(
        self,
        points: FloatArray,
        targets: FloatArray,
        weights: FloatArray,
        *,
        degree: int,
        interactions: bool,
        intercept: bool,
        by_qr: bool,
    ) -> None:
        self._points, self._intercept = points, intercept
        self._target_exponents = solver.binary_exponents(targets)
        self._root_weight_exponent = int(solver.binary_exponents(weights)) // 2
        self._targets = np.ldexp(targets, -self._target_exponents)
        self._weights = np.ldexp(weights, -2 * self._root_weight_exponent)
        self._offsets = np.zeros(targets.shape[1])
        if intercept:
            self._offsets = np.average(self._targets, axis=0, weights=self._weights)
        self._monomials = self._centre(degree, interactions)
        self._blocks = solver.row_blocks(len(points), len(self._monomials.terms) + targets.shape[1])
        parts = (
            (self._monomials.expand(points[rows])[:, 1:], self._targets[rows] - self._offsets, self._weights[rows])
            for rows in self._blocks
        )
        reduce = solver.reduce_by_qr if by_qr or not degree else solver.reduce_by_gram
        reduced = reduce(parts, intercept)
        # A column far from zero has lost digits before it arrives, and so has every term that it enters.
        offsets = np.abs(self._monomials.shifts)
        noise = np.array([offsets[list(term)].max() for term in self._monomials.terms[1:]]) * solver.EPSILON
        self._system = solver.drop_noise(reduced, noise)

    def solve(self, alpha: float) -> tuple[PolynomialFit, int]:
        """The fit, and the passes of iterative refinement that it took."""
        penalty = self._penalty(alpha)
        slopes, root = solver.invert(self._system, penalty)
        coefficients, squared_error, passes = self._refine(self._with_constant(slopes), self._full_root(root), penalty)
        return self._describe(coefficients, squared_error, root, penalty is not None), passes

    def descend(self, alpha: float, max_iter: int, tol: float) -> tuple[PolynomialFit, int, bool]:
        """The fit by gradient descent, the steps that it took, and whether it converged."""
        penalty = self._penalty(alpha)
        if not self._monomials.degree:
            return *self.solve(alpha), True
        slopes, steps, converged = solver.descend(self._system, penalty, max_iter, tol)
        _, root = solver.invert(self._system, penalty)
        coefficients = self._with_constant(slopes)
        squared_error = self._residual_sums(coefficients)[:, -1]
        return self._describe(coefficients, squared_error, root, penalty is not None), steps, converged

    def leave_one_out(self, alpha: float, fitted: FloatArray) -> tuple[FloatArray, BoolArray]:
        """Each row's prediction from the others, and which rows have too much leverage for that to be accurate."""
        root = self._full_root(solver.invert(self._system, self._penalty(alpha))[1])
        lengths = [np.square(self._monomials.expand(self._points[rows]) @ root).sum(axis=1) for rows in self._blocks]
        leverages = self._weights * np.concatenate(lengths)
        is_unsure = 1 - leverages < 1e-6
        targets = np.ldexp(self._targets, self._target_exponents)
        return targets - (targets - fitted) / np.where(is_unsure, 1.0, 1 - leverages)[:, None], is_unsure

    def _centre(self, degree: int, interactions: bool) -> Monomials:
        """Terms in columns that lie within about [-1, 1]. Without an intercept a shift would change the model."""
        ends = np.array([self._points.min(axis=0), self._points.max(axis=0)], dtype=np.float64)
        exponents = solver.binary_exponents(ends)
        if not self._intercept:
            return Monomials(degree, interactions, exponents, np.zeros(len(exponents)))
        ends, parts = np.ldexp(ends, -exponents), solver.row_blocks(*self._points.shape)
        # Summing offsets from one end keeps the mean of a constant column exact.
        offsets = (solver.scaled_columns(self._points[rows], exponents) - ends[0, :, None] for rows in parts)
        total = sum(part @ self._weights[rows] for part, rows in zip(offsets, parts, strict=True))
        means = ends[0] + total / self._weights.sum()
        spreads = solver.binary_exponents(ends - means)
        return Monomials(degree, interactions, exponents + spreads, np.ldexp(means, -spreads))

    def _penalty(self, alpha: float) -> FloatArray | None:
        """The matrix whose product with the working coefficients gives sqrt(alpha) x those in the caller's units."""
        if not (alpha and self._monomials.degree):
            return None
        fraction, exponent = math.frexp(math.sqrt(alpha))
        exponents = exponent - self._root_weight_exponent - self._monomials.term_exponents[1:, None]
        exponents = np.clip(exponents, -_PENALTY_EXPONENT_LIMIT, _PENALTY_EXPONENT_LIMIT)
        penalty, system = np.ldexp(fraction * self._monomials.unshifting[1:, 1:].toarray(), exponents), self._system
        if len(system.factor) == len(penalty):
            return penalty
        # A ridge too weak to register would let coefficients grow along the dropped directions until they cancel.
        return np.vstack([penalty, np.diag(64 * solver.EPSILON * system.norms)])

    def _with_constant(self, slopes: FloatArray) -> FloatArray:
        """All coefficients as (outputs, terms, 2) pairs of high and low parts."""
        constant = self._offsets + (self._system.target_means - self._system.means @ slopes)
        # In double-double, a number is the sum of a float and of a much smaller one that holds its further digits.
        pairs = np.zeros((slopes.shape[1], 1 + len(slopes), 2))
        pairs[:, 0, 0], pairs[:, 1:, 0] = constant, slopes.T
        return pairs

    def _full_root(self, root: FloatArray) -> FloatArray:
        """Extend a root of the inverse normal matrix from the centred terms to the constant and the plain terms."""
        first = np.append(math.sqrt(self._system.constant_variance), -self._system.means @ root)
        return np.vstack([first, np.column_stack([np.zeros(len(root)), root])])

    def _refine(
        self, coefficients: FloatArray, root: FloatArray, penalty: FloatArray | None
    ) -> tuple[FloatArray, FloatArray, int]:
        """Newton steps on an exact gradient. Each gains the digits that a plain solve has, until none is left."""
        best, squared_errors = coefficients.copy(), np.zeros(len(coefficients))
        smallest_steps = np.full(len(coefficients), np.inf)
        negligible = 2.0**-85 * math.sqrt(self._weights.sum())
        for passes in range(1, _MOST_REFINEMENTS + 1):
            sums = self._residual_sums(coefficients)
            if penalty is not None:
                sums[:, 1:-1] -= coefficients[:, 1:, 0] @ penalty.T @ penalty
            steps = sums[:, :-1] @ root
            sizes = np.linalg.norm(steps, axis=1)
            improved = (sizes < smallest_steps / 2) | (passes == 1)
            best[improved] = coefficients[improved]
            squared_errors[improved] = sums[improved, -1]
            smallest_steps[improved] = sizes[improved]
            if not (improved & (sizes > negligible)).any():
                break
            # The step joins the low parts, and then each pair is split anew into a sum and its rounding error.
            high, low = coefficients[..., 0], coefficients[..., 1] + steps @ root.T
            coefficients = np.stack([high + low, low - ((high + low) - high)], axis=2)
        return best, squared_errors, passes

    def _residual_sums(self, coefficients: FloatArray) -> FloatArray:
        """For each output, the weighted sums of term x residual and then of residual²."""
        monomials = self._monomials
        outputs, terms, _ = coefficients.shape
        scratch, sums = np.empty((terms, 2, WIDTH)), np.zeros((outputs, terms + 1, 2, WIDTH))
        columns = len(monomials.shifts)
        for rows in self._blocks:
            count = rows.stop - rows.start
            # The table's rows are the columns, the targets and the weights, padded to whole SIMD vectors.
            table = np.zeros((columns + outputs + 1, math.ceil(count / WIDTH) * WIDTH))
            solver.scaled_columns(self._points[rows], monomials.exponents, out=table[:columns, :count])
            table[:columns, count:] = monomials.shifts[:, None]
            table[columns:-1, :count], table[-1, :count] = self._targets[rows].T, self._weights[rows]
            sum_residuals(table, monomials.shifts, monomials.recipes, coefficients, scratch, sums)
        return np.array([math.fsum(lanes) for lanes in sums.reshape(-1, 2 * WIDTH).tolist()]).reshape(outputs, -1)

    def _describe(
        self, coefficients: FloatArray, squared_error: FloatArray, root: FloatArray, penalised: bool
    ) -> PolynomialFit:
        """The fit in the caller's units, with its standard errors."""
        monomials, rank = self._monomials, len(self._system.factor) + int(self._intercept)
        df = float(len(self._points) - rank)
        if penalised:  # With H the hat matrix, the residuals have n - tr(2H - H²) degrees of freedom.
            hat_root = self._system.factor @ root
            df += float(np.square(np.eye(len(hat_root)) - hat_root @ hat_root.T).sum())
            root = root @ hat_root.T
        spread = np.ldexp(self._full_root(root), -self._root_weight_exponent)
        scale = np.sqrt(np.maximum(squared_error, 0) / df) if df > 0 else np.full(len(squared_error), np.nan)
        scale = np.ldexp(scale, self._root_weight_exponent)
        errors = np.outer(scale, np.hypot.reduce(monomials.unshifting @ spread, axis=1, initial=0.0))
        if not penalised:
            errors[:, self._undetermined()] = np.nan
        to_units = self._target_exponents[:, None] - monomials.term_exponents
        with np.errstate(over="ignore"):
            return PolynomialFit(
                monomials,
                shifted=np.ldexp(coefficients[..., 0], self._target_exponents[:, None]),
                coefficients=np.ldexp(monomials.unshift(coefficients), to_units),
                std_errors=np.ldexp(errors, to_units),
                spread=spread,
                residual_scale=np.ldexp(scale, self._target_exponents),
                df=df,
                rank=rank,
            )

    def _undetermined(self) -> BoolArray:
        """Which coefficients can change without changing the fit."""
        system, unshifting = self._system, self._monomials.unshifting
        if len(system.factor) == len(system.norms):
            return np.zeros(1 + len(system.norms), dtype=bool)
        span = linalg.qr((system.factor / system.norms).T, mode="economic")[0]
        # Each coefficient is a mixture of the centred ones, and is determined only if the rows span that mixture.
        mixtures = (unshifting[:, 1:].toarray() - unshifting[:, [0]].toarray() * system.means) / system.norms
        outside = np.linalg.norm(mixtures - mixtures @ span @ span.T, axis=1)
        return outside > 1e-6 * np.linalg.norm(mixtures, axis=1)
