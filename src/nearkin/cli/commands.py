"""The commands that fit, use and change models. Each declares its options, checks them, and hands over the work.

A function's docstring is its command's help, in which a backspace marks a paragraph that must not be rewrapped.
"""

import contextlib
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nearkin.cli import terminal
from nearkin.cli.options import (
    Destination,
    Exposure,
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
    Within,
    literal,
)
from nearkin.io.options import ReadOptions

_ModelOutput = Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The .nearkin file to write.")]
_ThresholdWord = Annotated[
    str | None,
    Option(
        "--threshold",
        metavar="[CLASS=]P",
        help="Predict a class, by default yes or the rarer of two, from this probability on.",
    ),
]
_VectorIds = Annotated[
    str | None, Option("--id", metavar="COL", help="The column that names the rows; by default, one called id.")
]
_VectorColumn = Annotated[str | None, Option(metavar="COL", help="The column of vectors, if there are several.")]
_VectorTable = Annotated[
    Path | None,
    Option("--table", metavar="TABLE", help="Ids and other columns for stored vectors that have none, row by row."),
]
_METRIC_HELP = "Such as euclidean, cosine or inner_product (minus the product)."
_Recall = Annotated[
    float | None, Option(metavar="SHARE", help="Find only this share of the nearest rows, such as 0.95, but sooner.")
]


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
    from nearkin.cli.demo import run_demo

    run_demo(output)


def predict(
    source: Source,
    new: New,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    target: MaybeTarget = None,
    level: Level = 0.9,
    probabilities: Annotated[bool, Option("--probabilities", help="Add every class's probability.")] = False,
    threshold: _ThresholdWord = None,
    per_class: Annotated[
        bool, Option("--per-class", help="Make the plausible classes hold --level for each class.")
    ] = False,
    quantiles: Annotated[
        list[str] | None, Option(metavar="SHARE,...", help="Add these quantiles of a number, such as 0.1,0.5,0.9.")
    ] = None,
    where: Where = None,
    same: Same = None,
    within: Within = None,
    bare: Annotated[bool, Option("--bare", help="Leave out the uncertainty, which is quicker.")] = False,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="The Dask scheduler whose workers predict NEW, a folder of Parquet files."),
    ] = None,
) -> None:
    """Predict a column for new rows, with its uncertainty.

    Writes NEW's columns, then prediction. A number gets lower and upper; a class gets its probability and the
    plausible classes. A familiarity near 0 means that the row is unlike any stored one. NEW may have any length, and
    may be a folder of Parquet files.

    \b
    Example:
      nearkin predict flats.csv offers.csv --target rent -o priced.xlsx
    """
    from nearkin.cli.conditions import conditions_for
    from nearkin.cli.folders import predict_folder
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.prediction import Predictor, Queries, Threshold
    from nearkin.cli.training import model_from
    from nearkin.io.reading import read_batches

    _check_level(level)
    shares = _parse_quantiles(quantiles or [])
    rule = _parse_threshold(threshold)

    def make_predictor() -> Predictor:
        model = model_from(source, target, recipe, options)
        conditions = conditions_for(model, where, same, within)
        queries = Queries(model, conditions, recipe.exposure, rule and Threshold.of(model, *rule))
        return Predictor(queries, None if bare else level, probabilities, shares, per_class)

    if scheduler is not None or new.is_dir():
        predict_folder(make_predictor, source, new, destination, options, scheduler)
        return
    check_destination(destination, [source, new])
    batches = read_batches(new, options)  # A file that cannot be read is refused before the fit.
    emit(map(make_predictor().annotate, batches), destination, "Predicting")


