"""A whole table becomes vectors, so that every index and every learner can serve it."""

import functools
from collections.abc import Collection, Container
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points, State
from nearkin.base.fitted import from_state, to_state
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Levels
from nearkin.data.table import Table
from nearkin.encoding.categories import CategoryCoding
from nearkin.encoding.coding import Coding, Part, Supervision
from nearkin.encoding.quantities import DateCoding, NumberBatch, NumberCoding, PlaceCoding
from nearkin.encoding.text import TextCoding, VectorCoding
from nearkin.search.threads import blocks

_CODINGS: dict[str, type[Coding]] = {
    coding.kind: coding for coding in (NumberCoding, DateCoding, PlaceCoding, CategoryCoding, TextCoding, VectorCoding)
}
_KEYS = ("codings", "multipliers", "p", "imputation", "compact", "unused")
_CELLS_PER_BLOCK = 2**21
_MOST_FLOAT64_CELLS = 2**24  # The points of a larger table are kept as float32.
_MOST_IMPUTED_COLUMNS = 100
_MOST_ROWS_FOR_IMPUTATION = 20_000
_IMPUTING_SWEEPS = 4


class FeatureLayout(NamedTuple):
    """For each feature, the attribute that it comes from, and the number of its codes or 0 for a quantity."""

    attributes: IntArray
    levels: IntArray


