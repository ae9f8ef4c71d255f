import datetime

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

from tests.search.test_recall import X as CLUSTERED
from tests.search.test_recall import clustered, recall_of

random = np.random.default_rng(0)
X, Q = random.normal(size=(60, 5)).astype(np.float32), random.normal(size=(4, 5)).astype(np.float32)
ROWS = np.arange(60)


@pytest.fixture(autouse=True)
def files(folder):
    for name, vectors in (("stored", X), ("asked", Q)):
        np.save(f"{name}.npy", vectors)
        np.column_stack([np.full(len(vectors), 5, "<i4").view("<f4"), vectors]).tofile(f"{name}.fvecs")
    columns = {
        "ID": [f"{row:03}" for row in ROWS],
        "vector": X.tolist(),
        "language": pl.Series(["en", "de", None] * 20, dtype=pl.Categorical),
        "year": 2000 + ROWS,
        "score": (ROWS % 4 / 10).astype(np.float32),
        "is_open": ROWS % 2 == 0,
        "day": [datetime.date(2024, 1, 1) + datetime.timedelta(row) for row in range(60)],
        "tags": [["a"]] * 60,
    }
    pl.DataFrame(columns).write_parquet("stored.parquet")
    pl.DataFrame({"id": list("wxyz"), "embedding": Q}).write_parquet("asked.parquet")


@pytest.mark.parametrize("line", ["stored.npy asked.fvecs", "stored.fvecs asked.npy", "stored.parquet asked.npy"])
def test_every_format_gives_the_nearest_rows(run, line):
    found, distances = run(f"search {line} --metric cosine").table, cdist(Q, X, "cosine")
    assert list(found) == ["query", "rank", "id", "distance"]
    assert found[["query", "rank"]].to_numpy().tolist() == [[q, rank] for q in range(4) for rank in range(1, 11)]
    assert found["id"].tolist() == np.argsort(distances)[:, :10].ravel().tolist()
    assert_allclose(found["distance"], np.sort(distances)[:, :10].ravel())


def test_ids_are_kept_as_they_are(run):
    found, nearest = run("search stored.parquet asked.parquet -k 1").cells, cdist(Q, X).argmin(axis=1)
    assert (found["query"].tolist(), found["id"].tolist()) == (list("wxyz"), [f"{row:03}" for row in nearest])
    assert run("search stored.parquet asked.npy -k 1 --id year").table["id"].tolist() == (2000 + nearest).tolist()


@pytest.mark.parametrize(
    ("conditions", "allowed"),
    [
        ("language=de", ROWS % 3 == 1),
        ("language=de language=en year>=2030", (ROWS % 3 < 2) & (ROWS >= 30)),
        ("year>=2010.5 year<=2020", (ROWS > 10) & (ROWS <= 20)),
        ("score=0.1", ROWS % 4 == 1),
        ("is_open=true", ROWS % 2 == 0),
        ("day<=2024-01-09", ROWS < 9),
    ],
)
def test_only_rows_that_meet_the_conditions_answer(run, conditions, allowed):
    found = run("search stored.parquet asked.npy -k 3", *(f"--where={each}" for each in conditions.split())).table
    assert found["id"].tolist() == ROWS[allowed][np.argsort(cdist(Q, X[allowed]))[:, :3]].ravel().tolist()


def test_where_fewer_rows_meet_the_conditions_those_are_listed(run):
    result = run("search stored.parquet asked.npy --where year>=2055")
    assert result.table["rank"].tolist() == [1, 2, 3, 4, 5] * 4 and "allows only 5 of the 60" in result.err


def test_an_index_is_searched_and_changed(run, refused, folder):
    pl.read_parquet("stored.parquet").select("ID", "language", "day").write_csv("about.csv")
    run("index stored.npy --table about.csv --metadata language -o a.nearkin")
    expected = run("search stored.parquet asked.parquet --where language=de").out
    assert run("search a.nearkin asked.parquet --where Language=de --mmap").out == expected
    assert "no column 'day'" in refused("search a.nearkin asked.npy --where day>=2024-01-09")

    pl.DataFrame({"id": ["007", "new"], "vector": Q[:2], "language": ["fr", "fr"]}).write_parquet("more.parquet")
    assert "'007'" in refused("add a.nearkin more.parquet")
    assert "now holds 61" in run("add a.nearkin more.parquet --upsert").err
    found = run("search a.nearkin asked.npy -k 1 --where language=fr").cells
    assert found[["id", "distance"]][:2].to_numpy().tolist() == [["007", "0.0"], ["new", "0.0"]]
    run("remove a.nearkin 007")
    run("refit a.nearkin")
    assert set(run("search a.nearkin asked.npy -k 1 --where language=fr").cells["id"]) == {"new"}


def test_a_recall_is_tuned_on_the_queries(run):
    np.save("many.npy", CLUSTERED)
    np.save("queries.npy", queries := clustered(2100, 7)[0])
    result = run("search many.npy queries.npy --recall 0.9")
    assert "The recall is 0.9" in result.err
    assert recall_of(result.table["id"].to_numpy().reshape(-1, 10)[:300], CLUSTERED, queries[:300]) >= 0.89
    assert "The search is exact" in run("search stored.npy asked.npy --recall 0.9").err


def test_bad_input_is_refused_by_name(refused, folder):
    np.save("narrow.npy", Q[:, 1:])
    np.save("holes.npy", np.where(ROWS[:, None] == 2, np.nan, X))
    np.save("words.npy", np.array(["a"]))
    (folder / "short.fvecs").write_bytes((folder / "stored.fvecs").read_bytes()[:-3])
    (folder / "short.npy").write_bytes((folder / "stored.npy").read_bytes()[:-3])
    (folder / "short.parquet").write_bytes((folder / "stored.parquet").read_bytes()[:-3])
    pl.DataFrame({"v": [[1.0], [2.0], [3.0, 4.0]]}).write_parquet("ragged.parquet")
    pl.DataFrame({"a": X, "b": X}).write_parquet("two.parquet")
    for line, message in {
        "stored.npy narrow.npy": "5 values each, but those of narrow.npy have 4",
        "holes.npy asked.npy": "NaN at row 3",
        "words.npy asked.npy": "not a row of numbers",
        "short.fvecs asked.npy": "cut short",
        "short.npy asked.npy": "not a whole .npy file",
        "short.parquet asked.npy": "damaged",
        "ragged.parquet asked.npy": "row 3",
        "two.parquet asked.npy": "Choose one with --column",
        "nowhere.npy asked.npy": "does not exist",
        "stored.npy asked.npy -k 61": "stored.npy has only 60 rows",
        "stored.npy asked.npy --recall 95": "a share",
        "stored.npy asked.npy --metric ip": "inner_product",
        "stored.npy asked.npy --where a=1": "no column to test",
        "stored.parquet asked.npy --where yaer=1": "Did you mean 'year'",
        "stored.parquet asked.npy --where year=soon": "holds numbers",
        "stored.parquet asked.npy --id language": "row 3, column 'language' is empty",
        "stored.parquet asked.npy -o stored.parquet": "would overwrite",
    }.items():
        assert message in refused(f"search {line}"), line
