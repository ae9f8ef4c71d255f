"""Kriging beside PyKrige, and its accuracy with no tuning: python -m benchmarks.bench_kriging [section ...]"""

import subprocess
import sys

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import nearkin
from benchmarks.harness import DATA, best_time, print_header, print_row

VARIOGRAM = {"nugget": 0.01, "partial_sill": 1.0, "range": 200.0}


def survey(sites, side):
    random = np.random.default_rng(0)
    X, ticks = random.uniform(0, 1000, (sites, 2)), np.linspace(0, 1000, side)
    y = np.sin(X[:, 0] / 50) * np.cos(X[:, 1] / 70) + random.normal(0, 0.1, sites)
    return X, y, np.column_stack([each.ravel() for each in np.meshgrid(ticks, ticks)])


def ours(X, y, cells, k, variogram=VARIOGRAM):
    model = nearkin.KrigingRegressor("exponential" if variogram else "auto", **variogram, n_neighbors=k)
    return model.fit(X, y).predict(cells, return_std=True)


def speed():
    from pykrige import OrdinaryKriging

    columns = "nearkin, s", "with the variogram fitted, s", "PyKrige set-up, s", "its kriging, s", "lead on that", "gap"
    print_header("Values and variances", "work", *columns)
    for sites, side, k, backend in [(10_000, 500, 32, "C"), (1_000, 200, None, "vectorized")]:
        X, y, cells = survey(sites, side)
        ours(X, y, cells[:2000], k, {})
        seconds, found = best_time(lambda: ours(X, y, cells, k))  # noqa: B023
        fitted, _ = best_time(lambda: ours(X, y, cells, k, {}), repeats=2)  # noqa: B023
        given = {"nugget": 0.01, "psill": 1.0, "range": 200.0}
        set_up, peer = best_time(lambda: OrdinaryKriging(*X.T, y, "exponential", given), repeats=1)  # noqa: B023
        theirs, expected = best_time(lambda: peer.execute("points", *cells.T, backend=backend, n_closest_points=k))  # noqa: B023
        gap = float(max(np.abs(found[0] - expected[0]).max(), np.abs(found[1] ** 2 - expected[1]).max()))
        assert gap < 1e-8, gap
        work = f"{sites:,} sites, {len(cells):,} cells, {k or 'all'} neighbours"
        print_row(work, seconds, fitted, set_up, theirs, theirs / seconds, gap)


def memory():
    """In a process of its own. Linux only, where VmHWM is the peak of resident memory."""
    if sys.platform == "linux":
        code = "from benchmarks.bench_kriging import *; ours(*survey(10_000, 500), 32)"
        code += "; print(open('/proc/self/status').read())"
        status = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
        print_header("Memory", "work", "peak of the whole process, MB")
        print_row("10,000 sites, 250,000 cells, 32 neighbours", peak)
        assert peak < 500, peak


def meuse():
    table = pd.read_csv(DATA / "meuse.csv")
    X, y = table[["x", "y"]], np.log(table["zinc"])
    textbook = nearkin.KrigingRegressor("spherical", nugget=0.05, partial_sill=0.59, range=897)
    print_header("Log zinc in the meuse data", "model", "leave-one-out RMSE")
    for name, model in {
        "Shepard, power 2": nearkin.ShepardRegressor().fit(X, y),
        "spline": nearkin.RBFInterpolant(smoothing="auto").fit(X, y),
        "kriging, textbook variogram": textbook.fit(X, y),
        "kriging, defaults": nearkin.KrigingRegressor().fit(X, y),
        "kriging, defaults, with sqrt(dist)": nearkin.KrigingRegressor().fit(X, y, np.sqrt(table["dist"])),
    }.items():
        print_row(name, float(np.sqrt(np.mean((model.predict(None) - y) ** 2))))


def coverage():
    """Fields of each family in turn, with random ranges and nuggets. One in three is anisotropic."""
    random, families = np.random.default_rng(0), ["exponential", "spherical", "gaussian", "matern"]
    print_header("Simulated fields", "sites", "fields", "90% intervals cover", "RMSE / that of the true variogram")
    for sites, fields in [(15, 60), (40, 60), (150, 36), (1_000, 12)]:
        scores = []
        for at in range(fields):
            X, ratio = random.random((sites + 400, 2)), random.choice([1, 1, 4])
            shape = {"nugget": random.choice([1e-6, 0.1, 0.4]), "partial_sill": 1, "range": random.uniform(0.2, 0.8)}
            true = nearkin.KrigingRegressor(families[at % 4], **shape, anisotropy=(ratio, 0)).fit(X[:2], [0, 1])
            covariances = 1 + true.nugget_ - true.semivariance(cdist(X * [1, ratio], X * [1, ratio]))
            y = np.linalg.cholesky(covariances + true.nugget_ * np.eye(len(X))) @ random.normal(size=len(X))
            low, high = nearkin.KrigingRegressor().fit(X[:sites], y[:sites]).predict_interval(X[sites:]).T
            best, truth = true.fit(X[:sites], y[:sites]).predict(X[sites:]), y[sites:]
            excess = np.linalg.norm((low + high) / 2 - truth) / np.linalg.norm(best - truth)
            scores.append([np.mean((low < truth) & (truth < high)), excess])
        print_row(f"{sites:,}", fields, *np.mean(scores, axis=0).tolist())


if __name__ == "__main__":
    for section in (speed, memory, meuse, coverage):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
