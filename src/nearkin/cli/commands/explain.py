import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Option

from nearkin.cli import terminal
from nearkin.cli.options import Destination, MaybeTarget, New, Recipe, Same, Source, Where
from nearkin.io.options import ReadOptions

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
    from nearkin.cli.comparables import narrowing
    from nearkin.cli.description import summary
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
