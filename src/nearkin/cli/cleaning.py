"""The commands that clean a table: ``fill``, ``outliers``, ``duplicates`` and ``match``.

A function's docstring is its command's help. Imports wait until a command runs, so that ``--help`` is quick.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import nearkin
from nearkin.cli import terminal
from nearkin.cli.options import AnyTable, Destination, IdColumn, Ignored, Types, pairs
from nearkin.io.options import ReadOptions

if TYPE_CHECKING:
    from nearkin.data.table import Table

_Threshold = Annotated[float, Option(metavar="P", help="The least probability at which two rows are taken as one.")]


def fill(
    path: AnyTable,
    destination: Destination,
    options: ReadOptions,
    k: Annotated[int | None, Option("-k", min=1, metavar="N", help="Donors per cell.  [default: tuned]")] = None,
    donors: Annotated[Path | None, Option(metavar="FILE", help="Also write each filled cell's donors.")] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """Fill a table's missing cells from the rows most like each.

    Writes the table, with every other cell as it was. Names, contact details and ids keep their gaps, unless --type
    makes them a category. So do the columns of --ignore.

    \b
    Example:
      nearkin fill survey.csv -o filled.csv --donors donors.csv
    """
    from nearkin.cli.output import check_destination, emit, frame_of, written_back
    from nearkin.cli.training_data import row_ids
    from nearkin.io.reading import read_file
    from nearkin.io.writing import check_ending

    check_destination(destination, [path], donors)
    if donors:
        check_ending(donors)
    table = read_file(path, options)
    ids = row_ids(table, id_column)
    imputer = nearkin.TableImputer(k or "auto", column_types=_column_types(table, id_column, ignore, types))
    with terminal.progress(f"Filling {terminal.counted(table.rows)}"):
        cells = imputer.fit_transform(table)
    if donors:
        found = imputer.explain(table).to_frame()
        named = {name: ids[found[name]] for name in ("query", "id")}
        worded = {name: _as_words(found[name]) for name in ("fill", "value")}
        emit([frame_of({**found, **named, **worded})], Destination(donors, verbatim=destination.verbatim))
    emit([written_back(table, cells=cells)], destination)

    changes = [new.ne_missing(old).sum() for new, old in zip(cells, written_back(table).cells, strict=True)]
    changed_columns = sum(count > 0 for count in changes)
    terminal.note(f"Filled {terminal.counted(sum(changes), 'cell')} in {terminal.counted(changed_columns, 'column')}.")


def outliers(
    path: AnyTable,
    destination: Destination,
    options: ReadOptions,
    top: Annotated[int | None, Option(min=1, metavar="N", help="Write only the N oddest rows, oddest first.")] = None,
    contamination: Annotated[
        float | None, Option(metavar="SHARE", help="The share of rows to call outliers.  [default: by their score]")
    ] = None,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="The neighbours that a row is compared with.")] = 20,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """Score how odd each row is, and say why.

    Writes the table's columns, then score (about -1 is ordinary, and lower is odder), outlier, the column that differs
    most, its typical value among the neighbours, differs_most, and the nearest neighbors.

    \b
    Example:
      nearkin outliers loans.csv --top 10
    """
    import numpy as np

    from nearkin.cli.output import check_destination, emit, frame_of, listing, written_back
    from nearkin.cli.training_data import row_ids
    from nearkin.io.reading import read_file

    check_destination(destination, [path])
    table = read_file(path, options)
    ids = row_ids(table, id_column)
    detector = nearkin.TableOutlierDetector(
        "auto" if contamination is None else contamination,
        n_neighbors=k,
        column_types=_column_types(table, id_column, ignore, types),
    )
    with terminal.progress(f"Scoring {terminal.counted(table.rows)}"):
        outlier_count = int((detector.fit_predict(table) < 0).sum())
        shown = table.take(np.argsort(detector.scores_, kind="stable")[:top]) if top else table
        found = detector.explain(shown).to_frame()
    results = frame_of(
        {
            **found[["score", "outlier", "column"]],
            "typical": _as_words(found["typical"]),
            "differs_most": found["differs_most"],
            "neighbors": [" ".join(map(str, ids[rows])) for rows in found["neighbors"]],
        }
    )
    emit([listing(shown, after=results) if top else written_back(table, results)], destination)
    terminal.note(f"Found {terminal.counted(outlier_count, 'outlier')} in {terminal.counted(table.rows)}.")


def duplicates(
    path: AnyTable,
    destination: Destination,
    options: ReadOptions,
    threshold: _Threshold = 0.5,
    max_differences: Annotated[
        int | None, Option(min=0, metavar="N", help="The most cells in which copies may differ; 0 for exact copies.")
    ] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """List the rows that describe the same thing, despite typos and gaps.

    Writes group, id, the probability that the row is a copy, and how it differs from the first of its group. The
    table's columns follow.

    \b
    Example:
      nearkin duplicates customers.csv --ignore entered_at
    """
    from nearkin.cli.cases import rows_after
    from nearkin.cli.output import check_destination, emit, frame_of
    from nearkin.cli.training_data import row_ids
    from nearkin.io.reading import read_file

    check_destination(destination, [path])
    table = read_file(path, options)
    ids = row_ids(table, id_column)
    column_types = _column_types(table, id_column, ignore, types)
    with terminal.progress(f"Comparing {terminal.counted(table.rows)}"):
        found = nearkin.near_duplicates(
            table, column_types=column_types, threshold=threshold, max_differences=max_differences
        )
    rows = found["id"].to_numpy()
    results = frame_of({**found, "id": ids[rows]})
    emit([rows_after(results, table.take(rows), id_column, prefix="row_")], destination)
    terminal.note(f"Found {terminal.counted(found['group'].nunique(), 'group')}, with {terminal.counted(len(rows))}.")


def match(
    left_path: Annotated[Path, Argument(metavar="LEFT", help="A table.")],
    right_path: Annotated[Path, Argument(metavar="RIGHT", help="A table that has some columns of the same names.")],
    destination: Destination,
    options: ReadOptions,
    threshold: _Threshold = 0.5,
    many: Annotated[bool, Option("--many", help="Let a row have several matches.")] = False,
    id_column: IdColumn = None,
    right_id: Annotated[
        str | None, Option(metavar="COL", help="The column that names the rows of RIGHT, if not that of --id.")
    ] = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """Pair the rows of two tables that describe the same thing.

    Compares the columns that have the same name in both. Writes the left and right ids, the probability, and how the
    rows differ. The columns of both tables follow, as left_COL and right_COL.

    \b
    Example:
      nearkin match customers.csv subscribers.xlsx --id customer --right-id member -o pairs.csv
    """
    from nearkin.cli.output import check_destination, emit, frame_of, listing
    from nearkin.cli.training_data import row_ids
    from nearkin.io.reading import read_file

    check_destination(destination, [left_path, right_path])
    left, right = read_file(left_path, options), read_file(right_path, options)
    right_id = right_id or id_column
    left_ids, right_ids = row_ids(left, id_column), row_ids(right, right_id)
    with terminal.progress(f"Comparing {terminal.counted(left.rows + right.rows)}"):
        found = nearkin.match_rows(
            left,
            right.drop([right_id]) if right_id else right,
            one_to_one=not many,
            threshold=threshold,
            column_types=_column_types(left, id_column, ignore, types),
        )
    left_rows, right_rows = found["left"].to_numpy(), found["right"].to_numpy()
    results = frame_of({**found, "left": left_ids[left_rows], "right": right_ids[right_rows]})
    for prefix, rows in (("left_", left.take(left_rows)), ("right_", right.take(right_rows))):
        results = results.hstack([column.alias(prefix + column.name) for column in listing(rows).cells])
    emit([results], destination)
    terminal.note(
        f"Matched {len(set(left_rows)):,} of {terminal.counted(left.rows)} in {left.name} "
        f"with {len(set(right_rows)):,} of {right.rows:,} in {right.name}."
    )


def _column_types(
    table: "Table", id_column: str | None, ignore: list[str] | None, types: list[str] | None
) -> dict[str, Any]:
    """The ``column_types`` for ``--id``, ``--ignore`` and ``--type``. A table without rows is refused here too."""
    from nearkin._errors import InputError
    from nearkin.cli.training_data import feature_columns, named_columns

    if not table.rows:
        raise InputError(f"{table.name} has a header but no rows.")
    words = pairs("--type", types)
    declared = feature_columns(table.select(words), (), words)[1] if words else {}
    left_out = named_columns(table, ignore or ()) + ([table.find(id_column)] if id_column else [])
    if set(left_out) == set(table.columns):
        raise InputError(f"{table.name} has no column left to compare rows by.")
    return declared | dict.fromkeys(left_out, "ignore")


def _as_words(cells: Any) -> list[str | None]:
    """Cells of several columns have no type in common, so they are written as text."""
    from nearkin.cleaning.rows import cell_words

    return [None if is_missing else cell_words(cell) for cell, is_missing in zip(cells, cells.isna(), strict=True)]
