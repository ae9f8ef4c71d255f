"""The page for one answer, which ``Explanation.to_html`` writes and a notebook shows.

A page has a sheet for each query. This module decides what a sheet says, and ``templates/answer.html`` lays it out.
Every figure is computed and worded here, so the page's script only has to show one of them at a time.

A sheet is handed to other people, so it holds only what its answer rests on: the main comparables, in the columns
that mattered, with their places given relative to the query.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, FloatArray
from nearkin._html import Formatted, Grid, cell, in_quotes, percent, rounded

if TYPE_CHECKING:
    from nearkin.base.explanation import Section
    from nearkin.tabular.explanation import TableExplanation

_MOST_COMPARABLES = 6
_MOST_LINE_ITEMS = 8
_MOST_BARS = 6
_MOST_WHAT_IFS = 4
_WHAT_IF_KINDS = ("number", "date", "boolean", "category", "ordered")
# A column gets a line of its own if it has this share of all that the columns did for the query.
_NOTABLE_SHARE = 0.01
# Free text may say anything about a person, so it is quoted only if it has this larger share.
_NOTABLE_SHARE_OF_TEXT = 0.1
_LONGEST_CELL = 48
_EARTH_RADIUS_KM = 6371.0088
_COMPASS = ("N", "NE", "E", "SE", "S", "SW", "W", "NW")
# These two are in the units of the map's drawing, in which the query is at the origin.
_MAP_RADIUS = 88
_BADGE_SPACING = 17


class Bar(NamedTuple):
    """A line of a bar chart. ``start`` and ``width`` are percentages of the chart's width. A total has no bar."""

    label: str
    detail: str
    figure: str
    start: float = 0.0
    width: float = 0.0
    style: str = "total"


class Line(NamedTuple):
    """A line of the grid of comparables: the query's cell, and each comparable's cell with its adjustment."""

    label: str
    own: str
    cells: Sequence[str]
    amounts: Sequence[str] = ()
    is_total: bool = False


class Range(NamedTuple):
    """Where the interval's ends, the answer and the adjusted comparables lie along one axis, in percent."""

    low: float
    answer: float
    high: float
    comparables: Sequence[float]


class Marker(NamedTuple):
    """A comparable on the map. Its numbered badge is moved off the spot where another one is in the way."""

    number: int
    spot: complex
    badge: complex
    caption: str


class Map(NamedTuple):
    markers: list[Marker]
    # The radius of each ring around the query, with its label.
    rings: list[tuple[float, str]]
    # The labels go on the side of the map that has fewer comparables.
    has_labels_above: bool


class Step(NamedTuple):
    """One value that a what-if control can take. ``x`` and ``y`` place it on the curve, in percent."""

    value: str
    figure: str
    sentence: str
    x: float
    y: float
    is_own: bool


class WhatIf(NamedTuple):
    """A column's control. Numbers and dates get a slider with a curve, and categories get a list to choose from."""

    column: str
    steps: list[Step]
    # The (x, y) points of the curve and of the outline of its interval. A list has neither.
    curve: Sequence[tuple[float, float]] = ()
    band: Sequence[tuple[float, float]] = ()
    # The labels at the left, right, bottom and top of the curve.
    axes: Sequence[str] = ()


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
    """The sheet of a model that knows no columns: its printed table, with the votes or the terms as bars."""
    kept = [at for at, heading in enumerate(section.headings) if options.show_ids or heading != "id"]
    cells = [[Formatted(row[at]) if section.is_numeric[at] else row[at] for at in kept] for row in section.rows]
    if answer is None:
        sheet = Sheet(name, "Explanation", "", [section.title])
    else:
        outputs = [_short(each) for each in np.atleast_1d(answer)]
        target = options.target_name() if len(outputs) == 1 else None
        sheet = Sheet(name, _heading("Prediction", target), ", ".join(outputs))
    if cells:
        sheet.grid, sheet.grid_note = Grid([section.headings[at] for at in kept], cells), " ".join(section.remarks)
    else:
        sheet.statements += section.remarks
    if {"term", "contribution"} <= set(rows):
        terms = rows.set_index("term")["contribution"]
        largest = terms.iloc[np.argsort(-terms.abs().to_numpy(), kind="stable")[:_MOST_LINE_ITEMS]]
        unit = _Unit.suiting(terms.to_numpy())
        sheet.effects = _signed_bars([(cell(term), "", amount) for term, amount in largest.items()], unit.signed)
        sheet.effects_note = "These are the largest terms of the model's sum."
    elif cells and {"target", "weight"} <= set(rows) and _is_vote_among_classes(rows):
        sheet.probabilities = _share_bars(rows.groupby("target")["weight"].sum())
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
    subjects = [_Subject.of(evidence, query, curves) for query in range(len(evidence.queries))]
    if explanation.classes is None:
        return _regression_sheets(evidence, subjects, options)
    return [[sheet] for sheet in _classification_sheets(evidence, subjects, options)]


