"""What ``grid`` fits: the measured sites, and the surface that a method lays through them."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from sklearn.base import BaseEstimator

import nearkin
from nearkin._arrays import BoolArray, FloatArray
from nearkin.cli import surface, terminal
from nearkin.cli.training import configured
from nearkin.data.inference import infer_types
from nearkin.data.spelling import Kind
from nearkin.data.table import to_table
from nearkin.io.table import InputError, Sheet, listed, matching_columns
from nearkin.io.values import Interpreter, kind_of

_ESTIMATORS = {
    "shepard": "ShepardRegressor",
    "spline": "RBFInterpolant",
    "kriging": "KrigingRegressor",
    "knn": "KNeighborsRegressor",
    "loess": "LoessRegressor",
    "rbf": "RBFNetworkRegressor",
    "linear": "LeastSquaresRegressor",
}
COMPARED = ("kriging", "spline", "shepard")  # The first wins a tie.
ON_GLOBE = (*COMPARED, "knn", "best")
_MOST_AT_ONCE, _NEIGHBORS = 2_000, 32


@dataclass(frozen=True)
class Columns:
    """The names of the coordinates and the value, and each covariate's kind."""

    x: str
    y: str
    value: str
    covariates: dict[str, Kind]

    def read(self, rows: Sheet, reader: Interpreter) -> tuple[FloatArray, pl.DataFrame | None, BoolArray]:
        """The rows' (x, y), their covariates, and whether they lack none of these."""
        points = surface.coordinates([reader.read(rows, rows.find(name), "number") for name in (self.x, self.y)])
        covariates = [reader.read(rows, rows.find(name), kind).alias(name) for name, kind in self.covariates.items()]
        missing = np.column_stack([np.isnan(points), *(column.is_null() for column in covariates)])
        # As a category, even a code of digits is a level and no number.
        frame = pl.DataFrame([each.cast(pl.Categorical) if each.dtype == pl.String else each for each in covariates])
        return points, frame if covariates else None, missing.sum(axis=1) == 0


@dataclass(frozen=True)
class Measurements:
    table: Sheet
    points: FloatArray
    values: FloatArray
    covariates: pl.DataFrame | None

    @classmethod
    def read(cls, table: Sheet, columns: Columns, reader: Interpreter) -> "Measurements":
        points, covariates, whole = columns.read(table, reader)
        values = surface.coordinates([reader.read(table, columns.value, "number")])[:, 0]
        kept = surface.whole_rows(table, whole := whole & ~np.isnan(values))
        return cls(kept, points[whole], values[whole], None if covariates is None else covariates.filter(whole))

    def by_site(self) -> "Measurements":
        """The first row at each site, with the mean of the values there."""
        _, firsts, sites = np.unique(self.points, axis=0, return_index=True, return_inverse=True)
        kept = firsts[sites] == np.arange(len(sites))
        means = np.bincount(sites, self.values / np.bincount(sites)[sites])[sites[kept]]
        covariates = None if self.covariates is None else self.covariates.filter(kept)
        return Measurements(self.table.filter(pl.Series(kept)), self.points[kept], means, covariates)


def note_degrees(columns: Columns, points: FloatArray, on_globe: bool) -> None:
    """Where the columns' names and ranges show longitude and latitude, and the flags say otherwise."""
    places = infer_types(to_table(pl.DataFrame(points[:1000], [columns.x, columns.y], orient="row"))).places
    if places == [(columns.x, columns.y)]:
        terminal.note("--x looks like a latitude and --y like a longitude, but --x should run east.")
    elif places and not on_globe:
        terminal.note("--x and --y look like longitude and latitude. To measure over the globe, give --degrees.")


def shared_covariates(table: Sheet, places: Sheet, taken: Sequence[str], reader: Interpreter) -> dict[str, Kind]:
    """The columns of numbers that both tables have, apart from ids and those ``taken``."""
    shared = [
        name for name in table.cells.columns if name not in taken and matching_columns(name, places.cells.columns)
    ]
    columns = [reader.read(table, name) for name in shared]
    # The coordinates come along, because a table's only column is never taken for an id.
    kinds = infer_types(to_table(pl.DataFrame([reader.read(table, taken[0], "number"), *columns]))).kinds
    found = [each.name for each in columns if each.dtype.is_numeric() and kinds[each.name] not in ("id", "constant")]
    if found:
        terminal.note(f"Covariates, as both tables have them: {listed(found)}. Choose with --covariate or --ignore.")
    return dict.fromkeys(found, "number")


def named_covariates(table: Sheet, names: Sequence[str], reader: Interpreter) -> dict[str, Kind]:
    return {name: kind_of(reader.read(table, name).dtype) for name in map(table.find, names)}


