"""Polynomial terms in centred, scaled columns, and the exact way back to the caller's units."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray
from nearkin.linear.solver import scaled_columns


def count_terms(columns: int, degree: int, interactions: bool = True) -> int:
    """Terms up to ``degree``, without the constant."""
    return math.comb(columns + degree, degree) - 1 if interactions else columns * degree


@dataclass(frozen=True)
class Monomials:
    """Products of z = x / 2**exponents - shifts, lowest power first. Term 0 is the constant."""

    degree: int
    interactions: bool
    exponents: IntArray
    shifts: FloatArray

    @classmethod
    def plain(cls, degree: int, columns: int, interactions: bool = True) -> "Monomials":
        """Terms in the columns as they are."""
        return cls(degree, interactions, np.zeros(columns, dtype=np.int32), np.zeros(columns))

    @cached_property
    def terms(self) -> list[tuple[int, ...]]:
        """The columns that each term multiplies: (), (0,), (1,), (0, 0), (0, 1), ..."""
        columns, powers = range(len(self.shifts)), range(1, self.degree + 1)
        if self.interactions:
            return [(), *(term for power in powers for term in itertools.combinations_with_replacement(columns, power))]
        return [(), *((column,) * power for power in powers for column in columns)]

    @cached_property
    def recipes(self) -> IntArray:
        """For each term after the constant, the earlier term and the column whose product it is."""
        return np.array([(self._positions[term[:-1]], term[-1]) for term in self.terms[1:]], np.int64).reshape(-1, 2)

    @cached_property
    def term_exponents(self) -> IntArray:
        """The power of two by which each term is scaled down."""
        return np.array([sum(int(self.exponents[column]) for column in term) for term in self.terms])

    def expand(self, points: FloatArray) -> FloatArray:
        """Every term at every point, of shape (rows, terms)."""
        values = np.empty((len(self.terms), len(points)))
        values[0], end = 1.0, 1 + len(self.shifts)
        if self.degree:
            scaled_columns(points, self.exponents, out=values[1:end])
            values[1:end] -= self.shifts[:, None]
        for term, (parent, column) in enumerate(self.recipes[end - 1 :].tolist(), start=end):
            np.multiply(values[parent], values[1 + column], out=values[term])
        return values.T

    def names(self, columns: Sequence[str]) -> list[str]:
        """The terms' names, such as "1", "a", "b", "a^2" and "a b"."""
        names = ["1"]
        for term in self.terms[1:]:
            powers = Counter(term).items()
            names.append(" ".join(columns[at] if power == 1 else f"{columns[at]}^{power}" for at, power in powers))
        return names

    def column_formulas(self, columns: Sequence[str]) -> list[str]:
        """Names for the centred, scaled columns, such as "((a - 1990.5) / 16)"."""
        centres, scales = np.ldexp(self.shifts, self.exponents).tolist(), np.ldexp(1.0, self.exponents).tolist()
        return [
            f"(({name} {'+' if centre < 0 else '-'} {abs(centre)}) / {scale:g})"
            for name, centre, scale in zip(columns, centres, scales, strict=True)
        ]

    def unshift(self, coefficients: FloatArray) -> FloatArray:
        """Coefficients of the unshifted terms, from (outputs, terms, 2) pairs of high and low parts.

        The sums cancel heavily, so they are taken in exact fractions.
        """
        if not self.shifts.any() or not np.isfinite(coefficients).all():
            return coefficients.sum(axis=2)
        given = np.vectorize(Fraction, otypes=[object])(coefficients).sum(axis=2)
        result = np.zeros(given.shape, dtype=object)
        for lower, term, factor in self._binomials:
            result[:, lower] += given[:, term] * factor
        return np.vectorize(_to_float, otypes=[float])(result)

    @cached_property
    def unshifting(self) -> sparse.csr_array:
        """The matrix that ``unshift`` applies, rounded."""
        lower, term, factors = zip(*self._binomials, strict=True)
        return sparse.csr_array(([_to_float(factor) for factor in factors], (lower, term)))

    @cached_property
    def _positions(self) -> dict[tuple[int, ...], int]:
        return {term: position for position, term in enumerate(self.terms)}

    @cached_property
    def _binomials(self) -> list[tuple[int, int, Fraction]]:
        """(lower term, term, factor) for each product that comes of multiplying a shifted term out."""
        expansions: list[dict[tuple[int, ...], Fraction]] = [{(): Fraction(1)}]
        for parent, column in self.recipes.tolist():
            expansion = {(*lower, column): factor for lower, factor in expansions[parent].items()}
            shift = Fraction(self.shifts[column])
            if shift:
                for lower, factor in expansions[parent].items():
                    expansion[lower] = expansion.get(lower, 0) - factor * shift
            expansions.append(expansion)
        return [
            (self._positions[lower], term, factor)
            for term, expansion in enumerate(expansions)
            for lower, factor in expansion.items()
        ]


def _to_float(number: Fraction) -> float:
    try:
        return float(number)
    except OverflowError:
        return math.inf if number > 0 else -math.inf
