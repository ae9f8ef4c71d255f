"""The approximate search, from raw queries to exact distances, in one call for one query or for many.

A query walks outwards through the cells in a few rounds. In each cell, three ever finer tests drop the rows that cannot
be among its nearest: a lower bound from their signs, one from their digits, and the exact distance. The bounds hold
with a stated probability for any query, so a query that the codes serve badly takes longer but loses nothing.

The queries of a batch share each pass over a cell. Each meets its own cells in the same order, whatever its company.
All bounds and limits here are squared distances between vectors.
"""

import math
from typing import NamedTuple

import numpy as np

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.distance import first_of, least_safe_sum, score_list
from nearkin._compiled.jit import compiled, subroutine
from nearkin._compiled.search.codes import (
    BASE,
    CODE_ERROR,
    CODE_PANEL,
    FARTHEST,
    PANEL_BASES,
    PANEL_RESTS,
    PANEL_ROWS,
    PANEL_SIGNS,
    PANEL_STEPS,
    REST,
    ROUNDED_LENGTH,
    ROWS_AT_ONCE,
    SPACING,
    STEP,
    Matrix,
    Placing,
    add_table_entries,
    cell_at,
    digit_product,
    fill_tables,
    multiply,
    project,
    remoteness_from,
    squared_length,
    summed_entries,
)
from nearkin._compiled.search.selection import cut_list, keep_at_most, select
from nearkin._compiled.simd import (
    at_most,
    element,
    greater,
    load,
    multiply_add,
    prefetch,
    root,
    store,
    total,
    trailing_zeros,
    word,
    zeros,
)

# How an exact distance d becomes a squared distance between vectors, given a ``unit``: unit * d², unit * d, or
# 1 + unit * d / |query|. Under other metrics the vectors only rank the rows roughly, and there is no such rule.
FROM_LENGTH, FROM_SQUARE, FROM_PRODUCT, FROM_OTHER = range(4)

# This is the variance, in each column, of what a vector of signs has beside its own row's direction: 1 - 2 / pi.
_SIGN_VARIANCE = 0.363
# The 16-bit products are off by less than this share of a query's squared length.
_ROUNDING = 1e-4
# A query visits every cell once its filter has refused this many near rows for each row that it looks for.
_MOST_REFUSED = 4
_PANELS_AT_ONCE = 32
_WORDS_AHEAD = 512
# Rows wait for the test of their digits until they are this many, so that their records can be fetched ahead.
_QUEUE = 96
_RECORDS_AHEAD = 12
_SPARE_CANDIDATES = 96
_SPARE_TIES = 22
# Rows are scored at least this many at a time, so that they are fetched from memory together.
_SCORED_AT_ONCE = 3


class Cells(NamedTuple):
    """The index. Cell c has the panels ``starts[c]:starts[c + 1]``. The ``records`` are in the order of the rows."""

    placing: Placing
    axes: Matrix
    centres: Matrix
    centre_squares: FloatArray
    # The cells are walked by rising ``order_starts - 2 * query.centre``, which is called their remoteness.
    order_starts: FloatArray
    starts: IntArray
    panels: FloatArray
    records: FloatArray
    conversion: int
    unit: float


class Plan(NamedTuple):
    """How far a query walks, and what it takes for a lower bound. `Effort` explains the fields."""

    wanted: int
    temperature: float
    extra_reach: float
    least_reach: float
    per_refusal: float
    high_kth: float
    correlation: float
    longest_rest: float
    sign_deviations: float
    digit_deviations: float


class _Scoring(NamedTuple):
    formula: int
    p: float
    table: FloatArray
    least_sum: float
    points: AnyArray
    queries: FloatArray


class _Filter(NamedTuple):
    allowed: BoolArray
    groups: IntArray
    skipped: IntArray


class _Lists(NamedTuple):
    """Query q has ``counts[q]`` entries from ``q * room``."""

    room: int
    counts: IntArray
    values: FloatArray
    rows: IntArray


