"""A table becomes vectors, so that every index and every learner serves it."""

import functools
import itertools
from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, BoolArray, FloatArray, IntArray, Points
from nearkin.data.inference import ColumnTypes
from nearkin.data.schema import Levels
from nearkin.data.table import Table
from nearkin.encoding.categories import CategoryCoding
from nearkin.encoding.coding import Coding, Part
from nearkin.encoding.directions import VectorCoding
from nearkin.encoding.quantities import DateCoding, NumberCoding, NumberCodings, PlaceCoding
from nearkin.encoding.scorer import Features, Scorer
from nearkin.encoding.supervision import Supervision
from nearkin.encoding.text import TextCoding
from nearkin.search.threads import blocks
from nearkin.storage.keys import from_state, to_state

_CODINGS: dict[str, type[Coding]] = {
    coding.kind: coding for coding in (NumberCoding, DateCoding, PlaceCoding, CategoryCoding, TextCoding, VectorCoding)
}
_KEYS = ("codings", "multipliers", "p", "imputation", "compact", "relevance", "scorer")
_CELLS_PER_BLOCK = 2**21
_MOST_DOUBLE_CELLS = 2**24
_MOST_IMPUTED_COLUMNS = 100
_IMPUTING_SWEEPS = 4

# For each category column with effects: every training row's effects, computed without that row.
LeftOut = Mapping[str, FloatArray]


