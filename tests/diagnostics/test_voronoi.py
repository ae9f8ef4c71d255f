import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.path import Path
from scipy.spatial import ConvexHull, Voronoi
from scipy.spatial.distance import cdist

from nearkin.diagnostics import voronoi_cells

R = np.random.default_rng(0)
TURNS = np.linspace(0, 2 * np.pi, 200, endpoint=False)
LAYOUTS = {
    "random": R.uniform(size=(300, 2)),
    "one site": np.array([[0.3, 0.3]]),
    "all equal": np.full((5, 2), 0.5),
    "repeated": np.repeat(R.uniform(size=(20, 2)), 3, axis=0),
    "on a diagonal": np.repeat(R.uniform(size=(50, 1)), 2, axis=1),
    "on a level line": np.column_stack([R.uniform(size=50), np.full(50, 0.2)]),
    "grid": np.mgrid[0:1:9j, 0:1:9j].reshape(2, -1).T,
    "circle and centre": 0.5 + 0.4 * np.vstack([np.column_stack([np.cos(TURNS), np.sin(TURNS)]), [0, 0]]),
    "tight clusters": np.repeat(R.uniform(size=(4, 2)), 40, axis=0) + R.normal(0, 1e-7, (160, 2)),
    "nearly repeated": np.array([[0.2, 0.2], [0.2 + 1e-13, 0.2], [0.8, 0.7]]),
    "partly outside": R.normal(0.5, 1.5, (100, 2)),
}


def check_tiling(sites, box):
    cells = voronoi_cells(sites, box)
    left, bottom, right, top = cells.box
    assert cells.areas.sum() == pytest.approx((right - left) * (top - bottom), rel=1e-9)
    assert (cells.areas >= -1e-15).all()
    probes = np.random.default_rng(1).uniform((left, bottom), (right, top), (300, 2))
    inside = np.array([Path(cell).contains_points(probes) if len(cell) else np.zeros(300, bool) for cell in cells])
    assert (inside.sum(axis=0) == 1).all()
    distances = cdist(sites, probes)
    np.testing.assert_allclose(distances[inside.argmax(axis=0), np.arange(300)], distances.min(axis=0), rtol=1e-14)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("box", [None, (0, 0, 1, 1)])
def test_cells_tile_the_box_and_agree_with_the_nearest_site(name, box):
    check_tiling(LAYOUTS[name], box)


@given(st.lists(st.tuples(st.integers(-1, 5), st.integers(-1, 5)), min_size=1, max_size=30))
def test_sites_on_a_small_lattice(sites):
    check_tiling(np.array(sites), ((0, 0), (4, 4)))


def test_inner_cells_equal_qhulls():
    sites = LAYOUTS["random"]
    areas, diagram = voronoi_cells(sites, (0, 0, 1, 1)).areas, Voronoi(sites)
    regions = [diagram.regions[at] for at in diagram.point_region]
    inner = [
        row for row, each in enumerate(regions) if -1 not in each and abs(diagram.vertices[each] - 0.5).max() < 0.5
    ]
    assert len(inner) > 200
    np.testing.assert_allclose(areas[inner], [ConvexHull(diagram.vertices[regions[row]]).volume for row in inner])


@pytest.mark.parametrize(("unit", "offset"), [(1e-100, 0), (1e100, 0), (1, 5.4e6)])
def test_units_and_offsets_do_not_matter(unit, offset):
    sites = LAYOUTS["random"]
    moved = voronoi_cells(pd.DataFrame(sites * unit + offset))
    np.testing.assert_allclose(moved.areas / unit**2, voronoi_cells(sites).areas, rtol=1e-5)


def test_the_first_of_repeated_sites_holds_the_cell():
    cells = voronoi_cells([[2, 1], [1, 1], [2, 1]], (0, 0, 4, 2))
    assert cells.owners.tolist() == [0, 1, 0]
    assert cells.areas.tolist() == [5, 3, 0]
    assert repr(cells).startswith("2 Voronoi cells for 3 rows")


@pytest.mark.parametrize(
    ("X", "box", "message"),
    [([[1, 2, 3]], None, "two columns"), ([[1, 2], [3, np.nan]], None, "row 1"), ([[1, 2]], (0, 1, 0, 1), "x min")],
)
def test_bad_input_is_named(X, box, message):
    with pytest.raises(ValueError, match=message):
        voronoi_cells(X, box)
