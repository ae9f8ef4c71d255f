"""The ``grid`` command: its options, and the order of its steps."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nearkin._errors import InputError
from nearkin.cli.options import AnyTable, Destination, Settings, pairs, parse_settings
from nearkin.io.options import ReadOptions

MapMethod = Literal["shepard", "kriging", "spline", "best", "loess", "knn", "rbf", "linear"]
_METHOD_HELP = (
    "shepard, kriging, spline, best, loess, knn, rbf or linear. By default shepard, or kriging if --exceed or "
    "--covariate is given."
)
_COVARIATE_HELP = (
    "A GeoTIFF, a column of both tables with --at, or none. Repeatable. By default, the numbers that both tables have."
)
_DEGREES_HELP = "Whether x and y are longitude and latitude. By default their names or --crs decide."


def grid(
    path: AnyTable,
    x: Annotated[str, Option("--x", metavar="COL", help="The coordinate that runs east.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The coordinate that runs north.")],
    value: Annotated[str, Option(metavar="COL", help="The column to interpolate.")],
    destination: Destination,
    options: ReadOptions,
    method: Annotated[MapMethod | None, Option(metavar="NAME", help=_METHOD_HELP)] = None,
    settings: Settings = None,
    exceed: Annotated[
        float | None, Option(metavar="VALUE", help="Also map the chance of a value above this one.")
    ] = None,
    cells: Annotated[
        int | None, Option(min=1, metavar="N", help="Cells along the longer side.  [default: 100]")
    ] = None,
    cell_size: Annotated[float | None, Option(metavar="SIZE", help="A cell's side, instead of --cells.")] = None,
    bounds: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="W S E N", help="The area to cover; by default, that of the sites."),
    ] = None,
    at: Annotated[Path | None, Option(metavar="TABLE", help="Interpolate at this table's rows instead.")] = None,
    covariate: Annotated[list[str] | None, Option(metavar="FILE.tif|COL", help=_COVARIATE_HELP)] = None,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="NAME=TYPE", help="Read a covariate as a category or as a number. Repeatable."),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="A column that is no covariate. Repeatable.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE|hull", help="Blank the cells outside GeoJSON polygons, or the sites' hull.")
    ] = None,
    degrees: Annotated[bool | None, Option("--degrees/--no-degrees", help=_DEGREES_HELP, show_default=False)] = None,
    crs: Annotated[str | None, Option(metavar="CODE", help="The system of x and y, such as EPSG:28992.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the map, and kriging's error and variogram: .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Interpolate scattered values onto a regular grid.

    Writes a row per cell, from the north-west corner; or a raster, if the output ends in .tif or .asc.

    shepard weighs the sites by inverse distance, spline lays a smooth surface near them, and kriging also gives each
    cell's standard error. best compares these three on held-out sites, and says which won.

    \b
    Example:
      nearkin grid wells.csv --x east --y north --value depth --method kriging --crs EPSG:28992 -o depth.tif
    """
    from nearkin.cli import mapping
    from nearkin.io.raster import GEOTIFF_ENDINGS, Raster
    from nearkin.io.reading import read_file

    named = [each for each in covariate or () if each != "none"]
    rasters = [Path(each) for each in named if each.lower().endswith(GEOTIFF_ENDINGS)]
    covariate_columns = [each for each in named if not each.lower().endswith(GEOTIFF_ENDINGS)]
    method = method or ("kriging" if named or exceed is not None else "shepard")
    may_krige = method in ("kriging", "best")
    if at and (cells, cell_size, bounds) != (None, None, None):
        raise InputError("--at gives the cells, so --cells, --cell-size and --bounds do not apply.")
    if named and not may_krige:
        raise InputError("--covariate needs --method kriging or best.")
    if covariate_columns and not at:
        raise InputError("A covariate needs a value in each cell. Give a GeoTIFF, or --at TABLE with that column.")
    if exceed is not None and method != "kriging":
        raise InputError("--exceed needs --method kriging, since no other method knows its own error.")
    if degrees and method in ("loess", "rbf", "linear"):
        raise InputError(f"--degrees measures along great circles, which --method {method} cannot do.")
    mask_path = Path(mask) if mask is not None and mask.lower() != "hull" else None
    mapping.check_map_outputs(destination, plot, may_krige, exceed, inputs=[path, at, mask_path, *rasters])

    table = read_file(path, options)
    names = [table.find(each) for each in (x, y, value)]
    if len(set(names)) < 3:
        raise InputError("--x, --y and --value must name three different columns.")
    places = mapping.Places.open(at, options) if at else None
    if places and may_krige and not covariate:
        covariate_columns = mapping.shared_covariates(table, places.first, [*names, *(ignore or ())])
    arguments = parse_settings(settings)
    if "metric" in arguments:
        degrees = arguments["metric"] == "great_circle"
    layout = mapping.Layout.of(table, names, covariate_columns, rasters, pairs("--type", types), crs, degrees)
    mapping.check_projection(destination, layout.crs)
    measured = mapping.Measurements.read(table, layout)
    area = mapping.read_mask(mask, measured.points, layout)

    if places:
        cells_to_map: mapping.Places | Raster = places
    else:
        cells_to_map = Raster.covering(measured.points, bounds, cells or 100, cell_size, layout.degrees)
    the_map = mapping.Map.fit(measured, layout, area, cells_to_map, method, arguments, exceed)
    the_map.write(destination, keep_for_plot=plot is not None)
    if plot:
        the_map.draw(plot, bounds)
