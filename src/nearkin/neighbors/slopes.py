"""Tilt a weighted mean of neighbours into a local linear fit with a ridge."""

from typing import NamedTuple

import numpy as np

from nearkin._arrays import FloatArray, IntArray
from nearkin._compiled.tables import fit_planes

# A slope is followed for about this many of the neighbours' standard deviations per coordinate, and no farther.
_FARTHEST = 4.0


class Planes(NamedTuple):
    """By entry, how the slopes change its influence and what they leave of its target; by query, the solutions."""

    tilts: FloatArray
    residuals: FloatArray
    slopes: FloatArray
    leans: FloatArray


def planes(
    starts: IntArray,
    rows: IntArray,
    instances: FloatArray,
    queries: FloatArray,
    votes: FloatArray,
    targets: FloatArray,
    ridges: FloatArray,
) -> Planes:
    """Fit a plane to each query's list of ``rows``, whose ``votes`` are their influence in the local mean."""
    width, longest = len(ridges), int(np.diff(starts).max())
    instances, queries, votes, targets, ridges = (
        np.require(each, np.float64, ["C", "W"]) for each in (instances, queries, votes, targets, ridges)
    )
    spare, factor = np.empty((width + 2, longest)), np.empty((width + 2, width + 2))
    solved, tilts, residuals = np.empty((len(queries), 2, width)), np.empty(len(rows)), np.empty(len(rows))
    fit_planes(starts, rows, instances, queries, votes, targets, ridges, spare, factor, solved, tilts, residuals)
    return Planes(tilts, residuals, solved[:, 0], solved[:, 1])


def restraint(starts: IntArray, votes: FloatArray, fits: Planes, ridges: FloatArray) -> FloatArray:
    """The share of its slopes that each query follows: less than all if it lies far from its list."""
    leverage = np.add.reduceat(votes * fits.tilts**2, starts[:-1]) + (fits.leans**2 * ridges).sum(axis=1)
    return 1 / np.maximum(1, np.sqrt(leverage / len(ridges)) / _FARTHEST)


def tilted_influence(starts: IntArray, votes: FloatArray, tilts: FloatArray, followed: FloatArray) -> FloatArray:
    """Each entry's influence on its plane's height at the query, if such a share of the slopes is ``followed``."""
    influence = votes * (1 + tilts * followed.repeat(np.diff(starts)))
    return influence / np.add.reduceat(influence, starts[:-1]).repeat(np.diff(starts))


def within_targets(starts: IntArray, votes: FloatArray, influence: FloatArray, targets: FloatArray) -> FloatArray:
    """The share of each query's step from the local mean that keeps its prediction among the neighbours' targets."""
    firsts = starts[:-1]
    level, tilted = np.add.reduceat(votes * targets, firsts), np.add.reduceat(influence * targets, firsts)
    wanted = np.clip(tilted, np.minimum.reduceat(targets, firsts), np.maximum.reduceat(targets, firsts))
    return np.clip(np.divide(wanted - level, tilted - level, out=np.ones(len(level)), where=tilted != level), 0, 1)
