"""The report's sections on how well the model predicts held-out rows.

Unless the caller asks for ``show_rows``, a section may name columns and classes, and may give figures for groups of
rows. It may not quote or draw any one row.
"""

import numpy as np
import pandas as pd

from nearkin import plots
from nearkin.diagnostics import Evaluation
from nearkin.diagnostics._evaluate import MODEL
from nearkin.diagnostics._problem import DOMINANT_SHARE
from nearkin.diagnostics._trials import Trial
from nearkin.pages.html import Formatted, Grid, as_level, cell, in_quotes, percent, rounded
from nearkin.report.study import Section, Study, picture

# The verdict names a column if shuffling it costs this much accuracy or R². For the log loss and the Poisson deviance,
# which have no fixed scale, it is a share of a constant guess's loss.
_NOTABLE_IMPORTANCE = 0.005
_MOST_NOTES = 10
_MOST_RARE_CLASSES = 3
_FEWEST_ROWS_OF_RARE_CLASS = 5
_MOST_CLASSES_LISTED = 12
_NEIGHBORS_SHOWN = 5
_MEANINGS = {
    "R²": "R² is the share of the variance that is explained: 1 is perfect, and 0 is no better than the average.",
    "MAE": "MAE is the mean absolute error.",
    "RMSE": "RMSE is the root mean squared error.",
    "Poisson deviance": "Poisson deviance is the usual loss for counts, and lower is better.",
    "balanced accuracy": "Balanced accuracy counts every class equally.",
    "log loss": "Log loss judges the probabilities, and lower is better.",
    "ROC AUC": "ROC AUC is how often a row of a class gets a higher probability of it than a row of another class.",
}


def findings(study: Study) -> list[str]:
    """What a reader in a hurry needs, with the chief finding first. The evaluation's cautions follow these."""
    result = study.evaluation
    sentences = [_headline(result), result.comparison]
    if rare := _rare_classes(result):
        sentences.append(_best_threshold(result, rare[0]))
    guess = result.scores["constant"]
    loss_of_guess = {"log loss": guess.get("log_loss"), "Poisson deviance": guess.get("poisson_deviance")}
    notable = _NOTABLE_IMPORTANCE * (loss_of_guess.get(result.judged_by) or 1)
    if relied_on := [name for name, increase in study.importances.items() if increase > notable]:
        sentences.append(f"The model relies most on {in_quotes(relied_on[:3])}.")
    return sentences


def _headline(result: Evaluation) -> str:
    own, guess, target = result.scores[MODEL], result.scores["constant"], in_quotes([result.target])
    opening = f"On {'later rows' if result.in_time_order else 'rows'} that it has not seen, the model"
    match result.judged_by:
        case "log loss":
            return (
                f"{opening} predicts {target} with a ROC AUC of {own['auc']:.3f}, where chance gives 0.5. "
                f"Its log loss is {own['log_loss']:.3f}, against {guess['log_loss']:.3f} for a constant guess."
            )
        case "balanced accuracy":
            return (
                f"{opening} predicts {target} with a balanced accuracy of {own['balanced_accuracy']:.1%}, "
                f"against {guess['balanced_accuracy']:.1%} for a constant guess."
            )
        case "Poisson deviance":
            return (
                f"{opening} predicts {target} with a mean Poisson deviance of {rounded(own['poisson_deviance'])}, "
                f"against {rounded(guess['poisson_deviance'])} for one rate for all rows."
            )
        case "accuracy":
            return (
                f"{opening} gets {target} right {own['score']:.1%} of the time. "
                f"Always guessing the commonest class gets {guess['score']:.1%}."
            )
        case _:
            return (
                f"{opening} predicts {target} with a mean absolute error of {rounded(own['mae'])}. "
                f"Always guessing the average gives {rounded(guess['mae'])}."
            )


def main_sections(study: Study) -> list[Section]:
    result = study.evaluation
    sections = [_scores(result)]
    if result.classes is not None and result.probabilities is not None:
        # With two classes there is always a threshold to choose. Among more, only a rare class needs one of its own.
        if len(result.classes) == 2:
            rarer, _, _ = result._of_class(None)
            flagged = [rarer]
        else:
            flagged = _rare_classes(result)
        sections += [_thresholds(result, label) for label in flagged]
    sections.append(_columns(study))
    sections.append(_residuals(study) if result.classes is None else _confusion(result))
    if result.classes is None or result.probabilities is not None:
        sections.append(_calibration(result))
    if result.coverage_by_part is not None:
        sections.append(_coverage(result, result.coverage_by_part))
    return sections


