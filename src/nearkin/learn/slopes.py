"""Tilt a weighted mean of neighbours into a local linear fit with a ridge."""

from collections.abc import Callable

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin.search.neighborhoods import Neighborhoods
from nearkin.search.threads import blocks, run

_CELLS_PER_TASK = 2**17
# The slope is followed for at most this many of the neighbours' standard deviations, per root of a coordinate.
_FARTHEST = 4.0


def local_linear(
    found: Neighborhoods,
    means: FloatArray,
    targets: FloatArray,
    coordinates: Callable[[IntArray], FloatArray],
    queries: FloatArray,
    n_jobs: int | None,
) -> tuple[FloatArray, FloatArray]:
    """Each entry's influence and residual in the fit that minimises sum(means x residual²) + |slopes|².

    ``means`` are the entries' influences in the local mean, and ``coordinates`` gives those of stored rows.
    """
    influence, residuals = np.zeros(len(means)), np.zeros(len(means))
    width, sizes = queries.shape[1], found.sizes

    def solve(which: IntArray) -> None:
        entries = found.starts[which, None] + np.arange(sizes[which[0]])
        weights, values = means[entries], targets[entries]
        offsets = coordinates(found.rows[entries.ravel()]).reshape(*entries.shape, width) - queries[which, None]
        centres = weights[:, None, :] @ offsets
        offsets -= centres
        values = values - (weights * values).sum(axis=1, keepdims=True)
        weighted = (offsets * weights[:, :, None]).transpose(0, 2, 1)
        sides = np.concatenate([weighted @ values[:, :, None], -centres.transpose(0, 2, 1)], axis=2)
        scatter = weighted @ offsets
        ridges = 1 + 1e-12 * np.trace(scatter, axis1=1, axis2=2)
        solved = np.linalg.solve(scatter + ridges[:, None, None] * np.eye(width), sides)
        reach = np.sqrt(np.abs((solved[:, :, 1] * sides[:, :, 1]).sum(axis=1)) / width)
        along = offsets @ solved
        tilted = weights * (1 + along[:, :, 1] / np.maximum(1, reach / _FARTHEST)[:, None])
        influence[entries], residuals[entries] = tilted / tilted.sum(axis=1, keepdims=True), values - along[:, :, 0]

    alike = [np.flatnonzero(sizes == size) for size in np.unique(sizes)]
    largest = [_CELLS_PER_TASK // (sizes[which[0]] * width) for which in alike]
    tasks = [which[span] for which, most in zip(alike, largest, strict=True) for span in blocks(len(which), most)]
    run(solve, tasks, n_jobs)
    return influence, residuals


def within_targets(found: Neighborhoods, means: FloatArray, influence: FloatArray, targets: FloatArray) -> FloatArray:
    """The influence, moved back towards the local mean's until the prediction lies among the neighbours' targets."""
    firsts = found.starts[:-1]
    level, tilted = np.add.reduceat(means * targets, firsts), np.add.reduceat(influence * targets, firsts)
    wanted = np.clip(tilted, np.minimum.reduceat(targets, firsts), np.maximum.reduceat(targets, firsts))
    kept = np.divide(wanted - level, tilted - level, out=np.ones(len(level)), where=tilted != level)
    return means + np.repeat(np.clip(kept, 0, 1), found.sizes) * (influence - means)
