"""Make encoded rows fit for models that want few, dense and varying coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from nearkin._arrays import FloatArray, IntArray, Points
from nearkin.data.table import Table
from nearkin.encoding.main_axes import main_axes
from nearkin.encoding.vectors import Encoding, dense
from nearkin.storage.keys import from_state, to_state

_KEYS = ("kept", "texts", "axes")
_TEXT_AXES = 32
_LARGEST_SAMPLE = 50_000


@dataclass(frozen=True)
class TableProjection:
    """The ``kept`` coordinates, then each text part along its main axes; and all that along ``axes``, if any."""

    kept: IntArray
    texts: list[tuple[int, FloatArray]]
    axes: FloatArray | None = None

    @classmethod
    def fit(cls, encoding: Encoding, table: Table, components: int | None, keep_terms: bool) -> "TableProjection":
        """Coordinates that never vary, such as the one for unseen levels, are dropped."""
        points = encoding.points(table)
        varies = dense(points.max(axis=0)) > dense(points.min(axis=0))
        sample, texts = points[:: 1 + table.rows // _LARGEST_SAMPLE], []
        for at, part in enumerate(encoding.parts):
            if part.name == "terms" and len(terms := np.flatnonzero(encoding.owners == at)):
                varies[terms] = keep_terms
                texts += [] if keep_terms else [(int(terms[0]), main_axes(sample[:, terms], _TEXT_AXES))]
        projection = cls(np.flatnonzero(varies) if varies.any() or texts else np.zeros(1, np.intp), texts)
        if components is None:
            return projection
        sample = projection.apply(sample)
        centred = sample if sparse.issparse(sample) else sample - sample.mean(axis=0)
        return cls(projection.kept, texts, main_axes(centred, components))

    def state(self) -> dict[str, Any]:
        return to_state(self, _KEYS)

    @classmethod
    def restored(cls, state: Mapping[str, Any], encoding: Encoding) -> "TableProjection":
        projection, width = from_state(cls, state, _KEYS), max(1, len(encoding.owners))
        spans = [(first, first + len(axes)) for first, axes in projection.texts]
        if not all(0 <= first < end <= width for first, end in [*spans, *((at, at + 1) for at in projection.kept)]):
            raise ValueError("The encoder's coordinates do not match its columns.")
        return projection

    def apply(self, points: Points) -> Points:
        kept = points[:, self.kept]
        if self.texts:
            kept = np.hstack(
                [dense(kept), *(points[:, first : first + len(axes)] @ axes for first, axes in self.texts)]
            )
        return kept if self.axes is None else kept @ self.axes

    def names(self, encoding: Encoding) -> list[str]:
        if self.axes is not None:
            return [f"axis{at}" for at in range(self.axes.shape[1])]
        names = encoding.coordinate_names() or ["constant"]
        columns = [encoding.codings[encoding.attributes[encoding.owners[first]]].columns[0] for first, _ in self.texts]
        topics = [(column, axes.shape[1]) for column, (_, axes) in zip(columns, self.texts, strict=True)]
        return [names[at] for at in self.kept] + [f"{name}:axis{at}" for name, count in topics for at in range(count)]
