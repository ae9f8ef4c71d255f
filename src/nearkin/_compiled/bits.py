"""Screen yes/no vectors by counting bits."""

from nearkin._arrays import IntArray
from nearkin._compiled.candidates import Candidates, offer, settle
from nearkin._compiled.jit import compiled
from nearkin._compiled.simd import count_bits, element

_CACHED_WORDS = 4096


@compiled()
def scan_bits(
    jaccard: bool, words: IntArray, sizes: IntArray, offset: int, queries: IntArray, found: Candidates
) -> None:
    """Offer rows by their number of differing bits or, for Jaccard, by its ratio to the size of the union."""
    count, width = words.shape
    step = max(1, _CACHED_WORDS // width)
    for first in range(0, count, step):
        for q in range(len(queries)):
            limit, size = found.limits[q], 0
            for j in range(width):
                size += count_bits(queries[q, j])
            for row in range(first, min(first + step, count)):
                differing = 0
                for j in range(width):
                    differing += count_bits(element(words, row * width + j) ^ element(queries, q * width + j))
                union = max(1, (size + element(sizes, row) + differing) >> 1) if jaccard else 1
                if differing <= limit * union:
                    limit = offer(found, q, differing / union, offset + row)
    for q in range(len(queries)):
        settle(found, q)
