from typing import Annotated

from typer import Option

from nearkin.cli.options import Destination, Level, MaybeTarget, New, Recipe, Source
from nearkin.files.options import ReadOptions


def predict(
    source: Source,
    new: New,
    destination: Destination,
    recipe: Recipe,
    options: ReadOptions,
    target: MaybeTarget = None,
    level: Level = 0.9,
    probabilities: Annotated[bool, Option("--probabilities", help="Add every class's probability.")] = False,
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
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.prediction import Predictor
    from nearkin.cli.training import model_from
    from nearkin.estimators.base.validation import check_level
    from nearkin.files.reading import opened_batches
    from nearkin.files.values import Interpreter

    check_level(level)

    def trained() -> Predictor:
        return Predictor(model_from(source, target, recipe, options), None if bare else level, probabilities)

    if scheduler is not None or new.is_dir():
        from nearkin.cli.cluster import predict_folder

        predict_folder(trained, source, new, destination, options, scheduler)
        return
    check_destination(destination, [source, new])
    batches, interpreter, predictor = opened_batches(new, options), Interpreter(options), trained()
    emit((predictor.annotate(batch, interpreter) for batch in batches), destination, "Predicting")
