"""Growth with size, working memory, Ctrl-C, the cost of changing a model, and search in place."""

import signal
import tempfile
import threading
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil

from benchmarks.bench_documents import documents
from benchmarks.bench_search import gaussian, uniform
from benchmarks.harness import best_time, print_header, print_row
from nearkin import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors

MB = 2**20


def measured(X, Q, **options):
    """Seconds for fit + query, and the peak of memory beyond the input and the output."""
    NearestNeighbors(**options).fit(X[:20_000]).kneighbors(Q[:2000])
    seconds, _ = best_time(lambda: NearestNeighbors(**options).fit(X).kneighbors(Q), budget=2)
    tracemalloc.start()
    output = NearestNeighbors(**options).fit(X).kneighbors(Q)
    peak = tracemalloc.get_traced_memory()[1] - sum(each.nbytes for each in output)
    tracemalloc.stop()
    return seconds, peak / MB


def growth():
    print_header("Ten times the rows", "job at 1x", "1x, s", "10x, s", "growth", "10x working MB", "allowed MB")
    for label, draw, rows, queries, grows, options in [
        ("100,000 x 16, 5,000", lambda n: gaussian(n, 16), 100_000, 5_000, 1, {}),
        ("100,000 x 128, 3,000", lambda n: gaussian(n, 128), 100_000, 3_000, 1, {}),
        ("1,000,000 x 3, 500,000 (queries grow too)", lambda n: uniform(n, 3), 1_000_000, 500_000, 10, {}),
        ("20,000 documents, 5,000", lambda n: documents(n, 1.0), 20_000, 5_000, 1, {"metric": "cosine"}),
    ]:
        both = draw(10 * rows + grows * queries)
        X, Q = both[: 10 * rows], both[10 * rows :]
        small, _ = measured(X[:rows], Q[:queries], n_neighbors=10, **options)
        large, peak = measured(X, Q, n_neighbors=10, **options)
        size = X.nbytes if isinstance(X, np.ndarray) else X.data.nbytes + X.indices.nbytes
        print_row(label, small, large, f"{large / small:.1f}x", f"{peak:.0f}", f"{2.5 * size / MB + 200:.0f}")


def ties():
    print_header("200,000 x 3, 20,000 queries: fit + predict", "rows", "seconds")
    y = uniform(200_000, 1)[:, 0]
    for label, X in [("distinct", uniform(220_000, 3)), ("on a 4 x 4 x 4 grid", np.floor(uniform(220_000, 3) * 4))]:
        print_row(label, best_time(lambda X=X: KNeighborsRegressor().fit(X[:200_000], y).predict(X[200_000:]))[0])


def interruption():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print_header("Ctrl-C during a long search", "job", "seconds until it stops")
    for label, X, options in [
        ("scan, 1,000,000 x 64", gaussian(1_000_000, 64), {}),
        ("tree, 1,000,000 x 24", gaussian(1_000_000, 24), {"algorithm": "kd_tree"}),
        ("p = 0.5, 200,000 x 32", gaussian(200_000, 32), {"p": 0.5}),
    ]:
        model, sent = NearestNeighbors(**options).fit(X), []
        model.kneighbors(X[:2])
        threading.Timer(
            1, lambda sent=sent: (sent.append(time.perf_counter()), signal.raise_signal(signal.SIGINT))
        ).start()
        try:
            model.kneighbors(X[:150_000])
        except KeyboardInterrupt:
            print_row(label, time.perf_counter() - sent[0])


def changes(steps=5000):
    print_header("Changing one row of 1,000,000, over 5,000 changes", "columns", "refit, ms", "add", "remove", "query")
    for columns in (3, 16):
        X, y = uniform(1_000_000 + steps, columns), np.arange(1_000_000 + steps) % 7
        refit, model = best_time(lambda X=X, y=y: KNeighborsClassifier().fit(X[:1_000_000], y[:1_000_000]))
        spent = np.zeros(3)
        for step in range(1_000_000, 1_000_000 + steps):
            marks = [time.perf_counter()]
            model.add(X[step : step + 1], y[step : step + 1])
            marks.append(time.perf_counter())
            model.remove([step * 7919 % 1_000_000])
            marks.append(time.perf_counter())
            if step % 10 == 0:
                model.predict(X[step : step + 1])
            spent += np.diff([*marks, time.perf_counter()]) * [1, 1, 10]
        assert model.kneighbors(X[-1:], 1)[0] == 0
        print_row(
            columns,
            f"{refit * 1e3:.0f}",
            *(f"{each / steps * 1e3:.2f} ms, {each / steps / refit:.2%}" for each in spent),
        )


def in_place(rows=8_400_000, columns=128):
    print_header(
        "A memory map searched in place, 1,000 queries, k = 10", "vectors", "seconds", "peak private memory, MB"
    )
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "vectors")).open("wb") as file:
            for _ in range(rows // 100_000):
                gaussian(100_000, columns).tofile(file)
        X = np.memmap(path, np.float32, "r", shape=(rows, columns))
        chosen, peaks, done = np.linspace(0, rows - 1, 1000).astype(int), [], threading.Event()

        def watch():
            while not done.wait(0.02):
                memory = psutil.Process().memory_info()
                peaks.append(memory.rss - getattr(memory, "shared", 0))

        threading.Thread(target=watch).start()
        model = NearestNeighbors(n_neighbors=10, algorithm="in_place")
        seconds, (_, found) = best_time(lambda: model.fit(X).kneighbors(X[chosen] + np.float32(0.01)), 1)
        done.set()
        assert np.array_equal(found[:, 0], chosen)
        print_row(f"{rows:,} x {columns}, {X.nbytes / 2**30:.1f} GiB", seconds, f"{max(peaks) / MB:.0f}")


if __name__ == "__main__":
    for part in (in_place, growth, ties, interruption, changes):
        part()
