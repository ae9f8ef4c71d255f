from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Option

from nearkin.cli.options import AnyTable, Destination, Plot, Recipe
from nearkin.files.options import ReadOptions


def grid(
    path: AnyTable,
    x: Annotated[str, Option("--x", metavar="COL", help="The coordinate that runs east.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The coordinate that runs north.")],
    value: Annotated[str, Option(metavar="COL", help="The column to interpolate.")],
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    cells: Annotated[int, Option(min=1, metavar="N", help="Cells along the longer side.")] = 100,
    cell_size: Annotated[float | None, Option(metavar="SIZE", help="A cell's side, instead of --cells.")] = None,
    bounds: Annotated[
        tuple[float, float, float, float] | None,
        Option(metavar="W S E N", help="The area to cover; by default, that of the sites."),
    ] = None,
    degrees: Annotated[bool, Option("--degrees", help="x and y are longitude and latitude.")] = False,
    plot: Plot = None,
) -> None:
    """Interpolate scattered values onto a regular grid.

    Writes a row per cell, from the north-west corner, or an ESRI ASCII raster if the output ends in .asc. The default
    method is Shepard's inverse distance weighting.

    \b
    Example:
      nearkin grid wells.csv --x east --y north --value depth --cell-size 40 -o depth.asc
    """
    import numpy as np
    import polars as pl

    from nearkin.cli import surface, terminal
    from nearkin.cli.output import check_destination, check_outputs, emit, frame_of
    from nearkin.cli.training import regressor
    from nearkin.files.raster import Raster, write_raster
    from nearkin.files.reading import read_table
    from nearkin.files.table import InputError
    from nearkin.files.values import Interpreter

    raster_path: Path | None = destination.path if str(destination.path).lower().endswith(".asc") else None
    if raster_path:
        check_outputs([raster_path, plot], [path])
    else:
        check_destination(destination, [path], plot)
    surface.check_picture(plot)
    if degrees and recipe.method not in ("auto", "shepard", "knn"):
        raise InputError("--degrees measures along great circles, which only --method shepard and knn can do.")
    estimator = regressor(recipe, "shepard", {"metric": "great_circle"} if degrees else {})
    on_globe = getattr(estimator, "metric", None) == "great_circle"

    table, interpreter = read_table(path, options), Interpreter(options)
    names = [table.find(name) for name in (x, y, value)]
    if len(set(names)) < 3:
        raise InputError("--x, --y and --value must name three different columns.")
    sites = surface.coordinates([interpreter.read(table, name, "number") for name in names[:2]])
    # Great circles take latitude first.
    order = [1, 0] if on_globe else [0, 1]
    X, targets = surface.fit_surface(estimator, table, sites[:, order], names[2], interpreter)
    raster = Raster.covering(X[:, order], bounds, cells, cell_size, on_globe)

    def strips() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for centres in raster.strips():
            yield centres, estimator.predict(centres[:, order])

    def frames() -> Iterator[pl.DataFrame]:
        for centres, values in strips():
            yield frame_of(dict(zip(names, [*centres.T, values], strict=True)))

    if raster_path:
        with terminal.progress("Interpolating"):
            write_raster(raster, (values for _, values in strips()), raster_path)
    else:
        emit(frames(), destination, "Interpolating")
    if plot:
        shown = pl.DataFrame(X, [names[at] for at in order], orient="row")
        surface.draw_map(estimator, shown, pl.Series(names[2], targets), bounds, plot)
