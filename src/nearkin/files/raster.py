"""A regular grid of square cells, and the ESRI ASCII raster that holds its values."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from nearkin._arrays import FloatArray
from nearkin._atomic import replacing
from nearkin.files.table import InputError

MAX_RASTER_CELLS = 100_000_000
_MAX_SIDE = 1_000_000
_CELLS_A_STRIP = 100_000
# The lowest float32, which GIS programs know, and which no measurement hits as one can hit -9999.
_NO_DATA = "-3.4028234663852886e+38"


@dataclass(frozen=True)
class Raster:
    """``west`` and ``south`` are the outer edges of the corner cell."""

    west: float
    south: float
    size: float
    columns: int
    rows: int

    @classmethod
    def covering(
        cls, sites: FloatArray, bounds: Sequence[float] | None, cells: int, size: float | None, on_globe: bool
    ) -> "Raster":
        """The grid over ``bounds`` (west, south, east, north), or else over the (x, y) sites."""
        if bounds is None:
            xs, ys = sites.T
            if on_globe and np.ptp(xs % 360) < np.ptp(xs) / 2:  # The sites straddle the date line.
                xs = xs % 360
            bounds = (xs.min(), ys.min(), xs.max(), ys.max())
        west, south, east, north = map(float, bounds)
        width, height = east - west, north - south
        if not (0 <= width < math.inf and 0 <= height < math.inf and width + height > 0):
            raise InputError(f"From west {west:g}, south {south:g} to east {east:g}, north {north:g} there is no area.")
        size = max(width, height) / min(cells, 2 * _MAX_SIDE) if size is None else size
        if not 0 < size < math.inf:
            raise InputError(f"--cell-size must be a positive number; got {size:g}.")
        across, up = (max(1.0, float(np.ceil(side / size * (1 - 1e-12)))) for side in (width, height))
        if across * up > MAX_RASTER_CELLS or max(across, up) > _MAX_SIDE:
            raise InputError(
                f"A grid of {across:,.0f} x {up:,.0f} cells is past the limit of {MAX_RASTER_CELLS:,}, or "
                f"{_MAX_SIDE:,} a side. Use larger cells."
            )
        if on_globe:
            # No centre may lie beyond the pole.
            up -= south + (up - 0.5) * size > 90 and up > 1
        return cls(west, south, size, int(across), int(up))

    def strips(self) -> Iterator[FloatArray]:
        """The cells' centres as (x, y), some whole rows at a time, from north to south."""
        xs = self.west + (np.arange(self.columns) + 0.5) * self.size
        ys = self.south + (np.arange(self.rows)[::-1] + 0.5) * self.size
        step = max(1, _CELLS_A_STRIP // self.columns)
        for start in range(0, self.rows, step):
            yield np.column_stack([each.ravel() for each in np.meshgrid(xs, ys[start : start + step])])


def write_raster(raster: Raster, strips: Iterable[FloatArray], path: Path) -> None:
    """``strips`` hold the values at ``raster.strips()``, with NaN where there is none."""
    header = {
        "ncols": raster.columns,
        "nrows": raster.rows,
        "xllcorner": raster.west,
        "yllcorner": raster.south,
        "cellsize": raster.size,
        "NODATA_value": _NO_DATA,
    }
    with replacing(path) as draft, draft.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(f"{name} {value}\n" for name, value in header.items())
        for values in strips:
            cells = pl.Series(values, nan_to_null=True).cast(pl.String).fill_null(_NO_DATA)
            lines = cells.reshape((-1, raster.columns)).arr.join(" ")
            file.writelines(f"{line}\n" for line in lines)