class _Walk(NamedTuple):
    """What is known of each query. ``numbers[q]`` has the fields that are named below."""

    vectors: FloatArray
    # These are the same vectors, rounded to 16 bits and with two coordinates to a word.
    pairs: IntArray
    remoteness: FloatArray
    tables: IntArray
    numbers: FloatArray
    # These are heaps of the least upper bounds so far, with the largest on top: of admitted rows, and of refused ones.
    admitted: FloatArray
    refused: FloatArray
    # The candidates have lower bounds, and the scored rows have exact distances.
    candidates: _Lists
    scored: _Lists


class _Queue(NamedTuple):
    """Rows whose signs have left them a chance with some query. A row that the filter refuses is given as ``~row``."""

    rows: IntArray
    queries: IntArray
    lowers: FloatArray
    # These start as the query's part of each estimate. The test of the digits turns them into upper bounds.
    estimates: FloatArray
    # These are the errors of the digits' estimates, for a step of 1.
    errors: FloatArray
    # This is room for the bounds of the panels that are tested at once.
    bounds: FloatArray


# A row matters only if its lower bound is within the query's limit.
_LIMIT = 0
# These are remotenesses: of the nearest cell, of the last that an ordinary query visits, and of the last one visited.
_NEAREST, _HORIZON, _REACHED = 1, 2, 3
_CELLS_LEFT = 4
# The query's squared length is kept as it was before the projection, and after.
_SQUARE, _KEPT_SQUARE = 5, 6
# A row's lower bound falls by this much for each unit of length that the projection has dropped from it.
_PER_REST = 7
# This is the most by which an exact distance has undercut its lower bound.
_UNDERCUT = 8
# These are the units of exact distances, of the rounded vector and of the tables.
_DISTANCE_UNIT, _PAIR_UNIT, _TABLE_UNIT = 9, 10, 11
_SUM, _SUM_OF_SIZES = 12, 13
_FIELDS = 14


@subroutine(inline=True)
def _soft_minimum(remoteness: FloatArray, q: int, nearest: float, temperature: float, cells: int) -> float:
    """Find the remoteness of a cell that has the mean weight, where a weight is exp(-remoteness / temperature)."""
    length, sums = remoteness.shape[1], zeros(remoteness, 16)
    for at in range(q * length, (q + 1) * length, 16):
        # (1 - x / 16) ** 16 is near enough to exp(-x). The cells that pad the row have NaN, and get no weight.
        weights = greater(1 - (load(remoteness, at, 16) - nearest) * (1 / (16 * temperature)), 0.0)
        for _ in range(4):
            weights = weights * weights
        sums += weights
    return nearest - temperature * math.log(total(sums) / cells)


@subroutine(inline=True)
def _begin(cells: Cells, plan: Plan, walk: _Walk, q: int, square: float, factor: float) -> None:
    """Fill in a query's numbers and its tables, and empty its lists."""
    own, count = walk.numbers[q], len(cells.starts) - 1
    kept = squared_length(walk.vectors, q)
    rest = math.sqrt(max(square - kept, 0.0))
    # Training says nothing about a query with an unusually long rest, which may be parallel to a row's.
    own[_PER_REST] = 2 * rest * (plan.correlation if rest <= plan.longest_rest else 1.0)
    own[_SQUARE], own[_KEPT_SQUARE] = square, kept
    own[_DISTANCE_UNIT] = cells.unit * factor if cells.conversion == FROM_PRODUCT else cells.unit
    own[_PAIR_UNIT] = math.sqrt(kept) / ROUNDED_LENGTH
    own[_LIMIT], own[_UNDERCUT] = math.inf, 0.0
    own[_REACHED], own[_CELLS_LEFT] = -math.inf, count
    own[_NEAREST] = remoteness_from(walk.remoteness, q, cells.order_starts)
    by_weight = _soft_minimum(walk.remoteness, q, own[_NEAREST], plan.temperature, count)
    own[_HORIZON] = max(by_weight, own[_NEAREST] + plan.least_reach) + plan.extra_reach
    own[_SUM], own[_SUM_OF_SIZES], own[_TABLE_UNIT] = fill_tables(walk.vectors[q], walk.tables[q])
    for i in range(walk.admitted.shape[1]):
        walk.admitted[q, i] = math.inf
    for i in range(walk.refused.shape[1]):
        walk.refused[q, i] = math.inf
    walk.candidates.counts[q] = walk.scored.counts[q] = 0