def _scores(result: Evaluation) -> Section:
    grid = result._score_grid()
    other_rows = "another place" if result.in_time_order else "a later time or another place"
    method = (
        f"These come from {result.method}. No model saw a row before it was scored on it. "
        f"They hold for new rows drawn like these; rows from {other_rows} may score lower."
    )
    meanings = [meaning for name, meaning in _MEANINGS.items() if name in grid.headings]
    notes = [" ".join([*meanings, "± is one standard error. Plain k-NN weighs all columns equally."])]
    if result.judged_by in ("log loss", "balanced accuracy"):
        notes.append("Accuracy says little here: a constant guess scores well on it, yet never finds a rarer class.")
    if result.unanswered:
        notes.append(f"The model had no answer for {result.unanswered:,} rows, which are scored as a constant guess.")
    return Section("Scores", [method], grid=grid, notes=notes + result.notes)


def _rare_classes(result: Evaluation) -> list[object]:
    """The classes that a model would seldom predict at its usual threshold, the rarest first."""
    if result.classes is None or result.probabilities is None:
        return []
    labels, sizes = np.unique(result.actual, return_counts=True)
    # Of two classes, one is rare if the other is dominant. With more classes the limit shrinks in proportion.
    is_rare = sizes / sizes.sum() <= (1 - DOMINANT_SHARE) * 2 / len(labels)
    is_listed = is_rare & (sizes >= _FEWEST_ROWS_OF_RARE_CLASS)
    rarest_first = np.argsort(sizes[is_listed], kind="stable")
    return labels[is_listed][rarest_first].tolist()[:_MOST_RARE_CLASSES]


def _best_threshold(result: Evaluation, label: object) -> str:
    share = np.average(result.actual == label, weights=result.weights)
    opening = f"The class {in_quotes([label])} is rare, at {share:.1%} of the rows."
    table = result.by_threshold(label)
    if not table["recall"].any():
        return f"{opening} The model finds none of them at any useful threshold."
    best = table.loc[table["f1"].idxmax()]
    return (
        f"{opening} Flagging the rows whose probability of it is at least {best['threshold']:g} finds "
        f"{best['recall']:.0%} of them (recall), and {best['precision']:.0%} of the flags are right (precision)."
    )


def _thresholds(result: Evaluation, label: object) -> Section:
    table, name = result.by_threshold(label), in_quotes([label])
    text = (
        f"Suppose that a row is flagged as {name} when its probability of that class reaches a threshold. Precision is "
        "the share of the flags that are right. Recall is the share of the class that is found."
    )
    rows = [
        [each.threshold, percent(each.flagged), percent(each.precision), percent(each.recall), rounded(each.f1)]
        for each in table.itertuples()
    ]
    best = int(table["f1"].argmax()) if rows else None
    note = (
        "The marked row has the best F1, which counts a miss and a false alarm alike. "
        "If a miss costs nine times as much as a false alarm, choose a threshold near 0.1."
    )
    return Section(
        f"Precision and recall for {name}",
        [text],
        [picture("Precision and recall against the threshold", plots.precision_recall, result, label)],
        Grid(["threshold", "rows flagged", "precision", "recall", "F1"], rows, best),
        [note],
    )


def _columns(study: Study) -> Section:
    title, reader, measure = "Columns that matter", study.table_reader, study.evaluation.judged_by
    heading = f"{measure} {'added' if measure in ('log loss', 'Poisson deviance') else 'lost'} when shuffled"
    text = "A column matters if shuffling it among the held-out rows worsens the score (permutation importance)."
    increases = {name: Formatted(f"{increase:z.4f}") for name, increase in study.importances.items()}
    notes = []
    if len(study.used_columns) > len(increases):
        notes.append(f"Only {len(increases)} of the {len(study.used_columns):,} columns in use were tried.")
    if reader is None:
        return Section(title, [text], grid=Grid(["column", heading], list(increases.items())), notes=notes)

    text += " Its weight is how much it counts when the model looks for similar rows, which is a different matter."
    unused = [name for name in study.table.columns if name not in study.used_columns]
    if unused:
        more = f", among {len(unused):,} in all" if len(unused) > _MOST_NOTES else ""
        notes.append(f"The model does not use {in_quotes(unused[:_MOST_NOTES])}{more}.")
    if study.show_rows:
        # The model's own notes quote the cells that it could not read.
        notes += reader.notes_[:_MOST_NOTES]
    rows = [[name, reader.column_types_[name], increase] for name, increase in increases.items()]
    # In inches, this is room for the axis and for up to 15 bars.
    height = 1.1 + 0.24 * min(len(reader.attribute_weights_), 15)
    weights = picture("The weight of each column", plots.attribute_weights, reader, height=height)
    return Section(title, [text], [weights], Grid(["column", "type", heading], rows), notes)


