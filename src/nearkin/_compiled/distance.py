"""The one float64 routine that scores every dense pair, so that no index, thread count or batch can change a distance.

Sums run in NumPy's order for up to 128 columns: eight lanes, added pairwise, then the remainder one by one.
"""

import math

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.simd import element, greater, lane, load, magnitude, prefetch, total, widen, zeros

MINKOWSKI, SQEUCLIDEAN, COSINE, CORRELATION, MAHALANOBIS, HAVERSINE, GREAT_CIRCLE, HAMMING, JACCARD = range(9)
NAN_EUCLIDEAN = 9

EARTH_RADIUS_KM = 6371.0088  # the IUGG mean radius

# A sum below this may have lost terms to underflow.
SAFE_SUM = 2.0**-900
_AHEAD = 6


@subroutine(inline=True)
def _plain_sum(squared: bool, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    width = len(weights)
    lanes = zeros(0.0, 8)
    for j in range(0, width - 7, 8):
        gaps = load(points, a + j, 8) - load(queries, b + j, 8)
        lanes += load(weights, j, 8) * (gaps * gaps if squared else magnitude(gaps))
    result = total(lanes) if width >= 8 else 0.0
    for j in range(width & -8, width):
        gap = element(points, a + j) - element(queries, b + j)
        result += element(weights, j) * (gap * gap if squared else abs(gap))
    return result


@subroutine()
def _largest_gap(weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """Chebyshev's distance. Its weights are 0 or 1."""
    width = len(weights)
    lanes, result = zeros(0.0, 8), 0.0
    for j in range(0, width - 7, 8):
        lanes = greater(load(weights, j, 8) * magnitude(load(points, a + j, 8) - load(queries, b + j, 8)), lanes)
    for j in range(8):
        result = max(result, lane(lanes, j))
    for j in range(width & -8, width):
        if element(weights, j) > 0:
            result = max(result, abs(element(points, a + j) - element(queries, b + j)))
    return result


@subroutine()
def _any_power(p: float, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """Minkowski's distance for any p, rescaled by the largest gap where the plain sum overflows or underflows."""
    result = largest = 0.0
    for j in range(len(weights)):
        gap = abs(element(points, a + j) - element(queries, b + j))
        if gap > 0 and weights[j] > 0:
            largest = max(largest, gap)
            result += weights[j] * (gap * gap * gap if p == 3 else math.pow(gap, p))
    if largest == 0 or largest == math.inf:
        return largest
    if SAFE_SUM < result < math.inf:
        return math.pow(result, 1 / p)
    result = 0.0
    for j in range(len(weights)):
        if weights[j] > 0:
            result += weights[j] * math.pow(abs(element(points, a + j) - element(queries, b + j)) / largest, p)
    return largest * math.pow(result, 1 / p)


@subroutine()
def _cosine(centred: bool, width: int, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """One minus the cosine; 1 where a vector has no direction."""
    # Taking off the first value before the mean makes a constant row exactly zero.
    first_x = first_q = mean_x = mean_q = 0.0
    if centred:
        first_x, first_q = first_x + element(points, a), element(queries, b)
        for j in range(width):
            mean_x += element(points, a + j) - first_x
            mean_q += element(queries, b + j) - first_q
        mean_x, mean_q = mean_x / width, mean_q / width
    scale_x = scale_q = 1.0
    for _ in range(3):
        xqs = xxs = qqs = zeros(0.0, 8)
        for j in range(0, width - 7, 8):
            xs = (widen(load(points, a + j, 8)) - first_x - mean_x) * scale_x
            qs = (load(queries, b + j, 8) - first_q - mean_q) * scale_q
            xqs, xxs, qqs = xqs + xs * qs, xxs + xs * xs, qqs + qs * qs
        xq, xx, qq = total(xqs), total(xxs), total(qqs)
        for j in range(width & -8, width):
            x = (element(points, a + j) - first_x - mean_x) * scale_x
            q = (element(queries, b + j) - first_q - mean_q) * scale_q
            xq, xx, qq = xq + x * q, xx + x * x, qq + q * q
        if 1e-150 < xx < 1e150 and 1e-150 < qq < 1e150:
            return min(max(1 - xq / math.sqrt(xx * qq), 0.0), 2.0)
        # Two steps of a power of two bring any non-zero vector into range, without rounding.
        scale_x *= 2.0**440 if xx <= 1e-150 else 2.0**-440 if xx >= 1e150 else 1.0
        scale_q *= 2.0**440 if qq <= 1e-150 else 2.0**-440 if qq >= 1e150 else 1.0
    return 1.0


@subroutine()
def _mahalanobis(width: int, inverse: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    result = 0.0
    for i in range(width):
        lanes = zeros(0.0, 8)
        for j in range(0, width - 7, 8):
            lanes += load(inverse, i * width + j, 8) * (load(points, a + j, 8) - load(queries, b + j, 8))
        inner = total(lanes)
        for j in range(width & -8, width):
            inner += element(inverse, i * width + j) * (element(points, a + j) - element(queries, b + j))
        result += inner * (element(points, a + i) - element(queries, b + i))
    return math.sqrt(max(result, 0.0))


@subroutine(inline=True)
def arc(in_degrees: bool, latitude: float, longitude: float, to_latitude: float, to_longitude: float) -> float:
    """The haversine formula: kilometres for degrees, radians for radians."""
    north, east = latitude - to_latitude, longitude - to_longitude
    if in_degrees:
        unit = math.pi / 180
        # Folding in degrees is exact, so 181 and -179 coincide, and so do all points at a pole.
        north, east = north * unit, (east - 360 * math.floor(east / 360 + 0.5)) * unit
        narrowing = math.sin((90 - abs(latitude)) * unit) * math.sin((90 - abs(to_latitude)) * unit)
    else:
        narrowing = math.cos(latitude) * math.cos(to_latitude)
    north, east = math.sin(north / 2), math.sin(east / 2)
    angle = 2 * math.asin(math.sqrt(min(max(north * north + narrowing * east * east, 0.0), 1.0)))
    return angle * EARTH_RADIUS_KM if in_degrees else angle


@subroutine()
def _nan_euclidean(width: int, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """Over the columns that both rows have, scaled up to all columns. A sum out of range is taken again, rescaled."""
    scale = 1.0
    while True:
        part = whole = 0.0
        for j in range(width):
            gap = (element(points, a + j) - element(queries, b + j)) * scale
            known = gap == gap
            part, whole = part + (gap * gap if known else 0.0), whole + known
        if scale != 1 or not whole or SAFE_SUM < part < 1 / SAFE_SUM:
            return math.sqrt(part / whole * width) / scale if whole else math.inf
        scale = 2.0**600 if part < 1 else 2.0**-600


@subroutine()
def _by_counting(formula: int, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """The distances that divide by a count of columns."""
    part = whole = 0.0
    for j in range(len(weights)):
        x, q, weight = element(points, a + j), element(queries, b + j), element(weights, j)
        if formula == HAMMING:
            part, whole = part + weight * (x != q), whole + weight
        else:
            part, whole = part + weight * ((x != 0) != (q != 0)), whole + weight * ((x != 0) | (q != 0))
    return part / whole if whole else 0.0


@compiled()
def score_pairs(
    formula: int,
    p: float,
    table: FloatArray,
    points: AnyArray,
    queries: FloatArray,
    starts: IntArray,
    counts: IntArray,
    rows: IntArray,
    distances: FloatArray,
) -> None:
    """Write the distance from each query to each of its ``counts[q]`` rows, listed from ``starts[q]``.

    ``table`` holds a weight per column, or the inverse covariance for Mahalanobis.
    """
    width = points.shape[1]
    for q in range(len(counts)):
        b, end = q * width, starts[q] + counts[q]
        for entry in range(starts[q], end):
            a = element(rows, entry) * width
            if entry + _AHEAD < end:
                prefetch(points, element(rows, entry + _AHEAD) * width)
            if formula == MINKOWSKI and p == 2:
                distance = _plain_sum(True, table, points, a, queries, b)
                safe = SAFE_SUM < distance < math.inf
                distance = math.sqrt(distance) if safe else _any_power(p, table, points, a, queries, b)
            elif formula == MINKOWSKI and p == math.inf:
                distance = _largest_gap(table, points, a, queries, b)
            elif formula == MINKOWSKI and p != 1:
                distance = _any_power(p, table, points, a, queries, b)
            elif formula <= SQEUCLIDEAN:
                distance = _plain_sum(formula == SQEUCLIDEAN, table, points, a, queries, b)
            elif formula <= CORRELATION:
                distance = _cosine(formula == CORRELATION, width, points, a, queries, b)
            elif formula == MAHALANOBIS:
                distance = _mahalanobis(width, table, points, a, queries, b)
            elif formula <= GREAT_CIRCLE:
                latitude, longitude = 0.0 + element(points, a), 0.0 + element(points, a + 1)
                in_degrees = formula == GREAT_CIRCLE
                distance = arc(in_degrees, latitude, longitude, element(queries, b), element(queries, b + 1))
            elif formula == NAN_EUCLIDEAN:
                distance = _nan_euclidean(width, points, a, queries, b)
            else:
                distance = _by_counting(formula, table, points, a, queries, b)
            distances[entry] = distance if distance == distance else math.inf
