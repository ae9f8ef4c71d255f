"""Choose the parameters of a radial basis by leave-one-out: an interpolant's epsilon, smoothing and column scales."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.interpolation import KERNELS, GlobalSystem, LocalInterpolant, Settings, leave_rows_out_globally
from nearkin.rbf.neighborhoods import Reach
from nearkin.rbf.sites import Sites, Survey

# An error must fall below this share of the best so far to count as a gain, so that a plateau ends a search.
_GAIN = 0.999
# Chosen settings must leave rounding errors far below the level at which a system is regularised.
_MOST_ROUNDING_ERROR = 1e-10
# A survey of more sites than this is tried in a few patches.
_MOST_SITES_TRIED_WHOLE = 1200
_PATCHES = 4
_SITES_IN_A_PATCH = 500
_MOST_SITES_SCORED_LOCALLY = 2000
# Scaling is considered where one column's spread is this many times another's, and is tried on this many sites.
_UNLIKE_SPREADS = 10
_SITES_TO_COMPARE_SCALES = 200


def line_search(error: Callable[[float], float], start: float, low: float, high: float, patience: int = 1) -> float:
    """The best exponent found in [low, high], for a costly error that is roughly U-shaped.

    The search walks in whole steps each way until ``patience`` steps in a row bring no gain. It then tries a half step
    and a quarter step.
    """
    best = min(max(start, low), high)
    errors = {best: error(best)}
    for direction in (1, -1):
        while True:
            ahead = [best + direction * step for step in range(1, patience + 1)]
            untried = [each for each in ahead if low <= each <= high and each not in errors]
            if not untried:
                break
            trial = untried[0]
            errors[trial] = error(trial)
            if errors[trial] < _GAIN * errors[best] or math.isinf(errors[best]):
                best = trial
    for step in (0.5, 0.25):
        sides = [side for side in (best - 2 * step, best + 2 * step) if side in errors]
        if sides:
            trial = (best + min(sides, key=lambda side: errors[side])) / 2
            errors[trial] = error(trial)
            if errors[trial] < errors[best]:
                best = trial
    return best


def tune(sites: Sites, settings: Settings, reach: Reach, *, choose_epsilon: bool, choose_smoothing: bool) -> Settings:
    """The settings of least leave-one-out error. The flags say which of epsilon and the smoothing may change."""
    power = settings.kernel.power
    has_shape_to_choose = choose_epsilon and not power
    if not (choose_smoothing or has_shape_to_choose):
        return settings
    gaps = sites.closest[0]
    spacing = float(np.median(gaps))
    if choose_epsilon:
        # For a kernel without a shape, epsilon is only the unit of the smoothing, and keeps this value.
        settings = replace(settings, epsilon=1 / spacing)
    if len(sites) < 3:
        return replace(settings, smoothing=0.0) if choose_smoothing else settings
    # The automatic neighbourhood imitates the global system, so it takes the settings that suit that.
    error = functools.cache(_local_error(sites, reach) if isinstance(reach, int) else _global_error(sites))
    log_smoothing = -1.0  # Each search for the smoothing starts where the last one ended.

    @functools.cache
    def with_best_smoothing(shape: Settings) -> Settings:
        nonlocal log_smoothing
        if not choose_smoothing:
            return shape
        unit = (shape.epsilon * spacing) ** power / float(np.median(sites.noise_factors))

        def smoothed(exponent: float) -> Settings:
            return replace(shape, smoothing=unit * 10**exponent)

        log_smoothing = line_search(lambda exponent: error(smoothed(exponent)), round(log_smoothing), -14, 16, 2)
        return smoothed(log_smoothing)

    if not has_shape_to_choose:
        return with_best_smoothing(settings)

    def shaped(exponent: float) -> Settings:
        return with_best_smoothing(replace(settings, epsilon=2**exponent / spacing))

    flattest = math.log2(spacing / sites.extent) - 6
    sharpest = math.log2(spacing / gaps.min()) + 3
    return shaped(line_search(lambda exponent: error(shaped(exponent)), -2, flattest, sharpest, 2))


def leave_rows_out(survey: Survey, settings: Settings, reach: Reach) -> FloatArray:
    """Each row's values as the other rows predict them. There must be two rows or more."""
    if reach is None:
        values, _, _, needs_refit = leave_rows_out_globally(survey, settings)
    else:
        values = LocalInterpolant(settings, survey.sites, reach).leave_rows_out(survey)
        needs_refit = survey.dominates_its_site
    for row in np.flatnonzero(needs_refit).tolist():
        others, query = survey.without(row).sites, survey.rows.points[[row]]
        if reach is None:
            values[[row]] = GlobalSystem(others, settings).interpolant().predict(query, 1)
        else:
            values[[row]], _ = LocalInterpolant(settings, others, reach).predict(query)
    return values


