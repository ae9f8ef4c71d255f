import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from rasterio.warp import transform

import nearkin

GRID = "grid wells.csv --x e --y n --value depth"
KRIGING = "--method kriging --set variogram=spherical --set nugget=0 --set partial_sill=2 --set range=700"
CORNER = np.array([180_000, 330_000])
CELLS = "--cell-size 100 --bounds 180000 330000 181000 330600"


def kriging():
    return nearkin.KrigingRegressor("spherical", nugget=0, partial_sill=2, range=700)


def wetness(east, north):
    return np.sin(east / 70) * np.cos(north / 50)


@pytest.fixture(autouse=True)
def wells(folder):
    """Thirty wells in Dutch coordinates. The first is at the centre of a cell, and much the deepest."""
    random = np.random.default_rng(0)
    table = pd.DataFrame(CORNER + np.vstack([[250, 450], random.uniform(0, [1000, 600], (29, 2))]), columns=["e", "n"])
    table = table.assign(id=range(1, 31), wet=wetness(table["e"], table["n"]), soil=["peat", "clay"] * 15)
    table["depth"] = 5 + np.sin(table["e"] / 300) + table["wet"] + 9 * (table.index == 0)
    table.to_csv("wells.csv", index=False)
    return table


@pytest.fixture
def places():
    """The centres of a grid with a corner missing, in no order."""
    east, north = (
        each.ravel() for each in np.meshgrid(CORNER[0] + np.arange(50, 1000, 100), CORNER[1] + np.arange(50, 600, 100))
    )
    table = pd.DataFrame({"id": range(60), "e": east, "n": north, "wet": wetness(east, north), "soil": "clay"})
    table = table[1:].sample(frac=1, random_state=0).reset_index(drop=True)
    table.to_csv("places.csv", index=False)
    return table


def square(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def test_kriging_writes_each_cells_error_and_draws_three_panels(run, wells):
    table = run(f"{GRID} {KRIGING} {CELLS} --plot a.svg").table
    assert list(table) == ["e", "n", "depth", "std_error"]
    expected = kriging().fit(wells[["e", "n"]], wells["depth"]).predict(table[["e", "n"]], return_std=True)
    assert_allclose(table[["depth", "std_error"]].T, expected, atol=1e-7)
    assert all(word in Path("a.svg").read_text() for word in ("depth", "standard error", "spherical variogram"))


def test_the_note_on_the_variogram_gives_settings_that_draw_the_same_map(run, wells):
    wells.assign(depth=np.sin((wells["e"] + 2 * wells["n"]) / 200)).to_csv("wells.csv", index=False)
    fitted = run(f"{GRID} {CELLS} --method kriging --set variogram=exponential")
    settings = fitted.err.partition("Kriging with ")[2].partition(".\n")[0].split()
    assert [each.partition("=")[0] for each in settings] == [
        "variogram",
        "nugget",
        "partial_sill",
        "range",
        "anisotropy",
    ]
    given = run(f"{GRID} {CELLS} --method kriging", *(f"--set={each}" for each in settings))
    assert_allclose(given.table, fitted.table, atol=0.01)


def test_gdal_finds_a_known_site_in_the_geotiff(run, wells, monkeypatch):
    monkeypatch.setattr("nearkin.io.raster._CELLS_A_STRIP", 25)
    table = run(f"{GRID} {KRIGING} {CELLS} --mask hull").table
    run(f"{GRID} {KRIGING} {CELLS} --mask hull --crs EPSG:28992 -o a.tif")
    with rasterio.open("a.tif") as file:
        assert (file.crs.to_epsg(), file.descriptions) == (28992, ("depth", "std_error"))
        assert file.index(180_250, 330_450) == np.unravel_index(file.read(1, masked=True).argmax(), (6, 10)) == (1, 2)
        assert_allclose(file.read().reshape(2, -1).T, table[["depth", "std_error"]], atol=1e-12)
        assert file.read(masked=True).mask.any()
    if shutil.which("gdallocationinfo"):
        degrees = [str(each[0]) for each in transform("EPSG:28992", "EPSG:4326", [180_250], [330_450])]
        found = subprocess.run(
            ["gdallocationinfo", "-valonly", "-wgs84", "a.tif", *degrees], capture_output=True, check=True
        )
        assert_allclose(list(map(float, found.stdout.split())), [wells["depth"][0], 0], atol=1e-6)


def test_an_ascii_raster_gets_its_errors_and_projection_beside_it(run):
    table = run(f"{GRID} {KRIGING} {CELLS}").table
    assert "a_std_error.asc" in run(f"{GRID} {KRIGING} {CELLS} --crs 28992 -o a.asc").err
    for name, column in [("a.asc", "depth"), ("a_std_error.asc", "std_error")]:
        with rasterio.open(name) as file:
            assert file.crs.to_epsg() == 28992
            assert_allclose(file.read(1).ravel(), table[column], rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "used"),
    [
        ("", ["wet"]),
        ("--ignore wet", []),
        ("--covariate none", []),
        ("--covariate soil --covariate WET", ["soil", "wet"]),
    ],
)
def test_covariates_come_from_the_table_of_places(run, wells, places, flags, used):
    result = run(f"{GRID} {KRIGING} --at places.csv {flags}")
    assert list(result.table) == [*places, "depth", "std_error"]
    model = kriging().fit(wells[["e", "n"]], wells["depth"], wells[used] if used else None)
    expected = model.predict(places[["e", "n"]], True, places[used] if used else None)
    assert_allclose(result.table[["depth", "std_error"]].T, expected, atol=1e-7)
    assert ("both tables have them: 'wet'." in result.err) == (not flags)


