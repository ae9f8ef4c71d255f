from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from nearkin.cli.options import AnyTable, Destination, Level, Plot, Recipe, literal
from nearkin.io.options import ReadOptions


def smooth(
    context: Context,
    path: AnyTable,
    x: Annotated[list[str], Option("--x", metavar="COL...", help="The predictors: numbers, dates or times.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The column to smooth.")],
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    span: Annotated[
        str | None, Option(metavar="SHARE", help="The share of rows in each local fit, or auto.  [default: 0.75]")
    ] = None,
    degree: Annotated[int | None, Option(metavar="N", help="Of the local polynomials.  [default: 2]")] = None,
    bandwidth: Annotated[
        str | None, Option(metavar="WIDTH", help="A fixed reach, instead of --span: a number, or a time such as 6h.")
    ] = None,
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

    from nearkin.base.conversion import DAY
    from nearkin.base.targets import TargetCodec
    from nearkin.base.validation import check_level
    from nearkin.cli import surface
    from nearkin.cli.output import as_targets, check_destination, check_picture, emit, frame_of
    from nearkin.cli.sheets import beside, find_columns, regressor, time_spans
    from nearkin.io.reading import opened_batches, read_table
    from nearkin.io.table import InputError, Sheet
    from nearkin.io.values import Interpreter, kind_of

    check_level(level)
    check_destination(destination, [path, at], plot)
    check_picture(plot)
    shortcuts = {"span": span and literal(span), "degree": degree, "robust_iterations": 3 if robust else None}
    shortcuts["bandwidth"] = bandwidth and literal(bandwidth)
    settings = {name: value for name, value in shortcuts.items() if value is not None}
    estimator = regressor(recipe, "loess", settings)

    table, interpreter = read_table(path, options), Interpreter(options)
    names, value = list(dict.fromkeys(find_columns(table, [*x, *context.args]))), table.find(y)
    if plot and len(names) > 2:
        raise InputError(f"--plot draws one or two predictors; got {len(names)}.")
    predictors, values = (
        [interpreter.read_quantity(table, name) for name in names],
        interpreter.read_quantity(table, value),
    )
    kinds, form = {each.name: kind_of(each.dtype) for each in predictors}, TargetCodec.of(values).form
    for name, seconds in time_spans(estimator.get_params()).items():
        if len(names) > 1 or not predictors[0].dtype.is_temporal():
            raise InputError(f"{name} is a span of time, so --x must name one column, of dates or times.")
        estimator.set_params(**{name: seconds / DAY if kinds[names[0]] == "date" else seconds})

    def points(rows: Sheet, reader: Interpreter) -> np.ndarray:
        return surface.coordinates([reader.read(rows, rows.find(name), kinds[name]) for name in names])

    X, targets = surface.fit_surface(estimator, table, surface.coordinates(predictors), values)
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
        return beside(
            rows.cells, frame_of({title: as_targets(each, form) for title, each in zip(titles, results, strict=False)})
        )

    reader = interpreter.sequel() if at else interpreter
    emit(
        (annotate(rows, reader) for rows in (opened_batches(at, options) if at else [table])), destination, "Smoothing"
    )
    if plot:
        dated = [kind_of(each.dtype) == "date" for each in (*predictors, values)]
        drawn = {"kind": band, "level": level} if banded else {"level": None}
        surface.draw_curve(
            estimator, pl.DataFrame(X, names, orient="row"), pl.Series(value, targets), dated, plot, **drawn
        )