def fit(
    train: Train,
    target: Target,
    output: _ModelOutput,
    recipe: Recipe,
    options: ReadOptions,
    within: Within = None,
    json: Json = False,
) -> None:
    """Fit a model to a table, and save it.

    The file remembers the columns of --target, --id, --group, --row-weight and --exposure, and any --within.

    \b
    Example:
      nearkin fit flats.csv --target rent --id flat -o rent.nearkin
    """
    from nearkin.cli import model_files, training
    from nearkin.cli.conditions import conditions_for
    from nearkin.cli.output import write_json
    from nearkin.cli.training_data import read_examples
    from nearkin.io.reading import read_file

    model_files.check_model_output(output, [train])
    examples = read_examples(read_file(train, options), target, recipe)
    model = training.train(examples, recipe)
    if within:
        conditions = conditions_for(model, within=within)
        # One query shows now whether the model accepts the amounts.
        model.final.predict(examples.table.take(slice(1)), **conditions)
        model.within = conditions["within"]
    model_files.save(model, output)
    if json:
        write_json(model_files.describe(model))
    else:
        terminal.say(f"Fitted a {model.name} to {terminal.counted(examples.table.rows)}, and saved it as {output}.")


def explain(
    source: Source,
    new: New,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    target: MaybeTarget = None,
    row: Annotated[int | None, Option(min=0, metavar="N", help="Only this row of NEW; the first is 0.")] = None,
    effects: Annotated[
        bool, Option("--effects", help="Write instead how much each column moves the prediction from a baseline.")
    ] = False,
    adjustments: Annotated[
        bool, Option("--adjustments", help="Write instead how much each column moves each comparable's target.")
    ] = False,
    of: Annotated[
        str | None, Option(metavar="CLASS", help="The class whose probability the effects add up to.")
    ] = None,
    threshold: _ThresholdWord = None,
    level: Annotated[float, Option(metavar="SHARE", help="How often a page's range should hold the truth.")] = 0.9,
    where: Where = None,
    same: Same = None,
    within: Within = None,
) -> None:
    """Show the stored rows behind each prediction.

    Writes a row per query and neighbour: query, prediction, id, distance, target, weight, vote and adjusted target,
    then the neighbour's values and each column's share of the distance. A terminal gets a summary of the first queries,
    and -o PAGE.html gives a page to read, print or send.

    \b
    Example:
      nearkin explain rent.nearkin offers.csv --row 0 -o why.html
    """
    from nearkin.cli.conditions import conditions_for
    from nearkin.cli.output import check_destination, check_outputs, emit, goes_to_terminal
    from nearkin.cli.prediction import Explainer, Queries, Threshold
    from nearkin.cli.training import model_from
    from nearkin.io.reading import read_batches

    _check_level(level)
    rule = _parse_threshold(threshold)
    page = destination.path if destination.path and destination.path.suffix.lower() in (".html", ".htm") else None
    if effects and adjustments:
        raise ValueError("Give --effects or --adjustments, not both.")
    view = "effects" if effects else "adjustments" if adjustments else "neighbors"
    if page:
        check_outputs([page], [source, new])
    else:
        check_destination(destination, [source, new])
    batches = read_batches(new, options)
    model = model_from(source, target, recipe, options)
    conditions = conditions_for(model, where, same, within)
    queries = Queries(model, conditions, recipe.exposure, rule and Threshold.of(model, *rule))
    explainer = Explainer(queries, batches, row, view, of)
    if page:
        explainer.write_page(page, level)
    elif view == "neighbors" and goes_to_terminal(destination):
        explainer.print_summary()
    else:
        emit(explainer.frames(), destination, "Explaining")


def evaluate(
    train: Train,
    target: Target,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page that a colleague can read.")] = None,
    show_rows: Annotated[
        bool, Option("--show-rows", help="Let the report quote rows of the table, with their cells and ids.")
    ] = False,
    full: Annotated[bool, Option("--full", help="Add the slower teaching diagnostics to the report.")] = False,
    level: Level = 0.9,
    time: Annotated[str | None, Option(metavar="COL", help="Predict later rows from earlier ones only.")] = None,
    test: Annotated[Path | None, Option(metavar="TABLE", help="Fit to all of TRAIN, and score these rows.")] = None,
    within: Within = None,
) -> None:
    """Score a model on held-out rows, beside simpler ones.

    No row is scored by a model that has seen a copy of it, or a row of its --group.

    \b
    Example:
      nearkin evaluate flats.csv --target rent --report rent.html
    """
    from nearkin.cli import evaluation
    from nearkin.cli.output import check_destination
    from nearkin.cli.training_data import read_examples
    from nearkin.io.reading import format_of, read_file

    _check_level(level)
    check_destination(destination, [train, test], report)
    if report is not None and format_of(report):
        raise ValueError(f"{report} is a name for a table. A report's name ends in .html.")
    if report is None and (show_rows or full):
        raise ValueError("--show-rows and --full are about the report. Give --report FILE.html too.")
    if time is not None and test is not None:
        raise ValueError("--time and --test both say which rows to hold out. Give one of them.")
    examples = read_examples(read_file(train, options), target, recipe)
    test_table = None if test is None else read_file(test, options)
    results = evaluation.evaluations(
        examples, recipe, level, time, test_table, within, report, source=train.name, show_rows=show_rows, full=full
    )
    evaluation.show(results, destination)


