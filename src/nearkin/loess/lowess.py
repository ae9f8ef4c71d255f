"""Cleveland's LOWESS of 1979: robust local lines in one predictor, by R's rules and with statsmodels' signature."""

import warnings

import numpy as np

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin._compiled.kernels import TRICUBE, UNIFORM
from nearkin._compiled.loess.local_reach import Window
from nearkin._compiled.loess.sliding_moments import fit_lines
from nearkin._errors import RowError
from nearkin.base.conversion import holds_times, in_seconds, read_times, span_in_seconds
from nearkin.base.targets import TargetCodec, check_same_order
from nearkin.base.validation import check_choice, check_count, check_finite, check_jobs, check_positive
from nearkin.loess.model import bisquare_weights, residual_bound
from nearkin.loess.scales import binary_unit, safe_exponents, unscaled
from nearkin.loess.sliding import LEAST_PIVOT, POLYNOMIALS, Windows, as_channels, offset_of, query_blocks
from nearkin.search.threads import blocks, run

# Rows within this share of the bandwidth have a kernel weight of exactly 1.
_FLAT = 0.001
# Rows beyond this share of it have none.
_END = 0.999
# A neighbourhood whose weighted deviation is at most this share of the range of x is given no slope.
_LEAST_SPREAD = 0.001


def smooth(
    x: FloatArray, y: FloatArray, at: FloatArray | None, fraction: float, passes: int, delta: float, n_jobs: int | None
) -> FloatArray:
    """The smooth of ``y`` on sorted ``x``, at ``x`` or at the sorted values ``at``, after ``passes`` reweightings."""
    exponent = safe_exponents(np.abs(y).max())
    if exponent:
        y = np.ldexp(y, exponent)
    x_scale, offset = binary_unit(x), offset_of(y)
    x, centred = x / x_scale, y - offset
    size = min(len(x), max(2, int(fraction * len(x) + 1e-7)))
    anchors = x[_anchors(x, delta / x_scale)]
    lines = _Lines(x, anchors, size, n_jobs)
    robustness: FloatArray = np.ones(len(x))

    def fitted() -> FloatArray:
        values = lines.fit(centred, robustness)
        return values if len(anchors) == len(x) else np.interp(x, anchors, values)

    for _ in range(passes):
        residuals = centred - fitted()
        robustness = bisquare_weights(residuals, residual_bound(residuals, y))
    values = fitted() if at is None else _Lines(x, at / x_scale, size, n_jobs).fit(centred, robustness)
    return unscaled(offset + values, exponent)


def _anchors(x: FloatArray, delta: float) -> IntArray:
    """The rows at which lines are fitted.

    Each is the last row within ``delta`` of the one before or, if there is none, the row with the next value of x.
    """
    if not delta:
        return np.flatnonzero(np.concatenate([[True], x[1:] > x[:-1]]))
    following = np.maximum(np.searchsorted(x, x + delta, "right") - 1, np.searchsorted(x, x, "right"))
    rows = [0]
    while x[rows[-1]] < x[-1]:
        rows.append(following[rows[-1]])
    return np.array(rows)


