"""A weighted polynomial fitted round each query, over rows that the caller has already found."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.loess.local_fit import Answers, QueryBatch, Stored, Terms, fit_local, make_scratch
from nearkin._compiled.loess.local_reach import Window
from nearkin.linear.monomials import Monomials, count_terms
from nearkin.search.metric import read_only
from nearkin.search.neighborhoods import Neighborhoods, ranges, starts_of
from nearkin.search.threads import blocks, run

MOST_TERMS = 2500
# A task for one thread does about this many multiplications, which take a few hundredths of a second.
_TASK_WORK = 100_000_000


class Want(Flag):
    """What to compute besides the fitted values."""

    VALUES = 0
    GRADIENTS = auto()
    SPREAD = auto()  # The sums that standard errors and degrees of freedom are made from.
    INFLUENCE = auto()  # Each neighbour's weight in the fitted value.


@dataclass
class LocalFit:
    """The results for each query. They are NaN where it reaches no row, and empty where they were not wanted.

    A row's influence is its weight in the fitted value, which is the sum of influence x target.
    """

    values: FloatArray  # Of shape (queries, outputs).
    gradients: FloatArray  # Of shape (queries, outputs, features).
    # Three statistics for each query, which the properties below name.
    spread: FloatArray
    # The neighbours of query i are the entries from starts[i] to starts[i + 1] of the next three arrays.
    starts: IntArray
    rows: IntArray
    distances: FloatArray
    influence: FloatArray

    @classmethod
    def blank(cls, queries: int, outputs: int, features: int, want: Want, entries: int = 0) -> "LocalFit":
        """A fit in which no query reaches a row, with room for ``entries`` influences."""
        entries = entries if Want.INFLUENCE in want else 0
        return cls(
            values=np.full((queries, outputs), np.nan),
            gradients=np.full((queries if Want.GRADIENTS in want else 0, outputs, features), np.nan),
            spread=np.full((queries if Want.SPREAD in want else 0, 3), np.nan),
            starts=np.zeros(queries + 1 if Want.INFLUENCE in want else 0, np.int64),
            rows=np.empty(entries, np.int64),
            distances=np.empty(entries),
            influence=np.empty(entries),
        )

    @classmethod
    def join(cls, fits: Sequence["LocalFit"]) -> "LocalFit":
        """The queries of several fits, one after another."""
        if len(fits) == 1:
            return fits[0]
        joined = cls(**{name: np.concatenate([vars(fit)[name] for fit in fits]) for name in vars(fits[0])})
        if len(joined.starts):
            joined.starts = starts_of(np.concatenate([np.diff(fit.starts) for fit in fits]))
        return joined

    @property
    def leverages(self) -> FloatArray:
        """For each query, the influence that a row of weight 1 would have if it lay at the query."""
        return self.spread[:, 0]

    @property
    def squared_influences(self) -> FloatArray:
        """For each query, the sum of its neighbours' squared influences."""
        return self.spread[:, 1]

    @property
    def variance_factors(self) -> FloatArray:
        """For each query, the variance of the fit over that of the noise. It is NaN where no slope can be estimated."""
        return self.spread[:, 2]

    @property
    def query_of_entry(self) -> IntArray:
        """The query of each entry."""
        return np.repeat(np.arange(len(self.values)), np.diff(self.starts))

    def take(self, queries: IntArray) -> "LocalFit":
        """The results of the given queries, in their order."""
        values, gradients, spread = (
            each.take(queries, axis=0) if len(each) else each for each in (self.values, self.gradients, self.spread)
        )
        if not len(self.starts):
            return LocalFit(values, gradients, spread, self.starts, self.rows, self.distances, self.influence)
        sizes = np.diff(self.starts)[queries]
        starts, entries = starts_of(sizes), ranges(self.starts[queries], sizes)
        return LocalFit(
            values, gradients, spread, starts, self.rows[entries], self.distances[entries], self.influence[entries]
        )

    def patched(self, queries: IntArray, others: "LocalFit") -> "LocalFit":
        """This fit with the given queries' results replaced by ``others``."""
        source = np.arange(len(self.values))
        source[queries] = len(self.values) + np.arange(len(queries))
        return LocalFit.join([self, others]).take(source)