@dataclass(frozen=True, eq=False)
class Encoding:
    """A coding for each attribute. Their parts stand side by side, scaled by ``multipliers`` or dropped where one is 0.

    Points are meant for the Minkowski distance of order ``p``, and ``compact`` ones are float32. A missing number is
    filled in from the row's other numbers, by the regressions in ``imputation``. The ``unused`` columns have no say in
    anything that is computed here.
    """

    codings: tuple[Coding, ...]
    multipliers: FloatArray
    p: int = 2
    imputation: FloatArray | None = None
    compact: bool = False
    unused: tuple[str, ...] = ()

    @functools.cached_property
    def parts(self) -> list[Part]:
        return [part for coding in self.codings for part in coding.parts]

    @functools.cached_property
    def attributes(self) -> IntArray:
        """The position of the coding that each part belongs to."""
        return np.repeat(np.arange(len(self.codings)), [len(coding.parts) for coding in self.codings])

    @functools.cached_property
    def owners(self) -> IntArray:
        """The part that each coordinate belongs to."""
        widths = np.array([part.width for part in self.parts], dtype=np.intp)
        return np.repeat(np.arange(len(widths)), np.where(self.multipliers > 0, widths, 0))

    @functools.cached_property
    def used(self) -> list[int]:
        """The positions of the codings whose columns have a say."""
        unused = set(self.unused)
        return [at for at, coding in enumerate(self.codings) if not unused.issuperset(coding.columns)]

    @functools.cached_property
    def levels(self) -> Levels:
        """The labels that each category and each ordered column knows."""
        known: Levels = {each.columns[0]: each.levels for each in self.codings if isinstance(each, CategoryCoding)}
        return {**known, **self.column_types({}).orders}

    @functools.cached_property
    def has_text(self) -> bool:
        """Whether the points have a coordinate for each term, which makes them sparse."""
        return any(part.name == "terms" and size > 0 for part, size in zip(self.parts, self.multipliers, strict=True))

    @functools.cached_property
    def feature_layout(self) -> FeatureLayout:
        levels = [self.codings[at].feature_levels for at in self.used]
        attributes = np.repeat(np.array(self.used, np.intp), [len(each) for each in levels])
        return FeatureLayout(attributes, np.array([count for each in levels for count in each], np.int64))

    def points(self, table: Table, *, queries: bool = False) -> Points:
        """A clean table's coordinates: a CSR array if there are terms, and otherwise a dense one."""
        return self._encode(table, None, queries, with_points=True, with_features=False)[0]

    def features(self, table: Table) -> AnyArray:
        """What a first guess sees of a clean table, as float32: standardised quantities, and codes for categories."""
        return self._encode(table, None, False, with_points=False, with_features=True)[1]

    def points_and_features(
        self, table: Table, *, queries: bool = False, folds: IntArray | None = None
    ) -> tuple[Points, AnyArray]:
        """Both in one pass. With ``folds``, each row's levels have the effects that were learned without its fold."""
        return self._encode(table, folds, queries, with_points=True, with_features=True)

    def known(self, table: Table) -> BoolArray:
        """Which rows hold any evidence at all."""
        is_known = np.zeros(table.rows, bool)
        for at in self.used:
            is_known |= self.codings[at].known(table)
        return is_known

    def deviations(self, table: Table) -> FloatArray:
        """The rows' quantities in plain standard deviations."""
        return np.hstack([np.empty((table.rows, 0)), *(self.codings[at].deviations(table) for at in self.used)])

    def counted(self, table: Table, sign: int) -> Self:
        """The encoding once these rows have been stored (+1) or removed (-1). Its width may grow."""
        return replace(self, codings=tuple(coding.counted(table, sign) for coding in self.codings))

    def weighted(self, weights: FloatArray) -> Self:
        """The encoding in which each attribute has this weight."""
        priors = np.array([part.prior for part in self.parts])
        return replace(self, multipliers=priors * weights[self.attributes])

    def column_weights(self) -> dict[str, float]:
        """How much each column counts in the distance, relative to a column of weight 1."""
        sizes = np.array([part.size for part in self.parts])
        priors = np.array([part.prior for part in self.parts])
        totals = np.bincount(self.attributes, (self.multipliers * sizes) ** self.p)
        usual = np.bincount(self.attributes, (priors * sizes) ** self.p)
        # The weights are rounded, so that one that was given as 2 reads as 2.
        weights = [float(f"{weight:.12g}") for weight in (totals / usual) ** (1 / self.p)]
        return {name: weight for coding, weight in zip(self.codings, weights, strict=True) for name in coding.columns}

    def coordinate_names(self) -> list[str]:
        by_part = [names for coding in self.codings for names in coding.coordinate_names()]
        return [name for names, size in zip(by_part, self.multipliers, strict=True) if size > 0 for name in names]

    def column_types(self, kinds: dict[str, str]) -> ColumnTypes:
        """The types that this encoding was fitted under."""
        orders = {each.columns[0]: each.order for each in self.codings if isinstance(each, NumberCoding) and each.order}
        places = [(each.columns[0], each.columns[1]) for each in self.codings if isinstance(each, PlaceCoding)]
        return ColumnTypes(kinds, orders, places)

    def export(self) -> dict[str, Any]:
        codings = [{"kind": coding.kind, **coding.export()} for coding in self.codings]
        return to_state(self, _KEYS) | {"codings": codings}

    @classmethod
    def restore(cls, state: State) -> Self:
        codings = tuple(_CODINGS[each["kind"]].restore(each) for each in state["codings"])
        encoding = from_state(cls, {**state, "codings": codings}, _KEYS)
        if encoding.p not in (1, 2) or np.shape(encoding.multipliers) != (len(encoding.parts),):
            raise ValueError("The attribute weights do not match the columns.")
        return encoding

    @functools.cached_property
    def _kept_parts(self) -> list[tuple[int, int]]:
        """For each part that has coordinates, its attribute and its place among that attribute's parts."""
        places = np.arange(len(self.parts)) - np.searchsorted(self.attributes, self.attributes)
        is_kept = self.multipliers > 0
        return list(zip(self.attributes[is_kept].tolist(), places[is_kept].tolist(), strict=True))

    @functools.cached_property
    def _number_positions(self) -> list[int]:
        return [at for at, coding in enumerate(self.codings) if coding.kind == "number"]

    @functools.cached_property
    def _numbers(self) -> NumberBatch:
        return NumberBatch.of([coding for coding in self.codings if type(coding) is NumberCoding])

    def _encode(
        self, table: Table, folds: IntArray | None, queries: bool, *, with_points: bool, with_features: bool
    ) -> tuple[Points, AnyArray]:
        """Encode a block of rows at a time, so that a large table needs little memory beyond the results."""
        kept = self._kept_parts if with_points else []
        is_sparse = with_points and self.has_text
        # A table with nothing to compare gets one coordinate, in which all its rows coincide.
        width = max(1, len(self.owners)) if with_points and not is_sparse else 0
        points: Points = np.zeros((table.rows, width), np.float32 if self.compact else np.float64)
        features = np.empty((table.rows, len(self.feature_layout.levels) if with_features else 0), np.float32)
        block_rows = table.rows if is_sparse else _CELLS_PER_BLOCK // (1 + width + features.shape[1])
        for span in blocks(table.rows, block_rows):
            rows = table if span == slice(0, table.rows) else table.take(span)
            encoded = self._blocks(rows, {attribute for attribute, _ in kept}, None if folds is None else folds[span])
            if features.shape[1]:
                columns = [block for at in self.used for block in self.codings[at].features(rows, encoded[at])]
                np.concatenate(columns, axis=1, out=features[span])
            for at, coding in enumerate(self.codings):
                if queries and encoded[at] and isinstance(coding, TextCoding):
                    encoded[at][0] = coding.as_query(encoded[at][0])
            parts = [encoded[attribute][place] for attribute, place in kept]
            if is_sparse:
                points = sparse.hstack([sparse.csr_array(part) for part in parts], format="csr")
                points.data *= self.multipliers[self.owners][points.indices]
            elif parts:
                np.multiply(np.concatenate(parts, axis=1), self.multipliers[self.owners], out=points[span])
        return points, features

    def _blocks(self, table: Table, compared: Container[int], folds: IntArray | None) -> list[list[Points]]:
        """Each attribute's blocks. A category needs none for its features, so it has none unless it is compared."""
        encoded: list[list[Points]] = [[] for _ in self.codings]
        for at in self.used:
            coding = self.codings[at]
            if not isinstance(coding, CategoryCoding):
                # Plain numbers are encoded below, all in one batch.
                encoded[at] = [] if coding.kind == "number" else coding.encode(table, self.p)
            elif at in compared and folds is None:
                encoded[at] = coding.encode(table, self.p)
            elif at in compared and folds is not None:
                encoded[at] = coding.encode_left_out(table, self.p, folds)
        if self._number_positions:
            values, missing = self._numbers.encode(table)
            if self.imputation is not None and missing.any():
                values = _impute(np.ascontiguousarray(values), missing, self.imputation)
            marks = missing.astype(float)
            for column, (at, number) in enumerate(zip(self._number_positions, self._numbers.codings, strict=True)):
                encoded[at] = [values[:, column : column + 1]]
                if number.marks_missing:
                    encoded[at].append(marks[:, column : column + 1])
        return encoded


