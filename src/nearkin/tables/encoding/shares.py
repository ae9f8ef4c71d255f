"""Say which columns and terms make up the distance between a query and its neighbour."""

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, Points
from nearkin.tables.encoding.text import TextCoding
from nearkin.tables.encoding.vectors import Encoding, part_scores

_NAMED_AT_MOST = 2
_SHARED_AT_MOST = 5


def column_shares(encoding: Encoding, queries: Points, instances: Points) -> dict[str, FloatArray]:
    """Each column's share of the distance to the power p between paired rows. They sum to 1, or to 0 at distance 0.

    Latitude and longitude split their share equally.
    """
    queries, instances = queries.astype(np.float64), instances.astype(np.float64)
    scores = part_scores(queries, instances, encoding.attributes[encoding.owners], len(encoding.codings), encoding.p)
    shares = scores / _totals(scores)[:, None]
    return {
        name: shares[:, at] / len(coding.columns)
        for at, coding in enumerate(encoding.codings)
        for name in coding.columns
    }


def term_columns(encoding: Encoding, queries: Points, instances: Points) -> dict[str, AnyArray]:
    """For each text column: every term's share of the distance, and the weightiest terms that both texts have."""
    if not encoding.has_text:
        return {}
    squares, products = (queries - instances).power(2), queries.multiply(instances)
    shares = sparse.diags_array(1 / _totals(squares)) @ squares
    columns = {}
    for at, coding in enumerate(encoding.codings):
        axes = np.flatnonzero(encoding.attributes[encoding.owners] == at)
        if isinstance(coding, TextCoding) and len(axes):
            name, names = coding.columns[0], coding.axis_names()
            common = (" ".join(list(terms)[:_SHARED_AT_MOST]) for terms in _by_name(products[:, axes], names))
            columns[f"terms_{name}"] = _by_name(shares[:, axes], names)
            columns[f"shared_{name}"] = np.fromiter(common, dtype=object)
    return columns


def largest_shares(shares: dict[str, FloatArray], pairs: int) -> AnyArray:
    """A few words for each pair of rows, such as "age 62%, city 20%"."""
    names, table = list(shares), np.column_stack([np.empty((pairs, 0)), *shares.values()])
    ranked = np.argsort(-table, axis=1, kind="stable")[:, :_NAMED_AT_MOST]
    words = (
        ", ".join(f"{names[at]} {row[at]:.0%}" for at in ranks if row[at] >= 0.005)
        for row, ranks in zip(table, ranked, strict=True)
    )
    return np.fromiter(words, dtype=object)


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
