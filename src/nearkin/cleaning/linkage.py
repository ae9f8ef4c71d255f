"""Record linkage without labels: find the pairs of rows that may be one thing, and give each a probability.

A nearest-neighbour search proposes the pairs. The model is Fellegi and Sunter's: a level of agreement in a column is
evidence by the ratio m / u, where m is its chance between copies and u its chance between unrelated rows. Random pairs
give u, and expectation-maximisation (EM) gives m.

That model alone takes any two rows that agree better than chance for copies. Three additions guard against this:

- Columns that agree together, such as an amount and its tax, share one column's weight.
- Beside copies and unrelated rows there are *relatives*, which share some cells, as two people in one house do.
- Copies may differ outright in a column only if some text identifies the rows, and only if that column usually agrees.
  Otherwise the pairs that were found become a class of relatives, and the model is fitted again.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit
from sklearn.preprocessing import normalize

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin._compiled.shared_terms import best_by_rare_terms
from nearkin.base.copies import row_digests
from nearkin.cleaning.comparison import CONFLICTS, Comparison, Level, TextComparison, paired_products
from nearkin.search.threads import blocks, run

_FEWEST_NEIGHBORS = 10
_MOST_NEIGHBORS = 30  # A short table can afford this many candidates for each row, which helps with large groups.
_AFFORDABLE_PAIRS = 100_000
_NEIGHBORS_IN_OTHER_TABLE = 5
_VISITS_PER_QUERY = 4000  # A query uses its rarest terms until it has visited this many rows, so time grows linearly.
_QUERIES_AT_ONCE = 5000
_BLOCKING_KEYS = 24
_KEY_WEIGHT = 0.25  # A column of text is a vector of length 1 at most.

_RANDOM_PAIRS = 50_000
_EM_STEPS = 15
_EM_TOLERANCE = 0.01
_PRIOR_PAIRS = 20  # What we assume about copies weighs as much as this many pairs.
_PRIOR_UNRELATED_PAIRS = 50  # These let a table of a few rows show that agreement is unusual.
_MOST_CONFLICTS = 0.3  # Copies differ outright in a column at most this often. Without a limit, EM drifts to relatives.
_USUAL_CONFLICTS = 0.7  # A column in which more of the look-alikes differ is what tells the rows apart.
_IMPOSSIBLE = 1e-30
# Two rows clearly differ if their cells are this many times likelier between unrelated rows than between copies.
_CLEAR_DIFFERENCE = 50
# Between different things, we expect at most this many slips for each pair that is VERY_SIMILAR or SIMILAR.
_SLIPS_PER_LOOSER_LIKENESS = 0.2
_MOST_LEARNED_RELATIVES = 3
# These are the chances that two relatives share a cell: housemates, namesakes, and nearly equal measurements.
_USUAL_SHARING = (0.5, 0.2)
_CLOSE_SHARING = 0.9

# A pair's lead is its cosine divided by that of the best other pair that has one of its rows. These edges sort leads
# into bins.
_LEAD_EDGES = (0.7, 0.85, 0.95, 1.0, 1.1, 1.25, 1.5)
# These are the shares of the bins among matches and among other pairs, as we assume them before EM.
_LEADS_OF_MATCHES = np.array([0.01, 0.01, 0.02, 0.03, 0.1, 0.18, 0.25, 0.4])
_LEADS_OF_OTHERS = np.array([0.4, 0.3, 0.15, 0.06, 0.05, 0.025, 0.01, 0.005])
_LEAST_UNMATCHED_SHARE = 0.05


class Pairs(NamedTuple):
    """Pairs of rows, the earlier row first.

    ``levels`` has the shape (columns, pairs). So has ``rarities``, which is 1 wherever two cells are not equal.
    """

    first: IntArray
    second: IntArray
    levels: AnyArray
    rarities: AnyArray

    @classmethod
    def compared(cls, comparisons: Sequence[Comparison], first: IntArray, second: IntArray) -> "Pairs":
        levels = np.array([each.levels(first, second) for each in comparisons])
        rarities = np.array([each.rarities[each.codes[first]] for each in comparisons], np.float32)
        rarities[levels != Level.EQUAL] = 1
        return cls(first, second, levels, rarities)

    def level_counts(self, weights: FloatArray | None = None) -> FloatArray:
        """How many pairs have each level in each column."""
        return np.array([np.bincount(levels, weights, len(Level)) for levels in self.levels], np.float64)


@dataclass(frozen=True)
class Model:
    """The chances of each level in each column: ``m`` between copies, and ``u`` between unrelated rows.

    There is a class of relatives for each entry of ``sharing``, which is the chance that two of them share a cell, and
    one for each entry of ``relatives``, which is like ``m``. ``class_sizes`` counts the pairs of copies, and then those
    of each class of relatives, among ``all_pairs``.
    """

    comparisons: Sequence[Comparison]
    m: FloatArray
    u: FloatArray
    column_weights: FloatArray
    all_pairs: float
    class_sizes: FloatArray
    sharing: tuple[float, ...] = _USUAL_SHARING
    relatives: tuple[FloatArray, ...] = ()

    def class_log_odds(self, pairs: Pairs) -> FloatArray:
        """The log odds of each class against unrelated rows, with a row for each class."""
        ratios = _factors_by_pair(self.m / self.u, pairs) * pairs.rarities
        weights = self.column_weights.astype(np.float32)
        is_possible = ratios.min(axis=0) > np.sqrt(_IMPOSSIBLE)
        evidence = [np.where(is_possible, weights @ np.log(ratios), -np.inf)]
        evidence += [weights @ np.log(share * ratios + (1 - share)) for share in self.sharing]
        evidence += [
            weights @ np.log(_factors_by_pair(each / self.u, pairs) * pairs.rarities) for each in self.relatives
        ]
        return np.array(evidence) + np.log(self.class_sizes / self.all_pairs)[:, None]

    def log_odds(self, pairs: Pairs) -> FloatArray:
        """The log odds that each pair are copies."""
        return _against_the_rest(self.class_log_odds(pairs))[0]

    def clearly_differ(self, pairs: Pairs) -> BoolArray:
        """Which pairs have one column, or several together, that speak strongly against their being copies."""
        evidence = np.log(_factors_by_pair(self.m / self.u, pairs))
        strongest = np.minimum(evidence.min(axis=0), self.column_weights @ evidence)
        return np.asarray(strongest < -np.log(_CLEAR_DIFFERENCE))


def _factors_by_pair(by_level: FloatArray, pairs: Pairs) -> FloatArray:
    """Look up a factor for each column and pair by its level. A missing cell has the factor 1."""
    by_level = by_level.astype(np.float32)
    by_level[:, Level.MISSING] = 1
    return np.array([factors.take(levels) for factors, levels in zip(by_level, pairs.levels, strict=True)])


class Linkage(NamedTuple):
    """A fitted model, the candidate pairs, and the log odds that each of them are copies."""

    model: Model
    candidates: Pairs
    log_odds: FloatArray


class _Rivalry(NamedTuple):
    """What two tables add: the bin of each pair's lead, and the tables' lengths if a row has one match at most."""

    leads: IntArray
    lengths: tuple[int, int] | None


def link_one_table(comparisons: Sequence[Comparison], n_jobs: int | None) -> Linkage:
    """Find the likely copies among two or more distinct rows."""
    rows = len(comparisons[0].codes)
    vectors = _row_vectors(comparisons)
    k = int(np.clip(_AFFORDABLE_PAIRS // rows, _FEWEST_NEIGHBORS, _MOST_NEIGHBORS))
    candidates = Pairs.compared(comparisons, *_distinct_pairs(*_nearest(vectors, vectors, k + 1, n_jobs), rows))
    drawn = np.random.default_rng(0).integers(rows, size=(2, _RANDOM_PAIRS))
    random_pairs = Pairs.compared(comparisons, *_distinct_pairs(drawn[0], drawn[1], rows))
    model = _starting_model(comparisons, candidates, random_pairs, all_pairs=rows * (rows - 1) / 2)
    if len(comparisons) > 1 or not comparisons[0].has_long_texts:
        return _fit_with_guards(model, candidates, None)
    # The only column is a long text, and exact copies were removed before. With no other column to confirm a looser
    # likeness, two rows count as copies only at the level SLIP.
    m = np.full(model.m.shape, _IMPOSSIBLE)
    m[:, Level.SLIP] = 1
    return _fit(replace(model, m=m, sharing=(), class_sizes=np.ones(1)), candidates, None)


def link_two_tables(comparisons: Sequence[Comparison], left_rows: int, one_to_one: bool, n_jobs: int | None) -> Linkage:
    """Find the likely matches between the first ``left_rows`` rows and the others."""
    rows = len(comparisons[0].codes)
    vectors = _row_vectors(comparisons)
    left, right = vectors[:left_rows], vectors[left_rows:]
    asking_left, found_right = _nearest(left, right, _NEIGHBORS_IN_OTHER_TABLE, n_jobs)
    asking_right, found_left = _nearest(right, left, _NEIGHBORS_IN_OTHER_TABLE, n_jobs)
    lefts, rights = np.append(asking_left, found_left), np.append(found_right, asking_right) + left_rows
    candidates = Pairs.compared(comparisons, *_distinct_pairs(lefts, rights, rows))
    drawn = np.random.default_rng(0).integers([0, left_rows], [left_rows, rows], size=(_RANDOM_PAIRS, 2)).T
    random_pairs = Pairs.compared(comparisons, *_distinct_pairs(drawn[0], drawn[1], rows))
    model = _starting_model(comparisons, candidates, random_pairs, all_pairs=left_rows * (rows - left_rows))

    cosines = paired_products(vectors, candidates.first, candidates.second)
    rivals = [_best_rivals(cosines, side) for side in (candidates.first, candidates.second)]
    # If a row may have several matches, it is enough to lead for one of the pair's rows.
    rival = np.maximum(*rivals) if one_to_one else np.minimum(*rivals)
    leads = np.searchsorted(_LEAD_EDGES, cosines / np.maximum(rival, 1e-9), side="right")
    rivalry = _Rivalry(leads, (left_rows, rows - left_rows) if one_to_one else None)
    if any(each.may_identify for each in comparisons):
        # Two sources word and price one thing in their own ways, so no column is required to agree.
        return _fit(model, candidates, rivalry)
    return _fit_with_guards(model, candidates, rivalry)


def _row_vectors(comparisons: Sequence[Comparison]) -> sparse.csr_array:
    """A vector of length 1 for each row, such that copies share many terms.

    The terms are the trigrams of the texts, each number and date, and blocking keys. The rarest come first.
    """
    rows = len(comparisons[0].codes)
    parts, keys = [], []
    trigrams = None
    for comparison in comparisons:
        if isinstance(comparison, TextComparison):
            weight = np.sqrt(_entropy(comparison.codes) / np.log(rows))
            own = comparison.row_trigrams() * np.float32(weight)
            # All columns share their trigrams, so that a word in the wrong column is still found.
            trigrams = own if trigrams is None else trigrams + own
        else:
            keys.append(comparison.codes)
    for codes in keys + _blocking_keys(comparisons):
        present = np.flatnonzero(codes >= 0)
        rows_with_key = np.bincount(codes[present])[codes[present]]
        weights = _KEY_WEIGHT * np.log((rows + 1) / rows_with_key) / np.log(rows)
        cells = present.astype(np.int32), codes[present].astype(np.int32)
        parts.append(sparse.csr_array((weights.astype(np.float32), cells), shape=(rows, codes.max() + 1)))
    vectors = sparse.hstack(parts if trigrams is None else [trigrams, *parts], format="csr", dtype=np.float32)
    vectors.eliminate_zeros()

    terms = pd.factorize(vectors.indices)[0]
    ranks = np.argsort(np.argsort(np.bincount(terms), kind="stable")).astype(np.int32)
    vectors = sparse.csr_array((vectors.data, ranks[terms], vectors.indptr), shape=(rows, max(1, len(ranks))))
    vectors.sort_indices()
    return normalize(vectors, copy=False)


def _blocking_keys(comparisons: Sequence[Comparison]) -> list[IntArray]:
    """Codes for the cells of random sets of columns, each just large enough to tell the rows apart.

    They bring copies together where no single cell is rare, and where numbers were rounded.
    """
    coarse_codes = np.column_stack([each.coarse_codes() for each in comparisons])
    entropies = np.array([_entropy(codes) for codes in coarse_codes.T])
    random = np.random.default_rng(0)
    column_sets = set()
    for _ in range(_BLOCKING_KEYS):
        order = random.permutation(len(comparisons))
        enough = np.searchsorted(np.cumsum(entropies[order]), np.log(len(coarse_codes))) + 1
        column_sets.add(tuple(sorted(order[:enough])))
    return [pd.factorize(row_digests(coarse_codes[:, columns]))[0] for columns in sorted(column_sets)]


def _entropy(codes: IntArray) -> float:
    shares = np.bincount(codes[codes >= 0]) / len(codes)
    shares = shares[shares > 0]
    return float(-shares @ np.log(shares))


def _nearest(
    queries: sparse.csr_array, stored: sparse.csr_array, k: int, n_jobs: int | None
) -> tuple[IntArray, IntArray]:
    """Pairs of a query and each of its k nearest stored rows, by the cosine over the query's rarest terms."""
    query_count, stored_count = queries.shape[0], stored.shape[0]
    k = min(k, stored_count)
    by_term = stored.tocsc()
    postings = by_term.indptr.astype(np.int64), by_term.indices.astype(np.int32, copy=False), by_term.data
    starts, terms = queries.indptr.astype(np.int64), queries.indices.astype(np.int32, copy=False)
    # The result starts as k arbitrary rows. They remain where a query shares terms with fewer than k rows, so that
    # every pair of a short table is a candidate.
    found = (np.arange(query_count)[:, None] + np.arange(k)[::-1]) % stored_count

    def search(span: slice) -> None:
        workspace = np.zeros(stored_count, np.float32), np.empty(_VISITS_PER_QUERY, np.int32), np.empty(k, np.float32)
        best_by_rare_terms((starts[span.start :], terms, queries.data), postings, *workspace, found[span])

    run(search, blocks(query_count, _QUERIES_AT_ONCE, n_jobs), n_jobs)
    return np.repeat(np.arange(query_count), k), found.ravel()


