"""The one float64 routine that scores every dense pair, so that no index, thread count or batch can change a distance.

Sums run in NumPy's order for up to 128 columns: eight lanes, added pairwise, then the remainder one by one.

No step overflows or underflows unless the distance itself does. Such a distance is given as ``TOO_FAR`` or, if it
would round to zero, as ``TOO_NEAR``. So zero means that two rows coincide, and infinity that they have no distance.
"""

import math
import sys

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.selection import cut_list, keep_at_most, select
from nearkin._compiled.simd import (
    at_most,
    element,
    greater,
    lane,
    load,
    magnitude,
    prefetch,
    total,
    trailing_zeros,
    widen,
    zeros,
)

MINKOWSKI, SQEUCLIDEAN, COSINE, CORRELATION, MAHALANOBIS, HAVERSINE, GREAT_CIRCLE, HAMMING, JACCARD = range(9)
NAN_EUCLIDEAN, INNER_PRODUCT = 9, 10

EARTH_RADIUS_KM = 6371.0088  # the IUGG mean radius

TOO_NEAR, TOO_FAR = math.ulp(0.0), sys.float_info.max
# A sum below this may have lost terms to underflow.
SAFE_SUM = 2.0**-900
# Rows are fetched from memory about this many bytes before they are scored, but at most so many rows.
_BYTES_AHEAD, _MOST_ROWS_AHEAD = 2048, 8
# An exhaustive search scores this many rows at a time.
_CHUNK = 256


@subroutine(inline=True)
def _plain_sum(
    squared: bool, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int, later: int
) -> float:
    """Sum the gaps or their squares. Meanwhile the row at the offset ``later`` is fetched from memory."""
    width = len(weights)
    lanes = zeros(0.0, 8)
    prefetch(points, later + width - 1)
    for j in range(0, width - 7, 8):
        prefetch(points, later + j)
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


@subroutine(inline=True)
def clamped(distance: float) -> float:
    """For two rows that do not coincide."""
    return min(max(distance, TOO_NEAR), TOO_FAR)


