"""What ``grid`` reads and writes: the sites with their covariates, and the map as a table, a raster or a picture."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import polars as pl
from sklearn.base import BaseEstimator

import nearkin
from nearkin._arrays import BoolArray, FloatArray
from nearkin._errors import InputError, listed
from nearkin.cli import terminal
from nearkin.cli.options import Destination
from nearkin.cli.output import check_destination, check_outputs, check_picture, emit, frame_of, picture, written_back
from nearkin.data.inference import LATITUDE_WORDS, LONGITUDE_WORDS, infer_types, name_words
from nearkin.data.reader import Reader
from nearkin.data.spelling import Kind
from nearkin.data.table import Column, Table, to_table
from nearkin.io import geography
from nearkin.io import raster as rasters
from nearkin.io.options import ReadOptions
from nearkin.io.reading import read_batches

if TYPE_CHECKING:
    from rasterio.crs import CRS

# The variogram's settings, as the note names them for --set.
_VARIOGRAM_NUMBERS = ("nugget", "partial_sill", "range")
_NAMED_OUTLIERS = 5
_NO_CELL_INSIDE = "No cell lies inside the mask. Check that --x runs east, and that --crs is the sites' system."


# Checks that come before any work


def check_map_outputs(
    destination: Destination, plot: Path | None, may_krige: bool, exceed: float | None, inputs: list[Path | None]
) -> None:
    if destination.path is None or not _is_raster(destination):
        check_destination(destination, inputs, plot)
    elif _is_geotiff(destination):
        geography.require("rasterio", "GeoTIFF")
        check_outputs([destination.path, plot], inputs)
    else:
        check_outputs([*_ascii_paths(destination.path, _further_bands(may_krige, exceed)), plot], inputs)
    check_picture(plot)


def check_projection(destination: Destination, crs: "CRS | None") -> None:
    if destination.path is not None and _is_raster(destination) and not _is_geotiff(destination):
        rasters.check_projection_file(destination.path, crs)


def _is_raster(destination: Destination) -> bool:
    return destination.path is not None and destination.path.suffix.lower() in (".asc", *rasters.GEOTIFF_ENDINGS)


def _is_geotiff(destination: Destination) -> bool:
    return destination.path is not None and destination.path.suffix.lower() in rasters.GEOTIFF_ENDINGS


def _further_bands(is_kriging: bool, exceed: float | None) -> list[str]:
    """The bands that follow the value."""
    if not is_kriging:
        return []
    return ["std_error"] if exceed is None else ["std_error", "exceedance"]


def _ascii_paths(path: Path, further_bands: Sequence[str]) -> list[Path]:
    """An ESRI ASCII raster holds one band, so each further band gets a file of its own."""
    return [path, *(path.with_stem(f"{path.stem}_{band}") for band in further_bands)]


# Reading the sites and the places to map


@dataclass(frozen=True)
class Layout:
    """Where a table's coordinates and covariates are, and what the coordinates mean."""

    x: str
    y: str
    value: str
    covariate_columns: dict[str, Kind]
    covariate_rasters: list[Path]
    categories: set[str]  # These covariates are categories, whatever their cells look like.
    crs: "CRS | None"
    degrees: bool

    @classmethod
    def of(
        cls,
        table: Table,
        names: Sequence[str],
        columns: Sequence[str],
        paths: list[Path],
        types: Mapping[str, str],
        crs: str | None,
        degrees: bool | None,
    ) -> "Layout":
        """``names`` are the columns of x, y and the value. The other arguments are the command's options."""
        x, y, value = names
        kinds = {name: _kind_of(table, name) for name in map(table.find, columns)}
        bands = [band for path in paths for band in nearkin.sample_raster(path, np.zeros((0, 2)))]
        if len({*kinds, *bands}) < len(kinds) + len(bands):
            raise InputError(f"Two covariates have the same name, among {listed([*kinds, *bands])}.")
        categories = set()
        for word, kind in types.items():
            name = Path(word).stem if Path(word) in paths else word
            name = name if name in bands or not table.has(name) else table.find(name)
            if name not in (*kinds, *bands) or kind not in ("category", "number"):
                raise InputError(f"--type makes a covariate a category or a number; {word}={kind} does not apply.")
            if name in kinds:
                kinds[name] = "text" if kind == "category" else "number"
            if kind == "category":
                categories.add(name)

        system = None if crs is None else geography.parse_crs(crs)
        if degrees and system is not None and not system.is_geographic:
            raise InputError(
                f"--degrees says that x and y are longitude and latitude, but --crs {crs} is a projection."
            )
        if degrees is None:
            degrees = _look_like_degrees(table, x, y) if system is None else system.is_geographic
        if system is None and paths:
            # Without --crs, the sites are taken to be in the first raster's system, unless they are in degrees.
            system = geography.parse_crs(geography.LONGITUDE_LATITUDE) if degrees else rasters.crs_of(paths[0])
        return cls(x, y, value, kinds, paths, categories, system, degrees)

    def points(self, table: Table) -> FloatArray:
        """The rows' (x, y), with NaN for a missing cell."""
        reader = Reader(table)
        return np.column_stack([reader.read(name, "number").values for name in (self.x, self.y)]).astype(np.float64)

    def covariates(self, points: FloatArray, table: Table | None) -> Table | None:
        """The covariates at some points, from the rasters and from the points' own table."""
        columns = {}
        if table is not None:
            reader = Reader(table)
            columns = {name: reader.read(name, kind).renamed(name) for name, kind in self.covariate_columns.items()}
        for path in self.covariate_rasters:
            columns |= to_table(nearkin.sample_raster(path, points, self.crs)).columns
        for name, column in columns.items():
            columns[name] = replace(column, categorical=name in self.categories or column.is_text)
        return Table(columns, len(points)) if columns else None


