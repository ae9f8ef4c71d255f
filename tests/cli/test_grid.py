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
    monkeypatch.setattr("nearkin.io.raster._CELLS_IN_A_STRIP", 25)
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


def test_best_holds_out_whole_clusters_when_the_cells_lie_between_them(run, wells):
    offsets = np.random.default_rng(0).normal(0, 2, (5, 1, 2))
    sites = (wells[["e", "n"]].to_numpy() + offsets).reshape(-1, 2)
    pd.DataFrame(sites, columns=["e", "n"]).assign(depth=np.sin(sites[:, 0] / 200)).to_csv("wells.csv", index=False)
    said = run(f"{GRID} {CELLS} --method best --set variogram=matern --set anisotropy=none").err
    assert 50 < float(said.partition("gaps like the map's own, about ")[2].split()[0]) < 150


def test_best_leaves_a_repeated_site_out_whole(run, wells):
    line = f"{GRID} --cells 2 --method best --set variogram=spherical --set anisotropy=none"
    once = run(line).err
    pd.concat([wells.assign(depth=wells["depth"] + each) for each in (-0.1, 0.1)]).to_csv("wells.csv", index=False)
    assert next(each for each in once.splitlines() if "RMSE" in each) in run(line).err


def test_longitude_and_latitude_are_measured_over_the_globe_by_default(run):
    Path("wells.csv").write_text("lon,lat,depth\n179.5,0,10\n-179.5,0,12\n170,0,100\n")
    Path("places.csv").write_text("lon,lat\n180,0\n")
    line = "grid wells.csv --value depth --at places.csv --set n_neighbors=2"
    result = run(f"{line} --x lon --y lat")
    assert result.table["depth"][0] == pytest.approx(11)
    assert "--no-degrees" in result.err
    assert run(f"{line} --x lon --y lat --no-degrees").table["depth"][0] == pytest.approx(10 + 90 / 401)
    assert "should run east" in run(f"{line} --x lat --y lon").err
    # A method without great circles gets a flat map that is not cut at the date line.
    Path("wells.csv").write_text("lon,lat,depth\n179,0,10\n-179,0,12\n179,1,10\n")
    flat = run("grid wells.csv --value depth --at places.csv --x lon --y lat --method linear")
    assert flat.table["depth"][0] == pytest.approx(11)


def test_skewed_amounts_stay_positive_and_get_a_chance_of_exceeding(run, shared):
    data, flags = shared / "data", "--x x --y y --value zinc --method kriging --exceed 500"
    table = run(f"grid {flags} --at", data / "meuse_grid.csv", data / "meuse.csv").table
    assert table["zinc"].min() > 0
    assert table["exceedance"][table["zinc"] < 200].max() < 0.1
    assert table["exceedance"][table["zinc"] > 1000].min() > 0.7


def test_the_chance_of_exceeding_is_a_third_band_and_a_fourth_panel(run, wells):
    table = run(f"{GRID} {KRIGING} {CELLS} --exceed 6 --plot a.svg").table
    expected = kriging().fit(wells[["e", "n"]], wells["depth"]).predict_exceedance(table[["e", "n"]], 6)
    assert_allclose(table["exceedance"], expected, atol=1e-7)
    assert "chance of more than 6" in Path("a.svg").read_text()
    run(f"{GRID} {KRIGING} {CELLS} --exceed 6 -o a.tif")
    with rasterio.open("a.tif") as file:
        assert_allclose(file.read(file.descriptions.index("exceedance") + 1).ravel(), expected, atol=1e-7)


def test_an_outlier_is_named_by_its_row_in_the_file(run, wells):
    wells.assign(depth=wells["depth"].mask(wells.index == 0, 900)).to_csv("wells.csv", index=False)
    said = run(f"{GRID} --cells 2 --method kriging --set variogram=spherical --set anisotropy=none").err
    assert "wells.csv, row 2: 900 at 180250, 330450 is far" in said
    assert "row 0" not in said


def test_a_covariate_of_digits_can_be_made_a_category(run, wells, places):
    wells = wells.assign(soil=[1, 2, 3] * 10)
    wells.to_csv("wells.csv", index=False)
    places.assign(soil=2).to_csv("places.csv", index=False)
    model = kriging().fit(wells[["e", "n"]], wells["depth"], wells["soil"].map({1: "a", 2: "b", 3: "c"}))
    table = run(f"{GRID} {KRIGING} --at places.csv --covariate soil --type soil=category").table
    assert_allclose(table["depth"], model.predict(places[["e", "n"]], covariates=["b"] * 59), atol=1e-7)
    # Parquet tells text from numbers, so it needs no flag.
    wells.astype({"soil": str}).to_parquet("wells.parquet")
    line = f"{GRID.replace('.csv', '.parquet')} {KRIGING} --at places.csv --covariate soil"
    assert_allclose(run(line).table["depth"], table["depth"], atol=1e-7)


def write_tif(name, cells, crs, west, north, size, **profile):
    shape = {"height": cells.shape[0], "width": cells.shape[1], "count": 1, "dtype": cells.dtype}
    corner = rasterio.Affine(size, 0, west, 0, -size, north)
    with rasterio.open(name, "w", driver="GTiff", crs=crs, transform=corner, **shape, **profile) as file:
        file.write(cells, 1)


