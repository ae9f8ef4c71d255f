from dataclasses import replace
from typing import TYPE_CHECKING, Any

from nearkin.cli.options import AnyTable, Group, IdColumn, Json, MaybeTarget, ModelFile, RowWeight
from nearkin.io.options import ReadOptions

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
