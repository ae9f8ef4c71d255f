"""Say which columns and terms make up the distance between a query and its neighbour."""

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, IntArray, Points
from nearkin.data.table import Table
from nearkin.encoding.text import TextCoding
from nearkin.encoding.vectors import Encoding, part_scores
from nearkin.search.threads import blocks

_MOST_NAMED_COLUMNS = 2
_MOST_SHARED_TERMS = 5
_CELLS_PER_BLOCK = 2**21


def distance_columns(
    encoding: Encoding, queries: Table, stored: Table, asking: IntArray, answering: IntArray
) -> dict[str, AnyArray]:
    """The columns of an explanation that divide the distance between query ``asking[i]`` and row ``answering[i]``.

    Each of the table's columns has a share of the p-th power of that distance. The shares sum to 1, or to 0 at
    distance 0. Latitude and longitude split theirs equally.
    """
    names = [name for coding in encoding.codings for name in coding.columns]
    shares = np.empty((len(names), len(asking)))
    words = np.empty(len(asking), object)
    columns: dict[str, AnyArray] = {f"share_{name}": each for name, each in zip(names, shares, strict=True)}
    if not len(asking):
        return columns | {"differs_most": words}

    asked, instances = encoding.points(queries, queries=True), encoding.points(stored)
    owners = encoding.attributes[encoding.owners]
    column_counts = np.array([len(coding.columns) for coding in encoding.codings], np.intp)
    cells_per_pair = instances.size // stored.rows + len(names) + 1
    for span in blocks(len(asking), _CELLS_PER_BLOCK // cells_per_pair):
        ours, theirs = asked[asking[span]].astype(np.float64), instances[answering[span]].astype(np.float64)
        scores = part_scores(ours, theirs, owners, len(encoding.codings), encoding.p)
        shares[:, span] = (scores / _totals(scores)[:, None] / column_counts).T.repeat(column_counts, axis=0)
        words[span] = largest_shares(names, shares[:, span])

    for coding in (encoding.codings[at] for at in encoding.used):
        if isinstance(coding, TextCoding):
            name = coding.columns[0]
            ours = coding.as_query(coding.vectors(queries.columns[name]))[asking]
            theirs = coding.vectors(stored.columns[name])[answering]
            columns |= _term_columns(coding, ours, theirs, columns[f"share_{name}"])
    return columns | {"differs_most": words}


def largest_shares(names: list[str], shares: FloatArray) -> AnyArray:
    """A few words for each pair of rows, such as "age 62%, city 20%". ``shares`` has a row for each name."""
    remaining, pairs = shares.copy(), np.arange(shares.shape[1])
    words = np.full(len(pairs), "", object)
    for place in range(min(_MOST_NAMED_COLUMNS, len(names))):
        largest = remaining.argmax(axis=0)
        percents = np.rint(100 * remaining[largest, pairs]).astype(int)
        remaining[largest, pairs] = 0
        # There are far fewer distinct phrases than pairs, so each is written only once. A percentage has 101
        # possible values, so one integer key holds both the column and the percentage.
        keys, phrase_of_pair = np.unique(largest * 101 + percents, return_inverse=True)
        separator = ", " if place else ""
        phrases = [
            f"{separator}{names[column]} {percent}%" if percent else ""
            for column, percent in zip(*np.divmod(keys, 101), strict=True)
        ]
        words += np.array(phrases, object)[phrase_of_pair]
    return words


def _term_columns(coding: TextCoding, queries: Points, instances: Points, shares: FloatArray) -> dict[str, AnyArray]:
    """A text column's shares divided among its terms, and the weightiest terms that both texts have."""
    name, terms = coding.columns[0], coding.axis_names()
    squares = (queries - instances).power(2)
    term_shares = sparse.diags_array(shares / _totals(squares)) @ squares
    shared = (" ".join(list(each)[:_MOST_SHARED_TERMS]) for each in _by_name(queries.multiply(instances), terms))
    return {f"terms_{name}": _by_name(term_shares, terms), f"shared_{name}": np.fromiter(shared, dtype=object)}


def _totals(scores: Points) -> FloatArray:
    """The sum of each row, or 1 where that is 0, so that it can be divided by."""
    totals = scores.sum(axis=1)
    return np.where(totals > 0, totals, 1.0)


def _by_name(values: Points, names: list[str]) -> AnyArray:
    """For each row of a sparse array, a dict from the names of its axes to their values, largest first."""
    values = sparse.csr_array(values)
    dicts = np.empty(values.shape[0], object)
    for row, (first, end) in enumerate(zip(values.indptr[:-1], values.indptr[1:], strict=True)):
        entries = zip(values.data[first:end].tolist(), values.indices[first:end].tolist(), strict=True)
        dicts[row] = {names[axis]: value for value, axis in sorted(entries, reverse=True) if value}
    return dicts
