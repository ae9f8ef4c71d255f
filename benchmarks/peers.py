"""Other libraries' exact k-NN searches, each as a function (X, k, p) -> query function that returns rows."""

import importlib.util

import numpy as np


def nearkin(X, k, p, **options):
    from nearkin import NearestNeighbors

    model = NearestNeighbors(n_neighbors=k, p=p, **options).fit(X)
    return lambda Q: model.kneighbors(Q)[1]


def _faiss(X, k, p):
    import faiss

    index = faiss.IndexFlat(X.shape[1], {1: faiss.METRIC_L1, 2: faiss.METRIC_L2}.get(p, faiss.METRIC_Lp))
    index.metric_arg = p
    index.add(np.asarray(X, dtype=np.float32))
    return lambda Q: index.search(np.asarray(Q, dtype=np.float32), k)[1]


def _like_sklearn(module, algorithm):
    def fit(X, k, p):
        search = importlib.import_module(module).NearestNeighbors(n_neighbors=k, p=p, algorithm=algorithm, n_jobs=-1)
        model = search.fit(X)
        return lambda Q: model.kneighbors(Q)[1]

    return fit


def _scipy(X, k, p):
    from scipy.spatial import KDTree

    tree = KDTree(X, balanced_tree=False, compact_nodes=False)
    return lambda Q: tree.query(Q, k, p=p, workers=-1)[1].reshape(len(Q), k)


def _pykdtree(X, k, p):
    from pykdtree.kdtree import KDTree

    tree = KDTree(X)
    return lambda Q: tree.query(Q, k)[1].reshape(len(Q), k)


def peers(columns, p):
    """The installed peers that can do the job, the likeliest to be fast first."""
    scans = {
        "intelex": ("sklearnex", _like_sklearn("sklearnex.neighbors", "brute")),
        "faiss flat": ("faiss", _faiss),
    }
    trees = {
        **({"pykdtree": ("pykdtree", _pykdtree)} if p == 2 and columns < 128 else {}),
        "SciPy": ("scipy", _scipy),
        **({"intelex tree": ("sklearnex", _like_sklearn("sklearnex.neighbors", "kd_tree"))} if columns <= 8 else {}),
    }
    ordered = {**trees, **scans} if columns <= 8 else {**scans, **trees}
    ordered["scikit-learn"] = ("sklearn", _like_sklearn("sklearn.neighbors", "auto"))
    return {name: fit for name, (module, fit) in ordered.items() if importlib.util.find_spec(module)}
