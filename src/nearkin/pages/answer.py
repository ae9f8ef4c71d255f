"""The page for one answer, which ``Explanation.to_html`` writes and a notebook shows.

A page has a sheet for each query. This module decides what a sheet says, and ``templates/answer.html`` lays it out.
Every figure is computed and worded here, so the page's script only has to show one of them at a time.

A sheet is handed to other people, so it holds only what its answer rests on: the main comparables, in the columns
that mattered, with their places given relative to the query. "Comparables" is the appraiser's word for the neighbours.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray
from nearkin._compiled.distance import EARTH_RADIUS_KM
from nearkin.pages.drawings import (
    MOST_BARS,
    PERCENTAGE,
    Bar,
    Map,
    Range,
    Unit,
    WhatIf,
    WhatIfColumn,
    distance_and_direction,
    map_of,
    range_of,
    share_bars,
    short,
    signed_bars,
    what_if_control,
)
from nearkin.pages.html import Formatted, Grid, as_level, cell, in_quotes, percent

if TYPE_CHECKING:
    from nearkin.base.explanation import Section
    from nearkin.tabular.explanation import TableExplanation

_MOST_COMPARABLES = 6
_MOST_LINE_ITEMS = 8
_MOST_WHAT_IFS = 4
_WHAT_IF_KINDS = ("number", "date", "boolean", "category", "ordered")
# A column gets a line of its own if it has this share of all that the columns did for the query.
_NOTABLE_SHARE = 0.01
# Free text may say anything about a person, so it is quoted only if it has this larger share.
_NOTABLE_SHARE_OF_TEXT = 0.1


class Line(NamedTuple):
    """A line of the grid of comparables: the query's cell, and each comparable's cell with its adjustment."""

    label: str
    own: str
    cells: Sequence[str]
    amounts: Sequence[str] = ()
    is_total: bool = False


@dataclass
class Sheet:
    """All that the page says of one query. The parts that do not apply stay empty."""

    name: str
    heading: str
    answer: str
    statements: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)
    range: Range | None = None
    probabilities: list[Bar] = field(default_factory=list)
    comparables: list[str] = field(default_factory=list)
    rest: str = ""
    lines: list[Line] = field(default_factory=list)
    grid: Grid | None = None
    grid_note: str = ""
    effects: list[Bar] = field(default_factory=list)
    effects_note: str = ""
    map: Map | None = None
    what_ifs: list[WhatIf] = field(default_factory=list)
    what_if_subject: str = "the estimate"


class PageOptions(NamedTuple):
    """The arguments of ``to_html``. ``names`` has one for each query that the page shows."""

    target: str | Sequence[str] | None
    names: Sequence[str]
    level: float
    of: Any
    show_ids: bool

    def target_name(self, output: int = 0, n_outputs: int = 1) -> str | None:
        if self.target is not None and not isinstance(self.target, str):
            return self.target[output]
        return self.target if n_outputs == 1 else f"output {output}"


def plain_sheet(section: "Section", rows: pd.DataFrame, name: str, answer: Any, options: PageOptions) -> Sheet:
    """The sheet of any model but a table model: its printed table, with the votes or the terms as bars."""
    kept = [at for at, heading in enumerate(section.headings) if options.show_ids or heading != "id"]
    cells = [[Formatted(row[at]) if section.is_numeric[at] else row[at] for at in kept] for row in section.rows]
    if answer is None:
        sheet = Sheet(name, "Explanation", "", [section.title])
    else:
        outputs = [short(each) for each in np.atleast_1d(answer)]
        target = options.target_name() if len(outputs) == 1 else None
        sheet = Sheet(name, _heading("Prediction", target), ", ".join(outputs))
    if cells:
        sheet.grid, sheet.grid_note = Grid([section.headings[at] for at in kept], cells), " ".join(section.remarks)
    else:
        sheet.statements += section.remarks
    if {"term", "contribution"} <= set(rows):
        terms = rows.set_index("term")["contribution"]
        largest = terms.iloc[np.argsort(-terms.abs().to_numpy(), kind="stable")[:_MOST_LINE_ITEMS]]
        unit = Unit.suiting(terms.to_numpy())
        sheet.effects = signed_bars([(cell(term), "", amount) for term, amount in largest.items()], unit.signed)
        sheet.effects_note = "These are the largest terms of the model's sum."
    elif cells and {"target", "weight"} <= set(rows) and _is_vote_among_classes(rows):
        sheet.probabilities = share_bars(rows.groupby("target")["weight"].sum())
        sheet.statements.append("The bars show each class's share of the neighbours' vote.")
    return sheet


def _is_vote_among_classes(rows: pd.DataFrame) -> bool:
    """A regressor's targets are floats or times. A local fit may have negative weights, which are no shares."""
    return rows["target"].dtype.kind in "biuOUT" and (rows["weight"] >= 0).all() and np.isclose(rows["weight"].sum(), 1)