@dataclass(frozen=True, eq=False)
class Encoding:
    """Codings side by side, each part scaled by its multiplier, or dropped where that is 0.

    A missing number is filled in from the row's other numbers by the regressions in ``imputation``.
    ``compact`` points are float32. Where slopes relieve the distance of some attributes, ``relevance`` keeps the
    multipliers that were learned without slopes, which say what matters. With a ``scorer``, its scores are one more
    part, which belongs to an attribute after the last.
    """

    codings: tuple[Coding, ...]
    multipliers: FloatArray
    p: int = 2
    imputation: FloatArray | None = None
    compact: bool = False
    relevance: FloatArray | None = None
    scorer: Scorer | None = None

    @functools.cached_property
    def parts(self) -> list[Part]:
        scores = [] if self.scorer is None else [Part("score", self.scorer.outputs, linear=True)]
        return [part for coding in self.codings for part in coding.parts] + scores

    @functools.cached_property
    def attributes(self) -> IntArray:
        """The coding that each part belongs to."""
        return np.repeat(
            np.arange(len(self.codings) + 1), [*(len(each.parts) for each in self.codings), self.scorer is not None]
        )

    @functools.cached_property
    def owners(self) -> IntArray:
        """The part that each coordinate belongs to."""
        widths = np.array([part.width for part in self.parts], dtype=np.intp)
        return np.repeat(np.arange(len(widths)), widths * (self.multipliers > 0))

    @functools.cached_property
    def levels(self) -> Levels:
        """The labels that each category and each ordered column knows."""
        named: Levels = {each.columns[0]: each.levels for each in self.codings if isinstance(each, CategoryCoding)}
        return {**named, **self.column_types({}).orders}

    @functools.cached_property
    def has_text(self) -> bool:
        return any(part.name == "terms" and size > 0 for part, size in zip(self.parts, self.multipliers, strict=True))

    def points(self, table: Table, *, queries: bool = False, left_out: LeftOut | None = None) -> Points:
        """A clean table's vectors: a CSR array if there are terms, and otherwise dense."""
        if self.has_text:
            points = side_by_side(list(map(sparse.csr_array, self._blocks(table, queries, left_out))))
            return scaled(points, self.multipliers[self.owners])
        # With nothing to go by, all rows coincide.
        points = np.zeros((table.rows, max(1, len(self.owners))), np.float32 if self.compact else np.float64)
        for rows in blocks(table.rows, _CELLS_PER_BLOCK // points.shape[1]) if len(self.owners) else []:
            part = table if rows == slice(0, table.rows) else table.take(rows)
            plain = side_by_side(self._blocks(part, queries, take_left_out(left_out or {}, rows)))
            np.multiply(plain, self.multipliers[self.owners], out=points[rows])
        return points

    def scored(self, scorer: Scorer, multiplier: float) -> "Encoding":
        """The encoding with the scores as further coordinates."""
        relevance = None if self.relevance is None else np.append(self.relevance, multiplier)
        return replace(self, multipliers=np.append(self.multipliers, multiplier), relevance=relevance, scorer=scorer)

    def feature_layout(self, used: BoolArray) -> Features:
        levels = [coding.feature_levels * is_used for coding, is_used in zip(self.codings, used.tolist(), strict=True)]
        owners = np.repeat(np.arange(len(levels)), list(map(len, levels)))
        return Features(owners, np.array([count for each in levels for count in each], np.int64))

    def features(self, table: Table, used: BoolArray) -> AnyArray:
        """What trees see of the ``used`` attributes, as float32."""
        return self._features(table, used, self._encoded(table))

    def known(self, table: Table) -> BoolArray:
        """Which rows hold any evidence at all."""
        return functools.reduce(np.logical_or, (each.known(table) for each in self.codings), np.zeros(table.rows, bool))

    def deviations(self, table: Table) -> FloatArray:
        return np.hstack([np.empty((table.rows, 0)), *(coding.deviations(table) for coding in self.codings)])

    def counted(self, table: Table, sign: int) -> "Encoding":
        """The encoding once these rows have been stored (+1) or removed (-1). Its width may grow."""
        counted = replace(self, codings=tuple(coding.counted(table, sign) for coding in self.codings))
        if self.scorer is None:
            return counted
        features = (counted if sign > 0 else self).features(table, self.scorer.used)
        return replace(counted, scorer=self.scorer.counted(features, sign))

    def column_weights(self, multipliers: FloatArray | None = None) -> dict[str, float]:
        """How much each column counts under these multipliers or its own, relative to an unweighted column."""
        sizes, priors = np.array([(part.size, part.prior) for part in self.parts]).reshape(-1, 2).T
        learned = self.multipliers if multipliers is None else multipliers
        totals, usual = (np.bincount(self.attributes, (each * sizes) ** self.p) for each in (learned, priors))
        # Rounded, so that a weight given as 2 reads as 2.
        weights = [float(f"{weight:.12g}") for weight in (totals / usual)[: len(self.codings)] ** (1 / self.p)]
        return {name: weight for coding, weight in zip(self.codings, weights, strict=True) for name in coding.columns}

    def importance(self) -> dict[str, float]:
        """How much each column matters: to the distance or, if that is more, to the scores."""
        weights = self.column_weights(self.relevance)
        for coding, moves in zip(self.codings, () if self.scorer is None else self.scorer.importance, strict=False):
            weights |= {name: max(weights[name], float(moves)) for name in coding.columns}
        return weights

    def coordinate_names(self) -> list[str]:
        names = [each for coding in self.codings for each in coding.coordinate_names()]
        return [name for each, size in zip(names, self.multipliers, strict=True) if size > 0 for name in each]

    def column_types(self, kinds: dict[str, str]) -> ColumnTypes:
        """The types that this encoding was fitted under."""
        orders = {each.columns[0]: each.order for each in self.codings if isinstance(each, NumberCoding) and each.order}
        places = [(each.columns[0], each.columns[1]) for each in self.codings if isinstance(each, PlaceCoding)]
        return ColumnTypes(kinds, orders, places)

    def state(self) -> dict[str, Any]:
        codings = [{"kind": coding.kind, **coding.state()} for coding in self.codings]
        return to_state(self, _KEYS) | {"codings": codings, "scorer": self.scorer and self.scorer.export()}

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> "Encoding":
        codings = tuple(_CODINGS[each["kind"]].restored(each) for each in state["codings"])
        encoding = from_state(cls, {**state, "codings": codings, "scorer": None}, _KEYS)
        if (saved := state["scorer"]) is not None:
            features = encoding.feature_layout(np.array(saved["used"], bool))
            encoding = replace(encoding, scorer=Scorer.restore(saved, features))
        if encoding.p not in (1, 2) or np.shape(encoding.multipliers) != (len(encoding.parts),):
            raise ValueError("The attribute weights do not match the columns.")
        return encoding

    @functools.cached_property
    def _kept(self) -> list[tuple[int, int]]:
        """For each part that has coordinates, its attribute and its place among that attribute's parts."""
        places = np.arange(len(self.parts)) - np.searchsorted(self.attributes, self.attributes)
        return list(
            zip(self.attributes[self.multipliers > 0].tolist(), places[self.multipliers > 0].tolist(), strict=True)
        )

    @functools.cached_property
    def _numbers(self) -> NumberCodings | None:
        numbers = [each for each in self.codings if type(each) is NumberCoding]
        return NumberCodings.of(numbers) if numbers else None

    def _blocks(self, table: Table, queries: bool, left_out: LeftOut | None) -> list[Points]:
        encoded = self._encoded(table, {attribute for attribute, _ in self._kept})
        scores = [] if self.scorer is None else [self.scorer.scores(self._features(table, self.scorer.used, encoded))]
        for coding, its in zip(self.codings, encoded, strict=True):
            if left_out and its and coding.columns[0] in left_out:
                its[1] = CategoryCoding.effect_block(left_out[coding.columns[0]], self.p)
            if queries and isinstance(coding, TextCoding):
                its[0] = coding.as_query(its[0])
        encoded.append(scores)
        return [encoded[attribute][place] for attribute, place in self._kept]

    def _features(self, table: Table, used: BoolArray, encoded: list[list[Points]]) -> AnyArray:
        chosen = itertools.compress(zip(self.codings, encoded, strict=True), used)
        return np.concatenate(
            [each for coding, its in chosen for each in coding.features(table, its)], 1, dtype=np.float32
        )

    def _encoded(self, table: Table, categories: Container[int] = ()) -> list[list[Points]]:
        """Each attribute's blocks. A category has none unless its position is among the ``categories``."""
        encoded = [
            []
            if each.kind == "number" or (each.kind == "category" and at not in categories)
            else each.encode(table, self.p)
            for at, each in enumerate(self.codings)
        ]
        if self._numbers:
            values, missing = self._numbers.encode(table)
            if self.imputation is not None and missing.any():
                values = _impute(np.ascontiguousarray(values), missing, self.imputation)
            marks, places = missing.astype(float), (at for at, each in enumerate(self.codings) if each.kind == "number")
            for column, (at, coding) in enumerate(zip(places, self._numbers.codings, strict=True)):
                encoded[at] = [values[:, column : column + 1]] + [marks[:, column : column + 1]] * coding.marks_missing
        return encoded


def fit_encoding(
    table: Table, types: ColumnTypes, supervision: Supervision | None, by_cosine: Container[str] = ()
) -> tuple[Encoding, LeftOut]:
    """Scales for a clean table, with every multiplier at its prior. Text and vectors ``by_cosine`` learn nothing."""
    kinds, columns = types.kinds, table.columns
    longitudes = dict(types.places)
    used = [name for name in columns if kinds[name] not in ("id", "constant", "longitude")]
    categories = max(1, sum(kinds[name] == "category" for name in used))
    most_one_hot = int(np.clip(4 * _MOST_DOUBLE_CELLS // (table.rows * categories), 6, 24))
    codings: list[Coding] = []
    left_out: dict[str, FloatArray] = {}
    for name in used:
        taught = None if name in by_cosine else supervision
        if kinds[name] == "category":
            coding, effects = CategoryCoding.fit(columns[name], supervision, most_one_hot)
            codings.append(coding)
            left_out |= {name: effects} if effects.size else {}
        elif kinds[name] == "vector":
            codings.append(VectorCoding.fit(columns[name], taught))
        elif kinds[name] == "text":
            codings.append(TextCoding.fit(columns[name], taught, alone=len(used) == 1))
        elif kinds[name] == "latitude":
            codings.append(PlaceCoding.fit(columns[name], columns[longitudes[name]]))
        elif kinds[name] == "date":
            codings.append(DateCoding.fit(columns[name]))
        else:
            codings.append(NumberCoding.fit(columns[name], types.orders.get(name)))
    parts = [part for coding in codings for part in coding.parts]
    imputation = _fit_imputation([coding for coding in codings if coding.kind == "number"], table)
    compact = table.rows * sum(part.width for part in parts) > _MOST_DOUBLE_CELLS
    return Encoding(tuple(codings), np.array([part.prior for part in parts]), 2, imputation, compact), left_out


def take_left_out(left_out: LeftOut, rows: slice | IntArray) -> LeftOut:
    return {name: effects[rows] for name, effects in left_out.items()}


def part_scores(queries: Points, instances: Points, owners: IntArray, parts: int, p: int) -> FloatArray:
    """What each part adds to the score, the distance to the power p, between paired rows: shape (pairs, parts)."""
    terms = abs(queries - instances) ** p
    members = sparse.csr_array((np.ones(len(owners)), (np.arange(len(owners)), owners)), (terms.shape[1], parts))
    return dense(terms @ members)


def _fit_imputation(numbers: list[Coding], table: Table) -> FloatArray | None:
    """Row i holds the ridge regression of number i on the others, from the inverse of their covariance."""
    if not 1 < len(numbers) <= min(_MOST_IMPUTED_COLUMNS, table.rows // 5):
        return None
    sample = table.take(slice(None, None, 1 + table.rows // 20_000))
    values = np.hstack([coding.encode(sample, 2)[0] for coding in numbers])
    ridge = 0.01 + 2 * len(numbers) / sample.rows
    precision = np.linalg.inv(values.T @ values / sample.rows + ridge * np.eye(len(numbers)))
    return np.eye(len(numbers)) - precision / np.diag(precision)[:, None]


def _impute(values: FloatArray, missing: BoolArray, regressions: FloatArray) -> FloatArray:
    gaps = [(column, np.flatnonzero(missing[:, column])) for column in np.flatnonzero(missing.any(axis=0))]
    for _ in range(_IMPUTING_SWEEPS):
        for column, rows in gaps:
            values[rows, column] = (values[rows] * regressions[column]).sum(axis=1)
    return values


def dense(points: Points) -> FloatArray:
    return points.toarray() if sparse.issparse(points) else points


def side_by_side(blocks: list[Points]) -> Points:
    """In the form and the precision of the first."""
    if sparse.issparse(blocks[0]):
        return sparse.hstack(list(map(sparse.csr_array, blocks)), format="csr")
    return np.concatenate(blocks, axis=1, dtype=blocks[0].dtype)


def scaled(points: Points, scales: FloatArray) -> Points:
    if sparse.issparse(points):
        return sparse.csr_array((points.data * scales[points.indices], points.indices, points.indptr), points.shape)
    return points * scales
