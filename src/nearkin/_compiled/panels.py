"""Lay rows out for SIMD: in panels of a few rows each, stored column after column."""

import math

import numpy as np

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin._compiled.jit import compiled
from nearkin._compiled.simd import element, prefetch

# The norms that screens can compute. The Euclidean one is computed without its root.
SQUARES, ABSOLUTES, LARGEST = range(3)


@compiled()
def pack_panels(points: AnyArray, rows: IntArray, centre: FloatArray, scale: FloatArray, panels: FloatArray) -> None:
    """Fill ``panels[panel, column, lane]`` with the centred, scaled rows. Row -1 is NaN, which passes no screen."""
    count, width, lanes = panels.shape
    for panel in range(count):
        for lane in range(lanes):
            at = panel * lanes + lane
            first = np.int64(rows[at]) * width
            prefetch(points, np.int64(rows[min(at + 8, len(rows) - 1)]) * width)
            for j in range(width):
                panels[panel, j, lane] = (element(points, first + j) - centre[j]) * scale[j] if first >= 0 else math.nan