class TableEvidence(NamedTuple):
    """What a table model's explanation hands over for the page. Every query in it has an answer."""

    # Its targets are plain numbers. If the user's were times, ``decode`` turns them back.
    explanation: "TableExplanation"
    decode: Callable[[FloatArray], AnyArray] | None
    # A row for each query and comparable, with ``query``, ``id``, ``name``, ``vote`` and the columns of targets.
    comparables: pd.DataFrame
    # The cells of those comparables and of the queries, under the table's own column names.
    cells: pd.DataFrame
    queries: pd.DataFrame
    kinds: Mapping[str, str]


def unanswered_sheet(name: str) -> Sheet:
    return Sheet(name, "Prediction", "No answer", ["No stored row meets the conditions."])


def table_sheets(evidence: TableEvidence, options: PageOptions) -> list[list[Sheet]]:
    """For each query, its sheet, or a sheet for each output if the model has several."""
    explanation = evidence.explanation
    varied = [name for name, kind in explanation.column_types.items() if kind in _WHAT_IF_KINDS][:_MOST_WHAT_IFS]
    curves = {name: explanation.what_if(name, options.level) for name in varied}
    subjects = [_QueryEvidence.of(evidence, query, curves) for query in range(len(evidence.queries))]
    if explanation.classes is None:
        return _regression_sheets(evidence, subjects, options)
    return [[sheet] for sheet in _classification_sheets(evidence, subjects, options)]


