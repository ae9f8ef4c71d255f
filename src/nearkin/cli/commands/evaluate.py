import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from nearkin.cli import terminal
from nearkin.cli.options import Destination, Level, Recipe, Target, Train
from nearkin.files.options import ReadOptions


def evaluate(
    train: Train,
    target: Target,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page that a colleague can read.")] = None,
    level: Level = 0.9,
) -> None:
    """Score a model on held-out rows, beside simpler ones.

    \b
    Example:
      nearkin evaluate flats.csv --target rent --report rent.html
    """
    from nearkin import diagnostics
    from nearkin.cli.examples import read_examples
    from nearkin.cli.output import check_destination, emit, frame_of, write_json, write_out
    from nearkin.cli.training import training_inputs, unfitted
    from nearkin.files.reading import format_of, read_table
    from nearkin.files.values import kind_of

    check_destination(destination, [train], report)
    if report is not None and format_of(report):
        raise ValueError(f"{report} is a name for a table. A report's name ends in .html.")
    examples = read_examples(read_table(train, options), target, recipe, options)
    X, estimator = training_inputs(examples, recipe), unfitted(examples, recipe)
    if examples.targets.dtype.is_temporal():
        unit = "days" if kind_of(examples.targets.dtype) == "date" else "seconds"
        terminal.note(f"Errors in {examples.targets.name!r} are in {unit}.")
    with terminal.progress("Evaluating"):
        if report is None:
            result = diagnostics.evaluate(X, examples.targets, estimator, level=level)
        else:
            from nearkin.report.page import write_report

            names = examples.row_names
            result = write_report(
                X, examples.targets, report, estimator, level=level, source=train.name, row_names=names
            )

    if destination.json:
        facts = ("target", "task", "scoring", "score", "verdict", "method", "scores", "level", "coverage", "n_rows")
        write_json({name: getattr(result, name) for name in facts})
    elif destination.path is None and sys.stdout.isatty():
        write_out(f"{result}\n")
    else:
        scores = frame_of(dict(result.to_frame().items()))
        emit([scores.rename({"score": "accuracy" if examples.has_classes else "r2"})], destination)
        terminal.say(f"{result.verdict} From {result.method}.")