def _distinct_pairs(these: IntArray, those: IntArray, rows: int) -> tuple[IntArray, IntArray]:
    """Each pair of two different rows once, with the earlier row first."""
    numbers = np.minimum(these, those).astype(np.int64) * rows + np.maximum(these, those)
    return np.divmod(np.unique(numbers[these != those]), rows)


def _best_rivals(cosines: FloatArray, rows: IntArray) -> FloatArray:
    """For each pair, the highest cosine among the other pairs that have the same row."""
    best, second_best = np.zeros((2, rows.max() + 1))
    np.maximum.at(best, rows, cosines)
    is_best = cosines == best[rows]
    is_sole_best = is_best & (np.bincount(rows, is_best)[rows] == 1)
    np.maximum.at(second_best, rows[~is_sole_best], cosines[~is_sole_best])
    return np.where(is_sole_best, second_best[rows], best[rows])


def _starting_model(
    comparisons: Sequence[Comparison], candidates: Pairs, random_pairs: Pairs, all_pairs: float
) -> Model:
    """The model before EM, in which ``m`` is what we assume about copies."""
    # Random pairs seldom show the rare levels, but the candidates hold most of the pairs that have them.
    unrelated = np.maximum(random_pairs.level_counts() * all_pairs / len(random_pairs.first), candidates.level_counts())
    for counts, comparison in zip(unrelated, comparisons, strict=True):
        if comparison.has_long_texts:
            # The count includes the copies themselves. We estimate the slips that are due to chance from looser levels.
            looser = counts[Level.VERY_SIMILAR] + counts[Level.SIMILAR]
            counts[Level.SLIP] = min(counts[Level.SLIP], _SLIPS_PER_LOOSER_LIKENESS * looser)
    unrelated += 0.5
    unrelated[:, Level.DIFFERENT] += _PRIOR_UNRELATED_PAIRS
    u = _among_present(unrelated)
    rows = len(comparisons[0].codes)
    is_candidate = np.isin(random_pairs.first * rows + random_pairs.second, candidates.first * rows + candidates.second)
    return Model(
        comparisons,
        m=np.array([each.assumed_chances(chances) for each, chances in zip(comparisons, u, strict=True)]),
        u=u,
        column_weights=_column_weights(comparisons, random_pairs.levels[:, ~is_candidate]),
        all_pairs=all_pairs,
        class_sizes=np.full(1 + len(_USUAL_SHARING), max(1, rows / 100)),
    )


