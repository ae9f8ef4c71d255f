"""Train an RBF network: place the units, size them, then fit the output layer by ridge regression."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy import optimize

from nearkin._arrays import AnyArray, BoolArray, FloatArray
from nearkin.linear.solver import Block, RidgePath, centred_gram, mean_and_spread, row_blocks
from nearkin.rbf.sites import differs_from_previous, sort_rows
from nearkin.rbf.tuning import line_search
from nearkin.rbf.units import GaussianUnits, gaussian_mixture, k_means, scatter_uniformly, select_forward, spacings

PLACEMENTS = ("kmeans", "grid", "instances", "em", "greedy")
TUNED_WIDTHS = ("auto", "shared", "per_unit")
WIDTH_RULES = (*TUNED_WIDTHS, "spacing", "em")

# The final ridge is chosen on this many rows, and each trial of a width on fewer.
SCORED_ROWS = 20_000
_SCORED_ROWS_IN_A_TRIAL = 4_000
# Where one column's spread is this many times another's, networks of this many units try the ways to scale them.
_UNLIKE_SPREADS = 3.0
_TRIAL_UNITS = 100
# Scaled columns, or a width for each unit, are chosen only if the error falls below this share of the simpler choice's.
_CLEAR_GAIN = 0.97
# Widths stay below two to this power, so that a sum of two of them is finite.
_WIDEST_EXPONENT = 1022.9
_HELD_OUT_EVERY = 5
# Refinement moves a centre by at most this many widths, and a width by at most this in its logarithm.
_LARGEST_STEP = 10.0

# Turns some of the caller's targets into numbers of about unit size.
TargetEncoder = Callable[[AnyArray], FloatArray]
# Takes a network's outputs, the caller's targets and the rows' weights.
Loss = Callable[[FloatArray, AnyArray, FloatArray], float]


@dataclass(frozen=True)
class Rows:
    """Weighted rows of the caller's arrays, which are never copied whole.

    A row's priority is its weight over a uniform random number. In that order, the first few rows are a fair sample.
    """

    all_points: FloatArray
    all_targets: AnyArray
    encode: TargetEncoder
    positions: AnyArray
    weights: FloatArray
    priorities: FloatArray

    @classmethod
    def as_given(cls, points: FloatArray, targets: AnyArray, weights: FloatArray, encode: TargetEncoder) -> "Rows":
        """Every row in the caller's order, which suits streaming but not sampling."""
        return cls(points, targets, encode, np.arange(len(points)), weights, weights)

    def distinct(self, random: np.random.Generator) -> tuple["Rows", "Rows"]:
        """The distinct rows and the distinct points among rows ``as_given``, each with the weight of all its copies.

        Their order depends only on their values and on the seed.
        """
        order, is_new_point = sort_rows(self.all_points, self.all_targets)

        def merged(is_first: BoolArray) -> Rows:
            totals = np.add.reduceat(self.weights[order], np.flatnonzero(is_first))
            priorities = totals / (1 - random.random(len(totals)))
            firsts = replace(self, positions=order[is_first], weights=totals, priorities=priorities)
            return firsts[np.argsort(-priorities)]

        return merged(is_new_point | differs_from_previous(self.all_targets, order)), merged(is_new_point)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, which: slice | AnyArray) -> "Rows":
        weights, priorities = self.weights[which], self.priorities[which]
        return replace(self, positions=self.positions[which], weights=weights, priorities=priorities)

    @property
    def points(self) -> FloatArray:
        return self.all_points[self.positions].astype(np.float64, copy=False)

    @property
    def targets(self) -> FloatArray:
        return self.encode(self.all_targets[self.positions])

    def sample(self, count: int) -> "Rows":
        """The first rows, weighted to stand for all. This is Duffield, Lund and Thorup's priority sampling."""
        if count >= len(self):
            return self
        return replace(self[:count], weights=np.maximum(self.weights[:count], self.priorities[count]))

    def blocks(self, units: GaussianUnits) -> Iterator["Rows"]:
        """A few rows at a time, so that their activations stay in cache."""
        return (self[block] for block in row_blocks(len(self), max(len(units.widths), self.all_points.shape[1])))

    def activated(self, units: GaussianUnits, n_jobs: int | None) -> Iterator[Block]:
        """The activations, targets and weights of each block."""
        return ((units.activations(rows.points, n_jobs), rows.targets, rows.weights) for rows in self.blocks(units))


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
    loss: Loss | None  # If there is one, it compares widths in place of the squared error.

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
        residuals, is_guess = [], []
        for block in rows.activated(self.units, n_jobs):
            block_residuals, block_is_guess = self.path.leave_one_out(block, np.array([self.alpha]))
            residuals.append(block_residuals[:, 0])
            is_guess.append(block_is_guess[:, 0])
        return rows.targets - np.concatenate(residuals), np.concatenate(is_guess)


