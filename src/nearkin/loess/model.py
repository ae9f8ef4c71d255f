"""LOESS on one snapshot of the rows: robust passes, and the statistics behind standard errors, by R's rules.

L is the matrix that maps the targets to the fitted values, and M = (I - L)(I - L)'.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import norm

from nearkin._arrays import FloatArray, IntArray
from nearkin.loess.local_polynomial import LocalFit, Want
from nearkin.loess.smoother import Smoother
from nearkin.loess.surface import Surface
from nearkin.search.threads import blocks


def residual_bound(residuals: FloatArray, targets: FloatArray) -> float:
    """The size from which a residual gets no robustness weight: six times the median size."""
    sizes = np.abs(residuals)
    median, mean = float(np.median(sizes)), float(sizes.mean())
    typical = float(np.median(np.abs(targets[:: 1 + len(targets) // 1000])))
    # Where most rows are fitted exactly the median says nothing of the others, and passes would swing to and fro.
    mostly_exact = median <= 1e-7 * mean and median <= 1e-10 * typical
    return 6 * max(mean if mostly_exact else median, 1e-14 * typical, 1e-300)


def bisquare_weights(residuals: FloatArray, bound: float) -> FloatArray:
    """Cleveland's robustness weights, (1 - (residual / bound)²)², with R's cut-offs near 0 and 1."""
    shares = np.minimum(np.abs(residuals), bound) / bound
    return np.where(shares <= 0.001, 1.0, np.where(shares > 0.999, 0.0, (1 - shares**2) ** 2))


# Up to this many rows, tr M² comes from M itself.
DENSE_ROWS = 3000
# Beyond that, it is estimated from this many random vectors.
_PROBES = 7
# Where the fit has fewer effective parameters than this share of the rows, tr M² is tr M to about a thousandth.
_FEW_PARAMETERS = 0.005
_INFLUENCES_AT_ONCE = 500_000


@dataclass(frozen=True)
class Loess:
    """A LOESS fit and its statistics, each computed on first use. A ``tolerance`` asks for an interpolated surface."""

    smoother: Smoother
    passes: int = 0
    tolerance: float | None = None

    def evaluate(self, queries: FloatArray, want: Want = Want.VALUES) -> list[LocalFit]:
        """One fit for all the outputs. With robust passes the weights differ by output, so each gets its own fit."""
        surfaces = [surface for surface, _ in self._robust] if self.passes else [self._plain]
        return [surface.evaluate(queries, want) for surface in surfaces]

    def predict(self, queries: FloatArray) -> FloatArray:
        return np.hstack([fit.values for fit in self.evaluate(queries)])

    def predict_with_error(self, queries: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Predictions and their standard errors, each of shape (queries, outputs)."""
        fits = self.evaluate(queries, Want.SPREAD)
        variances = np.column_stack([fit.variance_factors for fit in fits])
        return np.hstack([fit.values for fit in fits]), np.sqrt(variances) * self.residual_scale

    @property
    def robustness(self) -> FloatArray:
        """The robustness weights of the final fit, of shape (rows, outputs)."""
        if not self.passes:
            return np.ones_like(self.smoother.stored.targets)
        return np.column_stack([weights for _, weights in self._robust])

    @cached_property
    def trace(self) -> float:
        """The effective number of parameters, tr L."""
        return float(self._at_rows.leverages @ self._weights)

    @cached_property
    def residual_df(self) -> float:
        """The residual degrees of freedom, tr M. It is NaN where the fit passes through every row."""
        result = len(self._rows) - 2 * self.trace + float(self._at_rows.squared_influences.sum())
        return result if result > 1e-9 * len(self._rows) else math.nan

    @cached_property
    def residual_scale(self) -> FloatArray:
        """The estimated standard deviation of a row of unit weight, for each output."""
        if self.passes:
            targets = np.column_stack([self._pseudo_values(output) for output in range(len(self._robust))])
            residuals = targets[self._rows] - self._plain.refitted(targets).evaluate(self._points).values
        else:
            residuals = self.smoother.stored.targets[self._rows] - self._at_rows.values
        lengths = [norm(column * np.sqrt(self._weights), check_finite=False) for column in residuals.T]
        return np.array(lengths) / math.sqrt(self.residual_df)

    @cached_property
    def df(self) -> float:
        """(tr M)² / tr M²: the degrees of freedom of the t distribution that intervals use."""
        if math.isnan(self.residual_df):
            return math.nan
        if len(self._rows) <= DENSE_ROWS:
            return self.residual_df**2 / self._second_trace()
        if max(self.trace, self._at_rows.squared_influences.sum()) < _FEW_PARAMETERS * len(self._rows):
            return self.residual_df
        return self.residual_df**2 / self._estimate_second_trace()

    @cached_property
    def _plain(self) -> Smoother | Surface:
        """The fit without robustness weights."""
        return self.smoother if self.tolerance is None else Surface(self.smoother, self.tolerance)

    @cached_property
    def _rows(self) -> IntArray:
        """The rows that carry weight. The others say nothing about the noise."""
        if not len(rows := np.flatnonzero(self.smoother.store.column("weights"))):
            raise ValueError("Every stored row has zero weight, so there are no residuals. Add rows that have weight.")
        return rows

    @property
    def _points(self) -> FloatArray:
        return self.smoother.stored.points[self._rows]

    @property
    def _weights(self) -> FloatArray:
        return self.smoother.store.column("weights")[self._rows]

    @cached_property
    def _at_rows(self) -> LocalFit:
        """The plain fit at each stored row that has weight."""
        return self._plain.evaluate(self._points, Want.SPREAD)

    @cached_property
    def _robust(self) -> list[tuple[Smoother | Surface, FloatArray]]:
        """For each output, its final fit and the robustness weights in it."""
        points = self._points
        fits: list[tuple[Smoother | Surface, FloatArray]] = []
        for targets, fitted in zip(self.smoother.stored.targets.T, self._plain.evaluate(points).values.T, strict=True):
            for done in range(1, self.passes + 1):
                robustness, residuals = np.ones(len(targets)), targets[self._rows] - fitted
                robustness[self._rows] = bisquare_weights(residuals, residual_bound(residuals, targets[self._rows]))
                surface = self._plain.refitted(targets, robustness)
                if done < self.passes:
                    fitted = surface.evaluate(points).values[:, 0]
            fits.append((surface, robustness))
        return fits

    def _pseudo_values(self, output: int) -> FloatArray:
        """R's pseudo-values: the targets, with outliers shrunk towards the fit.

        An ordinary fit to them has the variance of the robust fit.
        """
        surface, robustness = self._robust[output]
        robustness = robustness[self._rows]
        values = self.smoother.stored.targets[:, output].copy()
        fitted = surface.evaluate(self._points).values[:, 0]
        residuals = values[self._rows] - fitted
        root_weights = np.sqrt(self._weights)
        bound = residual_bound(residuals * root_weights, values[self._rows] * root_weights)
        scaled_residuals = np.where(robustness > 0, residuals * root_weights, 0) / bound
        # This is the mean derivative of the bisquare's influence function.
        slope = np.mean(np.sqrt(robustness) * (1 - 5 * scaled_residuals**2))
        values[self._rows] = fitted + robustness * residuals / (slope if slope > 0 else 1.0)
        return values

    def _second_trace(self) -> float:
        """The exact tr M², from the dense matrix I - L."""
        rows, points = self._rows, self._points
        complement = np.eye(len(rows))
        places = np.zeros(len(self.smoother.stored.points), np.int64)
        places[rows] = np.arange(len(rows))
        for part in blocks(len(rows), _INFLUENCES_AT_ONCE // self.smoother.rows_per_query):
            fit = self.smoother.evaluate(points[part], Want.INFLUENCE)
            complement[part.start + fit.query_of_entry, places[fit.rows]] -= fit.influence
        return float(norm((complement @ complement.T).ravel()) ** 2)

    def _estimate_second_trace(self) -> float:
        """tr M is known, so only the small difference tr M(M - I) is estimated, by Hutchinson's method.

        A probe z has random signs on a sample of the rows. With v = (I - L)'z, z'M(M - I)z = |(I - L)v|² - |v|².
        """
        random, rows, stored = np.random.default_rng(0), self._rows, self.smoother.stored
        sampled = int(np.clip(_INFLUENCES_AT_ONCE // (4 * self.smoother.rows_per_query), 4, len(rows)))
        probes = np.zeros((len(stored.points), _PROBES))
        for probe in probes.T:
            chosen, signs = random.choice(rows, sampled, replace=False), random.choice([-1.0, 1.0], sampled)
            probe[chosen] = signs
            fit = self.smoother.evaluate(stored.points[chosen], Want.INFLUENCE)
            probe -= np.bincount(fit.rows, fit.influence * signs[fit.query_of_entry], len(probe))
        probe_residuals = probes[rows] - self._plain.refitted(probes).evaluate(self._points).values
        difference = (np.sum(probe_residuals**2) - np.sum(probes**2)) * len(rows) / (sampled * _PROBES)
        return max(self.residual_df + float(difference), self.residual_df**2 / len(rows))
