"""Tell quickly whether numbers are of an ordinary size."""

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled


@compiled()
def count_wild(values: FloatArray, bound: float) -> int:
    """How many values of a flat array are neither zero nor between 1 / bound and bound in size. NaN is wild."""
    wild, least = 0, 1 / bound
    for i in range(len(values)):
        size = abs(values[i])
        wild += (size != 0) & (not (size >= least) & (size <= bound))
    return wild


@compiled()
def largest_bits(words: IntArray, mask: int) -> int:
    """The greatest of some signed words under a mask. Floats' sizes are in the order of their bits, with NaN last."""
    largest = words.dtype.type(0)
    for i in range(len(words)):
        largest = max(largest, words.dtype.type(words[i] & mask))
    return int(largest)
