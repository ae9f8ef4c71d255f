from pathlib import Path
from typing import Annotated

from typer import Option

from nearkin.cli import terminal

_EVERY = 5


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
    import numpy as np
    import polars as pl

    from nearkin.cli.description import summary
    from nearkin.cli.examples import read_examples
    from nearkin.cli.options import Recipe
    from nearkin.cli.output import write_out
    from nearkin.cli.prediction import Predictor
    from nearkin.cli.training import train
    from nearkin.io.options import ReadOptions
    from nearkin.io.penguins import PENGUINS_CREDIT, PENGUINS_PATH
    from nearkin.io.reading import read_table
    from nearkin.io.values import Interpreter
    from nearkin.io.writing import write_table

    if output is not None:
        output.mkdir(parents=True, exist_ok=True)
    options = ReadOptions()
    birds = read_table(PENGUINS_PATH, options)
    is_new = pl.Series(np.arange(birds.cells.height) % _EVERY == 0)
    known, new = birds.filter(~is_new), birds.filter(is_new)
    write_out(f"Learning the species of {known.cells.height} penguins from their raw table, gaps and all.\n")

    model = train(read_examples(known, ["species"], Recipe(), options), Recipe())
    results = Predictor(model).results(new, Interpreter(options))
    right = (results["prediction"] == new.cells["species"]).sum()
    bird = new.slice(0, 1)
    cells = ", ".join(f"{name} {cell}" for name, cell in bird.cells.row(0, named=True).items() if name != "species")
    lines = [
        f"Accuracy on {len(results)} birds that it has not seen: {right / len(results):.1%} ({right} right).",
        *_weights(model.final.attribute_weights_),
        f"\nThe first of those birds: {cells}.",
        f"Its probability is {results['probability'][0]:.3f}, and these are the examples behind the answer:\n",
        summary(model.final.explain(model.inputs(bird, Interpreter(options)))),
        f"\n{PENGUINS_CREDIT}",
        "Now your own table: nearkin predict train.csv new.csv --target COLUMN\n",
    ]
    write_out("\n".join(lines))

    if output is not None:
        from nearkin.report.page import write_report

        write_table([known.cells], output / "penguins_train.csv")
        write_table([new.cells.drop("species")], output / "penguins_new.csv")
        model.save(output / "penguins.nearkin")
        examples = read_examples(birds, ["species"], Recipe(), options)
        with terminal.progress("Writing the report"):
            write_report(
                examples.features, examples.targets.to_series(), output / "report.html", source="Palmer penguins"
            )
        terminal.say(f"Wrote report.html, penguins.nearkin, penguins_train.csv and penguins_new.csv in {output}.")


def _weights(weights: dict[str, float]) -> list[str]:
    if len(set(weights.values())) == 1:
        return [f"Learned weights did no better than equal ones here, so all {len(weights)} columns count the same."]
    ranked = sorted(weights.items(), key=lambda item: -item[1])
    bars = (f"  {name:18} {weight:.2f} {'#' * round(24 * weight)}".rstrip() for name, weight in ranked)
    return ["\nHow much each column counts:", *bars]