class _Lines:
    """Local lines at sorted queries. Their windows are found once and serve every pass."""

    def __init__(self, x: FloatArray, queries: FloatArray, size: int, n_jobs: int | None) -> None:
        def find(part: slice) -> tuple[Windows, list[IntArray]]:
            windows = Windows(x, queries[part], Window(TRICUBE, size, 0.0, 1.0))
            return windows, [windows.edge(share) for share in (-_END, -_FLAT, _FLAT, _END)]

        self._x, self._queries, self._size, self._n_jobs = x, queries, size, n_jobs
        self._least_spread = _LEAST_SPREAD * (x[-1] - x[0])
        self._parts = run(find, query_blocks(len(queries), size), n_jobs)

    def fit(self, y: FloatArray, robustness: FloatArray) -> FloatArray:
        # The sums run over the weights and the weighted targets. Plain y serves the fits that are made row by row.
        channels = as_channels(robustness, robustness * y, y)
        values = np.concatenate(run(lambda part: self._from_sums(*part, channels), self._parts, self._n_jobs))
        if len(inaccurate := np.flatnonzero(~np.isfinite(values))):
            parts = [inaccurate[part] for part in blocks(len(inaccurate), 10_000_000 // self._size)]
            values[inaccurate] = np.concatenate(run(lambda part: self._directly(part, channels), parts, self._n_jobs))
        return values

    @np.errstate(all="ignore")
    def _from_sums(self, windows: Windows, edges: list[IntArray], channels: FloatArray) -> FloatArray:
        """The fitted values from sliding power sums, or NaN where those are not accurate enough."""
        low, left, right, high = edges
        tricube = POLYNOMIALS[TRICUBE]
        # Each piece of the kernel runs outwards, from its inner row to its outer one, on the side -1 or 1.
        left_flank = (left, low, -1, tricube)
        flat_middle = (left, right, 1, POLYNOMIALS[UNIFORM])
        right_flank = (right, high, 1, tricube)
        moments = windows.moments(channels, 3, left_flank, flat_middle, right_flank)
        total = moments[0, :, 0]
        centre, mean = moments[1, :, 0] / total, moments[0, :, 1] / total
        variance = moments[2, :, 0] / total - centre**2
        slope = (moments[1, :, 1] / total - centre * mean) / variance
        least_variance = (self._least_spread / windows.widths) ** 2
        values = np.where(variance > least_variance, mean - centre * slope, mean)
        # The sums lose digits where the weight is small, or where the variance is under a hundredth of the squared
        # bandwidth. A variance below the least that gives a slope need not be accurate.
        pivot = total * np.minimum(1, np.maximum(variance, least_variance) * 100)
        return np.where(pivot > LEAST_PIVOT * (high - low), values, np.nan)

    def _directly(self, which: IntArray, channels: FloatArray) -> FloatArray:
        """The fitted values at some of the queries, computed row by row."""
        windows = Windows(self._x, self._queries[which], Window(TRICUBE, self._size, 0.0, 1.0))
        x, queries, widths, values = windows.x, windows.queries, windows.widths, np.empty(len(which))
        first, last = windows.beyond(np.nextafter(-widths, -np.inf)), windows.beyond(widths)
        fit_lines(x, channels, queries, widths, first, last, _FLAT, _END, self._least_spread, values)
        return values


def lowess(
    endog: Data,
    exog: Data,
    frac: float = 2 / 3,
    it: int = 3,
    delta: float = 0.0,
    xvals: Data = None,
    is_sorted: bool = False,
    missing: str = "drop",
    return_sorted: bool = True,
    *,
    n_jobs: int | None = None,
) -> AnyArray:
    """Smooth a scatter plot with robust local lines, as R's ``lowess`` does.

    Parameters
    ----------
    endog, exog : array-like of shape (n,)
        The y and the x values, in that order: numbers, dates or durations.
    frac : float, default=2/3
        The share of the rows in each neighbourhood, from 0 to 1. A neighbourhood has at least two rows.
    it : int, default=3
        How many times the fit is repeated with outliers weighted down.
    delta : float or timedelta, default=0.0
        Fit lines only about this far apart in x, and interpolate between them. The exact fit takes time in
        proportion to n whatever ``frac`` is, so this is seldom needed.
    xvals : array-like of shape (m,), optional
        Where to evaluate the smooth, instead of at ``exog``. Cannot be combined with ``delta``.
    is_sorted : bool, default=False
        Accepted for compatibility. Sorted input is recognised without it.
    missing : {"drop", "raise", "none"}, default="drop"
        ``"drop"`` leaves out rows with NaN, NaT, infinity or a mask. With the others, such a row is an error.
    return_sorted : bool, default=True
        Which of the two results below to return.
    n_jobs : int, optional
        Threads to use; by default, every core.

    Returns
    -------
    ndarray
        By default, shape (rows kept, 2): the sorted x values and their smoothed y. With ``return_sorted=False`` or
        with ``xvals``, the smoothed values alone in the order given, with NaN for dropped rows. Dates and other
        times come back as such, so the two columns then form an array of objects.

    Examples
    --------
    >>> from nearkin import lowess
    >>> y = [0, 2, 4, 6, 90, 10, 12, 14, 16, 18]
    >>> lowess(y, range(10), frac=1.0, xvals=[4, 4.5]).round(1)
    array([8., 9.])
    """
    check_same_order(exog, endog)
    codec = TargetCodec.of(endog)
    times = read_times("exog", exog) if holds_times(exog) else None
    # As in statsmodels, a plain number for `delta` or `xvals` counts in the unit that the times are stored in.
    tick_seconds = 1.0 if times is None else _unit_of(exog)
    y = _vector(codec.encode(endog), "endog")
    predictor = exog
    if times is not None:
        predictor = in_seconds(times).reshape(np.asarray(exog).shape) / tick_seconds
        if xvals is not None and holds_times(xvals):
            later_times = read_times("xvals", xvals, times.spelling.export())
            xvals = in_seconds(later_times).reshape(np.asarray(xvals).shape) / tick_seconds
    x = _vector(predictor, "exog")
    if (seconds := span_in_seconds(delta)) is not None:
        delta = seconds / tick_seconds
    if len(x) != len(y):
        raise ValueError(f"exog and endog must have the same length; got {len(x)} and {len(y)}.")
    if check_positive("frac", frac, allow_zero=True) > 1:
        raise ValueError(f"frac must lie between 0 and 1; got {frac!r}.")
    passes, delta = check_count("it", it, minimum=0), check_positive("delta", delta, allow_zero=True)
    check_jobs(n_jobs)
    at = None if xvals is None else _vector(xvals, "xvals")
    if at is not None and delta:
        raise ValueError("delta must be 0 when xvals is given.")
    if check_choice("missing", missing, ("drop", "raise", "none")) != "drop":
        for name, values in (("endog", y), ("exog", x), ("xvals", x if at is None else at)):
            check_finite(values, name)

    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    if not len(rows):
        raise ValueError(f"lowess needs at least one row with a finite x and y; got {len(x)} rows and none such.")
    rows = rows[np.argsort(x[rows])]

    def smoothed(ascending: FloatArray | None, positions: IntArray) -> FloatArray:
        try:
            return smooth(x[rows], y[rows], ascending, frac, passes, delta, n_jobs)
        except RowError as error:
            raise error.renumbered(positions[error.row]) from None

    if at is None:
        fitted = smoothed(None, rows)
        if return_sorted:
            return _side_by_side(x[rows] if times is None else np.asarray(exog)[rows], codec.decode(fitted))
        result = np.full(len(x), np.nan)
        result[rows] = fitted
        return codec.decode(result)
    places, result = np.flatnonzero(np.isfinite(at)), np.full(len(at), np.nan)
    if len(places):
        places = places[np.argsort(at[places])]
        result[places] = smoothed(at[places], places)
    return codec.decode(result)


def _side_by_side(x: AnyArray, y: AnyArray) -> AnyArray:
    """Two columns in one array, whose cells are objects unless both columns hold floats."""
    if x.dtype.kind == "f" and y.dtype.kind == "f":
        return np.column_stack([x, y])
    pairs = np.empty((len(x), 2), dtype=object)
    # Without the lists, NumPy would turn times in nanoseconds into integers.
    pairs[:, 0] = list(x)
    pairs[:, 1] = list(y)
    return pairs


def _unit_of(times: Data) -> float:
    """The seconds in the unit that these times are stored in. A month or a year has its mean length."""
    dtype = getattr(times, "dtype", None)
    dtype = np.dtype(f"m8[{dtype.unit}]") if dtype is not None and hasattr(dtype, "unit") else np.asarray(times).dtype
    if dtype.kind not in "Mm":
        return 1.0
    return float(np.ones((), dtype.str.replace("M8", "m8")).astype("m8[ns]") / np.timedelta64(1, "s"))


def _vector(values: Data, name: str) -> FloatArray:
    """Float64 values, with NaN for masked entries."""
    given = np.asarray(values)
    if holds_times(values):
        raise ValueError(f"{name} holds times, but exog holds numbers.")
    if given.dtype.kind == "c":
        raise ValueError(f"{name} must be real; got complex numbers.")
    try:
        vector = np.array(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numeric: {error}.") from None
    if vector.ndim != 1:
        raise ValueError(f"{name} must be one-dimensional; got shape {vector.shape}.")
    if np.ma.isMaskedArray(values):
        vector[np.ma.getmaskarray(values)] = np.nan
    rounded = np.abs(vector) >= 2**53
    if given.dtype.kind in "iu" and len(np.unique(vector[rounded])) < len(np.unique(given[rounded])):
        message = f"{name} holds integers beyond 2**53, so precision is lost in float64. Subtract an offset."
        warnings.warn(message, stacklevel=3)
    return vector
