"""Say which columns and terms make up the distance between a query and its neighbour."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.data.table import Table
from nearkin.encoding.text import TextCoding
from nearkin.encoding.vectors import Encoding, part_scores
from nearkin.search.threads import blocks

_NAMED_AT_MOST = 2
_SHARED_AT_MOST = 5
_CELLS_PER_BLOCK = 2**21


def distance_columns(
    encoding: Encoding, queries: Table, stored: Table, asking: IntArray, answering: IntArray
) -> dict[str, AnyArray]:
    """For pairs of a query and a stored row, each column's share of their distance to the power p, and its words.

    The shares sum to 1, or to 0 at distance 0. Latitude and longitude split theirs equally.
    """
    names = [name for coding in encoding.codings for name in coding.columns]
    sizes = np.array([len(coding.columns) for coding in encoding.codings], np.intp)
    shares, words = np.empty((len(names), len(asking))), np.empty(len(asking), object)
    if len(asking):
        asked, instances = encoding.points(queries, queries=True), encoding.points(stored)
        owners, of_scores = encoding.attributes[encoding.owners], _score_shares(encoding, queries, stored)
        for span in blocks(len(asking), _CELLS_PER_BLOCK // (instances.size // stored.rows + len(names) + 1)):
            pairs = asked[asking[span]].astype(np.float64), instances[answering[span]].astype(np.float64)
            scores = part_scores(*pairs, owners, len(sizes) + 1, encoding.p)
            scores = scores[:, :-1] + scores[:, -1:] * of_scores(asking[span], answering[span])
            shares[:, span] = (scores / _totals(scores)[:, None] / sizes).T.repeat(sizes, axis=0)
            words[span] = largest_shares(names, shares[:, span])
    columns: dict[str, AnyArray] = {f"share_{name}": each for name, each in zip(names, shares, strict=True)}
    for coding in encoding.codings if len(asking) else ():
        if isinstance(coding, TextCoding):
            name = coding.columns[0]
            ours, theirs = (coding.vectors(each.columns[name]) for each in (queries, stored))
            columns |= _term_columns(coding, coding.as_query(ours)[asking], theirs[answering], columns[f"share_{name}"])
    return columns | {"differs_most": words}


def _score_shares(encoding: Encoding, queries: Table, stored: Table) -> Callable[[IntArray, IntArray], FloatArray]:
    """How a gap between scores divides among the attributes in which two rows differ, by their contributions."""
    if (scorer := encoding.scorer) is None:
        return lambda asking, answering: np.zeros((1, 1))
    owners, shape = encoding.feature_layout(scorer.used).owners, (len(scorer.used), scorer.outputs)
    features = [encoding.features(each, scorer.used) for each in (queries, stored)]
    ours, theirs = (scorer.trees.contributions(each, owners, shape) for each in features)

    def shares(asking: IntArray, answering: IntArray) -> FloatArray:
        differs = part_scores(features[0][asking], features[1][answering], owners, len(scorer.used), 1) > 0
        gaps = differs * (np.abs(ours[asking] - theirs[answering]).sum(axis=2) + 1e-12)
        return gaps / _totals(gaps)[:, None]

    return shares


def _term_columns(coding: TextCoding, queries: Points, instances: Points, shares: FloatArray) -> dict[str, AnyArray]:
    """A text column's shares, divided among its terms; and the weightiest terms that both texts have."""
    squares, name, terms = (queries - instances).power(2), coding.columns[0], coding.axis_names()
    common = (" ".join(list(each)[:_SHARED_AT_MOST]) for each in _by_name(queries.multiply(instances), terms))
    return {
        f"terms_{name}": _by_name(sparse.diags_array(shares / _totals(squares)) @ squares, terms),
        f"shared_{name}": np.fromiter(common, dtype=object),
    }


def largest_shares(names: list[str], shares: FloatArray) -> AnyArray:
    """A few words for each pair of rows, such as "age 62%, city 20%"."""
    left, pairs = shares.copy(), np.arange(shares.shape[1])
    words = np.full(len(pairs), "", object)
    for place in range(min(_NAMED_AT_MOST, len(names))):
        largest = left.argmax(axis=0)
        keys, which = np.unique(largest * 101 + np.rint(100 * left[largest, pairs]).astype(int), return_inverse=True)
        phrases = [f"{', ' * bool(place)}{names[key // 101]} {key % 101}%" * bool(key % 101) for key in keys.tolist()]
        words += np.array(phrases, object)[which]
        left[largest, pairs] = 0
    return words


def _totals(scores: Points) -> FloatArray:
    totals = scores.sum(axis=1)
    return np.where(totals > 0, totals, 1.0)


def _by_name(values: Points, names: list[str]) -> AnyArray:
    """A dict for each row of a sparse array, largest value first."""
    values = sparse.csr_array(values)
    dicts = (
        {
            names[axis]: value
            for value, axis in sorted(zip(row.tolist(), axes.tolist(), strict=True), reverse=True)
            if value
        }
        for row, axes in zip(
            *(np.split(each, values.indptr[1:-1]) for each in (values.data, values.indices)), strict=True
        )
    )
    return np.fromiter(dicts, dtype=object)