@subroutine(inline=True)
def _next_remoteness(plan: Plan, walk: _Walk, q: int) -> float:
    """Decide how far a query's next round goes. If that is no farther than it has reached, its walk is over."""
    own = walk.numbers[q]
    limit, reached = own[_LIMIT], own[_REACHED]
    if reached == -math.inf:
        return own[_NEAREST]
    # A query whose neighbours are farther off than training has seen walks farther by as much.
    goal = own[_HORIZON] + max(limit - plan.high_kth, 0.0)
    refused = 0
    for i in range(walk.refused.shape[1]):
        refused += walk.refused[q, i] <= limit
    if refused == _MOST_REFUSED * plan.wanted:
        # The filter may have refused the query's whole cluster, and then nothing says where its neighbours lie.
        goal = math.inf
    elif refused:
        # Refusing near rows is like asking for more neighbours, which lie more scattered.
        goal += plan.per_refusal * math.log(1 + refused / plan.wanted)
    # Each round doubles the way, so that near cells lower the limit before far ones are tested against it.
    return min(goal, reached + max(reached - own[_NEAREST], 2 * plan.temperature))


@subroutine(inline=True)
def _list_visits(plan: Plan, walk: _Walk, walking: IntArray, count: int, visits: IntArray) -> tuple[int, int]:
    """List the next round's visits as ``cell << 32 | query``. Returns their number, and how many queries walk on."""
    length, listed, still_walking = walk.remoteness.shape[1], 0, 0
    for i in range(count):
        q = walking[i]
        low, high = walk.numbers[q, _REACHED], _next_remoteness(plan, walk, q)
        if not (high > low and walk.numbers[q, _CELLS_LEFT] > 0):
            continue
        walking[still_walking] = q
        still_walking += 1
        first = listed
        for at in range(0, length, 16):
            values = load(walk.remoteness, q * length + at, 16)
            lanes = at_most(values, high) & ~at_most(values, low)
            while lanes:
                visits[np.uint64(listed)] = (at + trailing_zeros(lanes)) << 32 | q
                lanes &= lanes - 1
                listed += 1
        walk.numbers[q, _REACHED] = high
        walk.numbers[q, _CELLS_LEFT] -= listed - first
    return listed, still_walking


@subroutine()
def _sort_by_cell(visits: IntArray, count: int, ends: IntArray, ordered: IntArray) -> None:
    for cell in range(len(ends)):
        ends[cell] = 0
    for i in range(count):
        ends[(visits[i] >> 32) + 1] += 1
    for cell in range(1, len(ends)):
        ends[cell] += ends[cell - 1]
    for i in range(count):
        ordered[ends[visits[i] >> 32]] = visits[i]
        ends[visits[i] >> 32] += 1


@subroutine(inline=True)
def _replace_largest(heap: FloatArray, value: float) -> None:
    parent, child = 0, 1
    while child < len(heap):
        child += (child + 1 < len(heap)) & (element(heap, min(child + 1, len(heap) - 1)) > element(heap, child))
        if element(heap, child) <= value:
            break
        heap[np.uint64(parent)] = element(heap, child)
        parent, child = child, 2 * child + 1
    heap[np.uint64(parent)] = value


@subroutine(inline=True)
def _as_square(conversion: int, unit: float, distance: float) -> float:
    """Convert an exact distance. Without a rule it becomes infinite, and so lowers no limit."""
    if conversion == FROM_LENGTH:
        return unit * distance * distance
    if conversion == FROM_SQUARE:
        return unit * distance
    return 1 + unit * distance if conversion == FROM_PRODUCT else math.inf