def train(rows: Rows, sites: Rows, options: NetworkOptions, random: np.random.Generator) -> OutputLayer:
    """``sites`` are the distinct points among ``rows``."""
    scales = _column_scales(rows, sites, options, random)
    units = _choose_units(rows, sites, options, scales, random)
    if options.refine_iterations:
        units = _refine(_trial_sample(rows, units), units, options)
    return _fit_output(rows, units, options, SCORED_ROWS if options.alpha is None else 0)


def ridge_path(rows: Rows, units: GaussianUnits, alpha: float | None, n_jobs: int | None) -> RidgePath:
    """The output layer for every ridge, or for those that are at least as strong as ``alpha``."""
    return RidgePath.of(lambda: rows.activated(units, n_jobs), alpha)


def _fit_output(rows: Rows, units: GaussianUnits, options: NetworkOptions, scored: int) -> OutputLayer:
    """Fit all the rows, and choose the ridge by the leave-one-out error of the first ``scored``."""
    path = ridge_path(rows, units, options.alpha, options.n_jobs)
    alphas = path.strengths() if options.alpha is None else np.array([options.alpha])
    errors, sample_weights, start = np.zeros(len(alphas)), rows.sample(scored).weights, 0
    for block in rows[:scored].activated(units, options.n_jobs):
        count, outputs = block[1].shape
        # With many outputs, the residuals of all the ridges at once would take too much memory.
        for some in row_blocks(len(alphas), 32 * outputs):
            residuals, _ = path.leave_one_out(block, alphas[some])
            errors[some] += sample_weights[start : start + count] @ np.einsum("iat,iat->ia", residuals, residuals)
        start += count
    # Of ridges that do equally well, the first is the strongest.
    best = int(np.argmax(errors <= errors.min() * (1 + 1e-6)))
    return OutputLayer(units, path, float(alphas[best]), float(errors[best]))


def _trial_sample(rows: Rows, units: GaussianUnits) -> Rows:
    return rows.sample(max(10_000, 8 * len(units.widths)))


def _trial_loss(rows: Rows, units: GaussianUnits, options: NetworkOptions) -> float:
    """The leave-one-out loss of these units, with their best ridge."""
    layer = _fit_output(rows, units, options, _SCORED_ROWS_IN_A_TRIAL)
    if options.loss is None:
        return layer.error
    scored = rows[:_SCORED_ROWS_IN_A_TRIAL]
    outputs, _ = layer.leave_one_out(scored, options.n_jobs)
    return options.loss(outputs, scored.all_targets[scored.positions], rows.sample(len(scored)).weights)


def _column_scales(rows: Rows, sites: Rows, options: NetworkOptions, random: np.random.Generator) -> FloatArray:
    """Standard deviations, or ones. Left to the data, small trial networks decide where spreads differ widely."""
    ones = np.ones(rows.all_points.shape[1])
    is_left_to_the_data = options.standardize is None and options.tunes_width and isinstance(options.centers, str)
    if not (is_left_to_the_data or options.standardize):
        return ones
    sample = rows.sample(SCORED_ROWS)
    points = sample.points
    _, spreads = mean_and_spread(points, sample.weights)
    varies = spreads > 0
    if not varies.any():
        return ones
    standard = np.where(varies, spreads, spreads.max())
    if options.standardize:
        return standard

    # A few wild values can inflate a standard deviation until the column no longer counts.
    _, winsorized = mean_and_spread(np.clip(points, *np.quantile(points, [0.02, 0.98], axis=0)), sample.weights)
    candidates = [ones]
    for scales in (standard, np.where(winsorized > 0, winsorized, standard)):
        if all(np.ptp(np.log(scales / earlier)[varies]) > math.log(_UNLIKE_SPREADS) for earlier in candidates):
            candidates.append(scales)
    if len(candidates) == 1:
        return ones
    small = replace(options, count=min(options.count or _TRIAL_UNITS, _TRIAL_UNITS, len(sites)), centers="kmeans")
    sample = rows.sample(20 * _TRIAL_UNITS)
    losses = []
    for position, scales in enumerate(candidates):
        units = _choose_units(sample, sites.sample(len(sample)), small, scales, random)
        losses.append(_trial_loss(sample, units, small) / _CLEAR_GAIN**position)
    return candidates[np.argmin(losses)]


