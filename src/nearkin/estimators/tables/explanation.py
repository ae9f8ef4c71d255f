"""Explanations in a table's own columns and values."""

from typing import Any

import numpy as np

from nearkin._arrays import AnyArray, FloatArray
from nearkin.estimators.base.explanation import Explanation
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.tables.columns.table import Table
from nearkin.tables.encoding.shares import column_shares, largest_shares, term_columns
from nearkin.tables.prediction import Search

_SHOWN_COLUMNS = 3


def table_explanation(
    search: Search,
    found: Neighborhoods,
    cells: Table,
    targets: AnyArray,
    weights: FloatArray,
    predictions: Any,
    **more: Any,
) -> Explanation:
    """A row per entry of ``found``, whose original values are ``cells``. ``more`` are further columns."""
    store, encoding = search.asked.store, search.encoding
    pairs = search.asked.points()[found.queries], store.take_points(found.rows)
    shares, terms = column_shares(encoding, *pairs), term_columns(encoding, *pairs)
    ids = store.take("ids", found.rows)
    columns = {"query": found.queries, "id": ids, "distance": found.distances, "target": targets, "weight": weights}
    columns |= more
    derived = {f"share_{name}": values for name, values in shares.items()} | terms
    derived["differs_most"] = largest_shares(shares, len(found.rows))
    headings = {}
    for name, column in cells.columns.items():
        heading = name
        while heading in columns or heading in derived:
            heading += "_"
        headings[name], columns[heading] = heading, store.learned.schema.shown(column)

    importance = encoding.column_weights(encoding.relevance)
    weightiest = sorted(importance, key=lambda name: -importance[name])[:_SHOWN_COLUMNS]
    shown = ["id", "distance", "target", "weight", *(headings[name] for name in weightiest)]
    shown += [f"shared_{name}" for name in weightiest if f"shared_{name}" in terms]
    shown += ["differs_most"] * (len(shares) > 1)
    is_cut = len(headings) > len(weightiest)
    note = "These are the weightiest columns: to_frame() has them all, with their shares of the distance." * is_cut
    return Explanation(columns | derived, np.asarray(predictions), shown=shown, note=note)
