"""``recall=0.95`` on real vectors, beside rabitqlib, hnswlib and faiss, each tuned to that recall on the queries.

    python -m benchmarks.bench_recall [words] [sentences] [images] [PEER ...]

The first run takes about ten minutes, and leaves the vectors, the exact answers and the peers in VECTOR_CACHE.
"""

import bisect
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import nearkin
from benchmarks import vector_sets
from benchmarks.approximate_peers import PEERS
from benchmarks.harness import best_time, print_header, print_row
from nearkin.search.index import row_blocks

K, TARGET, SINGLES, STRAINED, TURNS = 10, 0.95, 1000, 1000, 5


def distances_to(rows, X, Q, metric):
    def of(stored, query):
        stored, query = stored.astype(np.float64), query.astype(np.float64)
        if metric == "euclidean":
            return np.linalg.norm(stored - query, axis=1)
        return 1 - stored @ query / np.maximum(np.linalg.norm(stored, axis=1) * np.linalg.norm(query), 1e-300)

    return np.array([of(X[each], query) for each, query in zip(rows, Q, strict=True)])


class Job:
    def __init__(self, name, X, Q, metric):
        self.name, self.X, self.Q, self.metric = name, X, Q, metric
        self.kth = vector_sets.cached(f"{name}-kth", lambda: self.fit(None).kneighbors(Q)[0][:, -1])

    def fit(self, recall):
        return nearkin.NearestNeighbors(n_neighbors=K, metric=self.metric, recall=recall).fit(self.X)

    def recall(self, rows):
        """Of the answers to the first queries."""
        found = distances_to(rows.astype(np.int64), self.X, self.Q[: len(rows)], self.metric)
        return float((found <= self.kth[: len(rows), None] * (1 + 1e-9) + 1e-12).mean())

    def tuned(self, peer):
        """A peer's build time, and in each series the first setting that reaches the target."""
        seconds, series = PEERS[peer](self.name, self.X, self.metric, K)

        def first_enough(settings):
            def is_enough(search):
                return self.recall(search(self.Q[:2000])) >= TARGET

            searches, low = list(settings.values()), 0
            while low + 12 < len(searches) and self.recall(searches[low + 12](self.Q[:200])) < TARGET - 0.03:
                low += 12  # Great efforts are slow, so they are approached from below.
            at = bisect.bisect(searches, False, low, min(low + 32, len(searches)), key=is_enough)
            return at if at < low + 32 else len(searches)

        places = vector_sets.cached(f"{self.name}-{peer}-settings", lambda: np.array(list(map(first_enough, series))))
        pairs = zip(series, places, strict=True)
        return seconds, dict(list(settings.items())[at] for settings, at in pairs if at < len(settings))

    def quickest(self, settings):
        def seconds(label):
            return best_time(lambda: settings[label](self.Q[:1000]), 2)[0] if len(settings) > 1 else 0

        return min(settings, key=seconds)

    def in_turns(self, searches):
        """Each search's best time for the batch and for one query. Taking turns evens out a shared machine's moods."""
        times = {name: [] for name in searches}
        for turn in range(TURNS):
            for name, search in searches.items():
                if turn and times[name][0][0] > 2:
                    continue
                time.sleep(0.1)  # Let the last contender's threads go to sleep.
                batch = best_time(partial(search, self.Q), 1)[0]
                singles = best_time(partial(list, map(search, self.Q[:SINGLES, None])), 1)[0]
                times[name].append((batch, singles / SINGLES))
        return {name: np.min(each, axis=0) for name, each in times.items()}


