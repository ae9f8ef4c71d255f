import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from nearkin.cli import terminal
from nearkin.cli.options import Destination, Level, Recipe, Target, Train
from nearkin.io.options import ReadOptions

if TYPE_CHECKING:
    from nearkin.cli.examples import Examples
    from nearkin.diagnostics import Evaluation

_FACTS = ("target", "task", "scoring", "score", "verdict", "method", "scores", "level", "coverage", "n_rows")


def evaluate(
    train: Train,
    target: Target,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page that a colleague can read.")] = None,
    level: Level = 0.9,
    time: Annotated[str | None, Option(metavar="COL", help="Predict later rows from earlier ones only.")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE", help="Fit to all of TRAIN, and score these rows.")] = None,
) -> None:
    """Score a model on held-out rows, beside simpler ones.

    No row is scored by a model that has seen a copy of it, or a row of its --group.

    \b
    Example:
      nearkin evaluate flats.csv --target rent --report rent.html
    """
    from nearkin import diagnostics
    from nearkin.cli.examples import followed_by, read_examples
    from nearkin.cli.output import check_destination
    from nearkin.cli.training import training_inputs, unfitted
    from nearkin.io.reading import format_of, read_table
    from nearkin.io.values import kind_of

    check_destination(destination, [train, test], report)
    if report is not None and format_of(report):
        raise ValueError(f"{report} is a name for a table. A report's name ends in .html.")
    if time is not None and test is not None:
        raise ValueError("--time and --test both say which rows to hold out. Give one of them.")
    examples = read_examples(read_table(train, options), target, recipe, options)
    if report is not None and examples.targets.width > 1:
        raise ValueError("A report is about one target. Write one for each.")
    how: dict[str, Any] = {"level": level, "time": time and _times(examples, time, options)}
    if test is not None:
        known, examples = examples.targets.height, followed_by(examples, read_table(test, options), recipe, options)
        how["cv"] = [(range(known), range(known, examples.targets.height))]
    how |= examples.extras
    X, estimator, results = training_inputs(examples, recipe), unfitted(examples, recipe), []
    for y in examples.targets:
        if y.dtype.is_temporal():
            terminal.note(f"Errors in {y.name!r} are in {'days' if kind_of(y.dtype) == 'date' else 'seconds'}.")
        if report is None:
            with terminal.progress("Evaluating"):
                results.append(diagnostics.evaluate(X, y, estimator, **how))
        else:
            from nearkin.report.page import write_report

            how |= {"source": train.name, "row_names": examples.row_names}
            results.append(write_report(X, y, report, estimator, progress=terminal.say, **how))
    _tell(results, destination)


def _times(examples: "Examples", name: str, options: ReadOptions) -> Any:
    from nearkin.io.table import InputError, first_true
    from nearkin.io.values import Interpreter

    times = Interpreter(options).read_quantity(examples.table, name := examples.table.find(name))
    if times.has_nulls():
        raise InputError(f"{examples.table.place(first_true(times.is_null()), name)}: --time needs a date or a number.")
    return times.to_physical().to_numpy()


def _tell(results: list["Evaluation"], destination: Destination) -> None:
    """Of several targets, each result says which it is about."""
    from nearkin.cli.output import emit, frame_of, write_json, write_out

    are_several = len(results) > 1
    if destination.json:
        facts = [{name: getattr(each, name) for name in (*_FACTS, "judged_by", "notes")} for each in results]
        write_json({"targets": facts} if are_several else facts[0])
    elif destination.path is None and sys.stdout.isatty():
        write_out("\n".join(f"{each.target}: " * are_several + f"{each}\n" for each in results))
    else:
        title = {"score": "r2" if results[0].classes is None else "accuracy"}
        named = [{"target": [each.target] * len(each.scores)} if are_several else {} for each in results]
        frames = (frame_of(name | dict(each.to_frame().items())) for name, each in zip(named, results, strict=True))
        emit([frame.rename(title) for frame in frames], destination)
        for each in results:
            terminal.say(f"{each.target}: " * are_several + f"{each.verdict} From {each.method}.")
            for note in each.notes:
                terminal.note(note)
