"""The work of ``predict`` and ``explain``: ask a model about a file's rows, and lay out its answers as columns."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import polars as pl
from sklearn.utils.validation import has_fit_parameter

import nearkin
from nearkin._arrays import BoolArray, FloatArray, IntArray
from nearkin._errors import InputError, listed, quoted, warn_caller
from nearkin.base.contract import IsConformal
from nearkin.base.targets import answering_in_numbers, codec_of
from nearkin.cli import terminal
from nearkin.cli.model import Model
from nearkin.cli.output import as_targets, frame_of, series_of, write_out, written_back
from nearkin.cli.training_data import read_amounts
from nearkin.data.table import Table, label_of, matching_columns
from nearkin.io.writing import Rows

# With many classes, fewer rows are predicted at once, so that there are at most this many probabilities.
_MAX_PROBABILITIES = 4_000_000
_WORDS_FOR_YES = {"1", "1.0", "true", "yes"}

_QUERIES_ON_A_TERMINAL = 5
_QUERIES_ON_A_PAGE = 100
_EXPLANATION_ROWS_AT_ONCE = 200_000
# An explanation has a row for each class that got no vote. With more classes than this, those would hide the voters.
_MAX_CLASSES_WITHOUT_VOTES = 10


class Threshold(NamedTuple):
    """Predict the class at ``position`` if it has at least this probability, and else the likeliest other class."""

    position: int
    probability: float

    @classmethod
    def of(cls, model: Model, name: str | None, probability: float) -> Self:
        """Without a class's name, the model must have two classes, and the threshold is for the positive one."""
        if not model.has_one_label:
            raise InputError("--threshold needs a model that predicts classes.")
        if name is not None:
            return cls(class_position(model, name, "--threshold"), probability)
        labels = [str(label) for label in model.final.classes_]
        if len(labels) != 2:
            raise InputError(f"With {len(labels)} classes, --threshold takes CLASS=P. They are {listed(labels)}.")
        position = _positive_class(model, labels)
        terminal.note(
            f"Predicting {quoted(labels[position])} where its probability is {probability:g} or more. "
            "--threshold CLASS=P names another class."
        )
        return cls(position, probability)

    def choose(self, probabilities: FloatArray) -> IntArray:
        """The position of each row's predicted class."""
        others = probabilities.copy()
        others[:, self.position] = -np.inf
        return np.where(probabilities[:, self.position] >= self.probability, self.position, others.argmax(axis=1))


def class_position(model: Model, name: str, flag: str) -> int:
    labels = [str(label) for label in model.final.classes_]
    matches = matching_columns(name, labels)
    if len(matches) != 1:
        raise InputError(f"{flag}: there is no class {quoted(name)}. The classes are {listed(labels)}.")
    return labels.index(matches[0])


def _positive_class(model: Model, labels: list[str]) -> int:
    """Of two classes, the one that means yes, or else the rarer, or else the second."""
    means_yes = [label.casefold() in _WORDS_FOR_YES for label in labels]
    if sum(means_yes) == 1:
        return means_yes.index(True)
    first, second = getattr(model.final, "class_count_", (0, 0))
    return 0 if first < second else 1


@dataclass(frozen=True)
class Queries:
    """How the rows of a file are put to a model."""

    model: Model
    # These are the arguments `where`, `same` and `within`, as far as they are given.
    conditions: dict[str, Any] = field(default_factory=dict)
    # This is the column that --exposure names. Otherwise the model's own is looked for.
    exposure: str | None = None
    threshold: Threshold | None = None

    def __post_init__(self) -> None:
        if self.exposure and not has_fit_parameter(self.model.final, "exposure"):
            raise InputError(f"A {self.model.name} takes no --exposure. That needs --method auto and a quantity.")

    def arguments(self, table: Table) -> dict[str, Any]:
        """The keyword arguments of a prediction for these rows."""
        name = self.exposure or self.model.roles.exposure
        if name is None:
            return self.conditions
        if self.exposure is None and not table.has(name):
            warn_caller(f"{table.name} has no column {name!r}, so each prediction is for an exposure of 1.")
            return self.conditions
        return self.conditions | {"exposure": read_amounts(table, name, "exposure")}