def test_a_raster_is_sampled_at_the_sites_and_the_cells_with_its_nodata(run, wells, monkeypatch):
    monkeypatch.setattr("nearkin.io.raster._TILE_SIDE", 4)
    heights = np.random.default_rng(0).integers(0, 50, (6, 10)).astype(np.int16)
    heights[1, 2] = -9999  # The first well is here.
    write_tif("height.tif", heights, "EPSG:28992", 180_000, 330_600, 100, nodata=-9999)
    result = run(f"{GRID} {KRIGING} {CELLS} --covariate height.tif -o a.tif --plot a.png")
    rows, columns = (330_600 - wells["n"]) // 100, (wells["e"] - 180_000) // 100
    at_wells = heights[rows.astype(int), columns.astype(int)]
    is_known = at_wells >= 0
    model = kriging().fit(wells[["e", "n"]][is_known].to_numpy(), wells["depth"][is_known], at_wells[is_known])
    centres = np.column_stack([each.ravel() for each in np.meshgrid(range(50, 1000, 100), range(550, 0, -100))])
    expected = model.predict(CORNER + centres, covariates=heights.ravel())
    with rasterio.open("a.tif") as file:
        assert_allclose(file.read(1).ravel(), np.where(heights.ravel() < 0, np.nan, expected), atol=1e-7)
        assert file.crs.to_epsg() == 28992
    assert "no data in a raster, first row 2" in result.err


def test_a_raster_in_another_system_may_hold_categories(run, refused, wells):
    (longitude,), (latitude,) = transform("EPSG:28992", "EPSG:4326", [180_500], [330_300])
    write_tif("soil.tif", np.array([[3, 7]], np.uint8), "EPSG:4326", longitude - 1, latitude + 0.5, 1)
    sampled = nearkin.sample_raster("soil.tif", [[180_400, 330_300], [180_600, 330_300], [0, 0]], crs=28992)
    assert_array_equal(sampled["soil"], [3, 7, np.nan])
    wells.assign(depth=np.where(wells["e"] > 180_500, 20, 10)).to_csv("wells.csv", index=False)
    line = f"{GRID} {KRIGING} {CELLS} --covariate soil.tif --type soil=category"
    table = run(f"{line} --crs 28992").table
    assert_allclose(table["depth"], np.where(table["e"] > 180_500, 20, 10), atol=1e-6)
    assert "--crs is the sites' system" in refused(line)
    assert "would overwrite the input" in refused(f"{line} -o soil.tif")
    Path("soil.tif").write_text("<VRTDataset></VRTDataset>")
    assert "cannot be read as a GeoTIFF" in refused(line)


def test_side_files_of_an_earlier_map_are_removed_but_a_shapefiles_are_not(run, refused):
    for name in ("a.tif.ovr", "a.tif.aux.xml", "a.asc.aux.xml", "a.prj", "b.shp", "b.prj"):
        Path(name).write_text("old")
    for name in ("a.tif", "a.asc", "b.asc"):
        run(f"{GRID} --cells 2 -o {name}")
    assert "belongs to b.shp" in refused(f"{GRID} --cells 2 --crs 28992 -o b.asc")
    assert sorted(path.name for path in Path().glob("[ab].*")) == ["a.asc", "a.tif", "b.asc", "b.prj", "b.shp"]
    assert Path("b.prj").read_text() == "old"
    run(f"{GRID} --cells 2 --crs 28992 -o a.asc")
    shutil.copy("a.prj", "b.prj")
    run(f"{GRID} --cells 2 --crs 28992 -o b.asc")


@pytest.mark.parametrize("name", [None, "urn:ogc:def:crs:OGC:1.3:CRS84"])
def test_a_mask_in_degrees_is_moved_to_another_datum(run, name):
    """Tokyo's datum puts a place 0.003° farther east."""
    Path("wells.csv").write_text("e,n,depth\n139.69,35.59,1\n139.71,35.61,2\n")
    document = {"type": "Polygon", "coordinates": [square(139.7, 35, 140, 36)]}
    Path("area.json").write_text(json.dumps(document | {"crs": name and {"properties": {"name": name}}}))
    table = run(f"{GRID} --cells 10 --crs EPSG:4301 --mask area.json").table
    assert_array_equal(table["depth"].notna(), table["e"] > 139.7032)


def test_a_mask_as_large_as_the_world_serves_a_projected_map(run):
    Path("wells.csv").write_text("e,n,depth\n499000,5000000,1\n501000,5002000,2\n")
    Path("area.json").write_text(json.dumps({"type": "Polygon", "coordinates": [square(-180, -90, 9, 90)]}))
    table = run(f"{GRID} --cells 4 --crs EPSG:32632 --mask area.json").table
    assert_array_equal(table["depth"].notna(), table["e"] < 500_000)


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
        ("--type e=category", "does not apply"),
        ("--method spline --exceed 3", "--method kriging"),
        ("--covariate none.tif", "no file none.tif"),
    ],
)
def test_flags_that_cannot_hold_are_refused(refused, flags, message):
    assert message in refused(f"{GRID} {flags}")


@pytest.mark.parametrize(
    ("package", "flags"), [("rasterio", "-o a.tif"), ("rasterio", "--crs 4326"), ("shapely", "--mask hull")]
)
def test_without_the_extra_the_message_says_what_to_install(run, refused, monkeypatch, package, flags):
    monkeypatch.setitem(sys.modules, package, None)
    assert 'pip install ".[maps]"' in refused(f"{GRID} {flags}")
    run(f"{GRID} {KRIGING} --cells 3 -o a.asc")


def test_help_lists_no_flag_of_the_table_models(run):
    listed = run("grid --help").out
    assert "--exceed" in listed
    assert not [word for word in ("--task", "--id", "--group", "--row-weight") if word in listed]
