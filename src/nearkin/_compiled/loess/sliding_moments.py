"""Kernel-weighted moments of one sorted predictor, at a cost per query that does not grow with the neighbourhood.

On either side of a query a compact kernel is a polynomial in x, so its moments are combinations of plain power sums,
and those change by a few rows from one query to the next.
"""

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.kernels import TRICUBE, kernel_value
from nearkin._compiled.simd import load, multiply_add, store

# Columns of row values that are summed at once, one to a vector lane.
CHANNELS = 4
# The queries that share a centre for the power sums lie within this share of their least bandwidth from the first.
_TILE = 0.2


@compiled()
def nearest_widths(x: FloatArray, queries: FloatArray, size: int, low: int, widths: FloatArray) -> None:
    """The distance from each sorted query to its ``size``-th nearest x. No window starts before ``low``."""
    for query in range(len(queries)):
        at = queries[query]
        while low + size < len(x) and (at - x[low] > x[low + size] - at or x[low + size] <= at):
            low += 1
        widths[query] = max(at - x[low], x[low + size - 1] - at)


@compiled()
def first_beyond(x: FloatArray, queries: FloatArray, offsets: FloatArray, place: int, places: IntArray) -> None:
    """For each sorted query, the first row with ``x - query > offset``. The walk starts from ``place``."""
    for query in range(len(queries)):
        at, offset = queries[query], offsets[query]
        while place > 0 and x[place - 1] - at > offset:
            place -= 1
        while place < len(x) and x[place] - at <= offset:
            place += 1
        places[query] = place


@compiled()
def add_side_moments(
    x: FloatArray,
    channels: FloatArray,
    queries: FloatArray,
    widths: FloatArray,
    inner: IntArray,
    outer: IntArray,
    side: int,
    polynomial: FloatArray,
    sums: FloatArray,
    moments: FloatArray,
) -> None:
    """Add the sum of ``channels[i] * polynomial(side * u) * u**k`` to ``moments[k, query]``.

    Here u = (x[i] - query) / width. The rows are ``inner:outer`` if ``side`` is 1 and ``outer:inner`` if it is -1.
    ``sums`` is scratch space for two sets of power sums.
    """
    orders, count = len(moments), len(queries)
    powers = len(polynomial) + orders - 1
    shifted = powers * CHANNELS
    first, centre, unit, least, near, far = 0.0, 0.0, 0.0, 0.0, 0, 0
    # The window's far end only advances, and rows leave it only where their weight is near 1. So an outlier
    # leaves no rounding behind in the fits that do not reach it.
    for step in range(count):
        query = step if side > 0 else count - 1 - step
        at, width = queries[query], widths[query]
        if inner[query] == outer[query]:
            continue
        least = min(least, width)
        if not abs(at - first) < _TILE * least or (outer[query] - far) * side < 0 or (inner[query] - far) * side > 0:
            first, centre, unit, least = at, at + side * 0.5 * width, 1.0 / width, width
            near = far = inner[query]
            for k in range(shifted):
                sums[k] = 0.0
        for end in range(2):
            start, stop = (far, outer[query]) if end == 0 else (near, inner[query])
            sign = 1.0 if ((stop - start) * side > 0) == (end == 0) else -1.0
            for i in range(min(start, stop), max(start, stop)):
                term, t = load(channels, i * CHANNELS, CHANNELS) * sign, (x[i] - centre) * unit * side
                for k in range(0, shifted, CHANNELS):
                    store(sums, k, load(sums, k, CHANNELS) + term)
                    term = term * t
        near, far = inner[query], outer[query]

        # Pascal's triangle turns the sums of t**k into sums of (t + shift)**k.
        shift, ratio, scale = (centre - at) * unit * side, 1.0 / (unit * width), 1.0
        for k in range(0, shifted, CHANNELS):
            store(sums, shifted + k, load(sums, k, CHANNELS))
        for done in range(shifted, 2 * shifted, CHANNELS):
            before = load(sums, done, CHANNELS)
            store(sums, done, before * scale)
            scale *= ratio
            for k in range(done + CHANNELS, 2 * shifted, CHANNELS):
                value = load(sums, k, CHANNELS)
                store(sums, k, multiply_add(before, shift, value))
                before = value
        sign = 1.0
        for order in range(orders):
            place = (order * count + query) * CHANNELS
            moment = load(moments, place, CHANNELS)
            for k in range(len(polynomial)):
                if polynomial[k] != 0.0:
                    power = load(sums, shifted + (order + k) * CHANNELS, CHANNELS)
                    moment = multiply_add(power, sign * polynomial[k], moment)
            store(moments, place, moment)
            sign *= side


@compiled()
def fit_lines(
    x: FloatArray,
    channels: FloatArray,
    queries: FloatArray,
    widths: FloatArray,
    first: IntArray,
    last: IntArray,
    flat: float,
    end: float,
    least_spread: float,
    values: FloatArray,
) -> None:
    """LOWESS's lines row by row, for windows too lopsided for power sums. Channel 0 is robustness, and 2 is y.

    Where all weights vanish, robustness is given up first, and then the kernel.
    """
    for query in range(len(queries)):
        at, width = queries[query], widths[query]
        for attempt in range(4):
            total = centre = mean = squares = products = 0.0
            for i in range(first[query], last[query]):
                distance, weight = abs(x[i] - at), 1.0 if attempt % 2 else channels[i, 0]
                if attempt < 2 and distance > flat * width:
                    weight *= kernel_value(TRICUBE, distance / width) if distance <= end * width else 0.0
                if weight > 0.0:  # West's update, which loses nothing to cancellation.
                    share, step, rise = weight / (total + weight), x[i] - at - centre, channels[i, 2] - mean
                    squares, products = squares + total * share * step * step, products + total * share * step * rise
                    total, centre, mean = total + weight, centre + share * step, mean + share * rise
            if total > 0.0:
                sloped = squares > total * least_spread * least_spread
                values[query] = mean - centre * products / squares if sloped else mean
                break
