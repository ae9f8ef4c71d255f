"""Cleveland's robustness weights, which let a second fit ignore the rows that the first found outlying."""

import numpy as np

from nearkin._arrays import FloatArray


def residual_bound(residuals: FloatArray, targets: FloatArray) -> float:
    """The size of residual that is given no weight: six times the median."""
    sizes = np.abs(residuals)
    median, mean = float(np.median(sizes)), float(sizes.mean())
    typical = float(np.median(np.abs(targets[:: 1 + len(targets) // 1000])))
    # Where most rows are fitted exactly the median says nothing of the others, and passes would swing to and fro.
    mostly_exact = median <= 1e-7 * mean and median <= 1e-10 * typical
    return 6 * max(mean if mostly_exact else median, 1e-14 * typical, 1e-300)


def bisquare_weights(residuals: FloatArray, bound: float) -> FloatArray:
    """(1 - (residual / bound)²)², with R's cut-offs near 0 and 1."""
    shares = np.minimum(np.abs(residuals), bound) / bound
    return np.where(shares <= 0.001, 1.0, np.where(shares > 0.999, 0.0, (1 - shares**2) ** 2))
