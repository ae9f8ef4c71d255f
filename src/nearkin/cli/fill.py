from pathlib import Path
from typing import Annotated

from typer import Option

from nearkin.cli.options import AnyTable, Destination, IdColumn, Ignored, Types
from nearkin.io.options import ReadOptions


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

    Writes the table, with every other cell as it was. The columns of --id and --ignore keep their gaps.

    \b
    Example:
      nearkin fill survey.csv -o filled.csv --donors donors.csv
    """
    import nearkin
    from nearkin.cli import terminal
    from nearkin.cli.cleaning import Subject, as_words
    from nearkin.cli.output import check_destination, emit, frame_of
    from nearkin.io.writing import check_ending

    check_destination(destination, [path], donors)
    if donors:
        check_ending(donors)
    subject = Subject.read(path, options, id_column, ignore, types)
    imputer = nearkin.TableImputer(k or "auto", column_types=subject.column_types)
    with terminal.progress(f"Filling {terminal.counted(subject.table.rows)}"), subject.sheet.locating():
        patches = imputer.fit(subject.table)._patches(subject.table)
    if donors:
        found = imputer.explain(subject.table).to_frame()
        named = {name: subject.ids[found[name]] for name in ("query", "id")}
        worded = {name: as_words(found[name]) for name in ("fill", "value")}
        emit([frame_of({**found, **named, **worded})], Destination(donors, verbatim=destination.verbatim))
    emit([subject.with_patches(patches)], destination)
    cells = terminal.counted(sum(len(patch.rows) for patch in patches), "cell")
    terminal.note(f"Filled {cells} in {terminal.counted(len(patches), 'column')}.")
