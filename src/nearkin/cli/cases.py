"""The command ``similar``, which queries a case base. Imports wait until it runs, so that ``--help`` is quick."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import nearkin
from nearkin._errors import InputError
from nearkin.cli.options import Destination, IdColumn, Ignored, Types, literal, pairs
from nearkin.io.options import ReadOptions

if TYPE_CHECKING:
    import polars as pl

    from nearkin.cli.conditions import Term
    from nearkin.data.table import Table
    from nearkin.io.writing import Rows

_THRESHOLDS = {">=": "at_least", "<=": "at_most"}


def similar(
    context: Context,
    path: Annotated[Path, Argument(metavar="TABLE", help="A table of cases, or a saved CaseBase.")],
    like: Annotated[
        list[str], Option(metavar="COL=VALUE...", help="What to look for. COL>=VALUE and COL<=VALUE set a threshold.")
    ],
    destination: Destination,
    options: ReadOptions,
    k: Annotated[int, Option("-k", min=1, metavar="N", help="How many rows to list.")] = 5,
    where: Annotated[
        list[str] | None, Option(metavar="COL=VALUE", help="A condition that rows must meet; also >= and <=.")
    ] = None,
    weight: Annotated[list[str] | None, Option(metavar="COL=NUMBER", help="A column's weight; others weigh 1.")] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """List the rows most like a partial description.

    Writes id and similarity, from 0 to 1, then the table's columns.

    \b
    Example:
      nearkin similar cars.csv --like Type=Small Price=12 'MPG.city>=30' -k 3
    """
    from nearkin.cli.conditions import terms
    from nearkin.cli.model import is_model_file
    from nearkin.cli.output import check_destination, emit, frame_of
    from nearkin.cli.training_data import named_columns, row_ids
    from nearkin.io.reading import read_file

    check_destination(destination, [path])
    wanted, conditions = terms("--like", [*like, *context.args]), terms("--where", where)
    if is_model_file(path):
        cases = nearkin.load(path)
        if not isinstance(cases, nearkin.CaseBase):
            raise InputError(f"{path} holds a {type(cases).__name__}. similar takes a table or a saved CaseBase.")
        if weight or id_column or ignore or types or any(term.sign != "=" for term in wanted):
            raise InputError(f"{path} has its own ids, types, weights and similarities; only a table takes them here.")
        emit([frame_of(_retrieve(cases, wanted, conditions, k))], destination)
        return

    table = read_file(path, options)
    ids = row_ids(table, id_column)
    wanted = [term._replace(column=table.find(term.column)) for term in wanted]
    conditions = [term._replace(column=table.find(term.column)) for term in conditions]
    asked, ignored = {term.column for term in wanted + conditions}, named_columns(table, ignore or ())
    if both := asked.intersection(ignored):
        raise InputError(f"Column {min(both)!r} is both asked about and left out by --ignore.")
    cases = _case_base(table, asked, wanted, pairs("--weight", weight), pairs("--type", types))
    found = _retrieve(cases, wanted, conditions, k)
    results = frame_of({"id": ids[found["id"]], "similarity": found["similarity"]})
    emit([rows_after(results, table.take(found["id"]), id_column, prefix="case_", without=ignored)], destination)


def rows_after(
    results: "pl.DataFrame", table: "Table", id_column: str | None, *, prefix: str, without: Collection[str] = ()
) -> "Rows":
    """Results that have an ``id``, followed by the table's rows as they were written.

    A script may rely on the results' names, so it is the table's column that gets the ``prefix`` if two names clash.
    """
    from nearkin.cli.output import listing
    from nearkin.io.writing import Rows

    cells = listing(table).cells
    left_out = {*without, "id"} if id_column and table.find(id_column) == "id" else set(without)
    for column in cells:
        if column.name not in left_out:
            name = column.name
            while name in results.columns or (name != column.name and name in cells.columns):
                name = prefix + name
            results = results.hstack([column.alias(name)])
    return Rows(results, table.source, table.positions)


def _case_base(
    table: "Table", asked: Collection[str], wanted: "list[Term]", weights: dict[str, str], types: dict[str, str]
) -> "nearkin.CaseBase":
    """Only the columns that are asked about are read, so the others need not make sense."""
    from nearkin.cli.training_data import feature_columns

    features, column_types = feature_columns(table, (), types, without=table.columns.keys() - asked)
    declared = {table.find(name) for name in types}
    return nearkin.CaseBase(
        features,
        weights={table.find(name): literal(word) for name, word in weights.items() if table.find(name) in asked},
        similarities={term.column: _THRESHOLDS[term.sign] for term in wanted if term.sign != "="},
        column_types={name: kind for name, kind in column_types.items() if name in declared},
    )


def _retrieve(cases: "nearkin.CaseBase", wanted: "list[Term]", conditions: "list[Term]", k: int) -> dict[str, Any]:
    """The columns of the best cases. The values stay text, since the case base reads each as its column is spelled."""
    import narwhals as nw

    from nearkin.cli.conditions import column_among, read_where

    columns = cases.attribute_weights_
    query = {column_among(term.column, columns): term.value for term in wanted}
    found = cases.retrieve(query, k, read_where(conditions, columns))
    return {column.name: column.to_numpy() for column in nw.from_native(found).iter_columns()}
