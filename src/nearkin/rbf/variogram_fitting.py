"""Fit a variogram by restricted maximum likelihood, and hold it near the semivariances of the pairs of sites."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import optimize
from scipy.spatial.distance import pdist

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin.linear.monomials import count_terms
from nearkin.linear.solver import mean_and_spread
from nearkin.rbf.interpolation import GlobalSystem
from nearkin.rbf.kriging_system import LocalSystems, trend_residuals
from nearkin.rbf.sites import Survey
from nearkin.rbf.units import spacings
from nearkin.rbf.variogram import Variogram, centre_on_globe
from nearkin.search.threads import serial_blas

# The likelihood is exact for a sample of this many sites.
_SAMPLED_SITES = 250
# In a larger survey, up to this many sites are also each predicted from this many neighbours.
_PREDICTED_SITES = 1_000
_NEIGHBORS = 16
# Predicting each site from the others meets each pair of neighbours twice.
_PREDICTED_WEIGHT = 0.5

# The limits of nugget / partial sill. The lower keeps every system well conditioned.
_NOISE_RATIOS = (1e-8, 1e4)
# The longest range, in widths of the survey. Beyond it, only the slope of the variogram can be known.
_LONGEST_RANGE = 10.0
# The greatest ratio of ranges, beyond that of the survey's own sides.
_GREATEST_ANISOTROPY = 20.0
_FEWEST_SITES_FOR_ANISOTROPY = 30

# This is the standard deviation of a prior on log(the variogram's mean over pairs of sites / the data's variance).
_PAIRS_TOLERANCE = 0.15
_PAIRED_SITES = 100
# This is the same for log(sill / the data's variance). `_penalty` applies both priors, and only to ratios above 1.
_SILL_TOLERANCE = math.log(2)

# The search's coordinates are the logarithms of range / the survey's width and of nugget / partial sill. Any further
# ones describe the anisotropy.
_RANGE, _NOISE, _ANISOTROPY = 0, 1, 2


@dataclass(frozen=True)
class Given:
    """What the user says of the variogram. ``None`` is to be fitted, and the best of the ``models`` is to be chosen."""

    models: Sequence[str]
    nugget: float | None
    partial_sill: float | None
    range: float | None
    smoothness: float
    anisotropy: tuple[float, ...] | None
    on_globe: bool

    @property
    def has_all_numbers(self) -> bool:
        return None not in (self.nugget, self.partial_sill, self.range)

    @property
    def is_complete(self) -> bool:
        return self.has_all_numbers and len(self.models) == 1 and self.anisotropy is not None

    @property
    def has_any_number(self) -> bool:
        return (self.nugget, self.partial_sill, self.range) != (None, None, None)

    @property
    def fixes_the_variance(self) -> bool:
        """Whether the size of the variogram is given. A nugget of 0 leaves it open."""
        return bool(self.nugget or self.partial_sill)

    def variogram(self, points: FloatArray) -> Variogram:
        """The variogram of what is given, with placeholders for the rest."""
        return Variogram(
            self.models[0],
            self.nugget or 0.0,
            self.partial_sill or 0.0,
            self.range or float(np.ptp(points / 2, axis=0).max()) or 1.0,
            self.smoothness,
            self.anisotropy or (),
            self.on_globe,
            centre_on_globe(points) if self.on_globe else (0.0, 0.0),
        )


class _Trial(NamedTuple):
    """A variogram, its place in the search's coordinates, and its deviance: -2 x its log likelihood, with penalties."""

    deviance: float
    variogram: Variogram
    position: FloatArray