@subroutine()
def _score_candidates(
    conversion: int,
    scoring: _Scoring,
    own: FloatArray,
    candidates: _Lists,
    scored: _Lists,
    spare: _Lists,
    q: int,
    wanted: int,
) -> int:
    """Score a query's candidates exactly, the likeliest first, until none can be among its ``wanted`` nearest rows.

    Returns how many were scored.
    """
    formula, p, table, least_sum, points, queries = scoring
    bounds, rows, limit = candidates.values, candidates.rows, own[_LIMIT]
    at, first = q * candidates.room, q * scored.room
    end = cut_list(
        bounds, rows, at, at + candidates.counts[q], at, candidates.room, False, limit, spare.values, spare.rows
    )
    candidates.counts[q] = 0
    while at < end and bounds[at] <= limit:
        old = new = first + scored.counts[q]
        while at < end and new < max(first + wanted, old + _SCORED_AT_ONCE) and bounds[at] <= limit:
            scored.rows[new] = rows[at]
            at, new = at + 1, new + 1
        score_list(formula, p, table, least_sum, points, queries, q, scored.rows, old, new, scored.values)
        for i in range(new - old):
            undercut = bounds[at - 1 - i] - _as_square(conversion, own[_DISTANCE_UNIT], scored.values[new - 1 - i])
            own[_UNDERCUT] = max(own[_UNDERCUT], undercut)
        kept = cut_list(scored.values, scored.rows, first, new, first, wanted, True, math.inf, spare.values, spare.rows)
        scored.counts[q] = min(kept - first, wanted + _SPARE_TIES)
        if kept - first >= wanted:
            # Where one bound was too high, as those of near copies are, the others may be too.
            kth = _as_square(conversion, own[_DISTANCE_UNIT], scored.values[first + wanted - 1])
            limit = min(own[_LIMIT], kth + 1.5 * own[_UNDERCUT])
    own[_LIMIT] = limit
    return at - q * candidates.room


@subroutine(inline=True)
def _test_signs(
    cells: Cells,
    plan: Plan,
    row_filter: _Filter,
    walk: _Walk,
    visit: int,
    first: int,
    end: int,
    queue: _Queue,
    count: int,
) -> int:
    """Queue the rows of some panels whose signs leave them a chance. Returns the queue's new length."""
    cell, q = visit >> 32, visit & 0xFFFFFFFF
    own, panels, tables, width = walk.numbers[q], cells.panels, walk.tables[q], walk.vectors.shape[1]
    shared = walk.remoteness[q, cell] + (cells.centre_squares[cell] - cells.order_starts[cell])
    start, rounding = shared + own[_SQUARE], _ROUNDING * own[_SQUARE]
    to_centre = max(shared + own[_KEPT_SQUARE], 0.0) + rounding
    digit_error = 2 * plan.digit_deviations * CODE_ERROR / SPACING * math.sqrt(to_centre)
    # Each of the width / 4 table entries is rounded, and counts twice.
    error = plan.sign_deviations * math.sqrt(_SIGN_VARIANCE * to_centre + own[_TABLE_UNIT] ** 2 * width / 12)
    per_entry, per_step = np.float32(-4 * own[_TABLE_UNIT]), np.float32(2 * own[_SUM_OF_SIZES])
    error_per_step, per_rest, length = np.float32(2 * error), np.float32(own[_PER_REST]), panels.shape[1]
    for panel in range(first, end):
        at, sums = panel * length, zeros(walk.pairs, 32)
        for j in range(0, PANEL_SIGNS, CODE_PANEL):
            prefetch(panels, at + j + _WORDS_AHEAD)
        for group in range(width >> 5):
            signs = at + PANEL_SIGNS + group * CODE_PANEL
            prefetch(panels, signs + _WORDS_AHEAD)
            low, high = load(tables, 128 * group, 64), load(tables, 128 * group + 64, 64)
            sums = add_table_entries(sums, load(panels, signs, CODE_PANEL), low, high)
        steps = load(panels, at + PANEL_STEPS, 16)
        # The signs' error and that from the dropped axes are independent, so their squares add.
        of_signs, of_rests = steps * error_per_step, load(panels, at + PANEL_RESTS, 16) * per_rest
        bases = load(panels, at + PANEL_BASES, 16) - root(multiply_add(of_signs, of_signs, of_rests * of_rests))
        products = multiply_add(summed_entries(sums), per_entry, per_step)
        store(queue.bounds, (panel - first) * CODE_PANEL, multiply_add(products, steps, bases))

    # The bounds are compared only now, since a branch that the CPU cannot foresee would stall the loop above.
    allowed, groups, skipped = row_filter
    room, rows = np.float32(own[_LIMIT] - (start - rounding)), (end - first) * CODE_PANEL
    for at in range(0, rows, 64):
        lanes = at_most(load(queue.bounds, at, 64), room)
        if rows - at < 64:
            lanes &= (1 << (rows - at)) - 1
        while lanes:
            place = at + trailing_zeros(lanes)
            lanes &= lanes - 1
            row = np.int64(word(panels, (first + (place >> 4)) * length + PANEL_ROWS + (place & 15)))
            lower = start - rounding + element(queue.bounds, place)
            is_refused = len(allowed) > 0 and not allowed[np.uint64(row)]
            if len(skipped) and skipped[q] == (element(groups, row) if len(groups) else row):
                is_refused = True
            if is_refused and lower > walk.refused[q, 0]:
                continue
            entry = np.uint64(count)
            queue.rows[entry], queue.queries[entry], queue.lowers[entry] = ~row if is_refused else row, q, lower
            queue.estimates[entry], queue.errors[entry] = start, digit_error
            count += 1
    return count