@dataclass(frozen=True)
class MapSurface:
    """A method and its estimator. Points are (x, y), whatever the estimator takes."""

    method: str
    estimator: BaseEstimator
    on_globe: bool

    @property
    def has_error(self) -> bool:
        return self.method == "kriging"

    def fit(self, measured: Measurements) -> "MapSurface":
        with terminal.progress(f"Fitting {terminal.counted(len(measured.values))}"), measured.table.locating():
            covariates = {"covariates": measured.covariates} if self.has_error else {}
            self.estimator.fit(self._inputs(measured.points), measured.values, **covariates)
        return self

    def bands(self, points: FloatArray, covariates: pl.DataFrame | None, wanted: BoolArray) -> FloatArray:
        """The value, and any standard error, of shape (points, bands); NaN where not ``wanted``."""
        bands = np.full((len(points), 1 + self.has_error), np.nan)
        if wanted.any() and self.has_error:
            known = None if covariates is None else covariates.filter(wanted)
            bands[wanted] = np.column_stack(self.estimator.predict(self._inputs(points[wanted]), True, known))
        elif wanted.any():
            bands[wanted, 0] = self.estimator.predict(self._inputs(points[wanted]))
        return bands

    def _inputs(self, points: FloatArray) -> FloatArray:
        if self.on_globe and self.method == "spline":  # It has no metric, but chords serve as well as arcs.
            from nearkin.rbf.variogram import place_on_globe

            return place_on_globe(points[:, ::-1])
        return points[:, ::-1] if self.on_globe else points


def unfitted_surfaces(method: str, settings: dict[str, Any], degrees: bool) -> list[MapSurface]:
    """One, or for "best", those that it compares. A setting then goes to the methods that have it."""
    surfaces, names = [], COMPARED if method == "best" else (method,)
    estimators = [getattr(nearkin, _ESTIMATORS[name])() for name in names]
    unknown = set(settings).difference(*(each.get_params() for each in estimators))
    on_globe = degrees or settings.get("metric") == "great_circle"
    for name, estimator in zip(names, estimators, strict=True):
        own: dict[str, Any] = (
            {"smoothing": "auto"} if name == "spline" else {"metric": "great_circle"} if degrees else {}
        )
        own |= {"power": "auto"} if (method, name) == ("best", "shepard") else {}
        own |= {key: value for key, value in settings.items() if key in unknown or key in estimator.get_params()}
        is_round = own.get("metric") == "great_circle" or (name == "spline" and on_globe)
        surfaces.append(MapSurface(name, configured(estimator, own), is_round))
    return surfaces


def fit_best(surfaces: list[MapSurface], measured: Measurements, settings: dict[str, Any]) -> MapSurface:
    """The only surface, or the one that best predicts each site from the others."""
    if len(surfaces) > 1 or surfaces[0].method in ("spline", "kriging"):
        sites = measured.by_site()
        if "n_neighbors" not in settings and len(sites.values) > _MOST_AT_ONCE:
            terminal.note(
                f"With over {_MOST_AT_ONCE:,} sites, each cell uses its {_NEIGHBORS} nearest. See --set n_neighbors."
            )
            for each in surfaces:
                each.estimator.set_params(n_neighbors=_NEIGHBORS)
    best = (_winner(surfaces, sites) if len(surfaces) > 1 else surfaces[0]).fit(measured)
    if best.has_error:
        _note_variogram(best.estimator)
    return best


def _winner(surfaces: list[MapSurface], sites: Measurements) -> MapSurface:
    """Whole sites are left out, since a row's repeats would give it away."""
    if len(sites.values) < 3:
        raise InputError("--method best needs at least three sites to compare the methods on.")
    with warnings.catch_warnings(action="ignore"):  # Only those of the winner's own fit bear on the map.
        misses = [each.fit(sites).estimator.predict(None) - sites.values for each in surfaces]
    errors = np.hypot.reduce(misses, axis=1) / np.sqrt(len(sites.values))
    ranks = np.argsort(errors, kind="stable")
    best, scores = surfaces[ranks[0]], ", ".join(f"{surfaces[at].method} {errors[at]:.4g}" for at in ranks)
    hint = "" if best.has_error else " Only kriging gives standard errors."
    terminal.note(f"The best method is {best.method}. Leave-one-out RMSE: {scores}.{hint}")
    return best


def _note_variogram(model: "nearkin.KrigingRegressor") -> None:
    """In the words that --set takes."""
    sizes = f"nugget={model.nugget_:.4g} partial_sill={model.partial_sill_:.4g} range={model.range_:.4g}"
    shape = " anisotropy={:.4g},{:.2f}".format(*model.anisotropy_) if model.anisotropy_ else ""
    terminal.note(f"Kriging with variogram={model.variogram_} {sizes}{shape}.")
