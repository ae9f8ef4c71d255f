"""What ``grid`` writes: a table or a raster, a note on values beyond the data, and a picture."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator

from nearkin._arrays import BoolArray, FloatArray
from nearkin.cli import terminal
from nearkin.cli.mapping import Columns, MapSurface, Measurements
from nearkin.cli.options import Destination
from nearkin.cli.output import emit, frame_of, picture
from nearkin.cli.sheets import beside
from nearkin.io.geography import Mask
from nearkin.io.raster import Raster, unwrapped, write_ascii, write_geotiff
from nearkin.io.table import InputError, Sheet
from nearkin.io.values import Interpreter

if TYPE_CHECKING:
    from rasterio.crs import CRS

ERROR_BAND = "std_error"
GEOTIFF_ENDINGS = (".tif", ".tiff")


@dataclass(frozen=True)
class MapCells:
    """Some of a map: the columns that say where, those places as (x, y), and the bands' values there."""

    columns: pl.DataFrame
    points: FloatArray
    bands: FloatArray


@dataclass
class Map:
    """A fitted surface within a mask. It counts the cells that it gives out."""

    surface: MapSurface
    measured: Measurements
    columns: Columns
    mask: Mask | None
    _filled: int = 0
    _beyond: int = 0
    _extremes: list[float] = field(default_factory=list)

    def on_grid(self, raster: Raster) -> Iterator[MapCells]:
        if self.mask and not any(self.mask.holds(centres).any() for centres in raster.strips()):
            raise self._disjoint()
        for centres in raster.strips():
            bands = self.surface.bands(centres, None, self.inside(centres))
            yield self._counted(pl.DataFrame(centres, [self.columns.x, self.columns.y], orient="row"), centres, bands)

    def at_rows(self, batches: Iterable[Sheet], reader: Interpreter) -> Iterator[MapCells]:
        for rows in batches:
            points, covariates, whole = self.columns.read(rows, reader)
            if not whole.all():
                terminal.note(f"{rows.source}: rows that lack a coordinate or a covariate get no value.")
            wanted = whole & self.inside(points)
            with rows.filter(pl.Series(wanted)).locating():
                bands = self.surface.bands(points, covariates, wanted)
            yield self._counted(rows.cells, points, bands)
        if self.mask and not self._filled:
            terminal.note(str(self._disjoint()))

    def inside(self, points: FloatArray) -> BoolArray:
        return self.mask.holds(points) if self.mask else np.ones(len(points), dtype=bool)

    def note_range(self) -> None:
        if self._beyond:
            values, advice = self.measured.values, "a tighter --mask" if self.mask else "--mask hull, or --mask FILE"
            terminal.note(
                f"{self._beyond:,} of {self._filled:,} cells leave the data's range of {values.min():.4g} to "
                f"{values.max():.4g}: the map runs from {min(self._extremes):.4g} to {max(self._extremes):.4g}. "
                f"To blank the cells far from the sites, use {advice}."
            )

    def _counted(self, columns: pl.DataFrame, points: FloatArray, bands: FloatArray) -> MapCells:
        found, low, high = bands[~np.isnan(bands[:, 0]), 0], self.measured.values.min(), self.measured.values.max()
        rounding = 1e-6 * high - 1e-6 * low + 1e-13 * max(high, -low)
        self._filled += len(found)
        self._beyond += int(((found < low - rounding) | (found > high + rounding)).sum())
        self._extremes += [found.min(), found.max()] if len(found) else []
        return MapCells(columns, points, bands)

    def _disjoint(self) -> InputError:
        return InputError(
            "No cell lies inside the mask. Check that --x runs east, and that --crs is the sites' system."
        )


def ascii_paths(path: Path, with_error: bool) -> list[Path]:
    """An ESRI ASCII raster holds one band, so the errors get a file of their own."""
    return [path, path.with_stem(f"{path.stem}_{ERROR_BAND}")][: 1 + with_error]