@subroutine(inline=True)
def _fetch_record(records: FloatArray, entry: int) -> None:
    length, row = records.shape[1], max(entry, ~entry)
    for j in range(0, length - 1, 16):
        prefetch(records, row * length + j)
    prefetch(records, (row + 1) * length - 1)


@subroutine(inline=True)
def _test_digits(records: FloatArray, walk: _Walk, queue: _Queue, first: int, end: int) -> None:
    """Give some queued rows the lower and upper bounds that follow from their digits."""
    length, numbers = records.shape[1], walk.numbers
    for i in range(first, min(first + _RECORDS_AHEAD, end)):
        _fetch_record(records, element(queue.rows, i))
    for i in range(first, end):
        if i + _RECORDS_AHEAD < end:
            _fetch_record(records, element(queue.rows, i + _RECORDS_AHEAD))
        row, q = max(element(queue.rows, i), ~element(queue.rows, i)), element(queue.queries, i)
        own, record, entry = q * _FIELDS, row * length, np.uint64(i)
        step = element(records, record + STEP)
        product = digit_product(records, row, walk.pairs, q) * element(numbers, own + _PAIR_UNIT)
        product -= 7.5 * element(numbers, own + _SUM)
        estimate = queue.estimates[entry] + element(records, record + BASE) - 2 * step * product
        of_digits = step * queue.errors[entry] + _ROUNDING * element(numbers, own + _SQUARE)
        of_rest = element(numbers, own + _PER_REST) * element(records, record + REST)
        lower = max(queue.lowers[entry], estimate - math.sqrt(of_digits * of_digits + of_rest * of_rest))
        # The limit rests on many rows' estimates, so each needs only half the margin. None may lie below its lower
        # bound, or the rows that set the limit could fail it.
        queue.lowers[entry], queue.estimates[entry] = lower, max(lower, estimate + of_digits / 2)


@subroutine()
def _work_off(
    cells: Cells, scoring: _Scoring, walk: _Walk, queue: _Queue, first: int, end: int, spare: _Lists, work: IntArray
) -> None:
    """Make candidates of the queued rows whose digits leave them a chance too.

    Each row is held to the limit as it stands at its turn, so no answer depends on how long the row has waited.
    """
    _test_digits(cells.records, walk, queue, first, end)
    work[1] += end - first
    candidates = walk.candidates
    for i in range(first, end):
        q, lower = element(queue.queries, i), element(queue.lowers, i)
        if not lower <= element(walk.numbers, q * _FIELDS + _LIMIT):
            continue
        own, admitted, refused = walk.numbers[q], walk.admitted[q], walk.refused[q]
        row, upper = element(queue.rows, i), element(queue.estimates, i)
        if row < 0:
            if upper < refused[0]:
                _replace_largest(refused, upper)
            continue
        if upper < admitted[0]:
            _replace_largest(admitted, upper)
            own[_LIMIT] = min(own[_LIMIT], admitted[0])
        low, high = q * candidates.room, q * candidates.room + candidates.counts[q]
        candidates.values[high], candidates.rows[high] = lower, row
        candidates.counts[q] += 1
        if candidates.counts[q] == candidates.room:
            high = keep_at_most(candidates.values, candidates.rows, low, high + 1, own[_LIMIT], low)
            candidates.counts[q] = high - low
            if high - low > candidates.room * 3 // 4:
                work[2] += _score_candidates(
                    cells.conversion, scoring, own, candidates, walk.scored, spare, q, len(admitted)
                )


