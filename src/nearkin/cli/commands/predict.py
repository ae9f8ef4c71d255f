from typing import Annotated

from typer import Option

from nearkin.cli.options import Destination, Level, MaybeTarget, New, Recipe, Same, Source, Where, literal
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
    from nearkin.cli.comparables import narrowing
    from nearkin.cli.output import check_destination, emit
    from nearkin.cli.prediction import Predictor
    from nearkin.cli.threshold import Threshold, parsed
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
