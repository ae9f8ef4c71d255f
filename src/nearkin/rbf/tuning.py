"""Leave-one-out for an interpolant, and the epsilon, smoothing and column scales that it favours."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin._arrays import FloatArray
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.interpolation import KERNELS, Form, GlobalSystem, LocalInterpolant, leave_rows_out_globally
from nearkin.rbf.sites import Sites, Survey

_GAIN = 0.999  # A smaller gain than this does not count, so that a plateau ends the walk.


def climb_down(error: Callable[[float], float], start: float, low: float, high: float, patience: int = 1) -> float:
    """The best exponent found in [low, high].

    Walks in whole steps each way until ``patience`` steps in a row bring no gain, then tries two finer steps.
    """
    best = min(max(start, low), high)
    errors = {best: error(best)}
    for direction in (1, -1):
        while True:
            ahead = [best + direction * step for step in range(1, patience + 1)]
            if not (untried := [each for each in ahead if low <= each <= high and each not in errors]):
                break
            errors[untried[0]] = error(untried[0])
            if errors[untried[0]] < _GAIN * errors[best] or math.isinf(errors[best]):
                best = untried[0]
    for step in (0.5, 0.25):
        sides = [side for side in (best - 2 * step, best + 2 * step) if side in errors]
        if sides:
            trial = (best + min(sides, key=errors.__getitem__)) / 2
            errors[trial] = error(trial)
            best = trial if errors[trial] < errors[best] else best
    return best


# A chosen setting must leave rounding errors far below the level at which a system is regularised.
_MOST_CHOSEN_NOISE = 1e-10
_MOST_WHOLE, _PATCHES, _PATCH_SITES = 1200, 4, 500
_MOST_SCORED = 2000
_UNLIKE_SPREADS, _MOST_COMPARED = 10, 200


def tune(sites: Sites, form: Form, k: int | None, *, epsilon: bool, smoothing: bool) -> Form:
    """``form`` with the marked settings chosen. ``k`` is the number of neighbours, or ``None`` for a global fit."""
    power = form.kernel.power
    if not (smoothing or (epsilon and not power)):
        return form
    spacing = float(np.median(sites.closest[0]))
    if epsilon:  # Without a shape to choose, epsilon is only the unit of the smoothing.
        form = replace(form, epsilon=1 / spacing)
    if len(sites) < 3:
        return replace(form, smoothing=0.0) if smoothing else form
    error = functools.cache(_global_error(sites) if k is None else _local_error(sites, k))
    log_smoothing = -1.0

    @functools.cache
    def settle(shape: Form) -> Form:
        nonlocal log_smoothing
        if not smoothing:
            return shape
        unit = (shape.epsilon * spacing) ** power / float(np.median(sites.slacks))
        log_smoothing = climb_down(
            lambda exponent: error(replace(shape, smoothing=unit * 10**exponent)), round(log_smoothing), -14, 16, 2
        )
        return replace(shape, smoothing=unit * 10**log_smoothing)

    if power or not epsilon:
        return settle(form)

    def shaped(exponent: float) -> Form:
        return settle(replace(form, epsilon=2**exponent / spacing))

    flattest, sharpest = math.log2(spacing / sites.extent) - 6, math.log2(spacing / sites.closest[0].min()) + 3
    return shaped(climb_down(lambda exponent: error(shaped(exponent)), -2, flattest, sharpest, 2))


def leave_rows_out(survey: Survey, form: Form, k: int | None) -> FloatArray:
    """Each row's values as the other rows predict them. There must be two rows or more."""
    if k is None:
        values, _, _, unsure = leave_rows_out_globally(survey, form)
    else:
        (sites, unsure), values = survey.remainders(), np.empty(survey.rows.values.shape)
        model = LocalInterpolant(form, sites, k)
        for rows, distances, neighbors in survey.neighborhoods_without(k):
            values[rows] = model.solve(survey.rows.points[rows], distances, neighbors).total()
    for row in np.flatnonzero(unsure).tolist():
        rest, query = survey.without(row).sites, survey.rows.points[[row]]
        if k is None:
            values[row] = GlobalSystem(rest, form).interpolant().predict(query, 1)[0]
        else:
            values[row] = LocalInterpolant(form, rest, k).parts(query).total()[0]
    return values


def column_scales(points: FloatArray, weights: FloatArray) -> FloatArray:
    """Standard deviations. A constant column takes the greatest of the others'."""
    spreads = mean_and_spread(points, weights)[1]
    return np.where(spreads > 0, spreads, spreads.max() or 1.0)


def needs_scaling(sites: Sites, degree: int) -> bool:
    """Whether the columns' spreads are unlike, and the error on a sample is both plain to see and halved by scaling.

    The spreads alone cannot tell: a long, narrow survey in metres is right as it is.
    """
    sample = sites[np.random.default_rng(0).choice(len(sites), min(len(sites), _MOST_COMPARED), replace=False)]
    scales = column_scales(sample.points, np.ones(len(sample)))
    if len(sample) < 10 * len(scales) or scales.max() / _UNLIKE_SPREADS < scales.min():
        return False
    form = Form(KERNELS["linear"], max(degree, 0), 1.0, 0.0)
    raw, scaled = (
        _absolute_errors(sample, GlobalSystem(each, form).leave_one_out().values, sample.ranges).mean()
        for each in (sample, replace(sample, points=sample.points / scales))
    )
    return bool(raw > max(2 * scaled, 0.01))


def _global_error(sites: Sites) -> Callable[[Form], float]:
    """By Rippa's formula. Large sets are tried in patches, which keep the spacing that a random sample would lose."""
    patches, scored = [sites], len(sites)
    if len(sites) > _MOST_WHOLE:
        seeds = np.random.default_rng(0).choice(len(sites), _PATCHES, replace=False)
        patches = [sites[patch] for patch in sites.nearest(sites.points[seeds], _PATCH_SITES)[1]]
        scored = _PATCH_SITES // 2  # The outer half has an edge that the whole set lacks.

    def error(form: Form) -> float:
        total = 0.0
        for patch in patches:
            system = GlobalSystem(patch, form, nuggets=(0.0,))
            if not system.noise <= _MOST_CHOSEN_NOISE:
                return math.inf
            predictions, _, _, unsure = system.leave_one_out()
            if unsure.all():
                return math.inf
            total += _absolute_errors(patch, predictions, sites.ranges)[:scored].sum()
        return total

    return error


def _local_error(sites: Sites, k: int) -> Callable[[Form], float]:
    count = min(len(sites), _MOST_SCORED, max(50, 10**9 // k**3))
    which = np.random.default_rng(0).choice(len(sites), count, replace=False)

    def error(form: Form) -> float:
        predictions, noises = LocalInterpolant(form, sites, k).leave_one_out(which)
        if not noises.max() <= _MOST_CHOSEN_NOISE:
            return math.inf
        return float(_absolute_errors(sites[which], predictions, sites.ranges).sum())

    return error


def _absolute_errors(sites: Sites, predictions: FloatArray, ranges: FloatArray) -> FloatArray:
    """Squares would let the few sites at the edge, which the others must extrapolate to, decide alone."""
    weights = sites.slacks.min() / sites.slacks if sites.slacks.all() else 1.0
    return weights * np.abs((predictions - sites.values) / ranges).sum(axis=1)
