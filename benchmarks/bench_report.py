"""The time to write the report, beside that of one fit, and the diagnostics on large arrays."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import DATA, best_time, print_header, print_row
from nearkin import TableRegressor, diagnostics, write_report


def california():
    """Above 5,000 rows the report scores one fold, and below that five, so both sizes are timed."""
    houses = pd.read_csv(DATA / "california_housing.csv.gz").sample(frac=1, random_state=0)
    print_header("The report on California housing", "rows", "one fit, s", "report, s", "in fits", "`full=True`, s")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "report.html"
        prices = houses.pop("median_house_value")
        # A first report loads the libraries and the compiled code, and is not timed.
        write_report(houses[:300], prices[:300], path, full=True)
        for rows in (3000, len(houses)):
            X, y = houses[:rows], prices[:rows]
            fit, _ = best_time(partial(TableRegressor().fit, X, y), repeats=1)
            default, result = best_time(partial(write_report, X, y, path), repeats=1)
            full, _ = best_time(partial(write_report, X, y, path, full=True), repeats=1)
            assert result.score > 0.7 and "could not be worked out" not in path.read_text(encoding="utf-8")
            print_row(f"{rows:,}", fit, default, f"{default / fit:.1f}", full)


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
