from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from nearkin.cli.options import AnyTable, Destination, Task, literal, pairs
from nearkin.io.options import ReadOptions

MapMethod = Literal["auto", "shepard", "kriging", "spline", "best", "loess", "knn", "rbf", "linear"]
_METHODS = "shepard, kriging, spline, best, loess, knn, rbf or linear.  [default: shepard]"


def grid(
    path: AnyTable,
    x: Annotated[str, Option("--x", metavar="COL", help="The coordinate that runs east.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The coordinate that runs north.")],
    value: Annotated[str, Option(metavar="COL", help="The column to interpolate.")],
    destination: Destination,
    options: ReadOptions,
    method: Annotated[MapMethod, Option(metavar="NAME", help=_METHODS, show_default=False)] = "shepard",
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="An argument of the method, such as n_neighbors=32. Repeatable."),
    ] = None,
    cells: Annotated[
        int | None, Option(min=1, metavar="N", help="Cells along the longer side.  [default: 100]")
    ] = None,
    cell_size: Annotated[float | None, Option(metavar="SIZE", help="A cell's side, instead of --cells.")] = None,
    bounds: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="W S E N", help="The area to cover; by default, that of the sites."),
    ] = None,
    at: Annotated[
        Path | None,
        Option(metavar="TABLE", help="Interpolate at these rows instead. For kriging, they bring the covariates."),
    ] = None,
    covariate: Annotated[
        list[str] | None,
        Option(metavar="COL", help="A covariate, or none. Repeatable. By default, the numbers that both tables have."),
    ] = None,
    ignore: Annotated[
        list[str] | None, Option(metavar="COL", help="A column that is no covariate. Repeatable.")
    ] = None,
    mask: Annotated[
        str | None, Option(metavar="FILE|hull", help="Blank the cells outside GeoJSON polygons, or the sites' hull.")
    ] = None,
    degrees: Annotated[bool, Option("--degrees", help="x and y are longitude and latitude.")] = False,
    crs: Annotated[str | None, Option(metavar="CODE", help="The system of x and y, such as EPSG:28992.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the map, and kriging's error and variogram: .png, .svg or .pdf.")
    ] = None,
    # Scripts may pass these, as they do to the commands that train on a table.
    task: Annotated[Task, Option(hidden=True)] = "auto",
    id_column: Annotated[str | None, Option("--id", hidden=True)] = None,
    types: Annotated[list[str] | None, Option("--type", hidden=True)] = None,
) -> None:
    """Interpolate scattered values onto a regular grid.

    Writes a row per cell, from the north-west corner; or a raster, if the output ends in .tif or .asc.

    shepard weighs the sites by inverse distance, spline lays a smooth surface near them, and kriging also gives each
    cell's standard error. best compares these three by leave-one-out, and says which won.

    \b
    Example:
      nearkin grid wells.csv --x east --y north --value depth --method kriging --crs EPSG:28992 -o depth.tif
    """
    import itertools

    from nearkin.cli import map_output, mapping
    from nearkin.cli.output import check_destination, check_outputs, check_picture
    from nearkin.io import geography
    from nearkin.io.raster import Raster
    from nearkin.io.reading import opened_batches, read_table
    from nearkin.io.table import InputError
    from nearkin.io.values import Interpreter

    name = "shepard" if method == "auto" else method
    may_krige, ending = name in ("kriging", "best"), destination.path.suffix.lower() if destination.path else ""
    raster_path = destination.path if ending in (".asc", *map_output.GEOTIFF_ENDINGS) else None
    mask_path = Path(mask) if mask is not None and mask.lower() != "hull" else None
    if raster_path:
        written = map_output.ascii_paths(raster_path, may_krige and ending == ".asc")
        check_outputs([*written, plot], [path, at, mask_path])
    else:
        check_destination(destination, [path, at, mask_path], plot)
    check_picture(plot)
    if task == "classification" or types:
        raise InputError("This command takes numbers and gives numbers, so --task and --type do not apply.")
    if at and (cells, cell_size, bounds) != (None, None, None):
        raise InputError("--at gives the cells, so --cells, --cell-size and --bounds do not apply.")
    if covariate and not (at and may_krige):
        raise InputError("--covariate needs --method kriging or best, and --at TABLE with its value in each cell.")
    if degrees and name not in mapping.ON_GLOBE:
        raise InputError(f"--degrees measures along great circles, which --method {name} cannot do.")
    if mask is not None:
        geography.require("shapely", "--mask")
    if ending in map_output.GEOTIFF_ENDINGS:
        geography.require("rasterio", "GeoTIFF")
        crs = crs or (geography.LONGITUDE_LATITUDE if degrees else None)
    system = None if crs is None else geography.parse_crs(crs)
    if degrees and system is not None and not system.is_geographic:
        raise InputError(f"--degrees says that x and y are longitude and latitude, but --crs {crs} is a projection.")
    degrees |= system is not None and system.is_geographic
    chosen = {key: literal(text) for key, text in pairs("--set", settings).items()}
    surfaces = mapping.unfitted_surfaces(name, chosen, degrees and name in mapping.ON_GLOBE)
    on_globe = degrees or surfaces[0].on_globe

    table, reader = read_table(path, options), Interpreter(options)
    names, covariates = [table.find(each) for each in (x, y, value)], {}
    if len(set(names)) < 3:
        raise InputError("--x, --y and --value must name three different columns.")
    if at:
        first = next(batches := opened_batches(at, options))
        places = itertools.chain([first], batches)
        if covariate:
            covariates = mapping.named_covariates(table, [each for each in covariate if each != "none"], reader)
        elif may_krige:
            taken = [*names, *(table.find(each) for each in [*(ignore or ()), id_column] if each)]
            covariates = mapping.shared_covariates(table, first, taken, reader)
        for each in (*names[:2], *covariates):  # A missing column is refused before the fit.
            first.find(each)
    columns = mapping.Columns(names[0], names[1], names[2], covariates)
    measured = mapping.Measurements.read(table, columns, reader)
    if name in mapping.ON_GLOBE:
        mapping.note_degrees(columns, measured.points, on_globe)
    area = None
    if mask_path:
        area = geography.Mask.read(mask_path, measured.points, system, on_globe)
    elif mask:
        area = geography.Mask.hull(measured.points, on_globe)
    raster = None if at else Raster.covering(measured.points, bounds, cells or 100, cell_size, on_globe)
    drawn = map_output.Map(mapping.fit_best(surfaces, measured, chosen), measured, columns, area)

    found, known = drawn.on_grid(raster) if raster else drawn.at_rows(places, reader.sequel()), None
    if at and (raster_path or (plot and covariates)):
        found = iter(kept := list(found))
        known = map_output.gathered(kept, first.source, on_globe)
    if raster_path and raster:
        map_output.write_raster(raster, (each.bands for each in found), drawn, raster_path, system)
    elif raster_path and known:
        raster, strip = Raster.through(*known, first.source)
        map_output.write_raster(raster, [strip], drawn, raster_path, system)
    else:
        map_output.write_table(found, columns.value, destination)
    drawn.note_range()
    if plot:
        map_output.draw(drawn, known, bounds, plot)
