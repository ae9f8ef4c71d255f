"""The named kernels K(u), where u is a distance divided by a bandwidth."""

import math

from nearkin._compiled.jit import subroutine

UNIFORM, GAUSSIAN, TRICUBE, EPANECHNIKOV, TRIANGULAR, BIWEIGHT = range(6)
KERNEL_CODES = {
    "uniform": UNIFORM,
    "gaussian": GAUSSIAN,
    "tricube": TRICUBE,
    "epanechnikov": EPANECHNIKOV,
    "triangular": TRIANGULAR,
    "biweight": BIWEIGHT,
}


@subroutine(inline=True)
def kernel_value(kernel: int, u: float) -> float:
    """K(u) for u >= 0, scaled so that K(0) = 1. All but the Gaussian vanish beyond 1."""
    if kernel == GAUSSIAN:
        return math.exp(-0.5 * u * u)
    if u > 1.0:
        return 0.0
    if kernel == TRICUBE:
        rest = 1.0 - u * u * u
        return rest * rest * rest
    if kernel == EPANECHNIKOV:
        return 1.0 - u * u
    if kernel == TRIANGULAR:
        return 1.0 - u
    if kernel == BIWEIGHT:
        return (1.0 - u * u) * (1.0 - u * u)
    return 1.0
