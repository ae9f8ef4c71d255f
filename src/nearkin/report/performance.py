"""The sections on how well the model predicts held-out rows."""

import numpy as np

from nearkin import plots
from nearkin.diagnostics._evaluate import MODEL
from nearkin.report.blocks import Figures, Grid, Section, listed, picture, rounded
from nearkin.report.study import Study

_NAMES = {MODEL: "this model", "constant": "constant guess", "linear": "linear model"}
_NOTABLE_LOSS = 0.005
_MOST_NOTES = 10


def verdict(study: Study) -> list[str]:
    """The findings that a reader in a hurry needs, the chief one first."""
    result = study.evaluation
    own, guess = result.scores[MODEL], result.scores["constant"]
    if result.judged_by == "log loss":
        opening = (
            f"Always guessing the commonest class gets “{result.target}” right {guess['score']:.1%} of the time, so "
            f"probabilities say more than accuracy. On rows that it has not seen, the model has a log loss of "
            f"{own['log_loss']:.3f}, against {guess['log_loss']:.3f} for the guess, and an AUC of {own['auc']:.3f}."
        )
    elif result.classes is not None:
        opening = (
            f"On rows that it has not seen, the model gets “{result.target}” right {own['score']:.1%} of the time. "
            f"Always guessing the commonest class gets {guess['score']:.1%}."
        )
    else:
        opening = (
            f"On rows that it has not seen, the model misses “{result.target}” by {rounded(own['mae'])} on average. "
            f"Always guessing the average misses by {rounded(guess['mae'])}."
        )
    findings = [opening, result.verdict]
    notable = _NOTABLE_LOSS * (guess["log_loss"] if result.judged_by == "log loss" else 1)
    if used := [name for name, loss in study.losses.items() if loss > notable][:3]:
        findings.append(f"It relies most on {listed(used)}.")
    return findings


def scores(study: Study) -> Section:
    result = study.evaluation
    has_classes = result.classes is not None
    others = {"balanced_accuracy": "balanced accuracy", "log_loss": "log loss", "auc": "AUC"} if has_classes else {}
    others = others or {"mae": "mean error", "rmse": "RMS error"}
    rows = [
        [
            _NAMES.get(name, name),
            Figures(f"{each['score']:z.3f} ± {each['standard_error']:.3f}"),
            *(Figures(f"{each[key]:.3f}") if has_classes else rounded(each[key]) for key in others),
        ]
        for name, each in result.scores.items()
    ]
    meaning = (
        "Balanced accuracy counts every class equally; log loss judges the probabilities, and lower is better. "
        "AUC is how often a row of a class is given a higher probability of it than a row of another."
        if has_classes
        else "R² is the share of the variation that is explained: 1 is perfect, and 0 is no better than the average."
    )
    notes = [f"{meaning} ± is one standard error. Plain k-NN weighs all columns equally."]
    if result.unanswered:
        notes.append(f"The model had no answer for {result.unanswered:,} rows, which are scored as the average.")
    notes += result.notes
    method = (
        f"These come from {result.method}. No model saw a row before it was scored on it. "
        "They hold for new rows drawn like these; rows from "
        f"{'' if result.in_time_order else 'a later time or '}another place may score lower."
    )
    return Section("Scores", [method], grid=Grid(["", result.scoring, *others.values()], rows, 0), notes=notes)


def columns(study: Study) -> Section:
    weigher, measure = study.weigher, study.evaluation.judged_by
    fall = f"{measure} {'added' if measure == 'log loss' else 'lost'} when shuffled"
    text = "A column matters if shuffling it among the held-out rows worsens the score."
    losses = {name: Figures(f"{loss:z.{4 if measure == 'log loss' else 3}f}") for name, loss in study.losses.items()}
    if weigher is None:
        more = len(study.table.columns) > len(losses)
        notes = [f"Only the first {len(losses)} of {len(study.table.columns):,} columns were tried."] * more
        return Section("Columns that matter", [text], grid=Grid(["column", fall], list(losses.items())), notes=notes)
    text += " Its weight is how much it counts when the model looks for similar rows."
    if study.evaluation.classes is None:
        text += " A light column can still matter, if the model follows its trend among those rows."
    rows = [[name, weigher.column_types_[name], loss] for name, loss in losses.items()]
    height = 1.1 + 0.24 * min(len(weigher.attribute_weights_), 15)
    return Section(
        "Columns that matter",
        [text],
        [picture("The weight of each column", plots.attribute_weights, weigher, height=height)],
        Grid(["column", "type", fall], rows),
        weigher.notes_[:_MOST_NOTES],
    )


def mistakes(study: Study) -> Section:
    result = study.evaluation
    if result.classes is None:
        half, most = map(rounded, np.quantile(np.abs(result.actual - result.predicted), [0.5, 0.9]))
        text = (
            f"Half of the predictions are within {half} of the truth, and nine in ten within {most}. "
            "Points above the line were predicted too low."
        )
        return Section("Residuals", [text], [picture("Errors against predictions", plots.residuals, result)])
    wrong = result.actual != result.predicted
    text = f"Wrong predictions: {wrong.sum():,} of {len(wrong):,}."
    if wrong.any():
        pairs = np.searchsorted(result.classes, [result.actual[wrong], result.predicted[wrong]])
        pairs, counts = np.unique(pairs, axis=1, return_counts=True)
        actual, predicted = result.classes[pairs[:, counts.argmax()]]
        if counts.max() > 1:
            text += f" The commonest mistake, made {counts.max():,} times, is to take “{actual}” for “{predicted}”."
    return Section(
        "Confusion", [text], [picture("Actual against predicted classes", plots.confusion, result, height=4)]
    )


def calibration(study: Study) -> Section:
    result, title = study.evaluation, "Calibration"
    if result.classes is None:
        text = "Where the points lie on the line, the predictions are right on average."
    elif result.probabilities is not None:
        text = (
            f"The model gives its predictions a probability of {result.probabilities.max(axis=1).mean():.1%} on "
            f"average, and {result.score:.1%} of them are right. Points below the line mean that it is too sure."
        )
    else:
        return Section(title, ["This model gives no probabilities."])
    drawn = [picture("What the model said against what happened", plots.calibration, result)]
    if result.coverage is None:
        return Section(title, [text], drawn)
    kind, size = ("intervals", "mean width") if result.classes is None else ("sets", "mean classes per set")
    text += f" Prediction {kind} meant to hold the truth for {result.level:.0%} of rows did for {result.coverage:.1%}."
    rows = [
        [Figures(f"{level:.0%}"), Figures(f"{share:.1%}"), rounded(result.spreads[level])]
        for level, share in result.coverages.items()
    ]
    return Section(title, [text], drawn, Grid(["meant to hold", "held", size], rows))