@dataclass(frozen=True)
class _Subject:
    """One query, with its comparables from the largest vote down."""

    own: Mapping[str, Any]
    comparables: pd.DataFrame
    cells: pd.DataFrame
    curves: Mapping[str, pd.DataFrame]
    kinds: Mapping[str, str]
    time_column: str | None

    @classmethod
    def of(cls, evidence: TableEvidence, query: int, curves: Mapping[str, pd.DataFrame]) -> "_Subject":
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
        """Amounts by column, in which the latitude stands for the whole location."""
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
        return "Location" if self.is_place(name) else _short(name)

    def own_cell(self, name: str) -> str:
        return "" if self.is_place(name) else self.written(name, self.own[name])

    def written(self, name: str, value: Any) -> str:
        """A cell as text. Large whole numbers get separators if they are quantities, but not if they are codes."""
        return _short(float(value) if self.kinds[name] == "number" and isinstance(value, np.integer | int) else value)

    def line(self, name: str, amounts: Sequence[str] = ()) -> Line:
        if self.is_place(name):
            return Line(self.label(name), "", [_distance_and_direction(each) for each in self.offsets()], amounts)
        cells = [self.written(name, each) for each in self.cells[name]]
        return Line(self.label(name), self.own_cell(name), cells, amounts)

    def offsets(self) -> AnyArray:
        """The way from the query to each main comparable, in km, as east + 1j * north. It is NaN without a place."""
        assert self.place is not None
        start = np.radians(np.array([self.own[name] for name in self.place], dtype=np.float64))
        ends = np.radians(self.cells[list(self.place)].to_numpy(np.float64, na_value=np.nan))
        (lat0, lon0), (lat, lon) = start, ends.T
        haversine = np.sin((lat - lat0) / 2) ** 2 + np.cos(lat0) * np.cos(lat) * np.sin((lon - lon0) / 2) ** 2
        distances = 2 * _EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.minimum(haversine, 1)))
        east = np.sin(lon - lon0) * np.cos(lat)
        north = np.cos(lat0) * np.sin(lat) - np.sin(lat0) * np.cos(lat) * np.cos(lon - lon0)
        return distances * np.exp(1j * np.arctan2(north, east))

    def sheet(self, name: str, heading: str, answer: str, options: PageOptions) -> Sheet:
        """A sheet with the parts that are the same for numbers and for classes."""
        sheet = Sheet(name, heading, answer, map=_map(self))
        sheet.comparables = [_short(each) if options.show_ids else "" for each in self.main["name"]]
        if len(self.rest):
            sheet.rest = "1 other" if len(self.rest) == 1 else f"{len(self.rest):,} others"
        return sheet

    def context(self, notable: list[str]) -> list[str]:
        """Where there is a map, the comparables' places and dates are listed even if they changed little."""
        if self.place is None:
            return []
        return [name for name in (self.place[0], self.time_column) if name is not None and name not in notable]

    def share_line(self, label: str, column: str) -> Line:
        shares = [*self.main[column], self.rest[column].sum()] if len(self.rest) else self.main[column]
        return Line(label, "", [percent(share) for share in shares])


