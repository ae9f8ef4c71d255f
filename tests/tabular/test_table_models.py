import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.utils.estimator_checks import parametrize_with_checks

from nearkin import TableClassifier, TableEncoder, TableRegressor, load_penguins
from tests.data.mixed import mixed_table

X, NUMBERS, LABELS = mixed_table()
NEW = mixed_table(60, seed=1)[0]
NOT_REPEATS = {"check_sample_weight_equivalence_on_dense_data": "A weight scales a vote, and does not count towards k."}


@pytest.fixture(scope="module")
def classifier():
    return TableClassifier().fit(X, LABELS)


@pytest.fixture(scope="module")
def regressor():
    return TableRegressor(id_column="ticket").fit(X, NUMBERS)


# Given weights spare each of the checks' many fits the learning, which the tests below cover.
@parametrize_with_checks(
    [
        TableClassifier(),
        TableRegressor(attribute_weights="uniform", metric="euclidean", local_model="mean"),
        TableEncoder(attribute_weights="uniform"),
    ],
    expected_failed_checks=lambda estimator: {} if isinstance(estimator, TableEncoder) else NOT_REPEATS,
)
def test_scikit_learn_contract(estimator, check):
    check(estimator)


def test_types_notes_and_weights(classifier):
    assert " ".join(classifier.column_types_.values()) == (
        "id number number number boolean category category ordered date latitude longitude constant"
    )
    assert [note.split("'")[1] for note in classifier.notes_] == ["ticket", "planet"]
    weights = classifier.attribute_weights_
    assert weights["size"] == pytest.approx(1)
    assert weights["noise"] < 0.3
    assert weights["ticket"] == weights["planet"] == 0


def test_accuracy_on_new_rows(classifier, regressor):
    table, numbers, labels = mixed_table(1000, seed=2)
    assert classifier.score(table, labels) > 0.75
    assert regressor.score(table, numbers) > 0.85


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_libraries_agree(convert, regressor):
    assert_array_equal(regressor.predict(convert(NEW)), regressor.predict(NEW))
    plain = X.astype({"grade": object})
    fit = TableRegressor(attribute_weights="uniform", local_model="mean", metric="manhattan").fit
    assert_array_equal(fit(convert(plain), NUMBERS).predict(NEW), fit(plain, NUMBERS).predict(NEW))


def test_columns_are_matched_by_name(regressor):
    shuffled = NEW[NEW.columns[::-1]].assign(extra=[[1]] * len(NEW)).drop(columns=["ticket", "planet"])
    assert_array_equal(regressor.predict(shuffled), regressor.predict(NEW))
    with pytest.raises(ValueError, match=r"lacks the columns \['size'\].*Did you mean 'Size'"):
        regressor.predict(NEW.rename(columns={"size": "Size"}))


def test_the_model_copies_its_rows_and_pickles():
    table = pd.DataFrame({"a": np.linspace(0, 1, 30)})
    model = TableRegressor().fit(table, table["a"])
    before = model.explain({"a": 0.5}).to_frame()
    table.iloc[:] = 9.0
    pd.testing.assert_frame_equal(pickle.loads(pickle.dumps(model)).explain({"a": 0.5}).to_frame(), before)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_fixed_settings_match_a_naive_knn(metric):
    r = np.random.default_rng(0)
    rows, queries, y = r.uniform(size=(80, 3)) * [1, 50, 1e4], r.uniform(size=(9, 3)) * [1, 50, 1e4], r.normal(size=80)
    settings = {"attribute_weights": {0: 2.0, 2: 0.5}, "weights": "uniform", "metric": metric, "local_model": "mean"}
    model = TableRegressor(4, **settings).fit(rows, y)
    scales = [2.0, 1.0, 0.5] / rows.std(axis=0)
    distances = cdist(queries * scales, rows * scales, "cityblock" if metric == "manhattan" else metric)
    assert_allclose(model.predict(queries), y[distances.argsort(axis=1)[:, :4]].mean(axis=1))
    assert_allclose(model.explain(queries).to_frame()["distance"], np.sort(distances, axis=1)[:, :4].ravel())
    assert model.attribute_weights_ == pytest.approx({"x0": 2.0, "x1": 1.0, "x2": 0.5})


def test_a_plane_is_fitted_with_slopes():
    rows = np.random.default_rng(0).uniform(size=(260, 4))
    model = TableRegressor().fit(rows[:200], rows[:200] @ [1, -2, 3, 0])
    assert model.local_model_ == "linear"
    assert_allclose(model.predict(rows[200:]), rows[200:] @ [1, -2, 3, 0], atol=0.02)
    weights = model.attribute_weights_
    assert weights["x2"] > weights["x0"] > 2 * weights["x3"]


