"""Fit a variogram by restricted maximum likelihood, which needs no bins and allows for the trend's own error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize

from nearkin._arrays import FloatArray, IntArray
from nearkin.linear.monomials import count_terms
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.interpolation import GlobalSystem
from nearkin.rbf.kriging_system import LocalSystems
from nearkin.rbf.rows import sort_rows
from nearkin.rbf.sites import Survey
from nearkin.rbf.units import spacings
from nearkin.rbf.variogram import Variogram
from nearkin.search.threads import serial_blas

_MOST_WHOLE, _MOST_SCORED, _NEIGHBORS = 250, 1_000, 16
_LEFT_OUT_WEIGHT = 0.5  # Leaving one out meets each pair of neighbours twice.
_NOISE_RATIOS = (1e-8, 1e4)  # The limits of nugget / partial sill. The lower keeps every system well conditioned.
_LONGEST_RANGE = 10.0  # Times the survey's size. Beyond it, only the slope of the variogram can be known.
_GREATEST_ANISOTROPY = 20.0  # Beyond that of the survey's own shape.
_FEWEST_FOR_ANISOTROPY = 30
_SILL_PRIOR = math.log(2)


@dataclass(frozen=True)
class Given:
    """What the user says of the variogram. ``None`` is to be fitted, and the best of the ``models`` chosen."""

    models: Sequence[str]
    nugget: float | None
    partial_sill: float | None
    range: float | None
    smoothness: float
    anisotropy: tuple[float, ...] | None
    on_globe: bool


class _Trial(NamedTuple):
    deviance: float
    variogram: Variogram
    # Logarithms of the range over the survey's size and of nugget / partial sill, then the anisotropy's coordinates.
    position: FloatArray


def fit_variogram(survey: Survey, covariates: FloatArray, degree: int, given: Given) -> Variogram:
    """The likeliest variogram. Anisotropy is kept only if it passes Schwarz's criterion."""
    known = Variogram(
        given.models[0], given.nugget or 0.0, given.partial_sill or 0.0, given.range or survey.sites.extent,
        given.smoothness, given.anisotropy or (), given.on_globe,
    )  # fmt: skip
    is_whole = len(given.models) == 1 and None not in (given.nugget, given.partial_sill, given.range, given.anisotropy)
    if is_whole or not np.ptp(survey.rows.values):
        return known
    with serial_blas():
        search = _Search(Likelihood(_without_copies(survey, covariates), covariates, degree), given, known)
        best = search.among_models(search.scan(np.zeros(0)))
        spreads, terms = search.likelihood.spreads, search.likelihood.count
        if given.anisotropy is None and len(spreads) in (2, 3) and spreads.all() and terms >= _FEWEST_FOR_ANISOTROPY:
            turned = search.with_anisotropy(best)
            if turned.deviance < best.deviance - len(spreads) * math.log(terms):
                best = search.among_models(turned)
    if given.nugget or given.partial_sill:
        return best.variogram
    # Akaike's final prediction error: a variogram fitted to few sites suits them better than it will new ones.
    fitted = 1 + len(search.free) + len(best.position[2:])
    return best.variogram.times((terms + fitted) / max(terms - fitted, 1))