def beside_peers(job, peers):
    title = f"{job.name}: {len(job.X):,} x {job.X.shape[1]}, {len(job.Q):,} queries, k = {K}, {job.metric}"
    print_header(title, "index", "recall", "build, s", "batch, s", "one query, microseconds")
    nearkin.NearestNeighbors(metric=job.metric, recall=0.5).fit(job.X[:20_000]).kneighbors(job.Q[:10])
    building, model = best_time(lambda: job.fit(TARGET), budget=4)
    builds, searches = {"nearkin": building}, {"nearkin": partial(model.kneighbors, return_distance=False)}
    for peer in peers:
        seconds, settings = job.tuned(peer)
        best = job.quickest(settings)
        builds[f"{peer}, {best}"], searches[f"{peer}, {best}"] = seconds, settings[best]
    costs = []
    for name, (batch, single) in job.in_turns(searches).items():
        print_row(name, f"{job.recall(searches[name](job.Q)):.3f}", builds[name], float(batch), f"{single * 1e6:.0f}")
        costs.append((builds[name] + batch, batch, single))
    whole, batch, single = np.min(costs[1:], axis=0) / costs[0]
    with tempfile.TemporaryDirectory() as folder:
        nearkin.save(model, path := Path(folder, "index.nearkin"))
        loading = best_time(lambda: nearkin.load(path).kneighbors(job.Q[:1]), budget=1)[0]
    print(
        f"\nLead over the fastest peer: {whole:.2f}x in build + queries, {batch:.2f}x in a batch, and {single:.2f}x "
        f"for one query. `load` to first answer: {loading:.2f} s, {loading / building:.0%} of the build."
    )


def promises(job):
    """A row of recalls as asked, as reported and on the held-out queries, and the memory beyond the vectors."""
    cells = []
    for target in (0.9, 0.99, TARGET):
        tracemalloc.start()
        model = job.fit(target)
        recall = job.recall(model.kneighbors(job.Q)[1])
        held = tracemalloc.get_traced_memory()[0] / job.X.nbytes - 1
        tracemalloc.stop()
        cells.append(f"{recall:.3f} ({model.recall_:.3f})")
    print_row(job.name, cells[0], cells[2], cells[1], f"{held:.0%}")


def under_strain(job):
    """A row of recalls under filters, and once half the rows are replaced."""
    model, exact, Q = job.fit(TARGET), job.fit(None), job.Q[:STRAINED]

    def recall(among=None):
        kth = exact.kneighbors(Q, among=among)[0][:, -1:]
        return f"{(model.kneighbors(Q, among=among)[0] <= kth).mean():.3f}"

    chance = np.random.default_rng(0).random(len(job.X))
    remoteness = np.concatenate([distances_to([span], job.X, job.X[:1], job.metric)[0] for span in row_blocks(job.X)])
    masks = [order < np.quantile(order, share) for order in (chance, remoteness) for share in (0.5, 0.2, 0.12, 0.01)]
    cells = [" / ".join(map(recall, masks[:4])), " / ".join(map(recall, masks[4:]))]
    means = job.Q[np.random.default_rng(0).integers(len(job.Q), size=(STRAINED, 8))].mean(axis=1)
    cells.append(f"{(model.kneighbors(means)[0] <= exact.kneighbors(means)[0][:, -1:]).mean():.3f}")
    half = len(job.X) // 2
    model.fit(job.X[:half])
    for ids in np.array_split(np.arange(half // 2), 5):
        model.remove(ids).add(job.X[half + ids]).kneighbors(Q[:1])
    exact.fit(job.X[model.ids_])
    print_row(job.name, *cells, recall())


def main():
    jobs = []
    for name in [each for each in sys.argv[1:] if each not in PEERS] or vector_sets.NAMES:
        if (loaded := vector_sets.load(name)) is None:
            print(f"\n{name}. {vector_sets.MISSING[name]}")
        else:
            jobs.append(Job(name, *loaded))
            beside_peers(jobs[-1], [each for each in sys.argv[1:] if each in PEERS] or PEERS)
    print_header("Recall on held-out queries (and `recall_`)", "asked for", "0.9", "0.95", "0.99", "extra memory")
    for job in jobs:
        promises(job)
    title = "Recall of 0.95 with 50% / 20% / 12% / 1% of the rows allowed, and after changes"
    print_header(title, "vectors", "rows chosen by chance", "rows nearest one row", "means of 8", "half replaced")
    for job in jobs:
        under_strain(job)


if __name__ == "__main__":
    main()
