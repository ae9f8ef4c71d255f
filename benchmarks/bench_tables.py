"""The accuracy and the speed of the table models, with their defaults.

Name some parts to run only those: ``python -m benchmarks.bench_tables tabarena twelve sizes record``. With ``--alone``,
CatBoost is not run on the twelve tables.
"""

import sys
import threading
import time
import warnings
from functools import partial

import numpy as np
import psutil
from scipy.stats import gmean
from sklearn.metrics import log_loss, root_mean_squared_error

from benchmarks.harness import best_time, print_header, print_row
from benchmarks.table_sets import TWELVE, is_number, large_table, splits_of, tabarena, wide_table
from nearkin import TableClassifier, TableRegressor

PUBLISHED = {
    "catboost_tuned": "CatBoost, tuned",
    "modernnca_tuned": "ModernNCA, tuned",
    "realmlp_tuned": "RealMLP, tuned",
    "tabpfn_3": "TabPFN-3",
}


def beside_published_results():
    entries, suites = tabarena()
    if not entries:
        return
    print_header("TabArena: error over default CatBoost's", "table", "nearkin", *PUBLISHED.values(), "our time (s)")
    results = []
    for entry in entries:
        model = TableRegressor() if entry["task"] == "regression" else TableClassifier()
        seconds, error = best_time(partial(suites["table_error"], entry, model), 1)
        results.append(np.array([error, *(entry["errors"][name] for name in PUBLISHED)]) / entry["errors"]["catboost"])
        print_row(entry["name"], *(f"{ratio:.3f}" for ratio in results[-1]), seconds)
    print_row("**geometric mean**", *(f"{ratio:.3f}" for ratio in gmean(results)), "")
    print_row("**worst table**", *(f"{ratio:.3f}" for ratio in np.max(results, axis=0)), "")
    print_row("**tables won**", *np.sum(np.less(results, 1), axis=0), "")


def ours(split):
    return split, TableRegressor() if is_number(split.y) else TableClassifier()


def catboost(split):
    from catboost import CatBoostClassifier, CatBoostRegressor

    words = [name for name in split.X if not is_number(split.X[name])]
    blanks = dict.fromkeys(words, "")
    model = CatBoostRegressor if is_number(split.y) else CatBoostClassifier
    filled = split._replace(X=split.X.fillna(blanks), queries=split.queries.fillna(blanks))
    return filled, model(cat_features=words, verbose=0, allow_writing_files=False)


def loss_and_fit_time(contender, splits):
    """The mean RMSE or log loss, and the seconds of all the fits."""
    losses, seconds = [], 0.0
    for (X, y, queries, truths), model in map(contender, splits):
        seconds += best_time(partial(model.fit, X, y), 1)[0]
        if is_number(y):
            losses.append(root_mean_squared_error(truths, model.predict(queries)))
        else:
            losses.append(log_loss(truths, model.predict_proba(queries), labels=list(model.classes_)))
    return np.mean(losses), seconds


def beside_catboost():
    print_header("Twelve tables", "table", "loss", "CatBoost's", "ratio", "fits (s)", "CatBoost's fits (s)")
    ratios, times = [], []
    for name in TWELVE:
        splits = splits_of(name)
        loss, seconds = loss_and_fit_time(ours, splits)
        their_loss, their_seconds = (np.nan, np.nan) if "--alone" in sys.argv else loss_and_fit_time(catboost, splits)
        ratios.append(loss / their_loss)
        times.append((seconds, their_seconds))
        print_row(name, f"{loss:.5g}", f"{their_loss:.5g}", f"{ratios[-1]:.3f}", seconds, their_seconds)
    print_row("**geometric mean, total**", "", "", f"{gmean(ratios):.3f}", *np.sum(times, axis=0))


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


def sizes():
    columns = "fit (s)", "memory beyond the data (GB)", "R²", "predict 2,000 (s)", "add, predict, remove one row (ms)"
    print_header("Generated tables", "rows x columns", *columns)
    for make, rows in ((wide_table, 200), (large_table, 1_000_000)):
        X, y = make(rows + 2000)
        model, stored, new = TableRegressor(), X[:rows], X[rows:]
        seconds, memory = with_peak_memory(partial(model.fit, stored, y[:rows]))
        predicting, score = best_time(partial(model.score, new, y[rows:]))

        def change(model=model, new=new):
            for row in range(20):
                model.add(new[row : row + 1], [0.0]).predict(new[:1])
                model.remove([row])

        print_row(f"{rows:,} x {X.shape[1]:,}", seconds, memory, score, predicting, 1000 * best_time(change, 1)[0] / 20)


def record():
    print_header("One row of ames from a dict", "predict (ms)", "explain and print (ms)")
    X, y, queries, _ = splits_of("ames")[0]
    model, rows = TableRegressor().fit(X, y), queries[:200].to_dict("records")
    times = [best_time(partial(model.predict, row), 1)[0] for row in rows]
    print_row(1000 * np.median(times), 1000 * best_time(lambda: str(model.explain(rows[0])))[0])


PARTS = {"tabarena": beside_published_results, "twelve": beside_catboost, "sizes": sizes, "record": record}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    TableRegressor().fit(*large_table(600))  # This loads the compiled code.
    for part in [name for name in sys.argv[1:] if name != "--alone"] or PARTS:
        PARTS[part]()
