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


@pytest.mark.parametrize(("model", "columns"), [("rent", ["prediction"]), ("band", ["prediction", "probability"])])
def test_an_old_table_model_that_was_a_plain_vote_predicts_as_it_did(run, model, columns):
    """Its intervals and sets are not compared, since the old ones fell short of their level."""
    found = run("predict", OLD / f"{model}.nearkin", OLD / "offers.csv").table
    recorded = pd.read_csv(OLD / f"{model}.predict.csv")
    pd.testing.assert_frame_equal(found[columns], recorded[columns], rtol=1e-7, atol=1e-9)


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