@subroutine(inline=True)
def _make_visits(
    cells: Cells,
    plan: Plan,
    scoring: _Scoring,
    row_filter: _Filter,
    walk: _Walk,
    visits: IntArray,
    queue: _Queue,
    spare: _Lists,
    work: IntArray,
) -> None:
    """Put the rows of one round's cells to the tests."""
    queued, panels, tables = 0, cells.panels, walk.tables
    for i in range(len(visits)):
        cell, q = visits[i] >> 32, visits[i] & 0xFFFFFFFF
        following = visits[min(i + 1, len(visits) - 1)]
        if following >> 32 != cell:
            for j in range(0, _WORDS_AHEAD, 16):
                prefetch(panels, cells.starts[following >> 32] * panels.shape[1] + j)
        if following & 0xFFFFFFFF != q:
            for j in range(0, tables.shape[1], 64):
                prefetch(tables, (following & 0xFFFFFFFF) * tables.shape[1] + j)
            prefetch(walk.numbers, (following & 0xFFFFFFFF) * _FIELDS)
            prefetch(walk.remoteness, (following & 0xFFFFFFFF) * walk.remoteness.shape[1] + (following >> 32))
        for first in range(cells.starts[cell], cells.starts[cell + 1], _PANELS_AT_ONCE):
            end = min(first + _PANELS_AT_ONCE, cells.starts[cell + 1])
            work[0] += (end - first) * CODE_PANEL
            if queued >= _QUEUE or (queued and walk.numbers[q, _LIMIT] == math.inf):
                _work_off(cells, scoring, walk, queue, 0, queued, spare, work)
                queued = 0
            queued = _test_signs(cells, plan, row_filter, walk, visits[i], first, end, queue, queued)
            if walk.numbers[q, _LIMIT] == math.inf:
                # The likeliest rows go first, to give a limit that spares most of the others.
                likely = min(queued, plan.wanted * 3 // 2)
                if likely < queued:
                    select(queue.lowers, queue.rows, 0, queued, likely)
                _work_off(cells, scoring, walk, queue, 0, likely, spare, work)
                kept = keep_at_most(queue.lowers, queue.rows, likely, queued, walk.numbers[q, _LIMIT], likely)
                _work_off(cells, scoring, walk, queue, likely, kept, spare, work)
                queued = 0
    _work_off(cells, scoring, walk, queue, 0, queued, spare, work)


@subroutine(inline=True)
def _is_unusual(plan: Plan, own: FloatArray) -> bool:
    """Tell whether a query's neighbours are far more distant, or its rest longer, than was usual in training."""
    return own[_LIMIT] > 1.5 * plan.high_kth or own[_SQUARE] - own[_KEPT_SQUARE] > plan.longest_rest**2


@subroutine(allocates=True)
def _new_lists(count: int, room: int) -> _Lists:
    return _Lists(room, np.empty(count, np.int64), np.empty(count * room), np.empty(count * room, np.int64))


@subroutine()
def _walk(
    cells: Cells,
    plan: Plan,
    scoring: _Scoring,
    row_filter: _Filter,
    walk: _Walk,
    walking: IntArray,
    visits: IntArray,
    ends: IntArray,
    queue: _Queue,
    spare: _Lists,
    work: IntArray,
) -> None:
    """Take some queries through all their rounds. ``visits`` has two rows of room, and ``ends`` one place per cell."""
    count = len(walking)
    while count:
        listed, count = _list_visits(plan, walk, walking, count, visits[0])
        ordered = visits[0]
        if count > 1:
            ordered = visits[1]
            _sort_by_cell(visits[0], listed, ends, ordered)
        _make_visits(cells, plan, scoring, row_filter, walk, ordered[:listed], queue, spare, work)


@compiled(allocates=True)
def search_cells(
    cells: Cells,
    plan: Plan,
    formula: int,
    p: float,
    table: FloatArray,
    points: AnyArray,
    k: int,
    ties: bool,
    radii: FloatArray,
    allowed: BoolArray,
    groups: IntArray,
    skipped: IntArray,
    queries: FloatArray,
) -> tuple[IntArray, IntArray, FloatArray, IntArray]:
    """Answer a request. Returns the fields of a ``Neighborhoods``, and four counts.

    The first three count the rows that met each test. The last is positive if some queries are left for the exact
    search, such as those that lie very far off or have no direction.
    """
    count, width, length = len(queries), 2 * cells.centres.panels.shape[1], len(cells.order_starts)
    scoring = _Scoring(formula, p, table, least_safe_sum(table, points.shape[1]), points, queries)
    room = 3 * plan.wanted + _SPARE_CANDIDATES
    work = np.empty(4, np.int64)
    work[0] = work[1] = work[2] = 0
    halves, units = np.empty((count, width), np.int16), np.empty(ROWS_AT_ONCE, np.float32)
    walk = _Walk(
        np.empty((count, width), np.float32),
        halves.view(np.int32),
        np.empty((count, length), np.float32),
        np.empty((count, 4 * width), np.int8),
        np.empty((count, _FIELDS)),
        np.empty((count, plan.wanted)),
        np.empty((count, _MOST_REFUSED * plan.wanted if len(allowed) or len(skipped) else 0)),
        _new_lists(count, room),
        _new_lists(count, plan.wanted + _SPARE_TIES + _SCORED_AT_ONCE),
    )
    longest = _QUEUE + _PANELS_AT_ONCE * CODE_PANEL
    integers, floats = np.empty((2, longest), np.int64), np.empty((3, longest))
    queue = _Queue(integers[0], integers[1], floats[0], floats[1], floats[2], np.empty(longest, np.float32))
    spare = _new_lists(1, room)

    squares, factors = np.empty(count), np.empty(count)
    project(cells.placing, cells.axes, queries, walk.vectors, squares, factors)
    walking, placed = np.empty(count, np.int64), 0
    for first in range(0, count, ROWS_AT_ONCE):
        end = min(first + ROWS_AT_ONCE, count)
        multiply(walk.vectors, first, end - first, cells.centres, halves[first:], units, walk.remoteness, first)
        for q in range(first, end):
            _begin(cells, plan, walk, q, squares[q], factors[q])
            if factors[q] > 0 and squares[q] < FARTHEST:
                walking[placed] = q
                placed += 1
    work[3] = count - placed

    visits, ends = np.empty((2, count * length), np.int64), np.empty(length + 1, np.int64)
    _walk(
        cells,
        plan,
        scoring,
        _Filter(allowed, groups, skipped),
        walk,
        walking[:placed],
        visits,
        ends,
        queue,
        spare,
        work,
    )

    # Queries with the same nearest cell score many of the same rows, which are then still in the cache.
    scored = walk.scored
    if count > 1:
        for q in range(count):
            visits[0, q] = cell_at(walk.remoteness, q, walk.numbers[q, _NEAREST]) << 32 | q
        _sort_by_cell(visits[0], count, ends, visits[1])
    for i in range(count):
        q = visits[1, i] & 0xFFFFFFFF if count > 1 else 0
        if cells.conversion == FROM_OTHER and _is_unusual(plan, walk.numbers[q]):
            # Only training has shown that the vectors rank the rows well enough, and it met no such query.
            scored.counts[q] = 0
            work[3] += 1
            continue
        work[2] += _score_candidates(cells.conversion, scoring, walk.numbers[q], walk.candidates, scored, spare, q, k)
    starts = np.empty(count + 1, np.int64)
    starts[0] = 0
    for q in range(count):
        low, high = q * scored.room, q * scored.room + scored.counts[q]
        starts[q + 1] = cut_list(
            scored.values, scored.rows, low, high, starts[q], k, ties, radii[q], spare.values, spare.rows
        )
    return starts, first_of(scored.rows, starts[count]), first_of(scored.values, starts[count]), work