def _kind_of(table: Table, name: str) -> Kind:
    """How a covariate is read. A format such as Parquet holds a code like "3" as text only if it is meant as text."""
    reader, column = Reader(table, quiet=True), table[name]
    is_typed_text = table.source is not None and table.source.is_typed and column.written is not None
    if is_typed_text and column.values.dtype.kind in "iuf" and not (column.values % 1 > 0).any():
        return "text"
    return reader.settle(column).spelling.kind or "number"


def _look_like_degrees(table: Table, x: str, y: str) -> bool:
    """Whether the columns' names and ranges show a longitude and a latitude."""
    reader = Reader(table, quiet=True)

    def holds(name: str, words: set[str], limit: float) -> bool:
        return (
            bool(words.intersection(name_words(name)))
            and not (np.abs(reader.read(name, "number").values) > limit).any()
        )

    if holds(x, LONGITUDE_WORDS, 360) and holds(y, LATITUDE_WORDS, 90):
        terminal.note("--x and --y are taken for longitude and latitude. To measure them flat, give --no-degrees.")
        return True
    if holds(x, LATITUDE_WORDS, 90) and holds(y, LONGITUDE_WORDS, 360):
        terminal.note("--x looks like a latitude and --y like a longitude, but --x should run east.")
    return False


def shared_covariates(table: Table, places: Table, taken: Sequence[str]) -> list[str]:
    """The columns of numbers that both tables have, apart from ids and those ``taken``, of which the first is x."""
    taken = [table.find(name) for name in taken]
    reader = Reader(table, quiet=True)
    shared = [name for name in table.columns if name not in taken and places.has(name)]
    numbers = [name for name in shared if _kind_of(table, name) == "number"]
    # A coordinate comes along, because a table's only column is never taken for an id.
    columns = {name: reader.read(name, "number") for name in (taken[0], *numbers)}
    kinds = infer_types(Table(columns, table.rows)).kinds
    found = [name for name in numbers if kinds[name] not in ("id", "constant")]
    if found:
        terminal.note(f"Covariates, as both tables have them: {listed(found)}. Choose with --covariate or --ignore.")
    return found


def _is_complete(points: FloatArray, covariates: Table | None) -> BoolArray:
    is_complete = ~(np.isnan(points[:, 0]) | np.isnan(points[:, 1]))
    for column in covariates.columns.values() if covariates else ():
        is_complete &= ~column.missing
    return is_complete


class Measurements(NamedTuple):
    """The rows that have a place, a value and every covariate."""

    table: Table
    points: FloatArray
    values: FloatArray
    covariates: Table | None

    @classmethod
    def read(cls, table: Table, layout: Layout) -> "Measurements":
        points = layout.points(table)
        covariates = layout.covariates(points, table)
        values = Reader(table).read(layout.value, "number").values.astype(np.float64)
        is_kept = _is_complete(points, covariates) & ~np.isnan(values)
        lack = "a missing cell, or no data in a raster" if layout.covariate_rasters else "a missing cell"
        if not is_kept.any():
            advice = " Check that --crs is the sites' system." if layout.covariate_rasters else ""
            raise InputError(f"Every row of {table.name} has {lack}.{advice}")
        if not is_kept.all():
            first = table.row_number(int(is_kept.argmin()))
            terminal.note(
                f"{table.name}: set aside {terminal.counted(int((~is_kept).sum()))} with {lack}, first row {first}."
            )
        return cls(table.take(is_kept), points[is_kept], values[is_kept], covariates and covariates.take(is_kept))


