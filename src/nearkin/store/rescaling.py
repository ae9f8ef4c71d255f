"""Answer questions whose distances or weights leave the range of float64, by asking them of a rescaled store.

Multiplying by a power of two rounds nothing, and changes neither the order of the rows nor their shares of a vote.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
from scipy import sparse

from nearkin._arrays import AnyArray, FloatArray, Points
from nearkin._compiled.magnitudes import count_wild
from nearkin.search.exact import read_only
from nearkin.search.metric import Metric
from nearkin.store.segment import Segment
from nearkin.store.snapshot import Reduction, Store

Value = TypeVar("Value")

# Between these and their inverses there is room for the sums and products that votes make of distances and weights.
_FARTHEST, HEAVIEST = 2.0**900, 2.0**400
# How distances grow with the scale of the points. The other metrics are bounded, or are the user's own.
_DEGREES = {"minkowski": 1, "mahalanobis": 1, "nan_euclidean": 1, "sqeuclidean": 2}
_POINT_STEP, _WEIGHT_STEP, _MOST_STEPS = 256, 544, 6
_NONE = np.empty(0)


class Magnitudes(NamedTuple):
    """The numbers in an answer that must be in range. ``sums`` need only be finite."""

    distances: FloatArray = _NONE
    weights: FloatArray = _NONE
    sums: FloatArray = _NONE


class Rescaling(NamedTuple):
    """The powers of two by which points, their distances, and row weights are multiplied."""

    points: int = 0
    distances: int = 0
    weights: int = 0

    def of_points(self, points: Points) -> Points:
        if not self.points:
            return points
        scaled = points.astype(np.float64)
        cells = scaled.data if sparse.issparse(scaled) else scaled
        cells[...] = _exactly(cells, self.points, "distances")
        return scaled

    def of_store(self, store: Store) -> Store:
        def of_segment(segment: Segment) -> Segment:
            columns = dict(segment.columns)
            if self.weights:
                columns["weights"] = _exactly(columns["weights"], self.weights, "sums of weights")
            return Segment(self.of_points(segment.points), columns, store.metric, store.choice.exact)

        return store.cached(self, lambda: store.replace(segments=list(map(of_segment, store.segments))))

    def of_reduction(self, reduction: Reduction[Value]) -> Reduction[Value]:
        """The same question, put to the rescaled rows wherever they lie. Its queries must be rescaled already."""
        return _Rescaled(reduction, self) if any(self) else reduction

    def towards_range(self, found: Magnitudes, metric: Metric) -> "Rescaling":
        """The next to try, which is this one if what it found is in range."""
        sizes, weights, sums = found
        if not is_tame(sizes, _FARTHEST) and (degree := 0 if metric.options else _DEGREES.get(metric.name, 0)):
            too_far = ((sizes > _FARTHEST) & (sizes < np.inf)).any()
            if too_far or ((sizes > 0) & (sizes < np.finfo(float).smallest_normal)).any():
                step = -_POINT_STEP if too_far else _POINT_STEP
                return self._replace(points=self.points + step, distances=self.distances + degree * step)
        if is_tame(weights, HEAVIEST) and is_tame(sums, _FARTHEST):
            return self
        if not (np.isfinite(weights).all() and np.isfinite(sums).all()):
            return self._replace(weights=self.weights - _WEIGHT_STEP)
        is_light = self.weights >= 0 and 0 < weights.max(initial=0) < 1 / HEAVIEST
        return self._replace(weights=self.weights + _WEIGHT_STEP) if is_light else self


def reduce_in_range(
    store: Store,
    ask: Callable[[Rescaling], Reduction[Value]],
    measure: Callable[[Value], Magnitudes],
    n_jobs: int | None,
) -> tuple[Value, Rescaling]:
    """An answer that is in range, and the scale that it is in. ``ask`` puts the question at a given scale."""
    scale = _AS_GIVEN
    for _ in range(_MOST_STEPS):
        with np.errstate(over="ignore", invalid="ignore"):
            answer = store.reduce(scale.of_reduction(ask(scale)), n_jobs)
        if (following := scale.towards_range(measure(answer), store.metric)) == scale:
            return answer, scale
        scale, culprit = following, "distances" if following.points != scale.points else "sums of weights"
    raise _refusal(culprit)


def is_tame(values: AnyArray, bound: float) -> bool:
    """Whether every float64 value is zero, or between 1 / bound and bound in size."""
    return not (values.size and count_wild(read_only(values.reshape(-1)), bound))


_AS_GIVEN = Rescaling()


@dataclass(frozen=True)
class _Rescaled(Generic[Value]):
    reduction: Reduction[Value]
    scale: Rescaling
    commutes: ClassVar[bool] = False

    def over(self, store: Store, n_jobs: int | None, first: int = 0) -> Value:
        return self.reduction.over(self.scale.of_store(store), n_jobs, first)

    def merged(self, parts: list[Value]) -> Value:
        return self.reduction.merged(parts)


@np.errstate(over="ignore", under="ignore")
def _exactly(values: FloatArray, exponent: int, culprit: str) -> FloatArray:
    scaled = np.ldexp(values, exponent)
    if not np.array_equal(np.ldexp(scaled, -exponent), values, equal_nan=True):
        raise _refusal(culprit)
    return scaled


def _refusal(culprit: str) -> ValueError:
    source = "X, the queries or the metric's weights" if culprit == "distances" else "sample_weight or y"
    return ValueError(
        f"Some {culprit} lie beyond the range of float64, and no scale brings them all within it. "
        f"Look for values such as 1e300 or 1e-300 in {source}."
    )
