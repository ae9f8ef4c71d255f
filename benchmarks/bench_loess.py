"""LOESS and LOWESS beside the fastest peers, at large sizes, and the accuracy of what is approximated.

python -m benchmarks.bench_loess [peers] [large] [accuracy]
"""

import sys
from unittest import mock

import numpy as np

from benchmarks.harness import best_time, print_header, print_row
from nearkin import LoessClassifier, LoessRegressor, lowess
from nearkin.loess import model as loess


def sample(rows, features, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(size=(rows, features))
    return X, curve(X) + 0.3 * random.normal(size=rows)


def curve(X):
    return np.sin(6 * X[:, 0]) * np.cos(3 * X[:, 1:2].sum(axis=1))


def warm_up():
    for rows, features in ((6000, 1), (6000, 2), (20_000, 8)):
        X, y = sample(rows, features)
        model = LoessRegressor(degree=1, n_neighbors=30).fit(X, y)
        model.predict(X[:5]), model.predict(X[:6000])
    lowess(y[:500], X[:500, 0] ** 9), LoessClassifier().fit(X[:99], y[:99] > 0).predict(X[:5])


def peers():
    import fastloess
    import fastlowess

    print_header(
        "Exact fits beside the fastest peer",
        "work",
        "nearkin, s",
        "peer",
        "peer, s",
        "lead",
        "largest difference",
    )

    def compare(work, ours, name, theirs):
        (our_time, our_fit), (their_time, their_fit) = best_time(ours, 7), best_time(theirs)
        difference = float(np.abs(our_fit - their_fit).max())
        assert difference < 1e-8, (work, difference)
        print_row(work, our_time, name, their_time, f"{their_time / our_time:.1f}x", f"{difference:.0e}")

    # These settings make the peers compute R's fit, rather than pad the data at its edges.
    X, y = sample(20_000, 1)
    x = np.sort(X[:, 0])
    y = y[np.argsort(X[:, 0])]
    for passes in (3, 0):
        peer = fastlowess.Lowess(0.3, iterations=passes, delta=0.0, boundary_policy="noboundary", scaling_method="mar")
        compare(
            f"`lowess`, 20,000 points, span 0.3, `it={passes}`",
            lambda passes=passes: lowess(y, x, 0.3, passes)[:, 1],
            "fastlowess",
            lambda peer=peer: peer.fit(x, y).y,
        )
    plane, heights = sample(5000, 2)
    direct = {"surface_mode": "direct", "boundary_policy": "noboundary", "distance_metric": "euclidean"}
    peer = fastloess.Loess(0.1, iterations=0, degree="quadratic", dimensions=2, **direct)
    compare(
        "2-D quadratic, 5,000 points, span 0.1, fit + predict",
        lambda: LoessRegressor(0.1, normalize=False).fit(plane, heights).predict(plane),
        "fastloess",
        lambda: peer.fit(plane.ravel(), heights).y,
    )


def large():
    print_header("Other shapes, fit included", "rows x predictors", "work", "seconds", "RMS error")

    def measure(rows, features, work, smooth, queries=None):
        X, y = sample(rows, features)
        seconds, fitted = best_time(lambda: smooth(X, y, X[:queries]), repeats=2, budget=1.5)
        error = float(np.sqrt(np.mean((fitted - curve(X[:queries])) ** 2)))
        assert error < 0.2, (work, error)
        print_row(f"{rows:,} x {features}", work, seconds, error)

    def values(**settings):
        return lambda X, y, queries: LoessRegressor(**settings).fit(X, y).predict(queries)

    def bands(**settings):
        return lambda X, y, queries: LoessRegressor(**settings).fit(X, y).predict_interval(queries).mean(axis=1)

    measure(10**6, 1, "`lowess`, span 0.1, `it=3`", lambda X, y, _: lowess(y, X[:, 0], 0.1, return_sorted=False))
    measure(10**6, 1, "span 0.1, exact", values(span=0.1))
    measure(10**6, 1, "span 0.1, exact, with bands", bands(span=0.1))
    measure(10**6, 1, "span 0.1, interpolated, with bands", bands(span=0.1, surface="interpolate"))
    gaussian = {"bandwidth": 0.01, "kernel": "gaussian", "surface": "interpolate"}
    measure(10**6, 1, "Gaussian bandwidth 0.01, interpolated, with bands", bands(**gaussian))
    coarse = {"span": 0.05, "surface": "interpolate", "tolerance": 0.01}
    measure(200_000, 2, "span 0.05, interpolated to 0.01, with bands", bands(**coarse))
    measure(10**6, 2, "100 neighbours, exact", values(n_neighbors=100))
    measure(10**6, 2, "100 neighbours, exact, 1,000 queries", values(n_neighbors=100), 1000)
    measure(50_000, 8, "500 neighbours, 45 terms, 5,000 queries", values(n_neighbors=500), 5000)
    measure(5000, 2, '`span="auto"`', values(span="auto"))


def accuracy():
    print_header(
        "Coverage of 95% bands: a quadratic in normal noise, 1,000 samples",
        "rows x predictors",
        "fit",
        "confidence",
        "prediction",
    )
    for rows, features, settings in (
        (30, 1, {}),
        (200, 1, {"span": 0.3}),
        (200, 2, {"span": 0.5}),
        (200, 1, {"span": 0.3, "robust_iterations": 3}),
        (3500, 1, {"span": 0.02}),
    ):
        random = np.random.default_rng(0)
        X, queries = random.uniform(size=(rows, features)), random.uniform(size=(50, features))
        truth, covered = (queries**2).sum(axis=1, keepdims=True), []
        for _ in range(10):  # Each output is an independent sample.
            model = LoessRegressor(**settings).fit(
                X, (X**2).sum(axis=1, keepdims=True) + random.normal(size=(rows, 100))
            )
            wanted = {"confidence": truth, "prediction": truth + random.normal(size=(50, 100))}
            bands = {kind: model.predict_interval(queries, 0.95, kind) for kind in wanted}
            covered.append(
                [
                    np.mean((band[..., 0] <= wanted[kind]) & (wanted[kind] <= band[..., 1]))
                    for kind, band in bands.items()
                ]
            )
        shares = np.mean(covered, axis=0)
        assert np.abs(shares - 0.95).max() < 0.02, shares
        described = ", ".join(f"`{name}={value}`" for name, value in settings.items()) or "defaults"
        print_row(f"{rows:,} x {features}", described, *(f"{share:.1%}" for share in shares))

    print_header(
        "Estimated `df_` at 4,000 rows", "predictors", "span", "`trace_hat_`", "exact", "estimated", "relative error"
    )
    for features, span in ((1, 0.75), (1, 0.2), (1, 0.02), (1, 0.002), (2, 0.75), (2, 0.1), (2, 0.005)):
        X, y = sample(4000, features)
        model = LoessRegressor(span).fit(X, y)
        with mock.patch.object(loess, "DENSE_ROWS", 4000):
            exact = LoessRegressor(span).fit(X, y).df_
        print_row(
            features,
            span,
            f"{model.trace_hat_:.1f}",
            f"{exact:.1f}",
            f"{model.df_:.1f}",
            f"{abs(model.df_ / exact - 1):.0e}",
        )

    print_header(
        "Interpolation at the default tolerance of 0.001",
        "rows x predictors",
        "span",
        "largest error / SD of y",
        "largest relative error of std",
    )
    for rows, features, span in ((10**6, 1, 0.1), (10**6, 1, 0.001), (20_000, 1, 0.1), (30_000, 2, 0.2)):
        X, y = sample(rows, features)
        (exact, error), (quick, quick_error) = (
            LoessRegressor(span, surface=surface).fit(X, y).predict(X, return_std=True)
            for surface in ("direct", "interpolate")
        )
        worst = float(np.abs(quick - exact).max() / y.std())
        assert worst < 0.001, worst
        print_row(f"{rows:,} x {features}", span, f"{worst:.1e}", f"{np.abs(quick_error / error - 1).max():.1e}")


if __name__ == "__main__":
    warm_up()
    for section in (peers, large, accuracy):
        if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
            section()
