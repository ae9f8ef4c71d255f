"""Settle what a column's cells mean: the one path for files, data frames and the queries of a fitted model."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

import numpy as np

from nearkin._errors import RowError, warn_caller
from nearkin.data.column import Column
from nearkin.data.conventions import DATE_ORDER, DECIMAL, SAMPLE, Convention
from nearkin.data.dates import parse_moment
from nearkin.data.kinds import infer_kind
from nearkin.data.spelling import SPREADSHEET_ERROR, Kind, Spelling, folded, in_utc

_UNSETTLED = Spelling()
_MANY_CATEGORIES = 200
# Kinds that are held as numbers, but written otherwise.
_COUNTED = ("time", "duration", "boolean")


class AmbiguousCell(RowError):
    """A cell with two readings, between which nothing in its table decides."""


class Reader:
    """Reads the columns of one table. What one batch of it settles holds for the next.

    A convention comes from the first of these that tells: the file's format, the user's ``given`` options, the
    column's cells, the ``others`` in the table, and the spelling that a model was ``fitted`` with.
    """

    advice: Mapping[str, str] = {
        "decimal": "Pass the table through nearkin.read_table, with decimal='comma' or decimal='point'.",
        "date_order": "Pass the table through nearkin.read_table, with date_order='dmy' or date_order='mdy'.",
        "kind": "column_types overrules that.",
    }

    def __init__(
        self,
        others: Callable[[], Iterable[Column]] = tuple,
        fitted: Mapping[str, Spelling] | None = None,
        given: Spelling = _UNSETTLED,
    ) -> None:
        self.others, self.fitted, self.given = others, dict(fitted or {}), given
        # Semicolons come from places where 1.234 may mean a thousand.
        self.points_may_group = False
        # Columns that look numeric, but were read as categories.
        self.codes: set[str] = set()
        self.settled: dict[str, Spelling] = {}
        self._chosen: dict[tuple[str, str], str] = {}
        self._assumed: set[str] = set()
        self._proofs: dict[str, dict[str, str | None]] = defaultdict(dict)

    @property
    def spellings(self) -> dict[str, Spelling]:
        """Those of the columns read so far. One whose cells showed no convention takes that of the others."""
        mark, order = (_sole(getattr(each, key) for each in self.settled.values()) for key in ("decimal", "date_order"))
        return {
            name: replace(each, decimal=each.decimal or mark, date_order=each.date_order or order)
            for name, each in self.settled.items()
        }

    def known(self, name: str, own: Spelling) -> Spelling:
        """What is settled about a column before its cells are looked at."""
        sources = own, self.given, self.fitted.get(name, _UNSETTLED)
        return replace(
            own,
            kind=sources[2].kind if sources[2].kind in _COUNTED else own.kind,
            decimal=own.decimal or self.given.decimal or self._chosen.get(("decimal", name)),
            date_order=own.date_order or self.given.date_order or self._chosen.get(("date_order", name)),
            na=tuple(sorted({mark for each in sources for mark in each.na})),
            not_na=tuple(sorted({mark for each in sources for mark in each.not_na})),
        )

    def settle(self, column: Column, kind: Kind | None = None) -> Column:
        """The column with its spelling settled, as the given kind or as the kind that its cells show."""
        fitted = self.fitted.get(column.name, _UNSETTLED)
        column = column.spelled(own := self.known(column.name, column.spelling))
        if kind is None:
            kind = own.kind or self._infer(column)
        elif kind == "number" and (shown := own.kind or fitted.kind or infer_kind(column).kind) in _COUNTED:
            kind = shown
        column = column.spelled(replace(column.spelling, kind=kind))
        if kind == "number":
            column = self._in_percent(self._under(DECIMAL, column), fitted)
            if column.name in self._assumed:
                column = column.spelled(replace(column.spelling, is_assumed=True))
            elif own.is_assumed and fitted.decimal == ",":
                doubt = (
                    ", points were taken for decimal marks, but grouped thousands at fit. Give read_table like=model."
                )
                self.remark(RowError("From ", 0, column.name, doubt))
        elif kind == "date" and (own.kind == "date" or column.is_text):
            column = self._in_zone(self._under(DATE_ORDER, column), fitted)
        elif kind == "text" and column.is_text and fitted.kind is None:
            column = self._with_marks_that_are_values(column)
        errors = (text for text in column.texts if text[:1] in "#E") if column.is_text else ()
        if (error := next(filter(SPREADSHEET_ERROR.fullmatch, errors), None)) and column.spelling.is_missing(error):
            self.remark(about(column, error, "a spreadsheet's error. Such cells count as missing."))
        self.settled[column.name] = column.spelling
        return column

    def remark(self, remark: RowError) -> None:
        """Tell the user of a reading that may be wrong."""
        warn_caller(str(remark))

    def mention(self, remark: RowError) -> None:
        """Tell of one that is hardly in doubt. Whoever holds text in a data frame has chosen to."""

    def _infer(self, column: Column) -> Kind:
        kind, culprit, reason, has_codes = infer_kind(column)
        self.codes |= {column.name} if has_codes else set()
        if culprit is not None:
            tell = self.mention if reason == "a code" else self.remark
            tell(about(column, culprit, f"{reason}, so the column is read as categories. {self.advice['kind']}"))
        elif kind == "text" and len(column.texts) <= _MANY_CATEGORIES and not column.categorical:
            counts, seen = np.bincount(column.distinct[0][~column.missing]), dict[str, int]()
            for at in np.argsort(-counts, kind="stable").tolist():
                usual = seen.setdefault(folded(word := column.texts[at]).rstrip("."), at)
                words = {column.spelling.word(column.texts[each]) for each in (at, usual)} - {None}
                if len(words) == 2 and counts[usual] >= 3 * counts[at]:
                    self.remark(
                        about(column, word, f"spelled differently from {column.texts[usual]!r}, so they differ.")
                    )
                    break
        return kind

    def _under(self, convention: Convention, column: Column) -> Column:
        """The column with a choice for the convention, if any of its cells depends on one."""
        if getattr(column.spelling, convention.name) or not column.is_text:
            return column
        if not (choice := self._choose(convention, column)):
            return column
        self._chosen[convention.name, column.name] = choice
        return column.spelled(replace(column.spelling, **{convention.name: choice}))  # type: ignore[arg-type]

    def _choose(self, convention: Convention, column: Column) -> str | None:
        def at_fit(name: str) -> str | None:
            return getattr(self.fitted.get(name), convention.name, None)

        texts = [text for text, cell in zip(column.texts, column.distinct[1], strict=True) if type(cell) is str]
        proofs, fitted, advice = self._proofs[convention.name], at_fit(column.name), self.advice[convention.name]
        choice = proofs[column.name] = convention.proved(texts)
        if choice is None:
            if (text := convention.first_ambiguous(texts)) is None:
                return None
            proofs |= {each.name: convention.shown(each.texts) for each in self.others() if each.name not in proofs}
            # A column that is spelled as it was at fit says nothing new.
            choice = _sole(proof for name, proof in proofs.items() if proof != at_fit(name))
            if customary := convention.customary(text):
                if choice not in (None, customary):
                    reading = f"which is read with {convention.choices[customary]}, unlike other columns. {advice}"
                    self.mention(about(column, text, reading))
                choice = proofs[column.name] = customary
            if choice is None and fitted == "." and self.points_may_group:
                self.remark(about(column, text, f"which is read with a decimal point, as the model's were. {advice}"))
            has_usual_points = convention is DECIMAL and not (self.points_may_group or re.search("[,€]", text))
            if (choice := choice or fitted) is None:
                if not has_usual_points:
                    raise AmbiguousCell(*about(column, text, f"{convention.doubt}. {advice}").args)
                self._assumed.add(column.name)
                choice = "."
        if fitted and choice != fitted:
            now, before = convention.choices[choice], convention.choices[fitted]
            text = next(filter(convention.shape.search, texts))
            self.remark(
                about(column, text, f"which is read with {now}, as this table shows. The model's had {before}.")
            )
        return choice

    def _in_percent(self, column: Column, fitted: Spelling) -> Column:
        """Percentages are worth what they were at fit."""
        own = column.spelling.percent
        if column.is_text:
            own = own or (1.0 if any("%" in text for text in column.texts[:SAMPLE]) else None)
        elif own and fitted.percent not in (None, own):
            column = replace(column, values=column.values / 100 if own == 1 else column.values * 100)
        return column.spelled(replace(column.spelling, percent=fitted.percent or own))

    def _in_zone(self, column: Column, fitted: Spelling) -> Column:
        """Times without a zone take the model's, or that of the times around them."""
        own, is_naive = column.spelling.zone, not (column.spelling.zone or column.missing.all())
        if column.is_text:
            order, step = column.spelling.date_order or "dmy", max(1, len(column.texts) // SAMPLE)
            offsets = [moment[1] for text in column.texts[::step] if (moment := parse_moment(text, order))]
            zones = [
                f"UTC{'-+'[each > 0]}{abs(each) // 60:02}:{abs(each) % 60:02}" if each else "UTC"
                for each in offsets
                if each is not None
            ]
            own, is_naive = zones[-1] if zones else None, None in offsets
        zone = fitted.zone or own or ""
        if is_naive and zone:
            column = column if column.is_text else replace(column, values=in_utc(column.values, zone))
            doubt = f", times without a zone are read as times in {zone}."
        else:
            doubt = ", times are read in UTC, since the model's had no zone." * (
                fitted.zone == "" and zone not in ("", "UTC")
            )
        if doubt:
            self.remark(RowError("From ", int(column.missing.argmin()), column.name, doubt))
        return column.spelled(replace(column.spelling, zone=zone))

    def _with_marks_that_are_values(self, column: Column) -> Column:
        """A declared level is a value whatever it is called, and so is NA among other codes of two capitals."""
        spelling = column.spelling
        kept = [text for text in column.texts if text in spelling.marks and text not in spelling.na]
        if not column.categorical:
            if kept != ["NA"] or len(column.texts) < 3 or not all(map(re.compile("[A-Z]{2}").fullmatch, column.texts)):
                return column
            self.mention(about(column, "NA", "which is taken for a code like the others. --na NA overrules that."))
        return column.spelled(replace(spelling, not_na=(*spelling.not_na, *kept)))


def about(column: Column, text: str, verdict: str) -> RowError:
    """A sentence on the first cell that holds a text."""
    row = int((column.distinct[0] == column.texts.index(text)).argmax())
    return RowError("", row, column.name, f" holds {text if len(text) <= 60 else text[:57] + '...'!r}, {verdict}")


def _sole(choices: Iterable[str | None]) -> str | None:
    distinct = set(choices) - {None}
    return distinct.pop() if len(distinct) == 1 else None
