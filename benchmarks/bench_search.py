"""Fit + query beside the other exact searches, with the answers checked."""

import logging
import time

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks import fashion
from benchmarks.harness import DATA, best_time, print_header, print_row
from benchmarks.peers import nearkin, peers

logging.disable(logging.WARNING)
r = np.random.default_rng(0)


def gaussian(rows, columns):
    return r.standard_normal((rows, columns), dtype=np.float32)


def uniform(rows, columns):
    return r.random((rows, columns))


def in_order(rows, columns):
    values = gaussian(rows, columns) * np.float32(0.7) ** np.arange(columns, dtype=np.float32)
    return values[np.argsort(values[:, 0])]


JOBS = [
    (gaussian, 100_000, 16, 5_000, 10, 2),
    (gaussian, 100_000, 128, 3_000, 10, 2),
    (gaussian, 100_000, 32, 2_000, 100, 2),
    (gaussian, 50_000, 64, 1_000, 10, 1),
    (uniform, 1_000_000, 3, 500_000, 10, 2),
    (uniform, 1_000_000, 2, 500_000, 1, 2),
    (uniform, 200_000, 8, 20_000, 10, 2),
    (in_order, 100_000, 16, 5_000, 10, 2),
    (gaussian, 20_000, 768, 2_000, 10, 2),
    (gaussian, 100_000, 32, 500, 1_000, 2),
    (gaussian, 1_000_000, 64, 100, 10, 2),
    (gaussian, 20_000, 32, 500, 10, 1.5),
]


def wrong_share(X, Q, rows, p):
    """The share of some queries whose rows are not those that float64 direct differences give."""
    some = np.linspace(0, len(Q) - 1, 20).astype(int)
    distances = np.hstack([cdist(Q[some], part, "minkowski", p=p) for part in np.array_split(X, 16)])
    return float((np.argsort(distances, kind="stable")[:, : rows.shape[1]] != rows[some]).any(axis=1).mean())


def time_peer(fit, X, Q, k, p, fastest):
    """Seconds, and whether they were projected from a few queries because the peer is far behind."""
    fit(X[:2000], k, p)(Q[:8])
    time.sleep(0.2)  # Let the last contender's threads go to sleep.
    if fastest < np.inf:
        few = Q[: min(max(48, len(Q) // 100), 1000)]
        building, query = best_time(lambda: fit(X, k, p), repeats=1)
        if (projected := building + best_time(lambda: query(few), budget=0.5)[0] * len(Q) / len(few)) > 4 * fastest:
            return projected, True
    return best_time(lambda: fit(X, k, p)(Q), budget=3)[0], False


def compare(label, X, Q, k, p=2):
    time.sleep(0.2)
    nearkin(X, k, p)(Q)
    ours, rows = best_time(lambda: nearkin(X, k, p)(Q), repeats=3)
    assert wrong_share(X, Q, rows, p) == 0, label
    fits, times, projected = peers(X.shape[1], p), {}, {}
    for name, fit in fits.items():
        times[name], projected[name] = time_peer(fit, X, Q, k, p, min(times.values(), default=np.inf))
    rival = min(times, key=times.get)
    for _ in range(4 if times[rival] < 1 else 0):  # Taking turns evens out the moods of a shared machine.
        times[rival] = min(times[rival], best_time(lambda: fits[rival](X, k, p)(Q), 1)[0])
        time.sleep(0.2)
        ours = min(ours, best_time(lambda: nearkin(X, k, p)(Q), 1)[0])
    cells = [f"{name} {'~' * projected[name]}{round(times[name], 3):,.4g}" for name in sorted(times, key=times.get)]
    print_row(label, ours, f"{times[rival] / ours:.1f}x", ", ".join(cells))
    return ours


def product_seconds(X, Q):
    out = np.zeros((len(Q), len(X) // 10), np.float32)
    return best_time(lambda: [np.matmul(Q, part.T, out=out) for part in np.split(X, 10)])[0]


def single_row():
    import pandas as pd
    from sklearn import neighbors

    from nearkin import KNeighborsClassifier

    table = pd.read_csv(DATA / "letter.csv")
    X, y = table.iloc[:, 1:17].to_numpy(float), table.lettr.to_numpy()
    print_header("`predict` on one row of letter, in microseconds", "nearkin", "scikit-learn", "lead")
    times = []
    for kind in (KNeighborsClassifier, neighbors.KNeighborsClassifier):
        model = kind().fit(X[:16000], y[:16000])
        times.append(best_time(lambda model=model: [model.predict(row[None]) for row in X[-200:]])[0] / 200 * 1e6)
    print_row(f"{times[0]:.0f}", f"{times[1]:.0f}", f"{times[1] / times[0]:.1f}x")


def main():
    print_header("Fit + query, in seconds", "stored x columns, queries, k", "nearkin", "lead", "peers (~ projected)")
    for draw, rows, columns, queries, k, p in JOBS:
        X, Q = draw(rows, columns), draw(queries, columns)
        label = f"{rows:,} x {columns}, {queries:,}, {k} ({draw.__name__.replace('_', ' ')}{f', p = {p}' * (p != 2)})"
        seconds = compare(label, X, Q, k, p)
        if columns == 128:
            rate = product_seconds(X, Q) / seconds
    if fashion.FOLDER.is_dir():
        X, Q = (fashion.load(part)[0].astype(np.float32) for part in ("train", "t10k"))
        compare("60,000 x 784, 10,000, 5 (Fashion-MNIST)", X, Q, 5)
    else:
        print(f"\nFashion-MNIST. {fashion.MISSING}")
    print(f"\nAt 100,000 x 128, fit + query runs at {rate:.0%} of the rate of NumPy's float32 matrix product.")
    if DATA.is_dir():
        single_row()


if __name__ == "__main__":
    main()
