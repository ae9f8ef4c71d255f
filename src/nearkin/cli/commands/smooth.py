from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from nearkin.cli.options import AnyTable, Destination, Level, Plot, Recipe, literal
from nearkin.files.options import ReadOptions


def smooth(
    context: Context,
    path: AnyTable,
    x: Annotated[list[str], Option("--x", metavar="COL...", help="The predictors: numbers or dates.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The column to smooth.")],
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    span: Annotated[
        str | None, Option(metavar="SHARE", help="The share of rows in each local fit, or auto.  [default: 0.75]")
    ] = None,
    degree: Annotated[int | None, Option(metavar="N", help="Of the local polynomials.  [default: 2]")] = None,
    robust: Annotated[bool, Option("--robust", help="Give outliers less weight.")] = False,
    band: Annotated[
        Literal["confidence", "prediction", "none"], Option(help="Cover the curve, or new observations.")
    ] = "confidence",
    level: Level = 0.9,
    at: Annotated[Path | None, Option(metavar="TABLE", help="Give the curve at these rows instead.")] = None,
    plot: Plot = None,
) -> None:
    """Draw a smooth curve or surface through noisy values.

    Writes the table's columns, then prediction, lower and upper. The default method is LOESS, as in R.

    \b
    Example:
      nearkin smooth cars.csv --x speed --y dist --span 0.5 --plot braking.png
    """
    import inspect

    import numpy as np
    import polars as pl

    from nearkin.cli import surface
    from nearkin.cli.examples import find_columns
    from nearkin.cli.output import beside, check_destination, emit, frame_of
    from nearkin.cli.training import regressor
    from nearkin.estimators.base.validation import check_level
    from nearkin.files.reading import opened_batches, read_table
    from nearkin.files.table import InputError, Sheet
    from nearkin.files.values import Interpreter, kind_of
    from nearkin.tables.columns.spelling import Kind

    check_level(level)
    check_destination(destination, [path, at], plot)
    surface.check_picture(plot)
    shortcuts = {"span": span and literal(span), "degree": degree, "robust_iterations": 3 if robust else None}
    settings = {name: value for name, value in shortcuts.items() if value is not None}
    estimator = regressor(recipe, "loess", settings)

    table, interpreter = read_table(path, options), Interpreter(options)
    names, value = list(dict.fromkeys(find_columns(table, [*x, *context.args]))), table.find(y)
    if plot and len(names) > 2:
        raise InputError(f"--plot draws one or two predictors; got {len(names)}.")
    kinds: dict[str, Kind] = {
        name: "date" if kind_of(interpreter.read(table, name).dtype) == "date" else "number" for name in names
    }

    def points(rows: Sheet, reader: Interpreter) -> np.ndarray:
        return surface.coordinates([reader.read(rows, rows.find(name), kinds[name]) for name in names])

    X, targets = surface.fit_surface(estimator, table, points(table, interpreter), value, interpreter)
    interval = getattr(estimator, "predict_interval", None)
    kind = {"kind": band} if interval and "kind" in inspect.signature(interval).parameters else {}
    banded = interval is not None and band != "none" and (bool(kind) or band == "prediction")

    def annotate(rows: Sheet, reader: Interpreter) -> pl.DataFrame:
        queries = points(rows, reader)
        known, results = ~np.isnan(queries).any(axis=1), np.full((3, len(queries)), np.nan)
        if known.any():
            results[0, known] = estimator.predict(queries[known])
            if banded:
                results[1:, known] = estimator.predict_interval(queries[known], level=level, **kind).T
        titles = ["prediction", "lower", "upper"] if banded else ["prediction"]
        return beside(rows.cells, frame_of(dict(zip(titles, results, strict=False))))

    reader = Interpreter(options) if at else interpreter
    emit(
        (annotate(rows, reader) for rows in (opened_batches(at, options) if at else [table])), destination, "Smoothing"
    )
    if plot:
        dated = [kinds[name] == "date" for name in names]
        drawn = {"kind": band, "level": level} if banded else {"level": None}
        surface.draw_curve(
            estimator, pl.DataFrame(X, names, orient="row"), pl.Series(value, targets), dated, plot, **drawn
        )