@dataclass(frozen=True)
class _Unit:
    """Writes targets and their differences with the same number of decimals, so that they can be added by eye."""

    decimals: int
    decode: Callable[[FloatArray], AnyArray] | None = None

    @classmethod
    def suiting(cls, values: FloatArray, decode: Callable[[FloatArray], AnyArray] | None = None) -> "_Unit":
        """Enough decimals for three digits of the values' range."""
        values = values[np.isfinite(values)]
        size = (np.ptp(values) or np.abs(values).max()) if len(values) else 0
        if size < 1e-9 * np.abs(values).max(initial=0):
            size = np.abs(values).max()
        return cls(max(0, 2 - math.floor(math.log10(size or 1))), decode)

    def number(self, value: float, sign: str = "") -> str:
        if not math.isfinite(value):
            return rounded(value)
        is_extreme = self.decimals > 9 or abs(value) >= 1e15
        return (f"{value:{sign}z.4g}" if is_extreme else f"{value:{sign}z,.{self.decimals}f}").replace("-", "−")

    def target(self, value: float) -> str:
        return self.number(value) if self.decode is None else cell(self.decode(np.array([value]))[0])

    def signed(self, amount: float) -> str:
        return self.number(amount, "+") if round(amount, self.decimals) else self.number(0.0)


def _regression_sheets(evidence: TableEvidence, subjects: list[_Subject], options: PageOptions) -> list[list[Sheet]]:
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
            unit = _Unit.suiting(np.array([answer, low, high, *subject.main[f"target{suffix}"]]), evidence.decode)
            sheet = subject.sheet(options.names[query], _heading("Estimate", target), unit.target(answer), options)
            sheet.statements.append(_interval_sentence(low, high, options.level, unit))
            sheet.range = _range(low, answer, high, subject.main[f"adjusted{suffix}"].to_numpy())

            # The first column of the effects is the baseline, whatever it is called.
            baseline, moves = effects.iloc[query, 0], subject.with_place_joined(effects.iloc[[query], 1:]).iloc[0]
            amounts = _amounts(subject, adjustments[adjustments["query"] == query], suffix)
            typical_amounts = amounts.abs().mul(subject.comparables["vote"].to_numpy(), axis=0).sum()
            names = subject.notable(moves.abs().add(typical_amounts, fill_value=0))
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
            sheet.effects = _effect_bars(subject, names, moves, baseline, answer, unit)
            sheet.effects_note = "Each is what the query's own value adds to a usual row."
            headings = {f"prediction{suffix}": "answer", f"low{suffix}": "low", f"high{suffix}": "high"}
            sheet.what_ifs = _what_ifs(subject, headings, answer, unit, options.level)
            sheets[query].append(sheet)
    return sheets


def _interval_sentence(low: float, high: float, level: float, unit: _Unit) -> str:
    if not math.isfinite(high - low):
        return f"There are too few stored rows for a {level:.0%} interval."
    return f"{level:.0%} prediction interval: {unit.target(low)} to {unit.target(high)}"


def _range(low: float, answer: float, high: float, adjusted: FloatArray) -> Range | None:
    if not 0 < high - low < math.inf:
        return None
    places = 2 + 0.96 * _in_percent(np.array([low, answer, high, *adjusted]))
    return Range(places[0], places[1], places[2], places[3:].tolist())


def _amounts(subject: _Subject, adjustments: pd.DataFrame, suffix: str) -> pd.DataFrame:
    """One query's adjustments, with a row for each of its comparables and a column for each of the table's."""
    amounts = adjustments.pivot(index="id", columns="column", values=f"amount{suffix}")
    return subject.with_place_joined(amounts.reindex(subject.comparables["id"]).fillna(0.0))


