"""One self-contained web page on how well a model predicts a table, and whether it can be relied on."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Mapping

import numpy as np
from scipy import sparse
from sklearn.base import BaseEstimator

from nearkin._arrays import AnyArray, Data
from nearkin._atomic import replacing
from nearkin._errors import DriftWarning, LeakWarning
from nearkin.data.table import to_table
from nearkin.diagnostics import Evaluation, evaluate
from nearkin.diagnostics._problem import Problem, Seed, fold_warnings_ignored, read_problem
from nearkin.diagnostics._trials import Splits
from nearkin.pages.html import whole_page
from nearkin.report import sections, teaching
from nearkin.report.study import Study
from nearkin.search.threads import serial_blas
from nearkin.tuning import parameter_of

_MOST_ROWS_FOR_ONE_THREAD = 2000


def write_report(
    X: Data,
    y: Data,
    path: str | os.PathLike[str],
    estimator: BaseEstimator | None = None,
    *,
    full: bool = False,
    show_rows: bool = False,
    task: str = "auto",
    cv: Splits = 5,
    groups: Data = None,
    time: Data = None,
    sample_weight: Data = None,
    exposure: Data = None,
    covariates: Data = None,
    within: Mapping[str, object] | None = None,
    level: float = 0.9,
    target: str | None = None,
    source: str | None = None,
    row_names: Data = None,
    progress: Callable[[str], object] | None = None,
    random_state: Seed = 0,
) -> Evaluation:
    """Write one self-contained web page on how well a model predicts ``y``, and whether it can be relied on.

    It has a verdict in plain words, held-out scores against baselines, precision and recall by threshold, the columns
    that matter, confusion or residuals, calibration, and the coverage of sets or intervals.

    Parameters
    ----------
    X : table or dense array of shape (rows, columns)
        The rows.
    y : labels or numbers of shape (rows,)
        Their targets.
    path : str or path-like
        An existing file is replaced whole or not at all.
    full : bool, default=False
        Add the diagnostics that explain how an instance-based model behaves on this table. They take several more fits.
    show_rows : bool, default=False
        Quote rows of the table: three explained predictions, and with ``full`` the labels that look wrong. Otherwise
        the page names columns and classes, but holds no row's cells or id.
    estimator, task, cv, groups, time, sample_weight, exposure, covariates, within, level, random_state
        As for :func:`nearkin.diagnostics.evaluate`.
    target, source : str, optional
        What to call ``y`` and the table. By default ``y`` goes by its own name.
    row_names : array of shape (rows,), optional
        What to call each row that is quoted. By default the estimator's ``id_column``, or positions from 0.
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
    problem = read_problem(
        X, y, task, estimator, groups=groups, sample_weight=sample_weight, exposure=exposure, covariates=covariates
    )
    problem = dataclasses.replace(problem, target=problem.target if target is None else target, within=within)
    names = _row_names(problem, estimator, row_names)
    tell = progress or (lambda step: None)

    # The file is opened first, so that a path that cannot be written is refused before the work.
    with replacing(path) as draft, fold_warnings_ignored(), _few_threads(problem):
        tell("Scoring held-out rows")
        result = evaluate(problem, None, estimator, cv=cv, time=time, level=level, random_state=random_state)
        # The evaluation has passed these on already. The models that follow would only repeat them.
        warnings.simplefilter("ignore", LeakWarning)
        warnings.simplefilter("ignore", DriftWarning)

        tell("Weighing the columns")
        study = Study(problem, estimator, result, names, show_rows, random_state)
        content = sections.main_sections(study)
        if full:
            content.append(teaching.diagnostics_section(study, tell))
        if show_rows:
            content.append(sections.explained_predictions(study))

        tell("Writing the page")
        page = whole_page(
            "report.html",
            problem=problem,
            source=source,
            model=type(study.predictor).__name__,
            findings=sections.findings(study),
            cautions=result.cautions,
            sections=content,
            show_rows=show_rows,
            numbered=names is problem.rows,
        )
        draft.write_text(page, encoding="utf-8", errors="replace")
    return result


def _few_threads(problem: Problem) -> contextlib.AbstractContextManager[None]:
    """On a small table, BLAS's threads only spin between tiny products, and take the cores' time from the work."""
    return serial_blas() if len(problem) <= _MOST_ROWS_FOR_ONE_THREAD else contextlib.nullcontext()


def _row_names(problem: Problem, estimator: BaseEstimator | None, given: Data) -> AnyArray:
    if given is None:
        id_column = parameter_of(estimator, "id_column")
        return problem.rows if id_column is None else to_table(problem.X)[id_column].values
    names = np.asarray(given)
    if names.shape != (len(problem),):
        raise ValueError(f"row_names must have shape ({len(problem)},); got {names.shape}.")
    return names
