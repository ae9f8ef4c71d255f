"""Coordinate reference systems and masks. They need rasterio and shapely, which are the extra ``maps``."""

import importlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from nearkin._arrays import BoolArray, FloatArray
from nearkin._errors import InputError, quoted

if TYPE_CHECKING:
    from rasterio.crs import CRS
    from shapely import Geometry

LONGITUDE_LATITUDE = "EPSG:4326"
_MOST_MASK_BYTES = 200_000_000
# What reading a malformed GeoJSON file can raise, besides shapely's own errors.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


def require(package: str, purpose: str) -> None:
    """Say what to install, before any work is done."""
    try:
        importlib.import_module(package)
    except ImportError:
        advice = 'In the folder that holds the source of nearkin, run: pip install ".[maps]"'
        raise InputError(f"{purpose} needs {package}. {advice}") from None


def parse_crs(text: str) -> "CRS":
    """A coordinate system from a code such as EPSG:28992, a PROJ string or WKT."""
    require("rasterio", "--crs")
    import rasterio

    try:
        with rasterio.Env():  # Without it, GDAL prints its own errors too.
            return rasterio.CRS.from_user_input(int(text) if text.isdecimal() else text)
    except ValueError:
        raise InputError(f"{quoted(text)} is no known coordinate system. Give a code such as EPSG:28992.") from None


def transformed(points: FloatArray, source: "CRS", target: "CRS") -> FloatArray:
    """Points (x, y) in another coordinate system. Those that have no place in it become NaN."""
    import rasterio.warp

    if source == target or not len(points):
        return points
    try:
        with rasterio.Env():
            moved = np.column_stack(rasterio.warp.transform(source, target, *np.nan_to_num(points).T))
    except Exception as error:  # GDAL's errors have no public class.
        raise InputError(f"The map's places cannot be moved from {source} to {target}: {error}") from None
    has_place = np.isfinite(moved + points).all(axis=1)  # The sum also catches the points that came in as NaN.
    moved[~has_place] = np.nan
    return moved


def unwrapped(longitudes: FloatArray) -> FloatArray:
    """The longitudes from 0 to 360 if they straddle the date line, and otherwise as they are."""
    return longitudes % 360 if np.ptp(longitudes % 360) < np.ptp(longitudes) / 2 else longitudes


@dataclass(frozen=True)
class Mask:
    """The area to be mapped, including its edge.

    If the area is in another coordinate system than the map, ``systems`` holds the map's and then the area's. The
    map's places are moved and not the area, which may reach far beyond where the map's projection is valid.
    """

    area: "Geometry"
    is_in_degrees: bool
    systems: tuple["CRS", "CRS"] | None = None

    @classmethod
    def hull(cls, sites: FloatArray, on_globe: bool) -> "Mask":
        """The convex hull of the sites."""
        import shapely

        xs = unwrapped(sites[:, 0]) if on_globe else sites[:, 0]
        # A line through the sites is much quicker to make than a point for each. It needs two points at least.
        area = shapely.linestrings(np.tile(xs, 2), np.tile(sites[:, 1], 2)).convex_hull
        if not area.area:
            raise InputError("The sites lie on a line, so --mask hull has no area.")
        return cls(area, on_globe)

    @classmethod
    def read(cls, path: Path, sites: FloatArray, crs: "CRS | None", on_globe: bool) -> "Mask":
        """The polygons of a GeoJSON file, for a map of these sites in the system ``crs``."""
        area, named_system = _read_geojson(path)
        # GeoJSON is in degrees by its standard, but GIS programs also write it in a projection, and may not say so.
        code = re.search(r"EPSG\D.*?(\d+)$", named_system, re.IGNORECASE)
        sites_are_degrees = on_globe or _may_be_degrees(sites)
        if code and code[1] != "4326":
            own_system = f"EPSG:{code[1]}"
        elif _may_be_degrees(np.reshape(area.bounds, (2, 2))) and (named_system or on_globe or not sites_are_degrees):
            own_system = LONGITUDE_LATITUDE
            if crs is None and not sites_are_degrees:
                raise InputError(f"{path} is in degrees, but the sites are not. Name their system with --crs.")
        else:
            return cls(area, on_globe)
        # Without --crs, the map's system is known only if it is in degrees. Then only another system needs a transform.
        needs_transform = crs is not None or (on_globe and own_system != LONGITUDE_LATITUDE)
        if not needs_transform:
            return cls(area, on_globe)
        own = parse_crs(own_system)
        return cls(area, own.is_geographic, (crs or parse_crs(LONGITUDE_LATITUDE), own))

    def holds(self, points: FloatArray) -> BoolArray:
        """Whether each (x, y) lies in the area."""
        import shapely

        if self.systems:
            points = transformed(points, *self.systems)
        shapely.prepare(self.area)
        is_inside = np.zeros(len(points), dtype=bool)
        for turn in (-360, 0, 360) if self.is_in_degrees else (0,):
            is_inside |= shapely.intersects_xy(self.area, points[:, 0] + turn, points[:, 1])
        return is_inside


def _read_geojson(path: Path) -> tuple["Geometry", str]:
    """The union of a file's polygons, and the name that it gives its coordinate system, if any."""
    import shapely

    if path.stat().st_size > _MOST_MASK_BYTES:
        raise InputError(f"{path} is past the limit of {_MOST_MASK_BYTES // 10**6} MB for a mask. Simplify it.")
    try:
        document = json.loads(path.read_bytes())
        shapes = [shapely.geometry.shape(polygon) for polygon in _polygons(document)]
        area = shapely.union_all(shapely.make_valid(shapes))
        named_system = str((document.get("crs") or {}).get("properties", {}).get("name", ""))
    except (*_MALFORMED, shapely.errors.ShapelyError) as error:
        raise InputError(f"{path} is not valid GeoJSON: {error}") from None
    if not area.area > 0:
        raise InputError(f"{path} holds no polygon, so it masks no area.")
    return area, named_system


def _polygons(member: Any) -> Iterator[dict[str, Any]]:
    if member is None:  # A feature may have no geometry.
        return
    if member["type"] in ("Polygon", "MultiPolygon"):
        yield member
    for part in [*member.get("features", ()), *member.get("geometries", ()), member.get("geometry")]:
        yield from _polygons(part)


def _may_be_degrees(points: FloatArray) -> bool:
    # Outlines of the world often overshoot a pole by a rounding error.
    return bool((np.abs(points) <= [360.01, 90.01]).all())
