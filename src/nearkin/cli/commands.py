"""The commands that fit, use and change models."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from nearkin.cli import terminal
from nearkin.cli.options import (
    AnyTable,
    Destination,
    Group,
    IdColumn,
    Json,
    Level,
    MaybeTarget,
    ModelFile,
    New,
    Recipe,
    RowWeight,
    Same,
    Source,
    Target,
    Train,
    Where,
    literal,
)
from nearkin.io.options import ReadOptions


def predict(
    source: Source,
    new: New,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    target: MaybeTarget = None,
    level: Level = 0.9,
    probabilities: Annotated[bool, Option("--probabilities", help="Add every class's probability.")] = False,
    threshold: Annotated[
        str | None,
        Option(
            metavar="[CLASS=]P", help="Predict a class, by default yes or the rarer of two, from this probability on."
        ),
    ] = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Make the plausible classes hold --level for each class.")
    ] = False,
    quantiles: Annotated[
        list[str] | None, Option(metavar="SHARE,...", help="Add these quantiles of a number, such as 0.1,0.5,0.9.")
    ] = None,
    where: Where = None,
    same: Same = None,
    bare: Annotated[bool, Option("--bare", help="Leave out the uncertainty, which is quicker.")] = False,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="The Dask scheduler whose workers predict NEW, a folder of Parquet files."),
    ] = None,
) -> None:
    """Predict a column for new rows, with its uncertainty.

    Writes NEW's columns, then prediction. A number gets lower and upper; a class gets its probability and the
    plausible classes. A familiarity near 0 means that the row is unlike any stored one. NEW may have any length.

    \b
    Example:
      nearkin predict flats.csv offers.csv --target rent -o priced.xlsx
    """
    from nearkin.base.validation import check_level
    from nearkin.cli.conditions import narrowing
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.prediction import Predictor, Threshold, parsed
    from nearkin.cli.training import model_from
    from nearkin.io.reading import opened_batches
    from nearkin.io.values import Interpreter

    check_level(level)
    shares = _shares(quantiles or [])
    if threshold is not None:
        parsed(threshold)

    def trained() -> Predictor:
        model = model_from(source, target, recipe, options)
        narrowed, rule = (
            narrowing(model, where, same, options),
            None if threshold is None else Threshold.read(threshold, model),
        )
        return Predictor(model, None if bare else level, probabilities, narrowed, shares, per_class, rule)

    if scheduler is not None or new.is_dir():
        from nearkin.cli.cluster import predict_folder

        predict_folder(trained, source, new, destination, options, scheduler)
        return
    check_destination(destination, [source, new])
    batches, interpreter, predictor = opened_batches(new, options), Interpreter(options), trained()
    emit((predictor.annotate(batch, interpreter) for batch in batches), destination, "Predicting")


def _shares(given: list[str]) -> tuple[float, ...]:
    shares = [literal(word.strip()) for each in given for word in each.split(",")]
    if not all(isinstance(share, float) and 0 < share < 1 for share in shares):
        raise ValueError(f"--quantiles takes numbers between 0 and 1, such as 0.1,0.5,0.9; got {','.join(given)!r}.")
    return tuple(dict.fromkeys(shares))


if TYPE_CHECKING:
    from nearkin.io.table import Sheet

_ROWS_ON_A_TERMINAL = 5
_ENTRIES_AT_ONCE = 200_000
# With more, the rows that stand in for classes without a vote would swamp the voters.
_MOST_CLASSES_IN_FULL = 10


def explain(
    source: Source,
    new: New,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    target: MaybeTarget = None,
    row: Annotated[int | None, Option(min=0, metavar="N", help="Only this row of NEW; the first is 0.")] = None,
    where: Where = None,
    same: Same = None,
) -> None:
    """Show the stored rows behind each prediction.

    Writes a row per query and neighbour: query, prediction, id, distance, target, weight, vote and adjusted target,
    then the neighbour's values and each column's share of the distance. A terminal gets a summary of the first queries.

    \b
    Example:
      nearkin explain rent.nearkin offers.csv --row 0
    """
    import polars as pl

    from nearkin.base.explanation import Explanation
    from nearkin.cli.changes import summary
    from nearkin.cli.conditions import narrowing
    from nearkin.cli.output import check_destination, emit, frame_of, write_out
    from nearkin.cli.training import model_from
    from nearkin.io.reading import opened_batches
    from nearkin.io.values import Interpreter
    from nearkin.tabular.explanation import TableExplanation

    check_destination(destination, [source, new])
    batches, interpreter = opened_batches(new, options), Interpreter(options)
    model = model_from(source, target, recipe, options)
    narrowed = narrowing(model, where, same, options)

    def explained(queries: "Sheet") -> Explanation:
        with queries.locating():
            return model.final.explain(model.inputs(queries, interpreter, also=narrowed.get("same", ())), **narrowed)

    if destination == Destination() and sys.stdout.isatty():
        for count, (number, query) in enumerate(_pieces(batches, row, [1])):
            if count == _ROWS_ON_A_TERMINAL:
                terminal.note("There are more rows. --row picks one, and -o writes them all.")
                return
            write_out(summary(explained(query), number) + "\n\n")
        return

    has_many_classes = len(getattr(model.final, "classes_", ())) > _MOST_CLASSES_IN_FULL

    def frames() -> Iterator[pl.DataFrame]:
        size = [16]
        for first, queries in _pieces(batches, row, size):
            explanation = explained(queries)
            only_voters = (
                {"voters_only": True} if isinstance(explanation, TableExplanation) and has_many_classes else {}
            )
            entries = frame_of(dict(explanation.to_frame(**only_voters).items()))
            for name in ("target", "adjusted") if len(model.targets) > 1 else ():
                titles = {f"{name}_{at}": f"{name}_{each}" for at, each in enumerate(model.targets)}
                entries = entries.rename({old: new for old, new in titles.items() if new not in entries}, strict=False)
            asked = entries.drop_in_place("query")
            answers = frame_of(model.per_target(explanation.predictions[asked.to_numpy()], "prediction"))
            entries = entries.rename({name: f"{name}_" for name in answers.columns if name in entries.columns})
            frame = pl.concat([(asked + first).to_frame(), answers, entries], how="horizontal")
            # A model over all rows lists thousands of them for each query.
            size[0] = max(1, _ENTRIES_AT_ONCE * queries.cells.height // max(frame.height, queries.cells.height))
            yield frame

    emit(frames(), destination, "Explaining")


def _pieces(batches: Iterable["Sheet"], only: int | None, size: list[int]) -> Iterator[tuple[int, "Sheet"]]:
    """Runs of ``size[0]`` rows, or just one row, each with the number of its first."""
    from nearkin.io.table import InputError

    first = 0
    for batch in batches:
        start, rows = 0, batch.cells.height
        if only is not None and only < first + rows:
            yield only, batch.slice(only - first, 1)
            return
        while only is None and start < rows:
            piece = batch.slice(start, size[0])
            yield first + start, piece
            start += piece.cells.height
        first += rows
    if not first:
        raise InputError(f"{batch.source} has a header but no rows.")
    if only is not None:
        raise InputError(f"--row {only} is past the end of {batch.source}, whose rows count from 0 to {first - 1}.")


def fit(
    train: Train,
    target: Target,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
    recipe: Recipe,
    options: ReadOptions,
    json: Json = False,
) -> None:
    """Fit a model to a table, and save it.

    \b
    Example:
      nearkin fit flats.csv --target rent --id flat -o rent.nearkin
    """
    from nearkin.cli import training
    from nearkin.cli.changes import describe, locked
    from nearkin.cli.examples import read_examples
    from nearkin.cli.output import check_outputs, write_json
    from nearkin.io.reading import format_of, read_table
    from nearkin.io.table import InputError

    check_outputs([output], [train])
    if format_of(output) or str(output) == "-":
        raise InputError(f"{output} is a name for a table. A model's name ends in .nearkin.")
    examples = read_examples(read_table(train, options), target, recipe, options)
    model = training.train(examples, recipe)
    with locked(output) if output.is_file() else contextlib.nullcontext():
        model.save(output)
    if json:
        write_json(describe(model))
    else:
        terminal.say(f"Fitted a {model.name} to {terminal.counted(examples.targets.height)}, and saved it as {output}.")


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
            from nearkin.report import write_report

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


if TYPE_CHECKING:
    from nearkin.cli.model import Model
    from nearkin.io.table import Sheet
    from nearkin.io.values import Interpreter


def add(
    path: ModelFile,
    rows: AnyTable,
    options: ReadOptions,
    target: MaybeTarget = None,
    id_column: IdColumn = None,
    group: Group = None,
    row_weight: RowWeight = None,
    json: Json = False,
) -> None:
    """Store more rows in a model file.

    The model remembers its target, id, group and weight columns. Its scales and settings stay as they were fitted. If
    any row is refused, none is added.

    \b
    Example:
      nearkin add rent.nearkin this-week.csv
    """
    import polars as pl

    from nearkin.cli.changes import changing, report_change
    from nearkin.cli.examples import as_y, find_columns, read_extras, read_ids, read_numbers, rows_with_targets
    from nearkin.io.reading import read_table
    from nearkin.io.table import InputError, first_true, matching_columns, quoted
    from nearkin.io.values import Interpreter

    table, interpreter = read_table(rows, options), Interpreter(options)
    with changing(path) as stored:
        stored.require("add", "take rows from the command line")
        names = find_columns(table, target or stored.targets)
        id_column = id_column or stored.id_column or getattr(stored.steps[0], "id_column", None)
        model = replace(stored, targets=tuple(names), id_column=id_column and table.find(id_column))
        y = None
        if hasattr(model.final, "predict"):
            if not names:
                raise InputError(f"{path} does not say which column it predicts. Name it with --target.")
            interpreter.fitted |= {
                name: model.spellings[its] for name in names for its in matching_columns(name, list(model.spellings))
            }
            is_one = len(names) == 1
            targets = (
                _targets(model, table, names[0], interpreter).to_frame()
                if is_one
                else read_numbers(table, names, interpreter)
            )
            known = rows_with_targets(table, targets)
            table, y = table.filter(known), as_y(targets.filter(known))
        extras = read_extras(table, group or model.group, row_weight or model.row_weight, interpreter)
        ids = None
        if model.id_column:
            present = model.final.ids_
            ids, taken = read_ids(table, model.id_column, like=present), set(present.tolist())
            if (clashes := pl.Series([each in taken for each in ids.tolist()])).any():
                position = first_true(clashes)
                raise InputError(
                    f"{table.place(position, model.id_column)}: the id {quoted(ids[position])} is in {path} already. "
                    "Remove that row first."
                )
        with table.locating():
            model.final.add(model.inputs(table, interpreter, to_store=True), y, ids=ids, **extras)
    report_change(path, model, "added", model.final.ids_[-table.cells.height :].tolist(), json)


def _targets(model: "Model", table: "Sheet", name: str, interpreter: "Interpreter") -> Any:
    """Targets of the kind that the model holds. A class keeps its spelling: Yes joins yes."""
    import polars as pl

    from nearkin.data.table import read_series

    if not model.has_classes:
        return interpreter.read_quantity(table, name)
    example = model.final.classes_[:1].tolist()[0] if not isinstance(model.final.classes_, list) else ""
    if isinstance(example, str):
        given = read_series(name, interpreter.read(table, name, "text").cast(pl.String))
        known = () if isinstance(model.final.classes_, list) else set(model.final.classes_.tolist())
        return pl.Series(name, given.among(known)[0].values.tolist(), pl.String)
    labels = interpreter.read(table, name, "boolean" if isinstance(example, bool) else "number")
    is_whole = isinstance(example, int) and labels.dtype.is_float() and (labels == labels.round()).all()
    return labels.cast(pl.Int64) if is_whole else labels


def remove(
    path: ModelFile,
    ids: Annotated[list[str], Argument(metavar="ID...", help="Ids, as explain shows them.")],
    json: Json = False,
) -> None:
    """Forget rows of a model file, by id.

    The rows are gone from the file afterwards. If any id is unknown, none is removed.

    \b
    Example:
      nearkin remove rent.nearkin F017 F204
    """
    from nearkin.cli.changes import changing, report_change
    from nearkin.cli.examples import typed_ids

    with changing(path) as model:
        wanted = typed_ids(list(dict.fromkeys(ids)), like=model.final.ids_)
        model.final.remove(wanted)
    report_change(path, model, "removed", wanted.tolist(), json)


def refit(path: ModelFile) -> None:
    """Fit a model file again on the rows that it now holds.

    It renews the scales, weights and calibration of a model made with --method auto, after many rows have been added
    or removed. Ids and column types are kept.

    \b
    Example:
      nearkin refit rent.nearkin
    """
    from nearkin.cli.changes import changing

    with changing(path) as model:
        model.require("refit", "be fitted again from its own rows")
        with terminal.progress("Fitting"):
            model.final.refit()
    terminal.say(f"Fitted {path} again, on {terminal.counted(len(model.final.ids_))}.")


def info(path: ModelFile, json: Json = False) -> None:
    """Describe a model file: its rows, columns and settings.

    \b
    Example:
      nearkin info rent.nearkin --json
    """
    from nearkin.cli.changes import as_text, describe
    from nearkin.cli.model import Model
    from nearkin.cli.output import write_json, write_out

    facts = describe(Model.load(path)) | {"bytes": path.stat().st_size}
    if json:
        write_json(facts)
    else:
        write_out(as_text(facts))


def search(
    stored: Annotated[Path, Argument(metavar="STORED", help="Vectors in a .npy, .fvecs, .bvecs or Parquet file.")],
    queries: Annotated[Path, Argument(metavar="QUERIES", help="The vectors to look for, in any of those formats.")],
    destination: Destination,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many rows to list for each query.")] = 10,
    metric: Annotated[
        str, Option(metavar="NAME", help="Such as euclidean, cosine or inner_product (minus the product).")
    ] = "euclidean",
    recall: Annotated[
        float | None, Option(metavar="SHARE", help="Find only this share of the nearest rows, such as 0.95, sooner.")
    ] = None,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="A condition that stored rows must meet; also >= and <=.")
    ] = None,
    id_column: Annotated[
        str | None, Option("--id", metavar="COL", help="The column that names the rows; by default, one called id.")
    ] = None,
    column: Annotated[str | None, Option(metavar="COL", help="The column of vectors, if there are several.")] = None,
) -> None:
    """Find the stored vectors nearest to each query.

    Writes query, rank, id and distance. Without a column of ids, queries and rows are counted from 0.

    \b
    Example:
      nearkin search articles.parquet questions.npy --metric cosine --where language=en
    """
    from nearkin.cli.conditions import terms
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.vectors import nearest_vectors, read_named_vectors

    check_destination(destination, [stored, queries])
    conditions = terms("--where", where or [])
    rows = read_named_vectors(stored, column, id_column, must_have_ids=True)
    asked = read_named_vectors(queries, column, id_column, must_have_ids=False)
    emit(nearest_vectors(rows, asked, conditions, k, metric, recall), destination, "Searching")


_EVERY = 5


def demo(
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="DIR", help="Also write the tables, the model and a report here.")
    ] = None,
) -> None:
    """Tell penguin species apart, and show why.

    \b
    Example:
      nearkin demo -o penguins
    """
    import numpy as np
    import polars as pl

    from nearkin.cli.changes import summary
    from nearkin.cli.examples import read_examples
    from nearkin.cli.options import Recipe
    from nearkin.cli.output import write_out
    from nearkin.cli.prediction import Predictor
    from nearkin.cli.training import train
    from nearkin.io.options import ReadOptions
    from nearkin.io.penguins import PENGUINS_CREDIT, PENGUINS_PATH
    from nearkin.io.reading import read_table
    from nearkin.io.values import Interpreter
    from nearkin.io.writing import write_table

    if output is not None:
        output.mkdir(parents=True, exist_ok=True)
    options = ReadOptions()
    birds = read_table(PENGUINS_PATH, options)
    is_new = pl.Series(np.arange(birds.cells.height) % _EVERY == 0)
    known, new = birds.filter(~is_new), birds.filter(is_new)
    write_out(f"Learning the species of {known.cells.height} penguins from their raw table, gaps and all.\n")

    model = train(read_examples(known, ["species"], Recipe(), options), Recipe())
    results = Predictor(model).results(new, Interpreter(options))
    right = (results["prediction"] == new.cells["species"]).sum()
    bird = new.slice(0, 1)
    cells = ", ".join(f"{name} {cell}" for name, cell in bird.cells.row(0, named=True).items() if name != "species")
    lines = [
        f"Accuracy on {len(results)} birds that it has not seen: {right / len(results):.1%} ({right} right).",
        *_weights(model.final.attribute_weights_),
        f"\nThe first of those birds: {cells}.",
        f"Its probability is {results['probability'][0]:.3f}, and these are the examples behind the answer:\n",
        summary(model.final.explain(model.inputs(bird, Interpreter(options)))),
        f"\n{PENGUINS_CREDIT}",
        "Now your own table: nearkin predict train.csv new.csv --target COLUMN\n",
    ]
    write_out("\n".join(lines))

    if output is not None:
        from nearkin.report import write_report

        write_table([known.cells], output / "penguins_train.csv")
        write_table([new.cells.drop("species")], output / "penguins_new.csv")
        model.save(output / "penguins.nearkin")
        examples = read_examples(birds, ["species"], Recipe(), options)
        with terminal.progress("Writing the report"):
            write_report(
                examples.features, examples.targets.to_series(), output / "report.html", source="Palmer penguins"
            )
        terminal.say(f"Wrote report.html, penguins.nearkin, penguins_train.csv and penguins_new.csv in {output}.")


def _weights(weights: dict[str, float]) -> list[str]:
    if len(set(weights.values())) == 1:
        return [f"Learned weights did no better than equal ones here, so all {len(weights)} columns count the same."]
    ranked = sorted(weights.items(), key=lambda item: -item[1])
    bars = (f"  {name:18} {weight:.2f} {'#' * round(24 * weight)}".rstrip() for name, weight in ranked)
    return ["\nHow much each column counts:", *bars]


def compile(
    portable: Annotated[
        bool, Option("--portable", help="Also compile for every x86-64 processor with AVX2 or AVX-512.")
    ] = False,
) -> None:
    """Compile every method now, so that no later run waits, as when building a container image.

    \b
    Example:
      nearkin compile --portable
    """
    from nearkin._compiled.cache import writable_folder
    from nearkin.warm_up.jobs import ALL_JOBS
    from nearkin.warm_up.processes import warm_up

    if (folder := writable_folder()) is None:
        raise ValueError("There is nowhere to keep compiled code. Set NUMBA_CACHE_DIR to a folder that you can write.")
    with terminal.progress("Compiling"):
        files = warm_up(ALL_JOBS, portable=portable)
    terminal.say(f"{len(files)} compiled functions are ready. New ones are kept in {folder}.")
