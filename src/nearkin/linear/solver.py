"""The linear core: reduce any number of rows to a small system, then solve it with or without a ridge."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg
from scipy.special import stdtrit

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.search.threads import blocks

EPSILON = float(np.finfo(np.float64).eps)
# A block holds some rows' features (rows, columns), targets (rows, outputs) and weights (rows,).
Block = tuple[FloatArray, FloatArray, FloatArray]

# With a ridge below this share of the trace of X'X, the normal equations keep fewer than about six digits.
_LEAST_RIDGE_FOR_GRAM = 1e-11
# A row whose leverage is nearer to 1 than this cannot be left out by formula.
_LEAST_ONE_MINUS_LEVERAGE = 1e-9
# The ridges that are tried, as shares of that trace.
_STRENGTHS = np.logspace(0, -14, 29)


@dataclass(frozen=True)
class System:
    """Weighted least squares in brief: the squared error of b is |factor @ b - targets|² plus a constant.

    With an intercept the columns are centred, and the intercept is ``target_means - means @ b``.
    """

    factor: FloatArray
    targets: FloatArray
    means: FloatArray
    target_means: FloatArray
    norms: FloatArray  # The columns' lengths before centring, which set the size of their rounding errors.
    constant_variance: float  # This is 1 / the total weight, or 0 without an intercept.


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Slices of rows that stay in cache where they are narrow, and keep matrix products efficient where wide."""
    return blocks(rows, max(2**16 // max(columns, 1), min(4 * columns, 2048)))


def binary_exponents(values: FloatArray) -> IntArray:
    """For each column, the power of two that brings it within [-1, 1]. Dividing by it rounds nothing."""
    return np.frexp(np.maximum(values.max(axis=0), -values.min(axis=0)))[1]


def scaled_columns(points: FloatArray, exponents: IntArray, out: FloatArray | None = None) -> FloatArray:
    """points.T / 2**exponents, with contiguous rows. Two factors cannot overflow, and are much quicker than ldexp."""
    half = exponents[:, None] // 2
    out = np.multiply(points.T, np.ldexp(1.0, -half), out=out, order="C")
    return np.multiply(out, np.ldexp(1.0, half - exponents[:, None]), out=out)


def mean_and_spread(values: FloatArray, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Each column's weighted mean and standard deviation, which is 0 if the column is constant but for rounding."""
    shares = weights / weights.max()
    shares = shares / shares.sum()
    exponents = binary_exponents(values)
    offsets = np.ldexp(values, -exponents)
    # Measuring from the first row keeps the mean of a constant column exact.
    first = offsets[0].copy()
    offsets -= first
    means = shares @ offsets
    spreads = np.sqrt(shares @ np.square(offsets - means))
    spreads[spreads <= EPSILON] = 0.0
    return np.ldexp(first + means, exponents), np.ldexp(spreads, exponents)


def reduce_by_qr(parts: Iterable[Block], intercept: bool) -> System:
    """Householder QR, a block of rows at a time."""
    triangle = np.empty((0, 0))
    for part in parts:
        stack = _weighted_rows(part, intercept, spare=len(triangle))
        if len(triangle):
            stack[: len(triangle)] = triangle
        packed = linalg.lapack.dgeqrt(min(32, *stack.shape), stack, overwrite_a=True)[0]
        triangle = np.triu(packed[: stack.shape[1]])
    end = 1 + part[0].shape[1]
    norms = np.linalg.norm(triangle[:, 1:end], axis=0)
    if intercept:
        # The first row belongs to the constant, and the rows below it are those of the centred columns.
        means, variance, factor = triangle[0] / triangle[0, 0], triangle[0, 0] ** -2, triangle[1:end]
    else:
        means, variance, factor = np.zeros(triangle.shape[1]), 0.0, triangle[:end]
    return System(factor[:, 1:end], factor[:, end:], means[1:end], means[end:], _or_one(norms), variance)


def centred_gram(parts: Iterable[Block], intercept: bool) -> tuple[FloatArray, FloatArray, float, FloatArray]:
    """The weighted products of [features, targets] about their means.

    Also returns those means, 1 / the total weight, and the features' norms.
    """
    gram = np.zeros(())
    for part in parts:
        rows = _weighted_rows(part, intercept)
        gram = gram + rows.T @ rows
    variance = 1 / gram[0, 0] if intercept else 0.0
    means, norms = gram[0, 1:] * variance, np.sqrt(gram.diagonal()[1 : 1 + part[0].shape[1]])
    return gram[1:, 1:] - np.outer(means, gram[0, 1:]), means, variance, norms


def reduce_by_gram(parts: Iterable[Block], intercept: bool) -> System:
    """The normal equations X'X b = X'y. Half the work of QR, but directions weaker than about 1e-7 are lost."""
    gram, means, variance, norms = centred_gram(parts, intercept)
    end, norms = len(norms), _or_one(norms)
    scaled, tolerance = gram[:end] / norms[:, None], EPSILON * (end + 32)
    packed, order, rank, _ = linalg.lapack.dpstrf(scaled[:, :end] / norms, tol=tolerance)
    if not packed[0, 0] ** 2 > tolerance:  # LAPACK does not hold the first pivot to the tolerance.
        rank = 0
    triangle, order = np.triu(packed[:rank]), order - 1
    targets = linalg.solve_triangular(triangle[:, :rank], scaled[order[:rank], end:], trans="T")
    return System(triangle[:, np.argsort(order)] * norms, targets, means[:end], means[end:], norms, variance)


def drop_noise(system: System, noise: FloatArray | float = 0.0) -> System:
    """Pivoted QR: keep one row per direction that stands out from rounding error.

    ``noise`` is the relative error that each column brings with it.
    """
    if not len(system.factor):
        return system
    levels = system.norms * (noise + EPSILON * (64 + len(system.norms)))
    rotation, triangle, order = linalg.qr(system.factor / levels, mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(triangle.diagonal()) > 1)
    factor = triangle[:rank, np.argsort(order)] * levels
    return replace(system, factor=factor, targets=rotation[:, :rank].T @ system.targets)


def invert(system: System, penalty: FloatArray | None = None) -> tuple[FloatArray, FloatArray]:
    """Minimise the squared error plus |penalty @ b|², for a system of independent rows.

    Returns b and a root F of the inverse normal matrix F @ F.T. Where several b fit equally well, it is the
    shortest in standardised columns.
    """
    scaled, norms = system.factor / system.norms, system.norms[:, None]
    if penalty is None and len(scaled) < len(norms):
        span, triangle = linalg.qr(scaled.T, mode="economic")
        root = linalg.solve_triangular(triangle, span.T).T / norms
        return root @ system.targets, root
    stack = scaled if penalty is None else np.vstack([scaled, penalty / system.norms])
    # With the largest rows first, a penalty of any size leaves the small rows their digits.
    rows = np.argsort(-np.abs(stack).max(axis=1, initial=0.0), kind="stable")
    rotation, triangle, order = linalg.qr(stack[rows], mode="economic", pivoting=True)
    root = linalg.solve_triangular(triangle, np.eye(len(norms)))[np.argsort(order)] / norms
    return root @ (rotation[np.argsort(rows)[: len(scaled)]].T @ system.targets), root


def descend(system: System, penalty: FloatArray | None, max_iter: int, tol: float) -> tuple[FloatArray, int, bool]:
    """Batch gradient descent with Nesterov's momentum: the coefficients, the steps taken, and whether it converged.

    The reduced system has the same gradient as the rows, so a step costs nothing per row.
    """
    stack = system.factor if penalty is None else np.vstack([system.factor, penalty])
    scales = np.hypot(system.norms, 0.0 if penalty is None else np.hypot.reduce(penalty, axis=0))
    stack = stack / scales
    curvature, moments = stack.T @ stack, stack[: len(system.factor)].T @ system.targets
    rate = 1 / max(linalg.eigvalsh(curvature)[-1], EPSILON)
    small_enough = tol * np.abs(moments).max(axis=0)
    position = ahead = np.zeros_like(moments)
    steps_downhill = np.zeros(moments.shape[1])
    for step in range(1, max_iter + 1):
        gradient = curvature @ ahead - moments
        move = ahead - rate * gradient - position
        position = position + move
        if (np.abs(gradient).max(axis=0) <= small_enough).all():
            return position / scales[:, None], step, True
        # The momentum grows with each step downhill, and is dropped after one uphill.
        is_uphill = (gradient * move).sum(axis=0) > 0
        steps_downhill = np.where(is_uphill, 0.0, steps_downhill + 1)
        ahead = position + steps_downhill / (steps_downhill + 3) * move
    return position / scales[:, None], max_iter, False


def _weighted_rows(part: Block, intercept: bool, spare: int = 0) -> FloatArray:
    """sqrt(weights) x [1, features, targets] in LAPACK's layout, below ``spare`` rows that are left unset."""
    features, targets, weights = part
    end, roots = 1 + features.shape[1], np.sqrt(weights)[:, None]
    rows = np.empty((spare + len(features), end + targets.shape[1]), order="F")
    rows[spare:, :1] = roots if intercept else 0.0
    np.multiply(features, roots, out=rows[spare:, 1:end])
    np.multiply(targets, roots, out=rows[spare:, end:])
    return rows


def _or_one(norms: FloatArray) -> FloatArray:
    return np.where(norms > 0, norms, 1.0)


def t_interval(centres: FloatArray, errors: FloatArray, df: float, level: float) -> FloatArray:
    """Student's t intervals from standard errors, with the lower and upper ends along a new last axis."""
    halves = errors * stdtrit(df, (1 + level) / 2)
    return np.stack([centres - halves, centres + halves], axis=-1)


@dataclass(frozen=True)
class RidgePath:
    """b(alpha) = directions @ (moments / (spectrum + alpha)), from the eigenvectors of the centred X'X."""

    directions: FloatArray
    spectrum: FloatArray
    moments: FloatArray
    means: FloatArray
    target_means: FloatArray
    constant_variance: float
    trace: float

    @classmethod
    def of(cls, parts: Callable[[], Iterable[Block]], alpha: float | None = None) -> "RidgePath":
        """By the normal equations, or by QR where ``alpha`` is too weak for them. ``parts`` streams the rows."""
        gram, means, variance, norms = centred_gram(parts(), intercept=True)
        end, trace = len(norms), max(float(np.square(norms).sum()), 1e-200)
        spectrum, directions = np.linalg.eigh(gram[:end, :end])
        if alpha is None or spectrum[0] + alpha > _LEAST_RIDGE_FOR_GRAM * trace:
            spectrum, moments = np.maximum(spectrum, 0), directions.T @ gram[:end, end:]
        else:
            system = reduce_by_qr(parts(), intercept=True)
            left, sizes, right = linalg.svd(system.factor, full_matrices=False)
            kept = sizes > 16 * EPSILON * np.sqrt(trace)
            directions, spectrum = right[kept].T, sizes[kept] ** 2
            moments = (left[:, kept] * sizes[kept]).T @ system.targets
        return cls(directions, spectrum, moments, means[:end], means[end:], variance, trace)

    def strengths(self) -> FloatArray:
        """Ridges worth trying, strongest first, down to the weakest that stands clear of rounding error."""
        return self.trace * _STRENGTHS

    def solve(self, alpha: float) -> tuple[FloatArray, FloatArray]:
        """Coefficients of shape (columns, outputs), and intercepts."""
        slopes = self.directions @ (self.moments / (self.spectrum + alpha)[:, None])
        return slopes, self.target_means - self.means @ slopes

    def leave_one_out(self, part: Block, alphas: FloatArray) -> tuple[FloatArray, BoolArray]:
        """For rows of the fit, residuals (rows, alphas, outputs) had each been left out, and which are guesses.

        Where a row alone decides its own fit the formula is 0 / 0, and the guess is the mean.
        """
        features, targets, weights = part
        deviations = targets - self.target_means
        rotated = (features - self.means) @ self.directions
        shrinkage = 1 / (self.spectrum[:, None] + alphas)
        # One matrix product gives the fitted values for every pair of a ridge and an output.
        slopes = (shrinkage[:, :, None] * self.moments[:, None]).reshape(len(shrinkage), len(alphas) * targets.shape[1])
        residuals = deviations[:, None] - (rotated @ slopes).reshape(len(targets), len(alphas), -1)
        leverages = weights[:, None] * (self.constant_variance + np.square(rotated, out=rotated) @ shrinkage)
        is_guess = 1 - leverages < _LEAST_ONE_MINUS_LEVERAGE
        residuals /= np.maximum(1 - leverages, _LEAST_ONE_MINUS_LEVERAGE)[:, :, None]
        residuals[is_guess] = deviations[np.nonzero(is_guess)[0]]
        return residuals, is_guess
