"""The time to write the report on California housing, step by step, and the diagnostics on large arrays."""

import tempfile
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import DATA, best_time, print_header, print_row
from nearkin import diagnostics, write_report


def california():
    X = pd.read_csv(DATA / "california_housing.csv.gz")
    y, steps = X.pop("median_house_value"), []

    def note(step):
        steps.append((step, time.perf_counter()))

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.html"
        first, _ = best_time(lambda: write_report(X, y, path), repeats=1)
        result = write_report(X, y, path, progress=note)
        note("end")
        page = path.read_text(encoding="utf-8")
    assert result.score > 0.8 and "could not be worked out" not in page
    print_header("The report on California housing (20,640 rows)", "step", "seconds")
    for (step, start), (_, end) in pairwise(steps):
        print_row(step, end - start)
    print_row(f"**all** ({len(page) / 1000:.0f} kB)", steps[-1][1] - steps[0][1])
    print_row("all, in the process's first run, with any compiling", first)


def large_arrays(rows=200_000):
    r = np.random.default_rng(0)
    y = r.integers(2, size=rows)
    X = r.normal(size=(rows, 2)) + np.outer(y, [2, 0])
    checks = {
        "bayes_error_bounds": lambda result: result.lower < 0.1587 < result.upper,
        "suspect_labels": lambda result: ((X[result.rows, 0] > 1) != y[result.rows]).mean() > 0.9,
        "condense": lambda result: len(result) < rows / 2,
        "voronoi_cells": lambda result: np.isclose(
            result.areas.sum(), np.ptp(np.reshape(result.box, (2, 2)), 0).prod()
        ),
    }
    print_header(f"Diagnostics on two overlapping Gaussians, {rows:,} x 2", "tool", "seconds")
    for name, check in checks.items():
        arguments = (X,) if name == "voronoi_cells" else (X, y)
        seconds, result = best_time(lambda: getattr(diagnostics, name)(*arguments), repeats=2, budget=5)  # noqa: B023
        assert check(result), name
        print_row(f"`{name}`", seconds)


if __name__ == "__main__":
    if DATA.is_dir():
        california()
    large_arrays()
