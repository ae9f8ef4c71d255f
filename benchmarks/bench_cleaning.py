"""The cleaning tools and the rest of scikit-learn's family, beside scikit-learn and Splink.

``python -m benchmarks.bench_cleaning speed`` runs one part. The last lines name them all.
"""

import importlib.util
import sys
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pandas as pd
from sklearn import ensemble, impute, neighbors
from sklearn.metrics import roc_auc_score

import nearkin
from benchmarks import splink_peer
from benchmarks.cleaning_sets import linkage_f1, outlier_auc, sets_of
from benchmarks.harness import best_time, print_header, print_row
from benchmarks.table_sets import TWELVE, load
from tests.data.people import people_with_copies


def suite_tables(most_rows=None):
    """The twelve tables of the suite, each with its target as a column."""
    for name, source in TWELVE.items():
        table = pd.concat(load(*source), axis=1)
        is_long = most_rows and len(table) > most_rows
        yield name, table.sample(most_rows, random_state=0).reset_index(drop=True) if is_long else table


def with_gaps(table, share=0.2):
    return table.mask(np.random.default_rng(0).random(table.shape) < share)


def as_numbers(table):
    """Each column standardised or one-hot, with NaN for its gaps."""
    return {
        name: ((cells - cells.mean()) / (cells.std() or 1)).to_frame()
        if pd.api.types.is_numeric_dtype(cells)
        else pd.get_dummies(cells, dtype=float).mask(cells.isna(), axis=0)
        for name, cells in table.items()
    }


def filled_by_scikit_learn(table, rows):
    """Some rows, filled from them all. The time is in proportion to their number."""
    parts = as_numbers(table)
    points = np.hstack(list(parts.values()))
    filled = impute.KNNImputer().fit(points).transform(points[rows])
    blocks = np.split(filled, np.cumsum([part.shape[1] for part in parts.values()]), axis=1)
    columns = {}
    for (name, cells), block in zip(table.items(), blocks, strict=False):
        is_number = pd.api.types.is_numeric_dtype(cells)
        columns[name] = block[:, 0] * cells.std() + cells.mean() if is_number else parts[name].columns[block.argmax(1)]
    return pd.DataFrame(columns, table.index[rows])


def fill_errors(table, gappy, filled):
    """Over the hidden cells: the RMSE of numbers in standard units, and the share of wrong categories."""
    hidden, numbers = (gappy.isna() & table.notna()).loc[filled.index], table.select_dtypes("number").columns
    deviations, table = table[numbers].std(), table.loc[filled.index]
    words = table.columns.difference(numbers)
    squares = (((filled[numbers] - table[numbers]) / deviations) ** 2)[hidden[numbers]]
    wrong = (filled[words].to_numpy() != table[words].to_numpy())[hidden[words].to_numpy(bool)]
    return np.array([np.sqrt(np.nanmean(squares)), wrong.mean() if len(words) else np.nan])


def speed():
    random = np.random.default_rng(0)
    wide, gappy = random.normal(size=(100_000, 16)), random.normal(size=(20_000, 20))
    gappy[random.random(gappy.shape) < 0.1] = np.nan
    cloud, cube = random.normal(size=(60_000, 3)), random.random((1_100_000, 3))

    def density(bandwidth):
        return lambda of: np.exp(
            of.KernelDensity(bandwidth=bandwidth).fit(cloud[:50_000]).score_samples(cloud[50_000:])
        )

    jobs = {
        "`LocalOutlierFactor`, 100,000 x 16": lambda of: (
            of.LocalOutlierFactor(n_jobs=-1).fit(wide).negative_outlier_factor_
        ),
        "`KNNImputer`, 20,000 x 20, 10% missing": lambda of: getattr(
            of, "KNNImputer", impute.KNNImputer
        )().fit_transform(gappy),
        "`KernelDensity`, 50,000 x 3, 10,000 queries, bandwidth 1": density(1.0),
        "the same, bandwidth 0.2": density(0.2),
        "`KDTree`, 1,000,000 x 3, 100,000 queries, k = 10": lambda of: of.KDTree(cube[: 10**6]).query(
            cube[10**6 :], 10
        )[0],
    }
    print_header("scikit-learn's family, fit + query", "job", "nearkin (s)", "scikit-learn (s)", "lead")
    for title, job in jobs.items():
        job(nearkin)
        (ours, answer), (theirs, expected) = (
            best_time(lambda of=of, job=job: job(of), 3, 2) for of in (nearkin, neighbors)
        )
        np.testing.assert_allclose(answer, expected, rtol=1e-6, atol=1e-11)
        print_row(title, ours, theirs, f"{theirs / ours:.1f}x")


