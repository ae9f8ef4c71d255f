"""How often the table models' 90% intervals and sets hold the truth, beside conformalised quantile regression (CQR).

Name some parts to run only those: ``python -m benchmarks.bench_coverage intervals sets decisions``.
"""

import sys
import warnings

import lightgbm
import numpy as np
import pandas as pd
from sklearn.metrics import mean_absolute_error, mean_poisson_deviance

from benchmarks.harness import print_header, print_row
from benchmarks.table_sets import TWELVE, is_number, policies, splits_of, tabarena
from nearkin import TableClassifier, TableRegressor

LEVEL = 0.9
MOST_QUERIES = 5000
MOST_BLANKED = 1500


def regression_tables():
    """Each table's name, and its splits into stored rows and queries."""
    entries, suites = tabarena()
    for entry in entries:
        if entry["task"] == "regression":
            yield entry["name"], [suites["table_split"](entry)]
    for name in TWELVE:
        splits = splits_of(name)
        if is_number(splits[0].y):
            yield name, splits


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
    for X, y, all_queries, all_truths in splits:
        model, queries, truths = TableRegressor().fit(X, y), all_queries[:MOST_QUERIES], all_truths[:MOST_QUERIES]
        blanked = model.predict_interval(without_weightiest(model, queries[:MOST_BLANKED]))
        ours, theirs = model.predict_interval(queries), cqr_intervals(X, y, queries)
        results.append((truths, model.predict(queries), ours, holds(blanked, truths[:MOST_BLANKED]), theirs))
    truths, predictions, ours, blanked_hits, theirs = map(np.concatenate, zip(*results, strict=True))
    fifths = np.array_split(np.argsort(predictions, kind="stable"), 5)
    cells = []
    for intervals in (ours, theirs):
        hits = holds(intervals, truths)
        worst = min(hits[fifth].mean() for fifth in fifths)
        cells += [f"{hits.mean():.1%}", f"{worst:.1%}", f"{interval_score(intervals, truths):.5g}"]
    return [*cells, f"{blanked_hits.mean():.1%}"]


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


def intervals():
    ours, theirs = ("covers", "worst fifth", "score"), ("CQR covers", "its worst fifth", "its score")
    print_header("Intervals at 90%", "table", *ours, *theirs, "covers, weightiest column blank")
    for name, splits in regression_tables():
        print_row(name, *measure_intervals(splits))


def sets():
    print_header("Sets at 90%", "table", "covers", "weightiest column blank", "rarest class", "with `per_class`")
    for name in TWELVE:
        splits = splits_of(name)
        if not is_number(splits[0].y):
            print_row(name, *measure_sets(splits))


def decisions():
    print_header("What rules cost, and rates beside LightGBM", "case", "measure", "ratio")
    X, y, queries, truths = splits_of("ames")[0]
    usual = mean_absolute_error(truths, TableRegressor().fit(X, y).predict(queries))
    rising = dict.fromkeys(["Gr_Liv_Area", "Lot_Area", "Year_Built"], 1)
    models = {"six comparables": TableRegressor(6), "three monotone columns": TableRegressor(monotonic_cst=rising)}
    for name, model in models.items():
        error = mean_absolute_error(truths, model.fit(X, y).predict(queries))
        print_row(f"ames, {name}", "mean absolute error over the default's", f"{error / usual:.3f}")

    for rows in (3000, 20_000):
        X, claims, years = policies(rows + 10_000)
        stored, new = slice(rows), slice(rows, None)
        model = TableRegressor().fit(X[stored], claims[stored], exposure=years[stored])
        peer = lightgbm.LGBMRegressor(objective="poisson", learning_rate=0.05, num_leaves=8, verbose=-1, n_jobs=1)
        peer.fit(X[stored], (claims / years)[stored], sample_weight=years[stored])
        ours = mean_poisson_deviance(claims[new], model.predict(X[new], exposure=years[new]))
        theirs = mean_poisson_deviance(claims[new], peer.predict(X[new]) * years[new])
        print_row(f"claims of {rows:,} policies", "Poisson deviance over LightGBM's", f"{ours / theirs:.3f}")


PARTS = {"intervals": intervals, "sets": sets, "decisions": decisions}

if __name__ == "__main__":
    warnings.simplefilter("ignore", UserWarning)
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
