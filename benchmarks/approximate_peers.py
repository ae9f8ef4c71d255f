"""Other libraries' approximate indexes. The graphs take minutes to build, so each is saved with the time that it took.

Each peer gives its build time and its settings: functions from queries to rows, in series of rising effort.
"""

import math
import time
from functools import partial

import faiss
import hnswlib
import numpy as np
import rabitqlib

from benchmarks.harness import best_time
from benchmarks.vector_sets import CACHE, cached

EFFORTS = sorted({round(1.06**power) for power in range(125)})


def _built_once(label, build, save):
    def seconds():
        start = time.perf_counter()
        index = build()
        elapsed = time.perf_counter() - start
        save(index, str(CACHE / f"{label}.index"))
        return np.array(elapsed)

    CACHE.mkdir(parents=True, exist_ok=True)
    return float(cached(f"{label}-seconds", seconds)), str(CACHE / f"{label}.index")


def _unit(vectors, metric):
    if metric == "cosine":
        vectors = vectors.copy()
        faiss.normalize_L2(vectors)
    return vectors


def _hnswlib(name, X, metric, k):
    index = hnswlib.Index("cosine" if metric == "cosine" else "l2", X.shape[1])

    def build():
        graph = hnswlib.Index(index.space, index.dim)
        graph.init_index(len(X), M=16, ef_construction=200)
        graph.add_items(X)
        return graph

    def search(ef, Q):
        index.set_ef(ef)
        return index.knn_query(Q, k)[0]

    seconds, path = _built_once(f"{name}-hnswlib", build, hnswlib.Index.save_index)
    index.load_index(path)
    return seconds, [{f"ef {ef}": partial(search, ef) for ef in EFFORTS if ef >= k}]


def _faiss_index(label, X, metric, description):
    def build():
        kind = faiss.METRIC_INNER_PRODUCT if metric == "cosine" else faiss.METRIC_L2
        index, rows = faiss.index_factory(X.shape[1], description, kind), _unit(X, metric)
        index.train(rows)
        index.add(rows)
        return index

    seconds, path = _built_once(label, build, faiss.write_index)
    return seconds, faiss.read_index(path)


def _faiss_graph(name, X, metric, k):
    seconds, index = _faiss_index(f"{name}-hnsw32", X, metric, "HNSW32")

    def search(ef, Q):
        index.hnsw.efSearch = ef
        return index.search(_unit(Q, metric), k)[1]

    return seconds, [{f"efSearch {ef}": partial(search, ef) for ef in EFFORTS}]


def _faiss_cells(name, X, metric, k):
    cells = 2 ** round(math.log2(1.4 * math.sqrt(len(X))))
    seconds, index = _faiss_index(f"{name}-ivf", X, metric, f"IVF{cells},PQ{X.shape[1] // 2}x4fs,RFlat")
    lists = faiss.extract_index_ivf(index)

    def search(factor, probes, Q):
        index.k_factor, lists.nprobe = factor, probes
        return index.search(_unit(Q, metric), k)[1]

    return seconds, [
        {f"nprobe {each}, k_factor {factor}": partial(search, factor, each) for each in EFFORTS if each <= cells // 2}
        for factor in (3, 6, 12)
    ]


def _rabitq_index(X, kind, metric, *arguments):
    index = kind(X.shape[1], *arguments, metric="cosine" if metric == "cosine" else "l2", seed=0)
    index.add(X)
    return index


def _rabitq_search(index, k, effort, Q):
    """A batch uses every core. One query is quicker on one thread, which is the library's default."""
    return index.search(Q, k, effort, num_threads=0 if len(Q) > 1 else None)[0]


def _symphony(name, X, metric, k):
    kind = rabitqlib.SymqgIndex
    seconds, path = _built_once(f"{name}-symphony", partial(_rabitq_index, X, kind, metric), kind.save)
    index = kind.load(path)
    return seconds, [{f"ef {ef}": partial(_rabitq_search, index, k, ef) for ef in EFFORTS if ef >= k}]


def _rabitq_cells(name, X, metric, k):
    """This is the quickest peer to build, so it is timed in the same run as nearkin."""
    cells = 2 ** round(math.log2(2 * math.sqrt(len(X))))
    seconds, index = best_time(partial(_rabitq_index, X, rabitqlib.IvfIndex, metric, cells), 1)
    return seconds, [{f"nprobe {each}": partial(_rabitq_search, index, k, each) for each in EFFORTS if each <= cells}]


PEERS = {
    "SymphonyQG": _symphony,
    "RaBitQ IVF": _rabitq_cells,
    "hnswlib": _hnswlib,
    "faiss HNSW": _faiss_graph,
    "faiss IVF": _faiss_cells,
}