class Likelihood:
    """Exact for a small survey. For a large one it joins that of a sample, which shows the long distances, to that of
    more sites as their neighbours predict them, which shows the short ones. Repeats at a site show the nugget.
    """

    def __init__(self, survey: Survey, covariates: FloatArray, degree: int) -> None:
        sites, self._degree = survey.sites, degree
        terms = count_terms(sites.points.shape[1], degree) + covariates.shape[1]
        order, whole = np.random.default_rng(0).permutation(len(sites)), _MOST_WHOLE + 2 * terms
        self._sample, self._covariates = sites[order[:whole]], covariates
        self._within = float(np.square(survey.rows.values - sites.values[survey.groups]).sum())
        self._repeats = len(survey.rows) - len(sites)
        self.spreads = mean_and_spread(self._sample.points, np.ones(len(self._sample)))[1]
        self.count = float(len(self._sample))
        self._neighbors: IntArray | None = None
        if len(sites) > whole:
            scored = order[-_MOST_SCORED:]
            distances, neighbors = sites.nearest_others(scored, _NEIGHBORS + 2 * terms)
            involved, numbers = np.unique(np.column_stack([scored, neighbors]), return_inverse=True)
            self._involved, self._scored, self._neighbors = sites[involved], numbers[:, 0], numbers[:, 1:].copy()
            self.count += _LEFT_OUT_WEIGHT * len(scored)
            gaps = distances[:, 0]
        else:
            gaps = spacings(self._offsets(self._sample.points), 1) * self._sample.extent
        self.spacing = float(np.median(gaps[gaps > 0])) if gaps.any() else self._sample.extent

    def size(self, variogram: Variogram) -> float:
        """About the survey's width, in the coordinates that this variogram stretches."""
        offsets = variogram.stretched(self._offsets(self._sample.points), np.zeros(len(self.spreads)))
        return 2 * float(np.linalg.norm(offsets.std(axis=0))) * self._sample.extent or 1.0

    def variance(self, variogram: Variogram) -> float:
        """Of what a least-squares trend leaves of the sample."""
        form = replace(variogram, nugget=1.0, partial_sill=0.0).form(self._degree)
        system = GlobalSystem(self._sample, form, (0.0,), self._covariates[self._sample.ids])
        _, squares, count = system.restricted_likelihood()
        return max((squares * form.smoothing + self._within) / max(count + self._repeats, 1), 1e-300)

    def terms(self, variogram: Variogram) -> tuple[float, float, float]:
        """A log determinant, a sum of squares and a count: the deviance is log + squares / sill + count x log sill."""
        form, origin = variogram.form(self._degree), self._sample.points[0]
        sample = replace(self._sample, points=variogram.stretched(self._sample.points, origin))
        log, squares, count = GlobalSystem(sample, form, (1e-12,), self._covariates[sample.ids]).restricted_likelihood()
        total = np.array([log, squares, count])
        if self._neighbors is not None:
            sites = replace(self._involved, points=variogram.stretched(self._involved.points, origin))
            covariates, scored = self._covariates[sites.ids], self._scored
            queries = np.hstack([sites.points[scored], covariates[scored]])
            found = LocalSystems(sites, form, covariates).solve(queries, self._neighbors)
            variances = found.variances + form.smoothing * sites.slacks[scored] + 1e-12
            errors = found.values - sites.values[scored, 0]
            total += _LEFT_OUT_WEIGHT * np.array([np.log(variances).sum(), errors @ (errors / variances), len(scored)])
        if form.smoothing:
            total += [self._repeats * math.log(form.smoothing), self._within / form.smoothing, self._repeats]
        return float(total[0]), float(total[1]), float(total[2])

    def _offsets(self, points: FloatArray) -> FloatArray:
        return (points - self._sample.points[0]) / self._sample.extent