@dataclass(frozen=True)
class _Frame:
    """Coordinates in which the scaled points have their mean at 0, and lie about 1 from it."""

    origin: FloatArray
    scales: FloatArray
    radius: float

    @classmethod
    def of(cls, sites: Rows, scales: FloatArray) -> "_Frame":
        sample = sites.sample(SCORED_ROWS)
        origin, spreads = mean_and_spread(sample.points, sample.weights)
        radius = float(np.hypot.reduce(spreads / scales, initial=0.0))
        # If all the points coincide, any radius will do that is not lost in their rounding.
        return cls(origin, scales, radius or float(np.abs(origin / scales).max()) or 1.0)

    def inward(self, points: FloatArray) -> FloatArray:
        return (points - self.origin) / (self.scales * self.radius)

    def outward(self, points: FloatArray) -> FloatArray:
        return self.origin + points * (self.scales * self.radius)


def _choose_units(
    rows: Rows, sites: Rows, options: NetworkOptions, scales: FloatArray, random: np.random.Generator
) -> GaussianUnits:
    """Choose the units' centres, and then their widths."""
    frame = _Frame.of(sites, scales)
    if not isinstance(options.centers, str):
        return _units_with_widths(rows, options.centers, None, options, frame)
    count = options.count or _automatic_count(len(sites), options.centers)
    centers, deviations = _place(sites, options.centers, count, frame, random, options.n_jobs)
    if options.centers == "greedy":
        # Selection needs a width, which it takes from a network of as many k-means centres.
        trial = _units_with_widths(
            rows, centers, None, replace(options, width="shared") if options.tunes_width else options, frame
        )
        centers = _select_greedily(rows, sites, trial, options)
    return _units_with_widths(rows, centers, deviations, options, frame)