def _column_weights(comparisons: Sequence[Comparison], levels: AnyArray) -> FloatArray:
    """Weights of at most 1, from unrelated pairs. Three columns that always agree together get a third each."""
    is_present = levels != Level.MISSING
    is_alike = is_present & (levels <= np.array([each.faintest_likeness for each in comparisons])[:, None])
    rates = is_alike.sum(axis=1) / np.maximum(is_present.sum(axis=1), 1)
    centred = (is_alike - rates[:, None]).astype(np.float32) * is_present
    products = centred @ centred.T
    # The constant keeps one or two coincidences from passing for a correlation.
    scales = np.sqrt(np.diag(products) + 5)
    correlations = np.clip(products / np.outer(scales, scales), 0, 1)
    np.fill_diagonal(correlations, 1)
    return np.asarray(1 / correlations.sum(axis=1))


def _fit_with_guards(start: Model, candidates: Pairs, rivalry: _Rivalry | None) -> Linkage:
    """Fit the model, and see what its copies look like. If they are really relatives, say so and fit it again."""
    may_identify = np.array([each.may_identify for each in start.comparisons])
    may_change = np.array([each.may_change for each in start.comparisons])
    for _ in range(_MOST_LEARNED_RELATIVES):
        linkage = _fit(start, candidates, rivalry)
        counts = candidates.level_counts(expit(linkage.log_odds))
        smoothed = counts + _PRIOR_PAIRS * start.m
        usually_agrees = _among_present(smoothed)[:, [Level.EQUAL, Level.SLIP]].sum(axis=1) > 0.5
        usually_differs = smoothed[:, CONFLICTS].sum(axis=1) > _USUAL_CONFLICTS * smoothed.sum(axis=1)
        has_identifier = (usually_agrees & may_identify).any()
        if (usually_differs & ~may_change).any():
            # Such a column is what tells the rows apart, as the date does one customer's orders.
            start = replace(
                start,
                relatives=(*start.relatives, _among_present(counts + start.u)),
                class_sizes=np.append(start.class_sizes, linkage.model.class_sizes[0]),
            )
        elif has_identifier:
            return linkage
        if not has_identifier:
            break

    # Nothing vouches for rows that conflict, so only slips are allowed. That lets us tell copies from close relatives.
    m = start.m.copy()
    m[:, Level.VERY_SIMILAR :] = _IMPOSSIBLE
    strict = replace(
        start,
        m=_among_present(m),
        sharing=(_CLOSE_SHARING, *start.sharing),
        class_sizes=np.insert(start.class_sizes, 1, start.class_sizes[0]),
    )
    return _fit(strict, candidates, None)


