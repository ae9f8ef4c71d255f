"""The work of ``demo``: a first look at nearkin, on the penguins that come with it."""

import os
from pathlib import Path

import numpy as np

import nearkin
from nearkin._errors import InputError
from nearkin.cli import terminal
from nearkin.cli.options import Recipe
from nearkin.cli.output import listing, write_out
from nearkin.cli.prediction import Predictor, Queries, summary
from nearkin.cli.training import train
from nearkin.cli.training_data import read_examples
from nearkin.io.options import ReadOptions
from nearkin.io.penguins import PENGUINS_CREDIT, PENGUINS_PATH
from nearkin.io.reading import read_file
from nearkin.io.writing import write_table

_FILES = ("penguins_train.csv", "penguins_new.csv", "penguins.nearkin", "report.html")
_HOLD_OUT_EVERY = 5


def run_demo(folder: Path | None) -> None:
    """Print the demonstration and, given a folder, write its files there."""
    if folder is not None:
        # The user has not chosen these names, so a file that has one may well be the user's own.
        for name in _FILES:
            if os.path.lexists(folder / name):
                raise InputError(f"The demo would overwrite {folder / name}. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
    birds = read_file(PENGUINS_PATH, ReadOptions())
    is_new = np.arange(birds.rows) % _HOLD_OUT_EVERY == 0
    known, new = birds.take(~is_new), birds.take(is_new)
    write_out(f"Learning the species of {known.rows} penguins from their raw table, gaps and all.\n")

    model = train(read_examples(known, ["species"], Recipe()), Recipe())
    results = Predictor(Queries(model)).results(new)
    new_cells = listing(new).cells
    right = int((results["prediction"] == new_cells["species"]).sum())
    new_cells = new_cells.drop("species")
    first_bird = ", ".join(f"{name} {cell}" for name, cell in new_cells.row(0, named=True).items())
    lines = [
        f"Accuracy on {new.rows} birds that it has not seen: {right / new.rows:.1%} ({right} right).",
        *_weight_lines(model.final.attribute_weights_),
        f"\nThe first of those birds: {first_bird}.",
        f"Its probability is {results['probability'][0]:.3f}, and these are the examples behind the answer:\n",
        summary(model.final.explain(new.take(slice(1)))),
        f"\n{PENGUINS_CREDIT}",
        "Now your own table: nearkin predict train.csv new.csv --target COLUMN\n",
    ]
    write_out("\n".join(lines))

    if folder is not None:
        train_path, new_path, model_path, report_path = (folder / name for name in _FILES)
        write_table([listing(known)], train_path)
        write_table([new_cells], new_path)
        model.save(model_path)
        examples = read_examples(birds, ["species"], Recipe())
        with terminal.progress("Writing the report"):
            X = examples.features.to_frame()
            nearkin.write_report(X, examples.y, report_path, source="Palmer penguins", show_rows=True)
        terminal.say(f"Wrote {', '.join(_FILES)} in {folder}.")


def _weight_lines(weights: dict[str, float]) -> list[str]:
    if len(set(weights.values())) == 1:
        return [f"Learned weights did no better than equal ones here, so all {len(weights)} columns count the same."]
    lines = ["\nHow much each column counts:"]
    for name, weight in sorted(weights.items(), key=lambda item: -item[1]):
        bar = "#" * round(24 * weight)
        lines.append(f"  {name:18} {weight:.2f} {bar}".rstrip())
    return lines