def _residuals(study: Study) -> Section:
    result = study.evaluation
    median, large = np.quantile(np.abs(result.actual - result.predicted), [0.5, 0.9])
    text = (
        f"Half of the predictions are within {rounded(median)} of the truth (the median absolute error), and nine in "
        f"ten are within {rounded(large)}. Above the line, the predictions were too low."
    )
    drawn = picture("Errors against predictions", plots.residuals, result, show_rows=study.show_rows)
    return Section("Residuals", [text], [drawn])


def _confusion(result: Evaluation) -> Section:
    is_wrong = result.actual != result.predicted
    text = f"Wrong predictions: {is_wrong.sum():,} of {len(is_wrong):,}."
    mistakes = pd.DataFrame({"actual": result.actual, "predicted": result.predicted})[is_wrong].value_counts()
    if len(mistakes) and mistakes.iloc[0] > 1:
        actual, predicted = mistakes.index[0]
        text += (
            f" The commonest mistake, made {mistakes.iloc[0]:,} times, is to take {in_quotes([actual])} "
            f"for {in_quotes([predicted])}."
        )
    notes = []
    if _rare_classes(result):
        notes.append("Here each row gets its likeliest class, which finds few of a rare one. A threshold finds more.")
    drawn = picture("Actual against predicted classes", plots.confusion, result, height=3.6)
    return Section("Confusion", [text], [drawn], notes=notes)


def _calibration(result: Evaluation) -> Section:
    rare = _rare_classes(result)
    of = rare[0] if rare and result.judged_by == "log loss" else None
    if result.probabilities is None:
        text = "Where the points lie on the line, the predictions are right on average."
    elif of is None:
        text = (
            f"The model gives its predictions a probability of {result.probabilities.max(axis=1).mean():.1%} on "
            f"average, and {result.score:.1%} of them are right. Points below the line mean that it is too sure."
        )
    else:
        _, is_member, probability = result._of_class(of)
        text = (
            f"The model gives {in_quotes([of])} a probability of {probability.mean():.1%} on average, and "
            f"{is_member.mean():.1%} of the rows are of that class. Points below the line mean that it overstates."
        )
    drawn = picture("What the model said against what happened", plots.calibration, result, of=of)
    return Section("Calibration", [text], [drawn])


def _coverage(result: Evaluation, by_part: pd.DataFrame) -> Section:
    kind, spread = ("intervals", "mean width") if result.classes is None else ("sets", "mean classes per set")
    text = (
        f"Prediction {kind} that are meant to hold the truth for {as_level(result.level)} of the rows "
        f"did so for {result.coverages[result.level]:.1%}."
    )
    by_level = [
        [as_level(level), percent(share), rounded(result.spreads[level])] for level, share in result.coverages.items()
    ]
    notes = []
    if len(by_part) > _MOST_CLASSES_LISTED:
        notes.append(f"These are the {_MOST_CLASSES_LISTED} least covered of {len(by_part):,} classes.")
        by_part = by_part.nsmallest(_MOST_CLASSES_LISTED, "coverage")
    columns = {
        "predictions" if result.classes is None else "class": [cell(part) for part in by_part["part"]],
        "rows": [Formatted(f"{count:,}") for count in by_part["rows"]],
        f"coverage at {as_level(result.level)}": [percent(share) for share in by_part["coverage"]],
        spread: [rounded(size) for size in by_part["spread"]],
    }
    if result.classes is None:
        columns["mean prediction"] = [rounded(mean) for mean in by_part["mean_prediction"]]
    title = "Coverage by size of prediction" if result.classes is None else "Coverage by class"
    detail = Section(title, grid=Grid(list(columns), list(zip(*columns.values(), strict=True))), notes=notes)
    return Section("Coverage", [text], grid=Grid(["level", "coverage", spread], by_level), parts=[detail])


