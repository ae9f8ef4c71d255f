"""A regular grid of square cells, and the GeoTIFF or ESRI ASCII rasters that hold its values."""

import contextlib
import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from nearkin._arrays import FloatArray
from nearkin._atomic import replacing
from nearkin.io.table import InputError

if TYPE_CHECKING:
    from rasterio.crs import CRS

MAX_RASTER_CELLS = 100_000_000
_MAX_SIDE = 1_000_000
_CELLS_A_STRIP = 100_000
_MOST_CELLS_A_POINT = 200  # Scattered points with whole coordinates lie on a grid too, but a nearly empty one.
_MOST_OFF_CENTRE = 0.05  # Of a cell. Files round their coordinates.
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
            xs = unwrapped(xs) if on_globe else xs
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

    @classmethod
    def through(cls, centres: FloatArray, values: FloatArray, source: str) -> tuple["Raster", FloatArray]:
        """The grid that has cells at these (x, y) centres, and their ``values`` as one strip of all its cells."""
        low, spans = centres.min(axis=0), np.ptp(centres, axis=0)
        gaps = [np.diff(np.unique(column)) for column in centres.T]
        gaps = [wide for each in gaps if len(wide := each[each > 1e-9 * spans.max()])]
        if gaps and np.ptp(least := [each.min() for each in gaps]) < _MOST_OFF_CENTRE * min(least):
            size = sum(each.sum() for each in gaps) / sum(np.rint(each / min(least)).sum() for each in gaps)
            places = (centres - low) / size
            cells = np.prod(np.rint(spans / size) + 1)
            is_full = cells <= min(_MOST_CELLS_A_POINT * len(centres), MAX_RASTER_CELLS)
            if is_full and np.abs(places - np.rint(places)).max() < _MOST_OFF_CENTRE:
                across, up = np.rint(places).astype(np.int64).T
                west, south = (low - size / 2).tolist()
                raster = cls(west, south, float(size), int(across.max()) + 1, int(up.max()) + 1)
                strip = np.full((raster.rows * raster.columns, values.shape[1]), np.nan)
                strip[(raster.rows - 1 - up) * raster.columns + across] = values
                return raster, strip
        raise InputError(
            f"The rows of {source} are not the centres of a grid of square cells, so they make no raster. "
            "Write a table instead, such as a .csv."
        )

    def strips(self) -> Iterator[FloatArray]:
        """The cells' centres as (x, y), some whole rows at a time, from north to south."""
        xs = self.west + (np.arange(self.columns) + 0.5) * self.size
        ys = self.south + (np.arange(self.rows)[::-1] + 0.5) * self.size
        step = max(1, _CELLS_A_STRIP // self.columns)
        for start in range(0, self.rows, step):
            yield np.column_stack([each.ravel() for each in np.meshgrid(xs, ys[start : start + step])])


def unwrapped(longitudes: FloatArray) -> FloatArray:
    """From 0 to 360 if they straddle the date line, and otherwise as they are."""
    return longitudes % 360 if np.ptp(longitudes % 360) < np.ptp(longitudes) / 2 else longitudes


def write_geotiff(
    raster: Raster, strips: Iterable[FloatArray], bands: Sequence[str], path: Path, crs: "CRS | None"
) -> None:
    """``strips`` hold the bands' values at ``raster.strips()``, each of shape (cells, bands), with NaN for none."""
    import rasterio

    corner = rasterio.Affine(raster.size, 0, raster.west, 0, -raster.size, raster.south + raster.rows * raster.size)
    layout = {"width": raster.columns, "height": raster.rows, "count": len(bands), "dtype": "float64", "nodata": np.nan}
    # GDAL only logs a write that fails as it closes the file, so it writes to memory, and Python to the disk.
    with rasterio.MemoryFile() as memory:
        with memory.open(driver="GTiff", crs=crs, transform=corner, compress="deflate", predictor=3, **layout) as file:
            file.descriptions, top = tuple(bands), 0
            for values in strips:
                rows = values.T.reshape(len(bands), -1, raster.columns)
                file.write(rows, window=((top, top + rows.shape[1]), (0, raster.columns)))
                top += rows.shape[1]
        with replacing(path) as draft, draft.open("wb") as written:
            shutil.copyfileobj(memory, written)


def write_ascii(raster: Raster, strips: Iterable[FloatArray], paths: Sequence[Path], crs: "CRS | None") -> None:
    """Likewise, but the format holds one band, so each has a file, and with a ``crs``, a .prj file beside it."""
    header = {
        "ncols": raster.columns,
        "nrows": raster.rows,
        "xllcorner": raster.west,
        "yllcorner": raster.south,
        "cellsize": raster.size,
        "NODATA_value": _NO_DATA,
    }
    with contextlib.ExitStack() as stack:
        files = []
        for path in paths:
            files.append(
                stack.enter_context(stack.enter_context(replacing(path)).open("w", encoding="ascii", newline="\n"))
            )
            files[-1].writelines(f"{name} {value}\n" for name, value in header.items())
            if crs is not None:
                projection = stack.enter_context(replacing(path.with_suffix(".prj")))
                projection.write_text(crs.to_wkt(version="WKT1_ESRI"), encoding="utf-8")
        for values in strips:
            for file, band in zip(files, values.T, strict=True):
                cells = pl.Series(band, nan_to_null=True).cast(pl.String).fill_null(_NO_DATA)
                file.writelines(f"{line}\n" for line in cells.reshape((-1, raster.columns)).arr.join(" "))
