"""What every kind of attribute has in common: it turns its cells into blocks of coordinates."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from nearkin._arrays import BoolArray, FloatArray, Points
from nearkin.data.table import Table
from nearkin.storage.keys import from_state, to_state


class Part(NamedTuple):
    """A block of coordinates with one learned multiplier, which starts at ``prior``.

    ``linear`` parts are those along which a local linear fit may slope. ``size`` is a typical difference along it.
    """

    name: str
    width: int
    prior: float = 1.0
    linear: bool = False
    size: float = 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class Coding:
    """The fixed scales of one attribute, which is one column or a pair of coordinates. It reads clean tables."""

    kind: ClassVar[str]
    # What a model file calls each field, in their order.
    keys: ClassVar[tuple[str, ...]]
    columns: tuple[str, ...]

    @property
    def parts(self) -> list[Part]:
        raise NotImplementedError

    def encode(self, table: Table, p: int) -> list[Points]:
        """One block per part, with a row per row of the table, for a Minkowski distance of order ``p``."""
        raise NotImplementedError

    @property
    def feature_levels(self) -> list[int]:
        """For each feature that trees may split on, the number of its codes, or else 0 for a quantity."""
        return [0] * sum(part.width for part in self.parts)

    def features(self, table: Table, blocks: list[Points]) -> list[Points]:
        """Those features, in blocks. ``blocks`` is what ``encode`` gave, except for a category, which needs none."""
        return blocks

    def coordinate_names(self) -> list[list[str]]:
        """A name for each coordinate of each part."""
        stems = ["+".join(self.columns) + f":{part.name}" * (part.name != "value") for part in self.parts]
        widths = [part.width for part in self.parts]
        return [
            [stem + str(at) * (width > 1) for at in range(width)] for stem, width in zip(stems, widths, strict=True)
        ]

    def known(self, table: Table) -> BoolArray:
        """Which rows say anything that the stored rows can be compared with."""
        return ~table.columns[self.columns[0]].missing

    def deviations(self, table: Table) -> FloatArray:
        """Positions in plain standard deviations, of shape (rows, any), for attributes that have them."""
        return np.empty((table.rows, 0))

    def counted(self, table: Table, sign: int) -> Self:
        """The coding once these rows have been stored (+1) or removed (-1)."""
        return self

    def state(self) -> dict[str, Any]:
        return to_state(self, self.keys)

    @classmethod
    def restored(cls, state: Mapping[str, Any]) -> Self:
        return from_state(cls, state, cls.keys)
