"""The scan's other tile shapes, through Numba's CPU settings."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from nearkin._compiled.cpus import Target, portable_targets, register_file, runnable_targets
from nearkin._compiled.simd import HAS_PAIR_PRODUCTS, LANES, REGISTERS

PROGRAM = """
import sys
import numpy as np
from nearkin._compiled import cache, simd

if sys.argv[1:]:
    cache.SHIPPED /= "none"  # The key knows nothing of a shape that is not the CPU's own.
    simd.LANES, simd.REGISTERS, simd.HAS_PAIR_PRODUCTS = map(int, sys.argv[1:])
from nearkin import NearestNeighbors
from nearkin._compiled.search.scan import PANEL
from tests import oracle

r = np.random.default_rng(0)
for rows in (301, 4203):
    X, Q = r.integers(30, size=(rows, 11)) / 10, r.normal(size=(13, 11))
    for p in (1, 2, np.inf):
        found = NearestNeighbors(algorithm="brute", p=p).fit(X).kneighbors(Q)
        assert np.array_equal(found, oracle.nearest(oracle.minkowski(X, Q, p), 5))
print(PANEL)
"""
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
with_avx2 = pytest.mark.skipif(LANES < 8, reason="needs a CPU with AVX2")
# The host's own shape is compiled already.
HOST = LANES, REGISTERS, HAS_PAIR_PRODUCTS
AVX2 = {} if HOST == (8, 16, True) else {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "shape", "panel"),
    [
        pytest.param({"NUMBA_CPU_NAME": "generic"}, [], 8, id="generic", marks=on_x86),
        pytest.param(AVX2, [], 16, id="avx2", marks=with_avx2),
        # LLVM splits vectors to fit, so the shapes of other CPUs run here too.
        pytest.param({}, [] if HOST == (16, 32, True) else ["16", "32", "1"], 64, id="avx512-shape"),
        pytest.param({}, [] if HOST == (4, 32, False) else ["4", "32", "0"], 16, id="neon-shape"),
    ],
)
def test_each_tile_shape_equals_the_oracle(settings, shape, panel, cache):
    env = {**os.environ, **settings, **({"NUMBA_CACHE_DIR": str(cache.mkdir("-".join(shape)))} if shape else {})}
    command = [sys.executable, "-c", PROGRAM, *shape]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=env, capture_output=True, text=True)
    assert result.stdout.strip() == str(panel), result.stderr


def test_registers_follow_the_target():
    assert register_file(Target("x86_64-linux", "", "+avx,+avx2,+avx512f,+avx512bw")) == (16, 32, True)
    assert register_file(Target("x86_64-linux", "", "+avx,+avx2,-avx512f")) == (8, 16, True)
    assert register_file(Target("arm64-apple-darwin", "", "+neon")) == (4, 32, False)


V3, V4 = portable_targets("x86_64-linux")


@pytest.mark.parametrize(
    ("triple", "features", "levels"),
    [
        ("x86_64-linux", V3.features + ",+sha,-avx512f", [V3]),
        ("x86_64-linux", V4.features + ",+avx512vnni", [V4]),
        ("x86_64-linux", V3.features.replace("+fma", "-fma"), []),
        ("x86_64-linux", V3.features + ",+avx512f,-avx512bw", []),
        ("aarch64-linux", "+neon", []),
    ],
)
def test_a_level_stands_in_only_with_all_its_instructions_and_the_same_registers(triple, features, levels):
    target = Target(triple, "some-cpu", features)
    assert runnable_targets(target) == [target, *levels]