def search(
    stored: Annotated[
        Path, Argument(metavar="STORED", help="Vectors in a .npy, .fvecs, .bvecs or Parquet file, or a saved index.")
    ],
    queries: Annotated[Path, Argument(metavar="QUERIES", help="The vectors to look for.")],
    destination: Destination,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many rows to list for each query.")] = 10,
    metric: Annotated[str | None, Option(metavar="NAME", help=f"{_METRIC_HELP}  [default: euclidean]")] = None,
    recall: _Recall = None,
    where: Where = None,
    id_column: _VectorIds = None,
    column: _VectorColumn = None,
    table: _VectorTable = None,
    mmap: Annotated[bool, Option("--mmap", help="Map a saved index into memory instead of reading it.")] = False,
) -> None:
    """Find the stored vectors nearest to each query.

    Writes query, rank, id and distance. Without a column of ids, queries and rows are counted from 0.

    \b
    Example:
      nearkin search articles.parquet questions.npy --metric cosine --where language=en
    """
    from nearkin.cli.conditions import terms
    from nearkin.cli.model import is_model_file
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.vectors import Vectors, search_file, search_index

    check_destination(destination, [stored, queries, table])
    conditions = terms("--where", where)
    asked = Vectors.read(queries, column)
    if is_model_file(stored):
        if metric or recall or table:
            raise ValueError(f"{stored} is indexed already. --metric, --recall and --table are for nearkin index.")
        results = search_index(stored, asked, id_column, conditions, k, mmap)
    else:
        rows = Vectors.read(stored, column, table)
        results = search_file(rows, asked, id_column, conditions, k, metric or "euclidean", recall)
    emit(results, destination, "Searching")


def index(
    stored: Annotated[Path, Argument(metavar="STORED", help="Vectors in a .npy, .fvecs, .bvecs or Parquet file.")],
    output: _ModelOutput,
    metric: Annotated[str, Option(metavar="NAME", help=_METRIC_HELP)] = "euclidean",
    recall: _Recall = None,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="The number of neighbours that --recall is about.")] = 10,
    metadata: Annotated[
        list[str] | None, Option(metavar="COL", help="Store this column too, for search --where. Repeatable.")
    ] = None,
    id_column: _VectorIds = None,
    column: _VectorColumn = None,
    table: _VectorTable = None,
) -> None:
    """Save vectors as an index, to search and to change later.

    \b
    Example:
      nearkin index articles.parquet --metric cosine --recall 0.95 --metadata language -o articles.nearkin
    """
    from nearkin.cli import model_files
    from nearkin.cli.vectors import Vectors, build_index

    model_files.check_model_output(output, [stored, table])
    rows = Vectors.read(stored, column, table)
    model = build_index(rows, id_column, metadata or [], n_neighbors=k, metric=metric, recall=recall)
    model_files.save(model, output)
    terminal.say(f"Indexed {terminal.counted(len(rows.vectors), 'vector')}, and saved them as {output}.")