def _adjustment_lines(
    subject: _Subject, names: list[str], amounts: pd.DataFrame, suffix: str, target: str | None, unit: _Unit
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
    lines = [Line(_short(target or "Target"), "", [unit.target(each) for each in targets], is_total=True)]
    # The remainder is taken after rounding, so that every column of the grid adds up exactly as it is written.
    remainder = adjusted - targets
    for name in [*subject.context(names), *names]:
        own_amounts = by_comparable(amounts[name]) if name in amounts else np.zeros(len(targets))
        remainder = remainder - own_amounts
        # A column in which a comparable matches the query leaves its place for an adjustment blank.
        lines.append(subject.line(name, [unit.signed(each) if each else "" for each in own_amounts]))
    remainder = np.round(remainder, unit.decimals)
    if remainder.any():
        lines.append(Line("All else", "", [], [unit.signed(each) if each else "" for each in remainder]))
    lines.append(Line("Net adjustment", "", [], [unit.signed(each) for each in adjusted - targets]))
    lines.append(Line("Adjusted value", "", [unit.target(each) for each in adjusted], is_total=True))
    return lines


class _Percentage(_Unit):
    """Writes probabilities in percent, and their differences in percentage points."""

    def number(self, value: float, sign: str = "") -> str:
        return f"{100 * value:{sign}z.1f}".replace("-", "−")

    def target(self, value: float) -> str:
        # A probability from stored rows is never quite 0 or 1, and should not be rounded to look so.
        if 0 < value < 0.0005:
            return "below 0.1%"
        return "above 99.9%" if 0.9995 < value < 1 else percent(value)

    def signed(self, amount: float) -> str:
        return f"{super().signed(amount)} points"


_PERCENTAGE = _Percentage(decimals=3)


def _classification_sheets(evidence: TableEvidence, subjects: list[_Subject], options: PageOptions) -> list[Sheet]:
    explanation = evidence.explanation
    assert explanation.classes is not None and explanation.probabilities is not None
    classes, sets, sheets = explanation.classes.tolist(), explanation.sets(options.level), []
    target = options.target_name()
    for query, subject in enumerate(subjects):
        answer = explanation.predictions[query]
        probabilities = pd.Series(explanation.probabilities[query], index=pd.Index(classes, dtype=object))
        of = _class_explained(explanation, answer, options.of)
        sheet = subject.sheet(options.names[query], _heading("Prediction", target), _short(answer), options)
        sheet.statements.append(f"Probability: {_PERCENTAGE.target(probabilities.iloc[classes.index(answer)])}")
        if explanation.threshold is not None:
            label, least = explanation.threshold
            sheet.statements.append(f"The answer is {in_quotes([label])} if its probability is {least:.1%} or more.")
        plausible = in_quotes(sets[query][:_MOST_BARS]) + (", among others" if len(sets[query]) > _MOST_BARS else "")
        sheet.statements.append(f"The {options.level:.0%} prediction set holds {plausible}.")
        sheet.probabilities = _share_bars(probabilities)

        effects = explanation.take([query]).effects(of)
        baseline, moves = effects.iloc[0, 0], subject.with_place_joined(effects.iloc[:, 1:]).iloc[0]
        names, chance = subject.notable(moves.abs()), probabilities.iloc[classes.index(of)]
        outcomes = [_short(each) for each in subject.main["target"]]
        if len(subject.rest):
            weights = subject.rest["weight"]
            outcomes.append(f"{weights[subject.rest['target'] == of].sum() / (weights.sum() or 1):.0%} {_short(of)}")
        sheet.lines = [Line(_short(target or "Class"), "", outcomes, is_total=True)]
        sheet.lines += [subject.line(name) for name in [*subject.context(names), *names]]
        sheet.lines.append(subject.share_line("Weight in the answer", "weight"))
        sheet.grid_note = (
            "These are the stored rows that are most like the query, in the columns that mattered most. "
            "The probability of a class is the total weight of the comparables that are of it."
        )
        sheet.effects = _effect_bars(subject, names, moves, baseline, chance, _PERCENTAGE)
        sheet.effects_note = f"Each is what the query's own value adds to the probability of {in_quotes([of])}."
        sheet.what_if_subject = f"the probability of {in_quotes([of])}"
        heading = f"probability_{explanation.classes[classes.index(of)]}"
        sheet.what_ifs = _what_ifs(subject, {heading: "answer"}, chance, _PERCENTAGE, options.level)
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
    subject: _Subject, names: list[str], moves: pd.Series, baseline: float, answer: float, unit: _Unit
) -> list[Bar]:
    """The way from a usual row's answer to this one. As in the grid, the figures add up as they are written."""
    named = moves[[name for name in names if name in moves]].round(unit.decimals)
    named = named[named != 0].sort_values(key=np.abs, ascending=False, kind="stable")
    items = [(subject.label(name), subject.own_cell(name), move) for name, move in named.items()]
    remainder = round(answer, unit.decimals) - round(baseline, unit.decimals) - named.sum()
    if round(remainder, unit.decimals):
        items.append(("All else", "", remainder))
    first, last = Bar("A usual row", "", unit.target(baseline)), Bar("This query", "", unit.target(answer))
    return [first, *_signed_bars(items, unit.signed), last]


