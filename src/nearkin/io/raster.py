"""Rasters: a grid of square cells, the GeoTIFF and ESRI ASCII files that hold its values, and values read from one."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import polars as pl

from nearkin._arrays import Data, FloatArray
from nearkin._atomic import replacing
from nearkin._errors import InputError, warn_caller
from nearkin.io.geography import parse_crs, require, transformed, unwrapped

if TYPE_CHECKING:
    from rasterio.crs import CRS

GEOTIFF_ENDINGS = (".tif", ".tiff")
MAX_RASTER_CELLS = 100_000_000
_MAX_SIDE = 1_000_000
_CELLS_IN_A_STRIP = 100_000
# Scattered points with whole coordinates lie on a grid too, but on a nearly empty one.
_MOST_CELLS_PER_POINT = 200
# Files round their coordinates, so a centre may be off by this share of a cell.
_MOST_OFF_CENTRE = 0.05
# This is the lowest float32. GIS programs know it, and no measurement hits it as one can hit -9999.
_NO_DATA = "-3.4028234663852886e+38"
# A raster is read in squares of this many cells a side, so that a large one need not fit in memory.
_TILE_SIDE = 1024
# GIS programs keep overviews, statistics and masks of a raster in files with these further endings.
_DERIVED_ENDINGS = (".ovr", ".aux.xml", ".msk", ".msk.ovr")
# Files with these endings own the .prj file of their name.
_OWNERS_OF_A_PRJ = (".shp", ".SHP", ".bil", ".flt")


@dataclass(frozen=True)
class Raster:
    """A grid of square cells. ``west`` and ``south`` are the outer edges of the corner cell."""

    west: float
    south: float
    size: float
    columns: int
    rows: int

    @classmethod
    def covering(
        cls, sites: FloatArray, bounds: Sequence[float] | None, cells: int, size: float | None, on_globe: bool
    ) -> "Raster":
        """The grid over ``bounds`` (west, south, east, north), or else over the (x, y) sites.

        Its cells have the given ``size``, or else there are ``cells`` of them along the longer side.
        """
        if bounds is None:
            xs = unwrapped(sites[:, 0]) if on_globe else sites[:, 0]
            bounds = (xs.min(), sites[:, 1].min(), xs.max(), sites[:, 1].max())
        west, south, east, north = map(float, bounds)
        width, height = east - west, north - south
        if not (0 <= width < math.inf and 0 <= height < math.inf and width + height > 0):
            raise InputError(f"From west {west:g}, south {south:g} to east {east:g}, north {north:g} there is no area.")
        if size is None:
            size = max(width, height) / min(cells, 2 * _MAX_SIDE)
        if not 0 < size < math.inf:
            raise InputError(f"--cell-size must be a positive number; got {size:g}.")
        # Rounding must not add a cell to a side that holds a whole number of them.
        columns, rows = np.maximum(np.ceil([width / size * (1 - 1e-12), height / size * (1 - 1e-12)]), 1).tolist()
        if columns * rows > MAX_RASTER_CELLS or max(columns, rows) > _MAX_SIDE:
            raise InputError(
                f"A grid of {columns:,.0f} x {rows:,.0f} cells is past the limit of {MAX_RASTER_CELLS:,}, or "
                f"{_MAX_SIDE:,} a side. Use larger cells."
            )
        if on_globe and rows > 1 and south + (rows - 0.5) * size > 90:
            rows -= 1  # No centre may lie beyond the pole.
        return cls(west, south, size, int(columns), int(rows))

    @classmethod
    def through(cls, centres: FloatArray, values: FloatArray, source: str) -> tuple["Raster", FloatArray]:
        """The grid that has cells at these (x, y) centres, and their ``values`` as one strip of all its cells."""
        refusal = InputError(
            f"The rows of {source} are not the centres of a grid of square cells, so they make no raster. "
            "Write a table instead, such as a .csv."
        )
        size = _common_step(centres)
        if size is None:
            raise refusal
        corner = centres.min(axis=0)
        exact = (centres - corner) / size
        places = np.rint(exact)
        most_cells = min(_MOST_CELLS_PER_POINT * len(centres), MAX_RASTER_CELLS)
        if np.prod(places.max(axis=0) + 1) > most_cells or np.abs(exact - places).max() >= _MOST_OFF_CENTRE:
            raise refusal
        columns, rows_from_south = places.astype(np.int64).T
        west, south = (corner - size / 2).tolist()
        raster = cls(west, south, size, int(columns.max()) + 1, int(rows_from_south.max()) + 1)
        strip = np.full((raster.rows * raster.columns, values.shape[1]), np.nan)
        strip[(raster.rows - 1 - rows_from_south) * raster.columns + columns] = values
        return raster, strip

    def strips(self) -> Iterator[FloatArray]:
        """The cells' centres as (x, y), some whole rows at a time, from north to south."""
        xs, ys = self._axes()
        step = max(1, _CELLS_IN_A_STRIP // self.columns)
        for start in range(0, self.rows, step):
            yield _all_pairs(xs, ys[start : start + step])

    def sample(self) -> FloatArray:
        """The centres of some cells that are spread evenly over the grid."""
        xs, ys = self._axes()
        step = math.ceil(math.sqrt(self.columns * self.rows / _CELLS_IN_A_STRIP))
        return _all_pairs(xs[::step], ys[::step])

    def _axes(self) -> tuple[FloatArray, FloatArray]:
        xs = self.west + (np.arange(self.columns) + 0.5) * self.size
        ys = self.south + (np.arange(self.rows)[::-1] + 0.5) * self.size
        return xs, ys


def _all_pairs(xs: FloatArray, ys: FloatArray) -> FloatArray:
    return np.column_stack([each.ravel() for each in np.meshgrid(xs, ys)])


def _common_step(centres: FloatArray) -> float | None:
    """The step between the distinct values of x and of y, or ``None`` if the two have no step in common."""
    negligible = 1e-9 * np.ptp(centres, axis=0).max()
    gaps_by_axis = [np.diff(np.unique(column)) for column in centres.T]
    gaps_by_axis = [gaps[gaps > negligible] for gaps in gaps_by_axis]
    least_gaps = [gaps.min() for gaps in gaps_by_axis if len(gaps)]
    if not least_gaps or np.ptp(least_gaps) >= _MOST_OFF_CENTRE * min(least_gaps):
        return None
    # The mean over all the gaps is more exact than any one of them, whose ends were rounded.
    gaps = np.concatenate(gaps_by_axis)
    return float(gaps.sum() / np.rint(gaps / min(least_gaps)).sum())


def sample_raster(path: str | os.PathLike[str], X: Data, crs: Any = None) -> pd.DataFrame:
    """The values of a GeoTIFF at some points, for use as covariates. It needs the extra ``maps``.

    The frame has a column for each band, named after the file. A point gets the value of the cell that holds it, or
    NaN if it is outside the raster or the cell has no data.

    Parameters
    ----------
    path : str or path
    X : array or table of shape (points, 2)
        The coordinate that runs east, and then the one that runs north.
    crs : str or int, optional
        The points' coordinate system, such as "EPSG:28992". By default it is the raster's own.
    """
    points: FloatArray = np.asarray(X, dtype=np.float64)
    if points.ndim != 2 or points.shape[1] != 2:
        raise ValueError(f"X must have two columns, x and y; got shape {points.shape}.")
    path = Path(path)
    with _opened(path) as file:
        if crs is not None and file.crs:
            points = transformed(points, parse_crs(str(crs)), file.crs)
        xs, ys = points.T
        if file.crs and file.crs.is_geographic:
            west = min(file.bounds.left, file.bounds.right)
            xs = np.where((xs < west) | (xs >= west + 360), (xs - west) % 360 + west, xs)
        to_cells = ~file.transform
        columns = np.floor(to_cells.a * xs + to_cells.b * ys + to_cells.c)
        rows = np.floor(to_cells.d * xs + to_cells.e * ys + to_cells.f)
        bands = [band for band, kind in zip(file.indexes, file.colorinterp, strict=True) if kind.name != "alpha"]
        values = _read_cells(file, bands, rows, columns)
    names = [path.stem] if len(bands) == 1 else [f"{path.stem}_{band}" for band in bands]
    return pd.DataFrame(values, columns=names)


def crs_of(path: Path) -> "CRS | None":
    """The coordinate system that a GeoTIFF names, if any."""
    with _opened(path) as file:
        return file.crs or None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require("rasterio", "Reading a GeoTIFF")
    import rasterio

    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        # Naming the driver keeps GDAL from following a file of another format to further files or addresses.
        with rasterio.Env(), rasterio.open(path.resolve(), driver="GTiff") as file:
            if file.transform.is_identity or file.transform.is_degenerate:
                raise InputError(f"{path} does not say where its cells lie.")
            yield file
    except rasterio.errors.RasterioError as error:
        raise InputError(f"{path} cannot be read as a GeoTIFF: {error}") from None


def _read_cells(file: Any, bands: list[int], rows: FloatArray, columns: FloatArray) -> FloatArray:
    """Shape (cells, bands), with the bands' scales and offsets applied, and NaN where there is no data."""
    values = np.full((len(rows), len(bands)), np.nan)
    inside = np.flatnonzero((rows >= 0) & (rows < file.height) & (columns >= 0) & (columns < file.width))
    cells = np.column_stack([rows[inside], columns[inside]]).astype(np.int64)
    # The product turns each tile's (row, column) into one number that no other tile has.
    tiles = (cells // _TILE_SIDE) @ [file.width, 1]
    for tile in np.unique(tiles):
        in_tile = tiles == tile
        first, last = cells[in_tile].min(axis=0), cells[in_tile].max(axis=0)
        window = file.read(bands, window=((first[0], last[0] + 1), (first[1], last[1] + 1)), masked=True)
        down, across = (cells[in_tile] - first).T
        values[inside[in_tile]] = window[:, down, across].astype(np.float64).filled(np.nan).T
    values[np.isinf(values)] = np.nan
    positions = np.subtract(bands, 1)
    return values * np.take(file.scales, positions) + np.take(file.offsets, positions)


def write_geotiff(
    raster: Raster, strips: Iterable[FloatArray], bands: Sequence[str], path: Path, crs: "CRS | None"
) -> None:
    """``strips`` hold the bands' values at ``raster.strips()``, each of shape (cells, bands), with NaN for none."""
    import rasterio

    north = raster.south + raster.rows * raster.size
    profile = {
        "driver": "GTiff",
        "width": raster.columns,
        "height": raster.rows,
        "count": len(bands),
        "dtype": "float64",
        "nodata": np.nan,
        "crs": crs,
        "transform": rasterio.Affine(raster.size, 0, raster.west, 0, -raster.size, north),
        "compress": "deflate",
        "predictor": 3,  # This is TIFF's floating-point predictor, which helps the compression.
    }
    # GDAL only logs a write that fails as it closes the file, so it writes to memory, and Python to the disk.
    with rasterio.MemoryFile() as memory:
        with memory.open(**profile) as file:
            file.descriptions = tuple(bands)
            top = 0
            for values in strips:
                rows = values.T.reshape(len(bands), -1, raster.columns)
                file.write(rows, window=((top, top + rows.shape[1]), (0, raster.columns)))
                top += rows.shape[1]
        with replacing(path) as draft, draft.open("wb") as written:
            shutil.copyfileobj(memory, written)
    _remove_derived_files(path)
    path.with_suffix(".tfw").unlink(missing_ok=True)  # A world file would put the map where the old one was.


def check_projection_file(path: Path, crs: "CRS | None") -> None:
    """Refuse an ESRI ASCII raster that a GIS would misplace, because the .prj file of its name is another file's."""
    owner, projection = _owner_of_projection(path), path.with_suffix(".prj")
    if owner is None:
        return
    if crs is None:
        if projection.exists():
            warn_caller(f"A GIS will place {path} by {projection}, which belongs to {owner} and is left as it is.")
    elif not (projection.exists() and _describes(projection, crs)):
        raise InputError(
            f"{path} needs a {projection.name} of its own, but that belongs to {owner}. Choose another name."
        )


def write_ascii(raster: Raster, strips: Iterable[FloatArray], paths: Sequence[Path], crs: "CRS | None") -> None:
    """Like ``write_geotiff``, but the format holds one band, so each has a file. A ``crs`` goes in a .prj file."""
    header = {
        "ncols": raster.columns,
        "nrows": raster.rows,
        "xllcorner": raster.west,
        "yllcorner": raster.south,
        "cellsize": raster.size,
        "NODATA_value": _NO_DATA,
    }
    projections = [path.with_suffix(".prj") for path in paths if _owner_of_projection(path) is None]
    with contextlib.ExitStack() as stack:
        files = []
        for path in paths:
            draft = stack.enter_context(replacing(path))
            files.append(stack.enter_context(draft.open("w", encoding="ascii", newline="\n")))
            files[-1].writelines(f"{name} {value}\n" for name, value in header.items())
        if crs is not None:
            for projection in projections:
                stack.enter_context(replacing(projection)).write_text(crs.to_wkt(version="WKT1_ESRI"), encoding="utf-8")
        for values in strips:
            for file, band in zip(files, values.T, strict=True):
                cells = pl.Series(band, nan_to_null=True).cast(pl.String).fill_null(_NO_DATA)
                file.writelines(f"{line}\n" for line in cells.reshape((-1, raster.columns)).arr.join(" "))
    for path in paths:
        _remove_derived_files(path)
    for projection in projections:
        if crs is None and projection.is_file():
            projection.unlink()
            warn_caller(f"Removed {projection}, which described an earlier map. To write a new one, give --crs.")


def _remove_derived_files(path: Path) -> None:
    """A GIS would go on showing the earlier map from these."""
    for ending in _DERIVED_ENDINGS:
        path.with_name(path.name + ending).unlink(missing_ok=True)


def _owner_of_projection(path: Path) -> Path | None:
    return next((path.with_suffix(ending) for ending in _OWNERS_OF_A_PRJ if path.with_suffix(ending).exists()), None)


def _describes(projection: Path, crs: "CRS") -> bool:
    try:
        found = parse_crs(projection.read_text(encoding="utf-8", errors="replace"))
    except InputError:
        return False
    return bool(found.to_wkt(version="WKT1_ESRI") == crs.to_wkt(version="WKT1_ESRI"))
