from typing import Annotated

from typer import Option

from nearkin.cli.options import AnyTable, Destination, IdColumn, Ignored, Types
from nearkin.io.options import ReadOptions


def duplicates(
    path: AnyTable,
    destination: Destination,
    options: ReadOptions,
    max_differences: Annotated[
        int | None, Option(min=0, metavar="N", help="The most cells in which copies may differ; 0 for exact copies.")
    ] = None,
    id_column: IdColumn = None,
    ignore: Ignored = None,
    types: Types = None,
) -> None:
    """List the rows that are copies but for a typo, a rounding or a gap.

    Writes group, id and how the row differs from the first of its group, then the table's columns.

    \b
    Example:
      nearkin duplicates customers.csv --ignore entered_at
    """
    import nearkin
    from nearkin.cli import terminal
    from nearkin.cli.cleaning import Subject
    from nearkin.cli.output import check_destination, emit, frame_of

    check_destination(destination, [path])
    subject = Subject.read(path, options, id_column, ignore, types)
    with terminal.progress(f"Comparing {terminal.counted(subject.table.rows)}"), subject.sheet.locating():
        found = nearkin.near_duplicates(
            subject.table, column_types=subject.column_types, max_differences=max_differences
        )
    rows = found["id"].to_numpy()
    cells = subject.sheet.cells[rows]
    cells = cells.drop("id") if id_column and subject.sheet.find(id_column) == "id" else cells
    cells = cells.rename({name: f"row_{name}" for name in found.columns if name in cells.columns})
    emit([frame_of({**found, "id": subject.ids[rows]}).hstack(cells)], destination)
    terminal.note(f"Found {terminal.counted(found['group'].nunique(), 'group')}, with {terminal.counted(len(rows))}.")