def _fit(start: Model, candidates: Pairs, rivalry: _Rivalry | None) -> Linkage:
    """Learn ``m`` and the sizes of the classes by EM. Pairs that are not candidates count as unrelated."""
    model, lead_ratios = start, _LEADS_OF_MATCHES / _LEADS_OF_OTHERS
    may_change = np.array([each.may_change for each in start.comparisons])
    is_name = np.array([each.may_identify or each.personal == "name" for each in start.comparisons]) & ~may_change
    for _ in range(_EM_STEPS):
        class_log_odds = model.class_log_odds(candidates)
        if rivalry is not None:
            class_log_odds[0] += np.log(lead_ratios[rivalry.leads] * _gain_by_elimination(model, rivalry))
        log_odds = _against_the_rest(class_log_odds)
        linkage = Linkage(model, candidates, log_odds[0])

        chances = expit(log_odds)
        if rivalry is not None:
            if rivalry.lengths is not None:
                exclusive = _exclusive_chances(log_odds[0], candidates)
                chances[1] += chances[0] - exclusive  # A look-alike that loses to a rival is a relative.
                chances[0] = exclusive
            of_matches = _lead_shares(rivalry.leads, chances[0], _LEADS_OF_MATCHES)
            lead_ratios = of_matches / _lead_shares(rivalry.leads, 1 - chances[0], _LEADS_OF_OTHERS)
        counts = candidates.level_counts(chances[0])
        if rivalry is None and counts[~may_change][:, CONFLICTS].sum() < _PRIOR_PAIRS:
            # While conflicts are this few, a few relatives could teach the model that copies have different names.
            counts[:, CONFLICTS] = np.where(is_name[:, None], 0, counts[:, CONFLICTS])
        counts += _PRIOR_PAIRS * start.m
        model = replace(model, m=_with_few_conflicts(_among_present(counts)), class_sizes=chances.sum(axis=1) + 1)
        if np.allclose(model.class_sizes, linkage.model.class_sizes, rtol=_EM_TOLERANCE, atol=0):
            break
    return linkage


