import numpy as np
from numpy.testing import assert_allclose, assert_array_equal

from nearkin._compiled.rbf.radial import GAUSSIAN, THIN_PLATE, apply_radial


def applied(kernel, squares):
    values = np.array(squares, dtype=float)
    apply_radial(kernel, values)
    return values


def test_exponential_is_as_good_as_the_library():
    squares = np.concatenate([np.linspace(0, 340, 5001), np.logspace(-300, 0, 301)])
    assert_allclose(applied(GAUSSIAN, squares), np.exp(-squares), rtol=1e-15)
    assert_array_equal(applied(GAUSSIAN, [0, 400, 1e300, np.inf] * 5), [1, 0, 0, 0] * 5)


def test_logarithm_is_as_good_as_the_library():
    squares = np.concatenate([np.linspace(0.5, 2, 5001), np.logspace(-290, 290, 5001)])
    assert_allclose(applied(THIN_PLATE, squares), squares * np.log(squares) / 2, rtol=1e-15)
    assert_array_equal(applied(THIN_PLATE, [0, 1] * 9), 0)
