"""Fashion-MNIST (H. Xiao, K. Rasul, R. Vollgraf; MIT licence), from Debian's package dataset-fashion-mnist."""

import gzip
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
MISSING = "Skipped: install Debian's dataset-fashion-mnist, or set FASHION_MNIST to a folder with its four files."


def load(part):
    """Images of shape (rows, 784) as uint8, and labels, for "train" or "t10k"."""
    images = np.frombuffer(gzip.decompress((FOLDER / f"{part}-images-idx3-ubyte.gz").read_bytes()), np.uint8, offset=16)
    labels = np.frombuffer(gzip.decompress((FOLDER / f"{part}-labels-idx1-ubyte.gz").read_bytes()), np.uint8, offset=8)
    return images.reshape(-1, 784), labels
