"""Each CPU's products of 4-bit codes equal those that NumPy takes from the same digits."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from nearkin._compiled.cpus import current_target, portable_targets
from nearkin._compiled.search.codes import CODE_ERROR, nearest_centres
from nearkin.search.approximate.partition import Codes, new_tile

ENABLED = set(current_target().features.split(","))
# Each is a rung below the host: no products of bytes, of 32 at once, and of 64 without a fused sum.
LESSER_CPUS = [("generic", "")] + [
    (level.name, level.features)
    for level in portable_targets(current_target().triple)
    if ENABLED.issuperset(level.features.split(",")) and "+avx512f" in ENABLED
]


@pytest.mark.parametrize("width", [32, 1024])
def test_estimates_follow_the_digits(width):
    random, origin = np.random.default_rng(0), np.zeros((1, width), np.float32)
    rows = random.normal(size=(32, width)).astype(np.float32)
    # A query along a row, or against it, gives the largest sums that 16 bits must hold.
    queries = np.vstack([rows[0], -rows[1], np.sign(rows[2]), random.normal(size=width)]).astype(np.float32)
    codes, tile, nearest = Codes.empty(32, width), new_tile(width, 2), np.empty(4, np.int32)
    codes.write(slice(None), rows, origin)
    nearest_centres(queries, rows, origin, codes.in_panels(np.arange(32, dtype=np.int32), 1), tile, nearest)

    packed = codes.words.view(np.uint8).reshape(32, -1, 4)
    decoded = (np.concatenate([packed & 15, packed >> 4], axis=2).reshape(32, width) - 7.5) * codes.steps[:, None]
    assert np.std(decoded - rows) < 1.2 * CODE_ERROR
    expected = tile.terms[:, :1] + codes.bases + tile.terms[:, 1:2] * (tile.offsets @ decoded.T)
    np.testing.assert_allclose(tile.estimates, expected, atol=width * 0.002 + 0.3)
    assert nearest.tolist() == np.linalg.norm(queries[:, None] - rows, axis=2).argmin(axis=1).tolist()


@pytest.mark.parametrize(("name", "features"), LESSER_CPUS, ids=[name for name, _ in LESSER_CPUS])
def test_other_cpus_do_too(name, features):
    program = "from tests._compiled.test_codes import *; test_estimates_follow_the_digits(1024)"
    settings = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=settings, check=True)