def explained_predictions(study: Study) -> Section:
    """Three held-out predictions, with the rows or terms that made them. This section quotes the table."""
    title, result = "Some predictions, explained", study.evaluation
    if not hasattr(study.predictor, "explain"):
        return Section(title, ["This model does not explain its predictions."])
    if result.classes is None:
        badness = np.abs(result.actual - result.predicted)
    else:
        # The best answer is a confident hit, and the worst is a confident miss.
        confidence = 1 if result.probabilities is None else result.probabilities.max(axis=1)
        badness = np.where(result.actual == result.predicted, -confidence, confidence)
    order = np.argsort(badness, kind="stable")
    chosen = {
        order[len(order) // 2]: "A typical row",
        order[len(order) * 9 // 10]: "A harder row",
        order[-1]: "The worst miss" if badness.max() > 0 else "The closest call",
    }
    parts = [_explained(study, int(at), name) for at, name in chosen.items()]
    return Section(title, ["Each comes from a model that had not seen the row."], parts=parts)


def _explained(study: Study, at: int, title: str) -> Section:
    """The prediction at this position among the held-out rows."""
    result, names = study.evaluation, study.main_columns(4)
    row = result.rows[at]
    fold_ends = np.cumsum([len(test) for _, test in result.folds])
    fold = int(np.searchsorted(fold_ends, at, side="right"))
    trial = Trial(result.models[fold], study.problem.take(np.array([row])), study.problem)
    frame = trial.ask("explain").to_frame()
    if result.classes is None:
        answer, truth = str(rounded(result.predicted[at])), cell(result.actual[at])
    else:
        answer, truth = in_quotes([result.predicted[at]]), in_quotes([result.actual[at]])
    if result.probabilities is not None:
        answer += f" with probability {result.probabilities[at].max():.1%}"
    text = f"For row {cell(study.row_names[row])} the model predicts {answer}. The truth is {truth}."
    if "target" not in frame:
        return Section(title, [f"{text} These are the largest parts of its sum."], grid=_terms(frame))

    share = "vote" if "vote" in frame else "weight"
    frame = frame[frame[share] != 0]
    shown = _largest(frame, frame[share]).sort_values("distance", kind="stable")
    train, _ = result.folds[fold]
    listed_rows = [row, *_training_rows(trial.predictor, train, shown["id"])]
    headings = ["row", "distance", share, result.target]
    columns: list[list[object]] = [
        list(study.row_names[listed_rows]),
        [None, *map(rounded, shown["distance"])],
        [None, *map(percent, shown[share])],
        list(study.problem.y[listed_rows]),
    ]
    if len(frame):
        text += f" Below it are the weightiest {len(shown)} of its {len(frame):,} neighbours."
    if share == "vote" and "adjusted" in frame:
        text += " An adjusted value is the neighbour's own, moved to this row's values."
        headings.append("adjusted")
        columns.append([None, *map(rounded, shown["adjusted"])])
    rows = [[*figures, *study.cells(each, names)] for each, *figures in zip(listed_rows, *columns, strict=True)]
    return Section(title, [text], grid=Grid([*headings, *names], rows, marked=0))


def _training_rows(predictor: object, train: np.ndarray, ids: pd.Series) -> list[int]:
    """The rows of the whole table that a fold's model knows by these ids."""
    stored_ids = getattr(predictor, "ids_", np.arange(len(train)))
    # A model with a window keeps only the last of its training rows.
    stored_rows = train[len(train) - len(stored_ids) :]
    return stored_rows[pd.Index(stored_ids).get_indexer(ids)].tolist()


def _terms(frame: pd.DataFrame) -> Grid:
    """An eager model's units or terms. If the model has several outputs, each term shows its largest contribution."""
    if "contribution_0" in frame:
        contributions = frame.filter(regex="^contribution").to_numpy()
        largest = np.abs(contributions).argmax(axis=1)
        frame = frame.assign(contribution=contributions[np.arange(len(frame)), largest])
    shown = _largest(frame, frame["contribution" if "contribution" in frame else "weight"])
    names = shown["term"] if "term" in shown else [f"unit {each}" if each >= 0 else "constant" for each in shown["id"]]
    headings = [name for name in ("distance", "value", "weight", "contribution") if name in shown]
    rows = [[name, *map(rounded, values)] for name, values in zip(names, shown[headings].to_numpy(), strict=True)]
    return Grid(["part", *headings], rows)


def _largest(frame: pd.DataFrame, sizes: pd.Series) -> pd.DataFrame:
    return frame.iloc[np.argsort(-sizes.abs().to_numpy(), kind="stable")[:_NEIGHBORS_SHOWN]]
