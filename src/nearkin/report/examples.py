"""A few held-out predictions, with the rows or terms that made them."""

import numpy as np
import pandas as pd

from nearkin.diagnostics._evaluate import innermost
from nearkin.report.blocks import Figures, Grid, Section, cell, rounded
from nearkin.report.study import Study

_ROWS_SHOWN = 5


def explained(study: Study) -> Section:
    title, result = "Some predictions, explained", study.evaluation
    if not hasattr(study.predictor, "explain"):
        return Section(title, ["This model does not explain its predictions."])
    actual, predicted = result.actual, result.predicted
    if result.classes is None:
        badness = np.abs(actual - predicted)
    else:
        sureness = 1 if result.probabilities is None else result.probabilities.max(axis=1)
        badness = np.where(actual == predicted, -sureness, sureness)
    order = np.argsort(badness, kind="stable")
    hardest = "The worst miss" if badness.max() > 0 else "The closest call"
    chosen = {order[len(order) // 2]: "A typical row", order[len(order) * 9 // 10]: "A harder row", order[-1]: hardest}
    parts = [_example(study, int(at), name) for at, name in chosen.items()]
    return Section(title, ["Each comes from a model that had not seen the row."], parts=parts)


def _example(study: Study, at: int, title: str) -> Section:
    result, names = study.evaluation, study.shown_columns()
    row, fold = result.rows[at], int((np.cumsum([len(test) for _, test in result.folds]) <= at).sum())
    predictor, query = innermost(result.models[fold], study.rows([row]))
    frame = predictor.explain(query).to_frame()
    answer = rounded(result.predicted[at]) if result.classes is None else f"“{cell(result.predicted[at])}”"
    truth = cell(result.actual[at]) if result.classes is None else f"“{cell(result.actual[at])}”"
    odds = "" if result.probabilities is None else f" with probability {result.probabilities[at].max():.1%}"
    text = f"For row {cell(study.row_names[row])} the model predicts {answer}{odds}. The truth is {truth}."
    if "target" not in frame:
        return Section(title, [f"{text} These are the largest parts of its sum."], grid=_terms(frame))

    share = "vote" if "vote" in frame else "weight"
    frame, moved = frame[frame[share] != 0], ["adjusted"] * ("adjusted" in frame and share == "vote")
    heaviest = _largest(frame, frame[share]).sort_values("distance", kind="stable")
    rows: list[list[object]] = [
        [study.row_names[row], None, None, result.actual[at], *[None] * len(moved), *study.cells(row, names)]
    ]
    for own_id, distance, weight, *adjusted in heaviest[["id", "distance", share, *moved]].itertuples(index=False):
        its = result.folds[fold][0][-len(predictor.ids_) :][predictor.ids_ == own_id][0]
        figures = [rounded(distance), Figures(f"{weight:z.1%}"), study.problem.y[its], *map(rounded, adjusted)]
        rows.append([study.row_names[its], *figures, *study.cells(its, names)])
    text += f" Below it are the {len(heaviest)} weightiest of its {len(frame):,} neighbours." * (
        len(frame) > len(heaviest)
    )
    text += " Below it are its neighbours." * (0 < len(frame) == len(heaviest))
    text += " An adjusted value is the neighbour's own, moved to this row's values." * len(moved)
    return Section(title, [text], grid=Grid(["row", "distance", share, result.target, *moved, *names], rows, 0))


def _terms(frame: pd.DataFrame) -> Grid:
    """An eager model's units or terms; of a model with several outputs, each one's largest contribution."""
    contributions = frame.filter(regex="^contribution").to_numpy() if "contribution_0" in frame else None
    if contributions is not None:
        largest = np.abs(contributions).argmax(axis=1)
        frame = frame.assign(contribution=contributions[np.arange(len(frame)), largest])
    shown = _largest(frame, frame.get("contribution", frame.get("weight")))
    names = shown["term"] if "term" in shown else [f"unit {each}" if each >= 0 else "constant" for each in shown["id"]]
    headings = [name for name in ("distance", "value", "weight", "contribution") if name in shown]
    rows = [[name, *map(rounded, values)] for name, values in zip(names, shown[headings].to_numpy(), strict=True)]
    return Grid(["part", *headings], rows)


def _largest(frame: pd.DataFrame, sizes: pd.Series) -> pd.DataFrame:
    return frame.iloc[np.argsort(-sizes.abs().to_numpy(), kind="stable")[:_ROWS_SHOWN]]
