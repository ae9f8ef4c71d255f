"""A table model's explanation: the comparables behind each answer, in the table's own columns and values."""

import copy
import functools
from typing import Any, Self

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data, FloatArray
from nearkin.base.explanation import SHOWN_ROWS, Explanation, Section, cell_text, target_columns
from nearkin.base.targets import TargetCodec
from nearkin.base.validation import check_level
from nearkin.data.table import Column, Table, find_column
from nearkin.encoding.shares import distance_columns
from nearkin.neighbors.conformal import listed_labels
from nearkin.pages.answer import PageOptions, Sheet, TableEvidence, table_sheets, unanswered_sheet
from nearkin.search.neighborhoods import ranges
from nearkin.tabular import uncertainty
from nearkin.tabular.comparables import Comparables, find_comparables, stand_ins
from nearkin.tabular.effects import column_effects, split_adjustments, unused_name, usual_values
from nearkin.tabular.queries import TableLookup
from nearkin.tabular.state import has_column, stored_cells
from nearkin.tabular.validation import leak_message

MOST_CELLS = 400_000_000
_SHOWN_COLUMNS = 3
_MOST_NAMED = 5
_PRINTED_LEVEL = 0.9


class TableExplanation(Explanation):
    """The comparables behind a table model's predictions, and the part that each column played.

    It prints the first queries, each with its interval or set, the comparables that count most, and the columns that
    moved its prediction. It keeps the model's rows as they were, and builds its frames on demand.

    Attributes
    ----------
    predictions : ndarray of shape (queries,) or (queries, outputs)
        What ``predict`` gives for the same queries.
    probabilities : ndarray of shape (queries, classes), or None
        What ``predict_proba`` gives. For a regressor it is ``None``.
    classes : ndarray of shape (classes,), or None
    threshold : tuple or None
        The class and the probability that were given to ``with_threshold``.
    column_types : dict
        The type of each column that has a say, weightiest first.
    target_name, time_column : str or None
    cautions : list of str
        Sentences on what a reader should know before trusting these answers.
    """

    __module__ = "nearkin"

    def __init__(self, lookup: TableLookup, index: AnyArray | None, codec: TargetCodec) -> None:
        store, state = lookup.store, lookup.store.learned
        self._lookup, self._index, self._codec = lookup, index, codec
        self._comparables, self._estimates = find_comparables(lookup)
        super().__init__({}, codec.decode(lookup.predictions(self._estimates)))
        self.classes = store.labels[0].classes if store.labels else None
        self.threshold: tuple[Any, float] | None = None
        self.column_types = {name: state.schema.kinds[name] for name in state.predictor.columns_by_importance}
        self.target_name, self.time_column = state.target_name, state.time_column

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the comparables as a plain explanation, and no other row of the model."""
        columns, headings = self._entry_columns(self._entries(with_stand_ins=True))
        return functools.partial(Explanation, shown=self._printed_names(columns, headings)), (columns, self.predictions)

    @property
    def probabilities(self) -> FloatArray | None:
        return None if self.classes is None else self._estimates

    @property
    def cautions(self) -> list[str]:
        state = self._lookup.store.learned
        cautions = [leak_message(name) for name in state.leaking_columns]
        if state.is_stale:
            cautions.append(state.stale_message())
        return cautions + self._lookup.conditions.sentences(self._lookup.store)

    def to_frame(self, *, cells: bool = True, voters_only: bool = False) -> pd.DataFrame:
        """A row for each query and comparable. More than 400 million values are refused.

        Parameters
        ----------
        cells : bool, default=True
            Whether to add the comparables' own values, and each column's share of the distance.
        voters_only : bool, default=False
            Leave out the row that stands in for each class without a vote. Weights then lack those probabilities.
        """
        rows = len(self._comparables.rows)
        if self.classes is not None and not voters_only:
            rows += self._estimates.size
        # A frame has about 8 columns of its own. Each of the table's adds two: its cells and its share of the distance.
        width = 8 + 2 * len(self._lookup.table.columns) if cells else 8
        if rows * width > MOST_CELLS:
            raise ValueError(
                f"This frame would hold about {rows * width:,} values, and the limit is {MOST_CELLS:,}. "
                "Explain fewer queries at a time, or call to_frame(cells=False)."
            )
        columns, _ = self._entry_columns(self._entries(with_stand_ins=not voters_only), cells=cells)
        return pd.DataFrame(columns, copy=False)

    def effects(self, of: Any = None) -> pd.DataFrame:
        """How far each column moved each prediction away from that of a usual row.

        The frame has a row for each query. Its first column is ``baseline``, the mean prediction for usual rows, and
        one follows for each column of the table. They sum to the prediction, or to the probability of the class ``of``.
        With several outputs, the frame's columns are pairs of an output's position and a name.

        Parameters
        ----------
        of : label, optional
            A classifier's class. With two classes it is ``classes_[1]`` by default; with more, it must be given.
        """
        if self.classes is None and of is not None:
            raise ValueError(f"of names a class, but this model predicts numbers; got of={of!r}.")
        outputs = None if self.classes is None else [self._class_position(of)]
        baselines, effects = column_effects(self._lookup, self._estimates)
        used = self._lookup.store.learned.schema.used
        frames = []
        for output in outputs or range(baselines.shape[1]):
            columns = {unused_name("baseline", used): baselines[:, output]}
            for name in used:
                columns[name] = effects[name][:, output] if name in effects else np.zeros(len(baselines))
            frames.append(pd.DataFrame(columns))
        return frames[0] if len(frames) == 1 else pd.concat(dict(enumerate(frames)), axis=1)

    def adjustments(self) -> pd.DataFrame:
        """Each comparable's ``adjusted - target``, split among the columns in which it differs from its query.

        The frame has the columns ``query``, ``id``, ``column`` and ``amount``, in the target's unit. What no column
        accounts for stands under ``"other"``, so a comparable's amounts sum exactly to its adjustment. With several
        outputs there are ``amount_0``, ``amount_1`` and so on.
        """
        if self.classes is not None:
            raise ValueError("A classifier does not adjust its comparables. Use effects() to see what each column did.")
        store, comparables = self._lookup.store, self._comparables
        amounts, rest = split_adjustments(self._lookup, comparables.queries, comparables.rows, comparables.adjusted)
        amounts[unused_name("other", amounts)] = rest
        table = np.stack(list(amounts.values()), axis=1)
        is_listed = np.count_nonzero(table, axis=2) > 0
        is_listed[:, -1] = True  # The amount under "other" is listed even if it is 0.
        entries, columns = np.nonzero(is_listed)
        return pd.DataFrame(
            {
                "query": comparables.queries[entries],
                "id": store.take("ids", comparables.rows[entries]),
                "column": np.array(list(amounts), object)[columns],
                **target_columns(table[entries, columns], "amount"),
            }
        )

    def intervals(self, level: float = 0.9) -> AnyArray:
        """What a regressor's ``predict_interval`` gives for the same queries.

        Parameters
        ----------
        level : float, default=0.9
        """
        if self.classes is not None:
            raise ValueError("A classifier has sets, not intervals. Call sets().")
        evidence = self._lookup.evidence(warn=False)
        return self._codec.decode(uncertainty.intervals(self._lookup, evidence, check_level(level)))

    def sets(self, level: float = 0.9) -> list[list[Any]]:
        """What a classifier's ``predict_set`` gives for the same queries, with ``allow_empty=False``.

        Parameters
        ----------
        level : float, default=0.9
        """
        if self.classes is None:
            raise ValueError("A regressor has intervals, not sets. Call intervals().")
        evidence, level = self._lookup.evidence(warn=False), check_level(level)
        members = uncertainty.set_members(self._lookup, evidence, level, allow_empty=False, per_class=False)
        return listed_labels(self.classes, evidence.estimates, members)

    def queries(self) -> pd.DataFrame:
        """The queries' own cells as the model read them, under the index of the frame that held them."""
        schema, columns = self._lookup.store.learned.schema, self._lookup.table.columns
        return pd.DataFrame({name: schema.shown(column) for name, column in columns.items()}, index=self._index)

    def take(self, queries: Data) -> Self:
        """The explanation of only some queries, which are numbered again from 0.

        Parameters
        ----------
        queries : array-like of int
            Their positions.
        """
        positions = np.arange(len(self.predictions))[np.asarray(queries, np.int64)].reshape(-1)
        starts = np.searchsorted(self._comparables.queries, np.arange(len(self.predictions) + 1))
        sizes = np.diff(starts)[positions]
        comparables = self._comparables.take(ranges(starts[positions], sizes))
        part = copy.copy(self)
        part._comparables = comparables._replace(queries=np.repeat(np.arange(len(positions)), sizes))
        part._lookup = self._lookup.take(positions)
        part._index = positions if self._index is None else self._index[positions]
        part._estimates, part.predictions = self._estimates[positions], self.predictions[positions]
        return part

    def with_threshold(self, of: Any = None, threshold: float = 0.5) -> Self:
        """The explanation of a rule that predicts one class from some probability on, and else the likeliest other.

        Parameters
        ----------
        of : label, optional
            That class, as for ``effects``. It becomes the class that effects are given for by default.
        threshold : float, default=0.5
            The least probability at which it is predicted.
        """
        if self.classes is None:
            raise ValueError("A threshold needs a model that predicts classes.")
        if not 0 <= threshold <= 1:
            raise ValueError(f"threshold must be a probability from 0 to 1; got {threshold!r}.")
        position, ranked = self._class_position(of), self._estimates.copy()
        is_answered = ~np.isnan(ranked[:, position])
        ranked[is_answered, position] = np.where(ranked[is_answered, position] >= threshold, np.inf, -np.inf)
        ruled = copy.copy(self)
        ruled.predictions = self._lookup.predictions(ranked)
        ruled.threshold = self.classes.tolist()[position], float(threshold)
        return ruled

    def what_if(self, column: Any, level: float = 0.9) -> pd.DataFrame:
        """The answers if one cell of each query were another of its column's usual values, and all else stayed.

        The frame has the columns ``query`` and ``value``. They are followed by ``prediction``, ``low`` and ``high``,
        or by ``probability_<class>`` for each class. The query's own value is among the values.

        Parameters
        ----------
        column : str
            A column of numbers, dates or categories.
        level : float, default=0.9
            The level of a regressor's intervals.
        """
        lookup, schema = self._lookup, self._lookup.store.learned.schema
        name = find_column(column, schema.kinds, schema.named)
        if self.column_types.get(name) not in ("number", "date", "boolean", "category", "ordered"):
            raise ValueError(f"what_if needs a column of numbers, dates or categories that has a say; got {name!r}.")
        usual = usual_values(lookup.store, name)
        by_query = [pd.unique(np.append(usual, own)) for own in lookup.table.columns[name].values]
        by_query = [values if values.dtype == object else np.sort(values) for values in by_query]
        queries = np.repeat(np.arange(len(lookup)), [len(values) for values in by_query])
        varied, values = lookup.take(queries), Column(name, np.concatenate(by_query))
        varied = varied.with_cells(Table({**varied.table.columns, name: values}, len(queries)))
        columns = {"query": queries, "value": schema.shown(values)}
        evidence = varied.evidence(warn=False)
        if self.classes is not None:
            chances = zip(self.classes, evidence.estimates.T, strict=True)
            return pd.DataFrame(columns | {f"probability_{label}": each for label, each in chances})
        ends = uncertainty.intervals(varied, evidence, check_level(level))
        for heading, numbers in {"prediction": evidence.estimates, "low": ends[..., 0], "high": ends[..., 1]}.items():
            columns |= target_columns(self._codec.decode(numbers), heading)
        return pd.DataFrame(columns)

    def __copy__(self) -> Self:
        # Without this method, a copy would go through `__reduce__` and lose the model.
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def _class_position(self, of: Any) -> int:
        assert self.classes is not None
        labels = self.classes.tolist()
        if of is None and self.threshold is not None:
            of = self.threshold[0]
        if of is None and len(labels) <= 2:
            return len(labels) - 1
        if of not in labels:
            raise ValueError(f"of must name one of the classes {labels[:20]}; got {of!r}.")
        return labels.index(of)

    def _entries(self, *, with_stand_ins: bool) -> Comparables:
        """A copy of the comparables, which a frame may keep."""
        pieces = [self._comparables]
        if with_stand_ins and self.classes is not None:
            pieces += stand_ins(self._lookup, self._comparables, self._estimates)
        return Comparables.joined(pieces, self._lookup.store.target_shape)

    def _entry_columns(self, entries: Comparables, *, cells: bool = True) -> tuple[dict[str, Any], dict[str, str]]:
        """The frame's columns, and the heading that each of the table's own has, since its name may be taken."""
        store, rows = self._lookup.store, entries.rows
        schema, encoding = store.learned.schema, store.learned.predictor.encoding
        targets = store.take("targets", rows)
        columns = {"query": entries.queries, "id": store.take("ids", rows), "distance": entries.distances}
        columns |= target_columns(store.labels[0].values[targets] if store.labels else self._codec.decode(targets))
        columns |= {"weight": entries.weights, "vote": entries.votes}
        if not store.labels:
            columns |= target_columns(self._codec.decode(entries.adjusted), "adjusted")
        for name in ("exposure", "index"):
            if has_column(store, name):
                columns[unused_name(name, schema.kept)] = store.take(name, rows)
        if not cells:
            return columns, {}
        queries, of_query = np.unique(entries.queries, return_inverse=True)
        distinct_rows, of_row = np.unique(rows, return_inverse=True)
        asked, stored = self._lookup.table.take(queries), stored_cells(store, distinct_rows)
        shares = distance_columns(encoding, asked, stored, of_query, of_row)
        headings = {}
        for name, column in stored_cells(store, rows).columns.items():
            headings[name] = unused_name(name, columns.keys() | shares.keys())
            columns[headings[name]] = schema.shown(column)
        return columns | shares, headings

    def _printed_names(self, columns: dict[str, Any], headings: dict[str, str]) -> list[str]:
        """Those of the frame's columns that are printed."""
        schema = self._lookup.store.learned.schema
        own = [name for name in columns if name not in headings.values()]
        index = unused_name("index", schema.kept)
        names = [index] if index in own else []
        # Ids that merely count the rows tell a reader less than the frame's own index does.
        if not names or schema.id_column is not None or columns["id"].dtype.kind != "i":
            names.append("id")
        names += ["vote", *(name for name in own if name.startswith(("target", "adjusted", "exposure"))), "distance"]
        weightiest = list(self.column_types)[:_SHOWN_COLUMNS]
        names += [headings[name] for name in weightiest]
        names += [f"shared_{name}" for name in weightiest if f"shared_{name}" in own]
        if len(self._lookup.store.learned.predictor.attributes_by_importance) > 1:
            names.append("differs_most")
        return names

    def _query_name(self, query: int) -> str:
        return f"Query {query if self._index is None else self._index[query]}"

    def _sheets(self, queries: list[int], options: PageOptions) -> list[Sheet]:
        if self.classes is None and options.of is not None:
            raise ValueError(f"of names a class, but this model predicts numbers; got of={options.of!r}.")
        options = options._replace(target=options.target or self.target_name, level=check_level(options.level))
        answered = [query for query in queries if not np.isnan(self._estimates[query]).any()]
        by_query = {}
        if answered:
            named = options._replace(names=[options.names[query] for query in answered])
            by_query = dict(zip(answered, table_sheets(self.take(answered)._for_page(), named), strict=True))
        sheets = []
        for query in queries:
            sheets += by_query.get(query) or [unanswered_sheet(options.names[query])]
        for sheet in sheets:
            sheet.cautions = self.cautions
        return sheets

    def _for_page(self) -> TableEvidence:
        """All that the page needs, with the targets as plain numbers even if the user's are times."""
        schema, numeric = self._lookup.store.learned.schema, copy.copy(self)
        numeric._codec = TargetCodec()
        if self.classes is None:
            numeric.predictions = self._estimates
        columns, headings = numeric._entry_columns(self._comparables)
        cells = pd.DataFrame({name: columns[heading] for name, heading in headings.items()})
        comparables = pd.DataFrame({name: each for name, each in columns.items() if name not in headings.values()})
        has_ids = "id" in self._printed_names(columns, headings)
        comparables["name"] = columns["id" if has_ids else unused_name("index", schema.kept)]
        queries, kinds = self.queries(), dict(schema.kinds)
        if has_column(self._lookup.store, "exposure") and "exposure" not in cells:
            # The page treats the exposure as one more column in which a comparable can differ.
            cells["exposure"], kinds["exposure"] = columns["exposure"], "number"
            queries["exposure"] = 1.0 if self._lookup.exposure is None else self._lookup.exposure
        is_time = self._codec.form is not None and self._codec.form["kind"] != "number"
        return TableEvidence(numeric, self._codec.decode if is_time else None, comparables, cells, queries, kinds)

    def _sections(self, first_query: int) -> list[Section]:
        first = self.take(self._first_queries())
        verdicts, effects = first._verdicts(), first._effect_sentences()
        sections = []
        for query in self._first_queries():
            if np.isnan(self._estimates[query]).any():
                title = f"Query {first_query + query}: no prediction"
                sections.append(Section(title, [], [], [], ["No stored row meets the conditions."]))
            else:
                section = self._section(query, self._title(query, first_query) + verdicts[query])
                sections.append(section._replace(remarks=section.remarks + effects[query]))
        return sections

    def _section(self, query: int, title: str) -> Section:
        """One query's own cells, above those of the comparables with the largest votes."""
        votes = self._comparables.votes
        voters = np.flatnonzero((self._comparables.queries == query) & (votes > 0))
        shown = voters[np.argsort(-votes[voters], kind="stable")[:SHOWN_ROWS]]
        columns, headings = self._entry_columns(self._comparables.take(shown))
        names = self._printed_names(columns, headings)

        own_cells = {headings[name]: cells.iloc[0] for name, cells in self.take([query]).queries().items()}
        has_label = self._index is not None and self._index[query] != query
        label = f"query {cell_text(np.asarray(self._index)[query])}" if has_label else "query"
        rows = [[label, *(cell_text(own_cells.get(name, "")) for name in names[1:])]]
        for at in range(len(shown)):
            rows.append(
                [f"{votes[shown[at]]:.1%}" if name == "vote" else cell_text(columns[name][at]) for name in names]
            )
        is_numeric = [columns[name].dtype.kind in "iuf" for name in names]
        remark = f"Shown: {len(shown)} of {len(voters):,} comparables, with {votes[shown].sum():.0%} of the vote."
        return Section(title, [cell_text(name) for name in names], is_numeric, rows, [remark])

    def _verdicts(self) -> list[str]:
        """For each query, the end of its title: its interval, or its probability and its set."""
        store = self._lookup.store
        if len(store) < 2:
            return [""] * len(self.predictions)
        level = f"{_PRINTED_LEVEL:.0%} (stale)" if store.learned.is_stale else f"{_PRINTED_LEVEL:.0%}"
        verdicts = []
        if self.classes is None:
            for outputs in self.intervals(_PRINTED_LEVEL).reshape(len(self.predictions), -1, 2):
                spans = ", ".join(f"{cell_text(low)} to {cell_text(high)}" for low, high in outputs)
                verdicts.append(f", {level} interval {spans}")
            return verdicts
        for probabilities, labels in zip(self._estimates, self.sets(_PRINTED_LEVEL), strict=True):
            chance = f"probability {probabilities.max():.1%}"
            if self.threshold is not None:
                label, least = self.threshold
                own = probabilities[self._class_position(label)]
                chance = f"probability of {cell_text(label)} {own:.1%} against a threshold of {least:.1%}"
            listed = [cell_text(label) for label in labels[:_MOST_NAMED]]
            if len(labels) > _MOST_NAMED:
                listed.append("...")
            verdicts.append(f", {chance}, {level} set: {', '.join(listed)}")
        return verdicts

    def _effect_sentences(self) -> list[list[str]]:
        """For each query, a sentence for each output that names the columns with the largest effects."""
        baselines, effects = column_effects(self._lookup, self._estimates)
        sentences: list[list[str]] = [[] for _ in baselines]
        for query, of_query in enumerate(sentences):
            for output, subject in self._subjects(query).items():
                moves = {name: values[query, output] for name, values in effects.items()}
                largest = sorted(moves, key=lambda name: -abs(moves[name]))[:_MOST_NAMED]
                named = [name for name in largest if abs(moves[name]) > 0.01 * abs(moves[largest[0]])]
                if named:
                    listed = ", ".join(f"{cell_text(name)} {self._signed(moves[name])}" for name in named)
                    usual = self._codec.decode(baselines[query])[output]
                    start = cell_text(usual) if self.classes is None else f"{usual:.1%}"
                    of_query.append(f"From a usual {start}, these moved {subject}: {listed}.")
        return sentences

    def _subjects(self, query: int) -> dict[int, str]:
        """The outputs or the class whose effects are printed for a query, and what to call each."""
        if self.classes is not None:
            has_default = self.threshold is not None or len(self.classes) <= 2
            position = self._class_position(None) if has_default else int(self._estimates[query].argmax())
            return {position: f"the probability of {cell_text(self.classes[position])}"}
        if self._estimates.ndim == 1:
            return {0: "the prediction"}
        return {output: f"output {output}" for output in range(self._estimates.shape[1])}

    def _signed(self, effect: float) -> str:
        if self.classes is not None:
            return f"{effect:+.1%}"
        return f"+{cell_text(effect)}" if effect > 0 else cell_text(effect)

    def _endnotes(self, full_view: str) -> list[str]:
        notes = super()._endnotes(full_view)
        if len(self._lookup.table.columns) > _SHOWN_COLUMNS:
            cut = f"These are the weightiest columns: {full_view} has them all, with their shares of the distance."
            notes.insert(0, cut)
        return notes
