"""Whole processes, first and later runs, after installing this checkout into a new environment.

python -m benchmarks.bench_startup [ENVIRONMENT]    (an environment that has nearkin already saves the install)
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

from benchmarks.harness import print_header, print_row
from nearkin.io.penguins import PENGUINS_PATH

ROUNDS = 3
IRIS = """
from sklearn.datasets import load_iris
from {} import KNeighborsClassifier
X, y = load_iris(return_X_y=True)
assert KNeighborsClassifier().fit(X, y).score(X, y) > 0.95
"""
SURFACE = """
import numpy as np, nearkin
X = np.random.default_rng(0).random((300, 2))
y = np.sin(3 * X[:, 0]) + X[:, 1]
assert nearkin.{}().fit(X[50:], y[50:]).score(X[:50], y[:50]) > 0.8
"""
TABLE = """
import nearkin
penguins = nearkin.load_penguins()
X, y = penguins.drop(columns="species"), penguins["species"]
assert "Adelie" in str(nearkin.TableClassifier().fit(X[1:], y[1:]).explain(X[:1]))
"""
LARGE = """
import numpy as np
from {} import KNeighborsClassifier
X = np.random.default_rng(0).normal(size=(120_000, 64))
y = X[:, 0] > 0
assert KNeighborsClassifier().fit(X[20_000:], y[20_000:]).score(X[:20_000], y[:20_000]) > 0.6
"""
REPORT = ["evaluate", PENGUINS_PATH, "--target", "species", "--report", "report.html"]
SMALL_JOBS = {
    "k-NN on iris": ["-c", IRIS.format("nearkin")],
    "LOESS, 300 rows": ["-c", SURFACE.format("LoessRegressor")],
    "Shepard, 300 rows": ["-c", SURFACE.format("ShepardRegressor")],
    "`TableClassifier` and `explain`, penguins": ["-c", TABLE],
    "`nearkin demo`": ["-m", "nearkin", "demo"],
    "`nearkin evaluate --report`, penguins": ["-m", "nearkin", *REPORT],
    "`nearkin --help`": ["-m", "nearkin", "--help"],
}


def seconds(python, arguments, home):
    """Every cache that a run could fill, Matplotlib's too, lies in ``home``."""
    caches = dict.fromkeys(("NUMBA_CACHE_DIR", "MPLCONFIGDIR"), home)
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | caches
    start = time.perf_counter()
    result = subprocess.run([python, *arguments], cwd=home, env=settings, capture_output=True, text=True)
    assert not result.returncode, result.stderr
    return time.perf_counter() - start


def compare(title, python, jobs, peer, rounds):
    """Each round runs the peer between a job's first and second runs, since the machine's speed drifts."""
    print_header(title, "job", "first run, s", "later, s", "scikit-learn, s", "first / scikit-learn", "later / same")
    for name, arguments in jobs.items():
        times = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as home:
                times.append([seconds(python, each, home) for each in (arguments, peer, arguments)])
        first, theirs, later = map(statistics.median, zip(*times, strict=True))
        print_row(name, first, later, theirs, f"{first / theirs:.2f}x", f"{later / theirs:.2f}x")


def main(environment):
    python = Path(environment).absolute() / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.exists():
        venv.create(environment, with_pip=True)
        install = ["-m", "pip", "install", Path(__file__).parents[1]]
        print(f"\nInstalling from source, with every dependency, took {seconds(python, install, environment):.0f} s.")
    iris, large = (["-c", each.format("sklearn.neighbors")] for each in (IRIS, LARGE))
    compare("Small jobs, beside scikit-learn's k-NN on iris", python, SMALL_JOBS, iris, ROUNDS)
    ours = {"k-NN, 100,000 x 64, 20,000 queries": ["-c", LARGE.format("nearkin")]}
    compare("A large job, beside scikit-learn's", python, ours, large, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else folder)
