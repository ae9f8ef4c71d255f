"""Least squares, RBF networks and RBF interpolation: python -m benchmarks.bench_rbf [section ...]"""

import json
import pickle
import sys
import threading

import numpy as np
import pandas as pd
import psutil
from scipy.interpolate import RBFInterpolator
from sklearn.linear_model import LinearRegression

import nearkin
from benchmarks.harness import DATA, best_time, print_header, print_row


def waves(rows, columns, seed, noise=0.0):
    random = np.random.default_rng(seed)
    X = random.uniform(0, 1, (rows, columns))
    return X, np.sin(6 * X[:, 0]) * np.cos(4 * X[:, 1]) + X[:, -1] + noise * random.normal(size=rows)


def rms(predictions, truth):
    return float(np.sqrt(np.mean((predictions - truth) ** 2)))


def interpolation():
    print_header(
        "RBFInterpolant, thin plate spline, fit + predict", "2-D work", "nearkin, s", "SciPy, s", "lead", "gap"
    )
    for sites, count, k in [(50_000, 20_000, 30), (4_000, 20_000, None)]:
        (X, y), queries = waves(sites, 2, 0), waves(count, 2, 1)[0]
        model = nearkin.RBFInterpolant(n_neighbors=k)
        model.fit(X[:2000], y[:2000]).predict(queries[:2000])
        ours, found = best_time(lambda: model.fit(X, y).predict(queries))  # noqa: B023
        theirs, expected = best_time(lambda: RBFInterpolator(X, y, neighbors=k)(queries), budget=3)  # noqa: B023
        gap = float(np.abs(found - expected).max())
        assert gap < 1e-8, gap
        print_row(f"{sites:,} sites, {count:,} queries, {k or 'all'} neighbours", ours, theirs, theirs / ours, gap)


def streaming():
    print_header(
        "RBFNetworkRegressor, 500 units", "rows x columns", "fit, s", "memory beyond the data, MB", "RMS error"
    )
    nearkin.RBFNetworkRegressor(10).fit(*waves(50, 10, 0))
    (X, y), (queries, truth) = waves(1_000_000, 10, 0, noise=0.1), waves(10_000, 10, 1)
    process, done = psutil.Process(), threading.Event()
    readings = [process.memory_info().rss]

    def watch():
        while not done.wait(0.005):
            readings.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds, model = best_time(lambda: nearkin.RBFNetworkRegressor(500, random_state=0).fit(X, y), repeats=1)
    done.set()
    extra = (max(readings) - readings[0]) / 1e6
    assert extra < 1000, extra
    print_row("1,000,000 x 10", seconds, round(extra), rms(model.predict(queries), truth))


def least_squares():
    print_header("LeastSquaresRegressor, fit", "rows x columns", "qr, s", "normal, s", "scikit-learn, s")
    nearkin.LeastSquaresRegressor().fit(*waves(50, 2, 0))
    for rows, columns in [(1_000_000, 10), (100_000, 200)]:
        X, y = waves(rows, columns, 0)
        models = [nearkin.LeastSquaresRegressor(), nearkin.LeastSquaresRegressor(solver="normal"), LinearRegression()]
        seconds = [best_time(lambda: model.fit(X, y), budget=1.5)[0] for model in models]  # noqa: B023
        assert all(np.allclose(model.coef_, models[-1].coef_, atol=1e-10) for model in models)
        print_row(f"{rows:,} x {columns}", *seconds)