class Places(NamedTuple):
    """The table of ``--at``, which is read in batches."""

    first: Table
    rest: Iterator[Table]

    @classmethod
    def open(cls, path: Path, options: ReadOptions) -> "Places":
        batches = read_batches(path, options)
        return cls(next(batches), batches)


def read_mask(mask: str | None, sites: FloatArray, layout: Layout) -> geography.Mask | None:
    if mask is None:
        return None
    geography.require("shapely", "--mask")
    if mask.lower() == "hull":
        return geography.Mask.hull(sites, layout.degrees)
    return geography.Mask.read(Path(mask), sites, layout.crs, layout.degrees)


# The map


class _Cells(NamedTuple):
    """Some places as (x, y), their bands with NaN where they are blank, and their rows if they come from a table."""

    points: FloatArray
    bands: FloatArray
    table: Table | None


@dataclass
class Map:
    """A fitted map with the places to be mapped. It keeps the extremes of the cells that it gives out."""

    fitted: "nearkin.FittedMap"
    measured: Measurements
    layout: Layout
    mask: geography.Mask | None
    places: Places | rasters.Raster
    exceed: float | None
    _filled: int = 0
    _beyond_the_data: int = 0
    _extremes: list[float] = field(default_factory=list)
    _gathered: _Cells | None = None

    @classmethod
    def fit(
        cls,
        measured: Measurements,
        layout: Layout,
        mask: geography.Mask | None,
        places: Places | rasters.Raster,
        method: str,
        settings: dict[str, Any],
        exceed: float | None,
    ) -> "Map":
        if isinstance(places, Places):
            sample = layout.points(places.first)
            layout.covariates(sample[:0], places.first.take(slice(0)))  # A missing column is refused before the fit.
        else:
            sample = places.sample()
            if mask and not any(mask.holds(centres).any() for centres in places.strips()):
                raise InputError(_NO_CELL_INSIDE)
        sample = sample[_is_complete(sample, None)]
        if mask and method == "best":
            sample = sample[mask.holds(sample)]
        work = f"Fitting {terminal.counted(len(measured.values))}"
        # The outliers get a note of their own, which numbers their rows as the file does.
        quietly = warnings.catch_warnings(action="ignore", category=nearkin.OutlierWarning)
        with terminal.progress(work), measured.table.locating(), quietly:
            fitted = nearkin.fit_map(
                measured.points,
                measured.values,
                method,
                at=sample if len(sample) else None,
                covariates=measured.covariates,
                degrees=layout.degrees,
                settings=settings,
            )
        if fitted.errors:
            _note_comparison(fitted)
        if fitted.method == "kriging":
            _note_kriging(fitted.estimator, measured)
        return cls(fitted, measured, layout, mask, places, exceed)

    @property
    def band_names(self) -> list[str]:
        return [self.layout.value, *_further_bands(self.fitted.method == "kriging", self.exceed)]

    def bands_at(self, points: FloatArray, table: Table | None = None) -> FloatArray:
        """The bands at some (x, y), with NaN outside the mask and wherever a coordinate or a covariate is missing."""
        covariates = self.layout.covariates(points, table) if self.fitted.method == "kriging" else None
        is_wanted = _is_complete(points, covariates)
        if table is not None and not is_wanted.all():
            terminal.note(f"{table.name}: rows that lack a coordinate or a covariate get no value.")
        if self.mask:
            is_wanted &= self.mask.holds(points)
        for column in covariates.columns.values() if covariates else ():
            if column.categorical and column.name not in self.layout.covariate_columns:
                is_wanted &= self._has_measured_level(column)
        bands = np.full((len(points), len(self.band_names)), np.nan)
        if is_wanted.any():
            # Inside `locating`, an error about a row gives the file's name and the row's number there.
            with (Table({}, 0) if table is None else table.take(is_wanted)).locating():
                asked = covariates and covariates.take(is_wanted)
                bands[is_wanted] = self.fitted.predict(points[is_wanted], asked, self.exceed).to_numpy()
        return bands

    def write(self, destination: Destination, *, keep_for_plot: bool) -> None:
        cells: Iterable[_Cells] = self._cells()
        # Where covariates come from the table of places, the map exists only at those places.
        if isinstance(self.places, Places) and (
            _is_raster(destination) or (keep_for_plot and self.layout.covariate_columns)
        ):
            cells = list(cells)
            self._gathered = self._gather(cells)
        if destination.path is None or not _is_raster(destination):
            emit(map(self._rows, cells), destination, "Interpolating")
        elif isinstance(self.places, rasters.Raster):
            self._write_raster(self.places, (each.bands for each in cells), destination.path)
        else:
            assert self._gathered is not None
            raster, strip = rasters.Raster.through(self._gathered.points, self._gathered.bands, self.places.first.name)
            self._write_raster(raster, [strip], destination.path)
        self._note_extremes()

    def draw(self, path: Path, box: Sequence[float] | None) -> None:
        """The map and, for kriging, its error, any chance of exceeding, and the variogram."""
        from nearkin import plots

        layout, points = self.layout, self.measured.points
        sites = pd.DataFrame(points, columns=[layout.x, layout.y])
        if layout.degrees:
            sites = sites[[layout.y, layout.x]]
        if self._gathered is not None:
            shown = self._gathered.points if layout.degrees else np.vstack([self._gathered.points, points])
            margin = np.ptp(shown, axis=0).max() / 30 or 1.0
            box = (*shown.min(axis=0) - margin, *shown.max(axis=0) + margin)
        model, is_kriging = _MapAsEstimator(self, self._gathered), self.fitted.method == "kriging"
        panels = len(self.band_names) + 1 if is_kriging else 1
        with picture(path, (5.2 * panels, 5) if is_kriging else (7, 5)) as figure:
            axes = figure.subplots(1, panels, squeeze=False)[0]
            plots.interpolated_map(
                model, sites, pd.Series(self.measured.values, name=layout.value), box=box, ax=axes[0]
            )
            if is_kriging:
                plots.error_map(model, sites, box=box, ax=axes[1])
                plots.variogram(self.fitted.estimator, ax=axes[-1]).set_box_aspect(0.8)
            if self.exceed is not None:
                plots.exceedance_map(model, sites, self.exceed, box=box, ax=axes[2])
            for ax in axes[: len(self.band_names)]:
                ax.locator_params(axis="x", nbins=4)  # Map coordinates are long, and a tall map is narrow.

    def _has_measured_level(self, column: Column) -> BoolArray:
        assert self.measured.covariates is not None
        is_known = np.isin(column.values, self.measured.covariates[column.name].values)
        if (~is_known & ~column.missing).any():
            terminal.note(f"Cells are blank where {column.name!r} has a category that no site has.")
        return is_known

    def _cells(self) -> Iterator[_Cells]:
        if isinstance(self.places, rasters.Raster):
            batches: Iterable[tuple[FloatArray, Table | None]] = ((centres, None) for centres in self.places.strips())
        else:
            tables = itertools.chain([self.places.first], self.places.rest)
            batches = ((self.layout.points(table), table) for table in tables)
        low, high = self.measured.values.min(), self.measured.values.max()
        rounding = 1e-6 * high - 1e-6 * low + 1e-13 * max(high, -low)
        for points, table in batches:
            bands = self.bands_at(points, table)
            values = bands[~np.isnan(bands[:, 0]), 0]
            if len(values):
                self._filled += len(values)
                self._beyond_the_data += int(((values < low - rounding) | (values > high + rounding)).sum())
                self._extremes += [values.min(), values.max()]
            yield _Cells(points, bands, table)

    def _gather(self, cells: list[_Cells]) -> _Cells:
        """All the rows that have a place."""
        points, bands = np.vstack([each.points for each in cells]), np.vstack([each.bands for each in cells])
        has_place = _is_complete(points, None)
        if not has_place.any():
            raise InputError("The table of --at has no row with both coordinates.")
        points = points[has_place]
        if self.layout.degrees:
            points[:, 0] = geography.unwrapped(points[:, 0])
        return _Cells(points, bands[has_place], None)

    def _rows(self, cells: _Cells) -> Any:
        taken = {self.layout.value} if cells.table else {self.layout.x, self.layout.y, self.layout.value}
        names = [self.layout.value, *(f"{name}_2" if name in taken else name for name in self.band_names[1:])]
        results = frame_of(dict(zip(names, cells.bands.T, strict=True)))
        if cells.table is not None:
            return written_back(cells.table, results)
        return pl.DataFrame(cells.points, [self.layout.x, self.layout.y], orient="row").hstack(results)

    def _write_raster(self, raster: rasters.Raster, strips: Iterable[FloatArray], path: Path) -> None:
        crs = self.layout.crs
        with terminal.progress("Interpolating"):
            if path.suffix.lower() in rasters.GEOTIFF_ENDINGS:
                if crs is None and self.layout.degrees:
                    crs = geography.parse_crs(geography.LONGITUDE_LATITUDE)
                rasters.write_geotiff(raster, strips, self.band_names, path, crs)
                if crs is None:
                    terminal.note(f"{path} names no coordinate system, so a GIS cannot place it. Give one with --crs.")
            else:
                paths = _ascii_paths(path, self.band_names[1:])
                rasters.write_ascii(raster, strips, paths, crs)
                if len(paths) > 1:
                    terminal.note(f"The format holds one band, so see also {' and '.join(map(str, paths[1:]))}.")

    def _note_extremes(self) -> None:
        if self.mask and not self._filled:
            terminal.note(_NO_CELL_INSIDE)
        if self._beyond_the_data:
            values = self.measured.values
            advice = "a tighter --mask" if self.mask else "--mask hull, or --mask FILE"
            terminal.note(
                f"{self._beyond_the_data:,} of {self._filled:,} cells leave the data's range of {values.min():.4g} to "
                f"{values.max():.4g}: the map runs from {min(self._extremes):.4g} to {max(self._extremes):.4g}. "
                f"To blank the cells far from the sites, use {advice}."
            )


