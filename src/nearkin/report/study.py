"""What the sections of a report draw on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data, FloatArray, IntArray
from nearkin.data.table import Table, to_table
from nearkin.diagnostics import Evaluation
from nearkin.diagnostics._evaluate import innermost, probabilities_of
from nearkin.diagnostics._problem import Problem, Seed
from nearkin.diagnostics._trial import merits, surprises

_MOST_SHUFFLED_COLUMNS = 12
_SHUFFLED_ROWS = 1000


@dataclass(frozen=True, eq=False)
class Study:
    """A problem, the caller's estimator if any, its evaluation, and the name by which the reader knows each row."""

    problem: Problem
    estimator: BaseEstimator | None
    evaluation: Evaluation
    row_names: AnyArray
    random_state: Seed

    @functools.cached_property
    def table(self) -> Table:
        return to_table(self.problem.X)

    @functools.cached_property
    def weigher(self) -> BaseEstimator | None:
        """The part of the model that has attribute weights, or None."""
        model = getattr(self.evaluation.models[0], "best_estimator_", self.evaluation.models[0])
        parts = [step for _, step in getattr(model, "steps", [])] or [model]
        return next((part for part in parts if hasattr(part, "attribute_weights_")), None)

    @functools.cached_property
    def predictor(self) -> BaseEstimator:
        return innermost(self.evaluation.models[0], self.rows(self.evaluation.rows[:1]))[0]

    @functools.cached_property
    def losses(self) -> dict[str, float]:
        """How much worse ``judged_by`` gets when each of the heaviest columns is shuffled, the most first."""
        weights = dict.fromkeys(self.table.columns, 1.0) if self.weigher is None else self.weigher.attribute_weights_
        names = [name for name in sorted(weights, key=lambda name: -weights[name]) if weights[name] > 0]
        rng, result = np.random.default_rng(self.random_state), self.evaluation
        shuffled, by_loss = [None, *names[:_MOST_SHUFFLED_COLUMNS]], result.judged_by == "log loss"
        # Where log loss is the measure, rare classes decide it, so each class is drawn as often.
        chances = 1 / np.bincount(self.problem.codes)[self.problem.codes] if by_loss else np.ones(len(self.problem))
        held, answers = [], []
        for model, (_, test) in zip(result.models, result.folds, strict=True):
            held.append(rows := _drawn(rng.permutation(test), chances, _SHUFFLED_ROWS // result.n_folds + 1))
            others = np.resize(rng.permutation(test), len(rows))  # Their cells stand in for the shuffled column's.
            frame = pd.DataFrame(
                {
                    name: column.values[np.concatenate([others if name == each else rows for each in shuffled])]
                    for name, column in self.table.columns.items()
                }
            )
            asked = frame if hasattr(model, "feature_names_in_") else frame.to_numpy()
            answer = probabilities_of(model, asked, self.problem.classes) if by_loss else model.predict(asked)
            answers.append(np.split(np.asarray(answer), len(shuffled)))
        judged, scores = self.problem.take(np.concatenate(held)), []
        judged = replace(judged, weights=(1 if judged.weights is None else judged.weights) / chances[judged.rows])
        for answer in map(np.concatenate, zip(*answers, strict=True)):
            by_row = -surprises(answer, self.problem.codes[judged.rows]) if by_loss else merits(judged, answer)
            scores.append(judged.mean(np.nan_to_num(by_row)))
        falls = {str(name): scores[0] - score for name, score in zip(shuffled[1:], scores[1:], strict=True)}
        return dict(sorted(falls.items(), key=lambda pair: -pair[1]))

    def rows(self, positions: Sequence[int] | IntArray) -> Data:
        """Some rows, in the form that the model takes."""
        return self.problem.take(np.asarray(positions)).X

    def cells(self, row: int, names: list[str]) -> list[object]:
        return [self.table[name].cell(row) for name in names]

    def shown_columns(self, count: int = 4) -> list[str]:
        """The columns by which a row is best recognised."""
        return list(self.losses)[:count]


def _drawn(rows: IntArray, chances: FloatArray, count: int) -> IntArray:
    """So many of the rows, each as nearly in proportion to its chance as can be."""
    ends = np.cumsum(chances[rows])
    return rows[np.searchsorted(ends, (np.arange(count) + 0.5) / count * ends[-1])]
