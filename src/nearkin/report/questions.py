"""The sections that each put one diagnostic's question and answer it."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from nearkin import diagnostics, plots
from nearkin.data.table import Table
from nearkin.diagnostics._learning_curve import curve_up_to
from nearkin.report.blocks import Figures, Grid, Section, listed, picture, rounded
from nearkin.report.study import Study

_MOST_ROWS = 20_000
_SUSPECTS_SHOWN = 8
_SITES_DRAWN = 250
_MANY_HUBS = 2.0


def best_possible(study: Study, title: str) -> Section:
    bounds = diagnostics.bayes_error_bounds(study.problem, None, max_rows=_MOST_ROWS, random_state=study.random_state)
    text = (
        f"With these columns, the best possible model would be wrong on {bounds.lower:.1%} to {bounds.upper:.1%} of "
        f"rows ({bounds.interval[0]:.1%} to {bounds.interval[1]:.1%}, allowing for the luck of the sample). "
        f"This model is wrong on {1 - study.evaluation.score:.1%}, and a constant guess on {bounds.constant_error:.1%}."
    )
    if 1 - study.evaluation.score < bounds.interval[0]:
        text += " It beats the lower bound, so the table has too few rows for its columns for the bounds to hold."
    return Section(title, [text], notes=[f"The bounds are Cover and Hart's, from the 1-NN error. {bounds.caveat}"])


def how_many_neighbours(study: Study, title: str) -> Section:
    result = diagnostics.bias_variance(study.problem, None, random_state=study.random_state)
    text = (
        "Few neighbours copy the accidents of the sample (variance), and many blur real differences (bias). "
        f"Noise is what even the nearest rows cannot explain. {result.verdict}"
    )
    chosen = getattr(study.predictor, "n_neighbors_", None)
    notes = ["The curve is for an equal vote of neighbours."]
    if chosen is not None:
        notes.append(f"This model, which has more rows and may weigh its neighbours otherwise, uses {chosen}.")
    drawn = picture("Bias, variance and noise against the number of neighbours", plots.bias_variance, result)
    return Section(title, [text], [drawn], notes=[" ".join(notes)])


def more_data(study: Study, title: str) -> Section:
    result = curve_up_to(study.evaluation, study.problem, study.estimator, study.random_state)
    return Section(title, [result.verdict], [picture("Score against training rows", plots.learning_curve, result)])


def distances(study: Study, title: str) -> Section:
    result = diagnostics.dimensionality(study.problem, random_state=study.random_state)
    hubs = "so a few rows turn up in many answers" if result.hubness > _MANY_HUBS else "so no few rows dominate"
    text = (
        f"{result.verdict} Near any row the data varies in about {result.intrinsic:.1f} directions. "
        f"Hubness is {result.hubness:z.1f}, {hubs}."
    )
    drawn = picture("Distances to the nearest row and to any row", plots.distance_concentration, result)
    return Section(title, [text], [drawn])


def wrong_labels(study: Study, title: str) -> Section:
    problem = study.problem.sample(_MOST_ROWS * 5, np.random.default_rng(study.random_state))
    result = diagnostics.suspect_labels(problem, None, random_state=study.random_state)
    if not len(result):
        return Section(title, [f"None of the {len(problem):,} rows checked is firmly contradicted by its neighbours."])
    text = (
        f"Rows that their neighbours firmly contradict: {len(result):,} of {len(problem):,}. "
        "These are worth checking first, though an unusual row need not be a wrong one."
    )
    names, rows = study.shown_columns(3), []
    for at in result.rows[:_SUSPECTS_SHOWN]:
        row, suggested = problem.rows[at], result.suggested[at]
        suggested = suggested if problem.has_classes else rounded(suggested)
        rows.append([study.row_names[row], result.given[at], suggested, *study.cells(row, names)])
    return Section(title, [text], grid=Grid(["row", problem.target, "neighbours say", *names], rows))


def spare_rows(study: Study, title: str) -> Section:
    problem = study.problem.sample(_MOST_ROWS, np.random.default_rng(study.random_state))
    result = diagnostics.condense(problem, None, random_state=study.random_state)
    text = (
        f"With only {len(result):,} of {len(problem):,} rows ({len(result) / len(problem):.0%}), the nearest kept row "
        "still gives each of the others its right label. So small a model is usually less accurate on new rows."
    )
    conflicts = f"Rows that are left out because identical rows have another label: {len(result.conflicting):,}."
    return Section(title, [text], notes=[conflicts] if len(result.conflicting) else [])


def regions(study: Study, title: str) -> Section:
    numeric = [name for name in study.losses if study.table[name].values.dtype.kind in "iuf"][:2]
    if len(numeric) < 2:
        return Section(title, ["This picture needs two numeric columns that the model uses."])
    problem = study.problem.sample(_SITES_DRAWN, np.random.default_rng(study.random_state))
    numeric = [name for name in study.table.columns if name in numeric]
    sites = Table({name: study.table[name].take(problem.rows) for name in numeric}, len(problem))
    target = pd.Series(problem.y, name=problem.target, dtype="category" if problem.has_classes else None)
    text = (
        f"Each cell is the region nearest to one of {len(problem):,} rows, going only by {listed(numeric)}, each in "
        "its standard deviations. Large patches of one colour mean that these two columns say much on their own."
    )
    drawn = picture("Voronoi cells coloured by the target", plots.voronoi, sites, target, standardize=True, height=3.8)
    return Section(title, [text], [drawn])


def lazy_or_eager(study: Study, title: str) -> Section:
    result = diagnostics.compare(study.problem, None, cv=4, max_rows=2000, random_state=study.random_state)
    text = f"Lazy methods keep the rows and work when asked; eager ones boil them down first. {result.verdict}"
    rows = [
        [
            each.method,
            each.kind,
            Figures(f"{each.score:z.3f} ± {each.standard_error:.3f}"),
            rounded(1e3 * each.fit_seconds),
            rounded(1e6 * each.query_seconds),
        ]
        for each in result.to_frame().itertuples()
    ]
    headings = ["method", "kind", result.scoring, "fit, ms", "query, µs"]
    note = "All have the same folds and the same weighted columns. A fit includes its tuning."
    note += " Accuracy hardly tells them apart where one class is so common." * (
        study.evaluation.judged_by == "log loss"
    )
    return Section(title, [text], grid=Grid(headings, rows, list(result.scores).index(result.best)), notes=[note])


Question = Callable[[Study, str], Section]
QUESTIONS: dict[str, Question] = {
    "How good could any model be?": best_possible,
    "How many neighbours, and why?": how_many_neighbours,
    "Would more data help?": more_data,
    "Do distances still mean anything?": distances,
    "Which labels look wrong?": wrong_labels,
    "Which rows can go?": spare_rows,
    "Which region does each example own?": regions,
    "Lazy or eager?": lazy_or_eager,
}
FOR_CLASSES_ONLY = (best_possible, spare_rows)
