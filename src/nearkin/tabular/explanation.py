"""Explanations in a table's own columns and values."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.base.explanation import SHOWN_QUERIES, SHOWN_ROWS, Explanation, Section, cell_text, target_columns
from nearkin.encoding.shares import distance_columns
from nearkin.neighbors.conformal import label_sets
from nearkin.tabular.comparables import Comparables, column_effects, find_comparables, stand_ins
from nearkin.tabular.question import Question
from nearkin.tabular.state import stored_cells

MOST_CELLS = 400_000_000
_SHOWN_COLUMNS = 3
_TRIED_COLUMNS, _NAMED_COLUMNS = 16, 5
_LEVEL = 0.9


class TableExplanation(Explanation):
    """The comparables behind a table model's predictions.

    It prints the first queries, each with its interval or set, the columns that moved its prediction, and the
    comparables that count most. It keeps the model's rows as they were, and builds its frames on demand.

    Attributes
    ----------
    predictions : ndarray of shape (queries,) or (queries, outputs)
        What ``predict`` gives for the same queries.
    """

    __module__ = "nearkin"

    # Turns targets from numbers into what the user gave, such as dates.
    _convert: Callable[[AnyArray], AnyArray] = staticmethod(np.asarray)

    def __init__(self, question: Question, index: AnyArray | None) -> None:
        self._question, self._store, self._index = question, question.store, index
        self._voters, self._estimates = find_comparables(question)
        self.predictions = question.predictions(self._estimates)
        encoding = self._store.learned.encoding
        importance = encoding.importance()
        self._attributes = sorted((each.columns for each in encoding.codings), key=lambda names: -importance[names[0]])
        is_cut = len(self._store.learned.schema.kept) > _SHOWN_COLUMNS
        self._note = (
            "These are the weightiest columns: to_frame() has them all, with their shares of the distance." * is_cut
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the comparables, and no other row of the model."""
        columns = {name: values.to_numpy() for name, values in self.to_frame().items()}
        shown = [name for name in self._shown if name in columns]
        return functools.partial(Explanation, shown=shown, note=self._note), (columns, self.predictions)

    def to_frame(self, *, cells: bool = True, voters_only: bool = False) -> pd.DataFrame:
        """A row for each query and comparable. More than 400 million values are refused.

        Parameters
        ----------
        cells : bool, default=True
            Whether to add the comparables' own values, and each column's share of the distance.
        voters_only : bool, default=False
            Leave out the row that stands in for each class without a vote. Weights then lack those probabilities.
        """
        entries, has_stand_ins = self._voters, bool(self._store.labels) and not voters_only
        count = len(entries.rows) + has_stand_ins * self._estimates.size
        if (size := count * (8 + cells * 2 * len(self._store.learned.schema.kept))) > MOST_CELLS:
            raise ValueError(
                f"This frame would hold about {size:,} values, and the limit is {MOST_CELLS:,}. "
                "Explain fewer queries at a time, or call to_frame(cells=False)."
            )
        more = stand_ins(self._question, entries, self._estimates) if has_stand_ins else ()
        entries = Comparables.joined([entries, *more], self._store.target_shape)  # A copy, which the frame may keep.
        return pd.DataFrame(self._entry_columns(entries, cells)[0], copy=False)

    def effects(self) -> pd.DataFrame:
        """How far each column moved each prediction, with a row per query and a column per column of the table.

        A column's effect is the prediction, less its mean over that column's usual values while the others stay. For
        a classifier it is in the probability of the predicted class. Latitude and longitude split theirs equally.
        With several outputs, a frame's columns are pairs of an output's position and a name.
        """
        effects = self._effects(np.arange(len(self.predictions)), self._attributes)
        places = {name: (at, len(names)) for at, names in enumerate(self._attributes) for name in names}
        used = [(name, *places[name]) for name in self._store.learned.schema.used]
        frames = [
            pd.DataFrame({name: each[at] / count for name, at, count in used}, range(len(effects)))
            for each in effects.T
        ]
        return frames[0] if len(frames) == 1 else pd.concat(dict(enumerate(frames)), axis=1)

    def _with_targets(self, convert: Callable[[AnyArray], AnyArray]) -> Explanation:
        twin = object.__new__(TableExplanation)
        vars(twin).update(vars(self), predictions=convert(self.predictions), _convert=convert)
        return twin

    def _effects(self, queries: IntArray, attributes: list[tuple[str, ...]]) -> FloatArray:
        effects = column_effects(self._question.of_queries(queries), attributes)
        if not self._store.labels:
            return effects
        return np.take_along_axis(effects, self._estimates[queries].argmax(axis=1)[:, None, None], axis=2)

    def _entry_columns(self, entries: Comparables, cells: bool = True) -> tuple[dict[str, Any], dict[str, str]]:
        """The frame's columns, and the heading of each of the table's own, since its name may be taken."""
        store, rows, (schema, encoding) = self._store, entries.rows, self._store.learned.layout
        targets = store.labels[0].values[store.take("targets", rows)] if store.labels else store.take("targets", rows)
        columns = {"query": entries.queries, "id": store.take("ids", rows), "distance": entries.distances}
        columns |= {**target_columns(self._convert(targets)), "weight": entries.weights, "vote": entries.votes}
        columns |= {} if store.labels else target_columns(self._convert(entries.adjusted), "adjusted")
        if "index" in store.segments[0].columns:
            columns[self._index_heading] = store.take("index", rows)
        derived, headings = {}, {}
        if cells:
            (queries, asking), (distinct, answering) = (
                np.unique(each, return_inverse=True) for each in (entries.queries, rows)
            )
            tables = self._question.table.take(queries), stored_cells(store, distinct)
            derived = distance_columns(encoding, *tables, asking, answering)
            for name, column in stored_cells(store, rows).columns.items():
                heading = name
                while heading in columns or heading in derived:
                    heading += "_"
                headings[name], columns[heading] = heading, schema.shown(column)
        return columns | derived, headings

    @property
    def _index_heading(self) -> str:
        return "index_" if "index" in self._store.learned.schema.kept else "index"

    @functools.cached_property
    def _printed(self) -> tuple[dict[str, Any], dict[str, str], IntArray]:
        """The columns and headings of the comparables that count most for the first queries, and those queries."""
        queries, votes = self._voters.queries, self._voters.votes
        entries = np.flatnonzero((queries < SHOWN_QUERIES) & (votes > 0))
        entries = entries[np.lexsort((-votes[entries], queries[entries]))]
        entries = entries[np.arange(len(entries)) - np.searchsorted(queries[entries], queries[entries]) < SHOWN_ROWS]
        return *self._entry_columns(self._voters.take(entries)), queries[entries]

    @functools.cached_property
    def _shown(self) -> list[str]:  # type: ignore[override]
        columns, headings, _ = self._printed
        own = [name for name in columns if name not in headings.values()]
        has_index = self._index_heading in own
        has_ids = not has_index or self._store.learned.schema.id_column is not None or columns["id"].dtype.kind != "i"
        shown = [self._index_heading] * has_index + ["id"] * has_ids + ["vote"]
        shown += [name for name in own if name.startswith(("target", "adjusted"))] + ["distance"]
        weightiest = [name for names in self._attributes for name in names][:_SHOWN_COLUMNS]
        shown += [headings[name] for name in weightiest]
        shown += [f"shared_{name}" for name in weightiest if f"shared_{name}" in own]
        return shown + ["differs_most"] * (len(self._attributes) > 1)

    def _is_number(self, name: str) -> bool:
        return self._printed[0][name].dtype.kind in "iuf"

    def _sections(self, first_query: int) -> list[Section]:
        (columns, headings, owners), schema = self._printed, self._store.learned.schema
        first, tried = np.arange(len(self.predictions))[:SHOWN_QUERIES], self._attributes[:_TRIED_COLUMNS]
        question, effects = self._question.of_queries(first), self._effects(first, tried)
        sections = []
        names, is_numeric = list(map(cell_text, self._shown)), list(map(self._is_number, self._shown))
        asked = {headings[name]: schema.shown(column) for name, column in question.table.columns.items()}
        for query, uncertainty in enumerate(self._uncertainty(question)):
            if not len(entries := np.flatnonzero(owners == query)):
                title = f"Query {first_query + query}: no prediction"
                sections.append(Section(title, [], [], [], ["No stored row meets the conditions."]))
                continue
            title = self._title(query, first_query)
            label = (
                "query"
                if self._index is None or self._index[query] == query
                else f"query {cell_text(self._index[query])}"
            )
            rows = [[label, *(cell_text(asked[name][query]) if name in asked else "" for name in self._shown[1:])]]
            rows += [
                [f"{columns[name][at]:.1%}" if name == "vote" else cell_text(columns[name][at]) for name in self._shown]
                for at in entries
            ]
            voters, share = (
                np.count_nonzero(self._voters.votes[self._voters.queries == query]),
                columns["vote"][entries].sum(),
            )
            lines = [f"Shown: {len(entries)} of {voters:,} comparables, with {share:.0%} of the vote."]
            for output, its in enumerate(effects[query].T):
                largest = [
                    at for at in np.argsort(-np.abs(its))[:_NAMED_COLUMNS] if abs(its[at]) > 0.01 * np.abs(its).max()
                ]
                moves = ", ".join(f"{cell_text('+'.join(tried[at]))} {self._signed(its[at])}" for at in largest)
                moved = (
                    "probability"
                    if self._store.labels
                    else "prediction"
                    if effects.shape[2] == 1
                    else f"output {output}"
                )
                lines += [f"Against their usual values, these moved the {moved}: {moves}."] * bool(largest)
            sections.append(Section(title + uncertainty, names, is_numeric, rows, lines))
        return sections

    def _signed(self, effect: float) -> str:
        return f"{effect:+.1%}" if self._store.labels else "+" * bool(effect > 0) + cell_text(effect)

    def _uncertainty(self, question: Question) -> list[str]:
        """The end of each query's title."""
        if len(self._store) < 2:
            return [""] * question.table.rows
        record, evidence = question.record(), question.evidence(warn=False)
        level = f"{_LEVEL:.0%}" + " (stale)" * self._store.learned.is_stale
        if self._store.labels:
            sets = label_sets(self._store, [record], [evidence], _LEVEL, False)
            words = [
                ", ".join(map(cell_text, each[:_NAMED_COLUMNS])) + ", ..." * (len(each) > _NAMED_COLUMNS)
                for each in sets
            ]
            return [
                f", probability {its.max():.1%}, {level} set: {each}"
                for its, each in zip(evidence.estimates, words, strict=True)
            ]
        ends = self._convert(record.intervals(evidence, _LEVEL)).reshape(question.table.rows, -1, 2)
        return [f", {level} interval " + ", ".join(" to ".join(map(cell_text, each)) for each in its) for its in ends]
