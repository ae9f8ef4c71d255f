"""Files that release 2's command line wrote, with the answers that it gave. If one fails, mend the reader."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

OLD = Path(__file__).parent / "release2"
MODELS = ["rent", "band", "band-knn", "rent-knn"]


def assert_as_recorded(given, name):
    recorded = pd.read_csv(OLD / name)
    pd.testing.assert_frame_equal(given[recorded.columns], recorded, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("rent", "--target rent --id flat --group building --ignore band"),
        ("band", "--target band --ignore rent,building"),
    ],
)
def test_an_old_table_model_answers_as_a_fresh_fit_to_its_rows(run, model, flags):
    """The table models now learn in another way, so an old one is fitted again when it is opened."""
    found = run("predict", OLD / f"{model}.nearkin", OLD / "offers.csv").table
    fresh = run(f"predict {flags} --na -999", OLD / "flats.csv", OLD / "offers.csv").table
    pd.testing.assert_frame_equal(found, fresh)
    recorded = pd.read_csv(OLD / f"{model}.predict.csv")
    if model == "band":
        assert found["prediction"].equals(recorded["prediction"])
    else:
        assert found["prediction"].between(recorded["lower"], recorded["upper"]).all()


@pytest.mark.parametrize("model", ["band-knn", "rent-knn"])
def test_an_old_model_predicts_and_explains_as_it_did(run, model):
    arguments = OLD / f"{model}.nearkin", OLD / "offers.csv"
    assert_as_recorded(run("predict", *arguments).table, f"{model}.predict.csv")
    assert_as_recorded(run("explain --row 0", *arguments).table, f"{model}.explain.csv")


@pytest.mark.parametrize("model", MODELS)
def test_an_old_model_remembers_its_columns_when_rows_are_added(run, model):
    shutil.copy(OLD / f"{model}.nearkin", "m.nearkin")
    ids = json.loads(run("add m.nearkin --json", OLD / "more.csv").out)["ids"]
    assert ids == ([48, 49, 50] if model == "band" else ["F048", "F049", "F050"])
    assert "now holds 50" in run("remove m.nearkin", ids[0]).err


def test_an_old_index_and_its_vectors_give_the_recorded_neighbours(run):
    found = run("search -k 3 --metric cosine", OLD / "vectors.npy", OLD / "queries.npy").table
    assert_as_recorded(found, "vectors.search.csv")
    from_index = run("search -k 3", OLD / "index.nearkin", OLD / "queries.npy").table
    pd.testing.assert_frame_equal(from_index, found.assign(id=[f"v{row}" for row in found["id"]]))
