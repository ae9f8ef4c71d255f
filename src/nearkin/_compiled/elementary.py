"""exp and log that vectorise. The C library's take one value at a time, at several times the cost."""

import math

import numpy as np

from nearkin._compiled.jit import subroutine

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in the low bits.
_EXP_SERIES = tuple(1 / math.factorial(power) for power in range(13, -1, -1))
_ATANH_SERIES = tuple(2 / power for power in range(19, 0, -2))
_ROOT_HALF_BITS, _ROUNDER_BITS = np.array([math.sqrt(0.5), ROUNDER]).view(np.int64).tolist()
_VANISHING = 345.0  # Beyond it, products of two values would be subnormal and slow.


@subroutine(inline=True, reorder_sums=True)
def _polynomial(coefficients: tuple[float, ...], x: float) -> float:
    """Horner's rule on the odd and even powers side by side. Only here may sums be fused or reordered."""
    odd, even = coefficients[0], coefficients[1]
    for position in range(2, len(coefficients), 2):
        odd, even = odd * (x * x) + coefficients[position], even * (x * x) + coefficients[position + 1]
    return odd * x + even


@subroutine(inline=True)
def exp_of_minus(x: float) -> float:
    rounded = ROUNDER - x * (1 / math.log(2))
    twos = rounded - ROUNDER
    series = _polynomial(_EXP_SERIES, (-x - twos * _LN2_HIGH) - twos * _LN2_LOW)
    power = np.int64((np.float64(rounded).view(np.int64) + 1023) << 52).view(np.float64)
    return series * power if x < _VANISHING else 0.0


@subroutine(inline=True)
def quick_log(x: float) -> float:
    """For x > 0; finite at 0."""
    bits = np.float64(x).view(np.int64)
    twos = (bits - _ROOT_HALF_BITS) >> 52
    fraction = np.int64(bits - (twos << 52)).view(np.float64)
    ratio = (fraction - 1) / (fraction + 1)
    series = _polynomial(_ATANH_SERIES, ratio * ratio)
    return (np.int64(twos + _ROUNDER_BITS).view(np.float64) - ROUNDER) * math.log(2) + series * ratio