def _against_the_rest(class_log_odds: FloatArray) -> FloatArray:
    """Turn each class's log odds against unrelated rows into its log odds against all other classes."""
    rests = [np.delete(class_log_odds, each, axis=0) for each in range(len(class_log_odds))]
    return class_log_odds - [np.logaddexp.reduce(rest, axis=0, initial=0.0) for rest in rests]


def _among_present(counts: FloatArray) -> FloatArray:
    """Counts of levels as shares of the pairs that have both cells."""
    shares = counts / counts[:, Level.EQUAL :].sum(axis=1, keepdims=True)
    return np.maximum(shares, _IMPOSSIBLE)


def _with_few_conflicts(m: FloatArray) -> FloatArray:
    conflicts = m[:, CONFLICTS].sum(axis=1, keepdims=True)
    most = _MOST_CONFLICTS / (1 - _MOST_CONFLICTS) * (1 - conflicts)
    m[:, CONFLICTS] *= np.minimum(1, most / conflicts)
    return _among_present(m)


def _gain_by_elimination(model: Model, rivalry: _Rivalry) -> float:
    """The more rows are matched one to one, the fewer partners are left, and the likelier each of those is."""
    if rivalry.lengths is None:
        return 1.0
    unmatched_shares = np.maximum(1 - model.class_sizes[0] / np.array(rivalry.lengths), _LEAST_UNMATCHED_SHARE)
    return float(1 / unmatched_shares.prod())


def _exclusive_chances(log_odds: FloatArray, pairs: Pairs) -> FloatArray:
    """The chance of each pair, if it excludes every other pair that has one of its rows."""
    odds = np.exp(np.minimum(log_odds, 30))
    totals = np.bincount(pairs.first, odds)[pairs.first] + np.bincount(pairs.second, odds)[pairs.second] - odds
    return np.asarray(odds / (1 + totals))


def _lead_shares(leads: IntArray, weights: FloatArray, assumed: FloatArray) -> FloatArray:
    counts = np.bincount(leads, weights, len(assumed)) + _PRIOR_PAIRS * assumed
    return np.asarray(counts / counts.sum())