def _signed_bars(items: Sequence[tuple[str, str, float]], signed: Callable[[float], str]) -> list[Bar]:
    """Bars that grow to the right or the left of a common zero, from each item's label, detail and amount."""
    zero, *ends = _in_percent(np.array([0.0, *(amount for _, _, amount in items)]))
    return [
        Bar(label, detail, signed(amount), min(zero, end), abs(end - zero), "up" if amount > 0 else "down")
        for (label, detail, amount), end in zip(items, ends, strict=True)
    ]


def _share_bars(shares: pd.Series) -> list[Bar]:
    largest = shares.sort_values(ascending=False, kind="stable").iloc[:_MOST_BARS]
    return [Bar(_short(label), "", _PERCENTAGE.target(share), 0, 100 * share, "up") for label, share in largest.items()]


def _what_ifs(
    subject: _Subject, headings: Mapping[str, str], own_answer: float, unit: _Unit, level: float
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
    return [_what_if(subject, name, curve, scale, own_answer, unit, level) for name, curve in curves.items()]


def _what_if(
    subject: _Subject,
    name: str,
    curve: pd.DataFrame,
    scale: tuple[float, float],
    own_answer: float,
    unit: _Unit,
    level: float,
) -> WhatIf:
    has_slider = subject.kinds[name] in ("number", "date")
    if has_slider:
        curve = curve.sort_values("value", na_position="first", kind="stable")
    else:
        curve = curve.sort_values("answer", ascending=False, kind="stable")
    is_empty, own = curve["value"].isna().to_numpy(), subject.own[name]
    is_own = is_empty if pd.isna(own) else (curve["value"] == own).fillna(False).to_numpy(bool)
    x = np.zeros(len(curve))
    if has_slider:
        # An empty cell stands apart, to the left of the curve.
        margin = 8 if is_empty.any() else 0
        x[~is_empty] = margin + (1 - margin / 100) * _in_percent(_on_a_line(curve["value"][~is_empty]))
    y = {heading: 100 - _in_percent(curve[heading].to_numpy(), *scale) for heading in curve.columns[1:]}

    steps = []
    for at, row in enumerate(curve.itertuples()):
        value = "empty" if is_empty[at] else subject.written(name, row.value)
        change = "as asked" if is_own[at] else unit.signed(row.answer - own_answer)
        sentence = f"{value} → {unit.target(row.answer)} ({change})"
        if "low" in curve:
            sentence += f"\n{level:.0%}: {unit.target(row.low)} to {unit.target(row.high)}"
        steps.append(Step(value, unit.target(row.answer), sentence, x[at], y["answer"][at], bool(is_own[at])))
    if not has_slider:
        return WhatIf(_short(name), steps)

    points = {heading: np.column_stack([x, heights])[~is_empty].tolist() for heading, heights in y.items()}
    band = points["high"] + points["low"][::-1] if "low" in curve else []
    axes = [steps[0].value, steps[-1].value, *map(unit.target, scale)]
    return WhatIf(_short(name), steps, points["answer"], band, axes)


def _on_a_line(values: pd.Series) -> FloatArray:
    """Ascending numbers, dates or durations as floats. Times of day have no arithmetic, and are spaced evenly."""
    if values.dtype == object:
        return np.arange(len(values), dtype=np.float64)
    return pd.to_numeric(values).to_numpy(np.float64)


def _map(subject: _Subject) -> Map | None:
    """The main comparables at their true distances and directions from the query."""
    if subject.place is None:
        return None
    offsets = subject.offsets()
    is_known = np.isfinite(offsets)
    if not is_known.any():
        return None
    reach = np.abs(offsets[is_known]).max() or 1.0
    # The outer ring is at the first round distance that takes in every comparable.
    power = 10.0 ** math.floor(math.log10(reach))
    outer = next(factor * power for factor in (1, 2, 3, 4, 6, 8, 10) if factor * power >= reach)
    markers, taken = [], [0j]
    for at in np.flatnonzero(is_known):
        # A drawing's y axis points down, and north is up.
        spot = complex(np.conj(offsets[at]) * _MAP_RADIUS / outer)
        taken.append(_free_place(spot, taken))
        caption = _distance_and_direction(offsets[at])
        if subject.time_column is not None:
            caption += f", {cell(subject.cells[subject.time_column].iloc[at])}"
        markers.append(Marker(int(at) + 1, spot, taken[-1], caption))
    rings = [(_MAP_RADIUS * share, _distance(outer * share)) for share in (0.5, 1)]
    return Map(markers, rings, has_labels_above=bool(np.median(offsets[is_known].imag) < 0))


def _free_place(spot: complex, taken: list[complex]) -> complex:
    """The spot itself, or else the first place on widening circles around it where a badge would cover no other."""
    directions = np.exp(2j * np.pi * np.arange(12) / 12)
    candidates = spot + np.outer(np.arange(5) * _BADGE_SPACING, directions).ravel()
    gaps = np.abs(candidates[:, None] - np.array(taken)).min(axis=1)
    is_free = (gaps >= 0.99 * _BADGE_SPACING) & (np.abs(candidates) <= 1.05 * _MAP_RADIUS)
    return complex(candidates[is_free.argmax()])


def _distance(kilometres: float) -> str:
    return f"{1000 * kilometres:.0f} m" if kilometres < 0.9995 else f"{rounded(kilometres)} km"


def _distance_and_direction(offset: complex) -> str:
    if not np.isfinite(offset):
        return cell(None)
    if abs(offset) < 0.0005:
        return "same place"
    bearing = math.atan2(offset.real, offset.imag)
    return f"{_distance(abs(offset))} {_COMPASS[round(bearing / math.tau * 8) % 8]}"


def _in_percent(values: FloatArray, low: float | None = None, high: float | None = None) -> FloatArray:
    """Where the values lie between ``low`` and ``high``, which by default are their own extremes."""
    low = values.min() if low is None else low
    high = values.max() if high is None else high
    return 100 * (values - low) / (high - low) if high > low else np.full(len(values), 50.0)


def _heading(noun: str, target: str | None) -> str:
    return noun if target is None else f"{noun} of {_short(target)}"


def _short(value: object) -> str:
    return cell(value, _LONGEST_CELL)
