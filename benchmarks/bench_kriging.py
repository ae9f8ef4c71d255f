"""Kriging beside PyKrige, and its accuracy with no tuning: python -m benchmarks.bench_kriging [section ...]"""

import runpy
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

import nearkin
from benchmarks.harness import DATA, best_time, print_header, print_row

VARIOGRAM = {"nugget": 0.01, "partial_sill": 1.0, "range": 200.0}
# The greatest RMSE, and the least and the greatest share that the 95% intervals may cover.
SPATIAL_TARGETS = {
    "heaton_satellite": (1.30, 0.93, 0.97),
    "sic2004_routine": (12.6, 0.91, 0.98),
    "sic2004_emergency": (60, 0.91, 0.98),
    "sic97": (55, 0.91, 0.98),
}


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


def peak_megabytes(code):
    """The peak of resident memory while a process of its own runs this code. Only Linux reports it."""
    if sys.platform != "linux":
        return float("nan")
    code = f"from benchmarks.bench_kriging import *; {code}; print(open('/proc/self/status').read())"
    status = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def spatial_scores(name):
    suites = runpy.run_path(str(DATA.parent / "suites" / "suites.py"))
    entry = next(each for each in suites["entries"]("spatial") if each["name"] == name)
    with warnings.catch_warnings(action="ignore", category=nearkin.OutlierWarning):
        return suites["spatial_scores"](entry, nearkin.KrigingRegressor())


def spatial():
    """Public surveys, each with the test sites of its own comparison. The time includes reading the file."""
    print_header("Public surveys, with no argument", "set", "RMSE", "95% intervals cover", "s")
    for name, (greatest_error, least_cover, most_cover) in SPATIAL_TARGETS.items():
        seconds, (error, cover) = best_time(lambda: spatial_scores(name), repeats=2)  # noqa: B023
        print_row(name, f"{error:.4g}", f"{cover:.1%}", seconds)
        assert error <= greatest_error, (name, error)
        assert least_cover <= cover <= most_cover, (name, cover)


def memory():
    print_header("Memory", "work", "peak of the whole process, MB")
    for work, code, limit in [
        ("10,000 sites, 250,000 cells, 32 neighbours", "ours(*survey(10_000, 500), 32)", 500),
        ("heaton_satellite", "spatial_scores('heaton_satellite')", 1_000),
    ]:
        peak = peak_megabytes(code)
        print_row(work, peak)
        assert not peak > limit, (work, peak)


def clusters():
    """Sites in 30 tight clusters on a smooth field, on both sides of the size at which one system gives way."""
    random = np.random.default_rng(0)
    centres, cells = random.uniform(0, 10, (30, 2)), random.uniform(0, 10, (2_000, 2))
    X = centres[np.arange(20_000) % 30] + random.normal(0, 0.1, (20_000, 2))
    y, truth = (10 + 6 * np.sin(each[:, 0] / 2) * np.cos(each[:, 1] / 3) for each in (X, cells))
    y += random.normal(0, 0.01, len(y))
    print_header("RMSE between clusters", "sites", "kriging", "with 32 neighbours", "spline", "with 32 neighbours")
    for sites in (1_950, 2_100, 4_900, 5_100, 20_000):
        models = [nearkin.KrigingRegressor(n_neighbors=k) for k in ("auto", 32)]
        models += [nearkin.RBFInterpolant(smoothing="auto", n_neighbors=k) for k in ("auto", 32)]
        with warnings.catch_warnings(action="ignore"):
            errors = [model.fit(X[:sites], y[:sites]).predict(cells) - truth for model in models]
        print_row(f"{sites:,}", *np.sqrt(np.mean(np.square(errors), axis=1)).tolist())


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
    for section in (spatial, clusters, speed, memory, meuse, coverage):
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            section()