class _MapAsEstimator(BaseEstimator):
    """A map with the methods that ``nearkin.plots`` calls. With ``gathered`` cells, it is blank outside those."""

    def __init__(self, the_map: Map, gathered: _Cells | None) -> None:
        self.the_map, self.gathered = the_map, gathered
        self.metric = "great_circle" if the_map.layout.degrees else "euclidean"
        # All the panels ask for the same places.
        self._last: _Cells | None = None

    def predict(self, X: FloatArray, return_std: bool = False) -> FloatArray:
        bands = self._bands(X)
        return bands[:, :2].T if return_std else bands[:, 0]

    def predict_exceedance(self, X: FloatArray, threshold: float) -> FloatArray:
        return self._bands(X)[:, 2]

    def _bands(self, X: FloatArray) -> FloatArray:
        points = X[:, ::-1].copy() if self.the_map.layout.degrees else X
        if self.gathered is not None:
            return self._bands_of_nearest_cells(points, self.gathered)
        if self._last is None or not np.array_equal(points, self._last.points):
            self._last = _Cells(points, self.the_map.bands_at(points), None)
        return self._last.bands

    def _bands_of_nearest_cells(self, points: FloatArray, cells: _Cells) -> FloatArray:
        from scipy.spatial import KDTree

        distinct = KDTree(np.unique(cells.points, axis=0))
        side = np.median(distinct.query(distinct.data, [2], p=np.inf)[0])
        if self.the_map.layout.degrees:
            west = distinct.mins[0] - side
            points[:, 0] = (points[:, 0] - west) % 360 + west
        distances, nearest = KDTree(cells.points).query(points, p=np.inf)
        return np.where(distances[:, None] <= 0.501 * side, cells.bands[nearest], np.nan)


