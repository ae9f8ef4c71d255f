"""How near the automatic choice of index comes to the better fixed one."""

import numpy as np

from benchmarks.harness import best_time, print_header, print_row
from benchmarks.peers import nearkin

r = np.random.default_rng(0)


def sheet(directions, columns):
    axes = np.linalg.qr(r.normal(size=(columns, directions)))[0].T
    return lambda rows: (r.normal(size=(rows, directions)) @ axes).astype(np.float32)


def clusters(columns):
    centres = r.normal(size=(200, columns)) * 5
    return lambda rows: centres[r.integers(200, size=rows)] + r.normal(size=(rows, columns))


JOBS = [
    *(
        (f"uniform, {width} columns", lambda rows, width=width: r.random((rows, width)), 200_000, 10_000)
        for width in (5, 8, 10, 12)
    ),
    ("Gaussian, 16 columns", sheet(16, 16), 100_000, 5_000),
    ("Gaussian, 128 columns", sheet(128, 128), 100_000, 3_000),
    ("Gaussian, 784 columns", sheet(784, 784), 20_000, 5_000),
    ("3-D sheet in 40 columns", sheet(3, 40), 100_000, 10_000),
    ("6-D sheet in 20 columns", sheet(6, 20), 100_000, 10_000),
    ("200 clusters, 24 columns", clusters(24), 100_000, 10_000),
    ("uniform, 6 columns", lambda rows: r.random((rows, 6)), 200_000, 200),
    ("20-D sheet in 300 columns", sheet(20, 300), 10_000, 300),
]


def main():
    print_header(
        "The automatic choice: fit + query at k = 10, in seconds",
        "data",
        "stored, queries",
        "auto",
        "scan",
        "tree",
        "auto / better",
    )
    for label, draw, rows, queries in JOBS:
        X, Q = draw(rows), draw(queries)
        algorithms = ["auto", "brute", "kd_tree"] if X.shape[1] <= 40 else ["auto", "brute"]
        times, answers = dict.fromkeys(algorithms, np.inf), {}
        for name in algorithms:  # The first call loads the compiled code.
            nearkin(X[:5000], 10, 2, algorithm=name)(Q[:100])
        for _ in range(4):  # Taking turns evens out the machine's moods.
            for name in algorithms:
                if times[name] == np.inf or times[name] < 3 * min(times.values()):
                    seconds, answers[name] = best_time(
                        lambda X=X, Q=Q, name=name: nearkin(X, 10, 2, algorithm=name)(Q), 1
                    )
                    times[name] = min(times[name], seconds)
        assert all(np.array_equal(each, answers["auto"]) for each in answers.values())
        auto = times.pop("auto")
        print_row(
            label,
            f"{rows:,}, {queries:,}",
            auto,
            times["brute"],
            times.get("kd_tree", ""),
            f"{auto / min(times.values()):.2f}",
        )


if __name__ == "__main__":
    main()
