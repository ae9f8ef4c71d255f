"""Whether two cells of a column may be one value written twice, and how unlikely that is by chance."""

import re
import unicodedata
from abc import ABC, abstractmethod

import numpy as np
import pandas as pd

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.edits import count_edits
from nearkin.data.spelling import folded
from nearkin.data.table import Column
from nearkin.search.neighborhoods import starts_of

# A near match has more ways to come about than an exact one.
_COST_OF_A_SLIP = 1.0
_CLOCK_STEPS = (1e-6, 1e-3, 1.0, 60.0, 3600.0, 86400.0)
# Gaps, in units of the column's spread, that pass as noise, as a rounded whole number and as rounded decimals.
_NOISE, _WHOLE, _DECIMALS = 0.01, 0.1, 0.5
# Texts of these lengths may differ by one edit, and by two.
_ONE_EDIT, _TWO_EDITS = 2, 12
_ACCENTS, _NO_DIGIT = re.compile("[\u0300-\u036f]"), re.compile(r"\D")


class Likeness(ABC):
    """``codes`` number a column's distinct values, and are -1 where missing.

    Each of ``ranks`` places those values between 0 and 1, such that a slip usually moves a value little.
    """

    ranks: list[FloatArray]
    _slipped_share = 1.0

    def __init__(self, codes: IntArray) -> None:
        self.codes, self.counts = codes, np.bincount(codes[codes >= 0])
        self.entropy = float(np.log(len(codes) / self.counts) @ self.counts / len(codes))
        self._lone_match = self._rarity(int((self.counts == 2).sum()))

    def evidence(self, these: IntArray, those: IntArray) -> FloatArray:
        """For pairs of rows, minus the log of the chance of so close a match: 0 for a gap, and -inf for a mismatch."""
        a, b = self.codes[these], self.codes[those]
        evidence, both = np.zeros(len(a)), (a >= 0) & (b >= 0)
        evidence[both] = self._evidence(a[both], b[both])
        return evidence

    def slip_shares(self, these: IntArray, those: IntArray) -> FloatArray:
        """For pairs that match, the share of all rows that have their kind of slip; 1 if they have none."""
        a, b = self.codes[these], self.codes[those]
        return np.where(a == b, 1, np.where((a < 0) | (b < 0), np.mean(self.codes < 0), self._slipped_share))

    @abstractmethod
    def _evidence(self, a: IntArray, b: IntArray) -> FloatArray:
        """For pairs of codes."""

    def _rarity(self, matches: int) -> float:
        """How seldom two rows match in a way in which so many pairs do, true copies included."""
        return float(np.log(self.counts.sum() ** 2 / (2 * (matches + 1))))

    def _surprise(self, alike: IntArray, detail: FloatArray) -> FloatArray:
        """From the number of rows that are as alike, the pair included. If there is no other, ``detail`` may tell."""
        by_count = np.log(max(1, self.counts.sum() - 1) / np.maximum(alike - 1.5, 0.5))
        return np.where(alike <= 2, np.maximum(by_count, detail), by_count)


