from typing import Annotated

from typer import Option

from nearkin.cli.options import AnyTable, Destination, IdColumn, Ignored, Types
from nearkin.io.options import ReadOptions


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

    import nearkin
    from nearkin.cli import terminal
    from nearkin.cli.cleaning import Subject, as_words
    from nearkin.cli.output import check_destination, emit, frame_of
    from nearkin.cli.sheets import beside

    check_destination(destination, [path])
    subject = Subject.read(path, options, id_column, ignore, types)
    share = "auto" if contamination is None else contamination
    detector = nearkin.TableOutlierDetector(share, n_neighbors=k, column_types=subject.column_types)
    with terminal.progress(f"Scoring {terminal.counted(subject.table.rows)}"), subject.sheet.locating():
        labels = detector.fit_predict(subject.table)
        rows = np.argsort(detector.scores_, kind="stable")[:top] if top else np.arange(len(labels))
        found = detector.explain(subject.table.take(rows)).to_frame()
    for remark in detector.notes_:
        terminal.note(remark)
    results = {name: found[name] for name in ("score", "outlier", "column", "typical", "differs_most")}
    neighbors = [" ".join(map(str, subject.ids[each])) for each in found["neighbors"]]
    results |= {"typical": as_words(found["typical"]), "neighbors": neighbors}
    emit([beside(subject.sheet.cells[rows], frame_of(results))], destination)
    terminal.note(f"Found {terminal.counted(int((labels < 0).sum()), 'outlier')} in {terminal.counted(len(labels))}.")
