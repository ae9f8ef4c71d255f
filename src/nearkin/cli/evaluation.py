"""The work of ``evaluate``: put a table to ``diagnostics.evaluate`` or ``write_report``, and show the scores."""

from pathlib import Path
from typing import Any

import nearkin
from nearkin._arrays import FloatArray
from nearkin._errors import InputError
from nearkin.cli import terminal
from nearkin.cli.conditions import read_within
from nearkin.cli.model import Model, as_numbers
from nearkin.cli.options import Destination, Recipe
from nearkin.cli.output import emit, frame_of, goes_to_terminal, write_json, write_out
from nearkin.cli.training import unfitted
from nearkin.cli.training_data import Examples, as_y, with_test_rows
from nearkin.data.reader import Reader
from nearkin.data.table import Table
from nearkin.diagnostics import Evaluation, evaluate

# These attributes of an evaluation make up the output of --json.
_FACTS = (
    *("target", "task", "scoring", "score", "verdict", "method", "scores", "level", "coverage", "n_rows"),
    *("judged_by", "cautions", "notes"),
)


def evaluations(
    examples: Examples,
    recipe: Recipe,
    level: float,
    time: str | None,
    test: Table | None,
    within: list[str] | None,
    report: Path | None,
    **report_options: Any,
) -> list[Evaluation]:
    """An evaluation for each target. With ``report``, there must be only one, and its page is written."""
    if report is not None and len(examples.targets) > 1:
        raise InputError("A report is about one target. Write one for each.")
    arguments: dict[str, Any] = {"level": level}
    if time is not None:
        arguments["time"] = _times(examples.table, time)
    if within:
        if recipe.method != "auto":
            raise InputError("--within needs the rows' own cells. Use --method auto.")
        arguments["within"] = read_within(within, examples.features.columns)
    if test is not None:
        training_rows = examples.features.rows
        examples = with_test_rows(examples, test)
        arguments["cv"] = [(range(training_rows), range(training_rows, examples.features.rows))]
    arguments |= examples.row_arguments

    estimator = unfitted(examples, recipe)
    X = examples.features if Model(estimator).takes_tables else as_numbers(examples.features)
    results = []
    for target in examples.targets:
        if target.spelling.kind in ("date", "time", "duration"):
            terminal.note(
                f"Errors in {target.name!r} are in {'days' if target.spelling.kind == 'date' else 'seconds'}."
            )
        y = as_y([target])
        if report is None:
            with terminal.progress("Evaluating"):
                results.append(evaluate(X, y, estimator, **arguments))
        else:
            report_options |= {"row_names": examples.ids, "progress": terminal.say}
            results.append(nearkin.write_report(X, y, report, estimator, **arguments, **report_options))
    return results


def _times(table: Table, name: str) -> FloatArray:
    column = Reader(table).read_quantity(name)
    if column.missing.any():
        raise InputError(f"{table.place(int(column.missing.argmax()), column.name)}: --time needs a date or a number.")
    return column.seconds() if column.spelling.kind == "date" else column.numbers()


def show(results: list[Evaluation], destination: Destination) -> None:
    """If there are several targets, each result says which it is about."""
    has_several = len(results) > 1
    prefixes = [f"{result.target}: " if has_several else "" for result in results]
    if destination.json:
        facts = [{name: getattr(result, name) for name in _FACTS} for result in results]
        write_json({"targets": facts} if has_several else facts[0])
        return
    if goes_to_terminal(destination):
        write_out("\n".join(f"{prefix}{result}\n" for prefix, result in zip(prefixes, results, strict=True)))
        return
    frames = []
    for result in results:
        scores = result.to_frame().rename(columns={"score": "r2" if result.classes is None else "accuracy"})
        if has_several:
            scores.insert(0, "target", result.target)
        frames.append(frame_of(dict(scores.items())))
    emit(frames, destination)
    for prefix, result in zip(prefixes, results, strict=True):
        terminal.say(f"{prefix}{result.verdict} From {result.method}.")
        for note in result.notes:
            terminal.note(note)