def fit_lists(
    stored: Stored,
    queries: FloatArray,
    lists: Neighborhoods,
    window: Window,
    degree: int,
    want: Want,
    n_jobs: int | None,
    stretch: FloatArray | None = None,
) -> LocalFit:
    """Fit each query among its own list of candidate rows, on threads.

    A list may be in any order, but it must hold every row that ties for the neighbourhood's last place.
    """
    terms = monomials(queries.shape[1], degree)

    def fit(part: slice) -> LocalFit:
        starts = lists.starts[part.start : part.stop + 1]
        its_stretch = None if stretch is None else stretch[part]
        return fit_groups(stored, queries[part], 1, starts, lists.rows, window, terms, want, stretch=its_stretch)

    largest = task_size(len(lists.rows) / len(queries), stored, terms)
    return LocalFit.join(run(fit, blocks(len(queries), largest, n_jobs, 1 + largest // 50), n_jobs))


def fit_groups(
    stored: Stored,
    queries: FloatArray,
    group: int,
    starts: IntArray,
    rows: IntArray,
    window: Window,
    terms: Terms,
    want: Want,
    left_out: IntArray | None = None,
    stretch: FloatArray | None = None,
) -> LocalFit:
    """Fit on this thread, in groups of ``group`` consecutive queries that share their candidate rows.

    The candidates of group g are ``rows[starts[g]:starts[g + 1]]``.
    """
    features, outputs = stored.points.shape[1], stored.targets.shape[1]
    batch = QueryBatch(
        frozen(queries),
        group,
        frozen(starts, np.int64),
        frozen(rows, np.int64),
        frozen(() if left_out is None else left_out, np.int64),
        frozen(np.ones((1, features)) if stretch is None else stretch),
    )
    fit = LocalFit.blank(len(queries), outputs, features, want, entries=group * int(starts[-1] - starts[0]))
    scratch = make_scratch(int((starts[1:] - starts[:-1]).max()), features, len(terms.parents), outputs)
    fit_local(stored, batch, window, terms, scratch, Answers(**vars(fit)))
    if Want.INFLUENCE in want:
        # There was room for every candidate. Copying the used entries frees the rest.
        end = fit.starts[-1]
        fit.rows = fit.rows[:end].copy()
        fit.distances, fit.influence = fit.distances[:end].copy(), fit.influence[:end].copy()
    return fit


@functools.lru_cache(maxsize=32)
def monomials(features: int, degree: int) -> Terms:
    """Every product of at most ``degree`` features, lowest degree first."""
    if (count := 1 + count_terms(features, degree)) > MOST_TERMS:
        raise ValueError(
            f"A polynomial of degree {degree} in {features} predictors has {count:,} terms, and a local fit takes at "
            f"most {MOST_TERMS:,}. Lower the degree, or use fewer predictors."
        )
    # Each term is an earlier term times a feature. The constant comes first, and its zeros are placeholders.
    parents, factors = np.vstack([[0, 0], Monomials.plain(degree, features).recipes]).T
    last_of_degree = [count_terms(features, each) for each in range(degree + 1)]
    degrees = np.searchsorted(last_of_degree, np.arange(count))
    return Terms(frozen(parents, np.int64), frozen(factors, np.int64), frozen(degrees, np.int64))


def as_stored(
    points: FloatArray, targets: FloatArray, weights: FloatArray | None = None, robustness: FloatArray | None = None
) -> Stored:
    """Rows in the form that the compiled fit takes."""
    columns = targets[:, None] if targets.ndim == 1 else targets
    return Stored(
        frozen(points),
        frozen(columns),
        frozen(() if weights is None else weights),
        frozen(() if robustness is None else robustness),
    )


def task_size(reached: float, stored: Stored, terms: Terms, scanned: int = 0) -> int:
    """How many queries make one task, if each measures ``scanned`` rows and fits ``reached`` of them."""
    size, features, outputs = len(terms.parents), stored.points.shape[1], stored.targets.shape[1]
    # This is a rough count of multiplications, whose constants stand for overheads. It only decides how work is cut up.
    work = (reached + size + 30) * (size * (size + outputs) + 60) + scanned * (2 * features + 10)
    return max(1, int(_TASK_WORK / work))


def frozen(values: ArrayLike, dtype: DTypeLike = np.float64) -> AnyArray:
    """A read-only, contiguous array of one dtype. Numba would compile again for any other dtype, layout or flag."""
    return read_only(np.asarray(values, dtype=dtype))
