"""Compare the cells of two rows, and grade how well they agree.

Record linkage sees a pair of rows only through these grades, which are called levels of agreement.
"""

import enum
import functools
import re
from collections import Counter
from collections.abc import Callable

import numpy as np
import pandas as pd
from rapidfuzz import process
from rapidfuzz.distance import OSA, LCSseq
from scipy import sparse
from sklearn.preprocessing import normalize

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray
from nearkin.base.copies import row_digests
from nearkin.cleaning.rows import personal_detail, without_accents
from nearkin.data.spelling import folded
from nearkin.data.table import Column, label_of
from nearkin.search.threads import blocks


class Level(enum.IntEnum):
    """How well two cells agree. After `MISSING`, the levels run from best to worst."""

    MISSING = 0
    EQUAL = 1
    SLIP = 2  # One cell is the other rounded, with a typo, or with its words in another order.
    VERY_SIMILAR = 3
    SIMILAR = 4
    REPLACED = 5  # One part is another, as in "12 Elm St" and "14 Elm St", or "Ann Lee" and "Tom Lee".
    PARTLY_SIMILAR = 6
    FAINTLY_SIMILAR = 7
    DIFFERENT = 8


# At these levels, two cells differ outright.
CONFLICTS = [Level.REPLACED, Level.FAINTLY_SIMILAR, Level.DIFFERENT]

# Until a table shows otherwise, we assume these chances of the levels between two copies.
_ASSUMED_CHANCES = {
    Level.EQUAL: 0.82,
    Level.SLIP: 0.07,
    Level.VERY_SIMILAR: 0.04,
    Level.SIMILAR: 0.03,
    Level.PARTLY_SIMILAR: 0.01,
}
_CHANCE_OF_CONFLICT = 0.012
_CHANCE_OF_OTHER_CONTACT = 0.2  # People have several phone numbers and email addresses.
_CHANCE_OF_OTHER_NAME_OR_MEASUREMENT = 0.001

# The least similarity of two texts at each of these levels.
_LEAST_SIMILARITY = {
    Level.FAINTLY_SIMILAR: 0.15,
    Level.PARTLY_SIMILAR: 0.35,
    Level.SIMILAR: 0.6,
    Level.VERY_SIMILAR: 0.8,
}
_SHORTEST_WITH_A_TYPO = 3
_SHORTEST_WITH_TWO_TYPOS = 12
_LONGEST_FOR_EDIT_DISTANCE = 200  # Its cost grows with the square of the length, so long texts are cut to this.
_REORDERED = 0.999  # Texts with this cosine have the same words.
_MOST_WORDS_OF_A_NAME = 3  # In a longer text, one word in place of another may well be mere rewording.
_LEAST_SIMILARITY_OF_WORDS = 0.6
_MOST_USES_OF_A_TYPO = 3
_SHORTEST_PHONE_NUMBER = 9
_SHORTEST_WITHOUT_CHANCE_SLIPS = 8  # Texts of this median length are seldom a typo apart by chance.
_LEAST_RARE_SHARE = 0.05  # A column may identify rows if this share of them have a text that occurs once or twice.
_TRIGRAM_BUCKETS = 2**22
_TRIGRAMS_AT_ONCE = 2**22

_PHONE_NUMBER = re.compile(r"\+?(?:[ ()./-]*\d){7,}")
# Marks inside a word or a model number, as in O'Brien and DSC-W150. Those between digits separate two numbers.
_JOINING_MARKS = re.compile(r"(?<=[^\W\d])['’.-](?=\w)|(?<=\d)['’.-](?=[^\W\d])")
# Signs that carry a meaning stay: A+ is not A-, and 1.5 is not 15.
_SEPARATING_MARKS = re.compile(r"""[,;:'’"()\[\]/_]|\.(?!\d)|(?<=[\w ])-(?=[^\W\d]| )|(?<=\w)-(?=\d)""")
_DIGITS = re.compile(r"\d+")