@dataclass(frozen=True)
class Predictor:
    """Gives the columns that ``predict`` writes. It can be pickled, so that workers can each take some of the files."""

    queries: Queries
    # None asks for the prediction alone.
    level: float | None = 0.9
    probabilities: bool = False
    quantiles: tuple[float, ...] = ()
    per_class: bool = False

    def __post_init__(self) -> None:
        if self.probabilities and not self.model.has_classes:
            raise InputError("--probabilities needs a model that predicts classes.")
        if self.quantiles and not hasattr(self.model.final, "predict_quantiles"):
            raise InputError("--quantiles needs a model that predicts numbers, by --method auto or knn.")
        if self.per_class and not (self.level and hasattr(self.model.final, "predict_set")):
            raise InputError(
                "--per-class needs the plausible classes, which --method auto and knn give without --bare."
            )

    @property
    def model(self) -> Model:
        return self.queries.model

    def annotate(self, table: Table) -> Rows:
        """The file's rows as they came, each followed by its results."""
        return written_back(table, self.results(table))

    def results(self, table: Table) -> pl.DataFrame:
        """The prediction and its uncertainty, for each row of the table."""
        if not table.rows:
            return pl.DataFrame(schema={"prediction": pl.String})
        classes = len(self.model.final.classes_) if self.model.has_one_label else 1
        step = max(1, _MAX_PROBABILITIES // classes)
        if table.rows <= step:
            return frame_of(self._columns(table))
        parts = (table.take(slice(at, at + step)) for at in range(0, table.rows, step))
        return pl.concat([frame_of(self._columns(part)) for part in parts], how="vertical_relaxed")

    def _columns(self, table: Table) -> dict[str, Any]:
        X = self.model.inputs(table)
        arguments = self.queries.arguments(table)
        with table.locating():
            columns = (
                self._class_columns(X, arguments) if self.model.has_one_label else self._number_columns(X, arguments)
            )
            if self.level is not None and hasattr(self.model.final, "familiarity"):
                columns["familiarity"] = self.model.final.familiarity(X, **self.queries.conditions)
        return columns

    def _number_columns(self, X: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        estimator = answering_in_numbers(self.model.final)
        if self.level is None or not hasattr(estimator, "predict_interval"):
            answers = {"prediction": estimator.predict(X, **arguments)}
        else:
            if isinstance(estimator, IsConformal):
                predictions, intervals = estimator._with_uncertainty(X, self.level, **arguments)
            else:
                predictions, intervals = estimator.predict(X), estimator.predict_interval(X, level=self.level)
            answers = {"prediction": predictions, "lower": intervals[..., 0], "upper": intervals[..., 1]}
        if self.quantiles:
            quantiles = estimator.predict_quantiles(X, self.quantiles, **arguments)
            answers |= {f"quantile_{share:g}": quantiles[..., at] for at, share in enumerate(self.quantiles)}
        form = codec_of(self.model.final).form
        columns: dict[str, Any] = {}
        for name, values in answers.items():
            columns |= {title: as_targets(each, form) for title, each in self.model.per_target(values, name).items()}
        return columns

    def _class_columns(self, X: Any, arguments: dict[str, Any]) -> dict[str, Any]:
        estimator, threshold = self.model.final, self.queries.threshold
        if self.level is not None and isinstance(estimator, IsConformal):
            options = arguments | {"per_class": self.per_class}
            probabilities, in_set = estimator._with_uncertainty(X, self.level, **options)
        else:
            probabilities, in_set = estimator.predict_proba(X, **arguments), None
        labels = series_of(estimator.classes_)
        rows = np.arange(len(probabilities))
        is_answered = ~np.isnan(probabilities[:, 0])
        chosen = probabilities.argmax(axis=1) if threshold is None else threshold.choose(probabilities)
        columns = {"prediction": labels.gather(chosen).scatter(rows[~is_answered], None)}
        if threshold is None and getattr(estimator, "outlier_label", None) is not None:
            # A radius classifier may give an outlier a label that is none of its classes.
            columns["prediction"] = estimator.predict(X)
        if self.level is not None:
            columns["probability"] = probabilities[rows, chosen]
        if in_set is not None:
            # The predicted class is always listed as plausible, even if a threshold chose an unlikely one.
            in_set[rows, chosen] |= is_answered
            columns["plausible"] = _sets_as_text(labels, probabilities, in_set)
        if self.probabilities:
            columns |= {f"probability_{label}": each for label, each in zip(labels, probabilities.T, strict=True)}
        return columns


def _sets_as_text(labels: pl.Series, probabilities: FloatArray, in_set: BoolArray) -> pl.Series:
    """Each row's set of labels as one text, likeliest first and with bars between them."""
    texts = pl.Series([str(label).lower() if isinstance(label, bool) else label_of(label) for label in labels])
    rows, classes = np.nonzero(in_set)
    members = pl.DataFrame({"row": rows, "probability": probabilities[rows, classes], "label": texts.gather(classes)})
    members = members.sort("row", "probability", descending=[False, True], maintain_order=True)
    sets = members.group_by("row").agg(pl.col("label").str.join("|"))
    every_row = pl.DataFrame({"row": np.arange(len(in_set))})
    return every_row.join(sets, "row", "left", maintain_order="left")["label"]


@dataclass(frozen=True)
class Explainer:
    """Gives the three forms of ``explain``: a summary, a table and a page."""

    queries: Queries
    batches: Iterable[Table]
    # This is the number of the only row to explain, if there is just one.
    only_row: int | None = None
    # The table lists the "neighbors", the "effects" or the "adjustments".
    view: str = "neighbors"
    # This names the class that the effects are about.
    class_name: str | None = None

    def __post_init__(self) -> None:
        model = self.queries.model
        model.require("explain", "explain its predictions")
        is_table_model = isinstance(model.final, nearkin.TableClassifier | nearkin.TableRegressor)
        if not is_table_model and (self.view != "neighbors" or self.class_name or self.queries.threshold):
            raise InputError("--effects, --adjustments, --of and --threshold need a model made with --method auto.")
        if self.view == "adjustments" and model.has_classes:
            raise InputError("--adjustments needs a model that predicts numbers. For classes, give --effects.")
        if self.class_name and not model.has_classes:
            raise InputError("--of needs a model that predicts classes.")
        if self.view == "effects" and self._class is None and len(getattr(model.final, "classes_", ())) > 2:
            raise InputError(f"--effects needs --of CLASS, which is one of {listed(model.final.classes_)}.")

    @property
    def _class(self) -> Any:
        """The class that ``--of`` names, or else that of the threshold, or else None."""
        model, threshold = self.queries.model, self.queries.threshold
        if self.class_name is not None:
            return model.final.classes_[class_position(model, self.class_name, "--of")]
        return None if threshold is None else model.final.classes_[threshold.position]

    def print_summary(self) -> None:
        for count, (number, query) in enumerate(self._parts(lambda: 1)):
            if count == _QUERIES_ON_A_TERMINAL:
                terminal.note("There are more rows. --row picks one, and -o writes them all.")
                return
            write_out(summary(self._explanation(query), number) + "\n\n")

    def write_page(self, path: Path, level: float) -> None:
        parts = self._parts(lambda: _QUERIES_ON_A_PAGE)
        _, table = next(parts)
        if next(parts, None) is not None:
            terminal.note(f"The page holds only the first {table.rows} rows. --row picks another.")
        roles = self.queries.model.roles
        if roles.id_column and table.has(roles.id_column):
            names = table[roles.id_column].as_written().values.tolist()
        else:
            names = [None] * table.rows
        names = [name or table.place(row) for row, name in enumerate(names)]
        target = ", ".join(roles.targets) or None
        self._explanation(table).to_html(path, target=target, names=names, level=level, of=self._class)

    def frames(self) -> Iterator[pl.DataFrame]:
        # A model that weighs all its rows lists thousands for each query, so each part sets the size of the next.
        part_size = 16
        for first, table in self._parts(lambda: part_size):  # noqa: B023 (The lambda is meant to see each new size.)
            explanation = self._explanation(table)
            entries = self._entries(explanation)
            queries = entries.drop_in_place("query")
            answers = frame_of(self.queries.model.per_target(explanation.predictions[queries.to_numpy()], "prediction"))
            entries = entries.rename({name: f"{name}_" for name in answers.columns if name in entries.columns})
            yield pl.concat([(queries + first).to_frame(), answers, entries], how="horizontal")
            rows_per_query = max(1, entries.height // table.rows)
            part_size = max(1, _EXPLANATION_ROWS_AT_ONCE // rows_per_query)

    def _entries(self, explanation: nearkin.Explanation) -> pl.DataFrame:
        model = self.queries.model
        if not isinstance(explanation, nearkin.TableExplanation):
            frame = explanation.to_frame()
        elif self.view == "effects":
            # The effects are named after the user's columns, one of which may itself be called "query".
            frame = explanation.effects(of=self._class).rename(columns={"query": "query_"})
            frame.insert(0, "query", np.arange(len(frame)))
        elif self.view == "adjustments":
            frame = explanation.adjustments()
        else:
            frame = explanation.to_frame(
                voters_only=len(getattr(model.final, "classes_", ())) > _MAX_CLASSES_WITHOUT_VOTES
            )
        entries = frame_of(dict(frame.items()))
        # The library numbers several targets, and the command line knows their names.
        titles = {
            f"{prefix}_{at}": f"{prefix}_{target}"
            for prefix in ("target", "adjusted", "amount")
            for at, target in enumerate(model.roles.targets)
        }
        return entries.rename({old: new for old, new in titles.items() if old in entries and new not in entries})

    def _explanation(self, table: Table) -> nearkin.Explanation:
        model, threshold = self.queries.model, self.queries.threshold
        X = model.inputs(table)
        with table.locating():
            explanation = model.final.explain(X, **self.queries.arguments(table))
        if threshold is None:
            return explanation
        return explanation.with_threshold(of=model.final.classes_[threshold.position], threshold=threshold.probability)

    def _parts(self, next_size: Callable[[], int]) -> Iterator[tuple[int, Table]]:
        """The rows to explain in parts, each with the number of its first row."""
        first = 0
        for batch in self.batches:
            if self.only_row is None:
                start = 0
                while start < batch.rows:
                    part = batch.take(slice(start, start + next_size()))
                    yield first + start, part
                    start += part.rows
            elif self.only_row < first + batch.rows:
                yield self.only_row, batch.take(np.array([self.only_row - first]))
                return
            first += batch.rows
        if not first:
            raise InputError(f"{batch.name} has a header but no rows.")
        if self.only_row is not None:
            raise InputError(
                f"--row {self.only_row} is past the end of {batch.name}, whose rows count from 0 to {first - 1}."
            )


def summary(explanation: nearkin.Explanation, first_query: int = 0) -> str:
    return explanation.to_text(first_query=first_query, full_view="nearkin explain -o FILE")