def _automatic_count(sites: int, placement: str) -> int:
    """The ridge makes spare units harmless, so the count is set by cost."""
    count = min(max(200, round(6 * math.sqrt(sites))), 1000)
    return min(count, max(1, sites // 5) if placement == "em" else sites)


def _place(
    sites: Rows, placement: str, count: int, frame: _Frame, random: np.random.Generator, n_jobs: int | None
) -> tuple[FloatArray, FloatArray | None]:
    """The centres and, for "em", the mixture's standard deviations in the frame."""
    if placement == "grid":
        return scatter_uniformly(sites.all_points.min(axis=0), sites.all_points.max(axis=0), count, random), None
    sample = sites.sample(max(10_000, 20 * count))
    takes_every_site = count >= len(sites)
    if placement == "instances" or (takes_every_site and placement != "em"):
        return sample[:count].points, None
    points = frame.inward(sample.points)
    means = points if takes_every_site else k_means(points, sample.weights, count, random)
    if placement != "em":
        return frame.outward(means), None
    means, deviations = gaussian_mixture(points, sample.weights, means, n_jobs)
    return frame.outward(means), deviations


def _units_with_widths(
    rows: Rows, centers: FloatArray, deviations: FloatArray | None, options: NetworkOptions, frame: _Frame
) -> GaussianUnits:
    """Give the centres their widths."""
    if not isinstance(options.width, str):
        return GaussianUnits(centers, np.full(len(centers), options.width), frame.scales, options.normalize)
    if deviations is None or options.width == "spacing":
        deviations = spacings(frame.inward(centers), 2)
    elif options.width == "auto":
        options = replace(options, width="per_unit")
    units = GaussianUnits(centers, deviations * frame.radius, frame.scales, options.normalize)
    return _tune_widths(rows, units, options, frame.radius) if options.tunes_width else units


def _tune_widths(rows: Rows, units: GaussianUnits, options: NetworkOptions, radius: float) -> GaussianUnits:
    """Multiply the units' own widths, or one shared width, by the power of two with the least leave-one-out loss."""
    sample, typical = _trial_sample(rows, units), float(np.median(units.widths))
    widths = {"shared": np.full(len(units.widths), typical), "per_unit": units.widths}
    widest = min(math.log2(radius / typical * 32), _WIDEST_EXPONENT - math.log2(units.widths.max()))
    are_trials_cheap = len(sample) * len(units.widths) ** 2 < 3e8

    @functools.cache
    def loss(rule: str, exponent: float) -> float:
        return _trial_loss(sample, replace(units, widths=widths[rule] * 2.0**exponent), options)

    def best_exponent(rule: str, start: float) -> float:
        return line_search(functools.partial(loss, rule), start, -4, widest, patience=3 if are_trials_cheap else 1)

    rule = "per_unit" if options.width == "per_unit" else "shared"
    exponent = best_exponent(rule, 1.0)
    if options.width == "auto" and (are_trials_cheap or loss("per_unit", exponent) < loss(rule, exponent)):
        other = best_exponent("per_unit", exponent)
        if loss("per_unit", other) < _CLEAR_GAIN * loss(rule, exponent):
            rule, exponent = "per_unit", other
    return replace(units, widths=widths[rule] * 2.0**exponent)


def _select_greedily(rows: Rows, sites: Rows, trial: GaussianUnits, options: NetworkOptions) -> FloatArray:
    """Centres among the instances, in the order of their choice. Without a count, Schwarz's criterion ends the list."""
    count, sample = len(trial.widths), _trial_sample(rows, trial)
    points = sites[: max(1500, 2 * count)].points
    candidates = GaussianUnits(points, np.full(len(points), np.median(trial.widths)), trial.scales, normalize=False)
    alpha = _fit_output(sample, trial, options, _SCORED_ROWS_IN_A_TRIAL).alpha
    gram, _, _, norms = centred_gram(sample.activated(candidates, options.n_jobs), intercept=True)
    chosen, errors = select_forward(gram, len(points), count, max(alpha, 1e-13 * norms.max() ** 2))
    if options.count is None and np.size(options.width) == 1:
        penalties = np.arange(count) * math.log(len(sample)) / len(sample)
        criterion = np.log(np.maximum(errors, 1e-300)) + penalties
        most_units = max(1, len(sample) // 2)
        chosen = chosen[: 1 + criterion[:most_units].argmin()]
    return points[chosen]


def _refine(rows: Rows, units: GaussianUnits, options: NetworkOptions) -> GaussianUnits:
    """Move the units by L-BFGS on four fifths of the rows, and return those that best predicted the other fifth."""
    is_held_out = np.arange(len(rows)) % _HELD_OUT_EVERY == _HELD_OUT_EVERY - 1
    if not is_held_out.any():
        return units
    alpha = _fit_output(rows, units, options, _SCORED_ROWS_IN_A_TRIAL).alpha
    training, validation = rows[~is_held_out], rows[is_held_out]
    best, least_error = units, np.inf

    def log_objective(flat_steps: FloatArray) -> tuple[float, FloatArray]:
        nonlocal best, least_error
        steps = flat_steps.reshape(len(units.widths), -1)
        centers = units.centers + steps[:, 1:] * units.widths[:, None] * units.scales
        moved = replace(units, centers=centers, widths=units.widths * np.exp(steps[:, 0]))
        slopes, intercepts = ridge_path(training, moved, alpha, options.n_jobs).solve(alpha)
        error = 0.0
        for activations, targets, weights in validation.activated(moved, options.n_jobs):
            error += weights @ np.square(targets - intercepts - activations @ slopes).sum(axis=1)
        if error < least_error:
            best, least_error = moved, error
        objective, gradient = _objective_and_gradient(training, moved, slopes, intercepts, alpha, options.n_jobs)
        gradient[:, 1:] *= np.exp(-steps[:, :1])  # The steps are measured in the widths at the start.
        objective = max(objective, 1e-300)
        return np.log(objective), gradient.ravel() / objective

    start, bounds = np.zeros(units.centers.size + len(units.widths)), optimize.Bounds(-_LARGEST_STEP, _LARGEST_STEP)
    limits = {"maxiter": options.refine_iterations}
    optimize.minimize(log_objective, start, jac=True, method="L-BFGS-B", bounds=bounds, options=limits)
    return best


def _objective_and_gradient(
    rows: Rows, units: GaussianUnits, slopes: FloatArray, intercepts: FloatArray, alpha: float, n_jobs: int | None
) -> tuple[float, FloatArray]:
    """The ridge's objective, and its gradient. The output layer is at its minimum, so its own change adds nothing.

    The gradient has a row for each unit: by the logarithm of its width, and then by its centre in units of that width.
    """
    objective = alpha * float(np.square(slopes).sum())
    gradient = np.zeros((len(units.widths), 1 + len(units.scales)))
    origin = np.median(units.centers, axis=0)
    for block in rows.blocks(units):
        points, weights = block.points, block.weights
        activations = units.activations(points, n_jobs)
        residuals = block.targets - intercepts - activations @ slopes
        objective += weights @ np.square(residuals).sum(axis=1)
        # This is the objective's derivative with respect to the exponent of each activation.
        d_exponent = (-2 * weights[:, None] * residuals) @ slopes.T * activations
        if units.normalize:
            d_exponent -= activations * d_exponent.sum(axis=1, keepdims=True)
        gradient[:, 0] += np.einsum("iu,iu->u", d_exponent, np.square(units.distances(points) / units.widths))
        d_center = d_exponent.T @ (points - origin) - d_exponent.sum(axis=0)[:, None] * (units.centers - origin)
        gradient[:, 1:] += d_center / units.scales / units.widths[:, None]
    return objective, gradient