def test_places_on_a_grid_make_a_raster_and_others_do_not(run, refused, places):
    places.loc[3, "wet"] = np.nan
    places.assign(e=places["e"] + 0.3 * (places["e"] == 180_350)).to_csv("places.csv", index=False)
    result = run(f"{GRID} {KRIGING} --at places.csv")
    assert result.table["depth"].isna().tolist() == [row == 3 for row in range(59)]
    assert "get no value" in result.err
    assert "--crs" in run(f"{GRID} {KRIGING} --at places.csv -o a.tif --plot a.png").err
    with rasterio.open("a.tif") as file:
        assert_allclose(file.bounds, [180_000, 330_000, 181_000, 330_600])
        assert_allclose(
            list(file.sample(places[["e", "n"]].to_numpy())), result.table[["depth", "std_error"]], atol=1e-12
        )
        assert np.isnan(file.read(1)[-1, 0])
    assert "not the centres of a grid" in refused(f"{GRID} --at wells.csv -o b.tif")


def test_best_says_which_method_won_and_draws_its_map(run, wells):
    wells.assign(depth=wells["e"] * wells["n"] / 1e9).to_csv("wells.csv", index=False)
    X, y = wells[["e", "n"]].to_numpy(), (wells["e"] * wells["n"] / 1e9).to_numpy()
    models = {
        "shepard": nearkin.ShepardRegressor("auto"),
        "spline": nearkin.RBFInterpolant(smoothing="auto"),
        "kriging": nearkin.KrigingRegressor("spherical"),
    }
    result = run(f"{GRID} {CELLS} --method best --set variogram=spherical")
    for name, model in models.items():
        assert f"{name} {np.sqrt(np.mean((model.fit(X, y).predict(None) - y) ** 2)):.4g}" in result.err
    assert "The best method is spline" in result.err
    assert result.out == run(f"{GRID} {CELLS} --method spline").out
    assert_allclose(result.table["depth"], models["spline"].predict(result.table[["e", "n"]].to_numpy()))


def test_best_leaves_a_repeated_site_out_whole(run, wells):
    line = f"{GRID} --cells 2 --method best --set variogram=spherical --set anisotropy=none"
    once = run(line).err
    pd.concat([wells.assign(depth=wells["depth"] + each) for each in (-0.1, 0.1)]).to_csv("wells.csv", index=False)
    assert next(each for each in once.splitlines() if "Leave-one-out" in each) in run(line).err


@pytest.mark.parametrize(
    ("flags", "note"),
    [("--x lon --y lat", "give --degrees"), ("--x lat --y lon", "should run east"), ("--x lon --y lat --degrees", "")],
)
def test_degrees_taken_for_something_else_get_a_note(run, flags, note):
    Path("wells.csv").write_text("lon,lat,depth\n5.1,52,1\n5.4,52.2,2\n5.2,52.4,3\n")
    said = run(f"grid wells.csv {flags} --value depth --cells 2").err
    assert note in said if note else "longitude" not in said


def test_a_large_survey_uses_each_cells_nearest_sites(run, wells, monkeypatch):
    monkeypatch.setattr("nearkin.cli.mapping._MOST_AT_ONCE", 20)
    monkeypatch.setattr("nearkin.cli.mapping._NEIGHBORS", 7)
    result = run(f"{GRID} {KRIGING} {CELLS}")
    assert "its 7 nearest" in result.err
    assert result.out == run(f"{GRID} {KRIGING} {CELLS} --set n_neighbors=7").out


def test_cells_beyond_the_data_are_counted(run, wells):
    result = run(f"{GRID} --method linear --cells 20 --bounds 170000 320000 190000 340000")
    beyond = (~result.table["depth"].between(wells["depth"].min(), wells["depth"].max())).sum()
    assert f"{beyond} of 400 cells leave the data's range" in result.err
    assert "--mask" in result.err
    assert "leave" not in run(GRID).err