@dataclass(frozen=True)
class _QueryEvidence:
    """One query, with its comparables from the largest vote down."""

    own: Mapping[str, Any]
    comparables: pd.DataFrame
    cells: pd.DataFrame
    curves: Mapping[str, pd.DataFrame]
    kinds: Mapping[str, str]
    time_column: str | None

    @classmethod
    def of(cls, evidence: TableEvidence, query: int, curves: Mapping[str, pd.DataFrame]) -> "_QueryEvidence":
        comparables = evidence.comparables
        comparables = comparables[(comparables["query"] == query) & (comparables["vote"] > 0)]
        comparables = comparables.sort_values("vote", ascending=False, kind="stable")
        return cls(
            own={name: cells.iloc[query] for name, cells in evidence.queries.items()},
            comparables=comparables,
            cells=evidence.cells.loc[comparables.index[:_MOST_COMPARABLES]],
            curves={name: curve[curve["query"] == query] for name, curve in curves.items()},
            kinds=evidence.kinds,
            time_column=evidence.explanation.time_column,
        )

    @property
    def main(self) -> pd.DataFrame:
        return self.comparables[:_MOST_COMPARABLES]

    @property
    def rest(self) -> pd.DataFrame:
        return self.comparables[_MOST_COMPARABLES:]

    @property
    def place(self) -> tuple[str, str] | None:
        """The names of the first latitude and longitude columns."""
        latitudes = [name for name, kind in self.kinds.items() if kind == "latitude"]
        longitudes = [name for name, kind in self.kinds.items() if kind == "longitude"]
        return (latitudes[0], longitudes[0]) if latitudes and longitudes else None

    def with_place_joined(self, amounts: pd.DataFrame) -> pd.DataFrame:
        """Add the longitude's amounts to the latitude's, so that a location is one item on the sheet."""
        if self.place is None or not set(self.place) <= set(amounts):
            return amounts
        latitude, longitude = self.place
        amounts = amounts.copy()
        amounts[latitude] += amounts.pop(longitude)
        return amounts

    def notable(self, sizes: pd.Series) -> list[str]:
        """The columns that get a line of their own, given how much each did for this query."""
        sizes = sizes[sizes.index.isin(list(self.own))]
        shares = (sizes / (sizes.sum() or 1)).sort_values(ascending=False, kind="stable")
        names = [
            name
            for name, share in shares.items()
            if share >= (_NOTABLE_SHARE_OF_TEXT if self.kinds[name] == "text" else _NOTABLE_SHARE)
        ]
        return names[:_MOST_LINE_ITEMS]

    def is_place(self, name: str) -> bool:
        return self.place is not None and name == self.place[0]

    def label(self, name: str) -> str:
        return "Location" if self.is_place(name) else short(name)

    def own_cell(self, name: str) -> str:
        return "" if self.is_place(name) else self.written(name, self.own[name])

    def written(self, name: str, value: Any) -> str:
        """A cell as text. Large whole numbers get separators if they are quantities, but not if they are codes."""
        return short(float(value) if self.kinds[name] == "number" and isinstance(value, np.integer | int) else value)

    def line(self, name: str, amounts: Sequence[str] = ()) -> Line:
        if self.is_place(name):
            return Line(self.label(name), "", [distance_and_direction(each) for each in self.offsets()], amounts)
        cells = [self.written(name, each) for each in self.cells[name]]
        return Line(self.label(name), self.own_cell(name), cells, amounts)

    def offsets(self) -> AnyArray:
        """Each main comparable's offset from the query, in km, as east + 1j * north. It is NaN without a place."""
        assert self.place is not None
        start = np.radians(np.array([self.own[name] for name in self.place], dtype=np.float64))
        ends = np.radians(self.cells[list(self.place)].to_numpy(np.float64, na_value=np.nan))
        (lat0, lon0), (lat, lon) = start, ends.T
        haversine = np.sin((lat - lat0) / 2) ** 2 + np.cos(lat0) * np.cos(lat) * np.sin((lon - lon0) / 2) ** 2
        distances = 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
        east = np.sin(lon - lon0) * np.cos(lat)
        north = np.cos(lat0) * np.sin(lat) - np.sin(lat0) * np.cos(lat) * np.cos(lon - lon0)
        return distances * np.exp(1j * np.arctan2(north, east))

    def sheet(self, name: str, heading: str, answer: str, options: PageOptions) -> Sheet:
        """A sheet with the parts that are the same for numbers and for classes."""
        sheet = Sheet(name, heading, answer)
        if self.place is not None:
            dates = None if self.time_column is None else self.cells[self.time_column].tolist()
            sheet.map = map_of(self.offsets(), dates)
        sheet.comparables = [short(each) if options.show_ids else "" for each in self.main["name"]]
        if len(self.rest):
            sheet.rest = "1 other" if len(self.rest) == 1 else f"{len(self.rest):,} others"
        return sheet

    def map_columns(self, notable: list[str]) -> list[str]:
        """The columns of place and date, if not among the ``notable``. Beside a map, they are always listed."""
        if self.place is None:
            return []
        return [name for name in (self.place[0], self.time_column) if name is not None and name not in notable]

    def share_line(self, label: str, column: str) -> Line:
        shares = [*self.main[column], self.rest[column].sum()] if len(self.rest) else self.main[column]
        return Line(label, "", [percent(share) for share in shares])


def _regression_sheets(
    evidence: TableEvidence, subjects: list[_QueryEvidence], options: PageOptions
) -> list[list[Sheet]]:
    explanation, count = evidence.explanation, len(subjects)
    predictions = explanation.predictions.reshape(count, -1)
    intervals = explanation.intervals(options.level).reshape(count, -1, 2)
    all_effects, adjustments = explanation.effects(), explanation.adjustments()
    sheets: list[list[Sheet]] = [[] for _ in subjects]
    for output in range(predictions.shape[1]):
        target = options.target_name(output, predictions.shape[1])
        suffix, effects = ("", all_effects) if predictions.shape[1] == 1 else (f"_{output}", all_effects[output])
        for query, subject in enumerate(subjects):
            answer, (low, high) = predictions[query, output], intervals[query, output]
            unit = Unit.suiting(np.array([answer, low, high, *subject.main[f"target{suffix}"]]), evidence.decode)
            sheet = subject.sheet(options.names[query], _heading("Estimate", target), unit.target(answer), options)
            sheet.statements.append(_interval_sentence(low, high, options.level, unit))
            sheet.range = range_of(low, answer, high, subject.main[f"adjusted{suffix}"].to_numpy())

            # The first column of the effects is the baseline, whatever it is called.
            baseline = effects.iloc[query, 0]
            own_effects = subject.with_place_joined(effects.iloc[[query], 1:]).iloc[0]
            amounts = _amounts(subject, adjustments[adjustments["query"] == query], suffix)
            typical_amounts = amounts.abs().mul(subject.comparables["vote"].to_numpy(), axis=0).sum()
            names = subject.notable(own_effects.abs().add(typical_amounts, fill_value=0))
            sheet.lines = _adjustment_lines(subject, names, amounts, suffix, target, unit)
            sheet.lines.append(subject.share_line("Weight in the answer", "vote"))
            sheet.grid_note = (
                "Each comparable is adjusted for the ways in which it differs from the query. The estimate, "
                f"{sheet.answer}, is the weighted mean of the adjusted values."
            )
            if sheet.rest:
                sheet.grid_note += " The last column is the weighted mean of the remaining comparables."
            if evidence.decode is not None:
                sheet.grid_note += " Adjustments are in days for dates, and in seconds for other times."
            sheet.effects = _effect_bars(subject, names, own_effects, baseline, answer, unit)
            sheet.effects_note = "Each is what the query's own value adds to a usual row."
            headings = {f"prediction{suffix}": "answer", f"low{suffix}": "low", f"high{suffix}": "high"}
            sheet.what_ifs = _what_ifs(subject, headings, answer, unit, options.level)
            sheets[query].append(sheet)
    return sheets


