"""The sections that ``full=True`` adds. Each gives the answer of one tool in ``nearkin.diagnostics``."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from nearkin import diagnostics, plots
from nearkin.data.table import Table
from nearkin.diagnostics._resampling import curve_up_to
from nearkin.pages.html import Formatted, Grid, in_quotes, rounded
from nearkin.report.study import Section, Study, picture

_MOST_ROWS = 20_000
_MOST_ROWS_FOR_SUSPECTS = 100_000
_SUSPECTS_SHOWN = 8
_SITES_DRAWN = 250
_HIGH_HUBNESS = 2.0


def diagnostics_section(study: Study, tell: Callable[[str], object]) -> Section:
    parts = []
    for title, answer in QUESTIONS.items():
        if answer in _FOR_CLASSES_ONLY and not study.problem.has_classes:
            continue
        tell(title)
        try:
            parts.append(answer(study, title))
        except ValueError as error:
            # A table can be too small or too uniform for one diagnostic, and the rest of the page is still of use.
            # The error's own words may quote a cell.
            reason = str(error) if study.show_rows else "The table may be too small or too uniform."
            parts.append(Section(title, [f"This could not be worked out. {reason}"]))
    return Section("Diagnostics", parts=parts)


def _best_possible(study: Study, title: str) -> Section:
    bounds = diagnostics.bayes_error_bounds(
        study.plain_problem, None, max_rows=_MOST_ROWS, random_state=study.random_state
    )
    error_rate = 1 - study.evaluation.score
    text = (
        f"With these columns, the best possible model would be wrong on {bounds.lower:.1%} to {bounds.upper:.1%} of "
        f"rows ({bounds.interval[0]:.1%} to {bounds.interval[1]:.1%}, allowing for the luck of the sample). "
        f"This model is wrong on {error_rate:.1%}."
    )
    if error_rate < bounds.interval[0]:
        text += " It beats the lower bound, so the table has too few rows for its columns for the bounds to hold."
    if study.problem.is_imbalanced:
        text += " With one class so common, a low error rate does not show that the rarer ones are found."
    return Section(title, [text], notes=[f"The bounds are Cover and Hart's, from the 1-NN error. {bounds.caveat}"])


def _how_many_neighbors(study: Study, title: str) -> Section:
    result = diagnostics.bias_variance(study.plain_problem, None, random_state=study.random_state)
    text = (
        "Few neighbours copy the accidents of the sample (variance), and many blur real differences (bias). "
        f"Noise is what even the nearest rows cannot explain. {result.verdict}"
    )
    note = "The curve is for an equal vote of neighbours."
    chosen = getattr(study.predictor, "n_neighbors_", None)
    if chosen is not None:
        note += f" This model, which has more rows and may weigh its neighbours otherwise, uses {chosen}."
    drawn = picture("Bias, variance and noise against the number of neighbours", plots.bias_variance, result)
    return Section(title, [text], [drawn], notes=[note])


def _more_data(study: Study, title: str) -> Section:
    result = curve_up_to(study.evaluation, study.problem, study.estimator, study.random_state)
    return Section(title, [result.verdict], [picture("Score against training rows", plots.learning_curve, result)])


def _distances(study: Study, title: str) -> Section:
    result = diagnostics.dimensionality(study.plain_problem, random_state=study.random_state)
    hubs = "a few rows turn up in many answers" if result.hubness > _HIGH_HUBNESS else "no few rows dominate"
    text = (
        f"{result.verdict} Near any row the data varies in about {result.intrinsic:.1f} directions. "
        f"Hubness is {result.hubness:z.1f}, so {hubs}."
    )
    drawn = picture("Distances to the nearest row and to any row", plots.distance_concentration, result)
    return Section(title, [text], [drawn])


def _wrong_labels(study: Study, title: str) -> Section:
    problem = study.plain_problem.sample(_MOST_ROWS_FOR_SUSPECTS, np.random.default_rng(study.random_state))
    result = diagnostics.suspect_labels(problem, None, random_state=study.random_state)
    if not len(result):
        return Section(title, [f"None of the {len(problem):,} rows checked is firmly contradicted by its neighbours."])
    text = (
        f"Rows that their neighbours firmly contradict: {len(result):,} of {len(problem):,}. "
        "These are worth checking first, though an unusual row need not be a wrong one."
    )
    if not study.show_rows:
        return Section(title, [text], notes=["A report that is asked to show rows lists the first of them."])
    names, rows = study.main_columns(3), []
    for at in result.rows[:_SUSPECTS_SHOWN]:
        row = problem.rows[at]
        suggested = result.suggested[at] if problem.has_classes else rounded(result.suggested[at])
        rows.append([study.row_names[row], result.given[at], suggested, *study.cells(row, names)])
    return Section(title, [text], grid=Grid(["row", problem.target, "neighbours say", *names], rows))


def _spare_rows(study: Study, title: str) -> Section:
    problem = study.plain_problem.sample(_MOST_ROWS, np.random.default_rng(study.random_state))
    result = diagnostics.condense(problem, None, random_state=study.random_state)
    text = (
        f"With only {len(result):,} of {len(problem):,} rows ({len(result) / len(problem):.0%}), the nearest kept row "
        "still gives each of the others its right label. So small a model is usually less accurate on new rows."
    )
    conflicts = f"Rows that are left out because identical rows have another label: {len(result.conflicting):,}."
    return Section(title, [text], notes=[conflicts] if len(result.conflicting) else [])


def _regions(study: Study, title: str) -> Section:
    if not study.show_rows:
        return Section(
            title, ["The picture of Voronoi cells marks single rows, so it is drawn only if rows are shown."]
        )
    numeric = [name for name in study.importances if study.table[name].values.dtype.kind in "iuf"][:2]
    if len(numeric) < 2:
        return Section(title, ["This picture needs two numeric columns that the model uses."])
    problem = study.problem.sample(_SITES_DRAWN, np.random.default_rng(study.random_state))
    numeric = [name for name in study.table.columns if name in numeric]
    sites = Table({name: study.table[name].take(problem.rows) for name in numeric}, len(problem))
    target = pd.Series(problem.y, name=problem.target, dtype="category" if problem.has_classes else None)
    text = (
        f"Each Voronoi cell is the region nearest to one of {len(problem):,} rows, going only by {in_quotes(numeric)}, "
        "each in its standard deviations. Large patches of one colour mean that these columns say much on their own."
    )
    drawn = picture("Voronoi cells coloured by the target", plots.voronoi, sites, target, standardize=True, height=3.8)
    return Section(title, [text], [drawn])


def _lazy_or_eager(study: Study, title: str) -> Section:
    result = diagnostics.compare(study.plain_problem, None, cv=4, max_rows=2000, random_state=study.random_state)
    text = f"Lazy methods keep the rows and work when asked; eager ones boil them down first. {result.verdict}"
    rows = [
        [
            each.method,
            each.kind,
            Formatted(f"{each.score:z.3f} ± {each.standard_error:.3f}"),
            rounded(1e3 * each.fit_seconds),
            rounded(1e6 * each.query_seconds),
        ]
        for each in result.to_frame().itertuples()
    ]
    grid = Grid(
        ["method", "kind", result.scoring, "fit, ms", "query, µs"], rows, list(result.scores).index(result.best)
    )
    note = "All have the same folds and the same weighted columns. A fit includes its tuning."
    return Section(title, [text], grid=grid, notes=[note])


QUESTIONS: dict[str, Callable[[Study, str], Section]] = {
    "How good could any model be?": _best_possible,
    "How many neighbours, and why?": _how_many_neighbors,
    "Would more data help?": _more_data,
    "Do distances still mean anything?": _distances,
    "Which labels look wrong?": _wrong_labels,
    "Which rows can go?": _spare_rows,
    "Which region does each example own?": _regions,
    "Lazy or eager?": _lazy_or_eager,
}
_FOR_CLASSES_ONLY = (_best_possible, _spare_rows)