def fit_variogram(survey: Survey, covariates: FloatArray, degree: int, given: Given) -> Variogram:
    """The likeliest variogram. Anisotropy is kept only if it passes Schwarz's criterion."""
    known = given.variogram(survey.sites.points)
    if not np.ptp(survey.rows.values):
        return known
    with serial_blas():
        likelihood = Likelihood(survey, covariates, degree)
        search = _Search(likelihood, given, known)
        best = search.among_models(search.scan_ranges(known.model, np.zeros(0)))
        spreads = likelihood.spreads(known)
        has_directions = len(spreads) in (2, 3) and spreads.all()
        if given.anisotropy is None and has_directions and likelihood.count >= _FEWEST_SITES_FOR_ANISOTROPY:
            anisotropic = search.with_anisotropy(best, spreads)
            if anisotropic.deviance < best.deviance - len(spreads) * math.log(likelihood.count):
                best = search.among_models(anisotropic)
    if given.fixes_the_variance:
        return best.variogram
    # This is Akaike's final prediction error: a variogram fitted to few sites suits them better than it will new ones.
    parameters = 1 + len(search.free) + len(best.position[_ANISOTROPY:])
    return best.variogram.times((likelihood.count + parameters) / max(likelihood.count - parameters, 1))


class Likelihood:
    """The restricted likelihood of a variogram, which is exact for a small survey.

    For a large one it joins that of a sample, which shows the long distances, to that of more sites as their neighbours
    predict them, which shows the short ones. Repeated measurements at a site show the nugget.
    """

    def __init__(self, survey: Survey, covariates: FloatArray, degree: int) -> None:
        sites = survey.sites
        self._covariates, self._degree = covariates, degree
        trend_terms = count_terms(sites.points.shape[1], degree) + covariates.shape[1]
        order = np.random.default_rng(0).permutation(len(sites))
        sample = self._sample = sites[order[: _SAMPLED_SITES + 2 * trend_terms]]
        # These coordinates are of about unit size, so their squares cannot overflow.
        self._offsets = (sample.points - sample.points[0]) / sample.extent
        residuals = trend_residuals(sample, covariates[sample.ids], degree)

        self._repeats = len(survey.rows) - len(sites)
        self._squares_within_sites = float(np.square(survey.rows.values - sites.values[survey.site_of_row]).sum())
        degrees_of_freedom = max(len(sample) - 1 - trend_terms + self._repeats, 1)
        squares = residuals @ (residuals / sample.noise_factors) + self._squares_within_sites
        # The variance of the measurements about a least-squares trend.
        self.variance = max(float(squares) / degrees_of_freedom, 1e-300)

        # The number of sites that the likelihood is worth.
        self.count = float(len(sample))
        self._neighbors: IntArray | None = None
        if len(sites) > len(sample):
            predicted = order[-_PREDICTED_SITES:]
            distances, neighbors = sites.nearest_others(predicted, _NEIGHBORS + 2 * trend_terms)
            involved, positions = np.unique(np.column_stack([predicted, neighbors]), return_inverse=True)
            self._involved, self._predicted, self._neighbors = sites[involved], positions[:, 0], positions[:, 1:].copy()
            self.count += _PREDICTED_WEIGHT * len(predicted)
            gaps = distances[:, 0]
        else:
            gaps = spacings(self._offsets, 1) * sample.extent
        # The typical distance from a site to the nearest other.
        self.spacing = float(np.median(gaps[gaps > 0])) if gaps.any() else sample.extent

    def spreads(self, variogram: Variogram) -> FloatArray:
        """The sites' standard deviation along each axis that an anisotropy can stretch."""
        offsets = self._offsets
        if variogram.on_globe:
            # North and east are the same directions everywhere only in a region that is small beside the Earth.
            if self._sample.extent > EARTH_RADIUS_KM / 3:
                return np.zeros(0)
            offsets = offsets @ variogram.compass[:, :2]
        return mean_and_spread(offsets, np.ones(len(offsets)))[1]

    def width(self, variogram: Variogram) -> float:
        """About the survey's width, in the coordinates that this variogram stretches."""
        return 2 * float(np.linalg.norm(self._stretched_offsets(variogram).std(axis=0))) * self._sample.extent or 1.0

    def terms(self, variogram: Variogram) -> tuple[float, float, float]:
        """A log determinant, a sum of squares and a count. The deviance is log + squares / sill + count x log(sill)."""
        settings, origin = variogram.settings(self._degree), self._sample.points[0]
        sample = replace(self._sample, points=variogram.stretched(self._sample.points, origin))
        system = GlobalSystem(sample, settings, (1e-12,), self._covariates[sample.ids])
        log_determinant, squares, degrees_of_freedom = system.restricted_likelihood()
        count = float(degrees_of_freedom)
        if self._neighbors is not None:
            sites = replace(self._involved, points=variogram.stretched(self._involved.points, origin))
            covariates, predicted = self._covariates[sites.ids], self._predicted
            queries = np.hstack([sites.points[predicted], covariates[predicted]])
            found = LocalSystems(sites, settings, covariates).solve(queries, self._neighbors)
            variances = found.variances + settings.smoothing * sites.noise_factors[predicted] + 1e-12
            errors = found.values - sites.values[predicted, 0]
            log_determinant += _PREDICTED_WEIGHT * float(np.log(variances).sum())
            squares += _PREDICTED_WEIGHT * float(errors @ (errors / variances))
            count += _PREDICTED_WEIGHT * len(predicted)
        if settings.smoothing:
            log_determinant += self._repeats * math.log(settings.smoothing)
            squares += self._squares_within_sites / settings.smoothing
            count += self._repeats
        return log_determinant, squares, count

    def mean_over_pairs(self, variogram: Variogram) -> float:
        """The mean of the curve at the distances between sites. The pairs' own mean semivariance is ``variance``."""
        distances = pdist(self._stretched_offsets(variogram)[:_PAIRED_SITES]) * self._sample.extent
        return float(variogram(variogram.lags(distances)).mean()) if len(distances) else self.variance

    def _stretched_offsets(self, variogram: Variogram) -> FloatArray:
        return variogram.stretched(self._offsets, np.zeros(self._offsets.shape[1]))