@pytest.mark.parametrize("local_model", ["mean", "linear"])
@pytest.mark.parametrize("text", [False, True])
def test_regression_weights_reproduce_the_prediction(local_model, text):
    table, y, _ = mixed_table(100, text=text)
    model = TableRegressor(local_model=local_model, id_column="ticket").fit(table[:90], y[:90])
    frame = model.explain(table[90:]).to_frame()
    assert_allclose((frame.weight * frame.target).groupby(frame["query"]).sum(), model.predict(table[90:]), atol=1e-9)
    assert_allclose(frame.filter(like="share_").sum(axis=1), 1)
    originals = table.set_index("ticket").loc[frame["id"]]
    for name in ("size", "urgent", "shop", "sent", "lat"):
        assert_array_equal(frame[name], originals[name])
    assert_array_equal(frame["weight_"], originals["weight"])
    assert frame["weight_"].dtype == np.int64


def test_class_weights_reproduce_the_probabilities(classifier):
    explanation, probabilities = classifier.explain(NEW), classifier.predict_proba(NEW)
    frame = explanation.to_frame()
    assert_allclose(frame.pivot_table("weight", "query", "target", "sum"), probabilities, atol=1e-9, rtol=0)
    assert_allclose(frame.groupby("query").vote.sum(), 1)
    assert_array_equal(frame.target, LABELS[frame["id"]])
    assert_array_equal(explanation.predictions, classifier.predict(NEW))
    assert ((probabilities > 0) & (probabilities < 1)).all()
    assert "differs_most" in repr(explanation)


def test_shares_name_the_column_that_differs(regressor):
    frame = regressor.explain(X[:1].assign(colour="purple")).to_frame().set_index("id")
    assert frame.loc["T0-0", "share_colour"] == pytest.approx(1)
    assert frame.loc["T0-0", "differs_most"] == "colour 100%"


def test_a_batch_does_not_leak_into_scales(regressor):
    batch = pd.concat([NEW[:1], NEW[1:2].assign(size=1e12, noise=None)])
    alone, beside = regressor.explain(NEW[:1]).to_frame(), regressor.explain(batch).to_frame()
    assert_array_equal(alone.distance, beside.distance[beside["query"] == 0])


@pytest.mark.parametrize("levels", [3, 8, 40])
@pytest.mark.parametrize("metric", ["euclidean", "manhattan"])
def test_an_unseen_level_mismatches_every_level_alike(levels, metric):
    codes = np.arange(levels * 4) % levels
    table = {"kind": [f"k{code}" for code in codes]}
    model = TableRegressor(len(codes), metric=metric, local_model="mean").fit(table, codes * 1.0)
    distances = model.explain({"kind": "new"}).to_frame().distance
    assert len(distances) == len(codes)
    assert_allclose(distances, distances.max())
    assert distances.min() > 0


TEXTS = ["win a free prize now", "free cash prize, claim now", "see you at lunch today", "lunch at noon with you"] * 5
TOPICS = ["spam", "spam", "ham", "ham"] * 5


def test_texts_are_explained_by_their_terms():
    model = TableClassifier(1).fit({"body": TEXTS}, TOPICS)
    nearest = model.explain({"body": "Win a prize tomorrow"}).to_frame().iloc[0]
    assert (nearest.target, nearest.body) == ("spam", TEXTS[0])
    assert set(nearest.shared_body.split()) == {"win", "a", "prize"}
    assert {"free", "now", "(unknown words)"} < set(nearest.terms_body)
    assert sum(nearest.terms_body.values()) == pytest.approx(1)


def test_empty_documents_are_never_nearest():
    model = TableClassifier(10).fit({"body": TEXTS + [""] * 5 + [None] * 5}, TOPICS + ["ham"] * 10)
    assert model.explain({"body": ["prize", "zzz qqq", "", "lunch and then more"]}).to_frame()["id"].max() < len(TEXTS)


def test_no_evidence_is_unfamiliar(classifier):
    blank = pd.DataFrame({name: [None] for name in X})
    far = [X[:1].assign(**{name: 100.0}) for name in ("size", "noise")]
    assert all(classifier.familiarity(rows)[0] < 0.01 for rows in (blank, *far))
    assert np.isfinite(classifier.predict_proba(blank)).all()
    assert 0.3 < classifier.familiarity(NEW).mean() < 0.7
    unknown, known = TableClassifier().fit({"body": TEXTS}, TOPICS).familiarity({"body": ["zzz qqq", TEXTS[0]]})
    assert unknown < 0.01 < known