def errors(judged=3000):
    """Both fill from the whole table, and are judged on the same rows. The peer's time is projected from those."""
    columns = [f"{kind}, {who}" for kind in ("RMSE", "wrong", "seconds") for who in ("nearkin", "`KNNImputer`")]
    print_header("Filling 20% of the cells", "table", "rows", *columns)
    nearkin.TableImputer().fit_transform(with_gaps(nearkin.load_penguins()))
    gains = []
    for name, table in suite_tables():
        gappy, rows = with_gaps(table), np.random.default_rng(1).permutation(len(table))[:judged]
        seconds, filled = best_time(partial(nearkin.TableImputer().fit_transform, gappy), 1)
        peer_seconds, expected = best_time(partial(filled_by_scikit_learn, gappy, rows), 1)
        ours, theirs = (fill_errors(table, gappy, each) for each in (filled.iloc[rows], expected))
        gains.append(1 - ours / theirs)
        times = seconds, peer_seconds * len(table) / len(rows)
        print_row(name, f"{len(table):,}", ours[0], theirs[0], ours[1], theirs[1], *times)
    print("\nMean cut in error: {:.1%} for numbers, {:.1%} for categories.".format(*np.nanmean(gains, axis=0)))


def linkage():
    """Each time includes reading the files and scoring the result."""
    print_header("Record linkage without labels", "set", "F1, nearkin", "F1, Splink", "nearkin (s)", "Splink (s)")
    nearkin.near_duplicates(people_with_copies(5000, 50)[0])
    for entry in sets_of("linkage"):
        seconds, score = best_time(partial(linkage_f1, entry, nearkin.near_duplicates, nearkin.match_rows), 1)
        peer_seconds = peer_score = "not installed"
        if importlib.util.find_spec("splink"):
            peers = (partial(each, entry["name"]) for each in (splink_peer.near_duplicates, splink_peer.match_rows))
            peer_seconds, peer_score = best_time(partial(linkage_f1, entry, *peers), 1)
        print_row(entry["name"], score, peer_score, seconds, peer_seconds)


def false_joins():
    """The last column tells true copies: in `concrete`, some mixes were entered again with their numbers rounded."""
    print_header("Rows joined in tables without exact copies", "table", "rows", "rows in groups", "largest difference")
    for name, table in suite_tables():
        distinct = table.drop_duplicates()
        found = nearkin.near_duplicates(distinct)
        groups = distinct.select_dtypes("number").iloc[found["id"]].groupby(found["group"].to_numpy())
        largest = (groups.max() - groups.min()).max(axis=None) if len(found) else ""
        print_row(name, f"{len(distinct):,}", len(found), largest)


def outliers():
    print_header("ADBench, ROC AUC", "set", "nearkin", "`IsolationForest`")
    contenders = (
        lambda X: -nearkin.TableOutlierDetector().fit(X).scores_,
        lambda X: -ensemble.IsolationForest(random_state=0).fit(X).score_samples(X),
    )
    areas = []
    for entry in sets_of("outliers"):
        areas.append([outlier_auc(entry, each) for each in contenders])
        print_row(entry["name"], *areas[-1])
    if areas:
        print_row("mean", *np.mean(areas, axis=0))


def planted():
    """One row in fifty gets a number moved by five standard deviations, or every other cell from another row."""
    print_header("Finding spoiled rows, ROC AUC", "table", "nearkin", "`LocalOutlierFactor`", "`IsolationForest`")
    areas = []
    for name, table in suite_tables(most_rows=3000):
        random, numbers = np.random.default_rng(0), table.select_dtypes("number").columns
        table = table.astype(dict.fromkeys(numbers, float))
        spoiled = random.choice(len(table), len(table) // 50, replace=False)
        for row, column in zip(spoiled[::2], random.choice(numbers, len(spoiled)), strict=False):
            table.loc[row, column] = table[column].mean() + 5 * table[column].std()
        for row in spoiled[1::2]:
            table.iloc[row, ::2] = table.iloc[random.integers(len(table)), ::2]
        points = np.nan_to_num(np.hstack(list(as_numbers(table).values())))
        scores = (
            nearkin.TableOutlierDetector().fit(table).scores_,
            neighbors.LocalOutlierFactor().fit(points).negative_outlier_factor_,
            ensemble.IsolationForest(random_state=0).fit(points).score_samples(points),
        )
        areas.append([roc_auc_score(table.index.isin(spoiled), -each) for each in scores])
        print_row(name, *areas[-1])
    if areas:
        print_row("mean", *np.mean(areas, axis=0))


def growth():
    print_header("Long tables", "job", "rows", "seconds", "peak (MB)")
    nearkin.near_duplicates(people_with_copies(5000, 50)[0])
    for rows in (20_000, 200_000):
        work = partial(nearkin.near_duplicates, people_with_copies(rows, rows // 100)[0])
        seconds, _ = best_time(work, 1)
        tracemalloc.start()
        work()
        megabytes = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
        print_row("`near_duplicates`, six columns on people", f"{rows:,}", seconds, f"{megabytes:.0f}")
    X = np.random.default_rng(0).normal(size=(10**6, 10))
    seconds, _ = best_time(partial(nearkin.TableOutlierDetector().fit, X), 1)
    print_row("`TableOutlierDetector`, ten Gaussian columns", f"{len(X):,}", seconds, "")


if __name__ == "__main__":
    warnings.simplefilter("ignore", nearkin.CellWarning)
    for part in (speed, errors, linkage, false_joins, outliers, planted, growth):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
