"""Choose an interpolant's epsilon and smoothing by leave-one-out."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin.learn.ladder import climb_down
from nearkin.learn.rbf.interpolation import NUGGETS, Form, GlobalSystem, LocalInterpolant
from nearkin.learn.rbf.sites import Sites
from nearkin.search.threads import blocks

# A chosen setting must leave rounding errors far below the level at which a system is regularised.
_MOST_CHOSEN_NOISE = 1e-10
_MOST_WHOLE, _PATCHES, _PATCH_SITES = 1200, 4, 500
_MOST_SCORED = 2000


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


def leave_rows_out(
    sites: Sites, form: Form, k: int | None, values: FloatArray, groups: IntArray, shares: FloatArray
) -> tuple[FloatArray, BoolArray]:
    """Each row's value as the other rows predict it, and where only a refit can tell.

    ``groups`` gives each row's site, and ``shares`` its share in that site.
    """
    if k is None:
        apart, leverages, unsure = GlobalSystem(sites, form).leave_one_out()
        if unsure.all():  # Singular to working precision, though the values are too smooth to show it.
            apart, leverages, unsure = GlobalSystem(sites, form, NUGGETS[2:]).leave_one_out()
    else:
        model, every = LocalInterpolant(form, sites, k), np.arange(len(sites))
        parts = blocks(len(sites), 2**20 // k) if len(sites) > 1 else []
        apart = np.concatenate([model.leave_one_out(every[part])[0] for part in parts] or [sites.values])
        leverages, unsure = np.ones(len(sites)), (np.bincount(groups) > 1) & (form.smoothing > 0)
    # A row that shares its site is one more term of a least-squares fit, with its share of the site's leverage.
    fitted, alone = apart + leverages[:, None] * (sites.values - apart), np.bincount(groups)[groups] == 1
    slack = 1 - shares * leverages[groups]
    shared = values - (values - fitted[groups]) / np.maximum(slack, 1e-6)[:, None]
    return np.where(alone[:, None], apart[groups], shared), unsure[groups] | (~alone & (slack < 1e-6))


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
            predictions, _, unsure = system.leave_one_out()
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