class _Search:
    """Nelder and Mead's simplex over what is not given. The sill has a closed form, so it is no coordinate."""

    def __init__(self, likelihood: Likelihood, given: Given, known: Variogram) -> None:
        self.likelihood, self._given, self._known = likelihood, given, known
        shortest = min(likelihood.spacing / likelihood.size(replace(known, anisotropy=())), 1.0)
        self._limits = np.log([(shortest, _LONGEST_RANGE), _NOISE_RATIOS])
        self._variance = likelihood.variance(known)
        fixed_ratio = given.nugget == 0 or None not in (given.nugget, given.partial_sill)
        self.free = [axis for axis, fixed in enumerate([given.range is not None, fixed_ratio]) if not fixed]

    def scan(self, shape: FloatArray, model: str | None = None) -> _Trial:
        """The best of a few ranges, since the likelihood can have a peak at each scale of the field."""
        logs = np.linspace(self._limits[0, 0], 0, 8)[1:] if 0 in self.free else [0.0]
        trials = [self._try(model or self._known.model, np.array([log, -2.0, *shape])) for log in logs]
        return min(trials, key=lambda trial: trial.deviance)

    def among_models(self, start: _Trial) -> _Trial:
        """Each model starts where the one before it ended. Their ranges mean much the same."""
        trials = [start]
        for model in self._given.models:
            trials.append(self._descend(model, trials[-1].position, self.free))
        return min(trials[1:], key=lambda trial: trial.deviance)

    def with_anisotropy(self, start: _Trial) -> _Trial:
        """From no anisotropy, or if that is better, from one that gives the survey equal sides."""
        model, (along, across, *third) = start.variogram.model, np.log(self.likelihood.spreads)
        equal = np.array([along - across, 0.0, *(max(along, across) - each for each in third)])
        scanned, reach = self.scan(equal, model), math.log(_GREATEST_ANISOTROPY) + np.abs(equal)
        self._limits = np.vstack([self._limits[:2], np.column_stack([-reach, reach])])
        position = scanned.position if scanned.deviance < start.deviance else np.append(start.position, 0 * equal)
        return self._descend(model, position, [*self.free, *range(2, len(position))])

    def _descend(self, model: str, start: FloatArray, free: list[int]) -> _Trial:
        def at(moved: FloatArray) -> _Trial:
            position, (low, high) = start.copy(), self._limits[free].T
            position[free] = np.clip(moved, low, high)
            trial = self._try(model, position)
            # A simplex that is clipped to a limit goes flat there, so it is pushed back instead.
            return trial._replace(deviance=trial.deviance + float(np.square(moved - position[free]).sum()))

        if not free:
            return at(start[free])
        steps = np.where(np.array(free) == 1, 1.5, 0.5)
        simplex = start[free] - np.vstack([np.zeros(len(free)), np.diag(steps)])
        options = {"initial_simplex": simplex, "xatol": 0.2, "fatol": 0.05, "maxfev": 60 * len(free)}
        return at(
            optimize.minimize(lambda moved: at(moved).deviance, start[free], method="Nelder-Mead", options=options).x
        )

    def _try(self, model: str, position: FloatArray) -> _Trial:
        given, variogram = self._given, replace(self._known, model=model)
        if len(position) > 2:
            # The first two coordinates are log ratio x (cos, sin) of twice the angle, which is smooth at a ratio of 1.
            cosine, sine, *third = position[2:].tolist()
            ratio, angle = math.exp(math.hypot(cosine, sine)), math.degrees(math.atan2(sine, cosine)) / 2 % 180
            variogram = replace(variogram, anisotropy=(ratio, angle, *map(math.exp, third)))
        variogram = replace(variogram, range=given.range or math.exp(position[0]) * self.likelihood.size(variogram))
        if 1 in self.free:
            noise = math.exp(position[1])
            sill = given.nugget / noise if given.nugget else 1.0 if given.partial_sill is None else given.partial_sill
            variogram = replace(variogram, nugget=given.nugget or (noise * sill or 1.0), partial_sill=sill)
        elif given.partial_sill is None:
            variogram = replace(variogram, partial_sill=1.0)
        log, squares, count = self.likelihood.terms(variogram)
        if variogram.scale and not (given.nugget or given.partial_sill):
            variogram = variogram.times(max(squares / max(count, 1), 1e-300) / variogram.scale)
        scale = variogram.scale or 1.0
        deviance = log + squares / scale + count * math.log(scale)
        if given.range is None and given.partial_sill is None:
            # Range and sill can grow together at almost no cost in likelihood. Of such variograms, prefer the one
            # whose sill is near the data's variance: a half-normal prior on the logarithm of their ratio.
            deviance += (math.log(max((variogram.nugget + scale) / self._variance, 1)) / _SILL_PRIOR) ** 2
        return _Trial(deviance if math.isfinite(deviance) else 1e300, variogram, position)


def _without_copies(survey: Survey, covariates: FloatArray) -> Survey:
    """A row stored twice is no second measurement, and would argue for a nugget of 0."""
    if survey.alone.all():
        return survey
    order, firsts = sort_rows(np.column_stack([survey.groups, survey.rows.values]))
    rows = survey.rows[order[firsts]]
    return Survey.of(rows, np.ones(len(rows)), covariates[rows.ids])
