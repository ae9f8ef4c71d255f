"""Train an RBF network: place the units, size them, then fit the output layer by ridge regression."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from nearkin._arrays import AnyArray, BoolArray, FloatArray
from nearkin.linear.solver import RidgePath, centred_gram, mean_and_spread, row_blocks
from nearkin.rbf import units as placing
from nearkin.rbf.rows import Rows
from nearkin.rbf.tuning import line_search
from nearkin.rbf.units import GaussianUnits, spacings

_HELD_OUT_EVERY = 5
_LARGEST_STEP = 10.0  # In widths for a centre, and in natural logarithms for a width.


def refine_units(rows: Rows, units: GaussianUnits, alpha: float, iterations: int, n_jobs: int | None) -> GaussianUnits:
    """L-BFGS on four fifths of the rows. Returns the units seen, the given ones too, that best predict the rest."""
    held_out = np.arange(len(rows)) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
    if not held_out.any():
        return units
    training, validation = rows[~held_out], rows[held_out]
    best, least = units, np.inf

    def objective(flat: FloatArray) -> tuple[float, FloatArray]:
        nonlocal best, least
        steps = flat.reshape(len(units.widths), -1)
        centers = units.centers + steps[:, 1:] * units.widths[:, None] * units.scales
        moved = replace(units, centers=centers, widths=units.widths * np.exp(steps[:, 0]))
        error, gradient, (slopes, intercepts) = error_and_gradient(training, moved, alpha, n_jobs)
        parts = validation.stream(functools.partial(moved.activations, n_jobs=n_jobs), len(steps))
        missed = sum(weights @ np.square(y - intercepts - x @ slopes).sum(axis=1) for x, y, weights in parts)
        if missed < least:
            best, least = moved, missed
        gradient[:, 1:] *= np.exp(-steps[:, :1])
        error = max(error, 1e-300)
        return np.log(error), gradient.ravel() / error

    start, bounds = np.zeros(units.centers.size + len(units.widths)), optimize.Bounds(-_LARGEST_STEP, _LARGEST_STEP)
    optimize.minimize(objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": iterations})
    return best


def error_and_gradient(
    rows: Rows, units: GaussianUnits, alpha: float, n_jobs: int | None
) -> tuple[float, FloatArray, tuple[FloatArray, FloatArray]]:
    """The ridge's objective at the best output layer, its gradient, and that layer.

    The gradient has a row per unit: by the log of its width, then by its centre, measured in its own width.
    The output layer is at a minimum, so its own change adds nothing to the gradient.
    """
    count, activations = len(units.widths), functools.partial(units.activations, n_jobs=n_jobs)
    slopes, intercepts = RidgePath.of(lambda: rows.stream(activations, count), alpha).solve(alpha)
    error, gradient = alpha * float(np.square(slopes).sum()), np.zeros((count, 1 + len(units.scales)))
    origin = np.median(units.centers, axis=0)
    for points, targets, weights in rows.stream(lambda points: points, count):
        values = activations(points)
        residuals = targets - intercepts - values @ slopes
        error += weights @ np.square(residuals).sum(axis=1)
        by_exponent = (-2 * weights[:, None] * residuals) @ slopes.T * values
        if units.normalize:
            by_exponent -= values * by_exponent.sum(axis=1, keepdims=True)
        gradient[:, 0] += np.einsum("iu,iu->u", by_exponent, np.square(units.distances(points) / units.widths))
        pull = by_exponent.T @ (points - origin) - by_exponent.sum(axis=0)[:, None] * (units.centers - origin)
        gradient[:, 1:] += pull / units.scales / units.widths[:, None]
    return error, gradient, (slopes, intercepts)


PLACEMENTS = ("kmeans", "grid", "instances", "em", "greedy")
TUNED_WIDTHS = ("auto", "shared", "per_unit")
WIDTH_RULES = (*TUNED_WIDTHS, "spacing", "em")

SCORED_ROWS = 20_000
_SCORED_ROWS_IN_SEARCH = 4_000
_PILOT_UNITS = 100
_UNLIKE_SPREADS = 3.0
_CLEAR_GAIN = 0.97
_WIDEST_EXPONENT = 1022.9  # Of two, so that a sum of two widths is finite.

# From outputs, targets as given and weights.
Loss = Callable[[FloatArray, AnyArray, FloatArray], float]


@dataclass(frozen=True)
class NetworkOptions:
    """What the caller asked for. ``None`` means that the data decide."""

    count: int | None
    centers: str | FloatArray
    width: str | float | FloatArray
    alpha: float | None
    normalize: bool
    standardize: bool | None
    refine_iterations: int
    n_jobs: int | None
    loss: Loss | None  # Compares widths, in place of the squared error.

    @property
    def tunes_width(self) -> bool:
        return isinstance(self.width, str) and self.width in TUNED_WIDTHS


@dataclass(frozen=True)
class OutputLayer:
    """A ridge path on the units' activations, its chosen strength, and the leave-one-out error if one was chosen."""

    units: GaussianUnits
    path: RidgePath
    alpha: float
    error: float

    def leave_one_out(self, rows: Rows, n_jobs: int | None) -> tuple[FloatArray, BoolArray]:
        """For rows of the fit, the outputs had each been left out, and for which rows that is only a guess."""
        parts = rows.stream(functools.partial(self.units.activations, n_jobs=n_jobs), len(self.units.widths))
        residuals, unsure = zip(*(self.path.leave_one_out(part, np.array([self.alpha])) for part in parts), strict=True)
        return rows.targets - np.concatenate(residuals)[:, 0], np.concatenate(unsure)[:, 0]