def write_table(cells: Iterable[MapCells], value: str, destination: Destination) -> None:
    names = [value, ERROR_BAND + "_2" * (value == ERROR_BAND)]
    frames = (beside(each.columns, frame_of(dict(zip(names, each.bands.T, strict=False)))) for each in cells)
    emit(frames, destination, "Interpolating")


def write_raster(raster: Raster, strips: Iterable[FloatArray], drawn: Map, path: Path, crs: "CRS | None") -> None:
    with_error = drawn.surface.has_error
    with terminal.progress("Interpolating"):
        if path.suffix.lower() in GEOTIFF_ENDINGS:
            write_geotiff(raster, strips, [drawn.columns.value, ERROR_BAND][: 1 + with_error], path, crs)
            if crs is None:
                terminal.note(f"{path} names no coordinate system, so a GIS cannot place it. Give one with --crs.")
        else:
            write_ascii(raster, strips, paths := ascii_paths(path, with_error), crs)
            if with_error:
                terminal.note(f"The standard errors are in {paths[1]}.")


def gathered(cells: Iterable[MapCells], source: str, on_globe: bool) -> tuple[FloatArray, FloatArray]:
    """The points and bands of all the rows that have a place."""
    points, bands = map(np.concatenate, zip(*((each.points, each.bands) for each in cells), strict=True))
    if not (known := ~np.isnan(points).any(axis=1)).any():
        raise InputError(f"{source} has no row with both coordinates.")
    points = points[known]
    return np.column_stack([unwrapped(points[:, 0]), points[:, 1]]) if on_globe else points, bands[known]


class _AsDrawn(BaseEstimator):
    """A map as the plots ask for it. With covariates it exists only round the ``known`` points."""

    def __init__(self, drawn: Map, known: tuple[FloatArray, FloatArray] | None) -> None:
        self.drawn, self.known = drawn, known
        self.metric = "great_circle" if drawn.surface.on_globe else "euclidean"

    def predict(self, X: FloatArray, return_std: bool = False) -> FloatArray:
        on_globe = self.drawn.surface.on_globe
        points = X[:, ::-1].copy() if on_globe else X
        if self.known is None:
            bands = self.drawn.surface.bands(points, None, self.drawn.inside(points))
        else:
            from scipy.spatial import KDTree

            tree = KDTree(np.unique(self.known[0], axis=0))
            side = np.median(tree.query(tree.data, [2], p=np.inf)[0])
            if on_globe:
                points[:, 0] = (points[:, 0] - tree.mins[0] + side) % 360 + tree.mins[0] - side
            gaps, nearest = KDTree(self.known[0]).query(points, p=np.inf)
            bands = np.where(gaps[:, None] <= 0.501 * side, self.known[1][nearest], np.nan)
        return bands.T if return_std else bands[:, 0]


def draw(drawn: Map, known: tuple[FloatArray, FloatArray] | None, box: Sequence[float] | None, path: Path) -> None:
    """The map; for kriging, beside its error and the variogram."""
    from nearkin import plots

    columns, has_error, order = drawn.columns, drawn.surface.has_error, -1 if drawn.surface.on_globe else 1
    sites = pl.DataFrame(drawn.measured.points[:, ::order], [columns.x, columns.y][::order], orient="row")
    if known is not None:
        both = np.vstack([known[0], drawn.measured.points]) if order == 1 else known[0]
        margin = np.ptp(both, axis=0).max() / 30 or 1.0
        box = (*both.min(axis=0) - margin, *both.max(axis=0) + margin)
    model = _AsDrawn(drawn, known)
    with picture(path, (15, 5) if has_error else (7, 5)) as figure:
        axes = figure.subplots(1, 3 if has_error else 1, squeeze=False)[0]
        plots.interpolated_map(model, sites, pl.Series(columns.value, drawn.measured.values), box=box, ax=axes[0])
        if has_error:
            plots.error_map(model, sites, box=box, ax=axes[1])
            plots.variogram(drawn.surface.estimator, ax=axes[2]).set_box_aspect(0.8)
        for ax in axes[:2]:
            ax.locator_params(axis="x", nbins=4)  # Map coordinates are long, and a tall map is narrow.