@pytest.mark.parametrize("rows", [1, 2, 3, 16])
def test_tiny_tables(rows):
    assert np.isfinite(TableRegressor().fit(X[:rows], NUMBERS[:rows]).predict(NEW)).all()
    assert set(TableClassifier().fit(X[:rows], LABELS[:rows]).predict(NEW)) <= set(LABELS[:rows])


def test_a_table_of_constants_predicts_the_mean():
    model = TableRegressor().fit({"a": [1] * 20}, np.arange(20))
    assert model.predict({"a": 5}) == pytest.approx([9.5])
    assert len(model.explain({"a": 5}).to_frame()) == 20


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    r = np.random.default_rng(0)
    rows, y = r.lognormal(size=(60, 2)), r.normal(size=60)
    fit = TableRegressor(5, attribute_weights="uniform").fit
    assert_allclose(
        fit(rows * unit, y * unit).predict(rows[:5] * 1.1 * unit) / unit, fit(rows, y).predict(rows[:5] * 1.1)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_neighbors": 0}, "n_neighbors"),
        ({"n_neighbors": 999}, "n_neighbors = 999, n_samples = 240"),
        ({"attribute_weights": {"sise": 1}}, "Did you mean 'size'"),
        ({"attribute_weights": {"size": -1}}, "non-negative"),
        ({"id_column": "colour"}, "column 'colour' has no id"),
        ({"id_column": "shop"}, "must be unique"),
        ({"metric": "cosine"}, "metric must be one of"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        TableClassifier(**settings).fit(X, LABELS)


@pytest.mark.parametrize(("name", "cell"), [("size", "big"), ("size", np.inf), ("lat", 120), ("sent", "soon")])
def test_bad_cells_are_named(regressor, name, cell):
    table = NEW.astype({name: object})
    table.loc[7, name] = cell
    with pytest.raises(ValueError, match=f"Row 7, column '{name}'"):
        regressor.predict(table)


def test_irrelevant_columns_do_not_fool_it():
    penguins = load_penguins()
    table = penguins.drop(columns="species").join(pd.DataFrame(np.random.default_rng(0).normal(size=(344, 50))))
    train, test = np.arange(344) % 3 > 0, np.arange(344) % 3 == 0
    model = TableClassifier().fit(table[train], penguins["species"][train])
    assert model.score(table[test], penguins["species"][test]) > 0.96
    weights = model.attribute_weights_
    assert max(weights[str(column)] for column in range(50)) < weights["bill_length_mm"] / 2
    assert np.median([weights[str(column)] for column in range(50)]) < 0.1


def test_idle_flags_on_which_all_neighbours_agree_lose_their_weight():
    r = np.random.default_rng(0)
    rows = np.column_stack([r.uniform(-1, 1, (4000, 2)), r.integers(2, size=(4000, 5))])[:3000]
    y = np.sin(6 * rows[:, 0] * rows[:, 1]) + r.normal(0, 0.05, 3000)
    model = TableRegressor(trees=False, local_model="mean", metric="euclidean").fit(rows, y)
    assert max(list(model.attribute_weights_.values())[2:]) < 0.05


def test_negligible_columns_leave_the_search_of_a_large_table():
    r = np.random.default_rng(0)
    rows = r.uniform(size=(20_000, 8))
    y = np.sin(6 * rows[:, 0]) * rows[:, 1] + r.normal(0, 0.05, 20_000)
    model = TableRegressor(20, trees=False, local_model="mean", metric="euclidean", weights="uniform").fit(rows, y)
    weights = np.array(list(model.distance_weights_.values()))
    assert weights[:2].all()
    assert not weights[2:].all()


def test_real_tables(shared):
    cars = pl.read_csv(shared / "data" / "cars93.csv", infer_schema_length=None)
    with pytest.warns(UserWarning, match="column 'Cylinders' holds 'rotary'"):
        model = TableRegressor(id_column="Make").fit(cars.drop("Price"), cars["Price"])
    assert "None" in set(model.explain(cars[:1]).to_frame()["AirBags"])
    sms = pd.read_csv(shared / "data" / "sms_spam.csv")
    model = TableClassifier().fit(sms[["text"]][:4000], sms["label"][:4000])
    assert model.score(sms[4000:], sms["label"][4000:]) >= 0.975
