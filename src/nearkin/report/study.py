"""What the sections of a report draw on."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data, IntArray
from nearkin.diagnostics import Evaluation
from nearkin.diagnostics._evaluate import innermost, probabilities_of
from nearkin.diagnostics._problem import Problem, Seed
from nearkin.diagnostics._trial import merits, surprises
from nearkin.tables.columns.table import Table, read_table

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
        return read_table(self.problem.X)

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
        held = [np.resize(rng.permutation(test), _SHUFFLED_ROWS // result.n_folds + 1) for _, test in result.folds]
        shuffled, by_loss = [None, *names[:_MOST_SHUFFLED_COLUMNS]], result.judged_by == "log loss"
        answers = []
        for model, rows in zip(result.models, held, strict=True):
            orders = {name: [rng.permutation(rows) if name == it else rows for it in shuffled] for name in weights}
            columns = self.table.columns.items()
            same = [rows] * len(shuffled)
            frame = pd.DataFrame({name: each.values[np.concatenate(orders.get(name, same))] for name, each in columns})
            asked = frame if hasattr(model, "feature_names_in_") else frame.to_numpy()
            answer = probabilities_of(model, asked, self.problem.classes) if by_loss else model.predict(asked)
            answers.append(np.split(np.asarray(answer), len(shuffled)))
        judged, scores = self.problem.take(np.concatenate(held)), []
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
