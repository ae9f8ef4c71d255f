"""What the sections of a report draw on, and what they are made of."""

import base64
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import matplotlib.style
import narwhals as nw
import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, FloatArray, IntArray
from nearkin.data.table import Table, to_table
from nearkin.diagnostics import Evaluation
from nearkin.diagnostics._problem import Problem, Seed
from nearkin.diagnostics._trials import Trial, final_step, losses_in
from nearkin.pages.html import Grid

_MOST_SHUFFLED_COLUMNS = 12
# Each column is shuffled among about this many held-out rows.
_SHUFFLED_ROWS = 1000
# If there are fewer held-out rows than that, each is used up to this many times.
_MOST_DRAWS_PER_ROW = 3
_FIGURE_WIDTH = 4.8
# Text stays text, so that the reader's fonts supply any script. The fixed salt makes the markup repeatable.
_DRAWING: Any = {"svg.fonttype": "none", "svg.hashsalt": "nearkin", "font.family": ["DejaVu Sans", "sans-serif"]}


@dataclass(frozen=True, eq=False)
class Study:
    """A problem with its evaluation, and what the caller has asked the report to show."""

    problem: Problem
    estimator: BaseEstimator | None
    evaluation: Evaluation
    row_names: AnyArray
    show_rows: bool
    random_state: Seed

    @functools.cached_property
    def table(self) -> Table:
        return to_table(self.problem.X)

    @functools.cached_property
    def plain_problem(self) -> Problem:
        """The problem for the diagnostics that bring models of their own."""
        return self.problem.for_baselines()

    @property
    def predictor(self) -> BaseEstimator:
        """The last step of the first fold's model."""
        return final_step(self.evaluation.models[0])

    @functools.cached_property
    def table_reader(self) -> BaseEstimator | None:
        """The table model or the encoder in the first fold's model, which knows the columns' types and weights."""
        model = getattr(self.evaluation.models[0], "best_estimator_", self.evaluation.models[0])
        parts = [step for _, step in model.steps] if hasattr(model, "steps") else [model]
        return next((part for part in parts if hasattr(part, "attribute_weights_")), None)

    @functools.cached_property
    def used_columns(self) -> list[str]:
        """The columns that the model may go by, the heaviest first."""
        if self.table_reader is None:
            return list(self.table.columns)
        weights = self.table_reader.attribute_weights_
        return sorted(
            (name for name in self.table.columns if weights.get(name, 0) > 0), key=lambda name: -weights[name]
        )

    @functools.cached_property
    def importances(self) -> dict[str, float]:
        """Permutation importance: how much worse ``judged_by`` gets when a column is shuffled. The largest is first."""
        result, rng = self.evaluation, np.random.default_rng(self.random_state)
        # Rare classes decide the log loss, so all classes are drawn equally often. Each drawn row is then weighted by
        # the inverse of its chance, which keeps the mean loss unbiased.
        chances = np.ones(len(self.problem))
        if self.problem.is_imbalanced:
            chances = 1 / np.bincount(self.problem.codes)[self.problem.codes]
        # To shuffle a column, each drawn row gets the cell of a random donor row from the same fold.
        drawn, donors = [], []
        for _, test in result.folds:
            count = min(_SHUFFLED_ROWS // result.n_folds + 1, _MOST_DRAWS_PER_ROW * len(test))
            drawn.append(self.problem.take(_systematic_sample(rng.permutation(test), chances, count)))
            donors.append(self.problem.take(np.resize(rng.permutation(test), count)))
        held = self.problem.take(np.concatenate([part.rows for part in drawn]))
        held = replace(held, weights=(1 if held.weights is None else held.weights) / chances[held.rows])

        def loss(parts: list[Problem]) -> float:
            trials = [Trial(model, part, self.problem) for model, part in zip(result.models, parts, strict=True)]
            return held.mean(losses_in(result.judged_by, trials, held, self.problem.classes))

        unshuffled, increases = loss(drawn), {}
        for name in self.used_columns[:_MOST_SHUFFLED_COLUMNS]:
            shuffled = [_with_column_of(donor, part, name) for donor, part in zip(donors, drawn, strict=True)]
            increases[name] = loss(shuffled) - unshuffled
        return dict(sorted(increases.items(), key=lambda pair: -pair[1]))

    def main_columns(self, count: int) -> list[str]:
        return list(self.importances)[:count]

    def cells(self, row: int, names: list[str]) -> list[object]:
        return [self.table[name].cell(row) for name in names]


def _systematic_sample(rows: IntArray, chances: FloatArray, count: int) -> IntArray:
    """Draw each row in proportion to its chance, by taking even steps through the cumulative chances."""
    ends = np.cumsum(chances[rows])
    return rows[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]


def _with_column_of(donor: Problem, part: Problem, name: str) -> Problem:
    """The part, with the donor's cells in one column. X keeps its type, since the model was fitted on that type."""
    if isinstance(part.X, np.ndarray):
        X, position = part.X.copy(), int(name.removeprefix("x"))
        X[:, position] = donor.X[:, position]
        return replace(part, X=X)
    frame, other = nw.from_native(part.X, eager_only=True), nw.from_native(donor.X, eager_only=True)
    labels = {str(label): label for label in frame.columns}
    # A field of a column of records is called outer.inner, and can be shuffled only with its whole column.
    label = labels[name] if name in labels else name.partition(".")[0]
    return replace(part, X=frame.with_columns(other.get_column(label)).to_native())


@dataclass(frozen=True)
class Picture:
    source: str
    description: str


@dataclass(frozen=True)
class Section:
    """A titled part of the report. All its text is plain, and the template escapes it."""

    title: str
    paragraphs: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    grid: Grid | None = None
    notes: Sequence[str] = ()
    parts: Sequence["Section"] = ()


def picture(
    description: str, plot: Callable[..., object], *arguments: object, height: float = 3.5, **options: object
) -> Picture:
    """A plot as an SVG image in a data URL. Nothing in an image can run, or reach the rest of the page."""
    with matplotlib.style.context(["default", _DRAWING]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure, drawn = Figure((_FIGURE_WIDTH, height), layout="constrained"), io.BytesIO()
        plot(*arguments, ax=figure.add_subplot(), **options)
        # The figure is laid out here, because savefig would draw all of it a second time to do that.
        ConstrainedLayoutEngine().execute(figure)
        figure.set_layout_engine(None)
        edges = figure.get_tightbbox().padded(0.1)
        figure.savefig(drawn, format="svg", dpi=150, metadata={"Date": None, "Creator": None}, bbox_inches=edges)
    return Picture(f"data:image/svg+xml;base64,{base64.b64encode(drawn.getvalue()).decode()}", description)