def test_the_hull_blanks_the_cells_outside_it(run):
    Path("wells.csv").write_text("e,n,depth\n0,0,1\n4,0,2\n0,4,3\n1,1,4\n")
    table = run(f"{GRID} --cells 4 --mask hull").table
    assert_array_equal(table["depth"].notna(), table["e"] + table["n"] <= 4)


@pytest.mark.parametrize("system", ["the sites'", "EPSG:4326", "EPSG:3857"])
def test_a_geojson_mask_is_moved_into_the_sites_system(run, system):
    rings = [square(180_100, 330_100, 180_700, 330_500), square(180_300, 330_200, 180_400, 330_300)]
    if system != "the sites'":
        rings = [np.transpose(transform("EPSG:28992", system, *np.transpose(ring))).tolist() for ring in rings]
    shapes = [{"type": "Polygon", "coordinates": rings}, {"type": "Point", "coordinates": rings[0][0]}, None]
    document = {"type": "FeatureCollection", "features": [{"type": "Feature", "geometry": each} for each in shapes]}
    if system == "EPSG:3857":
        document["crs"] = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::3857"}}
    Path("area.geojson").write_text(json.dumps(document), encoding="utf-8-sig")
    table = run(f"{GRID} {CELLS} --mask area.geojson --crs EPSG:28992").table
    east, north = (table[["e", "n"]] - CORNER).T.to_numpy()
    inside = (abs(east - 400) < 300) & (abs(north - 300) < 200) & ((east != 350) | (north != 250))
    assert_array_equal(table["depth"].notna(), inside)


@pytest.mark.parametrize("method", ["shepard", "spline", "kriging"])
def test_a_geographic_system_means_degrees_across_the_date_line(run, method):
    Path("wells.csv").write_text("e,n,depth\n178,-2,0\n178,2,1\n-178,2,11\n-178,-2,10\n180,0,5.5\n")
    Path("area.json").write_text(json.dumps({"type": "Polygon", "coordinates": [square(-180, -9, -170, 9)]}))
    run(f"{GRID} --method {method} --cells 2 --crs EPSG:4326 --mask area.json -o a.tif")
    with rasterio.open("a.tif") as file:
        assert tuple(file.bounds) == (178, -2, 182, 2)
        west, east = file.read(1).T
    assert np.isnan(west).all()
    assert ((east > 6) & (east < 11)).all()


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ("PK\x03", "not valid GeoJSON"),
        ("[1]", "not valid GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[[0, 0], [1]]]}', "not valid GeoJSON"),
        ('{"type": "Point", "coordinates": [0, 0]}', "holds no polygon"),
        (json.dumps({"type": "Polygon", "coordinates": [square(5, 50, 6, 51)]}), "Name their system with --crs"),
        (json.dumps({"type": "Polygon", "coordinates": [square(0, 0, 999, 999)]}), "No cell lies inside"),
    ],
)
def test_a_useless_mask_is_refused_and_nothing_is_written(refused, mask, message):
    Path("area.json").write_text(mask)
    assert message in refused(f"{GRID} --mask area.json -o a.tif")
    assert sorted(path.name for path in Path().iterdir()) == ["area.json", "wells.csv"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--crs EPSG:1", "no known coordinate system"),
        ("--degrees --crs EPSG:28992", "is a projection"),
        ("--degrees --method loess", "--method loess cannot"),
        ("--method kriging --crs EPSG:4326", "wells.csv: Latitude"),
        ("--method kriging --covariate wet", "--at TABLE"),
        ("--at wells.csv --cells 5", "do not apply"),
        ("--method best --set nuget=0", "no argument 'nuget'"),
        ("--mask none.json", "none.json"),
        ("--type e=category", "do not apply"),
    ],
)
def test_flags_that_cannot_hold_are_refused(refused, flags, message):
    assert message in refused(f"{GRID} {flags}")


@pytest.mark.parametrize(
    ("package", "flags"), [("rasterio", "-o a.tif"), ("rasterio", "--crs 4326"), ("shapely", "--mask hull")]
)
def test_without_the_extra_the_message_says_what_to_install(run, refused, monkeypatch, package, flags):
    monkeypatch.setitem(sys.modules, package, None)
    assert "pip install 'nearkin[maps]'" in refused(f"{GRID} {flags}")
    run(f"{GRID} {KRIGING} --cells 3 -o a.asc")


def test_help_leaves_out_the_flags_of_table_models_which_still_pass(run):
    assert not [word for word in ("--task", "--id", "--type", "which columns matter") if word in run("grid --help").out]
    assert run(f"{GRID} --method auto --task regression --id id --ignore soil").out == run(GRID).out