# These are the units, in seconds, to which a date may have been rounded.
_CLOCK_STEPS = (1e-6, 1e-3, 1.0, 60.0, 3600.0, 86400.0)
_DECIMAL_STEPS = 10.0 ** np.arange(-12, 10)
_COARSE_BINS = 32
_SINGLE_PRECISION = 2.0**-23
_CLOSE_SHARE_OF_SPREAD = 0.1
_MOST_CHANGE_BY_ROUNDING = 0.05  # 52,340 may have been rounded to 52,000, but 14 is not 10.


class Comparison:
    """Grades pairs of rows by one column.

    ``codes`` number the column's distinct values, and are -1 where a cell is missing. ``counts`` has the number of
    rows with each value, and ``rarities`` says how many times rarer each is than the value of a typical row.
    """

    # Whether the column has the variety of names or titles, so that agreeing in it can outweigh a conflict elsewhere.
    may_identify = False
    # Whether the cells are so long that two different ones are seldom a mere slip apart.
    has_long_texts = False
    # The worst level at which two cells still have something in common.
    faintest_likeness = Level.PARTLY_SIMILAR

    def __init__(self, column: Column, codes: IntArray) -> None:
        self.personal = personal_detail(column)
        self.may_change = self.personal == "contact"
        self.codes = codes
        self.counts = np.bincount(codes[codes >= 0])
        self.rarities = np.average(self.counts, weights=self.counts) / self.counts
        self._chance_of_conflict = _CHANCE_OF_CONFLICT
        if self.may_change:
            self._chance_of_conflict = _CHANCE_OF_OTHER_CONTACT
        elif self.personal == "name":
            self._chance_of_conflict = _CHANCE_OF_OTHER_NAME_OR_MEASUREMENT

    def assumed_chances(self, unrelated_chances: FloatArray) -> FloatArray:
        """The chance of each level between two copies that both have the cell.

        Cells of copies that differ outright are taken to be no more alike than those of unrelated rows.
        """
        chances = np.zeros(len(Level))
        chances[list(_ASSUMED_CHANCES)] = list(_ASSUMED_CHANCES.values())
        chances[CONFLICTS] = (
            self._chance_of_conflict * unrelated_chances[CONFLICTS] / unrelated_chances[CONFLICTS].sum()
        )
        return chances / chances.sum()

    def coarse_codes(self) -> IntArray:
        """Codes that rounding seldom changes."""
        return self.codes

    def levels(self, first: IntArray, second: IntArray) -> AnyArray:
        """The level of agreement of each pair of rows."""
        ours, theirs = self.codes[first], self.codes[second]
        levels = np.full(len(ours), Level.MISSING, np.int8)
        is_present = (ours >= 0) & (theirs >= 0)
        levels[is_present] = Level.EQUAL
        unequal = np.flatnonzero(is_present & (ours != theirs))
        if len(unequal):
            # Many pairs of rows hold the same two values, which are compared only once.
            places, value_pairs = pd.factorize(ours[unequal] * len(self.counts) + theirs[unequal])
            levels[unequal] = self._levels_of_unequal(*np.divmod(value_pairs, len(self.counts)))[places]
        return levels

    def _levels_of_unequal(self, ours: IntArray, theirs: IntArray) -> AnyArray:
        return np.full(len(ours), Level.DIFFERENT)