def column_scales(points: FloatArray, weights: FloatArray) -> FloatArray:
    """The columns' standard deviations. A constant column takes the greatest of the others'."""
    spreads = mean_and_spread(points, weights)[1]
    return np.where(spreads > 0, spreads, spreads.max() or 1.0)


def needs_scaling(sites: Sites, degree: int) -> bool:
    """Whether the columns' spreads are unlike, and the error on a sample is both plain to see and halved by scaling.

    The spreads alone cannot tell: a long, narrow survey in metres is right as it is.
    """
    count = min(len(sites), _SITES_TO_COMPARE_SCALES)
    sample = sites[np.random.default_rng(0).choice(len(sites), count, replace=False)]
    scales = column_scales(sample.points, np.ones(count))
    if count < 10 * len(scales) or scales.max() / _UNLIKE_SPREADS < scales.min():
        return False

    def error(points: FloatArray) -> float:
        system = GlobalSystem(replace(sample, points=points), Settings(KERNELS["linear"], max(degree, 0), 1.0, 0.0))
        return float(_absolute_errors(sample, system.leave_one_out().values, sample.value_ranges).mean())

    return error(sample.points) > max(2 * error(sample.points / scales), 0.01)


def _global_error(sites: Sites) -> Callable[[Settings], float]:
    """The error by Rippa's formula. Patches of a large survey keep the spacing that a random sample would lose."""
    patches, scored = [sites], len(sites)
    if len(sites) > _MOST_SITES_TRIED_WHOLE:
        seeds = np.random.default_rng(0).choice(len(sites), _PATCHES, replace=False)
        patches = [sites[patch] for patch in sites.nearest(sites.points[seeds], _SITES_IN_A_PATCH)[1]]
        # The outer half of a patch is near an edge that the whole survey lacks.
        scored = _SITES_IN_A_PATCH // 2

    def error(settings: Settings) -> float:
        total = 0.0
        for patch in patches:
            system = GlobalSystem(patch, settings, regularisations=(0.0,))
            if not system.rounding_error <= _MOST_ROUNDING_ERROR:
                return math.inf
            left_out = system.leave_one_out()
            if left_out.needs_refit.all():
                return math.inf
            total += _absolute_errors(patch, left_out.values, sites.value_ranges)[:scored].sum()
        return total

    return error


def _local_error(sites: Sites, k: int) -> Callable[[Settings], float]:
    """The error of a sample of the sites, each from its k nearest others."""
    count = min(len(sites), _MOST_SITES_SCORED_LOCALLY, max(50, 10**9 // k**3))
    which = np.random.default_rng(0).choice(len(sites), count, replace=False)

    def error(settings: Settings) -> float:
        predictions, rounding_errors = LocalInterpolant(settings, sites, k).leave_sites_out(which)
        if not rounding_errors.max() <= _MOST_ROUNDING_ERROR:
            return math.inf
        return float(_absolute_errors(sites[which], predictions, sites.value_ranges).sum())

    return error


def _absolute_errors(sites: Sites, predictions: FloatArray, value_ranges: FloatArray) -> FloatArray:
    """Each site's absolute error, in units of the values' ranges. Noisier sites count for less.

    Squared errors would let the few sites at the edge, which the others must extrapolate to, decide alone.
    """
    errors = np.abs((predictions - sites.values) / value_ranges).sum(axis=1)
    if sites.noise_factors.all():
        errors *= sites.noise_factors.min() / sites.noise_factors
    return errors