def fit_encoding(
    table: Table,
    types: ColumnTypes,
    supervision: Supervision | None,
    *,
    by_cosine: Container[str] = (),
    unused: Collection[str] = (),
    isolated: Container[str] = (),
) -> Encoding:
    """Fix the scales of a clean table, with the weight 1 for every column that is not ``unused``.

    Text and vectors that are compared ``by_cosine`` learn nothing from the targets. The ``isolated`` columns have no
    say in the filling of other columns' missing cells.
    """
    kinds, columns = types.kinds, table.columns
    longitudes = dict(types.places)
    names = [name for name in columns if kinds[name] not in ("id", "constant", "longitude")]
    used = [name for name in names if name not in unused]
    categories = max(1, sum(kinds[name] == "category" for name in used))
    # A category is one-hot up to 24 levels. A large table lowers that limit, as far as 6, to bound the points' size.
    most_one_hot = int(np.clip(4 * _MOST_FLOAT64_CELLS // (table.rows * categories), 6, 24))
    codings: list[Coding] = []
    for name in names:
        column, targets = columns[name], None if name in unused else supervision
        if kinds[name] == "category":
            codings.append(CategoryCoding.fit(column, targets, most_one_hot))
        elif kinds[name] == "vector":
            codings.append(VectorCoding.fit(column, None if name in by_cosine else targets))
        elif kinds[name] == "text":
            codings.append(TextCoding.fit(column, None if name in by_cosine else targets, alone=len(used) == 1))
        elif kinds[name] == "latitude":
            codings.append(PlaceCoding.fit(column, columns[longitudes[name]]))
        elif kinds[name] == "date":
            codings.append(DateCoding.fit(column))
        else:
            codings.append(NumberCoding.fit(column, types.orders.get(name)))

    numbers = [coding for coding in codings if type(coding) is NumberCoding]
    is_source = np.array([each.columns[0] not in unused and each.columns[0] not in isolated for each in numbers], bool)
    imputation = _fit_imputation(numbers, is_source, table)
    encoding = Encoding(tuple(codings), multipliers=np.empty(0), p=2, imputation=imputation, unused=tuple(unused))
    is_used = np.isin(np.arange(len(codings)), encoding.used)
    encoding = encoding.weighted(is_used.astype(float))
    return replace(encoding, compact=table.rows * len(encoding.owners) > _MOST_FLOAT64_CELLS)


def part_scores(queries: Points, instances: Points, owners: IntArray, parts: int, p: int) -> FloatArray:
    """What each part adds to the p-th power of the distance between paired rows, of shape (pairs, parts)."""
    terms = abs(queries - instances) ** p
    members = sparse.csr_array((np.ones(len(owners)), (np.arange(len(owners)), owners)), (terms.shape[1], parts))
    return dense(terms @ members)


def dense(points: Points) -> FloatArray:
    return points.toarray() if sparse.issparse(points) else points


def _fit_imputation(numbers: list[NumberCoding], is_source: BoolArray, table: Table) -> FloatArray | None:
    """Row i holds the coefficients of a ridge regression of number i on the other numbers that are sources."""
    sources, others = np.flatnonzero(is_source), np.flatnonzero(~is_source)
    if not 1 < len(sources) <= min(_MOST_IMPUTED_COLUMNS, table.rows // 5):
        return None
    sample = table.take(slice(None, None, 1 + table.rows // _MOST_ROWS_FOR_IMPUTATION))
    values, _ = NumberBatch.of(numbers).encode(sample)
    inputs = values[:, sources]
    ridge = 0.01 + 2 * len(sources) / sample.rows
    precision = np.linalg.inv(inputs.T @ inputs / sample.rows + ridge * np.eye(len(sources)))
    regressions = np.zeros((len(numbers), len(numbers)))
    # The inverse of the covariance holds the regression of each source on all the others.
    regressions[np.ix_(sources, sources)] = np.eye(len(sources)) - precision / np.diag(precision)[:, None]
    for number in others:
        regressions[number, sources] = precision @ (values[:, number] @ inputs / sample.rows)
    return regressions


def _impute(values: FloatArray, missing: BoolArray, regressions: FloatArray) -> FloatArray:
    """Fill the missing cells in place. A row may lack several, so the columns take turns for a few sweeps."""
    gaps = [(column, np.flatnonzero(missing[:, column])) for column in np.flatnonzero(missing.any(axis=0))]
    for _ in range(_IMPUTING_SWEEPS):
        for column, rows in gaps:
            values[rows, column] = (values[rows] * regressions[column]).sum(axis=1)
    return values