class TextComparison(Comparison):
    """Texts are equal if they differ only in case, accents, spacing and punctuation.

    Other texts are graded by their edit distance, which suits typos, or by the cosine of their TF-IDF vectors of
    character trigrams, which suits words that are left out, shortened or reordered. The better of the two counts.
    """

    def __init__(self, column: Column) -> None:
        codes, labels = column.labels()
        merged, self._texts = pd.factorize(np.array([_normalized(label) for label in labels], dtype=object))
        super().__init__(column, np.append(merged, -1)[codes])
        # In a short table a mere category has some rare values too, so we ask for half the rows there.
        rows_with_rare_texts = self.counts[self.counts <= 2].sum()
        self.may_identify = rows_with_rare_texts >= max(_LEAST_RARE_SHARE * len(codes), min(len(codes) / 2, 20))
        self._lengths = np.fromiter(map(len, self._texts), np.int64)
        self.has_long_texts = bool(np.median(self._lengths) >= _SHORTEST_WITHOUT_CHANCE_SLIPS)
        self._has_digits = np.array([_DIGITS.search(text) is not None for text in self._texts])
        self._is_short = np.array([text.count(" ") < _MOST_WORDS_OF_A_NAME for text in self._texts])
        self._beginnings = np.array([text[:_LONGEST_FOR_EDIT_DISTANCE] for text in self._texts], dtype=object)
        # The empty text at the end serves the code -1.
        self._trigrams = _trigram_vectors([*self._texts, ""])

    def row_trigrams(self) -> sparse.csr_array:
        """Each row's vector of trigrams."""
        return self._trigrams[self.codes]

    def _levels_of_unequal(self, ours: IntArray, theirs: IntArray) -> AnyArray:
        longer = np.maximum(self._lengths[ours], self._lengths[theirs])
        edits = process.cpdist(self._beginnings[ours], self._beginnings[theirs], scorer=OSA.distance, dtype=np.int32)
        edits = np.where(longer > _LONGEST_FOR_EDIT_DISTANCE, longer, edits)

        cosines = paired_products(self._trigrams, ours, theirs)
        # Unrelated texts share some letters too, so a low similarity by edits means nothing.
        by_edits = 1 - edits / longer
        similarity = np.where(by_edits >= _LEAST_SIMILARITY[Level.SIMILAR], np.maximum(by_edits, cosines), cosines)

        levels = np.full(len(ours), Level.DIFFERENT)
        for level, least in _LEAST_SIMILARITY.items():
            levels[similarity >= least] = level
        # This is 0, 1 or 2, by how many of the two lengths the longer text reaches.
        allowed_typos = np.searchsorted([_SHORTEST_WITH_A_TYPO, _SHORTEST_WITH_TWO_TYPOS], longer, side="right")
        is_typo = edits <= allowed_typos
        is_reordered = (cosines >= _REORDERED) & (self._lengths[ours] == self._lengths[theirs])
        levels[is_typo | is_reordered] = Level.SLIP
        alike = np.flatnonzero(levels <= Level.PARTLY_SIMILAR)
        levels[alike] = self._levels_by_words(ours[alike], theirs[alike], levels[alike])
        return levels

    def _levels_by_words(self, ours: IntArray, theirs: IntArray, levels: AnyArray) -> AnyArray:
        """Lower the levels of texts that look alike, where the words that differ show them to mean different things."""

        def holds(test: Callable[[str, str], bool], among: BoolArray) -> BoolArray:
            results = np.zeros(len(levels), bool)
            results[among] = list(map(test, self._texts[ours[among]], self._texts[theirs[among]]))
            return results

        is_slip = levels == Level.SLIP
        have_digits = self._has_digits[ours] & self._has_digits[theirs]
        are_short = self._is_short[ours] & self._is_short[theirs]
        lowered = levels.copy()
        lowered[holds(self._differ_in_common_words, is_slip)] = Level.SIMILAR
        lowered[holds(_have_a_word_replaced, are_short & ~is_slip)] = Level.REPLACED
        lowered[holds(_hold_other_numbers, have_digits & (levels <= Level.SIMILAR))] = Level.REPLACED
        lowered[holds(_are_one_phone_number, have_digits)] = Level.SLIP
        return lowered

    def _differ_in_common_words(self, ours: str, theirs: str) -> bool:
        """Two spellings that are both in common use, such as Iran and Iraq, are two words and not a slip."""
        sides = _unshared_words(ours, theirs)
        rarer, commoner = sorted(min((self._word_counts[word] for word in words), default=0) for words in sides)
        return rarer > max(_MOST_USES_OF_A_TYPO, commoner / 5)

    @functools.cached_property
    def _word_counts(self) -> Counter[str]:
        """The number of times that the rows use each word."""
        counts: Counter[str] = Counter()
        for text, rows in zip(self._texts, self.counts.tolist(), strict=True):
            for word in text.split():
                counts[word] += rows
        return counts