def nist():
    def digits(values, certified):
        errors = np.abs(np.subtract(values, certified)) / np.where(certified, np.abs(certified), 1.0)
        return f"{max(0.0, -np.log10(max(errors.max(), 1e-15))):.1f}"

    print_header("Correct digits on NIST's sets", "set", "coefficients", "standard errors", "numpy.linalg.lstsq")
    for name, case in json.loads((DATA.parent / "reference/nist_strd_certified.json").read_text()).items():
        table, intercept = pd.read_csv(DATA / case["data"]), case["terms"][0] == "1"
        X, y, first = table.drop(columns="y").to_numpy(float), table["y"].to_numpy(float), int(not intercept)
        degree = (len(case["terms"]) - intercept) // X.shape[1]
        model = nearkin.LeastSquaresRegressor(degree, fit_intercept=intercept).fit(X, y)
        design = np.column_stack([np.ones(len(X)), *(X**power for power in range(1, degree + 1))])[:, first:]
        print_row(
            name,
            digits([model.intercept_, *model.coef_][first:], case["coefficients"]),
            digits([model.intercept_std_error_, *model.std_errors_][first:], case["std_errors"]),
            digits(np.linalg.lstsq(design, y)[0], case["coefficients"]),
        )


def letter():
    table = pd.read_csv(DATA / "letter.csv")
    X, y = table.drop(columns=["lettr", "split"]).to_numpy(float), table["lettr"].to_numpy(str)
    X = (X - X[:16_000].mean(axis=0)) / X[:16_000].std(axis=0)
    return X[:16_000], y[:16_000], X[16_000:], y[16_000:]


def defaults():
    print_header("Untuned RBF models", "data", "model", "measure", "result")
    nodes = pd.read_csv(DATA / "franke100.csv").to_numpy()
    grid = pd.read_csv(DATA.parent / "reference/franke_grid.csv").to_numpy()

    def error(model):
        return rms(model.fit(nodes[:, :2], nodes[:, 2]).predict(grid[:, :2]), grid[:, 2])

    errors = [error(nearkin.RBFNetworkRegressor(50, random_state=seed)) for seed in range(20)]
    print_row("Franke", "network, 50 units", "RMS error, median of 20 seeds", float(np.median(errors)))
    print_row("Franke", "network, 50 units", "RMS error, worst of 20 seeds", max(errors))
    refined = nearkin.RBFNetworkRegressor(50, refine_iterations=50, random_state=0)
    print_row("Franke", "network, 50 units, 50 steps of refinement", "RMS error", error(refined))
    print_row("Franke", "interpolant, multiquadric", "RMS error", error(nearkin.RBFInterpolant("multiquadric")))
    X, y, queries, truth = letter()
    model = nearkin.RBFNetworkClassifier(1000, random_state=0).fit(X, y)
    right, confidence = model.predict(queries) == truth, model.predict_proba(queries).max(axis=1)
    gaps = np.bincount((confidence * 10).astype(int), confidence - right)
    print_row("letter", "network, 1,000 units", "accuracy", f"{right.mean():.4f}")
    print_row("letter", "network, 1,000 units", "calibration error, 10 bins", float(np.abs(gaps).sum() / len(right)))


def eager_and_lazy():
    for rows, columns in [(2_000, 2), (200_000, 2), (200_000, 8)]:
        title = f"Eager and lazy: {rows:,} x {columns}, noise 0.1, 20,000 queries"
        print_header(title, "model", "fit, s", "predict, s", "pickle, kB", "RMS error")
        (X, y), (queries, truth) = waves(rows, columns, 0, noise=0.1), waves(20_000, columns, 1)
        k = 10 if rows < 10_000 or columns > 2 else 100
        for model in [
            nearkin.RBFNetworkRegressor(200, random_state=0),
            nearkin.KNeighborsRegressor(k),
            nearkin.LoessRegressor(n_neighbors=20 * k),
        ]:
            model.fit(X[:2000], y[:2000]).predict(queries[:2000])
            fitting, _ = best_time(lambda: model.fit(X, y), budget=0.5)  # noqa: B023
            size = round(len(pickle.dumps(model)) / 1000)
            predicting, found = best_time(lambda: model.predict(queries), budget=0.5)  # noqa: B023
            print_row(f"`{model}`", fitting, predicting, f"{size:,}", rms(found, truth))


if __name__ == "__main__":
    sections = [streaming, interpolation, least_squares, eager_and_lazy, *([nist, defaults] if DATA.is_dir() else [])]
    for section in sections:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
