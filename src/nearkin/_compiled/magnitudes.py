"""Tell quickly whether numbers are of an ordinary size."""

from nearkin._arrays import FloatArray
from nearkin._compiled.jit import compiled


@compiled()
def count_wild(values: FloatArray, bound: float) -> int:
    """How many values of a flat array are neither zero nor between 1 / bound and bound in size. NaN is wild."""
    wild, least = 0, 1 / bound
    for i in range(len(values)):
        size = abs(values[i])
        wild += (size != 0) & (not (size >= least) & (size <= bound))
    return wild
