"""Each CPU's products with a row's signs and digits equal those that NumPy takes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba import njit

from nearkin._compiled.cpus import current_target, portable_targets
from nearkin._compiled.search.codes import (
    CODE_ERROR,
    CODE_PANEL,
    GROUP,
    PANEL_SIGNS,
    STEP,
    TERMS,
    add_table_entries,
    digit_product,
    encode,
    fill_tables,
    lay_out,
    summed_entries,
)
from nearkin._compiled.simd import load, store, zeros

ENABLED = set(current_target().features.split(","))
# These are the CPUs below the host, whose ways of looking bytes up in a table it can run too.
LESSER_CPUS = [("generic", "")] + [("core2", "+ssse3")] * ("+ssse3" in ENABLED)
LESSER_CPUS += [
    (level.name, level.features)
    for level in portable_targets(current_target().triple)
    if ENABLED.issuperset(level.features.split(",")) and "+avx512f" in ENABLED
]


def products(panel, records, query, pairs, tables, of_signs, of_digits):
    unit = fill_tables(query, tables)[2]
    sums = zeros(pairs, 32)
    for group in range(len(query) // GROUP):
        signs = load(panel, PANEL_SIGNS + group * CODE_PANEL, CODE_PANEL)
        sums = add_table_entries(sums, signs, load(tables, 128 * group, 64), load(tables, 128 * group + 64, 64))
    store(of_signs, 0, summed_entries(sums) * unit)
    for row in range(CODE_PANEL):
        of_digits[row] = digit_product(records, row, pairs, 0)


@pytest.fixture(scope="module")
def compiled_products():
    return njit(products)


@pytest.mark.parametrize("width", [32, 1024])
def test_products_follow_the_digits(compiled_products, width):
    random = np.random.default_rng(0)
    rows = random.normal(size=(CODE_PANEL, width)).astype(np.float32)
    records = np.zeros((CODE_PANEL, TERMS + width // 8), np.float32)
    cells, extras = np.zeros(CODE_PANEL, np.int32), np.zeros(CODE_PANEL)
    encode(rows, rows[:1] * 0, cells, extras, rows[0].copy(), records, records.view(np.int8))
    panel = np.zeros((1, PANEL_SIGNS + width // GROUP * CODE_PANEL), np.float32)
    records.setflags(write=False)
    lay_out(records, np.arange(CODE_PANEL, dtype=np.int32), panel, panel.view(np.int32), panel.view(np.int8))
    packed = records[:, TERMS:].copy().view(np.uint8).reshape(CODE_PANEL, -1, 16)
    digits = np.concatenate([packed & 15, packed >> 4], axis=2).reshape(CODE_PANEL, width).astype(int)
    assert np.std((digits - 7.5) * records[:, STEP, None] - rows) < 1.2 * CODE_ERROR

    # A row's own signs give the largest sums that 16 bits must hold.
    for query in (np.sign(rows[2]), -rows[1], random.normal(size=width).astype(np.float32)):
        halves = np.rint(query * 32_000 / np.linalg.norm(query)).astype(np.int16)
        of_signs, of_digits, tables = np.empty(CODE_PANEL), np.empty(CODE_PANEL), np.empty(4 * width, np.int8)
        compiled_products(panel, records, query, halves.view(np.int32)[None], tables, of_signs, of_digits)
        assert np.array_equal(of_digits, digits @ halves)
        expected = (digits >= 8) @ query - np.minimum(query, 0).sum()
        # Each four columns add one entry of a table, which is rounded to a 127th of the widest.
        unit = np.abs(query).reshape(-1, 4).sum(axis=1).max() / 127
        np.testing.assert_allclose(of_signs, expected, atol=unit / 2 * width / 4)


@pytest.mark.parametrize(("name", "features"), LESSER_CPUS, ids=[name for name, _ in LESSER_CPUS])
def test_other_cpus_do_too(name, features):
    program = "from tests._compiled.test_codes import *; test_products_follow_the_digits(njit(products), 1024)"
    settings = {**os.environ, "NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[2], env=settings, check=True)
