"""What the sections of a report draw on."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from nearkin._arrays import AnyArray, Data
from nearkin.diagnostics import Evaluation
from nearkin.diagnostics._evaluate import innermost
from nearkin.diagnostics._problem import Problem
from nearkin.diagnostics._trial import merits_of
from nearkin.tables.columns.table import Table, read_table

_MOST_SHUFFLED_COLUMNS = 12
_SHUFFLED_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Study:
    """A problem, the caller's estimator if any, its evaluation, and the name by which the reader knows each row."""

    problem: Problem
    estimator: Any
    evaluation: Evaluation
    row_names: AnyArray
    random_state: Any

    @functools.cached_property
    def table(self) -> Table:
        return read_table(self.problem.X)

    @functools.cached_property
    def weigher(self) -> Any:
        """The part of the model that has attribute weights, or None."""
        model = getattr(self.evaluation.models[0], "best_estimator_", self.evaluation.models[0])
        parts = [step for _, step in getattr(model, "steps", [])] or [model]
        return next((part for part in parts if hasattr(part, "attribute_weights_")), None)

    @functools.cached_property
    def predictor(self) -> Any:
        return innermost(self.evaluation.models[0], self.rows(self.evaluation.rows[:1]))[0]

    @functools.cached_property
    def losses(self) -> dict[str, float]:
        """How far the held-out score falls when each of the heaviest columns is shuffled, the furthest first."""
        weights = dict.fromkeys(self.table.columns, 1.0) if self.weigher is None else self.weigher.attribute_weights_
        names = [name for name in sorted(weights, key=lambda name: -weights[name]) if weights[name] > 0]
        rng, result = np.random.default_rng(self.random_state), self.evaluation
        held = [np.resize(rng.permutation(test), _SHUFFLED_ROWS // result.n_folds + 1) for _, test in result.folds]
        actual = self.problem.y[np.concatenate(held)]

        def score(shuffled: str | None) -> float:
            predicted = []
            for model, rows in zip(result.models, held, strict=True):
                columns = self.table.columns.items()
                frame = pd.DataFrame(
                    {name: each.values[rng.permutation(rows) if name == shuffled else rows] for name, each in columns}
                )
                predicted.append(model.predict(frame if hasattr(model, "feature_names_in_") else frame.to_numpy()))
            return float(np.nanmean(merits_of(self.problem, actual, np.concatenate(predicted))))

        whole = score(None)
        falls = {name: whole - score(name) for name in names[:_MOST_SHUFFLED_COLUMNS]}
        return dict(sorted(falls.items(), key=lambda pair: -pair[1]))

    def rows(self, positions: Any) -> Data:
        """Some rows, in the form that the model takes."""
        return self.problem.take(np.asarray(positions)).X

    def cells(self, row: int, names: list[str]) -> list[Any]:
        return [self.table[name].cell(row) for name in names]

    def shown_columns(self, count: int = 4) -> list[str]:
        """The columns by which a row is best recognised."""
        return list(self.losses)[:count]
