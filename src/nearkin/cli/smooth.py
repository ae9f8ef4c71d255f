"""The options of ``nearkin smooth``. Its work is in ``curves``, so that ``--help`` need not import it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Context, Option

from nearkin.cli.options import (
    AnyTable,
    Destination,
    Level,
    Method,
    Plot,
    Settings,
    checked_method,
    literal,
    parse_settings,
)
from nearkin.io.options import ReadOptions


def smooth(
    context: Context,
    path: AnyTable,
    x: Annotated[list[str], Option("--x", metavar="COL...", help="The predictors: numbers, dates or times.")],
    y: Annotated[str, Option("--y", metavar="COL", help="The column to smooth.")],
    destination: Destination,
    options: ReadOptions,
    group: Annotated[str | None, Option(metavar="COL", help="Fit a separate curve for each value in it.")] = None,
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
    method: Method = "loess",
    settings: Settings = None,
) -> None:
    """Draw a smooth curve or surface through noisy values.

    Writes the table's columns, then prediction, lower and upper. The default method is LOESS, as in R.

    \b
    Example:
      nearkin smooth cars.csv --x speed --y dist --span 0.5 --plot braking.png
    """
    from nearkin.base.validation import check_level
    from nearkin.cli.curves import Curves, unfitted_curve
    from nearkin.cli.output import check_destination, check_picture, emit
    from nearkin.cli.training_data import named_columns
    from nearkin.io.reading import read_batches, read_file

    check_level(level)
    check_destination(destination, [path, at], plot)
    check_picture(plot)
    shortcuts = {"span": span, "degree": degree, "bandwidth": bandwidth, "robust_iterations": 3 if robust else None}
    arguments = {name: literal(str(value)) for name, value in shortcuts.items() if value is not None}
    estimator = unfitted_curve(checked_method(method), arguments | parse_settings(settings))

    table = read_file(path, options)
    predictors = list(dict.fromkeys(named_columns(table, [*x, *context.args])))
    if plot and len(predictors) > (1 if group else 2):
        raise ValueError(f"--plot draws one or two predictors, and one with --group; got {len(predictors)}.")
    curves = Curves(estimator, table, predictors, y, group, band, level)
    emit(map(curves.with_predictions, read_batches(at, options) if at else [table]), destination, "Smoothing")
    if plot:
        curves.draw(plot)