class QuantityComparison(Comparison):
    """Numbers and dates. One may be the other rounded or with a mistyped digit, or merely close to it."""

    faintest_likeness = Level.FAINTLY_SIMILAR

    def __init__(self, column: Column) -> None:
        self._is_date = column.values.dtype.kind == "M"
        codes, values = pd.factorize(column.seconds() if self._is_date else column.values, sort=True)
        super().__init__(column, codes)
        self._values = values.astype(np.float64)
        if (self._values % 1).any():
            self._chance_of_conflict = _CHANCE_OF_OTHER_NAME_OR_MEASUREMENT
        # Halving the values first keeps their difference from overflowing.
        lower, upper = np.quantile(self._values[codes[codes >= 0]] / 2, [0.25, 0.75])
        # The quartiles are halved, so the spread here is 1.5 times the values' interquartile range.
        self._close = _CLOSE_SHARE_OF_SPREAD * 3 * (upper - lower)
        self._steps = self._last_digit_units()
        self._texts = self._written(values)

    def coarse_codes(self) -> IntArray:
        rows_below = np.cumsum(self.counts) - self.counts
        return np.append(rows_below * _COARSE_BINS // self.counts.sum(), -1)[self.codes]

    @np.errstate(all="ignore")
    def _last_digit_units(self) -> FloatArray:
        """The unit of each value's last digit that is not zero: 100 for 52,300, or a day for a date without a time."""
        values = self._values
        is_single_precision = (values.astype(np.float32) == values).all() and (values % 1 != 0).any()
        slack = np.abs(values) * (_SINGLE_PRECISION if is_single_precision else 2.0**-51)
        steps = slack.copy()
        for step in _CLOCK_STEPS if self._is_date else _DECIMAL_STEPS:
            steps[np.abs(np.round(values / step) * step - values) <= slack] = step
        if not self._is_date:
            steps[values == 0] = 1
        return steps

    def _written(self, values: AnyArray) -> AnyArray:
        if self._is_date:
            return np.datetime_as_string(values.astype(np.int64).astype("M8[s]")).astype(object)
        return np.array([label_of(value) for value in values.tolist()], dtype=object)

    @np.errstate(all="ignore")
    def _levels_of_unequal(self, ours: IntArray, theirs: IntArray) -> AnyArray:
        gaps = np.abs(self._values[ours] - self._values[theirs])
        edits = process.cpdist(self._texts[ours], self._texts[theirs], scorer=OSA.distance, score_cutoff=1)
        levels = np.full(len(ours), Level.DIFFERENT)
        levels[gaps <= self._close] = Level.FAINTLY_SIMILAR
        levels[edits <= 1] = Level.REPLACED
        levels[self._are_roundings(ours, theirs, gaps)] = Level.SLIP
        return levels

    def _are_roundings(self, ours: IntArray, theirs: IntArray, gaps: FloatArray) -> BoolArray:
        coarse, fine = np.where(self._steps[ours] >= self._steps[theirs], [ours, theirs], [theirs, ours])
        value, step = self._values[coarse], self._steps[coarse]
        has_fewer_digits = self._steps[fine] < step
        is_rounded = gaps <= 0.501 * step
        if self._is_date:
            is_cut_short = (self._values[fine] > value) & (gaps < step)
            return has_fewer_digits & (is_rounded | is_cut_short)
        is_slight = (gaps <= self._close) & ((step <= 1) | (gaps <= _MOST_CHANGE_BY_ROUNDING * np.abs(value)))
        return has_fewer_digits & is_rounded & is_slight


def comparison_of(column: Column) -> Comparison:
    """The comparison that suits a typed column that is not empty. Vectors and truth values are equal or different."""
    if column.values.ndim == 2 or column.values.dtype.kind == "b":
        return Comparison(column, exact_codes(column))
    return TextComparison(column) if column.is_text else QuantityComparison(column)


def exact_codes(column: Column) -> IntArray:
    """A number for each cell, which equal cells share, or -1 where it is missing."""
    if column.values.ndim == 1:
        return column.distinct[0]
    codes = np.full(len(column.values), -1)
    codes[~column.missing] = pd.factorize(row_digests(column.values)[~column.missing])[0]
    return codes


def paired_products(vectors: sparse.csr_array, first: IntArray, second: IntArray) -> FloatArray:
    """The inner product of each pair of rows of a sparse matrix."""
    products = np.empty(len(first))
    terms_per_row = vectors.nnz // vectors.shape[0] + 1
    for span in blocks(len(first), max(1, _TRIGRAMS_AT_ONCE // terms_per_row)):
        products[span] = vectors[first[span]].multiply(vectors[second[span]]).sum(axis=1)
    return products


def _normalized(text: str) -> str:
    """A text in lower case, without accents and punctuation. Of a phone number only the digits remain."""
    plain = without_accents(folded(text))
    if _PHONE_NUMBER.fullmatch(plain):
        return "".join(_DIGITS.findall(plain))
    words = _SEPARATING_MARKS.sub(" ", _JOINING_MARKS.sub("", plain)).split()
    return " ".join(words) or plain


def _hold_other_numbers(ours: str, theirs: str) -> bool:
    """Whether each text has a number that the other lacks."""
    our_numbers, their_numbers = set(_DIGITS.findall(ours)), set(_DIGITS.findall(theirs))
    return bool(our_numbers - their_numbers) and bool(their_numbers - our_numbers)


def _are_one_phone_number(ours: str, theirs: str) -> bool:
    """Whether one number is the other with a country's code in front, which takes the place of a leading zero."""
    shorter, longer = (ours, theirs) if len(ours) < len(theirs) else (theirs, ours)
    return shorter.isdigit() and len(shorter) >= _SHORTEST_PHONE_NUMBER and longer.endswith(shorter.removeprefix("0"))


def _unshared_words(ours: str, theirs: str) -> tuple[set[str], set[str]]:
    our_words, their_words = set(ours.split()), set(theirs.split())
    return our_words - their_words, their_words - our_words


def _have_a_word_replaced(ours: str, theirs: str) -> bool:
    """Whether each text has words that the other lacks, and none of them is a form of one of the other's."""
    only_ours, only_theirs = _unshared_words(ours, theirs)
    for one in only_ours:
        for other in only_theirs:
            if _may_be_one_word(one, other):
                return False
    return bool(only_ours and only_theirs)


def _may_be_one_word(one: str, other: str) -> bool:
    """Whether one word may be the other shortened, as Rd is Road, or misspelled."""
    if one in other or other in one:
        return True
    if one[0] == other[0] and LCSseq.similarity(one, other) == min(len(one), len(other)):
        return True
    return OSA.normalized_similarity(one, other) >= _LEAST_SIMILARITY_OF_WORDS


def _trigram_vectors(texts: list[str]) -> sparse.csr_array:
    """A TF-IDF vector of length 1 for each text. Trigrams are hashed, so that all columns number them alike."""
    padded = [f" {text} " for text in texts]
    characters = np.frombuffer("".join(padded).encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.int64)
    owners = np.repeat(np.arange(len(texts), dtype=np.int32), [len(text) for text in padded])
    hashes = (characters[:-2] * 16_411 + characters[1:-1] * 127 + characters[2:]) % _TRIGRAM_BUCKETS
    # A trigram that spans two words would make their order count. This also drops those that span two texts.
    is_within_word = characters[1:-1] != ord(" ")
    cells = owners[1:-1][is_within_word], hashes[is_within_word].astype(np.int32)
    vectors = sparse.csr_array((np.ones(len(cells[0]), np.float32), cells), shape=(len(texts), _TRIGRAM_BUCKETS))
    trigrams = pd.factorize(vectors.indices)[0]
    texts_with_trigram = np.bincount(trigrams)[trigrams]
    vectors.data = np.log1p(len(texts) / texts_with_trigram).astype(np.float32)
    return normalize(vectors)