def _interval_sentence(low: float, high: float, level: float, unit: Unit) -> str:
    if not math.isfinite(high - low):
        return f"There are too few stored rows for a {as_level(level)} interval."
    return f"{as_level(level)} prediction interval: {unit.target(low)} to {unit.target(high)}"


def _amounts(subject: _QueryEvidence, adjustments: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """One query's adjustments, with a row for each of its comparables and a column for each of the table's."""
    amounts = adjustments.pivot(index="id", columns="column", values=f"amount{suffix}")
    return subject.with_place_joined(amounts.reindex(subject.comparables["id"]).fillna(0.0))


def _adjustment_lines(
    subject: _QueryEvidence, names: list[str], amounts: pd.DataFrame, suffix: str, target: str | None, unit: Unit
) -> list[Line]:
    """The lines of an appraiser's grid, from each comparable's own target down to its adjusted value."""

    def by_comparable(values: pd.Series) -> FloatArray:
        """The main comparables' values and the weighted mean of the others, rounded as they will be written."""
        main, rest = np.split(values.to_numpy(np.float64), [_MOST_COMPARABLES])
        if len(rest):
            main = np.append(main, np.average(rest, weights=subject.rest["vote"]))
        return np.round(main, unit.decimals)

    targets = by_comparable(subject.comparables[f"target{suffix}"])
    adjusted = by_comparable(subject.comparables[f"adjusted{suffix}"])
    lines = [Line(short(target or "Target"), "", [unit.target(each) for each in targets], is_total=True)]
    # The remainder is taken after rounding, so that every column of the grid adds up exactly as it is written.
    remainder = adjusted - targets
    for name in [*subject.map_columns(names), *names]:
        own_amounts = by_comparable(amounts[name]) if name in amounts else np.zeros(len(targets))
        remainder = remainder - own_amounts
        # A column in which a comparable matches the query leaves its place for an adjustment blank.
        lines.append(subject.line(name, [unit.signed(each) if each else "" for each in own_amounts]))
    remainder = np.round(remainder, unit.decimals)
    if remainder.any():
        label = _remainder_label(np.abs(remainder).max(), len(names), unit)
        lines.append(Line(label, "", [], [unit.signed(each) if each else "" for each in remainder]))
    lines.append(Line("Net adjustment", "", [], [unit.signed(each) for each in adjusted - targets]))
    lines.append(Line("Adjusted value", "", [unit.target(each) for each in adjusted], is_total=True))
    return lines


def _remainder_label(size: float, n_items: int, unit: Unit) -> str:
    """Rounding own_effects each line item, and the totals at either end, by at most half of the last digit."""
    return "Rounding" if size <= (n_items + 2) / 2 * 10.0**-unit.decimals else "All else"


def _classification_sheets(
    evidence: TableEvidence, subjects: list[_QueryEvidence], options: PageOptions
) -> list[Sheet]:
    explanation = evidence.explanation
    assert explanation.classes is not None and explanation.probabilities is not None
    classes, sets, sheets = explanation.classes.tolist(), explanation.sets(options.level), []
    target = options.target_name()
    for query, subject in enumerate(subjects):
        answer = explanation.predictions[query]
        probabilities = pd.Series(explanation.probabilities[query], index=pd.Index(classes, dtype=object))
        of = _class_explained(explanation, answer, options.of)
        sheet = subject.sheet(options.names[query], _heading("Prediction", target), short(answer), options)
        sheet.statements.append(f"Probability: {PERCENTAGE.target(probabilities.iloc[classes.index(answer)])}")
        if explanation.threshold is not None:
            label, least = explanation.threshold
            sheet.statements.append(f"The answer is {in_quotes([label])} if its probability is {least:.1%} or more.")
        plausible = in_quotes(sets[query][:MOST_BARS]) + (", among others" if len(sets[query]) > MOST_BARS else "")
        sheet.statements.append(f"The {as_level(options.level)} prediction set holds {plausible}.")
        sheet.probabilities = share_bars(probabilities)

        effects = explanation.take([query]).effects(of)
        baseline = effects.iloc[0, 0]
        own_effects = subject.with_place_joined(effects.iloc[:, 1:]).iloc[0]
        names = subject.notable(own_effects.abs())
        chance = probabilities.iloc[classes.index(of)]
        outcomes = [short(each) for each in subject.main["target"]]
        if len(subject.rest):
            weights = subject.rest["weight"]
            share_of_class = weights[subject.rest["target"] == of].sum() / (weights.sum() or 1)
            outcomes.append(f"{share_of_class:.0%} {short(of)}")
        sheet.lines = [Line(short(target or "Class"), "", outcomes, is_total=True)]
        sheet.lines += [subject.line(name) for name in [*subject.map_columns(names), *names]]
        sheet.lines.append(subject.share_line("Weight in the answer", "weight"))
        sheet.grid_note = (
            "These are the stored rows that are most like the query, in the columns that mattered most. "
            "The probability of a class is the total weight of the comparables that are of it."
        )
        sheet.effects = _effect_bars(subject, names, own_effects, baseline, chance, PERCENTAGE)
        sheet.effects_note = f"Each is what the query's own value adds to the probability of {in_quotes([of])}."
        sheet.what_if_subject = f"the probability of {in_quotes([of])}"
        heading = f"probability_{explanation.classes[classes.index(of)]}"
        sheet.what_ifs = _what_ifs(subject, {heading: "answer"}, chance, PERCENTAGE, options.level)
        sheets.append(sheet)
    return sheets


def _class_explained(explanation: "TableExplanation", predicted: Any, of: Any) -> Any:
    """The class whose probability the effects and the what-if controls are about."""
    assert explanation.classes is not None
    if of is not None:
        return of
    if explanation.threshold is not None:
        return explanation.threshold[0]
    return explanation.classes[-1] if len(explanation.classes) == 2 else predicted


def _effect_bars(
    subject: _QueryEvidence, names: list[str], own_effects: pd.Series, baseline: float, answer: float, unit: Unit
) -> list[Bar]:
    """Bars that lead from a usual row's answer to this one. As in the grid, the figures add up as they are written."""
    named = own_effects[[name for name in names if name in own_effects]].round(unit.decimals)
    named = named[named != 0].sort_values(key=np.abs, ascending=False, kind="stable")
    items = [(subject.label(name), subject.own_cell(name), move) for name, move in named.items()]
    remainder = round(answer, unit.decimals) - round(baseline, unit.decimals) - named.sum()
    if round(remainder, unit.decimals):
        items.append((_remainder_label(abs(remainder), len(items), unit), "", remainder))
    first, last = Bar("A usual row", "", unit.target(baseline)), Bar("This query", "", unit.target(answer))
    return [first, *signed_bars(items, unit.signed), last]


def _what_ifs(
    subject: _QueryEvidence, headings: Mapping[str, str], own_answer: float, unit: Unit, level: float
) -> list[WhatIf]:
    """The controls of one sheet. ``headings`` says which columns of a curve are its answer, low end and high end."""
    curves = {}
    for name, frame in subject.curves.items():
        curve = frame[["value", *headings]].rename(columns=headings).dropna(subset="answer")
        if "low" in curve and not np.isfinite(curve["high"] - curve["low"]).all():
            curve = curve.drop(columns=["low", "high"])
        if len(curve) > 1:
            curves[name] = curve
    if not curves:
        return []
    # All the curves have the same vertical scale, so that a steeper one shows a stronger effect.
    heights = np.concatenate([curve.drop(columns="value").to_numpy().ravel() for curve in curves.values()])
    scale = heights.min(), heights.max()
    controls = []
    for name, curve in curves.items():
        has_slider = subject.kinds[name] in ("number", "date")
        column = WhatIfColumn(name, has_slider, subject.own[name], functools.partial(subject.written, name))
        controls.append(what_if_control(column, curve, scale, own_answer, unit, level))
    return controls


def _heading(noun: str, target: str | None) -> str:
    return noun if target is None else f"{noun} of {short(target)}"