class _Search:
    """Nelder and Mead's simplex over what is not given. The best sill has a closed form, so it is no coordinate."""

    def __init__(self, likelihood: Likelihood, given: Given, known: Variogram) -> None:
        self._likelihood, self._given, self._known = likelihood, given, known
        shortest_range = min(likelihood.spacing / likelihood.width(replace(known, anisotropy=())), 1.0)
        self._limits = np.log([(shortest_range, _LONGEST_RANGE), _NOISE_RATIOS])
        self.free = []
        if given.range is None:
            self.free.append(_RANGE)
        if given.nugget != 0 and None in (given.nugget, given.partial_sill):
            self.free.append(_NOISE)

    def scan_ranges(self, model: str, anisotropy: FloatArray) -> _Trial:
        """The best of a few ranges, since the likelihood can have a peak at each scale of the field."""
        log_ranges = np.linspace(self._limits[_RANGE, 0], 0, 8)[1:] if _RANGE in self.free else [0.0]
        trials = [self._try(model, np.array([log_range, -2.0, *anisotropy])) for log_range in log_ranges]
        return min(trials, key=lambda trial: trial.deviance)

    def among_models(self, start: _Trial) -> _Trial:
        """The best of the models. Their ranges mean much the same, so each starts where the one before it ended."""
        trials, position = [], start.position
        for model in self._given.models:
            trials.append(self._descend(model, position, self.free))
            position = trials[-1].position
        return min(trials, key=lambda trial: trial.deviance)

    def with_anisotropy(self, start: _Trial, spreads: FloatArray) -> _Trial:
        """Search from no anisotropy or, if that is better, from one that gives the survey equal sides."""
        model = start.variogram.model
        first, second, *third = np.log(spreads)
        equal_sides = np.array([first - second, 0.0, *(max(first, second) - each for each in third)])
        limits = math.log(_GREATEST_ANISOTROPY) + np.abs(equal_sides)
        self._limits = np.vstack([self._limits[:_ANISOTROPY], np.column_stack([-limits, limits])])
        scanned = self.scan_ranges(model, equal_sides)
        position = scanned.position
        if start.deviance <= scanned.deviance:
            position = np.append(start.position, np.zeros(len(equal_sides)))
        return self._descend(model, position, [*self.free, *range(_ANISOTROPY, len(position))])

    def _descend(self, model: str, start: FloatArray, free: list[int]) -> _Trial:
        low, high = self._limits[free].T

        def trial_at(coordinates: FloatArray) -> _Trial:
            position = start.copy()
            position[free] = np.clip(coordinates, low, high)
            trial = self._try(model, position)
            # A simplex that is merely clipped to a limit goes flat there, so it is pushed back as well.
            return trial._replace(deviance=trial.deviance + float(np.square(coordinates - position[free]).sum()))

        if not free:
            return trial_at(start[free])
        steps = np.where(np.array(free) == _NOISE, 1.5, 0.5)
        simplex = start[free] - np.vstack([np.zeros(len(free)), np.diag(steps)])
        options = {"initial_simplex": simplex, "xatol": 0.2, "fatol": 0.05, "maxfev": 60 * len(free)}
        result = optimize.minimize(lambda at: trial_at(at).deviance, start[free], method="Nelder-Mead", options=options)
        return trial_at(result.x)

    def _try(self, model: str, position: FloatArray) -> _Trial:
        given, likelihood = self._given, self._likelihood
        variogram = self._variogram_at(model, position)
        log_determinant, squares, count = likelihood.terms(variogram)
        if variogram.scale and not given.fixes_the_variance:
            best_sill = max(squares / max(count, 1), 1e-300)
            variogram = variogram.times(best_sill / variogram.scale)
        sill = variogram.scale or 1.0
        deviance = log_determinant + squares / sill + count * math.log(sill)
        if given.range is None and given.partial_sill is None:
            # Range and sill can grow together at almost no cost in likelihood. Of such variograms, prefer one that does
            # not rise above the pairs, and whose sill is not far above the data's variance.
            deviance += _penalty(likelihood.mean_over_pairs(variogram) / likelihood.variance, _PAIRS_TOLERANCE)
            deviance += _penalty((variogram.nugget + sill) / likelihood.variance, _SILL_TOLERANCE)
        return _Trial(deviance if math.isfinite(deviance) else 1e300, variogram, position)

    def _variogram_at(self, model: str, position: FloatArray) -> Variogram:
        """Where the size of the variogram is not given, its partial sill is 1 here."""
        given, variogram = self._given, replace(self._known, model=model)
        if len(position) > _ANISOTROPY:
            # Two coordinates are log(ratio) x the cosine and sine of twice the angle, which are smooth at a ratio of 1.
            cosine, sine, *log_third_ratio = position[_ANISOTROPY:].tolist()
            ratio = math.exp(math.hypot(cosine, sine))
            angle = math.degrees(math.atan2(sine, cosine)) / 2 % 180
            variogram = replace(variogram, anisotropy=(ratio, angle, *map(math.exp, log_third_ratio)))
        if given.range is None:
            variogram = replace(variogram, range=math.exp(position[_RANGE]) * self._likelihood.width(variogram))
        sill = 1.0 if given.partial_sill is None else given.partial_sill
        if _NOISE not in self.free:
            return replace(variogram, partial_sill=sill)
        noise_ratio = math.exp(position[_NOISE])
        if given.nugget:
            return replace(variogram, partial_sill=given.nugget / noise_ratio)
        nugget = noise_ratio * sill or 1.0  # With a given partial sill of 0, the nugget is 1 until it is scaled.
        return replace(variogram, nugget=nugget, partial_sill=sill)


def _penalty(ratio: float, tolerance: float) -> float:
    """The deviance of a half-normal prior on the logarithm of a ratio, which costs nothing up to 1."""
    return (math.log(max(ratio, 1.0)) / tolerance) ** 2
