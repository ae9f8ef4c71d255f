"""One public class is all that a method needs."""

import pickle
from pathlib import Path

import pytest
from numpy.testing import assert_allclose

import nearkin
from docs.site_hooks import EXAMPLE
from nearkin.cli.options import methods

COLUMNS = ["area", "floor"]


@pytest.fixture
def rank_regressor(monkeypatch):
    """The class of the contributor's guide, made public."""
    namespace = {"__name__": "nearkin"}
    for _, code in EXAMPLE.findall((Path(__file__).parents[2] / "CONTRIBUTING.md").read_text(encoding="utf-8")):
        exec(code, namespace)
    monkeypatch.setitem(vars(nearkin), "RankRegressor", namespace["RankRegressor"])
    monkeypatch.setattr(nearkin, "__all__", [*nearkin.__all__, "RankRegressor"])
    monkeypatch.setattr(nearkin, "__dir__", nearkin.__all__.copy)
    return namespace["RankRegressor"]


def test_a_new_method_gets_the_command_line_files_and_pickles(run, flats, rank_regressor):
    model = rank_regressor(decay=0.7).fit(flats[COLUMNS][:60], flats["rent"][:60])
    expected = model.predict(flats[COLUMNS][60:])
    run("fit flats.csv --target rent --id flat --method rank --set decay=0.7 -o m.nearkin")
    assert_allclose(run("predict m.nearkin offers.csv").table["prediction"], expected)
    assert "weight" in run("explain m.nearkin offers.csv --row 0").out
    for again in (nearkin.load("m.nearkin"), pickle.loads(pickle.dumps(model))):
        assert_allclose(again.predict(flats[COLUMNS][60:]), expected)


@pytest.mark.parametrize(("method", "settings"), [("kriging", {}), ("radius", {"radius": 30})])
def test_a_method_answers_as_its_class_does(run, flats, method, settings):
    model = getattr(nearkin, f"{methods()[method]}Regressor")(**settings).fit(flats[COLUMNS][:60], flats["rent"][:60])
    flags = "".join(f" --set {name}={value}" for name, value in settings.items())
    found = run(f"predict flats.csv offers.csv --target rent --id flat --method {method}{flags}").table
    assert_allclose(found["prediction"], model.predict(flats[COLUMNS][60:]))


def test_an_unknown_method_is_refused_with_the_known_ones(refused, flats):
    assert "auto, knn, kriging" in refused("fit flats.csv --target rent --method forest -o m.nearkin")
