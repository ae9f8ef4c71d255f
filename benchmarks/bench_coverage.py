"""How often the table models' 90% intervals and sets hold the truth, beside conformalised quantile regression (CQR).

Name ``intervals`` or ``sets`` for one of the two tables. TabArena's tables are left out if the shared folder is absent.
"""

import runpy
import sys
import warnings

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.bench_suite import GROUPS, folds, is_number, load
from benchmarks.harness import DATA, print_header, print_row
from nearkin import TableClassifier, TableRegressor

LEVEL = 0.9
MOST_STORED = 12_500
MOST_ASKED = 5000


def tables():
    """Each table's name, whether its target is a number, and its splits into stored rows and queries."""
    if (path := DATA.parent / "suites" / "suites.py").exists():
        suites = runpy.run_path(str(path))
        for entry in suites["entries"]("tables"):
            if entry["task"] == "regression":
                yield entry["name"], True, [suites["table_split"](entry)]
    for name, source in GROUPS["suite"].items():
        X, y = load(*source)
        splits = [(X.iloc[train], y.to_numpy()[train], X.iloc[test], y.to_numpy()[test]) for train, test in folds(X)]
        yield name, is_number(y), splits


def sampled(split, random):
    X, y, queries, truths = split
    stored = np.sort(random.permutation(len(X))[:MOST_STORED])
    asked = np.sort(random.permutation(len(queries))[:MOST_ASKED])
    return X.iloc[stored], y[stored], queries.iloc[asked], truths[asked]


def without_weightiest(model, queries):
    weights = model.attribute_weights_
    return queries.assign(**{max(weights, key=weights.get): None})


def cqr_intervals(X, y, queries):
    """Two quantile models of LightGBM on three quarters of the rows, widened by their errors on the rest."""
    table = pd.concat([X, queries])
    table = table.astype({name: "category" for name in table if not is_number(table[name])})
    table.columns = [f"c{at}" for at in range(table.shape[1])]
    train, held_out = np.split(np.random.default_rng(0).permutation(len(X)), [len(X) * 3 // 4])
    settings = {"objective": "quantile", "n_estimators": 200, "learning_rate": 0.05, "verbose": -1, "n_jobs": 1}
    low, high = (
        lightgbm.LGBMRegressor(alpha=alpha, **settings).fit(table.iloc[train], y[train]).predict(table)
        for alpha in (0.05, 0.95)
    )
    misses = np.sort(np.maximum(low[held_out] - y[held_out], y[held_out] - high[held_out]))
    margin = misses[int(np.ceil(LEVEL * (len(misses) + 1))) - 1]
    return np.column_stack([low - margin, high + margin])[len(X) :]


def holds(intervals, truths):
    return (intervals[:, 0] <= truths) & (truths <= intervals[:, 1])


def interval_score(intervals, truths):
    """The mean width, plus 2 / (1 - level) times the mean distance by which the truth lies outside. Lower is better."""
    low, high = intervals.T
    return np.mean(high - low + 2 / (1 - LEVEL) * (np.maximum(low - truths, 0) + np.maximum(truths - high, 0)))


def measure_intervals(splits):
    results = []
    for X, y, queries, truths in splits:
        model = TableRegressor().fit(X, y)
        ours, blanked = model.predict_interval(queries), model.predict_interval(without_weightiest(model, queries))
        results.append((truths, model.predict(queries), ours, blanked, cqr_intervals(X, y, queries)))
    truths, predictions, ours, blanked, theirs = map(np.concatenate, zip(*results, strict=True))
    fifths = np.array_split(np.argsort(predictions, kind="stable"), 5)
    cells = []
    for intervals in (ours, theirs):
        hits = holds(intervals, truths)
        worst = min(hits[fifth].mean() for fifth in fifths)
        cells += [f"{hits.mean():.1%}", f"{worst:.1%}", f"{interval_score(intervals, truths):.5g}"]
    return [*cells, f"{holds(blanked, truths).mean():.1%}"]


def measure_sets(splits):
    X, y, queries, truths = splits[0]
    model = TableClassifier().fit(X, y)
    usual, blanked, per_class = (
        np.array([truth in labels for truth, labels in zip(truths, sets, strict=True)])
        for sets in (
            model.predict_set(queries),
            model.predict_set(without_weightiest(model, queries)),
            model.predict_set(queries, per_class=True),
        )
    )
    is_rarest = truths == pd.Series(y).value_counts().idxmin()
    return [f"{hits.mean():.1%}" for hits in (usual, blanked, usual[is_rarest], per_class[is_rarest])]


def main(parts):
    warnings.simplefilter("ignore", UserWarning)
    random, everything = np.random.default_rng(0), list(tables())
    if "intervals" in parts:
        ours, theirs = ("covers", "worst fifth", "score"), ("CQR covers", "its worst fifth", "its score")
        print_header("Intervals at 90%", "table", *ours, *theirs, "covers, weightiest column blank")
        for name, is_regression, splits in everything:
            if is_regression:
                print_row(name, *measure_intervals([sampled(split, random) for split in splits]))
    if "sets" in parts:
        print_header("Sets at 90%", "table", "covers", "weightiest column blank", "rarest class", "with `per_class`")
        for name, is_regression, splits in everything:
            if not is_regression:
                print_row(name, *measure_sets(splits))


if __name__ == "__main__":
    main(sys.argv[1:] or ("intervals", "sets"))
