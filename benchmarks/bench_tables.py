"""The table models beside a random forest: accuracy, coverage, fit time, memory and the cost of a change.

Name some parts to run only those: ``python -m benchmarks.bench_tables speed large``. ``further`` runs only if named.
"""

import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
import psutil

from benchmarks.bench_suite import GROUPS, covered, load
from benchmarks.harness import DATA, best_time, print_header, print_row
from benchmarks.table_sets import ACCURACY_TARGETS, FURTHER, OTHER_TARGETS, folds, forest, is_regression
from nearkin import TableClassifier, TableRegressor

LEVELS = (0.8, 0.9, 0.95)


def model_for(X, y):
    return TableRegressor() if is_regression(y) else TableClassifier()


def compare(name, X, y):
    """Print and return the mean scores of the table model and of the forest."""
    scores = [
        np.mean([make(X, y).fit(X.iloc[a], y.iloc[a]).score(X.iloc[b], y.iloc[b]) for a, b in folds(X)])
        for make in (model_for, forest)
    ]
    print_row(name, "R²" if is_regression(y) else "accuracy", *(f"{score:.3f}" for score in scores))
    return scores


def accuracy():
    print_header("Raw tables", "table", "score", "nearkin", "random forest")
    means = np.mean([compare(name, *make()) for name, make in ACCURACY_TARGETS.items()], axis=0)
    print_row("**mean of these six**", "accuracy", *(f"**{mean:.3f}**" for mean in means))
    for name, make in OTHER_TARGETS.items():
        compare(name, *make())


def further():
    print_header("Further tables", "table", "score", "nearkin", "random forest")
    for name, make in FURTHER.items():
        compare(name, *make())


def speed():
    print_header(
        "Fit time and coverage", "table", "fit (s)", "forest's fit (s)", *(f"{at:.0%} covers" for at in LEVELS)
    )
    for name in ("California housing", "letter"):
        X, y = (ACCURACY_TARGETS | OTHER_TARGETS)[name]()
        train, test = folds(X)[0]
        rows, targets, new, truths = X.iloc[train], y.iloc[train], X.iloc[test], y.iloc[test].to_numpy()
        (ours, model), (theirs, _) = (
            best_time(partial(make(X, y).fit, rows, targets), 2) for make in (model_for, forest)
        )
        print_row(name, ours, theirs, *(f"{covered(model, new, truths, level).mean():.1%}" for level in LEVELS))


def large_table(rows):
    """20 numbers with missing cells, 3 categories and a date. Five of the columns matter."""
    r = np.random.default_rng(0)
    X = pd.DataFrame(r.normal(size=(rows, 20))).add_prefix("x")
    codes = {levels: r.integers(levels, size=rows) for levels in (3, 12, 5000)}
    y = np.sin(2 * X.x0) + X.x1 * X.x2 + (codes[3] == 1) + r.normal(size=5000)[codes[5000]] + r.normal(0, 0.3, rows)
    X = X.mask(r.random(X.shape) < 0.01)
    for levels, each in codes.items():
        X[f"kind{levels}"] = np.array([f"k{level}" for level in range(levels)], dtype=object)[each]
    return X.assign(day=np.datetime64("2020-01-01") + r.integers(1500, size=rows)), y


def with_peak_memory(work):
    """The seconds that ``work`` takes, and the gigabytes by which it raises the resident memory at most."""
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    watcher, start = threading.Thread(target=watch), time.perf_counter()
    watcher.start()
    try:
        work()
    finally:
        done.set()
        watcher.join()
    return time.perf_counter() - start, (max(readings) - readings[0]) / 1e9


def large(rows=1_000_000, changes=100):
    columns = "fit (s)", "memory beyond the data (GB)", "R²", "add, predict, remove one row (ms)", "share of a fit"
    print_header(f"{rows:,} rows of 24 columns", *columns)
    X, y = large_table(rows + 2000)
    model, train, new = TableRegressor(), X[:rows], X[rows:]
    seconds, memory = with_peak_memory(lambda: model.fit(train, y[:rows]))
    score = model.score(new, y[rows:])
    assert score > 0.8, score

    def change():
        for row in range(changes):
            model.add(new[row : row + 1], [0.0]).predict(new[:1])
            model.remove([row])

    each = best_time(change, 1)[0] / changes
    print_row(seconds, memory, score, 1000 * each, f"{each / seconds:.2%}")


def categories(rows=10_000, columns=200, levels=10):
    """A table of categories beside the same table as numbers."""
    print_header(f"{rows:,} rows of {columns} columns", "columns", "fit (s)", "predict 2,000 (s)", "R²")
    r = np.random.default_rng(0)
    numbers = pd.DataFrame(r.normal(size=(rows + 2000, columns))).add_prefix("x")
    y = numbers.x0 + np.sin(2 * numbers.x1) + numbers.x2 * numbers.x3 + r.normal(0, 0.3, len(numbers))
    words = numbers.apply(lambda column: pd.qcut(column, levels, [f"k{at}" for at in range(levels)]).astype(str))
    for name, X in {"numbers": numbers, f"categories of {levels} levels": words}.items():
        fitting, model = best_time(partial(TableRegressor().fit, X[:rows], y[:rows]), 1)
        print_row(name, fitting, *best_time(partial(model.score, X[rows:], y[rows:]), 1))


def record():
    print_header("One row of ames from a dict", "predict (ms)", "explain and print (ms)")
    X, y = load(*GROUPS["suite"]["ames"])
    model, rows = TableRegressor().fit(X[200:], y[200:]), X[:200].to_dict("records")
    with warnings.catch_warnings(action="ignore"):
        times = [best_time(partial(model.predict, row), 1)[0] for row in rows]
        print_row(1000 * np.median(times), 1000 * best_time(lambda: str(model.explain(rows[0])))[0])


def main(names=("large", "categories", "record", "speed", "accuracy")):
    TableRegressor(local_model="linear").fit(*large_table(3000))  # Loads the compiled code.
    for name in names:
        if name in ("large", "categories", "record") or DATA.is_dir():
            {part.__name__: part for part in (accuracy, further, speed, large, categories, record)}[name]()


if __name__ == "__main__":
    main(*([sys.argv[1:]] if sys.argv[1:] else []))
