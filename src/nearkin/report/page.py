"""Evaluate a model, gather the sections, and write the page."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

import jinja2
import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

import nearkin
from nearkin._arrays import AnyArray, Data
from nearkin._atomic import replacing
from nearkin._text import printable
from nearkin.data.table import to_table
from nearkin.diagnostics import Evaluation, evaluate
from nearkin.diagnostics._folds import Splits
from nearkin.diagnostics._problem import Problem, Seed, known_warnings_ignored, read_problem, setting_of
from nearkin.report import performance
from nearkin.report.blocks import Section, cell
from nearkin.report.examples import explained
from nearkin.report.questions import FOR_CLASSES_ONLY, QUESTIONS, Question
from nearkin.report.study import Study
from nearkin.search.threads import serial_blas

_MOST_ROWS_FOR_ONE_THREAD = 2000
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nearkin.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,  # Markup is already made of such.
)
_TEMPLATES.filters["cell"] = cell


def write_report(
    X: Data,
    y: Data,
    path: str | os.PathLike[str],
    estimator: BaseEstimator | None = None,
    *,
    task: str = "auto",
    cv: Splits = 5,
    groups: Data = None,
    time: Data = None,
    sample_weight: Data = None,
    level: float = 0.9,
    target: str | None = None,
    source: str | None = None,
    row_names: Data = None,
    progress: Callable[[str], object] | None = None,
    random_state: Seed = 0,
) -> Evaluation:
    """Write one self-contained web page on how well a model predicts ``y``, and why.

    It has a verdict in plain words, held-out scores against baselines, the columns that matter, confusion or
    residuals, calibration, the diagnostics, and three explained predictions. It quotes some rows of the table.

    Parameters
    ----------
    X : table or dense array of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    path : str or path-like
        An existing file is replaced whole or not at all.
    estimator, task, cv, groups, time, sample_weight, level, random_state
        As for :func:`nearkin.diagnostics.evaluate`.
    target, source : str, optional
        What to call ``y`` and the table. By default ``y`` goes by its own name.
    row_names : array of shape (rows,), optional
        What to call each row. By default the estimator's ``id_column``, or positions from 0.
    progress : callable, optional
        Called with a few words as each step starts.

    Returns
    -------
    Evaluation
        The held-out scores and predictions that the page reports.

    Examples
    --------
    >>> import tempfile
    >>> import nearkin
    >>> table = nearkin.load_penguins()
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     result = nearkin.write_report(table.drop(columns="species"), table["species"], f"{folder}/penguins.html")
    >>> result.score > 0.97
    True
    """
    if sparse.issparse(X):
        raise TypeError("A report needs a table or a dense array. For documents, give a table with a column of text.")
    problem = read_problem(X, y, task, estimator, groups=groups, sample_weight=sample_weight)
    problem = problem if target is None else dataclasses.replace(problem, target=target)
    names, tell = _row_names(problem, estimator, row_names), progress or (lambda step: None)
    # Opened first, so that a path that cannot be written is refused before the work.
    with replacing(path) as draft, known_warnings_ignored(), _few_threads(problem):
        tell("Scoring held-out rows")
        result = evaluate(problem, None, estimator, cv=cv, time=time, level=level, random_state=random_state)
        study = Study(problem, estimator, result, names, random_state)
        tell("Weighing the columns")
        makers = performance.scores, performance.columns, performance.mistakes, performance.calibration
        sections, answers = [make(study) for make in makers], []
        for title, question in QUESTIONS.items():
            if problem.has_classes or question not in FOR_CLASSES_ONLY:
                tell(title)
                answers.append(_answered(study, title, question))
        tell("Writing the page")
        page = _TEMPLATES.get_template("page.html").render(
            problem=problem,
            source=source,
            model=type(study.predictor).__name__,
            findings=performance.verdict(study),
            sections=[*sections, Section("Diagnostics", parts=answers), explained(study)],
            numbered=row_names is None and setting_of(estimator, "id_column") is None,
            version=nearkin.__version__,
        )
        draft.write_text(page, encoding="utf-8", errors="replace")
    return result


def _few_threads(problem: Problem) -> contextlib.AbstractContextManager[None]:
    """On a small table, BLAS's threads only spin between tiny products, and take the cores' time from the work."""
    return serial_blas() if len(problem) <= _MOST_ROWS_FOR_ONE_THREAD else contextlib.nullcontext()


def _answered(study: Study, title: str, question: Question) -> Section:
    """A table can be too small or too uniform for one diagnostic, and the rest of the page is still of use."""
    try:
        return question(study, title)
    except ValueError as error:
        return Section(title, [f"This could not be worked out. {error}"])


def _row_names(problem: Problem, estimator: BaseEstimator | None, given: Data) -> AnyArray:
    if given is None:
        id_column = setting_of(estimator, "id_column")
        return problem.rows if id_column is None else to_table(problem.X)[id_column].values
    if np.shape(given) != (len(problem),):
        raise ValueError(f"row_names must have shape ({len(problem)},); got {np.shape(given)}.")
    return np.asarray(given)