@subroutine(inline=True)
def _sum_of_powers(p: float, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    result = 0.0
    for j in range(len(weights)):
        gap = abs(element(points, a + j) - element(queries, b + j))
        if gap > 0 and weights[j] > 0:
            result += weights[j] * (gap * gap * gap if p == 3 else math.pow(gap, p))
    return result


@subroutine(inline=True)
def _times_gap(factor: float, x: float, q: float) -> float:
    """factor * (x - q), even if the difference alone overflows."""
    return factor * (x - q) if abs(x - q) < math.inf else factor * (x / 2 - q / 2) * 2


@subroutine()
def _rescaled_minkowski(
    p: float, squared: bool, weights: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int
) -> float:
    """For a plain sum that is out of range. Weighted gaps are taken as shares of the largest."""
    largest, result, differ = 0.0, 0.0, False
    for j in range(len(weights)):
        x, q = element(points, a + j), element(queries, b + j)
        if x != q and weights[j] > 0:
            differ, largest = True, max(largest, abs(_times_gap(math.pow(weights[j], 1 / p), x, q)))
            if p < 1:  # The roots of the weights can be out of range, but these terms are only if the distance is.
                is_halved = abs(x - q) == math.inf
                result += weights[j] * math.pow(abs(_times_gap(1 / (1 + is_halved), x, q)), p) * 2 ** (p * is_halved)
    if not differ:
        return 0.0
    if p < 1 or not 0 < largest < math.inf:
        return clamped(math.pow(result, 1 / p) if p < 1 else largest)
    # Under the usual powers the scales are powers of two, which keep exact ties.
    is_usual = p in (1.0, 2.0)
    unit = math.ldexp(0.5, math.frexp(largest)[1]) if is_usual else largest
    for j in range(len(weights)):
        root, rest = math.pow(weights[j], 1 / p), 1.0
        if is_usual and root:
            root = math.ldexp(0.5, math.frexp(root)[1])
            rest = weights[j] / root / (root if p == 2 else 1.0)
        result += rest * math.pow(abs(_times_gap(root, element(points, a + j), element(queries, b + j))) / unit, p)
    return clamped(result * unit * unit if squared else unit * math.pow(result, 1 / p))


@subroutine(inline=True)
def _plain_cosine(width: int, points: AnyArray, a: int, queries: FloatArray, b: int, qq: float, later: int) -> float:
    """What ``_cosine`` gives for two vectors of ordinary lengths, given the query's squared length; otherwise NaN."""
    xqs = xxs = zeros(0.0, 8)
    prefetch(points, later + width - 1)
    for j in range(0, width - 7, 8):
        prefetch(points, later + j)
        xs = widen(load(points, a + j, 8))
        xqs, xxs = xqs + xs * load(queries, b + j, 8), xxs + xs * xs
    xq, xx = total(xqs), total(xxs)
    for j in range(width & -8, width):
        x = element(points, a + j) * 1.0
        xq, xx = xq + x * element(queries, b + j), xx + x * x
    if 1e-150 < xx < 1e150 and 1e-150 < qq < 1e150:
        return min(max(1 - xq / math.sqrt(xx * qq), 0.0), 2.0)
    return math.nan


@subroutine()
def _cosine(centred: bool, width: int, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    """One minus the cosine; 1 where a vector has no direction."""
    scale_x = scale_q = 1.0
    for _ in range(3):
        # Taking off the first value before the mean makes a constant row exactly zero.
        first_x = first_q = mean_x = mean_q = 0.0
        if centred:
            first_x, first_q = element(points, a) * scale_x, element(queries, b) * scale_q
            for j in range(width):
                mean_x += element(points, a + j) * scale_x - first_x
                mean_q += element(queries, b + j) * scale_q - first_q
            mean_x, mean_q = mean_x / width, mean_q / width
        xqs = xxs = qqs = zeros(0.0, 8)
        for j in range(0, width - 7, 8):
            xs = widen(load(points, a + j, 8)) * scale_x - first_x - mean_x
            qs = load(queries, b + j, 8) * scale_q - first_q - mean_q
            xqs, xxs, qqs = xqs + xs * qs, xxs + xs * xs, qqs + qs * qs
        xq, xx, qq = total(xqs), total(xxs), total(qqs)
        for j in range(width & -8, width):
            x = element(points, a + j) * scale_x - first_x - mean_x
            q = element(queries, b + j) * scale_q - first_q - mean_q
            xq, xx, qq = xq + x * q, xx + x * x, qq + q * q
        if 1e-150 < xx < 1e150 and 1e-150 < qq < 1e150:
            return min(max(1 - xq / math.sqrt(xx * qq), 0.0), 2.0)
        # Two steps of a power of two bring any non-zero vector into range, without rounding.
        scale_x *= 2.0**440 if xx <= 1e-150 else 1.0 if xx < 1e150 else 2.0**-440
        scale_q *= 2.0**440 if qq <= 1e-150 else 1.0 if qq < 1e150 else 2.0**-440
    return 1.0


@subroutine(inline=True)
def _product(width: int, points: AnyArray, a: int, queries: FloatArray, b: int) -> float:
    lanes = zeros(0.0, 8)
    for j in range(0, width - 7, 8):
        lanes += load(points, a + j, 8) * load(queries, b + j, 8)
    result = total(lanes)
    for j in range(width & -8, width):
        result += element(points, a + j) * element(queries, b + j)
    return result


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
    if SAFE_SUM < result < math.inf:
        return math.sqrt(result)
    return _rescaled_mahalanobis(width, inverse, points, a, queries, b)


@subroutine(inline=True)
def _rescaled_mahalanobis(
    width: int, inverse: FloatArray, points: AnyArray, a: int, queries: FloatArray, b: int
) -> float:
    """The same sum, over correlations and standard gaps, with those taken as shares of the largest."""
    largest, result, differ = 0.0, 0.0, False
    for i in range(width):
        x, q, root = element(points, a + i), element(queries, b + i), math.sqrt(abs(inverse[i * width + i]))
        largest, differ = max(largest, abs(_times_gap(root, x, q))), differ or (x != q and root > 0)
    if not 0 < largest < math.inf:
        return clamped(largest) if differ else 0.0
    for i in range(width):
        root = math.sqrt(abs(inverse[i * width + i]))
        share = _times_gap(root, element(points, a + i), element(queries, b + i)) / largest
        for j in range(width if share else 0):
            other = math.sqrt(abs(inverse[j * width + j]))
            if other:
                gap = _times_gap(other, element(points, a + j), element(queries, b + j))
                result += inverse[i * width + j] / root / other * share * (gap / largest)
    return clamped(largest * math.sqrt(result)) if result > 0 else 0.0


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
    if angle < 1e-140 and narrowing >= 0:  # The squares may have underflowed.
        angle = 2 * math.hypot(north, math.sqrt(narrowing) * east)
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
            return min(math.sqrt(part / whole * width) / scale, TOO_FAR) if whole else math.inf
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


@subroutine(inline=True)
def least_safe_sum(table: FloatArray, width: int) -> float:
    """A sum of powers below this may have lost terms to underflow, which a large weight magnifies."""
    least = SAFE_SUM
    for j in range(width):
        least = max(least, SAFE_SUM * table[j])
    return least


@subroutine(inline=True)
def _fetch_row(points: AnyArray, row: int, per_line: int) -> None:
    """Start to fetch a row from memory. The CPU fetches the rest of a very long row by itself."""
    width, j = points.shape[1], 0
    while j < min(width, 64 * per_line):
        prefetch(points, row * width + j)
        j += per_line


@subroutine()
def score_list(
    formula: int,
    p: float,
    table: FloatArray,
    least_sum: float,
    points: AnyArray,
    queries: FloatArray,
    q: int,
    rows: IntArray,
    first: int,
    end: int,
    distances: FloatArray,
) -> None:
    """Write the distances from query q to ``rows[first:end]`` into the same places of ``distances``.

    ``table`` holds a weight per column, or the inverse covariance for Mahalanobis.
    """
    width = points.shape[1]
    b, ahead = q * width, min(_BYTES_AHEAD // (width * points.itemsize) + 1, _MOST_ROWS_AHEAD)
    per_line = 64 // points.itemsize
    for entry in range(first, min(first + ahead, end)):
        _fetch_row(points, element(rows, entry), per_line)
    if formula <= SQEUCLIDEAN and p == 2:
        # The usual metric has loops of its own, since for short rows the choice of a formula takes longer than the sum.
        for entry in range(first, end):
            a, later = element(rows, entry) * width, element(rows, min(entry + ahead, end - 1)) * width
            distances[np.uint64(entry)] = _plain_sum(True, table, points, a, queries, b, later)
        for entry in range(first, end):
            distance = element(distances, entry)
            if not least_sum < distance < math.inf:
                a = element(rows, entry) * width
                distance = _rescaled_minkowski(p, formula == SQEUCLIDEAN, table, points, a, queries, b)
                distance = distance if distance == distance else math.inf
            elif formula == MINKOWSKI:
                distance = math.sqrt(distance)
            distances[np.uint64(entry)] = distance
        return
    qq = _product(width, queries, b, queries, b) if formula == COSINE else 0.0
    for entry in range(first, end):
        a, later = element(rows, entry) * width, element(rows, min(entry + ahead, end - 1)) * width
        # The quickest formulas fetch a later row as they go, which keeps the memory and the arithmetic busy at once.
        if entry + ahead < end and formula != COSINE and p != 1:
            _fetch_row(points, element(rows, entry + ahead), per_line)
        if formula == MINKOWSKI and p == math.inf:
            distance = min(_largest_gap(table, points, a, queries, b), TOO_FAR)
        elif formula == MINKOWSKI:
            if p == 1:
                distance = _plain_sum(False, table, points, a, queries, b, later)
            else:
                distance = _sum_of_powers(p, table, points, a, queries, b)
            if not least_sum < distance < math.inf:
                distance = _rescaled_minkowski(p, False, table, points, a, queries, b)
            elif p != 1:
                distance = clamped(math.pow(distance, 1 / p))
        elif formula <= CORRELATION:
            distance = _plain_cosine(width, points, a, queries, b, qq, later) if formula == COSINE else math.nan
            if distance != distance:
                distance = _cosine(formula == CORRELATION, width, points, a, queries, b)
        elif formula == MAHALANOBIS:
            distance = _mahalanobis(width, table, points, a, queries, b)
        elif formula <= GREAT_CIRCLE:
            latitude, longitude = 0.0 + element(points, a), 0.0 + element(points, a + 1)
            in_degrees = formula == GREAT_CIRCLE
            distance = arc(in_degrees, latitude, longitude, element(queries, b), element(queries, b + 1))
        elif formula == INNER_PRODUCT:
            distance = 0.0 - _product(width, points, a, queries, b)
        elif formula == NAN_EUCLIDEAN:
            distance = _nan_euclidean(width, points, a, queries, b)
        else:
            distance = _by_counting(formula, table, points, a, queries, b)
        distances[np.uint64(entry)] = distance if distance == distance else math.inf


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
    """Write the distance from each query to each of its ``counts[q]`` rows, which are listed from ``starts[q]``."""
    least_sum = least_safe_sum(table, points.shape[1])
    for q in range(len(counts)):
        for entry in range(min(counts[q + 1], _MOST_ROWS_AHEAD) if q + 1 < len(counts) else 0):
            prefetch(points, element(rows, starts[q + 1] + entry) * points.shape[1])
        score_list(formula, p, table, least_sum, points, queries, q, rows, starts[q], starts[q] + counts[q], distances)


@compiled(allocates=True)
def search_rows(
    formula: int,
    p: float,
    table: FloatArray,
    points: AnyArray,
    first: int,
    end: int,
    k: int,
    ties: bool,
    radii: FloatArray,
    allowed: BoolArray,
    groups: IntArray,
    skipped: IntArray,
    queries: FloatArray,
) -> tuple[IntArray, IntArray, FloatArray]:
    """Answer a request by scoring every row from ``first`` to ``end`` that its filter admits.

    Returns the fields of a ``Neighborhoods``. Each query's list grows at the end of the answer, and is cut as it grows.
    """
    least_sum = least_safe_sum(table, points.shape[1])
    starts = np.empty(len(queries) + 1, np.int64)
    room = _CHUNK + (len(queries) + 2) * min(k, _CHUNK // 4)
    rows, distances = np.empty(room, np.int64), np.empty(room)
    used = starts[0] = 0
    for q in range(len(queries)):
        limit, row, longest = radii[q], first, 2 * k
        while row < end:
            if used + _CHUNK > len(rows):
                rows, distances = _grown(rows, used), _grown(distances, used)
            # The first rows only serve to give a limit, so that few of the later ones are kept.
            most = _CHUNK if row > first else min(max(2 * k, 64), _CHUNK)
            row, listed = _list_admitted(allowed, groups, skipped, q, row, end, rows, used, used + most)
            score_list(formula, p, table, least_sum, points, queries, q, rows, used, listed, distances)
            used = keep_at_most(distances, rows, used, listed, limit, used)
            if used - starts[q] >= longest:
                select(distances, rows, starts[q], used, starts[q] + k - 1)
                limit = distances[starts[q] + k - 1]
                used = keep_at_most(distances, rows, starts[q], used, limit, starts[q])
                longest = 2 * (used - starts[q])
        spare_values, spare_rows = np.empty(used - starts[q]), np.empty(used - starts[q], np.int64)
        used = cut_list(distances, rows, starts[q], used, starts[q], k, ties, limit, spare_values, spare_rows)
        starts[q + 1] = used
    return starts, first_of(rows, used), first_of(distances, used)


@subroutine(inline=True)
def _list_admitted(
    allowed: BoolArray,
    groups: IntArray,
    skipped: IntArray,
    q: int,
    row: int,
    end: int,
    rows: IntArray,
    place: int,
    full: int,
) -> tuple[int, int]:
    """List the admitted rows from ``row`` on, until ``place`` reaches ``full``. Returns the next row and place."""
    if not len(allowed) and not len(skipped):
        count = min(end - row, full - place)
        for i in range(count):
            rows[np.uint64(place + i)] = row + i
        return row + count, place + count
    while row < end and place < full:
        if len(allowed) and row + 32 <= end:
            # Most rows may be refused, so the mask is read 32 rows at a time.
            lanes, start = at_most(0.5, widen(load(allowed.view(np.uint8), row, 32))), row
            row += 32
        else:
            lanes, start = np.int64(not len(allowed) or allowed[row]), row
            row += 1
        while lanes:
            candidate = start + trailing_zeros(lanes)
            if place == full:
                return candidate, place
            lanes &= lanes - 1
            rows[np.uint64(place)] = candidate
            place += not len(skipped) or skipped[q] != (element(groups, candidate) if len(groups) else candidate)
    return row, place


@subroutine(allocates=True)
def _grown(values: AnyArray, used: int) -> AnyArray:
    longer = np.empty(2 * len(values), values.dtype)
    for i in range(used):
        longer[i] = values[i]
    return longer


@subroutine(allocates=True)
def first_of(values: AnyArray, count: int) -> AnyArray:
    """Copy the first values, so that the answer does not keep the spare room alive."""
    copy = np.empty(count, values.dtype)
    for i in range(count):
        copy[i] = values[i]
    return copy


@compiled()
def count_out_of_range(values: FloatArray, bound: float) -> int:
    """Count the values of a flat array that are neither zero nor between 1 / bound and bound in size, NaN included."""
    count, least = 0, 1 / bound
    for i in range(len(values)):
        size = abs(values[i])
        count += (size != 0) & (not (size >= least) & (size <= bound))
    return count


@compiled()
def largest_bits(words: IntArray, mask: int) -> int:
    """The greatest of some signed words under a mask. Floats' sizes are in the order of their bits, with NaN last."""
    largest = words.dtype.type(0)
    for i in range(len(words)):
        largest = max(largest, words.dtype.type(words[i] & mask))
    return int(largest)