class NumberLikeness(Likeness):
    """Numbers match if one is the other rounded, or they all but agree. Dates match if one is the other cut short."""

    def __init__(self, column: Column) -> None:
        self._is_date = column.values.dtype.kind == "M"
        codes, self._values = pd.factorize(column.seconds() if self._is_date else column.values, sort=True)
        super().__init__(codes)
        self._before = starts_of(self.counts)
        self.ranks = [(self._before[:-1] + self.counts / 2) / self._before[-1]]
        lower, upper = np.interp([0.25, 0.75], self.ranks[0], self._values / 2)
        self._spread = 1.5 * (upper - lower)
        self._steps = self._last_digits()

    def _last_digits(self) -> FloatArray:
        """The unit of each value's last digit that is not zero."""
        values, sizes = self._values, np.abs(self._values)
        with np.errstate(all="ignore"):
            is_single = (values.astype(np.float32) == values).all() and (values % 1 != 0).any()
            slack = sizes * (2.0**-23 if is_single else 2.0**-51)
            steps = np.maximum(slack, 1e-300)
            for step in _CLOCK_STEPS if self._is_date else 10.0 ** np.arange(-12, 10):
                steps[np.abs(np.round(values / step) * step - values) <= slack] = step
        return steps if self._is_date else np.where(values == 0, 1, steps)

    @np.errstate(all="ignore")
    def _evidence(self, a: IntArray, b: IntArray) -> FloatArray:
        coarse, fine = np.where(self._steps[a] >= self._steps[b], [a, b], [b, a])
        value, step, gap = self._values[coarse], self._steps[coarse], np.abs(self._values[a] - self._values[b])
        is_finer = self._steps[fine] < step
        if self._is_date:
            is_close = is_finer & (gap < np.where(self._values[fine] > value, step, step * 0.501))
        else:
            has_decimals = (gap <= np.minimum(step, 1) * 0.501) & (
                gap <= np.maximum(_DECIMALS * self._spread, abs(value) / 100)
            )
            is_whole = (gap <= step * 0.501) & (gap <= np.minimum(_WHOLE * self._spread, abs(value) / 20))
            # Small counts, such as 14 and 19, differ however far the column's tail reaches.
            size = np.where(self._steps[fine] < 1, np.inf, abs(value) / 2)
            is_close = (is_finer & (has_decimals | is_whole)) | (gap <= _NOISE * np.minimum(self._spread, size))
        evidence, close = np.full(len(a), -np.inf), np.flatnonzero(is_close | (a == b))
        value, gap, finest = value[close], gap[close], self._steps[fine[close]]
        first, end = (
            np.searchsorted(self._values, value - 1.01 * gap),
            np.searchsorted(self._values, value + 1.01 * gap, "right"),
        )
        detail = np.maximum(np.log(self._spread / np.maximum(gap, finest)), (gap == 0) * self._lone_match)
        evidence[close] = self._surprise(self._before[end] - self._before[first], detail) - _COST_OF_A_SLIP * (gap > 0)
        return evidence


class WordLikeness(Likeness):
    """Texts match but for case, accents and spacing, or if the rare one of the two is a typo of the other."""

    def __init__(self, column: Column) -> None:
        codes, labels = column.labels()
        plain = (_ACCENTS.sub("", unicodedata.normalize("NFD", " ".join(folded(each).split()))) for each in labels)
        merged, texts = pd.factorize(np.fromiter(plain, object), sort=True)
        super().__init__(np.append(merged, -1)[codes])
        self._lengths = np.fromiter(map(len, texts), np.int64)
        self._starts = starts_of(self._lengths)
        self._text = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.int32)
        self._digits = pd.factorize(np.fromiter((_NO_DIGIT.sub("", each) for each in texts), object))[0]
        # A typo spares the first half of a text or the last.
        backwards = pd.factorize(np.fromiter((each[::-1] for each in texts), object), sort=True)[0]
        self.ranks = [(order + 0.5) / len(texts) for order in (np.arange(len(texts)), backwards)]
        self._slipped_share = float(self.counts[self.counts <= max(3, self.counts.max() / 5)].sum() / len(codes))
        orders = np.arange(len(texts)), np.argsort(backwards)
        self._lone_typo = self._rarity(sum(len(self._typos(order[:-1], order[1:])) for order in orders))

    def _evidence(self, a: IntArray, b: IntArray) -> FloatArray:
        evidence = np.where(
            a == b, self._surprise(self.counts[a], np.maximum(self._lengths[a], self._lone_match)), -np.inf
        )
        a, b = a[typos := self._typos(a, b)], b[typos]
        surprise = self._surprise(self.counts[a] + self.counts[b], np.maximum(self._lengths[a], self._lone_typo))
        # Serial numbers are one digit apart by design, so that is no evidence.
        evidence[typos] = np.where(self._digits[a] == self._digits[b], surprise - _COST_OF_A_SLIP, 0)
        return evidence

    def _typos(self, a: IntArray, b: IntArray) -> IntArray:
        """The positions of the pairs in which one text is a typo of the other."""
        rarer, commoner = np.minimum(self.counts[a], self.counts[b]), np.maximum(self.counts[a], self.counts[b])
        length = np.maximum(self._lengths[a], self._lengths[b])
        allowed = np.searchsorted([_ONE_EDIT, _TWO_EDITS], length, side="right")
        # Two spellings that are both in common use are two values.
        is_possible = (rarer <= np.maximum(3, commoner / 5)) & (np.abs(self._lengths[a] - self._lengths[b]) <= allowed)
        typos = np.flatnonzero((a != b) & is_possible)
        count_edits(self._text, self._starts, a[typos], b[typos], edits := np.empty(len(typos), np.int64))
        return typos[edits <= allowed[typos]]