def train(rows: Rows, sites: Rows, options: NetworkOptions, random: np.random.Generator) -> OutputLayer:
    """``sites`` are the distinct points among ``rows``."""
    units = _design(rows, sites, options, _column_scales(rows, sites, options, random), random)
    if options.refine_iterations:
        sample = _search_sample(rows, units)
        alpha = fit_output(sample, units, options, _SCORED_ROWS_IN_SEARCH).alpha
        units = refine_units(sample, units, alpha, options.refine_iterations, options.n_jobs)
    return fit_output(rows, units, options, SCORED_ROWS if options.alpha is None else 0)


def fit_output(rows: Rows, units: GaussianUnits, options: NetworkOptions, scored: int) -> OutputLayer:
    """Fit all the rows, and choose the ridge by the leave-one-out error of the first ``scored``."""
    activations, width = functools.partial(units.activations, n_jobs=options.n_jobs), len(units.widths)
    path = RidgePath.of(lambda: rows.stream(activations, width), options.alpha)
    alphas = path.strengths() if options.alpha is None else np.array([options.alpha])
    errors, shares, done = np.zeros(len(alphas)), rows.sample(scored).weights, 0
    for part in rows[:scored].stream(activations, width):
        for group in row_blocks(len(alphas), 32 * part[1].shape[1]):  # Bounds the memory when outputs are many.
            residuals = path.leave_one_out(part, alphas[group])[0]
            squares = np.einsum("iat,iat->ia", residuals, residuals)
            errors[group] += shares[done : done + len(squares)] @ squares
        done += len(part[2])
    best = int(np.argmax(errors <= errors.min() * (1 + 1e-6)))
    return OutputLayer(units, path, float(alphas[best]), float(errors[best]))


