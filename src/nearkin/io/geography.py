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
from nearkin.io.raster import unwrapped
from nearkin.io.table import InputError, quoted

if TYPE_CHECKING:
    from rasterio.crs import CRS
    from shapely import Geometry

LONGITUDE_LATITUDE = "EPSG:4326"
_MOST_MASK_BYTES = 200_000_000


def require(package: str, purpose: str) -> None:
    """Say what to install, before any work is done."""
    try:
        importlib.import_module(package)
    except ImportError:
        raise InputError(f"{purpose} needs {package}. Install it with: pip install 'nearkin[maps]'") from None


def parse_crs(text: str) -> "CRS":
    """From a code such as EPSG:28992, a PROJ string or WKT."""
    require("rasterio", "--crs")
    import rasterio

    try:
        with rasterio.Env():  # Without it, GDAL prints its own errors too.
            return rasterio.CRS.from_user_input(int(text) if text.isdecimal() else text)
    except ValueError:
        raise InputError(f"{quoted(text)} is no known coordinate system. Give a code such as EPSG:28992.") from None


@dataclass(frozen=True)
class Mask:
    """The area to be mapped, with its edge."""

    area: "Geometry"
    on_globe: bool

    @classmethod
    def hull(cls, sites: FloatArray, on_globe: bool) -> "Mask":
        import shapely

        xs, ys = sites.T
        area = shapely.linestrings(np.tile(unwrapped(xs) if on_globe else xs, 2), np.tile(ys, 2)).convex_hull
        if not area.area:
            raise InputError("The sites lie on a line, so --mask hull has no area.")
        return cls(area, on_globe)

    @classmethod
    def read(cls, path: Path, sites: FloatArray, crs: "CRS | None", on_globe: bool) -> "Mask":
        """The polygons of a GeoJSON file, in the coordinates of the sites."""
        import shapely

        if path.stat().st_size > _MOST_MASK_BYTES:
            raise InputError(f"{path} is past the limit of {_MOST_MASK_BYTES // 10**6} MB for a mask. Simplify it.")
        try:
            document = json.loads(path.read_bytes())
            shapes = [shapely.geometry.shape(each) for each in _polygons(document)]
            area = shapely.union_all(shapely.make_valid(shapes))
            named = str((document.get("crs") or {}).get("properties", {}).get("name", ""))
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            RecursionError,
            shapely.errors.ShapelyError,
        ) as error:
            raise InputError(f"{path} is not valid GeoJSON: {error}") from None
        if not area.area > 0:
            raise InputError(f"{path} holds no polygon, so it masks no area.")
        # GeoJSON is in degrees by its standard, but GIS programs also write it in a projection, and may not say so.
        code = re.search(r"EPSG\D.*?(\d+)$", named, re.IGNORECASE)
        own = f"EPSG:{code[1]}" if code else None
        if own is None and _may_be_degrees(np.reshape(area.bounds, (2, 2))) and not _may_be_degrees(sites):
            own = LONGITUDE_LATITUDE
            if crs is None:
                raise InputError(f"{path} is in degrees, but the sites are not. Name their system with --crs.")
        if own and crs is not None and parse_crs(own) != crs:
            area = _reprojected(area, parse_crs(own), crs, path)
        return cls(area, on_globe)

    def holds(self, points: FloatArray) -> BoolArray:
        import shapely

        shapely.prepare(self.area)
        turns = (-360, 0, 360) if self.on_globe else (0,)
        return np.logical_or.reduce(
            [shapely.intersects_xy(self.area, points[:, 0] + turn, points[:, 1]) for turn in turns]
        )


def _polygons(member: Any) -> Iterator[dict[str, Any]]:
    if member is None:  # A feature may have no geometry.
        return
    if member["type"] in ("Polygon", "MultiPolygon"):
        yield member
    for part in [*member.get("features", ()), *member.get("geometries", ()), member.get("geometry")]:
        yield from _polygons(part)


def _may_be_degrees(points: FloatArray) -> bool:
    return bool((np.abs(points) <= [360, 90]).all())


def _reprojected(area: "Geometry", source: "CRS", target: "CRS", path: Path) -> "Geometry":
    import shapely
    from rasterio.warp import transform_geom

    # A long edge is straight only in the system that it was drawn in.
    dense = shapely.segmentize(area, area.length / 1000)
    try:
        return shapely.make_valid(shapely.geometry.shape(transform_geom(source, target, dense)))
    except Exception as error:  # GDAL's errors have no public class.
        raise InputError(f"{path} cannot be moved into the system of --crs: {error}") from None