def _note_comparison(fitted: "nearkin.FittedMap") -> None:
    test = "Leave-one-out RMSE"
    if fitted.gap is not None:
        unit = " km" if fitted.degrees else ""
        test = f"RMSE in held-out gaps like the map's own, about {fitted.gap:.3g}{unit} from the nearest site"
    scores = ", ".join(f"{method} {error:.4g}" for method, error in fitted.errors.items())
    hint = "" if fitted.method == "kriging" else " Only kriging gives standard errors."
    terminal.note(f"The best method is {fitted.method}. {test}: {scores}.{hint}")


def _note_kriging(model: "nearkin.KrigingRegressor", measured: Measurements) -> None:
    """Say what was fitted, in the words that --set takes, and name any outliers."""
    words = [
        f"variogram={model.variogram_}",
        *(f"{name}={getattr(model, name + '_'):.4g}" for name in _VARIOGRAM_NUMBERS),
    ]
    if model.anisotropy_:
        words.append("anisotropy={:.4g},{:.2f}".format(*model.anisotropy_))
    if model.target_scale_ == "log":
        words += ["target_scale=log", f"target_shift={model.target_shift_:.4g}"]
    if len(model.outliers_):
        words.append("robust=true")
    terminal.note(f"Kriging with {' '.join(words)}.")
    for row in model.outliers_[:_NAMED_OUTLIERS].tolist():
        x, y = measured.points[row]
        terminal.note(
            f"{measured.table.place(row)}: {measured.values[row]:.6g} at {x:.7g}, {y:.7g} is far from the readings "
            "nearby, so it shows on the map only around its own site. If it is a mistake, remove the row."
        )
    if len(model.outliers_) > _NAMED_OUTLIERS:
        terminal.note(f"So are {terminal.counted(len(model.outliers_) - _NAMED_OUTLIERS, 'more reading')}.")