def automatic_count(sites: int, placement: str) -> int:
    """The ridge makes spare units harmless, so the count is set by cost."""
    count = min(max(200, round(6 * math.sqrt(sites))), 1000)
    return min(count, max(1, sites // 5) if placement == "em" else sites)


def _column_scales(rows: Rows, sites: Rows, options: NetworkOptions, random: np.random.Generator) -> FloatArray:
    """Standard deviations, or ones. Left to the data, small trial networks decide where spreads differ widely."""
    ones = np.ones(rows.all_points.shape[1])
    free = options.standardize is None and options.tunes_width and isinstance(options.centers, str)
    if not (free or options.standardize):
        return ones
    sample = rows.sample(SCORED_ROWS)
    spreads = mean_and_spread(points := sample.points, sample.weights)[1]
    if not spreads.any():
        return ones
    scales = np.where(spreads > 0, spreads, spreads.max())
    if options.standardize:
        return scales
    # A few wild values can inflate a standard deviation until the column no longer counts.
    tamed = mean_and_spread(np.clip(points, *np.quantile(points, [0.02, 0.98], axis=0)), sample.weights)[1]
    varies, scalings = spreads > 0, [ones]
    for scaling in (scales, np.where(tamed > 0, tamed, scales)):
        if all(np.ptp(np.log(scaling / earlier)[varies]) > math.log(_UNLIKE_SPREADS) for earlier in scalings):
            scalings.append(scaling)
    if len(scalings) == 1:
        return ones
    count = min(options.count or _PILOT_UNITS, _PILOT_UNITS, len(sites))
    pilot, sample = replace(options, count=count, centers="kmeans"), rows.sample(20 * _PILOT_UNITS)
    errors = [
        _judge(sample, _design(sample, sites.sample(len(sample)), pilot, each, random), pilot) for each in scalings
    ]
    return scalings[np.argmin(errors / _CLEAR_GAIN ** np.arange(len(scalings)))]


def _design(
    rows: Rows, sites: Rows, options: NetworkOptions, scales: FloatArray, random: np.random.Generator
) -> GaussianUnits:
    """The units' centres and widths."""
    sample = sites.sample(SCORED_ROWS)
    origin, spreads = mean_and_spread(sample.points, sample.weights)
    radius = float(np.hypot.reduce(spreads / scales, initial=0.0)) or float(np.abs(origin / scales).max()) or 1.0
    divisors, deviations, method = scales * radius, None, options.centers
    if not isinstance(method, str):
        centers, method = method, "given"
    else:
        count = options.count or automatic_count(len(sites), method)
        sample = sites.sample(max(10_000, 20 * count))
        points, centers = (sample.points - origin) / divisors, sample[:count].points
        if method == "grid":
            every = sites.all_points
            centers = placing.scatter_uniformly(every.min(axis=0), every.max(axis=0), count, random)
        elif method != "instances" and (count < len(sites) or method == "em"):
            means = placing.k_means(points, sample.weights, count, random) if count < len(sites) else points
            if method == "em":
                means, deviations = placing.gaussian_mixture(points, sample.weights, means, options.n_jobs)
            centers = origin + means * divisors

    def size(centers: FloatArray, options: NetworkOptions) -> GaussianUnits:
        if not isinstance(options.width, str):
            return GaussianUnits(centers, np.full(len(centers), options.width), scales, options.normalize)
        by_em = deviations is not None and options.width != "spacing"
        own = deviations if deviations is not None and by_em else spacings((centers - origin) / divisors, 2)
        units = GaussianUnits(centers, own * radius, scales, options.normalize)
        if by_em and options.width == "auto":
            options = replace(options, width="per_unit")
        return _tune_widths(rows, units, options, radius) if options.tunes_width else units

    if method != "greedy":
        return size(centers, options)
    # Selection needs a width, which it takes from a network of as many k-means centres.
    trial = size(centers, replace(options, width="shared") if options.tunes_width else options)
    return size(_select_greedily(rows, sites, trial, options), options)


def _search_sample(rows: Rows, units: GaussianUnits) -> Rows:
    return rows.sample(max(10_000, 8 * len(units.widths)))


def _judge(rows: Rows, units: GaussianUnits, options: NetworkOptions) -> float:
    """The leave-one-out loss of these units, with their best ridge."""
    layer = fit_output(rows, units, options, _SCORED_ROWS_IN_SEARCH)
    if options.loss is None:
        return layer.error
    scored = rows[:_SCORED_ROWS_IN_SEARCH]
    outputs, shares = layer.leave_one_out(scored, options.n_jobs)[0], rows.sample(len(scored)).weights
    return options.loss(outputs, scored.all_targets[scored.positions], shares)


def _tune_widths(rows: Rows, units: GaussianUnits, options: NetworkOptions, radius: float) -> GaussianUnits:
    """Scale the units' own widths, or one shared width, to the least leave-one-out error."""
    sample, typical = _search_sample(rows, units), float(np.median(units.widths))
    shapes = {"shared": np.full(len(units.widths), typical), "per_unit": units.widths}

    @functools.cache
    def error(shape: str, exponent: float) -> float:
        return _judge(sample, replace(units, widths=shapes[shape] * 2.0**exponent), options)

    def tune(shape: str, start: float, patience: int) -> float:
        widest = min(math.log2(radius / typical * 32), _WIDEST_EXPONENT - math.log2(units.widths.max()))
        return line_search(functools.partial(error, shape), start, -4, widest, patience)

    # Where trials are cheap, look past a first rise in the error.
    patience = 3 if len(sample) * len(units.widths) ** 2 < 3e8 else 1
    shape = "per_unit" if options.width == "per_unit" else "shared"
    exponent = tune(shape, 1.0, patience)
    if options.width == "auto" and (patience > 1 or error("per_unit", exponent) < error(shape, exponent)):
        other = tune("per_unit", exponent, patience)
        if error("per_unit", other) < _CLEAR_GAIN * error(shape, exponent):
            shape, exponent = "per_unit", other
    return replace(units, widths=shapes[shape] * 2.0**exponent)


def _select_greedily(rows: Rows, sites: Rows, trial: GaussianUnits, options: NetworkOptions) -> FloatArray:
    """Centres among the instances, in the order of their choice. Without a count, Schwarz's criterion ends the list."""
    count, sample = len(trial.widths), _search_sample(rows, trial)
    points = sites[: max(1500, 2 * count)].points
    candidates = GaussianUnits(points, np.full(len(points), np.median(trial.widths)), trial.scales, normalize=False)
    alpha = fit_output(sample, trial, options, _SCORED_ROWS_IN_SEARCH).alpha
    parts = sample.stream(functools.partial(candidates.activations, n_jobs=options.n_jobs), len(points))
    gram, _, _, norms = centred_gram(parts, intercept=True)
    chosen, errors = placing.select_forward(gram, len(points), count, max(alpha, 1e-13 * norms.max() ** 2))
    if options.count is None and np.size(options.width) == 1:
        penalties = np.arange(count) * math.log(len(sample)) / len(sample)
        criterion = np.log(np.maximum(errors, 1e-300)) + penalties
        chosen = chosen[: 1 + criterion[: max(1, len(sample) // 2)].argmin()]
    return points[chosen]