def add(
    path: ModelFile,
    rows: Annotated[Path, Argument(metavar="TABLE", help="The rows to store; for an index, a file of vectors.")],
    options: ReadOptions,
    upsert: Annotated[bool, Option("--upsert", help="Replace the stored rows that have the same ids.")] = False,
    target: MaybeTarget = None,
    id_column: IdColumn = None,
    group: Group = None,
    row_weight: RowWeight = None,
    exposure: Exposure = None,
    column: _VectorColumn = None,
    table: _VectorTable = None,
    json: Json = False,
) -> None:
    """Store more rows in a model file or an index.

    The model remembers which columns hold its targets, ids, groups, weights and exposures. If any row is refused, none
    is added.

    \b
    Example:
      nearkin add rent.nearkin this-week.csv
    """
    from nearkin.cli.model_files import add_rows, changing, report_change
    from nearkin.cli.training_data import Roles
    from nearkin.cli.vectors import Vectors, add_vectors, takes_vectors
    from nearkin.io.reading import read_file

    with changing(path) as model:
        if takes_vectors(model, rows):
            ids = add_vectors(model, Vectors.read(rows, column, table), id_column, upsert)
        else:
            roles = Roles(tuple(target or ()), id_column, group, row_weight, exposure)
            ids = add_rows(model, read_file(rows, options), roles, upsert)
    report_change(path, model, "upserted" if upsert else "added", ids, json)


def remove(
    path: ModelFile,
    ids: Annotated[list[str], Argument(metavar="ID...", help="Ids, as explain and search show them.")],
    json: Json = False,
) -> None:
    """Forget rows of a model file or an index, by id.

    The rows are gone from the file afterwards. If any id is unknown, none is removed.

    \b
    Example:
      nearkin remove rent.nearkin F017 F204
    """
    from nearkin.cli.model_files import changing, remove_rows, report_change

    with changing(path) as model:
        removed = remove_rows(model, ids)
    report_change(path, model, "removed", removed, json)


def refit(path: ModelFile) -> None:
    """Fit a model file or an index again on the rows that it now holds.

    After many rows have been added or removed, this renews what was learned from the first ones: the columns' scales
    and weights, the calibration, or the tuning of an approximate index. Ids and column types are kept.

    \b
    Example:
      nearkin refit rent.nearkin
    """
    from nearkin.cli import model_files

    with model_files.changing(path) as model:
        model_files.refit(model)
    terminal.say(f"Fitted {path} again, on {terminal.counted(len(model.final.ids_))}.")


def info(path: ModelFile, json: Json = False) -> None:
    """Describe a model file: its rows, columns and settings.

    \b
    Example:
      nearkin info rent.nearkin --json
    """
    from nearkin.cli.model import Model
    from nearkin.cli.model_files import describe, facts_as_text
    from nearkin.cli.output import write_json, write_out

    facts = describe(Model.load(path)) | {"bytes": path.stat().st_size}
    if json:
        write_json(facts)
    else:
        write_out(facts_as_text(facts))


def compile(
    portable: Annotated[
        bool, Option("--portable", help="Also compile for every x86-64 processor with AVX2 or AVX-512.")
    ] = False,
) -> None:
    """Compile every method now, so that no later run waits.

    This is useful when building a container image.

    \b
    Example:
      nearkin compile --portable
    """
    from nearkin._compiled.cache import writable_folder
    from nearkin.warm_up.jobs import ALL_JOBS
    from nearkin.warm_up.processes import warm_up

    folder = writable_folder()
    if folder is None:
        raise ValueError("There is nowhere to keep compiled code. Set NUMBA_CACHE_DIR to a folder that you can write.")
    with terminal.progress("Compiling"):
        files = warm_up(ALL_JOBS, portable=portable)
    terminal.say(f"{len(files)} compiled functions are ready. New ones are kept in {folder}.")


# These check the words of an option before any table is read or any model fitted.


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ValueError(f"--level takes a share between 0 and 1, such as 0.9; got {level:g}.")


def _parse_quantiles(words: list[str]) -> tuple[float, ...]:
    shares = [literal(part.strip()) for word in words for part in word.split(",")]
    if not all(isinstance(share, float) and 0 < share < 1 for share in shares):
        raise ValueError(f"--quantiles takes numbers between 0 and 1, such as 0.1,0.5,0.9; got {','.join(words)!r}.")
    return tuple(dict.fromkeys(shares))


def _parse_threshold(word: str | None) -> tuple[str | None, float] | None:
    """The class, if one is named, and the probability."""
    if word is None:
        return None
    name, equals, number = word.rpartition("=")
    with contextlib.suppress(ValueError):
        if 0 <= float(number) <= 1:
            return name.strip() if equals else None, float(number)
    raise ValueError(f"--threshold takes a probability from 0 to 1, as P or CLASS=P; got {word!r}.")
