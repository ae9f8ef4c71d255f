"""Real vectors with held-out queries, kept in a folder outside the checkout with whatever else takes minutes to make.

- Words: spaCy's en_core_web_lg (Explosion; MIT licence), from conda-forge's spacy-model-en_core_web_lg.
- Sentences: the glosses of WordNet (Princeton University), from Debian's wordnet-base, through all-MiniLM-L6-v2.
- Images: Fashion-MNIST.
"""

import importlib.util
import os
from pathlib import Path

import numpy as np

from benchmarks import fashion

CACHE = Path(os.environ.get("VECTOR_CACHE", Path.home() / ".cache" / "nearkin-benchmarks"))
WORDNET = Path("/usr/share/wordnet")
QUERIES = 10_000
NAMES = ("words", "sentences", "images")
MISSING = {
    "words": "Skipped: install conda-forge's spacy-model-en_core_web_lg.",
    "sentences": "Skipped: install Debian's wordnet-base.",
    "images": fashion.MISSING,
}


def cached(name, make):
    """An array from the cache, or from ``make``, which returns ``None`` if its source is not installed."""
    path = CACHE / f"{name}.npy"
    if not path.exists():
        if (array := make()) is None:
            return None
        CACHE.mkdir(parents=True, exist_ok=True)
        np.save(path, array)
    return np.load(path)


def _words():
    package = importlib.util.find_spec("en_core_web_lg")
    return package and np.load(next(Path(package.origin).parent.glob("*/vocab/vectors")))


def _sentences():
    if not WORDNET.is_dir():
        return None
    from benchmarks.bench_sentences import embedded

    lines = [line for path in sorted(WORDNET.glob("data.*")) for line in path.read_text().splitlines()]
    return embedded([line.partition("|")[2].strip() for line in lines if "|" in line])


def load(name):
    """Stored rows, queries and the metric, or ``None`` if the source is not installed."""
    if name == "images":
        if not fashion.FOLDER.is_dir():
            return None
        return *(fashion.load(part)[0].astype(np.float32) for part in ("train", "t10k")), "euclidean"
    if (vectors := cached(name, _words if name == "words" else _sentences)) is None:
        return None
    held_out = np.random.default_rng(0).choice(len(vectors), QUERIES, replace=False)
    return np.delete(vectors, held_out, axis=0), vectors[held_out], "cosine"
